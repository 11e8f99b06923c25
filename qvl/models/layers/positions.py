"""Positions and orders, as plain NumPy: where tokens and patches stand, and the angles that follow from that."""

import numpy as np


def text_positions(start: int, count: int) -> np.ndarray:
    """[3, count]: time, row and column, which for text are the same."""
    return np.broadcast_to(np.arange(start, start + count), (3, count))


def grid_positions(start: int, rows: int, columns: int, time: int = 0) -> np.ndarray:
    """[3, rows * columns] for a view's tokens, row by row: one time, and a place in the grid."""
    row, column = np.divmod(np.arange(rows * columns), columns)
    return start + np.stack([np.full_like(row, time), row, column])


def base_frequencies(pairs: int, base: float) -> np.ndarray:
    return base ** (-np.arange(pairs) / pairs)


def rotation_table(positions: np.ndarray, axes: np.ndarray, frequencies: np.ndarray) -> np.ndarray:
    """float32 [tokens, 2 * pairs], cosines then sines. Pair i turns by positions[axes[i]] * frequencies[i]."""
    angles = positions[axes].T.astype(np.float32) * frequencies.astype(np.float32)
    return np.ascontiguousarray(np.concatenate([np.cos(angles), np.sin(angles)], axis=1))


def squares(rows: int, columns: int, side: int) -> np.ndarray:
    """[squares, side * side]: the row-major numbers of the cells in each square, squares and cells both row by row."""
    cells = np.arange(rows * columns).reshape(rows // side, side, columns // side, side)
    return cells.transpose(0, 2, 1, 3).reshape(-1, side * side)


def windows(rows: int, columns: int, side: int) -> tuple[np.ndarray, np.ndarray]:
    """A grid's cells in window order, and how many each window has. Those at the right and bottom may be smaller."""
    row, column = np.divmod(np.arange(rows * columns), columns)
    window = row // side * -(-columns // side) + column // side
    return np.argsort(window, kind="stable"), np.bincount(window)


def resampled(table: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """[rows * columns, width] from a grid [side, side, width], bilinearly, with its corners on the new corners."""
    for count in (columns, rows):  # each turn does the second axis, and makes it the first
        places = np.linspace(0, table.shape[1] - 1, count)
        below = np.floor(places).astype(int)
        above = np.ceil(places).astype(int)
        share = (places - below).astype(np.float32)[:, None, None]
        lines = table.swapaxes(0, 1)
        table = lines[below] * (1 - share)
        table += lines[above] * share
    return table.reshape(rows * columns, -1)
