"""Lets a number or a string end under constrained decoding, although the grammar bans the model's way of ending it.

After the last field's value, a model may want a comma where the grammar allows only a brace. Masking the comma alone
would leave more digits as the likeliest tokens, and turn 4817 into 48170000. So the probability of every token that
would end the value goes to the allowed tokens that end it.
"""

import numpy as np

from qvl.outputs.confidence import TokenChances
from qvl.text.tokenizer import Tokenizer

_DIGITS = b"0123456789"
_NEGLIGIBLE_LOGIT_GAP = 16.0  # logits this far below the highest are left out of the softmax, which is then much faster


def _log_sum(logits: np.ndarray) -> float:
    peak = logits.max()
    return float(peak + np.log(np.exp(logits - peak).sum()))


def _redirect(logits: np.ndarray, masked: np.ndarray, group: np.ndarray) -> None:
    """Raise the allowed tokens of a group in `masked`, so that together they are as likely as the whole group was."""
    allowed = group[masked[group] > -np.inf]
    if 0 < len(allowed) < len(group):
        masked[allowed] += _log_sum(logits[group]) - _log_sum(logits[allowed])


class ValueBoundaries:
    """A vocabulary's tokens, grouped by whether they would end a number or a string."""

    def __init__(self, tokenizer: Tokenizer, pieces: list[bytes]) -> None:
        """`pieces` has each token's bytes. Those of a control token start with 0xFF."""
        first = np.array([piece[0] for piece in pieces], np.uint8)
        self._ends_in_digit = [piece[-1] in _DIGITS for piece in pieces]
        self.digits = np.flatnonzero(np.isin(first, [*_DIGITS]))  # the tokens that start with one
        # The last of each: a SentencePiece vocabulary has its byte fallbacks before the tokens that the model uses.
        self.comma, self.zero = map({piece: token for token, piece in enumerate(pieces)}.get, (b",", b"0"))
        self._quotes = np.flatnonzero(first == ord('"'))
        self._fractions = np.flatnonzero(np.isin(first, [*b".eE"]))  # they may go on with a number, or end it
        is_ending = ~np.isin(first, [*_DIGITS, *b".eE", 0xFF])
        is_ending[[*tokenizer.end_tokens]] = True
        self._endings = np.flatnonzero(is_ending)
        self._ends_value = np.stack([first == ord('"'), is_ending])  # [string or number, vocabulary]

    def chances(self, logits: np.ndarray, token: int) -> TokenChances:
        """Return the probabilities of the chosen token, and of a value's end, under logits that are not masked."""
        peak = logits.max()
        likely = np.flatnonzero(logits > peak - _NEGLIGIBLE_LOGIT_GAP)
        weights = np.exp(logits[likely] - peak)
        ends = (self._ends_value[:, likely] * weights).sum(1)
        return TokenChances(*(min(float(each / weights.sum()), 1.0) for each in (np.exp(logits[token] - peak), *ends)))

    def adjust(self, logits: np.ndarray, masked: np.ndarray, previous: int | None) -> None:
        """Adjust the `masked` logits in place. `previous` is the last token of the answer so far."""
        if previous is None or not self._ends_in_digit[previous]:
            _redirect(logits, masked, self._quotes)
            return
        is_banned = masked[self._fractions] == -np.inf
        if masked[self._endings].max() > -np.inf:
            group = np.concatenate([self._endings, self._fractions[is_banned]])
        else:  # only a fraction can follow these digits, as in the pattern \d+\.\d\d
            group = np.concatenate([self._endings, self._fractions])
        # In a string, letters are allowed too, so the quotes must first get their own group's probability.
        total = _log_sum(logits[group])
        _redirect(logits, masked, self._quotes)
        if len(allowed := group[masked[group] > -np.inf]):
            masked[allowed] += total - _log_sum(masked[allowed])
