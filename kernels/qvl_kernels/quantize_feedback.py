"""Quantizing by importance, with or without error feedback (GPTQ, in the form that QuIP calls LDLQ).

Columns are rounded in a given order. With feedback, a column's target is its weight plus a weighted sum of the errors
in the columns before it. The loss is the sum of each column's importance times its squared distance from its target.

A sub-block's columns are consecutive in that order. When their turn comes, each candidate for the scale and minimum is
first rounded to what the type can store, and then tried in full, feedback included. The lowest loss wins.
"""

from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from qvl_kernels.formats import QuantFormat
from qvl_kernels.functions import ratio, round_to_int
from qvl_kernels.isa import ISA, LANES
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.lanes import reduce
from qvl_kernels.linear import matmul
from qvl_kernels.linear.matrix import Matrix
from qvl_kernels.program import Program, ceil_div, round_up
from qvl_kernels.vector import (
    F32,
    I8,
    I32,
    Bytes,
    Floats,
    Index,
    Int,
    Ints,
    Pointer,
    Rows,
    Value,
    Variable,
    constant,
    fma,
    join,
    local,
    loop,
    maximum,
    minimum,
    select,
)

PANEL = 128  # columns that one job rounds. The feedback from earlier panels is a GEMM.
# The rows in a work item, one in each lane. Each column waits for the one before, so several vectors hide that latency.
STRIP = 32
# A column with this many times the median importance is worth a longer search, for a scale that fits it closely.
_DOMINANT = 3000


class Quantized(NamedTuple):
    """A matrix in a quantized type, before its bits are packed."""

    codes: np.ndarray  # uint8 [rows, columns]; in a type with `levels`, indices into those
    # [rows, sub-blocks]. In blocks of 256 they are whole multiples of their block's factors, and otherwise f16 values.
    scales: np.ndarray
    minimums: np.ndarray
    factors: np.ndarray  # [rows, blocks, 2]: the f16 values of `d` and `dmin`
    losses: np.ndarray | None = None  # [rows, sub-blocks]


def _extremes(format: QuantFormat) -> tuple[int, int]:
    """Return the lowest and the highest multiple of the scale that a code may stand for."""
    if format.levels:
        return format.levels[0], format.levels[-1]
    return max(-format.zero, -127), format.largest_code - format.zero  # llama.cpp's kernels cannot negate -128


def _candidates(format: QuantFormat, are_many: bool) -> np.ndarray:
    """Return the candidates for a sub-block, [candidates, 2].

    Each gives the fractional codes that stand for its lowest and its highest value. In a type without minimums, they
    stand for zero and for the value of largest magnitude. If they `are_many`, they also reach twice as far.
    """
    low, high = _extremes(format)
    reach = 1 + are_many
    if format.has_minimums:
        shifts = reach * np.linspace(-0.5, 0.75, 6 + 8 * are_many)
        return np.array([(-below, high + above) for below, above in product(shifts, shifts)], np.float32)
    step = (high - low) / 15 if format.levels else 1
    inwards = reach * (0.6 * step + 0.05 * high)
    negative = np.linspace(low + inwards, low - 1.2 * reach * step, 16 * reach**2)
    ends = np.r_[negative, np.linspace(high - inwards, high + reach * step, 12 * reach**2)]
    return np.stack([0 * ends, ends], axis=1).astype(np.float32)


def _in_f16(values: Value) -> Value:
    """Round to the nearest finite f16."""
    values = minimum(maximum(values, -65504.0), 65504.0)
    return join([ISA.from_half(ISA.to_half(part)) for part in values.split(LANES)])


def _rounded(values: Value, lowest: float, highest: float) -> Value:
    return round_to_int(minimum(maximum(values, lowest), highest)).to(F32)


@kernel
def find_factors(item: WorkItem, weights: Rows, factors: Rows, *, format: QuantFormat) -> None:
    """Choose one row's `d` and `dmin`, so that the widest sub-block of each block needs the largest multiples."""
    size = format.sub_block_values
    for block in loop(0, weights.width // format.block_values):
        widest, deepest = (Variable(constant(F32, 0)) for _ in range(2))
        for start in loop(0, format.block_values, size):
            values = weights.row(item.number).load(block * format.block_values + start, size)
            depth = maximum(-reduce(values, minimum), 0.0)
            top = reduce(values, maximum)
            widest.value = maximum(widest.value, top + depth if format.has_minimums else maximum(top, depth))
            deepest.value = maximum(deepest.value, depth)
        d = widest.value / (max(map(abs, _extremes(format))) * format.scale_codes[-1])
        for offset, factor in enumerate((d, deepest.value / format.scale_codes[-1])):
            # Adding the smallest f16 keeps a factor that is nearly too small for f16 from being rounded down.
            factors.row(item.number)[2 * block + offset] = _in_f16((factor + 2.0**-25).splat(LANES))[0]


class _SubBlock:
    """The search in one sub-block of `STRIP` rows. Its arrays are [columns, STRIP], in the order of rounding."""

    def __init__(self, format: QuantFormat, targets: Pointer, feedback: Pointer | None, factors: Pointer) -> None:
        self.format = format
        self.size = format.sub_block_values
        self.targets = targets
        self.feedback = feedback  # [columns, PANEL]: each column's share of the errors in this sub-block's columns
        self.factors = factors  # [2, STRIP]
        self.weights, self.importances, self.errors, self.codes = (local(F32, self.size * STRIP) for _ in range(4))

    def _nearest(self, multiple: Value) -> tuple[Value, Value]:
        """Return the nearest multiple of the scale that a code stands for, and that code."""
        levels = self.format.levels
        if not levels:
            level = _rounded(multiple, *_extremes(self.format))
            return level, level + self.format.zero
        level, code = multiple.like(levels[0]), multiple.like(0.0)
        for number, (below, above) in enumerate(pairwise(levels), 1):
            is_above = multiple > (below + above) / 2
            level, code = select(is_above, level.like(above), level), select(is_above, code.like(number), code)
        return level, code

    def stored(self, scale: Value, least: Value) -> tuple[Value, Value]:
        """Round a scale and a minimum to the numbers that the type stores for them."""
        codes = self.format.scale_codes
        if not codes:
            return _in_f16(scale), _in_f16(least)
        d, dmin = self.factors.load(0, 2 * STRIP).split(STRIP)
        return _rounded(scale * ratio(1.0, d), codes[0], codes[-1]), _rounded(-least * ratio(1.0, dmin), 0, codes[-1])

    def loss(self, scale: Value, least: Value, keeps_codes: bool = False) -> Value:
        """Round the columns with this `stored` scale and minimum, note their errors, and return the loss."""
        if self.format.scale_codes:
            d, dmin = self.factors.load(0, 2 * STRIP).split(STRIP)
            scale, least = scale * d, -least * dmin
        inverse = ratio(1.0, scale)
        loss = Variable(constant(F32, 0, STRIP))
        for column in loop(0, self.size):
            at = column * STRIP
            target = Variable(self.targets.load(at, STRIP))
            if self.feedback:
                for earlier in loop(0, column):
                    share = self.feedback[column * PANEL + earlier]
                    target.value = fma(self.errors.load(earlier * STRIP, STRIP), share, target.value)
            level, code = self._nearest((target.value - least) * inverse)
            value = fma(level, scale, least)
            distance = target.value - value
            loss.value = fma(distance * distance, self.importances.load(at, STRIP), loss.value)
            self.errors.store(at, self.weights.load(at, STRIP) - value)
            if keeps_codes:
                self.codes.store(at, code)
        return loss.value

    def search(self, candidates: Rows) -> tuple[Value, Value, Value]:
        """Return the best `stored` scale and minimum, and their loss. `codes` and `errors` then hold their results."""
        lowest = Variable(constant(F32, 0 if self.format.scale_codes else np.inf, STRIP))  # no K-quant's is above 0
        highest = Variable(constant(F32, -np.inf, STRIP))
        for at in loop(0, self.size * STRIP, STRIP):
            lowest.value = minimum(lowest.value, self.targets.load(at, STRIP))
            highest.value = maximum(highest.value, self.targets.load(at, STRIP))
        low, high = lowest.value, highest.value
        if not self.format.has_minimums:
            low, high = low.like(0.0), select(high > -low, high, low)
        best = [Variable(constant(F32, each, STRIP)) for each in (0, 0, np.inf)]
        for number in loop(0, candidates.height):
            first, last = (candidates.row(number)[side] for side in (0, 1))
            scale = (high - low) * (1.0 / (last - first))
            line = self.stored(scale, low - scale * first)
            loss = self.loss(*line)
            is_better = loss < best[2].value
            for kept, new in zip(best, (*line, loss), strict=True):
                kept.value = select(is_better, new, kept.value)
        scale, least = best[0].value, best[1].value
        return scale, least, self.loss(scale, least, keeps_codes=True)


class _Outputs(NamedTuple):
    """`Quantized` as a kernel sees it, with the errors in the order of rounding."""

    codes: Bytes
    scales: Rows
    minimums: Rows
    losses: Rows
    errors: Rows


@kernel
def round_panel(
    item: WorkItem,
    weights: Rows,
    order: Ints,
    importances: Rows,
    factors: Rows,
    candidates: Rows,
    first_panel: Int,
    corrections: Rows,
    feedback: Floats,
    outputs: _Outputs,
    *,
    format: QuantFormat,
    feeds_back: bool,
) -> None:
    """Round one panel of one strip.

    `corrections` is the feedback from earlier panels, and `feedback` is [PANEL, PANEL], for this panel's own errors.
    """
    strips = (weights.height + STRIP - 1) // STRIP
    start = (first_panel + item.number // strips) * PANEL
    count = minimum(weights.width - start, PANEL)
    size = format.sub_block_values

    def row_of(lane: Index) -> Value:  # lanes past the last row repeat it
        return minimum(item.number % strips * STRIP + lane, weights.height - 1)

    targets = local(F32, PANEL * STRIP)
    for lane in loop(0, STRIP):
        for column in loop(0, count):
            weight = weights.row(row_of(lane))[order[start + column]]
            targets[column * STRIP + lane] = weight + corrections.row(row_of(lane))[column] if feeds_back else weight

    results = local(F32, 3 * STRIP)
    for first in loop(0, count, size):
        own = feedback + (first * PANEL + first) if feeds_back else None
        sub_block = _SubBlock(format, targets + first * STRIP, own, local(F32, 2 * STRIP))
        columns = order + (start + first)
        for lane in loop(0, STRIP):
            for column in loop(0, size):
                sub_block.weights[column * STRIP + lane] = weights.row(row_of(lane))[columns[column]]
                sub_block.importances[column * STRIP + lane] = importances.row(row_of(lane))[columns[column]]
            for side in (0, 1) if format.scale_codes else ():
                block = columns[0] // format.block_values
                sub_block.factors[side * STRIP + lane] = factors.row(row_of(lane))[2 * block + side]
        results.store(0, join(sub_block.search(candidates)))
        for lane in loop(0, STRIP):
            row = row_of(lane)
            for number, output in enumerate((outputs.scales, outputs.minimums, outputs.losses)):
                output.row(row)[columns[0] // size] = results[number * STRIP + lane]
            for column in loop(0, size):
                code = sub_block.codes[column * STRIP + lane]
                outputs.codes[row * weights.width + columns[column]] = code.to(I32).to(I8)
                if feeds_back:
                    outputs.errors.row(row)[start + first + column] = sub_block.errors[column * STRIP + lane]
        for later in loop(first + size, count) if feeds_back else ():
            target = Variable(targets.load(later * STRIP, STRIP))
            for column in loop(0, size):
                share = feedback[later * PANEL + first + column]
                target.value = fma(sub_block.errors.load(column * STRIP, STRIP), share, target.value)
            targets.store(later * STRIP, target.value)


def feedback_size(width: int) -> int:
    """Return how many values of a feedback matrix are kept: for each panel, `PANEL` rows up to the panel's end."""
    panels = ceil_div(width, PANEL)
    return PANEL * PANEL * panels * (panels + 1) // 2


def feedback_panel(feedback: np.ndarray, start: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a panel's shares of the errors in all earlier panels, [PANEL, start], and in its own, [PANEL, PANEL]."""
    values = feedback[feedback_size(start) : feedback_size(start + PANEL)]
    return values[: PANEL * start].reshape(PANEL, start), values[PANEL * start :].reshape(PANEL, PANEL)


def quantize_weighted(
    program: Program,
    weights: np.ndarray,
    format: QuantFormat,
    importances: np.ndarray,
    order: np.ndarray | None = None,
    feedback: np.ndarray | None = None,
) -> Quantized:
    """Record the quantizing of finite float32 [rows, columns]. `importances` is broadcast to that shape.

    `order` lists the columns so that each aligned run of 16 and of 32 stays together. `feedback` holds the bits of
    bf16 values, in that order and in the layout of `feedback_panel`.
    """
    height, width = weights.shape
    order = np.arange(width, dtype=np.int64) if order is None else np.ascontiguousarray(order, np.int64)
    is_order = np.array_equal(np.sort(order), np.arange(width))
    if width % format.block_values or not is_order or (feedback is not None and len(feedback) != feedback_size(width)):
        raise ValueError(f"{weights.shape}, their order and their feedback do not fit {format}")
    factors = np.zeros((height, 2 * width // format.block_values), np.float32)
    if format.scale_codes:
        program.add(find_factors(format=format), height, weights, factors)
    codes = np.empty(weights.shape, np.uint8)
    scales, minimums, losses = np.empty((3, height, width // format.sub_block_values), np.float32)
    importances = np.broadcast_to(importances, weights.shape)
    candidates = _candidates(format, bool(importances[0].max() > _DOMINANT * np.median(importances[0])))
    inputs = weights, order, importances, factors, candidates
    strips = ceil_div(height, STRIP)
    variant = round_panel(format=format, feeds_back=feedback is not None)
    cost = 100.0 * len(candidates) * height * PANEL
    if feedback is None:  # `losses` stands in for the arrays that only feedback uses
        panels = ceil_div(width, PANEL)
        outputs = codes, scales, minimums, losses, losses
        program.add(variant, strips * panels, *inputs, 0, losses, losses, outputs, cost=cost * panels)
    else:
        errors = program.rows(height, round_up(width, PANEL))
        corrections = np.zeros((height, PANEL), np.float32)
        for start in range(0, width, PANEL):
            earlier, own = feedback_panel(feedback, start)
            if start:
                corrections = matmul(program, errors[:, :start], Matrix("BF16", earlier.view(np.uint8)))
            shares = (own.astype(np.uint32) << 16).view(np.float32)
            outputs = codes, scales, minimums, losses, errors
            program.add(variant, strips, *inputs, start // PANEL, corrections, shares, outputs, cost=cost)
    return Quantized(codes, scales, minimums, factors.reshape(height, -1, 2), losses)
