"""The int8 form: bytes on both sides, each with one scale to a slice.

A panel's slice ends with each row's scale and minimum. A tile's ends with each token's scale and correction: the scaled
sum of its codes, to meet the minimums, or else the integer that cancels the weights' zero.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeAlias

import numpy as np

from qvl_kernels.formats import Format, QuantFormat, SubBlock
from qvl_kernels.functions import round_to_int
from qvl_kernels.isa import ISA, LANES, ByteSums
from qvl_kernels.lanes import reduce_each, reduce_groups
from qvl_kernels.linear.forms import SPAN, MatmulForm, Totals
from qvl_kernels.linear.matrix import blocks_of
from qvl_kernels.vector import F32, I8, I16, I32, Index, Pointer, Value, constant, fma, index, keep_order, maximum

GROUP = 16  # the fewest inputs that share a scale
ROUNDED_SLICE = 64
Sums: TypeAlias = list[list[ByteSums]]  # of one slice: [token][strip]


@dataclass(frozen=True)
class ByteForm(MatmulForm):
    tile = ISA.byte_tile
    extra_words = 2

    largest_code: int
    zero: int
    has_minimums: bool

    @staticmethod
    def exactly(format: QuantFormat) -> "ByteForm":
        """With the format's own codes and scales."""
        return ByteForm(
            format.run_values, format.run_values // 4, format.largest_code, format.zero, format.has_minimums
        )

    @staticmethod
    def for_panels(format: QuantFormat) -> "ByteForm":
        """Long slices are faster, since each ends by turning its sums into floats. Blocks of 256 are coarse enough
        to be rounded again, to bytes with one scale for 64. With one for 128 they were 3% faster on Zen 5, and
        a quarter less accurate than llama.cpp on random weights."""
        if ISA.has_byte_dot and format.block_values == SPAN:
            return ByteForm(ROUNDED_SLICE, ROUNDED_SLICE // 4, 255, 128, False)
        return ByteForm.exactly(format)

    def __str__(self) -> str:
        return f"int8 {self.slice_values} {self.largest_code} {self.zero}" + " minimums" * self.has_minimums

    @property
    def _signed(self) -> bool:
        """Whether this CPU multiplies such wide codes only as signed bytes."""
        return self.largest_code > ISA.largest_code

    @property
    def _zero_to_cancel(self) -> int:
        return self.zero - 128 * self._signed

    def slice_at(self, format: Format, turn: Value) -> Value:
        """With the format's own codes, the direct product's order. Then both round alike, whatever the tokens."""
        assert isinstance(format, QuantFormat)
        order = [*format.run_numbers]
        if self != ByteForm.exactly(format) or order == sorted(order):
            return turn
        digits = sum(number << 4 * at for at, number in enumerate(order))  # a table in one word: at most 16 runs
        return turn - turn % len(order) + (index(digits) >> turn % len(order) * 4 & 15)

    def codes_for_dot(self, run: SubBlock) -> list[Value]:
        return [word ^ 0x80808080 if self._signed else word for word in run.codes]

    def pack(self, span: Pointer, slices: Pointer, token: Value, tokens: Value) -> None:
        """Codes lie within ±127. A NaN or an infinity reaches its scale: as integers, magnitudes keep their order."""
        groups = [span.load(offset, GROUP) for offset in range(0, SPAN, GROUP)]
        sharing = self.slice_values // GROUP
        largest = reduce_groups(reduce_each([abs(group).view(I32) for group in groups], maximum), sharing, maximum)
        scales = maximum(largest.view(F32) * (1 / 127), 1e-37)  # one lane for each group
        inverses = 1.0 / scales
        codes = [round_to_int(group * inverses[np.full(GROUP, lane)]) for lane, group in enumerate(groups)]
        sums = reduce_groups(reduce_each(codes), sharing)
        corrections = sums.to(F32) * scales if self.has_minimums else sums * -self._zero_to_cancel
        for group, group_codes in enumerate(codes):
            target = slices + tokens * self.words(group * GROUP)
            (target + token * self.steps).store(group % sharing * 4, group_codes.to(I8))
            if group % sharing == 0:
                target[self.steps * tokens + token] = scales[group]
                target[(self.steps + 1) * tokens + token] = corrections[group]

    def unpack(self, format: Format, rows: list[Pointer], start: Value, end: Value, strip: Pointer) -> None:
        assert isinstance(format, QuantFormat)
        height = self.tile[0] * LANES
        sharing = self.slice_values // format.run_values
        for column, block in blocks_of(rows, format, start, end):
            runs = format.runs_in_order(block)
            for offset in range(0, format.block_values, self.slice_values):
                run = _rounded_together(format, [*islice(runs, sharing)]) if sharing > 1 else next(runs)
                target = strip + self.words(column - start) * height + self.words(offset) * height
                for step, words in enumerate([*self.codes_for_dot(run), run.scale, run.minimum]):
                    if words is not None:
                        target.store(step * height, words)

    def multiply(self, totals: Totals, panel_slice: Pointer, tile_slice: Pointer) -> None:
        height = self.tile[0] * LANES

        def words(step: Index) -> list[Value]:
            keep_order()
            return [(panel_slice + step * height).load(row, LANES) for row in range(0, height, LANES)]

        sums = self.start_sums(len(totals), self.tile[0], tile_slice)
        self.add_products(sums, map(words, range(self.steps)), tile_slice)
        self.add_scaled(totals, sums, words(self.steps), words(self.steps + 1), tile_slice)

    def start_sums(self, tokens: int, strips: int, tile_slice: Pointer) -> Sums:
        corrections = tile_slice.view(I32) + (self.steps + 1) * tokens
        cancels = self._zero_to_cancel and not self.has_minimums
        starts = [corrections[token] if cancels else constant(I32, 0) for token in range(tokens)]
        return [[ISA.byte_sums(start.splat(LANES), self.largest_code) for _ in range(strips)] for start in starts]

    def add_products(self, sums: Sums, steps: Iterable[Sequence[Value]], inputs: Pointer) -> None:
        """`steps` gives each step's codes for every strip, and `inputs` the first token's first word."""
        splats = [ISA.splats(inputs.view(I32) + token * self.steps) for token in range(len(sums))]
        for codes in steps:
            for token_sums, splat in zip(sums, map(next, splats), strict=True):
                for running, strip_codes in zip(token_sums, codes, strict=True):
                    running.add(strip_codes.view(I32), splat)

    def add_scaled(
        self,
        totals: Totals,
        sums: Sums,
        scales: Sequence[Value],
        minimums: Sequence[Value | None],
        tile_slice: Pointer,
    ) -> None:
        tokens = len(totals)
        for token in range(tokens):
            input_scale, scaled_sum = (tile_slice[step * tokens + token] for step in (self.steps, self.steps + 1))
            for total, dot, scale, least in zip(totals[token], sums[token], scales, minimums, strict=True):
                before = fma(least, scaled_sum, total.value) if self.has_minimums and least is not None else total.value
                total.value = fma(dot.total().to(F32), scale * input_scale, before)


def _rounded_together(format: QuantFormat, runs: list[SubBlock]) -> SubBlock:
    """Several runs as bytes with one scale and a zero of 128: byte = (code * factor + shift) >> 8, in 16 bits."""
    bound = constant(I32, 0, LANES)
    for run in runs:
        for code in (0, format.largest_code):
            bound = maximum(bound, abs(format.value(run, code)).view(I32))
    # With few levels, rounding errors would not cancel. So those of the largest run land on whole numbers.
    reach = max(format.zero, format.largest_code - format.zero)
    top = 127 - 127 % reach if reach < 10 and not format.has_minimums else 127
    scale = maximum(bound.view(F32) * (1 / top), 1e-30)
    to_fixed = 256.0 / scale
    codes = []
    middle = (format.largest_code + 1) // 2  # where the factor's rounding error, at most 1/512 a code, is made zero
    for run in runs:
        factor = round_to_int(run.scale * to_fixed)
        shift = round_to_int(fma(format.value(run, middle), to_fixed, 128.5 * 256)) - factor * middle
        factor, shift = ((each & 0xFFFF | each << 16).view(I16) for each in (factor, shift))
        for word in run.codes:
            even, odd = word.view(I16) & 0xFF, word.view(I16) >> 8
            codes.append(((even * factor + shift) >> 8 | (odd * factor + shift) & 0xFF00).view(I32))
    return SubBlock(codes, scale)
