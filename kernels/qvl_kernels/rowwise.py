"""Row-wise operations: RMSNorm and LayerNorm, RoPE, addition, attention output gates, and gathering rows.

Each kernel is followed by the function that checks shapes and records it in a program.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qvl_kernels.functions import Activation
from qvl_kernels.isa import LANES
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.lanes import reduce
from qvl_kernels.program import Program, ceil_div
from qvl_kernels.vector import (
    F32,
    Float,
    Floats,
    Int,
    Ints,
    Rows,
    Value,
    Variable,
    constant,
    fma,
    loop,
    minimum,
    select,
    shuffle,
    sqrt,
    vectors,
)

ITEM_ROWS = 8  # rows in one work item
CHECKED_COLUMNS = 1 << 14  # in one work item of `flag_not_finite`


def rows_of(item: WorkItem, rows: Rows) -> Iterator[Value]:
    """Emit a loop over the numbers of the rows that belong to this work item."""
    return loop(item.number * ITEM_ROWS, minimum((item.number + 1) * ITEM_ROWS, rows.height))


@kernel
def norm(
    item: WorkItem,
    x: Rows,
    width: Int,
    weight: Floats,
    bias: Floats,
    epsilon: Float,
    gates: Rows,
    output: Rows,
    *,
    centered: bool,
    gated: bool,
) -> None:
    """Normalize each group of `width` elements in a row: LayerNorm if `centered`, otherwise RMSNorm."""
    for number in rows_of(item, x):
        for start in loop(0, x.width, width):
            row = x.row(number) + start
            target = output.row(number) + start
            mean = constant(F32, 0)
            if centered:
                total = Variable(constant(F32, 0, LANES))
                for offset, mask in vectors(width, LANES):
                    total.value += row.load(offset, LANES, mask)
                mean = reduce(total.value) / width.to(F32)
            squares = Variable(constant(F32, 0, LANES))
            for offset, mask in vectors(width, LANES):
                (row + offset + x.stride).prefetch()
                deviation = row.load(offset, LANES, mask) - mean
                deviation = deviation if mask is None else select(mask, deviation, 0.0)
                squares.value = fma(deviation, deviation, squares.value)
            mean_square = reduce(squares.value) / width.to(F32)
            scale = 1.0 / sqrt(mean_square + epsilon) + mean_square * 0.0  # an overflow must give NaN, not zeros
            for offset, mask in vectors(width, LANES):
                result = (row.load(offset, LANES, mask) - mean) * scale * weight.load(offset, LANES, mask)
                if centered:
                    result += bias.load(offset, LANES, mask)
                if gated:
                    result *= Activation.SILU.apply(gates.row(number).load(start + offset, LANES, mask))
                target.store(offset, result, mask)


def normalize(
    program: Program,
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None,
    epsilon: float,
    gates: np.ndarray | None = None,
) -> np.ndarray:
    """Return the LayerNorm of `x` if there is a bias, otherwise its RMSNorm, times the SiLU of any `gates`.

    Each group of `len(weight)` elements in a row, such as a head, is normalized separately.
    """
    given = [weight] if bias is None else [weight, bias]
    if x.shape[1] % len(weight) or any((each.shape, each.dtype) != ((len(weight),), np.float32) for each in given):
        raise ValueError(f"a norm of rows {x.shape} needs float32 weights that divide their width")
    if gates is not None and gates.shape != x.shape:
        raise ValueError(f"{gates.shape} does not hold the gates of {x.shape}")
    output = program.rows(*x.shape)
    arguments = (x, len(weight), weight, given[-1], epsilon, x if gates is None else gates, output)
    program.add(norm(centered=bias is not None, gated=gates is not None), ceil_div(len(x), ITEM_ROWS), *arguments)
    return output


class Rotation(NamedTuple):
    """The rotary position embeddings (RoPE) of a batch of tokens.

    Pair i of a head is elements (i, i + pairs), as in GPT-NeoX, or (2i, 2i + 1) with `neighbours`.
    """

    table: np.ndarray  # float32 [tokens, 2 * pairs]: each pair's cosine, then each pair's sine
    head_size: int
    neighbours: bool = False


@kernel
def rope(item: WorkItem, x: Rows, table: Rows, *, head_size: int, pairs: int, neighbours: bool) -> None:
    """Rotate the first `pairs` pairs of each head in place, by the cosines and sines in the token's row of `table`."""
    for number in rows_of(item, x):
        for start in loop(0, x.width, head_size):
            head = x.row(number) + start
            (head + x.stride).prefetch(4 * head_size)
            for pair in range(0, pairs, LANES):
                lanes = min(LANES, pairs - pair)
                cos, sin = (table.row(number).load(offset + pair, lanes) for offset in (0, pairs))
                if neighbours:
                    both = head.load(2 * pair, 2 * lanes)
                    first = both[0::2]
                    second = both[1::2]
                else:
                    first = head.load(pair, lanes)
                    second = head.load(pairs + pair, lanes)
                first, second = first * cos - second * sin, second * cos + first * sin
                if neighbours:
                    head.store(2 * pair, shuffle(first, second, np.arange(2 * lanes).reshape(2, lanes).T.ravel()))
                else:
                    head.store(pair, first)
                    head.store(pairs + pair, second)


def rotate(program: Program, x: np.ndarray, rotation: Rotation) -> None:
    """Apply RoPE to every head of `x`, in place."""
    table, head_size, neighbours = rotation
    if len(table) != len(x) or x.shape[1] % head_size or table.shape[1] > head_size:
        raise ValueError(f"cannot rotate heads of {head_size} in {x.shape} by {table.shape}")
    variant = rope(head_size=head_size, pairs=table.shape[1] // 2, neighbours=neighbours)
    program.add(variant, ceil_div(len(x), ITEM_ROWS), x, table)


@kernel
def add_rows(item: WorkItem, x: Rows, totals: Rows) -> None:
    """Add each row of `x` to the same row of `totals`."""
    for number in rows_of(item, x):
        for offset, mask in vectors(x.width, LANES):
            total = totals.row(number)
            total.store(offset, total.load(offset, LANES, mask) + x.row(number).load(offset, LANES, mask), mask)


def add(program: Program, x: np.ndarray, to: np.ndarray) -> None:
    """Add `x` to `to`, in place."""
    if x.shape != to.shape:
        raise ValueError(f"cannot add {x.shape} to {to.shape}")
    program.add(add_rows(), ceil_div(len(x), ITEM_ROWS), x, to)


@kernel
def add_weighted_rows(item: WorkItem, x: Rows, places: Ints, shares: Rows, totals: Rows) -> None:
    """Add to each row of `totals` the rows of `x` that `places` lists for it, each multiplied by its share."""
    for number in rows_of(item, totals):
        for choice in loop(0, shares.width):
            row = x.row(places[number * shares.width + choice])
            total = totals.row(number)
            share = shares.row(number)[choice]
            for offset, mask in vectors(x.width, LANES):
                (row + offset + 512).prefetch()
                total.store(offset, fma(row.load(offset, LANES, mask), share, total.load(offset, LANES, mask)), mask)


def add_weighted(
    program: Program, x: np.ndarray, shares: np.ndarray, to: np.ndarray, places: np.ndarray | None = None
) -> None:
    """Add to each row of `to` a weighted sum of rows of `x`, one for each weight in that row of `shares`.

    `places` is int64, and gives the row of `x` for each weight. By default the rows are taken in order.
    """
    places = np.arange(len(x), dtype=np.int64) if places is None else places
    if len(places) != shares.size or to.shape != (len(shares), x.shape[1]):
        raise ValueError(f"cannot add {x.shape} in shares of {shares.shape} to {to.shape}")
    # With one row for each weight, an earlier job may fill `places`. Otherwise they must be known by now.
    if len(x) != len(places) and not ((places >= 0) & (places < len(x))).all():
        raise ValueError(f"a place lies outside the {len(x)} rows")
    program.add(add_weighted_rows(), ceil_div(len(to), ITEM_ROWS), x, places, shares, to)


@kernel
def copy_heads(item: WorkItem, x: Rows, size: Int, output: Rows) -> None:
    """Copy the heads out of rows in which heads and gates of `size` elements alternate."""
    for number in rows_of(item, x):
        for start in loop(0, output.width, size):
            for offset, mask in vectors(size, LANES):
                output.row(number).store(start + offset, x.row(number).load(2 * start + offset, LANES, mask), mask)


def without_gates(program: Program, x: np.ndarray, size: int) -> np.ndarray:
    """Return only the heads of `x`, in whose rows each head of `size` elements is followed by a gate of that size."""
    if x.shape[1] % (2 * size):
        raise ValueError(f"{x.shape} does not hold heads and gates of {size}")
    output = program.rows(len(x), x.shape[1] // 2)
    program.add(copy_heads(), ceil_div(len(x), ITEM_ROWS), x, size, output)
    return output


@kernel
def gate_heads(item: WorkItem, x: Rows, size: Int, gated: Rows) -> None:
    """Multiply each head of `x` in place by the sigmoid of its gate in `gated`."""
    for number in rows_of(item, x):
        for start in loop(0, x.width, size):
            head = x.row(number) + start
            gate = gated.row(number) + 2 * start + size
            for offset, mask in vectors(size, LANES):
                factor = Activation.SIGMOID.apply(gate.load(offset, LANES, mask))
                head.store(offset, head.load(offset, LANES, mask) * factor, mask)


def apply_gates(program: Program, x: np.ndarray, size: int, gated: np.ndarray) -> None:
    """Multiply each head of `x` in place by the sigmoid of its gate. `gated` is what `without_gates` was given."""
    if x.shape[1] % size or gated.shape != (len(x), 2 * x.shape[1]):
        raise ValueError(f"{gated.shape} does not hold the gates of {x.shape}")
    program.add(gate_heads(), ceil_div(len(x), ITEM_ROWS), x, size, gated)


@kernel
def flag_rows(item: WorkItem, x: Rows, flags: Floats) -> None:
    """Set one flag to 0 if `CHECKED_COLUMNS` columns of a row are finite, and to NaN if they are not."""
    parts = (x.width + CHECKED_COLUMNS - 1) // CHECKED_COLUMNS
    first = item.number % parts * CHECKED_COLUMNS
    zeros = Variable(constant(F32, 0, 4 * LANES))
    for offset, mask in vectors(minimum(x.width - first, CHECKED_COLUMNS), 4 * LANES):
        zeros.value = fma(x.row(item.number // parts).load(first + offset, 4 * LANES, mask), 0.0, zeros.value)
    flags[item.number] = reduce(zeros.value)


def flag_not_finite(program: Program, x: np.ndarray) -> np.ndarray:
    """Return a few flags for each row of `x`. They are all zero unless it has a NaN or an infinity."""
    flags = np.zeros((len(x), ceil_div(x.shape[1], CHECKED_COLUMNS)), np.float32)
    program.add(flag_rows(), flags.size, x, flags)
    return flags


@kernel
def copy_rows(item: WorkItem, x: Rows, numbers: Ints, output: Rows) -> None:
    """Fill each output row with the rows of `x` that `numbers` lists for it, concatenated."""
    joined = output.width // x.width
    for number in rows_of(item, output):
        for part in loop(0, joined):
            source = x.row(numbers[number * joined + part])
            target = output.row(number) + part * x.width
            for offset, mask in vectors(x.width, LANES):
                target.store(offset, source.load(offset, LANES, mask), mask)


def gather(program: Program, x: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Return an array whose row i is the rows `numbers[i]` of `x`, concatenated.

    `numbers` is [output rows], or [output rows, rows to concatenate].
    """
    if numbers.size and not 0 <= numbers.min() <= numbers.max() < len(x):
        raise ValueError(f"row numbers lie outside {x.shape}")
    output = program.rows(len(numbers), x.shape[1] * (numbers.shape[1] if numbers.ndim == 2 else 1))
    program.add(copy_rows(), ceil_div(len(numbers), ITEM_ROWS), x, np.array(numbers, np.int64, order="C"), output)
    return output


def copy(program: Program, x: np.ndarray, to: np.ndarray) -> None:
    """Copy `x` into `to`."""
    if x.shape != to.shape:
        raise ValueError(f"cannot copy {x.shape} to {to.shape}")
    program.add(copy_rows(), ceil_div(len(x), ITEM_ROWS), x, np.arange(len(x), dtype=np.int64), to)
