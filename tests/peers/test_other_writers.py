"""The test checkpoints as llama.cpp's converter and Ollama write them: qvl must agree with transformers there too."""

import functools
import os
import re
import shutil
import subprocess

import gguf
import numpy as np
import pytest

import qvl
from qvl.files.gguf import GgufFile
from qvl.files.tensor import type_name
from qvl.models.families import ARCHITECTURES
from qvl.models.features import unknown_keys
from qvl.models.normalize import open_model
from qvl.text.bpe import default_pre_tokenizer
from tests.peers.test_adapters import tuned
from tests.peers.test_families import EXACT, check_agreement
from tests.support.checkpoints import Generated, case, converted
from tests.support.files import keys_of, write_gguf
from tests.support.llama_converter import llama_source, run_converter
from tests.support.numbers import relative_error
from tests.support.ollama import write_blob
from tests.support.published_form import CLASSES, as_published
from tests.support.serving import free_port, until

IN_OLLAMA = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
TEXT_ONLY = ("qwen2", "qwen3", "qwen3_moe")
FIXTURES = {"qwen2_vl": "qwen2", "qwen2_5_vl": "qwen25", "qwen2_5_omni": "omni"}


@pytest.fixture(scope="module")
def checkpoint(request, generated, tmp_path_factory):
    @functools.cache
    def folder(kind):
        files = request.getfixturevalue(FIXTURES[kind]) if kind in FIXTURES else generated(kind)
        return as_published(files.folder, tmp_path_factory.mktemp(kind) / "tiny")

    return folder


@pytest.fixture(scope="module")
def by_llama_cpp(checkpoint, tmp_path_factory):
    @functools.cache
    def files(kind, *flags):
        source, folder = checkpoint(kind), tmp_path_factory.mktemp("llama")
        model, mmproj = folder / "model.gguf", None if kind in TEXT_ONLY else folder / "mmproj-model.gguf"
        calls = [[source, "--outtype", "f32", "--outfile", model, *flags]]
        calls += [[source, "--outtype", "f32", "--outfile", mmproj, "--mmproj"]] if mmproj else []
        run_converter("convert_hf_to_gguf.py", *calls, pre=default_pre_tokenizer(kind.replace("_", "")))
        return Generated(source, model, mmproj)

    return files


def same_mtp_block(model, reference):
    """Whether both guess from the same weights."""
    ours, theirs = (open_model(each).tensors for each in (reference, model))
    block = next(name for name in ours if ".nextn." in name).partition("nextn")[0]
    for name in (name for name in ours if name.startswith(block)):
        np.testing.assert_allclose(theirs[name].floats().ravel(), ours[name].floats().ravel(), atol=1e-6, err_msg=name)
    return qvl.load(model)._engine.runner.drafter is not None


@pytest.mark.parametrize("kind", CLASSES)
def test_files_from_llama_cpps_converter(by_llama_cpp, kind):
    files = by_llama_cpp(kind)
    assert not unknown_keys(open_model(files.model))
    for name in ["no picture"] if kind in TEXT_ONLY else ["two pictures", "ragged windows", "no picture"]:
        if kind == "qwen2_5_omni":  # tests/peers/test_video_and_sound.py holds our own files of it to transformers
            text, pictures, _ = case(name)
            ours = converted(files.folder)
            got, want = (qvl.load(e.model, e.mmproj, precision="exact").logits(text, pictures) for e in (files, ours))
            assert relative_error(got, want) < EXACT
        else:  # its converter does not store the least size of a picture
            check_agreement(files.folder, name, files.model, files.mmproj, image_min_tokens=4)
    if kind == "qwen3_5":
        assert {"blk.0.attn_qkv_gate.weight", "blk.0.ssm_beta_alpha.weight"} <= GgufFile(files.model).tensors.keys()
    if kind.startswith("qwen3_5"):
        assert same_mtp_block(files.model, converted(files.folder).model)


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_5_moe"])
def test_its_optional_merges(by_llama_cpp, kind):
    files = by_llama_cpp(kind, "--fuse-qkv", "--fuse-gate-up-exps")
    names = GgufFile(files.model).tensor_names
    assert ("blk.0.attn_qkv.bias" if kind == "qwen2_5_vl" else "blk.0.ffn_gate_up_exps.weight") in names
    check_agreement(files.folder, "two pictures", files.model, files.mmproj, image_min_tokens=4)


@pytest.mark.filterwarnings("ignore")
def test_its_adapter_on_its_merged_qwen35(by_llama_cpp, tmp_path):
    files, (text, pictures, parts) = by_llama_cpp("qwen3_5"), case("ragged windows")
    truth = tuned(files, tmp_path / "peft", target_modules=r".*language_model.*(_proj|in_proj_(qkv|z|a|b))")
    call = [tmp_path / "peft", "--base", files.folder, "--outtype", "f32", "--outfile", tmp_path / "lora.gguf"]
    run_converter("convert_lora_to_gguf.py", call)
    model = qvl.load(files.model, files.mmproj, precision="exact", lora=tmp_path / "lora.gguf", image_min_tokens=4)
    assert relative_error(model.logits(text, pictures), truth.logits(parts, pictures)) < EXACT


def test_a_merged_qwen35_is_quantized_to_llama_cpps_types(by_llama_cpp, command, tmp_path):
    import llama_cpp

    source, ours, theirs = by_llama_cpp("qwen3_5").model, tmp_path / "ours.gguf", tmp_path / "theirs.gguf"
    assert command("quantize", source, ours, "Q4_K_M").status == 0
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(theirs), settings) == 0
    got, want = ({name: each.type_name for name, each in GgufFile(path).tensors.items()} for path in (ours, theirs))
    assert got == want


def test_every_tensor_type_in_ggml_has_its_name():
    listed = re.findall(r"GGML_TYPE_(\w+) *= (\d+),", (llama_source() / "ggml/include/ggml.h").read_text())
    assert len(listed) > 40
    assert [type_name(int(number)) for name, number in listed if name != "COUNT"] == [name for name, _ in listed[:-1]]


# What llama.cpp reads for every model, and what changes no logit of a model that generates text with attention.
WITHOUT_EFFECT = r".*(_swa|pooling_type|embedding_length_out|features_length|(posnet|convnext)\..*)"


def test_every_key_that_llama_cpp_reads_for_our_architectures_is_followed_or_refused(qwen2):
    source = llama_source() / "src"
    names = dict(re.findall(r'(LLM_KV_\w+), *"%s(\.[^"]*)"', (source / "llama-arch.cpp").read_text("utf-8")))
    common = re.findall(
        r"(?s)\nvoid llama_model_base::load_hparams.*?\n}", (source / "llama-model.cpp").read_text("utf-8")
    )
    code = "".join(common) + "".join((source / "models" / f"{each}.cpp").read_text("utf-8") for each in ARCHITECTURES)
    keys = {f"qwen2vl{names[each]}": 1 for each in re.findall(r"LLM_KV_\w+", code) if each in names}
    assert len(keys) > 30
    file = GgufFile(qwen2.model)
    assert not [
        key for key in unknown_keys(file.view(file.metadata | keys, {})) if not re.fullmatch(WITHOUT_EFFECT, key)
    ]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    """Runs Ollama's command against a server of its own, on the loopback interface and with an empty store."""
    assert shutil.which("ollama"), "ollama is not on PATH: see docs/testing.md"
    home = tmp_path_factory.mktemp("ollama")
    host = f"127.0.0.1:{free_port()}"
    environment = os.environ | {"HOME": str(home), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    environment["OLLAMA_MODELS"] = str(home / "models")

    def run(*arguments):
        return subprocess.run(["ollama", *map(str, arguments)], env=environment, capture_output=True, text=True)

    def create(name, modelfile, *flags):
        (home / "Modelfile").write_text(modelfile)
        done = run("create", name, "-f", home / "Modelfile", *flags)
        assert done.returncode == 0, done.stderr[-2000:]

    with (
        subprocess.Popen(
            ["ollama", "serve"], env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        ) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            until(lambda: run("list").returncode == 0)
            patch.setenv("OLLAMA_MODELS", environment["OLLAMA_MODELS"])
            yield create
        finally:
            server.terminate()


@pytest.mark.parametrize("kind", [*IN_OLLAMA, "qwen2"])
def test_models_that_ollama_imported(ollama, checkpoint, tmp_path, kind):
    folder = checkpoint(kind)
    ollama(f"{kind}:tiny", f"FROM {folder}")
    for name in ["no picture"] if kind in TEXT_ONLY else ["two pictures", "ragged windows", "enlarged"]:
        check_agreement(folder, name, f"{kind}:tiny")
    [blob] = qvl.load(f"{kind}:tiny")._engine.info.files.model
    assert not unknown_keys(open_model(blob))
    if kind in IN_OLLAMA:
        ours = converted(folder)
        real, look_alike = GgufFile(blob), GgufFile(write_blob(ours, tmp_path / "look-alike"))
        assert real.tensors.keys() == look_alike.tensors.keys()
        for name, tensor in real.tensors.items():
            np.testing.assert_allclose(look_alike.tensors[name].floats(), tensor.floats(), atol=1e-6, err_msg=name)
        for key in (
            key for key in look_alike.metadata if key.startswith(real.architecture) and "feed_forward" not in key
        ):
            np.testing.assert_allclose(look_alike.metadata[key], real.metadata[key], err_msg=key)
    if kind.startswith("qwen3_5"):
        assert same_mtp_block(blob, ours.model)


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5"])
def test_a_model_that_ollama_quantized(ollama, checkpoint, tmp_path, kind):
    """The yardstick is the same blob with every tensor dequantized by the gguf package."""
    ollama(f"{kind}:q4", f"FROM {checkpoint(kind)}", "--quantize", "q4_K_M")
    model, (text, pictures, _) = qvl.load(f"{kind}:q4", precision="exact"), case("two pictures")
    reader = gguf.GGUFReader(model._engine.info.files.model[0])
    assert "Q4_K" in {each.tensor_type.name for each in reader.tensors}
    keys = keys_of(reader)
    tensors = {each.name: gguf.dequantize(each.data, each.tensor_type) for each in reader.tensors}
    plain = qvl.load(write_gguf(tmp_path / "f32", keys["general.architecture"], keys, tensors), precision="exact")
    assert relative_error(model.logits(text, pictures), plain.logits(text, pictures)) < EXACT


def test_a_modelfile_with_two_ggufs_a_system_prompt_and_parameters(ollama, qwen2):
    lines = f'FROM {qwen2.model}\nFROM {qwen2.mmproj}\nSYSTEM """Be brief."""\nPARAMETER temperature 0\n'
    ollama("someone/Brief", lines + "PARAMETER num_predict 6\nMESSAGE user Hi\nMESSAGE assistant Yes?")
    text, pictures, _ = case("one picture")
    turns = zip(("system", "user", "assistant", "user"), ("Be brief.", "Hi", "Yes?", text), strict=True)
    messages = [{"role": role, "content": content} for role, content in turns]
    want = qvl.load(qwen2.model, qwen2.mmproj).generate(messages, pictures, temperature=0, max_tokens=6)
    assert qvl.load("someone/brief").generate(text, pictures).tokens == want.tokens
