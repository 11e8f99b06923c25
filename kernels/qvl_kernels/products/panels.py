"""The number forms of the tiled product. Each says how inputs are packed, how weights are unpacked, and how they meet.

Both sides are cut along the row into slices, and offsets count 32-bit words.
A slice of a panel is [step][weight row]: one word of each row, so a lane is an output and no sum crosses lanes.
A slice of a tile of inputs is [token][step]. Byte slices end with their scales and corrections.
"""

from collections.abc import Callable
from dataclasses import dataclass

from qvl_kernels.formats import GROUP, PARTS, SPAN, Format, QuantFormat
from qvl_kernels.functions import round_to_int
from qvl_kernels.isa import ISA, LANES
from qvl_kernels.kernel import Piece
from qvl_kernels.lanes import transpose
from qvl_kernels.operands import Operands
from qvl_kernels.products.inputs import for_byte_dot, quantize, zero_for_byte_dot
from qvl_kernels.vector import F32, I16, I32, Index, Pointer, Value, Variable, constant, fma, keep_order, loop, maximum

INPUT_PREFETCH = 512  # words


class Form:
    arithmetic: str
    vectors: int  # the register tile is this many vectors of weight rows ...
    tokens: int  # ... by this many tokens
    slice_values: int
    steps: int  # words that a slice takes from one row
    extra_words: int  # that follow them

    @property
    def height(self) -> int:
        return self.vectors * LANES

    @property
    def panel_slice(self) -> int:
        return (self.steps + self.extra_words) * self.height

    @property
    def tile_slice(self) -> int:
        return (self.steps + self.extra_words) * self.tokens

    def pack(self, span: Pointer, slices: Pointer, token: Value) -> None:
        """Write a span of one token's inputs into its tile."""
        raise NotImplementedError

    def unpack(
        self, piece: Piece, format: Format, span_of: Callable[[Value], Pointer], strip: Pointer, start: Value
    ) -> None:
        """Write a span of `LANES` weight rows into their strip of the panel, from column `start`."""
        raise NotImplementedError

    def multiply(
        self, panel: Pointer, tile: Pointer, slices: Value, sums: Pointer, each_slice: Callable[[], None]
    ) -> None:
        """sums[token][weight row] += the products of that many slices."""
        raise NotImplementedError


@dataclass(frozen=True)
class FloatForm(Form):
    operands: Operands

    vectors, tokens = ISA.float_tile
    arithmetic, steps, extra_words = "float", 16, 0

    def __str__(self) -> str:
        return str(self.operands)

    @property
    def slice_values(self) -> int:  # type: ignore[override]
        return self.steps * self.operands.value

    def pack(self, span: Pointer, slices: Pointer, token: Value) -> None:
        for word in range(0, SPAN // self.operands.value, LANES):
            at = word // self.steps * self.tile_slice + word % self.steps
            slices.store(token * self.steps + at, self.operands.load(span, word))

    def unpack(
        self, piece: Piece, format: Format, span_of: Callable[[Value], Pointer], strip: Pointer, start: Value
    ) -> None:
        floats = piece.scratch(F32, LANES * SPAN)
        for row in loop(0, LANES):
            format.write_floats(span_of(row), floats + row * SPAN)
        for word in loop(0, SPAN // self.operands.value, LANES):
            steps = transpose([self.operands.load(floats + row * SPAN, word) for row in range(LANES)])
            for step, rows in enumerate(steps):
                strip.store((start // self.operands.value + word + step) * self.height, rows)

    def multiply(
        self, panel: Pointer, tile: Pointer, slices: Value, sums: Pointer, each_slice: Callable[[], None]
    ) -> None:
        offsets = [[token * self.height + row for row in range(0, self.height, LANES)] for token in range(self.tokens)]
        totals = [[Variable(sums.load(offset, LANES)) for offset in token] for token in offsets]
        for number in loop(0, slices):
            weights, inputs = panel + number * self.panel_slice, tile + number * self.tile_slice
            (inputs + INPUT_PREFETCH).prefetch(4 * self.tile_slice)
            each_slice()
            for pair in loop(0, self.steps, 2):
                for step in (pair, pair + 1):
                    rows = [weights.load(step * self.height + row, LANES) for row in range(0, self.height, LANES)]
                    self.operands.accumulate(
                        totals, [inputs + step + token * self.steps for token in range(self.tokens)], rows
                    )
        for token_offsets, token_totals in zip(offsets, totals, strict=True):
            for offset, total in zip(token_offsets, token_totals, strict=True):
                sums.store(offset, total.value)


@dataclass(frozen=True)
class ByteForm(Form):
    """Int8 on both sides, each with one scale to a slice.

    A panel's slice ends with each row's scale and minimum. A tile's ends with each token's scale and correction: the
    scaled sum of its codes, to meet the minimums, or else the integer that cancels the weights' zero.
    """

    slice_values: int
    largest_code: int
    zero: int
    has_minimums: bool

    vectors, tokens = ISA.byte_tile
    arithmetic, extra_words = "int8", 2

    @staticmethod
    def of(format: QuantFormat) -> "ByteForm":
        """Turning sums into floats costs as much as 8 to 12 values' products, so long slices are faster. K-quants have
        few enough levels to be rounded again, to bytes with one scale for 128; other types keep their own codes."""
        if ISA.has_byte_dot and format.block_values == SPAN:
            return ByteForm(128, 255, 128, False)
        return ByteForm(format.scale_values, format.largest_code, format.zero, format.has_minimums)

    def __str__(self) -> str:
        return f"int8 {self.slice_values} {self.largest_code} {self.zero}" + " minimums" * self.has_minimums

    @property
    def steps(self) -> int:  # type: ignore[override]
        return self.slice_values // 4

    def pack(self, span: Pointer, slices: Pointer, token: Value) -> None:
        codes, scales, sums = quantize(span, self.slice_values)
        zero = zero_for_byte_dot(self.largest_code, self.zero)
        corrections = sums.to(F32) * scales if self.has_minimums else sums * -zero
        for group, column in enumerate(range(0, SPAN, GROUP)):
            target = slices + column // self.slice_values * self.tile_slice
            target.store(token * self.steps + column % self.slice_values // 4, codes[group])
            if column % self.slice_values == 0:
                target[token + self.steps * self.tokens] = scales[group]
                target[token + (self.steps + 1) * self.tokens] = corrections[group]

    def unpack(
        self, piece: Piece, format: Format, span_of: Callable[[Value], Pointer], strip: Pointer, start: Value
    ) -> None:
        assert isinstance(format, QuantFormat)
        staged = piece.scratch(F32, 6 * GROUP * LANES)  # [four quarters of codes, scales, minimums][part][row]
        for row in loop(0, LANES):
            for part in range(PARTS):
                groups = format.groups(span_of(row), part)
                for field, values in enumerate([*groups.codes, groups.scales, groups.minimums]):
                    if values is not None:
                        staged.store((row + field * GROUP + part * LANES) * LANES, values)

        def by_group(field: Index) -> list[Value]:
            """For each of the span's 16 groups, a vector with one lane for each row."""
            rows = [staged.load((field * GROUP + row) * LANES, LANES) for row in range(GROUP)]
            return [group for part in range(0, GROUP, LANES) for group in transpose(rows[part : part + LANES])]

        slices = strip + start // self.slice_values * self.panel_slice
        sharing = self.slice_values // GROUP
        scales, minimums = by_group(4), by_group(5) if format.has_minimums else [constant(F32, 0, LANES)] * GROUP
        rounding = _Rounding(piece, format) if self.slice_values > format.scale_values else None
        for number, group in enumerate(range(0, GROUP, sharing)):
            shared = slice(group, group + sharing)
            scale = rounding.plan(group, scales[shared], minimums[shared]) if rounding else scales[group]
            slices.store(number * self.panel_slice + self.steps * self.height, scale)
            if self.has_minimums:
                slices.store(number * self.panel_slice + (self.steps + 1) * self.height, minimums[group])
        for quarter in loop(0, 4):
            for group, codes in enumerate(by_group(quarter)):
                codes = rounding.apply(group, codes) if rounding else codes.view(I32)
                at = group // sharing * self.panel_slice + (quarter + group % sharing * 4) * self.height
                slices.store(at, for_byte_dot(codes, self.largest_code))

    def multiply(
        self, panel: Pointer, tile: Pointer, slices: Value, sums: Pointer, each_slice: Callable[[], None]
    ) -> None:
        rows = range(0, self.height, LANES)
        corrects = not self.has_minimums and zero_for_byte_dot(self.largest_code, self.zero)
        for number in loop(0, slices):
            weights, inputs = panel + number * self.panel_slice, tile + number * self.tile_slice
            (inputs + INPUT_PREFETCH).prefetch(4 * self.tile_slice)
            each_slice()
            scales, corrections = inputs + self.steps * self.tokens, inputs + (self.steps + 1) * self.tokens
            starts = [corrections.view(I32)[token] if corrects else constant(I32, 0) for token in range(self.tokens)]
            dots = [[ISA.byte_sums(start.splat(LANES), self.largest_code) for _ in rows] for start in starts]
            for step in range(self.steps):
                codes = [weights.view(I32).load(step * self.height + row, LANES) for row in rows]
                for token, token_dots in enumerate(dots):
                    splat = inputs.view(I32)[token * self.steps + step].splat(LANES)
                    for dot, row_codes in zip(token_dots, codes, strict=True):
                        dot.add(row_codes, splat)
                keep_order()
            for token, token_dots in enumerate(dots):
                for dot, row in zip(token_dots, rows, strict=True):
                    total = sums.load(token * self.height + row, LANES)
                    if self.has_minimums:
                        total = fma(
                            weights.load((self.steps + 1) * self.height + row, LANES), corrections[token], total
                        )
                    scale = weights.load(self.steps * self.height + row, LANES) * scales[token]
                    sums.store(token * self.height + row, fma(dot.total().to(F32), scale, total))


class _Rounding:
    """Rounds the codes of several groups to bytes with one scale: byte = (code * factor + shift) >> 8, in 16 bits."""

    def __init__(self, piece: Piece, format: QuantFormat) -> None:
        self.format = format
        self.factors, self.shifts = piece.scratch(I32, GROUP * LANES), piece.scratch(I32, GROUP * LANES)

    def plan(self, first_group: int, scales: list[Value], minimums: list[Value]) -> Value:
        """Choose the groups' common scale, and return it."""
        zero, largest = self.format.zero, self.format.largest_code
        middle = (largest + 1) // 2  # where the factor's own rounding error, at most 1/512 a code, is made zero
        bound = constant(I32, 0, LANES)
        for scale, least in zip(scales, minimums, strict=True):
            for code in (0, largest):
                bound = maximum(bound, abs(fma(scale, code - zero, least)).view(I32))
        common = maximum(bound.view(F32) * (1 / 127), 1e-30)
        to_fixed = 256.0 / common
        for group, (scale, least) in enumerate(zip(scales, minimums, strict=True), first_group):
            factor = round_to_int(scale * to_fixed)
            shift = round_to_int(fma(fma(scale, middle - zero, least), to_fixed, 128.5 * 256)) - factor * middle
            for table, value in ((self.factors, factor), (self.shifts, shift)):
                table.store(group * LANES, value & 0xFFFF | value << 16)
        return common

    def apply(self, group: int, codes: Value) -> Value:
        factor, shift = (table.load(group * LANES, LANES).view(I16) for table in (self.factors, self.shifts))
        pairs = codes.view(I16)
        return (((pairs & 0xFF) * factor + shift) >> 8 | ((pairs >> 8) * factor + shift) & 0xFF00).view(I32)
