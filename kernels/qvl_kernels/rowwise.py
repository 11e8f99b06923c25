"""Operations on each row by itself: norms, rotary positions, sums, gates, and picking rows."""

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

PIECE_ROWS = 8


def rows_of(piece: WorkItem, rows: Rows) -> Iterator[Value]:
    return loop(piece.number * PIECE_ROWS, minimum((piece.number + 1) * PIECE_ROWS, rows.height))


@kernel
def norm(
    piece: WorkItem, x: Rows, width: Int, weight: Floats, bias: Floats, epsilon: Float, output: Rows, *, centered: bool
) -> None:
    for number in rows_of(piece, x):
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
                target.store(offset, result + bias.load(offset, LANES, mask) if centered else result, mask)


def normalize(
    program: Program, x: np.ndarray, weight: np.ndarray, bias: np.ndarray | None, epsilon: float
) -> np.ndarray:
    """LayerNorm if there is a bias, else RMSNorm, of each run of a row that is as long as `weight`."""
    given = [weight] if bias is None else [weight, bias]
    if x.shape[1] % len(weight) or any((each.shape, each.dtype) != ((len(weight),), np.float32) for each in given):
        raise ValueError(f"a norm of rows {x.shape} needs float32 weights that divide their width")
    output = program.rows(*x.shape)
    arguments = (x, len(weight), weight, weight if bias is None else bias, epsilon, output)
    program.add(norm(centered=bias is not None), ceil_div(len(x), PIECE_ROWS), *arguments)
    return output


class Rotation(NamedTuple):
    """Rotary positions. Pair i of a head is elements (i, i + pairs), or (2i, 2i + 1) with `neighbours`."""

    table: np.ndarray  # float32 [tokens, 2 * pairs]: each pair's cosine, then each pair's sine
    head_size: int
    neighbours: bool = False


@kernel
def rope(piece: WorkItem, x: Rows, table: Rows, *, head_size: int, pairs: int, neighbours: bool) -> None:
    for number in rows_of(piece, x):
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
    """Turn every head of `x`, in place."""
    table, head_size, neighbours = rotation
    if len(table) != len(x) or x.shape[1] % head_size or table.shape[1] > head_size:
        raise ValueError(f"cannot rotate heads of {head_size} in {x.shape} by {table.shape}")
    variant = rope(head_size=head_size, pairs=table.shape[1] // 2, neighbours=neighbours)
    program.add(variant, ceil_div(len(x), PIECE_ROWS), x, table)


@kernel
def add_rows(piece: WorkItem, x: Rows, totals: Rows) -> None:
    for number in rows_of(piece, x):
        for offset, mask in vectors(x.width, LANES):
            total = totals.row(number)
            total.store(offset, total.load(offset, LANES, mask) + x.row(number).load(offset, LANES, mask), mask)


def add(program: Program, x: np.ndarray, to: np.ndarray) -> None:
    if x.shape != to.shape:
        raise ValueError(f"cannot add {x.shape} to {to.shape}")
    program.add(add_rows(), ceil_div(len(x), PIECE_ROWS), x, to)


@kernel
def copy_heads(piece: WorkItem, x: Rows, size: Int, output: Rows) -> None:
    for number in rows_of(piece, x):
        for start in loop(0, output.width, size):
            for offset, mask in vectors(size, LANES):
                output.row(number).store(start + offset, x.row(number).load(2 * start + offset, LANES, mask), mask)


def without_gates(program: Program, x: np.ndarray, size: int) -> np.ndarray:
    """The heads of rows in which each is followed by a gate of its own size."""
    if x.shape[1] % (2 * size):
        raise ValueError(f"{x.shape} does not hold heads and gates of {size}")
    output = program.rows(len(x), x.shape[1] // 2)
    program.add(copy_heads(), ceil_div(len(x), PIECE_ROWS), x, size, output)
    return output


@kernel
def gate_heads(piece: WorkItem, x: Rows, size: Int, gated: Rows) -> None:
    for number in rows_of(piece, x):
        for start in loop(0, x.width, size):
            head = x.row(number) + start
            gate = gated.row(number) + 2 * start + size
            for offset, mask in vectors(size, LANES):
                opening = Activation.SIGMOID.apply(gate.load(offset, LANES, mask))
                head.store(offset, head.load(offset, LANES, mask) * opening, mask)


def apply_gates(program: Program, x: np.ndarray, size: int, gated: np.ndarray) -> None:
    """Multiply each head of `x` by the sigmoid of the gate that `without_gates` left out of `gated`."""
    if x.shape[1] % size or gated.shape != (len(x), 2 * x.shape[1]):
        raise ValueError(f"{gated.shape} does not hold the gates of {x.shape}")
    program.add(gate_heads(), ceil_div(len(x), PIECE_ROWS), x, size, gated)


@kernel
def copy_rows(piece: WorkItem, x: Rows, numbers: Ints, output: Rows) -> None:
    joined = output.width // x.width
    for number in rows_of(piece, output):
        for part in loop(0, joined):
            source = x.row(numbers[number * joined + part])
            target = output.row(number) + part * x.width
            for offset, mask in vectors(x.width, LANES):
                target.store(offset, source.load(offset, LANES, mask), mask)


def gather(program: Program, x: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Output row i is the rows `numbers[i]` of x, side by side. `numbers` is [rows] or [rows, joined]."""
    if numbers.size and not 0 <= numbers.min() <= numbers.max() < len(x):
        raise ValueError(f"row numbers lie outside {x.shape}")
    output = program.rows(len(numbers), x.shape[1] * (numbers.shape[1] if numbers.ndim == 2 else 1))
    program.add(copy_rows(), ceil_div(len(numbers), PIECE_ROWS), x, np.array(numbers, np.int64, order="C"), output)
    return output


def copy(program: Program, x: np.ndarray, to: np.ndarray) -> None:
    if x.shape != to.shape:
        raise ValueError(f"cannot copy {x.shape} to {to.shape}")
    program.add(copy_rows(), ceil_div(len(x), PIECE_ROWS), x, np.arange(len(x), dtype=np.int64), to)
