"""Multi-head and grouped-query attention."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from qvl.models.layers.block import ForwardContext, Mixer
from qvl.models.layers.config import DecoderConfig
from qvl.models.layers.norm import Norm, load_norm
from qvl.models.weights import WeightLoader
from qvl_kernels import Heads, Matrix, PackedInputs, Program, attend, matmul, matmuls, rotate


@dataclass(frozen=True)
class Attention(Mixer):
    """Self-attention: Q, K and V projections, optional QK norms, RoPE, attention, and the output projection."""

    q_parts: ClassVar[int] = 1  # how many head-sized vectors the Q projection gives for each head

    heads: Heads
    q: Matrix
    k: Matrix
    v: Matrix
    output: Matrix
    qk_norms: Sequence[Norm]  # the norms of Q and of K, or empty

    @classmethod
    def load(
        cls,
        weights: WeightLoader,
        block: str,
        output_name: str,
        norm: Norm,
        heads: Heads,
        qk_norms: Sequence[Norm] = (),
        inputs: int = 0,
    ) -> Self:
        """Load a block's attention. `inputs` is the width of its input rows, if that is not the hidden size."""
        width = len(norm.weight)
        q_width = heads.count * heads.size
        kv_width = heads.kv_count * heads.size
        heights = cls.q_parts * q_width, kv_width, kv_width
        q, k, v = (
            weights.matrix(f"{block}.attn_{part}", inputs or width, rows)
            for part, rows in zip("qkv", heights, strict=True)
        )
        return cls(block, norm, heads, q, k, v, weights.matrix(f"{block}.{output_name}", q_width, width), qk_norms)

    @property
    def block_bytes(self) -> int:
        return self.heads.block_bytes

    def add_to(self, program: Program, x: np.ndarray, context: ForwardContext) -> None:
        self.add_from(program, PackedInputs(self.norm(program, x)), x, context)

    def add_from(self, program: Program, normed: PackedInputs, x: np.ndarray, context: ForwardContext) -> None:
        """Add the attention over the already normalized rows `normed` to the residual stream `x`."""
        q, k, v = matmuls(program, normed, self.q, self.k, self.v)
        matmul(program, self._attend(program, q, k, v, context), self.output, add_to=x)
        program.show(f"{self.name} attention", x)

    def _attend(
        self, program: Program, q: np.ndarray, k: np.ndarray, v: np.ndarray, context: ForwardContext
    ) -> np.ndarray:
        """Apply the QK norms and RoPE, store K and V in the cache, and return the heads' outputs."""
        if self.qk_norms:
            q, k = (norm(program, rows) for norm, rows in zip(self.qk_norms, (q, k), strict=True))
        if context.rotation:
            rotate(program, q, context.rotation)
            rotate(program, k, context.rotation)
        for rows in (k, v):
            program.show(f"{self.name} keys and values", rows)
        return attend(program, q, k, v, self.heads, context.sequences, context.block_offset)


def load_attention(weights: WeightLoader, config: DecoderConfig, block: str, norm: Norm) -> Attention:
    """Load a decoder block's attention, as in Llama and Qwen2."""
    return Attention.load(weights, block, "attn_output", norm, config.heads)


def load_attention_with_qk_norms(weights: WeightLoader, config: DecoderConfig, block: str, norm: Norm) -> Attention:
    """Load a decoder block's attention that normalizes each head of Q and K, as in Qwen3."""
    return replace(load_attention(weights, config, block, norm), qk_norms=load_qk_norms(weights, config, block))


def load_qk_norms(weights: WeightLoader, config: DecoderConfig, block: str) -> list[Norm]:
    """Load the norms that are applied to each head of Q and of K."""
    return [load_norm(weights, config, f"{block}.attn_{each}_norm", config.heads.size) for each in "qk"]
