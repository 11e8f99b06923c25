"""Smoothing, as in SmoothQuant: each input column is divided by a scale, and the weights' column is multiplied by it.

The product stays the same. But a channel that is large in most tokens no longer coarsens the rounding of its
neighbours, and the weights that multiply it are rounded more finely. The scales come from the inputs of each call.
"""

from collections.abc import Callable

import numpy as np

from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.lanes import reduce_all
from qvl_kernels.program import Program, ceil_div
from qvl_kernels.vector import F32, Floats, Rows, Value, Variable, constant, first_lanes, loop, select, sqrt

SAMPLE_ROWS = 61  # a prime, so that the sample does not follow one column of a picture's patches
ITEM_COLUMNS = 256  # a multiple of `forms.SPAN`, because packing and unpacking read the scales in whole spans
FLOOR = 0.5  # added to each column's relative magnitude, because the sample may miss a small column's large values
LARGEST = 1e30  # larger magnitudes and NaNs are left out, so that one bad row does not spoil the others


def relative_magnitudes(load_row: Callable[[Value], Value], height: Value, columns: int) -> Value:
    """Return each column's mean magnitude over a sample of the rows, where a typical column has 1.

    Every row has the same say, so that one token with massive activations does not set the scales for all.
    """
    total = Variable(constant(F32, 0, columns))
    for sample in loop(0, SAMPLE_ROWS):
        magnitudes = abs(load_row((2 * sample + 1) * height // (2 * SAMPLE_ROWS)))
        magnitudes = select(magnitudes < LARGEST, magnitudes, 0.0)
        total.value += magnitudes * (columns / SAMPLE_ROWS / (reduce_all([magnitudes])[0] + 1 / LARGEST))
    return total.value


@kernel
def find_column_scales(item: WorkItem, x: Rows, scales: Floats) -> None:
    """Set each scale to the square root of its column's magnitude, relative to that of the item's columns."""
    first = item.number * ITEM_COLUMNS
    present = first_lanes(x.width - first, ITEM_COLUMNS)
    magnitudes = relative_magnitudes(lambda row: x.row(row).load(first, ITEM_COLUMNS, present), x.height, ITEM_COLUMNS)
    scales.store(first, sqrt(magnitudes + FLOOR))


def column_scales(program: Program, x: np.ndarray) -> np.ndarray:
    """Add the finding of the scales for `x` to the program, and return their buffer: f32, padded to whole items."""
    items = ceil_div(x.shape[1], ITEM_COLUMNS)
    scales = program.bytes(4 * items * ITEM_COLUMNS)
    program.add(find_column_scales(), items, x, scales)
    return scales
