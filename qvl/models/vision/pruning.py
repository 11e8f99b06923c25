"""Patch pruning: leaving out the parts of a picture that repeat their neighbours, such as blank paper.

This is the 2-D predictive selection of PixelPrune (arXiv 2604.00886). A cell is the square of pixels of one token.
"""

import threading
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
from PIL import Image

MAX_REMEMBERED = 1024  # pictures; an A4 page's cells take up to 16 KB


@dataclass(frozen=True)
class PrunedPicture:
    """A picture of which only some tokens are encoded."""

    pixels: Image.Image
    kept: np.ndarray  # their row-major indices, in rising order


def unpredicted_cells(pixels: Image.Image, side: int, tolerance: int) -> np.ndarray:
    """Return the row-major indices of the cells, `side` pixels a side, that their neighbours do not predict.

    A cell is predicted by the one on its left, or by the one above it where the neighbours show a vertical edge, as in
    JPEG-LS. Two cells match if no colour of any pixel differs by more than `tolerance`. A dropped cell is replaced by
    the kept cell that predicted it, so that differences cannot add up along a gradient.
    """
    rows, columns = pixels.height // side, pixels.width // side
    cells = np.asarray(pixels).reshape(rows, side, columns, -1).swapaxes(1, 2).reshape(rows * columns, -1)
    cells = cells.astype(np.int16)

    def match(first: int, second: int) -> bool:
        return first == second or np.abs(cells[first] - cells[second]).max() <= tolerance

    source = list(range(len(cells)))  # for each cell, the kept cell that stands for it
    for cell in range(1, len(cells)):
        row, column = divmod(cell, columns)
        predicted = source[cell - 1 if column else cell - columns]
        if row and column:
            above, corner = source[cell - columns], source[cell - columns - 1]
            if match(corner, predicted) and not match(corner, above):  # a vertical edge runs along the cell's left
                predicted = above
        if match(cell, predicted):
            source[cell] = predicted
    return np.unique(source)


class KeptCells:
    """The `unpredicted_cells` of recent pictures, so that a chat does not decode its earlier pictures at each turn."""

    def __init__(self) -> None:
        self._found: dict[Hashable, np.ndarray] = {}
        self._lock = threading.Lock()  # one picture is decoded at a time, because a large one takes hundreds of MB

    def find(self, picture: Hashable, pixels: Callable[[], Image.Image], side: int, tolerance: int) -> np.ndarray:
        """Return the cells of the picture that `picture` identifies. `pixels` is called only if they are not known."""
        key = picture, side, tolerance
        with self._lock:
            if key not in self._found:
                if len(self._found) == MAX_REMEMBERED:
                    del self._found[next(iter(self._found))]
                self._found[key] = unpredicted_cells(pixels(), side, tolerance)
            return self._found[key]
