"""Matrix multiplication (linear layers): f32 inputs [tokens, width] times a weight `Matrix`, by GEMV or GEMM.

Where things are chosen:

- GEMV or GEMM: in `_paths`, by the number of tokens. `gemv.py` is for a few tokens, as in decode, and `gemm.py` for
  many, as in prefill and the vision tower.
- The number form, which is the type that is multiplied: for GEMM in `_form_for_many_tokens`, among f32 and bf16
  (`forms.py`), int8 (`byte_form.py`, and `wrapped_form.py` for x86 without VNNI) and int16 and f16 (`short_form.py`).
  GEMV uses int8 for quantized weights and f32 for float weights.
- The GEMM register tile: `float_tile` and `byte_tile` in `isa.INSTRUCTION_SETS`. A form takes one as its `tile`, and
  its `multiply` is the micro-kernel.
- GEMM cache blocking: `PANEL_BYTES` and `ITEM_TILES` in `gemm.py`, applied by `_multiply_panel` and `gemm_call`.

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
from qvl_kernels.linear.gemm import gemm_call
from qvl_kernels.linear.gemv import gemv_call
from qvl_kernels.linear.groups import Groups
from qvl_kernels.linear.matrix import Matrix
from qvl_kernels.linear.short_form import HalfForm, ShortForm
from qvl_kernels.linear.wrapped_form import WrappedForm
from qvl_kernels.operands import Operands, fast_operands
from qvl_kernels.program import Call, Compute, Program

GEMV_TOKENS = 24  # the most tokens that are always rounded as in GEMV; beyond this, a faster form pays for its panel
# With `Compute.shows_inputs`, inputs are shown under this name, with their `Groups` and the matrices that take them.
INPUTS = "matmul inputs"


class PackedInputs:
    """Inputs that several matmuls share, so that they are packed only once for each number form."""

    def __init__(self, x: np.ndarray, groups: Groups | None = None) -> None:
        """Wrap the rows `x`. For a stack of matrices, `groups` says which rows each matrix multiplies."""
        self.x = x
        self.groups = groups or Groups.one(len(x))
        self._packed: dict[tuple[range, MatmulForm, int], Packed] = {}
        self._matrices: list[Matrix] = []

    def show(self, program: Program, matrix: Matrix) -> None:
        """Show the inputs once. The list of their matrices is complete by the time that the program runs."""
        if not self._matrices:
            program.show(INPUTS, self.x, self.groups, self._matrices)
        self._matrices.append(matrix)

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
    write_to: np.ndarray | None = None,
    exact: bool = False,
) -> np.ndarray:
    """Add `activation(x @ matrix.T + bias)` to the program, and return the rows that will hold the result.

    Those are new rows, unless the result is added to `add_to` or written to `write_to`. `exact` turns on exact mode for
    this matmul even if the program is not exact.
    """
    shared = x if isinstance(x, PackedInputs) else PackedInputs(x)
    mode, target = (OutputMode.REPLACE, write_to) if add_to is None else (OutputMode.ADD, add_to)
    rows, calls = _product(program, shared, matrix, activation, mode, target, exact)
    program.add_fused([[call] for call in calls])
    return rows


def matmuls(program: Program, x: PackedInputs, *matrices: Matrix) -> list[np.ndarray]:
    """Add the products of the same inputs with several matrices as one job, and return the rows of each."""
    products = [_product(program, x, matrix) for matrix in matrices]
    program.add_fused([[call] for _, calls in products for call in calls])
    return [rows for rows, _ in products]


def gated_matmul(program: Program, x: PackedInputs, gate: Matrix, up: Matrix, activation: Activation) -> np.ndarray:
    """Add `activation(x @ gate.T) * (x @ up.T)`, each with its bias, and return its rows."""
    rows, gates = _product(program, x, gate, activation)
    _, ups = _product(program, x, up, Activation.NONE, OutputMode.MULTIPLY, rows)
    if gate.format is up.format:  # then both have the same work items
        program.add_fused([*zip(gates, ups, strict=True)])
    else:
        for calls in (gates, ups):
            program.add_fused([[call] for call in calls])
    return rows


def _product(
    program: Program,
    shared: PackedInputs,
    matrix: Matrix,
    activation: Activation = Activation.NONE,
    mode: OutputMode = OutputMode.REPLACE,
    rows: np.ndarray | None = None,
    exact: bool = False,
) -> tuple[np.ndarray, list[Call]]:
    """Add what a matmul needs first, such as packing. Return its rows, and the independent calls that fill them."""
    groups = shared.groups
    tokens = len(shared.groups.sources)
    width = shared.x.shape[1]
    rows = program.rows(tokens, matrix.height) if rows is None else rows
    if width != matrix.width or len(groups.table) > matrix.count or rows.shape != (tokens, matrix.height):
        raise ValueError(f"cannot multiply {shared.x.shape} by {(matrix.width, matrix.height)} into {rows.shape}")
    if not tokens:
        return rows, []
    if program.compute.shows_inputs:
        shared.show(program, matrix)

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
    threads = program.compute.threads
    # The path is chosen for each group: an expert with many tokens takes GEMM, while the next may take GEMV.
    calls = []
    for form, max_tokens in _paths(format, replace(program.compute, exact=True) if exact else program.compute):
        taken, groups = groups.split_by_size(max_tokens)
        if not taken.sizes:
            continue
        if form:
            packed = shared.packed(program, taken, form, form.tile[1])
            calls.append(gemm_call(packed, taken, form, matrix, epilogue, threads))
        elif isinstance(format, QuantFormat):
            packed = shared.packed(program, taken, ByteForm.with_stored_codes(format), 0)
            calls.append(gemv_call(packed.tiles, taken, matrix, epilogue, threads))
        else:
            calls.append(gemv_call(shared.x, taken, matrix, epilogue, threads))
    cost = 2.0 * max(tokens, 4 * len(groups.table)) * width * matrix.height
    return rows, [call._replace(cost=cost / len(calls)) for call in calls]


def _paths(format: Format, compute: Compute) -> list[tuple[MatmulForm | None, int]]:
    """Return GEMM's number forms, or None for GEMV, each with the most tokens that it takes. The fewest come first."""
    if compute.exact:  # always GEMM, so that the order of summation does not depend on the number of tokens
        return [(FloatForm.of(Operands.F32), sys.maxsize)]
    few = sys.maxsize if compute.stepwise else GEMV_TOKENS
    many = _form_for_many_tokens(format, compute.coarse), sys.maxsize
    if not isinstance(format, QuantFormat):
        return [(None, few), many]
    # A panel of the file's own codes rounds as GEMV does, and is unpacked once for any number of tokens.
    return [(None, ISA.gemv_tokens), (ByteForm.with_stored_codes(format), few), many]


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
