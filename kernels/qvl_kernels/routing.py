"""Mixture-of-experts (MoE) routing: choosing each token's top-k experts, and grouping the tokens by expert.

A "share" is a routing weight: the factor by which one expert's output counts for one token.
"""

from typing import NamedTuple

import numpy as np

from qvl_kernels.functions import exp
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.linear.groups import Groups
from qvl_kernels.program import Program, ceil_div
from qvl_kernels.rowwise import ITEM_ROWS, rows_of
from qvl_kernels.vector import (
    F32,
    I32,
    I64,
    Int,
    Ints,
    Rows,
    Variable,
    constant,
    index,
    loop,
    maximum,
    select,
    when,
)

MAX_EXPERTS = 4096  # sizes the kernels' scratch arrays
_TAKEN = -(2**31)  # the rank of an expert that is already chosen, below that of any score


class Routes(NamedTuple):
    """The result of routing: the tokens grouped by expert, and what `add_weighted` needs to combine the outputs."""

    groups: Groups  # one group for each expert that any token chose
    shares: np.ndarray  # float32 [tokens, choices]: the routing weights
    places: np.ndarray  # int64 [tokens * choices]: each choice's row in the output, which is sorted by expert


@kernel
def choose_experts(item: WorkItem, scores: Rows, chosen: Ints, shares: Rows) -> None:
    """Write each token's top-k experts to `chosen`, and the softmax of their scores to `shares`.

    Scores are compared as integers, so that a token gets distinct, valid experts even if its scores are NaN.
    """
    ranks = item.scratch(I32, MAX_EXPERTS)
    for token in rows_of(item, scores):
        row = scores.row(token)
        token_experts = chosen + token * shares.width
        total = Variable(constant(F32, 0))
        for expert in loop(0, scores.width):
            bits = row[expert].view(I32)
            ranks[expert] = maximum(select(bits < 0, bits ^ 0x7FFFFFFF, bits), _TAKEN + 1)
            total.value += row[expert] * 0.0  # a NaN score reaches the weights even if its expert is not chosen
        for choice in loop(0, shares.width):
            best = Variable(index(0))
            best_rank = Variable(constant(I32, _TAKEN))
            for expert in loop(0, scores.width):
                with when(ranks[expert] > best_rank.value):
                    best.value = expert
                    best_rank.value = ranks[expert]
            token_experts[choice] = best.value
            ranks[best.value] = constant(I32, _TAKEN)
            shares.row(token)[choice] = exp(row[best.value] - row[token_experts[0]])
            total.value += shares.row(token)[choice]
        for choice in loop(0, shares.width):
            shares.row(token)[choice] /= total.value


@kernel
def group_by_expert(
    item: WorkItem, chosen: Ints, shares: Rows, experts: Int, table: Ints, groups: Int, sources: Ints, places: Ints
) -> None:
    """Group the tokens' choices by expert with a counting sort, filling `Groups.table`, `sources` and `places`."""
    counts = item.scratch(I64, MAX_EXPERTS)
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
            counts[expert] = first.value  # from here on, this holds the expert's next free row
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
    """Route each token to the `used` experts that score highest, weighted by a softmax over only those scores."""
    tokens, experts = scores.shape
    if not tokens or not 0 < used <= experts <= MAX_EXPERTS:
        raise ValueError(f"cannot choose {used} experts by scores of {scores.shape}")
    chosen, sources, places = (program.bytes(8 * tokens * used).view(np.int64) for _ in range(3))
    table = program.bytes(24 * min(experts, tokens * used)).view(np.int64).reshape(-1, 3)
    shares = program.rows(tokens, used)
    program.add(choose_experts(), ceil_div(tokens, ITEM_ROWS), scores, chosen, shares)
    program.add(group_by_expert(), 1, chosen, shares, experts, table, len(table), sources, places)
    return Routes(Groups(table, sources, range(1, tokens + 1)), shares, places)
