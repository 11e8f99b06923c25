"""Detects an answer that has fallen into a repetition loop, token for token.

A table of identical rows looks like a loop until it has more rows than a page could hold. So text that may be a table
row is allowed many more repeats than prose is.
"""

import re
from collections import Counter
from collections.abc import Iterator

from qvl.text.tokenizer import Tokenizer, as_characters

MAX_PERIOD = 1024  # tokens in the longest repeated text that is detected
# Prose is a loop once it reaches both of these counts.
PROSE_REPEATS = 8
PROSE_TOKENS = 400
# A possible table row is a loop once it exceeds both of these counts, or MAX_ROW_TOKENS.
ROW_REPEATS = 200
ROW_TOKENS = 1024
MAX_ROW_TOKENS = 8192
MAX_BOX_REPEATS = 12  # a reader that gives one box to so many blocks of a page loops, whatever their text
_LONGEST = max(PROSE_REPEATS * MAX_PERIOD, MAX_ROW_TOKENS + 1)
_LEAST_REPEATED = PROSE_TOKENS - PROSE_TOKENS // PROSE_REPEATS  # a loop's tokens after its first period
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
        self._latest = ""  # tokens, as many as the longest loop takes

    def _repeats_a_box(self, token: int) -> bool:
        self._line += (piece := self._tokenizer.piece(token, show_special=True))
        if b"\n" not in piece:
            return False
        *lines, self._line = self._line.split(b"\n")
        self._boxes.update(boxes := re.findall(self._box_pattern, b"\n".join(lines)))
        return any(self._boxes[each] >= MAX_BOX_REPEATS for each in boxes)

    def _repeats(self, period: int, tokens: int) -> bool:
        """Return whether so many of the latest tokens repeat with this period."""
        return len(self._latest) >= tokens and self._latest.endswith(self._latest[-tokens:-period])

    def _periods(self) -> Iterator[int]:
        """Yield the distances at which the last `_LEAST_REPEATED` tokens have occurred before, shortest first."""
        tail = self._latest[-_LEAST_REPEATED:]
        period = 0
        while (start := self._latest.rfind(tail, -len(tail) - MAX_PERIOD, -period - 1)) >= 0:
            yield (period := len(self._latest) - len(tail) - start)

    def trips_at(self, token: int) -> bool:
        """Record the next token, and return whether the answer has now repeated itself enough to be stopped."""
        if self._box_pattern and self._repeats_a_box(token):
            return True
        self._latest = self._latest[-_LONGEST:] + as_characters([token])
        for period in self._periods():
            if self._repeats(period, max(PROSE_TOKENS, PROSE_REPEATS * period)):
                most = min(max(ROW_REPEATS * period, ROW_TOKENS), MAX_ROW_TOKENS)
                unit = self._tokenizer.decode(map(ord, self._latest[-period:]))
                return not _may_be_a_row(unit) or self._repeats(period, most + 1)
        return False
