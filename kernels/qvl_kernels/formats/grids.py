"""The IQ1, IQ2 and IQ3 formats (i-quants), whose blocks of 256 values are indexes into a fixed grid (a codebook).

An index picks 8 magnitudes (IQ1, IQ2) or 4 (IQ3). Here a group of 8 values is unpacked to one word of nibbles, with the
first four values in the low nibbles. A nibble's low three bits number a magnitude, and its high bit is the sign:
together they index the format's `levels`. `d` is the block's scale.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from qvl_kernels.formats.base import QuantBlock, QuantFormat, SubBlock, field, half, nibbles, spread
from qvl_kernels.vector import F32, Value, look_up_words


@functools.cache
def _grid(name: str) -> np.ndarray:
    """Return a format's grid from the `gguf` package, with each entry packed into one word of nibbles."""
    from gguf import quants

    source = getattr(quants, name)
    source.init_grid()
    magnitudes = np.searchsorted(source.grid_map, source.grid.reshape(source.grid_shape))
    return (magnitudes << np.array([0, 8, 16, 24, 4, 12, 20, 28])[: magnitudes.shape[1]]).sum(axis=1)


def _with_parity(signs: Value) -> Value:
    """Extend seven stored sign bits with the eighth, which makes the number of minus signs even."""
    parity = signs ^ signs >> 4
    parity ^= parity >> 2
    return signs | (parity ^ parity >> 1) << 7


class GridFormat(QuantFormat):
    """A format whose values are looked up in a grid."""

    def group(self, indexes: Sequence[Value], signs: Value) -> list[Value]:
        """Return the codes of 8 values, given one or two grid indexes and a byte of signs."""
        first, *second = (look_up_words(_grid(self.name), index) for index in indexes)
        magnitudes = first | second[0] << 4 if second else first
        return self.codes_of(nibbles([magnitudes | spread(signs, 3) | spread(signs >> 4, 7)]))


def _sub_block(groups: Sequence[list[Value]], d: Value, scale: Value) -> SubBlock:
    """Join groups of codes into a sub-block, whose scale is (2 * scale + 1) * d."""
    return SubBlock([word for group in groups for word in group], (2 * scale + 1).to(F32) * d)


class IQ2_XXS(GridFormat):
    """A 66-byte block: f16 d, then for each 32 values a word of four indexes and a word of 4 x 7 signs and a scale."""

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        d = block.half(0) * 0.125
        for number in range(8):
            indexes, tail = block.words(2 + 8 * number, 2)
            groups = [self.group([field([indexes], n, 8)], _with_parity(field([tail], n, 7))) for n in range(4)]
            yield _sub_block(groups, d, tail >> 28)


class IQ2_XS(GridFormat):
    """A 74-byte block: f16 d, a 9-bit index and 7 signs for each 8 values, then a scale nibble for each 16 values."""

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        d = block.half(0) * 0.125
        packed = block.words(2, 16)
        scales = block.words(66, 2)
        for number in range(16):
            entries = [field(packed, 2 * number + n, 16) for n in range(2)]
            yield _sub_block(
                [self.group([entry & 511], _with_parity(entry >> 9)) for entry in entries], d, field(scales, number, 4)
            )


class IQ2_S(GridFormat):
    """An 82-byte block of 10-bit indexes with explicit signs.

    It holds f16 d, 32 bytes of indexes, 32 bytes of signs, the high 2 bits of each index, and a scale nibble for each
    16 values.
    """

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        d = block.half(0) * 0.125
        low = block.words(2, 8)
        signs = block.words(34, 8)
        tail = block.words(66, 4)
        for number in range(16):
            groups = [
                self.group([field(low, n, 8) | field(tail, n, 2) << 8], field(signs, n, 8))
                for n in (2 * number, 2 * number + 1)
            ]
            yield _sub_block(groups, d, field(tail[2:], number, 4))


class IQ3_XXS(GridFormat):
    """A 98-byte block: f16 d, 64 bytes of indexes, then for each 32 values a word of 4 x 7 signs and a scale."""

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        d = block.half(0) * 0.25
        for number, tail in enumerate(block.words(66, 8)):
            words = block.words(2 + 8 * number, 2)
            indexes = [field(words, n, 8) for n in range(8)]
            groups = [self.group(indexes[2 * n :][:2], _with_parity(field([tail], n, 7))) for n in range(4)]
            yield _sub_block(groups, d, tail >> 28)


class IQ3_S(GridFormat):
    """A 110-byte block of 9-bit indexes with explicit signs.

    It holds f16 d, 64 bytes of indexes, 8 bytes of their ninth bits, 32 bytes of signs, and a scale nibble for each 32
    values.
    """

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        d = block.half(0)
        high = block.words(66, 2)
        scales = block.words(106, 1)
        for number, signs in enumerate(block.words(74, 8)):
            low = block.words(2 + 8 * number, 2)
            indexes = [field(low, n, 8) | field(high, 8 * number + n, 1) << 8 for n in range(8)]
            groups = [self.group(indexes[2 * n :][:2], field([signs], n, 8)) for n in range(4)]
            yield _sub_block(groups, d, field(scales, number, 4))


class IQ1_S(GridFormat):
    """A 50-byte block: f16 d, 32 bytes of indexes, then 16 bits for each 32 values.

    The 16 bits are 4 x 3 high index bits, a scale and a sign. The grid holds -1, 0 and 1, and the sign says whether 1/8
    is added to them or subtracted. `levels` counts in eighths.
    """

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        d = block.half(0) * 0.125
        tails = block.words(34, 4)
        for number, low in enumerate(block.words(2, 8)):
            tail = field(tails, number, 16)
            groups = [self.group([field([low], n, 8) | field([tail], n, 3) << 8], -(tail >> 15)) for n in range(4)]
            yield _sub_block(groups, d, field([tail], 4, 3))


class IQ1_M(GridFormat):
    """A 56-byte block: 32 bytes of indexes, a nibble for each index, then four 16-bit fields.

    An index's nibble is its 3 high bits and a sign as in IQ1_S. Each 16-bit field holds four 3-bit scales, one for each
    16 values, and one nibble of the f16 d.
    """

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        low = block.words(0, 8)
        high = block.words(32, 4)
        tails = block.words(48, 2)
        d = half(functools.reduce(Value.__or__, [field(tails, 4 * n + 3, 4) << 4 * n for n in range(4)])) * 0.125
        for number in range(16):
            groups = [
                self.group([field(low, n, 8) | (field(high, n, 4) & 7) << 8], -field(high, 4 * n + 3, 1))
                for n in (2 * number, 2 * number + 1)
            ]
            yield _sub_block(groups, d, field([field(tails, number // 4, 16)], number % 4, 3))
