"""How far apart the distributions are that two rows of logits give."""

import numpy as np

from qvl_kernels.functions import exp
from qvl_kernels.isa import LANES
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.lanes import reduce
from qvl_kernels.program import Program
from qvl_kernels.vector import F32, Rows, Value, Variable, constant, fma, maximum, select, sqrt, vectors


@kernel
def hellinger(item: WorkItem, base: Rows, other: Rows, output: Rows) -> None:
    """Write twice the summed squares of the differences between the square roots of one row's probabilities."""
    rows = base.row(item.number), other.row(item.number)

    def logits(offset: Value, mask: Value | None) -> list[Value]:
        loaded = [row.load(offset, LANES, mask) for row in rows]
        return loaded if mask is None else [select(mask, each, -1e30) for each in loaded]

    highest = [Variable(constant(F32, -1e30, LANES)) for _ in rows]
    for offset, mask in vectors(base.width, LANES):
        for kept, values in zip(highest, logits(offset, mask), strict=True):
            kept.value = maximum(kept.value, values)
    tops = [reduce(each.value, maximum) for each in highest]
    sums = [Variable(constant(F32, 0, LANES)) for _ in rows]
    for offset, mask in vectors(base.width, LANES):
        for total, values, top in zip(sums, logits(offset, mask), tops, strict=True):
            total.value += exp(values - top)
    factors = [1.0 / sqrt(reduce(each.value)) for each in sums]
    squares = Variable(constant(F32, 0, LANES))
    for offset, mask in vectors(base.width, LANES):
        first, second = (
            exp((values - top) * 0.5) * factor
            for values, top, factor in zip(logits(offset, mask), tops, factors, strict=True)
        )
        squares.value = fma(first - second, first - second, squares.value)
    output.row(item.number)[0] = reduce(squares.value) * 2.0


def divergences(program: Program, base: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return, for each row, four times the squared Hellinger distance between the two distributions.

    For close distributions that equals the KL divergence. It is a sum of squares, so nothing cancels in f32, and it is
    bounded, so that one token cannot outweigh all the others.
    """
    if base.shape != other.shape:
        raise ValueError(f"{base.shape} and {other.shape} are not the same logits")
    output = np.empty((len(base), 1), np.float32)
    program.add(hellinger(), len(base), base, other, output)
    return output[:, 0]
