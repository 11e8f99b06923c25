"""Finds the paragraphs and tables that cross a column or a page. Boxes are in fractions of the upright pages."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from qvl.media.boxes import overlap
from qvl.media.pdf_words import UNSPACED
from qvl.ocr.blocks import FURNITURE, Block
from qvl.ocr.cells import count_header_rows, grid_of, shape_of
from qvl.ocr.pages import Page
from qvl.ocr.structure.merging import count_repeated_rows

ASIDES = ("figure", "caption", "footnote", "table")  # what may stand between the parts of a paragraph
MIN_WORDS = 6  # of a paragraph's first part, if its lines were not measured
MIN_WIDTH = 10  # ems of a column of running text
LETTER_WIDTH = 0.55  # ems
SAME_SIZE = 1.12  # the most by which the type of two parts may seem to differ
INDENT = 0.7  # ems from which a first line is indented
FOOT = 0.75  # of the page's height; a table that ends above it had room to go on
SAME_WIDTH = 0.15  # the share by which the widths of a table's parts may differ
_SENTENCE_END = re.compile(
    r"[.!?:\u3002\uff01\uff1f\uff1a\u061f\u0964][\"'\u2019\u201d\xbb\u300d)\]]*(\$\^\{[^{}]*\}\$|\[[\d, -]+\])?$"
)
_CONTINUED = re.compile(
    r"\b(continued|cont(?:'?d)?\.?|fortsetzung|suite|continuaci\xf3n)\W*$|\u7eed\u8868", re.IGNORECASE
)


class _Placed(NamedTuple):
    page: Page
    at: int

    @property
    def block(self) -> Block:
        return self.page.blocks[self.at]


def _is_after_break(upper: _Placed, lower: _Placed) -> bool:
    """Return whether a block begins the page or the column after another's. Neither page may lack print."""
    if upper.page is not lower.page:
        is_whole = upper.page.status == lower.page.status == "read"
        return is_whole and lower.page.number == upper.page.number + 1
    ours, theirs = upper.block.box, lower.block.box
    return bool(ours and theirs and overlap(ours, theirs, 0) <= 0 and theirs[1] < ours[1] + (ours[3] - ours[1]) / 2)


def _paragraph_goes_on(upper: Block, lower: Block, has_indents: bool) -> bool:
    """Return whether a paragraph stops for lack of room. `has_indents` says that each new one is indented."""
    first, second = upper.typography, lower.typography
    is_open = not _SENTENCE_END.search(upper.text)
    is_lower_case = lower.text.lstrip("([\"'\u2018\u201c")[:1].islower() and not re.match(r"\(?\w\) ", lower.text)
    if not (first and second):
        return is_open and is_lower_case and len(upper.text.split()) >= MIN_WORDS
    word = re.match(rf"[{UNSPACED}]|\S*", lower.text)[0]  # type: ignore[index]
    is_full = first.width >= MIN_WIDTH and first.slack < LETTER_WIDTH * len(word) + 2
    if not is_full or not 1 / SAME_SIZE < first.size / second.size < SAME_SIZE:
        return False
    if is_open and is_lower_case:
        return True
    if second.indent > INDENT or upper.kind != "text":
        return False
    if is_open:  # the entries of an index or a table of contents end in a number, and are no sentences
        return bool(re.search(r"([^\W\d]|[,\uff0c\u3001-])$", upper.text) and re.search(r"[.!?\u3002]", lower.text))
    return has_indents


def _forms(row: Sequence[str]) -> list[str]:
    """Return for each cell whether it is empty, a number or words."""
    return [
        text and ("number" if 2 * len(re.findall(r"\d", text)) > len(re.findall(r"\w", text)) else "words")
        for text in row
    ]


def _table_goes_on(upper: Block, lower: Block, start: Block, is_said: bool) -> bool:
    """Return whether one table is the rest of another, whose first part is `start`. A caption may have `is_said` so."""
    if not (upper.cells and lower.cells) or shape_of(start.cells)[1] != shape_of(lower.cells)[1]:
        return False
    if is_said:
        return True
    if upper.box and lower.box:
        widths = [each[2] - each[0] for each in (upper.box, lower.box)]
        if upper.box[3] < FOOT or abs(widths[0] - widths[1]) > SAME_WIDTH * max(widths):
            return False
    if count_repeated_rows(start, lower):
        return True
    # Without a header of its own, its first row has numbers where the rows before it do, and their header does not.
    first, header = (
        _forms(grid_of(lower.cells)[0]),
        _forms(grid_of(start.cells)[max(count_header_rows(start.cells), 1) - 1]),
    )
    return "number" in first and first != header and first in map(_forms, grid_of(upper.cells)[-3:])


def _has_indents(pages: Sequence[Page]) -> bool:
    """Return whether nearly all paragraphs that follow another in its column are indented.

    Those after a heading, a list or a table count too if most of them are, since many styles do not indent them.
    """
    indents: dict[bool, list[bool]] = {True: [], False: []}  # by whether they follow a paragraph
    for upper, lower in (pair for page in pages for pair in itertools.pairwise(page.blocks)):
        is_in_column = upper.box and lower.box and overlap(upper.box, lower.box, 0) > 0
        if lower.kind == "text" and lower.typography and is_in_column and upper.kind not in FURNITURE:
            indents[upper.kind == "text"].append(lower.typography.indent > INDENT)
    counted = indents[True] + indents[False] * (2 * sum(indents[False]) > len(indents[False]))
    return len(counted) >= 3 and sum(counted) >= 0.85 * len(counted)


def with_joins_marked(pages: Sequence[Page]) -> list[Page]:
    """Return the pages with `continues` set on each block that is the rest of an earlier one.

    A reader may have set it already. A caption that only says that a table goes on becomes a header.
    """
    pages = [replace(page, blocks=[*page.blocks]) for page in pages]
    has_indents = _has_indents(pages)
    seen: list[_Placed] = []
    start = None  # the first part of the last table
    for lower in (
        _Placed(page, at) for page in pages for at, each in enumerate(page.blocks) if each.kind not in FURNITURE
    ):
        block, between = lower.block, []
        for upper in reversed(seen):
            is_note = len(upper.block.text) < 80 and _CONTINUED.search(upper.block.text)
            if not (upper.block.kind == "footnote" or is_note if block.kind == "table" else upper.block.kind in ASIDES):
                break
            between.append(upper)
        else:
            upper = None
        continues = False
        if upper and block.kind == "text" and upper.block.kind in ("text", "list"):
            continues = block.continues or (
                _is_after_break(upper, lower) and _paragraph_goes_on(upper.block, block, has_indents and not between)
            )
        elif upper and start and block.kind == upper.block.kind == "table":
            notes = [each for each in between if each.block.kind != "footnote"]
            continues = _is_after_break(upper, lower) and _table_goes_on(upper.block, block, start, bool(notes))
            for note in notes if continues else ():
                note.page.blocks[note.at] = replace(note.block, kind="header")
        lower.page.blocks[lower.at] = replace(block, continues=continues)
        start = block if block.kind == "table" and not continues else start
        seen.append(lower)
    return pages
