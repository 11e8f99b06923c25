"""The GGUF tensor types (quantization formats), and how each stores its values.

Matmul and row lookup are written once, over the interface in `base.py`.
"""

from qvl_kernels.formats import grids, k_quants, simple, ternary
from qvl_kernels.formats.base import FloatFormat, Format, QuantBlock, QuantFormat, SubBlock

__all__ = ["FORMATS", "FloatFormat", "Format", "QuantBlock", "QuantFormat", "SubBlock"]


def _signed(*magnitudes: int) -> tuple[int, ...]:
    """Return 16 levels: the magnitudes, padded with zeros to eight, and then their negatives."""
    padded = (*magnitudes, *[0] * (8 - len(magnitudes)))
    return (*padded, *(-magnitude for magnitude in padded))


# The `levels` of the non-linear formats: the integer that each nibble stands for.
_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_FP4 = _signed(0, 1, 2, 3, 4, 6, 8, 12)
_IQ2 = _signed(8, 25, 43)
_IQ1 = (-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0)

# The positional arguments are the name, the GGUF type id, the values in a block, and the bytes in a block.
FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        FloatFormat("F32", 0, 1, 4),
        FloatFormat("F16", 1, 1, 2),
        FloatFormat("BF16", 30, 1, 2),
        simple.Q8_0("Q8_0", 8, 32, 34, largest_code=255, zero=128),
        simple.Q5_1("Q5_1", 7, 32, 24, largest_code=31, has_minimums=True),
        simple.Q5_0("Q5_0", 6, 32, 22, largest_code=31, zero=16),
        simple.Q4_1("Q4_1", 3, 32, 20, largest_code=15, has_minimums=True),
        simple.Q4_0("Q4_0", 2, 32, 18, largest_code=15, zero=8),
        simple.IQ4_NL("IQ4_NL", 20, 32, 18, largest_code=255, zero=128, levels=_IQ4),
        simple.MXFP4("MXFP4", 39, 32, 17, largest_code=24, zero=12, levels=_FP4),
        simple.NVFP4("NVFP4", 40, 64, 36, largest_code=24, zero=12, sub_block_values=16, levels=_FP4),
        k_quants.Q6_K("Q6_K", 14, 256, 210, largest_code=63, zero=32, sub_block_values=16),
        k_quants.Q5_K("Q5_K", 13, 256, 176, largest_code=31, has_minimums=True),
        k_quants.Q4_K("Q4_K", 12, 256, 144, largest_code=15, has_minimums=True),
        k_quants.Q3_K("Q3_K", 11, 256, 110, largest_code=7, zero=4, sub_block_values=16),
        k_quants.Q2_K("Q2_K", 10, 256, 84, largest_code=3, sub_block_values=16, has_minimums=True),
        k_quants.IQ4_XS("IQ4_XS", 23, 256, 136, largest_code=255, zero=128, levels=_IQ4),
        grids.IQ3_S("IQ3_S", 21, 256, 110, largest_code=30, zero=15, levels=_signed(*range(1, 16, 2))),
        grids.IQ3_XXS("IQ3_XXS", 18, 256, 98, largest_code=124, zero=62, levels=_signed(*range(4, 53, 8), 62)),
        grids.IQ2_S("IQ2_S", 22, 256, 82, largest_code=86, zero=43, sub_block_values=16, levels=_IQ2),
        grids.IQ2_XS("IQ2_XS", 17, 256, 74, largest_code=86, zero=43, sub_block_values=16, levels=_IQ2),
        grids.IQ2_XXS("IQ2_XXS", 16, 256, 66, largest_code=86, zero=43, levels=_IQ2),
        grids.IQ1_M("IQ1_M", 29, 256, 56, largest_code=18, zero=9, sub_block_values=16, levels=_IQ1),
        grids.IQ1_S("IQ1_S", 19, 256, 50, largest_code=18, zero=9, levels=_IQ1),
        ternary.TQ2_0("TQ2_0", 35, 256, 66, largest_code=3, zero=1),
        ternary.TQ1_0("TQ1_0", 34, 256, 54, largest_code=2, zero=1),
    )
}
