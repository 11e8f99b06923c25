"""Quantizes to Q4_K, Q5_K and Q6_K, which the `gguf` package only reads. `qvl_kernels.formats` has the layouts."""

import numpy as np

from qvl_kernels import Compute, Program
from qvl_kernels.formats import FORMATS, QuantFormat
from qvl_kernels.quantize_search import fit_sub_blocks

K_QUANTS = ("Q4_K", "Q5_K", "Q6_K")


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return numerator / denominator, or zero where the denominator is nearly zero."""
    return numerator * np.divide(1, denominator, out=np.zeros_like(denominator), where=np.abs(denominator) > 1e-30)


def _quantize_scales(numbers: np.ndarray, extreme: int, maximum: int) -> tuple[np.ndarray, np.ndarray]:
    """Quantize scales or minimums [blocks, sub-blocks] to (an f16 factor for each block, integer multiples of it).

    The number of largest magnitude in a block becomes `extreme`, and no integer exceeds `maximum`.
    """
    factor = np.take_along_axis(numbers, np.abs(numbers).argmax(1)[:, None], 1) / np.float32(extreme)
    return factor.astype(np.float16), np.rint(_ratio(numbers, factor)).clip(min(extreme, 0), maximum)


def _pack_bits(fields: np.ndarray, width: int) -> np.ndarray:
    """Pack the low `width` bits of uint8 [blocks, groups, fields in a byte, bytes] into [blocks, all bytes].

    The first field goes in a byte's lowest bits.
    """
    packed = fields[:, :, 0] & (1 << width) - 1
    for number in range(1, fields.shape[2]):
        packed |= (fields[:, :, number] & (1 << width) - 1) << number * width
    return packed.reshape(len(fields), -1)


def quantize_k(floats: np.ndarray, type_name: str, threads: int) -> np.ndarray:
    """Quantize float32 [rows, a multiple of 256] to K-quant blocks, as uint8 [rows, bytes in a row]."""
    format = FORMATS[type_name]
    program = Program(Compute(threads))
    assert isinstance(format, QuantFormat)
    sub_blocks = floats.reshape(-1, format.block_values // format.sub_block_values, format.sub_block_values)
    lines = fit_sub_blocks(program, sub_blocks.reshape(-1, format.sub_block_values), format)
    program.run()
    scales, minimums = lines.reshape(2, len(sub_blocks), -1)

    d, scales = _quantize_scales(scales, *((63, 63) if format.has_minimums else (-128, 127)))
    dmin, minimums = _quantize_scales(-minimums, 63, 63)
    # The codes are computed from the rounded scales and minimums, since those are what the file stores.
    codes = _ratio(sub_blocks + (dmin * minimums)[..., None], (d * scales)[..., None])
    codes += format.zero
    codes = np.rint(codes, out=codes).clip(0, format.largest_code, out=codes).astype(np.uint8)

    if type_name == "Q6_K":
        low = _pack_bits(codes.reshape(-1, 2, 2, 64), 4)
        high = _pack_bits(codes.reshape(-1, 2, 4, 32) >> 4, 2)
        parts = [low, high, scales.astype(np.int8), d]
    else:
        first_scales, last_scales = np.hsplit(scales.astype(np.uint8), 2)
        first_minimums, last_minimums = np.hsplit(minimums.astype(np.uint8), 2)
        # Eight 6-bit scales and eight 6-bit minimums share 12 bytes. The first four of each have a byte apiece, whose
        # top 2 bits hold the high bits of the last four. The last four's low 4 bits fill the remaining 4 bytes.
        parts = [d, dmin, first_scales | last_scales >> 4 << 6, first_minimums | last_minimums >> 4 << 6]
        parts.append(last_scales & 0xF | last_minimums << 4)
        if type_name == "Q5_K":
            parts.append(_pack_bits(codes.reshape(-1, 1, 8, 32) >> 4, 1))
        parts.append(_pack_bits(codes.reshape(-1, 4, 2, 32), 4))
    return np.hstack([part.view(np.uint8) for part in parts]).reshape(len(floats), -1)
