"""The transformer block, from which the decoder and the towers are built. A row is a token or a patch."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qvl.models.layers.norm import Norm
from qvl_kernels import (
    AttentionBatch,
    Matrix,
    Program,
    Rotation,
    Segments,
)


class ForwardContext(NamedTuple):
    """What a mixer needs besides its input: RoPE angles, the batch's sequences, and its place in their caches."""

    rotation: Rotation | None  # None in a tower without RoPE
    sequences: AttentionBatch
    segments: Segments | None = None  # for recurrent layers
    block_offset: int = 0  # where this layer's part of a KV block starts, in bytes
    state_offset: int = 0  # where this layer's part of a recurrent state starts, in bytes


@dataclass(frozen=True)
class Sublayer:
    """One pre-norm residual sublayer of a transformer block: `x += f(norm(x))`."""

    name: str  # the prefix of its block's tensor names, such as "blk.0"
    norm: Norm

    @property
    def matrices(self) -> list[Matrix]:
        """The weight matrices among its fields."""
        return [each for each in vars(self).values() if isinstance(each, Matrix)]

    @property
    def bytes_per_token(self) -> int:
        """The bytes of weights that one decode step reads."""
        return sum(each.blocks.nbytes for each in self.matrices)

    @property
    def scratch_width(self) -> int:
        """The most values for each token in any of its intermediate results, for estimates of memory."""
        return max(each.height for each in self.matrices)


class Mixer(Sublayer):
    """The sublayer that mixes information between tokens: attention, or a recurrent layer."""

    @property
    def block_bytes(self) -> int:
        """The bytes that it needs in each block of the KV cache."""
        return 0

    @property
    def state_bytes(self) -> int:
        """The bytes that it needs in each sequence's recurrent state."""
        return 0

    def add_to(self, program: Program, x: np.ndarray, context: ForwardContext) -> None:
        """Record the operations that add this sublayer's output to the residual stream `x`."""
        raise NotImplementedError


class FeedForwardLayer(Sublayer):
    """The sublayer that transforms each token independently: an MLP, or a mixture of experts."""

    def add_to(self, program: Program, x: np.ndarray) -> None:
        """Record the operations that add this sublayer's output to the residual stream `x`."""
        raise NotImplementedError


class TransformerBlock(NamedTuple):
    """One layer of a transformer: a mixer, then a feed-forward layer."""

    mixer: Mixer
    feed_forward: FeedForwardLayer
