"""The parts of planning an mmproj file (the vision tower and projector) that all families share."""

from typing import Any

import numpy as np

from qvl.convert.plan import GgufPlan, PlannedTensor

FEED_FORWARD_NAMES = {
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def projector_plan(
    kind: str, tensors: list[PlannedTensor], output: str, flags: dict[str, Any], vision: dict[str, Any]
) -> GgufPlan:
    """Plan an mmproj of the projector type `kind`, adding the metadata keys that follow from the tensors' shapes.

    `output` names the projector's last matrix. `flags` are stored under `clip.`, and `vision` under `clip.vision.`.
    """
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    width, _, patch, _ = shapes["v.patch_embd.weight"]
    vision = vision | {
        "embedding_length": width,
        "patch_size": patch,
        "feed_forward_length": shapes["v.blk.0.ffn_up.weight"][0],
        "block_count": sum(name.endswith("ln1.weight") for name in shapes),
        "projection_dim": shapes[output][0],
    }
    for key in ("image_mean", "image_std"):
        vision[key] = [float(value) for value in vision[key]]
    keys = {"has_vision_encoder": True, "projector_type": kind, **flags}
    keys |= {f"vision.{key}": value for key, value in vision.items()}
    return GgufPlan("clip", {f"clip.{key}": value for key, value in keys.items()}, tensors)


def split_qkv(tensor: PlannedTensor) -> list[PlannedTensor]:
    """Split a fused QKV weight or bias into Q, K and V. Any other tensor is returned unchanged."""
    if ".attn_qkv." not in tensor.name:
        return [tensor]
    rows = tensor.shape[0] // 3
    return [
        tensor.part(tensor.name.replace("qkv", letter), np.s_[index * rows : (index + 1) * rows])
        for index, letter in enumerate("qkv")
    ]
