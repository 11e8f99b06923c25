"""What the decoder has read of one sequence."""

import contextlib
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from qvl.engine.speculative.state import Trail
from qvl.models.cache.kv import KvCache

log = logging.getLogger("qvl")


@dataclass
class Conversation:
    cache: KvCache
    keys: list[int] = field(default_factory=list)  # see `Prompt.keys`; one for each token in the cache
    position: int = 0  # of the next token, once a whole prompt is read
    prompt_length: int = 0
    prompt_logits: np.ndarray | None = None  # after that many tokens: asking again needs no forward call
    trail: Trail | None = None

    @property
    def caches(self) -> list[KvCache]:
        return [self.cache, self.trail.cache] if self.trail else [self.cache]

    @contextlib.contextmanager
    def drafting(self) -> Iterator[None]:
        """If the drafting model fails, as for want of memory, the answer goes on without it."""
        try:
            yield
        except Exception as error:
            log.warning("an answer goes on without the drafting model, which failed with %r", error)
            self.trail = None

    def take_back(self, count: int) -> None:
        """After a step with guesses: so many were wrong."""
        del self.keys[len(self.keys) - count :]
        self.cache.cut_back(len(self.keys))
        self.position -= count
        if self.trail:
            self.trail.settle(self.keys)

    def fork(self, length: int, most_bytes: float = math.inf) -> "Conversation":
        """Its first `length` tokens, to go on from. The cache must be `resumable` there."""
        start = Conversation(self.cache.fork(length, most_bytes), self.keys[:length])
        start.trail = self.trail and self.trail.fork(length)
        if length >= self.prompt_length:
            start.prompt_length, start.prompt_logits = self.prompt_length, self.prompt_logits
        return start
