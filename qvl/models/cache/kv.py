"""One sequence's keys and values."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import numpy as np

from qvl_kernels import BLOCK, SegmentBoundaries, ceil_div


def new_block(size: int, whole: bool = False) -> np.ndarray:
    """Zeros. Mapped, not from the heap, so that the system has the memory back the moment that it is dropped.

    One that will be written `whole` asks for huge pages.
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
    """Grows a block at a time. A block holds `BLOCK` tokens for every layer, each layer at its own offset.

    Forks share their blocks. Whichever is about to write a slot that another may use copies that block first.
    `checkpoint_hints` are lengths at which a fork is likely to be wanted. They and `SegmentBoundaries` matter only to a `HybridCache`.
    """

    state_bytes = 0

    def __init__(self, block_bytes: int) -> None:
        self.length = 0
        self.block_bytes = block_bytes
        self._shared_slots = 0
        self._blocks: list[np.ndarray] = []
        self.addresses = np.zeros(0, np.int64)

    @property
    def memory(self) -> dict[int, int]:
        """The bytes at each address that it holds."""
        return dict.fromkeys(self.addresses.tolist(), self.block_bytes)

    @property
    def bytes(self) -> int:
        return sum(self.memory.values())

    def _blocks_kept(self) -> int:
        """When the next token is written."""
        return self.length // BLOCK if self.length < self._shared_slots else len(self._blocks)

    def bytes_to_hold(self, tokens: int, checkpoint_hints: Sequence[int] = ()) -> int:
        """Beyond what it has already."""
        return max(0, ceil_div(tokens, BLOCK) - self._blocks_kept()) * self.block_bytes

    def bytes_to_try(self, tokens: int) -> int:
        """For so many more that are tentative."""
        return KvCache.bytes_to_hold(self, self.length + tokens)

    def prepare(
        self, tokens: int, checkpoint_hints: Sequence[int] = (), speculative: bool = False
    ) -> SegmentBoundaries:
        """Make room for so many more. Nothing is lost if they never come. `speculative` ones can then be cut back."""
        kept = self._blocks_kept()
        needed = ceil_div(self.length + tokens, BLOCK)
        if needed > kept:
            new = [new_block(self.block_bytes) for _ in range(kept, needed)]
            if kept * BLOCK < self.length:
                new[0][:] = self._blocks[kept]
            self._use(self._blocks[:kept] + new)
        self._shared_slots = min(self._shared_slots, self.length)
        return []

    def begin(self) -> None:
        """Let go of whatever they are about to overwrite."""

    def advance(self, tokens: int) -> None:
        self.length += tokens

    def truncate(self, length: int) -> None:
        """To a length that is `resumable`, or among the tentative tokens that came last."""
        self.length = length

    def drop_spares(self) -> None:
        """Give back the memory that it keeps for tentative tokens."""

    def checkpoint(self) -> None:
        """So that the present length stays `resumable`."""

    def resumable(self, length: int) -> int:
        """The longest fork that there can be, up to this length."""
        return min(length, self.length)

    def fork(self, length: int, max_bytes: float = math.inf) -> "KvCache":
        """Another with this one's first `length` tokens. Beyond `max_bytes`, it takes only what it must."""
        other = KvCache(self.block_bytes)
        self._share(length, other)
        return other

    def _share(self, length: int, other: "KvCache") -> None:
        other._use(self._blocks[: ceil_div(length, BLOCK)])
        other.length = length
        other._shared_slots = len(other._blocks) * BLOCK
        self._shared_slots = max(self._shared_slots, length)

    def _use(self, blocks: list[np.ndarray]) -> None:
        self._blocks = blocks
        self.addresses = np.array([block.ctypes.data for block in blocks], np.int64)
