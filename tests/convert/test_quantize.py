import os
import shutil
import signal
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

import qvl
import qvl.convert.writer
from qvl.cli.quantize_flags import TYPES
from qvl.convert.encoding import Guide, encoded
from qvl.convert.mixes import MIXES
from qvl_kernels import Compute, Program
from qvl_kernels.quantize_bytes import quantize_q8_0
from tests.support.checkpoints import converted
from tests.support.files import keys_of, rewritten
from tests.support.numbers import dequantize, relative_error


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


BOUNDS = {"Q2_K": 0.27, "Q3_K": 0.15, "IQ4_XS": 0.077, "IQ4_NL": 0.076, "Q4_K": 0.072, "Q5_K": 0.0365, "Q6_K": 0.018}


@pytest.mark.parametrize("name", BOUNDS)
def test_k_quants_as_the_gguf_package_reads_them(name):
    """Plain rounding between each run's extremes errs by 7.8%, 3.8% and 1.9% on these, with 4, 5 and 6 bits."""
    values = np.random.default_rng(0).standard_normal((301, 768), np.float32)
    assert relative_error(dequantize(name, encoded(values, name, 2)), values) < BOUNDS[name]


@pytest.mark.parametrize("guide", [None, Guide(np.ones(256, np.float32))], ids=["plain", "guided"])
@pytest.mark.parametrize("name", BOUNDS)
def test_awkward_blocks(name, guide):
    noise = np.random.default_rng(0).standard_normal(256, np.float32)
    rows = np.float32([np.ones(256), -np.ones(256), np.eye(256)[7], np.abs(noise), 1e-2 * noise, 1e4 * noise])
    for got, want in zip(dequantize(name, encoded(rows, name, 1, guide)), rows, strict=True):
        assert relative_error(got, want) < max(0.08, 1.2 * BOUNDS[name] * (name[:2] != "Q4"))
    assert not dequantize(name, encoded(np.float32([0 * noise, 1e-30 * noise]), name, 1, guide)).any()


@pytest.mark.parametrize("name", MIXES)
def test_every_type_keeps_the_weights_and_the_keys(qwen2, command, tmp_path, name):
    assert name in TYPES
    assert command("quantize", qwen2.model, tmp_path / "q.gguf", name.lower())[:2] == (0, f"{tmp_path / 'q.gguf'}\n")
    before, after = gguf.GGUFReader(qwen2.model), gguf.GGUFReader(tmp_path / "q.gguf")
    # Codes of n bits span a run's 4.2 to 4.8 standard deviations, and rounding errs by a step / sqrt(12).
    bound = 1.45 * 2 ** -int(name.removeprefix("I")[1]) if "Q" in name else 2e-3
    for old, new in zip(before.tensors, after.tensors, strict=True):
        assert relative_error(gguf.dequantize(new.data, new.tensor_type), old.data) < bound
    keys = [{key: (field.types, field.contents()) for key, field in each.fields.items()} for each in (before, after)]
    assert keys[1].pop("general.file_type")[1] == gguf.LlamaFileType["ALL_F32" if name == "F32" else f"MOSTLY_{name}"]
    del keys[0]["general.file_type"]
    assert keys[0] == keys[1]


@pytest.mark.slow
def test_rows_that_do_not_divide_fall_back_and_are_reported(qwen25, command, tmp_path, png):
    status, _, err = command("quantize", qwen25.mmproj, tmp_path / "p.gguf", "Q4_K_M")
    types = types_in(tmp_path / "p.gguf")
    names = ("v.blk.0.attn_q", "v.blk.2.attn_v", "v.blk.0.ffn_down", "mm.2", "v.patch_embd")
    assert [types[f"{name}.weight"] for name in names] == ["Q5_0", "Q8_0", "F16", "Q6_K", "F32"]
    assert status == 0 and "rows of 428" in err and "fall back to F16: ffn_down" in err
    got, want = (qvl.load(qwen25.model, each).logits("Hi", [png]) for each in (tmp_path / "p.gguf", qwen25.mmproj))
    assert relative_error(got, want) < 0.2


def test_converting_equals_quantizing_whatever_the_threads_and_splits(qwen2, command, tmp_path):
    files = converted(qwen2.folder, "q5_k_m")
    assert (files.model.name, files.mmproj.name) == ("tiny-Q5_K_M.gguf", "mmproj-tiny-Q8_0.gguf")
    rewritten(qwen2.model, tmp_path / "m.gguf", split_max_tensors=15)
    assert command("quantize", min(tmp_path.glob("m-*")), tmp_path / "q.gguf", "Q5_K", 1).status == 0
    assert (tmp_path / "q.gguf").read_bytes() == files.model.read_bytes()


def test_nothing_is_lost(qwen2, command, tmp_path, monkeypatch):
    def refused(*arguments):
        before = {path: path.read_bytes() for path in tmp_path.iterdir()}
        status, out, err = command("quantize", *arguments)
        assert (status, out) == (1, "")
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
        return err

    source, target = shutil.copy(qwen2.model, tmp_path / "in.gguf"), tmp_path / "out.gguf"
    assert command("quantize", source, target, "Q8_0").status == 0
    assert "input itself" in refused(source, source, "Q4_0")
    assert "another kind of file" in refused(source, shutil.copy(qwen2.mmproj, tmp_path), "Q4_0")
    assert "blk.3" in refused(rewritten(source, tmp_path / "short.gguf", {"qwen2vl.block_count": 5}), target, "Q4_0")
    assert "Q4_K_M" in refused(source, target, "IQ2_XS")
    assert "--allow-requantize" in refused(target, source, "Q4_0")
    assert "folder" in refused(source, tmp_path, "Q4_0")
    assert "check the folder" in refused(source, tmp_path / "absent" / "out.gguf", "Q4_0")
    rewritten(qwen2.model, source, edit=lambda tensors: tensors["blk.2.ffn_up.weight"].put(9, np.nan))
    assert "blk.2.ffn_up.weight holds NaN" in refused(source, target, "Q4_K_M")
    assert command("quantize", "--allow-requantize", target, source, "Q4_0").status == 0
    assert types_in(source)["blk.0.attn_q.weight"] == "Q4_0"
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    assert "1.0 MiB free" in refused(qwen2.model, target, "Q4_0")


@pytest.mark.parametrize(
    ("flags", "want"),
    [
        (["--pure"], {"output": "Q4_K", "blk.2.attn_v": "Q4_K"}),
        (["--leave-output-tensor", "--output-tensor-type", "q8_0"], {"output": "F32", "blk.2.attn_v": "Q6_K"}),
        (["--output-tensor-type", "q8_0", "--token-embedding-type", "F16"], {"output": "Q8_0", "token_embd": "F16"}),
        (
            ["--tensor-type", r"BLK\.[01]\.attn_q=q3_k", "--tensor-type", "attn_q=IQ4_XS"],
            {"blk.1.attn_q": "Q3_K", "blk.2.attn_q": "IQ4_XS", "blk.2.attn_norm": "F32"},
        ),
    ],
)
def test_the_types_that_flags_ask_for(qwen2, command, tmp_path, flags, want):
    assert command("quantize", *flags, qwen2.model, tmp_path / "q.gguf", "Q4_K_M").status == 0
    types = types_in(tmp_path / "q.gguf")
    assert {name: types[f"{name}.weight"] for name in want} == want


def test_a_tensor_type_for_the_model_leaves_its_tower_alone(qwen2, command, tmp_path):
    flags = "--mmproj", qwen2.mmproj, "--tensor-type", "attn_v=q4_0", "--tensor-type", r"v\.blk\.1\.attn_k=f16"
    assert command("quantize", qwen2.model, tmp_path / "q.gguf", "Q8_0", *flags).status == 0
    types = types_in(tmp_path / "q.gguf") | types_in(tmp_path / "mmproj-q.gguf")
    names = "blk.1.attn_v", "v.blk.1.attn_v", "blk.1.attn_k", "v.blk.1.attn_k"
    assert [types[f"{name}.weight"] for name in names] == ["Q4_0", "Q8_0", "Q8_0", "F16"]


def test_the_other_forms_of_llama_quantize(qwen2, command, tmp_path):
    source = shutil.copy(qwen2.model, tmp_path / "in.gguf")
    (tmp_path / "types").write_bytes("ffn_up=q8_0\r\n\r\n ffn_gate=Q5_0".encode("utf-8-sig"))
    flags = "--tensor-type-file", tmp_path / "types", "--override-kv", "general.name=str:a=b:c", "--max-buffer-size", 9
    plan = command("quantize", "--dry-run", *flags, source, "q4_0").out
    assert "3 Q8_0" in plan and "3 Q5_0" in plan and not [*tmp_path.glob("ggml*")]
    assert command("quantize", *flags, source, "q4_0", 1).out == f"{tmp_path / 'ggml-model-Q4_0.gguf'}\n"
    assert keys_of(gguf.GGUFReader(tmp_path / "ggml-model-Q4_0.gguf"))["general.name"] == "a=b:c"
    assert command("quantize", tmp_path / "ggml-model-Q4_0.gguf", tmp_path / "copy.gguf", "COPY").status == 0
    assert (tmp_path / "copy.gguf").read_bytes() == (tmp_path / "ggml-model-Q4_0.gguf").read_bytes()

    rewritten(source, tmp_path / "m.gguf", split_max_tensors=15)
    parts = command("quantize", "--keep-split", min(tmp_path.glob("m-*")), tmp_path / "s.gguf", "F32").out.split()
    assert [*map(types_in, parts)] == [*map(types_in, sorted(tmp_path.glob("m-*")))] and len(parts) == 3
    np.testing.assert_array_equal(qvl.load(parts[0]).logits("Hi"), qvl.load(source).logits("Hi"))

    assert command("quantize", "--prune-layers", 1, source, tmp_path / "p.gguf", "F32").status == 0
    before, after = (
        {each.name: each.data for each in gguf.GGUFReader(path).tensors} for path in (source, tmp_path / "p.gguf")
    )
    np.testing.assert_array_equal(after["blk.1.ffn_up.weight"], before["blk.2.ffn_up.weight"])
    assert "blk.2.ffn_up.weight" not in after and np.isfinite(qvl.load(tmp_path / "p.gguf").logits("Hi")).all()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tensor-type", "attn_v"], "such as attn_v=q8_0"),
        (["--tensor-type", "attn_(=q8_0"], "no regular expression"),
        (["--tensor-type", "attn_v=q4_k_m"], "Q4_K,"),
        (["--override-kv", "a=int:x"], "KEY=int:1"),
        (["--override-kv", "general.alignment=int:64"], "cannot be overridden"),
        (["--prune-layers", "3"], "0 to 2"),
        (["--include-weights", "attn"], "needs --imatrix"),
        (["--chunks", 3], "needs --calibration"),
    ],
)
def test_bad_flags(qwen2, command, tmp_path, flags, message):
    status, _, err = command("quantize", *flags, qwen2.model, tmp_path / "q.gguf", "Q4_0")
    assert status == 1 and message in err and not [*tmp_path.iterdir()]


@pytest.mark.skipif(os.name == "nt", reason="there a killed process runs no more code")
def test_a_killed_run_leaves_no_part_behind(qwen2, command, tmp_path, monkeypatch):
    monkeypatch.setattr(qvl.convert.writer, "_add_key", lambda *_: signal.raise_signal(signal.SIGTERM))
    monkeypatch.setattr(gguf.GGUFWriter, "add_architecture", lambda writer: writer.path.touch())
    assert command("quantize", qwen2.model, tmp_path / "q.gguf", "Q8_0").status == 143
    assert not [*tmp_path.iterdir()] and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_q8_0_has_the_bytes_of_the_gguf_package():
    rng = np.random.default_rng(0)
    floats = rng.standard_normal((300, 256), np.float32) * np.geomspace(1e-44, 1e4, 300, dtype=np.float32)[:, None]
    floats[0], floats[1] = 0, rng.integers(-254, 255, 256) / 2  # zeros, and halves to round
    floats[1, ::32] = 127
    ours = quantize_q8_0(program := Program(Compute(2)), floats)
    program.run()
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(ours, gguf.quantize(floats, gguf.GGMLQuantizationType.Q8_0))
