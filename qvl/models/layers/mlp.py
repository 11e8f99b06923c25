"""The dense feed-forward layer: an MLP, with or without a gate."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qvl.models.layers.block import FeedForwardLayer
from qvl.models.layers.config import DecoderConfig
from qvl.models.layers.norm import Norm
from qvl.models.weights import WeightLoader
from qvl_kernels import Activation, Matrix, PackedInputs, Program, ceil_div, gated_matmul, matmul

FEED_FORWARD_ROWS = 1536  # the most rows computed at a time, which bounds the memory of the wide hidden layer


@dataclass(frozen=True)
class Mlp(FeedForwardLayer):
    """An MLP: `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` if it has no gate."""

    gate: Matrix | None
    up: Matrix
    down: Matrix
    activation: Activation

    @staticmethod
    def load(
        weights: WeightLoader,
        block: str,
        norm: Norm,
        activation: Activation,
        names: Sequence[str] = ("gate", "up", "down"),
        gated: bool = True,
    ) -> "Mlp":
        """Load a block's MLP. `gated` requires a gate; otherwise it has one only if the file does."""
        gate, up, down = (f"{block}.ffn_{name}" for name in names)
        width = len(norm.weight)
        hidden = weights.shape(f"{up}.weight")[0]
        return Mlp(
            block,
            norm,
            weights.matrix(gate, width, hidden) if gated or f"{gate}.weight" in weights else None,
            weights.matrix(up, width, hidden),
            weights.matrix(down, hidden, width),
            activation,
        )

    def hidden(self, program: Program, normed: PackedInputs) -> np.ndarray:
        """Return the hidden activations, which are the input of the down projection."""
        if self.gate is None:
            return matmul(program, normed, self.up, self.activation)
        return gated_matmul(program, normed, self.gate, self.up, self.activation)

    def add_to(self, program: Program, x: np.ndarray) -> None:
        for rows in np.array_split(x, max(1, ceil_div(len(x), FEED_FORWARD_ROWS))):
            hidden = self.hidden(program, PackedInputs(self.norm(program, rows)))
            program.show(f"{self.name} hidden", hidden)
            matmul(program, hidden, self.down, add_to=rows)
            del hidden  # so that the next rows reuse its memory
        program.show(f"{self.name} feed-forward", x)


def load_swiglu(weights: WeightLoader, config: DecoderConfig, block: str, norm: Norm) -> Mlp:
    """Load a decoder block's SwiGLU layer: `down(silu(gate(x)) * up(x))`."""
    mlp = Mlp.load(weights, block, norm, Activation.SILU)
    if (stated := config.integer("feed_forward_length", mlp.up.height)) != mlp.up.height:
        fault = f"tensor {block}.ffn_up.weight has {mlp.up.height} rows, and its metadata says {stated}"
        raise weights.file.unsupported(fault)
    return mlp
