"""Attention over a ragged batch: several sequences, each with its own blocks of keys and values."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qvl_kernels.attention.blocks import BLOCK, STORAGES, HeadLayout
from qvl_kernels.attention.kernels import PIECE_ROWS, attention, merge_splits, store_kv
from qvl_kernels.operands import fast_operands
from qvl_kernels.program import Program, ceil_div

LARGEST_HEAD = 512


@dataclass(frozen=True)
class Heads:
    """The shape of one layer's attention, and the number types of its stored keys and values."""

    count: int
    kv_count: int
    size: int
    key_type: str = "f32"
    value_type: str = "f32"

    @property
    def fault(self) -> str | None:
        """Why the kernels cannot run this shape."""
        if self.count % self.kv_count or self.count // self.kv_count > PIECE_ROWS:
            return f"its {self.count} heads cannot share {self.kv_count} KV heads"
        return None if 2 <= self.size <= LARGEST_HEAD else f"its head size is {self.size}"

    @property
    def layout(self) -> HeadLayout:
        return HeadLayout(self.size, STORAGES[self.key_type], STORAGES[self.value_type])

    @property
    def block_bytes(self) -> int:
        """What `BLOCK` tokens take."""
        return self.kv_count * self.layout.bytes


class AttentionBatch:
    """Which rows of a batch belong to which sequence. Programs read it as they run, so it may be placed again."""

    def __init__(
        self, lengths: Sequence[int], heads: Heads, causal: bool, pasts: Sequence[int] = (), apart: bool = False
    ) -> None:
        """`pasts` is roughly what they will be placed with, so that work over many keys is cut into short steps.
        Each token that is `apart` splits its keys among the threads as it would alone, so its sums round alike."""
        self.lengths = lengths
        self.causal = causal
        self.pairs = sum(length**2 for length in lengths) / (1 + causal) + sum(map(operator.mul, lengths, pasts))
        run_tokens = 1 if apart else PIECE_ROWS // (heads.count // heads.kv_count)
        self._runs = [
            (sequence, start, min(run_tokens, length - start))
            for sequence, length in enumerate(lengths)
            for start in range(0, length, run_tokens)
        ]
        self.shares = 1 if apart else len(self._runs)  # of the work, for each KV head
        self.table = np.zeros((len(self._runs), 5), np.int64)  # see `kernels.Run`
        self._blocks: Sequence[np.ndarray] = ()

    def place(self, pasts: Sequence[int], blocks: Sequence[np.ndarray]) -> None:
        """For each sequence, how many tokens it has stored already, and the int64 addresses of its blocks."""
        if any(
            len(each) * BLOCK < past + length for each, past, length in zip(blocks, pasts, self.lengths, strict=True)
        ):
            raise ValueError("a sequence has too few blocks for its tokens")
        self._blocks = blocks
        first_token = 0
        for row, (sequence, start, tokens) in enumerate(self._runs):
            visible = pasts[sequence] + (start + tokens if self.causal else self.lengths[sequence])
            self.table[row] = first_token, tokens, pasts[sequence] + start, visible, blocks[sequence].ctypes.data
            first_token += tokens


class Windows(AttentionBatch):
    """Consecutive runs of rows that each attend to themselves, both ways. Their keys and values last for one call."""

    def __init__(self, lengths: Sequence[int], heads: Heads, memory: np.ndarray) -> None:
        super().__init__(lengths, heads, causal=False)
        if len(memory) < self.bytes_needed(lengths, heads):
            raise ValueError("too little memory for these windows")
        self._memory = memory
        ends = np.cumsum([ceil_div(length, BLOCK) for length in lengths])
        addresses = memory.ctypes.data + heads.block_bytes * np.arange(ends[-1], dtype=np.int64)
        self.place([0] * len(lengths), np.split(addresses, ends[:-1]))

    @staticmethod
    def bytes_needed(lengths: Sequence[int], heads: Heads) -> int:
        return sum(ceil_div(length, BLOCK) for length in lengths) * heads.block_bytes

    @staticmethod
    def number_type(exact: bool) -> str:
        """Never f16: a vision tower's values can overflow it."""
        return "f32" if exact else str(fast_operands())


def attend(
    program: Program,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    heads: Heads,
    sequences: AttentionBatch,
    layer_offset: int = 0,
) -> np.ndarray:
    """Store k and v at `layer_offset` in the sequences' blocks, then replace q by its attention over all stored."""
    tokens = sum(sequences.lengths)
    kv_shape = (len(q), heads.kv_count * heads.size)
    if q.shape != (tokens, heads.count * heads.size) or not k.shape == v.shape == kv_shape:
        raise ValueError(f"{q.shape}, {k.shape} and {v.shape} do not fit {tokens} tokens of {heads}")
    program.keep(sequences)
    runs = (sequences.table, len(sequences.table), layer_offset)
    pieces = len(sequences.table) * heads.kv_count
    program.add(store_kv(layout=heads.layout), pieces, k, v, runs)

    # Too few pieces for the threads, as in decoding: split the keys as well.
    splits = 1 if program.compute.exact else ceil_div(program.compute.threads, sequences.shares * heads.kv_count)
    partials = program.rows(tokens * heads.count * splits if splits > 1 else 1, 2 + heads.size)
    cost = 4.0 * q.shape[1] * sequences.pairs  # of a query and a key
    arguments = (q, runs, heads.count // heads.kv_count, sequences.causal, splits, partials)
    program.add(
        attention(layout=heads.layout),
        pieces * splits,
        *arguments,
        cost=cost,
        arithmetic=str(heads.layout.keys.operands),
    )
    if splits > 1:
        program.add(merge_splits(head_size=heads.size), tokens, q, splits, partials)
    return q
