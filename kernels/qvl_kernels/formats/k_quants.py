"""Blocks of 256 values, in runs whose scales are small integers times the block's own factor, d."""

from collections.abc import Iterator

from qvl_kernels.formats.base import QuantBlock, QuantFormat, SubBlock, Words, bits, field, half, nibbles, stacked
from qvl_kernels.vector import F32, Value


class BitPairs(QuantFormat):
    """Runs of 16, with two bits of each value in 64 bytes. Each 32 hold 128 values, the first 32 lowest."""

    run_numbers = (0, 4, 2, 6, 1, 5, 3, 7, 8, 12, 10, 14, 9, 13, 11, 15)

    def bit_pairs(self, packed: Words) -> Iterator[tuple[int, list[Value]]]:
        return ((run, bits(packed[run // 8 * 8 + run % 2 * 4 :][:4], run % 8 // 2 * 2, 2)) for run in self.run_numbers)


class Q2_K(BitPairs):
    """84 bytes: a scale nibble and a minimum nibble for each 16, 64 bytes of bit pairs, f16 d, f16 dmin."""

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        heads = block.words(0, 4)
        [factors] = block.words(80, 1)
        d = half(factors)
        minus_dmin = -half(factors >> 16)
        for run, codes in self.bit_pairs(block.words(16, 16)):
            yield SubBlock(
                codes, field(heads, 2 * run, 4).to(F32) * d, field(heads, 2 * run + 1, 4).to(F32) * minus_dmin
            )


class Q3_K(BitPairs):
    """110 bytes: 32 in which bit i is the high bit of value 32i + byte, 64 of bit pairs, 12 of scales, f16 d.

    A scale, one for each 16, is 6 bits less 32. Eight bytes hold their low nibbles, and four their high bit pairs.
    """

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        high = block.words(0, 8)
        (_, *low_scales, high_scales) = block.words(92, 4)
        d = block.half(108)
        scales = stacked(nibbles(low_scales), [bits([high_scales], shift, 2)[0] for shift in (0, 2, 4, 6)])
        for run, pairs in self.bit_pairs(block.words(32, 16)):
            codes = stacked(pairs, bits(high[run % 2 * 4 :][:4], run // 2, 1), shift=2)
            yield SubBlock(codes, (field(scales, run, 8) - 32).to(F32) * d)


class Q4_K(QuantFormat):
    """144 bytes: f16 d, f16 dmin, 12 bytes of 6-bit scales and minimums for each 32, 128 of nibbles.

    Scales 0-3 are the low 6 bits of four bytes. Scales 4-7 join those bytes' top 2 bits to the low nibbles of the last
    four. Minimums do the same with the middle four, and the high nibbles. 32 bytes of nibbles hold 64 values, the first
    32 in the low ones.
    """

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        factors, *heads, tails = block.words(0, 4)
        d = half(factors)
        minus_dmin = -half(factors >> 16)
        scales, minimums = (
            [head & 0x3F3F3F3F, head >> 2 & 0x30303030 | tails >> shift & 0x0F0F0F0F]
            for head, shift in zip(heads, (0, 4), strict=True)
        )
        packed = block.words(self.block_bytes - 128, 32)
        for run in range(8):
            scale, minimum = (field(words, run, 8).to(F32) for words in (scales, minimums))
            yield SubBlock(bits(packed[run // 2 * 8 :][:8], run % 2 * 4, 4), scale * d, minimum * minus_dmin)


class Q5_K(Q4_K):
    """176 bytes: Q4_K with 32 more before its nibbles, in which bit i is the high bit of a value in run i."""

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        high = block.words(16, 8)
        for number, run in enumerate(super().unpack(block)):
            yield run._replace(codes=stacked(run.codes, bits(high, number, 1)))


class Q6_K(BitPairs):
    """210 bytes: 128 of low nibbles, 64 of high bit pairs, a signed scale for each 16, f16 d.

    Each 64 bytes of nibbles hold 128 values, the first 64 in the low ones.
    """

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        packed = block.words(0, 32)
        scales = block.words(192, 4)
        d = block.half(208)
        for run, high in self.bit_pairs(block.words(128, 16)):
            low = bits(packed[run // 8 * 16 + run % 4 * 4 :][:4], run % 8 // 4 * 4, 4)
            yield SubBlock(stacked(low, high), ((field(scales, run, 8) ^ 0x80) - 0x80).to(F32) * d)


class IQ4_XS(QuantFormat):
    """136 bytes: f16 d, the scales' high bit pairs, their low nibbles, and for each 32 values IQ4_NL's nibbles."""

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        (head, low_scales) = block.words(0, 2)
        packed = block.words(8, 32)
        d = half(head)
        for run in range(8):
            scale = (field([low_scales], run, 4) | field([head], 8 + run, 2) << 4) - 32
            yield SubBlock(self.codes_of(nibbles(packed[4 * run :][:4])), scale.to(F32) * d)
