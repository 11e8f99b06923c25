"""Token sampling for one sequence: logit bias, penalties, top-k, top-p, min-p and temperature."""

import math
from collections import Counter
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

import numpy as np

from qvl.errors import QvlError
from qvl.options.settings import Settings
from qvl.text.tokenizer import Tokenizer
from qvl_kernels.sampling import Draw

Value = TypeVar("Value")
# Work that needs tokens sampled. It yields each draw and is sent its token, so that a batch's draws share one job.
Sampling: TypeAlias = Generator[Draw, int, Value]


class Sampler:
    """One sequence's sampler, with its settings, its random number generator and the tokens that it has sampled."""

    def __init__(self, settings: Settings, tokenizer: Tokenizer) -> None:
        if outside := [token for token in settings.logit_bias if token >= len(tokenizer)]:
            raise QvlError(f"logit_bias names token {outside[0]}; the vocabulary's ids end at {len(tokenizer) - 1}")
        self._settings = settings
        self._random = np.random.default_rng(None if settings.seed < 0 else settings.seed)
        biases = {
            **settings.logit_bias,
            **dict.fromkeys(tokenizer.end_tokens if settings.ignore_eos else (), -math.inf),
        }
        self._biases = [(token, 1.0, bias) for token, bias in biases.items()]
        self._penalizes = (settings.repeat_penalty, settings.presence_penalty, settings.frequency_penalty) != (1, 0, 0)
        self._sampled: list[int] = []

    def _penalties(self) -> list[tuple[int, float, float]]:
        """Return (token, divisor, shift) for each token sampled in the last `repeat_last_n`, as a `Draw` takes them."""
        settings = self._settings
        start = 0 if settings.repeat_last_n < 0 else max(0, len(self._sampled) - settings.repeat_last_n)
        return [
            (token, settings.repeat_penalty, -settings.presence_penalty - count * settings.frequency_penalty)
            for token, count in Counter(self._sampled[start:]).items()
        ]

    def choose(self, logits: np.ndarray, is_banned: Callable[[int], bool] = lambda _: False) -> Sampling[int]:
        """Sample from a row of logits until a token is not banned, and remember that one for the penalties."""
        settings = self._settings
        adjustments = self._biases + self._penalties() if self._penalizes else self._biases
        filters = settings.top_k, settings.top_p, settings.min_p, settings.temperature
        token = yield Draw(logits, adjustments, *filters, self._random.random())
        while token >= 0 and is_banned(token):
            logits = logits.copy()
            logits[token] = -np.inf
            token = yield Draw(logits, adjustments, *filters, self._random.random())
        if token < 0:
            raise QvlError(
                "logit_bias, allowed_token_ids or bad_words bans every token that could come next; allow one"
            )
        self._sampled.append(token)
        return token
