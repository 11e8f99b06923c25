"""Log-probabilities from logits."""

from collections.abc import Iterable

import numpy as np


def log_softmax(logits: np.ndarray) -> np.ndarray:
    """Return the log-softmax along the last axis."""
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def log_probability(rows: Iterable[np.ndarray], tokens: Iterable[int]) -> float:
    """Return the summed log-probability of the tokens, each under its own row of logits."""
    return sum(float(log_softmax(row)[token]) for row, token in zip(rows, tokens, strict=True))
