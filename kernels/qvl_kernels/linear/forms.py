"""Number forms, which are the types and layouts in which a matmul multiplies, and the packing of inputs into them.

The terms that this package uses:

- A strip is `LANES` weight rows, one to a vector lane, so that each lane sums one output.
- A panel is the strips of one register tile, unpacked from the file's blocks into a form.
- A tile of inputs is the tokens of one register tile, packed into a form.
- A span is `SPAN` columns, the unit of packing.
- A slice is the columns that one call of the micro-kernel multiplies. In the integer forms they share a scale.
- A step is one 32-bit word of a slice: one f32, two 16-bit values or four bytes.

A slice of a tile is laid out as [token][step], and a slice of a panel as [step][row]. Offsets count 32-bit words.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from qvl_kernels.formats import FloatFormat, Format, QuantFormat
from qvl_kernels.isa import ISA, LANES
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.lanes import transpose
from qvl_kernels.linear.groups import BATCH_SIZES, Groups, GroupsArgs
from qvl_kernels.linear.matrix import blocks_of
from qvl_kernels.linear.smoothing import column_scales
from qvl_kernels.operands import Operands
from qvl_kernels.program import Program, ceil_div
from qvl_kernels.vector import (
    F32,
    Floats,
    Index,
    Int,
    Pointer,
    Rows,
    Value,
    Variable,
    constant,
    first_lanes,
    keep_order,
    local,
    loop,
    minimum,
    select,
    vectors,
    when,
)

SPAN = 256  # how many of one token's inputs are packed at a time
ITEM_SPANS = 16  # the most spans of a row that one work item packs
Totals: TypeAlias = Sequence[Sequence[Variable]]  # a register tile of f32 accumulators: [token][strip]


class TilePlace(NamedTuple):
    """Where one token's slice of inputs goes."""

    tile_slice: Pointer
    token: Index  # its number in the tile
    tokens: Index  # in the tile


class Packed(NamedTuple):
    """The buffers of packed inputs."""

    tiles: np.ndarray
    column_scales: np.ndarray  # of a smoothed form; for the others, `tiles` stands in and is never read


@dataclass(frozen=True)
class MatmulForm:
    """The base of the number forms. Each packs inputs, unpacks weights and has a GEMM micro-kernel."""

    tile: ClassVar[tuple[int, int]]  # GEMM's register tile: (strips of weight rows, tokens)
    extra_words: ClassVar[int]  # words after a slice's steps, such as a scale, for each token or row

    slice_values: int  # columns in a slice
    steps: int  # words that hold those values, for each token or row
    # Whether a matmul scales its columns before rounding them, as `smoothing.py` describes.
    is_smoothed: bool = field(default=False, kw_only=True)

    @property
    def arithmetic(self) -> str:
        """The name of the multiplied type, such as "int8", under which a profile counts operations."""
        return str(self).split()[0]

    def words(self, values: Any) -> Any:
        """Return the words that `values` columns take for each token or row. They must be whole slices."""
        return values // self.slice_values * (self.steps + self.extra_words)

    def slice_at(self, format: Format, position: Value) -> Value:
        """Return the number of the slice that comes at `position` in the order of summation."""
        return position

    def pack(self, span: Pointer, slices: Pointer, token: Value, tokens: Value) -> None:
        """Pack one span of f32 inputs into `slices`, as token number `token` of a tile of `tokens`."""
        raise NotImplementedError

    def unpack(self, format: Format, rows: list[Pointer], start: Value, end: Value, strip: Pointer) -> None:
        """Unpack columns `start` to `end` of `LANES` weight rows into their strip of a panel."""
        raise NotImplementedError

    def multiply(self, totals: Totals, panel_slice: Pointer, tile_slice: Pointer) -> None:
        """Emit the micro-kernel: add one slice of a panel times one slice of a tile to the register tile."""
        raise NotImplementedError


@dataclass(frozen=True)
class FloatForm(MatmulForm):
    """The f32 and bf16 forms, which need no scales."""

    tile = ISA.float_tile
    extra_words = 0

    operands: Operands

    @staticmethod
    def of(operands: Operands) -> "FloatForm":
        return FloatForm(16 * operands.per_word, 16, operands)

    def __str__(self) -> str:
        return str(self.operands)

    def pack(self, span: Pointer, slices: Pointer, token: Value, tokens: Value) -> None:
        for word in range(0, self.words(SPAN), LANES):
            target = slices + (word // self.steps * tokens + token) * self.steps
            target.store(word % self.steps, self.operands.load(span, word))

    def unpack(self, format: Format, rows: list[Pointer], start: Value, end: Value, strip: Pointer) -> None:
        write_columns(format, self.operands, rows, start, end, strip, self.tile[0] * LANES)

    def multiply(self, totals: Totals, panel_slice: Pointer, tile_slice: Pointer) -> None:
        height = self.tile[0] * LANES
        for first in loop(0, self.steps, 4):
            splats = [ISA.splats(tile_slice + first + token * self.steps) for token in range(len(totals))]
            for step in range(4):
                words = panel_slice + first * height + step * height
                self.operands.accumulate(
                    totals, map(next, splats), [words.load(row, LANES) for row in range(0, height, LANES)]
                )
                keep_order()


@dataclass(frozen=True)
class ScaledForm(MatmulForm):
    """The base of the forms that round each slice to narrow numbers, and keep a scale beside them."""

    def pack_slices(self, slices: Sequence[Value], places: Sequence[TilePlace]) -> None:
        """Round several slices of f32 inputs, and store each at its place. Their count is a power of two."""
        raise NotImplementedError

    def round_strip(self, columns: Pointer, target: Pointer, largest: float | None = None) -> None:
        """Round one slice of a strip, from f32 [column][row], into a panel. `largest` bounds it, if that is known."""
        raise NotImplementedError

    def pack(self, span: Pointer, slices: Pointer, token: Value, tokens: Value) -> None:
        starts = range(0, SPAN, self.slice_values)
        places = [TilePlace(slices + tokens * self.words(start), token, tokens) for start in starts]
        self.pack_slices([span.load(start, self.slice_values) for start in starts], places)

    def store_inputs(self, place: TilePlace, codes: Value, extras: Sequence[Value]) -> None:
        """Store one token's slice in a tile: its codes, and its scalar for each of the extra words."""
        (place.tile_slice + place.token * self.steps).store(0, codes)
        for step, extra in enumerate(extras, self.steps):
            place.tile_slice[step * place.tokens + place.token] = extra

    def unpack(self, format: Format, rows: list[Pointer], start: Value, end: Value, strip: Pointer) -> None:
        """Unpack any format by way of f32. The forms have quicker ways for the formats that suit them."""
        self.requantize(format, rows, start, end, strip, None)

    def requantize(
        self, format: Format, rows: list[Pointer], start: Value, end: Value, strip: Pointer, scales: Pointer | None
    ) -> None:
        """Unpack by dequantizing the weights, multiplying each column by its entry of `scales`, and rounding them."""
        height = self.tile[0] * LANES
        span = local(F32, SPAN * LANES)  # the dequantized weights, [column][row]
        for first in loop(start, end, SPAN):
            with when(first + SPAN > end):
                for offset in loop(0, SPAN * LANES, LANES):
                    span.store(offset, constant(F32, 0, LANES))
            write_columns(format, Operands.F32, rows, first, minimum(first + SPAN, end), span, LANES)
            if scales is not None:
                for column in loop(0, SPAN):
                    span.store(column * LANES, span.load(column * LANES, LANES) * scales[first + column])
            for offset in loop(0, SPAN, self.slice_values):
                self.round_strip(span + offset * LANES, strip + self.words(first - start + offset) * height)


def write_columns(
    format: Format, operands: Operands, rows: list[Pointer], start: Value, end: Value, target: Pointer, stride: int
) -> None:
    """Write columns `start` to `end` of `LANES` weight rows, transposed, as vectors of words `stride` apart.

    For float weights, a partial last slice is padded with zeros.
    """
    values_per_word = operands.per_word

    def write(column: Value, steps: Iterable[Value]) -> None:
        for step, words in enumerate(steps):
            (target + (column - start) // values_per_word * stride).store(step * stride, words)

    def write_square(column: Value, masked: bool) -> None:
        """Transpose and write `LANES` words of each row of float weights."""
        assert isinstance(format, FloatFormat)
        places = [column + part * LANES for part in range(values_per_word)]
        masks = [first_lanes(end - place, LANES) if masked else None for place in places]
        loaded = [[format.floats(row, place, mask) for place, mask in zip(places, masks, strict=True)] for row in rows]
        write(column, transpose([operands.words(floats) for floats in loaded]))

    if isinstance(format, QuantFormat):
        assert operands is Operands.F32
        for column, block in blocks_of(rows, format, start, end):
            write(column, format.floats(block))
        return
    slice_values = FloatForm.of(operands).slice_values
    whole = end // slice_values * slice_values
    for column in loop(start, whole, values_per_word * LANES):
        write_square(column, masked=False)
    for column in loop(whole, select(whole < end, whole + slice_values, whole), values_per_word * LANES):
        write_square(column, masked=True)


@kernel
def pack_inputs(
    item: WorkItem, x: Rows, grouping: GroupsArgs, tile_size: Int, packed: Floats, scales: Floats, *, form: MatmulForm
) -> None:
    """Pack f32 rows into tiles of `tile_size` tokens in `form`. With 0, the size is each group's GEMV batch size.

    A group's last tile is padded by repeating its last token, and a row's last span is padded with zeros.
    """
    group, item_in_group = grouping.locate(item.number)
    tile_tokens = select(tile_size > 0, tile_size, group.batch_size)
    packed += tile_words(form, x.width, group.first_packed(select(tile_size > 0, tile_size, BATCH_SIZES[-1])))
    spans = (x.width + SPAN - 1) // SPAN
    parts = (spans + ITEM_SPANS - 1) // ITEM_SPANS
    first = item_in_group % parts * ITEM_SPANS
    padded = item.scratch(F32, SPAN)
    for tile in loop(item_in_group // parts, (group.tokens + tile_tokens - 1) // tile_tokens, grouping.items // parts):
        for token in loop(0, tile_tokens):
            row, next_row = (x.row(group.source(tile * tile_tokens + token + ahead)) for ahead in (0, 1))
            for number in loop(first, minimum(first + ITEM_SPANS, spans)):
                (next_row + number * SPAN).prefetch(4 * SPAN, locality=2)
                span = Variable((row + number * SPAN).address)
                count = x.width - number * SPAN
                with when(count < SPAN):
                    padded.store(0, constant(F32, 0, SPAN))
                    for offset, mask in vectors(count, LANES):
                        padded.store(offset, row.load(number * SPAN + offset, LANES, mask))
                    span.value = padded.address
                if form.is_smoothed:
                    padded.store(0, Pointer.at(span.value, F32).load(0, SPAN) / scales.load(number * SPAN, SPAN))
                    span.value = padded.address
                slices = packed + (tile * spans + number) * tile_tokens * form.words(SPAN)
                form.pack(Pointer.at(span.value, F32), slices, token, tile_tokens)


def tile_words(form: MatmulForm, width: Any, tile_tokens: Any) -> Any:
    """Return the words that `tile_tokens` packed tokens take, which is the stride from one tile to the next."""
    return (width + SPAN - 1) // SPAN * form.words(SPAN) * tile_tokens


def pack(program: Program, x: np.ndarray, groups: Groups, form: MatmulForm, tile_tokens: int) -> Packed:
    """Add the packing of `x` to the program, and return its buffers. `tile_tokens` 0 packs in GEMV batches."""
    largest_tile = tile_tokens or BATCH_SIZES[-1]
    width = x.shape[1]
    packed = program.bytes(4 * tile_words(form, width, len(groups.sources) + len(groups.table) * largest_tile))
    items, grouping = groups.with_items(ceil_div(groups.mean_size, largest_tile) * ceil_div(width, SPAN * ITEM_SPANS))
    scales = column_scales(program, x) if form.is_smoothed else packed
    program.add(pack_inputs(form=form), items, x, grouping, tile_tokens, packed, scales)
    return Packed(packed, scales)
