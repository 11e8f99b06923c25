"""The decoders of text-only models: Qwen2, Qwen3 and Llama. InternVL and SmolVLM are built on them."""

from dataclasses import replace

from qvl.models.layers.attention import load_attention_with_qk_norms
from qvl.models.layers.experts import Experts
from qvl.models.spec import Architecture

QWEN2_DECODER = Architecture("qwen2", model_types=("qwen2",))
QWEN3_DECODER = Architecture("qwen3", model_types=("qwen3",), mixer=load_attention_with_qk_norms)
QWEN3_MOE_DECODER = replace(QWEN3_DECODER, name="qwen3moe", model_types=("qwen3_moe",), feed_forward=Experts.load)
LLAMA_DECODER = Architecture(
    "llama",
    model_types=("llama",),
    rope_adjacent_pairs=True,
    default_rope_base=10000.0,  # early files do not state it
    thinking_shown_by=None,
)
