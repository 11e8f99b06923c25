"""qvl's CPU compute kernels: matmul, attention, norms, RoPE, expert routing and recurrent layers.

They know nothing about models, and are not a public interface. To learn how a kernel is written and run, read
`vector.py`, `kernel.py` and `program.py` in that order, and docs/architecture.md.
"""

from qvl_kernels.attention import AttentionBatch, Heads, Windows, attend
from qvl_kernels.attention.blocks import BLOCK, FAST_CACHE_TYPE
from qvl_kernels.cache import cache_folder
from qvl_kernels.formats import FORMATS, Format
from qvl_kernels.functions import Activation
from qvl_kernels.isa import ISA
from qvl_kernels.linear import GEMV_TOKENS, PackedInputs, gated_matmul, matmul, matmuls, requantized_form
from qvl_kernels.linear.matrix import Matrix, look_up
from qvl_kernels.patches import cut_patches
from qvl_kernels.pool import aligned_bytes
from qvl_kernels.program import Compute, Program, ceil_div
from qvl_kernels.recurrence import (
    MAX_TAPS,
    DeltaHeads,
    SegmentBoundaries,
    Segments,
    convolution_bytes,
    convolve,
    delta_rule,
)
from qvl_kernels.routing import MAX_EXPERTS, route
from qvl_kernels.rowwise import (
    Rotation,
    add,
    add_weighted,
    apply_gates,
    copy,
    flag_not_finite,
    gather,
    normalize,
    rotate,
    without_gates,
)

__all__ = [
    "BLOCK",
    "FAST_CACHE_TYPE",
    "FORMATS",
    "GEMV_TOKENS",
    "ISA",
    "MAX_EXPERTS",
    "MAX_TAPS",
    "Activation",
    "AttentionBatch",
    "Compute",
    "DeltaHeads",
    "Format",
    "Heads",
    "Matrix",
    "PackedInputs",
    "Program",
    "Rotation",
    "SegmentBoundaries",
    "Segments",
    "Windows",
    "add",
    "add_weighted",
    "aligned_bytes",
    "apply_gates",
    "attend",
    "cache_folder",
    "ceil_div",
    "convolution_bytes",
    "convolve",
    "copy",
    "cut_patches",
    "delta_rule",
    "flag_not_finite",
    "gated_matmul",
    "gather",
    "look_up",
    "matmul",
    "matmuls",
    "normalize",
    "requantized_form",
    "rotate",
    "route",
    "without_gates",
]
