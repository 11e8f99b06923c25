"""`-hf`, against a stand-in for the hub on the loopback interface."""

import hashlib
import json
import re
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import pytest
from huggingface_hub import constants, hf_api
from huggingface_hub.utils import _http

from qvl.batch.items import digest_of
from qvl.errors import QvlError
from qvl.files.choice import choose_model, choose_projector
from qvl.files.gguf import GgufFile
from qvl.files.stamps import file_digest
from qvl.system.progress import readable_size
from qvl_kernels import cache_folder
from tests.support.checkpoints import converted
from tests.support.command import run_qvl
from tests.support.files import rewritten

QUESTION = ["-p", "Hi", "-n", 8, "--temp", 0]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, headers, status = self.server, {"X-Repo-Commit": self.server.revision}, 200
        file = re.fullmatch(r"/owner/repo/resolve/\w+/(.*)", unquote(self.path))
        asked = self.command, self.path, self.headers.get("Range")
        hub.asked[asked] += 1
        if hub.asked[asked] <= hub.refusals:
            body, status, headers = b"", 429, {"Retry-After": "7"}
        elif self.path.partition("?")[0] == "/api/models/owner/repo":
            body = json.dumps(
                {"id": "owner/repo", "sha": hub.revision, "siblings": [{"rfilename": name} for name in hub.files]}
            ).encode()
        elif file and file[1] in hub.files:
            body = hub.files[file[1]].read_bytes()
            headers["ETag"] = f'"{hashlib.sha256(body).hexdigest()}"'
            if wanted := re.fullmatch(r"bytes=0-(\d+)", self.headers.get("Range", "")):
                body, status = body[: int(wanted[1]) + 1], 206
            elif self.command == "GET":
                hub.downloads.append(file[1])
        else:
            body, status, headers = b"", 404, {"X-Error-Code": "RepoNotFound"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, command, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files, server.downloads, server.revision = {}, [], "a" * 40
    server.asked, server.refusals = Counter(), 0  # each request gets status 429 this many times
    environment = {
        "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        "HF_HOME": tmp_path / "hf",
        "HF_HUB_CACHE": tmp_path / "hf" / "hub",
        "HF_HUB_OFFLINE": 0,
    }
    # huggingface_hub has read its variables at import.
    address = environment["HF_ENDPOINT"]
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(environment["HF_HUB_CACHE"]))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    monkeypatch.setattr("qvl.convert.cached.cache_folder", lambda: tmp_path / "cache")
    server.run = command
    server.run_in_a_process = lambda *arguments: run_qvl(*arguments, **environment, QVL_CACHE=tmp_path / "cache")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_a_gguf_repository_online_and_offline(hub, command, qwen2, qwen25, png, tmp_path):
    rewritten(qwen2.model, tmp_path / "tiny-Q4_K_M.gguf", split_max_tensors=20)
    parts = {path.name: path for path in sorted(tmp_path.glob("tiny-*"))}
    hub.files = parts | {"tiny-Q8_0.gguf": qwen25.model, "tiny-vision-f16.gguf": qwen2.mmproj}
    flags, want = ["-hf", "owner/repo", "--image", png, *QUESTION], command(*qwen2.flags, "--image", png, *QUESTION).out
    status, out, err = hub.run(*flags)
    assert (status, out) == (0, want), err
    assert "tiny-Q4_K_M-00001-of-00002.gguf with tiny-vision-f16.gguf" in err
    assert hub.downloads == ["tiny-vision-f16.gguf", *parts]
    hub.files["tiny-Q2_K.gguf"] = rewritten(qwen2.model, tmp_path / "other.gguf", {"general.architecture": "mamba"})
    assert "mamba" in hub.run("-hf", "owner/repo:Q2_K", *QUESTION).err
    assert "tiny-Q2_K.gguf" not in hub.downloads
    assert "was not found" in hub.run("-hf", "owner/absent", *QUESTION).err

    assert hub.run(*flags, "--offline").out == want
    assert "cached copy of owner/repo has no Q8_0" in hub.run("-hf", "owner/repo:Q8_0", *QUESTION, "--offline").err
    hub.shutdown()
    hub.server_close()
    assert hub.run(*flags).out == want


def test_status_429_is_waited_out(hub, qwen2, monkeypatch):
    waits = []
    monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=waits.append))
    hub.files, hub.refusals = {"t-Q8_0.gguf": qwen2.model, "vision.gguf": qwen2.mmproj}, 100
    assert "too many requests" in hub.run("pull", "owner/repo").err
    hub.asked.clear()
    hub.refusals = 1
    assert hub.run("pull", "owner/repo").status == 0 and hub.downloads == ["vision.gguf", "t-Q8_0.gguf"]
    assert min(waits) >= 7


def test_a_draft_is_not_taken_for_the_model():
    kinds = {"DFlash-m-Q4_0.gguf": None, "dspark-m-Q4_0.gguf": None, "m-d-Q4_0.gguf": "dflash", "m-Q4_0.gguf": "qwen35"}
    repository = SimpleNamespace(name="o/r", files=[*kinds], offline=False, architecture=kinds.get)
    assert choose_model(repository, "Q4_0") == choose_model(repository, None) == "m-Q4_0.gguf"
    repository.files.append("mtp-m-Q4_0.gguf")
    assert choose_model(repository, "Q4_0", as_draft=True) == "mtp-m-Q4_0.gguf"


def test_a_repository_by_its_other_names(hub, command, qwen2, png):
    hub.files = {"tiny-Q4_K_M.gguf": qwen2.model, "sub/tiny b.gguf": qwen2.model, "mmproj-f16.gguf": qwen2.mmproj}
    want = command(*qwen2.flags, "--image", png, *QUESTION).out
    assert hub.run("-m", "owner/repo", "--image", png, *QUESTION).out == want
    assert hub.run("-m", "hf.co/owner/repo:q4_k_m", "--image", png, *QUESTION).out == want
    address = "https://huggingface.co/owner/repo/resolve/main/sub/tiny%20b.gguf?download=true"
    assert hub.run("-hf", address, "--image", png, *QUESTION).out == want
    assert hub.downloads[:2] == ["mmproj-f16.gguf", "tiny-Q4_K_M.gguf"]
    error = hub.run("-m", "models/absent", *QUESTION).err
    assert "No such file" in error and "was not found on the hub" in error


def test_headers_alone_describe_a_model_or_refuse_it(hub, command, qwen2, qwen25, tmp_path):
    large = {"general.description": "x" * 500_000}  # more than the first request fetches
    rewritten(qwen2.model, tmp_path / "tiny-Q4_K_M.gguf", large, split_max_tensors=20)
    parts = {path.name: path for path in sorted(tmp_path.glob("tiny-*"))}
    rotated = rewritten(qwen2.model, tmp_path / "r.gguf", {"prism.hadamard.version": 1})
    hub.files = parts | {"tiny-Q2_K.gguf": rotated, "tiny-Q8_0.gguf": qwen25.model, "mmproj-f16.gguf": qwen2.mmproj}
    remote = json.loads(hub.run("inspect", "-hf", "owner/repo", "--json").out)
    local = json.loads(command("inspect", min(parts.values()), "--mmproj", qwen2.mmproj, "--json").out)
    assert all(remote[key] == local[key] for key in ("fault", "types", "bytes", "parts", "family", "chat_template"))
    assert remote["memory"]["total"] == local["memory"]["total"]
    assert "Hadamard" in hub.run("inspect", "-hf", "owner/repo:Q2_K").out
    assert "Hadamard" in hub.run("-hf", "owner/repo:Q2_K", *QUESTION).err
    assert "another family" in hub.run("pull", "owner/repo:Q8_0").err
    assert hub.downloads == []

    hub.files = {path.name: path for path in qwen2.folder.iterdir() if path.is_file()}
    hub.files["hadamard_packing.json"] = hub.files["config.json"]
    assert "Hadamard" in hub.run("pull", "owner/repo").err
    assert "model.safetensors" not in hub.downloads


def test_pull_list_and_remove(hub, qwen2, tmp_path):
    other = rewritten(qwen2.model, tmp_path / "other.gguf", {"general.name": "other"})
    hub.files = {"tiny-Q4_K_M.gguf": qwen2.model, "tiny-Q8_0.gguf": other, "mmproj-f16.gguf": qwen2.mmproj}
    model, projector = (each.stat().st_size for each in (qwen2.model, qwen2.mmproj))

    def run(*arguments):
        outcome = hub.run(*arguments)
        assert outcome.status == 0, outcome.err
        return outcome.out

    def listed():
        models = json.loads(run("models", "--json"))
        return [(each["name"], each["store"]) for each in models if str(tmp_path) in each["path"]]

    def stored():
        files = (path for folder in ("hf", "cache") for path in (tmp_path / folder).rglob("*"))
        return sum(path.stat().st_size for path in files if path.is_file() and not path.is_symlink())

    paths = run("pull", "owner/repo").splitlines()
    assert [Path(each).read_bytes() for each in paths] == [qwen2.model.read_bytes(), qwen2.mmproj.read_bytes()]
    run("pull", "hf.co/owner/repo:Q8_0")
    assert listed() == [("owner/repo:Q4_K_M", "Hugging Face"), ("owner/repo:Q8_0", "Hugging Face")]
    before = stored()
    assert hub.run("rm", "owner/repo:Q4_K_M", "owner/repo:Q2_K").status == 1
    assert "would free" in run("rm", "owner/repo", "--dry-run") and stored() == before
    assert f"freed {readable_size(model)}" in run("rm", "owner/repo:q4_k_m") and before - stored() == model
    assert f"freed {readable_size(model + projector)}" in run("rm", "owner/repo:Q8_0") and stored() < 1000

    hub.files = {path.name: path for path in qwen2.folder.iterdir() if path.is_file()}
    hub.revision = "b" * 40
    run("pull", "owner/repo")
    assert listed() == [("owner/repo:Q8_0", "qvl"), ("owner/repo", "Hugging Face")]
    run("pull", "owner/repo:auto")
    assert listed() == [("owner/repo:auto", "qvl"), ("owner/repo:Q8_0", "qvl"), ("owner/repo", "Hugging Face")]
    hub.revision = "c" * 40  # a listed name runs what is listed, whatever the hub has by now
    hub.downloads.clear()
    for name, _ in listed():
        assert "converting" not in hub.run("inspect", name).err
    assert hub.downloads == []
    run("rm", "owner/repo:auto")
    assert listed() == [("owner/repo:Q8_0", "qvl"), ("owner/repo", "Hugging Face")]
    assert run("rm", "owner/repo").count("freed") == 2 and stored() < 1000


def test_a_listed_name_needs_the_hub_only_for_missing_parts(hub, qwen2, tmp_path):
    rewritten(qwen2.model, tmp_path / "tiny-Q8_0.gguf", split_max_tensors=20)
    hub.files = {path.name: path for path in sorted(tmp_path.glob("tiny-*"))}
    first = Path(hub.run("pull", "owner/repo").out.strip())
    second = first.with_name(max(hub.files))
    second.unlink()
    assert hub.run("-m", "owner/repo:Q8_0", *QUESTION).status == 0 and second.exists()
    hub.files = {"tiny-Q4_0.gguf": qwen2.model}
    hub.revision = "b" * 40
    assert hub.run("-m", "owner/repo:Q8_0", *QUESTION).status == 0
    assert "has no Q8_0" in hub.run("-hf", "owner/repo:Q8_0", *QUESTION).err


def test_a_projector_that_was_left_out_is_fetched_when_it_is_wanted(hub, qwen2, png):
    hub.files = {"tiny-Q8_0.gguf": qwen2.model, "mmproj-tiny-F16.gguf": qwen2.mmproj}
    assert hub.run("-m", "owner/repo:Q8_0", "--no-mmproj", *QUESTION).status == 0
    assert hub.downloads == ["tiny-Q8_0.gguf"]
    assert hub.run("-m", "owner/repo:Q8_0", "--image", png, *QUESTION).status == 0


@pytest.mark.slow
def test_a_safetensors_repository_is_converted_once(hub, command, qwen2, png, tmp_path):
    hub.files = {path.name: path for path in qwen2.folder.iterdir() if path.is_file()}
    quantized = converted(shutil.copytree(qwen2.folder, tmp_path / "copy", ignore=lambda *_: ["gguf"]), "q8_0")
    want, cache = command(*quantized.flags, "--image", png, *QUESTION).out, tmp_path / "cache"
    shutil.copytree(cache_folder() / "kernels", cache / "kernels", ignore=shutil.ignore_patterns("tmp*", "locks"))

    def conversions(*flags, run=hub.run):
        status, out, err = run("-hf", "owner/repo", "--image", png, *QUESTION, *flags)
        assert (status, out) == (0, want), err
        return err.count("converting")

    with ThreadPoolExecutor(2) as pool:
        assert sum(pool.map(lambda _: conversions(run=hub.run_in_a_process), range(2))) == 1
    assert conversions("--offline") == 0
    with next(cache.rglob("mmproj-*.gguf")).open("r+b") as file:
        file.seek(-5000, 2)
        file.write(b"damage")
    assert conversions("--offline") == 1
    hub.revision = "b" * 40
    assert conversions() == 1


def test_a_batch_resumes_whether_or_not_its_conversion_has_the_licence(hub, qwen2, png, tmp_path):
    """The release wrote no keys from the model's card, and recorded the digest of the whole file."""
    hub.files = {path.name: path for path in qwen2.folder.iterdir() if path.is_file()}
    batch = ["batch", png, "-o", tmp_path / "r.jsonl", "-hf", "owner/repo", *QUESTION]
    assert hub.run(*batch).status == 0
    run = json.loads((results := (tmp_path / "r.jsonl").read_text("utf-8")).splitlines()[0])["run"]
    model, mmproj = (next((tmp_path / "cache").rglob(f"{start}*.gguf")) for start in ("repo", "mmproj"))
    assert [run["model"], run["projector"]] == [digest_of([file_digest(path)]) for path in (model, mmproj)]

    (tmp_path / "README.md").write_text("---\nlicense: apache-2.0\nbase_model: Owner/Base\n---\n")
    hub.files["README.md"] = tmp_path / "README.md"
    shutil.rmtree(tmp_path / "cache" / "converted")
    status, _, err = hub.run(*batch)
    assert status == 0 and "converting" in err and (tmp_path / "r.jsonl").read_text("utf-8") == results
    assert GgufFile(model).text("general.license") == GgufFile(mmproj).text("general.license") == "apache-2.0"


def test_what_needs_the_checkpoints_own_type_gets_it(hub, qwen2, png, tmp_path):
    hub.files = {path.name: path for path in qwen2.folder.iterdir() if path.is_file()}

    def run(*arguments):
        status, _, err = hub.run(*arguments)
        assert status == 0, err
        return err

    assert "Q8_0" not in run("-hf", "owner/repo", "--precision", "exact", *QUESTION)
    # The first release converted to `auto` by default, and its batches go on with that.
    batch = ["-o", tmp_path / "r.jsonl", *QUESTION]
    run("batch", png, "-hf", "owner/repo:auto", *batch)
    other = shutil.copy(png, tmp_path / "other.png")
    assert "items: 2, already done: 1" in run("batch", png, other, "-hf", "owner/repo", *batch)


@pytest.mark.parametrize(
    ("models", "projectors", "quant", "want"),
    [
        ("m-f16 m-Q4_K_M m-Q8_0", "mmproj-m-f16 mmproj-m-Q8_0", None, "m-Q4_K_M mmproj-m-Q8_0"),
        ("m-BF16 m-F16", "mmproj-F16 mmproj-F32 mmproj-Q8_0", "f16", "m-F16 mmproj-F16"),
        ("m-Q4_K_M m-Q4_K", "mmproj", "q4_k", "m-Q4_K mmproj"),
        ("z-f16", "a-f16", None, "z-f16 a-f16"),
        ("m-vision-Q8_0", "m-eyes-f16", None, "m-vision-Q8_0 m-eyes-f16"),
        (
            "Q8_0/m-00001-of-00002 Q8_0/m-00002-of-00002",
            "mmproj-Q8_0 Q8_0/mmproj-f32 F16/mmproj-Q8_0",
            None,
            "Q8_0/m-00001-of-00002 Q8_0/mmproj-f32",
        ),
        ("mtp-q-Q4_K_M q-Q4_K_M", "mmproj-f16", None, "q-Q4_K_M mmproj-f16"),
    ],
)
def test_which_pair_is_chosen(models, projectors, quant, want):
    kinds = {
        f"{name}.gguf": kind for names, kind in ((models, "qwen2vl"), (projectors, "clip")) for name in names.split()
    }
    repository = SimpleNamespace(name="owner/repo", files=sorted(kinds), architecture=kinds.get, offline=False)
    model = choose_model(repository, quant)
    assert f"{model} {choose_projector(repository, model)}".replace(".gguf", "") == want
    with pytest.raises(QvlError, match="no Q2_K"):
        choose_model(repository, "Q2_K")
