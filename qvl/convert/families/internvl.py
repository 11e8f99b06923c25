"""Converts InternVL checkpoints, in OpenGVLab's original layout or in transformers'."""

import math

from qvl.convert.checkpoint import Checkpoint
from qvl.convert.names import in_blocks, renamed
from qvl.convert.plan import GgufPlan
from qvl.convert.projectors import FEED_FORWARD_NAMES, projector_plan, split_qkv
from qvl.convert.spec import FamilyConverter
from qvl.models.families.internvl import INTERNVL

_ORIGINAL_NAMES = {
    "embeddings.class_embedding": "v.class_embd",
    "embeddings.position_embedding": "v.position_embd.weight",
    "embeddings.patch_embedding": "v.patch_embd",
    **{f"mlp1.{number}": f"mm.model.mlp.{number}" for number in (0, 1, 3)},
    **in_blocks(
        "encoder.layers",
        "v.blk",
        {"norm1": "ln1", "norm2": "ln2", "ls1": "ls1.weight", "ls2": "ls2.weight"}
        | {"attn.qkv": "attn_qkv", "attn.proj": "attn_out", "attn.q_norm": "attn_q_norm", "attn.k_norm": "attn_k_norm"}
        | FEED_FORWARD_NAMES,
    ),
}
_TRANSFORMERS_NAMES = {
    "embeddings.cls_token": "v.class_embd",
    "embeddings.position_embeddings": "v.position_embd.weight",
    "embeddings.patch_embeddings.projection": "v.patch_embd",
    "layernorm": "v.post_ln",
    "layer_norm": "mm.model.mlp.0",
    "linear_1": "mm.model.mlp.1",
    "linear_2": "mm.model.mlp.3",
    **in_blocks(
        "encoder.layer",
        "v.blk",
        {"layernorm_before": "ln1", "layernorm_after": "ln2", "lambda_1": "ls1.weight", "lambda_2": "ls2.weight"}
        | {f"attention.{name}_proj": f"attn_{name}" for name in "qkv"}
        | {f"attention.{name}_norm": f"attn_{name}_norm" for name in "qk"}
        | {"attention.projection_layer": "attn_out"}
        | FEED_FORWARD_NAMES,
    ),
}
# An mmproj has no keys for these settings, so each must have this value.
_FIXED_SETTINGS = {
    "ps_version": "v2",
    "use_thumbnail": True,
    "select_layer": -1,
    "vision_feature_layer": -1,
    "vision_feature_select_strategy": "default",
    "projector_hidden_act": "gelu",
    "hidden_act": "gelu",
}
IMAGENET_MEAN = [0.485, 0.456, 0.406]
IMAGENET_STD = [0.229, 0.224, 0.225]


def _plan_projector(checkpoint: Checkpoint, stored_names: dict[str, str]) -> GgufPlan:
    config = checkpoint.config | (checkpoint.config.get("vision_config") or {})
    images = checkpoint.image_config
    for key, value in _FIXED_SETTINGS.items():
        if config.get(key, value) != value:
            raise checkpoint.error(f"its {key} is {config[key]}, and an mmproj can only describe {value}")
    tensors = [
        part
        for tensor in renamed(checkpoint, stored_names, _ORIGINAL_NAMES | _TRANSFORMERS_NAMES)
        for part in split_qkv(tensor)
    ]
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    min_tiles = images.get("min_patches") or config.get("min_dynamic_patch") or 1
    max_tiles = images.get("max_patches") or config.get("max_dynamic_patch") or 12
    patches_per_side = math.isqrt(shapes["v.position_embd.weight"][1] - 1)  # without the class token
    vision = {
        "image_size": patches_per_side * shapes["v.patch_embd.weight"][-1],
        "projector.scale_factor": round(1 / config.get("downsample_ratio", 0.5)),
        "preproc_min_tiles": min_tiles if config.get("dynamic_image_size", True) else 1,
        "preproc_max_tiles": max_tiles if config.get("dynamic_image_size", True) else 1,
        "attention.head_count": config.get("num_attention_heads", 16),
        "attention.layer_norm_epsilon": float(config.get("layer_norm_eps", 1e-6)),
        "image_mean": images.get("image_mean", IMAGENET_MEAN),
        "image_std": images.get("image_std", IMAGENET_STD),
    }
    return projector_plan("internvl", tensors, "mm.model.mlp.3.weight", {"use_gelu": True}, vision)


CONVERTER = FamilyConverter(INTERNVL, _plan_projector)
