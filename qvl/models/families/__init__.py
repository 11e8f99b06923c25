"""The registry of model families. Each family has one module here, which holds its spec and its own layers."""

from collections.abc import Iterable

from qvl.errors import QvlError
from qvl.files.gguf import GgufFile
from qvl.models.families.internvl import INTERNVL
from qvl.models.families.qwen2_vl import QWEN2_VL
from qvl.models.families.qwen3_vl import QWEN3_VL
from qvl.models.families.qwen25_omni import QWEN25_OMNI
from qvl.models.families.qwen25_vl import QWEN25_VL
from qvl.models.families.qwen35 import QWEN35
from qvl.models.families.smolvlm import SMOLVLM
from qvl.models.spec import EAGLE3, Architecture
from qvl.models.vision.projector import Family, Projector
from qvl.models.weights import WeightLoader
from qvl_kernels import Compute

FAMILIES = (QWEN2_VL, QWEN25_VL, QWEN25_OMNI, QWEN3_VL, QWEN35, INTERNVL, SMOLVLM)
ARCHITECTURES = {architecture.name: architecture for family in FAMILIES for architecture in family.architectures}


def architecture_of(model: GgufFile) -> Architecture:
    """Return the spec of a model's decoder, or raise an error that lists the architectures that qvl runs."""
    if model.architecture == EAGLE3:
        raise QvlError(
            f"{model.path} is an EAGLE-3 draft, which only drafts tokens for another model; give that model with -m, "
            "and this with -md (in Python, draft=...)"
        )
    if model.architecture not in ARCHITECTURES:
        raise model.error(
            f"its architecture is {model.architecture!r}; use a model that qvl runs: {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[model.architecture]


def projector_types(families: Iterable[Family]) -> list[str]:
    """Return the values of `clip.projector_type` that these families use, each once."""
    return list(dict.fromkeys(kind for family in families for kind in family.projector_types))


def load_projector(mmproj: GgufFile, compute: Compute) -> Projector:
    """Find the family of an mmproj file, and load its projector."""
    kind = mmproj.text("clip.projector_type", mmproj.text("clip.vision.projector_type", "mlp"))
    for family in FAMILIES:
        if kind in family.projector_types and family.matches(mmproj):
            return family.projector(family, WeightLoader(mmproj), compute)
    known = ", ".join(projector_types(FAMILIES))
    raise mmproj.error(f"its projector type is {kind!r}, and qvl runs {known}; use this model's own mmproj")
