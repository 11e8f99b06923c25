"""Models that are already on the machine: in other programs' stores, and beside their projectors."""

import json
import shutil

import numpy as np
import pytest

import qvl
from qvl.cli import welcome
from qvl.loading.stores import ollama
from qvl_kernels import cache_folder
from tests.support.checkpoints import case
from tests.support.files import rewritten
from tests.support.ollama import OllamaStore, write_blob
from tests.support.serving import script

TEXT, PICTURES, _ = case("one picture")
GREEDY = {"temperature": 0, "max_tokens": 6}


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    return OllamaStore(tmp_path / "ollama")


def contents(folder):
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in folder.rglob("*")}


def test_ollamas_names(store, qwen3, command, png, tmp_path):
    manifest = store.manifest(model=write_blob(qwen3, tmp_path / "blob"), license="MIT")
    blob = store.put("library/qwen3-vl/8b", manifest)
    store.put("library/qwen3-vl/latest", manifest)
    store.put("Someone/reader/v1", manifest)
    store.put("manifests/hf.co/owner/repo/Q4_K_M", manifest)
    store.put("manifests-v2/host%3A5000/team/model/a", manifest)
    before, want = contents(store.root), qvl.load(qwen3.model, qwen3.mmproj).logits(TEXT, PICTURES)
    names = ["qwen3-vl:8b", "Qwen3-VL:8B", "qwen3-vl", "library/qwen3-vl:8b", "registry.ollama.ai/library/qwen3-vl:8b"]
    for name in [*names, "someone/reader:v1", "hf.co/owner/repo:Q4_K_M", "host:5000/team/model:a", blob]:
        np.testing.assert_array_equal(qvl.load(name).logits(TEXT, PICTURES), want)
    question = ["--image", png, "-p", "Hi", "-n", 6, "--temp", 0]
    assert command("-m", "qwen3-vl:8b", *question).out == command(*qwen3.flags, *question).out
    assert "Qwen3-VL" in command("inspect", "qwen3-vl:8b").out
    assert "ollama pull qwen3-vl:2b" in command("-m", "qwen3-vl:2b", *question).err
    assert contents(store.root) == before


def test_ollamas_newer_manifests_come_first_and_may_be_lists(store, qwen2, qwen25):
    store.put("library/m/latest", store.manifest(model=qwen25.model))
    two_files = store.manifest(model=qwen2.model, projector=qwen2.mmproj)
    missing = {"layers": [store.layer("model", "x") | {"digest": "sha256:" + 64 * "0"}]}
    children = [store.manifest(tensor="weights"), missing, {"digest": store.layer("", two_files)["digest"]}]
    store.put("manifests-v2/ollama.com/library/m/latest", {"manifests": children})
    want = qvl.load(qwen2.model, qwen2.mmproj).logits(TEXT, PICTURES)
    blob = ollama.find("m").model
    for name in ("m", blob):
        np.testing.assert_array_equal(qvl.load(name).logits(TEXT, PICTURES), want)


@pytest.mark.parametrize(
    ("manifest", "fact"),
    [
        ({"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "../../../etc"}]}, "no digest"),
        ({"layers": []}, "no GGUF"),
        ([], "cannot follow"),
    ],
)
def test_a_manifest_that_leads_to_no_gguf(store, manifest, fact):
    path = store.root / "manifests/registry.ollama.ai/library/m/latest"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(manifest))
    with pytest.raises(qvl.QvlError, match=fact):
        qvl.load("m")


def test_ollamas_system_prompt_and_parameters_are_defaults(store, qwen2, command, monkeypatch):
    parameters = {"temperature": 0, "top_k": 7, "stop": ["ing"], "num_ctx": 99}
    store.put("library/m/latest", store.manifest(model=qwen2.model, system="Be brief.", params=parameters))
    model, plain = qvl.load("m"), qvl.load(qwen2.model)
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert model.render("Hi") == plain.render(asked)
    own = [{"role": "system", "content": "Be long."}, asked[1]]
    assert model.render(own) == plain.render(own) and model.render("Hi", raw=True) == "Hi"
    assert model.generate("Hi", max_tokens=6).tokens == plain.generate(asked, **GREEDY).tokens
    script(monkeypatch, model, "A thing")
    assert (command("-m", "m", "-p", "Hi").out, model.generate("Hi", stop=[]).text) == ("A th\n", "A thing")


@pytest.mark.parametrize(
    "bad", [{"repeat_penalty": 0}, {"top_p": 1.5}, {"temperature": None}, {"seed": "x"}, {"stop": [""]}, {"stop": None}]
)
def test_an_unusable_parameter_of_ollamas_is_skipped(store, qwen2, command, bad):
    store.put("library/m/latest", store.manifest(model=qwen2.model, params=bad | {"top_k": 7, "num_predict": -2}))
    status, _, err = command("-m", "m", "-p", "Hi", "-n", 1)
    assert status == 0 and f"ignoring a parameter of Ollama's m:latest: {min(bad)}" in err
    assert "Ollama's sampling defaults: top_k 7\n" in err


def test_a_missing_blob_advises_pulling_again(store, qwen2):
    store.put("library/m/latest", store.manifest(model=qwen2.model)).unlink()
    with pytest.raises(qvl.QvlError, match="ollama pull m:latest"):
        qvl.load("m")


def test_quantize_takes_a_stores_name(store, qwen2, command, tmp_path):
    store.put("library/m/t", store.manifest(model=qwen2.model))
    assert command("quantize", "m:t", tmp_path / "a.gguf", "Q8_0").status == 0
    command("quantize", qwen2.model, tmp_path / "b.gguf", "Q8_0")
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()


def test_a_blob_without_a_template_thinks_if_its_renderer_does(store, qwen3, tmp_path):
    blob = write_blob(qwen3, tmp_path / "blob", {"tokenizer.chat_template": None})
    for renderer in ("thinking", "instruct"):
        store.put(f"library/m/{renderer}", store.manifest(f"qwen3-vl-{renderer}", model=blob))
    start = "<|im_start|>user\n<|vision_start|><|image_pad|><|vision_end|>Hi<|im_end|>\n<|im_start|>assistant\n"
    assert qvl.load("m:instruct").render("Hi", PICTURES) == start
    assert qvl.load("m:thinking").render("Hi", PICTURES) == start + "<think>\n"
    assert qvl.load("m:thinking").render("Hi", PICTURES, thinking=False) == start + "<think>\n\n</think>\n\n"


def test_the_one_projector_that_fits_beside_a_model(qwen2, qwen25, command, png, tmp_path):
    model = shutil.copy(qwen2.model, tmp_path / "m.gguf")
    shutil.copy(qwen25.mmproj, tmp_path / "mmproj-other.gguf")
    (tmp_path / "mmproj-cut.gguf").write_bytes(qwen2.mmproj.read_bytes()[:100_000])
    question = ["-m", model, "--image", png, "-p", "Hi", "-n", 6, "--temp", 0]
    assert "without a projector" in command(*question).err

    shutil.copy(qwen2.mmproj, tmp_path / "eyes.gguf")
    status, out, err = command(*question)
    assert (status, out) == (0, command(*question, "--mmproj", qwen2.mmproj).out)
    assert err.count(f"using the projector beside the model: {tmp_path / 'eyes.gguf'}") == 1
    assert "projector" not in command("-m", model, "-p", "Hi", "-n", 1).err.replace(str(tmp_path), "")
    assert "without a projector" in command(*question, "--no-mmproj").err

    shutil.copy(qwen2.mmproj, tmp_path / "again.gguf")
    status, _, err = command(*question)
    assert status == 1 and all(fact in err for fact in ("eyes.gguf", "again.gguf", "--mmproj"))


def test_every_listed_name_runs_and_other_stores_are_not_changed(qwen2, qwen3, command, png, tmp_path, monkeypatch):
    home = tmp_path / "home"

    def put(source, place):
        (home / place).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(source, home / place)

    store = OllamaStore(home / ".ollama" / "models")
    blob = store.put("library/qwen3-vl/8b", store.manifest(model=write_blob(qwen3, tmp_path / "blob")))
    other = rewritten(qwen2.model, tmp_path / "other.gguf", {"general.architecture": "gemma3"})
    store.put("library/gemma3/4b", store.manifest(model=other))
    for place in (".lmstudio/models/pub/tiny-GGUF/", "llama/models--pub--new/snapshots/abc/", "llama/pub_old_"):
        put(qwen2.model, f"{place}tiny-Q4_K_M.gguf")
        put(qwen2.mmproj, f"{place}mmproj-f16.gguf")
    put(qwen3.mmproj, "llama/pub_another_mmproj-Q4_0.gguf")
    (home / "llama/manifest=pub=old=latest.json").write_text("{}")
    places = {"LLAMA_CACHE": home / "llama", "QVL_CACHE": cache_folder()}
    places |= dict.fromkeys(("HOME", "USERPROFILE"), home) | {"OLLAMA_MODELS": "", "LMSTUDIO_HOME": ""}
    before = contents(home)

    for name, value in places.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(home / "hf"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    listed = {each["name"]: each for each in json.loads(command("models", "--json").out) if str(home) in each["path"]}
    pair = qwen2.model.stat().st_size + qwen2.mmproj.stat().st_size
    assert {name: (each["store"], each["bytes"], each["vision"]) for name, each in listed.items()} == {
        "qwen3-vl:8b": ("Ollama", blob.stat().st_size, True),
        "pub/tiny-GGUF/tiny-Q4_K_M.gguf": ("LM Studio", pair, True),
        "pub/new/tiny-Q4_K_M.gguf": ("llama.cpp", pair, True),
        "pub_old_tiny-Q4_K_M.gguf": ("llama.cpp", pair, True),
    }
    status, out, err = command("models")
    assert status == 0 and all(name in out for name in listed) and "gemma3" not in out and "--all" in err
    assert "its architecture is 'gemma3'" in command("models", "--all").out
    question = ["--image", png, "-p", "Hi", "-n", 6, "--temp", 0]
    for name, each in listed.items():
        files = qwen3 if each["store"] == "Ollama" else qwen2
        assert command("-m", name, *question).out == command(*files.flags, *question).out
        refused = command("rm", name)
        assert refused.status == 1 and f"belongs to {each['store']}" in refused.err
    assert contents(home) == before


@pytest.mark.parametrize(("gibibytes", "model"), [(1, "SmolVLM"), (4, "2B"), (6, "4B"), (14, "8B"), (60, "30B")])
def test_qvl_alone_suggests_a_model_that_fits(command, monkeypatch, gibibytes, model):
    monkeypatch.setattr(welcome, "available_memory", lambda: gibibytes << 30)
    status, out, _ = command()
    [chat] = [line for line in out.splitlines() if "--image" in line]
    assert status == 0 and f"{model}-" in chat and "granite-docling" in out and "qvl models" in out
