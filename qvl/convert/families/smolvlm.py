"""Converts SmolVLM checkpoints, and others of the Idefics3 architecture, such as Granite-Docling."""

from qvl.convert.checkpoint import Checkpoint
from qvl.convert.names import in_blocks, renamed
from qvl.convert.plan import GgufPlan
from qvl.convert.projectors import FEED_FORWARD_NAMES, projector_plan
from qvl.convert.spec import FamilyConverter
from qvl.models.families.smolvlm import SMOLVLM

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


def _plan_projector(checkpoint: Checkpoint, stored_names: dict[str, str]) -> GgufPlan:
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
        "idefics3", renamed(checkpoint, stored_names, IDEFICS3_NAMES), "mm.model.fc.weight", {"use_gelu": True}, vision
    )


CONVERTER = FamilyConverter(SMOLVLM, _plan_projector)
