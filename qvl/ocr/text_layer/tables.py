"""Fills a table with the words of the text layer.

The model's grid stands if the words' places bear it out. Models often shift a column or drop a row, and then the grid
is laid anew from those places. The model still tells which lines are one cell.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qvl.media.boxes import Box, around, as_array, centres, inside, overlap, unturned_box
from qvl.media.pdf_words import Word
from qvl.media.word_lines import gap_between
from qvl.ocr.cells import Cell
from qvl.ocr.text_layer.spelling import Evidence, rows_of, spelt
from qvl.ocr.text_layer.tokens import box_of_words, common_runs, key_of, tokens_of

# In sizes of type: words are in two cells if the first gap lies between them, or the second if the model says so.
CELL_GAPS = 0.75, 0.4
MAX_LEADING = 0.8  # sizes of type between two lines of a cell


@dataclass(eq=False)
class _Phrase:
    """Words that are in one cell."""

    words: list[Word]
    cell: Cell | None  # the model's, which has most of them
    places: list[range] = field(default_factory=lambda: [range(0), range(0)])  # its columns, and its rows

    def __post_init__(self) -> None:
        self.size = max(each.size for each in self.words)
        self.box: Box = box_of_words(self.words)
        if 10 < (angle := self.words[0].angle) % 90 < 80:  # a slanted heading stands over the column at its foot
            foot = self.box[0] if angle % 180 > 90 else self.box[2] - 1.5 * self.size
            self.box = foot, self.box[3] - self.size, foot + 1.5 * self.size, self.box[3]


def _stated(cell: Cell, axis: int) -> range:
    """Return the columns (axis 0) or the rows that the model gives a cell."""
    return range(cell.row, cell.row + cell.rows) if axis else range(cell.column, cell.column + cell.columns)


def _most_common(values: Sequence[Any]) -> Any:
    return next(iter(Counter(each for each in values if each is not None).most_common(1)), [None])[0]


def _follows(before: Any, word: Word) -> bool:
    """Return whether a slanted word lies on the line of the one before. The boxes of neighbouring lines overlap."""
    [(x, y)] = np.diff(centres(as_array([before.box, word.box])), axis=0)
    return abs((math.degrees(math.atan2(y, x)) - word.angle + 180) % 360 - 180) < 10


def _phrases(cells: Sequence[Cell], words: Sequence[Word]) -> list[_Phrase]:
    tokens = [(token.key, cell) for cell in cells for token in tokens_of(cell.text)]
    matched: dict[Word, Cell] = {}
    used = set()
    runs = common_runs([key for key, _ in tokens], [key_of(each.text) for each in words])
    # Of equally long runs, the one that lies at the same share of both lists is the likeliest.
    for run in sorted(runs, key=lambda run: (-len(run), abs(run[0][0] / len(tokens) - run[0][1] / len(words)))):
        for ours, at in run:
            if ours not in used and words[at] not in matched:
                matched[words[at]] = tokens[ours][1]
                used.add(ours)
    groups: list[list[Word]] = []
    for row in [*rows_of([each for each in words if not each.angle]), [each for each in words if each.angle]]:
        for before, word in zip([None, *row], row, strict=False):
            gap = before and gap_between(before, word)
            are_told_apart = before in matched and matched.get(word, matched[before]) != matched[before]
            if gap is None or gap > CELL_GAPS[are_told_apart] or (word.angle % 90 and not _follows(before, word)):
                groups.append([])
            groups[-1].append(word)
    return [_Phrase(each, _most_common([*map(matched.get, each)])) for each in groups]


def _in_stated_grid(cells: Sequence[Cell], phrases: Sequence[_Phrase]) -> dict[Cell, list[_Phrase]]:
    """Return the phrases of the model's cells. One that it misread is in the row and column of those nearest to it."""
    bands: tuple[dict[int, Box], dict[int, Box]] = {}, {}  # the extent of each column, and of each row
    for box, known in ((each.box, each.cell) for each in phrases if each.cell):
        for axis, own in enumerate(bands):
            if len(stated := _stated(known, axis)) == 1:
                own[stated[0]] = around([box, own.get(stated[0], box)])
    holding = {place: each for each in cells for place in itertools.product(_stated(each, 0), _stated(each, 1))}
    filled: dict[Cell, list[_Phrase]] = {each: [] for each in cells}
    for phrase in phrases:
        cell = phrase.cell
        if not cell:
            column, row = (
                max(own, key=lambda at: overlap(own[at], phrase.box, axis), default=0) for axis, own in enumerate(bands)
            )
            cell = holding.get((column, row), Cell("", row, column))
        filled.setdefault(cell, []).append(phrase)
    return filled


def _is_borne_out(filled: dict[Cell, list[_Phrase]]) -> bool:
    """Return whether each cell has its words, and a line can be drawn between any two rows or columns."""
    for cell, phrases in filled.items():
        if (key_of(cell.text) and not phrases) or (
            cell.text and phrases and not any(each.cell for each in phrases) and len(phrases) > 1
        ):
            return False
        for one, other in itertools.combinations(phrases, 2):
            are_numbers = all(key_of(each.words[0].text).isdigit() for each in (one, other))
            if not (one.cell and other.cell) or (are_numbers and overlap(one.box, other.box, 1) > 0):
                return False
    placed = [(cell, each) for cell, phrases in filled.items() for each in phrases]
    for axis in (0, 1):
        for line in {_stated(cell, axis).start for cell in filled}:
            ends = [each.box[axis + 2] - 0.2 * each.size for cell, each in placed if _stated(cell, axis).stop <= line]
            starts = [each.box[axis] for cell, each in placed if _stated(cell, axis).start >= line]
            if ends and starts and max(ends) > min(starts):
                return False
    return True


def _lay_out(phrases: Sequence[_Phrase], axis: int, are_one: Callable[[list[_Phrase], list[_Phrase]], bool]) -> None:
    """Set the phrases' columns (axis 0) or rows. They are the bands that the shorter phrases fill."""

    def touched(phrase: _Phrase) -> list[int]:
        start, end = phrase.box[axis], phrase.box[axis + 2]
        least = 0.3 * phrase.size if axis else 0
        return [at for at, (first, last) in enumerate(spans) if min(end, last) - max(start, first) > least]

    def order(phrase: _Phrase) -> tuple[bool, float, int]:
        is_spanning = phrase.cell is not None and len(_stated(phrase.cell, axis)) > 1
        length = phrase.box[axis + 2] - phrase.box[axis]
        # Of the phrases of one line each, one that is centred between two rows has the fewest beside it.
        return (is_spanning, round(length / phrase.size), -beside[level(phrase)]) if axis else (is_spanning, length, 0)

    def level(phrase: _Phrase) -> int:
        return round(4 * phrase.box[1] / phrase.size)

    beside = Counter(map(level, phrases))
    spans: list[tuple[float, float]] = []
    members: list[list[_Phrase]] = []
    for phrase in sorted(phrases, key=order):
        start, end = phrase.box[axis], phrase.box[axis + 2]
        if not (found := touched(phrase)):
            spans.append((start, end))
            members.append([phrase])
        elif len(found) == 1:
            spans[found[0]] = min(start, spans[found[0]][0]), max(end, spans[found[0]][1])
            members[found[0]].append(phrase)
    numbers: dict[int, int] = {}
    bands: list[list[_Phrase]] = []
    for at in sorted(range(len(spans)), key=spans.__getitem__):
        if not bands or not are_one(bands[-1], members[at]):
            bands.append([])
        bands[-1] += members[at]
        numbers[at] = len(bands) - 1
    homes = {phrase: [at] for at, own in enumerate(members) for phrase in own}
    for phrase in phrases:
        own = [numbers[at] for at in homes.get(phrase) or touched(phrase)]
        phrase.places[axis] = range(min(own), max(own) + 1)


def _are_one_column(left: list[_Phrase], right: list[_Phrase]) -> bool:
    """Return whether two bands are one column, as are a heading and the numbers that are aligned otherwise."""
    pairs = [(a, b) for a in left for b in right if overlap(a.box, b.box, 1) > 0.3 * a.size]
    if pairs:  # a currency's sign may stand apart from its amount
        joined = [a.cell and a.cell == b.cell and not key_of(a.words[-1].text).isdigit() for a, b in pairs]
        return 2 * sum(map(bool, joined)) > len(pairs)
    one, other = (_most_common([each.cell and each.cell.column for each in band]) for band in (left, right))
    return one == other or None in (one, other) or min(len(left), len(right)) == 1


def _are_one_row(upper: list[_Phrase], lower: list[_Phrase]) -> bool:
    """Return whether two bands are one row, as they are if some cells are aligned at the top and others lower."""
    one, other = (_most_common([each.cell and each.cell.row for each in band]) for band in (upper, lower))
    columns = [{column for each in band for column in each.places[0]} for band in (upper, lower)]
    is_near = overlap(around(each.box for each in upper), around(each.box for each in lower), 1) > 0
    return not columns[0] & columns[1] and (
        is_near or (one is not None and one == other and len(upper) + len(lower) < 3)
    )


def _with_lines_joined(phrases: Sequence[_Phrase]) -> list[_Phrase]:
    """Join the lines of each cell. Two lines of the table are joined in all columns, or in none."""
    phrases = sorted(phrases, key=lambda each: each.box[1])
    pairs: dict[float, list[tuple[_Phrase, _Phrase]]] = defaultdict(list)  # by the height at which they meet
    lowest: dict[int, _Phrase] = {}  # so far, by column
    for lower in phrases:
        upper = lowest.get(lower.places[0].start)
        if upper and lower.box[1] - upper.box[3] < MAX_LEADING * lower.size:
            level = next((each for each in pairs if abs(each - lower.box[1]) < 0.3 * lower.size), lower.box[1])
            pairs[level].append((upper, lower))
        lowest |= dict.fromkeys(lower.places[0], lower)
    widest = max(map(len, pairs.values()), default=0)
    cells = {each: [each] for each in phrases}
    for found in pairs.values():
        votes = [1 if a.cell == b.cell else -1 for a, b in found if a.cell and b.cell]
        seems_to_go_on = 2 * len(found) <= widest and all(b.words[0].text[0].islower() for _, b in found)
        for upper, lower in found if sum(votes) > 0 or (not votes and seems_to_go_on) else ():
            cells[upper].append(lower)
            cells[lower] = cells[upper]
    return [
        _Phrase([word for each in lines for word in each.words], _most_common([each.cell for each in lines]))
        for first, lines in cells.items()
        if lines[0] is first
    ]


def _widen_headings(phrases: Sequence[_Phrase]) -> None:
    """Let each heading in the first row span all the free columns over which it is centred."""
    top = [each for each in phrases if each.places[1].start == 0]
    columns = defaultdict(list)
    for phrase in phrases:
        columns[phrase.places[0]].append(phrase.box)
    extents = {own.start: around(boxes) for own, boxes in columns.items() if len(own) == 1}
    for phrase in top:
        own = phrase.places[0]
        taken = [column for each in top if each is not phrase for column in each.places[0]]
        first = max((each for each in taken if each < own.start), default=0) + 1  # the first column has the rows' names
        last = min((each for each in taken if each >= own.stop), default=max(extents, default=0) + 1)
        for start, end in itertools.product(range(first, own.start + 1), range(own.stop - 1, last)):
            if start in extents and end in extents and end - start >= len(phrase.places[0]):
                offset = extents[start][0] + extents[end][2] - phrase.box[0] - phrase.box[2]
                if abs(offset) < 2 * phrase.size and end - start < max(3, 2 * len(own)):
                    phrase.places[0] = range(start, end + 1)


def _in_new_grid(phrases: Sequence[_Phrase]) -> list[tuple[Cell, list[Word]]]:
    """Return cells with the model's text, at the places of their words."""
    _lay_out(phrases, 0, _are_one_column)
    phrases = _with_lines_joined(phrases)
    _lay_out(phrases, 0, _are_one_column)
    _lay_out(phrases, 1, _are_one_row)
    _widen_headings(phrases)
    taken: dict[tuple[int, int], _Phrase] = {}
    cells = []
    for phrase in sorted(phrases, key=lambda each: (len(each.places[0]) * len(each.places[1]), each.box[0])):
        columns, rows = phrase.places
        if any(each in taken for each in itertools.product(rows, columns)):
            free = [each for each in itertools.product(rows, columns) if each not in taken]
            if not free:
                taken[rows[0], columns[0]].words += phrase.words
                continue
            rows, columns = (range(each, each + 1) for each in free[0])
        taken |= dict.fromkeys(itertools.product(rows, columns), phrase)
        text = phrase.cell.text if phrase.cell else ""
        cells.append((Cell(text, rows[0], columns[0], len(rows), len(columns), not rows[0]), phrase.words))
    size = (1 + max(each[axis] for each in taken) for axis in (0, 1))
    empty = [each for each in itertools.product(*map(range, size)) if each not in taken]
    return [*cells, *((Cell("", row, column, is_heading=not row), []) for row, column in empty)]


def _levelled(word: Word, angle: int) -> Word:
    """Return a word of a table that stands at this angle, as it would lie if the table were upright."""
    return word._replace(box=unturned_box(word.box, angle), angle=(word.angle - angle) % 360)


def filled_cells(
    cells: Sequence[Cell], words: Sequence[Word], evidence: Evidence, other_marks: np.ndarray
) -> tuple[list[Cell], bool]:
    """Return a table's cells with these words, and whether some keep words of the model's.

    `other_marks` are the boxes of the table's print that the layer lacks, such as that of filled-in fields.
    """
    angle = usual if (usual := _most_common([each.angle for each in words])) % 90 == 0 else 0
    level = [_levelled(each, angle) for each in words]
    marks = as_array(unturned_box(each, angle) for each in other_marks.tolist())
    evidence = evidence._replace(
        unsound={new for old, new in zip(words, level, strict=True) if old in evidence.unsound}
    )
    phrases = _phrases(cells, level)
    filled = _in_stated_grid(cells, phrases) if any(each.cell for each in phrases) else {}
    unfound = sum(len(key_of(cell.text) or cell.text) for cell, own in filled.items() if not own)
    has_other_print = len(marks) > 0.3 * unfound > 0
    if filled and _is_borne_out({cell: own for cell, own in filled.items() if own or not has_other_print}):
        laid = [(cell, [word for each in own for word in each.words]) for cell, own in filled.items()]
    else:
        laid, marks = _in_new_grid(phrases), marks[:0]  # that print is then read on its own

    def count_marks(own: Sequence[Word]) -> int:
        """Return how many marks stand beside a cell's words. Those of a cell without words may be anywhere."""
        if not own:
            return len(marks) * has_other_print
        left, top, right, bottom = box_of_words(own)
        return int(inside(marks, (left - 1.5 * own[0].size, top, right + 1.5 * own[0].size, bottom)).sum())

    texts = [spelt(cell.text, own, evidence, count_marks(own)) for cell, own in laid]
    new = [cell._replace(text=each.text) for (cell, _), each in zip(laid, texts, strict=True)]
    return new, any(each.has_model_words for each in texts)
