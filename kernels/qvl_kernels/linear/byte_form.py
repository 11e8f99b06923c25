"""The int8 form: bytes for both weights and inputs, each with one scale to a slice.

A panel's slice ends with each row's scale and minimum. A tile's slice ends with each token's scale and correction. If
the weights have minimums, the correction is the scaled sum of the token's codes, which the minimums multiply. Otherwise
it is the integer that cancels the weights' zero point.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import TypeAlias

from qvl_kernels.formats import Format, QuantFormat, SubBlock
from qvl_kernels.functions import round_to_int
from qvl_kernels.isa import ISA, LANES, ByteSums
from qvl_kernels.lanes import reduce_all
from qvl_kernels.linear.byte_matrices import in_panel_order, matrix_products
from qvl_kernels.linear.forms import ScaledForm, TilePlace, Totals
from qvl_kernels.linear.matrix import blocks_of
from qvl_kernels.linear.rounding import largest_magnitude, magnitudes, word_of_bytes
from qvl_kernels.vector import F32, I8, I16, I32, Index, Pointer, Value, constant, fma, index, keep_order, loop, maximum

# The values that share a scale when weights are requantized for GEMM. With 128, K-quants were 3% faster on Zen 5, but a
# quarter less accurate than llama.cpp on random weights.
REQUANTIZED_SLICE = 64
Sums: TypeAlias = list[list[ByteSums]]  # the integer dot products of one slice: [token][strip]


@dataclass(frozen=True)
class ByteForm(ScaledForm):
    """The int8 form, for GEMV and GEMM with quantized weights. Inputs are quantized as they are packed."""

    tile = ISA.byte_tile
    extra_words = 2

    largest_code: int  # the weights' codes lie from 0 to this
    zero: int  # their zero point
    has_minimums: bool

    @staticmethod
    def with_stored_codes(format: QuantFormat) -> "ByteForm":
        """Return the form that keeps the format's own codes and scales, with one sub-block to a slice."""
        return ByteForm(
            format.sub_block_values, format.sub_block_values // 4, format.largest_code, format.zero, format.has_minimums
        )

    @staticmethod
    def requantized(slice_values: int = REQUANTIZED_SLICE, signed: bool = True) -> "ByteForm":
        """Return the form that rounds weights to whole bytes. Unless they are `signed`, none may be negative.

        Its slices are longer than the formats' own, which is faster, since each ends by converting its sums to floats.
        """
        largest_code, zero = (255, 128) if signed else (ISA.largest_code, 0)
        return ByteForm(slice_values, slice_values // 4, largest_code, zero, has_minimums=False)

    def __str__(self) -> str:
        traits = " minimums" * self.has_minimums + " smoothed" * self.is_smoothed
        return f"int8 {self.slice_values} {self.largest_code} {self.zero}{traits}"

    @property
    def _signed(self) -> bool:
        """Whether the codes are so wide that this CPU multiplies them only as signed bytes."""
        return self.largest_code > ISA.largest_code

    @property
    def _zero_to_cancel(self) -> int:
        """The zero point of the codes as they are multiplied, after any shift to signed bytes."""
        return self.zero - 128 * self._signed

    def slice_at(self, format: Format, position: Value) -> Value:
        """Return the slice that is summed at `position`.

        With the format's own codes this is GEMV's order, so both paths round alike, whatever the number of tokens.
        """
        if not isinstance(format, QuantFormat) or self != ByteForm.with_stored_codes(format):
            return position
        if (order := [*format.sub_block_order]) == sorted(order):
            return position
        # The order is a table of 4-bit entries in one 64-bit word, so a block may have at most 16 sub-blocks.
        digits = sum(number << 4 * at for at, number in enumerate(order))
        return position - position % len(order) + (index(digits) >> position % len(order) * 4 & 15)

    def codes_for_dot(self, sub_block: SubBlock) -> list[Value]:
        """Return a sub-block's codes as the dot product takes them: less 128, if they must be signed."""
        return [word ^ 0x80808080 if self._signed else word for word in sub_block.codes]

    def pack_slices(self, slices: Sequence[Value], places: Sequence[TilePlace]) -> None:
        """Quantize slices of inputs to codes within ±127, and store them with their scales and corrections."""
        scales = maximum(reduce_all([*map(magnitudes, slices)], maximum).view(F32) * (1 / 127), 1e-37)
        inverses = 1.0 / scales
        codes = [round_to_int(values, inverses[number]) for number, values in enumerate(slices)]
        sums = reduce_all(codes)
        corrections = sums.to(F32) * scales if self.has_minimums else sums * -self._zero_to_cancel
        for number, place in enumerate(places):
            self.store_inputs(place, codes[number].to(I8), [scales[number], corrections[number]])

    def round_strip(self, columns: Pointer, target: Pointer, largest: float | None = None) -> None:
        height = self.tile[0] * LANES
        highest = constant(F32, largest, LANES) if largest else largest_magnitude(columns, self.slice_values)
        scales = highest * (1 / (self.largest_code - self.zero))
        inverses = 1.0 / scales
        for step in loop(0, self.steps, 2):
            fours = columns.load(4 * step * LANES, 8 * LANES).split(4 * LANES)
            codes = [word_of_bytes(four.split(LANES), [inverses] * 4, self.zero) for four in fours]
            for offset, word in enumerate(in_panel_order(self.codes_for_dot(SubBlock(codes, scales)))):
                target.store((step + offset) * height, word)
        target.store(self.steps * height, scales)

    def unpack(self, format: Format, rows: list[Pointer], start: Value, end: Value, strip: Pointer) -> None:
        if not isinstance(format, QuantFormat) or format.block_values < self.slice_values:
            return super().unpack(format, rows, start, end, strip)
        height = self.tile[0] * LANES
        per_slice = self.slice_values // format.sub_block_values
        for column, block in blocks_of(rows, format, start, end):
            sub_blocks = format.sub_blocks_in_order(block)
            for offset in range(0, format.block_values, self.slice_values):
                sub_block = _requantize(format, [*islice(sub_blocks, per_slice)]) if per_slice > 1 else next(sub_blocks)
                target = strip + self.words(column - start) * height + self.words(offset) * height
                codes = in_panel_order(self.codes_for_dot(sub_block))
                for step, words in enumerate([*codes, sub_block.scale, sub_block.minimum]):
                    if words is not None:
                        target.store(step * height, words)

    def multiply(self, totals: Totals, panel_slice: Pointer, tile_slice: Pointer) -> None:
        height = self.tile[0] * LANES

        def words(step: Index) -> list[Value]:
            keep_order()
            return [(panel_slice + step * height).load(row, LANES) for row in range(0, height, LANES)]

        sums = self.start_sums(len(totals), self.tile[0], tile_slice)
        if ISA.has_byte_matrices:
            products = matrix_products(words, tile_slice, len(totals), self.steps)
            for running, product in zip(chain(*sums), chain(*products), strict=True):
                running.sums.value += product
        else:
            self.add_products(sums, map(words, range(self.steps)), tile_slice)
        self.add_scaled(totals, sums, words(self.steps), words(self.steps + 1), tile_slice)

    def start_sums(self, tokens: int, strips: int, tile_slice: Pointer) -> Sums:
        """Return a slice's integer accumulators, each starting at any correction for the weights' zero point."""
        corrections = tile_slice.view(I32) + (self.steps + 1) * tokens
        cancels = self._zero_to_cancel and not self.has_minimums
        starts = [corrections[token] if cancels else constant(I32, 0) for token in range(tokens)]
        return [[ISA.byte_sums(start.splat(LANES), self.largest_code) for _ in range(strips)] for start in starts]

    def add_products(self, sums: Sums, steps: Iterable[Sequence[Value]], inputs: Pointer) -> None:
        """Add a slice's byte dot products to `sums`.

        `steps` gives each step's codes for every strip, and `inputs` points to the first token's first word.
        """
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
        """Add a slice's integer sums, times both scales, and the term for any minimums to the f32 totals."""
        tokens = len(totals)
        for token in range(tokens):
            input_scale, scaled_sum = (tile_slice[step * tokens + token] for step in (self.steps, self.steps + 1))
            for total, dot, scale, minimum in zip(totals[token], sums[token], scales, minimums, strict=True):
                before = (
                    fma(minimum, scaled_sum, total.value) if self.has_minimums and minimum is not None else total.value
                )
                total.value = fma(dot.total().to(F32), scale * input_scale, before)


def _requantize(format: QuantFormat, sub_blocks: list[SubBlock]) -> SubBlock:
    """Merge several sub-blocks into one of bytes, with one scale and a zero point of 128.

    Each byte is `(code * factor + shift) >> 8`, computed in 16-bit fixed point.
    """
    bound = constant(I32, 0, LANES)
    for sub_block in sub_blocks:
        for code in (0, format.largest_code):
            bound = maximum(bound, abs(format.value(sub_block, code)).view(I32))
    # With few levels, rounding errors would not cancel, so the scale puts the largest sub-block's levels on integers.
    reach = max(format.zero, format.largest_code - format.zero)
    top = 127 - 127 % reach if reach < 10 and not format.has_minimums else 127
    scale = maximum(bound.view(F32) * (1 / top), 1e-30)
    to_fixed = 256.0 / scale
    codes = []
    # The factor's rounding error, at most 1/512 for each code, is made zero at the middle code.
    middle = (format.largest_code + 1) // 2
    for sub_block in sub_blocks:
        factor = round_to_int(sub_block.scale * to_fixed)
        shift = round_to_int(fma(format.value(sub_block, middle), to_fixed, 128.5 * 256)) - factor * middle
        factor, shift = ((each & 0xFFFF | each << 16).view(I16) for each in (factor, shift))
        for word in sub_block.codes:
            even, odd = word.view(I16) & 0xFF, word.view(I16) >> 8
            codes.append(((even * factor + shift) >> 8 | (odd * factor + shift) & 0xFF00).view(I32))
    return SubBlock(codes, scale)
