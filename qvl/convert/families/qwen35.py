"""What llama.cpp's format changes of Qwen3.5's and 3.6's tensors."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qvl.convert.checkpoint import Checkpoint
from qvl.convert.experts import EXPERT_NAMES, stack_experts
from qvl.convert.families.qwen3_vl import plan_qwen3_tower
from qvl.convert.language import DECODER_NAMES, CheckpointFormat
from qvl.convert.names import in_blocks
from qvl.convert.spec import FamilyConverter
from qvl.convert.writer import PlannedTensor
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
# The axis that ends with a run for each value head.
_HEAD_AXES = {"ssm_out": 1} | dict.fromkeys(("attn_qkv", "attn_gate", "ssm_conv1d"), 0)
_ONE_FOR_A_HEAD = ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt")


def rewrite_hybrid(checkpoint: Checkpoint, config: dict[str, Any], tensors: dict[str, PlannedTensor]) -> dict[str, Any]:
    size, key_heads, value_heads = (
        config[f"linear_{key}"] for key in ("key_head_dim", "num_key_heads", "num_value_heads")
    )
    if config["linear_value_head_dim"] != size or value_heads % key_heads:
        raise checkpoint.error("its DeltaNet's keys and values have shapes that its GGUF cannot describe")
    # In transformers the value heads that share a key head are neighbours. In the file they take turns.
    order = np.arange(value_heads).reshape(key_heads, -1).T.ravel()
    for name, tensor in tensors.items():
        kind = name.split(".")[2] if name.startswith("blk.") else ""
        if name.endswith("norm.weight") and kind != "ssm_norm":  # transformers adds the 1 as it runs
            tensor = _computed(tensor, lambda weight: weight + 1)
        elif kind == "ssm_a":
            tensor = _computed(tensor, lambda logarithms: -np.exp(logarithms))
        elif kind == "ssm_conv1d":
            tensor = tensor.part(name, np.s_[:, 0])
        if kind in _HEAD_AXES or kind in _ONE_FOR_A_HEAD:
            tensor = _reordered(tensor, order, size if kind in _HEAD_AXES else 1, _HEAD_AXES.get(kind, 0))
        tensors[name] = tensor

    blocks = sum(name.endswith(".attn_norm.weight") for name in tensors)
    recurrent = [f"blk.{block}.ssm_a" in tensors for block in range(blocks)]
    drafts = blocks - config["num_hidden_layers"]
    return {
        "block_count": blocks,
        **({"nextn_predict_layers": drafts} if drafts > 0 else {}),
        "full_attention_interval": [*recurrent, False].index(False) + 1,
        "attention.recurrent_layers": recurrent,
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": size,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * size,
    }


def _computed(tensor: PlannedTensor, function: Callable[[np.ndarray], np.ndarray]) -> PlannedTensor:
    return tensor._replace(read=lambda: function(tensor.read().astype(np.float32)))


def _reordered(tensor: PlannedTensor, order: np.ndarray, run: int, axis: int) -> PlannedTensor:
    before = tensor.shape[axis] - len(order) * run
    places = np.concatenate([np.arange(before), (before + order[:, None] * run + np.arange(run)).ravel()])
    return tensor._replace(read=lambda: np.take(tensor.read(), places, axis))


_DEFAULTS = {"head_dim": 256, "partial_rotary_factor": 0.25, "sections": (11, 11, 10)}
CONVERTER = FamilyConverter(
    QWEN35,
    plan_qwen3_tower,
    {
        QWEN35_DECODER: CheckpointFormat(_DEFAULTS, _NAMES, (rewrite_hybrid,)),
        QWEN35_MOE_DECODER: CheckpointFormat(_DEFAULTS, _NAMES | EXPERT_NAMES, (rewrite_hybrid, stack_experts)),
    },
)
