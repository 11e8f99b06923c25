"""Finds the print on a page that its blocks do not account for. Boxes are in the pixels of a `Sheet`."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qvl.media.boxes import WHOLE, Box, around, as_array, centres, grown, heights, inside, overlap, scaled
from qvl.ocr.blocks import FURNITURE, PROSE, Block, text_of
from qvl.ocr.print_lines import PrintLine, lines_of
from qvl.ocr.sheet import Sheet
from qvl.ocr.text_layer.check import Checked
from qvl.ocr.text_layer.tokens import tokens_of

# A block is read again if its ink has this many words more than its text, and this share more. Counting is not finer.
DOUBT = 3, 0.06
# It lacks print if the words exceed this, and the ink has more letters than the text by the same share.
LACK = 4, 0.18
BOXLESS_SHARE = 0.3  # in place of both shares; such readers leave out headers, footers and the labels of figures
SURPLUS = 1.4  # a text with so many times the ink's words and letters is partly invented
REPEATED_RUN = 5  # words
WRONG_SHARE = 0.3  # of a page's blocks
MIN_LINE_LETTERS = 6  # print outside the blocks is surely print if a line has so many letters
MIN_NUMBERS = 3  # or if there are so many short numbers
MIN_TURNED_LETTERS = 12  # the same for a line that runs down the page, which a column of digits resembles
FIGURE_TEXT_SHARE = 0.12  # a figure is text if lines of print cover so much of it
FIGURE_LETTERS = 40  # a figure with fewer, such as a logo, is never read again


class Region(NamedTuple):
    """A part of the page to read again."""

    box: Box
    lines: list[PrintLine]
    blocks: list[Block]  # those that a better reading replaces
    words: int  # that its ink has
    is_lacking: bool  # whether print is surely missing, and not only in doubt
    is_turned: bool = False  # whether its lines run down the page
    is_unreliable: bool = False  # whether its blocks give way to any reading that fits, as those of a loop do
    is_known: bool = False  # whether the text layer has its words, so that only their structure is wanted
    turn: int = 0  # the degrees clockwise that set it upright, if a reader has said so

    @property
    def letters(self) -> int:
        return sum(len(each.letters) for each in self.lines)

    @property
    def length(self) -> float:
        """That of its lines, in heights of their letters. A letter takes about one."""
        return sum(max(each.box[2] - each.box[0], each.box[3] - each.box[1]) / each.height for each in self.lines)

    @property
    def has_one_paragraph(self) -> bool:
        """Whether its blocks are a single one of plain text, with a box."""
        return (
            len(self.blocks) == 1
            and bool(self.blocks[0].box)
            and self.blocks[0].kind in (*PROSE, *FURNITURE, "heading")
        )


def count_printed(lines: Sequence[PrintLine]) -> int:
    """Return the number of letters in those lines that are print."""
    return sum(len(each.letters) for each in lines if each.is_print)


def count_words(blocks: Sequence[Block]) -> int:
    """Return the number of words that these blocks would have in print."""
    texts = (re.sub(r"\\[a-zA-Z]+|[{}$^_]", "", each.text) for each in blocks if each.kind != "figure")
    return sum(bool(token.text.strip(".,:;")) for text in texts for token in tokens_of(text))


def _count_letters(blocks: Sequence[Block]) -> int:
    return sum(len(re.findall(r"[^\s.,]", each.text)) for each in blocks if each.kind != "figure")


def has_surplus(blocks: Sequence[Block], region: Region) -> bool:
    """Return whether blocks have far more text than a region's ink could hold."""
    room = max(region.letters, region.length)  # the letters of small or blurred print run together
    return count_words(blocks) > SURPLUS * region.words + 2 and _count_letters(blocks) > SURPLUS * room + 10


def misfit(blocks: Sequence[Block], region: Region) -> float:
    """Return by what share the blocks' words and letters differ from those of a region's ink, in either direction."""
    words = abs(count_words(blocks) - region.words) / max(region.words, 4)
    return (2 * words + abs(_count_letters(blocks) - region.letters) / max(region.letters, 10)) / 3


def repeats_itself(text: str) -> bool:
    """Return whether a text has a run of words twice, as a model's has when it loses its place."""
    words = text.split()
    runs = [*zip(*(words[at:] for at in range(REPEATED_RUN)), strict=False)]
    return len({*runs}) < len(runs)


def could_be_read_from(blocks: Sequence[Block], region: Region) -> bool:
    """Return whether a reading has none of the signs of invention: too much text, words too short, or repeats."""
    words, letters = count_words(blocks), _count_letters(blocks)
    spelt = re.findall(r"[^\W\d]{3,}", text_of(each for each in blocks if each.kind != "table"))
    repeats = len(spelt) >= 6 and len({*spelt}) < min(0.4 * len(spelt), 12)
    return not (
        has_surplus(blocks, region)
        or repeats
        or (words > 2 and 2.5 * letters / words < region.letters / max(region.words, 1))
    )


def region_of(sheet: Sheet, lines: list[PrintLine], blocks: list[Block], box: Box | None = None) -> Region:
    """Return the region of these lines, which is lacking if no block has been read there."""
    letters = np.vstack([sheet.letters[:0], *(each.letters for each in lines)])
    height = np.median(heights(letters)) if len(letters) else 0
    words = sum(each.count_words(sheet.ink.mask) for each in lines if each.is_print or each.height >= 0.85 * height)
    is_lacking = any(each.is_print and len(each.letters) >= MIN_LINE_LETTERS for each in lines)
    return Region(around([*(each.box for each in lines), *([box] if box else [])]), lines, blocks, words, is_lacking)


def _in_doubt(region: Region) -> Iterator[Region]:
    """Yield a region if its blocks do not fit its ink."""
    missing = region.words - count_words(region.blocks)
    has_box = any(each.box for each in region.blocks)
    doubt, lack = (DOUBT, LACK) if has_box else ((LACK[0], BOXLESS_SHARE),) * 2
    letters = _count_letters(region.blocks)
    is_short = letters < (1 - lack[1]) * region.letters
    is_lacking = region.is_lacking and is_short and missing >= max(lack[0], lack[1] * region.words)
    if letters >= (1 - doubt[1]) * region.letters:  # an underscore lies below its line, and so looks like a space
        missing -= sum(len(re.findall(r"[^\W_]_+(?=[^\W_])", each.text)) for each in region.blocks)
    if letters >= region.letters and all(each.kind == "code" for each in region.blocks):
        missing = 0  # a typewriter's letters stand apart and can be counted, while its narrow marks look like spaces
    is_doubted = has_box and missing >= max(doubt[0], doubt[1] * region.words)
    if is_lacking or is_doubted or region.is_unreliable or (has_box and has_surplus(region.blocks, region)):
        yield region._replace(is_lacking=is_lacking)


def is_mostly_text(box: Box, lines: Sequence[PrintLine]) -> bool:
    """Return whether a figure with these lines in it is text."""
    area = sum((each.box[2] - each.box[0]) * (each.box[3] - each.box[1]) for each in lines if each.is_print)
    return area > FIGURE_TEXT_SHARE * (box[2] - box[0]) * (box[3] - box[1])


def _near_one_another(lines: list[PrintLine], obstacles: np.ndarray) -> list[list[PrintLine]]:
    """Group lines as far as no block that has been read comes to lie among them."""
    groups: list[tuple[Box, list[PrintLine]]] = []
    for line in sorted(lines, key=lambda each: each.box[1]):
        box, own = line.box, [line]
        for other in groups[::-1]:
            joined = around([box, other[0]])
            if overlap(box, other[0], 1) > -6 * line.height and not inside(obstacles, joined).any():
                box, own = joined, other[1] + own
                groups = [each for each in groups if each is not other]
        groups.append((box, own))
    return [own for _, own in groups]


def _turned(sheet: Sheet, lines: Sequence[PrintLine]) -> Iterator[Region]:
    """Yield a region for each line that runs down the page. Its letters seem to be short `lines` of their own."""
    letters = np.vstack([sheet.letters[:0], *(each.letters for each in lines if len(each.letters) < 3)])
    for line in lines_of(letters[:, [1, 0, 3, 2]]):
        steps = np.diff(np.sort(line.letters[:, 0]))
        if len(line.letters) >= MIN_TURNED_LETTERS and line.is_print and np.median(steps) < 1.2 * line.height:
            top, left, bottom, right = line.box
            own = PrintLine((left, top, right, bottom), line.letters[:, [1, 0, 3, 2]], line.height)
            yield Region(own.box, [own], [], line.count_words(sheet.ink.mask.T), False, True)


class _FreeLines:
    """The lines of print that no block has been given yet."""

    def __init__(self, checked: Checked, sheet: Sheet) -> None:
        x, y = centres(sheet.ink.letters).astype(int).T
        are_known = checked.known[y, x]
        self._lines = lines_of(sheet.ink.letters[~are_known]) if are_known.any() else sheet.lines
        self._boxes = as_array(each.box for each in self._lines)
        self._are_free = np.ones(len(self._lines), bool)
        self._slack = 0.4 * sheet.letter_height

    def take(self, box: Box) -> list[PrintLine]:
        own = np.flatnonzero(self._are_free & inside(self._boxes, grown(box, self._slack)))
        self._are_free[own] = False
        return [self._lines[at] for at in own]

    def rest(self) -> list[PrintLine]:
        return [*itertools.compress(self._lines, self._are_free)]


def _within_blocks(
    blocks: Sequence[Block], free: _FreeLines, sheet: Sheet, forced: Sequence[Block]
) -> Iterator[Region]:
    """Give each block the lines in its box, and yield the regions of those that do not fit them."""
    unproven = (each for each in blocks if each.source != "pdf" or each.kind == "figure")
    # Blocks that share a box, as those of a boxless reading of a region do, are judged together.
    groups = [(scaled(box, sheet.size), [*own]) for box, own in itertools.groupby(unproven, lambda b: b.box) if box]
    groups.sort(key=lambda each: (each[1][0].kind == "figure", each[0][2] - each[0][0]))  # a box may be too wide
    written = []
    for (box, group), lines in zip(groups, [free.take(box) for box, _ in groups], strict=True):
        kinds = {each.kind for each in group}
        if kinds == {"figure"}:
            letters = count_printed([each for each in lines if len(each.letters) >= MIN_LINE_LETTERS])
            if letters >= FIGURE_LETTERS and (is_mostly_text(box, lines) or not count_words(blocks)):
                yield region_of(sheet, lines, group, box)
        elif "formula" not in kinds and group[0].source == "model":
            # A box often lacks a line or two of its paragraph, whether or not the text does.
            while kinds <= {*PROSE} and lines and (more := free.take(_with_next_lines(lines))):
                lines += more
            region = region_of(sheet, lines, group, box)
            written.append(region._replace(is_unreliable=any(each in forced for each in group)))
    # In coarse or worn print, words fall apart. The page's usual block shows by how much.
    ratios = [each.words / count for each in written if (count := count_words(each.blocks)) >= 15]
    usual = np.clip(np.median(ratios), 1, 1 + LACK[1]) if len(ratios) >= 4 else 1
    for region in written:
        yield from _in_doubt(region._replace(words=round(region.words / usual)))


def _outside_blocks(blocks: Sequence[Block], free: _FreeLines, sheet: Sheet) -> Iterator[Region]:
    """Yield the regions of the print that lies in no block."""

    def is_number(line: PrintLine) -> bool:
        """Return whether a line may be a number of two digits, as a skipped column has many."""
        own = heights(line.letters) / sheet.letter_height
        return len(own) == 2 and np.ptp(own) < 0.15 and 0.9 < own[0] < 1.7

    obstacles = as_array(scaled(each.box, sheet.size) for each in blocks if each.box)
    seeds = [
        each for each in free.rest() if (each.is_print and each.height > 0.5 * sheet.letter_height) or is_number(each)
    ]
    for group in _near_one_another(seeds, obstacles):
        is_column = sum(map(is_number, group)) >= MIN_NUMBERS
        if is_column or any(each.is_print for each in group):
            near = free.take(grown(around(each.box for each in group), 3 * sheet.letter_height))
            region = region_of(sheet, [*group, *(each for each in near if not (each.is_print or is_number(each)))], [])
            yield region._replace(is_lacking=region.is_lacking or is_column)
    yield from _turned(sheet, free.rest())


def unread_regions(checked: Checked, sheet: Sheet, forced: Sequence[Block] = ()) -> list[Region]:
    """Return the regions to read again. Blocks in `forced` are read again although they may fit their ink."""
    free = _FreeLines(checked, sheet)
    regions = [*_within_blocks(checked.blocks, free, sheet, forced)]
    own = [each for each in checked.blocks if each.source != "pdf" and each.kind != "figure"]
    if own and not any(each.box for each in own):
        whole = region_of(sheet, free.rest(), own, scaled(WHOLE, sheet.size))
        return [*regions, *_in_doubt(whole._replace(is_unreliable=any(each in forced for each in own)))]
    return [*regions, *_outside_blocks(checked.blocks, free, sheet)]


def _with_next_lines(lines: Sequence[PrintLine]) -> Box:
    """Return a box that holds the centres of a paragraph's lines, and of any that stand directly above and below."""
    left, top, right, bottom = around(each.box for each in lines)
    reach = 1.7 * max(lines, key=lambda each: len(each.letters)).height
    return left, top - reach, right, bottom + reach


def formula_regions(checked: Checked, sheet: Sheet) -> list[Region]:
    """Return the regions whose symbols the text layer has given, but whose LaTeX the model has yet to write."""
    places = as_array(each.box for each in sheet.lines)
    boxes = (grown(each, sheet.letter_height) for each in checked.formulas)
    regions = (region_of(sheet, [*itertools.compress(sheet.lines, inside(places, each))], [], each) for each in boxes)
    return [each._replace(is_lacking=False, is_known=True) for each in regions]


def whole_page(sheet: Sheet, blocks: Sequence[Block] = ()) -> Region:
    """Return the region of the whole page, whose reading would replace `blocks`."""
    return region_of(sheet, sheet.lines, [*blocks], scaled(WHOLE, sheet.size))


def has_lost_its_place(blocks: Sequence[Block], regions: Sequence[Region]) -> bool:
    """Return whether so many blocks are far from their ink that the boxes of the others cannot be trusted either."""
    wrong = sum(len(each.blocks) for each in regions if each.blocks and misfit(each.blocks, each) > LACK[1])
    return wrong >= max(3, WRONG_SHARE * len(blocks)) and all(each.box and each.kind != "formula" for each in blocks)


def stands_on_blank_paper(region: Region, sheet: Sheet) -> bool:
    left, top, right, bottom = map(round, region.box)
    return not region.lines and not sheet.ink.faint_mask[top:bottom, left:right].any()
