"""Moves scale between a vision tower's norms and the matrices that follow them, as SmoothQuant does.

A channel with large activations often has small weights, which are lost in a block that shares one scale. Multiplying
its column by a factor, and dividing the norm's weight and bias by the same, keeps the function and saves those weights.

A language model is left as it is, because its LoRA adapters would no longer fit, and nothing would say so.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from qvl.files.gguf import GgufFile
from qvl.models.normalize import normalized, own_projector

# Each norm whose output goes only to matrices, with their names. A merger takes several patches side by side.
_NORMS = {
    r"(v\.blk\.\d+)\.ln1": (r"\1.attn_q", r"\1.attn_k", r"\1.attn_v"),
    r"(v\.blk\.\d+)\.ln2": (r"\1.ffn_gate", r"\1.ffn_up"),
    r"(v\.deepstack\.\d+)\.norm": (r"\1.fc1",),
    r"v\.post_ln": ("mm.0", "mm.model.fc"),
    r"mm\.model\.mlp\.0": ("mm.model.mlp.1",),
}
_MAX_FACTOR = 1024  # beyond it a channel is as good as dead, and its column could leave f16's range


class Fold(NamedTuple):
    """A norm's weight and bias, and the matrices that take its output, by their names in the stored file."""

    norm: list[str]
    matrices: list[str]

    def factors(self, source: GgufFile, mean_squares: np.ndarray) -> dict[str, np.ndarray]:
        """Return what to multiply each tensor's columns by, given the mean square of each of the matrices' inputs.

        Rounding errors grow with the weights' root mean square, and are multiplied by the inputs. Their product is
        least when each channel's input and weights have the same size.
        """
        [width] = source.tensor(self.norm[0]).shape
        weights = sum(np.einsum("ij,ij->j", each, each) for each in (source.tensor(n).floats() for n in self.matrices))
        inputs, weights = (np.reshape(each, (-1, width)).mean(axis=0) for each in (mean_squares, weights))
        factors = ((inputs + 1e-3 * np.median(inputs) + 1e-30) / (weights + 1e-30)) ** 0.25
        factors = np.clip(factors / np.median(factors), 1 / _MAX_FACTOR, _MAX_FACTOR).astype(np.float32)
        columns = np.tile(factors, len(mean_squares) // width)
        return dict.fromkeys(self.norm, 1 / factors) | dict.fromkeys(self.matrices, columns)


def folds_of(source: GgufFile) -> Mapping[str, Fold]:
    """Return the folds that a file's vision tower allows, each under the name of its first matrix."""
    projector = normalized(source) if source.is_projector else own_projector(source)

    def stored(*names: str) -> list[str]:
        holders = (source.holder_of(projector.tensors[name].data) for name in names if projector and name in projector)
        return [*dict.fromkeys(filter(None, holders))]

    folds = {}
    for name in projector.tensor_names if projector else ():
        for pattern, matrices in _NORMS.items():
            if (found := re.fullmatch(rf"({pattern})\.weight", name)) and (
                taking := stored(*(re.sub(pattern, rf"{each}.weight", found[1]) for each in matrices))
            ):
                folds[taking[0]] = Fold(stored(name, f"{found[1]}.bias"), taking)
    return folds
