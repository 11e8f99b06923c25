import gguf
import numpy as np


def dequantize(type_name, blocks):
    """By the `gguf` package, the oracle for what a block means."""
    return gguf.dequantize(blocks, gguf.GGMLQuantizationType[type_name])


def relative_error(got, want):
    got = np.asarray(got, np.float64)
    want = np.asarray(want, np.float64)
    assert got.shape == want.shape
    return float(np.linalg.norm(got - want) / np.linalg.norm(want))


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
