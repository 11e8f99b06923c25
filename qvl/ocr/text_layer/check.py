"""The check of a page's blocks against its text layer: the model gives the structure, and the PDF the letters."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from rapidfuzz import fuzz

from qvl.media.boxes import Box, around, as_array, centres, grown, heights, in_fractions, inside, scaled, widths
from qvl.media.pdf_words import Word
from qvl.media.word_lines import lines_in
from qvl.ocr.blocks import PROSE, Block, table_block, text_of, with_text
from qvl.ocr.order import inserted, with_furniture_marked
from qvl.ocr.sheet import Sheet
from qvl.ocr.text_layer.owners import NOBODY, owners_of
from qvl.ocr.text_layer.skipped import may_be_formula, paragraphs_of, skipped_blocks, tables_among
from qvl.ocr.text_layer.soundness import verdicts
from qvl.ocr.text_layer.spelling import Evidence, spelt
from qvl.ocr.text_layer.tables import filled_cells
from qvl.ocr.text_layer.tokens import BULLET, box_of_words, key_of, starts_item

MIN_LEADER = 4  # dots in a row that only lead the eye, as in a table of contents
LEADER_GAP = 0.7  # the most between them, in sizes of type; dots that stand for values are further apart
# Skipped words in an untested font are left for the model to read first, unless they have fewer letters than this.
MIN_TESTED_LETTERS = 8
MIN_LIKENESS = 55  # percent; two unrelated texts in one language have about 45
MIN_COVERED = 0.15  # the share of a box that words cover if it lies on a text or a table
FIGURE_PROSE_WORDS = 12  # a paragraph inside a figure is text of its own from this length on, and else a label


class Checked(NamedTuple):
    """A page's blocks after the check. Boxes other than theirs are in pixels."""

    blocks: list[Block]
    known: np.ndarray  # for each of the sheet's pixels, whether it lies in a word that the layer has given
    formulas: list[Box]  # skipped words that may be a formula, whose LaTeX only the model can give


def _without_leaders(words: Sequence[Word]) -> list[Word]:
    kept: list[Word] = []
    for are_dots, group in itertools.groupby(words, lambda each: not each.text.strip(".\xb7\u2026")):
        run = [*group]
        if not are_dots or len(run) < MIN_LEADER * len(lines_in(run, LEADER_GAP)):
            kept += run
        elif kept:  # the first dot may touch the word
            kept[-1] = kept[-1]._replace(text=kept[-1].text.removesuffix(".") or ".")
    return kept


def _area_of(words: Sequence[Word], sheet: Sheet) -> np.ndarray:
    area = np.zeros(sheet.size[::-1], bool)
    for word in words:
        left, top, right, bottom = (max(0, round(each)) for each in grown(word.box, 0.1 * word.size + 1))
        area[top:bottom, left:right] = True
    return area


def _has_no_structure(block: Block, words: list[Word]) -> bool:
    """Return whether a block is of no use for its words: the model invented it, or took a table for a paragraph."""
    ours, theirs = key_of(block.text), "".join(key_of(each.text) for each in words)
    is_invented = min(len(ours), len(theirs)) > 15 and fuzz.partial_ratio(ours, theirs) < MIN_LIKENESS
    return is_invented or (block.kind == "text" and any(2 * len(each) > len(words) for each in tables_among([words])))


class _Check:
    """The state that the check of one page's blocks shares."""

    def __init__(self, blocks: Sequence[Block], sheet: Sheet, shown: list[Word]) -> None:
        self.sheet = sheet
        words = _without_leaders(shown) or shown
        owners = owners_of(words, blocks, [each.box and scaled(each.box, sheet.size) for each in blocks]).tolist()
        self.places = {word: at for at, word in enumerate(words)}
        self.words: dict[int, list[Word]] = {number: [] for number in [NOBODY, *range(len(blocks))]}
        for word, owner in zip(words, owners, strict=True):
            self.words[owner].append(word)
        written = {
            number: each for number, each in enumerate(blocks) if each.text and each.kind not in ("figure", "formula")
        }
        # A garbled font shares no words with a block that has no box, and so it seems to have been skipped.
        has_lost_words = any(not each.box and not self.words[number] for number, each in written.items())
        were_read = [owner in written or (owner == NOBODY and has_lost_words) for owner in owners]
        letters = {number: sum(len(key_of(each.text)) for each in self.words[number]) for number in written}
        skimmed = {number for number, each in written.items() if 2 * len(key_of(each.text)) < letters[number]}
        text = text_of(written.values())
        judged = verdicts(words, were_read, [owner in skimmed for owner in owners], text)
        self.unsound = {word for word, verdict in zip(words, judged, strict=True) if verdict == "unsound"}
        self.untested = {word for word, verdict in zip(words, judged, strict=True) if verdict == "untested"}
        self.is_confirmed = "sound" in judged
        self.usual_size = float(np.median([each.size for each in words]))
        self.sound_area = _area_of([each for each in shown if each not in self.unsound], sheet)
        # Print that is not in the layer. A mark may be as thin as a minus, but is no rule and no picture.
        sides = np.maximum(widths(sheet.ink.marks), heights(sheet.ink.marks))
        marks = sheet.ink.marks[(0.25 * self.usual_size < sides) & (sides < 3 * self.usual_size)]
        x, y = centres(marks).astype(int).T
        self.other_marks = marks[~_area_of(shown, sheet)[y, x]]
        self.evidence = Evidence(self.unsound, " ".join(each.text for each in words).casefold())
        self.unused = self.unsound.copy()

    def _is_invented(self, block: Block) -> bool:
        """Return whether a block that has no words in the layer stands for no print either."""
        if not block.box:
            return self.is_confirmed and not self.unsound and len(self.other_marks) < 0.3 * len(key_of(block.text))
        left, top, right, bottom = map(round, scaled(block.box, self.sheet.size))
        are_words = self.sound_area[top:bottom, left:right]
        marks = inside(self.other_marks, (left, top, right, bottom)).sum()
        if (
            self.is_confirmed
            and are_words.sum() > MIN_COVERED * are_words.size
            and marks < 0.1 * len(key_of(block.text))
        ):
            return True  # it lies on other blocks' words, and the remaining ink is a table's rules
        other = self.sheet.ink.faint_mask[top:bottom, left:right] & ~are_words
        return self.is_confirmed and other.sum() < 0.01 * other.size + 0.1 * are_words.sum()

    def block(self, block: Block, words: list[Word]) -> Block | None:
        """Return a block with the letters of its words, or None if the page does not show it."""
        if block.kind in ("figure", "formula"):
            return block
        if not words:
            return None if self._is_invented(block) else block
        letters = np.array([len(each.text) for each in words])
        is_untested = np.array([each in self.untested for each in words]) & (not self.is_confirmed)
        if letters[is_untested | [each in self.unsound for each in words]].sum() > 0.5 * letters.sum():
            self.unused.update(words)
            return block
        if block.kind in (*PROSE, "heading") and self.unsound.isdisjoint(words) and _has_no_structure(block, words):
            self.words[NOBODY] += words
            return None
        box = box_of_words(words)
        stated = scaled(block.box, self.sheet.size) if block.box else None
        other = self.other_marks[inside(self.other_marks, stated or (0, box[1], self.sheet.size[0], box[3]))]
        if block.kind == "table":
            cells, is_mixed = filled_cells([*block.cells], words, self.evidence, other)
            new = table_block(cells)
        else:
            if block.kind == "list" and len(words) > 1 and re.fullmatch(f"{BULLET}|[-\u2013*]", words[0].text):
                words = words[1:]
            tick = re.match(r"(\[[x ]\] )?", block.text)[0]  # type: ignore[index]
            text, is_mixed = spelt(
                block.text.removeprefix(tick), words, self.evidence, len(other), block.kind == "code"
            )
            new = with_text(block, tick + text)
        box = around([box, stated]) if stated and is_mixed else box
        return replace(new, box=in_fractions(box, self.sheet.size), source="both" if is_mixed else "pdf")

    def is_usable(self, paragraph: Sequence[Word], is_label: bool) -> bool:
        """Return whether skipped words can be given without a reading of them."""
        if not self.unsound.isdisjoint(paragraph[starts_item(paragraph) :]):
            return False
        untested = sum(len(each.text) for each in paragraph if each in self.untested)
        is_minor = untested < MIN_TESTED_LETTERS or is_label or bool(paragraph[0].angle)
        return (is_minor and self.is_confirmed) or 2 * untested <= sum(len(each.text) for each in paragraph)


def _figure_around(words: Sequence[Word], blocks: Sequence[Block], sheet: Sheet) -> int | None:
    """Return the number of the figure of which these words are a label."""
    place = as_array([in_fractions(box_of_words(words), sheet.size)])
    figures = (at for at, each in enumerate(blocks) if each.kind == "figure" and each.box and inside(place, each.box))
    return next(figures, None) if len(words) < FIGURE_PROSE_WORDS else None


def checked(blocks: Sequence[Block], sheet: Sheet) -> Checked:
    """Return the blocks with the page's own letters where those are sound, and with the text that the model skipped."""
    shown = [each for each in sheet.words if each.visibility == "shown"]
    if not shown:
        return Checked([*blocks], _area_of([], sheet), [])
    check = _Check(blocks, sheet, shown)
    new = [each for at, block in enumerate(blocks) if (each := check.block(block, check.words[at]))]
    skipped = []
    for paragraph in paragraphs_of(sorted(check.words[NOBODY], key=check.places.__getitem__)):
        at = _figure_around(paragraph, new, sheet)
        if not check.is_usable(paragraph, at is not None):
            check.unused.update(paragraph)
        elif at is None:
            skipped.append(paragraph)
        else:
            is_described = new[at].text and new[at].source != "pdf"
            text = f"{new[at].text} {spelt('', paragraph, check.evidence).text}".strip()
            new[at] = replace(new[at], text=text, source="both" if is_described else "pdf")
    added = [
        replace(each, box=each.box and in_fractions(each.box, sheet.size))
        for each in skipped_blocks(skipped, check.evidence, check.usual_size)
    ]
    for block in with_furniture_marked(added, new):
        new = inserted(new, [block])
    known = _area_of([each for each in shown if each not in check.unused], sheet)
    return Checked(new, known, [box_of_words(each) for each in skipped if may_be_formula(each)])
