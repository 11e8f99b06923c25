"""Frame sampling and resizing for Qwen's videos. Within the token budget, the choices match those of transformers."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from qvl.media.sizes import Size, fit_to_grid
from qvl.media.video import DEFAULT_FPS, Video
from qvl.options.budget import TokenBudget

DEFAULT_VIDEO_TOKENS = 8192
MIN_FRAMES = 4
MAX_FRAMES = 768
# The tokens for one pair of frames.
MIN_PAIR_TOKENS = 4
LEGIBLE_PAIR_TOKENS = 128  # rather than shrink frames below this, `sample` takes fewer
MAX_PAIR_TOKENS = 768

# Returns frame indices, given how many frames the video has and how many are wanted.
FramePicker: TypeAlias = Callable[[int, float], list[int]]


def from_the_start(count: int, wanted: float) -> list[int]:
    """Pick evenly spaced frames as Qwen2-VL does: from the first frame on, in a whole number of pairs."""
    taken = int(wanted) // 2 * 2 or 1
    return (np.arange(taken) * (count / taken)).astype(np.float32).astype(int).tolist()


def from_end_to_end(count: int, wanted: float) -> list[int]:
    """Pick evenly spaced frames as Qwen3-VL does: from the first frame to the last."""
    return np.linspace(0, count - 1, int(wanted)).round().astype(int).tolist()


class FrameSampling(NamedTuple):
    """The frames that were chosen from a video, and the size to resize them to."""

    frames: list[int]  # indices; the last is repeated if that is needed to make their number even
    size: Size
    fps: float  # as asked, or as the budget allows
    reduced: bool  # whether the limits made the frames smaller or fewer


def sample(video: Video, budget: TokenBudget, cell: int, pick_frames: FramePicker) -> FrameSampling:
    """Choose a video's frames and their size within the budget. `cell` is the side of one token, in pixels.

    A long video first gets smaller frames. Once they would be hard to read, it gets fewer.
    """
    tokens = budget.video or DEFAULT_VIDEO_TOKENS
    native_tokens = math.prod(round(side / cell) for side in video.size)
    largest = min(budget.max_tokens or tokens, max(MAX_PAIR_TOKENS, budget.min_tokens or 0))
    minimum = budget.min_tokens or MIN_PAIR_TOKENS
    legible = min(largest, max(minimum, min(native_tokens, LEGIBLE_PAIR_TOKENS)))
    max_frames = min(MAX_FRAMES, 2 * max(1, tokens // legible))

    fps = video.fps or budget.fps or DEFAULT_FPS
    seconds = video.count / video.rate
    wanted = min(max(round(seconds * fps, 9), MIN_FRAMES), video.count)
    frames = pick_frames(video.count, min(wanted, max_frames))
    frames += frames[-1:] * (len(frames) % 2)
    maximum = min(largest, tokens // (len(frames) // 2))
    size = fit_to_grid(video.size, cell, min(minimum, maximum), maximum)
    thinned = wanted > max_frames
    return FrameSampling(frames, size, max_frames / seconds if thinned else fps, thinned or native_tokens > maximum)
