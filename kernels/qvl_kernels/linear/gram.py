"""Gram matrices: the sums of products of each pair of columns, as calibration and its factorization need them."""

import numpy as np

from qvl_kernels.isa import LANES
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.lanes import transpose
from qvl_kernels.linear import matmul
from qvl_kernels.linear.matrix import Matrix
from qvl_kernels.program import Program, round_up
from qvl_kernels.vector import Rows, loop, select

ITEM_COLUMNS = 32  # two cache lines of each row
# Rows of the result in one GEMM. Fewer waste less above the diagonal, and more share each unpacking of a panel.
BAND = 512


@kernel
def transpose_rows(item: WorkItem, x: Rows, output: Rows) -> None:
    """Write `ITEM_COLUMNS` columns of `x` as rows of `output`, which is padded with zeros to whole vectors."""
    for first in loop(0, x.height, LANES):
        for column in loop(item.number * ITEM_COLUMNS, (item.number + 1) * ITEM_COLUMNS, LANES):
            exist = [first + lane < x.height for lane in range(LANES)]
            rows = [x.row(select(exists, first + lane, 0)) for lane, exists in enumerate(exist)]
            square = [select(exists, row.load(column, LANES), 0.0) for row, exists in zip(rows, exist, strict=True)]
            for lane, values in enumerate(transpose(square)):
                output.row(column + lane).store(first, values)


def add_gram(program: Program, x: np.ndarray, to: np.ndarray, factor: float | None = None) -> None:
    """Add `factor * x.T @ x` to the lower triangle of `to`. What lies above the diagonal is then undefined."""
    width = x.shape[1]
    if width % ITEM_COLUMNS or to.shape != (width, width):
        raise ValueError(f"{to.shape} is no Gram matrix of {x.shape}, in whole blocks of {ITEM_COLUMNS} columns")
    length = round_up(len(x), LANES)
    columns = program.bytes(4 * width * length).view(np.float32).reshape(width, length)
    program.add(transpose_rows(), width // ITEM_COLUMNS, x, columns)
    for start in range(0, width, BAND):
        end = start + BAND
        matrix = Matrix("F32", columns[:end].view(np.uint8), scale=None if factor is None else np.array(factor))
        matmul(program, columns[start:end], matrix, add_to=to[start:end, :end])
