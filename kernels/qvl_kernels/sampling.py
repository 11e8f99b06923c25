"""Sampling a token from a row of logits, in llama.cpp's order: penalties, top-k, top-p, min-p, then temperature.

This is ordinary Numba code that runs on the calling thread, not a kernel over the vector layer.
"""

import math
from typing import Any

import numpy as np
from numba import njit, types

from qvl_kernels.native import NumbaFunction

Address = Any  # a pointer, indexed like an array


@njit(inline="always")
def _sift_down(heap: Address, size: int, at: int, logits: Address, sign: float) -> None:
    """Sift the entry at `at` down a heap of token ids whose root has the greatest sign * logit."""
    token = heap[at]
    while 2 * at + 1 < size:
        child = 2 * at + 1
        if child + 1 < size and sign * logits[heap[child + 1]] > sign * logits[heap[child]]:
            child += 1
        if sign * logits[heap[child]] <= sign * logits[token]:
            break
        heap[at] = heap[child]
        at = child
    heap[at] = token


@njit(inline="always")
def _keep_top(logits: Address, vocabulary: int, candidates: Address, count: int) -> None:
    """Apply top-k: put the `count` likeliest tokens at the start of `candidates`.

    If `count` is 1, a tie goes to the lowest token id.
    """
    for token in range(count):
        candidates[token] = token
    if count < vocabulary:
        for at in range(count // 2, -1, -1):
            _sift_down(candidates, count, at, logits, -1.0)
        threshold = logits[candidates[0]]
        for token in range(count, vocabulary):
            if logits[token] > threshold:
                candidates[0] = token
                _sift_down(candidates, count, 0, logits, -1.0)
                threshold = logits[candidates[0]]


@njit(inline="always")
def _keep_nucleus(logits: Address, candidates: Address, count: int, peak: float, top_p: float) -> int:
    """Apply top-p (nucleus sampling) to the first `count` candidates, whose largest logit is `peak`.

    Move the fewest tokens that hold `top_p` of the probability to the end of those, and return where they start.
    """
    missing_mass = 0.0
    for at in range(count):
        missing_mass += top_p * math.exp(logits[candidates[at]] - peak)
    for at in range(count // 2, -1, -1):
        _sift_down(candidates, count, at, logits, 1.0)
    while True:
        count -= 1
        candidates[0], candidates[count] = candidates[count], candidates[0]
        missing_mass -= math.exp(logits[candidates[count]] - peak)
        if missing_mass <= 0 or count == 0:
            return count
        _sift_down(candidates, count, 0, logits, 1.0)


def _choose(
    logits: Address,
    candidates: Address,
    vocabulary: int,
    adjustments: Address,
    adjustment_count: int,
    top_k: int,
    top_p: float,
    min_p: float,
    temperature: float,
    uniform: float,
) -> int:
    """Return the sampled token id, or -1 if every logit is minus infinity. This overwrites `logits`."""
    for at in range(adjustment_count):
        token = int(adjustments[3 * at])
        divisor = adjustments[3 * at + 1]
        shift = adjustments[3 * at + 2]
        logit = logits[token] / divisor if logits[token] > 0 else logits[token] * divisor
        logits[token] = min(logit + shift, 3e38)  # stays finite as an f32

    count = 1 if temperature <= 0 else top_k if 0 < top_k < vocabulary else vocabulary
    _keep_top(logits, vocabulary, candidates, count)
    peak = -np.inf
    for at in range(count):
        peak = max(peak, logits[candidates[at]])
    if peak == -np.inf:
        return -1
    if count == 1:
        return candidates[0]
    first = _keep_nucleus(logits, candidates, count, peak, top_p) if top_p < 1 else 0

    floor = peak + math.log(min_p) if min_p > 0 else -np.inf
    total = 0.0
    for at in range(first, count):  # from here on `logits` holds unnormalized probabilities
        token = candidates[at]
        logits[token] = math.exp((logits[token] - peak) / temperature) if logits[token] >= floor else 0.0
        total += logits[token]
    remaining = uniform * total
    chosen = 0
    for at in range(first, count):
        if logits[candidates[at]] > 0 and remaining >= 0:
            chosen = candidates[at]
            remaining -= logits[chosen]
    return chosen


_ARRAYS = (types.CPointer(types.float32), types.CPointer(types.int32), types.int64, types.CPointer(types.float64))
_SIGNATURE = types.int64(*_ARRAYS, types.int64, types.int64, *[types.float64] * 4)
SAMPLER = NumbaFunction("sample", _choose, _SIGNATURE, ["sampling.py"])


def sample(
    logits: np.ndarray,
    adjustments: np.ndarray,
    top_k: int,
    top_p: float,
    min_p: float,
    temperature: float,
    uniform: float,
) -> int | None:
    """Sample a token id from `logits`, or return None if all tokens are banned.

    Each logit is finite, or minus infinity for a banned token. `uniform` is the random number, in [0, 1). A temperature
    of 0 means greedy decoding.

    `adjustments` holds the penalties and logit biases as rows of (token, divisor, shift), which apply in order. The
    token's logit is divided by the divisor if positive and multiplied by it otherwise, and then the shift is added.
    """
    working = np.array(logits, np.float32)
    adjustments = np.ascontiguousarray(adjustments, np.float64).reshape(-1, 3)
    if len(adjustments) and not 0 <= adjustments[:, 0].min() <= adjustments[:, 0].max() < len(logits):
        raise ValueError("an adjusted token lies outside the vocabulary")
    candidates = np.empty(len(logits), np.int32)
    count = len(logits)
    arrays = working.ctypes.data, candidates.ctypes.data, count, adjustments.ctypes.data, len(adjustments)
    token: int = SAMPLER.call(*arrays, min(top_k, count), top_p, min_p, temperature, uniform)
    return token if token >= 0 else None
