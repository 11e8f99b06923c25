"""Tiled attention with a running softmax: memory does not grow with the number of keys.

One piece takes a run of tokens and one KV head. The query heads that share it become rows of one small matrix, so even
a single token reads the cache once. In exact mode keys are summed in an order that depends on their positions alone.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qvl_kernels.attention.blocks import BLOCK, HeadLayout
from qvl_kernels.functions import LOG2_E, exp2
from qvl_kernels.isa import ISA, LANES
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.lanes import reduce
from qvl_kernels.operands import Operands
from qvl_kernels.program import ceil_div, round_up
from qvl_kernels.vector import (
    F32,
    I8,
    I64,
    Index,
    Int,
    Ints,
    Pointer,
    Rows,
    Value,
    Variable,
    any_of,
    constant,
    first_lanes,
    fma,
    index,
    join,
    keep_order,
    loop,
    maximum,
    minimum,
    select,
    when,
)

PIECE_ROWS = 64
TILE_ROWS = 4
HEADROOM = 8.0  # a row's peak is raised only when a score passes it by this much, so weights reach 2^8
KEY_VECTORS = 4 if ISA.registers == 32 else 2
VALUE_VECTORS = 5 if ISA.registers == 32 else 3  # at most
LOWEST = -1e30  # finite, so that a row that has seen no key yet subtracts it from itself without a NaN


class QueryRange(NamedTuple):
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

    def locate(self, number: Value) -> tuple[QueryRange, Value]:
        """A piece's run and KV head. Pieces of one head are neighbours, so a thread finds its keys still cached."""
        first_token, tokens, first_slot, visible, blocks = (
            self.table[number % self.length * 5 + field] for field in range(5)
        )
        return QueryRange(first_token, tokens, first_slot, visible, Pointer.at(blocks, I64)), number // self.length

    def head_region(self, run: QueryRange, slot: Value, kv_head: Value, layout: HeadLayout) -> Pointer:
        return Pointer.at(run.blocks[slot // BLOCK] + self.layer_offset + kv_head * layout.bytes, I8)


@kernel
def store_kv(piece: WorkItem, k: Rows, v: Rows, runs: Runs, *, layout: HeadLayout) -> None:
    run, kv_head = runs.locate(piece.number)
    for each in loop(0, run.tokens):
        token = run.first_token + each
        slot = run.first_slot + each
        column = kv_head * layout.head_size
        for rows in (k, v):
            (rows.row(token + 8) + column).prefetch(4 * layout.head_size)
        region = runs.head_region(run, slot, kv_head, layout)
        layout.keys.store_key(region, slot % BLOCK, layout.load_head(k.row(token) + column))
        layout.values.store_value(region + layout.key_bytes, slot % BLOCK, layout.load_head(v.row(token) + column))


def _in_pairs(steps: Index) -> Iterator[Value]:
    """A run-time `range` that does two steps in each turn."""
    for first in loop(0, steps - 1, 2):
        for step in (first, first + 1):
            yield step
            keep_order()
    with when(index(steps % 2).equals(1)):
        yield index(steps - 1)


class _Softmax:
    """The running state of a piece's rows, in scratch memory. A tile of rows meets one block of keys at a time."""

    def __init__(self, piece: WorkItem, layout: HeadLayout, rows: Value) -> None:
        self.layout = layout
        self.rows = (rows + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS
        self.query_words = round_up(layout.size // layout.keys.operands.value, LANES)
        self.queries = piece.scratch(F32, PIECE_ROWS * self.query_words)  # scaled, so that exp2 can stand for exp
        self.scores = piece.scratch(F32, TILE_ROWS * BLOCK)  # then, in their place, the weights as words
        self.sums = piece.scratch(F32, PIECE_ROWS * layout.size)  # of weighted values
        self.masses = piece.scratch(F32, PIECE_ROWS * LANES)  # a row's lanes add up to the sum of its weights
        self.peaks = piece.scratch(F32, PIECE_ROWS)

        self.key_steps = ceil_div(layout.head_size, layout.keys.operands.value)
        passes = ceil_div(layout.size // LANES, VALUE_VECTORS)
        self.value_passes = [part.tolist() for part in np.array_split(np.arange(0, layout.size, LANES), passes)]
        # The next block is fetched evenly over all the steps that this one takes.
        steps = self.key_steps * BLOCK // (KEY_VECTORS * LANES) + passes * BLOCK // layout.values.operands.value
        self.upcoming = Variable(index(0))
        self.fetch_stride = index(layout.bytes * TILE_ROWS // steps) // self.rows + 1

    def _fetch(self) -> None:
        Pointer.at(self.upcoming.value, I8).prefetch(locality=2)
        self.upcoming.value += self.fetch_stride

    def start(self, row: Value, query: Pointer) -> None:
        size = self.layout.size
        operands = self.layout.keys.operands
        target = self.queries + row * self.query_words
        parts = (self.layout.load_head(query) * (LOG2_E / math.sqrt(self.layout.head_size))).split(LANES)
        for part in range(0, len(parts), operands.value):
            target.store(
                part * LANES // operands.value, operands.words([*parts, parts[0]][part : part + operands.value])
            )
        self.sums.store(row * size, constant(F32, 0, size))
        self.masses.store(row * LANES, constant(F32, 0, LANES))
        self.peaks[row] = constant(F32, LOWEST)

    def score(self, row: Value, keys: Pointer, count: Value) -> None:
        """scores = the tile's queries times a block's first `count` keys."""
        storage = self.layout.keys
        size = self.layout.size
        queries = self.queries + row * self.query_words
        for slot in loop(0, count, KEY_VECTORS * LANES):
            tile = [[Variable(constant(F32, 0, LANES)) for _ in range(KEY_VECTORS)] for _ in range(TILE_ROWS)]
            for step in _in_pairs(self.key_steps):
                self._fetch()
                columns = [storage.keys(keys, size, step, slot + each * LANES) for each in range(KEY_VECTORS)]
                splats = ((queries + step)[each * self.query_words].splat(LANES) for each in range(TILE_ROWS))
                storage.operands.accumulate(tile, splats, columns)
            for each, totals in enumerate(tile):
                self.scores.store(each * BLOCK + slot, join([total.value for total in totals]))

    def hide(self, each: Value, visible: Value) -> None:
        """All but the first `visible` scores of the tile's row."""
        shown = first_lanes(visible, BLOCK)
        self.scores.store(each * BLOCK, select(shown, self.scores.load(each * BLOCK, BLOCK), -math.inf))

    def raise_peaks(self, row: Value) -> None:
        """Where a row's scores ask for it, which is rare, and fade what it has summed so far to match."""

        def highest(each: Index) -> Value:
            return functools.reduce(maximum, self.scores.load(each * BLOCK, BLOCK).split(LANES))

        excess = functools.reduce(maximum, [highest(each) - self.peaks[row + each] for each in range(TILE_ROWS)])
        with when(any_of(~(excess <= HEADROOM))):
            for each in loop(0, TILE_ROWS):
                peak = reduce(highest(each), maximum)
                old = self.peaks[row + each]
                with when(peak - old > HEADROOM):
                    self.peaks[row + each] = peak
                    fading = exp2((old - peak).splat(LANES))
                    for start, lanes in ((self.masses, LANES), (self.sums, self.layout.size)):
                        place = start + (row + each) * lanes
                        place.store(0, join([part * fading for part in place.load(0, lanes).split(LANES)]))

    def weigh(self, row: Value) -> None:
        """Turn the tile's scores into weights."""
        operands = self.layout.values.operands
        for each in loop(0, TILE_ROWS):
            scores = self.scores + each * BLOCK
            masses = self.masses + (row + each) * LANES
            peak = self.peaks[row + each]
            weights = [
                exp2(part - peak, rough=operands is Operands.BF16) for part in scores.load(0, BLOCK).split(LANES)
            ]
            masses.store(0, sum(weights, masses.load(0, LANES)))
            words = [operands.words(weights[at : at + operands.value]) for at in range(0, len(weights), operands.value)]
            scores.store(0, join(words))

    def add_values(self, row: Value, values: Pointer, count: Value) -> None:
        """sums += the tile's weights times a block's first `count` values."""
        storage = self.layout.values
        size = self.layout.size
        depth = storage.operands.value
        sums = self.sums + row * size
        for dimensions in self.value_passes:
            tile = [[Variable(sums.load(each * size + at, LANES)) for at in dimensions] for each in range(TILE_ROWS)]
            for step in _in_pairs((count + depth - 1) // depth):
                self._fetch()
                columns = [storage.values(values, size, step, at) for at in dimensions]
                splats = ((self.scores + step)[each * BLOCK].splat(LANES) for each in range(TILE_ROWS))
                storage.operands.accumulate(tile, splats, columns)
            for each, totals in enumerate(tile):
                sums.store(each * size + dimensions[0], join([total.value for total in totals]))


@kernel
def attention(
    piece: WorkItem, q: Rows, runs: Runs, group: Int, causal: Int, splits: Int, partials: Rows, *, layout: HeadLayout
) -> None:
    """The result replaces the queries. Of several `splits`, each takes some of the keys and writes `partials`."""
    run, kv_head = runs.locate(piece.number // splits)
    share = (run.visible + splits * BLOCK - 1) // (splits * BLOCK) * BLOCK
    begin = piece.number % splits * share
    end = minimum(begin + share, run.visible)
    rows = run.tokens * group
    seen_by_all = minimum(end, run.visible - causal * (run.tokens - 1))
    softmax = _Softmax(piece, layout, rows)

    def head_of(row: Value) -> Pointer:
        return q.row(run.first_token + row // group) + (kv_head * group + row % group) * layout.head_size

    def region_of(slot: Value) -> Pointer:
        return runs.head_region(run, minimum(slot, end - 1), kv_head, layout)

    for row in loop(0, softmax.rows):
        softmax.start(row, head_of(minimum(row, rows - 1)))
    for first in loop(begin, end, BLOCK):
        keys = region_of(first)
        count = minimum(end - first, BLOCK)
        softmax.upcoming.value = region_of(first + BLOCK).address
        for row in loop(0, softmax.rows, TILE_ROWS):
            softmax.score(row, keys, count)
            with when(first + BLOCK > seen_by_all):
                for each in loop(0, TILE_ROWS):
                    later_tokens = causal * maximum(run.tokens - 1 - (row + each) // group, 0)
                    softmax.hide(each, minimum(run.visible - later_tokens - first, count))
            softmax.raise_peaks(row)
            softmax.weigh(row)
            softmax.add_values(row, keys + layout.key_bytes, count)

    for row in loop(0, rows):
        sums = softmax.sums.load(row * layout.size, layout.head_size)
        mass = reduce(softmax.masses.load(row * LANES, LANES))
        with when(splits.equals(1)):
            head_of(row).store(0, sums * (1.0 / mass))
        with when(splits > 1):
            head = (run.first_token + row // group) * (q.width // layout.head_size) + kv_head * group + row % group
            partial = partials.row(head * splits + piece.number % splits)
            partial[0] = softmax.peaks[row]
            partial[1] = mass
            partial.store(2, sums)


@kernel
def merge_splits(piece: WorkItem, q: Rows, splits: Int, partials: Rows, *, head_size: int) -> None:
    """A partial row is its peak, its mass and its weighted sums. One piece is one token."""
    heads = q.width // head_size
    for head in loop(0, heads):
        first = (piece.number * heads + head) * splits
        peak = Variable(constant(F32, LOWEST))
        mass = Variable(constant(F32, 0))
        sums = Variable(constant(F32, 0, head_size))
        for split in loop(first, first + splits):
            peak.value = maximum(peak.value, partials.row(split)[0])
        for split in loop(first, first + splits):
            partial = partials.row(split)
            fading = exp2(partial[0] - peak.value)
            mass.value = fma(partial[1], fading, mass.value)
            sums.value = fma(partial.load(2, head_size), fading, sums.value)
        q.row(piece.number).store(head * head_size, sums.value * (1.0 / mass.value))
