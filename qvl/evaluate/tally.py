"""Statistics over scored tokens: perplexity, and KL divergence and other distances from a base model."""

import math
from array import array
from typing import Any, NamedTuple

import numpy as np

PERCENTILES = (100, 99.9, 99, 95, 90, 75, 50, 25, 10, 5, 1, 0.1, 0)
# Each token has six metrics. These one-hot vectors select them, and can be combined into weighted sums.
# _CHANGE is the correct token's probability minus its probability under the base model.
_LOSS, _BASE_LOSS, _KL, _CHANGE, _SQUARED_CHANGE, _SAME_TOP = np.eye(6)


class Estimate(NamedTuple):
    """A statistic with its standard error."""

    value: float
    error: float

    def exp(self) -> "Estimate":
        """Return e to the power of this estimate, with the error propagated to first order."""
        value = math.exp(min(self.value, 700))  # capped, since float64 overflows above about 709
        return Estimate(value, value * self.error)


class Tally:
    """Accumulates per-token statistics, and gives their means with standard errors.

    Means come from running sums. Only a comparison with a base model stores anything per token: 8 bytes, for the
    percentiles.
    """

    def __init__(self, floor: float = -math.inf) -> None:
        """Base log-probabilities at or below `floor` are unknown, and are left out of the KL divergence."""
        self.count = 0
        self._floor = floor
        self._sums = np.zeros(6)
        self._products = np.zeros((6, 6))  # sums of the metrics' pairwise products, for covariances
        self._divergences = array("f")
        self._changes = array("f")

    def add(self, token: int, row: np.ndarray, base: np.ndarray | None) -> float:
        """Record one token, given the model's log-probabilities (`row`) and optionally the base model's.

        Return the token's KL divergence, or its loss if there is no base.
        """
        metrics = -float(row[token]) * _LOSS
        if base is not None:
            divergence = float((np.exp(base) * (base - row)).sum(where=base > self._floor, dtype=np.float64))
            change = math.exp(row[token]) - math.exp(base[token])
            metrics[1:] = -base[token], divergence, change, change**2, row.argmax() == base.argmax()
            self._divergences.append(divergence)
            self._changes.append(change)
        self.count += 1
        self._sums += metrics
        self._products += np.outer(metrics, metrics)
        return float(metrics @ (_LOSS if base is None else _KL))

    def _covariance(self, first: np.ndarray, second: np.ndarray) -> float:
        """Return the covariance of the means of two weighted sums of the metrics."""
        means = self._sums / self.count
        return float(first @ (self._products / self.count - np.outer(means, means)) @ second) / max(self.count - 1, 1)

    def _mean(self, weights: np.ndarray) -> Estimate:
        """Return the mean of a weighted sum of the metrics, with its standard error."""
        return Estimate(float(weights @ self._sums) / self.count, math.sqrt(max(self._covariance(weights, weights), 0)))

    @property
    def loss(self) -> Estimate:
        """The mean negative log-likelihood per token, in nats."""
        return self._mean(_LOSS)

    def means(self) -> dict[str, Estimate]:
        """Return the perplexity and, if there is a base model, the statistics that compare with it, by name."""
        perplexity = self.loss.exp()
        if not self._divergences:
            return {"perplexity": perplexity}
        base = self._mean(_BASE_LOSS).exp()
        log_ratio = self._mean(_LOSS - _BASE_LOSS)
        mean_square = self._mean(_SQUARED_CHANGE)
        difference_error = self._mean(min(perplexity.value, 1e100) * _LOSS - min(base.value, 1e100) * _BASE_LOSS).error
        rms = math.sqrt(mean_square.value)
        return {
            "perplexity": perplexity,
            "base_perplexity": base,
            "log_perplexity_ratio": log_ratio,
            "perplexity_ratio": log_ratio.exp(),
            "perplexity_difference": Estimate(perplexity.value - base.value, difference_error),
            "kl_divergence": self._mean(_KL),
            "probability_change": self._mean(_CHANGE),
            "rms_probability_change": Estimate(rms, mean_square.error / (2 * rms) if rms else 0.0),
            "same_top_token": self._mean(_SAME_TOP),
        }

    def summary(self) -> dict[str, Any]:
        """Return all statistics, with errors and percentiles, as a dictionary for JSON."""
        result: dict[str, Any] = {"tokens": self.count}
        for name, estimate in self.means().items():
            result |= {name: estimate.value, f"{name}_error": estimate.error}
        if self._divergences:
            errors = self.loss.error * self._mean(_BASE_LOSS).error
            result["correlation"] = self._covariance(_LOSS, _BASE_LOSS) / errors if errors else 0.0
            for name, values in (("kl_divergence", self._divergences), ("probability_change", self._changes)):
                percentiles = np.percentile(np.asarray(values), PERCENTILES).tolist()
                result[f"{name}_percentiles"] = dict(zip(map(str, PERCENTILES), percentiles, strict=True))
        return result
