"""The int16 form, for CPUs that multiply 16-bit integers faster than floats, and for codes too wide for their bytes.

Weights and inputs have one scale to a slice, a power of two, stored after the slice's steps. The scale is chosen so
that the L2 norm of the slice's codes is at most `MAX_NORM`. Then no dot product overflows int32 (Cauchy-Schwarz), yet a
typical code has 12 bits where bf16 has 8, and a lone outlier has 15.
"""

from collections.abc import Callable
from dataclasses import dataclass

from qvl_kernels.formats import Format
from qvl_kernels.functions import round_to_int
from qvl_kernels.isa import ISA, LANES
from qvl_kernels.lanes import Combine, reduce_groups
from qvl_kernels.linear.forms import SPAN, MatmulForm, Totals, write_columns
from qvl_kernels.operands import Operands
from qvl_kernels.vector import (
    F32,
    I16,
    I32,
    Index,
    Pointer,
    Value,
    Variable,
    constant,
    fma,
    join,
    keep_order,
    local,
    loop,
    maximum,
    minimum,
    sqrt,
    when,
)

MAX_NORM = 46300  # the limit of a slice's L2 norm: with what rounding may add, its square stays under 2^31


@dataclass(frozen=True)
class ShortForm(MatmulForm):
    """The int16 form, for GEMM only. Each word holds the codes of two neighbouring columns."""

    tile = ISA.float_tile
    extra_words = 1

    slice_values: int = 128
    steps: int = 64

    def __str__(self) -> str:
        return "int16"

    def pack(self, span: Pointer, slices: Pointer, token: Value, tokens: Value) -> None:
        for start in loop(0, SPAN, self.slice_values):
            scale = _scale(
                span + start, self.slice_values // LANES, lambda lanes, combine: reduce_groups(lanes, LANES, combine)
            )
            target = slices + tokens * self.words(start)
            inverse = 1.0 / scale
            for offset in range(0, self.slice_values, LANES):
                codes = round_to_int((span + start).load(offset, LANES) * inverse)
                (target + token * self.steps).store(offset // 2, codes.to(I16))
            target[self.steps * tokens + token] = scale[0]

    def unpack(self, format: Format, rows: list[Pointer], start: Value, end: Value, strip: Pointer) -> None:
        height = self.tile[0] * LANES
        span = local(F32, SPAN * LANES)  # the dequantized weights, [column][row]
        for first in loop(start, end, SPAN):
            with when(first + SPAN > end):
                for offset in loop(0, SPAN * LANES, LANES):
                    span.store(offset, constant(F32, 0, LANES))
            write_columns(format, Operands.F32, rows, first, minimum(first + SPAN, end), span, LANES)
            for offset in loop(0, SPAN, self.slice_values):
                self._quantize_slice(span + offset * LANES, strip + self.words(first - start + offset) * height)

    def _quantize_slice(self, columns: Pointer, target: Pointer) -> None:
        """Quantize one slice of a strip from f32 [column][row] to int16 pairs, followed by each row's scale."""
        height = self.tile[0] * LANES
        scales = _scale(columns, self.slice_values, lambda lanes, _: lanes)
        inverses = 1.0 / scales
        for step in loop(0, self.steps):
            even, odd = (
                round_to_int(each * inverses) for each in columns.load(2 * step * LANES, 2 * LANES).split(LANES)
            )
            target.store(step * height, even & 0xFFFF | odd << 16)
        target.store(self.steps * height, scales)

    def multiply(self, totals: Totals, panel_slice: Pointer, tile_slice: Pointer) -> None:
        height = self.tile[0] * LANES
        tokens = len(totals)

        def words(step: Index) -> list[Value]:
            return (panel_slice + step * height).load(0, height).split(LANES)

        sums = [[Variable(constant(I32, 0, LANES)) for _ in row] for row in totals]
        for step in loop(0, self.steps):
            columns = words(step)
            for token, token_sums in enumerate(sums):
                splat = (tile_slice.view(I32) + step)[token * self.steps].splat(LANES)
                for running, column in zip(token_sums, columns, strict=True):
                    running.value = ISA.dot_shorts(running.value, column.view(I32), splat)
                keep_order()
        for token in range(tokens):
            input_scale = tile_slice[self.steps * tokens + token]
            for total, running, scales in zip(totals[token], sums[token], words(self.steps), strict=True):
                total.value = fma(running.value.to(F32), scales * input_scale, total.value)


def _scale(columns: Pointer, count: int, reduce_lanes: Callable[[Value, Combine], Value]) -> Value:
    """Return the smallest power-of-two scale that keeps the codes of `count` vectors within `MAX_NORM` and int16.

    `reduce_lanes` either combines the lanes, for one token's inputs, or leaves them apart, for a strip's rows. A NaN or
    an infinity among the values makes the scale one too.
    """
    chains = 2 * LANES  # two independent vectors of accumulators hide the latency
    highest = Variable(constant(I32, 0, chains))
    squares = Variable(constant(F32, 0, chains))
    for offset in loop(0, count * LANES, chains):
        highest.value = maximum(highest.value, abs(columns.load(offset, chains)).view(I32))
    largest = maximum(reduce_lanes(maximum(*highest.value.split(LANES)), maximum).view(F32), 1e-30)
    shrink = join([1.0 / largest] * 2)
    for offset in loop(0, count * LANES, chains):
        shrunk = columns.load(offset, chains) * shrink  # so that no square overflows
        squares.value = fma(shrunk, shrunk, squares.value)
    norm = sqrt(reduce_lanes(Value.__add__(*squares.value.split(LANES)), Value.__add__))
    min_scale = largest * maximum(norm * (1 / MAX_NORM), 1 / 32767)
    return fma(min_scale, 0.0, (min_scale.view(I32) + 0x7FFFFF & 0x7F800000).view(F32))  # rounded up to a power of two
