"""Recurrent layers, which carry a state from token to token: Gated DeltaNet's causal convolution and delta rule.

A sequence's tokens are cut into segments. Each segment reads the state that the previous one left, and writes its own
to another address or in place. So saving a checkpoint of the state costs no extra call and no copy.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from qvl_kernels.functions import Activation, exp, softplus
from qvl_kernels.isa import ISA, LANES
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.lanes import reduce
from qvl_kernels.program import Program, ceil_div, round_up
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
    index,
    loop,
    minimum,
    select,
    sqrt,
    when,
)

# The tokens that share one pass over a head's state in prefill. They need 2 x 4 accumulators for each vector of the
# state, which must stay in registers. A longer chunk would save at most 8% of the multiplications.
CHUNK = 4
ITEM_CHANNELS = 512  # the most channels that one work item convolves
CONVOLVED_TOKENS = 16  # for which a vector of channels keeps its weights and latest inputs in registers
L2_NORM_EPSILON = 1e-6  # added under the square root when queries and keys are L2-normalized
MIN_DECAY = 1e-20  # a smaller decay factor is flushed to zero, since subnormal numbers are slow on some CPUs
MAX_HEAD_SIZE = 256
MAX_TAPS = 8  # the widest convolution kernel

# The boundaries of one sequence's segments, as (count, the state after that many of the new tokens). The counts rise
# from 0, whose state is the input, to the number of new tokens.
SegmentBoundaries: TypeAlias = Sequence[tuple[int, np.ndarray]]


class Segments:
    """Which rows of a batch belong to which sequence, and where each segment's recurrent state is.

    Programs read it at run time, so a recorded program can be reused after another call of `place`.
    """

    def __init__(self, lengths: Sequence[int], stepwise: bool = False) -> None:
        """Describe sequences with `lengths` new tokens.

        A `stepwise` batch takes one token at a time, as decode does, and may have other sequences in each run.
        """
        self.tokens = sum(lengths)
        self.bytes_needed = 0  # the size that each state must have, for the layers recorded so far
        self.stepwise = stepwise or max(lengths) == 1
        self._lengths = lengths
        # For each sequence: how many boundaries it has, and the address of their (batch row, state address) pairs.
        self.table = np.zeros((self.tokens if stepwise else len(lengths), 2), np.int64)
        self.sequences = np.array([len(lengths)], np.int64)  # how many of the rows are in use
        self._kept: list[np.ndarray] = []

    def place(self, stops: Sequence[SegmentBoundaries], lengths: Sequence[int] = ()) -> None:
        """Set each sequence's segment boundaries and their states, which are kept alive until `release`."""
        self._kept = [state for boundaries in stops for _, state in boundaries]
        if not (self._kept or self.bytes_needed):
            return
        first = 0
        for row, (length, boundaries) in enumerate(zip(lengths or self._lengths, stops, strict=True)):
            counts = [count for count, _ in boundaries]
            if counts != sorted({0, *counts, length}) or counts[-1] != length or first + length > self.tokens:
                raise ValueError(f"stops at {counts} do not cover {length} tokens")
            if any(state.nbytes < self.bytes_needed for _, state in boundaries):
                raise ValueError("a state is too small for its layers")
            self._kept.append(np.array([(first + count, state.ctypes.data) for count, state in boundaries], np.int64))
            self.table[row] = len(boundaries), self._kept[-1].ctypes.data
            first += length
        self.sequences[0] = len(stops)

    def release(self) -> None:
        """Drop the references to the states."""
        self._kept = []

    def args(self, program: Program, offset: int, size: int) -> tuple[np.ndarray, int]:
        """Return the `SegmentsArgs` values for a kernel that uses `size` bytes at `offset` in each state."""
        program.keep(self)
        self.bytes_needed = max(self.bytes_needed, offset + size)
        return self.table, offset


class SegmentsArgs(NamedTuple):
    """`Segments` as a kernel sees them, for one layer."""

    table: Ints
    offset: Int  # where this layer's part starts within each state, in bytes

    def of(self, sequence: Value) -> Iterator[tuple[Value, Value, Pointer, Pointer]]:
        """Emit a loop over a sequence's segments, yielding (first row, end row, state before, state after)."""
        boundaries = Pointer.at(self.table[2 * sequence + 1], I64)
        for at in loop(2, 2 * self.table[2 * sequence], 2):
            before, after = (Pointer.at(boundaries[at + side] + self.offset, F32) for side in (-1, 1))
            yield boundaries[at - 2], boundaries[at], before, after


@kernel
def causal_convolution(
    item: WorkItem, x: Rows, weights: Rows, segments: SegmentsArgs, channels: Int, *, taps: int
) -> None:
    """Convolve some `channels` of one sequence in place, and apply SiLU.

    The state is the last `taps` - 1 rows of inputs, oldest first.
    """
    parts = (x.width + channels - 1) // channels
    first_channel = item.number % parts * channels
    for first, end, before, after in segments.of(item.number // parts):
        for start in loop(first, end, CONVOLVED_TOKENS):
            history = Pointer.at(select(start.equals(first), before.address, after.address), F32)
            for channel in loop(first_channel, minimum(first_channel + channels, x.width), LANES):
                factors = [weights.row(tap).load(channel, LANES) for tap in range(taps)]
                window = [Variable(history.load(tap * x.width + channel, LANES)) for tap in range(taps - 1)]
                for token in loop(start, minimum(start + CONVOLVED_TOKENS, end)):
                    (x.row(token + CONVOLVED_TOKENS) + channel).prefetch(locality=2)
                    inputs = [*(each.value for each in window), x.row(token).load(channel, LANES)]
                    total = constant(F32, 0, LANES)
                    for values, factor in zip(inputs, factors, strict=True):
                        total = fma(values, factor, total)
                    x.row(token).store(channel, Activation.SILU.apply(total))
                    for earlier, later in zip(window, inputs[1:], strict=True):
                        earlier.value = later
                for tap, latest in enumerate(window):
                    after.store(tap * x.width + channel, latest.value)


def convolution_bytes(weights: np.ndarray) -> int:
    """Return the size of the state of a convolution whose weights are [taps, channels]."""
    return weights[1:].nbytes


def convolve(program: Program, x: np.ndarray, weights: np.ndarray, segments: Segments, offset: int) -> None:
    """Apply a depthwise causal convolution and then SiLU to `x`, in place.

    `weights` is [taps, channels], and its last tap multiplies the current token. `offset` is where this layer's part
    starts within each state, in bytes.
    """
    if x.shape != (segments.tokens, weights.shape[1]) or x.shape[1] % LANES or not 0 < len(weights) <= MAX_TAPS:
        raise ValueError(f"cannot convolve {x.shape} with {weights.shape}")
    parts = round_up(ceil_div(x.shape[1], ITEM_CHANNELS), program.compute.threads)
    channels = round_up(ceil_div(x.shape[1], parts), 16)
    arguments = x, weights, segments.args(program, offset, convolution_bytes(weights)), channels
    items = ceil_div(x.shape[1], channels)
    program.add(causal_convolution(taps=len(weights)), items, *arguments, times=segments.sequences)


@dataclass(frozen=True)
class DeltaHeads:
    """The shape of a Gated DeltaNet layer. Value head h uses the queries and keys of head h mod `key_count`."""

    key_count: int
    value_count: int
    size: int

    @property
    def fault(self) -> str | None:
        """The reason why the kernels cannot run this shape, or None if they can."""
        if self.value_count % self.key_count:
            return f"its {self.value_count} recurrent heads cannot share {self.key_count} heads of keys"
        return f"its recurrent heads' size is {self.size}" if self.size % 16 or self.size > MAX_HEAD_SIZE else None

    @property
    def channels(self) -> int:
        """The width of a row of `qkv`, which holds all queries, then all keys, then all values."""
        return (2 * self.key_count + self.value_count) * self.size

    @property
    def state_bytes(self) -> int:
        """The size of the state: an f32 [size, size] matrix for each value head."""
        return 4 * self.value_count * self.size**2


class Gates(NamedTuple):
    """The delta rule's gates, for each token and head.

    The state decays by exp(rate * softplus(alpha)), and its correction is weighted by sigmoid(beta).
    """

    alpha: Rows
    beta: Rows
    rates: Floats


def _dot(first: Value, second: Value) -> Value:
    total = constant(F32, 0, LANES)
    for left, right in zip(first.split(LANES), second.split(LANES), strict=True):
        total = fma(left, right, total)
    return reduce(total)


class _Chunk:
    """The chunked gated delta rule: what a few tokens do to one head, for any columns of its state S.

    With u the corrections, ' a transpose, and `decay[t][s]` the fraction left at token t of the state that token s
    found:

        u[t] = beta[t] (v[t] - decay[t][0] S'k[t] - sum over s < t of decay[t][s + 1] (k[t].k[s]) u[s])
        output[t] = decay[t][0] S'q[t] + sum over s <= t of decay[t][s + 1] (q[t].k[s]) u[s]
        next S = decay[last][0] S + sum over s of decay[last][s + 1] k[s] u[s]'
    """

    def __init__(self, scratch: Pointer, size: int, rows: list[tuple[Pointer, Pointer, Value, Value]]) -> None:
        """Compute the terms that do not depend on the state. `rows` has each token's (query, key, decay, beta)."""
        self.size = size
        self.betas = [beta for *_, beta in rows]
        self.decay: list[list[Value]] = []
        self.queries = [scratch + 2 * token * size for token in range(len(rows))]
        self.keys = [query + size for query in self.queries]
        for token, (query, key, decay, _) in enumerate(rows):
            for source, target, length in ((query, self.queries[token], size**-0.5), (key, self.keys[token], 1.0)):
                values = source.load(0, size)
                target.store(0, values * (length / sqrt(_dot(values, values) + L2_NORM_EPSILON)))
            earlier = self.decay[-1] if token else [constant(F32, 1)]
            products = [each * decay for each in earlier]
            flushed = [select(each < MIN_DECAY, each.like(0.0), each) for each in products]
            self.decay.append([*flushed, constant(F32, 1)])
        self.key_overlaps = self._overlaps(self.keys, 0)
        self.query_overlaps = self._overlaps(self.queries, 1)

    def _overlaps(self, vectors: list[Pointer], include_self: int) -> list[list[Value]]:
        """Return `decay[t][s + 1] * (vectors[t].k[s])` for each s < t, or s <= t if `include_self` is 1."""
        return [
            [
                _dot(vector.load(0, self.size), key.load(0, self.size)) * self.decay[token][earlier + 1]
                for earlier, key in enumerate(self.keys[: token + include_self])
            ]
            for token, vector in enumerate(vectors)
        ]

    def _read_state(self, state: Pointer, columns: int) -> list[Value]:
        """Return S'k for each token, followed by S'q for each token."""
        vectors = *self.keys, *self.queries
        sums = [Variable(constant(F32, 0, columns)) for _ in vectors]
        for row in loop(0, self.size):
            (state + (row + self.size) * columns).prefetch(4 * columns, locality=2)
            stored = state.load(row * columns, columns)
            for total, vector in zip(sums, vectors, strict=True):
                total.value = fma(stored, vector[row], total.value)
        return [total.value for total in sums]

    def apply(self, before: Pointer, after: Pointer, values: list[Value]) -> list[Value]:
        """Update one strip of the state, [key][column], and return each token's output in the strip's columns.

        `values` holds the same columns of each token's value.
        """
        columns = values[0].lanes
        outputs = []
        corrections: list[Value] = []
        readouts = self._read_state(before, columns)

        def as_of(token: int, readout: Value, overlaps: list[Value]) -> Value:
            total = readout * self.decay[token][0]
            for correction, overlap in zip(corrections, overlaps, strict=True):
                total = fma(correction, overlap, total)
            return total

        for token, (value, beta) in enumerate(zip(values, self.betas, strict=True)):
            corrections.append((value - as_of(token, readouts[token], self.key_overlaps[token])) * beta)
            outputs.append(as_of(token, readouts[len(values) + token], self.query_overlaps[token]))
        decayed = [correction * decay for correction, decay in zip(corrections, self.decay[-1][1:], strict=True)]
        for row in loop(0, self.size):
            stored = before.load(row * columns, columns) * self.decay[-1][0]
            for correction, key in zip(decayed, self.keys, strict=True):
                stored = fma(correction, key[row], stored)
            after.store(row * columns, stored)
        return outputs


def _strip_columns(size: int) -> int:
    return math.gcd(size, LANES * ISA.registers // 16)


@kernel
def gated_delta_rule(
    item: WorkItem, qkv: Rows, gates: Gates, segments: SegmentsArgs, output: Rows, parts: Int, *, size: int, chunk: int
) -> None:
    """Run the gated delta rule, `chunk` tokens at a time. `parts` work items share one head of one sequence.

    A head's state is stored as consecutive strips of columns, each as wide as the registers allow.
    """
    heads = gates.alpha.width
    columns = _strip_columns(size)
    head = item.number // parts % heads
    first_column = item.number % parts * size // parts
    key_heads = (qkv.width // size - heads) // 2
    # The columns at which this head's query, key and value start in a row of `qkv`.
    q, k, v = (size * number for number in (head % key_heads, key_heads + head % key_heads, 2 * key_heads + head))
    scratch = item.scratch(F32, 2 * chunk * size)
    for first, end, before, after in segments.of(item.number // parts // heads):
        for start in loop(first, end, chunk):
            tokens = [minimum(start + position, end - 1) for position in range(chunk)]
            rows = []
            for position, token in enumerate(tokens):  # tokens past the end neither decay the state nor update it
                decay = exp(gates.rates[head] * softplus(gates.alpha.row(token)[head]))
                beta = Activation.SIGMOID.apply(gates.beta.row(token)[head])
                is_real = start + position < end
                row = qkv.row(token)
                rows.append((row + q, row + k, select(is_real, decay, 1.0), select(is_real, beta, 0.0)))
                for part in (q, k, v):
                    (qkv.row(token + chunk) + part).prefetch(4 * size, locality=2)
            step = _Chunk(scratch, size, rows)
            state = Pointer.at(select(start.equals(first), before.address, after.address), F32)
            for column in loop(first_column, first_column + index(size) // parts, columns):
                strip = (head * size + column) * size
                values = [qkv.row(t).load(v + column, columns) for t in tokens]
                for position, result in enumerate(step.apply(state + strip, after + strip, values)):
                    with when(start + position < end):
                        output.row(start + position).store(head * size + column, result)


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
    """Add the gated delta rule to the program, and return its output rows, [tokens, value heads * size].

    `offset` is where this layer's part starts within each state, in bytes. Exact mode takes one token at a time, so
    that its results do not depend on how a prompt is split for prefill.
    """
    tokens = segments.tokens
    count = heads.value_count
    shapes = qkv.shape, alpha.shape, beta.shape, rates.shape
    if heads.fault or shapes != ((tokens, heads.channels), (tokens, count), (tokens, count), (count,)):
        raise ValueError(f"{shapes} do not fit {tokens} tokens of {heads}")
    output = program.rows(tokens, count * heads.size)
    variant = gated_delta_rule(size=heads.size, chunk=1 if program.compute.exact or segments.stepwise else CHUNK)
    # If the heads cannot keep the threads evenly busy, each is shared out by its strips.
    threads = program.compute.threads
    parts = math.gcd(heads.size // _strip_columns(heads.size), threads // math.gcd(count, threads))
    arguments = qkv, (alpha, beta, rates), segments.args(program, offset, heads.state_bytes), output, parts
    cost = 6.0 * tokens * count * heads.size**2
    program.add(variant, count * parts, *arguments, cost=cost, times=segments.sequences)
    return output
