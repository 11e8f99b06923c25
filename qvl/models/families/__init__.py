"""How each architecture's decoder differs from the others, beyond what its tensors and keys say."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from qvl.errors import QvlError
from qvl.models.families.qwen35 import hybrid
from qvl.models.layers.attention import Attention
from qvl.models.layers.block import FeedForwardLayer, Mixer, TransformerBlock
from qvl.models.layers.config import DecoderConfig
from qvl.models.layers.experts import Experts, ExpertsWithShared
from qvl.models.layers.mlp import Mlp
from qvl.models.layers.norm import Norm
from qvl.models.layers.rope import Axes, mrope_chunked, mrope_interleaved
from qvl_kernels import Activation


def attention(config: DecoderConfig, block: str, norm: Norm) -> Attention:
    return Attention.load(config.weights, block, "attn_output", norm, config.heads)


def attention_with_head_norms(config: DecoderConfig, block: str, norm: Norm) -> Attention:
    return replace(attention(config, block, norm), qk_norms=config.head_norms(block))


def swiglu(config: DecoderConfig, block: str, norm: Norm) -> Mlp:
    part = Mlp.load(config.weights, block, norm, Activation.SILU)
    if (stated := config.integer("feed_forward_length", part.up.height)) != part.up.height:
        fault = f"tensor {block}.ffn_up.weight has {part.up.height} rows, and its metadata says {stated}"
        raise config.weights.file.unsupported(fault)
    return part


@dataclass(frozen=True)
class Architecture:
    mixer: Callable[[DecoderConfig, str, Norm], Mixer] = attention
    feed_forward: Callable[[DecoderConfig, str, Norm], FeedForwardLayer] = swiglu
    second_norm: str = "ffn_norm"
    rope_axes: Axes | None = None  # M-RoPE: how a head's pairs are shared among time, row and column
    rope_adjacent_pairs: bool = False  # the converter permuted Q and K, so that pair i is elements 2i and 2i + 1
    # How a model that reasons between <think> tags is known: by its chat template, or only by its answer.
    thinking_shown_by: Literal["template", "answer"] | None = "template"

    def block(self, config: DecoderConfig, name: str) -> TransformerBlock:
        return TransformerBlock(
            self.mixer(config, name, config.norm(f"{name}.attn_norm")),
            self.feed_forward(config, name, config.norm(f"{name}.{self.second_norm}")),
        )


FAMILY_KEY = "qvl.vision_family"  # our converter's note, in the model's file, of the family whose projector fits
EAGLE3 = "eagle3"  # the architecture of a head: see `draft_heads.py`
FAMILIES = {
    "qwen35": Architecture(hybrid, swiglu, "post_attention_norm", mrope_interleaved),
    "qwen35moe": Architecture(hybrid, ExpertsWithShared.load, "post_attention_norm", mrope_interleaved),
    "qwen3vl": Architecture(attention_with_head_norms, rope_axes=mrope_interleaved),
    "qwen3vlmoe": Architecture(attention_with_head_norms, Experts.load, rope_axes=mrope_interleaved),
    "qwen2vl": Architecture(rope_axes=mrope_chunked, thinking_shown_by="answer"),
    "qwen3": Architecture(attention_with_head_norms),
    "qwen3moe": Architecture(attention_with_head_norms, Experts.load),
    "qwen2": Architecture(),
    "llama": Architecture(rope_adjacent_pairs=True, thinking_shown_by=None),
}


def family_of(architecture: str, file: str) -> Architecture:
    if architecture == EAGLE3:
        raise QvlError(
            f"{file} is an EAGLE-3 draft, which only guesses for another model; give that model with -m, and this "
            "with -md (in Python, draft=...)"
        )
    if architecture not in FAMILIES:
        raise QvlError(
            f"{file}: its architecture is {architecture!r}; use a model that qvl runs: {', '.join(FAMILIES)}"
        )
    return FAMILIES[architecture]
