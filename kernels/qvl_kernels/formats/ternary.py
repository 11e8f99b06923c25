"""Blocks of 256 values that are -1, 0 or 1, with an f16 scale at the end."""

from collections.abc import Iterator
from itertools import islice

from qvl_kernels.formats.base import QuantBlock, QuantFormat, SubBlock, bits
from qvl_kernels.vector import I16, I32, Value


def _digit(word: Value, place: int) -> Value:
    """Each byte is a fraction of 256. This is its base-3 digit at that place after the point."""
    even, odd = ((each * 3**place & 0xFF) * 3 for each in (word.view(I16), word.view(I16) >> 8))
    return (even >> 8 | odd & 0xFF00).view(I32)


class TQ1_0(QuantFormat):
    """54 bytes: 32 and then 16 of five digits each, and 4 of four. In each group, all first digits come first."""

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        groups = ((block.words(0, 8), 5), (block.words(32, 4), 5), (block.words(48, 1), 4))
        scale = block.half(52)
        codes = (_digit(word, place) for words, digits in groups for place in range(digits) for word in words)
        for _ in range(8):
            yield SubBlock([*islice(codes, 8)], scale)


class TQ2_0(QuantFormat):
    """66 bytes: each 32 hold 128 values as bit pairs, the first 32 in the lowest."""

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        scale = block.half(64)
        for offset in (0, 32):
            packed = block.words(offset, 8)
            yield from (SubBlock(bits(packed, shift, 2), scale) for shift in (0, 2, 4, 6))
