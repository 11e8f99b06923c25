"""The plans of each family's mmproj."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from qvl.convert.checkpoint import Checkpoint
from qvl.convert.names import in_blocks, renamed
from qvl.convert.writer import Plan, Planned

_FEED_FORWARD = {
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
        {"norm1": "ln1", "norm2": "ln2", "attn.qkv": "attn_qkv", "attn.proj": "attn_out"} | _FEED_FORWARD,
    ),
}
IDEFICS3_NAMES = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "post_layernorm": "v.post_ln",
    "modality_projection.proj": "mm.model.fc",
    **in_blocks("encoder.layers", "v.blk", {"layer_norm1": "ln1", "layer_norm2": "ln2"} | _FEED_FORWARD),
    **in_blocks(
        "encoder.layers", "v.blk", {f"self_attn.{name}_proj": f"attn_{name}" for name in ("q", "k", "v", "out")}
    ),
}
CLIP_MEAN, CLIP_STD = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]


def _plan(kind: str, tensors: list[Planned], output: str, flags: dict[str, Any], vision: dict[str, Any]) -> Plan:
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
    return Plan("clip", {f"clip.{key}": value for key, value in keys.items()}, tensors)


def _part(tensor: Planned, where: Any) -> np.ndarray:
    return tensor.read()[where]


def _unfused(tensor: Planned) -> Iterator[Planned]:
    if ".attn_qkv." in tensor.name:
        rows = tensor.shape[0] // 3
        for number, name in enumerate("qkv"):
            read = functools.partial(_part, tensor, np.s_[number * rows : (number + 1) * rows])
            yield Planned(tensor.name.replace("qkv", name), (rows, *tensor.shape[1:]), read)
    elif tensor.name == "v.patch_embd.weight":  # [width, colour, frame, y, x]
        for frame, suffix in enumerate(("", ".1")):
            yield Planned(
                tensor.name + suffix,
                tensor.shape[:2] + tensor.shape[3:],
                functools.partial(_part, tensor, np.s_[:, :, frame]),
            )
    else:
        yield tensor


def qwen_plan(checkpoint: Checkpoint, stored: dict[str, str]) -> Plan:
    config, images = checkpoint.config.get("vision_config") or {}, checkpoint.image_config
    windowed = checkpoint.config["model_type"] == "qwen2_5_vl"
    fixed = {"spatial_merge_size": 2, "temporal_patch_size": 2, "hidden_act": "silu" if windowed else "quick_gelu"}
    for key, value in fixed.items():
        if config.get(key, value) != value:
            raise checkpoint.error(f"its vision tower has {key} {config[key]}, and an mmproj can only describe {value}")
    tensors = [part for tensor in renamed(checkpoint, stored, QWEN_NAMES) for part in _unfused(tensor)]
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
    if not windowed:
        return _plan("qwen2vl_merger", tensors, "mm.2.weight", {}, vision)

    # llama.cpp reads the period alone; the list is for the towers that no period describes.
    full, depth = list(config.get("fullatt_block_indexes", (7, 15, 23, 31))), config.get("depth", 32)
    period = min(full, default=depth) + 1
    vision |= {"n_wa_pattern": period, "window_size": config.get("window_size", 112)}
    if [block for block in sorted(full) if block < depth] != list(range(period - 1, depth, period)):
        vision["fullatt_block_indexes"] = full
    return _plan("qwen2.5vl_merger", tensors, "mm.2.weight", {"use_silu": True}, vision)


def idefics3_plan(checkpoint: Checkpoint, stored: dict[str, str]) -> Plan:
    config, images = checkpoint.config.get("vision_config") or {}, checkpoint.image_config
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
    return _plan(
        "idefics3", renamed(checkpoint, stored, IDEFICS3_NAMES), "mm.model.fc.weight", {"use_gelu": True}, vision
    )
