"""For quantizing: the scale, and the minimum, with which integer codes come closest to a run of values.

Each candidate spacing fixes the codes. Weighted least squares then gives the best line through them, and the best
candidate wins. The candidates and the weights are llama.cpp's, so that files come out as good as its own.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qvl_kernels.formats import QuantBlock, QuantFormat
from qvl_kernels.functions import round_to_int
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

PIECE_RUNS = 256
_STRETCHES = {15: range(-10, 11), 31: range(-5, 11), 63: range(-9, 10)}  # by largest code, in tenths of a code


def _zeros() -> Variable:
    return Variable(constant(F32, 0, LANES))


def _ratio(above: Value | float, below: Value) -> Value:
    """Zero where there is nothing to divide by."""
    return select(abs(below) > 1e-30, above / below, 0.0)


class _Sums(NamedTuple):
    """Each is weighted."""

    codes: Value
    squared_codes: Value
    products: Value  # of codes and values


class _Runs:
    """One run to a lane."""

    def __init__(self, rows: list[Pointer], format: QuantFormat) -> None:
        self.format = format
        size = format.run_values * LANES
        self.values = local(F32, size)
        self.weights = local(F32, size)
        low = _zeros()
        high = Variable(constant(F32, -np.inf, LANES))
        squares = _zeros()
        for number, word in enumerate(QuantBlock(rows, index(0)).words(0, format.run_values)):
            self.values.store(number * LANES, word.view(F32))
        for _, value in self._each():
            low.value = minimum(low.value, value)
            high.value = maximum(high.value, value)
            squares.value = fma(value, value, squares.value)
        self.lowest = low.value
        self.highest = high.value
        typical = sqrt(squares.value / format.run_values)

        mass = _zeros()
        moment = _zeros()
        for offset, value in self._each():  # large values matter more
            weight = typical + abs(value) if format.has_minimums else value * value
            self.weights.store(offset, weight)
            mass.value = mass.value + weight
            moment.value = fma(weight, value, moment.value)
        self.mass = mass.value
        self.moment = moment.value

    def _each(self) -> Iterator[tuple[Value, Value]]:
        return ((offset, self.values.load(offset, LANES)) for offset in loop(0, self.format.run_values * LANES, LANES))

    def stretches(self) -> Iterator[Value]:
        tenths = _STRETCHES[self.format.largest_code]
        return (((each + tenths.start).to(F32) * 0.1).splat(LANES) for each in loop(0, len(tenths)))

    def sums(self, density: Value, least: Value) -> _Sums:
        """For the codes that `density` to a unit gives, counted from `least`."""
        sums = [_zeros() for _ in range(3)]
        zero = self.format.zero
        for offset, value in self._each():
            code = minimum(maximum((value - least) * density, -zero), self.format.largest_code - zero)
            code = round_to_int(code).to(F32)
            weighted = self.weights.load(offset, LANES) * code
            for total, factor in zip(sums, (code.like(1.0), code, value), strict=True):
                total.value = fma(weighted, factor, total.value)
        return _Sums(*(total.value for total in sums))

    def error(self, sums: _Sums, scale: Value, least: Value) -> Value:
        """The weighted squared error, but for a constant."""
        return scale * (scale * sums.squared_codes + 2.0 * (least * sums.codes - sums.products)) + least * (
            least * self.mass - 2.0 * self.moment
        )

    def best_line(self, sums: _Sums) -> tuple[Value, Value]:
        """Blocks store no minimum above zero."""
        through_zero = _ratio(sums.products, sums.squared_codes)
        if not self.format.has_minimums:
            return through_zero, through_zero.like(0.0)
        determinant = self.mass * sums.squared_codes - sums.codes * sums.codes
        scale = _ratio(self.mass * sums.products - self.moment * sums.codes, determinant)
        least = _ratio(sums.squared_codes * self.moment - sums.codes * sums.products, determinant)
        return select(least < 0.0, scale, through_zero), minimum(least, 0.0)

    def fit(self) -> tuple[Value, Value]:
        if self.format.has_minimums:  # the codes span the run
            top = self.highest
            reach = self.format.largest_code
            least = Variable(self.lowest)
        else:  # the lowest code, which has no opposite, goes to the largest magnitude
            top = select(self.highest > -self.lowest, self.highest, self.lowest)
            reach = -self.format.zero
            least = _zeros()
        scale = Variable((top - least.value) / reach)
        lowest_error = Variable(self.error(self.sums(_ratio(1.0, scale.value), least.value), scale.value, least.value))
        for stretch in self.stretches():
            sums = self.sums(_ratio(stretch + reach, top - least.value), least.value)
            line = self.best_line(sums)
            error = self.error(sums, *line)
            better = error < lowest_error.value
            for best, candidate in zip((scale, least, lowest_error), (*line, error), strict=True):
                best.value = select(better, candidate, best.value)
        return scale.value, least.value


@kernel
def fit(piece: WorkItem, runs: Rows, lines: Rows, *, format: QuantFormat) -> None:
    for first in loop(piece.number * PIECE_RUNS, minimum((piece.number + 1) * PIECE_RUNS, runs.height), LANES):
        rows = [runs.row(minimum(first + lane, runs.height - 1)) for lane in range(LANES)]
        for number, result in enumerate(_Runs(rows, format).fit()):
            lines.row(number).store(first, result)


def fit_runs(program: Program, runs: np.ndarray, format: QuantFormat) -> np.ndarray:
    """[2, runs]: the scale and the minimum for each row of float32 [runs, the format's run of values]."""
    if runs.shape[1] != format.run_values:
        raise ValueError(f"{runs.shape} are no runs of {format}")
    pieces = ceil_div(len(runs), PIECE_RUNS)
    lines = program.rows(2, pieces * PIECE_RUNS)
    program.add(fit(format=format), pieces, runs, lines)
    return lines[:, : len(runs)]
