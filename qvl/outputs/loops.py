"""Detects an answer that has fallen into a repetition loop, token for token.

A table of identical rows looks like a loop until it has more rows than a page could hold. So text that may be a table
row is allowed many more repeats than prose is.
"""

import re
from collections import Counter

import numpy as np

from qvl.text.tokenizer import Tokenizer

MAX_PERIOD = 1024  # tokens in the longest repeated text that is detected
# Prose is a loop once it reaches both of these counts.
PROSE_REPEATS = 8
PROSE_TOKENS = 400
# A possible table row is a loop once it exceeds both of these counts, or MAX_ROW_TOKENS.
ROW_REPEATS = 200
ROW_TOKENS = 1024
MAX_ROW_TOKENS = 8192
MAX_BOX_REPEATS = 12  # a reader that gives one box to so many blocks of a page loops, whatever their text
_ROW_MARKS = re.compile(r"[|;\t<{\[&\d]")


def _may_be_a_row(unit: str) -> bool:
    """Return whether repeated text may be a row of a table or list.

    A single line may be one. Anything else, such as a paragraph and a blank line, needs a digit or table punctuation.
    """
    return bool(unit.strip()) and (bool(_ROW_MARKS.search(unit)) or ("\n" in unit and "\n\n" not in 2 * unit))


class LoopGuard:
    """Watches one answer's tokens for exact repetition, with any period up to `MAX_PERIOD`.

    `box_pattern` matches the box of a page's block, if the answer is a page with those.
    """

    def __init__(self, tokenizer: Tokenizer, box_pattern: str = "") -> None:
        self._tokenizer = tokenizer
        self._box_pattern = box_pattern.encode()
        self._boxes: Counter[bytes] = Counter()
        self._line = bytearray()
        self._periods = np.arange(1, MAX_PERIOD + 1)
        self._min_spans = np.maximum(PROSE_TOKENS, PROSE_REPEATS * self._periods)
        self._recent = np.full(MAX_PERIOD, -1)  # the latest tokens, newest first
        self._spans = self._periods.copy()  # for each period, how many of the latest tokens repeat with it

    def _repeats_a_box(self, token: int) -> bool:
        self._line += (piece := self._tokenizer.piece(token, show_special=True))
        if b"\n" not in piece:
            return False
        *lines, self._line = self._line.split(b"\n")
        self._boxes.update(boxes := re.findall(self._box_pattern, b"\n".join(lines)))
        return any(self._boxes[each] >= MAX_BOX_REPEATS for each in boxes)

    def trips_at(self, token: int) -> bool:
        """Record the next token, and return whether the answer has now repeated itself enough to be stopped."""
        if self._box_pattern and self._repeats_a_box(token):
            return True
        self._spans = np.where(self._recent == token, self._spans + 1, self._periods)
        self._recent = np.append(token, self._recent[:-1])
        if not (periods := self._periods[self._spans >= self._min_spans]).size:
            return False
        period = int(periods[0])
        if not _may_be_a_row(self._tokenizer.decode(self._recent[:period][::-1].tolist())):
            return True
        return bool(self._spans[period - 1] > np.clip(ROW_REPEATS * period, ROW_TOKENS, MAX_ROW_TOKENS))
