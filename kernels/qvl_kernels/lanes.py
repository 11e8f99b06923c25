"""Moving values between lanes: reductions and transposes."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from qvl_kernels.vector import Value, shuffle

Combine: TypeAlias = Callable[[Value, Value], Value]


def reduce(values: Value, combine: Combine = Value.__add__) -> Value:
    """All lanes as one scalar."""
    while values.lanes > 1:
        values = combine(*values.split(values.lanes // 2))
    return values[0]


def reduce_groups(values: Value, group: int, combine: Combine = Value.__add__) -> Value:
    """Every lane becomes the reduction of its `group` neighbours."""
    for step in range(group.bit_length() - 1):
        values = combine(values, values[np.arange(values.lanes) ^ 1 << step])
    return values


def _exchange(first: Value, second: Value, distance: int) -> tuple[Value, Value]:
    """One butterfly of a transpose: `first` gives its odd runs of `distance` lanes for the even runs of `second`."""
    lane = np.arange(first.lanes)
    low = np.where(lane & distance, first.lanes + lane - distance, lane)
    return shuffle(first, second, low), shuffle(first, second, low + distance)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """N vectors of N lanes. Wider ones are transposed in squares of N, side by side."""
    result = list(rows)
    for step in range(len(rows).bit_length() - 1):
        distance = 1 << step
        for row in range(len(rows)):
            if not row & distance:
                result[row], result[row + distance] = _exchange(result[row], result[row + distance], distance)
    return result


def reduce_each(rows: Sequence[Value], combine: Combine = Value.__add__) -> Value:
    """N vectors of N lanes to one vector, whose lane i is the reduction of vector i."""
    distance = 1
    while len(rows) > 1:
        rows = [
            combine(*_exchange(first, second, distance)) for first, second in zip(rows[::2], rows[1::2], strict=True)
        ]
        distance *= 2
    return rows[0]
