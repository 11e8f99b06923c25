"""Collects the second moments of the inputs that a network's matrices see."""

import functools
from collections.abc import Collection
from statistics import fmean
from typing import Any

import numpy as np

from qvl.calibration.networks import Network, State, batches
from qvl.convert.imatrix import Squares
from qvl.errors import QvlError
from qvl_kernels import Compute, Matrix, Program
from qvl_kernels.linear import INPUTS
from qvl_kernels.linear.gram import add_gram
from qvl_kernels.linear.groups import Groups
from qvl_kernels.program import watching

# A sequence's first token is an attention sink: most heads give it much of their weight, so its errors reach every
# token. In the Gram matrices it counts as this share of its sequence.
_SINK_SHARE = 0.5
# A few tokens have massive activations, thousands of times the others'. Later norms divide those tokens' errors by as
# much, so in the Gram matrices a row is at most this many times as long as the median row. Otherwise the feedback would
# spoil all other columns to cancel one token's error.
_LONGEST = 3.0


class Moments:
    """The moments of inputs that one or more matrices share."""

    def __init__(self, x: np.ndarray, groups: Groups, experts: int, with_products: bool) -> None:
        width = x.shape[1]
        self.squares = Squares(np.zeros((experts, width)), np.zeros(experts))
        # Experts that all read the same rows share one Gram matrix, since each alone sees too few tokens for its own.
        self.is_shared = experts == 1 or len(groups.sources) > len(x)
        count = (1 if self.is_shared else experts) if with_products else 0
        self.products = np.zeros((count, width, width), np.float32)  # only their lower triangles
        self.counts = np.zeros(count)  # the rows in each of those
        self._longest = np.inf  # a row's greatest length in them

    def _shortened(self, x: np.ndarray, again: float | None) -> np.ndarray:
        """Scale down the rows that are too long. Rows that are added `again` keep the limit of those before them."""
        lengths = np.sqrt(np.einsum("ij,ij->i", x, x))
        if not again and (lengths > 0).any():
            self._longest = _LONGEST * float(np.median(lengths[lengths > 0]))
        return x / np.maximum(1, lengths / self._longest)[:, None]

    def add(self, x: np.ndarray, groups: Groups, threads: int, again: float | None = None) -> None:
        """Add some rows, each for the expert that `groups` gives it to.

        Rows that are added `again` have been counted already, and enter only the Gram matrices, that many times.
        """
        program = Program(Compute(threads))
        is_stack = len(self.squares.counts) > 1
        shortened = self._shortened(x, again) if len(self.products) else x
        for expert, first, count in groups.table[groups.table[:, 2] > 0].tolist():
            own = groups.sources[first : first + count] if is_stack else slice(None)
            if not again:
                rows = x[own]
                self.squares.sums[expert] += np.einsum("ij,ij->j", rows, rows)
                self.squares.counts[expert] += count
            if len(self.products) and not self.is_shared:
                add_gram(program, shortened[own], self.products[expert], again)
                self.counts[expert] += 0 if again else count
        if len(self.products) and self.is_shared:
            add_gram(program, shortened, self.products[0], again)
            self.counts[0] += 0 if again else len(x)
        program.run()


def observe(
    network: Network, stage: int, states: list[State], names: Collection[str], with_products: bool
) -> dict[tuple[str, ...], Moments]:
    """Advance `states` through a stage, in place. Return the moments for each set of tensors that share their inputs.

    Only sets with one of `names` are observed. `with_products` asks for whole Gram matrices, and not only diagonals.
    """
    moments: dict[tuple[str, ...], Moments] = {}
    holders: dict[int, str | None] = {}

    def holder_of(matrix: Matrix) -> str | None:
        if (address := matrix.blocks.ctypes.data) not in holders:
            holders[address] = network.source.holder_of(matrix.blocks)
        return holders[address]

    def observer(again: float | None, point: str, x: np.ndarray, *details: Any) -> None:
        if point == INPUTS:
            groups, matrices = details
            tensors = tuple(dict.fromkeys(filter(None, map(holder_of, matrices))))
            if any(name in names for name in tensors):
                if tensors not in moments:
                    moments[tensors] = Moments(x, groups, matrices[0].count, with_products)
                moments[tensors].add(x, groups, network.compute.threads, again)

    with np.errstate(all="ignore"):
        sinks = network.sinks(stage, states) if with_products else []
        with watching(functools.partial(observer, None)):
            for batch in batches(states):
                states[batch] = network.advance(stage, states[batch])
        if sinks:
            with watching(functools.partial(observer, _SINK_SHARE * fmean(len(state.x) for state in states))):
                network.advance(stage, sinks)
    for tensors, each in moments.items():
        if not np.isfinite(each.squares.sums).all():
            raise QvlError(
                f"the inputs of {tensors[0]} hold NaN or infinity, so {network.source.path} is probably damaged; "
                "download or convert it again"
            )
    return moments
