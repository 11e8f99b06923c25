"""Prompt lookup (n-gram) drafting: propose what followed an earlier occurrence of the latest tokens, with no model."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from qvl.engine.speculative.estimates import DraftToken

LONG_MATCH = 7  # a match of this many tokens shows that the answer is copying
MAX_MATCH = 16  # tokens; no match is followed further back
NEARBY = 4  # a copy may resume within this many tokens of where it was expected
# How often a draft token is accepted, by the length of the match before it. Each request calibrates these for itself.
_CONFIDENCE = np.interp(range(MAX_MATCH + 1), (1, 2, 3, 4, 6, 10, 16), (0.1, 0.25, 0.4, 0.5, 0.65, 0.8, 0.95))
_NUMBER = -2  # stands for any token of digits, where numbers are ignored
_SAME_NUMBER = 0.25  # the chance that a number is the same as where its surroundings were before
_GAP = np.full(MAX_MATCH, -1)  # separates the texts, so that no draft runs from one into the next


class PromptLookup:
    """Drafts tokens for one request by searching its hints, its prompt and its generated tokens.

    `hints` are texts that the answer may copy, as token ids. Each is stored after the prompt's last three tokens, so
    that it already matches when the answer begins. `is_number` says whether a token is all digits.
    """

    def __init__(self, prompt: np.ndarray, hints: Sequence[Sequence[int]], is_number: Callable[[int], bool]) -> None:
        expected = [part for hint in hints for part in (prompt[-3:], np.array(hint, np.int64), _GAP)]
        self._text = np.concatenate([_GAP, *expected, prompt])
        self._answer_start = self._length = len(self._text)
        self._is_number = is_number
        self._shape = np.empty(0, np.int64)  # the answer, with `_NUMBER` for its numbers
        self._lag = 0  # the distance in tokens from the last long match back to its source

    def _extend(self, generated: Sequence[int]) -> None:
        """Append the generated tokens that are not in the searched text yet."""
        new = generated[self._length - self._answer_start :]
        if self._length + len(new) > len(self._text):
            self._text = np.pad(self._text, (0, len(new) + 1024))
        self._text[self._length : self._length + len(new)] = new
        self._length += len(new)
        self._shape = np.append(self._shape, [_NUMBER if self._is_number(each) else each for each in new])

    def _match_ignoring_numbers(self) -> tuple[int, int]:
        """Return the index in the answer to copy from, and the length of the latest longest match before it.

        This finds what repeats but for its numbers, such as the tags around the coordinates of a box.
        """
        shape = self._shape
        if _NUMBER not in shape[-NEARBY:]:
            return 0, 0
        ends = np.flatnonzero(shape[:-1] == shape[-1]) + 1
        matched = 1
        while matched < min(2 * MAX_MATCH, len(shape)):
            longer = ends[(ends > matched) & (shape[ends - matched - 1] == shape[-matched - 1])]
            if not len(longer):
                break
            ends = longer
            matched += 1
        return (int(ends[-1]), matched) if len(ends) else (0, 0)

    def _match(self, text: np.ndarray, tail: list[int], here: int) -> tuple[int, int]:
        """Return the index in `text` to copy from, and the length of the match before it (0 if there is none).

        `tail` holds the latest tokens, which end at index `here`. Among equally long matches, the one nearest to the
        source of the last long match wins, and a match close to that source counts as `LONG_MATCH` tokens longer. So a
        copy resumes after a changed word, and among equal rows of a table it takes the next.
        """

        def nearest(ends: np.ndarray) -> int:
            return int(ends[np.abs(here - self._lag - ends).argmin()])

        ends = np.flatnonzero(text[:-1] == tail[-1]) + 1
        matched = 1
        if not len(ends):
            return 0, 0
        resumed = nearest(ends)
        while matched < MAX_MATCH and len(longer := ends[text[ends - matched - 1] == tail[-matched - 1]]):
            ends = longer
            matched += 1
        if matched >= LONG_MATCH:
            resumed = nearest(ends)
            self._lag = here - resumed
        if self._lag and abs(here - self._lag - resumed) <= NEARBY:
            return resumed, matched + LONG_MATCH
        return nearest(ends), matched

    def draft_tokens(self, generated: Sequence[int], after: Sequence[int] = ()) -> Iterator[DraftToken]:
        """Yield draft tokens to follow the generated tokens and then the tokens in `after`."""
        self._extend(generated)
        text = self._text[: self._length]
        start, matched = self._match(text, [*text[-MAX_MATCH:].tolist(), *after], len(text) + len(after))
        alike, alike_for = (0, 0) if after or matched >= MAX_MATCH else self._match_ignoring_numbers()
        if alike_for > matched:
            for step, shape in enumerate(self._shape[alike : alike + MAX_MATCH]):
                confidence = _SAME_NUMBER if shape == _NUMBER else _CONFIDENCE[min(alike_for + step, MAX_MATCH)]
                yield DraftToken(generated[alike + step], confidence)
            return
        if not matched:
            return
        for step in range(4 * MAX_MATCH):
            token = int(text[start + step % (len(text) - start)])  # wraps at the text's end, to continue a repetition
            if token < 0:  # a gap or a picture
                return
            yield DraftToken(token, _CONFIDENCE[min(matched + step, MAX_MATCH)])
