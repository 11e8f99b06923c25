"""A mixture of experts (MoE): many small feed-forward layers, of which a router picks a few for each token."""

from dataclasses import dataclass

import numpy as np

from qvl.models.layers.block import FeedForwardLayer
from qvl.models.layers.config import DecoderConfig
from qvl.models.layers.mlp import Mlp
from qvl.models.layers.norm import Norm
from qvl.models.weights import WeightLoader
from qvl_kernels import (
    MAX_EXPERTS,
    Activation,
    Matrix,
    PackedInputs,
    Program,
    add_weighted,
    gated_matmul,
    matmul,
    route,
)


@dataclass(frozen=True)
class Experts(FeedForwardLayer):
    """A sparse MoE layer. Each token gets the weighted sum of the outputs of its top-k SwiGLU experts."""

    router: Matrix
    used: int  # the experts for each token: the k of top-k
    # These three are stacks, with a matrix for each expert.
    gate: Matrix
    up: Matrix
    down: Matrix

    @staticmethod
    def load(weights: WeightLoader, config: DecoderConfig, block: str, norm: Norm) -> "Experts":
        """Load a decoder block's router and experts."""
        width = config.width
        count = config.integer("expert_count", maximum=MAX_EXPERTS)
        hidden = weights.shape(f"{block}.ffn_down_exps.weight", rank=3)[2]
        gate, up = (weights.stack(f"{block}.ffn_{name}_exps", count, width, hidden) for name in ("gate", "up"))
        router = weights.matrix(f"{block}.ffn_gate_inp", width, count)
        used = config.integer("expert_used_count", maximum=count)
        down = weights.stack(f"{block}.ffn_down_exps", count, hidden, width)
        return Experts(block, norm, router, used, gate, up, down)

    @property
    def bytes_per_token(self) -> int:
        expert_bytes = sum(stack.blocks[: self.used].nbytes for stack in (self.gate, self.up, self.down))
        return self.router.blocks.nbytes + expert_bytes

    @property
    def scratch_width(self) -> int:
        return self.used * (self.up.height + self.down.height)

    def add_to(self, program: Program, x: np.ndarray) -> None:
        if len(x):
            self._add(program, PackedInputs(self.norm(program, x)), x)
        program.show(f"{self.name} feed-forward", x)

    def _add(self, program: Program, normed: PackedInputs, x: np.ndarray) -> None:
        """Route the normalized rows, run their experts, and add the weighted outputs to `x`."""
        scores = matmul(program, normed, self.router)
        program.show(f"{self.name} router", scores)
        routes = route(program, scores, self.used)
        # There is a row for each pair of a token and one of its experts, sorted by expert.
        routed = PackedInputs(normed.x, routes.groups)
        hidden = gated_matmul(program, routed, self.gate, self.up, Activation.SILU)
        del routed  # so that the outputs may reuse its memory
        program.show(f"{self.name} hidden", hidden)
        outputs = matmul(program, PackedInputs(hidden, routes.groups.in_order()), self.down)
        add_weighted(program, outputs, routes.shares, to=x, places=routes.places)


@dataclass(frozen=True)
class ExpertsWithShared(Experts):
    """An MoE layer with one more expert, which every token uses. A sigmoid gate scales its output."""

    shared: Mlp
    shared_gate: Matrix

    @staticmethod
    def load(weights: WeightLoader, config: DecoderConfig, block: str, norm: Norm) -> "ExpertsWithShared":
        """Load a decoder block's router, routed experts and shared expert."""
        return ExpertsWithShared(
            **vars(Experts.load(weights, config, block, norm)),
            shared=Mlp.load(weights, block, norm, Activation.SILU, ("gate_shexp", "up_shexp", "down_shexp")),
            shared_gate=Matrix.from_floats(weights.squeezed(f"{block}.ffn_gate_inp_shexp.weight", config.width)[None]),
        )

    @property
    def bytes_per_token(self) -> int:
        return super().bytes_per_token + self.shared.bytes_per_token

    @property
    def scratch_width(self) -> int:
        return max(super().scratch_width, self.shared.scratch_width)

    def _add(self, program: Program, normed: PackedInputs, x: np.ndarray) -> None:
        super()._add(program, normed, x)
        output = matmul(program, self.shared.hidden(program, normed), self.shared.down)
        add_weighted(program, output, matmul(program, normed, self.shared_gate, Activation.SIGMOID), to=x)
