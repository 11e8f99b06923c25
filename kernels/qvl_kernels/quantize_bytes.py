"""Quantizing to Q8_0, with the very bytes that ggml writes."""

import math

import numpy as np

from qvl_kernels.isa import ISA
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.lanes import reduce
from qvl_kernels.program import Program, ceil_div
from qvl_kernels.vector import F32, I8, I16, I32, Bytes, Rows, loop, maximum, minimum, select

ITEM_BLOCKS = 1024
BLOCK_BYTES = 34  # an f16 scale, and 32 codes


@kernel
def write_q8_0(item: WorkItem, blocks: Rows, output: Bytes) -> None:
    for number in loop(item.number * ITEM_BLOCKS, minimum((item.number + 1) * ITEM_BLOCKS, blocks.height)):
        values = blocks.row(number).load(0, 32)
        scale = reduce(abs(values), maximum) / 127.0
        scaled = values * select(1.0 / scale < math.inf, 1.0 / scale, 0.0)
        whole = scaled.to(I32)
        codes = whole + ((scaled - whole.to(F32)) * 2.0).to(I32)  # a half is rounded away from zero
        target = output + number * BLOCK_BYTES
        target.view(I16)[0] = ISA.to_half(scale.splat(4))[0]
        target.store(2, codes.to(I8))


def quantize_q8_0(program: Program, floats: np.ndarray) -> np.ndarray:
    """Return the bytes of each row of `floats`, which are finite, contiguous, and whole blocks of 32 wide."""
    blocks = floats.reshape(-1, 32)
    output = np.empty((len(floats), floats.shape[1] // 32 * BLOCK_BYTES), np.uint8)
    program.add(write_q8_0(), ceil_div(len(blocks), ITEM_BLOCKS), blocks, output)
    return output
