"""Matrix multiplication (linear layers): f32 inputs [tokens, width] times a weight `Matrix`, by GEMV or GEMM.

Where things are chosen:

- GEMV or GEMM: in `_paths`, by the number of tokens. `gemv.py` is for a few tokens, as in decode, and `gemm.py` for
  many, as in prefill and the vision tower.
- The number form, which is the type that is multiplied: for GEMM in `_form_for_many_tokens`, among f32 and bf16
  (`forms.py`), int8 (`byte_form.py`, and `wrapped_form.py` for x86 without VNNI) and int16 and f16 (`short_form.py`).
  GEMV uses int8 for quantized weights and f32 for float weights.
- The GEMM register tile: `float_tile` and `byte_tile` in `isa.INSTRUCTION_SETS`. A form takes one as its `tile`, and
  its `multiply` is the micro-kernel.
- GEMM cache blocking: `PANEL_BYTES` and `ITEM_TILES` in `gemm.py`, applied by `_multiply_panel` and `add_gemm`.

`matrix.py` holds the weights, `groups.py` assigns tokens to the experts of an MoE layer, and `epilogue.py` applies
scale, bias and activation. `smoothing.py` evens out the columns for coarse int8. `forms.py` defines
the terms strip, panel, tile, span, slice and step.
"""

import sys
from dataclasses import replace

import numpy as np

from qvl_kernels.formats import Format, QuantFormat
from qvl_kernels.functions import Activation
from qvl_kernels.isa import ISA
from qvl_kernels.linear.byte_form import ByteForm
from qvl_kernels.linear.epilogue import OutputMode
from qvl_kernels.linear.forms import SPAN, FloatForm, MatmulForm, Packed, ScaledForm, pack
from qvl_kernels.linear.gemm import add_gemm
from qvl_kernels.linear.gemv import add_gemv
from qvl_kernels.linear.groups import BATCH_SIZES, Groups
from qvl_kernels.linear.matrix import Matrix
from qvl_kernels.linear.short_form import HalfForm, ShortForm
from qvl_kernels.linear.wrapped_form import WrappedForm
from qvl_kernels.operands import Operands, fast_operands
from qvl_kernels.program import Program

GEMV_TOKENS = 24  # the most tokens that take the GEMV path; beyond this, unpacking a GEMM panel pays for itself


class PackedInputs:
    """Inputs that several matmuls share, so that they are packed only once for each number form."""

    def __init__(self, x: np.ndarray, groups: Groups | None = None) -> None:
        """Wrap the rows `x`. For a stack of matrices, `groups` says which rows each matrix multiplies."""
        self.x = x
        self.groups = groups or Groups.one(len(x))
        self._packed: dict[tuple[range, MatmulForm, int], Packed] = {}

    def packed(self, program: Program, groups: Groups, form: MatmulForm, tile_tokens: int) -> Packed:
        """Return the inputs packed in `form`, packing them on first use. `groups` is a part of `self.groups`."""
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
    """Add `activation(x @ matrix.T + bias)` to the program, and return the rows that will hold the result.

    Those are new rows, unless the result is added to `add_to` or multiplied, element by element, into `multiply_into`.
    `exact` turns on exact mode for this matmul even if the program is not exact.
    """
    shared = x if isinstance(x, PackedInputs) else PackedInputs(x)
    groups = shared.groups
    tokens = len(shared.groups.sources)
    width = shared.x.shape[1]
    if add_to is not None:
        rows = add_to
        mode = OutputMode.ADD
    elif multiply_into is not None:
        rows = multiply_into
        mode = OutputMode.MULTIPLY
    else:
        rows = program.rows(tokens, matrix.height)
        mode = OutputMode.REPLACE
    if width != matrix.width or len(groups.table) > matrix.count or rows.shape != (tokens, matrix.height):
        raise ValueError(f"cannot multiply {shared.x.shape} by {(matrix.width, matrix.height)} into {rows.shape}")
    if not tokens:
        return rows

    bias = matrix.bias
    bias_stride = 0
    if matrix.update:  # the low-rank (LoRA) product enters as a bias that differs for each token
        bias = matmul(program, matmul(program, shared, matrix.update[0], exact=exact), matrix.update[1], exact=exact)
        bias_stride = bias.strides[0] // 4
    # The fields of `Epilogue`. `matrix.blocks` stands in for a missing array, and is never read as one.
    bias_args = matrix.blocks if bias is None else bias, bias_stride, bias is not None
    scale_args = matrix.blocks if matrix.scale is None else matrix.scale, matrix.scale is not None
    epilogue = rows, *bias_args, *scale_args, activation, mode
    format = matrix.format
    cost = 2.0 * max(tokens, 4 * len(groups.table)) * width * matrix.height
    # The path is chosen for each group: an expert with many tokens takes GEMM, while the next may take GEMV.
    paths = []
    for form, max_tokens in _paths(format, exact or program.compute.exact, program.compute.coarse):
        taken, groups = groups.split_by_size(max_tokens)
        paths += [(form, taken)] * bool(taken.sizes)
    for form, taken in paths:
        share = cost / len(paths)
        if form:
            add_gemm(program, shared.packed(program, taken, form, form.tile[1]), taken, form, matrix, epilogue, share)
        elif isinstance(format, QuantFormat):
            packed = shared.packed(program, taken, ByteForm.with_stored_codes(format), 0)
            add_gemv(program, packed.tiles, taken, matrix, epilogue, share)
        else:
            add_gemv(program, shared.x, taken, matrix, epilogue, share)
    return rows


def _paths(format: Format, exact: bool, coarse: bool) -> list[tuple[MatmulForm | None, int]]:
    """Return GEMM's number forms, or None for GEMV, each with the most tokens that it takes. The fewest come first."""
    if exact:  # always GEMM, so that the order of summation does not depend on the number of tokens
        return [(FloatForm.of(Operands.F32), sys.maxsize)]
    many = _form_for_many_tokens(format, coarse), sys.maxsize
    if ISA.name == "avx2" and isinstance(format, QuantFormat):
        # One GEMV pass serves only 4 tokens here, and a panel of the file's own codes costs no more than such a pass.
        # It also rounds as GEMV does.
        return [(None, BATCH_SIZES[-1]), (ByteForm.with_stored_codes(format), GEMV_TOKENS), many]
    return [(None, GEMV_TOKENS), many]


def _form_for_many_tokens(format: Format, coarse: bool) -> MatmulForm:
    """Return this CPU's fastest GEMM form for a format, among those that are precise enough."""
    if ISA.has_byte_pairs and isinstance(format, QuantFormat) and WrappedForm.fits_codes_of(format):
        return WrappedForm.with_stored_codes(format)
    if ISA.has_byte_dot and format.block_values == SPAN:  # beside their own rounding, that to 8 bits adds little
        return ByteForm.requantized()
    if coarse and (form := requantized_form()):
        return replace(form, is_smoothed=True)
    if not isinstance(format, QuantFormat):
        return float_weights_form()
    if ISA.has_short_dot and format.largest_code > ISA.largest_code:
        # These codes are too wide for this CPU's unsigned bytes. Signed bytes would be as slow as int16, and coarser.
        return ShortForm()
    return ByteForm.with_stored_codes(format)


def requantized_form(slice_values: int = 64, signed: bool = True) -> ScaledForm | None:
    """Return this CPU's form that rounds any weights to int8, or None if it would be no faster than floats."""
    if ISA.has_byte_pairs:
        return WrappedForm.requantized(slice_values, signed)
    return ByteForm.requantized(slice_values, signed) if ISA.has_byte_dot else None


def float_weights_form() -> MatmulForm:
    """Return this CPU's fastest GEMM form for float weights that is at least as precise as bf16."""
    if ISA.has_half_fma:
        return HalfForm()
    return ShortForm() if ISA.has_short_dot and not ISA.has_bf16_dot else FloatForm.of(fast_operands())
