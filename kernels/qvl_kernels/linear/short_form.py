"""The int16 form: for CPUs that multiply 16-bit integers faster than floats, and for codes too wide for their bytes.

Both sides have one scale to a slice, a power of two, stored after its steps. The scale is chosen so that the slice's
codes, as a vector, are no longer than `LONGEST`. Then no dot product overflows (Cauchy-Schwarz), yet a typical code has
12 bits where bf16 has 8, and a lone outlier has 15.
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

LONGEST = 46300  # with what rounding may add, its square stays under 2^31


@dataclass(frozen=True)
class ShortForm(MatmulForm):
    tile = ISA.float_tile
    extra_words = 1

    slice_values: int = 128
    steps: int = 64

    def __str__(self) -> str:
        return "int16"

    def pack(self, span: Pointer, slices: Pointer, token: Value, tokens: Value) -> None:
        for start in loop(0, SPAN, self.slice_values):
            scale = _scale(
                span + start, self.slice_values // LANES, lambda lanes, how: reduce_groups(lanes, LANES, how)
            )
            target = slices + tokens * self.words(start)
            inverse = 1.0 / scale
            for offset in range(0, self.slice_values, LANES):
                codes = round_to_int((span + start).load(offset, LANES) * inverse)
                (target + token * self.steps).store(offset // 2, codes.to(I16))
            target[self.steps * tokens + token] = scale[0]

    def unpack(self, format: Format, rows: list[Pointer], start: Value, end: Value, strip: Pointer) -> None:
        # [column][row]
        height = self.tile[0] * LANES
        span = local(F32, SPAN * LANES)
        for first in loop(start, end, SPAN):
            with when(first + SPAN > end):
                for offset in loop(0, SPAN * LANES, LANES):
                    span.store(offset, constant(F32, 0, LANES))
            write_columns(format, Operands.F32, rows, first, minimum(first + SPAN, end), span, LANES)
            for offset in loop(0, SPAN, self.slice_values):
                self._round_slice(span + offset * LANES, strip + self.words(first - start + offset) * height)

    def _round_slice(self, columns: Pointer, target: Pointer) -> None:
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


def _scale(columns: Pointer, count: int, across: Callable[[Value, Combine], Value]) -> Value:
    """For `count` vectors, of which `across` may join the lanes. A NaN or an infinity makes the scale one too."""
    chains = 2 * LANES  # two side by side hide the latency
    highest = Variable(constant(I32, 0, chains))
    squares = Variable(constant(F32, 0, chains))
    for offset in loop(0, count * LANES, chains):
        highest.value = maximum(highest.value, abs(columns.load(offset, chains)).view(I32))
    largest = maximum(across(maximum(*highest.value.split(LANES)), maximum).view(F32), 1e-30)
    shrink = join([1.0 / largest] * 2)
    for offset in loop(0, count * LANES, chains):
        shrunk = columns.load(offset, chains) * shrink  # so that no square overflows
        squares.value = fma(shrunk, shrunk, squares.value)
    length = sqrt(across(Value.__add__(*squares.value.split(LANES)), Value.__add__))
    least = largest * maximum(length * (1 / LONGEST), 1 / 32767)
    return fma(least, 0.0, (least.view(I32) + 0x7FFFFF & 0x7F800000).view(F32))  # up to a power of two
