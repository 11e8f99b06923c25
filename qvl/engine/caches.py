"""The prefix cache, which keeps the KV caches of earlier sequences, and the vision cache, which keeps image embeddings.

Both evict the least recently used (LRU) entry, when they pass their own limit or when `MemoryManager` needs room.
"""

import contextlib
import logging
import os
import threading
from collections.abc import Callable

import numpy as np
from cachetools import LRUCache

from qvl.engine.sequence import SequenceState
from qvl.inputs.prompt import Prompt
from qvl.models.cache.kv import KvCache
from qvl_kernels import BLOCK

log = logging.getLogger("qvl")

MAX_CACHED_SEQUENCES = 128  # every prompt is compared with each
# A shorter shared prefix, such as a system prompt, is prefilled again. That costs little, and unrelated calls then
# cannot change each other's rounding.
MIN_REUSE = 64

_lock = threading.RLock()  # the server's threads evict entries and read sizes while the scheduler runs
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _CacheEntry:
    def __init__(self, sequence: SequenceState) -> None:
        self.sequence = sequence
        self.token_keys = np.array(sequence.token_keys)

    def shared_with(self, keys: np.ndarray) -> int:
        """Return the length of the common prefix."""
        count = min(len(self.token_keys), len(keys))
        return int(np.argmin(np.append(keys[:count] == self.token_keys[:count], False)))

    def reusable_by(self, prompt: Prompt) -> int:
        """Return how many of the prompt's tokens this entry saves from prefill.

        Only the entry's own prompt can skip all of them. Any other must prefill its last token, to get logits.
        """
        shared = self.shared_with(prompt.token_keys)
        asked = self.sequence.prompt_length
        resumable = self.sequence.cache.resumable
        if shared == asked == len(prompt) == resumable(shared):
            return shared
        continues = 0 < asked <= shared or shared >= MIN_REUSE or (prompt.token_keys[:shared] < 0).any()
        return resumable(min(shared, len(prompt) - 1)) if continues else 0


class PrefixCache:
    """The sequences of earlier requests, least recently used first. Entries share their common KV blocks."""

    def __init__(self, max_bytes: int, new_cache: Callable[[], KvCache]) -> None:
        self.max_bytes = max_bytes
        self._new_cache = new_cache
        self._entries: list[_CacheEntry] = []

    @property
    def bytes(self) -> int:
        """The memory held. A KV block or a recurrent state that several entries share counts once."""
        held = [each.sequence for each in list(self._entries)]
        memory = {address: size for each in held for cache in each.caches for address, size in cache.memory.items()}
        logits = sum(each.prompt_logits.nbytes for each in held if each.prompt_logits is not None)
        return sum(memory.values()) + logits

    def match(self, prompt: Prompt) -> SequenceState:
        """Return a new sequence that holds the longest cached prefix of the prompt, which may be empty."""
        with _lock:
            best = max(reversed(self._entries), key=lambda each: each.reusable_by(prompt), default=None)
            if not best or not (length := best.reusable_by(prompt)):
                return SequenceState(self._new_cache())
            self._entries = [*(each for each in self._entries if each is not best), best]
            return best.sequence.fork(length)

    def insert(self, sequence: SequenceState) -> None:
        """Store a snapshot of a sequence, which may go on growing. Entries that are prefixes of it are dropped."""
        room = self.max_bytes - (0 if sequence.prompt_logits is None else sequence.prompt_logits.nbytes)
        cache = sequence.cache
        length = cache.resumable((room - cache.state_bytes) // cache.block_bytes * BLOCK)
        if self.max_bytes and 0 < length < len(sequence.token_keys):
            log.info("only the first %d tokens of this conversation stay cached; see --cache-ram", length)
        if length <= 0:
            if self.max_bytes and sequence.token_keys:
                log.info("the latest tokens of this conversation do not fit in the prefix cache; see --cache-ram")
            return
        with _lock:
            new = _CacheEntry(sequence.fork(length, room))
            if sum(each.bytes for each in new.sequence.caches) > room:
                new.sequence.draft_state = None  # it only speeds up drafting
            others = [each for each in self._entries if each.shared_with(new.token_keys) < len(each.token_keys)]
            self._entries = [*others, new][-MAX_CACHED_SEQUENCES:]
            while self.bytes > self.max_bytes:
                self.evict_lru()

    def evict_lru(self, leaving: int = 0) -> bool:
        """Evict the least recently used sequence, unless only `leaving` are left. Return whether one was evicted."""
        with _lock:
            return len(self._entries) > leaving and bool(self._entries.pop(0))


class VisionCache:
    """The embeddings of encoded views, least recently used first. Each projector has its own cache.

    A view's key is a hash of its pixels, their shape, and the size that the token budget gave them.
    """

    def __init__(self, max_bytes: int) -> None:
        self._entries: LRUCache[int, np.ndarray] = LRUCache(max_bytes, lambda each: each.nbytes)

    @property
    def bytes(self) -> int:
        return int(self._entries.currsize)

    def get(self, key: int) -> np.ndarray | None:
        with _lock:
            return self._entries.get(key)

    def insert(self, key: int, embeddings: np.ndarray) -> None:
        with _lock, contextlib.suppress(ValueError):  # they are larger than the whole cache
            self._entries[key] = embeddings

    def evict_lru(self, leaving: int = 0) -> bool:
        """Evict the least recently used view, unless only `leaving` are left. Return whether one was evicted."""
        with _lock:
            return len(self._entries) > leaving and bool(self._entries.popitem())
