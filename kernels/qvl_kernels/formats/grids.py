"""Blocks of 256 values in which an index picks 8 magnitudes (IQ1, IQ2) or 4 (IQ3) from a fixed grid.

Here a group of 8 values is one word of nibbles, the first four in the low ones. A nibble's low three bits number a
magnitude, and its high bit is the sign: together they pick from the format's `levels`.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from qvl_kernels.formats.base import QuantBlock, QuantFormat, SubBlock, field, half, nibbles, spread
from qvl_kernels.vector import F32, Value, look_up_words


@functools.cache
def _grid(name: str) -> np.ndarray:
    """The `gguf` package's table, an entry to a word."""
    from gguf import quants

    source = getattr(quants, name)
    source.init_grid()
    magnitudes = np.searchsorted(source.grid_map, source.grid.reshape(source.grid_shape))
    return (magnitudes << np.array([0, 8, 16, 24, 4, 12, 20, 28])[: magnitudes.shape[1]]).sum(axis=1)


def _with_parity(signs: Value) -> Value:
    """Seven signs are stored. The eighth makes the number of minuses even."""
    parity = signs ^ signs >> 4
    parity ^= parity >> 2
    return signs | (parity ^ parity >> 1) << 7


class GridFormat(QuantFormat):
    def group(self, indexes: Sequence[Value], signs: Value) -> list[Value]:
        """The codes of 8 values, from one index or two, and a byte of signs."""
        first, *second = (look_up_words(_grid(self.name), index) for index in indexes)
        magnitudes = first | second[0] << 4 if second else first
        return self.codes_of(nibbles([magnitudes | spread(signs, 3) | spread(signs >> 4, 7)]))


def _run(groups: Sequence[list[Value]], d: Value, scale: Value) -> SubBlock:
    """Stored scales count the odd numbers."""
    return SubBlock([word for group in groups for word in group], (2 * scale + 1).to(F32) * d)


class IQ2_XXS(GridFormat):
    """66 bytes: f16 d, then for each 32 values a word of four indexes, and one of 4 x 7 signs and a scale."""

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        d = block.half(0) * 0.125
        for run in range(8):
            indexes, tail = block.words(2 + 8 * run, 2)
            groups = [self.group([field([indexes], n, 8)], _with_parity(field([tail], n, 7))) for n in range(4)]
            yield _run(groups, d, tail >> 28)


class IQ2_XS(GridFormat):
    """74 bytes: f16 d, for each 8 values a 9-bit index and 7 signs, and a scale nibble for each 16."""

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        d = block.half(0) * 0.125
        packed = block.words(2, 16)
        scales = block.words(66, 2)
        for run in range(16):
            halves = [field(packed, 2 * run + n, 16) for n in range(2)]
            yield _run([self.group([each & 511], _with_parity(each >> 9)) for each in halves], d, field(scales, run, 4))


class IQ2_S(GridFormat):
    """82 bytes: f16 d, 32 of indexes, 32 of signs, the indexes' high bit pairs, and a scale nibble for each 16."""

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        d = block.half(0) * 0.125
        low = block.words(2, 8)
        signs = block.words(34, 8)
        tail = block.words(66, 4)
        for run in range(16):
            groups = [
                self.group([field(low, n, 8) | field(tail, n, 2) << 8], field(signs, n, 8))
                for n in (2 * run, 2 * run + 1)
            ]
            yield _run(groups, d, field(tail[2:], run, 4))


class IQ3_XXS(GridFormat):
    """98 bytes: f16 d, 64 of indexes, then for each 32 values a word of 4 x 7 signs and a scale."""

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        d = block.half(0) * 0.25
        for run, tail in enumerate(block.words(66, 8)):
            words = block.words(2 + 8 * run, 2)
            indexes = [field(words, n, 8) for n in range(8)]
            groups = [self.group(indexes[2 * n :][:2], _with_parity(field([tail], n, 7))) for n in range(4)]
            yield _run(groups, d, tail >> 28)


class IQ3_S(GridFormat):
    """110 bytes: f16 d, 64 of indexes, 8 of their ninth bits, 32 of signs, and a scale nibble for each 32."""

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        d = block.half(0)
        high = block.words(66, 2)
        scales = block.words(106, 1)
        for run, signs in enumerate(block.words(74, 8)):
            low = block.words(2 + 8 * run, 2)
            indexes = [field(low, n, 8) | field(high, 8 * run + n, 1) << 8 for n in range(8)]
            groups = [self.group(indexes[2 * n :][:2], field([signs], n, 8)) for n in range(4)]
            yield _run(groups, d, field(scales, run, 4))


class IQ1_S(GridFormat):
    """50 bytes: f16 d, 32 of indexes, then 16 bits for each 32 values: 4 x 3 high index bits, a scale, a sign.

    The grid holds -1, 0 and 1, and the sign adds 1/8 to them or takes it away. `levels` counts in eighths.
    """

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        d = block.half(0) * 0.125
        tails = block.words(34, 4)
        for run, low in enumerate(block.words(2, 8)):
            tail = field(tails, run, 16)
            groups = [self.group([field([low], n, 8) | field([tail], n, 3) << 8], -(tail >> 15)) for n in range(4)]
            yield _run(groups, d, field([tail], 4, 3))


class IQ1_M(GridFormat):
    """56 bytes: 32 of indexes, a nibble for each (3 high bits and IQ1_S's sign), then four times 16 bits: a 3-bit scale
    for each 16 values, and a nibble of the f16 d."""

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        low = block.words(0, 8)
        high = block.words(32, 4)
        tails = block.words(48, 2)
        d = half(functools.reduce(Value.__or__, [field(tails, 4 * n + 3, 4) << 4 * n for n in range(4)])) * 0.125
        for run in range(16):
            groups = [
                self.group([field(low, n, 8) | (field(high, n, 4) & 7) << 8], -field(high, 4 * n + 3, 1))
                for n in (2 * run, 2 * run + 1)
            ]
            yield _run(groups, d, field([field(tails, run // 4, 16)], run % 4, 3))
