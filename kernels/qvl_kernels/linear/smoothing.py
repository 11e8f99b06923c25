"""Smoothing, as in SmoothQuant: each input column is divided by a scale, and the weights' column is multiplied by it.

The product stays the same. But a channel that is large in most tokens no longer coarsens the rounding of its
neighbours, and the weights that multiply it are rounded more finely. The scales come from the inputs of each call.
"""

import numpy as np

from qvl_kernels.isa import LANES
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.lanes import reduce_all
from qvl_kernels.program import Program, ceil_div
from qvl_kernels.vector import F32, Floats, Rows, constant, first_lanes, loop, select, sqrt

SAMPLE_ROWS = 61  # a prime, so that the sample does not follow one column of a picture's patches
ITEM_COLUMNS = 256  # a multiple of `forms.SPAN`, because packing and unpacking read the scales in whole spans
FLOOR = 0.5  # added to each column's relative magnitude, because the sample may miss a small column's large values
LARGEST = 1e30  # larger magnitudes and NaNs are left out, so that one bad row does not spoil the others


@kernel
def find_column_scales(item: WorkItem, x: Rows, scales: Floats) -> None:
    """Set each scale to the square root of its column's mean magnitude, relative to that of the item's columns."""
    first = item.number * ITEM_COLUMNS
    scales += first
    scales.store(0, constant(F32, 1e-30, ITEM_COLUMNS))
    for sample in loop(0, SAMPLE_ROWS):
        row = x.row((2 * sample + 1) * x.height // (2 * SAMPLE_ROWS)) + first
        for column in loop(0, ITEM_COLUMNS, LANES):
            magnitudes = abs(row.load(column, LANES, first_lanes(x.width - first - column, LANES)))
            magnitudes = select(magnitudes < LARGEST, magnitudes, magnitudes.like(0.0))
            scales.store(column, scales.load(column, LANES) + magnitudes)
    sums = scales.load(0, ITEM_COLUMNS)
    scales.store(0, sqrt(sums * (ITEM_COLUMNS / reduce_all([sums])[0]) + FLOOR))


def column_scales(program: Program, x: np.ndarray) -> np.ndarray:
    """Add the finding of the scales for `x` to the program, and return their buffer: f32, padded to whole items."""
    items = ceil_div(x.shape[1], ITEM_COLUMNS)
    scales = program.bytes(4 * items * ITEM_COLUMNS)
    program.add(find_column_scales(), items, x, scales)
    return scales
