"""The mixers of Qwen3.5 and 3.6: Gated DeltaNet, which has a state in place of keys and values, and gated attention."""

from dataclasses import dataclass

import numpy as np

from qvl.models.layers.attention import Attention
from qvl.models.layers.block import ForwardContext, Mixer
from qvl.models.layers.config import DecoderConfig
from qvl.models.layers.norm import Norm
from qvl_kernels import (
    MAX_TAPS,
    Activation,
    DeltaHeads,
    Matrix,
    PackedInputs,
    Program,
    apply_gates,
    convolution_bytes,
    convolve,
    delta_rule,
    matmul,
    without_gates,
)


@dataclass(frozen=True)
class GatedDeltaNet(Mixer):
    heads: DeltaHeads
    qkv: Matrix
    convolution: np.ndarray  # [taps, channels]
    alpha: Matrix
    rates: np.ndarray
    beta: Matrix
    head_norm: Norm
    gate: Matrix
    output: Matrix

    @staticmethod
    def load(config: DecoderConfig, block: str, norm: Norm) -> "GatedDeltaNet":
        weights = config.weights
        width = config.width
        taps = config.integer("ssm.conv_kernel", maximum=MAX_TAPS)
        heads = DeltaHeads(*(config.integer(f"ssm.{key}") for key in ("group_count", "time_step_rank", "state_size")))
        count = heads.value_count
        value_width = heads.value_count * heads.size
        if heads.fault:
            raise weights.file.unsupported(heads.fault)
        if not ((rates := weights.floats(f"{block}.ssm_a", count)) <= 0).all():
            raise weights.file.damaged(f"tensor {block}.ssm_a is not -exp(A_log), and would make the state grow")
        return GatedDeltaNet(
            block,
            norm,
            heads,
            weights.matrix(f"{block}.attn_qkv", width, heads.channels),
            weights.floats(f"{block}.ssm_conv1d.weight", heads.channels, taps).T.copy(),
            weights.matrix(f"{block}.ssm_alpha", width, count, bias_name=f"{block}.ssm_dt"),
            rates,
            weights.matrix(f"{block}.ssm_beta", width, count),
            config.norm(f"{block}.ssm_norm", heads.size),
            weights.matrix(f"{block}.attn_gate", width, value_width),
            weights.matrix(f"{block}.ssm_out", value_width, width),
        )

    @property
    def state_bytes(self) -> int:
        return self.heads.state_bytes + convolution_bytes(self.convolution)

    def add_to(self, program: Program, x: np.ndarray, context: ForwardContext) -> None:
        assert context.segments
        normed = PackedInputs(self.norm(program, x))
        qkv, alpha, beta = (matmul(program, normed, matrix) for matrix in (self.qkv, self.alpha, self.beta))
        convolve(program, qkv, self.convolution, context.segments, context.state_offset + self.heads.state_bytes)
        mixed = delta_rule(program, qkv, alpha, beta, self.rates, self.heads, context.segments, context.state_offset)
        del qkv  # so that what follows reuses its memory
        mixed = matmul(program, normed, self.gate, Activation.SILU, multiply_into=self.head_norm(program, mixed))
        matmul(program, mixed, self.output, add_to=x)
        program.show(f"{self.name} DeltaNet", x)


class GatedAttention(Attention):
    """Each head of `q` is followed by a gate for that head's result."""

    q_parts = 2

    def _attend(
        self, program: Program, q: np.ndarray, k: np.ndarray, v: np.ndarray, context: ForwardContext
    ) -> np.ndarray:
        mixed = super()._attend(program, without_gates(program, q, self.heads.size), k, v, context)
        apply_gates(program, mixed, self.heads.size, q)
        return mixed


def hybrid(config: DecoderConfig, block: str, norm: Norm) -> Mixer:
    """Usually every fourth is attention. The tensors tell."""
    if f"{block}.attn_output.weight" in config.weights:
        return GatedAttention.load(config.weights, block, "attn_output", norm, config.heads, config.head_norms(block))
    return GatedDeltaNet.load(config, block, norm)
