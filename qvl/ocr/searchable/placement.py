"""Where a block's words stand on the page. Readers give one box for a block, so its lines are found in the ink.

Everything here is in pixels of the upright page.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qvl.media.boxes import Box, inside, scaled
from qvl.media.pdf_words import UNSPACED
from qvl.ocr.blocks import Block
from qvl.ocr.ink import Ink

WHOLE_PAGE = (0.05, 0.05, 0.95, 0.95)  # where text without a box goes
_SLOPES = sorted(np.linspace(-0.06, 0.06, 61).tolist(), key=abs)  # of skewed lines: up to 3.4 degrees
# The least and the most that a character's width may be of a letter's height, for found lines to be believed.
_PLAUSIBLE_WIDTHS = 0.35, 1.8
_WORD = re.compile(rf"[{UNSPACED}]\s*|[^\s{UNSPACED}]+\s*")


class Line(NamedTuple):
    """A line of text, by the two ends of its baseline and the size of its type."""

    text: str
    start: tuple[float, float]
    end: tuple[float, float]
    size: float


def _width(character: str) -> float:
    """Return roughly how wide a character's ink is, where that of "n" is 1."""
    if character in ".,:;'!|ijlI":
        return 0.35
    if character in "frt()-1":
        return 0.65
    return 1.6 if character in "mwMW" or character >= "\u2e80" else 1.3 if character.isupper() else 1


def _found_lines(letters: np.ndarray) -> tuple[list[Line], list[float]]:
    """Return the lines that these letters form, without text, and the summed width of each one's letters."""
    height = float(np.median(letters[:, 3] - letters[:, 1]))
    x, y = ((letters[:, :2] + letters[:, 2:]) / 2).T

    def sharpness(slope: float) -> int:
        level = letters[:, 3] - slope * x
        return int((np.bincount(((level - level.min()) / height * 4).astype(int)) ** 2).sum())

    slope = max(_SLOPES, key=sharpness) if len(letters) >= 15 else 0
    order = np.argsort(y - slope * x)
    lines, widths = [], []
    for members in np.split(order, 1 + np.flatnonzero(np.diff((y - slope * x)[order]) > 0.5 * height)):
        boxes = letters[members]
        if (boxes[:, 3] - boxes[:, 1]).max() >= 0.7 * height:  # or they are accents and commas
            left, right = float(boxes[:, 0].min()), float(boxes[:, 2].max())
            base = float(np.median(boxes[:, 3] - slope * x[members]))
            lines.append(Line("", (left, base + slope * left), (right, base + slope * right), 1.6 * height))
            widths.append(float((boxes[:, 2] - boxes[:, 0]).sum()))
    return lines, widths


def _even_lines(characters: int, box: Box) -> list[Line]:
    """Return lines without text that fill a box evenly, for characters half as wide as a line is high."""
    left, top, right, bottom = box
    count = max(1, round(math.sqrt(characters * (bottom - top) / max(2 * (right - left), 1))))
    step = (bottom - top) / count
    bases = (top + (number + 0.8) * step for number in range(count))
    return [
        Line("", (left, base), (right, base), min(0.9 * step, 4 * (right - left) * count / characters))
        for base in bases
    ]


def _lines_in(text: str, box: Box, letters: np.ndarray) -> Iterator[Line]:
    """Share a text's words among the lines in its box, in proportion to each line's ink."""
    words = _WORD.findall(" ".join(text.split()))
    if not words:
        return
    lengths = np.array([sum(map(_width, word.strip())) for word in words])
    letters = letters[inside(letters, box)]
    lines, widths = _found_lines(letters) if len(letters) else ([], [])
    ratio = sum(widths) / lengths.sum() / (lines[0].size / 1.6) if lines else 0
    if not _PLAUSIBLE_WIDTHS[0] <= ratio <= _PLAUSIBLE_WIDTHS[1] or sum(
        each.end[0] - each.start[0] for each in lines
    ) < 0.9 * sum(widths):
        lines = _even_lines(sum(map(len, words)), box)
        widths = [1] * len(lines)
    middles = (lengths.cumsum() - lengths / 2) / lengths.sum()
    numbers = np.searchsorted(np.cumsum(widths) / sum(widths), middles)
    for number, group in itertools.groupby(zip(numbers, words, strict=True), key=lambda each: each[0]):
        yield lines[number]._replace(text="".join(word for _, word in group).strip())


def _gap_share(spans: np.ndarray) -> float:
    """Return the share of their whole range that lies between `spans`."""
    spans = spans[np.argsort(spans[:, 0])]
    reached = np.maximum.accumulate(spans[:, 1])
    return float((spans[1:, 0] - reached[:-1]).clip(0).sum() / (reached[-1] - spans[0, 0]))


def _runs_down(text: str, letters: np.ndarray) -> bool:
    """Return whether text is set in columns, as Chinese and Japanese may be, or is one line that is turned."""
    if len(letters) < 2:
        return False
    width, height = letters[:, 2:].max(0) - letters[:, :2].min(0)
    if height > 3 * width and width < 1.8 * (letters[:, 2] - letters[:, 0]).max() and len(letters) > 3:
        return True
    is_unspaced = 2 * len(re.findall(f"[{UNSPACED}]", text)) > len(text)
    return (
        is_unspaced
        and height > 2 * (letters[:, 3] - letters[:, 1]).max()
        and _gap_share(letters[:, 0::2]) > _gap_share(letters[:, 1::2])
    )


def _lines_or_columns_in(text: str, box: Box, letters: np.ndarray) -> Iterator[Line]:
    """Place a text in lines, or in columns from the right. Those are lines on a page that is turned anticlockwise."""
    letters = letters[inside(letters, box)]
    if not _runs_down(text, letters):
        yield from _lines_in(text, box, letters)
        return
    for line in _lines_in(text, (box[1], -box[2], box[3], -box[0]), letters[:, [1, 2, 3, 0]] * (1, -1, 1, -1)):
        yield line._replace(start=(-line.start[1], line.start[0]), end=(-line.end[1], line.end[0]))


def _cuts(spans: np.ndarray, count: int, start: float, end: float) -> list[float]:
    """Cut a range into `count` parts at the widest gaps between `spans`, or evenly if they have too few."""
    spans = spans[np.argsort(spans[:, 0])]
    reached = np.maximum.accumulate(spans[:, 1])[:-1]
    gaps = spans[1:, 0] - reached
    if (gaps > 0).sum() < count - 1:
        return [*np.linspace(start, end, count + 1)]
    return [start, *sorted((reached + gaps / 2)[np.argsort(-gaps)[: count - 1]]), end]


def _cells_in(text: str, box: Box, letters: np.ndarray) -> Iterator[Line]:
    """Place each cell of a table, given as lines with tabs."""
    rows = [row.split("\t") for row in text.split("\n")]
    letters = letters[inside(letters, box)]
    xs = _cuts(letters[:, 0::2], max(map(len, rows)), box[0], box[2])
    ys = _cuts(letters[:, 1::2], len(rows), box[1], box[3])
    for row, (top, bottom) in zip(rows, itertools.pairwise(ys), strict=True):
        for cell, (left, right) in zip(row, itertools.pairwise(xs), strict=False):
            yield from _lines_in(cell, (left, top, right, bottom), letters)


def placed_lines(blocks: Sequence[Block], ink: Ink) -> Iterator[Line]:
    """Yield the lines of a page's blocks, whose boxes are in fractions of the page."""
    for box, group in itertools.groupby(blocks, key=lambda each: each.box):
        alike = [*group]
        text = "\n".join(each.text for each in alike)
        in_pixels = scaled(box or WHOLE_PAGE, ink.size)
        place = _cells_in if box and [each.kind for each in alike] == ["table"] else _lines_or_columns_in
        yield from place(text, in_pixels, ink.letters if box else ink.letters[:0])
