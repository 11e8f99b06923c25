"""Which words of a text layer stand on one line. Their boxes and sizes must be in one unit, such as pixels."""

from collections.abc import Sequence

from qvl.media.boxes import overlap
from qvl.media.pdf_words import Word


def axis_of(word: Word) -> int:
    """Return the axis along which a word's line runs: 0 across, or 1 down."""
    return int(45 < word.angle % 180 < 135)


def gap_between(one: Word, other: Word) -> float | None:
    """Return the gap between two words in sizes of their type, or None if they are not on one line."""
    axis = axis_of(one)
    thinner = min(each.box[3 - axis] - each.box[1 - axis] for each in (one, other))
    if abs(one.angle - other.angle) > 2 or overlap(one.box, other.box, 1 - axis) < 0.45 * thinner:
        return None
    return -overlap(one.box, other.box, axis) / max(one.size, other.size)


def lines_in(words: Sequence[Word], max_gap: float) -> list[list[int]]:
    """Split words, in their order, at each end of a line and each wider gap. Return their places."""
    lines: list[list[int]] = []
    for at, word in enumerate(words):
        gap = gap_between(words[at - 1], word) if at else None
        if gap is None or gap > max_gap:
            lines.append([])
        lines[-1].append(at)
    return lines
