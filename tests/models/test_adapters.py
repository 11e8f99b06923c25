"""Adapters against the NumPy reference with the update added by hand. tests/peers/ compares with peft."""

import pytest

import qvl
from qvl.cli.run import build_parser
from tests.support.adapters import GGUF_NAMES, as_gguf, write_peft
from tests.support.checkpoints import case, converted, write_qwen
from tests.support.numbers import relative_error
from tests.support.reference import Reference

IN_LAYERS = [f"model.layers.{layer}.{name}" for layer in (0, 2) for name in GGUF_NAMES if "proj" in name]
TEXT = [*IN_LAYERS, "model.embed_tokens", "lm_head"]
VISION = ["visual.blocks.1.attn.qkv", "visual.blocks.3.attn.proj", "visual.merger.mlp.2"]


def updated_logits(files, *scaled_updates):
    reference, (_, pictures, parts) = Reference(files.folder), case("one picture")
    reference.tensors.setdefault("lm_head.weight", reference.tensors["model.embed_tokens.weight"])
    for scale, updates in scaled_updates:
        for module, update in updates.items():
            reference.tensors[f"{module}.weight"] = reference.tensors[f"{module}.weight"] + scale * update
    return reference.logits(reference.prompt_tokens(parts), pictures)


def logits(*files, precision="exact", **options):
    return qvl.load(*files, precision=precision, **options).logits(*case("one picture")[:2])


def test_gguf_adapters(family, tmp_path):
    reference, files = Reference(family.folder), (family.model, family.mmproj)
    first, first_updates = write_peft(tmp_path / "first", reference, TEXT)
    second, second_updates = write_peft(tmp_path / "second", reference, IN_LAYERS[:5], rank=3, seed=1, lora_alpha=0)
    first, second = (as_gguf(each, each.with_suffix(".gguf")) for each in (first, second))

    want = updated_logits(family, (8 / 4, first_updates))
    assert relative_error(logits(*files), want) > 0.2
    assert relative_error(logits(*files, lora=first), want) < 2e-5
    assert relative_error(logits(*files, lora=[first], precision="fast"), want) < 3e-2
    both = updated_logits(family, (0.5 * 8 / 4, first_updates), (-2, second_updates))  # without alpha, no rank counts
    assert relative_error(logits(*files, lora={first: 0.5, second: -2}), both) < 2e-5


@pytest.mark.slow
def test_an_adapter_on_a_quantized_model_when_decoding(qwen2, tmp_path):
    adapter = as_gguf(write_peft(tmp_path / "a", Reference(qwen2.folder), TEXT)[0], tmp_path / "a.gguf")
    path, tokens = converted(qwen2.folder, "q4_k_m").model, [5, 80, 91]
    exact, fast = (qvl.load(path, lora=adapter, precision=each).logits(tokens) for each in ("exact", "fast"))
    assert relative_error(fast, exact) < 3e-2
    assert relative_error(qvl.load(path).logits(tokens), exact) > 0.2


@pytest.mark.parametrize(
    ("settings", "scale"), [({}, 2), ({"use_rslora": True}, 4), ({"alpha_pattern": {".*": 2}}, 0.5)], ids=str
)
def test_merging(family, command, tmp_path, settings, scale):
    adapter, updates = write_peft(tmp_path / "tuned", Reference(family.folder), TEXT + VISION, **settings)
    status, out, _ = command("convert", family.folder, "--lora", adapter, "--outdir", tmp_path)
    assert status == 0 and "tiny-tuned-F32.gguf" in out
    assert relative_error(logits(*out.splitlines()), updated_logits(family, (scale, updates))) < 2e-5


def test_the_flags():
    flags = build_parser().read(["--lora", "a,b", "--lora-scaled", "C:\\c:0.5,d:2", "--lora-scaled", "e", "-1.5"])
    assert flags.lora == [("a", 1), ("b", 1), ("C:\\c", 0.5), ("d", 2), ("e", -1.5)]
    assert build_parser().read(["--lora-scaled", "a:0.5", "b:1"]).lora == [("a", 0.5), ("b", 1)]


def test_adapters_that_do_not_fit(qwen2, command, tmp_path):
    def refused(*arguments):
        status, out, err = command(*arguments)
        assert (status, out) == (1, "")
        return err

    other = write_qwen(tmp_path / "other", num_hidden_layers=5, intermediate_size=512)
    for module, fact in (("layers.4.self_attn.q_proj", ".4."), ("layers.0.mlp.up_proj", "512")):
        folder, _ = write_peft(tmp_path / module, Reference(other), [f"model.{module}"])
        assert fact in refused(*qwen2.flags, "-p", "Hi", "--lora", as_gguf(folder, tmp_path / "a.gguf"))
        assert fact in refused("convert", qwen2.folder, "--lora", folder, "--outdir", tmp_path)
    assert "adapts a llama" in refused(
        *qwen2.flags, "-p", "Hi", "--lora", as_gguf(folder, tmp_path / "a.gguf", "llama")
    )
    assert "not a LoRA" in refused(*qwen2.flags, "-p", "Hi", "--lora", qwen2.model)
    assert "--lora" in refused("-m", tmp_path / "a.gguf", "-p", "Hi")
    assert "qvl convert" in refused(*qwen2.flags, "-p", "Hi", "--lora", folder)
    assert "base model" in refused("convert", folder)
    folder, _ = write_peft(tmp_path / "pissa", Reference(qwen2.folder), IN_LAYERS, init_lora_weights="pissa_niter_4")
    assert "pissa" in refused("convert", qwen2.folder, "--lora", folder, "--outdir", tmp_path)
    for number, odd in enumerate([{"lora_alpha": None}, {"alpha_pattern": {"*q_proj": 4}}, {"alpha_pattern": [1]}]):
        folder, _ = write_peft(tmp_path / str(number), Reference(qwen2.folder), IN_LAYERS, **odd)
        assert "alpha" in refused("convert", qwen2.folder, "--lora", folder, "--outdir", tmp_path)
