"""Random weights in every tensor type, with the `gguf` package as the oracle for their values."""

import gguf
import numpy as np

# Where each K-quant block keeps its f16 factors, and sizes for them that give weights of about unit variance.
FACTORS = {"Q4_K": {0: 1 / 260, 2: 7.5 / 260}, "Q6_K": {208: 1 / 1370}}


def random_blocks(type_name, height, width, rng, scale=1.0):
    """uint8 [height, bytes in a row]. The `gguf` package cannot write K-quants, so theirs are random codes."""
    kind = gguf.GGMLQuantizationType[type_name]
    if type_name not in FACTORS:
        return gguf.quantize(rng.standard_normal((height, width), np.float32) * np.float32(scale), kind).view(np.uint8)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (height, width // values, size), np.uint8)
    spread = scale * rng.uniform(0.7, 1.3, (height, width // values, 1))
    for offset, factor in FACTORS[type_name].items():
        blocks[..., offset : offset + 2] = (factor * spread).astype(np.float16).view(np.uint8)
    return blocks.reshape(height, -1)


def dequantize(type_name, blocks):
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[type_name])


def relative_error(got, want):
    return float(np.linalg.norm(np.asarray(got, np.float64) - want) / np.linalg.norm(np.asarray(want, np.float64)))
