"""The state of one sequence: its KV cache, and the tokens that are in it."""

import contextlib
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from qvl.engine.speculative.state import DraftState
from qvl.models.cache.kv import KvCache

log = logging.getLogger("qvl")


@dataclass
class SequenceState:
    """One sequence's KV cache and position. A running request has one, and so has each entry of the prefix cache."""

    cache: KvCache
    token_keys: list[int] = field(default_factory=list)  # see `Prompt.token_keys`; one for each token in the cache
    position: int = 0  # of the next token, once a whole prompt is prefilled
    prompt_length: int = 0
    prompt_logits: np.ndarray | None = None  # after `prompt_length` tokens, so the same prompt needs no prefill
    draft_state: DraftState | None = None

    @property
    def caches(self) -> list[KvCache]:
        return [self.cache, self.draft_state.cache] if self.draft_state else [self.cache]

    @contextlib.contextmanager
    def drafting(self) -> Iterator[None]:
        """Catch a failure of the draft model, such as a lack of memory, and let the answer go on without it."""
        try:
            yield
        except Exception as error:
            log.warning("an answer goes on without the drafting model, which failed with %r", error)
            self.draft_state = None

    def rollback(self, count: int) -> None:
        """Remove the last `count` tokens, which are rejected draft tokens."""
        del self.token_keys[len(self.token_keys) - count :]
        self.cache.truncate(len(self.token_keys))
        self.position -= count
        if self.draft_state:
            self.draft_state.settle(self.token_keys)

    def fork(self, length: int, max_bytes: float = math.inf) -> "SequenceState":
        """Return a copy-on-write copy of the first `length` tokens. The cache must be `resumable` at that length."""
        start = SequenceState(self.cache.fork(length, max_bytes), self.token_keys[:length])
        start.draft_state = self.draft_state and self.draft_state.fork(length)
        if length >= self.prompt_length:
            start.prompt_length = self.prompt_length
            start.prompt_logits = self.prompt_logits
        return start
