"""Works out the text that a page needs, so that a search finds each word of its blocks once."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from qvl.media.boxes import as_array, grown, inside, scaled
from qvl.media.pdf_words import UNSPACED, Word
from qvl.ocr.blocks import Block
from qvl.ocr.escaping import MATH
from qvl.ocr.pages import Page
from qvl.ocr.searchable.layers import Layer
from qvl.ocr.searchable.placement import Line, placed_lines
from qvl.ocr.sheet import Sheet

GOOD_OCR = 0.9  # an earlier OCR's text stays if it has this share of the words that were read
_WORD = re.compile(rf"[{UNSPACED}]|[^\W_{UNSPACED}]+")


def _searchable(words: Sequence[Word]) -> Counter[str]:
    """Return what a search finds among a layer's words. One that a line's end breaks is found whole and in parts."""
    text = re.sub(r"[${}^]", "", " ".join(each.text for each in words)).casefold()
    return Counter(_WORD.findall(text)) | Counter(_WORD.findall(re.sub("[-\xad] ", "", text)))


def _part_of(line: Line, start: int, end: int) -> Line:
    (x, y), (right, bottom) = line.start, line.end
    first, last = (
        (x + (right - x) * at / len(line.text), y + (bottom - y) * at / len(line.text)) for at in (start, end)
    )
    return Line(line.text[start:end], first, last, line.size)


def _lacking(line: Line, present: Counter[str]) -> Iterator[Line]:
    """Yield the parts of a line whose words are not `present`, and take the others out of that."""

    def is_present(word: re.Match[str]) -> bool:
        own = Counter(_WORD.findall(word[0].casefold()))
        if is_found := bool(own) and own <= present:
            present.subtract(own)
        return is_found

    for is_found, run in itertools.groupby(re.finditer(rf"[{UNSPACED}]|[^\s{UNSPACED}]+", line.text), is_present):
        words = [*run]
        part = _part_of(line, words[0].start(), words[-1].end())
        yield from [part] if not is_found and (_WORD.search(part.text) or part.text == line.text) else []


def _lines_for(blocks: Sequence[Block], words: Sequence[Word], sheet: Sheet) -> list[Line]:
    """Return the lines of the blocks, without the words that the page has at their place."""
    boxes = as_array(each.box for each in words)
    lines: list[Line] = []
    for box, group in itertools.groupby(blocks, lambda each: each.box):
        are_near = inside(boxes, grown(scaled(box, sheet.size), sheet.letter_height)) if box else [True] * len(words)
        near = [*itertools.compress(words, are_near)]
        own = [*group]
        if any(each.visibility == "shown" for each in near):  # a formula's symbols are there, and its LaTeX is no word
            own = [replace(each, text=re.sub(MATH, " ", each.text)) for each in own if each.kind != "formula"]
        present = _searchable(near)
        lines += (part for line in placed_lines(own, sheet.ink) for part in _lacking(line, present))
    return lines


def _as_line(word: Word) -> Line:
    left, top, right, bottom = word.box
    along = complex(math.cos(math.radians(word.angle)), math.sin(math.radians(word.angle)))
    half = abs(along.real) * (right - left) / 2 + abs(along.imag) * (bottom - top) / 2
    middle = complex(left + right, top + bottom) / 2 + 0.25j * word.size * along
    start, end = middle - half * along, middle + half * along
    return Line(word.text.replace("\xad", "-"), (start.real, start.imag), (end.real, end.imag), word.size)


def needs_layer(page: Page) -> list[Block]:
    """Return the blocks whose words the page's own text may lack."""
    return [each for each in page.blocks if each.kind != "figure" and each.source != "pdf"]


def layer_for(page: Page, sheet: Sheet) -> Layer | None:
    """Return the text to add to a page, if any. It takes the place of an earlier OCR's that is poor."""
    blocks = needs_layer(page)
    lines = _lines_for(blocks, sheet.words, sheet)
    is_under_scan = sheet.picture.scan_size() and all(each.visibility != "shown" for each in sheet.words)
    old = [each for each in sheet.words if is_under_scan or each.visibility == "invisible"]
    added, wanted = (sum(len(_WORD.findall(each.text)) for each in texts) for texts in (lines, blocks))
    if not old or added <= (1 - GOOD_OCR) * wanted:
        return Layer(lines, sheet.size, sheet.rotation) if lines else None
    others = [] if is_under_scan else [each for each in sheet.words if each.visibility != "invisible"]
    # Where the model could not read the print, the earlier ones are better than none.
    boxes = as_array(each.box for each in old)
    is_kept = [False] * len(old)
    for box in page.unread:
        is_kept |= inside(boxes, scaled(box, sheet.size))
    kept = [*itertools.compress(old, is_kept)]
    lines = [*_lines_for(blocks, [*others, *kept], sheet), *map(_as_line, kept)]
    return Layer(lines, sheet.size, sheet.rotation, "all" if is_under_scan else "invisible")
