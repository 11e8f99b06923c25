"""The transformer block that the decoder and the vision tower are both made of. Rows are tokens or patches."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Self

import numpy as np

from qvl.models.weights import Weights
from qvl_kernels import (
    Activation,
    Heads,
    Legs,
    Matrix,
    Program,
    Rotation,
    Sequences,
    Shared,
    attend,
    ceil_div,
    matmul,
    normalize,
    rotate,
)

FEED_FORWARD_ROWS = 1536  # at a time: bounds the memory of the wide hidden layer


@dataclass(frozen=True)
class Norm:
    """LayerNorm where the file has a bias, else RMSNorm. Wider rows are normed in runs of its width, such as heads."""

    weight: np.ndarray
    bias: np.ndarray | None
    epsilon: float

    @staticmethod
    def load(weights: Weights, name: str, width: int, epsilon: float) -> "Norm":
        weight = weights.floats(f"{name}.weight", width)
        if weights.file.has_weights and not weight.any():  # downloaders reserve a file's whole size first
            raise weights.file.damaged(f"tensor {name}.weight is all zeros, as in a download that has not finished")
        return Norm(weight, weights.optional_floats(f"{name}.bias", width), epsilon)

    def __call__(self, program: Program, x: np.ndarray) -> np.ndarray:
        return normalize(program, x, self.weight, self.bias, self.epsilon)


class Surroundings(NamedTuple):
    """Where each row stands, which others it may attend to, and where this layer's part of a cache lies."""

    rotation: Rotation | None
    sequences: Sequences
    legs: Legs | None = None
    block_offset: int = 0
    state_offset: int = 0


@dataclass(frozen=True)
class Half:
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


class Mixer(Half):
    """The half in which tokens meet. It says what it needs of each sequence's cache."""

    @property
    def block_bytes(self) -> int:
        return 0

    @property
    def state_bytes(self) -> int:
        return 0

    def add_to(self, program: Program, x: np.ndarray, around: Surroundings) -> None:
        raise NotImplementedError


class Tokenwise(Half):
    """The half that takes each token by itself."""

    def add_to(self, program: Program, x: np.ndarray) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Attention(Mixer):
    q_parts: ClassVar[int] = 1  # for each head

    heads: Heads
    q: Matrix
    k: Matrix
    v: Matrix
    output: Matrix
    qk_norms: Sequence[Norm]  # two, or none

    @classmethod
    def load(
        cls,
        weights: Weights,
        block: str,
        output_name: str,
        norm: Norm,
        heads: Heads,
        qk_norms: Sequence[Norm] = (),
        inputs: int = 0,
    ) -> Self:
        """`inputs` is the width that it reads, if that is not the one that it writes."""
        width, q_width, kv_width = len(norm.weight), heads.count * heads.size, heads.kv_count * heads.size
        heights = cls.q_parts * q_width, kv_width, kv_width
        q, k, v = (
            weights.matrix(f"{block}.attn_{x}", inputs or width, rows) for x, rows in zip("qkv", heights, strict=True)
        )
        return cls(block, norm, heads, q, k, v, weights.matrix(f"{block}.{output_name}", q_width, width), qk_norms)

    @property
    def block_bytes(self) -> int:
        return self.heads.block_bytes

    def add_to(self, program: Program, x: np.ndarray, around: Surroundings) -> None:
        self.add_from(program, Shared(self.norm(program, x)), x, around)

    def add_from(self, program: Program, normed: Shared, x: np.ndarray, around: Surroundings) -> None:
        q, k, v = (matmul(program, normed, matrix) for matrix in (self.q, self.k, self.v))
        matmul(program, self._attend(program, q, k, v, around), self.output, add_to=x)
        program.show(f"{self.name} attention", x)

    def _attend(
        self, program: Program, q: np.ndarray, k: np.ndarray, v: np.ndarray, around: Surroundings
    ) -> np.ndarray:
        if self.qk_norms:
            q, k = (norm(program, rows) for norm, rows in zip(self.qk_norms, (q, k), strict=True))
        if around.rotation:
            rotate(program, q, around.rotation)
            rotate(program, k, around.rotation)
        for rows in (k, v):
            program.show(f"{self.name} keys and values", rows)
        return attend(program, q, k, v, self.heads, around.sequences, around.block_offset)


@dataclass(frozen=True)
class FeedForward(Tokenwise):
    gate: Matrix | None
    up: Matrix
    down: Matrix
    activation: Activation

    @staticmethod
    def load(
        weights: Weights,
        block: str,
        norm: Norm,
        activation: Activation,
        names: Sequence[str] = ("gate", "up", "down"),
        gated: bool = True,
    ) -> "FeedForward":
        """Unless it is known to be `gated`, the file tells."""
        gate, up, down = (f"{block}.ffn_{name}" for name in names)
        width, hidden = len(norm.weight), weights.shape(f"{up}.weight")[0]
        return FeedForward(
            block,
            norm,
            weights.matrix(gate, width, hidden) if gated or f"{gate}.weight" in weights else None,
            weights.matrix(up, width, hidden),
            weights.matrix(down, hidden, width),
            activation,
        )

    def hidden(self, program: Program, normed: Shared) -> np.ndarray:
        if self.gate is None:
            return matmul(program, normed, self.up, self.activation)
        return matmul(program, normed, self.up, multiply_into=matmul(program, normed, self.gate, self.activation))

    def add_to(self, program: Program, x: np.ndarray) -> None:
        for rows in np.array_split(x, max(1, ceil_div(len(x), FEED_FORWARD_ROWS))):
            hidden = self.hidden(program, Shared(self.norm(program, rows)))
            program.show(f"{self.name} hidden", hidden)
            matmul(program, hidden, self.down, add_to=rows)
            del hidden  # so that the next rows reuse its memory
        program.show(f"{self.name} feed-forward", x)


class Block(NamedTuple):
    mixer: Mixer
    feed_forward: Tokenwise
