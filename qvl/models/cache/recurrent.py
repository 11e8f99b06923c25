"""The cache of a sequence in a model with recurrent layers. Their state cannot be cut back, only restored."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from qvl.errors import QvlError
from qvl.models.cache.kv import KvCache, new_block
from qvl_kernels import SegmentBoundaries

MAX_CHECKPOINTS = 6
NEWEST_KEPT = 3
MIN_GAP = 32  # tokens since the last checkpoint. Fewer are quicker to read again than a state is worth in memory.


class _Feeding(NamedTuple):
    """What a cache is to hold once its new tokens have been read."""

    in_place: bool
    checkpoints: dict[int, np.ndarray]
    own: np.ndarray | None
    trials: dict[int, np.ndarray]


class HybridCache(KvCache):
    """Beside keys and values: checkpoints, which forks share and nobody writes, and the state that decoding changes."""

    def __init__(self, block_bytes: int, state_bytes: int) -> None:
        super().__init__(block_bytes)
        self.state_bytes = state_bytes
        self._checkpoints: dict[int, np.ndarray] = {}  # by the tokens that each has read, fewest first
        self._own: np.ndarray | None = None  # after `length` tokens, unless that is a checkpoint or is being written
        self._feeding: _Feeding | None = None
        self._trials: dict[int, np.ndarray] = {}  # after each tentative token
        self._spares: list[np.ndarray] = []  # for those: new memory takes longer to get than to fill

    @property
    def memory(self) -> dict[int, int]:
        states = [*self._checkpoints.values(), *self._spares, *([] if self._own is None else [self._own])]
        return super().memory | {state.ctypes.data: self.state_bytes for state in states}

    def _in_place(self, tokens: int) -> bool:
        """One token is written in place. More go to new states, so that they may be given up midway."""
        return tokens == 1 and self._own is not None

    def _worthwhile(self, checkpoint_hints: Sequence[int], end: int) -> list[int]:
        chosen = [max(self._checkpoints, default=0)]
        for mark in checkpoint_hints:
            if self.length < mark <= end and mark - chosen[-1] >= MIN_GAP:
                chosen.append(mark)
        return chosen[1:]

    def bytes_to_hold(self, tokens: int, checkpoint_hints: Sequence[int] = ()) -> int:
        """At the most. Beside checkpoints, a chunk has the state before it and the one after."""
        more = tokens - self.length
        passing = 0 if self._in_place(more) else min(more, 2)
        states = passing + min(len(self._worthwhile(checkpoint_hints, tokens)), MAX_CHECKPOINTS)
        return super().bytes_to_hold(tokens) + states * self.state_bytes

    def bytes_to_try(self, tokens: int) -> int:
        return super().bytes_to_try(tokens) + max(0, tokens - self._in_place(1) - len(self._spares)) * self.state_bytes

    def _spare(self) -> np.ndarray:
        return self._spares.pop() if self._spares else new_block(self.state_bytes, whole=True)

    def prepare(
        self, tokens: int, checkpoint_hints: Sequence[int] = (), speculative: bool = False
    ) -> SegmentBoundaries:
        super().prepare(tokens)
        end, start = self.length + tokens, self._checkpoints.get(self.length, self._own)
        if start is None and self.length:
            raise QvlError("an error in the middle of a step has spoilt this answer's state; ask again")
        start = new_block(self.state_bytes) if start is None else start  # zeros that are only read take no memory
        kept = _thinned([*self._checkpoints, *self._worthwhile(checkpoint_hints, end)], MAX_CHECKPOINTS)
        self._checkpoints = {at: state for at, state in self._checkpoints.items() if at in (*kept, self.length)}
        in_place = self._in_place(1 if speculative else tokens)
        if speculative or tokens == 1:
            new = {
                at: start if in_place and at == self.length + 1 else self._spare()
                for at in range(self.length + 1, end + 1)
            }
        else:
            new = {at: new_block(self.state_bytes, whole=True) for at in sorted({*kept, end}) if at > self.length}
        states = self._checkpoints | new
        self._feeding = _Feeding(
            in_place, {at: states[at] for at in kept}, None if end in kept else new[end], new if speculative else {}
        )
        return [(0, start), *((at - self.length, state) for at, state in new.items())]

    def begin(self) -> None:
        if self._feeding and self._feeding.in_place:
            self._own = None

    def advance(self, tokens: int) -> None:
        assert self._feeding
        super().advance(tokens)
        _, self._checkpoints, self._own, self._trials = self._feeding
        self._feeding = None

    def truncate(self, length: int) -> None:
        if length != self.length:
            if length not in self._trials and self.resumable(length) != length:
                raise ValueError(f"there is no state after {length} tokens")
            self._own, self._checkpoints = (
                self._trials.get(length),
                {at: state for at, state in self._checkpoints.items() if at <= length},
            )
        self._spares += [state for at, state in self._trials.items() if at != length]
        self.length = length
        self._trials = {}

    def drop_spares(self) -> None:
        self._spares = []

    def checkpoint(self) -> None:
        if self._own is not None:
            self._checkpoints = self._checkpoints | {self.length: self._own}
            self._own = None

    def resumable(self, length: int) -> int:
        present = [] if self._own is None else [self.length]
        return max((each for each in (*self._checkpoints, *present) if each <= length), default=0)

    def fork(self, length: int, max_bytes: float = math.inf) -> "HybridCache":
        if self.resumable(length) != length:
            raise ValueError(f"there is no checkpoint after {length} tokens")
        if length == self.length:
            self.checkpoint()
        other = HybridCache(self.block_bytes, self.state_bytes)
        self._share(length, other)
        room = int(min(MAX_CHECKPOINTS, (max_bytes - other.bytes) / self.state_bytes))
        lengths = _thinned([each for each in self._checkpoints if each <= length], max(1, room))
        other._checkpoints = {each: self._checkpoints[each] for each in lengths}
        return other


def _thinned(lengths: list[int], maximum: int) -> list[int]:
    """Without those that spare the least reading. The newest few stay: chats go back to them most often."""
    while len(lengths) > maximum:
        gaps = [end - start for start, end in pairwise([0, *lengths[: -max(1, min(NEWEST_KEPT, maximum - 1))]])]
        del lengths[gaps.index(min(gaps))]
    return lengths
