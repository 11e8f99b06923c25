"""Which inputs meet which matrix of a stack, such as a layer's experts. A plain product is one group of all tokens."""

import functools
from typing import Any, NamedTuple

import numpy as np

from qvl_kernels.isa import ISA
from qvl_kernels.program import ceil_div
from qvl_kernels.vector import Index, Int, Ints, Pointer, Value, index, maximum, minimum, select

# How many tokens may share one direct reading of the weights. Each count is compiled, so others are rounded up.
BATCHES = (1, 2, 3, 4, 6, 8) if ISA.registers == 32 else (1, 2, 3, 4)


class Groups(NamedTuple):
    """Each group is a run of the output's rows. Kernels read the arrays as they run, so one may fill them first."""

    table: np.ndarray  # int64 [groups, 3]: the matrix, the first row, and how many rows; none in a spare group
    sources: np.ndarray  # int64, for each row of the output: the row of the inputs that it comes from
    sizes: range  # of rows, that a group may have. One of another size is passed over.

    @staticmethod
    @functools.lru_cache(64)
    def one(tokens: int) -> "Groups":
        return Groups(
            np.array([[0, 0, tokens]], np.int64), np.arange(tokens, dtype=np.int64), range(tokens, tokens + 1)
        )

    @property
    def typical(self) -> int:
        return ceil_div(len(self.sources), len(self.table))

    def parted(self, few: int) -> tuple["Groups", "Groups"]:
        """Those of at most so many rows, and the others."""
        count = max(0, few + 1 - self.sizes.start)
        return self._replace(sizes=self.sizes[:count]), self._replace(sizes=self.sizes[count:])

    def in_order(self) -> "Groups":
        """For inputs that are the output of these groups."""
        return self._replace(sources=Groups.one(len(self.sources)).sources)

    def with_pieces(self, pieces: int) -> tuple[int, tuple[Any, ...]]:
        """From the pieces of one group, those of a job, and its `Grouping` argument."""
        return len(self.table) * pieces, (self.table, self.sources, self.sizes[0], self.sizes[-1], pieces)


class Group(NamedTuple):
    number: Value
    matrix: Value
    first: Value
    tokens: Value
    sources: Pointer

    def source(self, token: Value) -> Value:
        """Tokens past the last repeat it."""
        return self.sources[minimum(token, self.tokens - 1)]

    def first_packed(self, largest_tile: Index) -> Value:
        """Among packed tokens, where each group has room to fill up its last tile."""
        return self.first + self.number * largest_tile

    @property
    def batch(self) -> Value:
        """The size that takes its tokens in the fewest and the most even batches."""
        count = maximum((self.tokens + BATCHES[-1] - 1) // BATCHES[-1], 1)
        size = index(BATCHES[-1])
        for smaller in reversed(BATCHES[:-1]):
            size = select(count * smaller < self.tokens, size, smaller)
        return size


class Grouping(NamedTuple):
    table: Ints
    sources: Ints
    least: Int
    most: Int
    pieces: Int  # of each group

    def locate(self, piece: Value) -> tuple[Group, Value]:
        """A piece's group, and its number within that."""
        number = piece // self.pieces
        matrix, first, tokens = (self.table[3 * number + field] for field in range(3))
        tokens = select((tokens >= self.least) & (tokens <= self.most), tokens, 0)
        return Group(number, matrix, first, tokens, self.sources + first), piece % self.pieces
