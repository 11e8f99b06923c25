"""What is measured while answers are written: how long a step takes, and how often guesses are right."""

import math
from typing import NamedTuple

import numpy as np

from qvl_kernels import GEMV_TOKENS

_NOISE = 0.12  # in the logarithm of a step's time
_MAX_SURPRISE = 3  # deviations. A slower step was disturbed.
_FIRST_STEPS = 3  # they also map the weights
_DEFAULT_SLOPE = 0.15  # of one more token in a step. Measured: 0.02 with AVX-512, 0.23 with AVX2.
_LEVELS = 10
_PRIOR_WEIGHT = 4.0
_MEMORY = 0.97


class DraftToken(NamedTuple):
    token: int
    confidence: float  # the drafter's own, from 0 to 1


class StepCosts:
    """The seconds of a step, by its tokens.

    A machine's speed drifts, and the cost of one size against another does not. A Kalman filter on the logarithms
    tells the two apart: the drift moves all sizes together, and a surprise in one size also tells of the slope.
    """

    def __init__(self) -> None:
        extra = np.arange(-1, GEMV_TOKENS).clip(0)  # tokens beyond the first
        self._logarithms = np.log1p(_DEFAULT_SLOPE * extra)
        self._steps = 0
        slope = np.outer(*2 * [1 - np.exp(-self._logarithms)])
        self._doubt = 1 + slope + 0.1**2 * np.diag(extra > 0)  # their covariance
        self._drift = 0.03**2 + 0.01**2 * slope  # that each step adds

    def of(self, tokens: int) -> float:
        """Zero until a step has been timed."""
        return math.exp(self._logarithms[min(tokens, GEMV_TOKENS)]) * bool(self._steps)

    def record(self, tokens: int, seconds: float) -> None:
        if tokens > GEMV_TOKENS:
            return
        surprise = math.log(seconds) - self._logarithms[tokens]
        if not self._steps or (self._steps < _FIRST_STEPS and surprise < 0):
            self._logarithms = self._logarithms + surprise
            surprise = 0
        self._steps += 1
        self._doubt += self._drift
        variance = self._doubt[tokens, tokens] + _NOISE**2
        gains = self._doubt[tokens] / variance
        self._logarithms += gains * min(surprise, _MAX_SURPRISE * math.sqrt(variance))
        self._doubt -= np.outer(gains, self._doubt[tokens])


class Calibration:
    """From a drafter's confidence to the chance that its guess is right, as this answer has shown it."""

    def __init__(self) -> None:
        self._right = [0.0] * _LEVELS
        self._made = [0.0] * _LEVELS
        self.usual = 0.7  # of a guess that is not made yet

    @staticmethod
    def _level(confidence: float) -> int:
        return min(int(confidence * _LEVELS), _LEVELS - 1)

    def chance(self, confidence: float) -> float:
        level = self._level(confidence)
        return (self._right[level] + _PRIOR_WEIGHT * confidence) / (self._made[level] + _PRIOR_WEIGHT)

    def record(self, confidence: float, right: bool) -> None:
        level = self._level(confidence)
        self._right[level] = _MEMORY * self._right[level] + right
        self._made[level] = _MEMORY * self._made[level] + 1
        self.usual += (right - self.usual) / 16
