"""The product for many tokens, as in prefill and vision: all tokens pass one unpacked panel of weights at a time."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np

from qvl_kernels.formats import Format
from qvl_kernels.isa import ISA, LANES
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.linear.epilogue import Epilogue
from qvl_kernels.linear.forms import SPAN, MatmulForm, tile_words
from qvl_kernels.linear.groups import Grouping, Groups
from qvl_kernels.linear.matrix import Matrix, MatrixArgs
from qvl_kernels.program import Program, ceil_div
from qvl_kernels.vector import (
    F32,
    I8,
    Floats,
    Int,
    Pointer,
    Value,
    Variable,
    constant,
    index,
    loop,
    minimum,
    select,
    when,
)

PANEL_BYTES = 64 << 10  # anything from 32 to 128 KB is as fast on Zen 5; longer rows are done in several chunks
PIECE_TILES = 256  # tiles of tokens that share one unpacking
INPUT_PREFETCH = 512  # words ahead


def _multiply_tile(
    format: Format,
    form: MatmulForm,
    panel: Pointer,
    inputs: Pointer,
    slices: Value,
    sums: Pointer,
    each_slice: Callable[[], None],
) -> None:
    """sums[token][row] += the products of that many slices."""
    (strips, tokens) = form.tile
    words = form.words(form.slice_values)
    places = [[sums + (token * strips + strip) * LANES for strip in range(strips)] for token in range(tokens)]
    in_registers = not form.extra_words or 2 * strips * tokens + 4 <= ISA.registers  # beside the integer sums
    totals = [[Variable(place.load(0, LANES), None if in_registers else place) for place in row] for row in places]
    for turn in loop(0, slices):
        number = form.slice_at(format, turn)
        tile_slice = inputs + number * (words * tokens)
        (tile_slice + INPUT_PREFETCH).prefetch(4 * words * tokens)
        each_slice()
        form.multiply(totals, panel + number * (words * strips * LANES), tile_slice)
    for place, total in zip(chain(*places), chain(*totals), strict=True):
        place.store(0, total.value)


def _multiply_panel(
    piece: WorkItem,
    format: Format,
    form: MatmulForm,
    weights: MatrixArgs,
    first_row: Value,
    packed: Pointer,
    output: Epilogue,
) -> None:
    """By all of the output's tokens."""
    height = form.tile[0] * LANES
    tokens = form.tile[1]
    max_spans = max(1, PANEL_BYTES // (4 * form.words(SPAN) * height))
    panel = piece.scratch(F32, max_spans * form.words(SPAN) * height)
    all_sums = piece.scratch(F32, PIECE_TILES * tokens * height)

    tiles = (output.rows.height + tokens - 1) // tokens
    spans = (weights.width + SPAN - 1) // SPAN
    chunks = (spans + max_spans - 1) // max_spans
    chunk_values = (spans + chunks - 1) // chunks * SPAN

    # The next piece's weights are fetched a few lines at a time, in the shadow of this one's arithmetic.
    upcoming = Variable(weights.row(first_row + height).address)
    upcoming_end = upcoming.value + height * weights.row_bytes
    share = index(height * form.slice_values * format.block_bytes // format.block_values) // tiles + 1

    def fetch_upcoming() -> None:
        for line in loop(upcoming.value, minimum(upcoming.value + share, upcoming_end), 64):
            Pointer.at(line, I8).prefetch(locality=2)
            upcoming.value = line + 64

    for start in loop(0, weights.width, chunk_values):
        end = minimum(start + chunk_values, weights.width)
        slices = (end - start + form.slice_values - 1) // form.slice_values
        is_last = end.equals(weights.width)
        for strip in loop(0, height, LANES):
            form.unpack(format, weights.strip(first_row + strip), start, end, panel + strip)
        for tile in loop(0, tiles):
            first_token = tile * tokens
            sums = all_sums + select(chunks > 1, tile * tokens * height, 0)
            with when(start.equals(0)):
                for offset in range(0, tokens * height, LANES):
                    sums.store(offset, constant(F32, 0, LANES))
            with when(is_last):
                for token in range(tokens):
                    (output.rows.row(first_token + token) + first_row).prefetch(4 * height)
            inputs = packed + tile * tile_words(form, weights.width, tokens) + form.words(start) * tokens
            _multiply_tile(format, form, panel, inputs, slices, sums, fetch_upcoming)
            with when(is_last):
                for each in loop(0, minimum(output.rows.height - first_token, tokens)):
                    output.write(first_token + each, first_row, height, sums + each * height)


@kernel
def tiled(
    piece: WorkItem,
    stack: MatrixArgs,
    packed: Floats,
    groups: Grouping,
    run: Int,
    output: Epilogue,
    *,
    format: Format,
    form: MatmulForm,
) -> None:
    """A piece is one panel, and a `run` of its group's tokens."""
    (group, own) = groups.locate(piece.number)
    height = form.tile[0] * LANES
    panels = (stack.height + height - 1) // height
    skipped = own // panels * run
    part = group._replace(first=group.first + skipped, tokens=minimum(group.tokens - skipped, run))
    with when(part.tokens > 0):
        inputs = packed + tile_words(form, stack.width, part.first_packed(form.tile[1]))
        _multiply_panel(piece, format, form, stack.of(part), own % panels * height, inputs, output.of(part))


def add_gemm(
    program: Program,
    packed: np.ndarray,
    groups: Groups,
    form: MatmulForm,
    matrix: Matrix,
    output: tuple[Any, ...],
    cost: float,
) -> None:
    tiles = ceil_div(groups.sizes[-1], form.tile[1])
    panels = ceil_div(matrix.height, form.tile[0] * LANES)
    runs = max(ceil_div(tiles, PIECE_TILES), min(tiles, ceil_div(program.compute.threads, panels * len(groups.table))))
    piece_tiles = ceil_div(tiles, runs)
    pieces, grouping = groups.with_pieces(panels * ceil_div(tiles, piece_tiles))
    arguments = matrix.weights, packed, grouping, piece_tiles * form.tile[1], output
    program.add(tiled(format=matrix.format, form=form), pieces, *arguments, cost=cost, arithmetic=form.arithmetic)
