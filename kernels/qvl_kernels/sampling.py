"""Sampling a token from each of some rows of logits, in llama.cpp's order: penalties, top-k, top-p, min-p, temperature.

Nothing is sorted. Top-k and top-p each find the lowest logit that they keep, by a binary search over its bits.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qvl_kernels.functions import LOG2_E, exp2
from qvl_kernels.isa import LANES
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.lanes import Combine, reduce
from qvl_kernels.program import Compute, Program, round_up
from qvl_kernels.vector import (
    F32,
    I32,
    I64,
    Int,
    Ints,
    Pointer,
    Rows,
    Value,
    Variable,
    any_of,
    constant,
    index,
    loop,
    maximum,
    minimum,
    select,
    vectors,
    when,
)

STEP = 4 * LANES  # logits in one iteration of a loop
LARGEST = 3e38  # an adjusted logit stays finite
FIXED_POINT = 2.0**32  # weights are summed as integers in these units, so that a large sum absorbs no small weight
MAX_ROWS = 64  # in one job


class Draw(NamedTuple):
    """A row of logits, and how to sample from it. Each logit is finite, or minus infinity for a banned token.

    `adjustments` holds the penalties and logit biases as rows of (token, divisor, shift), which apply in order. The
    token's logit is divided by the divisor if positive and multiplied by it otherwise, and then the shift is added.
    """

    logits: np.ndarray
    adjustments: Sequence[tuple[int, float, float]]
    top_k: int
    top_p: float
    min_p: float
    temperature: float  # 0 takes the likeliest token, and the lowest id in a tie
    uniform: float  # the random number, in [0, 1)


class _Candidates:
    """The tokens that may still be sampled, in the order of their ids. Minus infinity pads `logits` to whole steps."""

    def __init__(self, memory: Pointer, capacity: Value, logits: Pointer, count: Value) -> None:
        self.logits, self.weights = memory, memory + capacity
        self._ids = (memory + 2 * capacity).view(I32)
        self._has_ids = Variable(index(0))  # until some are dropped, a token's id is its place
        self.count = Variable(count)
        for offset, mask in vectors(count, LANES):
            self.logits.store(offset, logits.load(offset, LANES, mask), mask)
        self._pad()

    def _pad(self) -> None:
        self.logits.store(self.count.value, constant(F32, -math.inf, STEP))

    def _id(self, place: Value) -> Value:
        return select(self._has_ids.value > 0, self._ids[place], place.to(I32))

    def _steps(self) -> Iterator[Value]:
        return loop(0, self.count.value, STEP)

    def _reduced(self, term: Callable[[Value], Value], combine: Combine = Value.__add__, start: float = 0) -> Value:
        result = Variable(constant(F32, start, STEP))
        for offset in self._steps():
            result.value = combine(result.value, term(offset))
        return reduce(result.value, combine)

    def peak(self) -> Value:
        return self._reduced(lambda offset: self.logits.load(offset, STEP), maximum, -math.inf)

    def weigh(self, weight: Callable[[Value], Value]) -> Value:
        """Set `weights` to a function of the logits, and return their sum."""

        def term(offset: Value) -> Value:
            self.weights.store(offset, weights := weight(self.logits.load(offset, STEP)))
            return weights

        return self._reduced(term)

    def _drop_below(self, keys: Pointer, floor: Value) -> None:
        """Remove the tokens whose `keys` are lower than `floor`. The weights are then void."""
        kept = Variable(index(0))
        for offset in self._steps():
            with when(any_of(keys.load(offset, STEP) >= floor)):
                for place in loop(offset, minimum(offset + STEP, self.count.value)):
                    stays = keys[place] >= floor
                    self._ids[kept.value] = self._id(place)
                    self.logits[kept.value] = self.logits[place]
                    kept.value += stays.to(I64, signed=False)
        self.count.value = kept.value
        self._has_ids.value = index(1)
        self._pad()

    def _keep_likeliest(self, wanted: Value) -> None:
        """Ban all but the fewest likeliest tokens whose weights reach `wanted`. In a tie the lowest ids stay."""

        def weight_where(holds: Callable[[Value], Value]) -> Value:
            return self._reduced(lambda at: select(holds(self.logits.load(at, STEP)), self.weights.load(at, STEP), 0.0))

        def as_float(rank: Value) -> Value:
            """Return the f32 that has this rank among all 2^32."""
            return select(rank >= 1 << 31, rank - (1 << 31), ~rank).to(I32).view(F32)

        rank = Variable(index(0))
        for bit in loop(0, 32):
            higher = rank.value | index(1 << 31) >> bit
            rank.value = select(weight_where(as_float(higher).__le__) >= wanted, higher, rank.value)
        lowest = as_float(rank.value)  # NaN if all the weights fall short, and then nothing is banned
        missing = Variable(wanted - weight_where(lowest.__lt__))
        for offset in self._steps():
            logits = self.logits.load(offset, STEP)
            self.logits.store(offset, select(logits < lowest, logits.like(-math.inf), logits))
            with when(any_of(logits.equals(lowest))):
                for place in loop(offset, offset + STEP):
                    with when(self.logits[place].equals(lowest)):
                        self.logits[place] = select(missing.value > 0.0, lowest, -math.inf)
                        missing.value -= self.weights[place]

    def keep_top_k(self, count: Value) -> None:
        # With at least `count` groups, the lowest of their maxima has that many logits at or above it.
        groups = (count + STEP - 1) // STEP * STEP
        floor = Variable(constant(F32, math.inf, STEP))
        for first in loop(0, groups, STEP):
            highest = Variable(constant(F32, -math.inf, STEP))
            for offset in loop(first, self.count.value, groups):
                highest.value = maximum(highest.value, self.logits.load(offset, STEP))
            floor.value = minimum(floor.value, highest.value)
        self._drop_below(self.logits, maximum(reduce(floor.value, minimum), -LARGEST))
        self.weigh(lambda logits: logits.like(1.0))
        self._keep_likeliest(count.to(F32))

    def keep_top_p(self, peak: Value, share: Value) -> None:
        def weight(logits: Value) -> Value:
            return exp2((logits - peak) * LOG2_E)

        total = self.weigh(weight)
        # The tokens below this floor cannot together hold what top-p leaves out.
        self._drop_below(self.weights, 0.5 * (1.0 - share) * total / self.count.value.to(F32))
        self.weigh(weight)
        self._keep_likeliest(maximum(share * total, 1.0))

    def pick(self, uniform: Value) -> Value:
        """Return the token at this share of the weights' running sum, or -1 if they are all zero."""

        def fixed(weight: Value) -> Value:
            return (weight * FIXED_POINT).to(I64)

        total = Variable(index(0))
        for offset in self._steps():
            total.value += fixed(reduce(self.weights.load(offset, STEP)))
        remaining = Variable(minimum((total.value.to(F32) * uniform).to(I64), total.value - 1))
        token = Variable(constant(I32, -1))
        for offset in self._steps():
            after = remaining.value - fixed(reduce(self.weights.load(offset, STEP)))
            with when((remaining.value >= 0) & (after < 0)):
                for place in loop(offset, offset + STEP):
                    with when((self.weights[place] > 0.0) & (remaining.value >= 0)):
                        token.value = self._id(place)
                        remaining.value -= fixed(self.weights[place])
            remaining.value = after
        return token.value.to(I64)


@kernel
def sample(item: WorkItem, table: Ints, settings: Rows, vocabulary: Int, memory: Rows, tokens: Ints) -> None:
    """Work item i of n samples from rows i, i + n and so on, in its row of `memory`. `Samplers` fills the tables."""
    for row in loop(item.number, table[0], memory.height):
        logits, adjustments, adjustment_count, top_k = (table[1 + 4 * row + field] for field in range(4))
        top_p, log_min_p, sharpness, uniform = (settings.row(row)[field] for field in range(4))
        candidates = _Candidates(memory.row(item.number), memory.width // 3, Pointer.at(logits, F32), vocabulary)
        for at in loop(0, 3 * adjustment_count, 3):
            token, divisor, shift = (Pointer.at(adjustments, F32)[at + field] for field in range(3))
            logit = candidates.logits[token.to(I64)]
            adjusted = minimum(select(logit > 0.0, logit / divisor, logit * divisor), LARGEST) + shift
            candidates.logits[token.to(I64)] = minimum(adjusted, LARGEST)
        with when(top_k > 0):
            candidates.keep_top_k(top_k)
        peak = maximum(candidates.peak(), -LARGEST)
        with when(top_p < 1.0):
            candidates.keep_top_p(peak, top_p)
        candidates.weigh(lambda logits: select(logits - peak >= log_min_p, exp2((logits - peak) * sharpness), 0.0))  # noqa: B023
        tokens[row] = candidates.pick(uniform)


class Samplers:
    """Samples from rows of `vocabulary` logits, one row on each thread at a time. Only one caller may use it."""

    def __init__(self, compute: Compute, vocabulary: int) -> None:
        self._compute = compute
        self._vocabulary = vocabulary
        # The number of rows; then for each the addresses of its logits and adjustments, the count of those, and top-k.
        self._table = np.zeros(1 + 4 * MAX_ROWS, np.int64)
        self._settings = np.zeros((MAX_ROWS, 4), np.float32)
        self._tokens = np.zeros(MAX_ROWS, np.int64)
        self._memory = np.empty((compute.threads, 3 * round_up(vocabulary + STEP, STEP)), np.float32)
        self._programs: dict[int, Program] = {}  # by the number of work items

    def program(self, items: int = 1) -> Program:
        if items not in self._programs:
            program = Program(self._compute)
            arguments = self._table, self._settings, self._vocabulary, self._memory[:items], self._tokens
            program.add(sample(), items, *arguments)
            self._programs[items] = program
        return self._programs[items]

    def sample(self, draws: Sequence[Draw]) -> list[int]:
        """Return a token id for each draw, or -1 where all tokens are banned."""
        if not draws:
            return []
        if len(draws) > MAX_ROWS:
            return self.sample(draws[:MAX_ROWS]) + self.sample(draws[MAX_ROWS:])
        table = [len(draws)]
        arrays = []  # keeps alive what the table points to
        for row, draw in enumerate(draws):
            logits = np.ascontiguousarray(draw.logits, np.float32)
            if logits.shape != (self._vocabulary,):
                raise ValueError(f"{logits.shape} logits are not those of {self._vocabulary} tokens")
            arrays += [logits, adjustments := self._adjustments(draw) if draw.adjustments else logits]
            top_k = 1 if draw.temperature <= 0 else draw.top_k if 0 < draw.top_k < self._vocabulary else 0
            table += logits.ctypes.data, adjustments.ctypes.data, len(draw.adjustments), top_k
            log_min_p = math.log(draw.min_p) if draw.min_p > 0 else -LARGEST
            sharpness = LOG2_E / min(max(draw.temperature, 1e-30), 1e30)
            self._settings[row] = draw.top_p, log_min_p, sharpness, draw.uniform
        self._table[: len(table)] = table
        self.program(min(len(draws), self._compute.threads)).run()
        return self._tokens[: len(draws)].tolist()

    def _adjustments(self, draw: Draw) -> np.ndarray:
        """Return a draw's adjustments in f32, within bounds that make no NaN. A ban stays infinite."""
        rows = np.array(draw.adjustments, np.float64)
        if not 0 <= rows[:, 0].min() <= rows[:, 0].max() < self._vocabulary:
            raise ValueError("an adjusted token lies outside the vocabulary")
        bounded = rows.clip([0, 1e-30, -LARGEST], [self._vocabulary, 1e30, LARGEST])
        return np.where(rows == -math.inf, rows, bounded).astype(np.float32)
