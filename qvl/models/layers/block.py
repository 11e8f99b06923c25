"""The transformer block that the decoder and the vision tower are both made of. Rows are tokens or patches."""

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
    """Where each row stands, which others it may attend to, and where this layer's part of a cache lies."""

    rotation: Rotation | None
    sequences: AttentionBatch
    segments: Segments | None = None
    block_offset: int = 0
    state_offset: int = 0


@dataclass(frozen=True)
class Sublayer:
    """Of a block. It norms the rows, and adds what it makes of them."""

    name: str
    norm: Norm

    @property
    def matrices(self) -> list[Matrix]:
        return [each for each in vars(self).values() if isinstance(each, Matrix)]

    @property
    def bytes_per_token(self) -> int:
        """The weights that one step of decoding reads."""
        return sum(each.blocks.nbytes for each in self.matrices)

    @property
    def scratch_width(self) -> int:
        """Of the widest rows that it makes, for each token."""
        return max(each.height for each in self.matrices)


class Mixer(Sublayer):
    """The half in which tokens meet. It says what it needs of each sequence's cache."""

    @property
    def block_bytes(self) -> int:
        return 0

    @property
    def state_bytes(self) -> int:
        return 0

    def add_to(self, program: Program, x: np.ndarray, context: ForwardContext) -> None:
        raise NotImplementedError


class FeedForwardLayer(Sublayer):
    """The half that takes each token by itself."""

    def add_to(self, program: Program, x: np.ndarray) -> None:
        raise NotImplementedError


class TransformerBlock(NamedTuple):
    mixer: Mixer
    feed_forward: FeedForwardLayer
