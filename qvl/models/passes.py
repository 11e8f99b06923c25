"""The forward pass over a ragged batch. Prefill, decode, continuous batching and draft verification all use it.

A pass is recorded as a program once for each shape of batch, much as a CUDA graph is. Running it again only refills its
inputs.
"""

import math
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qvl.models.cache.kv import KvCache
from qvl.models.cache.recurrent import HybridCache
from qvl.models.layers.block import ForwardContext, TransformerBlock
from qvl.models.layers.rope import Rope
from qvl_kernels import GEMV_TOKENS, AttentionBatch, Compute, Heads, Program, Rotation, Segments

MAX_KEPT_TOKENS = 96  # the most tokens, in total, of the recorded passes that are kept for reuse
# The tokens in passes that use the kernels of every answer, and in those that use all: also of batches and drafts.
USUAL_SIZES = (1, 64)
ALL_SIZES = (1, 2, 3, 4, 6, 8, GEMV_TOKENS, 64)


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


class FeedShape(NamedTuple):
    """Everything about a feed that a recorded pass depends on. Batches of the same shapes reuse one pass."""

    tokens: int
    logit_rows: int
    past: int  # the tokens already cached, rounded down so that the shape seldom changes
    columns: int  # of the feed's embeddings
    speculative: bool = False


class Outputs(NamedTuple):
    """The results of a forward pass: the logits, and the hidden states that a draft head takes as its features."""

    logits: np.ndarray
    features: np.ndarray | None
    final_states: np.ndarray | None = None  # the LM head's input, for each row of logits


class _Pass(NamedTuple):
    """A recorded forward pass, with the buffers that are refilled before each run and read after it."""

    program: Program
    embeddings: np.ndarray
    context: ForwardContext
    outputs: Outputs


class CausalTransformer:
    """The base of the decoder and the draft heads. It records and runs the passes that `_layers` defines."""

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
        self._passes: dict[tuple[tuple[FeedShape, ...], bool], _Pass] = {}  # least recently used first
        self.recording_seconds = 0.0  # the part of the latest pass that went into recording it and loading its kernels

    def _layers(
        self,
        program: Program,
        inputs: np.ndarray,
        context: Sequence[ForwardContext],
        logit_rows: np.ndarray,
        with_features: bool,
    ) -> Outputs:
        """Record the model's layers into `program`.

        `context` has an entry for each block. `logit_rows` holds the indices of the rows that need logits. Features may
        be left out unless `with_features` is set.
        """
        raise NotImplementedError

    def _record(self, shape: Sequence[FeedShape], with_features: bool) -> _Pass:
        """Record a forward pass for batches of this shape."""
        program = Program(self.compute)
        lengths = [each.tokens for each in shape]
        embeddings = program.input(sum(lengths), shape[0].columns)
        stepwise = all(each.speculative or each.tokens == 1 for each in shape)  # decode, not prefill
        rope_table = program.input(sum(lengths), 2 * len(self.rope.axes))
        rotation = Rotation(rope_table, self.heads.size, self._rope_adjacent_pairs)
        batch_invariant = stepwise and self.compute.threads > self.heads.kv_count
        # With 3 KV heads on 2 threads, one query range would leave a thread idle for half of the time.
        min_ranges = self.compute.threads // math.gcd(self.compute.threads, self.heads.kv_count) if stepwise else 1
        pasts = [each.past for each in shape]
        sequences = AttentionBatch(
            lengths, self.heads, causal=True, pasts=pasts, batch_invariant=batch_invariant, min_ranges=min_ranges
        )
        segments = Segments(lengths, stepwise)
        context = [ForwardContext(rotation, sequences, segments, *offsets) for offsets in self._offsets[:-1]]
        ends = np.cumsum(lengths)
        logit_rows = np.concatenate(
            [np.arange(end - feed.logit_rows, end) for end, feed in zip(ends, shape, strict=True)]
        )
        outputs = self._layers(program, embeddings, context, logit_rows, with_features)
        return _Pass(program, embeddings, context[0], outputs)

    def forward(
        self,
        feeds: Sequence[Feed],
        logits: np.ndarray,
        features: np.ndarray | None = None,
        final_states: np.ndarray | None = None,
    ) -> Iterator[float]:
        """Run one forward pass, which extends each feed's cache and fills `logits` and the other arrays that are given.

        This generator yields the fraction done. If it is abandoned midway, the caches stay as they were, except for a
        recurrent state that was being updated in place.
        """
        key = tuple(map(_shape_of, feeds)), features is not None
        # The pass is taken out of the dict while it runs, so that no two threads share it.
        began = time.perf_counter()
        kept = self._passes.pop(key, None)
        recorded = kept or self._record(*key)
        recorded.program.compile()
        self.recording_seconds = 0.0 if kept else time.perf_counter() - began
        rotation, sequences, segments = recorded.context[:3]
        assert rotation and segments
        np.concatenate([feed.embeddings for feed in feeds], out=recorded.embeddings)
        rotation.table[:] = self.rope.table(np.concatenate([feed.positions for feed in feeds], axis=1))
        segments.place(
            [feed.cache.prepare(len(feed.embeddings), feed.checkpoint_hints, feed.speculative) for feed in feeds]
        )
        sequences.place([feed.cache.length for feed in feeds], [feed.cache.addresses for feed in feeds])
        for feed in feeds:
            feed.cache.begin()
        yield from recorded.program.steps()
        logits[:] = recorded.outputs.logits
        if features is not None:
            features[:] = recorded.outputs.features
        if final_states is not None:
            final_states[:] = recorded.outputs.final_states
        for feed in feeds:
            feed.cache.advance(len(feed.embeddings))
        segments.release()
        self.release_scratch()
        self._passes[key] = recorded

    def new_cache(self) -> KvCache:
        """Return an empty cache for one sequence."""
        block_bytes, state_bytes = self._offsets[-1]
        return HybridCache(block_bytes, state_bytes) if state_bytes else KvCache(block_bytes)

    def release_scratch(self) -> None:
        """Free the recorded passes and their scratch memory, except for the most recently used small ones.

        Those are decode passes. Several are kept, since the shape changes with the requests and their draft tokens.
        """
        kept = 0
        # The dict is changed in place. Replacing it with a copy could bring back a pass that another thread has taken.
        for key in reversed(list(self._passes)):
            tokens = sum(each.tokens for each in key[0])
            kept += max(tokens, 4) if tokens <= GEMV_TOKENS else 0
            if tokens > GEMV_TOKENS or kept > MAX_KEPT_TOKENS:
                self._passes.pop(key, None)

    def _compile(self, columns: int, with_features: bool, sizes: Sequence[int]) -> None:
        """Compile the kernels for passes with these numbers of tokens, whose inputs have this many columns."""
        for tokens in sizes:
            self._record([FeedShape(tokens, 1, 0, columns)], with_features).program.compile()


def _shape_of(feed: Feed) -> FeedShape:
    tokens, columns = feed.embeddings.shape
    return FeedShape(tokens, feed.logit_rows, feed.cache.length // 1024 * 1024, columns, feed.speculative)
