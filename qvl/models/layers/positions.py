"""Position arithmetic in plain NumPy: M-RoPE position ids, RoPE tables, and the orders of a picture's patches."""

import numpy as np


def text_positions(start: int, count: int) -> np.ndarray:
    """Return the M-RoPE positions of text tokens, [3, count]. Time, row and column are all the same."""
    return np.arange(start, start + count)[None].repeat(3, 0)


def grid_positions(start: int, rows: int, columns: int, time: int = 0) -> np.ndarray:
    """Return the M-RoPE positions of a grid of tokens in row-major order, [3, rows * columns].

    All have the same time. Time, row and column each count from `start`.
    """
    row, column = np.divmod(np.arange(rows * columns), columns)
    return start + np.stack([np.full_like(row, time), row, column])


def base_frequencies(pairs: int, base: float) -> np.ndarray:
    """Return the unscaled RoPE frequency of each pair, in radians per position (transformers' `inv_freq`)."""
    return base ** (-np.arange(pairs) / pairs)


def rotation_table(positions: np.ndarray, axes: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """Return RoPE's cosines and then its sines, float32 [tokens, 2 * pairs].

    Pair i is rotated by the angle `positions[axes[i]] * frequencies[i]`.
    """
    angles = positions[axes].T.astype(np.float32) * frequencies.astype(np.float32)
    return np.ascontiguousarray(np.concatenate([np.cos(angles), np.sin(angles)], axis=1))


def squares(rows: int, columns: int, side: int) -> np.ndarray:
    """Cut a grid into squares, and return the row-major indices of each square's cells, [squares, side * side].

    The squares, and the cells within each, are in row-major order.
    """
    cells = np.arange(rows * columns).reshape(rows // side, side, columns // side, side)
    return cells.transpose(0, 2, 1, 3).reshape(-1, side * side)


def windows(rows: int, columns: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid's cell indices sorted by attention window, and the number of cells in each window.

    Windows are `side` cells a side. Those at the right and bottom edges may be smaller.
    """
    row, column = np.divmod(np.arange(rows * columns), columns)
    window = row // side * -(-columns // side) + column // side
    return np.argsort(window, kind="stable"), np.bincount(window)


def bilinear_corners(side: int, rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Return how to interpolate a square table to a grid, as PyTorch does with `align_corners=True`.

    For each cell of the grid, these are the row-major indices of four entries and their weights, both [cells, 4].
    """

    def neighbours(count: int) -> tuple[np.ndarray, np.ndarray]:
        coordinates = np.linspace(0, side - 1, count)
        fraction = coordinates % 1
        return np.c_[np.floor(coordinates), np.ceil(coordinates)].astype(np.int64), np.c_[1 - fraction, fraction]

    (y, y_weights), (x, x_weights) = neighbours(rows), neighbours(columns)
    corners = y[:, None, :, None] * side + x[:, None]  # [rows, columns, 2, 2]
    weights = y_weights[:, None, :, None] * x_weights[:, None]
    return corners.reshape(-1, 4), weights.reshape(-1, 4).astype(np.float32)
