"""The drafter that needs no model: what followed the last time that the answer's latest tokens occurred."""

from collections.abc import Iterator, Sequence

import numpy as np

from qvl.engine.speculative.estimates import DraftToken

# tokens
LONG_MATCH = 7
LONGEST_MATCH = 16
NEARBY = 4
# How often a guess is right, by the length of the match before it. Each answer corrects these for itself.
_CONFIDENCE = np.interp(range(LONGEST_MATCH + 1), (1, 2, 3, 4, 6, 10, 16), (0.1, 0.25, 0.4, 0.5, 0.65, 0.8, 0.95))
_GAP = np.full(LONGEST_MATCH, -1)


class PromptLookup:
    def __init__(self, prompt: np.ndarray, hints: Sequence[Sequence[int]]) -> None:
        """`hints` are texts that the answer may follow. Each is put after the prompt's end, where it would begin."""
        expected = [part for hint in hints for part in (prompt[-3:], np.array(hint, np.int64), _GAP)]
        self._text = np.concatenate([_GAP, *expected, prompt])
        self._answer_start = self._length = len(self._text)
        self._lag = 0  # how far back the source of the last long match lay

    def _extend(self, generation: Sequence[int]) -> None:
        new = generation[self._length - self._answer_start :]
        if self._length + len(new) > len(self._text):
            self._text = np.pad(self._text, (0, len(new) + 1024))
        self._text[self._length : self._length + len(new)] = new
        self._length += len(new)

    def _match(self, text: np.ndarray, tail: list[int], here: int) -> tuple[int, int]:
        """Where to go on from, and how many tokens speak for that. A copy that has changed a word resumes nearby, and
        of equal rows in a table it takes the next."""

        def nearest(ends: np.ndarray) -> int:
            return int(ends[np.abs(here - self._lag - ends).argmin()])

        ends = np.flatnonzero(text[:-1] == tail[-1]) + 1
        matched = 1
        if not len(ends):
            return 0, 0
        resumed = nearest(ends)
        while matched < LONGEST_MATCH and len(longer := ends[text[ends - matched - 1] == tail[-matched - 1]]):
            ends = longer
            matched = matched + 1
        if matched >= LONG_MATCH:
            self._lag = here - (resumed := nearest(ends))
        if self._lag and abs(here - self._lag - resumed) <= NEARBY:
            return resumed, matched + LONG_MATCH
        return nearest(ends), matched

    def draft_tokens(self, generation: Sequence[int], after: Sequence[int] = ()) -> Iterator[DraftToken]:
        """For what follows the answer so far, and then the tokens `after` it."""
        self._extend(generation)
        text = self._text[: self._length]
        start, matched = self._match(text, [*text[-LONGEST_MATCH:].tolist(), *after], len(text) + len(after))
        if not matched:
            return
        for step in range(4 * LONGEST_MATCH):
            if (token := int(text[start + step % (len(text) - start)])) < 0:  # at its end, a repetition goes on
                return
            yield DraftToken(token, _CONFIDENCE[min(matched + step, LONGEST_MATCH)])
