"""The int8 form for x86 without VNNI, whose products are summed in wrapping 16-bit lanes for a whole slice.

`pmaddubsw` multiplies bytes twice as fast as `pmaddwd` multiplies 16-bit numbers, but it gives 16-bit sums. Those need
not be widened as they grow. Addition wraps, so only the final sum must fit, and it does if the L2 norms of the two
vectors of codes multiply to at most 32,767 (Cauchy-Schwarz). Weights have at most 7 bits, so that no pair saturates.

A slice has two halves, and each half is summed in its own 16 bits of a lane. So a word holds two codes of the first
half and then two of the second. The `pmaddwd` that finally joins the two sums also gives each half its own scale.

The three extra words of a panel's slice are each row's f32 scale, its two i16 multipliers of that scale, and its two
i16 minimums in units of that scale. Those of a tile's slice are each token's f32 scale, the two i16 corrections that
cancel the weights' zero point, and the two i16 sums of its codes, which the minimums multiply.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from qvl_kernels.formats import Format, QuantFormat
from qvl_kernels.functions import round_to_int
from qvl_kernels.isa import ISA, LANES
from qvl_kernels.lanes import reduce_all
from qvl_kernels.linear.forms import SPAN, ScaledForm, TilePlace, Totals
from qvl_kernels.linear.matrix import blocks_of
from qvl_kernels.linear.rounding import TINY, largest_magnitude, magnitudes, relative_norm, word_of_bytes
from qvl_kernels.vector import (
    F32,
    I8,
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
    shuffle,
    sqrt,
)

# The L2 norm of a half of requantized weights, before rounding. That leaves about 226 for the inputs, which have one
# more bit for their outliers.
WEIGHT_NORM = 140
MAX_MULTIPLIER = 16383  # so that two sums and two minimums, each times its multiplier, stay within i32


@dataclass(frozen=True)
class WrappedForm(ScaledForm):
    """The wrapped int8 form, for GEMM only. It either keeps a K-quant's own codes, or requantizes any weights."""

    tile = ISA.float_tile
    extra_words = 3

    zero: int  # the zero point of the weights' codes
    has_minimums: bool = False
    keeps_codes: bool = False

    @staticmethod
    def fits_codes_of(format: Format) -> bool:
        """Return whether the form can keep this format's codes, and still round inputs as finely as llama.cpp does.

        llama.cpp gives the inputs of super-blocks one scale for 256, and other inputs one for 32. A half's norm must
        also leave the inputs a typical code of 64, which plain int8 seldom exceeds.
        """
        if not isinstance(format, QuantFormat) or format.block_values != SPAN:
            return False
        return (format.largest_code + 1) // 2 * format.sub_block_values <= 512

    @staticmethod
    def with_stored_codes(format: QuantFormat) -> "WrappedForm":
        """Return the form that keeps the format's own codes, with one sub-block to each half of a slice."""
        middle = (format.largest_code + 1) // 2
        values = 2 * format.sub_block_values
        return WrappedForm(values, values // 4, middle, format.has_minimums or format.zero != middle, keeps_codes=True)

    @staticmethod
    def requantized(slice_values: int = 64, signed: bool = True) -> "WrappedForm":
        """Return the form that rounds weights to 7 bits. Unless they are `signed`, none may be negative."""
        return WrappedForm(slice_values, slice_values // 4, zero=64 if signed else 0)

    def __str__(self) -> str:
        traits = " minimums" * self.has_minimums + " own" * self.keeps_codes + " smoothed" * self.is_smoothed
        return f"int8 wrapped {self.slice_values} {self.zero}{traits}"

    @property
    def _half(self) -> int:
        return self.slice_values // 2

    @property
    def _input_norm(self) -> float:
        """The largest L2 norm that a half of the inputs may have before rounding."""
        rounding = math.sqrt(self._half) / 2  # the most that rounding adds to a norm
        weight_norm = self.zero * math.sqrt(self._half) if self.keeps_codes else WEIGHT_NORM + rounding
        return 32760 / weight_norm - rounding

    def pack_slices(self, slices: Sequence[Value], places: Sequence[TilePlace]) -> None:
        largest = maximum(reduce_all([*map(magnitudes, slices)], maximum).view(F32), TINY)
        scales = largest * (1 / 127)
        if self._input_norm < 127 * math.sqrt(self._half) - 1:
            shrink = 1.0 / largest
            shrunk = [
                half * shrink[number] for number, values in enumerate(slices) for half in values.split(self._half)
            ]
            squares = reduce_all([half * half for half in shrunk])
            scales = maximum(scales, largest * sqrt(maximum(squares[0::2], squares[1::2])) * (1 / self._input_norm))
        inverses = 1.0 / scales
        codes = [round_to_int(values, inverses[number]) for number, values in enumerate(slices)]
        sums = reduce_all([half for each in codes for half in each.split(self._half)]).to(I16)
        extras = scales, (sums * -self.zero).view(I32), sums.view(I32)
        in_turn = np.arange(self._half).reshape(2, -1).T.ravel()  # pairs of codes, from each half in turn
        for number, place in enumerate(places):
            self.store_inputs(place, codes[number].to(I8).view(I16)[in_turn], [each[number] for each in extras])

    def round_strip(self, columns: Pointer, target: Pointer, largest: float | None = None) -> None:
        halves = columns, columns + self._half * LANES
        scales = []
        for half in halves:
            highest = constant(F32, largest, LANES) if largest else largest_magnitude(half, self._half)
            norm = relative_norm(half, self._half, highest)
            scales.append(highest * maximum(norm * (1 / WEIGHT_NORM), 1 / (127 - self.zero)))
        # The codes are made for the scales as they are stored, which are never smaller than these.
        unit = maximum(*(scale.view(I32) for scale in scales)).view(F32) * (1 / (MAX_MULTIPLIER - 1))
        multipliers = [round_to_int(fma(scale, 1.0 / unit, 0.501)) for scale in scales]
        first, second = (1.0 / (multiplier.to(F32) * unit) for multiplier in multipliers)
        for step in loop(0, self.steps):
            pairs = [column for half in halves for column in half.load(2 * step * LANES, 2 * LANES).split(LANES)]
            self._store(target, step, word_of_bytes(pairs, [first, first, second, second], self.zero))
        self._store(target, self.steps, unit)
        self._store(target, self.steps + 1, _pair(*multipliers))

    def unpack(self, format: Format, rows: list[Pointer], start: Value, end: Value, strip: Pointer) -> None:
        assert self.keeps_codes and isinstance(format, QuantFormat)
        for column, block in blocks_of(rows, format, start, end):
            sub_blocks = format.sub_blocks_in_order(block)
            for offset in range(0, format.block_values, self.slice_values):
                target = strip + (self.words(column - start) + self.words(offset)) * (self.tile[0] * LANES)
                halves = [*islice(sub_blocks, 2)]
                for number, (first, second) in enumerate(zip(*(half.codes for half in halves), strict=True)):
                    self._store(target, 2 * number, _pair(first, second))
                    self._store(target, 2 * number + 1, _pair(first >> 16, second >> 16))
                factors = [half.scale for half in halves]
                factors += [format.value(half, self.zero) for half in halves if self.has_minimums]
                largest = maximum(functools.reduce(maximum, map(magnitudes, factors)).view(F32), TINY)
                unit = largest * (1 / MAX_MULTIPLIER)
                integers = [round_to_int(factor, 1.0 / unit) for factor in factors]
                self._store(target, self.steps, unit)
                for at in range(0, len(integers), 2):
                    self._store(target, self.steps + 1 + at // 2, _pair(*integers[at : at + 2]))

    def _store(self, strip_slice: Pointer, step: Index, words: Value) -> None:
        strip_slice.store(step * (self.tile[0] * LANES), words)

    def multiply(self, totals: Totals, panel_slice: Pointer, tile_slice: Pointer) -> None:
        height = self.tile[0] * LANES
        tokens = len(totals)
        inputs = tile_slice.view(I32)

        def words(step: Index) -> list[Value]:
            return (panel_slice + step * height).load(0, height).split(LANES)

        def extra(number: int, token: int) -> Value:
            return inputs[(self.steps + number) * tokens + token].splat(LANES)

        starts = [extra(1, token) if self.zero else constant(I32, 0, LANES) for token in range(tokens)]
        sums = [[Variable(start.view(I16)) for _ in row] for start, row in zip(starts, totals, strict=True)]
        for step in range(self.steps):
            columns = words(step)
            for token, token_sums in enumerate(sums):
                splat = inputs[token * self.steps + step].splat(LANES)
                for running, column in zip(token_sums, columns, strict=True):
                    running.value = ISA.add_byte_pairs(running.value, column, splat)
                keep_order()
        for token in range(tokens):
            strips = zip(totals[token], sums[token], *map(words, range(self.steps, self.steps + 3)), strict=True)
            for total, running, unit, multipliers, minimums in strips:
                dot = ISA.dot_shorts(constant(I32, 0, LANES), running.value, multipliers)
                if self.has_minimums:
                    dot = ISA.dot_shorts(dot, minimums, extra(2, token))
                total.value = fma(dot.to(F32), unit * extra(0, token).view(F32), total.value)
            keep_order()


def _pair(low: Value, high: Value) -> Value:
    """Join the low 16 bits of two vectors of words."""
    lanes = np.arange(2 * LANES)
    return shuffle(low.view(I16), (high << 16).view(I16), lanes + lanes % 2 * len(lanes)).view(I32)
