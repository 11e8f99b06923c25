"""The confidence in each field of a JSON answer, from the probabilities that the model gave its tokens.

They are taken before the constraint. After it, a value that the model never meant to write would look certain.
"""

import bisect
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_JSON_TOKEN = re.compile(rb'"(?:[^"\\]++|\\.)*+"|\[\s*\]|\{\s*\}|[\[\]{},]|[^\s\[\]{},:"]+', re.DOTALL)


class TokenChances(NamedTuple):
    """What the model thought likely at one token of a JSON answer."""

    own: float  # the probability of the token that was chosen
    ends_string: float  # that of all the tokens that would end a string here
    ends_number: float
    minus: float  # that of the tokens that would start a negative number


def field_name(path: Sequence[str | int]) -> str:
    """Return the name of a nested field, such as "items.0.price". A dot within a key is doubled."""
    return ".".join(str(part).replace(".", "..") for part in path)


def strings_in(text: bytes) -> list[str]:
    """Return the strings in JSON that may be cut off, with their quotes."""
    return [each.decode(errors="replace") for each in _JSON_TOKEN.findall(text) if each.startswith(b'"')]


def leaves_in(text: bytes) -> Iterator[tuple[str, re.Match[bytes]]]:
    """Yield the name and the place of each value in valid JSON, other than objects and lists that have members."""
    path: list[str | int | None] = []  # None is an object's key that is yet to come
    for token in _JSON_TOKEN.finditer(text):
        if token[0] in (b"{", b"["):
            path.append(None if token[0] == b"{" else 0)
        elif token[0] in (b"}", b"]"):
            path.pop()
        elif token[0] == b",":
            path[-1] = path[-1] + 1 if isinstance(path[-1], int) else None
        elif path and path[-1] is None:
            path[-1] = json.loads(token[0].decode(errors="replace"), strict=False)
        else:
            yield field_name([each for each in path if each is not None]), token


def field_confidences(text: bytes, tokens: Sequence[tuple[bytes, TokenChances]]) -> dict[str, float]:
    """Return the probability of each value: that of its tokens, times that of its ending where it does.

    `text` is a complete answer, whose bytes have the places that they have in `tokens`. How the model would have spaced
    or punctuated the JSON does not count.
    """
    ends = [*itertools.accumulate(len(data) for data, _ in tokens)]
    starts = [0, *ends[:-1]]
    confidences = {}
    for name, value in leaves_in(text):
        is_string = value[0].startswith(b'"')
        start, end = value.start() + is_string, value.end() - is_string
        first, after = bisect.bisect_right(ends, start), bisect.bisect_left(starts, end)
        confidence = math.prod(chances.own for _, chances in tokens[first:after])
        if after < len(tokens) and starts[after] == end and (is_string or value[0][-1:].isdigit()):
            confidence *= tokens[after][1].ends_string if is_string else tokens[after][1].ends_number
        confidences[name] = confidence
    return confidences


def minus_chances(text: bytes, tokens: Sequence[tuple[bytes, TokenChances]]) -> dict[str, float]:
    """Return for each value with a digit the highest probability of a sign, from its start to its first digit."""
    ends = [*itertools.accumulate(len(data) for data, _ in tokens)]
    chances = {}
    for name, value in leaves_in(text):
        if digit := re.search(rb"\d", value[0]):
            first, last = (bisect.bisect_right(ends, value.start() + at) for at in (-1, digit.start()))
            chances[name] = max(each.minus for _, each in tokens[max(first, 0) : last + 1])
    return chances
