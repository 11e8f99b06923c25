"""The K-quants and IQ4_XS: super-blocks of 256 values, whose sub-blocks have small integer scales.

A sub-block's scale is its integer times the block's f16 factor `d`. Its minimum, if it has one, is another integer
times `-dmin`.
"""

from collections.abc import Iterator

from qvl_kernels.formats.base import QuantBlock, QuantFormat, SubBlock, Words, bits, field, half, nibbles, stacked
from qvl_kernels.vector import F32, Value


class BitPairs(QuantFormat):
    """A format with sub-blocks of 16 values, which stores two bits of each value in a field of 64 bytes.

    Each 32 of those bytes hold 128 values, with the first 32 values in the lowest two bits.
    """

    sub_block_order = (0, 4, 2, 6, 1, 5, 3, 7, 8, 12, 10, 14, 9, 13, 11, 15)

    def bit_pairs(self, packed: Words) -> Iterator[tuple[int, list[Value]]]:
        """Yield each sub-block's number and its 2-bit values, in the order of `sub_block_order`."""
        return (
            (number, bits(packed[number // 8 * 8 + number % 2 * 4 :][:4], number % 8 // 2 * 2, 2))
            for number in self.sub_block_order
        )


class Q2_K(BitPairs):
    """An 84-byte block: a scale nibble and a minimum nibble per 16 values, 64 bytes of bit pairs, f16 d, f16 dmin."""

    scale_codes = range(16)

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        heads = block.words(0, 4)
        [factors] = block.words(80, 1)
        d = half(factors)
        minus_dmin = -half(factors >> 16)
        for number, codes in self.bit_pairs(block.words(16, 16)):
            yield SubBlock(
                codes, field(heads, 2 * number, 4).to(F32) * d, field(heads, 2 * number + 1, 4).to(F32) * minus_dmin
            )


class Q3_K(BitPairs):
    """A 110-byte block: 32 bytes of high bits, 64 bytes of bit pairs, 12 bytes of scales, f16 d.

    Bit i of byte j is the high bit of value 32i + j. Each 16 values have a scale, which is a 6-bit number minus 32.
    Eight bytes hold the scales' low nibbles, and four hold their high bit pairs.
    """

    scale_codes = range(-32, 32)

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        high = block.words(0, 8)
        (_, *low_scales, high_scales) = block.words(92, 4)
        d = block.half(108)
        scales = stacked(nibbles(low_scales), [bits([high_scales], shift, 2)[0] for shift in (0, 2, 4, 6)])
        for number, pairs in self.bit_pairs(block.words(32, 16)):
            codes = stacked(pairs, bits(high[number % 2 * 4 :][:4], number // 2, 1), shift=2)
            yield SubBlock(codes, (field(scales, number, 8) - 32).to(F32) * d)


class Q4_K(QuantFormat):
    """A 144-byte block: f16 d, f16 dmin, 12 bytes of 6-bit scales and minimums, 128 bytes of nibbles.

    Each 32 values have a scale and a minimum. Scales 0-3 are the low 6 bits of the first four of the 12 bytes. Scales
    4-7 join those bytes' top 2 bits to the low nibbles of the last four bytes. Minimums do the same with the middle
    four bytes and the high nibbles of the last four. Each 32 bytes of nibbles hold 64 values, the first 32 in the low
    nibbles.
    """

    scale_codes = range(64)

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        factors, *heads, tails = block.words(0, 4)
        d = half(factors)
        minus_dmin = -half(factors >> 16)
        scales, minimums = (
            [head & 0x3F3F3F3F, head >> 2 & 0x30303030 | tails >> shift & 0x0F0F0F0F]
            for head, shift in zip(heads, (0, 4), strict=True)
        )
        packed = block.words(self.block_bytes - 128, 32)
        for number in range(8):
            scale, minimum = (field(words, number, 8).to(F32) for words in (scales, minimums))
            yield SubBlock(bits(packed[number // 2 * 8 :][:8], number % 2 * 4, 4), scale * d, minimum * minus_dmin)


class Q5_K(Q4_K):
    """A 176-byte block: Q4_K's layout with 32 bytes of high bits before the nibbles.

    Bit i of each of those bytes is the high bit of a value in sub-block i.
    """

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        high = block.words(16, 8)
        for number, sub_block in enumerate(super().unpack(block)):
            yield sub_block._replace(codes=stacked(sub_block.codes, bits(high, number, 1)))


class Q6_K(BitPairs):
    """A 210-byte block: 128 bytes of low nibbles, 64 bytes of high bit pairs, an int8 scale per 16 values, f16 d.

    Each 64 bytes of nibbles hold 128 values, the first 64 in the low nibbles.
    """

    scale_codes = range(-128, 128)

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        packed = block.words(0, 32)
        scales = block.words(192, 4)
        d = block.half(208)
        for number, high in self.bit_pairs(block.words(128, 16)):
            low = bits(packed[number // 8 * 16 + number % 4 * 4 :][:4], number % 8 // 4 * 4, 4)
            yield SubBlock(stacked(low, high), ((field(scales, number, 8) ^ 0x80) - 0x80).to(F32) * d)


class IQ4_XS(QuantFormat):
    """A 136-byte block: f16 d, the scales' high bit pairs, their low nibbles, then IQ4_NL's nibbles per 32 values."""

    scale_codes = range(-32, 32)

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        (head, low_scales) = block.words(0, 2)
        packed = block.words(8, 32)
        d = half(head)
        for number in range(8):
            scale = (field([low_scales], number, 4) | field([head], 8 + number, 2) << 4) - 32
            yield SubBlock(self.codes_of(nibbles(packed[4 * number :][:4])), scale.to(F32) * d)
