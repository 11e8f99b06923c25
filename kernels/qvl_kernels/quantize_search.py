"""The search, when quantizing, for the scale and minimum with which integer codes best approximate a sub-block.

Each candidate spacing of the codes fixes which code every value gets. Weighted least squares then gives the best line
(value = scale * code + minimum) through them, and the candidate with the lowest error wins. The candidates and the
weights are llama.cpp's, so that files come out as good as its own.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qvl_kernels.formats import QuantBlock, QuantFormat
from qvl_kernels.functions import ratio, round_to_int
from qvl_kernels.isa import LANES
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.program import Program, ceil_div
from qvl_kernels.vector import (
    F32,
    Pointer,
    Rows,
    Value,
    Variable,
    constant,
    fma,
    index,
    local,
    loop,
    maximum,
    minimum,
    select,
    sqrt,
)

ITEM_SUB_BLOCKS = 256  # sub-blocks in one work item
# The candidates for each largest code: what to add to the range of codes, in tenths of a code.
_STRETCHES = {15: range(-10, 11), 31: range(-5, 11), 63: range(-9, 10)}


def _zeros() -> Variable:
    return Variable(constant(F32, 0, LANES))


class _Sums(NamedTuple):
    """The weighted sums over a sub-block's codes that the least-squares fit needs."""

    codes: Value
    squared_codes: Value
    products: Value  # of each code with its value


class _SubBlockSearch:
    """The search on `LANES` sub-blocks at once, one in each vector lane."""

    def __init__(self, rows: list[Pointer], format: QuantFormat) -> None:
        self.format = format
        size = format.sub_block_values * LANES
        self.values = local(F32, size)
        self.weights = local(F32, size)
        low = _zeros()
        high = Variable(constant(F32, -np.inf, LANES))
        squares = _zeros()
        for number, word in enumerate(QuantBlock(rows, index(0)).words(0, format.sub_block_values)):
            self.values.store(number * LANES, word.view(F32))
        for _, value in self._loop_values():
            low.value = minimum(low.value, value)
            high.value = maximum(high.value, value)
            squares.value = fma(value, value, squares.value)
        self.lowest = low.value
        self.highest = high.value
        rms = sqrt(squares.value / format.sub_block_values)

        weight_sum = _zeros()
        weighted_value_sum = _zeros()
        for offset, value in self._loop_values():  # the error in a large value counts for more
            weight = rms + abs(value) if format.has_minimums else value * value
            self.weights.store(offset, weight)
            weight_sum.value = weight_sum.value + weight
            weighted_value_sum.value = fma(weight, value, weighted_value_sum.value)
        self.weight_sum = weight_sum.value
        self.weighted_value_sum = weighted_value_sum.value

    def _loop_values(self) -> Iterator[tuple[Value, Value]]:
        """Emit a loop over the sub-blocks' values, yielding (offset, value)."""
        return (
            (offset, self.values.load(offset, LANES)) for offset in loop(0, self.format.sub_block_values * LANES, LANES)
        )

    def stretches(self) -> Iterator[Value]:
        """Emit a loop over the candidates, yielding how much each adds to the range of codes that the values span."""
        tenths = _STRETCHES[self.format.largest_code]
        return (((number + tenths.start).to(F32) * 0.1).splat(LANES) for number in loop(0, len(tenths)))

    def sums(self, inverse_scale: Value, least: Value) -> _Sums:
        """Quantize each value as (value - least) * inverse_scale, rounded and clamped, and return the codes' sums."""
        sums = [_zeros() for _ in range(3)]
        zero = self.format.zero
        for offset, value in self._loop_values():
            code = minimum(maximum((value - least) * inverse_scale, -zero), self.format.largest_code - zero)
            code = round_to_int(code).to(F32)
            weighted = self.weights.load(offset, LANES) * code
            for total, factor in zip(sums, (code.like(1.0), code, value), strict=True):
                total.value = fma(weighted, factor, total.value)
        return _Sums(*(total.value for total in sums))

    def error(self, sums: _Sums, scale: Value, least: Value) -> Value:
        """Return the weighted squared error of a scale and a minimum, without a term that all candidates share."""
        return scale * (scale * sums.squared_codes + 2.0 * (least * sums.codes - sums.products)) + least * (
            least * self.weight_sum - 2.0 * self.weighted_value_sum
        )

    def best_line(self, sums: _Sums) -> tuple[Value, Value]:
        """Return the least-squares (scale, minimum).

        The minimum is at most zero, since blocks store none above that.
        """
        through_zero = ratio(sums.products, sums.squared_codes)
        if not self.format.has_minimums:
            return through_zero, through_zero.like(0.0)
        determinant = self.weight_sum * sums.squared_codes - sums.codes * sums.codes
        scale = ratio(self.weight_sum * sums.products - self.weighted_value_sum * sums.codes, determinant)
        least = ratio(sums.squared_codes * self.weighted_value_sum - sums.codes * sums.products, determinant)
        return select(least < 0.0, scale, through_zero), minimum(least, 0.0)

    def fit(self) -> tuple[Value, Value]:
        """Return the (scale, minimum) of the candidate with the lowest error."""
        if self.format.has_minimums:  # the codes span the sub-block's range of values
            top = self.highest
            code_range = self.format.largest_code
            least = Variable(self.lowest)
        else:  # the most negative code, which has no positive counterpart, goes to the value of largest magnitude
            top = select(self.highest > -self.lowest, self.highest, self.lowest)
            code_range = -self.format.zero
            least = _zeros()
        scale = Variable((top - least.value) / code_range)
        lowest_error = Variable(self.error(self.sums(ratio(1.0, scale.value), least.value), scale.value, least.value))
        for stretch in self.stretches():
            sums = self.sums(ratio(stretch + code_range, top - least.value), least.value)
            line = self.best_line(sums)
            error = self.error(sums, *line)
            better = error < lowest_error.value
            for best, candidate in zip((scale, least, lowest_error), (*line, error), strict=True):
                best.value = select(better, candidate, best.value)
        return scale.value, least.value


@kernel
def fit(item: WorkItem, sub_blocks: Rows, lines: Rows, *, format: QuantFormat) -> None:
    """Write the best scale for each row of `sub_blocks` to row 0 of `lines`, and the best minimum to row 1."""
    for first in loop(
        item.number * ITEM_SUB_BLOCKS, minimum((item.number + 1) * ITEM_SUB_BLOCKS, sub_blocks.height), LANES
    ):
        rows = [sub_blocks.row(minimum(first + lane, sub_blocks.height - 1)) for lane in range(LANES)]
        for number, result in enumerate(_SubBlockSearch(rows, format).fit()):
            lines.row(number).store(first, result)


def fit_sub_blocks(program: Program, sub_blocks: np.ndarray, format: QuantFormat) -> np.ndarray:
    """Return [2, sub-blocks]: the best scale and minimum for each row of `sub_blocks`.

    `sub_blocks` is float32 [sub-blocks, `format.sub_block_values`].
    """
    if sub_blocks.shape[1] != format.sub_block_values:
        raise ValueError(
            f"each row of {sub_blocks.shape} must be one sub-block of {format}: {format.sub_block_values} values"
        )
    items = ceil_div(len(sub_blocks), ITEM_SUB_BLOCKS)
    lines = program.rows(2, items * ITEM_SUB_BLOCKS)
    program.add(fit(format=format), items, sub_blocks, lines)
    return lines[:, : len(sub_blocks)]
