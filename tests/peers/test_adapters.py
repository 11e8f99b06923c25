"""Adapters that peft itself made, saved and ran."""

import numpy as np
import pytest

import qvl
from qvl.convert import convert
from tests.support.adapters import as_gguf
from tests.support.checkpoints import case
from tests.support.numbers import log_softmax, relative_error
from tests.support.truth import Transformers

TEXT, PICTURES, PARTS = case("ragged windows")
IN_LAYERS = r".*language_model\.layers.*_proj"


def tuned(files, folder, **settings):
    """Every trainable tensor is moved from where it starts."""
    import peft
    import torch

    truth = Transformers(files.folder)
    before = truth.logits(PARTS, PICTURES)
    torch.manual_seed(0)
    truth.model = peft.get_peft_model(truth.model, peft.LoraConfig(r=4, lora_alpha=6, **settings)).eval()
    with torch.no_grad():
        for parameter in truth.model.parameters():
            if parameter.requires_grad:
                parameter += 0.03 * torch.randn_like(parameter)
    truth.model.save_pretrained(folder)
    assert relative_error(before, truth.logits(PARTS, PICTURES)) > 0.03
    return truth


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"target_modules": ["qkv", "proj"], "rank_pattern": {"qkv": 2}, "alpha_pattern": {"blocks.1.attn.proj": 20}},
        {"target_modules": ["qkv", "v_proj"], "use_dora": True, "use_rslora": True},
        {"target_modules": ["embed_tokens", "q_proj"], "bias": "all"},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["q_proj"], "lora_bias": True, "modules_to_save": ["merger", "lm_head"]},
    ],
    ids=str,
)
def test_merging(family, tmp_path, settings):
    truth = tuned(family, tmp_path / "adapter", **settings)
    merged = qvl.load(*convert(family.folder, "tiny", tmp_path, "f32", tmp_path / "adapter"), precision="exact")
    assert relative_error(merged.logits(TEXT, PICTURES), truth.logits(PARTS, PICTURES)) < 2e-5


@pytest.mark.filterwarnings("ignore")
def test_gguf_adapters_three_ways(qwen2, tmp_path):
    """llama.cpp agreeing with peft shows that the file has the real format."""
    from tools.llama_peer import LlamaCpp

    truth = tuned(qwen2, tmp_path / "adapter", target_modules=IN_LAYERS + "|.*embed_tokens|lm_head")
    adapter, parts = as_gguf(tmp_path / "adapter", tmp_path / "adapter.gguf"), [{"type": "text", "text": "Hello"}]
    model = qvl.load(qwen2.model, qwen2.mmproj, precision="exact", lora=adapter)
    assert relative_error(model.logits(TEXT, PICTURES), truth.logits(PARTS, PICTURES)) < 2e-5
    with LlamaCpp(qwen2.model) as peer:
        peer.adapt(adapter)
        [theirs] = peer.feed(truth.inputs(parts, [])["input_ids"][0].tolist())
    assert np.abs(log_softmax(theirs) - log_softmax(truth.logits(parts)[-1])).max() < 0.02
