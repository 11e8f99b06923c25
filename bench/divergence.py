"""The mean KL divergence between logits, which the accuracy benchmarks share."""

import numpy as np

from qvl.outputs.logprobs import log_softmax


def divergences(base: np.ndarray, *others: np.ndarray) -> list[float]:
    """Return the mean KL divergence of each of `others` from `base`. All are logits of shape [tokens, vocabulary]."""
    base = log_softmax(base)
    weights = np.exp(base)
    return [(weights * (base - log_softmax(other))).sum(dtype=np.float64) / len(base) for other in others]
