"""One forward call takes a ragged batch: prefill, decoding, batching and checking guesses are all that call.

A pass is recorded once for each shape of batch, and then only has its inputs refilled.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from qvl.models.cache.kv import KvCache
from qvl.models.cache.recurrent import HybridCache
from qvl.models.layers.block import ForwardContext, TransformerBlock
from qvl.models.layers.rope import Rope
from qvl_kernels import GEMV_TOKENS, AttentionBatch, Compute, Heads, Program, Rotation, Segments

KEPT_TOKENS = 96  # in all the small passes that are kept


class Feed(NamedTuple):
    """New tokens for one sequence."""

    cache: KvCache
    embeddings: np.ndarray  # [tokens, width]. Beside them stand a picture's deepstack features, or a head's.
    positions: np.ndarray  # [3, tokens]
    logit_rows: int = 1  # how many of the last tokens need logits
    checkpoint_hints: Sequence[int] = ()  # see `KvCache`
    speculative: bool = False  # all but the first may be cut back, and each is computed as it would be by itself


class FeedShape(NamedTuple):
    """All that a recorded pass knows of a feed."""

    tokens: int
    logit_rows: int
    past: int  # rounded down
    columns: int
    speculative: bool = False


class Outputs(NamedTuple):
    logits: np.ndarray
    features: np.ndarray | None


class _Pass(NamedTuple):
    program: Program
    embeddings: np.ndarray
    context: ForwardContext
    outputs: Outputs


class CausalTransformer:
    """The decoder, or a head that guesses for it."""

    def __init__(
        self, compute: Compute, blocks: Sequence[TransformerBlock], heads: Heads, rope: Rope, rope_adjacent_pairs: bool
    ) -> None:
        self.compute = compute
        self.blocks = blocks
        self.heads = heads
        self.rope = rope
        self._rope_adjacent_pairs = rope_adjacent_pairs
        # Where each layer's part of a cache begins: in a block, and in a state. The last row has their sizes.
        needs = [(block.mixer.block_bytes, block.mixer.state_bytes) for block in blocks]
        self._offsets: list[list[int]] = np.cumsum([(0, 0), *needs], axis=0).tolist()
        self._passes: dict[tuple[tuple[FeedShape, ...], bool], _Pass] = {}

    def _layers(
        self,
        program: Program,
        inputs: np.ndarray,
        context: Sequence[ForwardContext],
        logit_rows: np.ndarray,
        tapped: bool,
    ) -> Outputs:
        """The architecture. `logit_rows` numbers the rows that need logits, and features are needed only if `tapped`."""
        raise NotImplementedError

    def _record(self, shape: Sequence[FeedShape], tapped: bool) -> _Pass:
        program = Program(self.compute)
        lengths = [each.tokens for each in shape]
        embeddings = program.input(sum(lengths), shape[0].columns)
        stepwise = all(each.speculative or each.tokens == 1 for each in shape)  # decoding
        rotation = Rotation(
            program.input(sum(lengths), 2 * len(self.rope.axes)), self.heads.size, self._rope_adjacent_pairs
        )
        batch_invariant = stepwise and self.compute.threads > self.heads.kv_count
        sequences = AttentionBatch(
            lengths, self.heads, causal=True, pasts=[each.past for each in shape], batch_invariant=batch_invariant
        )
        segments = Segments(lengths, stepwise)
        context = [ForwardContext(rotation, sequences, segments, *offsets) for offsets in self._offsets[:-1]]
        ends = np.cumsum(lengths)
        logit_rows = np.concatenate(
            [np.arange(end - each.logit_rows, end) for end, each in zip(ends, shape, strict=True)]
        )
        return _Pass(program, embeddings, context[0], self._layers(program, embeddings, context, logit_rows, tapped))

    def forward(self, feeds: Sequence[Feed], logits: np.ndarray, features: np.ndarray | None = None) -> Iterator[float]:
        """Extend each cache, and fill `logits` and `features`. Yields the share done; if it is not run to its end, the
        caches are as they were, unless a state was being written in place."""
        key = tuple(map(_shape_of, feeds)), features is not None
        recorded = self._passes.pop(key, None) or self._record(*key)  # taken out, so no two threads share it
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
        for feed in feeds:
            feed.cache.advance(len(feed.embeddings))
        segments.release()
        self.release_scratch()
        self._passes[key] = recorded

    def new_cache(self) -> KvCache:
        block_bytes, state_bytes = self._offsets[-1]
        return HybridCache(block_bytes, state_bytes) if state_bytes else KvCache(block_bytes)

    def release_scratch(self) -> None:
        """Keep only the latest small passes: those of decoding, whose shape changes with requests and guesses."""
        kept = 0
        for key in reversed(list(self._passes)):  # in place: a copy could bring back one that another thread took
            tokens = sum(each.tokens for each in key[0])
            kept += max(tokens, 4) if tokens <= GEMV_TOKENS else 0
            if tokens > GEMV_TOKENS or kept > KEPT_TOKENS:
                self._passes.pop(key, None)

    def _compile(self, columns: int, tapped: bool) -> None:
        for tokens in (1, 64):  # between them they need every kernel
            self._record([FeedShape(tokens, 1, 0, columns)], tapped).program.compile()


def _shape_of(feed: Feed) -> FeedShape:
    tokens, columns = feed.embeddings.shape
    return FeedShape(tokens, feed.logit_rows, feed.cache.length // 1024 * 1024, columns, feed.speculative)
