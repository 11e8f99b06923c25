"""Notices an answer that has fallen into repeating itself, token for token.

A table of identical rows looks the same, until it has more rows than a page could hold. So what may be a row is
allowed many more repeats than prose is.
"""

import re

import numpy as np

from qvl.text.tokenizer import Tokenizer

LONGEST_UNIT = 1024  # tokens
# it must reach both
PROSE_REPEATS = 8
PROSE_TOKENS = 400
ROW_REPEATS = 200
ROW_TOKENS = 1024
MAX_ROW_TOKENS = 8192
_ROW_MARKS = re.compile(r"[|;\t<{\[&\d]")


def _may_be_a_row(unit: str) -> bool:
    """A line by itself may be one, as in a list. A paragraph with a blank line after it needs a table's marks."""
    return bool(unit.strip()) and (bool(_ROW_MARKS.search(unit)) or ("\n" in unit and "\n\n" not in 2 * unit))


class LoopGuard:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._periods = np.arange(1, LONGEST_UNIT + 1)
        self._enough = np.maximum(PROSE_TOKENS, PROSE_REPEATS * self._periods)
        self._recent = np.full(LONGEST_UNIT, -1)  # the newest first
        self._spans = self._periods.copy()  # for each period, how many of the last tokens have it

    def trips_at(self, token: int) -> bool:
        self._spans = np.where(self._recent == token, self._spans + 1, self._periods)
        self._recent = np.append(token, self._recent[:-1])
        if not (periods := self._periods[self._spans >= self._enough]).size:
            return False
        period = int(periods[0])
        if not _may_be_a_row(self._tokenizer.decode(self._recent[:period][::-1].tolist())):
            return True
        return bool(self._spans[period - 1] > np.clip(ROW_REPEATS * period, ROW_TOKENS, MAX_ROW_TOKENS))
