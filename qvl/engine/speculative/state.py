"""A drafting model's state for one sequence."""

import bisect
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from qvl.models.cache.kv import KvCache

NO_TOKEN = -1 << 63  # the key of a slot that matches no token, so that `settle` always drops it


class TargetToken(NamedTuple):
    """One token as the target model processed it, kept as input for a draft head."""

    at: int  # its index in the sequence
    picture: np.ndarray | None  # its embedding if it is part of a picture; None for text
    features: np.ndarray  # the target's hidden states at the head's taps
    position: np.ndarray  # [3]


@dataclass
class DraftState:
    """A drafting model's KV cache for one sequence, and which of the sequence's tokens it holds.

    It may have gaps, where a picture was or where drafting was paused. Those make drafts worse, but no answer wrong.
    """

    cache: KvCache
    slots: list[tuple[int, int]] = field(default_factory=list)  # (index in the sequence, key) for each cached token
    settled: int = 0  # how many slots are known to agree with the sequence
    seen: list[TargetToken] = field(default_factory=list)  # for a head: tokens whose features it has not been fed yet

    @property
    def end(self) -> int:
        """One past the index in the sequence of the last cached token."""
        return self.slots[-1][0] + 1 if self.slots else 0

    def settle(self, keys: list[int]) -> None:
        """Roll back to the slots that agree with the sequence's `keys`, which drops rejected draft tokens."""
        agreed = self.settled
        for at, key in self.slots[agreed:]:
            if at >= len(keys) or keys[at] != key:
                break
            agreed += 1
        self.settled = self.cache.resumable(agreed)
        self.cache.truncate(self.settled)
        del self.slots[self.settled :]
        self.seen = [each for each in self.seen if each.at < len(keys)]

    def fork(self, length: int) -> "DraftState":
        """Return a new state for the sequence's first `length` tokens."""
        count = self.cache.resumable(bisect.bisect_left(self.slots, (length, NO_TOKEN), hi=self.settled))
        seen = [each for each in self.seen if each.at < length]
        return DraftState(self.cache.fork(count, max_bytes=0), self.slots[:count], count, seen)
