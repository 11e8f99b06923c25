"""Reading a span of input values, and rounding it to int8."""

from typing import NamedTuple

import numpy as np

from qvl_kernels.formats import GROUP, SPAN
from qvl_kernels.functions import round_to_int
from qvl_kernels.isa import ISA, LANES
from qvl_kernels.kernel import Piece
from qvl_kernels.lanes import reduce_each, reduce_groups
from qvl_kernels.vector import F32, I8, I32, Pointer, Value, Variable, constant, loop, maximum, minimum, when


def input_span(piece: Piece, row: Pointer, start: Value, first: Value, end: Value) -> Pointer:
    """256 floats of `row` from `start`. Columns outside first..end read as zero."""
    span = Variable((row + start).address)
    with when((first > start) | (end < start + SPAN)):
        copy = piece.scratch(F32, SPAN)
        for offset in range(0, SPAN, LANES):
            copy.store(offset, constant(F32, 0, LANES))
        for column in loop(first, minimum(end, start + SPAN)):
            copy[column - start] = row[column]
        span.value = copy.address
    return Pointer.at(span.value, F32)


class Quantized(NamedTuple):
    codes: list[Value]  # 16 groups of 16 bytes, within ±127
    scales: Value  # f32, one lane for each group
    sums: Value  # i32, of the codes that share that lane's scale


def quantize(span: Pointer, scale_values: int) -> Quantized:
    """One scale for each `scale_values` values. A NaN or an infinity reaches its scale."""
    groups = [span.load(offset, GROUP) for offset in range(0, SPAN, GROUP)]
    sharing = scale_values // GROUP
    # As integers, magnitudes keep their order and NaN is the greatest.
    largest = reduce_groups(reduce_each([abs(group).view(I32) for group in groups], maximum), sharing, maximum)
    scales = maximum(largest.view(F32) * (1 / 127), 1e-37)
    inverses = 1.0 / scales
    codes = [round_to_int(group * inverses[np.full(GROUP, lane)]) for lane, group in enumerate(groups)]
    return Quantized([group.to(I8) for group in codes], scales, reduce_groups(reduce_each(codes), sharing))


def for_byte_dot(codes: Value, largest_code: int) -> Value:
    """Weight codes as this CPU multiplies them: 8-bit ones are made signed where it needs that."""
    return codes ^ 0x80808080 if largest_code > ISA.largest_code else codes


def zero_for_byte_dot(largest_code: int, zero: int) -> int:
    """The code that stands for zero after `for_byte_dot`."""
    return zero - 128 if largest_code > ISA.largest_code else zero
