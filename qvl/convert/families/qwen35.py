"""Converts Qwen3.5 and Qwen3.6 checkpoints, whose decoders mix Gated DeltaNet layers with full attention."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qvl.convert.checkpoint import Checkpoint
from qvl.convert.experts import EXPERT_NAMES, stack_experts
from qvl.convert.families.qwen3_vl import plan_qwen3_tower
from qvl.convert.language import DECODER_NAMES, DecoderConversion
from qvl.convert.names import in_blocks
from qvl.convert.plan import PlannedTensor
from qvl.convert.spec import FamilyConverter
from qvl.models.families.qwen35 import QWEN35, QWEN35_DECODER, QWEN35_MOE_DECODER

_NAMES = DECODER_NAMES | in_blocks(
    "layers",
    "blk",
    {
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
        "fc": "nextn.eh_proj",
        "pre_fc_norm_embedding": "nextn.enorm",
        "pre_fc_norm_hidden": "nextn.hnorm",
        "norm": "nextn.shared_head_norm",
    },
)
# For each kind of tensor, the axis whose last entries are the value heads, with `head_dim` entries for each.
_HEAD_AXES = {"ssm_out": 1} | dict.fromkeys(("attn_qkv", "attn_gate", "ssm_conv1d"), 0)
# These have one entry for each value head, along their first axis.
_ONE_PER_HEAD = ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt")


def rewrite_hybrid(checkpoint: Checkpoint, config: dict[str, Any], tensors: dict[str, PlannedTensor]) -> dict[str, Any]:
    """Rewrite the norms and DeltaNet tensors as llama.cpp stores them, and return the hybrid decoder's keys."""
    head_dim, key_heads, value_heads = (
        config[f"linear_{key}"] for key in ("key_head_dim", "num_key_heads", "num_value_heads")
    )
    if config["linear_value_head_dim"] != head_dim or value_heads % key_heads:
        raise checkpoint.error("its DeltaNet's keys and values have shapes that its GGUF cannot describe")
    # In transformers the value heads that share a key head are adjacent. In GGUF value head i uses key head
    # i % key_heads.
    order = np.arange(value_heads).reshape(key_heads, -1).T.ravel()
    for name, tensor in tensors.items():
        kind = name.split(".")[2] if name.startswith("blk.") else ""
        if name.endswith("norm.weight") and kind != "ssm_norm":  # transformers adds this 1 at run time
            tensor = _computed(tensor, lambda weight: weight + 1)
        elif kind == "ssm_a":
            tensor = _computed(tensor, lambda logarithms: -np.exp(logarithms))
        elif kind == "ssm_conv1d":
            tensor = tensor.part(name, np.s_[:, 0])
        if kind in _HEAD_AXES or kind in _ONE_PER_HEAD:
            tensor = _reordered(tensor, order, head_dim if kind in _HEAD_AXES else 1, _HEAD_AXES.get(kind, 0))
        tensors[name] = tensor

    blocks = sum(name.endswith(".attn_norm.weight") for name in tensors)
    recurrent = [f"blk.{block}.ssm_a" in tensors for block in range(blocks)]
    draft_layers = blocks - config["num_hidden_layers"]
    return {
        "block_count": blocks,
        **({"nextn_predict_layers": draft_layers} if draft_layers > 0 else {}),
        "full_attention_interval": [*recurrent, False].index(False) + 1,
        "attention.recurrent_layers": recurrent,
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": head_dim,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * head_dim,
    }


def _computed(tensor: PlannedTensor, function: Callable[[np.ndarray], np.ndarray]) -> PlannedTensor:
    """Return the tensor with `function` applied to its values, in float32, when it is read."""
    return tensor._replace(read=lambda: function(tensor.read().astype(np.float32)))


def _reordered(tensor: PlannedTensor, order: np.ndarray, per_head: int, axis: int) -> PlannedTensor:
    """Return the tensor with its value heads put in `order`. They are at the end of `axis`, `per_head` entries each."""
    start = tensor.shape[axis] - len(order) * per_head
    indices = np.concatenate([np.arange(start), (start + order[:, None] * per_head + np.arange(per_head)).ravel()])
    return tensor._replace(read=lambda: np.take(tensor.read(), indices, axis))


_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25, "default_mrope_section": (11, 11, 10)}
CONVERTER = FamilyConverter(
    QWEN35,
    plan_qwen3_tower,
    {
        QWEN35_DECODER: DecoderConversion(_DEFAULTS, _NAMES, (rewrite_hybrid,)),
        QWEN35_MOE_DECODER: DecoderConversion(_DEFAULTS, _NAMES | EXPERT_NAMES, (rewrite_hybrid, stack_experts)),
    },
)
