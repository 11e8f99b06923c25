"""`qvl rm`, `qvl models` and names, on Hugging Face caches that are shared, linked, damaged or unreadable."""

import errno
import hashlib
import json
import os
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants

from qvl.loading.sources import HubOptions, find_model
from qvl.loading.stores import ollama
from qvl.loading.stores.removal import plan_removal
from tests.support.ollama import OllamaStore

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="making links needs a privilege")

# Without a header, a file's name decides whether it is a projector. Each sum of these sizes is distinct.
Q4, Q8, PROJECTOR, SMALL_PROJECTOR = (b"x" * size for size in (1000, 2000, 400, 100))
TWO_MODELS = {"t-Q4_0.gguf": Q4, "t-Q8_0.gguf": Q8, "mmproj-f16.gguf": PROJECTOR}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("qvl.convert.cached.cache_folder", lambda: tmp_path / "qvl")
    for variable in ("HOME", "XDG_CONFIG_HOME", "LMSTUDIO_HOME"):
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama"))
    return tmp_path


def write(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def cache(name, files, revision="a", shared=False):
    """Write a snapshot and return its folder. A file is given as its bytes, or as the path that it links to."""
    repository = Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    snapshot = repository / "snapshots" / revision
    snapshot.mkdir(parents=True)
    (repository / "blobs").mkdir(exist_ok=True)
    write(repository / "refs/main", revision.encode())
    for file, content in files.items():
        if isinstance(content, Path):
            (snapshot / file).symlink_to(content)
            continue
        digest = hashlib.sha256(content).hexdigest()
        if shared:
            write(repository.parent / "blobs" / digest[:2] / digest, content)
            write(repository.parent / "blobs" / digest[:2] / f"{digest}.refs", b"")
            (repository / "blobs" / digest).symlink_to(f"../../blobs/{digest[:2]}/{digest}")
        else:
            write(repository / "blobs" / digest, content)
        (snapshot / file).symlink_to(f"../../blobs/{digest}")
    return snapshot


def put_in_ollama(home, *places):
    store = OllamaStore(home / "ollama")
    for place in places:
        store.put(place, store.manifest(model="weights"))


def listed(command):
    return [each["name"] for each in json.loads(command("models", "--all", "--json").out)]


def blob_bytes(home):
    return sum(
        path.stat().st_size for path in home.glob("hub/**/blobs/**/*") if path.is_file() and not path.is_symlink()
    )


def planned(*names):
    return [removal.size for removal in plan_removal(names)]


def deny(monkeypatch, folder, *functions):
    """Make functions of `os` fail at and below a folder, as they do for a user without permission."""

    def guarded(function):
        def call(path=".", *arguments, **keywords):
            if not isinstance(path, int) and Path(path).is_relative_to(folder):
                raise PermissionError(errno.EACCES, "Permission denied", str(path))
            return function(path, *arguments, **keywords)

        return call

    for name in functions:
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))


@pytest.mark.parametrize("name", ["hf.co/o/r:latest", "hf.co/o/r", "hf.co/o/r:Q8_0", "ollama.com/o/r:Q8_0"])
def test_ollamas_names_are_refused(home, command, name):
    cache("o/r", TWO_MODELS)
    put_in_ollama(home, "manifests/hf.co/o/r/latest", "manifests/hf.co/o/r/Q8_0", "o/r/Q8_0")
    status, _, err = command("rm", name)
    assert status == 1 and "belongs to Ollama" in err and blob_bytes(home) == 3400
    assert planned("o/r:Q8_0") == [2000]


def test_only_a_name_without_a_colon_is_a_whole_repository(home, command):
    cache("o/r", TWO_MODELS)
    for name in ("o/r:", "o/r:latest", "hf.co/o/r:latest", "https://hf.co/o/r:", ""):
        assert command("rm", name).status == 1 and blob_bytes(home) == 3400
    for name in ("o/r", "O/R", "hf.co/o/r", "https://huggingface.co/o/r/tree/main"):
        assert planned(name) == [3401]  # refs/main has one byte


@pytest.mark.parametrize("name", ["o/r:Q4_0", "o/r"])
def test_a_link_out_of_the_cache_is_not_followed(home, command, name):
    outside = write(home / "models/o/r/t-Q4_0.gguf", Q4)
    link = cache("o/r", {outside.name: outside}) / outside.name
    assert planned(name)[0] <= 1  # refs/main has one byte
    assert command("rm", name).status == 0 and outside.exists() and not link.is_symlink()


def test_a_linked_folder_is_not_followed(home, command):
    outside = write(home / "elsewhere/t-Q4_0.gguf", Q4)
    snapshot = cache("o/r", {})
    snapshot.rmdir()
    snapshot.symlink_to(outside.parent)
    assert "outside the cache" in command("rm", "o/r:Q4_0").err
    assert command("rm", "o/r").status == 0 and outside.exists()


@pytest.mark.parametrize("suffix", [":Q4_0", ""])
def test_a_shared_blob_goes_with_its_last_user(home, command, suffix):
    for name in ("a/m", "b/m"):
        cache(name, {"t-Q4_0.gguf": Q4}, shared=True)
    assert planned(f"a/m{suffix}", f"b/m{suffix}")[1] - planned(f"a/m{suffix}")[0] == 1000
    command("rm", f"a/m{suffix}")
    assert listed(command) == ["b/m:Q4_0"] and blob_bytes(home) == 1000
    command("rm", f"b/m{suffix}")
    assert not [*home.glob("hub/blobs/*/*")]


def test_a_shared_blob_stays_if_an_unreadable_repository_may_use_it(home, monkeypatch):
    for name in ("a/m", "b/m"):
        cache(name, {"t-Q4_0.gguf": Q4}, shared=True)
    deny(monkeypatch, home / "hub/models--b--m", "listdir", "scandir")
    assert planned("a/m:Q4_0") == [0]


@pytest.mark.parametrize("name", ["o/r:Q4_0", "o/r"])
def test_a_failed_removal_is_an_error(command, monkeypatch, name):
    cache("o/r", TWO_MODELS)
    deny(monkeypatch, "/", "unlink", "rmdir")
    status, out, err = command("rm", name)
    assert (status, out) == (1, "") and "cannot remove" in err and "Permission denied" in err


def test_a_dangling_link_hides_nothing_else(home, command):
    cache("o/r", {"t-Q4_0.gguf": Q4, "t-Q8_0.gguf": Path("../../blobs/gone"), "loop.gguf": Path("loop.gguf")})
    assert listed(command) == ["o/r:Q4_0"] and planned("o/r:Q4_0") == [1000]
    assert command("rm", "o/r").status == 0 and not [*(home / "hub").iterdir()]


@pytest.mark.parametrize(
    ("folder", "hidden"),
    [("ollama", "m:latest"), ("ollama/blobs", None), ("hub/models--a--m", "a/m:Q4_0"), ("models/l", "l/m/t.gguf")],
)
def test_an_unreadable_folder_is_warned_of(home, command, monkeypatch, folder, hidden):
    for name in ("a/m", "b/m"):
        cache(name, {"t-Q4_0.gguf": Q4})
    put_in_ollama(home, "library/m/latest")
    write(home / "models/l/m/t.gguf", Q4)
    deny(monkeypatch, home / folder, "listdir", "scandir", "stat", "lstat")
    status, out, err = command("models", "--all", "--json")
    assert status == 0 and err.count(f"cannot read {home / folder}: Permission denied") == 1
    assert {each["name"] for each in json.loads(out)} == {"a/m:Q4_0", "b/m:Q4_0", "m:latest", "l/m/t.gguf"} - {hidden}
    assert "Permission denied" in command("inspect", home / folder / "x.gguf").err
    assert hidden or "check its permissions" in ollama.find("m").fault


def test_several_names_are_one_plan(home, command):
    cache("o/r", TWO_MODELS)
    assert planned("o/r:Q4_0", "o/r:Q8_0") == [1000, 2400]
    assert planned("o/r:Q4_0", "O/R:q4_0", "o/r", "o/r", "o/r:Q8_0") == [1000, 2401]  # refs/main has one byte
    said = command("rm", "o/r:Q4_0", "o/r:Q8_0", "--dry-run").out
    done = command("rm", "o/r:Q4_0", "o/r:Q8_0").out
    assert done == said.replace("would remove", "removed").replace("would free", "freed") and blob_bytes(home) == 0


def test_the_last_model_takes_every_projector_from_every_snapshot(home, command):
    cache("o/r", {"t-Q4_0.gguf": Q4, "mmproj-f16.gguf": PROJECTOR})
    cache("o/r", {"t-Q4_0.gguf": Q4, "mmproj-f16.gguf": PROJECTOR, "mmproj-Q8_0.gguf": SMALL_PROJECTOR}, "b")
    assert planned("https://hf.co/o/r/blob/main/t-Q4_0.gguf") == planned("o/r/t-Q4_0.gguf") == [1500]
    assert command("rm", "o/r:Q4_0").status == 0
    assert blob_bytes(home) == 0 and not [*home.glob("hub/*/snapshots/*/*")]


@pytest.mark.parametrize("name", ["o/r/t-Q8_0.gguf", "o/r:latest", "O/R:q8_0", "O/R", "hf.co/O/R:Q8_0"])
def test_other_spellings_find_a_cached_model(qwen2, name):
    snapshot = cache("o/r", {"t-Q8_0.gguf": qwen2.model, "mmproj-f16.gguf": qwen2.mmproj})
    source = find_model(name, HubOptions())
    assert (source.model, source.projector) == (snapshot / "t-Q8_0.gguf", snapshot / "mmproj-f16.gguf")


def test_the_address_of_a_files_panel_is_that_file(home, command):
    cache("o/r", TWO_MODELS)
    for page in ("o/r?", "o/r/tree/main?library=x&"):
        assert planned(f"https://huggingface.co/{page}show_file_info=t-Q8_0.gguf#top") == [2000]
    for file in ("", "config.json"):
        assert command("rm", f"https://huggingface.co/o/r?show_file_info={file}").status == 1
    assert blob_bytes(home) == 3400


@pytest.mark.parametrize("name", ["o/r:Q4_0", "o/r"])
def test_the_users_own_files_stay(home, command, name):
    snapshot = cache("o/r", {"t-Q4_0.gguf": Q4, "mmproj-f16.gguf": PROJECTOR})
    conversion = home / "qvl/converted/o--r/a-v1-q8_0"
    converted = write(conversion / "m.gguf", Q8), write(conversion / "manifest.json", b'{"m.gguf": {}}')
    places = snapshot / "mmproj-mine.gguf", snapshot.parents[1] / "notes.txt", conversion / "mine-Q4_K_M.gguf"
    own = [write(path, b"mine") for path in places]
    status, out, _ = command("rm", name)
    assert status == 0 and blob_bytes(home) == 0 and all(path.exists() for path in own)
    if name == "o/r":
        assert all(f"{path} stays" in out for path in own) and not any(path.exists() for path in converted)


def test_a_second_removal_leaves_what_the_first_did(home, command, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_SYMLINKS", True)
    snapshot = cache("o/r", {"t-Q4_0.gguf": Q4})
    own = [write(snapshot / name, Q4) for name in ("mine-Q4_0.gguf", "notes.json", "README.md")]
    for _ in range(2):
        command("rm", "o/r")
        assert all(path.exists() for path in own) and blob_bytes(home) == 0


def test_without_links_only_a_models_files_go(home, command, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_SYMLINKS", True)
    snapshot = cache("o/r", {})
    model, notes = write(snapshot / "t-Q4_0.gguf", Q4), write(snapshot / "answers.jsonl", b"mine")
    assert command("rm", "o/r").status == 0 and notes.exists() and not model.exists()
