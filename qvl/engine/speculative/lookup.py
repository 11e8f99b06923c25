"""Prompt lookup (n-gram) drafting: propose what followed an earlier occurrence of the latest tokens, with no model."""

import bisect
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from qvl.engine.speculative.estimates import DraftToken
from qvl.text.tokenizer import NO_TOKEN, as_characters

LONG_MATCH = 7  # a match of this many tokens shows that the answer is copying
MAX_MATCH = 16  # tokens; no match is followed further back
NEARBY = 4  # a copy may resume within this many tokens of where it was expected
# How often a draft token is accepted, by the length of the match before it. Each request calibrates these for itself.
_CONFIDENCE = np.interp(range(MAX_MATCH + 1), (1, 2, 3, 4, 6, 10, 16), (0.1, 0.25, 0.4, 0.5, 0.65, 0.8, 0.95)).tolist()
_NUMBER = NO_TOKEN  # stands for any token of digits, where numbers are ignored
_SAME_NUMBER = 0.25  # the chance that a number is the same as where its surroundings were before


def _longest_match(text: str, tail: str) -> int:
    """Return how many of the tail's last tokens occur in the text, with at least one token after them."""
    return bisect.bisect_left(range(1, len(tail) + 1), True, key=lambda count: text.find(tail[-count:], 0, -1) < 0)


class PromptLookup:
    """Drafts tokens for one request by searching its hints, its prompt and its generated tokens.

    `hints` are texts that the answer may copy, as token ids. Each is stored after the prompt's last three tokens, so
    that it already matches when the answer begins. `is_number` says whether a token is all digits.
    """

    def __init__(self, prompt: np.ndarray, hints: Sequence[Sequence[int]], is_number: Callable[[int], bool]) -> None:
        asked = as_characters(prompt.tolist())
        # No draft runs from one text into the next, or into a picture.
        self._text = NO_TOKEN.join([*(asked[-3:] + as_characters(hint) for hint in hints), asked])
        self._is_number = is_number
        self._shape = ""  # the answer, with `_NUMBER` for its numbers
        self._lag = 0  # the distance in tokens from the last long match back to its source

    def _extend(self, generated: Sequence[int]) -> None:
        """Append the generated tokens that are not in the searched text yet."""
        new = generated[len(self._shape) :]
        self._text += as_characters(new)
        self._shape += as_characters([-1 if self._is_number(each) else each for each in new])

    def _match_ignoring_numbers(self) -> tuple[int, int]:
        """Return the index in the answer to copy from, and the length of the latest longest match before it.

        This finds what repeats but for its numbers, such as the tags around the coordinates of a box.
        """
        shape = self._shape
        if _NUMBER in shape[-NEARBY:] and (matched := _longest_match(shape, shape[-2 * MAX_MATCH :])):
            return shape.rfind(shape[-matched:], 0, -1) + matched, matched
        return 0, 0

    def _match(self, after: str) -> tuple[int, int]:
        """Return the index in the text to copy from, and the length of the match before it (0 if there is none).

        `after` holds tokens that will follow the text. Among equally long matches, the one nearest to the source of the
        last long match wins, and a match close to that source counts as `LONG_MATCH` tokens longer. So a copy resumes
        after a changed word, and among equal rows of a table it takes the next.
        """
        text = self._text
        tail = (text[-MAX_MATCH:] + after)[-MAX_MATCH:]
        here = len(text) + len(after)

        def nearest(count: int) -> int:
            expected, last = here - self._lag, tail[-count:]
            starts = text.rfind(last, 0, min(expected, len(text) - 1)), text.find(last, max(0, expected - count), -1)
            return min((each + count for each in starts if each >= 0), key=lambda end: abs(expected - end))

        if not (matched := _longest_match(text, tail)):
            return 0, 0
        resumed = nearest(matched if matched >= LONG_MATCH else 1)
        if matched >= LONG_MATCH:
            self._lag = here - resumed
        if self._lag and abs(here - self._lag - resumed) <= NEARBY:
            return resumed, matched + LONG_MATCH
        return nearest(matched), matched

    def draft_tokens(self, generated: Sequence[int], after: Sequence[int] = ()) -> Iterator[DraftToken]:
        """Yield draft tokens to follow the generated tokens and then the tokens in `after`."""
        self._extend(generated)
        text = self._text
        start, matched = self._match(as_characters(after))
        alike, alike_for = (0, 0) if after or matched >= MAX_MATCH else self._match_ignoring_numbers()
        if alike_for > matched:
            for step, shape in enumerate(self._shape[alike : alike + MAX_MATCH]):
                confidence = _SAME_NUMBER if shape == _NUMBER else _CONFIDENCE[min(alike_for + step, MAX_MATCH)]
                yield DraftToken(generated[alike + step], confidence)
            return
        for step in range(4 * MAX_MATCH if matched else 0):
            token = text[start + step % (len(text) - start)]  # wraps at the text's end, to continue a repetition
            if token == NO_TOKEN:
                return
            yield DraftToken(ord(token), _CONFIDENCE[min(matched + step, MAX_MATCH)])
