"""What is kept so that nothing is computed twice: conversations, and the tower's output. The least lately used goes."""

import logging
import os
import threading
from collections.abc import Callable

import numpy as np

from qvl.engine.sequence import Conversation
from qvl.inputs.prompt import Prompt
from qvl.models.cache.kv import KvCache
from qvl_kernels import BLOCK

log = logging.getLogger("qvl")

MOST_CONVERSATIONS = 128  # every prompt is compared with each
# A shorter shared start, such as a system prompt, is processed again. That costs little, and unrelated calls then
# cannot change each other's rounding.
LEAST_REUSE = 64

_lock = threading.RLock()  # `score` and `logits` run beside the generation loop
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _Stored:
    def __init__(self, conversation: Conversation) -> None:
        self.conversation, self.keys = conversation, np.array(conversation.keys)

    def shared_with(self, keys: np.ndarray) -> int:
        count = min(len(self.keys), len(keys))
        return int(np.argmin(np.append(keys[:count] == self.keys[:count], False)))

    def reusable_by(self, prompt: Prompt) -> int:
        """Only its own prompt can have every token spared: any other needs the logits of its last one."""
        shared, asked = self.shared_with(prompt.keys), self.conversation.prompt_length
        resumable = self.conversation.cache.resumable
        if shared == asked == len(prompt) == resumable(shared):
            return shared
        continues = 0 < asked <= shared or shared >= LEAST_REUSE or (prompt.keys[:shared] < 0).any()
        return resumable(min(shared, len(prompt) - 1)) if continues else 0


class PrefixCache:
    def __init__(self, most_bytes: int, new_cache: Callable[[], KvCache]) -> None:
        self.most_bytes, self._new_cache = most_bytes, new_cache
        self._stored: list[_Stored] = []

    @property
    def bytes(self) -> int:
        """A block or a state that several share counts once."""
        held = [each.conversation for each in list(self._stored)]
        memory = {address: size for each in held for cache in each.caches for address, size in cache.memory.items()}
        logits = sum(each.prompt_logits.nbytes for each in held if each.prompt_logits is not None)
        return sum(memory.values()) + logits

    def resume(self, prompt: Prompt) -> Conversation:
        """A new conversation, with as much of the prompt as any stored one has read."""
        with _lock:
            best = max(reversed(self._stored), key=lambda each: each.reusable_by(prompt), default=None)
            if not best or not (length := best.reusable_by(prompt)):
                return Conversation(self._new_cache())
            self._stored = [*(each for each in self._stored if each is not best), best]
            return best.conversation.fork(length)

    def keep(self, conversation: Conversation) -> None:
        """As it is now: it may go on growing."""
        room = self.most_bytes - (0 if conversation.prompt_logits is None else conversation.prompt_logits.nbytes)
        cache = conversation.cache
        length = cache.resumable((room - cache.state_bytes) // cache.block_bytes * BLOCK)
        if self.most_bytes and length < len(conversation.keys):
            log.info("only the first %d tokens of this conversation stay cached; see --cache-ram", max(length, 0))
        if length <= 0:
            return
        with _lock:
            new = _Stored(conversation.fork(length, room))
            if sum(each.bytes for each in new.conversation.caches) > room:
                new.conversation.trail = None  # it only helps to guess
            others = [each for each in self._stored if each.shared_with(new.keys) < len(each.keys)]
            self._stored = [*others, new][-MOST_CONVERSATIONS:]
            while self.bytes > self.most_bytes:
                self.drop_oldest()

    def drop_oldest(self, leaving: int = 0) -> bool:
        with _lock:
            return len(self._stored) > leaving and bool(self._stored.pop(0))


class VisionCache:
    """By a view's key in its prompt, which covers the pixels, their shape, and the size that the budget gave them.
    Each projector has a cache of its own."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes = most_bytes
        self._stored: dict[int, np.ndarray] = {}

    @property
    def bytes(self) -> int:
        with _lock:
            return sum(each.nbytes for each in self._stored.values())

    def get(self, key: int) -> np.ndarray | None:
        with _lock:
            if key in self._stored:
                self._stored[key] = self._stored.pop(key)
            return self._stored.get(key)

    def keep(self, key: int, embeddings: np.ndarray) -> None:
        if embeddings.nbytes <= self._most_bytes:
            with _lock:
                self._stored[key] = embeddings
                while self.bytes > self._most_bytes:
                    self.drop_oldest()

    def drop_oldest(self, leaving: int = 0) -> bool:
        with _lock:
            return len(self._stored) > leaving and self._stored.pop(next(iter(self._stored))) is not None
