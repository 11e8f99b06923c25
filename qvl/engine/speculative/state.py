"""What a drafting model has read of one conversation."""

import bisect
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from qvl.models.cache.kv import KvCache

NO_TOKEN = -1 << 63  # of a slot that no later reading can confirm


class TargetToken(NamedTuple):
    """A token as the target read it."""

    at: int  # its index in the conversation
    picture: np.ndarray | None  # its embedding, unless it is text
    features: np.ndarray
    position: np.ndarray


@dataclass
class DraftState:
    """It may have gaps, where a picture was or where guessing paused. Those make guesses worse, and no answer wrong."""

    cache: KvCache
    slots: list[tuple[int, int]] = field(default_factory=list)  # each one's index in the conversation, and its key
    settled: int = 0  # how many of those are known to be right
    seen: list[TargetToken] = field(default_factory=list)  # for a head: those whose features it has not had yet

    @property
    def end(self) -> int:
        """The index after its last slot's."""
        return self.slots[-1][0] + 1 if self.slots else 0

    def settle(self, keys: list[int]) -> None:
        """Drop whatever the conversation does not have."""
        right = self.settled
        for at, key in self.slots[right:]:
            if at >= len(keys) or keys[at] != key:
                break
            right += 1
        self.settled = self.cache.resumable(right)
        self.cache.truncate(self.settled)
        del self.slots[self.settled :]
        self.seen = [each for each in self.seen if each.at < len(keys)]

    def fork(self, length: int) -> "DraftState":
        """For the conversation's first `length` tokens."""
        count = self.cache.resumable(bisect.bisect_left(self.slots, (length, NO_TOKEN), hi=self.settled))
        seen = [each for each in self.seen if each.at < length]
        return DraftState(self.cache.fork(count, max_bytes=0), self.slots[:count], count, seen)
