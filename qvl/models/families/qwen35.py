"""Qwen3.5 and 3.6. Their decoder is a hybrid of Gated DeltaNet, which is linear attention, and gated attention.

DeltaNet keeps a recurrent state of fixed size in place of a KV cache. The projector is Qwen3-VL's without deepstack.
"""

from dataclasses import dataclass, replace

import numpy as np

from qvl.models.families.qwen3_vl import QWEN3_VL, Qwen3Projector, has_deepstack
from qvl.models.layers.attention import Attention, load_qk_norms
from qvl.models.layers.block import ForwardContext, Mixer
from qvl.models.layers.config import DecoderConfig
from qvl.models.layers.experts import ExpertsWithShared
from qvl.models.layers.norm import Norm, load_norm
from qvl.models.layers.rope import mrope_interleaved
from qvl.models.spec import Architecture
from qvl.models.vision.projector import Family
from qvl.models.weights import WeightLoader
from qvl_kernels import (
    MAX_TAPS,
    DeltaHeads,
    Matrix,
    PackedInputs,
    Program,
    apply_gates,
    convolution_bytes,
    convolve,
    delta_rule,
    matmul,
    matmuls,
    without_gates,
)


@dataclass(frozen=True)
class GatedDeltaNet(Mixer):
    """A recurrent mixer: projections, a causal convolution, the gated delta rule, a gated norm, and the output.

    Its part of a sequence's state is the delta rule's matrices, followed by the convolution's latest inputs.
    """

    heads: DeltaHeads
    qkv: Matrix
    convolution: np.ndarray  # [taps, channels]
    alpha: Matrix  # with `rates`, it sets how much each head's state decays at each token
    rates: np.ndarray  # -exp(A_log), for each value head
    beta: Matrix  # it sets how strongly each token updates the state
    head_norm: Norm
    gate: Matrix
    output: Matrix

    @staticmethod
    def load(weights: WeightLoader, config: DecoderConfig, block: str, norm: Norm) -> "GatedDeltaNet":
        """Load a decoder block's Gated DeltaNet, whose GGUF keys and tensors are mostly named `ssm`."""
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
            load_norm(weights, config, f"{block}.ssm_norm", heads.size),
            weights.matrix(f"{block}.attn_gate", width, value_width),
            weights.matrix(f"{block}.ssm_out", value_width, width),
        )

    @property
    def state_bytes(self) -> int:
        return self.heads.state_bytes + convolution_bytes(self.convolution)

    def add_to(self, program: Program, x: np.ndarray, context: ForwardContext) -> None:
        assert context.segments
        normed = PackedInputs(self.norm(program, x))
        qkv, alpha, beta, gates = matmuls(program, normed, self.qkv, self.alpha, self.beta, self.gate)
        convolve(program, qkv, self.convolution, context.segments, context.state_offset + self.heads.state_bytes)
        mixed = delta_rule(program, qkv, alpha, beta, self.rates, self.heads, context.segments, context.state_offset)
        del qkv, normed  # so that what follows reuses its memory
        matmul(program, self.head_norm(program, mixed, gates), self.output, add_to=x)
        program.show(f"{self.name} DeltaNet", x)


class GatedAttention(Attention):
    """Attention with an output gate. In the Q projection, each head's query is followed by that head's gate."""

    q_parts = 2

    def _attend(
        self, program: Program, q: np.ndarray, k: np.ndarray, v: np.ndarray, context: ForwardContext
    ) -> np.ndarray:
        mixed = super()._attend(program, without_gates(program, q, self.heads.size), k, v, context)
        apply_gates(program, mixed, self.heads.size, q)
        return mixed


def load_hybrid_mixer(weights: WeightLoader, config: DecoderConfig, block: str, norm: Norm) -> Mixer:
    """Load a block's gated attention or its DeltaNet, as its tensors show. Usually every fourth is attention."""
    if f"{block}.attn_output.weight" in weights:
        return GatedAttention.load(
            weights, block, "attn_output", norm, config.heads, load_qk_norms(weights, config, block)
        )
    return GatedDeltaNet.load(weights, config, block, norm)


QWEN35_DECODER = Architecture(
    "qwen35",
    model_types=("qwen3_5_text",),
    mixer=load_hybrid_mixer,
    second_norm="post_attention_norm",
    rope_axes=mrope_interleaved,
)
QWEN35_MOE_DECODER = replace(
    QWEN35_DECODER, name="qwen35moe", model_types=("qwen3_5_moe_text",), feed_forward=ExpertsWithShared.load
)

QWEN35 = Family(
    name="Qwen3.5",
    architectures=(QWEN35_DECODER, QWEN35_MOE_DECODER),
    model_types={"qwen3_5": QWEN35_DECODER, "qwen3_5_moe": QWEN35_MOE_DECODER},
    projector=Qwen3Projector,
    projector_types=QWEN3_VL.projector_types,
    matches=lambda mmproj: not has_deepstack(mmproj),
    media_tokens=QWEN3_VL.media_tokens,
    box_scale="thousandths",
)
