"""Sending each token to a few experts, and adding up what they return."""

from typing import NamedTuple

import numpy as np

from qvl_kernels.functions import exp
from qvl_kernels.isa import LANES
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.linear.groups import Groups
from qvl_kernels.program import Program, ceil_div
from qvl_kernels.rowwise import PIECE_ROWS, rows_of
from qvl_kernels.vector import (
    F32,
    I32,
    I64,
    Int,
    Ints,
    Rows,
    Variable,
    constant,
    fma,
    index,
    loop,
    maximum,
    select,
    vectors,
    when,
)

MAX_EXPERTS = 4096
_TAKEN = -(2**31)


class Routes(NamedTuple):
    groups: Groups  # one for each expert that any token chose
    shares: np.ndarray  # [tokens, choices]
    places: np.ndarray  # int64 [tokens * choices]: each choice's row among the groups'


@kernel
def choose_experts(piece: WorkItem, scores: Rows, chosen: Ints, shares: Rows) -> None:
    """Scores are ranked as integers, so that even NaNs leave each token with different experts that exist."""
    ranks = piece.scratch(I32, MAX_EXPERTS)
    for token in rows_of(piece, scores):
        row = scores.row(token)
        own = chosen + token * shares.width
        total = Variable(constant(F32, 0))
        for expert in loop(0, scores.width):
            bits = row[expert].view(I32)
            ranks[expert] = maximum(select(bits < 0, bits ^ 0x7FFFFFFF, bits), _TAKEN + 1)
            total.value += row[expert] * 0.0  # a NaN reaches the shares, whether it is chosen or not
        for choice in loop(0, shares.width):
            best = Variable(index(0))
            best_rank = Variable(constant(I32, _TAKEN))
            for expert in loop(0, scores.width):
                with when(ranks[expert] > best_rank.value):
                    best.value = expert
                    best_rank.value = ranks[expert]
            own[choice] = best.value
            ranks[best.value] = constant(I32, _TAKEN)
            shares.row(token)[choice] = exp(row[best.value] - row[own[0]])
            total.value += shares.row(token)[choice]
        for choice in loop(0, shares.width):
            shares.row(token)[choice] /= total.value


@kernel
def group_by_expert(
    piece: WorkItem, chosen: Ints, shares: Rows, experts: Int, table: Ints, groups: Int, sources: Ints, places: Ints
) -> None:
    """A counting sort."""
    counts = piece.scratch(I64, MAX_EXPERTS)
    choices = shares.height * shares.width
    for expert in loop(0, experts):
        counts[expert] = index(0)
    for choice in loop(0, choices):
        counts[chosen[choice]] += 1
    filled = Variable(index(0))
    first = Variable(index(0))
    for expert in loop(0, experts):
        with when((count := counts[expert]) > 0):
            for field, value in enumerate((expert, first.value, count)):
                table[filled.value + field] = value
            counts[expert] = first.value  # from here on, its next free row
            filled.value = filled.value + 3
            first.value = first.value + count
    for word in loop(filled.value, 3 * groups):
        table[word] = index(0)
    for choice in loop(0, choices):
        place = counts[chosen[choice]]
        places[choice] = place
        sources[place] = choice // shares.width
        counts[chosen[choice]] = place + 1


def route(program: Program, scores: np.ndarray, used: int) -> Routes:
    """Each token goes to the `used` experts that score highest, which share it by a softmax among themselves."""
    tokens, experts = scores.shape
    if not tokens or not 0 < used <= experts <= MAX_EXPERTS:
        raise ValueError(f"cannot choose {used} experts by scores of {scores.shape}")
    chosen, sources, places = (program.bytes(8 * tokens * used).view(np.int64) for _ in range(3))
    table = program.bytes(24 * min(experts, tokens * used)).view(np.int64).reshape(-1, 3)
    shares = program.rows(tokens, used)
    program.add(choose_experts(), ceil_div(tokens, PIECE_ROWS), scores, chosen, shares)
    program.add(group_by_expert(), 1, chosen, shares, experts, table, len(table), sources, places)
    return Routes(Groups(table, sources, range(1, tokens + 1)), shares, places)


@kernel
def add_weighted(piece: WorkItem, x: Rows, places: Ints, shares: Rows, totals: Rows) -> None:
    for token in rows_of(piece, totals):
        for choice in loop(0, shares.width):
            row = x.row(places[token * shares.width + choice])
            total = totals.row(token)
            share = shares.row(token)[choice]
            for offset, mask in vectors(x.width, LANES):
                (row + offset + 512).prefetch()
                total.store(offset, fma(row.load(offset, LANES, mask), share, total.load(offset, LANES, mask)), mask)


def add_shares(
    program: Program, x: np.ndarray, shares: np.ndarray, to: np.ndarray, places: np.ndarray | None = None
) -> None:
    """Each row of `to` gets one row of `x` for each of its shares, times that share: at `places`, or else in order."""
    places = np.arange(len(x), dtype=np.int64) if places is None else places
    if not len(x) == len(places) == shares.size or to.shape != (len(shares), x.shape[1]):
        raise ValueError(f"cannot add {x.shape} in shares of {shares.shape} to {to.shape}")
    program.add(add_weighted(), ceil_div(len(to), PIECE_ROWS), x, places, shares, to)
