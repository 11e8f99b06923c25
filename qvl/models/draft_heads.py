"""Draft heads for speculative decoding: EAGLE-3, and Qwen3.5's multi-token prediction (MTP) block.

A head is one transformer block that drafts tokens from the target model's hidden states, called its features. An input
row is the embedding of token i + 1 followed by the features of token i. It has token i's position, and gives the logits
of token i + 2. Its output features stand in for those of token i + 1, so that the head can draft further.
"""

from collections.abc import Sequence

import numpy as np

from qvl.models.decoder import Decoder
from qvl.models.layers.attention import Attention
from qvl.models.layers.block import ForwardContext, TransformerBlock
from qvl.models.layers.config import DecoderConfig
from qvl.models.layers.mlp import load_swiglu
from qvl.models.layers.norm import Norm, load_norm
from qvl.models.layers.rope import Rope
from qvl.models.passes import CausalTransformer
from qvl.models.weights import WeightLoader
from qvl_kernels import PackedInputs, Program, copy, gather, matmul

TARGET_KEY = "qvl.target_architecture"  # qvl's converter stores this in an EAGLE-3 file


def default_taps(layers: int) -> list[int]:
    """Return the target's layers that an EAGLE-3 head reads if its file lists none: a low, a middle and a high one."""
    return [2, layers // 2, layers - 3]


class SpeculativeHead(CausalTransformer):
    """The base of the draft heads: a one-block transformer over token embeddings and the target's features."""

    width: int
    taps: Sequence[int]  # see `Decoder.taps`
    tokens: np.ndarray  # for each of its logits, the token's id in the target's vocabulary
    embedding_norm: Norm
    feature_norm: Norm
    uses_mrope = True  # whether it uses the target's M-RoPE positions, or else each token's index

    def _concatenate(self, program: Program, embeddings: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Normalize the embeddings and the features, and concatenate them to [tokens, 2 * width]."""
        rows = program.rows(len(embeddings), 2 * self.width)
        copy(program, self.embedding_norm(program, embeddings), to=rows[:, : self.width])
        copy(program, self.feature_norm(program, features), to=rows[:, self.width :])
        return rows

    def compile(self, feature_width: int, sizes: Sequence[int]) -> None:
        """Compile the head's kernels. `feature_width` is the total width of the target's features."""
        self._compile(self.width + feature_width, True, sizes)


class Eagle3(SpeculativeHead):
    """An EAGLE-3 head. It fuses the features of three of the target's layers, and may have a smaller vocabulary."""

    def __init__(self, weights: WeightLoader, target: Decoder) -> None:
        config = DecoderConfig(weights.file, target.heads.key_type, target.heads.value_type)
        file = weights.file
        self.width = config.width
        key = next((key for key in ("eagle3.target_layers", "eagle3.extract_layers") if key in file.metadata), None)
        self.taps = file.array(key)[:4].tolist() if key else default_taps(len(target.blocks))
        if len(self.taps) != 3 or not all(type(each) is int and 0 <= each <= len(target.blocks) for each in self.taps):
            raise weights.misfit(f"it reads the layers {self.taps}, and the model has {len(target.blocks)}")
        self.fc = weights.matrix("fc", 3 * target.width, self.width)
        self.embedding_norm = load_norm(weights, config, "blk.0.attn_norm")
        self.feature_norm = load_norm(weights, config, "blk.0.attn_norm_2")
        self.norm_before_residual = bool(config.integer("norm_before_residual", 0, minimum=0))
        self.attention = Attention.load(
            weights, "blk.0", "attn_output", self.feature_norm, config.heads, inputs=2 * self.width
        )
        self.feed_forward = load_swiglu(weights, config, "blk.0", load_norm(weights, config, "blk.0.ffn_norm"))
        self.output_norm = load_norm(weights, config, "output_norm")

        self.tokens = weights.integers("d2t") if "d2t" in weights else np.arange(target.vocabulary)
        if not 0 <= self.tokens.min() <= self.tokens.max() < target.vocabulary:
            raise weights.misfit(f"it drafts tokens up to {self.tokens.max()}, and the model has {target.vocabulary}")
        # A head as wide as the target uses the target's embeddings and LM head if it has none of its own.
        can_share = self.width == target.width
        self.token_embd = (
            target.token_embd
            if can_share and "token_embd.weight" not in weights
            else weights.embeddings("token_embd", self.width, target.vocabulary)
        )
        self.output = (
            target.output
            if can_share and "output.weight" not in weights and "d2t" not in weights
            else weights.matrix("output", self.width, len(self.tokens))
        )
        self.uses_mrope = "eagle3.rope.dimension_sections" in file.metadata
        rope = Rope.load(weights, config.heads.size, target.architecture.rope_axes if self.uses_mrope else None)
        weights.refuse_unused()
        super().__init__(
            target.compute,
            [TransformerBlock(self.attention, self.feed_forward)],
            config.heads,
            rope,
            rope_adjacent_pairs=True,
        )

    def _layers(
        self,
        program: Program,
        inputs: np.ndarray,
        context: Sequence[ForwardContext],
        logit_rows: np.ndarray,
        with_features: bool,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        embeddings, x = np.split(inputs, [self.width], axis=1)
        if x.shape[1] == self.fc.width:  # these are the target's three features, not the head's own output
            x = matmul(program, x, self.fc)
        joined = PackedInputs(self._concatenate(program, embeddings, x))
        if self.norm_before_residual:
            x = self.feature_norm(program, x)
        self.attention.add_from(program, joined, x, context[0])
        x = gather(program, x, logit_rows)
        self.feed_forward.add_to(program, x)
        return self.output_norm(program, x), x


class MultiTokenPrediction(SpeculativeHead):
    """Qwen3.5's MTP head: one more decoder block, which reads the target's final hidden state."""

    def __init__(self, weights: WeightLoader, target: Decoder) -> None:
        """Load the head. `weights` are those of the target's file, or of a file that holds only this block."""
        config = DecoderConfig(weights.file, target.heads.key_type, target.heads.value_type)
        name = f"blk.{config.draft_layers.start}"
        self.width = target.width
        self.taps = [len(target.blocks)]
        self.tokens = np.arange(target.vocabulary)
        self.embedding_norm = load_norm(weights, config, f"{name}.nextn.enorm")
        self.feature_norm = load_norm(weights, config, f"{name}.nextn.hnorm")
        self.eh_proj = weights.matrix(f"{name}.nextn.eh_proj", 2 * self.width, self.width)
        own_norm = f"{name}.nextn.shared_head_norm"
        self.output_norm = (
            load_norm(weights, config, own_norm) if f"{own_norm}.weight" in weights else target.output_norm
        )
        # The head shares the target's embeddings and LM head, unless the file has its own.
        self.token_embd, self.output = (
            load(own, self.width, target.vocabulary) if f"{own}.weight" in weights else shared
            for load, own, shared in (
                (weights.embeddings, f"{name}.nextn.embed_tokens", target.token_embd),
                (weights.matrix, f"{name}.nextn.shared_head_head", target.output),
            )
        )
        super().__init__(
            target.compute,
            [target.architecture.load_block(weights, config, name)],
            config.heads,
            target.rope,
            rope_adjacent_pairs=False,
        )

    def _layers(
        self,
        program: Program,
        inputs: np.ndarray,
        context: Sequence[ForwardContext],
        logit_rows: np.ndarray,
        with_features: bool,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        [block] = self.blocks
        x = matmul(program, self._concatenate(program, *np.split(inputs, 2, axis=1)), self.eh_proj)
        block.mixer.add_to(program, x, context[0])
        x = gather(program, x, logit_rows)
        block.feed_forward.add_to(program, x)
        x = self.output_norm(program, x)
        return x, x
