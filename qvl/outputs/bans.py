"""The tokens that `allowed_token_ids` and `bad_words` keep out of an answer."""

from collections import defaultdict

import numpy as np

from qvl.errors import QvlError
from qvl.options.settings import Settings
from qvl.text.tokenizer import Tokenizer


class Bans:
    """As in vLLM, a bad word is banned in the tokens that spell it, with and without a space before it."""

    def __init__(self, settings: Settings, tokenizer: Tokenizer) -> None:
        allowed = settings.allowed_token_ids
        if (highest := max(allowed or [0])) >= len(tokenizer):
            raise QvlError(f"allowed_token_ids names token {highest}; the vocabulary's ids end at {len(tokenizer) - 1}")
        self._allowed = None if allowed is None else np.array(allowed)
        self._last_tokens: dict[tuple[int, ...], list[int]] = defaultdict(list)  # of the words, by their other tokens
        for word in settings.bad_words:
            bare = word.lstrip(" ") or word
            for spelling in (bare, f" {bare}"):
                *start, last = tokenizer.encode(spelling, continues=True)
                self._last_tokens[tuple(start)].append(last)
        self._lengths = {*map(len, self._last_tokens)}

    def masked(self, logits: np.ndarray, tokens: list[int]) -> np.ndarray:
        """Return the logits with minus infinity for each token that may not follow the answer's `tokens`."""
        if self._allowed is None:
            masked = logits.copy()
        else:
            masked = np.full_like(logits, -np.inf)
            masked[self._allowed] = logits[self._allowed]
        for length in self._lengths:
            if length <= len(tokens):
                masked[self._last_tokens.get(tuple(tokens[len(tokens) - length :]), [])] = -np.inf
        return masked
