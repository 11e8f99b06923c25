"""The forward pass over a ragged batch. Prefill, decode, continuous batching and draft verification all use it.

A pass is recorded as a program once for each shape of batch, much as a CUDA graph is. Running it again only refills its
inputs. A decode step's shape is only its number of tokens, of whichever sequences, padded to one of `STEP_SIZES`.
"""

import bisect
import functools
import time
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qvl.models.cache.kv import KvCache
from qvl.models.cache.recurrent import HybridCache
from qvl.models.layers.block import ForwardContext, TransformerBlock
from qvl.models.layers.rope import Rope
from qvl_kernels import (
    GEMV_TOKENS,
    AttentionBatch,
    Compute,
    Heads,
    Matrix,
    Program,
    Rotation,
    Segments,
    flag_not_finite,
    look_up,
    matmul,
)

# The tokens in a decode step, after padding: the sizes that fill the kernels' batches and tiles.
STEP_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 18, 24, 36, 48, 60, 72)
MAX_STEP_SEQUENCES = GEMV_TOKENS  # a larger batch takes the faster GEMM of prefill, which rounds differently
# The most tokens, in total, of the recorded passes that are kept: a step of each size, and a few short prefills.
MAX_KEPT_TOKENS = sum(STEP_SIZES) + 4 * GEMV_TOKENS
# The tokens in passes that use the kernels of every answer, and in those that use all: also of batches and drafts.
USUAL_SIZES = (1, 96)
ALL_SIZES = (1, 2, 3, 4, 6, 8, 36, 96)


def step_size(tokens: int) -> int:
    """Return the one of `STEP_SIZES` to which a decode step of this many tokens is padded."""
    return STEP_SIZES[bisect.bisect_left(STEP_SIZES, tokens)]


class Feed(NamedTuple):
    """One sequence's part of a batch: its cache and its new tokens."""

    cache: KvCache
    # [tokens, width], and in further columns any deepstack features of a picture, or a draft head's input features.
    embeddings: np.ndarray
    positions: np.ndarray  # [3, tokens]: time, row and column, for M-RoPE
    logit_rows: int = 1  # how many of the last tokens need logits
    checkpoint_hints: Sequence[int] = ()  # see `KvCache`
    # Whether the tokens after the first are draft tokens. They can be rolled back, and each token is computed as it
    # would be if it were decoded alone.
    speculative: bool = False


class PassShape(NamedTuple):
    """Everything about a batch that a recorded pass depends on. Batches of the same shape reuse one pass."""

    lengths: tuple[int, ...]  # each sequence's new tokens
    logit_rows: tuple[int, ...]
    pasts: tuple[int, ...]  # the tokens already cached, rounded down so that the shape seldom changes
    columns: int  # of the feeds' embeddings
    with_features: bool
    is_step: bool = False  # whether it stands for all decode steps with up to this many tokens


class Outputs(NamedTuple):
    """The results of a forward pass. If they `are_shared`, a caller copies what it keeps."""

    logits: np.ndarray
    features: np.ndarray | None  # the hidden states that a draft head takes
    final_states: np.ndarray  # the LM head's input, for each row of logits
    not_finite: np.ndarray  # a few flags for each row of logits

    @property
    def are_shared(self) -> bool:
        """Whether a later pass may overwrite them. One with more rows than a step is never run again."""
        return len(self.logits) <= STEP_SIZES[-1]


class _Pass(NamedTuple):
    """A recorded forward pass, with the buffers that are refilled before each run and read after it."""

    program: Program
    embeddings: np.ndarray
    context: ForwardContext
    outputs: Outputs


class CausalTransformer:
    """The base of the decoder and the draft heads. It records and runs the passes that `_layers` defines."""

    token_embd: Matrix
    output: Matrix  # the LM head
    # LoRA's update to the embeddings: a table to look tokens up in, and a matrix to multiply those rows by.
    embedding_update: tuple[Matrix, Matrix] | None = None

    def __init__(
        self, compute: Compute, blocks: Sequence[TransformerBlock], heads: Heads, rope: Rope, rope_adjacent_pairs: bool
    ) -> None:
        self.compute = compute
        self.blocks = blocks
        self.heads = heads
        self.rope = rope
        self._rope_adjacent_pairs = rope_adjacent_pairs
        # Each layer's byte offsets in a KV block and in a recurrent state. The last entry has the sizes of the two.
        needs = [(block.mixer.block_bytes, block.mixer.state_bytes) for block in blocks]
        self._offsets: list[list[int]] = np.cumsum([(0, 0), *needs], axis=0).tolist()
        self._passes: dict[PassShape, _Pass] = {}  # least recently used first
        self._lookups: dict[int, tuple[Program, np.ndarray, np.ndarray]] = {}  # see `embed`
        # Each token of a mixture of experts has weights of its own to read, so there padding would not be cheap.
        self._pads_steps = not any(matrix.count > 1 for block in blocks for matrix in block.feed_forward.matrices)
        self.recording_seconds = 0.0  # the part of the latest pass that went into recording it and loading its kernels

    def _layers(
        self,
        program: Program,
        inputs: np.ndarray,
        context: Sequence[ForwardContext],
        logit_rows: np.ndarray,
        with_features: bool,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Record the model's layers into `program`, and return the LM head's input and the features.

        `context` has an entry for each block. `logit_rows` holds the indices of the rows that need logits. Features may
        be left out unless `with_features` is set.
        """
        raise NotImplementedError

    def embed(self, tokens: Sequence[int] | np.ndarray) -> np.ndarray:
        """Return the tokens' embeddings, [tokens, width]. The programs for a decode step's few are kept."""
        count = len(tokens)
        if count and not 0 <= min(tokens) <= max(tokens) < self.token_embd.height:
            raise ValueError("a token lies outside the vocabulary")
        size = step_size(count) if count <= STEP_SIZES[-1] else count
        kept = self._lookups.pop(size, None)  # so that no two threads share it
        program, numbers, embeddings = kept or self._record_lookup(size)
        numbers[:count] = tokens
        program.run()
        if size not in STEP_SIZES:
            return embeddings
        own = embeddings[:count].copy()
        self._lookups[size] = program, numbers, embeddings
        return own

    def _record_lookup(self, size: int) -> tuple[Program, np.ndarray, np.ndarray]:
        program = Program(replace(self.compute, stepwise=size in STEP_SIZES))
        numbers = np.zeros(size, np.int64)
        embeddings = look_up(program, self.token_embd, numbers)
        if self.embedding_update:
            down, up = self.embedding_update
            matmul(program, look_up(program, down, numbers), up, add_to=embeddings)
        return program, numbers, embeddings

    @functools.cached_property
    def _step_logits(self) -> np.ndarray:
        """The memory for the logits, which all decode steps share. It is most of what a pass takes."""
        return Program(self.compute).input(STEP_SIZES[-1], self.output.height)

    def _shape_of(self, feeds: Sequence[Feed], with_features: bool) -> PassShape:
        lengths = tuple(len(feed.embeddings) for feed in feeds)
        logit_rows = tuple(feed.logit_rows for feed in feeds)
        columns = feeds[0].embeddings.shape[1]
        tokens = sum(lengths)
        decodes = logit_rows == lengths and all(feed.speculative or feed.logit_rows == 1 for feed in feeds)
        if decodes and len(feeds) <= MAX_STEP_SEQUENCES and tokens <= STEP_SIZES[-1]:
            size = step_size(tokens) if self._pads_steps else tokens
            return PassShape((size,), (size,), (0,), columns, with_features, is_step=True)
        pasts = tuple(feed.cache.length // 1024 * 1024 for feed in feeds)
        return PassShape(lengths, logit_rows, pasts, columns, with_features)

    def _record(self, shape: PassShape) -> _Pass:
        """Record a forward pass for batches of this shape."""
        tokens = sum(shape.lengths)
        compute = self.compute if shape.is_step or tokens <= GEMV_TOKENS else self.compute.for_many_tokens()
        program = Program(replace(compute, stepwise=shape.is_step))
        embeddings = program.input(tokens, shape.columns)
        rotation = Rotation(program.input(tokens, 2 * len(self.rope.axes)), self.heads.size, self._rope_adjacent_pairs)
        rotation.table[:] = 0  # for any rows of padding
        sequences = AttentionBatch(shape.lengths, self.heads, causal=True, pasts=shape.pasts, stepwise=shape.is_step)
        segments = Segments(shape.lengths, shape.is_step)
        context = [ForwardContext(rotation, sequences, segments, *offsets) for offsets in self._offsets[:-1]]
        ends = np.cumsum(shape.lengths)
        rows = np.concatenate([np.arange(end - count, end) for end, count in zip(ends, shape.logit_rows, strict=True)])
        states, features = self._layers(program, embeddings, context, rows, shape.with_features)
        logits = matmul(program, states, self.output, write_to=self._step_logits[:tokens] if shape.is_step else None)
        program.show("logits", logits)
        outputs = Outputs(logits, features, states, flag_not_finite(program, logits))
        return _Pass(program, embeddings, context[0], outputs)

    def forward(self, feeds: Sequence[Feed], with_features: bool = False) -> Generator[float, None, Outputs]:
        """Run one forward pass, which extends each feed's cache.

        This generator yields the fraction done. If it is abandoned midway, the caches stay as they were, except for a
        recurrent state that was being updated in place.
        """
        shape = self._shape_of(feeds, with_features)
        # The pass is taken out of the dict while it runs, so that no two requests share it.
        began = time.perf_counter()
        recorded = kept = self._passes.pop(shape, None)
        if not recorded:
            recorded = self._record(shape)
            recorded.program.compile()
        self.recording_seconds = 0.0 if kept else time.perf_counter() - began
        rotation, sequences, segments = recorded.context[:3]
        assert rotation and segments
        lengths = [len(feed.embeddings) for feed in feeds]
        tokens = sum(lengths)
        np.concatenate([feed.embeddings for feed in feeds], out=recorded.embeddings[:tokens])
        recorded.embeddings[tokens:] = 0
        rotation.table[:tokens] = self.rope.table(np.concatenate([feed.positions for feed in feeds], axis=1))
        stops = [feed.cache.prepare(len(feed.embeddings), feed.checkpoint_hints, feed.speculative) for feed in feeds]
        segments.place(stops, lengths)
        sequences.place([feed.cache.length for feed in feeds], [feed.cache.addresses for feed in feeds], lengths)
        for feed in feeds:
            feed.cache.begin()
        if shape.is_step:  # it must not pause, or another step could overwrite the logits that they share
            recorded.program.run()
        else:
            yield from recorded.program.steps()
        for feed in feeds:
            feed.cache.advance(len(feed.embeddings))
        segments.release()
        self.release_scratch()
        if recorded.outputs.are_shared:
            self._passes[shape] = recorded
        if not shape.is_step:
            return recorded.outputs
        logits, features, states, not_finite = recorded.outputs
        return Outputs(
            logits[:tokens], None if features is None else features[:tokens], states[:tokens], not_finite[:tokens]
        )

    def new_cache(self) -> KvCache:
        """Return an empty cache for one sequence."""
        block_bytes, state_bytes = self._offsets[-1]
        return HybridCache(block_bytes, state_bytes) if state_bytes else KvCache(block_bytes)

    def release_scratch(self) -> None:
        """Free the recorded passes and their scratch memory, except for the most recently used small ones.

        Those are decode steps, and the few tokens that a draft model catches up on.
        """
        kept = 0
        # The dict is changed in place. Replacing it with a copy could bring back a pass that another thread has taken.
        for shape in reversed(list(self._passes)):
            tokens = sum(shape.lengths)
            is_small = shape.is_step or (tokens <= GEMV_TOKENS and sum(shape.logit_rows) <= 1)
            kept += max(tokens, 4) * is_small
            if not is_small or kept > MAX_KEPT_TOKENS:
                self._passes.pop(shape, None)

    def _compile(self, columns: int, with_features: bool, sizes: Sequence[int]) -> None:
        """Compile the kernels for passes with these numbers of tokens, whose inputs have this many columns."""
        for tokens in sizes:
            is_step = tokens in STEP_SIZES
            shape = PassShape((tokens,), (tokens if is_step else 1,), (0,), columns, with_features, is_step)
            self._record_lookup(tokens)[0].compile()
            self._record(shape).program.compile()
