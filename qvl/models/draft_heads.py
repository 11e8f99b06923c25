"""Heads of one block that guess a decoder's next tokens from its features: EAGLE-3, and Qwen3.5's MTP block.

A row holds the features of token i, after the embedding of token i + 1. It stands at token i's position, and scores
token i + 2. The features that it gives stand in for those of token i + 1, so that the head can guess further.
"""

from collections.abc import Sequence

import numpy as np

from qvl.models.decoder import Decoder
from qvl.models.families import swiglu
from qvl.models.layers.attention import Attention
from qvl.models.layers.block import Block, Surroundings
from qvl.models.layers.config import Blueprint
from qvl.models.layers.norm import Norm
from qvl.models.layers.rope import Rope
from qvl.models.passes import CausalTransformer, Outputs
from qvl_kernels import Matrix, Program, Shared, copy, gather, look_up, matmul

TARGET_KEY = "qvl.target_architecture"  # our converter's note, in an EAGLE-3 file


def usual_taps(layers: int) -> list[int]:
    return [2, layers // 2, layers - 3]


class Head(CausalTransformer):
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


class Eagle3(Head):
    def __init__(self, plan: Blueprint, target: Decoder) -> None:
        weights, file, self.width = plan.weights, plan.weights.file, plan.width
        key = next((key for key in ("eagle3.target_layers", "eagle3.extract_layers") if key in file.metadata), None)
        self.taps = file.array(key)[:4].tolist() if key else usual_taps(len(target.blocks))
        if len(self.taps) != 3 or not all(type(each) is int and 0 <= each <= len(target.blocks) for each in self.taps):
            raise weights.misfit(f"it reads the layers {self.taps}, and the model has {len(target.blocks)}")
        self.fc = weights.matrix("fc", 3 * target.width, self.width)
        self.embedding_norm, self.feature_norm = plan.norm("blk.0.attn_norm"), plan.norm("blk.0.attn_norm_2")
        self.norm_before_residual = bool(plan.integer("norm_before_residual", 0, least=0))
        attention = Attention.load(
            weights, "blk.0", "attn_output", self.feature_norm, plan.heads, inputs=2 * self.width
        )
        self.attention, self.feed_forward = attention, swiglu(plan, "blk.0", plan.norm("blk.0.ffn_norm"))
        self.output_norm = plan.norm("output_norm")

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
        rope = Rope.load(weights, plan.heads.size, target.family.rope_axes if self.in_grids else None)
        weights.refuse_unused()
        super().__init__(target.compute, [Block(attention, self.feed_forward)], plan.heads, rope, neighbour_pairs=True)

    def _layers(
        self, program: Program, inputs: np.ndarray, around: Sequence[Surroundings], wanted: np.ndarray, tapped: bool
    ) -> Outputs:
        embeddings, x = np.split(inputs, [self.width], axis=1)
        if x.shape[1] == self.fc.width:  # the target's three features, and not its own one
            x = matmul(program, x, self.fc)
        joined = Shared(self._joined(program, embeddings, x))
        if self.norm_before_residual:
            x = self.feature_norm(program, x)
        self.attention.add_from(program, joined, x, around[0])
        x = gather(program, x, wanted)
        self.feed_forward.add_to(program, x)
        return Outputs(matmul(program, self.output_norm(program, x), self.output), x)


class MultiTokenPrediction(Head):
    def __init__(self, plan: Blueprint, target: Decoder) -> None:
        """`plan` is of the target's file, or of one that holds only this block."""
        weights, name = plan.weights, f"blk.{plan.draft_layers.start}"
        self.width, self.taps, self.tokens = target.width, [len(target.blocks)], np.arange(target.vocabulary)
        self.embedding_norm, self.feature_norm = plan.norm(f"{name}.nextn.enorm"), plan.norm(f"{name}.nextn.hnorm")
        self.eh_proj = weights.matrix(f"{name}.nextn.eh_proj", 2 * self.width, self.width)
        own_norm = f"{name}.nextn.shared_head_norm"
        self.output_norm = plan.norm(own_norm) if f"{own_norm}.weight" in weights else target.output_norm
        self.token_embd, self.output = (
            load(own, self.width, target.vocabulary) if f"{own}.weight" in weights else shared
            for load, own, shared in (
                (weights.embeddings, f"{name}.nextn.embed_tokens", target.token_embd),
                (weights.matrix, f"{name}.nextn.shared_head_head", target.output),
            )
        )
        super().__init__(
            target.compute, [target.family.block(plan, name)], plan.heads, target.rope, neighbour_pairs=False
        )

    def _layers(
        self, program: Program, inputs: np.ndarray, around: Sequence[Surroundings], wanted: np.ndarray, tapped: bool
    ) -> Outputs:
        [block] = self.blocks
        x = matmul(program, self._joined(program, *np.split(inputs, 2, axis=1)), self.eh_proj)
        block.mixer.add_to(program, x, around[0])
        x = gather(program, x, wanted)
        block.feed_forward.add_to(program, x)
        x = self.output_norm(program, x)
        return Outputs(matmul(program, x, self.output), x)
