"""The statistics of scored tokens: perplexity, and how far a model's probabilities lie from a base model's."""

import math
from array import array
from typing import Any, NamedTuple

import numpy as np

PERCENTILES = (100, 99.9, 99, 95, 90, 75, 50, 25, 10, 5, 1, 0.1, 0)
_LOSS, _BASE_LOSS, _KL, _CHANGE, _SQUARED_CHANGE, _SAME_TOP = np.eye(6)


class Estimate(NamedTuple):
    value: float
    error: float  # the standard one

    def exp(self) -> "Estimate":
        value = math.exp(min(self.value, 700))
        return Estimate(value, value * self.error)


class Tally:
    """Means come from running sums. Only a comparison keeps anything for each token: 8 bytes, for its percentiles."""

    def __init__(self, floor: float = -math.inf) -> None:
        """Base log-probabilities from `floor` down are not known, and count for nothing."""
        self.count = 0
        self._floor = floor
        self._sums = np.zeros(6)
        self._products = np.zeros((6, 6))
        self._divergences = array("f")
        self._changes = array("f")

    def add(self, token: int, row: np.ndarray, base: np.ndarray | None) -> float:
        """Rows are log-probabilities. Returns how badly this token went: its KL divergence, or else its loss."""
        figures = -float(row[token]) * _LOSS
        if base is not None:
            divergence = float((np.exp(base) * (base - row)).sum(where=base > self._floor, dtype=np.float64))
            change = math.exp(row[token]) - math.exp(base[token])
            figures[1:] = -base[token], divergence, change, change**2, row.argmax() == base.argmax()
            self._divergences.append(divergence)
            self._changes.append(change)
        self.count += 1
        self._sums += figures
        self._products += np.outer(figures, figures)
        return float(figures @ (_LOSS if base is None else _KL))

    def _covariance(self, first: np.ndarray, second: np.ndarray) -> float:
        """Of the means of two weighted sums of the figures."""
        means = self._sums / self.count
        return float(first @ (self._products / self.count - np.outer(means, means)) @ second) / max(self.count - 1, 1)

    def _mean(self, weights: np.ndarray) -> Estimate:
        return Estimate(float(weights @ self._sums) / self.count, math.sqrt(max(self._covariance(weights, weights), 0)))

    @property
    def loss(self) -> Estimate:
        return self._mean(_LOSS)

    def means(self) -> dict[str, Estimate]:
        perplexity = self.loss.exp()
        if not self._divergences:
            return {"perplexity": perplexity}
        base = self._mean(_BASE_LOSS).exp()
        log_ratio = self._mean(_LOSS - _BASE_LOSS)
        square = self._mean(_SQUARED_CHANGE)
        spread = self._mean(min(perplexity.value, 1e100) * _LOSS - min(base.value, 1e100) * _BASE_LOSS).error
        root = math.sqrt(square.value)
        return {
            "perplexity": perplexity,
            "base_perplexity": base,
            "log_perplexity_ratio": log_ratio,
            "perplexity_ratio": log_ratio.exp(),
            "perplexity_difference": Estimate(perplexity.value - base.value, spread),
            "kl_divergence": self._mean(_KL),
            "probability_change": self._mean(_CHANGE),
            "rms_probability_change": Estimate(root, square.error / (2 * root) if root else 0.0),
            "same_top_token": self._mean(_SAME_TOP),
        }

    def summary(self) -> dict[str, Any]:
        """All of it, for JSON."""
        result: dict[str, Any] = {"tokens": self.count}
        for name, estimate in self.means().items():
            result |= {name: estimate.value, f"{name}_error": estimate.error}
        if self._divergences:
            errors = self.loss.error * self._mean(_BASE_LOSS).error
            result["correlation"] = self._covariance(_LOSS, _BASE_LOSS) / errors if errors else 0.0
            for name, values in (("kl_divergence", self._divergences), ("probability_change", self._changes)):
                found = np.percentile(np.asarray(values), PERCENTILES).tolist()
                result[f"{name}_percentiles"] = dict(zip(map(str, PERCENTILES), found, strict=True))
        return result
