"""Heads of one block that guess a decoder's next tokens from its features: EAGLE-3, and Qwen3.5's MTP block.

A row holds the features of token i, after the embedding of token i + 1. It stands at token i's position, and scores
token i + 2. The features that it gives stand in for those of token i + 1, so that the head can guess further.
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
from qvl.models.passes import CausalTransformer, Outputs
from qvl.models.weights import WeightLoader
from qvl_kernels import Matrix, PackedInputs, Program, copy, gather, look_up, matmul

TARGET_KEY = "qvl.target_architecture"  # our converter's note, in an EAGLE-3 file


def default_taps(layers: int) -> list[int]:
    return [2, layers // 2, layers - 3]


class SpeculativeHead(CausalTransformer):
    width: int
    taps: Sequence[int]  # see `Decoder.taps`
    token_embd: Matrix
    output: Matrix
    tokens: np.ndarray  # for each of its logits, the target's token
    embedding_norm: Norm
    feature_norm: Norm
    in_grids = True  # whether it takes the target's positions, or counts tokens

    def embed(self, tokens: np.ndarray) -> np.ndarray:
        embeddings = look_up(program := Program(self.compute), self.token_embd, tokens)
        program.run()
        return embeddings

    def _joined(self, program: Program, embeddings: np.ndarray, features: np.ndarray) -> np.ndarray:
        rows = program.rows(len(embeddings), 2 * self.width)
        copy(program, self.embedding_norm(program, embeddings), to=rows[:, : self.width])
        copy(program, self.feature_norm(program, features), to=rows[:, self.width :])
        return rows

    def compile(self, feature_width: int) -> None:
        self.embed(np.zeros(1, np.int64))
        self._compile(self.width + feature_width, tapped=True)


class Eagle3(SpeculativeHead):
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
        attention = Attention.load(
            weights, "blk.0", "attn_output", self.feature_norm, config.heads, inputs=2 * self.width
        )
        self.attention = attention
        self.feed_forward = load_swiglu(weights, config, "blk.0", load_norm(weights, config, "blk.0.ffn_norm"))
        self.output_norm = load_norm(weights, config, "output_norm")

        self.tokens = weights.integers("d2t") if "d2t" in weights else np.arange(target.vocabulary)
        if not 0 <= self.tokens.min() <= self.tokens.max() < target.vocabulary:
            raise weights.misfit(f"it guesses tokens up to {self.tokens.max()}, and the model has {target.vocabulary}")
        borrows = self.width == target.width  # what it lacks
        self.token_embd = (
            target.token_embd
            if borrows and "token_embd.weight" not in weights
            else weights.embeddings("token_embd", self.width, target.vocabulary)
        )
        self.output = (
            target.output
            if borrows and "output.weight" not in weights and "d2t" not in weights
            else weights.matrix("output", self.width, len(self.tokens))
        )
        self.in_grids = "eagle3.rope.dimension_sections" in file.metadata
        rope = Rope.load(weights, config.heads.size, target.architecture.rope_axes if self.in_grids else None)
        weights.refuse_unused()
        super().__init__(
            target.compute,
            [TransformerBlock(attention, self.feed_forward)],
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
        tapped: bool,
    ) -> Outputs:
        embeddings, x = np.split(inputs, [self.width], axis=1)
        if x.shape[1] == self.fc.width:  # the target's three features, and not its own one
            x = matmul(program, x, self.fc)
        joined = PackedInputs(self._joined(program, embeddings, x))
        if self.norm_before_residual:
            x = self.feature_norm(program, x)
        self.attention.add_from(program, joined, x, context[0])
        x = gather(program, x, logit_rows)
        self.feed_forward.add_to(program, x)
        return Outputs(matmul(program, self.output_norm(program, x), self.output), x)


class MultiTokenPrediction(SpeculativeHead):
    def __init__(self, weights: WeightLoader, target: Decoder) -> None:
        """`weights` are of the target's file, or of one that holds only this block."""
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
        tapped: bool,
    ) -> Outputs:
        [block] = self.blocks
        x = matmul(program, self._joined(program, *np.split(inputs, 2, axis=1)), self.eh_proj)
        block.mixer.add_to(program, x, context[0])
        x = gather(program, x, logit_rows)
        block.feed_forward.add_to(program, x)
        x = self.output_norm(program, x)
        return Outputs(matmul(program, x, self.output), x)
