"""One sequence's paged KV cache, whose blocks are shared copy-on-write between sequences with a common prefix."""

import contextlib
import math
import mmap
from collections.abc import Sequence
from typing import Self

import numpy as np

from qvl_kernels import BLOCK, SegmentBoundaries, ceil_div


def new_block(size: int, whole: bool = False) -> np.ndarray:
    """Return `size` zeroed bytes, memory-mapped so that the system gets them back as soon as they are dropped.

    Set `whole` if all of the block will be written. It then asks for huge pages.
    """
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError:
        raise MemoryError from None
    if whole and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


class KvCache:
    """The keys and values of one sequence, in blocks. A block holds `BLOCK` tokens, each layer at its own offset.

    Forks share their blocks. A cache that is about to write a slot that another may use copies that block first. A
    forward pass calls `prepare`, `begin` and `advance`, in that order.

    `checkpoint_hints` are lengths at which a fork is likely to be wanted. They, `SegmentBoundaries` and the methods
    that do nothing here matter only to a `HybridCache`.
    """

    state_bytes = 0  # the size of one recurrent state; see `HybridCache`

    def __init__(self, block_bytes: int) -> None:
        self.length = 0  # in tokens
        self.block_bytes = block_bytes
        self._shared_slots = 0  # the token slots below this may be in use by another cache
        self._blocks: list[np.ndarray] = []
        self.addresses = np.zeros(0, np.int64)  # the block table that the attention kernels read

    @property
    def memory(self) -> dict[int, int]:
        """The size in bytes of each allocation, by address, so that callers can count shared blocks once."""
        return dict.fromkeys(self.addresses.tolist(), self.block_bytes)

    @property
    def bytes(self) -> int:
        """The memory that it holds, including what it shares with forks."""
        return sum(self.memory.values())

    def _blocks_kept(self) -> int:
        """Return how many blocks stay when the next token is written. A shared block is replaced by a copy."""
        return self.length // BLOCK if self.length < self._shared_slots else len(self._blocks)

    def bytes_to_hold(self, tokens: int, checkpoint_hints: Sequence[int] = ()) -> int:
        """Return how many more bytes it must allocate to reach a length of `tokens`."""
        return max(0, ceil_div(tokens, BLOCK) - self._blocks_kept()) * self.block_bytes

    def bytes_to_verify(self, tokens: int) -> int:
        """Return how many more bytes it must allocate to verify `tokens` new speculative tokens."""
        return KvCache.bytes_to_hold(self, self.length + tokens)

    def prepare(
        self, tokens: int, checkpoint_hints: Sequence[int] = (), speculative: bool = False
    ) -> SegmentBoundaries:
        """Allocate room for `tokens` more tokens. Nothing is lost if the forward pass then never runs.

        If they are `speculative`, `truncate` can roll back to any of them afterwards.
        """
        kept = self._blocks_kept()
        needed = ceil_div(self.length + tokens, BLOCK)
        if needed > kept:
            new = [new_block(self.block_bytes) for _ in range(kept, needed)]
            if kept * BLOCK < self.length:
                new[0][:] = self._blocks[kept]
            self._set_blocks(self._blocks[:kept] + new)
        self._shared_slots = min(self._shared_slots, self.length)
        return []

    def begin(self) -> None:
        """Drop whatever the forward pass is about to overwrite, so that an interrupted pass leaves nothing corrupt."""

    def advance(self, tokens: int) -> None:
        """Commit the tokens of a forward pass that has finished."""
        self.length += tokens

    def truncate(self, length: int) -> None:
        """Roll back to `length`, which must be `resumable` or lie among the last pass's speculative tokens."""
        self.length = length

    def drop_spares(self) -> None:
        """Free the buffers that it keeps for reuse in speculative decoding."""

    def checkpoint(self) -> None:
        """Keep the current length `resumable` after more tokens are added."""

    def release_checkpoints(self) -> None:
        """Stop keeping checkpoints in memory. A later fork gets those that an earlier fork still holds."""

    def resumable(self, length: int) -> int:
        """Return the longest prefix, of at most `length` tokens, that can be forked or rolled back to."""
        return min(length, self.length)

    def fork(self, length: int, max_bytes: float = math.inf) -> "KvCache":
        """Return a new cache that shares this one's first `length` tokens.

        It leaves out optional checkpoints that would take it beyond `max_bytes`.
        """
        other = KvCache(self.block_bytes)
        self._share(length, other)
        return other

    def _share(self, length: int, other: Self) -> None:
        """Give `other` the blocks of the first `length` tokens, and mark them copy-on-write in both caches."""
        other._set_blocks(self._blocks[: ceil_div(length, BLOCK)])
        other.length = length
        other._shared_slots = len(other._blocks) * BLOCK
        self._shared_slots = max(self._shared_slots, length)

    def _set_blocks(self, blocks: list[np.ndarray]) -> None:
        self._blocks = blocks
        self.addresses = np.array([block.ctypes.data for block in blocks], np.int64)
