"""Converts Qwen2.5-VL checkpoints."""

from qvl.convert.checkpoint import Checkpoint
from qvl.convert.families.qwen2_vl import qwen_tower_tensors, qwen_vision_keys
from qvl.convert.plan import GgufPlan
from qvl.convert.projectors import projector_plan
from qvl.convert.spec import FamilyConverter
from qvl.models.families.qwen25_vl import DEFAULT_POSITIONS_PER_SECOND, QWEN25_VL, TIME_KEY


def plan_windowed_tower(checkpoint: Checkpoint, stored_names: dict[str, str]) -> GgufPlan:
    """Plan the mmproj of a tower with window attention. Qwen2.5-Omni has the same one."""
    config = checkpoint.config.get("vision_config") or {}
    vision = qwen_vision_keys(checkpoint, "silu")
    tensors = qwen_tower_tensors(checkpoint, stored_names)

    # llama.cpp reads only the period of the full-attention blocks. Their list is stored too if no period describes it.
    full_attention_blocks = list(config.get("fullatt_block_indexes", (7, 15, 23, 31)))
    depth = config.get("depth", 32)
    period = min(full_attention_blocks, default=depth) + 1
    vision |= {"n_wa_pattern": period, "window_size": config.get("window_size", 112)}
    if [block for block in sorted(full_attention_blocks) if block < depth] != list(range(period - 1, depth, period)):
        vision["fullatt_block_indexes"] = full_attention_blocks
    return projector_plan("qwen2.5vl_merger", tensors, "mm.2.weight", {"use_silu": True}, vision)


def _plan_projector(checkpoint: Checkpoint, stored_names: dict[str, str]) -> GgufPlan:
    plan = plan_windowed_tower(checkpoint, stored_names)
    rate = (checkpoint.config.get("vision_config") or {}).get("tokens_per_second", 4)
    if rate != DEFAULT_POSITIONS_PER_SECOND:
        plan.metadata[TIME_KEY] = float(rate)
    return plan


CONVERTER = FamilyConverter(QWEN25_VL, _plan_projector)
