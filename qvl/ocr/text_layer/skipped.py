"""Makes blocks of the words that the model skipped: paragraphs, items, headings and tables."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from qvl.media.boxes import as_array, overlap
from qvl.media.pdf_words import Word
from qvl.media.word_lines import lines_in
from qvl.ocr.blocks import Block, table_block, text_block
from qvl.ocr.text_layer.owners import LINE_GAP
from qvl.ocr.text_layer.spelling import Evidence, rows_of, spelt
from qvl.ocr.text_layer.tables import CELL_GAPS, filled_cells
from qvl.ocr.text_layer.tokens import box_of_words, continues, is_prose, key_of, starts_item

HEADING_SIZE = 1.15  # of the page's usual type
PROSE_WORDS = 4  # in the average line of a paragraph that is no part of a table
EVEN = 0.4  # sizes of type by which the gaps of a justified line may seem to differ
MIN_ROWS = 3
ROW_GAP = 2  # the most between two rows of a table, in sizes of type


def paragraphs_of(words: Sequence[Word]) -> Iterator[list[Word]]:
    """Split words into paragraphs, in their order. Lone punctuation, such as a bullet, is left out."""
    lines = [[words[at] for at in line] for line in lines_in(words, LINE_GAP)]
    starts = [at for at in range(1, len(lines)) if starts_item(lines[at]) or not continues(lines[at - 1], lines[at])]
    for start, end in itertools.pairwise([0, *starts, len(lines)]):
        paragraph = [word for line in lines[start:end] for word in line]
        yield from [paragraph] if any(key_of(each.text) for each in paragraph) else []


def _count_cells(row: Sequence[Word]) -> int:
    return len(lines_in(row[starts_item(row) :], 1.3 * CELL_GAPS[0]))


def _is_justified(rows: Sequence[Sequence[Word]]) -> bool:
    """Return whether rows are stretched to one edge. Their gaps are as wide as a table's, but equal within each."""
    boxes, size = [*map(box_of_words, rows[:-1])], rows[0][0].size
    edge = max((each[2] for each in boxes), default=0)
    gaps = [[b.box[0] - a.box[2] for a, b in itertools.pairwise(row)] for row in rows[:-1] if row[2:]]
    is_flush = all(edge - each[2] < EVEN * size for each in boxes)
    # In a table of words the columns begin at the same places in every row.
    is_grid = len({round(row[1].box[0] / size) for row in rows if row[1:]}) == 1
    return is_flush and not is_grid and len(gaps) > 1 and all(max(each) - min(each) < EVEN * size for each in gaps)


def _is_running_text(words: Sequence[Word]) -> bool:
    rows = rows_of(words)
    if 3 * sum(map(is_prose, words)) <= len(words):
        return False
    has_long_lines = len(words) >= max(PROSE_WORDS * len(rows), 2 * PROSE_WORDS + 1)
    return (has_long_lines and sum(map(_count_cells, rows)) < 1.5 * len(rows)) or _is_justified(rows)


def tables_among(paragraphs: Sequence[list[Word]]) -> Iterator[list[Word]]:
    """Yield the words of each run of rows that have several cells."""

    candidates = [word for each in paragraphs if not _is_running_text(each) for word in each]
    slanted = [each for each in candidates if each.angle % 90]
    rows = sorted(
        [*rows_of([each for each in candidates if not each.angle]), *rows_of(slanted)], key=lambda row: row[0].box[1]
    )
    runs: list[list[list[Word]]] = []
    for row in rows:
        if not runs or overlap(box_of_words(runs[-1][-1]), box_of_words(row), 1) < -ROW_GAP * row[0].size:
            runs.append([])
        runs[-1].append(row)
    for run in runs:
        split = [at for at, row in enumerate(run) if _count_cells(row) > 1]
        if len(split) >= MIN_ROWS:
            box = box_of_words([word for row in run[split[0] : split[-1] + 1] for word in row])
            yield [
                each for each in candidates if min(overlap(each.box, box, axis) for axis in (0, 1)) > 0.3 * each.size
            ]


def _paragraph_block(words: list[Word], evidence: Evidence, usual_size: float) -> Block:
    is_item = starts_item(words)
    is_bullet = is_item and not key_of(words[0].text)
    text = spelt("", words[is_bullet:], evidence).text
    is_large = min(each.size for each in words) > HEADING_SIZE * usual_size and not words[0].angle
    if is_large and len(words) < 20 and any(map(is_prose, words)):
        return text_block("heading", text, None, "## ")
    return text_block("list" if is_item else "text", text, None, "- " * is_bullet)


def skipped_blocks(paragraphs: Sequence[list[Word]], evidence: Evidence, usual_size: float) -> Iterator[Block]:
    """Yield the blocks for these paragraphs, with boxes in the words' pixels."""
    used: set[Word] = set()
    for words in tables_among(paragraphs):
        if words := [each for each in words if each not in used]:
            used.update(words)
            yield replace(
                table_block(filled_cells([], words, evidence, as_array([]))[0], box_of_words(words)), source="pdf"
            )
    for paragraph in paragraphs:
        if words := [each for each in paragraph if each not in used]:
            yield replace(_paragraph_block(words, evidence, usual_size), box=box_of_words(words), source="pdf")


def may_be_formula(paragraph: Sequence[Word]) -> bool:
    return sum(map(is_prose, paragraph)) < 0.2 * len(paragraph) and any("=" in each.text for each in paragraph)
