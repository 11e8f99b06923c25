"""The IQ1, IQ2 and IQ3 formats (i-quants), whose blocks of 256 values are indexes into a fixed grid (a codebook).

An index picks 8 magnitudes (IQ1, IQ2) or 4 (IQ3). Here a group of 8 values is unpacked to one word of nibbles, with the
first four values in the low nibbles. A nibble's low three bits number a magnitude, and its high bit is the sign:
together they index the format's `levels`. `d` is the block's scale.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from qvl_kernels.formats.base import QuantBlock, QuantFormat, SubBlock, field, half, nibbles
from qvl_kernels.isa import LANES
from qvl_kernels.vector import F32, I8, I16, I32, Value, look_up_words

ALL_NEGATIVE = 0x88888888  # the sign bits of a group's nibbles


@functools.cache
def _grid(name: str) -> np.ndarray:
    """Return a format's grid from the `gguf` package, with each entry packed into one word of nibbles."""
    from gguf import quants

    source = getattr(quants, name)
    source.init_grid()
    magnitudes = np.searchsorted(source.grid_map, source.grid.reshape(source.grid_shape))
    return (magnitudes << np.array([0, 8, 16, 24, 4, 12, 20, 28])[: magnitudes.shape[1]]).sum(axis=1)


def _with_parity(signs: Value) -> Value:
    """Extend the seven sign bits in each byte with the eighth, which makes the number of minus signs even."""
    parity = signs ^ signs << 4
    parity ^= parity << 2
    return signs | (parity ^ parity << 1) & 0x80808080


def _sign_bytes(tail: Value) -> Value:
    """Return the four bytes of signs that a word stores as 4 x 7 bits."""
    halves = tail & 0x3FFF | tail << 2 & 0x3FFF0000
    return _with_parity(halves & 0x007F007F | halves << 1 & 0x7F007F00)


def _signs(words: Sequence[Value], number: int) -> Value:
    """Move the 8 signs in byte `number` of these words to the high bits of a group's nibbles.

    Bits 0, 1, 4 and 5 go to the low 16 bits and the others to the high 16. One multiplication then lays two copies of
    each half so far apart that they do not overlap.
    """
    repeated = words[number // 4].view(I8)[np.arange(4 * LANES) // 4 * 4 + number % 4].view(I32)
    return ((repeated & 0x00CC0033).view(I16) * np.tile([0x408, 0x102], LANES)).view(I32) & ALL_NEGATIVE


class GridFormat(QuantFormat):
    """A format whose values are looked up in a grid. A subclass reads the indexes, and then the signs and scales."""

    def indexes(self, block: QuantBlock) -> Iterator[Value]:
        """Yield the block's grid indexes: one for each group of 8 values, or two in IQ3."""
        raise NotImplementedError

    def signs_and_scales(self, block: QuantBlock) -> Iterator[tuple[list[Value], Value]]:
        """Yield for each sub-block the sign bits of its groups' nibbles, and its scale."""
        raise NotImplementedError

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        entries = look_up_words(_grid(self.name), [*self.indexes(block)])
        for group_signs, scale in self.signs_and_scales(block):
            codes = []
            for signs in group_signs:
                magnitudes = next(entries) | next(entries) << 4 if self.name.startswith("IQ3") else next(entries)
                codes += self.codes_of(nibbles([magnitudes | signs]))
            yield SubBlock(codes, scale)


def _scale(d: Value, number: Value) -> Value:
    """Return the scale that a sub-block stores as `number`."""
    return (2 * number + 1).to(F32) * d


class IQ2_XXS(GridFormat):
    """A 66-byte block: f16 d, then for each 32 values a word of four indexes and a word of 4 x 7 signs and a scale."""

    def indexes(self, block: QuantBlock) -> Iterator[Value]:
        words = block.words(2, 16)[0::2]
        return (field(words, n, 8) for n in range(32))

    def signs_and_scales(self, block: QuantBlock) -> Iterator[tuple[list[Value], Value]]:
        d = block.half(0) * 0.125
        for tail in block.words(2, 16)[1::2]:
            signs = [_sign_bytes(tail)]
            yield [_signs(signs, n) for n in range(4)], _scale(d, tail >> 28)


class IQ2_XS(GridFormat):
    """A 74-byte block: f16 d, a 9-bit index and 7 signs for each 8 values, then a scale nibble for each 16 values."""

    def indexes(self, block: QuantBlock) -> Iterator[Value]:
        return (word >> shift & 511 for word in block.words(2, 16) for shift in (0, 16))

    def signs_and_scales(self, block: QuantBlock) -> Iterator[tuple[list[Value], Value]]:
        d = block.half(0) * 0.125
        scales = block.words(66, 2)
        words = block.words(2, 16)
        for first in range(0, 16, 2):  # two sub-blocks' signs take turns in the bytes of one word
            signs = [_with_parity(words[first] >> 9 & 0x007F007F | words[first + 1] >> 1 & 0x7F007F00)]
            for odd in range(2):
                yield [_signs(signs, odd), _signs(signs, odd + 2)], _scale(d, field(scales, first + odd, 4))


class IQ2_S(GridFormat):
    """An 82-byte block of 10-bit indexes with explicit signs.

    It holds f16 d, 32 bytes of indexes, 32 bytes of signs, the high 2 bits of each index, and a scale nibble for each
    16 values.
    """

    def indexes(self, block: QuantBlock) -> Iterator[Value]:
        low = block.words(2, 8)
        high = block.words(66, 2)
        return (field(low, n, 8) | field(high, n, 2) << 8 for n in range(32))

    def signs_and_scales(self, block: QuantBlock) -> Iterator[tuple[list[Value], Value]]:
        d = block.half(0) * 0.125
        signs = block.words(34, 8)
        scales = block.words(74, 2)
        for number in range(16):
            yield [_signs(signs, 2 * number + n) for n in range(2)], _scale(d, field(scales, number, 4))


class IQ3_XXS(GridFormat):
    """A 98-byte block: f16 d, 64 bytes of indexes, then for each 32 values a word of 4 x 7 signs and a scale."""

    def indexes(self, block: QuantBlock) -> Iterator[Value]:
        words = block.words(2, 16)
        return (field(words, n, 8) for n in range(64))

    def signs_and_scales(self, block: QuantBlock) -> Iterator[tuple[list[Value], Value]]:
        d = block.half(0) * 0.25
        for tail in block.words(66, 8):
            signs = [_sign_bytes(tail)]
            yield [_signs(signs, n) for n in range(4)], _scale(d, tail >> 28)


class IQ3_S(GridFormat):
    """A 110-byte block of 9-bit indexes with explicit signs.

    It holds f16 d, 64 bytes of indexes, 8 bytes of their ninth bits, 32 bytes of signs, and a scale nibble for each 32
    values.
    """

    def indexes(self, block: QuantBlock) -> Iterator[Value]:
        low = block.words(2, 16)
        high = block.words(66, 2)
        return (field(low, n, 8) | field(high, n, 1) << 8 for n in range(64))

    def signs_and_scales(self, block: QuantBlock) -> Iterator[tuple[list[Value], Value]]:
        d = block.half(0)
        scales = block.words(106, 1)
        for number, signs in enumerate(block.words(74, 8)):
            yield [_signs([signs], n) for n in range(4)], _scale(d, field(scales, number, 4))


class IQ1_S(GridFormat):
    """A 50-byte block: f16 d, 32 bytes of indexes, then 16 bits for each 32 values.

    The 16 bits are 4 x 3 high index bits, a scale and a sign. The grid holds -1, 0 and 1, and the sign says whether 1/8
    is added to them or subtracted. `levels` counts in eighths.
    """

    def indexes(self, block: QuantBlock) -> Iterator[Value]:
        low = block.words(2, 8)
        tails = block.words(34, 4)
        return (field(low, n, 8) | field([field(tails, n // 4, 16)], n % 4, 3) << 8 for n in range(32))

    def signs_and_scales(self, block: QuantBlock) -> Iterator[tuple[list[Value], Value]]:
        d = block.half(0) * 0.125
        tails = block.words(34, 4)
        for number in range(8):
            tail = field(tails, number, 16)
            yield [-(tail >> 15) & ALL_NEGATIVE] * 4, _scale(d, field([tail], 4, 3))


class IQ1_M(GridFormat):
    """A 56-byte block: 32 bytes of indexes, a nibble for each index, then four 16-bit fields.

    An index's nibble is its 3 high bits and a sign as in IQ1_S. Each 16-bit field holds four 3-bit scales, one for each
    16 values, and one nibble of the f16 d.
    """

    def indexes(self, block: QuantBlock) -> Iterator[Value]:
        low = block.words(0, 8)
        high = block.words(32, 4)
        return (field(low, n, 8) | (field(high, n, 4) & 7) << 8 for n in range(32))

    def signs_and_scales(self, block: QuantBlock) -> Iterator[tuple[list[Value], Value]]:
        high = block.words(32, 4)
        tails = block.words(48, 2)
        d = half(functools.reduce(Value.__or__, [field(tails, 4 * n + 3, 4) << 4 * n for n in range(4)])) * 0.125
        for number in range(16):
            signs = [-field(high, 4 * n + 3, 1) & ALL_NEGATIVE for n in (2 * number, 2 * number + 1)]
            yield signs, _scale(d, field([field(tails, number // 4, 16)], number % 4, 3))
