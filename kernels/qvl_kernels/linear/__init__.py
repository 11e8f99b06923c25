"""The one matrix product: inputs [tokens, width] times a `Matrix`, by the path that suits them."""

import numpy as np

from qvl_kernels.formats import Format, QuantFormat
from qvl_kernels.functions import Activation
from qvl_kernels.isa import ISA
from qvl_kernels.linear.byte_form import ByteForm
from qvl_kernels.linear.epilogue import Join
from qvl_kernels.linear.forms import FloatForm, MatmulForm, pack
from qvl_kernels.linear.gemm import add_gemm
from qvl_kernels.linear.gemv import add_gemv
from qvl_kernels.linear.groups import Groups
from qvl_kernels.linear.matrix import Matrix
from qvl_kernels.linear.short_form import ShortForm
from qvl_kernels.operands import Operands, fast_operands
from qvl_kernels.program import Program

GEMV_TOKENS = 24  # beyond this, unpacking a panel pays for itself
# AVX2's panels hold the file's own codes, so they cost no more than one direct pass, which serves only 4 tokens there.
GEMV_TOKENS_FOR_BYTES = 4 if ISA.name == "avx2" else GEMV_TOKENS


class PackedInputs:
    """Inputs to several products, packed once for all those that want the same form."""

    def __init__(self, x: np.ndarray, groups: Groups | None = None) -> None:
        """`groups` are for a stack of matrices."""
        self.x = x
        self.groups = groups or Groups.one(len(x))
        self._packed: dict[tuple[range, MatmulForm, int], np.ndarray] = {}

    def packed(self, program: Program, groups: Groups, form: MatmulForm, tile_tokens: int) -> np.ndarray:
        """`groups` are some of its own."""
        if (key := (groups.sizes, form, tile_tokens)) not in self._packed:
            self._packed[key] = pack(program, self.x, groups, form, tile_tokens)
        return self._packed[key]


def matmul(
    program: Program,
    x: np.ndarray | PackedInputs,
    matrix: Matrix,
    activation: Activation = Activation.NONE,
    *,
    add_to: np.ndarray | None = None,
    multiply_into: np.ndarray | None = None,
    exact: bool = False,
) -> np.ndarray:
    """activation(x @ matrix.T + bias): in new rows, or else added to or multiplied into the given ones."""
    shared = x if isinstance(x, PackedInputs) else PackedInputs(x)
    groups = shared.groups
    tokens = len(shared.groups.sources)
    width = shared.x.shape[1]
    if add_to is not None:
        rows = add_to
        join = Join.ADD
    elif multiply_into is not None:
        rows = multiply_into
        join = Join.MULTIPLY
    else:
        rows = program.rows(tokens, matrix.height)
        join = Join.REPLACE
    if width != matrix.width or len(groups.table) > matrix.count or rows.shape != (tokens, matrix.height):
        raise ValueError(f"cannot multiply {shared.x.shape} by {(matrix.width, matrix.height)} into {rows.shape}")
    if not tokens:
        return rows

    bias = matrix.bias
    bias_stride = 0
    if matrix.update:  # its product is a bias that differs for each token
        bias = matmul(program, matmul(program, shared, matrix.update[0], exact=exact), matrix.update[1], exact=exact)
        bias_stride = bias.strides[0] // 4
    biasing = matrix.blocks if bias is None else bias, bias_stride, bias is not None
    scaling = matrix.blocks if matrix.scale is None else matrix.scale, matrix.scale is not None
    output = rows, *biasing, *scaling, activation, join
    format = matrix.format
    cost = 2.0 * max(tokens, 4 * len(groups.table)) * width * matrix.height
    form, direct_tokens = _tiling(format, exact or program.compute.exact)
    few, many = groups.parted(direct_tokens)  # an expert that many tokens chose is tiled, and the next one may not be
    cost /= bool(few.sizes) + bool(many.sizes)
    if many.sizes:
        add_gemm(program, shared.packed(program, many, form, form.tile[1]), many, form, matrix, output, cost)
    if few.sizes:
        inputs = (
            shared.packed(program, few, ByteForm.exactly(format), 0) if isinstance(format, QuantFormat) else shared.x
        )
        add_gemv(program, inputs, few, matrix, output, cost)
    return rows


def _tiling(format: Format, exact: bool) -> tuple[MatmulForm, int]:
    """The form for many tokens, and the most that are multiplied directly instead."""
    if exact:  # one order of summation, whatever the number of tokens
        return FloatForm.of(Operands.F32), 0
    if not isinstance(format, QuantFormat):
        return float_weights_form(), GEMV_TOKENS
    if ISA.has_short_dot and format.largest_code > ISA.largest_code:  # signed bytes would be as slow, and coarser
        return ShortForm(), GEMV_TOKENS
    return ByteForm.for_panels(format), GEMV_TOKENS_FOR_BYTES


def float_weights_form() -> MatmulForm:
    """The fastest that is at least as fine as bf16."""
    return ShortForm() if ISA.has_short_dot and not ISA.has_bf16_dot else FloatForm.of(fast_operands())
