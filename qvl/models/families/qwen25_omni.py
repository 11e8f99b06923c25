"""Qwen2.5-Omni. It is Qwen2.5-VL with an audio tower, which is Whisper's encoder run on windows of 2 seconds.

llama.cpp attends across 30 seconds and pads with silence. This follows transformers, which does neither.
"""

import functools
from typing import Any

import numpy as np

from qvl.errors import QvlError
from qvl.media.sound import HOP, RATE, Sound, log_mel
from qvl.media.video import Video
from qvl.models.families.qwen2_vl import QWEN2VL_DECODER
from qvl.models.families.qwen25_vl import Qwen25Projector
from qvl.models.vision.projector import Family, MediaLayout, MediaTokens, View
from qvl.models.vision.qwen_video import FrameSampling
from qvl.models.vision.tower import Tower
from qvl.models.weights import WeightLoader
from qvl_kernels import Activation, Compute, Matrix, Program, add, gather, matmul

# The spectrogram frames in a window of 2 seconds. Convolutions, positions and attention stay within one window.
WINDOW_FRAMES = 200
VIEW_FRAMES = 15 * WINDOW_FRAMES  # the most frames encoded at a time, which bounds the memory
POSITIONS_PER_SECOND = 25  # M-RoPE time positions for each second of video


def _tokens(frames: int) -> int:
    """Return the tokens for this many spectrogram frames. A strided convolution and then pooling each halve them."""
    return (frames + 1) // 2 // 2


def _taps(frames: int, stride: int) -> np.ndarray:
    """Return the indices of the frames under each step of a convolution, [outputs, 3].

    Beyond a window's edge the index is `frames`, where the caller puts a row of zeros as padding.
    """
    centres = np.arange(0, frames, stride)[:, None]
    taps = centres + np.arange(-1, 2)
    return np.where((taps // WINDOW_FRAMES == centres // WINDOW_FRAMES) & (taps < frames), taps, frames)


class AudioTower(Tower):
    """The audio encoder: two convolutions, transformer blocks, average pooling of pairs, and a linear layer."""

    def __init__(self, weights: WeightLoader, compute: Compute, output_width: int) -> None:
        super().__init__(weights, "audio", Activation.GELU, compute)
        self.bands = weights.file.integer("clip.audio.num_mel_bins")
        self.conv1 = self._convolution(weights, 1, self.bands)
        self.conv2 = self._convolution(weights, 2, self.width)
        rows = max(WINDOW_FRAMES // 2, weights.shape("a.position_embd.weight")[0])
        self.position_embd = weights.floats("a.position_embd.weight", rows, self.width)[: WINDOW_FRAMES // 2].copy()
        # Pooling sums two rows rather than averaging them. With four times the epsilon, the norm's result is the same.
        self.post_ln = self.norm(weights, "a.post_ln", 4 * self.epsilon)
        self.fc = weights.matrix("mm.a.fc", self.width, output_width)

    def _convolution(self, weights: WeightLoader, number: int, channels: int) -> Matrix:
        """Load a 1-D convolution as a matrix that multiplies three concatenated frames."""
        kernel = weights.floats(f"a.conv1d.{number}.weight", self.width, channels, 3)
        bias = weights.floats(f"a.conv1d.{number}.bias", self.width, 1)
        return Matrix.from_floats(kernel.transpose(0, 2, 1).reshape(self.width, -1), bias.ravel())

    def encode(self, program: Program, mel: np.ndarray) -> np.ndarray:
        """Record the encoding of a log-mel spectrogram, [frames, bands], and return [tokens, output width]."""
        frames = len(mel)
        hidden = np.zeros((len(mel) + 1, self.width), np.float32)
        mel = gather(program, np.pad(mel, ((0, 1), (0, 0))), _taps(frames, 1))
        matmul(program, mel, self.conv1, Activation.GELU, add_to=hidden[:-1], exact=True)

        window, position = np.divmod(np.arange((frames + 1) // 2), WINDOW_FRAMES // 2)
        x = self.position_embd[position]
        matmul(program, gather(program, hidden, _taps(frames, 2)), self.conv2, Activation.GELU, add_to=x, exact=True)
        self(program, x, rotation=None, windows=[tuple(np.bincount(window).tolist())] * len(self.blocks))

        firsts = 2 * np.arange(_tokens(frames))
        pairs = gather(program, x, firsts)
        add(program, gather(program, x, firsts + 1), to=pairs)
        return matmul(program, self.post_ln(program, pairs), self.fc)


class OmniProjector(Qwen25Projector):
    """Qwen2.5-VL's projector together with the audio tower."""

    def _load_extras(self, weights: WeightLoader) -> None:
        super()._load_extras(weights)
        self.audio = AudioTower(weights, self.asked_compute, self.output_width)

    def compute_for(self, content: Any) -> Compute:
        """Return the caller's own settings for a sound. Coarse int8 has been measured only on pictures."""
        return self.asked_compute if isinstance(content, np.ndarray) else self.compute

    def _times(self, video: Video, sampling: FrameSampling) -> np.ndarray:
        return np.arange(len(sampling.frames) // 2, dtype=np.float32) * (2 / sampling.fps) * POSITIONS_PER_SECOND

    def layout_audio(self, sound: Sound) -> MediaLayout:
        """Split a sound's spectrogram into views of at most `VIEW_FRAMES` frames."""
        if not _tokens(sound.frames):
            raise QvlError(f"{sound.name} has no more than {2000 * HOP // RATE} ms of sound; give a longer one")
        # The spectrogram is computed for the whole sound at once, because its floor depends on its peak.
        mel = functools.cache(lambda: log_mel(sound, self.audio.bands))

        def frames_from(start: int) -> np.ndarray:
            return mel()[start : start + VIEW_FRAMES]

        views = [
            View(1, tokens, functools.partial(frames_from, start))
            for start in range(0, sound.frames, VIEW_FRAMES)
            if (tokens := _tokens(min(VIEW_FRAMES, sound.frames - start)))
        ]
        return MediaLayout((0, 0), False, self.family.media_tokens["audio"].token * len(views), views)

    def encode(self, program: Program, content: Any) -> np.ndarray:
        is_sound = isinstance(content, np.ndarray)
        return self.audio.encode(program, content) if is_sound else super().encode(program, content)

    def _typical_contents(self) -> list[Any]:
        sounds = [np.zeros((frames, self.audio.bands), np.float32) for frames in (4, 2 * WINDOW_FRAMES)]
        return [*super()._typical_contents(), *sounds]


QWEN25_OMNI = Family(
    name="Qwen2.5-Omni",
    architectures=(QWEN2VL_DECODER,),
    model_types={"qwen2_5_omni": QWEN2VL_DECODER, "qwen2_5_omni_thinker": QWEN2VL_DECODER},
    projector=OmniProjector,
    projector_types=("qwen2.5o",),
    media_tokens={
        "image": MediaTokens("<|IMAGE|>", "<|vision_bos|><|IMAGE|><|vision_eos|>"),
        "video": MediaTokens("<|VIDEO|>", "<|vision_bos|><|VIDEO|><|vision_eos|>"),
        "audio": MediaTokens("<|AUDIO|>", "<|audio_bos|><|AUDIO|><|audio_eos|>"),
    },
    box_scale="pixels",
)
