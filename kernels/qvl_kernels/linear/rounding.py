"""The measurements that choose a slice's scale, for the forms that round f32 to narrow numbers.

`columns` points to a slice of a strip, f32 [column][row], and each result has one lane for each row. A NaN or an
infinity among the values always reaches the scale, and so the product.
"""

import functools

from qvl_kernels.functions import round_to_int
from qvl_kernels.isa import LANES
from qvl_kernels.vector import F32, I32, Pointer, Value, Variable, constant, fma, loop, maximum, sqrt

CHAINS = 4  # independent accumulators, which hide the latency of the instructions
TINY = 1e-30  # stands in for the magnitude of a slice of zeros


def magnitudes(values: Value) -> Value:
    """Return the absolute values as integers, which keeps their order and makes a NaN the largest."""
    return abs(values).view(I32)


def largest_magnitude(columns: Pointer, count: int) -> Value:
    """Return the largest absolute value among `count` columns, or `TINY` if that is more."""
    highest = Variable(constant(I32, 0, CHAINS * LANES))
    for offset in loop(0, count * LANES, CHAINS * LANES):
        highest.value = maximum(highest.value, magnitudes(columns.load(offset, CHAINS * LANES)))
    return maximum(functools.reduce(maximum, highest.value.split(LANES)).view(F32), TINY)


def relative_norm(columns: Pointer, count: int, largest: Value) -> Value:
    """Return the L2 norm of `count` columns divided by `largest`. Dividing first keeps the squares from overflowing."""
    shrink = 1.0 / largest
    squares = [Variable(constant(F32, 0, LANES)) for _ in range(CHAINS)]
    for offset in loop(0, count * LANES, CHAINS * LANES):
        for total, column in zip(squares, columns.load(offset, CHAINS * LANES).split(LANES), strict=True):
            total.value = fma(column * shrink, column * shrink, total.value)
    return sqrt(functools.reduce(Value.__add__, [total.value for total in squares]))


def word_of_bytes(columns: list[Value], inverses: list[Value], zero: int) -> Value:
    """Round four columns, each times its inverse scale and plus `zero`, to the four bytes of a word."""
    codes = [round_to_int(column, inverse, zero) for column, inverse in zip(columns, inverses, strict=True)]
    return codes[0] + (codes[1] << 8) + (codes[2] << 16) + (codes[3] << 24)
