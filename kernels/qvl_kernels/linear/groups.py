"""Grouped matmul: which input rows each matrix of a stack multiplies, such as the experts of an MoE layer.

A plain matmul is one group of all tokens.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from qvl_kernels.isa import ISA
from qvl_kernels.program import ceil_div
from qvl_kernels.vector import Index, Int, Ints, Pointer, Value, index, maximum, minimum, select

# How many tokens may share one GEMV pass over the weights. Each size is compiled when it is first used.
BATCH_SIZES = (1, 2, 3, 4, 6, 8) if ISA.registers == 32 else (1, 2, 3, 4)


class Groups(NamedTuple):
    """A division of the output rows into groups of consecutive rows, each with one matrix of the stack.

    Kernels read the arrays at run time, so an earlier kernel of the same program, such as routing, may fill them.
    """

    table: np.ndarray  # int64 [groups, 3]: the matrix, the first row and the row count, which is 0 if unused
    sources: np.ndarray  # int64: for each output row, the input row that it is computed from
    sizes: range  # the row counts that a group may have; kernels skip a group of any other size

    @staticmethod
    @functools.lru_cache(64)
    def one(tokens: int) -> "Groups":
        """Return the single group of a plain matmul."""
        return Groups(
            np.array([[0, 0, tokens]], np.int64), np.arange(tokens, dtype=np.int64), range(tokens, tokens + 1)
        )

    @property
    def mean_size(self) -> int:
        """The mean number of rows in a group, rounded up."""
        return ceil_div(len(self.sources), len(self.table))

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        """The values that `Group.batch_size` can have for these groups."""
        wanted = (ceil_div(tokens, max(1, ceil_div(tokens, BATCH_SIZES[-1]))) for tokens in self.sizes)
        return tuple(sorted({next(size for size in BATCH_SIZES if size >= each) for each in wanted}))

    def split_by_size(self, limit: int) -> tuple["Groups", "Groups"]:
        """Return the groups of at most `limit` rows, and the larger ones. Only their `sizes` differ."""
        count = max(0, limit + 1 - self.sizes.start)
        return self._replace(sizes=self.sizes[:count]), self._replace(sizes=self.sizes[count:])

    def in_order(self) -> "Groups":
        """Return the same groups for inputs that are already in group order, such as these groups' own output."""
        return self._replace(sources=Groups.one(len(self.sources)).sources)

    def with_items(self, items: int) -> tuple[int, tuple[Any, ...]]:
        """Return a job's number of work items, given `items` for each group, and its `GroupsArgs` values."""
        return len(self.table) * items, (self.table, self.sources, self.sizes[0], self.sizes[-1], items)


class Group(NamedTuple):
    """One group, as a kernel sees it."""

    number: Value  # its row in the table of groups
    matrix: Value  # its matrix in the stack
    first: Value  # its first output row
    tokens: Value
    sources: Pointer  # the input row of each of its tokens

    def source(self, token: Value) -> Value:
        """Return a token's input row. Tokens past the last repeat it."""
        return self.sources[minimum(token, self.tokens - 1)]

    def first_packed(self, largest_tile: Index) -> Value:
        """Return the position of its first token among the packed ones, where each group has room to pad a tile."""
        return self.first + self.number * largest_tile

    @property
    def batch_size(self) -> Value:
        """The size from `BATCH_SIZES` that covers its tokens in the fewest GEMV batches, as evenly as possible."""
        count = maximum((self.tokens + BATCH_SIZES[-1] - 1) // BATCH_SIZES[-1], 1)
        size = index(BATCH_SIZES[-1])
        for smaller in reversed(BATCH_SIZES[:-1]):
            size = select(count * smaller < self.tokens, size, smaller)
        return size


class GroupsArgs(NamedTuple):
    """`Groups` as a kernel sees them."""

    table: Ints
    sources: Ints
    min_size: Int
    max_size: Int
    items: Int  # work items for each group

    def locate(self, item: Value) -> tuple[Group, Value]:
        """Return a work item's group, and its number within the group. A skipped group has 0 tokens."""
        number = item // self.items
        matrix, first, tokens = (self.table[3 * number + field] for field in range(3))
        tokens = select((tokens >= self.min_size) & (tokens <= self.max_size), tokens, 0)
        return Group(number, matrix, first, tokens, self.sources + first), item % self.items
