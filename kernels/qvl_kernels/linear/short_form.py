"""The 16-bit forms: int16 for x86, which multiplies it faster than floats, and f16 for Arm.

Weights and inputs have one scale to a slice, a power of two, stored after the slice's steps. The scale is chosen so
that the L2 norm of the slice's codes is at most `max_norm`. Then no dot product overflows (Cauchy-Schwarz). In int16 a
typical code has 12 bits where bf16 has 8, and a lone outlier has 15.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from qvl_kernels.functions import round_to_int
from qvl_kernels.isa import ISA, LANES
from qvl_kernels.lanes import reduce_all
from qvl_kernels.linear.forms import ScaledForm, TilePlace, Totals
from qvl_kernels.linear.rounding import TINY, largest_magnitude, magnitudes, relative_norm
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
    keep_order,
    loop,
    maximum,
    sqrt,
)


@dataclass(frozen=True)
class ShortForm(ScaledForm):
    """The int16 form, for GEMM only. Each word holds the codes of two neighbouring columns."""

    tile = ISA.float_tile
    extra_words = 1
    max_norm = 46300  # with what rounding may add, its square stays under 2^31

    slice_values: int = 128
    steps: int = 64

    def __str__(self) -> str:
        return "int16"

    def _round(self, values: Value, inverse_scale: Value) -> Value:
        """Return the codes of these values, each in the low 16 bits of an i32 lane."""
        return round_to_int(values, inverse_scale)

    def _add_products(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return ISA.dot_shorts(sums, weights, inputs)

    def _to_floats(self, sums: Value) -> Value:
        return sums.to(F32)

    def _scale(self, largest: Value, norm: Value) -> Value:
        """Return the smallest power-of-two scale that keeps a slice's codes in int16, and their norm in `max_norm`.

        `largest` is the slice's largest magnitude, and `norm` its L2 norm divided by that.
        """
        least = largest * maximum(norm * (1 / self.max_norm), 1 / 32767)
        return fma(least, 0.0, (least.view(I32) + 0x7FFFFF & 0x7F800000).view(F32))  # rounded up to a power of two

    def pack_slices(self, slices: Sequence[Value], places: Sequence[TilePlace]) -> None:
        largest = maximum(reduce_all([*map(magnitudes, slices)], maximum).view(F32), TINY)
        shrunk = [values * (1.0 / largest)[number] for number, values in enumerate(slices)]
        scales = self._scale(largest, sqrt(reduce_all([values * values for values in shrunk])))
        for number, (values, place) in enumerate(zip(slices, places, strict=True)):
            self.store_inputs(place, self._round(values, (1.0 / scales)[number]).to(I16), [scales[number]])

    def round_strip(self, columns: Pointer, target: Pointer, largest: float | None = None) -> None:
        height = self.tile[0] * LANES
        highest = largest_magnitude(columns, self.slice_values)
        scales = self._scale(highest, relative_norm(columns, self.slice_values, highest))
        inverses = 1.0 / scales
        for step in loop(0, self.steps):
            pair = columns.load(2 * step * LANES, 2 * LANES).split(LANES)
            even, odd = (self._round(each, inverses) for each in pair)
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
                    running.value = self._add_products(running.value, column.view(I32), splat)
                keep_order()
        for token in range(tokens):
            input_scale = tile_slice[self.steps * tokens + token]
            for total, running, scales in zip(totals[token], sums[token], words(self.steps), strict=True):
                total.value = fma(self._to_floats(running.value), scales * input_scale, total.value)


@dataclass(frozen=True)
class HalfForm(ShortForm):
    """The f16 form. A slice's even and odd columns are summed apart in f16, which errs half as much as bf16 inputs."""

    max_norm = 240  # its square leaves room for rounding under f16's largest number, 65,504

    def __str__(self) -> str:
        return "fp16"

    def _round(self, values: Value, inverse_scale: Value) -> Value:
        return ISA.to_half(values * inverse_scale).to(I32, signed=False)

    def _add_products(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return ISA.add_half_products(sums, weights, inputs)

    def _to_floats(self, sums: Value) -> Value:
        both = ISA.from_half(sums.view(I16))
        return both[0::2] + both[1::2]
