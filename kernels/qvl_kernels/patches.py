"""Cuts a picture into the normalized patches that a vision tower takes."""

import numpy as np

from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.program import Program, ceil_div
from qvl_kernels.rowwise import ITEM_ROWS, rows_of
from qvl_kernels.vector import F32, Bytes, Floats, Int, Ints, Rows, loop


@kernel
def normalize_patches(
    item: WorkItem, pixels: Bytes, width: Int, order: Ints, mean: Floats, std: Floats, patches: Rows, *, side: int
) -> None:
    """Fill row i of `patches` from the patch whose row-major index is `order[i]`. `width` counts pixels."""
    columns = width // side
    for number in rows_of(item, patches):
        top, left = order[number] // columns * side, order[number] % columns * side
        for y in loop(0, side):
            line = pixels.load(((top + y) * width + left) * 3, 3 * side)
            for channel in range(3):
                values = line[channel::3].to(F32, signed=False)
                patches.row(number).store((y + channel * side) * side, (values - mean[channel]) / std[channel])


def cut_patches(
    program: Program, pixels: np.ndarray, side: int, order: np.ndarray, mean: np.ndarray, std: np.ndarray
) -> np.ndarray:
    """Return the patches with the row-major indices in `order`, as f32 [patches, channel * y * x].

    `pixels` is uint8 [y, x, 3], and is read when the program runs. Each channel loses its `mean` and is divided by its
    `std`, which are in levels of 255.
    """
    height, width, channels = pixels.shape
    if channels != 3 or pixels.dtype != np.uint8 or not pixels.flags.c_contiguous:
        raise ValueError(f"{pixels.dtype} {pixels.shape} are not the bytes of an RGB picture")
    if order.size and not 0 <= order.min() <= order.max() < (height // side) * (width // side):
        raise ValueError(f"patches of {side} pixels lie outside {pixels.shape}")
    patches = program.rows(len(order), 3 * side**2)
    arguments = pixels, width, np.array(order, np.int64), mean.astype(np.float32), std.astype(np.float32), patches
    program.add(normalize_patches(side=side), ceil_div(len(order), ITEM_ROWS), *arguments)
    return patches
