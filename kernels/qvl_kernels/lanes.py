"""Cross-lane operations on vectors: horizontal reductions and transposes."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from qvl_kernels.vector import Value, shuffle

Combine: TypeAlias = Callable[[Value, Value], Value]


def reduce(values: Value, combine: Combine = Value.__add__) -> Value:
    """Reduce all lanes to one scalar, by default their sum."""
    while values.lanes > 1:
        values = combine(*values.split(values.lanes // 2))
    return values[0]


def _exchange(first: Value, second: Value, distance: int) -> tuple[Value, Value]:
    """Do one butterfly step of a transpose.

    In groups of `distance` lanes, the odd groups of `first` are swapped with the even groups of `second`.
    """
    lane = np.arange(first.lanes)
    low = np.where(lane & distance, first.lanes + lane - distance, lane)
    return shuffle(first, second, low), shuffle(first, second, low + distance)


def _interleave(first: Value, second: Value, run: int) -> list[Value]:
    """Interleave two vectors within each four lanes, taking `run` lanes from each in turn.

    The first result is made of the lower two lanes of every four, and the second of the upper two.
    """
    low = np.array([0, first.lanes, 1, first.lanes + 1] if run == 1 else [0, 1, first.lanes, first.lanes + 1])
    low = (np.arange(0, first.lanes, 4)[:, None] + low).ravel()
    return [shuffle(first, second, low), shuffle(first, second, low + 2)]


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transpose N vectors of N lanes. Wider vectors are transposed as N x N squares that lie side by side."""
    result = list(rows)
    distance = 1
    if len(rows) >= 4:  # transpose 4 x 4 squares first, with shuffles that every instruction set has
        for at in range(0, len(rows), 4):
            upper, lower = (_interleave(rows[row], rows[row + 1], run=1) for row in (at, at + 2))
            result[at : at + 4] = _interleave(upper[0], lower[0], run=2) + _interleave(upper[1], lower[1], run=2)
        distance = 4
    while distance < len(rows):
        for row in range(len(rows)):
            if not row & distance:
                result[row], result[row + distance] = _exchange(result[row], result[row + distance], distance)
        distance *= 2
    return result


def reduce_each(rows: Sequence[Value], combine: Combine = Value.__add__) -> Value:
    """Reduce N vectors of N lanes to one vector, whose lane i is the reduction of vector i."""
    distance = 1
    while len(rows) > 1:
        rows = [
            combine(*_exchange(first, second, distance)) for first, second in zip(rows[::2], rows[1::2], strict=True)
        ]
        distance *= 2
    return rows[0]


def reduce_all(rows: Sequence[Value], combine: Combine = Value.__add__) -> Value:
    """Reduce N vectors to one of N lanes, like `reduce_each`. Their lanes may be any multiple of N, a power of two."""
    folded = []
    for row in rows:
        width = min(row.lanes & -row.lanes, max(16, len(rows)))
        row = functools.reduce(combine, row.split(width))
        while row.lanes > len(rows):
            row = combine(*row.split(row.lanes // 2))
        folded.append(row)
    return reduce_each(folded, combine)
