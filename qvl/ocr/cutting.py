"""Cuts a region along its gaps into parts that a model can read in one pass. Boxes are in the pixels of a `Sheet`."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from qvl.media.boxes import Box, around, heights, inside
from qvl.ocr.ink import Ink
from qvl.ocr.print_lines import PrintLine

MAX_SIDE = 220  # of a part, in heights of its letters: they then have 9 pixels in a picture of 2,000
GRAINY_SHARE = 0.2  # on a page with more faint ink, that is the paper's grain
MIN_FIGURE = 100  # pixels on each side
GUTTER = 0.5  # the least gap between two columns, in heights of a letter
GUTTER_SHARE = 0.25  # of a region's lines that a gutter must run along
MIN_GUTTER = 12  # heights of a letter; spaces between words line up by chance for a few lines
COLUMN_WIDTH = 14  # the least, in heights of a letter, of the text on each side; a table is not cut between its columns
MIN_COLUMN_LETTERS = 80


def _covered(boxes: np.ndarray, box: Box, axis: int) -> np.ndarray:
    """Return for each pixel along one side of `box` how many of `boxes` lie across it."""
    length = int(box[axis + 2] - box[axis]) + 1
    starts, ends = (boxes[:, axis::2] - box[axis]).astype(int).clip(0, length).T
    return np.cumsum(np.bincount(starts, minlength=length + 1) - np.bincount(ends, minlength=length + 1))[:length]


def _is_running_text(letters: np.ndarray, height: float, side: int) -> bool:
    """Return whether letters are a wide column at their left (side 0) or right (-1), as those of a table are not."""
    if len(letters) < MIN_COLUMN_LETTERS:
        return False
    width = int(COLUMN_WIDTH * height)
    covered = ndimage.maximum_filter1d(_covered(letters, around(letters.tolist()), 0)[:-1], int(height / 2) + 1)
    inwards = covered[::-1] if side else covered
    inwards = inwards[np.argmax(inwards >= 0.5 * np.percentile(covered, 90)) :]  # past a ragged edge
    return len(inwards) >= width and bool(inwards[:width].min() > 0.2 * np.percentile(covered, 90))


def _columns(box: Box, letters: np.ndarray, height: float, ink: np.ndarray) -> list[Box]:
    """Return the parts above, beside and below the longest gutter between two columns of text, if there is one."""
    left, top, right, bottom = around(letters.tolist())
    best = max(GUTTER_SHARE * np.count_nonzero(_covered(letters, box, 1)), MIN_GUTTER * height), 0.0, 0.0, 0.0
    reach = COLUMN_WIDTH * height
    # A space in a headline is wider than a narrow gutter.
    clearance = np.where(heights(letters) > 1.3 * height, 0.6 * heights(letters), GUTTER * height / 2)
    for x in np.arange(left + reach, right - reach, height / 4).tolist():
        across = letters[(letters[:, 0] < x + clearance) & (letters[:, 2] > x - clearance)]
        across = across[np.argsort(across[:, 1])]
        starts, ends = np.append(top, np.maximum.accumulate(across[:, 3])), np.append(across[:, 1], bottom)
        for start, end in np.stack([starts, ends], 1)[ends - starts > best[0] + height].tolist():
            rows = ink[int(start) : int(end)]  # faint print has letters that are no marks
            if rows[:, int(x) - 1 : int(x) + 2].mean() > 0.5 * rows[:, int(x - reach) : int(x + reach)].mean():
                continue
            before, after = (letters[inside(letters, each)] for each in ((left, start, x, end), (x, start, right, end)))
            # Only the height counts at which there is text on both sides.
            length = np.count_nonzero(_covered(before, box, 1) * _covered(after, box, 1))
            if (
                length > best[0] + height
                and _is_running_text(before, height, -1)
                and _is_running_text(after, height, 0)
            ):
                best = float(length), x, start, end
    _, x, start, end = best
    if not x:
        return []
    crossings = ndimage.maximum_filter1d(_covered(letters, box, 1), 1 + 2 * int(height / 5))

    def clearest(y: float, inwards: int) -> float:
        """Move a cut to a gap between lines. If there is none, a speck has ended the gutter, and it goes on."""
        steps = int(y - box[1]) + inwards * np.append(np.arange(int(3 * height)), -np.arange(len(crossings)))
        steps = steps[(steps >= 0) & (steps < len(crossings))]
        clear = steps[crossings[steps] == 0]
        return box[1] + float(clear[0]) if clear.size else box[2 - inwards]

    start, end = clearest(start, 1) if start > top else box[1], clearest(end, -1) if end < bottom else box[3]
    return [
        (box[0], box[1], box[2], start),
        (box[0], start, x, end),
        (x, start, box[2], end),
        (box[0], end, box[2], box[3]),
    ]


def _halves(box: Box, letters: np.ndarray, height: float, axis: int, ink: np.ndarray) -> list[Box]:
    """Cut at the clearest gap around the middle of the letters. Other `ink`, such as a figure, is avoided."""
    left, top, right, bottom = (max(0, int(each)) for each in box)
    crossings = _covered(letters, box, axis)
    inked = ink[top:bottom, left:right].mean(axis)
    cost = crossings + np.pad(inked, (0, len(crossings)))[: len(crossings)]
    # A narrow window finds a gap, and the wider ones prefer a wide gap.
    cost = np.sum([ndimage.uniform_filter1d(cost, max(1, int(each * height))) / each**3 for each in (0.3, 2, 6)], 0)
    first, last = (
        (np.percentile(letters[:, axis::2].mean(1), (25, 75)) - box[axis]).astype(int).clip(0, len(crossings) - 1)
    )
    at = box[axis] + float(first + np.argmin(cost[first : last + 1]))
    if crossings[int(at - box[axis])] > 0.5 * crossings.max() and axis:
        return []  # it is a single line
    return (
        [(box[0], box[1], box[2], at), (box[0], at, box[2], box[3])]
        if axis
        else [(box[0], box[1], at, box[3]), (at, box[1], box[2], box[3])]
    )


def parts_of(box: Box, lines: Sequence[PrintLine], max_letters: float, page: Ink) -> list[Box]:
    """Return a box in parts, in the order of reading. Each has at most `max_letters`, unless it cannot be cut."""
    ink = page.faint_mask if page.faint_mask.mean() < GRAINY_SHARE else page.mask
    all_letters = np.vstack([np.empty((0, 4)), *(each.letters for each in lines)])

    def cut(box: Box) -> list[Box]:
        letters = all_letters[inside(all_letters, box)]
        if not len(letters):  # it may hold a figure
            left, top, right, bottom = map(int, box)
            return (
                [box]
                if min(right - left, bottom - top) > MIN_FIGURE and ink[top:bottom, left:right].mean() > 0.05
                else []
            )
        height = float(np.median(heights(letters)))
        extent = around(letters.tolist())
        is_wide, is_long = (extent[axis + 2] - extent[axis] > MAX_SIDE * height for axis in (0, 1))
        if len(letters) <= max_letters and not is_wide and not is_long:
            return [box]
        parts = _columns(box, letters, height, ink)
        if not parts and (is_long or len(letters) > max_letters):
            parts = _halves(box, letters, height, 1, ink)
        parts = parts or (_halves(box, letters, height, 0, ink) if is_wide else [])
        if max((inside(letters, each).sum() for each in parts), default=len(letters)) == len(letters):
            return [box]
        return [part for each in parts for part in cut(each)]

    return cut(box) or [box]
