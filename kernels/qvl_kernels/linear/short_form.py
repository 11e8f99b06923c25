"""The int16 form, for CPUs that multiply 16-bit integers faster than floats, and for codes too wide for their bytes.

Weights and inputs have one scale to a slice, a power of two, stored after the slice's steps. The scale is chosen so
that the L2 norm of the slice's codes is at most `MAX_NORM`. Then no dot product overflows int32 (Cauchy-Schwarz), yet a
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

MAX_NORM = 46300  # the limit of a slice's L2 norm: with what rounding may add, its square stays under 2^31


@dataclass(frozen=True)
class ShortForm(ScaledForm):
    """The int16 form, for GEMM only. Each word holds the codes of two neighbouring columns."""

    tile = ISA.float_tile
    extra_words = 1

    slice_values: int = 128
    steps: int = 64

    def __str__(self) -> str:
        return "int16"

    def pack_slices(self, slices: Sequence[Value], places: Sequence[TilePlace]) -> None:
        largest = maximum(reduce_all([*map(magnitudes, slices)], maximum).view(F32), TINY)
        shrunk = [values * (1.0 / largest)[number] for number, values in enumerate(slices)]
        scales = _scale(largest, sqrt(reduce_all([values * values for values in shrunk])))
        for number, (values, place) in enumerate(zip(slices, places, strict=True)):
            self.store_inputs(place, round_to_int(values, (1.0 / scales)[number]).to(I16), [scales[number]])

    def round_strip(self, columns: Pointer, target: Pointer, largest: float | None = None) -> None:
        height = self.tile[0] * LANES
        highest = largest_magnitude(columns, self.slice_values)
        scales = _scale(highest, relative_norm(columns, self.slice_values, highest))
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


def _scale(largest: Value, norm: Value) -> Value:
    """Return the smallest power-of-two scale that keeps a slice's codes within int16, and their norm in `MAX_NORM`.

    `largest` is the slice's largest magnitude, and `norm` its L2 norm divided by that.
    """
    min_scale = largest * maximum(norm * (1 / MAX_NORM), 1 / 32767)
    return fma(min_scale, 0.0, (min_scale.view(I32) + 0x7FFFFF & 0x7F800000).view(F32))  # rounded up to a power of two
