"""Converts mixture-of-experts (MoE) layers. GGUF stacks a layer's experts in three tensors: gate, up and down."""

import functools
import re
from typing import Any

import numpy as np

from qvl.convert.checkpoint import Checkpoint
from qvl.convert.names import in_blocks
from qvl.convert.plan import PlannedTensor

_PARTS = ("gate", "up", "down")
EXPERT_NAMES = in_blocks(
    "layers",
    "blk",
    {
        "mlp.gate": "ffn_gate_inp",
        "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "mlp.experts.down_proj": "ffn_down_exps.weight",
        "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
        **{f"mlp.experts.{{}}.{part}_proj": f"ffn_{part}_exps.{{}}" for part in _PARTS},
        **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in _PARTS},
    },
)


def stack_experts(checkpoint: Checkpoint, config: dict[str, Any], tensors: dict[str, PlannedTensor]) -> dict[str, Any]:
    """Replace the experts in `tensors` with their three stacks, and return the MoE metadata keys.

    transformers has saved experts both as separate matrices and as stacks with gate and up fused. Both are accepted.
    """
    if not config.get("norm_topk_prob", True) or any(".ffn_up." in name for name in tensors):
        raise checkpoint.error(
            "it has layers without experts, or does not rescale its experts' shares, which its GGUF cannot describe"
        )
    count, width = tensors["blk.0.ffn_gate_inp.weight"].shape
    hidden = config["moe_intermediate_size"]
    keys = {
        "expert_count": count,
        "expert_used_count": config["num_experts_per_tok"],
        "expert_feed_forward_length": hidden,
    }
    for name, tensor in list(tensors.items()):
        if first := re.fullmatch(r"(.*_exps)\.0\.weight", name):
            experts = [tensors.pop(f"{first[1]}.{expert}.weight") for expert in range(count)]
            stack = PlannedTensor(f"{first[1]}.weight", (count, *tensor.shape), functools.partial(_stacked, experts))
            tensors[stack.name] = stack
        elif name.endswith("ffn_down_exps.weight"):
            tensors[name] = _untransposed(tensor, (count, width, hidden))
        elif name.endswith("ffn_gate_up_exps.weight"):
            gate_up = _untransposed(tensors.pop(name), (count, 2 * hidden, width))
            for part, rows in (("gate", np.s_[:, :hidden]), ("up", np.s_[:, hidden:])):
                stack = gate_up.part(name.replace("gate_up", part), rows)
                tensors[stack.name] = stack
        elif name.endswith("ffn_gate_inp_shexp.weight"):
            tensors[name] = tensor.part(name, 0)
            keys["expert_shared_feed_forward_length"] = tensors["blk.0.ffn_up_shexp.weight"].shape[0]
    return keys


def _stacked(experts: list[PlannedTensor]) -> np.ndarray:
    return np.stack([each.read() for each in experts])


def _untransposed(tensor: PlannedTensor, shape: tuple[int, ...]) -> PlannedTensor:
    """Return a stack of experts in `shape`, swapping its last two axes if it is stored transposed.

    Qwen3-VL's experts were published that way. As in transformers, the shape decides.
    """
    if tensor.shape == shape:
        return tensor
    count, rows, columns = tensor.shape
    return PlannedTensor(tensor.name, (count, columns, rows), lambda: tensor.read().swapaxes(1, 2))
