"""The one matrix product: inputs [tokens, width] times a `Matrix`, by the path that suits them."""

import numpy as np

from qvl_kernels.formats import QuantFormat
from qvl_kernels.functions import Activation
from qvl_kernels.operands import Operands, fast_operands
from qvl_kernels.products.direct import DirectPath
from qvl_kernels.products.matrix import Matrix
from qvl_kernels.products.output import Join
from qvl_kernels.products.panels import ByteForm, FloatForm
from qvl_kernels.products.tiled import TiledPath
from qvl_kernels.program import Program

DIRECT_TOKENS = 24  # beyond this, unpacking a panel pays for itself


class Shared:
    """Inputs to several products, packed once for all those that want the same form."""

    def __init__(self, x: np.ndarray) -> None:
        self.x = x
        self.packed: dict[DirectPath | TiledPath, np.ndarray] = {}


def _path(matrix: Matrix, tokens: int, exact: bool) -> DirectPath | TiledPath:
    if exact:  # one order of summation, whatever the number of tokens
        return TiledPath(FloatForm(Operands.F32))
    if tokens <= DIRECT_TOKENS:
        return DirectPath(isinstance(matrix.format, QuantFormat))
    return TiledPath(
        ByteForm.of(matrix.format) if isinstance(matrix.format, QuantFormat) else FloatForm(fast_operands())
    )


def matmul(
    program: Program,
    x: np.ndarray | Shared,
    matrix: Matrix,
    activation: Activation = Activation.NONE,
    *,
    add_to: np.ndarray | None = None,
    multiply_into: np.ndarray | None = None,
    exact: bool = False,
) -> np.ndarray:
    """activation(x @ matrix.T + bias): in new rows, or else added to or multiplied into the given ones."""
    shared = x if isinstance(x, Shared) else Shared(x)
    tokens, width = shared.x.shape
    if add_to is not None:
        rows, join = add_to, Join.ADD
    elif multiply_into is not None:
        rows, join = multiply_into, Join.MULTIPLY
    else:
        rows, join = program.rows(tokens, matrix.height), Join.REPLACE
    if width != matrix.width or rows.shape != (tokens, matrix.height):
        raise ValueError(f"cannot multiply {shared.x.shape} by {(matrix.width, matrix.height)} into {rows.shape}")

    if not tokens:
        return rows
    path = _path(matrix, tokens, exact or program.compute.exact)
    if path not in shared.packed:
        shared.packed[path] = path.pack(program, shared.x, matrix)
    output = (rows, matrix.blocks if matrix.bias is None else matrix.bias, matrix.bias is not None, activation, join)
    path.multiply(program, shared.packed[path], matrix, output, cost=2.0 * max(tokens, 4) * width * matrix.height)
    return rows
