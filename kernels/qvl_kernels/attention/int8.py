"""Flash attention in int8, for a vision tower's windows. Both of its products use GEMM's int8 micro-kernel.

Each vector lane is one query, so the softmax never crosses lanes. In GEMM's terms, the queries and then the softmax
weights are the panel, and the keys and then the transposed values are the tiles of inputs.

Neighbouring patches are alike, so each block's mean key and mean value are subtracted before rounding, and their share
of the result is added in f32. The softmax weights are rounded relative to the largest in their block, so that many
small weights are not lost beside one large one. Each dimension of the keys is divided by a scale, and that of the
queries is multiplied by it, so that a large dimension of one does not coarsen the rounding of the others.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from qvl_kernels.attention.blocks import BLOCK, PaddedHead
from qvl_kernels.attention.kernels import HEADROOM, INITIAL_MAXIMUM, ITEM_ROWS, BatchArgs
from qvl_kernels.functions import LOG2_E, exp2
from qvl_kernels.isa import ISA, LANES
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.lanes import transpose
from qvl_kernels.linear import requantized_form
from qvl_kernels.linear.forms import ScaledForm, TilePlace
from qvl_kernels.linear.smoothing import relative_magnitudes
from qvl_kernels.program import round_up
from qvl_kernels.vector import (
    F32,
    Floats,
    Index,
    Pointer,
    Rows,
    Value,
    Variable,
    any_of,
    constant,
    fma,
    join,
    loop,
    maximum,
    minimum,
    select,
    sqrt,
    when,
)

MAX_HEAD_SIZE = 128  # a longer slice would be rounded too coarsely
PACKED_TOGETHER = 4  # keys, or dimensions of the values, whose scales are found in one reduction
# In powers of two: a weight this far below its block's largest counts as that far, and a block this far below the
# running maximum counts as zero. Then no product is subnormal, which is slow on some CPUs.
LOWEST_EXPONENT = -30.0
SCALE_FLOOR = 0.1  # added to a dimension's relative magnitudes, because the sample may miss its large values
# Each scale is moved towards 1 by up to this factor. On Granite-Docling, correcting slight imbalances added error.
SCALE_SLACK = 1.5


class Block(NamedTuple):
    """One head's part of a block."""

    mean_key: Pointer
    mean_value: Pointer
    keys: Pointer  # tiles whose tokens are the keys, with one slice of `Int8Layout.size` dimensions
    values: Pointer  # tiles whose tokens are the values' dimensions, with one slice of `BLOCK` slots


@dataclass(frozen=True)
class Int8Layout(PaddedHead):
    """The layout of one head's part of a block, and the number forms of the two products."""

    def __str__(self) -> str:
        return str(self.head_size)

    @staticmethod
    def supports(head_size: int) -> bool:
        """Return whether this CPU has int8 attention for heads of this size."""
        return head_size <= MAX_HEAD_SIZE and requantized_form() is not None

    @property
    def forms(self) -> tuple[ScaledForm, ScaledForm]:
        """The form of queries times keys, and that of softmax weights times values."""
        for_keys, for_values = requantized_form(self.size), requantized_form(BLOCK, signed=False)
        assert for_keys and for_values
        return for_keys, for_values

    @property
    def strips(self) -> int:
        """The vectors of queries in a register tile."""
        return self.forms[0].tile[0]

    @property
    def tile_tokens(self) -> int:
        """The keys, or dimensions of the values, in a register tile. Its sums take half of the registers."""
        return ISA.registers // 2 // self.strips

    @property
    def bytes(self) -> int:
        for_keys, for_values = self.forms
        return 4 * (2 * self.size + BLOCK * for_keys.words(self.size) + self.size * for_values.words(BLOCK))

    def block(self, region: Pointer) -> Block:
        """Return the parts of the block that starts at `region`."""
        start = region.view(F32)
        keys = start + 2 * self.size
        return Block(start, start + self.size, keys, keys + BLOCK * self.forms[0].words(self.size))


def _transpose(source: Pointer, height: int, width: int, target: Pointer) -> None:
    """Copy f32 [height, width] to [width, height]. Both are multiples of `LANES`."""
    for top in loop(0, height, LANES):
        for left in loop(0, width, LANES):
            square = transpose([(source + top * width + left).load(row * width, LANES) for row in range(LANES)])
            for row, values in enumerate(square):
                (target + left * height + top).store(row * height, values)


def _pack_tiles(form: ScaledForm, rows: Pointer, count: int, tiles: Pointer, tile_tokens: int) -> None:
    """Round f32 [count, one slice] into consecutive tiles."""
    for first in loop(0, count, PACKED_TOGETHER):
        tile = tiles + first // tile_tokens * (tile_tokens * form.words(form.slice_values))
        numbers = range(PACKED_TOGETHER)
        slices = [rows.load((first + number) * form.slice_values, form.slice_values) for number in numbers]
        form.pack_slices(slices, [TilePlace(tile, first % tile_tokens + number, tile_tokens) for number in numbers])


@kernel
def find_key_scales(item: WorkItem, q: Rows, k: Rows, scales: Floats, *, layout: Int8Layout) -> None:
    """Set one head's scales so that no dimension is far larger in the queries than in the centered keys, or smaller."""

    def head(rows: Rows, token: Value) -> Value:
        return layout.load_head(rows.row(minimum(token, rows.height - 1)) + item.number * layout.head_size)

    queries = relative_magnitudes(lambda token: head(q, token), q.height, layout.size)
    # The difference of two keys of one block lacks their mean, as a centered key does.
    keys = relative_magnitudes(lambda token: head(k, token) - head(k, token ^ BLOCK // 3), k.height, layout.size)
    equalizing = sqrt((keys + SCALE_FLOOR) / (queries + SCALE_FLOOR))
    scales.store(item.number * layout.size, equalizing / minimum(maximum(equalizing, 1 / SCALE_SLACK), SCALE_SLACK))


@kernel
def store_int8_kv(
    item: WorkItem, k: Rows, v: Rows, key_scales: Floats, batch: BatchArgs, *, layout: Int8Layout
) -> None:
    """Center and round one head's keys and values for one block. Slots past the window's end repeat its last token."""
    assert ITEM_ROWS == BLOCK  # a query range must be one block
    query_range, head = batch.locate(item.number)
    block = layout.block(batch.head_region(query_range, query_range.first_slot, head, layout.bytes))
    size = layout.size
    centered, transposed = (item.scratch(F32, BLOCK * size) for _ in range(2))

    def center(rows: Rows, mean: Pointer, factors: Value | float) -> None:
        total = Variable(constant(F32, 0, size))
        for slot in loop(0, BLOCK):
            source = rows.row(query_range.first_token + minimum(slot, query_range.tokens - 1)) + head * layout.head_size
            (source + 16 * rows.stride).prefetch(4 * layout.head_size)
            centered.store(slot * size, values := layout.load_head(source) * factors)
            total.value += values
        mean.store(0, total.value * (1 / BLOCK))
        for slot in loop(0, BLOCK):
            centered.store(slot * size, centered.load(slot * size, size) - mean.load(0, size))

    center(k, block.mean_key, 1.0 / key_scales.load(head * size, size))
    _pack_tiles(layout.forms[0], centered, BLOCK, block.keys, layout.tile_tokens)
    center(v, block.mean_value, 1.0)
    _transpose(centered, BLOCK, size, transposed)
    _pack_tiles(layout.forms[1], transposed, size, block.values, layout.tile_tokens)


class _Queries:
    """The online softmax of one register tile of queries. Each array of floats is [strip][column][lane]."""

    def __init__(self, item: WorkItem, layout: Int8Layout) -> None:
        self.layout = layout
        self.for_keys, self.for_values = layout.forms
        self.strips = range(layout.strips)
        self.height = height = layout.strips * LANES
        self.rows = item.scratch(F32, LANES * layout.size)  # one strip's queries or results, a row for each
        # The queries are scaled by log2(e) / sqrt(head size), so that exp2 can stand for exp.
        self.queries = item.scratch(F32, height * layout.size)
        self.query_panel = item.scratch(F32, height * self.for_keys.words(layout.size))
        self.scores = item.scratch(F32, height * BLOCK)  # overwritten by the softmax weights
        self.weight_panel = item.scratch(F32, height * self.for_values.words(BLOCK))
        self.sums = item.scratch(F32, height * layout.size)  # of weighted values
        self.maxima = [Variable(constant(F32, 0, LANES), item.scratch(F32, LANES)) for _ in self.strips]
        self.denominators = [Variable(constant(F32, 0, LANES), item.scratch(F32, LANES)) for _ in self.strips]

    def _column(self, array: Pointer, columns: int, strip: int, column: Index) -> Pointer:
        return array + (column + strip * columns) * LANES

    def _sum(self, strip: int, dimension: Index) -> Pointer:
        return self._column(self.sums, self.layout.size, strip, dimension)

    def _score(self, strip: int, slot: Index) -> Pointer:
        return self._column(self.scores, BLOCK, strip, slot)

    def start(self, strip: int) -> None:
        """Take a strip's queries from `rows`, and reset its running state."""
        size = self.layout.size
        columns = self._column(self.queries, size, strip, 0)
        _transpose(self.rows, LANES, size, columns)
        self.for_keys.round_strip(columns, self.query_panel + strip * LANES)
        for dimension in loop(0, size):
            self._sum(strip, dimension).store(0, constant(F32, 0, LANES))
        self.maxima[strip].value = constant(F32, INITIAL_MAXIMUM, LANES)
        self.denominators[strip].value = constant(F32, 0, LANES)

    def _tiles(
        self, form: ScaledForm, tiles: Pointer, count: int, next_block: Value
    ) -> Iterator[tuple[Value, Pointer]]:
        """Emit a loop over tiles, which prefetches each from the block that is `next_block` floats further on."""
        words = form.words(form.slice_values)
        for first in loop(0, count, self.layout.tile_tokens):
            (tiles + first * words + next_block).prefetch(4 * words * self.layout.tile_tokens, locality=2)
            yield first, tiles + first * words

    def _multiply(self, form: ScaledForm, panel: Pointer, tile: Pointer) -> list[list[Value]]:
        """Return a panel times a tile, as [token][strip]."""
        nothing = constant(F32, -0.0, LANES)  # unlike 0, it changes no sum, so the compiler leaves the addition out
        totals = [[Variable(nothing) for _ in self.strips] for _ in range(self.layout.tile_tokens)]
        form.multiply(totals, panel, tile)
        return [[total.value for total in row] for row in totals]

    def score(self, block: Block, next_block: Value) -> list[Value]:
        """Set `scores` to the queries times the block's centered keys, and return each query's highest."""
        highest = [Variable(constant(F32, -math.inf, LANES)) for _ in self.strips]
        for first, tile in self._tiles(self.for_keys, block.keys, BLOCK, next_block):
            for token, row in enumerate(self._multiply(self.for_keys, self.query_panel, tile)):
                for strip, total in enumerate(row):
                    self._score(strip, first + token).store(0, total)
                    highest[strip].value = maximum(highest[strip].value, total)
        return [each.value for each in highest]

    def score_mean(self, block: Block) -> list[Value]:
        """Return the queries times the block's mean key, which all of the block's scores lack."""
        size = self.layout.size
        chains = [[Variable(constant(F32, 0, LANES)) for _ in range(4)] for _ in self.strips]
        for first in loop(0, size, 4):
            for strip, totals in enumerate(chains):
                for offset, total in enumerate(totals):
                    column = self._column(self.queries, size, strip, first + offset).load(0, LANES)
                    total.value = fma(column, block.mean_key[first + offset], total.value)
        return [(a.value + b.value) + (c.value + d.value) for a, b, c, d in chains]

    def block_weight(self, strip: int, peak: Value) -> Value:
        """Return the softmax weight of a block's highest score, first raising any running maximum that lags."""
        running = self.maxima[strip]
        with when(any_of(peak - running.value > HEADROOM)):
            raised = maximum(running.value, peak)
            rescale = _weight(running.value - raised)
            running.value = raised
            self.denominators[strip].value *= rescale
            for dimension in loop(0, self.layout.size):
                self._sum(strip, dimension).store(0, self._sum(strip, dimension).load(0, LANES) * rescale)
        return _weight(peak - running.value)

    def exponentiate(self, strip: int, highest: Value, count: Value, block_weight: Value) -> Value:
        """Round a strip's softmax weights for the block's first `count` keys into the panel, and return their sum."""
        for slot in loop(count, BLOCK):
            self._score(strip, slot).store(0, constant(F32, -math.inf, LANES))
        total = Variable(constant(F32, 0, LANES))
        for slot in loop(0, BLOCK, 4):
            scores = self._score(strip, slot)
            weights = [
                exp2(each - highest, rough=True, lowest=LOWEST_EXPONENT)
                for each in scores.load(0, 4 * LANES).split(LANES)
            ]
            scores.store(0, join(weights))
            total.value += (weights[0] + weights[1]) + (weights[2] + weights[3])
        panel = self.weight_panel + strip * LANES
        self.for_values.round_strip(self._score(strip, 0), panel, largest=1.0)
        scale = panel + self.for_values.steps * self.height
        scale.store(0, scale.load(0, LANES) * block_weight)
        self.denominators[strip].value += total.value * block_weight
        return total.value * block_weight

    def add_values(self, block: Block, weight_sums: list[Value], next_block: Value) -> None:
        """Add the softmax weights times the block's values to `sums`."""
        for first, tile in self._tiles(self.for_values, block.values, round_up(self.layout.head_size, 8), next_block):
            totals = self._multiply(self.for_values, self.weight_panel, tile)
            for token, row in enumerate(totals):
                mean = block.mean_value[first + token]
                for strip, (total, weights) in enumerate(zip(row, weight_sums, strict=True)):
                    place = self._sum(strip, first + token)
                    place.store(0, fma(weights, mean, place.load(0, LANES)) + total)

    def finish(self, strip: int) -> None:
        """Put a strip's results in `rows`."""
        inverse = 1.0 / self.denominators[strip].value
        for dimension in loop(0, self.layout.size):
            self._sum(strip, dimension).store(0, self._sum(strip, dimension).load(0, LANES) * inverse)
        _transpose(self._sum(strip, 0), self.layout.size, LANES, self.rows)


def _weight(exponent: Value) -> Value:
    """Return 2^exponent, or 0 below `LOWEST_EXPONENT`."""
    return select(exponent < LOWEST_EXPONENT, exponent.like(0.0), exp2(exponent))


@kernel
def int8_attention(item: WorkItem, q: Rows, key_scales: Floats, batch: BatchArgs, *, layout: Int8Layout) -> None:
    """Compute one head's attention over a window for one query range, and overwrite the queries with the result."""
    query_range, head = batch.locate(item.number)
    queries = _Queries(item, layout)
    factors = key_scales.load(head * layout.size, layout.size) * (LOG2_E / math.sqrt(layout.head_size))

    def head_of(token: Value) -> Pointer:
        return q.row(query_range.first_token + minimum(token, query_range.tokens - 1)) + head * layout.head_size

    def region_of(slot: Value) -> Pointer:
        return batch.head_region(query_range, minimum(slot, query_range.visible - 1), head, layout.bytes)

    for first_query in loop(0, query_range.tokens, queries.height):
        for strip in queries.strips:
            for lane in loop(0, LANES):
                query = head_of(first_query + strip * LANES + lane)
                (query + queries.height * q.stride).prefetch(4 * layout.head_size, locality=2)
                queries.rows.store(lane * layout.size, layout.load_head(query) * factors)
            queries.start(strip)

        for first_key in loop(0, query_range.visible, BLOCK):
            block = layout.block(region_of(first_key))
            next_block = (region_of(first_key + BLOCK).address - block.mean_key.address) // 4
            (block.mean_key + next_block).prefetch(8 * layout.size, locality=2)
            count = minimum(query_range.visible - first_key, BLOCK)
            highest = queries.score(block, next_block)
            weight_sums = [
                queries.exponentiate(
                    strip, highest[strip], count, queries.block_weight(strip, highest[strip] + of_mean)
                )
                for strip, of_mean in enumerate(queries.score_mean(block))
            ]
            queries.add_values(block, weight_sums, next_block)

        for strip in queries.strips:
            queries.finish(strip)
            first = first_query + strip * LANES
            for lane in loop(0, minimum(query_range.tokens - first, LANES)):
                head_of(first + lane).store(0, queries.rows.load(lane * layout.size, layout.head_size))
