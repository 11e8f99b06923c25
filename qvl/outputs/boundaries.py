"""Lets a value start and end under constrained decoding, although the grammar bans the model's way of doing so.

After the last field's value, a model may want a comma where the grammar allows only a brace. Masking the comma alone
would leave more digits as the likeliest tokens, and turn 4817 into 48170000. So the probability of every token that
would end the value goes to the allowed tokens that end it. Likewise, a model that wants a bare value where the grammar
wants a string is given a plain quote. Left to choose among unlikely tokens, it might take `".` and derail.
"""

import re
from collections.abc import Collection

import numpy as np

from qvl.outputs.confidence import TokenChances

_DIGITS = b"0123456789"
_NEGLIGIBLE_LOGIT_GAP = 16.0  # logits this far below the highest are left out of the softmax, which is then much faster
LIKELY = 0.05  # the probability from which a banned token is looked at by itself
_BARE_START = re.compile(rb' ?(?![nN](ull|one|ULL)?\Z)[^\s"{}\[\],:<\xff]| \Z')
_MINUS = re.compile(rb'[ ":]*(\$|\xc2\xa3)?([-(]|\xe2\x88\x92|\xe2\x80\x93)')
_NOT_TEXT = re.compile(rb'["\x00-\x1f\xff]')


def _log_sum(logits: np.ndarray) -> float:
    peak = logits.max()
    return float(peak + np.log(np.exp(logits - peak).sum()))


def _redirect(logits: np.ndarray, masked: np.ndarray, group: np.ndarray) -> None:
    """Raise the allowed tokens of a group in `masked`, so that together they are as likely as the whole group was."""
    allowed = group[masked[group] > -np.inf]
    if 0 < len(allowed) < len(group):
        masked[allowed] += _log_sum(logits[group]) - _log_sum(logits[allowed])


def probable(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the tokens whose probabilities are not negligible, and those probabilities."""
    peak = logits.max()
    tokens = np.flatnonzero(logits > peak - _NEGLIGIBLE_LOGIT_GAP)
    weights = np.exp(logits[tokens] - peak)
    return tokens, weights / weights.sum()


class ValueBoundaries:
    """A vocabulary's tokens, grouped by whether they would start or end a number or a string."""

    def __init__(self, pieces: list[bytes], end_tokens: Collection[int]) -> None:
        """`pieces` has each token's bytes. Those of a control token start with 0xFF."""
        self.pieces = pieces
        self.end_tokens = end_tokens
        # The last of each: a SentencePiece vocabulary has its byte fallbacks before the tokens that the model uses.
        self.token_of = {piece: token for token, piece in enumerate(pieces)}
        first = np.array([piece[0] for piece in pieces], np.uint8)
        self.digits = np.flatnonzero([*map(bytes.isdigit, pieces)])
        self.is_text = np.array([not _NOT_TEXT.search(piece) for piece in pieces])  # it may stand inside a string
        self._quotes = np.flatnonzero(first == ord('"'))
        self._fractions = np.flatnonzero(np.isin(first, [*b".eE"]))  # they may go on with a number, or end it
        is_ending = ~np.isin(first, [*_DIGITS, *b".eE", 0xFF])
        is_ending[[*end_tokens]] = True
        self._endings = np.flatnonzero(is_ending)
        is_minus = [bool(_MINUS.match(piece)) for piece in pieces]
        self._groups = np.stack([first == ord('"'), is_ending, is_minus])  # as in `TokenChances`

    def ends_in_digit(self, token: int | None) -> bool:
        return token is not None and self.pieces[token][-1] in _DIGITS

    def chances(self, logits: np.ndarray, token: int) -> TokenChances:
        """Return the probabilities of the chosen token, and of a value's end, under logits that are not masked."""
        tokens, chances = probable(logits)
        own = chances.max() * np.exp(logits[token] - logits.max())
        return TokenChances(*(min(float(each), 1.0) for each in (own, *(self._groups[:, tokens] * chances).sum(1))))

    def shorten(self, logits: np.ndarray, masked: np.ndarray, banned: list[int]) -> None:
        """Give each banned token's probability to the longest allowed token that it starts with, as `)",` to `)"`."""
        for token in banned:
            piece = self.pieces[token]
            starts = (self.token_of.get(piece[:length]) for length in range(len(piece) - 1, 0, -1))
            allowed = (each for each in starts if each is not None and masked[each] > -np.inf)
            if (start := next(allowed, None)) is not None and self.pieces[start].strip():
                masked[start] = np.logaddexp(masked[start], logits[token])

    def open_string(self, logits: np.ndarray, masked: np.ndarray, bans_space: bool) -> None:
        """Where a string may start, give a plain quote the probability of the banned tokens that start a bare value."""
        quotes = (self.token_of.get(each) for each in (b' "', b'"'))
        if (quote := next((each for each in quotes if each is not None and masked[each] > -np.inf), None)) is None:
            return
        if self.pieces[quote].startswith(b" ") and bans_space:
            masked[self.token_of[b" "]] = -np.inf  # a model writes a lone space before digits
        tokens, chances = probable(logits)
        banned = tokens[(chances > LIKELY / 10) & (masked[tokens] == -np.inf) & (tokens < len(self.pieces))]
        if bare := [each for each in banned.tolist() if _BARE_START.match(self.pieces[each])]:
            masked[quote] = np.logaddexp(masked[quote], _log_sum(logits[bare]))

    def adjust(self, logits: np.ndarray, masked: np.ndarray, after_number: bool) -> None:
        """Let a value end where the model would end it, by adjusting the `masked` logits in place."""
        if not after_number:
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
