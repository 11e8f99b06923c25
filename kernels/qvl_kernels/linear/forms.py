"""The number forms in which inputs and weights meet, and packing inputs into one.

Both sides are cut along the row into slices, and offsets count 32-bit words.
A slice of a tile of inputs is [token][step]. A slice of a panel of weights is [step][row], so a lane is an output.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import numpy as np

from qvl_kernels.formats import FloatFormat, Format, QuantFormat
from qvl_kernels.isa import ISA, LANES
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.lanes import transpose
from qvl_kernels.linear.groups import BATCHES, Grouping, Groups
from qvl_kernels.linear.matrix import blocks_of
from qvl_kernels.operands import Operands
from qvl_kernels.program import Program, ceil_div
from qvl_kernels.vector import (
    F32,
    Floats,
    Int,
    Pointer,
    Rows,
    Value,
    Variable,
    constant,
    first_lanes,
    keep_order,
    loop,
    minimum,
    select,
    vectors,
    when,
)

SPAN = 256  # inputs that are packed at a time
PIECE_SPANS = 16
Totals: TypeAlias = Sequence[Sequence[Variable]]  # a register tile: [token][vector of weight rows]


@dataclass(frozen=True)
class MatmulForm:
    tile: ClassVar[tuple[int, int]]  # of the tiled product: (vectors of weight rows, tokens)
    extra_words: ClassVar[int]  # after a slice's steps, for each token or row

    slice_values: int
    steps: int  # the words that hold them

    @property
    def arithmetic(self) -> str:
        return str(self).split()[0]

    def words(self, values: Any) -> Any:
        """What so many values, a whole number of slices, take for each token or row."""
        return values // self.slice_values * (self.steps + self.extra_words)

    def slice_at(self, format: Format, turn: Value) -> Value:
        """The order in which a row's slices are summed."""
        return turn

    def pack(self, span: Pointer, slices: Pointer, token: Value, tokens: Value) -> None:
        """Write a span of one token's inputs into its tile."""
        raise NotImplementedError

    def unpack(self, format: Format, rows: list[Pointer], start: Value, end: Value, strip: Pointer) -> None:
        """Write these columns of `LANES` weight rows into their strip of a panel."""
        raise NotImplementedError

    def multiply(self, totals: Totals, panel_slice: Pointer, tile_slice: Pointer) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class FloatForm(MatmulForm):
    tile = ISA.float_tile
    extra_words = 0

    operands: Operands

    @staticmethod
    def of(operands: Operands) -> "FloatForm":
        return FloatForm(16 * operands.value, 16, operands)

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


def write_columns(
    format: Format, operands: Operands, rows: list[Pointer], start: Value, end: Value, target: Pointer, stride: int
) -> None:
    """These columns of `LANES` weight rows, as vectors of words `stride` apart. Zeros fill up a float slice."""
    depth = operands.value

    def write(column: Value, steps: Iterable[Value]) -> None:
        for step, words in enumerate(steps):
            (target + (column - start) // depth * stride).store(step * stride, words)

    def write_square(column: Value, masked: bool) -> None:
        assert isinstance(format, FloatFormat)
        places = [column + each * LANES for each in range(depth)]
        masks = [first_lanes(end - place, LANES) if masked else None for place in places]
        loaded = [[format.floats(row, *each) for each in zip(places, masks, strict=True)] for row in rows]
        write(column, transpose([operands.words(floats) for floats in loaded]))

    if isinstance(format, QuantFormat):
        assert operands is Operands.F32
        for column, block in blocks_of(rows, format, start, end):
            write(column, format.floats(block))
        return
    slice_values = FloatForm.of(operands).slice_values
    whole = end // slice_values * slice_values
    for column in loop(start, whole, depth * LANES):
        write_square(column, masked=False)
    for column in loop(whole, select(whole < end, whole + slice_values, whole), depth * LANES):
        write_square(column, masked=True)


@kernel
def pack_inputs(
    piece: WorkItem, x: Rows, grouping: Grouping, tile_size: Int, packed: Floats, *, form: MatmulForm
) -> None:
    """A last tile repeats the last token, and a last span ends in zeros."""
    group, own = grouping.locate(piece.number)
    tile_tokens = select(tile_size > 0, tile_size, group.batch)
    packed += tile_words(form, x.width, group.first_packed(select(tile_size > 0, tile_size, BATCHES[-1])))
    spans = (x.width + SPAN - 1) // SPAN
    parts = (spans + PIECE_SPANS - 1) // PIECE_SPANS
    first = own % parts * PIECE_SPANS
    padded = piece.scratch(F32, SPAN)
    for tile in loop(own // parts, (group.tokens + tile_tokens - 1) // tile_tokens, grouping.pieces // parts):
        for token in loop(0, tile_tokens):
            row, upcoming = (x.row(group.source(tile * tile_tokens + token + ahead)) for ahead in (0, 1))
            for number in loop(first, minimum(first + PIECE_SPANS, spans)):
                (upcoming + number * SPAN).prefetch(4 * SPAN, locality=2)
                span = Variable((row + number * SPAN).address)
                count = x.width - number * SPAN
                with when(count < SPAN):
                    padded.store(0, constant(F32, 0, SPAN))
                    for offset, mask in vectors(count, LANES):
                        padded.store(offset, row.load(number * SPAN + offset, LANES, mask))
                    span.value = padded.address
                slices = packed + (tile * spans + number) * tile_tokens * form.words(SPAN)
                form.pack(Pointer.at(span.value, F32), slices, token, tile_tokens)


def tile_words(form: MatmulForm, width: Any, tile_tokens: Any) -> Any:
    """How far apart packed tiles lie."""
    return (width + SPAN - 1) // SPAN * form.words(SPAN) * tile_tokens


def pack(program: Program, x: np.ndarray, groups: Groups, form: MatmulForm, tile_tokens: int) -> np.ndarray:
    """With `tile_tokens` 0, each group's tiles are its batches."""
    largest_tile = tile_tokens or BATCHES[-1]
    width = x.shape[1]
    packed = program.bytes(4 * tile_words(form, width, len(groups.sources) + len(groups.table) * largest_tile))
    pieces, grouping = groups.with_pieces(ceil_div(groups.typical, largest_tile) * ceil_div(width, SPAN * PIECE_SPANS))
    program.add(pack_inputs(form=form), pieces, x, grouping, tile_tokens, packed)
    return packed
