"""One sequence's keys and values."""

import numpy as np

from qvl_kernels import BLOCK, aligned_bytes, ceil_div


class KvCache:
    """Grows a block at a time. A block holds `BLOCK` tokens for every layer, each layer at its own offset."""

    def __init__(self, block_bytes: int) -> None:
        self.length = 0
        self._block_bytes = block_bytes
        self._blocks: list[np.ndarray] = []
        self.addresses = np.zeros(0, np.int64)

    def bytes_to_hold(self, tokens: int) -> int:
        """Beyond what it has already."""
        return max(0, ceil_div(tokens, BLOCK) - len(self._blocks)) * self._block_bytes

    def make_room(self, tokens: int) -> None:
        if self.bytes_to_hold(tokens):
            self._use(
                self._blocks
                + [aligned_bytes(self._block_bytes) for _ in range(len(self._blocks), ceil_div(tokens, BLOCK))]
            )

    def roll_back(self, length: int) -> None:
        self.length = min(self.length, length)
        self._use(self._blocks[: ceil_div(self.length, BLOCK)])

    def _use(self, blocks: list[np.ndarray]) -> None:
        self._blocks, self.addresses = blocks, np.array([block.ctypes.data for block in blocks], np.int64)
