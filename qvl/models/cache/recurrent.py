"""One sequence's cache in a hybrid model, which has recurrent layers as well as attention.

A recurrent state cannot be truncated as keys and values can. Rollback and the prefix cache restore a saved one.
"""

import math
import weakref
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from qvl.errors import QvlError
from qvl.models.cache.kv import KvCache, new_block
from qvl_kernels import SegmentBoundaries

MAX_CHECKPOINTS = 6  # for each sequence
NEWEST_KEPT = 3  # how many of the newest checkpoints are safe from eviction
# The fewest tokens between checkpoints. Fewer are so quick to prefill again that a state is not worth its memory.
MIN_GAP = 32


class _Pending(NamedTuple):
    """The states that a cache will hold once the prepared forward pass has finished."""

    in_place: bool
    checkpoints: dict[int, np.ndarray]
    live: np.ndarray | None
    speculative_states: dict[int, np.ndarray]


class HybridCache(KvCache):
    """A KV cache with recurrent states: read-only checkpoints, which forks share, and the live state for decode."""

    def __init__(self, block_bytes: int, state_bytes: int) -> None:
        super().__init__(block_bytes)
        self.state_bytes = state_bytes
        self._checkpoints: dict[int, np.ndarray] = {}  # keyed by length in tokens, shortest first
        self._released: Mapping[int, np.ndarray] = {}  # weak references; see `release_checkpoints`
        # The state after `length` tokens. It is None if that state is a checkpoint, or is being overwritten.
        self._live: np.ndarray | None = None
        self._pending: _Pending | None = None
        self._speculative_states: dict[int, np.ndarray] = {}  # the state after each speculative token, by length
        # Buffers to reuse for speculative states, because allocating one takes longer than filling it.
        self._spares: list[np.ndarray] = []

    @property
    def memory(self) -> dict[int, int]:
        states = [*self._checkpoints.values(), *self._spares, *([] if self._live is None else [self._live])]
        return super().memory | {state.ctypes.data: self.state_bytes for state in states}

    def _in_place(self, tokens: int) -> bool:
        """Return whether a pass over this many tokens overwrites the live state.

        Only a single token does. A longer pass writes new states, so that it can be abandoned midway.
        """
        return tokens == 1 and self._live is not None

    def _new_checkpoints(self, checkpoint_hints: Sequence[int], end: int) -> list[int]:
        """Return the hints among the new tokens, up to `end`, that are `MIN_GAP` past the checkpoint before."""
        chosen = [max(self._checkpoints, default=0)]
        for hint in checkpoint_hints:
            if self.length < hint <= end and hint - chosen[-1] >= MIN_GAP:
                chosen.append(hint)
        return chosen[1:]

    def bytes_to_hold(self, tokens: int, checkpoint_hints: Sequence[int] = ()) -> int:
        """Return an upper bound on the bytes that it must allocate to reach a length of `tokens`.

        Besides the checkpoints, a prefill chunk needs two states: the one before it and the one after.
        """
        more = tokens - self.length
        temporary = 0 if self._in_place(more) else min(more, 2)
        states = temporary + min(len(self._new_checkpoints(checkpoint_hints, tokens)), MAX_CHECKPOINTS)
        return super().bytes_to_hold(tokens) + states * self.state_bytes

    def bytes_to_verify(self, tokens: int) -> int:
        return (
            super().bytes_to_verify(tokens) + max(0, tokens - self._in_place(1) - len(self._spares)) * self.state_bytes
        )

    def _take_spare(self) -> np.ndarray:
        """Return a buffer for one state, reusing a spare one if there is any."""
        return self._spares.pop() if self._spares else new_block(self.state_bytes, whole=True)

    def prepare(
        self, tokens: int, checkpoint_hints: Sequence[int] = (), speculative: bool = False
    ) -> SegmentBoundaries:
        """Allocate KV blocks and states for `tokens` more tokens, and return the states that the pass reads and writes.

        It writes one at each new checkpoint and at the end, or one after every token if they are `speculative`.
        """
        super().prepare(tokens)
        end = self.length + tokens
        start = self._checkpoints.get(self.length, self._live)
        if start is None and self.length:
            raise QvlError("an error in the middle of a step has spoilt this answer's state; ask again")
        start = new_block(self.state_bytes) if start is None else start  # zeros that are only read take no memory
        kept = _thinned([*self._checkpoints, *self._new_checkpoints(checkpoint_hints, end)], MAX_CHECKPOINTS)
        self._checkpoints = {at: state for at, state in self._checkpoints.items() if at in (*kept, self.length)}
        in_place = self._in_place(1 if speculative else tokens)
        if speculative or tokens == 1:
            new = {
                at: start if in_place and at == self.length + 1 else self._take_spare()
                for at in range(self.length + 1, end + 1)
            }
        else:
            new = {at: new_block(self.state_bytes, whole=True) for at in sorted({*kept, end}) if at > self.length}
        states = self._checkpoints | new
        self._pending = _Pending(
            in_place,
            checkpoints={at: states[at] for at in kept},
            live=None if end in kept else new[end],
            speculative_states=new if speculative else {},
        )
        return [(0, start), *((at - self.length, state) for at, state in new.items())]

    def begin(self) -> None:
        if self._pending and self._pending.in_place:
            self._live = None

    def advance(self, tokens: int) -> None:
        assert self._pending
        super().advance(tokens)
        _, self._checkpoints, self._live, self._speculative_states = self._pending
        self._pending = None

    def truncate(self, length: int) -> None:
        if length != self.length:
            if length not in self._speculative_states and self.resumable(length) != length:
                raise ValueError(f"there is no state after {length} tokens")
            self._live = self._speculative_states.get(length)
            self._checkpoints = {at: state for at, state in self._checkpoints.items() if at <= length}
        self._spares += [state for at, state in self._speculative_states.items() if at != length]
        self.length = length
        self._speculative_states = {}

    def drop_spares(self) -> None:
        self._spares = []

    def checkpoint(self) -> None:
        if self._live is not None:
            self._checkpoints = self._checkpoints | {self.length: self._live}
            self._live = None

    def release_checkpoints(self) -> None:
        if self.length in self._checkpoints:  # decode goes on from a copy, which it may overwrite
            self._live = self._take_spare()
            self._live[:] = self._checkpoints[self.length]
        self._released = weakref.WeakValueDictionary(self._checkpoints)
        self._checkpoints = {}

    def resumable(self, length: int) -> int:
        current = [] if self._live is None else [self.length]
        return max((each for each in (*self._checkpoints, *current) if each <= length), default=0)

    def fork(self, length: int, max_bytes: float = math.inf) -> "HybridCache":
        if self.resumable(length) != length:
            raise ValueError(f"there is no checkpoint after {length} tokens")
        if length == self.length:
            self.checkpoint()
        other = HybridCache(self.block_bytes, self.state_bytes)
        self._share(length, other)
        room = int(min(MAX_CHECKPOINTS, (max_bytes - other.bytes) / self.state_bytes))
        states = dict(self._released.items()) | self._checkpoints
        lengths = _thinned([each for each in states if each <= length], max(1, room))
        other._checkpoints = {each: states[each] for each in lengths}
        return other


def _thinned(lengths: list[int], maximum: int) -> list[int]:
    """Reduce checkpoint `lengths` to `maximum` in place, by evicting those that save the least prefill.

    The newest few always stay, because chats go back to them most often.
    """
    while len(lengths) > maximum:
        gaps = [end - start for start, end in pairwise([0, *lengths[: -max(1, min(NEWEST_KEPT, maximum - 1))]])]
        del lengths[gaps.index(min(gaps))]
    return lengths
