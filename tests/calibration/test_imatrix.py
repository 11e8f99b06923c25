"""`qvl imatrix` and `--imatrix`. The peers' tier compares them with llama.cpp's tools."""

import struct

import gguf
import numpy as np
import pytest

import qvl
from tests.support.files import keys_of, rewritten
from tests.support.numbers import dequantize, relative_error
from tests.support.reference import Reference


def arrays_in(path):
    return {each.name: dequantize(each.tensor_type.name, each.data) for each in gguf.GGUFReader(path).tensors}


@pytest.fixture
def imatrix(qwen2, command, text, tmp_path):
    assert (
        command("imatrix", "-m", qwen2.model, "-f", text, "-c", 128, "--no-ppl", "-o", tmp_path / "i.gguf").status == 0
    )
    return tmp_path / "i.gguf"


def test_the_sums_are_those_of_every_token_and_files_merge(qwen2, command, text, imatrix, tmp_path):
    tokens = Reference(qwen2.folder).tokenizer.encode(text.read_text("utf-8")).ids
    tokens = tokens[: len(tokens) // 128 * 128]
    weights, sums = arrays_in(qwen2.model), arrays_in(imatrix)
    x = weights["token_embd.weight"][tokens]
    normed = x / np.sqrt(np.square(x).mean(axis=1, keepdims=True) + 1e-6) * weights["blk.0.attn_norm.weight"]
    assert relative_error(sums["blk.0.attn_v.weight.in_sum2"].ravel(), np.square(normed).sum(axis=0)) < 1e-4
    assert sums["blk.2.ffn_down.weight.counts"] == len(tokens) and "output.weight.counts" not in sums
    keys = keys_of(gguf.GGUFReader(imatrix))
    assert [keys[f"imatrix.{key}"] for key in ("datasets", "chunk_count", "chunk_size")] == [
        ["text.txt"],
        len(tokens) // 128,
        128,
    ]

    assert command("imatrix", "--in-file", imatrix, "--in-file", imatrix, "-o", tmp_path / "two.gguf").status == 0
    assert all(np.allclose(each, 2 * sums[name]) for name, each in arrays_in(tmp_path / "two.gguf").items())


def test_both_forms_guide_the_rounding(qwen2, command, imatrix, tmp_path):
    name = "blk.1.ffn_up.weight"
    importances = np.where(np.arange(512) % 32 == 3, 500, 1).astype("<f4")
    entry = struct.pack("<i", len(name)) + name.encode() + struct.pack("<ii", 2, 512) + (2 * importances).tobytes()
    (tmp_path / "i.dat").write_bytes(struct.pack("<i", 1) + entry + struct.pack("<ii", 9, 14) + b"/home/me/a.txt")
    status, _, err = command("quantize", "--imatrix", tmp_path / "i.dat", qwen2.model, tmp_path / "q.gguf", "Q4_K_S")
    assert status == 0 and "no entry for 20 tensors" in err
    errors = np.square(arrays_in(tmp_path / "q.gguf")[name] - arrays_in(qwen2.model)[name]).mean(axis=0)
    assert errors[importances > 1].mean() < 0.1 * errors.mean()
    assert keys_of(gguf.GGUFReader(tmp_path / "q.gguf"))["quantize.imatrix.dataset"] == "a.txt"

    assert command("imatrix", "--in-file", tmp_path / "i.dat", "-o", tmp_path / "j.gguf").status == 0
    assert arrays_in(tmp_path / "j.gguf")[f"{name}.counts"] == 2 * 512  # tokens, so that it merges with others

    def changed(*flags):
        assert command("quantize", *flags, qwen2.model, tmp_path / "q.gguf", "Q4_K_S").status == 0
        return arrays_in(tmp_path / "q.gguf")

    plain = changed()
    for flag, want in (("--include-weights", 9), ("--exclude-weights", 12)):
        guided = changed("--imatrix", imatrix, flag, "ffn")
        assert sum(not np.array_equal(guided[name], plain[name]) for name in plain) == want


@pytest.mark.slow
def test_a_tower_s_imatrix_folds_its_norms(qwen3, command, pages, png, tmp_path):
    def enlarge(tensors):
        for name in ("v.blk.0.ln2.weight", "v.blk.0.ln2.bias"):
            tensors[name][::32] *= 300
        tensors["v.blk.0.ffn_up.weight"][:, ::32] /= 300

    mmproj = rewritten(qwen3.mmproj, tmp_path / "mmproj.gguf", edit=enlarge)
    flags = "-m", qwen3.model, "--mmproj", mmproj, "-f", pages, "-p", "Hi", "-o", tmp_path / "i.gguf"
    assert command("imatrix", *flags).status == 0
    want, errors = qvl.load(qwen3.model, mmproj, precision="exact").logits("Hi", [png]), []
    for flags in ([], ["--imatrix", tmp_path / "i.gguf"]):
        assert command("quantize", *flags, mmproj, tmp_path / "q.gguf", "Q8_0").status == 0
        got = qvl.load(qwen3.model, tmp_path / "q.gguf", precision="exact").logits("Hi", [png])
        errors.append(relative_error(got, want))
    assert errors[1] < 0.4 * errors[0]


def test_bad_files(qwen2, qwen3, command, text, imatrix, tmp_path):
    def refused(path, model=qwen2.model):
        status, _, err = command("quantize", "--imatrix", path, model, tmp_path / "q.gguf", "Q4_0")
        assert status == 1 and not (tmp_path / "q.gguf").exists()
        return err

    assert "no importance matrix" in refused(text) and "no importance matrix" in refused(qwen2.model)
    assert "check the path" in refused(tmp_path / "absent")
    assert "does not fit blk." in refused(imatrix, qwen3.model)
    assert "no entry for any tensor" in refused(imatrix, qwen2.mmproj)
    before = text.read_bytes()
    assert "would be lost" in command("imatrix", "-m", qwen2.model, "-f", text, "-o", text).err
    assert text.read_bytes() == before
    imatrix.write_bytes(imatrix.read_bytes()[:-64] + np.full(16, np.nan, "<f4").tobytes())
    assert "NaN" in refused(imatrix)
