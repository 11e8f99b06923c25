"""Arithmetic on boxes. Many boxes are an array of [boxes, left top right bottom]."""

from collections.abc import Iterable, Sequence
from typing import TypeAlias

import numpy as np

Box: TypeAlias = tuple[float, float, float, float]  # left, top, right, bottom
WHOLE: Box = (0, 0, 1, 1)  # a page, in its own fractions


def as_array(boxes: Iterable[Sequence[float]]) -> np.ndarray:
    return np.array([*boxes], float).reshape(-1, 4)


def centres(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def heights(boxes: np.ndarray) -> np.ndarray:
    return boxes[:, 3] - boxes[:, 1]


def widths(boxes: np.ndarray) -> np.ndarray:
    return boxes[:, 2] - boxes[:, 0]


def around(boxes: Iterable[Sequence[float]]) -> Box:
    """Return the smallest box that holds all of these."""
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return float(min(lefts)), float(min(tops)), float(max(rights)), float(max(bottoms))


def grown(box: Sequence[float], by: float) -> Box:
    return box[0] - by, box[1] - by, box[2] + by, box[3] + by


def scaled(box: Sequence[float], size: Sequence[float]) -> Box:
    """Convert a box from fractions of a page to the units of its `size`."""
    return box[0] * size[0], box[1] * size[1], box[2] * size[0], box[3] * size[1]


def in_fractions(box: Sequence[float], size: Sequence[float]) -> Box:
    left, top, right, bottom = (min(max(at / side, 0), 1) for at, side in zip(box, [*size] * 2, strict=True))
    return left, top, right, bottom


def inside(boxes: np.ndarray, box: Sequence[float]) -> np.ndarray:
    """Return for each of `boxes` whether its centre lies in `box`."""
    middle = centres(boxes)
    return np.asarray(((middle >= box[:2]) & (middle <= box[2:])).all(1))


def overlap(one: Sequence[float], other: Sequence[float], axis: int) -> float:
    """Return the length that two boxes share across (axis 0) or down (axis 1). It is negative for a gap."""
    return min(one[axis + 2], other[axis + 2]) - max(one[axis], other[axis])


def unturned(x: float, y: float, degrees: int) -> tuple[float, float]:
    """Return where a point of a page that was turned clockwise lies on the page itself. Both are in fractions."""
    for _ in range(degrees % 360 // 90):
        x, y = y, 1 - x
    return x, y


def unturned_box(box: Sequence[float], degrees: int) -> Box:
    (left, top), (right, bottom) = unturned(box[0], box[1], degrees), unturned(box[2], box[3], degrees)
    return min(left, right), min(top, bottom), max(left, right), max(top, bottom)
