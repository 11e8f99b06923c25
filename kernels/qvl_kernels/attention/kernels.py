"""Flash attention: tiled, with an online softmax, so that memory does not grow with the number of keys.

One work item takes a range of tokens and one KV head. The query heads that share that head (grouped-query attention)
become rows of one small matrix, so even a single token reads the KV cache only once. In exact mode, keys are summed in
an order that depends on their positions alone.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qvl_kernels.attention.blocks import BLOCK, HeadLayout, Int16Storage, largest_of
from qvl_kernels.functions import LOG2_E, exp2
from qvl_kernels.isa import ISA, LANES
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.lanes import reduce
from qvl_kernels.operands import Operands
from qvl_kernels.program import ceil_div, round_up
from qvl_kernels.vector import (
    F32,
    I8,
    I32,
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

ITEM_ROWS = 64  # the most query rows (tokens times query heads for each KV head) in a work item
TILE_ROWS = 4  # query rows in a register tile
HEADROOM = 8.0  # a row's running maximum is raised only when a score exceeds it by this much, so weights reach 2^8
KEY_VECTORS = 4 if ISA.registers == 32 else 2  # the register tile's width for queries times keys
VALUE_VECTORS = 5 if ISA.registers == 32 else 3  # its greatest width for weights times values
# This is finite, so that a row that has seen no key yet subtracts it from itself without a NaN.
INITIAL_MAXIMUM = -1e30


class QueryRange(NamedTuple):
    """Consecutive new tokens of one sequence, which one work item handles for one KV head."""

    first_token: Value  # its first row in the batch
    tokens: Value
    first_slot: Value  # the position of its first token in the sequence's KV cache
    visible: Value  # how many keys its last token attends to
    blocks: Pointer  # the block table: the addresses of the sequence's KV blocks


class BatchArgs(NamedTuple):
    """An `AttentionBatch` as a kernel sees it, for one layer."""

    table: Ints  # [length][the five fields of QueryRange]
    length: Ints  # points to one number
    layer_offset: Int  # where this layer's heads start within a block, in bytes

    def locate(self, number: Value) -> tuple[QueryRange, Value]:
        """Return a work item's query range and KV head.

        The work items of one head are consecutive, so that a thread finds the keys still in the CPU's cache.
        """
        length = self.length[0]
        first_token, tokens, first_slot, visible, blocks = (self.table[number % length * 5 + at] for at in range(5))
        return QueryRange(first_token, tokens, first_slot, visible, Pointer.at(blocks, I64)), number // length

    def head_region(self, query_range: QueryRange, slot: Value, kv_head: Value, head_bytes: int) -> Pointer:
        """Return the address of a KV head's part of the block that holds position `slot`."""
        return Pointer.at(query_range.blocks[slot // BLOCK] + self.layer_offset + kv_head * head_bytes, I8)


@kernel
def store_kv(item: WorkItem, k: Rows, v: Rows, batch: BatchArgs, *, layout: HeadLayout) -> None:
    """Write the new keys and values of one query range and KV head into the KV cache."""
    query_range, kv_head = batch.locate(item.number)
    for offset in loop(0, query_range.tokens):
        token = query_range.first_token + offset
        slot = query_range.first_slot + offset
        column = kv_head * layout.head_size
        for rows in (k, v):
            (rows.row(token + 8) + column).prefetch(4 * layout.head_size)
        region = batch.head_region(query_range, slot, kv_head, layout.bytes)
        layout.keys.store_key(region, slot % BLOCK, layout.load_head(k.row(token) + column))
        layout.values.store_value(region + layout.key_bytes, slot % BLOCK, layout.load_head(v.row(token) + column))


def _unrolled_by_two(steps: Index) -> Iterator[Value]:
    """Emit a run-time `range(steps)` that does two steps in each iteration."""
    for first in loop(0, steps - 1, 2):
        for step in (first, first + 1):
            yield step
            keep_order()
    with when(index(steps % 2).equals(1)):
        yield index(steps - 1)


class _OnlineSoftmax:
    """The online softmax state of a work item's query rows, in scratch memory.

    A tile of `TILE_ROWS` rows, starting at `row`, is processed against one block of keys at a time: `score`, `mask`,
    `update_maxima`, `exponentiate`, then `add_values`.
    """

    def __init__(self, item: WorkItem, layout: HeadLayout, rows: Value) -> None:
        self.layout = layout
        self.rows = (rows + TILE_ROWS - 1) // TILE_ROWS * TILE_ROWS
        self.query_words = round_up(layout.size // layout.keys.operands.per_word, LANES)
        # The queries are scaled by log2(e) / sqrt(head size), so that exp2 can stand for exp.
        self.queries = item.scratch(F32, ITEM_ROWS * self.query_words)
        self.scores = item.scratch(F32, TILE_ROWS * BLOCK)  # overwritten by the softmax weights, as operand words
        self.sums = item.scratch(F32, ITEM_ROWS * layout.size)  # each row's sum of weighted values
        self.denominators = item.scratch(F32, ITEM_ROWS * LANES)  # a row's lanes add up to the sum of its weights
        self.maxima = item.scratch(F32, ITEM_ROWS)  # each row's running maximum score, to within `HEADROOM`
        self.query_scales = item.scratch(F32, ITEM_ROWS)  # these two are for int16
        self.weight_scales = item.scratch(F32, TILE_ROWS)
        self.scales_keys, self.scales_values = (
            each.operands is Operands.INT16 for each in (layout.keys, layout.values)
        )

        self.key_steps = ceil_div(layout.head_size, layout.keys.operands.per_word)
        passes = ceil_div(layout.size // LANES, VALUE_VECTORS - self.scales_values)  # a product may need a register
        self.value_passes = [part.tolist() for part in np.array_split(np.arange(0, layout.size, LANES), passes)]
        # The next KV block is prefetched evenly over all the steps that this one takes.
        steps = self.key_steps * BLOCK // (KEY_VECTORS * LANES) + passes * BLOCK // layout.values.operands.per_word
        self.prefetch_bytes = ceil_div(layout.bytes, steps)
        self.prefetch_address = Variable(index(0))
        self.prefetch_stride = index(layout.bytes * TILE_ROWS // steps) // self.rows + 1

    def _prefetch(self) -> None:
        Pointer.at(self.prefetch_address.value, I8).prefetch(self.prefetch_bytes, locality=2)
        self.prefetch_address.value += self.prefetch_stride

    def start(self, row: Value, query: Pointer) -> None:
        """Store one row's scaled query, and reset its running state."""
        size = self.layout.size
        operands = self.layout.keys.operands
        target = self.queries + row * self.query_words
        head = self.layout.load_head(query) * (LOG2_E / math.sqrt(self.layout.head_size))
        if self.scales_keys:
            self.query_scales[row] = scale = Int16Storage.scale_of(head)
            head *= 1.0 / scale
        parts = head.split(LANES)
        for part in range(0, len(parts), operands.per_word):
            target.store(
                part * LANES // operands.per_word, operands.words([*parts, parts[0]][part : part + operands.per_word])
            )
        self.sums.store(row * size, constant(F32, 0, size))
        self.denominators.store(row * LANES, constant(F32, 0, LANES))
        self.maxima[row] = constant(F32, INITIAL_MAXIMUM)

    def score(self, row: Value, keys: Pointer, count: Value) -> None:
        """Set `scores` to the tile's queries times a block's first `count` keys."""
        storage = self.layout.keys
        size = self.layout.size
        queries = self.queries + row * self.query_words
        for slot in loop(0, count, KEY_VECTORS * LANES):
            tile = [[Variable(constant(F32, 0, LANES)) for _ in range(KEY_VECTORS)] for _ in range(TILE_ROWS)]
            for step in _unrolled_by_two(self.key_steps):
                self._prefetch()
                columns = [storage.keys(keys, size, step, slot + part * LANES) for part in range(KEY_VECTORS)]
                splats = ((queries + step)[tile_row * self.query_words].splat(LANES) for tile_row in range(TILE_ROWS))
                storage.operands.accumulate(tile, splats, columns)
            for tile_row, totals in enumerate(tile):
                scores = join([total.value for total in totals])
                if self.scales_keys:
                    key_scales = Int16Storage.scales(keys, size).load(slot, scores.lanes)
                    scores = scores.view(I32).to(F32) * key_scales * self.query_scales[row + tile_row]
                self.scores.store(tile_row * BLOCK + slot, scores)

    def mask(self, tile_row: Value, visible: Value) -> None:
        """Set all but the first `visible` scores of one row of the tile to minus infinity."""
        shown = first_lanes(visible, BLOCK)
        self.scores.store(tile_row * BLOCK, select(shown, self.scores.load(tile_row * BLOCK, BLOCK), -math.inf))

    def update_maxima(self, row: Value) -> None:
        """Raise each maximum that a score exceeds by `HEADROOM`, which is rare, and rescale that row's sums."""

        def highest(tile_row: Index) -> Value:
            return functools.reduce(maximum, self.scores.load(tile_row * BLOCK, BLOCK).split(LANES))

        excess = functools.reduce(
            maximum, [highest(tile_row) - self.maxima[row + tile_row] for tile_row in range(TILE_ROWS)]
        )
        with when(any_of(~(excess <= HEADROOM))):
            for tile_row in loop(0, TILE_ROWS):
                row_max = reduce(highest(tile_row), maximum)
                old = self.maxima[row + tile_row]
                with when(row_max - old > HEADROOM):
                    self.maxima[row + tile_row] = row_max
                    rescale = exp2((old - row_max).splat(LANES))
                    for start, lanes in ((self.denominators, LANES), (self.sums, self.layout.size)):
                        place = start + (row + tile_row) * lanes
                        place.store(0, join([part * rescale for part in place.load(0, lanes).split(LANES)]))

    def exponentiate(self, row: Value, values: Pointer) -> None:
        """Turn the tile's scores into unnormalized softmax weights, and add them to the denominators."""
        operands = self.layout.values.operands
        for tile_row in range(TILE_ROWS) if self.scales_values else loop(0, TILE_ROWS):
            scores = self.scores + tile_row * BLOCK
            denominators = self.denominators + (row + tile_row) * LANES
            row_max = self.maxima[row + tile_row]
            weights = [
                exp2(part - row_max, rough=operands is not Operands.F32) for part in scores.load(0, BLOCK).split(LANES)
            ]
            denominators.store(0, sum(weights, denominators.load(0, LANES)))
            if self.scales_values:  # a masked slot's scale may be anything
                scaled = join(weights) * Int16Storage.scales(values, self.layout.size).load(0, BLOCK)
                scaled = select(join(weights).equals(0), scaled.like(0.0), scaled)
                self.weight_scales[tile_row] = scale = largest_of(scaled) * (1 / Int16Storage.LARGEST_WEIGHT)
                weights = (scaled * (1.0 / scale)).split(LANES)
            words = [
                operands.words(weights[at : at + operands.per_word]) for at in range(0, len(weights), operands.per_word)
            ]
            scores.store(0, join(words))

    def add_values(self, row: Value, values: Pointer, count: Value) -> None:
        """Add the tile's weights times a block's first `count` values to `sums`."""
        storage = self.layout.values
        size = self.layout.size
        values_per_word = storage.operands.per_word
        sums = self.sums + row * size
        for dimensions in self.value_passes:
            places = [sums + tile_row * size + dimensions[0] for tile_row in range(TILE_ROWS)]
            width = len(dimensions) * LANES
            starts = (constant(F32, 0, width) if self.scales_values else place.load(0, width) for place in places)
            tile = [[*map(Variable, start.split(LANES))] for start in starts]
            for step in _unrolled_by_two((count + values_per_word - 1) // values_per_word):
                self._prefetch()
                columns = [storage.values(values, size, step, at) for at in dimensions]
                splats = ((self.scores + step)[tile_row * BLOCK].splat(LANES) for tile_row in range(TILE_ROWS))
                storage.operands.accumulate(tile, splats, columns)
            for tile_row, (place, totals) in enumerate(zip(places, tile, strict=True)):
                result = join([total.value for total in totals])
                if self.scales_values:
                    result = fma(result.view(I32).to(F32), self.weight_scales[tile_row], place.load(0, width))
                place.store(0, result)


@kernel
def attention(
    item: WorkItem,
    q: Rows,
    batch: BatchArgs,
    group_size: Int,
    causal: Int,
    splits: Int,
    partials: Rows,
    *,
    layout: HeadLayout,
) -> None:
    """Compute attention for one query range and KV head, and overwrite the queries with the result.

    `group_size` query heads share a KV head. With several `splits`, number i takes the blocks i, i + `splits` and so
    on, and writes to `partials` instead, for `merge_splits`. So a token's sums do not depend on the tokens after it.
    """
    query_range, kv_head = batch.locate(item.number // splits)
    end = query_range.visible
    rows = query_range.tokens * group_size
    seen_by_all = end - causal * (query_range.tokens - 1)  # earlier keys need no mask
    softmax = _OnlineSoftmax(item, layout, rows)

    def head_of(row: Value) -> Pointer:
        return (
            q.row(query_range.first_token + row // group_size)
            + (kv_head * group_size + row % group_size) * layout.head_size
        )

    def region_of(slot: Value) -> Pointer:
        return batch.head_region(query_range, minimum(slot, end - 1), kv_head, layout.bytes)

    for row in loop(0, softmax.rows):
        softmax.start(row, head_of(minimum(row, rows - 1)))
    for first in loop(item.number % splits * BLOCK, end, splits * BLOCK):
        keys = region_of(first)
        count = minimum(end - first, BLOCK)
        softmax.prefetch_address.value = region_of(first + splits * BLOCK).address
        for row in loop(0, softmax.rows, TILE_ROWS):
            softmax.score(row, keys, count)
            with when(first + BLOCK > seen_by_all):
                for tile_row in loop(0, TILE_ROWS):
                    later_tokens = causal * maximum(query_range.tokens - 1 - (row + tile_row) // group_size, 0)
                    softmax.mask(tile_row, minimum(end - later_tokens - first, count))
            softmax.update_maxima(row)
            softmax.exponentiate(row, keys + layout.key_bytes)
            softmax.add_values(row, keys + layout.key_bytes, count)

    for row in loop(0, rows):
        sums = softmax.sums.load(row * layout.size, layout.head_size)
        denominator = reduce(softmax.denominators.load(row * LANES, LANES))
        with when(splits.equals(1)):
            head_of(row).store(0, sums * (1.0 / denominator))
        with when(splits > 1):
            head = (
                (query_range.first_token + row // group_size) * (q.width // layout.head_size)
                + kv_head * group_size
                + row % group_size
            )
            partial = partials.row(head * splits + item.number % splits)
            partial[0] = softmax.maxima[row]
            partial[1] = denominator
            partial.store(2, sums)


@kernel
def merge_splits(item: WorkItem, q: Rows, splits: Int, partials: Rows, item_heads: Int, *, head_size: int) -> None:
    """Combine the partial results of split keys into `q`. One work item does `item_heads` heads of one token.

    A row of `partials` holds a running maximum, a softmax denominator, and then the sums of weighted values.
    """
    heads = q.width // head_size
    for head in loop(item.number * item_heads, (item.number + 1) * item_heads):
        first = head * splits
        row_max = Variable(constant(F32, INITIAL_MAXIMUM))
        denominator = Variable(constant(F32, 0))
        sums = Variable(constant(F32, 0, head_size))
        for split in loop(first, first + splits):
            row_max.value = maximum(row_max.value, partials.row(split)[0])
        for split in loop(first, first + splits):
            partial = partials.row(split)
            rescale = exp2(partial[0] - row_max.value)
            denominator.value = fma(partial[1], rescale, denominator.value)
            sums.value = fma(partial.load(2, head_size), rescale, sums.value)
        q.row(head // heads).store(head % heads * head_size, sums.value * (1.0 / denominator.value))
