"""The formats whose blocks are 32 values with one scale (Q8_0, Q4_0 and the like), and NVFP4.

In a block's 16 bytes of nibbles, the low nibbles are the first 16 values and the high nibbles are the last 16.
"""

from collections.abc import Iterator

from qvl_kernels.formats.base import QuantBlock, QuantFormat, SubBlock, Words, field, half, nibbles, spread
from qvl_kernels.vector import F32, Value, select


class Q8_0(QuantFormat):
    """A 34-byte block: f16 scale, 32 signed bytes."""

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        yield SubBlock([word ^ 0x80808080 for word in block.words(2, 8)], block.half(0))


class Q4_0(QuantFormat):
    """An 18-byte block: f16 scale, 16 bytes of nibbles."""

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        yield SubBlock(nibbles(block.words(2, 4)), block.half(0))


class Q4_1(QuantFormat):
    """A 20-byte block: f16 scale, f16 minimum, 16 bytes of nibbles."""

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        [factors] = block.words(0, 1)
        yield SubBlock(nibbles(block.words(4, 4)), half(factors), half(factors >> 16))


def _five_bit_codes(high: Value, packed: Words) -> list[Value]:
    """Combine 32 packed nibbles with a word that holds the fifth bit of each."""
    return [low | spread(high >> 4 * word, 4) for word, low in enumerate(nibbles(packed))]


class Q5_0(QuantFormat):
    """A 22-byte block: f16 scale, 32 high bits, 16 bytes of nibbles."""

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        first, second = block.words(0, 2)
        yield SubBlock(_five_bit_codes(first >> 16 | second << 16, block.words(6, 4)), half(first))


class Q5_1(QuantFormat):
    """A 24-byte block: f16 scale, f16 minimum, 32 high bits, 16 bytes of nibbles."""

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        factors, high = block.words(0, 2)
        yield SubBlock(_five_bit_codes(high, block.words(8, 4)), half(factors), half(factors >> 16))


class IQ4_NL(QuantFormat):
    """An 18-byte block: f16 scale, 16 bytes of nibbles that index `levels`."""

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        yield SubBlock(self.codes_of(nibbles(block.words(2, 4))), block.half(0))


class MXFP4(QuantFormat):
    """A 17-byte block: an exponent byte e, for a scale of 2^(e - 128), and 16 bytes of nibbles that index `levels`."""

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        exponent = block.words(0, 1)[0] & 0xFF
        scale = select(exponent < 2, exponent + 1 << 21, exponent - 1 << 23)  # e = 0 and 1 give subnormal scales
        yield SubBlock(self.codes_of(nibbles(block.words(1, 4))), scale.view(F32))


class NVFP4(QuantFormat):
    """A 36-byte block of 64 values: four unsigned E4M3 scales, then 8 bytes of nibbles for each sub-block of 16."""

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        scales = block.words(0, 1)
        packed = block.words(4, 8)
        for number in range(4):
            yield SubBlock(
                self.codes_of(nibbles(packed[2 * number : 2 * number + 2])), _half_of_e4m3(field(scales, number, 8))
            )


def _half_of_e4m3(byte: Value) -> Value:
    """Decode an unsigned E4M3 float and halve it, because `levels` holds the FP4 values doubled.

    0x7F would be NaN, and counts as 0.
    """
    magnitude = byte & 0x7F
    normal = ((magnitude << 20) + (119 << 23)).view(F32)  # 119 is f32's bias, minus E4M3's 7, minus 1 to halve
    scale = select(magnitude < 8, magnitude.to(F32) * 2.0**-10, normal)
    return select(byte.equals(0x7F), 0.0 * scale, scale)
