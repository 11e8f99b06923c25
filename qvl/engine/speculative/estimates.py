"""Online estimates for speculative decoding: how long a decode step takes, and how often draft tokens are accepted."""

import bisect
import math
from typing import NamedTuple

import numpy as np

from qvl.models.passes import STEP_SIZES

_NOISE = 0.12  # the standard deviation of the logarithm of a step's time
_MAX_RESIDUAL = 3  # standard deviations. A step that is slower still was disturbed, and counts as this slow.
_WARMUP_STEPS = 3  # these are slow, because they also page in the memory-mapped weights
# The cost of one more token in a step, relative to a one-token step. Measured: 0.02 with AVX-512, 0.23 with AVX2.
_DEFAULT_SLOPE = 0.15
# A step size that seems too dear is never chosen, and so never timed again. To recover from a disturbed timing, each
# step moves such an estimate this share of the way back to the default.
_RECOVERY = 0.0005
_BINS = 10  # confidences are counted in this many equal bins
_PRIOR_WEIGHT = 4.0  # the drafter's own confidence weighs as much as this many observations
_DECAY = 0.97  # each observation scales the earlier ones in its bin by this


class DraftToken(NamedTuple):
    """A token that a drafter proposes."""

    token: int
    confidence: float  # the drafter's own estimate that it will be accepted, from 0 to 1


def _place_of(tokens: int) -> int:
    """Return the place among `STEP_SIZES` of the size to which a step is padded. Any larger step has the last."""
    return min(bisect.bisect_left(STEP_SIZES, tokens), len(STEP_SIZES) - 1)


class StepCosts:
    """Estimates the seconds that a decode step of `batch` sequences takes, for each of `STEP_SIZES`.

    A machine's speed drifts, but the cost of one step size relative to another does not. A Kalman filter on the
    logarithms of the times separates the two: drift moves all sizes together, and an unexpected time for one size also
    corrects the slope. A moving average for each size decodes up to 9% more slowly (`bench.speculation`, on a Zen 5).
    """

    def __init__(self, batch: int = 1) -> None:
        self._plain = _place_of(batch)
        extra = (np.array(STEP_SIZES) - STEP_SIZES[self._plain]).clip(0)  # tokens beyond those of a plain step
        self._log_seconds = self._default = np.log1p(_DEFAULT_SLOPE * extra / batch)
        self._steps = 0
        slope = np.outer(*2 * [1 - np.exp(-self._log_seconds)])
        self._covariance = 1 + slope + 0.1**2 * np.diag(extra > 0)
        self._drift = 0.03**2 + 0.01**2 * slope  # the process noise, which each step adds to the covariance

    def of(self, tokens: int) -> float:
        """Return the estimated seconds of a step with this many tokens, or 0 until a step has been timed."""
        return math.exp(self._log_seconds[_place_of(tokens)]) * bool(self._steps)

    def of_one_more(self, tokens: int) -> float:
        """Return what one more token adds to such a step, on average over the sizes near it."""
        smaller, larger = STEP_SIZES[min(_place_of(tokens), len(STEP_SIZES) - 3) :][:3:2]
        return (self.of(larger) - self.of(smaller)) / (larger - smaller)

    def record(self, tokens: int, seconds: float) -> None:
        """Update the estimates with a measured step."""
        size = _place_of(tokens)
        excess = (self._log_seconds - self._log_seconds[self._plain] - self._default).clip(0)
        excess[: size + 1] = 0
        self._log_seconds = self._log_seconds - _RECOVERY * excess
        residual = math.log(seconds) - self._log_seconds[size]
        if not self._steps or (self._steps < _WARMUP_STEPS and residual < 0):
            self._log_seconds = self._log_seconds + residual
            residual = 0
        self._steps += 1
        self._covariance += self._drift
        variance = self._covariance[size, size] + _NOISE**2
        gains = self._covariance[size] / variance
        self._log_seconds += gains * min(residual, _MAX_RESIDUAL * math.sqrt(variance))
        self._covariance -= np.outer(gains, self._covariance[size])


class Calibration:
    """Maps a drafter's confidence to the probability of acceptance, as observed in one request."""

    def __init__(self) -> None:
        self._accepted = [0.0] * _BINS
        self._drafted = [0.0] * _BINS
        self.acceptance_rate = 0.7  # a moving average, used for tokens that are not drafted yet

    @staticmethod
    def _bin(confidence: float) -> int:
        return min(int(confidence * _BINS), _BINS - 1)

    def chance(self, confidence: float) -> float:
        """Return the probability that a draft token with this confidence is accepted."""
        index = self._bin(confidence)
        return (self._accepted[index] + _PRIOR_WEIGHT * confidence) / (self._drafted[index] + _PRIOR_WEIGHT)

    def record(self, confidence: float, accepted: bool) -> None:
        """Count a draft token as accepted or rejected."""
        index = self._bin(confidence)
        self._accepted[index] = _DECAY * self._accepted[index] + accepted
        self._drafted[index] = _DECAY * self._drafted[index] + 1
        self.acceptance_rate += (accepted - self.acceptance_rate) / 16
