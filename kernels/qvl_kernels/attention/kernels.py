"""Tiled attention with a running softmax: memory does not grow with the number of keys.

One piece takes a run of tokens and one KV head. The query heads that share it become rows of one small matrix, so even
a single token reads the cache once. In exact mode keys are summed in an order that depends on their positions alone.
"""

import math
from typing import NamedTuple

import numpy as np

from qvl_kernels.attention.blocks import BLOCK, HeadLayout
from qvl_kernels.functions import LOG2_E, exp2
from qvl_kernels.isa import ISA, LANES
from qvl_kernels.kernel import Piece, kernel
from qvl_kernels.lanes import reduce
from qvl_kernels.operands import Operands
from qvl_kernels.program import ceil_div, round_up
from qvl_kernels.vector import (
    F32,
    I8,
    I64,
    Int,
    Ints,
    Pointer,
    Rows,
    Value,
    Variable,
    constant,
    first_lanes,
    fma,
    join,
    loop,
    maximum,
    minimum,
    select,
    when,
)

PIECE_ROWS = 64
STRETCH = 4 * BLOCK  # keys between two updates of the softmax
SCORE_STRIDE = STRETCH + 16  # an odd number of cache lines
TILE_ROWS = 4
KEY_VECTORS = 4 if ISA.registers == 32 else 2
VALUE_VECTORS = 5 if ISA.registers == 32 else 3  # at most
LOWEST = -1e30  # finite, so that a row that has seen no key yet subtracts it from itself without a NaN


class Run(NamedTuple):
    """Consecutive tokens of one sequence."""

    first_token: Value
    tokens: Value
    first_slot: Value  # where the first of them lies among the sequence's keys
    visible: Value  # the keys that the last of them sees
    blocks: Pointer  # the addresses of the sequence's blocks


class Runs(NamedTuple):
    table: Ints  # [runs][the five fields of Run]
    length: Int
    layer_offset: Int  # of this layer's heads within a block

    def locate(self, number: Value) -> tuple[Run, Value]:
        """A piece's run and KV head. Pieces of one head are neighbours, so a thread finds its keys still cached."""
        first_token, tokens, first_slot, visible, blocks = (
            self.table[number % self.length * 5 + field] for field in range(5)
        )
        return Run(first_token, tokens, first_slot, visible, Pointer.at(blocks, I64)), number // self.length

    def head_region(self, run: Run, slot: Value, kv_head: Value, layout: HeadLayout) -> Pointer:
        return Pointer.at(run.blocks[slot // BLOCK] + self.layer_offset + kv_head * layout.bytes, I8)


@kernel
def store_kv(piece: Piece, k: Rows, v: Rows, runs: Runs, *, layout: HeadLayout) -> None:
    run, kv_head = runs.locate(piece.number)
    for each in loop(0, run.tokens):
        token, slot, column = run.first_token + each, run.first_slot + each, kv_head * layout.head_size
        for rows in (k, v):
            (rows.row(token + 8) + column).prefetch(4 * layout.head_size)
        region = runs.head_region(run, slot, kv_head, layout)
        layout.keys.store_key(region, slot % BLOCK, layout.load_head(k.row(token) + column))
        layout.values.store_value(region + layout.key_bytes, slot % BLOCK, layout.load_head(v.row(token) + column))


class _Softmax:
    """The running state of a piece's rows, in scratch memory."""

    def __init__(self, piece: Piece, layout: HeadLayout, rows: Value) -> None:
        self.layout, self.rows = layout, (rows + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS
        self.stride = round_up(layout.size, 2 * LANES)
        self.queries = piece.scratch(F32, PIECE_ROWS * self.stride)  # words, scaled so that exp2 can stand for exp
        self.scores = piece.scratch(F32, PIECE_ROWS * SCORE_STRIDE)  # then, in their place, the weights as words
        self.sums = piece.scratch(F32, PIECE_ROWS * layout.size)  # of weighted values
        self.masses = piece.scratch(F32, PIECE_ROWS * LANES)  # a row's lanes add up to the sum of its weights
        self.peaks = piece.scratch(F32, PIECE_ROWS)

    def start(self, row: Value, query: Pointer) -> None:
        size, operands, target = self.layout.size, self.layout.keys.operands, self.queries + row * self.stride
        parts = (self.layout.load_head(query) * (LOG2_E / math.sqrt(self.layout.head_size))).split(LANES)
        for part in range(0, len(parts), operands.value):
            target.store(
                part * LANES // operands.value, operands.words([*parts, parts[0]][part : part + operands.value])
            )
        self.sums.store(row * size, constant(F32, 0, size))
        self.masses.store(row * LANES, constant(F32, 0, LANES))
        self.peaks[row] = constant(F32, LOWEST)

    def score(self, keys: Pointer, count: Value, column: Value, upcoming: Pointer) -> None:
        """scores[:, column:] = queries times a block's first `count` keys."""
        storage, size = self.layout.keys, self.layout.size
        steps = ceil_div(self.layout.head_size, storage.operands.value)
        for slot in loop(0, count, KEY_VECTORS * LANES):
            for row in loop(0, self.rows, TILE_ROWS):
                tile = [[Variable(constant(F32, 0, LANES)) for _ in range(KEY_VECTORS)] for _ in range(TILE_ROWS)]
                for step in loop(0, steps):
                    _fetch_share(upcoming, step, self.layout.key_bytes // steps)
                    columns = [storage.keys(keys, size, step, slot + each * LANES) for each in range(KEY_VECTORS)]
                    queries = [
                        self.queries + row * self.stride + step + each * self.stride for each in range(TILE_ROWS)
                    ]
                    storage.operands.accumulate(tile, (query[0].splat(LANES) for query in queries), columns)
                for each, totals in enumerate(tile):
                    self.scores.store(
                        (row + each) * SCORE_STRIDE + column + slot, join([total.value for total in totals])
                    )

    def find_peak(self, row: Value, visible: Value, count: Value) -> None:
        """Hide all but a row's first `visible` scores, and fade what it has summed so far to match its new peak."""
        scores = self.scores + row * SCORE_STRIDE
        for column in loop(maximum(visible, 0) // LANES * LANES, _whole_pairs(count), LANES):
            shown = first_lanes(visible - column, LANES)
            scores.store(column, select(shown, scores.load(column, LANES), -math.inf))
        highest = Variable(self.peaks[row].splat(2 * LANES))
        for column in loop(0, _whole_pairs(count), 2 * LANES):
            highest.value = maximum(highest.value, scores.load(column, 2 * LANES))
        peak = reduce(highest.value, maximum)
        with when(peak > self.peaks[row]):
            fading = exp2((self.peaks[row] - peak).splat(LANES))
            self.peaks[row] = peak
            for place, lanes in (
                (self.masses + row * LANES, LANES),
                (self.sums + row * self.layout.size, self.layout.size),
            ):
                place.store(0, join([part * fading for part in place.load(0, lanes).split(LANES)]))

    def weigh(self, row: Value, count: Value) -> None:
        """Turn a row's scores into weights."""
        scores, peak, operands = self.scores + row * SCORE_STRIDE, self.peaks[row], self.layout.values.operands
        mass = Variable(self.masses.load(row * LANES, LANES))
        for column in loop(0, _whole_pairs(count), 2 * LANES):
            weights = [
                exp2(each - peak, rough=operands is Operands.BF16)
                for each in scores.load(column, 2 * LANES).split(LANES)
            ]
            mass.value += weights[0] + weights[1]
            words = [operands.words(weights[each : each + operands.value]) for each in range(0, 2, operands.value)]
            scores.store(column // operands.value, join(words))
        self.masses.store(row * LANES, mass.value)

    def add_values(self, values: Pointer, count: Value, column: Value, upcoming: Pointer) -> None:
        """sums += weights[:, column:] times a block's first `count` values."""
        storage, size = self.layout.values, self.layout.size
        depth, passes = storage.operands.value, ceil_div(size // LANES, VALUE_VECTORS)
        for row in loop(0, self.rows, TILE_ROWS):
            weights, sums = self.scores + row * SCORE_STRIDE + column // depth, self.sums + row * size
            for part in np.array_split(np.arange(0, size, LANES), passes):
                dimensions = part.tolist()
                tile = [
                    [Variable(sums.load(each * size + at, LANES)) for at in dimensions] for each in range(TILE_ROWS)
                ]
                for step in loop(0, (count + depth - 1) // depth):
                    if dimensions[0] == 0:
                        _fetch_share(upcoming, step, self.layout.value_bytes * depth // BLOCK)
                    columns = [storage.values(values, size, step, at) for at in dimensions]
                    storage.operands.accumulate(
                        tile, ((weights + step)[each * SCORE_STRIDE].splat(LANES) for each in range(TILE_ROWS)), columns
                    )
                for each, totals in enumerate(tile):
                    sums.store(each * size + dimensions[0], join([total.value for total in totals]))


def _whole_pairs(count: Value) -> Value:
    """Rounded up to pairs of vectors."""
    return (count + 2 * LANES - 1) // (2 * LANES) * (2 * LANES)


def _fetch_share(upcoming: Pointer, step: Value, size: int) -> None:
    (upcoming + step * size).prefetch(size, locality=2)


@kernel
def attention(
    piece: Piece, q: Rows, runs: Runs, group: Int, causal: Int, splits: Int, partials: Rows, *, layout: HeadLayout
) -> None:
    """The result replaces the queries. Of several `splits`, each takes some of the keys and writes `partials`."""
    run, kv_head = runs.locate(piece.number // splits)
    share = (run.visible + splits * BLOCK - 1) // (splits * BLOCK) * BLOCK
    begin = piece.number % splits * share
    end = minimum(begin + share, run.visible)
    rows = run.tokens * group
    softmax = _Softmax(piece, layout, rows)

    def head_of(row: Value) -> Pointer:
        return q.row(run.first_token + row // group) + (kv_head * group + row % group) * layout.head_size

    def region_of(slot: Value) -> Pointer:
        return runs.head_region(run, minimum(slot, end - 1), kv_head, layout)

    for row in loop(0, softmax.rows):
        softmax.start(row, head_of(minimum(row, rows - 1)))
    for first in loop(begin, end, STRETCH):
        count = minimum(end - first, STRETCH)
        for column in loop(0, count, BLOCK):
            keys = region_of(first + column)
            softmax.score(keys, minimum(count - column, BLOCK), column, upcoming=keys + layout.key_bytes)
        for row in loop(0, softmax.rows):
            later_tokens = causal * maximum(run.tokens - 1 - row // group, 0)
            softmax.find_peak(row, minimum(run.visible - later_tokens - first, count), count)
        for row in loop(0, softmax.rows):
            softmax.weigh(row, count)
        for column in loop(0, count, BLOCK):
            values, upcoming = region_of(first + column) + layout.key_bytes, region_of(first + column + STRETCH)
            softmax.add_values(values, minimum(count - column, BLOCK), column, upcoming)

    for row in loop(0, rows):
        sums, mass = (
            softmax.sums.load(row * layout.size, layout.head_size),
            reduce(softmax.masses.load(row * LANES, LANES)),
        )
        with when(splits.equals(1)):
            head_of(row).store(0, sums * (1.0 / mass))
        with when(splits > 1):
            head = (run.first_token + row // group) * (q.width // layout.head_size) + kv_head * group + row % group
            partial = partials.row(head * splits + piece.number % splits)
            partial[0], partial[1] = softmax.peaks[row], mass
            partial.store(2, sums)


@kernel
def merge_splits(piece: Piece, q: Rows, splits: Int, partials: Rows, *, head_size: int) -> None:
    """A partial row is its peak, its mass and its weighted sums. One piece is one token."""
    heads = q.width // head_size
    for head in loop(0, heads):
        first = (piece.number * heads + head) * splits
        peak, mass, sums = (
            Variable(constant(F32, LOWEST)),
            Variable(constant(F32, 0)),
            Variable(constant(F32, 0, head_size)),
        )
        for split in loop(first, first + splits):
            peak.value = maximum(peak.value, partials.row(split)[0])
        for split in loop(first, first + splits):
            partial = partials.row(split)
            fading = exp2(partial[0] - peak.value)
            mass.value = fma(partial[1], fading, mass.value)
            sums.value = fma(partial.load(2, head_size), fading, sums.value)
        q.row(piece.number).store(head * head_size, sums.value * (1.0 / mass.value))
