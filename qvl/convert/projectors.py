"""The plans of Qwen's and SmolVLM's mmproj."""

import math
from typing import Any

import numpy as np

from qvl.convert.checkpoint import Checkpoint
from qvl.convert.names import in_blocks, renamed
from qvl.convert.writer import GgufPlan, PlannedTensor
from qvl.models.families.qwen2_vl import CLIP_MEAN, CLIP_STD, DEFAULT_POSITIONS_PER_SECOND, TIME_KEY

FEED_FORWARD_NAMES = {
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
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
    **in_blocks("blocks", "v.blk", {f"attn.{name}": f"attn_{name}" for name in "qkv"}),  # Omni's
}
QWEN3_NAMES = QWEN_NAMES | {
    "pos_embed": "v.position_embd",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
    **in_blocks("blocks", "v.blk", {"mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"}),
}
IDEFICS3_NAMES = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "post_layernorm": "v.post_ln",
    "modality_projection.proj": "mm.model.fc",
    **in_blocks("encoder.layers", "v.blk", {"layer_norm1": "ln1", "layer_norm2": "ln2"} | FEED_FORWARD_NAMES),
    **in_blocks(
        "encoder.layers", "v.blk", {f"self_attn.{name}_proj": f"attn_{name}" for name in ("q", "k", "v", "out")}
    ),
}


def projector_plan(
    kind: str, tensors: list[PlannedTensor], output: str, flags: dict[str, Any], vision: dict[str, Any]
) -> GgufPlan:
    """The keys that the tensors' shapes tell are added."""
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
    keys = {"has_vision_encoder": True, "projector_type": kind, **flags} | {
        f"vision.{key}": value for key, value in vision.items()
    }
    return GgufPlan("clip", {f"clip.{key}": value for key, value in keys.items()}, tensors)


def split_qkv(tensor: PlannedTensor) -> list[PlannedTensor]:
    if ".attn_qkv." not in tensor.name:
        return [tensor]
    rows = tensor.shape[0] // 3
    return [tensor.part(tensor.name.replace("qkv", x), np.s_[n * rows : (n + 1) * rows]) for n, x in enumerate("qkv")]


def _split_frames(tensor: PlannedTensor) -> list[PlannedTensor]:
    if tensor.name != "v.patch_embd.weight":  # [width, colour, frame, y, x]
        return [tensor]
    return [tensor.part(tensor.name + suffix, np.s_[:, :, frame]) for frame, suffix in enumerate(("", ".1"))]


def _qwen_keys(checkpoint: Checkpoint, activation: str) -> dict[str, Any]:
    config = checkpoint.config.get("vision_config") or {}
    images = checkpoint.image_config
    for key, value in {"spatial_merge_size": 2, "temporal_patch_size": 2, "hidden_act": activation}.items():
        if config.get(key, value) != value:
            raise checkpoint.error(f"its vision tower has {key} {config[key]}, and an mmproj can only describe {value}")
    vision = {
        "image_size": 560,  # llama.cpp wants the key; nothing depends on its value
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


def qwen_plan(checkpoint: Checkpoint, stored: dict[str, str]) -> GgufPlan:
    config = checkpoint.config.get("vision_config") or {}
    kind = checkpoint.config["model_type"]
    windowed = kind != "qwen2_vl"
    vision = _qwen_keys(checkpoint, "silu" if windowed else "quick_gelu")
    tensors = [part for tensor in renamed(checkpoint, stored, QWEN_NAMES) for part in split_qkv(tensor)]
    tensors = [part for tensor in tensors for part in _split_frames(tensor)]
    if not windowed:
        return projector_plan("qwen2vl_merger", tensors, "mm.2.weight", {}, vision)

    # llama.cpp reads the period alone; the list is for the towers that no period describes.
    full = list(config.get("fullatt_block_indexes", (7, 15, 23, 31)))
    depth = config.get("depth", 32)
    period = min(full, default=depth) + 1
    vision |= {"n_wa_pattern": period, "window_size": config.get("window_size", 112)}
    if [block for block in sorted(full) if block < depth] != list(range(period - 1, depth, period)):
        vision["fullatt_block_indexes"] = full
    plan = projector_plan("qwen2.5vl_merger", tensors, "mm.2.weight", {"use_silu": True}, vision)
    if kind == "qwen2_5_vl" and (rate := config.get("tokens_per_second", 4)) != DEFAULT_POSITIONS_PER_SECOND:
        plan.metadata[TIME_KEY] = float(rate)
    return plan


def deepstack_blocks(checkpoint: Checkpoint) -> list[int]:
    if not checkpoint.config["model_type"].startswith("qwen3_vl"):  # Qwen3.5 ignores the key
        return []
    blocks = list((checkpoint.config.get("vision_config") or {}).get("deepstack_visual_indexes", (8, 16, 24)))
    if len(set(blocks)) < len(blocks):
        raise checkpoint.error("its deepstack_visual_indexes name a block twice, which an mmproj cannot describe")
    return blocks


def qwen3_plan(checkpoint: Checkpoint, stored: dict[str, str]) -> GgufPlan:
    taps = deepstack_blocks(checkpoint)
    names = QWEN3_NAMES | {
        f"deepstack_merger_list.{number}.{old}": f"v.deepstack.{block}.{new}"
        for number, block in enumerate(taps)
        for old, new in {"norm": "norm", "linear_fc1": "fc1", "linear_fc2": "fc2"}.items()
    }
    tensors = [part for tensor in renamed(checkpoint, stored, names) for part in _split_frames(tensor)]
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    vision = _qwen_keys(checkpoint, "gelu_pytorch_tanh") | {
        "image_size": math.isqrt(shapes["v.position_embd.weight"][0]) * shapes["v.patch_embd.weight"][-1],
        "spatial_merge_size": 2,
        **{key: checkpoint.image_config.get(key, [0.5] * 3) for key in ("image_mean", "image_std")},
        "is_deepstack_layers": [block in taps for block in range(sum(name.endswith("ln1.weight") for name in shapes))],
    }
    return projector_plan("qwen3vl_merger", tensors, "mm.2.weight", {"use_gelu": True}, vision)


def idefics3_plan(checkpoint: Checkpoint, stored: dict[str, str]) -> GgufPlan:
    config = checkpoint.config.get("vision_config") or {}
    images = checkpoint.image_config
    if config.get("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
        raise checkpoint.error(
            f"its vision tower uses {config['hidden_act']}, and an mmproj can only describe tanh GELU"
        )
    tile = config.get("image_size", 224)
    longest_side = (images.get("size") or {}).get("longest_edge", 4 * tile)
    vision = {
        "image_size": tile,
        "preproc_image_size": longest_side if images.get("do_image_splitting", True) else tile,
        "projector.scale_factor": checkpoint.config.get("scale_factor", 2),
        "attention.head_count": config.get("num_attention_heads", 16),
        "attention.layer_norm_epsilon": float(config.get("layer_norm_eps", 1e-6)),
        "image_mean": images.get("image_mean", [0.5] * 3),
        "image_std": images.get("image_std", [0.5] * 3),
    }
    return projector_plan(
        "idefics3", renamed(checkpoint, stored, IDEFICS3_NAMES), "mm.model.fc.weight", {"use_gelu": True}, vision
    )
