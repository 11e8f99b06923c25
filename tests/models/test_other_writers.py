"""Other writers' forms of a model give the same logits as ours, and a form that qvl cannot run is refused by name."""

import json
import struct

import gguf
import numpy as np
import pytest

import qvl
from qvl.files.gguf import GgufFile
from tests.support.checkpoints import case
from tests.support.files import merge, rewritten, write_gguf
from tests.support.numbers import dequantize, relative_error
from tests.support.ollama import write_blob
from tools.random_weights import random_blocks

TEXT, PICTURES, _ = case("ragged windows")
Type = gguf.GGMLQuantizationType
MERGES = {
    "qkv_gate": ("attn_qkv_gate", "attn_qkv", "attn_gate"),
    "beta_alpha": ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
    "qkv": ("attn_qkv", "attn_q", "attn_k", "attn_v"),
}


def logits(*files, **options):
    return qvl.load(*files, precision="exact", **options).logits(TEXT, PICTURES)


def merged(source, target, *names):
    return rewritten(source, target, edit=lambda tensors: [merge(tensors, *MERGES[name]) for name in names])


def is_mapped(matrix):
    return not matrix.blocks.flags.writeable


def random_adapter(path, architecture, shapes):
    rng, tensors = np.random.default_rng(0), {}
    for name, (outputs, inputs) in shapes.items():
        tensors[f"{name}.weight.lora_a"] = 0.1 * rng.standard_normal((4, inputs), np.float32)
        tensors[f"{name}.weight.lora_b"] = 0.1 * rng.standard_normal((outputs, 4), np.float32)

    def add_updates(weights):
        for name in shapes:
            weights[f"{name}.weight"] += tensors[f"{name}.weight.lora_b"] @ tensors[f"{name}.weight.lora_a"]

    return write_gguf(path, architecture, {"general.type": "adapter", "adapter.type": "lora"}, tensors), add_updates


@pytest.mark.parametrize("names", [["qkv_gate", "beta_alpha"], ["qkv_gate"], ["beta_alpha", "qkv"]], ids=str)
def test_merged_matrices_of_qwen35(generated, tmp_path, names):
    files = generated("qwen3_5")
    path = merged(files.model, tmp_path / "m.gguf", *names)
    assert all(any(MERGES[each][0] in name for name in GgufFile(path).tensors) for each in names)
    np.testing.assert_array_equal(logits(path, files.mmproj), logits(files.model, files.mmproj))
    model = qvl.load(path, draft_tokens=2)
    assert all(map(is_mapped, model._engine.runner.decoder.blocks[0].mixer.matrices))
    assert model.generate("Hi", max_tokens=6, temperature=0).drafted  # by its MTP block


def test_an_adapter_names_the_separate_matrices_or_the_merged_one(generated, qwen2, tmp_path):
    hybrid = generated("qwen3_5")
    separate = {"blk.0.attn_qkv": (1280, 256), "blk.0.attn_gate": (768, 256), "blk.1.ssm_alpha": (6, 256)}
    adapter, add_updates = random_adapter(tmp_path / "a.gguf", "qwen35", separate)
    want = logits(rewritten(hybrid.model, tmp_path / "tuned.gguf", edit=add_updates), hybrid.mmproj)
    base = merged(hybrid.model, tmp_path / "m.gguf", "qkv_gate", "beta_alpha")
    assert relative_error(logits(base, hybrid.mmproj, lora=adapter), want) < 2e-5
    assert relative_error(logits(base, hybrid.mmproj), want) > 1e-2

    base = merged(qwen2.model, tmp_path / "fused.gguf", "qkv")
    adapter, add_updates = random_adapter(tmp_path / "b.gguf", "qwen2vl", {"blk.1.attn_qkv": (1024, 512)})
    want = logits(rewritten(base, tmp_path / "tuned2.gguf", edit=add_updates), qwen2.mmproj)
    assert relative_error(logits(base, qwen2.mmproj, lora=adapter), want) < 2e-5


def test_quantize_and_inspect_take_merged_matrices(generated, command, tmp_path):
    files = generated("qwen3_5")
    path = merged(files.model, tmp_path / "m.gguf", "qkv_gate", "beta_alpha")
    for name, source in (("merged", path), ("apart", files.model)):
        assert command("quantize", source, tmp_path / f"{name}.gguf", "Q8_0").status == 0
    assert GgufFile(tmp_path / "merged.gguf").tensors["blk.0.attn_qkv_gate.weight"].type_name == "Q8_0"
    np.testing.assert_array_equal(*(logits(tmp_path / f"{name}.gguf", files.mmproj) for name in ("merged", "apart")))
    got, want = (json.loads(command("inspect", each, "--json").out) for each in (path, files.model))
    assert got["fault"] is None and got["parameters"] == want["parameters"]
    assert got["memory"]["kv_cache"] == want["memory"]["kv_cache"]


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"])
def test_ollamas_blobs(generated, qwen25, command, tmp_path, caplog, kind):
    files = qwen25 if kind == "qwen2_5_vl" else generated(kind)
    blob = write_blob(files, tmp_path / "blob")
    want = logits(files.model, files.mmproj)
    np.testing.assert_array_equal(logits(blob), want)
    np.testing.assert_array_equal(logits(blob, blob), want)
    assert "does not know" not in caplog.text

    model = qvl.load(blob)
    assert all(is_mapped(each) for half in model._engine.runner.projector.tower.blocks[0] for each in half.matrices)
    assert model.tokenize("[PAD0]") == qvl.load(files.model).tokenize("[PAD0]")
    assert bool(model._engine.runner.drafter) == kind.startswith("qwen3_5")
    facts = json.loads(command("inspect", blob, "--json").out)
    assert (facts["fault"], facts["kv_heads"], facts["memory"]["weights"]) == (None, 2, blob.stat().st_size)
    assert facts["memory"]["picture"]
    with pytest.raises(qvl.QvlError, match="without a projector"):
        logits(blob, False)


def test_a_quantized_blob_keeps_its_tower_at_8_bits(qwen3, command, tmp_path):
    assert command("quantize", write_blob(qwen3, tmp_path / "blob"), tmp_path / "one.gguf", "Q4_K_M").status == 0
    assert command("quantize", qwen3.model, tmp_path / "model.gguf", "Q4_K_M").status == 0
    assert command("quantize", qwen3.mmproj, tmp_path / "mmproj.gguf", "Q8_0").status == 0
    np.testing.assert_array_equal(
        logits(tmp_path / "one.gguf"), logits(tmp_path / "model.gguf", tmp_path / "mmproj.gguf")
    )


def test_what_published_blobs_have_beside(generated, tmp_path):
    """A quantized vector, Q, K and V in different types, a list of end tokens, and MTP experts one by one."""
    blob = write_blob(generated("qwen3_5_moe"), tmp_path / "blob", {"tokenizer.ggml.eos_token_ids": [270, 7]})
    names = ["blk.0.ffn_gate_inp_shexp.weight", "v.blk.1.attn_v.weight", "v.pos_embed.weight"]

    def quantize(tensors, stored):
        tensors |= {name: stored(gguf.quantize(tensors[name], Type.Q8_0)) for name in names}
        tensors["mtp.layers.0.mlp.experts.0.up_proj.weight"] = tensors.pop("mtp.layers.0.ffn_up_exps.weight")[0]

    packed = rewritten(blob, tmp_path / "q", edit=lambda each: quantize(each, lambda data: (data, Type.Q8_0)))
    plain = rewritten(blob, tmp_path / "f", edit=lambda each: quantize(each, lambda data: dequantize("Q8_0", data)))
    assert relative_error(logits(packed), logits(plain)) < 2e-5
    assert qvl.load(packed).generate("Hi", logit_bias={7: 100}).tokens == []


@pytest.mark.parametrize("kind", ["qwen2", "qwen3_5_moe"])
def test_nvfp4_with_its_scales(generated, tmp_path, kind):
    """A scale multiplies the product before the bias and before an adapter's update. Each expert has its own."""

    def edit(tensors, packed):
        rng = np.random.default_rng(0)
        for name, values in [*tensors.items()]:
            if (
                name.startswith(("blk", "output."))
                and values.ndim > 1
                and not values.shape[-1] % 64
                and "inp" not in name
            ):
                blocks = random_blocks("NVFP4", values[..., 0].size, values.shape[-1], rng)
                blocks = blocks.reshape(*values.shape[:-1], -1)
                scale = (rng.uniform(0.7, 1.4, values.shape[:-2] or 1) * values.std()).astype(np.float32)
                tensors[name] = (
                    (blocks, Type.NVFP4)
                    if packed
                    else dequantize("NVFP4", blocks) * scale.reshape(-1, *[1] * (values.ndim - 1))
                )
                if packed:
                    tensors |= {name.replace("weight", "scale"): scale, name.replace("weight", "input_scale"): scale}

    files = generated(kind)
    packed, plain = (
        rewritten(files.model, tmp_path / f"{each}.gguf", edit=lambda t, each=each: edit(t, each))
        for each in (True, False)
    )
    shape = GgufFile(plain).tensors["blk.2.attn_k.weight"].shape
    adapter, _ = random_adapter(tmp_path / "a.gguf", GgufFile(plain).architecture, {"blk.2.attn_k": shape})
    got, want = (qvl.load(each, precision="exact", lora=adapter).logits(TEXT) for each in (packed, plain))
    assert relative_error(got, want) < 2e-5


def refusal(path, **options):
    with pytest.raises(qvl.QvlError) as caught:
        qvl.load(path, **options)
    message = str(caught.value).replace(str(path.parent), "")
    assert not any(word in message for word in ("damaged", "download", "again")), message
    return message


@pytest.mark.parametrize(
    ("keys", "fact"),
    [
        ({"prism.hadamard.version": 1, "prism.hadamard.weight_names": ["blk.0.attn_q.weight"]}, "Hadamard"),
        ({"prism.hadamard.tied_output": False}, "prism.hadamard.tied_output"),
        ({"qwen2vl.attention.causal": False}, "bidirectional"),
        ({"qwen2vl.rope.section_order": "zyxt"}, "zyxt"),
        ({"qwen2vl.classifier.output_labels": ["spam", "ham"]}, "other labels"),
        ({"qwen2vl.classifier.output_labels": ["no", "yes"]}, "in that order"),
        ({"qwen2vl.final_logit_softcapping": 30.0}, "soft-capped"),
        ({"qwen2vl.ssm.v_head_reordered": False}, "value heads"),
        ({"qwen2vl.norm_top_k_prob": False}, "not normalized"),
        ({"qwen2vl.attention.head_count_kv": [2, 1, 2]}, "head_count_kv is [2, 1, 2]"),
        ({"qwen2vl.rope.dimension_sections": [16, 16, 16, 16]}, "[16, 16, 16, 16]"),
        ({"tokenizer.ggml.suppress_tokens": [1, 2]}, "never be sampled"),
        ({"general.type": "imatrix"}, "importance matrix"),
        ({"general.architecture": "gemma3", "gemma3.grid": [[1, 2], [3]]}, "gemma3"),
    ],
    ids=str,
)
def test_keys_that_ask_for_other_arithmetic(qwen2, command, tmp_path, keys, fact):
    path = rewritten(qwen2.model, tmp_path / "m.gguf", keys)
    assert fact in refusal(path)
    assert fact in json.loads(command("inspect", path, "--json").out)["fault"]
    assert command("quantize", path, tmp_path / "q.gguf", "Q8_0").status == 1


def test_such_keys_in_a_projector_a_draft_or_a_blob(qwen25, tmp_path):
    keys = {"prism.hadamard.version": 1}
    assert "Hadamard" in refusal(qwen25.model, mmproj=rewritten(qwen25.mmproj, tmp_path / "p.gguf", keys))
    assert "Hadamard" in refusal(qwen25.model, draft=rewritten(qwen25.model, tmp_path / "d.gguf", keys))
    assert "Hadamard" in refusal(write_blob(qwen25, tmp_path / "blob", keys))


def test_keys_that_change_nothing_pass_and_unknown_ones_are_named(qwen2, tmp_path, caplog):
    keys = {"qwen2vl.attention.causal": True, "qwen2vl.logit_scale": 1.0, "qwen2vl.attention.head_count": [4, 4, 4]}
    path = rewritten(qwen2.model, tmp_path / "m.gguf", keys | {"qwen2vl.novelty": 3, "publisher.note": "x"})
    np.testing.assert_array_equal(logits(path, qwen2.mmproj), logits(qwen2.model, qwen2.mmproj))
    [warning] = [each for each in caplog.messages if "does not know" in each]
    assert warning.endswith(": qwen2vl.novelty")


def test_other_tensors_in_the_place_of_ours(qwen2, tmp_path):
    def with_experts(tensors):  # as Mixtral has them, under the architecture of a dense model
        tensors["blk.0.ffn_up_exps.weight"] = tensors.pop("blk.0.ffn_up.weight")[None]

    assert "ffn_up_exps.weight" in refusal(rewritten(qwen2.model, tmp_path / "m.gguf", edit=with_experts))
    assert "only a vocabulary" in refusal(rewritten(qwen2.model, tmp_path / "v.gguf", edit=dict.clear))
    (tmp_path / "old.bin").write_bytes(b"tjgg" + bytes(100))
    assert "GGML" in refusal(tmp_path / "old.bin")


@pytest.mark.parametrize(("type_id", "name"), [(31, "Q4_0_4_4"), (41, "Q1_0"), (42, "Q2_0"), (43, "F8_E4M3")])
def test_types_that_no_kernel_reads_are_named(qwen2, tmp_path, type_id, name):
    entry = b"blk.2.ffn_up.weight" + struct.pack("<IQQ", 2, 512, 768)
    data = qwen2.model.read_bytes().replace(entry + bytes(4), entry + struct.pack("<I", type_id))
    (tmp_path / "m.gguf").write_bytes(data)
    assert f"the type {name}," in refusal(tmp_path / "m.gguf")
