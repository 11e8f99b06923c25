import json
import shutil

import gguf

import qvl
from qvl_kernels import FAST_CACHE_TYPE
from tests.support.checkpoints import picture
from tests.support.files import rewritten


def test_a_model_and_what_fits_it(qwen25, qwen2, command, tmp_path):
    model, fitting = shutil.copy(qwen25.model, tmp_path / "m.gguf"), shutil.copy(qwen25.mmproj, tmp_path / "b.gguf")
    shutil.copy(qwen2.mmproj, tmp_path / "a.gguf")
    (tmp_path / "broken.gguf").write_text("<html>")
    facts = json.loads(command("inspect", model, "--json", "-c", 1000, "--image-size", "250x70").out)
    reader, memory = gguf.GGUFReader(model), facts["memory"]
    assert (facts["family"], facts["quantization"], facts["fits"]["files"]) == ("Qwen2.5-VL", "F32", [str(fitting)])
    assert facts["types"] == {"F32": {"tensors": 38, "bytes": sum(tensor.n_bytes for tensor in reader.tensors)}}
    assert facts["chat_template"] == reader.fields["tokenizer.chat_template"].contents()
    assert memory["weights"] == model.stat().st_size + fitting.stat().st_size
    head_bytes = 128 * 2 + 4 * (FAST_CACHE_TYPE == "int16")  # int16 has a scale
    assert memory["kv_cache"] == 1024 * 3 * 2 * 2 * head_bytes  # tokens, layers, keys and values, heads
    [read] = qvl.load(model, fitting).generate("", [picture(250, 70)], max_tokens=0).pictures
    assert (tuple(memory["picture"]["read_at"]), memory["picture"]["tokens"]) == (read.read_at, read.tokens)

    assert json.loads(command("inspect", fitting, "--json").out)["fits"]["files"] == [str(model)]
    assert "another family" in command("inspect", model, "--mmproj", qwen2.mmproj).err


def test_a_file_that_cannot_run_is_still_described(qwen2, command, tmp_path):
    keys = {"general.architecture": "mamba", "general.name": "\x1b[2Jred"}
    status, out, _ = command("inspect", rewritten(qwen2.model, tmp_path / "m.gguf", keys), "--tensors", "--template")
    assert status == 0 and "\x1b" not in out
    assert all(fact in out for fact in ("cannot run", "mamba", "blk.2.ffn_up.weight", "768 x 512", "<|im_start|>"))
    assert (
        "cannot run" in command("inspect", rewritten(qwen2.model, tmp_path / "n.gguf", {"tokenizer.ggml.pre": "?"})).out
    )
