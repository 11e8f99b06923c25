"""Qwen2.5-VL. It is Qwen2-VL with SwiGLU and window attention in the tower, and video positions that follow time."""

import numpy as np

from qvl.files.gguf import GgufFile
from qvl.media.video import Video
from qvl.models.families.qwen2_vl import QWEN2_VL, QWEN2VL_DECODER, Qwen2Projector, has_gated_tower
from qvl.models.vision.projector import Family
from qvl.models.vision.qwen_video import FrameSampling
from qvl.models.weights import WeightLoader
from qvl_kernels import Activation

TIME_KEY = "qvl.tokens_per_second"  # qvl's converter stores the checkpoint's rate here if it is not the default
DEFAULT_POSITIONS_PER_SECOND = 2


class Qwen25Projector(Qwen2Projector):
    """The vision tower and the merger of Qwen2.5-VL."""

    def _activation(self, file: GgufFile) -> Activation:
        return Activation.SILU

    def _full_attention_period(self, file: GgufFile) -> int:
        return file.integer("clip.vision.n_wa_pattern", 8)

    def _load_extras(self, weights: WeightLoader) -> None:
        super()._load_extras(weights)
        self.positions_per_second = min(weights.file.number(TIME_KEY, DEFAULT_POSITIONS_PER_SECOND), 1000)

    def _times(self, video: Video, sampling: FrameSampling) -> np.ndarray:
        """Return each pair's time position. This uses float32 as transformers does, since it is then rounded down."""
        pairs = np.arange(len(sampling.frames) // 2, dtype=np.float32)
        seconds_per_pair = np.float32(2 / (len(sampling.frames) / video.count * video.rate))
        return pairs * (self.positions_per_second * seconds_per_pair)


QWEN25_VL = Family(
    name="Qwen2.5-VL",
    architectures=(QWEN2VL_DECODER,),
    model_types={"qwen2_5_vl": QWEN2VL_DECODER},
    projector=Qwen25Projector,
    projector_types=QWEN2_VL.projector_types,
    matches=has_gated_tower,
    media_tokens=QWEN2_VL.media_tokens,
    box_scale="pixels",
    name_pattern=r"qwen[ _-]?2\.5[ _-]?vl",
    published_context=128000,
)
