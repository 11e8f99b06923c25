"""The product for many tokens, as in prefill and vision: a thread unpacks one panel of weights, and all tokens pass it."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from qvl_kernels.formats import SPAN, Format
from qvl_kernels.isa import LANES
from qvl_kernels.kernel import Piece, kernel
from qvl_kernels.products.inputs import input_span
from qvl_kernels.products.matrix import Matrix, Weights
from qvl_kernels.products.output import Output
from qvl_kernels.products.panels import Form
from qvl_kernels.program import Program, ceil_div
from qvl_kernels.vector import (
    F32,
    I8,
    Floats,
    Int,
    Pointer,
    Rows,
    Value,
    Variable,
    constant,
    loop,
    minimum,
    select,
    when,
)

PANEL_BYTES = (
    int(os.environ.get("PB", 256)) << 10
)  # stays in the second-level cache; longer rows are done in several chunks
PIECE_TILES = int(os.environ.get("PT", 256))  # tiles of tokens that share one unpacking


def _tile_words(form: Form, spans: Any) -> Any:
    return spans * (SPAN // form.slice_values * form.tile_slice)


@kernel
def pack_tiles(piece: Piece, x: Rows, spans: Int, packed: Floats, *, form: Form) -> None:
    for token in loop(0, form.tokens):
        row = x.row(minimum(piece.number * form.tokens + token, x.height - 1))
        for number in loop(0, spans):
            (row + number * SPAN + 2 * SPAN).prefetch(4 * SPAN)
            span = input_span(piece, row, number * SPAN, number * SPAN, x.width)
            form.pack(span, packed + _tile_words(form, piece.number * spans + number), token)


@kernel
def tiled(
    piece: Piece, weights: Weights, packed: Floats, piece_tiles: Int, output: Output, *, format: Format, form: Form
) -> None:
    span_words = SPAN // form.slice_values * form.panel_slice
    most_spans = max(1, PANEL_BYTES // (4 * span_words))
    margined = piece.scratch(F32, (1 + most_spans) * span_words)  # a last span that steps back may start in the margin
    panel = margined + span_words
    tile_sums = form.tokens * form.height
    all_sums = piece.scratch(F32, PIECE_TILES * tile_sums)

    panels = (weights.height + form.height - 1) // form.height
    first_row, first_tile = piece.number % panels * form.height, piece.number // panels * piece_tiles
    tiles = minimum((output.rows.height + form.tokens - 1) // form.tokens - first_tile, piece_tiles)
    spans = (weights.width + SPAN - 1) // SPAN
    chunks = (spans + most_spans - 1) // most_spans
    chunk_values = (spans + chunks - 1) // chunks * SPAN

    # The next piece's weights are fetched a line at a time, in the shadow of this one's arithmetic.
    upcoming = Variable(weights.row(first_row + form.height).address)
    upcoming_end = upcoming.value + form.height * weights.row_bytes

    def fetch_upcoming() -> None:
        Pointer.at(upcoming.value, I8).prefetch(locality=2)
        upcoming.value = minimum(upcoming.value + 64, upcoming_end)

    for start in loop(0, weights.width, chunk_values):
        end = minimum(start + chunk_values, weights.width)
        slices = (end - start + form.slice_values - 1) // form.slice_values
        for word in loop((slices - 1) * form.panel_slice, slices * form.panel_slice, LANES):
            panel.store(word, constant(F32, 0, LANES))  # the row may end inside this slice
        for strip in loop(0, form.height, LANES):
            for column in loop(start, end, SPAN):
                at = weights.span_start(column)

                def span_of(row: Value) -> Pointer:
                    return weights.row(first_row + strip + row) + format.bytes_of(at)  # noqa: B023

                form.unpack(piece, format, span_of, margined + strip, at + SPAN - start)

        for tile in loop(0, tiles):
            first_token = (first_tile + tile) * form.tokens
            sums = all_sums + select(chunks > 1, tile * tile_sums, 0)
            with when(start.equals(0)):
                sums.store(0, constant(F32, 0, tile_sums))
            with when(end.equals(weights.width)):
                for token in range(form.tokens):
                    (output.rows.row(first_token + token) + first_row).prefetch(4 * form.height)
            inputs = packed + _tile_words(form, (first_tile + tile) * spans + start // SPAN)
            form.multiply(panel, inputs, slices, sums, fetch_upcoming)
            with when(end.equals(weights.width)):
                for each in loop(0, minimum(output.rows.height - first_token, form.tokens)):
                    output.write(first_token + each, first_row, form.height, sums + each * form.height)


@dataclass(frozen=True)
class TiledPath:
    form: Form

    def pack(self, program: Program, x: np.ndarray, matrix: Matrix) -> np.ndarray:
        tiles = ceil_div(len(x), self.form.tokens)
        packed = program.bytes(4 * _tile_words(self.form, tiles * matrix.spans))
        program.add(pack_tiles(form=self.form), tiles, x, matrix.spans, packed)
        return packed

    def multiply(
        self, program: Program, packed: np.ndarray, matrix: Matrix, output: tuple[Any, ...], cost: float
    ) -> None:
        tiles, panels = ceil_div(len(output[0]), self.form.tokens), ceil_div(matrix.height, self.form.height)
        runs = max(ceil_div(tiles, PIECE_TILES), min(tiles, ceil_div(program.compute.threads, panels)))
        piece_tiles = ceil_div(tiles, runs)
        pieces = panels * ceil_div(tiles, piece_tiles)
        arguments = matrix.weights, packed, piece_tiles, output
        program.add(
            tiled(format=matrix.format, form=self.form), pieces, *arguments, cost=cost, arithmetic=self.form.arithmetic
        )
