"""Which projector a file holds."""

from qvl.files.gguf import GgufFile
from qvl.models.families.internvl import InternVlProjector
from qvl.models.families.qwen2_vl import QwenProjector
from qvl.models.families.qwen3_vl import Qwen3Projector
from qvl.models.families.qwen25_omni import OmniProjector
from qvl.models.families.smolvlm import Idefics3Projector
from qvl.models.vision.projector import Projector
from qvl.models.weights import WeightLoader
from qvl_kernels import Compute

PROJECTORS: dict[str, type[Projector]] = {
    "qwen2vl_merger": QwenProjector,
    "qwen2.5vl_merger": QwenProjector,
    "qwen2.5o": OmniProjector,
    "qwen3vl_merger": Qwen3Projector,
    "internvl": InternVlProjector,
    "idefics3": Idefics3Projector,
}


def load_projector(file: GgufFile, compute: Compute) -> Projector:
    kind = file.text("clip.projector_type", file.text("clip.vision.projector_type", "mlp"))
    if kind not in PROJECTORS:
        raise file.error(
            f"its projector type is {kind!r}, and qvl runs {', '.join(PROJECTORS)}; use this model's own mmproj"
        )
    return PROJECTORS[kind](WeightLoader(file), compute)
