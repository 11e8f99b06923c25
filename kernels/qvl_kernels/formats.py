"""How each GGUF tensor type stores its values. Matmul and row lookup are written once, over these.

Quantized rows are read a strip at a time, one row to a vector lane. So an `unpack` routine reads like scalar code for
one block, and no sum over a row ever crosses lanes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from qvl_kernels.isa import ISA, LANES
from qvl_kernels.lanes import transpose
from qvl_kernels.vector import F32, I16, I32, Index, Pointer, Value, fma, join

Count = TypeVar("Count", int, Value)


@dataclass(frozen=True, repr=False)
class Format:
    name: str
    type_id: int  # in a GGUF header
    block_values: int
    block_bytes: int

    def __repr__(self) -> str:
        return self.name

    def bytes_of(self, values: Count) -> Count:
        return values // self.block_values * self.block_bytes


class FloatFormat(Format):
    def floats(self, row: Pointer, column: Index, mask: Value | None = None) -> Value:
        """`LANES` neighbours in one row."""
        if self.name == "F32":
            return row.view(F32).load(column, LANES, mask)
        bits = row.view(I16).load(column, LANES, mask)
        return ISA.from_half(bits) if self.name == "F16" else (bits.to(I32, signed=False) << 16).view(F32)


class Block(NamedTuple):
    """The block at the same place in each of `LANES` rows."""

    rows: Sequence[Pointer]
    start: Value  # in bytes

    def words(self, offset: int, count: int) -> list[Value]:
        """`count` 32-bit words from byte `offset`, each as a vector over the rows."""
        width, words = min(count, LANES, 8), []  # loads of up to 32 bytes do part of the transposing for free
        for at in range(offset, offset + 4 * count, 4 * width):
            loaded = [(row + self.start + at).view(I32).load(0, width) for row in self.rows]
            words += transpose([join(loaded[each::width]) for each in range(width)])
        return words


class Run(NamedTuple):
    """Values that share a scale. Each is scale * (code - the format's zero) + minimum."""

    codes: list[Value]  # four to a word
    scale: Value
    minimum: Value | None = None


@dataclass(frozen=True, repr=False)
class QuantFormat(Format):
    largest_code: int
    zero: int = 0
    run_values: int = 32
    has_minimums: bool = False

    def unpack(self, block: Block) -> Iterator[Run]:
        """In order. Reading only what the next run needs keeps the rest out of registers."""
        raise NotImplementedError

    def value(self, run: Run, code: Value | int) -> Value:
        number = (code - self.zero).to(F32) if isinstance(code, Value) else code - self.zero
        return run.scale * number if run.minimum is None else fma(run.scale, number, run.minimum)

    def floats(self, block: Block) -> Iterator[Value]:
        for run in self.unpack(block):
            yield from (self.value(run, word >> shift & 0xFF) for word in run.codes for shift in (0, 8, 16, 24))


def _bits(words: Sequence[Value], lowest: int, count: int) -> list[Value]:
    """The same bits of every byte."""
    return [word >> lowest & 0x01010101 * ((1 << count) - 1) for word in words]


def _stacked(nibbles: Sequence[Value], high_bits: Sequence[Value]) -> list[Value]:
    return [low | high << 4 for low, high in zip(nibbles, high_bits, strict=True)]


def _half(word: Value) -> Value:
    """The f16 in the low 16 bits."""
    return ISA.from_half(word.to(I16))


class Q8_0(QuantFormat):
    """34 bytes for 32 values: f16 scale, 32 signed bytes."""

    def unpack(self, block: Block) -> Iterator[Run]:
        yield Run([word ^ 0x80808080 for word in block.words(2, 8)], _half(*block.words(0, 1)))


class Q5_0(QuantFormat):
    """22 bytes for 32 values: f16 scale, 32 high bits, 16 bytes of nibbles with the first 16 values in the low ones."""

    def unpack(self, block: Block) -> Iterator[Run]:
        [high], packed = block.words(2, 1), block.words(6, 4)
        nibbles = _bits(packed, 0, 4) + _bits(packed, 4, 4)
        # The product copies four bits 7 places apart, which leaves one of them at bit 4 of each byte.
        codes = [low | (high >> 4 * word & 0xF) * 0x02040810 & 0x10101010 for word, low in enumerate(nibbles)]
        yield Run(codes, _half(*block.words(0, 1)))


class Q4_K(QuantFormat):
    """144 bytes for 256 values: f16 d, f16 dmin, 12 bytes of 6-bit scales and minimums for each 32, 128 of nibbles.

    Scales 0-3 are the low 6 bits of four bytes. Scales 4-7 join those bytes' top 2 bits to the low nibbles of the last
    four. Minimums do the same with the middle four, and the high nibbles. 32 bytes of nibbles hold 64 values, the first
    32 in the low ones.
    """

    def unpack(self, block: Block) -> Iterator[Run]:
        factors, *heads, nibbles = block.words(0, 4)
        d, minus_dmin = _half(factors), -_half(factors >> 16)
        scales, minimums = (
            [head & 0x3F3F3F3F, head >> 2 & 0x30303030 | nibbles >> shift & 0x0F0F0F0F]
            for head, shift in zip(heads, (0, 4), strict=True)
        )
        for run in range(8):
            if run % 2 == 0:
                packed = block.words(self.block_bytes - 128 + 16 * run, 8)
            scale, minimum = ((words[run // 4] >> run % 4 * 8 & 0xFF).to(F32) for words in (scales, minimums))
            yield Run(_bits(packed, run % 2 * 4, 4), scale * d, minimum * minus_dmin)


class Q5_K(Q4_K):
    """176 bytes: Q4_K with 32 more before its nibbles, in which bit i is the high bit of a value in run i."""

    def unpack(self, block: Block) -> Iterator[Run]:
        high = block.words(16, 8)
        for number, run in enumerate(super().unpack(block)):
            yield run._replace(codes=_stacked(run.codes, _bits(high, number, 1)))


class Q6_K(QuantFormat):
    """210 bytes for 256 values: 128 of low nibbles, 64 of high bit pairs, a signed scale for each 16, f16 d.

    In each half of the block, 64 bytes hold the nibbles of 128 values, and 32 bytes their bit pairs.
    """

    def unpack(self, block: Block) -> Iterator[Run]:
        scales, d = block.words(192, 4), _half(block.words(206, 1)[0] >> 16)
        for run in range(16):
            if run % 8 == 0:
                nibbles, pairs = block.words(8 * run, 16), block.words(128 + 4 * run, 8)
            low = _bits(nibbles[run % 4 * 4 :][:4], run % 8 // 4 * 4, 4)
            high = _bits(pairs[run % 2 * 4 :][:4], run % 8 // 2 * 2, 2)
            scale = (scales[run // 4] >> run % 4 * 8 & 0xFF ^ 0x80) - 0x80
            yield Run(_stacked(low, high), scale.to(F32) * d)


FORMATS: dict[str, Format] = {
    each.name: each
    for each in (
        FloatFormat("F32", 0, 1, 4),
        FloatFormat("F16", 1, 1, 2),
        FloatFormat("BF16", 30, 1, 2),
        Q8_0("Q8_0", 8, 32, 34, largest_code=255, zero=128),
        Q5_0("Q5_0", 6, 32, 22, largest_code=31, zero=16),
        Q4_K("Q4_K", 12, 256, 144, largest_code=15, has_minimums=True),
        Q5_K("Q5_K", 13, 256, 176, largest_code=31, has_minimums=True),
        Q6_K("Q6_K", 14, 256, 210, largest_code=63, zero=32, run_values=16),
    )
}
