"""Finds which way up a page is, from the shapes of its letters.

A small convolutional network looks at a few hundred letters, and they vote. `tools/train_orientation.py` trains it on
text that it draws in several scripts. A reader's own confidence decides only among the turns that the vote leaves
open, since a reader may invent fluent text upside down.
"""

import functools
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from qvl.ocr.ink import Ink
from qvl.outputs.logprobs import log_softmax

WEIGHTS = Path(__file__).with_name("orientation.npz")  # each layer's kernel [out, in, y, x] and then its bias
PATCH_PIXELS = 32
STRIDE = 2
LETTERS = 400
# A turn is ruled out if the letters prefer the best one to it: on average by this log-probability, and by this many
# standard errors.
MIN_LEAD = 0.3
MIN_STANDARD_ERRORS = 4
MIN_LETTERS = 5


@functools.cache
def _layers() -> list[tuple[np.ndarray, np.ndarray]]:
    with np.load(WEIGHTS) as file:
        arrays = [each.astype(np.float32) for each in file.values()]
    return [*zip(arrays[::2], arrays[1::2], strict=True)]


def _votes(patches: np.ndarray) -> np.ndarray:
    """Return each letter's log-probabilities that its page needs 0, 1, 2 or 3 quarter turns clockwise."""
    x = patches[..., None]  # [letters, y, x, channels]
    for kernel, bias in _layers():
        windows = sliding_window_view(np.maximum(x, 0), kernel.shape[2:], axis=(1, 2))[:, ::STRIDE, ::STRIDE]
        x = np.tensordot(windows, kernel, axes=([3, 4, 5], [1, 2, 3])) + bias
    return log_softmax(x[:, 0, 0])


def likely_rotations(ink: Ink) -> list[int]:
    """Return the degrees clockwise that may set the page upright, the smallest first. There are several in doubt."""
    if len(ink.letters) < MIN_LETTERS:
        return [0]
    votes = _votes(ink.patches(LETTERS, PATCH_PIXELS))
    leads = votes[:, [np.exp(votes).sum(0).argmax()]] - votes  # [letters, quarter turns]
    margins = np.maximum(MIN_LEAD, MIN_STANDARD_ERRORS * leads.std(0) / len(leads) ** 0.5)
    return (90 * np.flatnonzero(leads.mean(0) <= margins)).tolist()
