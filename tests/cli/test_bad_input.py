"""Each mistake gets one line that names the file, the cause and the fix, before any long work."""

import struct

import numpy as np
import pytest

from qvl.engine import memory
from qvl.system import machine
from qvl_kernels import Program
from tests.support.checkpoints import converted, write_qwen
from tests.support.files import rewritten


@pytest.fixture
def refused(command, monkeypatch):
    def check(arguments, *facts, before_any_work=True):
        with monkeypatch.context() as patch:
            if before_any_work:
                patch.delattr(Program, "steps")
            status, out, err = command(*arguments, "-p", "Hi", "--log-disable")
        assert (status, out) == (1, "")
        [line] = [line for line in err.splitlines() if "compiling" not in line]
        assert line.startswith("qvl: error: ")
        assert all(str(fact) in line for fact in facts), line

    return check


def test_files_in_the_wrong_places(refused, qwen25, qwen2, png):
    model, mmproj = qwen25.model, qwen25.mmproj
    refused(["-m", model, "--mmproj", model], model, "the model itself", "mmproj-")
    refused(["-m", model, "--mmproj", qwen2.model], qwen2.model, "a language model")
    refused(["-m", mmproj, "--mmproj", model], model, mmproj, "swapped")
    refused(["-m", mmproj], mmproj, "is a projector")
    refused(["-m", model, "--no-mmproj", "--image", png], model, png, "--mmproj")
    refused(["-m", png], png, "not a GGUF")
    refused(["-m", "models/absent.gguf"], "absent", "No such file")
    refused(["-m", qwen25.folder], "qvl convert")
    refused([*qwen25.flags, "--image", model], model, "not a picture")
    refused([], "-m", "-hf")


def test_a_projector_of_another_size_or_family(refused, qwen25, qwen2, tmp_path):
    narrow = converted(write_qwen(tmp_path / "narrow", hidden_size=256, num_attention_heads=2))
    refused(["-m", qwen25.model, "--mmproj", narrow.mmproj], narrow.mmproj, qwen25.model, "another size", 256, 512)
    refused(["-m", qwen25.model, "--mmproj", qwen2.mmproj], qwen2.mmproj, "another family", "Qwen2-VL", "Qwen2.5-VL")
    published = {"qvl.vision_family": None, "general.name": "Qwen2.5 VL 7B Instruct", "qwen2vl.context_length": 128000}
    refused(["-m", rewritten(qwen25.model, tmp_path / "m.gguf", published), "--mmproj", qwen2.mmproj], "another family")
    gemma = rewritten(qwen25.mmproj, tmp_path / "p.gguf", {"clip.projector_type": "gemma3"})
    refused(["-m", qwen25.model, "--mmproj", gemma], gemma, "gemma3")


def test_split_files(refused, qwen25, tmp_path):
    rewritten(qwen25.model, tmp_path / "m.gguf", split_max_tensors=15)
    first, second, third = sorted(tmp_path.glob("m-*"))
    refused(["-m", second], second, first.name)
    third.write_bytes(second.read_bytes())
    refused(["-m", first], third, "not part 3")
    second.unlink()
    refused(["-m", first], first, second.name, "missing")


@pytest.mark.parametrize(
    ("keys", "fact"),
    [
        ({"general.architecture": "mamba"}, "mamba"),
        ({"qwen2vl.rope.scaling.type": "longrope"}, "longrope"),
        ({"qwen2vl.rope.scaling.yarn_log_multiplier": 0.1}, "yarn_log_multiplier"),
        ({"qwen2vl.rope.dimension_sections": [16, 16, 16, 16]}, "sections"),
        ({"qwen2vl.embedding_length": 1024}, "token_embd.weight"),
        ({"qwen2vl.block_count": 2}, "blk.2."),
        ({"qwen2vl.block_count": 4}, "blk.3."),
        ({"qwen2vl.attention.head_count_kv": 3}, "3 KV heads"),
        ({"qwen2vl.context_length": None}, "context_length"),
        ({"tokenizer.ggml.pre": "tekken"}, "tekken"),
    ],
    ids=str,
)
def test_unknown_or_inconsistent_metadata(refused, qwen25, tmp_path, keys, fact):
    refused(["-m", rewritten(qwen25.model, tmp_path / "m.gguf", keys)], "m.gguf", fact)


@pytest.mark.parametrize(("type_id", "name"), [(15, "Q8_K"), (200, "200")])
def test_an_unknown_tensor_type(refused, qwen25, tmp_path, type_id, name):
    entry = b"blk.2.ffn_up.weight" + struct.pack("<IQQ", 2, 512, 768)
    (tmp_path / "m.gguf").write_bytes(
        qwen25.model.read_bytes().replace(entry + bytes(4), entry + struct.pack("<I", type_id))
    )
    refused(["-m", tmp_path / "m.gguf"], "m.gguf", "blk.2.ffn_up.weight", name, "Q8_0")


def test_a_prompt_that_cannot_fit(refused, qwen2, model, png):
    tokens = len(model.logits("Hi", [png]))
    refused([*qwen2.flags, "--image", png, "-c", 40], f"{tokens} tokens", "context of 40", "--ctx-size")
    refused([*qwen2.flags, "--image", png, "--image-min-tokens", 10**9], "context of 8192")


def test_a_request_that_cannot_fit_in_memory(refused, qwen2, png, monkeypatch):
    monkeypatch.setattr(memory, "available_memory", lambda: 100 << 20)
    refused(
        [*qwen2.flags, "--image", png, "--image-min-tokens", 4000],
        qwen2.model,
        "100.0 MiB is free",
        "--image-max-tokens",
    )


def test_weights_larger_than_memory_only_warn(command, qwen2, monkeypatch):
    monkeypatch.setattr(machine, "available_memory", lambda: 1 << 20)
    status, _, err = command(*qwen2.flags, "-p", "Hi", "-n", 1)
    assert status == 0
    assert "very slow" in err


@pytest.mark.parametrize("precision", ["fast", "exact"])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("part", "tensor"),
    [
        ("mmproj", "v.blk.1.attn_k.weight"),
        ("model", "blk.0.attn_k.weight"),
        ("model", "blk.2.ffn_gate.weight"),
        ("model", "output.weight"),
    ],
)
def test_a_nan_is_an_error(refused, qwen2, png, tmp_path, part, tensor, poison, precision):
    files = {"model": qwen2.model, "mmproj": qwen2.mmproj}
    files[part] = rewritten(files[part], tmp_path / "nan.gguf", edit=lambda tensors: tensors[tensor].put(1234, poison))
    arguments = ["-m", files["model"], "--mmproj", files["mmproj"], "--image", png, "--precision", precision]
    refused(arguments, "nan.gguf", "NaN", before_any_work=False)
