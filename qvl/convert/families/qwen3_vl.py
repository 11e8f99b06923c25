"""Converts Qwen3-VL checkpoints."""

import math
from collections.abc import Sequence
from typing import Any

from qvl.convert.checkpoint import Checkpoint
from qvl.convert.experts import EXPERT_NAMES, stack_experts
from qvl.convert.families.qwen2_vl import QWEN_NAMES, qwen_vision_keys, split_frames
from qvl.convert.language import DECODER_NAMES, DecoderConversion
from qvl.convert.names import in_blocks, renamed
from qvl.convert.plan import GgufPlan, PlannedTensor
from qvl.convert.projectors import projector_plan
from qvl.convert.spec import FamilyConverter
from qvl.models.families.qwen3_vl import QWEN3_VL, QWEN3VL_DECODER, QWEN3VL_MOE_DECODER

QWEN3_NAMES = QWEN_NAMES | {
    "pos_embed": "v.position_embd",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
    **in_blocks("blocks", "v.blk", {"mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"}),
}


def deepstack_blocks(checkpoint: Checkpoint) -> list[int]:
    """Return the tower's blocks whose outputs become deepstack features."""
    blocks = list((checkpoint.config.get("vision_config") or {}).get("deepstack_visual_indexes", (8, 16, 24)))
    if len(set(blocks)) < len(blocks):
        raise checkpoint.error("its deepstack_visual_indexes name a block twice, which an mmproj cannot describe")
    return blocks


def plan_qwen3_tower(checkpoint: Checkpoint, stored_names: dict[str, str], taps: Sequence[int] = ()) -> GgufPlan:
    """Plan the mmproj, with deepstack features from the blocks in `taps`. Qwen3.5's has none."""
    names = QWEN3_NAMES | {
        f"deepstack_merger_list.{number}.{old}": f"v.deepstack.{block}.{new}"
        for number, block in enumerate(taps)
        for old, new in {"norm": "norm", "linear_fc1": "fc1", "linear_fc2": "fc2"}.items()
    }
    tensors = [part for tensor in renamed(checkpoint, stored_names, names) for part in split_frames(tensor)]
    shapes = {tensor.name: tensor.shape for tensor in tensors}
    vision = qwen_vision_keys(checkpoint, "gelu_pytorch_tanh") | {
        "image_size": math.isqrt(shapes["v.position_embd.weight"][0]) * shapes["v.patch_embd.weight"][-1],
        "spatial_merge_size": 2,
        **{key: checkpoint.image_config.get(key, [0.5] * 3) for key in ("image_mean", "image_std")},
        "is_deepstack_layers": [block in taps for block in range(sum(name.endswith("ln1.weight") for name in shapes))],
    }
    return projector_plan("qwen3vl_merger", tensors, "mm.2.weight", {"use_gelu": True}, vision)


def _count_deepstack(
    checkpoint: Checkpoint, config: dict[str, Any], tensors: dict[str, PlannedTensor]
) -> dict[str, Any]:
    return {"n_deepstack_layers": len(deepstack_blocks(checkpoint))}


def _plan_projector(checkpoint: Checkpoint, stored_names: dict[str, str]) -> GgufPlan:
    return plan_qwen3_tower(checkpoint, stored_names, deepstack_blocks(checkpoint))


_DEFAULTS = {"rope_theta": 5e5, "max_position_embeddings": 128000, "default_mrope_section": (24, 20, 20)}
CONVERTER = FamilyConverter(
    QWEN3_VL,
    _plan_projector,
    {
        QWEN3VL_DECODER: DecoderConversion(_DEFAULTS, DECODER_NAMES, (_count_deepstack,)),
        QWEN3VL_MOE_DECODER: DecoderConversion(
            _DEFAULTS, DECODER_NAMES | EXPERT_NAMES, (_count_deepstack, stack_experts)
        ),
    },
)
