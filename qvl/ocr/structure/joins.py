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
_GOES_ON = r"(continued|cont(?:'?d)?\.?|fortsetzung|continuaci\xf3n)"
# A note that something goes on from the last page or to the next, and one that says so of a table.
_NOTE = re.compile(rf".{{0,70}}\(({_GOES_ON}|suite)\)\W*|\W*{_GOES_ON}( (on|from) [\w ]+ page)?\W*", re.IGNORECASE)
_TABLE_NOTE = re.compile(rf"tab\w*\.? ?[\w.-]*\d\W+({_GOES_ON}|suite)\W*|\u7eed\u8868.{{0,10}}", re.IGNORECASE)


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


def _is_note(block: Block) -> bool:
    return block.kind != "table" and any(each.fullmatch(block.text) for each in (_NOTE, _TABLE_NOTE))


def _last_before(lower: _Placed, seen: Sequence[_Placed]) -> tuple[_Placed | None, list[_Placed]]:
    """Return the block of which a paragraph or a table could be the rest, and those that lie between the two."""
    between: list[_Placed] = []
    for upper in reversed(seen):
        if upper.page.number < lower.page.number - 1:
            break
        if lower.block.kind == "table":
            is_aside = upper.block.kind == "footnote" or _is_note(upper.block)
        else:
            is_aside = upper.block.kind in ASIDES
        if not is_aside:
            return upper, between
        between.append(upper)
    return None, between


def _continues_paragraph(lower: _Placed, seen: Sequence[_Placed], has_indents: bool) -> bool:
    upper, between = _last_before(lower, seen)
    if not upper or upper.block.kind not in ("text", "list"):
        return False
    kinds = {each.block.kind for each in between}
    # A table without a caption is often part of the sentence. Only a full last line shows that it is not.
    if "table" in kinds and "caption" not in kinds and not upper.block.typography:
        return lower.block.continues
    is_open = _paragraph_goes_on(upper.block, lower.block, has_indents and not between)
    return lower.block.continues or (is_open and _is_after_break(upper, lower))


def _continues_table(lower: _Placed, seen: Sequence[_Placed], start: Block) -> bool:
    """Return whether a table is the rest of the one that has this `start`. Notes that say so then become headers."""
    upper, between = _last_before(lower, seen)
    notes = [each for each in between if each.block.kind != "footnote"]
    is_said = any(_TABLE_NOTE.fullmatch(each.block.text) for each in notes)
    if not upper or upper.block.kind != "table" or not _is_after_break(upper, lower):
        return False
    if goes_on := _table_goes_on(upper.block, lower.block, start, is_said):
        for note in notes:
            note.page.blocks[note.at] = replace(note.block, kind="header")
    return goes_on


def with_joins_marked(pages: Sequence[Page]) -> list[Page]:
    """Return the pages with `continues` on each block that is the rest of an earlier one. A reader may have said so."""
    pages = [replace(page, blocks=[*page.blocks]) for page in pages]
    has_indents = _has_indents(pages)
    seen: list[_Placed] = []
    start = None  # the first part of the last table
    for page in pages:
        for at, block in enumerate(page.blocks):
            lower = _Placed(page, at)
            if block.kind == "table":
                continues = start is not None and _continues_table(lower, seen, start)
                start = start if continues else block
            elif block.kind == "text":
                continues = _continues_paragraph(lower, seen, has_indents)
            else:
                continues = block.continues and block.kind in ("caption", "footnote")
            page.blocks[at] = replace(block, continues=continues)
            if block.kind not in FURNITURE:
                seen.append(lower)
    return pages
