"""Attention over a ragged batch: several sequences, each with its own blocks of a paged KV cache.

`attend` is the entry point. `blocks.py` has the layout of the KV blocks, and `kernels.py` the flash attention kernel.
`int8.py` has both again for a quantized vision tower.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qvl_kernels.attention.blocks import BLOCK, STORAGES, HeadLayout
from qvl_kernels.attention.int8 import Int8Layout, find_key_scales, int8_attention, store_int8_kv
from qvl_kernels.attention.kernels import ITEM_ROWS, attention, merge_splits, store_kv
from qvl_kernels.operands import fast_operands
from qvl_kernels.program import Compute, Program, ceil_div

MAX_HEAD_SIZE = 512
MAX_SPLITS = 16
MERGED_FLOATS = 8192  # one work item merges all of a token's heads if their partial sums are no more than this


@dataclass(frozen=True)
class Heads:
    """The shape of one layer's attention heads, and the number types of its KV cache."""

    count: int
    kv_count: int
    size: int
    key_type: str = "f32"
    value_type: str = "f32"

    @property
    def fault(self) -> str | None:
        """The reason why the kernels cannot run this shape, or None if they can."""
        if self.count % self.kv_count or self.count // self.kv_count > ITEM_ROWS:
            return f"its {self.count} heads cannot share {self.kv_count} KV heads"
        return None if 2 <= self.size <= MAX_HEAD_SIZE else f"its head size is {self.size}"

    @property
    def layout(self) -> HeadLayout | Int8Layout:
        """The layout of one KV head's part of a block."""
        if self.key_type == "int8":  # only for `Windows`
            return Int8Layout(self.size)
        return HeadLayout(self.size, STORAGES[self.key_type], STORAGES[self.value_type])

    @property
    def block_bytes(self) -> int:
        """The bytes that one layer's keys and values take for `BLOCK` tokens."""
        return self.kv_count * self.layout.bytes


class AttentionBatch:
    """Attention metadata: which rows of a batch belong to which sequence, and where its KV blocks are.

    Programs read it at run time, so a recorded program can be reused after another call of `place`.
    """

    def __init__(
        self, lengths: Sequence[int], heads: Heads, causal: bool, pasts: Sequence[int] = (), stepwise: bool = False
    ) -> None:
        """Describe a batch in which each sequence has `lengths[i]` new tokens.

        `pasts` estimates the cached lengths that `place` will get, so that work over many keys is cut into short steps.
        A `stepwise` batch is for decode: each token's sums round as they would alone, and `place` may be given other
        lengths, with no more tokens in all.
        """
        self._lengths = lengths
        self.tokens = sum(lengths)
        self.causal = causal
        self.stepwise = stepwise
        # Roughly how many (query, key) pairs each head scores.
        self.pairs = sum(length**2 for length in lengths) / (1 + causal) + sum(map(operator.mul, lengths, pasts))
        self._range_tokens = ITEM_ROWS // (heads.count // heads.kv_count)
        ranges = self.tokens if stepwise else sum(ceil_div(length, self._range_tokens) for length in lengths)
        self.table = np.zeros((ranges, 5), np.int64)  # each row is a `kernels.QueryRange`
        self.ranges = np.zeros(1, np.int64)  # how many of the rows are in use
        self._blocks: Sequence[np.ndarray] = ()

    def place(self, pasts: Sequence[int], blocks: Sequence[np.ndarray], lengths: Sequence[int] = ()) -> None:
        """Set each sequence's number of cached tokens, and its block table: the int64 addresses of its KV blocks."""
        lengths = lengths if lengths and self.stepwise else self._lengths
        rows = []
        first = 0
        for past, table, length in zip(pasts, blocks, lengths, strict=True):
            if len(table) * BLOCK < past + length or first + length > self.tokens:
                raise ValueError("a sequence has too few blocks for its tokens, or the batch too few rows")
            for start in range(0, length, self._range_tokens):
                end = min(start + self._range_tokens, length)
                visible = past + (end if self.causal else length)
                rows.append((first + start, end - start, past + start, visible, table.ctypes.data))
            first += length
        self._blocks = blocks
        self.table[: len(rows)] = rows
        self.ranges[0] = len(rows)


class Windows(AttentionBatch):
    """A batch for bidirectional attention within windows of consecutive rows, as in a vision tower.

    Keys and values are stored in `memory`, and last for one call of `attend`.
    """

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
        """Return the size of the `memory` that windows of these lengths need."""
        return sum(ceil_div(length, BLOCK) for length in lengths) * heads.block_bytes

    @staticmethod
    def heads(count: int, size: int, compute: Compute) -> Heads:
        """Return a tower's heads, with the fastest number type allowed. It is never f16, which a tower can overflow."""
        if compute.exact:
            number_type = "f32"
        else:
            number_type = "int8" if compute.coarse and Int8Layout.supports(size) else str(fast_operands())
        return Heads(count, count, size, number_type, number_type)


def attend(
    program: Program,
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    heads: Heads,
    sequences: AttentionBatch,
    layer_offset: int = 0,
) -> np.ndarray:
    """Append `k` and `v` to the KV cache, then overwrite `q` with its attention over the cache, and return it.

    `layer_offset` is where this layer's heads start within each block, in bytes.
    """
    tokens = sequences.tokens
    kv_shape = (len(q), heads.kv_count * heads.size)
    if q.shape != (tokens, heads.count * heads.size) or not k.shape == v.shape == kv_shape:
        raise ValueError(f"{q.shape}, {k.shape} and {v.shape} do not fit {tokens} tokens of {heads}")
    program.keep(sequences)
    batch = (sequences.table, sequences.ranges, layer_offset)
    items = len(sequences.table) * heads.kv_count
    cost = 4.0 * q.shape[1] * sequences.pairs  # two multiply-adds for each pair and dimension
    layout = heads.layout
    if isinstance(layout, Int8Layout):
        key_scales = program.bytes(4 * heads.count * layout.size)
        program.add(find_key_scales(layout=layout), heads.count, q, k, key_scales)
        program.add(store_int8_kv(layout=layout), items, k, v, key_scales, batch)
        program.add(int8_attention(layout=layout), items, q, key_scales, batch, cost=cost, arithmetic="int8")
        return q
    # A stepwise batch has a new number of query ranges in each run.
    counted: dict[str, Any] = {"times": sequences.ranges} if sequences.stepwise else {}
    items = heads.kv_count if sequences.stepwise else items
    program.add(store_kv(layout=layout), items, k, v, batch, **counted)
    splits = 1 if program.compute.exact else _key_splits(items, program.compute.threads)
    partials = program.rows(tokens * heads.count * splits if splits > 1 else 1, 2 + heads.size)
    arguments = (q, batch, heads.count // heads.kv_count, sequences.causal, splits, partials)
    arithmetic = str(layout.keys.operands)
    program.add(attention(layout=layout), items * splits, *arguments, cost=cost, arithmetic=arithmetic, **counted)
    if splits > 1:
        item_heads = heads.count if heads.count * splits * heads.size <= MERGED_FLOATS else 1
        merge = merge_splits(head_size=heads.size)
        program.add(merge, tokens * heads.count // item_heads, q, splits, partials, item_heads)
    return q


def _key_splits(items: int, threads: int) -> int:
    """Return among how many work items to share the keys of each of `items` (split-KV, or flash decoding).

    It is the fewest that keep the threads about as busy as any number could.
    """
    rounds = {splits: ceil_div(items * splits, threads) / splits for splits in range(1, MAX_SPLITS + 1)}
    return next(splits for splits in rounds if items >= 4 * threads or rounds[splits] <= 1.15 * min(rounds.values()))
