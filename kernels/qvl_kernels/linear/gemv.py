"""The product for a few tokens, as in decoding: weights go from the file's blocks through registers, once."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from qvl_kernels.formats import FloatFormat, QuantFormat
from qvl_kernels.isa import LANES
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.lanes import reduce_each
from qvl_kernels.linear.byte_form import ByteForm
from qvl_kernels.linear.epilogue import Epilogue
from qvl_kernels.linear.forms import tile_words
from qvl_kernels.linear.groups import BATCHES, Group, Grouping, Groups
from qvl_kernels.linear.matrix import Matrix, MatrixArgs, blocks_of
from qvl_kernels.program import Program, ceil_div
from qvl_kernels.vector import (
    F32,
    Floats,
    Int,
    Pointer,
    Rows,
    Value,
    Variable,
    cases,
    constant,
    first_lanes,
    fma,
    join,
    keep_order,
    loop,
    minimum,
)

STRIP = 16  # rows that are finished together: one cache line of output
PIECE_BYTES = 48 << 10  # small enough that threads end together, large enough to hide the claiming
FLOAT_PREFETCH = 4096  # bytes ahead; hardware prefetchers stop at each page's end
# The strip after the next goes to the second cache. On a Zen 5 whose memory was busy, decoding was 1.5 to 2 times as
# fast for it. Narrower CPUs have not been timed with it, and have fewer instructions to spare.
TWO_STAGE_PREFETCH = LANES == 16
FLOAT_STEP = 64  # values: whole cache lines


def _batches(
    piece: WorkItem, number: Value, group: Group, weights: MatrixArgs, piece_rows: Value, output: Epilogue
) -> Iterator[tuple[Value, Value, int, Pointer]]:
    """Yield (first row, first token, tokens, sums) for each strip and batch, and write out the sums [token][row]."""
    sums = piece.scratch(F32, BATCHES[-1] * STRIP)
    batch = group.batch
    for first_row in loop(number * piece_rows, minimum((number + 1) * piece_rows, weights.height), STRIP):
        for first_token in loop(0, group.tokens, batch):
            for tokens in cases(batch, BATCHES):
                yield first_row, first_token, tokens, sums
            for token in loop(0, minimum(group.tokens - first_token, batch)):
                output.of(group).write(first_token + token, first_row, STRIP, sums + token * STRIP)


@kernel
def direct(
    piece: WorkItem,
    stack: MatrixArgs,
    packed: Floats,
    groups: Grouping,
    piece_rows: Int,
    output: Epilogue,
    *,
    format: QuantFormat,
) -> None:
    group, own = groups.locate(piece.number)
    form = ByteForm.exactly(format)
    weights = stack.of(group)
    for first_row, first_token, tokens, sums in _batches(piece, own, group, weights, piece_rows, output):
        tile = packed + tile_words(form, weights.width, group.first_packed(BATCHES[-1]) + first_token)
        for row in loop(0, STRIP, LANES):
            rows = weights.strip(first_row + row)
            totals = [[Variable(constant(F32, 0, LANES))] for _ in range(tokens)]
            for column, block in blocks_of(rows, format, 0, weights.width):
                # Memory is fastest in order, so the next strip is fetched front to back, a share with each run.
                upcoming = rows[0] + LANES * (weights.row_bytes + block.start)
                lines = np.arange(0, LANES * format.block_bytes, 64)
                shares = np.array_split(lines, format.block_values // format.run_values)
                for number, run, share in zip(format.run_numbers, format.unpack(block), shares, strict=True):
                    for line in share.tolist():
                        if TWO_STAGE_PREFETCH:
                            (upcoming + line + LANES * weights.row_bytes).prefetch(locality=2)
                        (upcoming + line).prefetch()
                    inputs = tile + form.words(column) * tokens + form.words(number * form.slice_values) * tokens
                    dots = form.start_sums(tokens, 1, inputs)
                    form.add_products(dots, ([codes] for codes in form.codes_for_dot(run)), inputs)
                    form.add_scaled(totals, dots, [run.scale], [run.minimum], inputs)
                    keep_order()
            for token, [total] in enumerate(totals):
                sums.store(token * STRIP + row, total.value)


@kernel
def direct_floats(
    piece: WorkItem,
    stack: MatrixArgs,
    x: Rows,
    groups: Grouping,
    piece_rows: Int,
    output: Epilogue,
    *,
    format: FloatFormat,
) -> None:
    """Here lanes run along a row. Two rows share each load of inputs."""
    lane_sums = piece.scratch(F32, BATCHES[-1] * STRIP * LANES)  # [token][row][lane]
    group, own = groups.locate(piece.number)
    weights = stack.of(group)
    for first_row, first_token, tokens, sums in _batches(piece, own, group, weights, piece_rows, output):
        inputs = [x.row(group.source(first_token + token)) for token in range(tokens)]
        for row in loop(0, STRIP, 2):
            pair = [weights.row(first_row + row + each) for each in range(2)]
            totals = [[Variable(constant(F32, 0, LANES)) for _ in pair] for _ in inputs]
            whole = weights.width // FLOAT_STEP * FLOAT_STEP
            for column in loop(0, whole, FLOAT_STEP):
                upcoming = pair[1] + 2 * format.bytes_of(column) + FLOAT_PREFETCH
                upcoming.prefetch(2 * format.bytes_of(FLOAT_STEP), locality=2)
                for offset in range(0, FLOAT_STEP, LANES):
                    _add_floats(totals, format, pair, inputs, column + offset, None)
            for column in loop(whole, weights.width, LANES):
                _add_floats(totals, format, pair, inputs, column, first_lanes(weights.width - column, LANES))
            for token, token_totals in enumerate(totals):
                lane_sums.store((token * STRIP + row) * LANES, join([total.value for total in token_totals]))
        for first in loop(0, tokens * STRIP, LANES):
            sums.store(first, reduce_each(lane_sums.load(first * LANES, LANES * LANES).split(LANES)))


def _add_floats(
    totals: list[list[Variable]],
    format: FloatFormat,
    rows: list[Pointer],
    inputs: list[Pointer],
    column: Value,
    mask: Value | None,
) -> None:
    weights = [format.floats(row, column, mask) for row in rows]
    for token_totals, token in zip(totals, inputs, strict=True):
        values = token.load(column, LANES, mask)
        for total, row_weights in zip(token_totals, weights, strict=True):
            total.value = fma(row_weights, values, total.value)


def add_gemv(
    program: Program, inputs: np.ndarray, groups: Groups, matrix: Matrix, output: tuple[Any, ...], cost: float
) -> None:
    """`inputs` are float rows for a float matrix, and for a quantized one packed in batches."""
    quantized = isinstance(matrix.format, QuantFormat)
    variant = (direct if quantized else direct_floats)(format=matrix.format)
    piece_rows = STRIP * ceil_div(PIECE_BYTES, STRIP * matrix.blocks.shape[-1])
    pieces, grouping = groups.with_pieces(ceil_div(matrix.height, piece_rows))
    arguments = matrix.weights, inputs, grouping, piece_rows, output
    program.add(variant, pieces, *arguments, cost=cost, arithmetic="int8" if quantized else "f32")
