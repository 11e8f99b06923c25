"""Encodes float rows in a GGUF tensor type: plainly, by the importance of their columns, or with error feedback."""

from typing import NamedTuple

import gguf
import numpy as np

from qvl.convert.packing import packed
from qvl_kernels import Compute, Program
from qvl_kernels.formats import FORMATS, QuantFormat
from qvl_kernels.quantize_bytes import quantize_q8_0
from qvl_kernels.quantize_feedback import Quantized, quantize_weighted
from qvl_kernels.quantize_search import fit_sub_blocks

# Without importances these are rounded as llama-quantize rounds them, which takes a fraction of the time of our search.
_PLAIN_K_QUANTS = ("Q4_K", "Q5_K", "Q6_K")
_PLAIN_BY_GGUF = ("Q4_0", "Q4_1", "Q5_0", "Q5_1")


class Guide(NamedTuple):
    """What is known of a matrix's inputs. See `qvl_kernels.quantize_feedback`."""

    importances: np.ndarray  # float32, for each column
    order: np.ndarray | None = None
    feedback: np.ndarray | None = None


def _ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return numerator / denominator, or zero where the denominator is nearly zero."""
    return numerator * np.divide(1, denominator, out=np.zeros_like(denominator), where=np.abs(denominator) > 1e-30)


def _quantize_scales(numbers: np.ndarray, extreme: int, maximum: int) -> tuple[np.ndarray, np.ndarray]:
    """Quantize scales or minimums [blocks, sub-blocks] to (an f16 factor for each block, integer multiples of it).

    The number of largest magnitude in a block becomes `extreme`, and no integer exceeds `maximum`.
    """
    factor = np.take_along_axis(numbers, np.abs(numbers).argmax(1)[:, None], 1) / np.float32(extreme)
    return factor.astype(np.float16), np.rint(_ratio(numbers, factor)).clip(min(extreme, 0), maximum)


def _plain_k_quant(floats: np.ndarray, format: QuantFormat, threads: int) -> Quantized:
    program = Program(Compute(threads))
    sub_blocks = floats.reshape(-1, format.block_values // format.sub_block_values, format.sub_block_values)
    lines = fit_sub_blocks(program, sub_blocks.reshape(-1, format.sub_block_values), format)
    program.run()
    scales, minimums = lines.reshape(2, len(sub_blocks), -1)

    d, scales = _quantize_scales(scales, max(format.scale_codes, key=abs), format.scale_codes[-1])
    dmin, minimums = _quantize_scales(-minimums, 63, 63)
    # The codes are computed from the rounded scales and minimums, since those are what the file stores.
    codes = _ratio(sub_blocks + (dmin * minimums)[..., None], (d * scales)[..., None])
    codes += format.zero
    codes = np.rint(codes, out=codes).clip(0, format.largest_code, out=codes).astype(np.uint8)
    codes, scales, minimums = (each.reshape(len(floats), -1) for each in (codes, scales, minimums))
    return Quantized(codes, scales, minimums, np.hstack([d, dmin]).reshape(len(floats), -1, 2))


def guided(floats: np.ndarray, type_name: str, threads: int, guide: Guide) -> Quantized:
    """Quantize finite float32 [rows, columns] so that the loss that `guide` describes is small."""
    format = FORMATS[type_name]
    assert isinstance(format, QuantFormat)
    program = Program(Compute(threads))
    quantized = quantize_weighted(program, floats, format, *guide)
    program.run()
    return quantized


def _favouring_large_weights(floats: np.ndarray, importances: np.ndarray | None) -> Guide:
    """Weigh each error by its weight's size too, as llama.cpp does.

    The least squared error alone clips the largest weights, and without feedback nothing makes up for that.
    """
    squares = np.square(floats)
    squares += 2 * squares.mean(axis=1, keepdims=True)
    sizes = np.sqrt(squares, out=squares)
    return Guide(sizes if importances is None else sizes * importances)


def encoded(floats: np.ndarray, type_name: str, threads: int, guide: Guide | None = None) -> np.ndarray:
    """Encode finite, contiguous float32 [rows, columns]. A quantized type gives uint8 [rows, bytes in a row]."""
    format = FORMATS[type_name]
    if not isinstance(format, QuantFormat) or (not guide and type_name in _PLAIN_BY_GGUF):
        return gguf.quantize(floats, gguf.GGMLQuantizationType[type_name])
    if not guide and type_name == "Q8_0":  # the default type, which the `gguf` package is slow to write
        blocks = quantize_q8_0(program := Program(Compute(threads)), floats)
        program.run()
        return blocks
    if not guide and type_name in _PLAIN_K_QUANTS:
        return packed(_plain_k_quant(floats, format, threads), type_name)
    if not guide or guide.feedback is None:
        guide = _favouring_large_weights(floats, guide.importances if guide else None)
    return packed(guided(floats, type_name, threads, guide), type_name)
