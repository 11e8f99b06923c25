"""Layers that carry a state from token to token: a short causal convolution, and the gated delta rule.

A sequence's tokens are cut into legs. Each leg reads the state that the one before left, and leaves its own at another
address or at the same. So a checkpoint costs no extra call, and no copy.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, TypeAlias

import numpy as np

from qvl_kernels.functions import Activation, exp, softplus
from qvl_kernels.isa import ISA, LANES
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.lanes import reduce
from qvl_kernels.program import Program, ceil_div
from qvl_kernels.vector import (
    F32,
    I64,
    Floats,
    Int,
    Ints,
    Pointer,
    Rows,
    Value,
    Variable,
    constant,
    fma,
    loop,
    minimum,
    select,
    sqrt,
    when,
)

# Tokens that share one pass over a head's state. They take 2 x 4 sums for each vector of it, and those must stay in
# registers. A longer chunk would save at most 8% of the multiplications.
CHUNK = 4
PIECE_CHANNELS = 512
UNIT_EPSILON = 1e-6  # under the root, when queries and keys are scaled to length 1
FORGOTTEN = 1e-20  # less of a state counts as none, since subnormal numbers are slow on some CPUs
LARGEST_HEAD = 256
MAX_TAPS = 8

Stops: TypeAlias = Sequence[tuple[int, np.ndarray]]  # states, each after so many of the new tokens: from none to all


class Segments:
    """Which rows of a batch belong to which sequence, and where its states are. It may be placed again."""

    def __init__(self, lengths: Sequence[int], stepwise: bool = False) -> None:
        """`stepwise` takes one token at a time, as decoding does."""
        self.lengths = lengths
        self.bytes_needed = 0
        self.stepwise = stepwise or max(lengths) == 1
        self.table = np.zeros((len(lengths), 2), np.int64)  # how many stops, and the address of their (row, state)
        self._kept: list[np.ndarray] = []

    def place(self, stops: Sequence[Stops]) -> None:
        """The states are kept alive until `release`."""
        self._kept = [state for own in stops for _, state in own]
        if not (self._kept or self.bytes_needed):
            return
        for row, (first, own) in enumerate(zip(accumulate(self.lengths[:-1], initial=0), stops, strict=True)):
            counts = [count for count, _ in own]
            if counts != sorted({0, *counts, self.lengths[row]}) or counts[-1] != self.lengths[row]:
                raise ValueError(f"stops at {counts} do not cover {self.lengths[row]} tokens")
            if any(state.nbytes < self.bytes_needed for _, state in own):
                raise ValueError("a state is too small for its layers")
            self._kept.append(np.array([(first + count, state.ctypes.data) for count, state in own], np.int64))
            self.table[row] = len(own), self._kept[-1].ctypes.data

    def release(self) -> None:
        self._kept = []

    def at(self, program: Program, offset: int, size: int) -> tuple[np.ndarray, int, int]:
        """The `Itinerary` argument of a kernel that keeps these bytes of each state."""
        program.keep(self)
        self.bytes_needed = max(self.bytes_needed, offset + size)
        return self.table, len(self.table), offset


class Itinerary(NamedTuple):
    table: Ints
    sequences: Int
    offset: Int

    def segments(self, sequence: Value) -> Iterator[tuple[Value, Value, Pointer, Pointer]]:
        """A run-time loop: the first row, the end, the state before, and the state after."""
        stops = Pointer.at(self.table[2 * sequence + 1], I64)
        for at in loop(2, 2 * self.table[2 * sequence], 2):
            before, after = (Pointer.at(stops[at + side] + self.offset, F32) for side in (-1, 1))
            yield stops[at - 2], stops[at], before, after


@kernel
def causal_convolution(piece: WorkItem, x: Rows, weights: Rows, itinerary: Itinerary, *, taps: int) -> None:
    """The state is the last `taps` - 1 rows of inputs, oldest first."""
    first_channel = piece.number // itinerary.sequences * PIECE_CHANNELS
    for first, end, before, after in itinerary.segments(piece.number % itinerary.sequences):
        for token in loop(first, end):
            history = Pointer.at(select(token.equals(first), before.address, after.address), F32)
            for channel in loop(first_channel, minimum(first_channel + PIECE_CHANNELS, x.width), LANES):
                (x.row(token + 2) + channel).prefetch()
                window = [history.load(tap * x.width + channel, LANES) for tap in range(taps - 1)]
                window.append(x.row(token).load(channel, LANES))
                total = constant(F32, 0, LANES)
                for tap, values in enumerate(window):
                    total = fma(values, weights.row(tap).load(channel, LANES), total)
                    if tap:
                        after.store((tap - 1) * x.width + channel, values)
                x.row(token).store(channel, Activation.SILU.apply(total))


def convolution_bytes(weights: np.ndarray) -> int:
    return weights[1:].nbytes


def convolve(program: Program, x: np.ndarray, weights: np.ndarray, segments: Segments, offset: int) -> None:
    """In place, and then SiLU. `weights` is [taps, channels], and its last tap meets the token itself."""
    if x.shape != (sum(segments.lengths), weights.shape[1]) or x.shape[1] % LANES or not 0 < len(weights) <= MAX_TAPS:
        raise ValueError(f"cannot convolve {x.shape} with {weights.shape}")
    pieces = len(segments.lengths) * ceil_div(x.shape[1], PIECE_CHANNELS)
    itinerary = segments.at(program, offset, convolution_bytes(weights))
    program.add(causal_convolution(taps=len(weights)), pieces, x, weights, itinerary)


@dataclass(frozen=True)
class DeltaHeads:
    """Value head h meets the queries and keys of head h mod `key_count`."""

    key_count: int
    value_count: int
    size: int

    @property
    def fault(self) -> str | None:
        """Why the kernels cannot run this shape."""
        if self.value_count % self.key_count:
            return f"its {self.value_count} recurrent heads cannot share {self.key_count} heads of keys"
        return f"its recurrent heads' size is {self.size}" if self.size % 16 or self.size > LARGEST_HEAD else None

    @property
    def channels(self) -> int:
        """All queries, then all keys, then all values."""
        return (2 * self.key_count + self.value_count) * self.size

    @property
    def state_bytes(self) -> int:
        return 4 * self.value_count * self.size**2


class Gates(NamedTuple):
    """For each token and head, the state fades by exp(rate * softplus(alpha)) and is corrected by sigmoid(beta)."""

    alpha: Rows
    beta: Rows
    rates: Floats


def _dot(first: Value, second: Value) -> Value:
    total = constant(F32, 0, LANES)
    for left, right in zip(first.split(LANES), second.split(LANES), strict=True):
        total = fma(left, right, total)
    return reduce(total)


class _Chunk:
    """What a few tokens do to one head, whichever columns of its state S they meet. With `fading[t][s]` what is left
    at token t of the state that token s found, and u the corrections:

        u[t] = beta[t] (v[t] - fading[t][0] S'k[t] - sum over s < t of fading[t][s + 1] (k[t].k[s]) u[s])
        output[t] = fading[t][0] S'q[t] + sum over s <= t of fading[t][s + 1] (q[t].k[s]) u[s]
        next S = fading[last][0] S + sum over s of fading[last][s + 1] k[s] u[s]'
    """

    def __init__(self, scratch: Pointer, size: int, rows: list[tuple[Pointer, Pointer, Value, Value]]) -> None:
        """For each token: its query, its key, its fading and its beta."""
        self.size = size
        self.betas = [beta for *_, beta in rows]
        self.fading: list[list[Value]] = []
        self.queries = [scratch + 2 * token * size for token in range(len(rows))]
        self.keys = [query + size for query in self.queries]
        for token, (query, key, fading, _) in enumerate(rows):
            for source, target, length in ((query, self.queries[token], size**-0.5), (key, self.keys[token], 1.0)):
                values = source.load(0, size)
                target.store(0, values * (length / sqrt(_dot(values, values) + UNIT_EPSILON)))
            earlier = self.fading[-1] if token else [constant(F32, 1)]
            left = [each * fading for each in earlier]
            self.fading.append([*(select(each < FORGOTTEN, each.like(0.0), each) for each in left), constant(F32, 1)])
        self.key_overlaps, self.query_overlaps = self._overlaps(self.keys, 0), self._overlaps(self.queries, 1)

    def _overlaps(self, vectors: list[Pointer], own: int) -> list[list[Value]]:
        return [
            [
                _dot(vector.load(0, self.size), key.load(0, self.size)) * self.fading[token][earlier + 1]
                for earlier, key in enumerate(self.keys[: token + own])
            ]
            for token, vector in enumerate(vectors)
        ]

    def _recall(self, state: Pointer, columns: int) -> list[Value]:
        """S'k for each token, then S'q for each."""
        vectors = *self.keys, *self.queries
        sums = [Variable(constant(F32, 0, columns)) for _ in vectors]
        for row in loop(0, self.size):
            (state + (row + self.size) * columns).prefetch(4 * columns, locality=2)
            stored = state.load(row * columns, columns)
            for total, vector in zip(sums, vectors, strict=True):
                total.value = fma(stored, vector[row], total.value)
        return [total.value for total in sums]

    def apply(self, before: Pointer, after: Pointer, values: list[Value]) -> list[Value]:
        """To a strip of the state, [key][column], and the same columns of the values. Returns the outputs'."""
        columns = values[0].lanes
        outputs = []
        corrections: list[Value] = []
        recalled = self._recall(before, columns)

        def as_of(token: int, recall: Value, overlaps: list[Value]) -> Value:
            total = recall * self.fading[token][0]
            for correction, overlap in zip(corrections, overlaps, strict=True):
                total = fma(correction, overlap, total)
            return total

        for token, (value, beta) in enumerate(zip(values, self.betas, strict=True)):
            corrections.append((value - as_of(token, recalled[token], self.key_overlaps[token])) * beta)
            outputs.append(as_of(token, recalled[len(values) + token], self.query_overlaps[token]))
        faded = [correction * fading for correction, fading in zip(corrections, self.fading[-1][1:], strict=True)]
        for row in loop(0, self.size):
            stored = before.load(row * columns, columns) * self.fading[-1][0]
            for correction, key in zip(faded, self.keys, strict=True):
                stored = fma(correction, key[row], stored)
            after.store(row * columns, stored)
        return outputs


@kernel
def gated_delta_rule(
    piece: WorkItem, qkv: Rows, gates: Gates, itinerary: Itinerary, output: Rows, *, size: int, chunk: int
) -> None:
    """One piece is one head of one sequence. Its state is a row of strips, each as wide as the registers allow."""
    heads = gates.alpha.width
    columns = math.gcd(size, LANES * ISA.registers // 16)
    head = piece.number % heads
    key_heads = (qkv.width // size - heads) // 2
    q, k, v = (size * each for each in (head % key_heads, key_heads + head % key_heads, 2 * key_heads + head))
    scratch = piece.scratch(F32, 2 * chunk * size)
    for first, end, before, after in itinerary.segments(piece.number // heads):
        for start in loop(first, end, chunk):
            tokens = [minimum(start + each, end - 1) for each in range(chunk)]
            rows = []
            for each, token in enumerate(tokens):  # those past the end neither fade the state nor correct it
                fading = exp(gates.rates[head] * softplus(gates.alpha.row(token)[head]))
                beta = Activation.SIGMOID.apply(gates.beta.row(token)[head])
                is_real = start + each < end
                row = qkv.row(token)
                rows.append((row + q, row + k, select(is_real, fading, 1.0), select(is_real, beta, 0.0)))
                for part in (q, k, v):
                    (qkv.row(token + chunk) + part).prefetch(4 * size, locality=2)
            step = _Chunk(scratch, size, rows)
            state = Pointer.at(select(start.equals(first), before.address, after.address), F32)
            for column in loop(0, size, columns):
                strip = (head * size + column) * size
                values = [qkv.row(t).load(v + column, columns) for t in tokens]
                for each, result in enumerate(step.apply(state + strip, after + strip, values)):
                    with when(start + each < end):
                        output.row(start + each).store(head * size + column, result)


def delta_rule(
    program: Program,
    qkv: np.ndarray,
    alpha: np.ndarray,
    beta: np.ndarray,
    rates: np.ndarray,
    heads: DeltaHeads,
    segments: Segments,
    offset: int,
) -> np.ndarray:
    """Exact mode takes one step at a time, so that its results do not depend on where a prompt is cut."""
    tokens = sum(segments.lengths)
    count = heads.value_count
    shapes = qkv.shape, alpha.shape, beta.shape, rates.shape
    if heads.fault or shapes != ((tokens, heads.channels), (tokens, count), (tokens, count), (count,)):
        raise ValueError(f"{shapes} do not fit {tokens} tokens of {heads}")
    output = program.rows(tokens, count * heads.size)
    variant = gated_delta_rule(size=heads.size, chunk=1 if program.compute.exact or segments.stepwise else CHUNK)
    arguments = qkv, (alpha, beta, rates), segments.at(program, offset, heads.state_bytes), output
    program.add(variant, len(segments.lengths) * count, *arguments, cost=6.0 * tokens * count * heads.size**2)
    return output
