"""RMSNorm and LayerNorm."""

from dataclasses import dataclass

import numpy as np

from qvl.models.layers.config import DecoderConfig
from qvl.models.weights import WeightLoader
from qvl_kernels import (
    Program,
    normalize,
)


@dataclass(frozen=True)
class Norm:
    """A LayerNorm if it has a bias, and otherwise an RMSNorm.

    A row that is wider than the weight is normalized in groups of that width, such as one head at a time.
    """

    weight: np.ndarray
    bias: np.ndarray | None
    epsilon: float

    @staticmethod
    def load(weights: WeightLoader, name: str, width: int, epsilon: float) -> "Norm":
        """Load `name`.weight, and `name`.bias if the file has it."""
        weight = weights.floats(f"{name}.weight", width)
        if weights.file.has_weights and not weight.any():  # downloaders reserve a file's whole size first
            raise weights.file.damaged(f"tensor {name}.weight is all zeros, as in a download that has not finished")
        return Norm(weight, weights.optional_floats(f"{name}.bias", width), epsilon)

    def __call__(self, program: Program, x: np.ndarray, gates: np.ndarray | None = None) -> np.ndarray:
        return normalize(program, x, self.weight, self.bias, self.epsilon, gates)


def load_norm(weights: WeightLoader, config: DecoderConfig, name: str, width: int | None = None) -> Norm:
    """Load one of a decoder's norms. By default it is as wide as the hidden state."""
    return Norm.load(weights, name, width or config.width, config.norm_epsilon)
