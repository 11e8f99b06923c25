"""Grounding: finds the boxes and points in an answer, and converts them to pixels of the user's picture.

Each model family has its own output formats and its own coordinate scale.
"""

import json
import logging
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from qvl.media.sizes import Size
from qvl.outputs.result import Box, Point

log = logging.getLogger("qvl")

MARGIN = 0.25  # a mark up to this fraction of the picture beyond its edge is clamped; one further out is dropped
_KEYS = {"bbox_2d": 4, "bbox": 4, "point_2d": 2, "point": 2}  # JSON keys, and the numbers in one mark
_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_LABEL = r"[^<>]{0,500}"
_IN_BRACKETS = r"[-\d\s.,()\[\]]+"
# The tags of Qwen2-VL and InternVL. A label applies to every box up to the next label.
_TAGGED = re.compile(
    rf"(?:<\|object_ref_start\|>|<ref>)(?P<label>{_LABEL})(?:<\|object_ref_end\|>|</ref>)"
    rf"|(?:<\|box_start\|>|<box>)(?P<boxes>{_IN_BRACKETS})(?:<\|box_end\|>|</box>)"
)
_HTML = re.compile(rf'<(?P<label>\w+)\s[^<>]*?data-bbox="(?P<box>{_IN_BRACKETS})"')  # Qwen's HTML document layout
_XML = re.compile(rf'<points?(?P<points>(?:\s+[xy]\d*="[-\d.]+")+)[^<>]*>(?P<label>{_LABEL})')


class Canvas(NamedTuple):
    """A picture that an answer's coordinates may refer to."""

    number: int  # its index in the result's `pictures`
    size: Size  # of the original, in pixels
    scale: Size  # its width and height in the model's coordinates


class _Mark(NamedTuple):
    """A box (four numbers) or a point (two) as the answer gives it, on the model's scale."""

    label: str
    numbers: Sequence[float]


def _numbers(text: str) -> list[float]:
    return [float(each) for each in _NUMBER.findall(text)]


def _groups(label: str, numbers: Sequence[float], length: int) -> Iterator[_Mark]:
    """Split `numbers` into marks of `length` numbers each. Yield nothing if they do not divide evenly."""
    if not len(numbers) % length:
        yield from (_Mark(label, numbers[at : at + length]) for at in range(0, len(numbers), length))


def _in_value(value: Any) -> Iterator[_Mark]:
    """Yield the marks at any depth of a parsed JSON value."""
    if isinstance(value, dict):
        label = next((value[key] for key in ("label", "text_content", "text") if isinstance(value.get(key), str)), "")
        for key, length in _KEYS.items():
            if isinstance(given := value.get(key), list):
                numbers = [number for each in given for number in (each if isinstance(each, list) else [each])]
                if all(type(each) is float and math.isfinite(each) for each in numbers):
                    yield from _groups(label, numbers, length)
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _in_value(inner)


def _in_json(text: str) -> Iterator[_Mark]:
    """Yield the marks of each complete JSON object: in a code fence, among prose, or in a list that was cut off."""
    if not any(f'"{key}"' in text for key in _KEYS):
        return
    decoder = json.JSONDecoder(parse_int=float, strict=False)
    end = 0
    for opening in re.finditer(r'\{\s*"', text):
        if opening.start() >= end:
            try:
                value, end = decoder.raw_decode(text, opening.start())
                yield from _in_value(value)
            except (ValueError, RecursionError):
                continue


def _in_tags(text: str) -> Iterator[_Mark]:
    """Yield the marks that are written as box tags, `data-bbox` attributes or `<points>` elements."""
    label = ""
    for found in _TAGGED.finditer(text):
        label = label if found["label"] is None else found["label"]
        numbers = _numbers(found["boxes"] or "")
        yield from _groups(label, numbers, 2 if len(numbers) == 2 else 4)
    for found in _HTML.finditer(text):
        yield from _groups(found["label"], _numbers(found["box"]), 4)
    for found in _XML.finditer(text):
        yield from _groups(found["label"], _numbers(" ".join(found["points"].split('"')[1::2])), 2)


def marks_in(answer: str, canvases: Sequence[Canvas]) -> tuple[list[Box], list[Point]]:
    """Return the boxes and points in an answer, in pixels of the original picture.

    `answer` must include its control tokens. No format says which picture is meant, so nothing is returned if the
    canvases differ in size or scale.
    """
    found = [*_in_json(answer), *_in_tags(answer)] if canvases else []
    if found and len({each[1:] for each in canvases}) > 1:
        log.warning("the answer has boxes or points, and does not say on which picture; ask about one at a time")
        return [], []
    boxes = []
    points = []
    for label, numbers in found:
        number, size, scale = canvases[0]
        others = canvases[1:]
        fractions = 0 < max(numbers) <= 1 and any(each % 1 for each in numbers)  # on a scale from 0 to 1
        if fractions or not all(-MARGIN < each / scale[at % 2] < 1 + MARGIN for at, each in enumerate(numbers)):
            log.warning("%s is left out: it is not on this model's scale, %dx%d", [*numbers], *scale)
            continue
        xs, ys = (
            sorted(round(min(max(each / scale[axis], 0), 1) * size[axis]) for each in numbers[axis::2])
            for axis in (0, 1)
        )
        picture = None if others else number
        if len(numbers) == 4:
            boxes.append(Box(label, (xs[0], ys[0], xs[1], ys[1]), picture))
        else:
            points.append(Point(label, (xs[0], ys[0]), picture))
    return boxes, points
