"""What is measured while answers are written: how long a step takes, and how often guesses are right."""

from typing import NamedTuple

import numpy as np

from qvl_kernels import DIRECT_TOKENS

_USUAL_SLOPE = 0.12  # of one more token in a step. Measured: 0.02 with AVX-512, 0.23 with AVX2.
_LEVELS, _PRIOR_WEIGHT, _MEMORY = 10, 4.0, 0.97


class Guess(NamedTuple):
    token: int
    confidence: float  # the drafter's own, from 0 to 1


class StepCosts:
    """The seconds of a step, by its tokens. A machine's speed drifts, so they are kept as multiples of one unit."""

    def __init__(self) -> None:
        self._unit, self._extra = 0.0, np.arange(-1, DIRECT_TOKENS).clip(0)  # tokens beyond the first
        self._usual = 1 + _USUAL_SLOPE * self._extra
        self._multiples = self._usual.copy()

    def of(self, tokens: int) -> float:
        """Zero until a step has been timed."""
        return float(self._unit * self._multiples[min(tokens, DIRECT_TOKENS)])

    def record(self, tokens: int, seconds: float, plain: bool) -> None:
        """A `plain` step had no guesses, so it says more of the machine than of their cost."""
        if tokens > DIRECT_TOKENS:
            return
        if not self._unit or (plain and seconds < self.of(tokens) / 2):  # the first steps also map the weights
            self._unit = seconds / self._multiples[tokens]
        surprise = min(max(seconds / self.of(tokens), 0.5), 1.5)
        if plain:
            self._unit *= surprise**0.3
            # Slowly back, so that a busy spell stops no guesses for good.
            self._multiples *= (self._usual / self._multiples) ** 0.001
        if tokens > 1:  # other sizes learn from it too
            shares = np.minimum(self._extra / (tokens - 1), 1) + (self._extra == tokens - 1)
            self._multiples = np.maximum(self._multiples * surprise ** (0.12 * shares), 1)


class Calibration:
    """From a drafter's confidence to the chance that its guess is right, as this answer has shown it."""

    def __init__(self) -> None:
        self._right, self._made = [0.0] * _LEVELS, [0.0] * _LEVELS
        self.usual = 0.7  # of a guess that is not made yet

    @staticmethod
    def _level(confidence: float) -> int:
        return min(int(confidence * _LEVELS), _LEVELS - 1)

    def chance(self, confidence: float) -> float:
        level = self._level(confidence)
        return (self._right[level] + _PRIOR_WEIGHT * confidence) / (self._made[level] + _PRIOR_WEIGHT)

    def record(self, confidence: float, right: bool) -> None:
        level = self._level(confidence)
        self._right[level], self._made[level] = _MEMORY * self._right[level] + right, _MEMORY * self._made[level] + 1
        self.usual += (right - self.usual) / 16
