"""Which frames of a video Qwen reads, and at what size. Within the budget the choices are transformers'."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from qvl.media.sizes import Size, fit_to_grid
from qvl.media.video import DEFAULT_FPS, Video
from qvl.models.vision.projector import TokenBudget

DEFAULT_VIDEO_TOKENS = 8192
MIN_FRAMES = 4
MAX_FRAMES = 768
# tokens
SMALLEST_PAIR = 4
LEGIBLE_PAIR = 128
LARGEST_PAIR = 768

Spread: TypeAlias = Callable[[int, float], list[int]]  # from the frames there are, and how many are wanted


def from_the_start(count: int, wanted: float) -> list[int]:
    """Qwen2's: whole pairs."""
    taken = int(wanted) // 2 * 2 or 1
    return (np.arange(taken) * (count / taken)).astype(np.float32).astype(int).tolist()


def from_end_to_end(count: int, wanted: float) -> list[int]:
    """Qwen3's."""
    return np.linspace(0, count - 1, int(wanted)).round().astype(int).tolist()


class FrameSampling(NamedTuple):
    frames: list[int]  # an even number of them: an odd last one is repeated
    size: Size
    fps: float  # as asked, or as the budget allows
    reduced: bool


def sample(video: Video, budget: TokenBudget, cell: int, spread: Spread) -> FrameSampling:
    """A long video first gets smaller frames, and once those would be hard to read, fewer."""
    tokens = budget.video or DEFAULT_VIDEO_TOKENS
    own = math.prod(round(side / cell) for side in video.size)
    largest = min(budget.max_tokens or tokens, max(LARGEST_PAIR, budget.min_tokens or 0))
    minimum = budget.min_tokens or SMALLEST_PAIR
    max_frames = min(MAX_FRAMES, 2 * max(1, tokens // min(largest, max(minimum, min(own, LEGIBLE_PAIR)))))

    fps = video.fps or budget.fps or DEFAULT_FPS
    seconds = video.count / video.rate
    wanted = min(max(round(seconds * fps, 9), MIN_FRAMES), video.count)
    frames = spread(video.count, min(wanted, max_frames))
    frames += frames[-1:] * (len(frames) % 2)
    maximum = min(largest, tokens // (len(frames) // 2))
    size = fit_to_grid(video.size, cell, min(minimum, maximum), maximum)
    thinned = wanted > max_frames
    return FrameSampling(frames, size, max_frames / seconds if thinned else fps, thinned or own > maximum)
