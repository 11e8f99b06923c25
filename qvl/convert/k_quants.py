"""Writing Q4_K, Q5_K and Q6_K blocks, which the `gguf` package only reads. `qvl_kernels.formats` has their layouts."""

import numpy as np

from qvl_kernels import Compute, Program
from qvl_kernels.formats import FORMATS, QuantFormat
from qvl_kernels.quantize_search import fit_sub_blocks

K_QUANTS = ("Q4_K", "Q5_K", "Q6_K")


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    """Zero where there is nothing to divide by."""
    return above * np.divide(1, below, out=np.zeros_like(below), where=np.abs(below) > 1e-30)


def _in_steps(numbers: np.ndarray, extreme: int, maximum: int) -> tuple[np.ndarray, np.ndarray]:
    """[blocks, runs] as an f16 factor for each block, times integers. The largest magnitude becomes `extreme`."""
    factor = np.take_along_axis(numbers, np.abs(numbers).argmax(1)[:, None], 1) / np.float32(extreme)
    return factor.astype(np.float16), np.rint(_ratio(numbers, factor)).clip(min(extreme, 0), maximum)


def _side_by_side(fields: np.ndarray, width: int) -> np.ndarray:
    """uint8 [blocks, groups, fields in a byte, bytes] as [blocks, all bytes]. The first field goes lowest."""
    packed = fields[:, :, 0] & (1 << width) - 1
    for number in range(1, fields.shape[2]):
        packed |= (fields[:, :, number] & (1 << width) - 1) << number * width
    return packed.reshape(len(fields), -1)


def quantize_k(floats: np.ndarray, type_name: str, threads: int) -> np.ndarray:
    """float32 [rows, a multiple of 256] as uint8 [rows, bytes in a row]."""
    format = FORMATS[type_name]
    program = Program(Compute(threads))
    assert isinstance(format, QuantFormat)
    runs = floats.reshape(-1, format.block_values // format.sub_block_values, format.sub_block_values)
    lines = fit_sub_blocks(program, runs.reshape(-1, format.sub_block_values), format)
    program.run()
    scales, minimums = lines.reshape(2, len(runs), -1)

    d, scales = _in_steps(scales, *((63, 63) if format.has_minimums else (-128, 127)))
    dmin, minimums = _in_steps(-minimums, 63, 63)
    codes = _ratio(runs + (dmin * minimums)[..., None], (d * scales)[..., None])  # for the factors as they are stored
    codes += format.zero
    codes = np.rint(codes, out=codes).clip(0, format.largest_code, out=codes).astype(np.uint8)

    if type_name == "Q6_K":
        low, high = _side_by_side(codes.reshape(-1, 2, 2, 64), 4), _side_by_side(codes.reshape(-1, 2, 4, 32) >> 4, 2)
        parts = [low, high, scales.astype(np.int8), d]
    else:
        (first_scales, last_scales), (first_minimums, last_minimums) = (
            np.hsplit(each.astype(np.uint8), 2) for each in (scales, minimums)
        )
        parts = [d, dmin, first_scales | last_scales >> 4 << 6, first_minimums | last_minimums >> 4 << 6]
        parts.append(last_scales & 0xF | last_minimums << 4)
        if type_name == "Q5_K":
            parts.append(_side_by_side(codes.reshape(-1, 1, 8, 32) >> 4, 1))
        parts.append(_side_by_side(codes.reshape(-1, 4, 2, 32), 4))
    return np.hstack([part.view(np.uint8) for part in parts]).reshape(len(floats), -1)
