"""Packs codes and scales into the bytes of a GGUF tensor type. `qvl_kernels.formats` describes the layouts."""

import numpy as np

from qvl_kernels.quantize_feedback import Quantized


def _bit_fields(fields: np.ndarray, width: int, run: int) -> np.ndarray:
    """Pack the low `width` bits of uint8 [blocks, fields] into [blocks, bytes].

    Each `run` bytes take `run` consecutive fields in their lowest bits, the next `run` above those, and so on.
    """
    fields = fields.reshape(len(fields), -1, 8 // width, run)
    packed = fields[:, :, 0] & (1 << width) - 1
    for number in range(1, fields.shape[2]):
        packed |= (fields[:, :, number] & (1 << width) - 1) << number * width
    return packed.reshape(len(fields), -1)


def _blocks_of_32(quantized: Quantized, type_name: str) -> list[np.ndarray]:
    """Return the fields of each block, in order."""
    codes = quantized.codes.reshape(-1, 32)
    d, least = (each.reshape(-1, 1).astype(np.float16) for each in (quantized.scales, quantized.minimums))
    if type_name == "Q8_0":
        return [d, codes ^ 0x80]
    minimum = [least] if type_name in ("Q4_1", "Q5_1") else []
    high = [_bit_fields(codes >> 4, 1, 1)] if type_name in ("Q5_0", "Q5_1") else []
    return [d, *minimum, *high, _bit_fields(codes, 4, 16)]


def _blocks_of_256(quantized: Quantized, type_name: str) -> list[np.ndarray]:
    """Return the fields of each block, in order."""
    codes = quantized.codes.reshape(-1, 256)
    d, dmin = np.hsplit(quantized.factors.reshape(-1, 2).astype(np.float16), 2)
    scales, minimums = (
        each.reshape(len(codes), -1).astype(np.int8).view(np.uint8) for each in (quantized.scales, quantized.minimums)
    )
    match type_name:
        case "Q2_K":
            return [scales | minimums << 4, _bit_fields(codes, 2, 32), d, dmin]
        case "Q3_K":
            heads = [_bit_fields(scales + 32, 4, 8), _bit_fields(scales + 32 >> 4, 2, 4)]
            return [_bit_fields(codes >> 2, 1, 32), _bit_fields(codes, 2, 32), *heads, d]
        case "IQ4_XS":
            return [d, _bit_fields(scales + 32 >> 4, 2, 1), _bit_fields(scales + 32, 4, 1), _bit_fields(codes, 4, 16)]
        case "Q6_K":
            return [_bit_fields(codes, 4, 64), _bit_fields(codes >> 4, 2, 32), scales, d]
    # Eight 6-bit scales and eight 6-bit minimums share 12 bytes. The first four of each have a byte apiece, whose top
    # 2 bits hold the high bits of the last four. The last four's low 4 bits fill the remaining 4 bytes.
    heads = [each[:, :4] | each[:, 4:] >> 4 << 6 for each in (scales, minimums)]
    high = [_bit_fields(codes >> 4, 1, 32)] if type_name == "Q5_K" else []
    return [d, dmin, *heads, scales[:, 4:] & 0xF | minimums[:, 4:] << 4, *high, _bit_fields(codes, 4, 32)]


def packed(quantized: Quantized, type_name: str) -> np.ndarray:
    """Return the matrix's bytes, as uint8 [rows, bytes in a row]."""
    has_sub_blocks = quantized.scales.shape[1] > quantized.factors.shape[1]
    fields = (_blocks_of_256 if has_sub_blocks else _blocks_of_32)(quantized, type_name)
    return np.hstack([each.view(np.uint8) for each in fields]).reshape(len(quantized.codes), -1)
