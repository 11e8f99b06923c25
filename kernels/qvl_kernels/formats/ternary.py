"""The ternary formats: blocks of 256 values that are -1, 0 or 1, with an f16 scale at the end."""

from collections.abc import Iterator
from itertools import islice

from qvl_kernels.formats.base import QuantBlock, QuantFormat, SubBlock, bits
from qvl_kernels.vector import I16, I32, Value


def _digit(word: Value, place: int) -> Value:
    """Extract a base-3 digit from each byte: the one at `place` after the point, reading the byte as byte / 256."""
    even, odd = ((lanes * 3**place & 0xFF) * 3 for lanes in (word.view(I16), word.view(I16) >> 8))
    return (even >> 8 | odd & 0xFF00).view(I32)


class TQ1_0(QuantFormat):
    """A 54-byte block: groups of 32 and 16 bytes with five base-3 digits each, 4 bytes with four each, f16 scale.

    Within a group, the values are the first digits of all its bytes, then the second digits, and so on.
    """

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        groups = ((block.words(0, 8), 5), (block.words(32, 4), 5), (block.words(48, 1), 4))
        scale = block.half(52)
        codes = (_digit(word, place) for words, digits in groups for place in range(digits) for word in words)
        for _ in range(8):
            yield SubBlock([*islice(codes, 8)], scale)


class TQ2_0(QuantFormat):
    """A 66-byte block: 64 bytes of bit pairs, f16 scale.

    Each 32 bytes hold 128 values, with the first 32 values in the lowest two bits.
    """

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        scale = block.half(64)
        for offset in (0, 32):
            packed = block.words(offset, 8)
            yield from (SubBlock(bits(packed, shift, 2), scale) for shift in (0, 2, 4, 6))
