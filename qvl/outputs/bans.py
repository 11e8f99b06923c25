"""The tokens that `allowed_token_ids` and `bad_words` keep out of an answer."""

from collections.abc import Sequence

import numpy as np

from qvl.errors import QvlError
from qvl.options.settings import Settings
from qvl.text.tokenizer import Tokenizer


class Bans:
    """A bad word is looked for in the text, since a model that is denied its usual tokens spells it with others."""

    def __init__(self, settings: Settings, tokenizer: Tokenizer) -> None:
        allowed = settings.allowed_token_ids
        if (highest := max(allowed or [0])) >= len(tokenizer):
            raise QvlError(f"allowed_token_ids names token {highest}; the vocabulary's ids end at {len(tokenizer) - 1}")
        self._allowed = None if allowed is None else np.array(allowed)
        self._tokenizer = tokenizer
        self._words = settings.bad_words
        self._reach = 4 * max(map(len, self._words), default=1)  # in tokens; a character has at most four bytes

    def masked(self, logits: np.ndarray) -> np.ndarray:
        """Return the logits with minus infinity for each token that is not allowed."""
        if self._allowed is None:
            return logits
        masked = np.full_like(logits, -np.inf)
        masked[self._allowed] = logits[self._allowed]
        return masked

    def completes_a_word(self, answer: Sequence[int], token: int) -> bool:
        """Return whether a token would complete a bad word, after the tokens of the answer so far."""
        start = b"".join(map(self._tokenizer.piece, answer[-self._reach :]))
        before, after = (each.decode(errors="replace") for each in (start, start + self._tokenizer.piece(token)))
        return any(word in after and after.count(word) > before.count(word) for word in self._words)
