"""Converts Qwen2-VL checkpoints. The later Qwen families build on its tensor names and keys."""

from typing import Any

import numpy as np

from qvl.convert.checkpoint import Checkpoint
from qvl.convert.language import DecoderConversion
from qvl.convert.names import in_blocks, renamed
from qvl.convert.plan import GgufPlan, PlannedTensor
from qvl.convert.projectors import FEED_FORWARD_NAMES, projector_plan, split_qkv
from qvl.convert.spec import FamilyConverter
from qvl.models.families.qwen2_vl import CLIP_MEAN, CLIP_STD, QWEN2_VL, QWEN2VL_DECODER

QWEN_NAMES = {
    "patch_embed.proj": "v.patch_embd",
    "merger.ln_q": "v.post_ln",
    "merger.mlp.0": "mm.0",
    "merger.mlp.2": "mm.2",
    **in_blocks(
        "blocks",
        "v.blk",
        {"norm1": "ln1", "norm2": "ln2", "attn.qkv": "attn_qkv", "attn.proj": "attn_out"} | FEED_FORWARD_NAMES,
    ),
    **in_blocks("blocks", "v.blk", {f"attn.{name}": f"attn_{name}" for name in "qkv"}),  # Omni stores Q, K and V apart
}


def split_frames(tensor: PlannedTensor) -> list[PlannedTensor]:
    """Split the 3D patch embedding into a 2D kernel for each of its two frames. Other tensors are unchanged."""
    if tensor.name != "v.patch_embd.weight":  # [width, colour, frame, y, x]
        return [tensor]
    return [tensor.part(tensor.name + suffix, np.s_[:, :, frame]) for frame, suffix in enumerate(("", ".1"))]


def qwen_vision_keys(checkpoint: Checkpoint, activation: str) -> dict[str, Any]:
    """Return the `clip.vision.` keys that Qwen's towers share, after checking that the tower uses `activation`."""
    config = checkpoint.config.get("vision_config") or {}
    images = checkpoint.image_config
    for key, value in {"spatial_merge_size": 2, "temporal_patch_size": 2, "hidden_act": activation}.items():
        if config.get(key, value) != value:
            raise checkpoint.error(f"its vision tower has {key} {config[key]}, and an mmproj can only describe {value}")
    vision = {
        "image_size": 560,  # llama.cpp requires the key, but nothing depends on its value
        "attention.head_count": config.get("num_heads", 16),
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": images.get("image_mean", CLIP_MEAN),
        "image_std": images.get("image_std", CLIP_STD),
    }
    size = images.get("size") or {}
    for key, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
        if limit := images.get(key) or size.get(edge) or size.get(key):
            vision[f"image_{key}"] = int(limit)
    return vision


def qwen_tower_tensors(checkpoint: Checkpoint, stored_names: dict[str, str]) -> list[PlannedTensor]:
    """Plan the tensors of Qwen2-VL's or Qwen2.5-VL's tower, with Q, K and V as three matrices."""
    tensors = [part for tensor in renamed(checkpoint, stored_names, QWEN_NAMES) for part in split_qkv(tensor)]
    return [part for tensor in tensors for part in split_frames(tensor)]


def _plan_projector(checkpoint: Checkpoint, stored_names: dict[str, str]) -> GgufPlan:
    vision = qwen_vision_keys(checkpoint, "quick_gelu")
    return projector_plan("qwen2vl_merger", qwen_tower_tensors(checkpoint, stored_names), "mm.2.weight", {}, vision)


_DEFAULTS = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "default_mrope_section": (16, 24, 24)}
CONVERTER = FamilyConverter(
    QWEN2_VL, _plan_projector, {QWEN2VL_DECODER: DecoderConversion(_DEFAULTS, ties_in_text_config=True)}
)
