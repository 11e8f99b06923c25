"""Measures how each block is set, while its page's pixels are at hand. Lengths are the pixels of a `Sheet`."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qvl.media.boxes import Box, around, as_array, grown, heights, inside, overlap, scaled
from qvl.ocr.blocks import FURNITURE, PROSE, Block, Typography
from qvl.ocr.print_lines import PrintLine
from qvl.ocr.sheet import Sheet

TALL_LETTER = 0.71  # ems; about the height of a capital, and of a letter that rises or descends


class _Print(NamedTuple):
    """The print in a block's box."""

    size: float
    box: Box
    first: Box  # of its first row
    last: Box


def _size_of(lines: Sequence[PrintLine]) -> float:
    """Return the size of a scan's type. Most of its tall letters have one height, and brackets are few."""
    sizes = heights(np.vstack([each.letters for each in lines]))
    tall = sizes[sizes > 0.85 * np.percentile(sizes, 90)]
    middle = np.sort(tall)[(len(tall) - 1) // 2]
    return float(tall[np.abs(tall - middle) <= 0.08 * middle + 0.5].mean()) / TALL_LETTER


def _row_of(line: PrintLine, lines: Sequence[PrintLine]) -> Box:
    return around(each.box for each in lines if overlap(each.box, line.box, 1) > 0.5 * min(each.height, line.height))


def _weight_of(found: _Print, sheet: Sheet) -> float:
    """Return the width of a stroke in ems, which is twice the ink's area over its outline."""
    left, top, right, bottom = map(int, found.box)
    ink = np.pad(sheet.ink.mask[top:bottom, left:right], 1)
    outline = np.diff(ink, axis=0).sum() + np.diff(ink, axis=1).sum()
    return float(2 * ink.sum() / max(outline, 1) / found.size)


def _column_of(found: _Print, paragraphs: Sequence[_Print]) -> Box:
    """Return a box as wide as a block's column, which a single line need not fill."""
    beside = [each.box for each in paragraphs if each is not found and overlap(each.box, found.box, 0) > 0]
    nearest = max(beside, key=lambda box: overlap(box, found.box, 1), default=found.box)
    spans_columns = nearest[2] - nearest[0] > 1.8 * (found.box[2] - found.box[0]) > 30 * found.size
    return found.box if spans_columns else around([found.box, nearest])


def with_typography(blocks: Sequence[Block], sheet: Sheet) -> list[Block]:
    """Return the blocks with the typography of those that are text and have a box. A PDF states its type's size."""
    words = [each for each in sheet.words if each.visibility == "shown"]
    word_boxes, line_boxes = as_array(each.box for each in words), as_array(each.box for each in sheet.lines)

    def print_of(block: Block) -> _Print | None:
        if not block.box or block.kind not in (*PROSE, *FURNITURE, "heading"):
            return None
        box = grown(scaled(block.box, sheet.size), 0.2 * sheet.letter_height)
        lines = [*itertools.compress(sheet.lines, inside(line_boxes, box))]
        if not (long := [each for each in lines if len(each.letters) > 1]):
            return None
        sizes = [each.size for each in itertools.compress(words, inside(word_boxes, box)) for _ in each.text]
        size = float(np.median(sizes)) if sizes and block.source != "model" else _size_of(long)
        rows = (_row_of(end(long, key=lambda each: each.box[1]), lines) for end in (min, max))
        return _Print(size, around(each.box for each in lines), *rows)

    prints = [*map(print_of, blocks)]
    paragraphs = [
        own for own, each in zip(prints, blocks, strict=True) if own and own.first != own.last and each.kind == "text"
    ]

    def typography_of(found: _Print) -> Typography:
        left, _, right, _ = _column_of(found, paragraphs)
        # Where the last line leaves room at its start, the text may run from right to left.
        is_reversed = found.last[0] - left > max(right - found.last[2], 4 * found.size)
        slack = found.last[0] - left if is_reversed else right - found.last[2]
        lengths = (round(each / found.size, 2) for each in (right - left, found.first[0] - left, slack))
        return Typography(round(found.size / max(sheet.size), 6), round(_weight_of(found, sheet), 4), *lengths)

    return [replace(each, typography=own and typography_of(own)) for each, own in zip(blocks, prints, strict=True)]
