"""How each architecture's decoder differs from the others, beyond what its tensors and keys say."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from qvl.errors import QvlError
from qvl.models.families.qwen35 import hybrid
from qvl.models.layers.attention import Attention
from qvl.models.layers.block import Block, Mixer, Tokenwise
from qvl.models.layers.config import Blueprint
from qvl.models.layers.experts import Experts, ExpertsWithShared
from qvl.models.layers.mlp import FeedForward
from qvl.models.layers.norm import Norm
from qvl.models.layers.rope import Axes, in_runs, in_turns
from qvl_kernels import Activation


def attention(plan: Blueprint, block: str, norm: Norm) -> Attention:
    return Attention.load(plan.weights, block, "attn_output", norm, plan.heads)


def attention_with_head_norms(plan: Blueprint, block: str, norm: Norm) -> Attention:
    return replace(attention(plan, block, norm), qk_norms=plan.head_norms(block))


def swiglu(plan: Blueprint, block: str, norm: Norm) -> FeedForward:
    part = FeedForward.load(plan.weights, block, norm, Activation.SILU)
    if (stated := plan.integer("feed_forward_length", part.up.height)) != part.up.height:
        fault = f"tensor {block}.ffn_up.weight has {part.up.height} rows, and its metadata says {stated}"
        raise plan.weights.file.unsupported(fault)
    return part


@dataclass(frozen=True)
class Family:
    mixer: Callable[[Blueprint, str, Norm], Mixer] = attention
    feed_forward: Callable[[Blueprint, str, Norm], Tokenwise] = swiglu
    second_norm: str = "ffn_norm"
    rope_axes: Axes | None = None  # M-RoPE: how a head's pairs are shared among time, row and column
    neighbour_pairs: bool = False  # the converter permuted Q and K, so that pair i is elements 2i and 2i + 1
    # How a model that reasons between <think> tags is known: by its chat template, or only by its answer.
    thinking_shown_by: Literal["template", "answer"] | None = "template"

    def block(self, plan: Blueprint, name: str) -> Block:
        return Block(
            self.mixer(plan, name, plan.norm(f"{name}.attn_norm")),
            self.feed_forward(plan, name, plan.norm(f"{name}.{self.second_norm}")),
        )


FAMILY_KEY = "qvl.vision_family"  # our converter's note, in the model's file, of the family whose projector fits
EAGLE3 = "eagle3"  # the architecture of a head: see `draft_heads.py`
FAMILIES = {
    "qwen35": Family(hybrid, swiglu, "post_attention_norm", in_turns),
    "qwen35moe": Family(hybrid, ExpertsWithShared.load, "post_attention_norm", in_turns),
    "qwen3vl": Family(attention_with_head_norms, rope_axes=in_turns),
    "qwen3vlmoe": Family(attention_with_head_norms, Experts.load, rope_axes=in_turns),
    "qwen2vl": Family(rope_axes=in_runs, thinking_shown_by="answer"),
    "qwen3": Family(attention_with_head_norms),
    "qwen3moe": Family(attention_with_head_norms, Experts.load),
    "qwen2": Family(),
    "llama": Family(neighbour_pairs=True, thinking_shown_by=None),
}


def family_of(architecture: str, file: str) -> Family:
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
