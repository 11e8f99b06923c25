"""GEMM, the matmul for many tokens, as in prefill and the vision tower.

Each work item unpacks one panel of weights, then multiplies tile after tile of packed inputs by it while it is cached.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any

from qvl_kernels.formats import Format
from qvl_kernels.isa import ISA, LANES
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.linear.epilogue import Epilogue
from qvl_kernels.linear.forms import SPAN, MatmulForm, Packed, ScaledForm, tile_words
from qvl_kernels.linear.groups import Groups, GroupsArgs
from qvl_kernels.linear.matrix import Matrix, MatrixArgs
from qvl_kernels.program import Call, ceil_div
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

# Cache blocking along the columns (K): the size limit of an unpacked panel. Longer rows are done in several chunks.
# Anything from 32 to 128 KB is as fast on Zen 5.
PANEL_BYTES = 64 << 10
ITEM_TILES = 256  # blocking along the tokens: the most tiles in a work item, which share one unpacking of a panel
UNPACKING_TILES = 6  # unpacking a panel takes about as long as multiplying this many tiles by it
INPUT_PREFETCH = 512  # how many words ahead the packed inputs are prefetched


def _multiply_tile(
    format: Format,
    form: MatmulForm,
    panel: Pointer,
    inputs: Pointer,
    slices: Value,
    sums: Pointer,
    on_slice: Callable[[], None],
) -> None:
    """Run the micro-kernel over `slices` slices of a panel and a tile, adding the products to `sums[token][row]`.

    `on_slice` emits code that runs before each slice.
    """
    strips, tokens = form.tile
    words = form.words(form.slice_values)
    places = [[sums + (token * strips + strip) * LANES for strip in range(strips)] for token in range(tokens)]
    # An integer form needs a second tile for its integer sums. If both do not fit, the f32 totals stay in memory.
    in_registers = not form.extra_words or 2 * strips * tokens + 4 <= ISA.registers
    totals = [[Variable(place.load(0, LANES), None if in_registers else place) for place in row] for row in places]
    for position in loop(0, slices):
        number = form.slice_at(format, position)
        tile_slice = inputs + number * (words * tokens)
        (tile_slice + INPUT_PREFETCH).prefetch(4 * words * tokens)
        on_slice()
        form.multiply(totals, panel + number * (words * strips * LANES), tile_slice)
    for place, total in zip(chain(*places), chain(*totals), strict=True):
        place.store(0, total.value)


def _multiply_panel(
    item: WorkItem,
    format: Format,
    form: MatmulForm,
    weights: MatrixArgs,
    first_row: Value,
    packed: Pointer,
    column_scales: Pointer,
    epilogue: Epilogue,
) -> None:
    """Multiply the panel that starts at `first_row` by all of the epilogue's tokens, a chunk of columns at a time."""
    height = form.tile[0] * LANES
    tokens = form.tile[1]
    max_spans = max(1, PANEL_BYTES // (4 * form.words(SPAN) * height))
    panel = item.scratch(F32, max_spans * form.words(SPAN) * height)
    all_sums = item.scratch(F32, ITEM_TILES * tokens * height)

    tiles = (epilogue.rows.height + tokens - 1) // tokens
    spans = (weights.width + SPAN - 1) // SPAN
    chunks = (spans + max_spans - 1) // max_spans
    chunk_values = (spans + chunks - 1) // chunks * SPAN

    # The next panel's weights are prefetched a few cache lines with each slice, overlapping this panel's arithmetic.
    next_weights = Variable(weights.row(first_row + height).address)
    next_weights_end = next_weights.value + height * weights.row_bytes
    prefetch_bytes = index(height * form.slice_values * format.block_bytes // format.block_values) // tiles + 1

    def prefetch_next_panel() -> None:
        for line in loop(next_weights.value, minimum(next_weights.value + prefetch_bytes, next_weights_end), 64):
            Pointer.at(line, I8).prefetch(locality=2)
            next_weights.value = line + 64

    for start in loop(0, weights.width, chunk_values):
        end = minimum(start + chunk_values, weights.width)
        slices = (end - start + form.slice_values - 1) // form.slice_values
        is_last = end.equals(weights.width)
        for strip in loop(0, height, LANES):
            rows = weights.strip(first_row + strip)
            if isinstance(form, ScaledForm) and form.is_smoothed:
                form.requantize(format, rows, start, end, panel + strip, column_scales)
            else:
                form.unpack(format, rows, start, end, panel + strip)
        for tile in loop(0, tiles):
            first_token = tile * tokens
            # With several chunks, each tile keeps its partial sums between them. With one, all reuse the same memory.
            sums = all_sums + select(chunks > 1, tile * tokens * height, 0)
            with when(start.equals(0)):
                for offset in range(0, tokens * height, LANES):
                    sums.store(offset, constant(F32, 0, LANES))
            with when(is_last):
                for token in range(tokens):
                    (epilogue.rows.row(first_token + token) + first_row).prefetch(4 * height)
            inputs = packed + tile * tile_words(form, weights.width, tokens) + form.words(start) * tokens
            _multiply_tile(format, form, panel, inputs, slices, sums, prefetch_next_panel)
            with when(is_last):
                for tile_token in loop(0, minimum(epilogue.rows.height - first_token, tokens)):
                    epilogue.write(first_token + tile_token, first_row, height, sums + tile_token * height)


@kernel
def gemm(
    item: WorkItem,
    stack: MatrixArgs,
    packed: Floats,
    column_scales: Floats,
    groups: GroupsArgs,
    item_tokens: Int,
    epilogue: Epilogue,
    *,
    format: Format,
    form: MatmulForm,
) -> None:
    """The GEMM kernel. One work item multiplies one panel by up to `item_tokens` tokens of one group."""
    group, item_in_group = groups.locate(item.number)
    height = form.tile[0] * LANES
    panels = (stack.height + height - 1) // height
    skipped = item_in_group // panels * item_tokens
    part = group._replace(first=group.first + skipped, tokens=minimum(group.tokens - skipped, item_tokens))
    with when(part.tokens > 0):
        inputs = packed + tile_words(form, stack.width, part.first_packed(form.tile[1]))
        first_row = item_in_group % panels * height
        _multiply_panel(item, format, form, stack.of(part), first_row, inputs, column_scales, epilogue.of(part))


def gemm_call(
    packed: Packed, groups: Groups, form: MatmulForm, matrix: Matrix, epilogue: tuple[Any, ...], threads: int
) -> Call:
    """Return the call for a GEMM of the packed inputs. `epilogue` holds the values of an `Epilogue`."""
    tiles = ceil_div(groups.sizes[-1], form.tile[1])
    panels = ceil_div(matrix.height, form.tile[0] * LANES)
    # The tokens are split if they exceed one work item, or if that spreads the panels more evenly over the threads.
    # Each part unpacks its panel again.
    least = ceil_div(tiles, ITEM_TILES)
    token_splits = min(
        range(least, min(tiles, least + threads) + 1),
        key=lambda parts: ceil_div(parts * panels * len(groups.table), threads) * (tiles / parts + UNPACKING_TILES),
    )
    item_tiles = ceil_div(tiles, token_splits)
    items, grouping = groups.with_items(panels * ceil_div(tiles, item_tiles))
    arguments = matrix.weights, *packed, grouping, item_tiles * form.tile[1], epilogue
    return Call(gemm(format=matrix.format, form=form), items, arguments, arithmetic=form.arithmetic)
