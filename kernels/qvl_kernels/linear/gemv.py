"""GEMV, the matmul for a few tokens, as in decode.

Weights go straight from the file's blocks into registers, without an unpacked copy, and are read from memory once.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from qvl_kernels.formats import FloatFormat, QuantBlock, QuantFormat
from qvl_kernels.isa import LANES
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.lanes import reduce_each
from qvl_kernels.linear.byte_form import ByteForm
from qvl_kernels.linear.epilogue import Epilogue
from qvl_kernels.linear.forms import tile_words
from qvl_kernels.linear.groups import BATCH_SIZES, Group, Groups, GroupsArgs
from qvl_kernels.linear.matrix import Matrix, MatrixArgs, blocks_of
from qvl_kernels.program import Call, ceil_div
from qvl_kernels.vector import (
    F32,
    I8,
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
    select,
)

Sizes: TypeAlias = tuple[int, ...]  # those of `BATCH_SIZES` that a variant has code for

EPILOGUE_ROWS = 16  # weight rows whose sums go through the epilogue together: one cache line of output
ITEM_BYTES = 48 << 10  # of weights in a work item, which is enough to hide the cost of claiming it
MIN_ITEMS = 8  # for each thread, so that the threads finish together; a small matrix has smaller items
FLOAT_PREFETCH = 4096  # bytes ahead to prefetch float weights; hardware prefetchers stop at each page's end
# Whether to also prefetch the strip after the next into L2. On Zen 5 this makes GEMV from 10% faster to twice as fast
# when other programs keep memory busy. On Zen 3 it is up to 12% slower, and Arm has not been timed with it.
TWO_STAGE_PREFETCH = LANES == 16
# The longest row whose strip is prefetched into L1. Longer ones would be evicted before their use: on Zen 4 with AVX2,
# rows of 11,008 weights are 20-45% faster from L2.
L1_ROW_BYTES = 1800
FLOAT_STEP = 64  # float weights of a row in one loop iteration: a whole number of cache lines


def _batches(
    item: WorkItem, number: Value, group: Group, weights: MatrixArgs, item_rows: Value, epilogue: Epilogue, sizes: Sizes
) -> Iterator[tuple[Value, Value, int, Pointer]]:
    """Emit the loops over a work item's weight rows, `EPILOGUE_ROWS` at a time, and over its batches of tokens.

    Yields (first row, first token, batch size, sums). The caller fills `sums[token][row]`, and the epilogue follows.
    """
    sums = item.scratch(F32, BATCH_SIZES[-1] * EPILOGUE_ROWS)
    batch_size = group.batch_size
    for first_row in loop(number * item_rows, minimum((number + 1) * item_rows, weights.height), EPILOGUE_ROWS):
        for first_token in loop(0, group.tokens, batch_size):
            for tokens in cases(batch_size, sizes):
                yield first_row, first_token, tokens, sums
            for token in loop(0, minimum(group.tokens - first_token, batch_size)):
                epilogue.of(group).write(first_token + token, first_row, EPILOGUE_ROWS, sums + token * EPILOGUE_ROWS)


def _prefetch_targets(block: QuantBlock, row_bytes: Value, idle: Pointer) -> tuple[Pointer, Pointer]:
    """Return the addresses from which this block's turn prefetches `LANES` blocks' bytes into L1, and into L2.

    Sequential reads are fastest, so the next strip is prefetched in order, from its first byte to its last. A prefetch
    that is not wanted goes to `idle`, which is already cached, because that costs less than a branch.
    """
    next_strip = (block.rows[0] + LANES * (row_bytes + block.start)).address
    second_stage = next_strip + LANES * row_bytes if TWO_STAGE_PREFETCH else idle.address
    fits = row_bytes <= L1_ROW_BYTES
    return Pointer.at(select(fits, next_strip, idle.address), I8), Pointer.at(
        select(fits, second_stage, next_strip), I8
    )


@kernel
def gemv(
    item: WorkItem,
    stack: MatrixArgs,
    packed: Floats,
    groups: GroupsArgs,
    item_rows: Int,
    epilogue: Epilogue,
    *,
    format: QuantFormat,
    sizes: Sizes,
) -> None:
    """The GEMV kernel for quantized weights: their own codes times int8 inputs, with one weight row to a lane.

    One work item does `item_rows` weight rows for all tokens of one group.
    """
    group, item_in_group = groups.locate(item.number)
    form = ByteForm.with_stored_codes(format)
    weights = stack.of(group)
    for first_row, first_token, tokens, sums in _batches(
        item, item_in_group, group, weights, item_rows, epilogue, sizes
    ):
        tile = packed + tile_words(form, weights.width, group.first_packed(BATCH_SIZES[-1]) + first_token)
        for row in loop(0, EPILOGUE_ROWS, LANES):
            rows = weights.strip(first_row + row)
            totals = [[Variable(constant(F32, 0, LANES))] for _ in range(tokens)]
            for column, block in blocks_of(rows, format, 0, weights.width):
                to_l1, to_l2 = _prefetch_targets(block, weights.row_bytes, idle=tile)
                lines = np.arange(0, LANES * format.block_bytes, 64)
                line_parts = np.array_split(lines, format.block_values // format.sub_block_values)
                for number, sub_block, line_part in zip(
                    format.sub_block_order, format.unpack(block), line_parts, strict=True
                ):
                    for line in line_part.tolist():
                        (to_l2 + line).prefetch(locality=2)
                        (to_l1 + line).prefetch()
                    inputs = tile + form.words(column) * tokens + form.words(number * form.slice_values) * tokens
                    dots = form.start_sums(tokens, 1, inputs)
                    form.add_products(dots, ([codes] for codes in form.codes_for_dot(sub_block)), inputs)
                    form.add_scaled(totals, dots, [sub_block.scale], [sub_block.minimum], inputs)
                    keep_order()
            for token, [total] in enumerate(totals):
                sums.store(token * EPILOGUE_ROWS + row, total.value)


@kernel
def gemv_floats(
    item: WorkItem,
    stack: MatrixArgs,
    x: Rows,
    groups: GroupsArgs,
    item_rows: Int,
    epilogue: Epilogue,
    *,
    format: FloatFormat,
    sizes: Sizes,
) -> None:
    """The GEMV kernel for float weights, which multiplies in f32 and needs no packing.

    Lanes run along a row, and are summed at the end. Two weight rows share each load of inputs.
    """
    lane_sums = item.scratch(F32, BATCH_SIZES[-1] * EPILOGUE_ROWS * LANES)  # [token][row][lane]
    group, item_in_group = groups.locate(item.number)
    weights = stack.of(group)
    for first_row, first_token, tokens, sums in _batches(
        item, item_in_group, group, weights, item_rows, epilogue, sizes
    ):
        inputs = [x.row(group.source(first_token + token)) for token in range(tokens)]
        for row in loop(0, EPILOGUE_ROWS, 2):
            pair = [weights.row(first_row + row + each) for each in range(2)]
            totals = [[Variable(constant(F32, 0, LANES)) for _ in pair] for _ in inputs]
            whole = weights.width // FLOAT_STEP * FLOAT_STEP
            for column in loop(0, whole, FLOAT_STEP):
                ahead = pair[1] + 2 * format.bytes_of(column) + FLOAT_PREFETCH
                ahead.prefetch(2 * format.bytes_of(FLOAT_STEP), locality=2)
                for offset in range(0, FLOAT_STEP, LANES):
                    _add_floats(totals, format, pair, inputs, column + offset, None)
            for column in loop(whole, weights.width, LANES):
                _add_floats(totals, format, pair, inputs, column, first_lanes(weights.width - column, LANES))
            for token, token_totals in enumerate(totals):
                lane_sums.store((token * EPILOGUE_ROWS + row) * LANES, join([total.value for total in token_totals]))
        for first in loop(0, tokens * EPILOGUE_ROWS, LANES):
            sums.store(first, reduce_each(lane_sums.load(first * LANES, LANES * LANES).split(LANES)))


def _add_floats(
    totals: list[list[Variable]],
    format: FloatFormat,
    rows: list[Pointer],
    inputs: list[Pointer],
    column: Value,
    mask: Value | None,
) -> None:
    """Add the products of `LANES` columns to `totals[token][row]`."""
    weights = [format.floats(row, column, mask) for row in rows]
    for token_totals, token_inputs in zip(totals, inputs, strict=True):
        values = token_inputs.load(column, LANES, mask)
        for total, row_weights in zip(token_totals, weights, strict=True):
            total.value = fma(row_weights, values, total.value)


def gemv_call(inputs: np.ndarray, groups: Groups, matrix: Matrix, epilogue: tuple[Any, ...], threads: int) -> Call:
    """Return the call for a GEMV. `epilogue` holds the values of an `Epilogue`.

    `inputs` are float rows for a float matrix. For a quantized one they are packed in batches, in the form
    `ByteForm.with_stored_codes`.
    """
    quantized = isinstance(matrix.format, QuantFormat)
    variant = (gemv if quantized else gemv_floats)(format=matrix.format, sizes=groups.batch_sizes)
    row_bytes = matrix.blocks.shape[-1]
    item_bytes = min(ITEM_BYTES, len(groups.table) * matrix.height * row_bytes // (MIN_ITEMS * threads))
    item_rows = EPILOGUE_ROWS * max(1, round(item_bytes / (EPILOGUE_ROWS * row_bytes)))
    items, grouping = groups.with_items(ceil_div(matrix.height, item_rows))
    arguments = matrix.weights, inputs, grouping, item_rows, epilogue
    return Call(variant, items, arguments, arithmetic="int8" if quantized else "f32")
