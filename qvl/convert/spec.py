"""The record that says how one family's checkpoints become GGUF files."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from qvl.convert.checkpoint import Checkpoint
from qvl.convert.language import DecoderConversion
from qvl.convert.plan import GgufPlan
from qvl.models.spec import Architecture
from qvl.models.vision.projector import Family


@dataclass(frozen=True)
class FamilyConverter:
    """The converter's part of a family. The engine's part is the `Family` in `qvl/models/families/`."""

    family: Family
    # Plans the mmproj from the checkpoint and its tower's tensors, as a mapping from short names to stored names.
    plan_projector: Callable[[Checkpoint, dict[str, str]], GgufPlan]
    decoders: Mapping[Architecture, DecoderConversion] = field(default_factory=dict)  # those that the family introduces
