"""The base classes of tensor types, and the bit manipulation that their dequantization shares.

Quantized weights are read a strip of `LANES` rows at a time, one row in each vector lane. So an `unpack` method reads
like scalar code for one block, and no sum over a row ever crosses lanes.

A "code" is a weight's quantized value as an unsigned integer, and a "word" is 32 bits.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

from qvl_kernels.isa import ISA, LANES
from qvl_kernels.lanes import transpose
from qvl_kernels.vector import F32, I16, I32, Index, Pointer, Value, fma, join

Count = TypeVar("Count", int, Value)


@dataclass(frozen=True, repr=False)
class Format:
    """A GGUF tensor type, which stores a row as blocks of `block_values` values in `block_bytes` bytes each."""

    name: str
    type_id: int  # the type's number in a GGUF header
    block_values: int
    block_bytes: int

    def __repr__(self) -> str:
        return self.name

    def bytes_of(self, values: Count) -> Count:
        """Return the size in bytes of `values` values, which must be a whole number of blocks."""
        return values // self.block_values * self.block_bytes


class FloatFormat(Format):
    """An unquantized tensor type: F32, F16 or BF16."""

    def floats(self, row: Pointer, column: Index, mask: Value | None = None) -> Value:
        """Load `LANES` consecutive values of one row as f32, starting at `column`."""
        if self.name == "F32":
            return row.view(F32).load(column, LANES, mask)
        bits = row.view(I16).load(column, LANES, mask)
        return ISA.from_half(bits) if self.name == "F16" else (bits.to(I32, signed=False) << 16).view(F32)


class Words(Sequence[Value]):
    """A lazy sequence of words. Each is loaded when first used, so that until then it takes no register."""

    def __init__(self, read: Callable[[int], Value], numbers: range) -> None:
        self._read = read
        self._numbers = numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, at: Any) -> Any:
        return Words(self._read, self._numbers[at]) if isinstance(at, slice) else self._read(self._numbers[at])


class QuantBlock(NamedTuple):
    """The quantized blocks at the same offset in each of `LANES` rows."""

    rows: Sequence[Pointer]
    start: Value  # the block's offset within each row, in bytes

    def words(self, offset: int, count: int) -> Words:
        """Return `count` (a power of two) 32-bit words from byte `offset`, each as a vector with one lane per row."""
        width = min(count, max(LANES // 2, 4))  # loading half a register does part of the transposing for free

        @functools.cache
        def square(number: int) -> list[Value]:
            loaded = [(row + self.start + offset).view(I32).load(number * width, width) for row in self.rows]
            return transpose([join(loaded[first::width]) for first in range(width)])

        return Words(lambda word: square(word // width)[word % width], range(count))

    def half(self, offset: int) -> Value:
        """Return the f16 at byte `offset` as f32.

        It may be the block's first or last field: no load leaves the block.
        """
        return half(self.words(offset - 2, 1)[0] >> 16 if offset else self.words(0, 1)[0])


class SubBlock(NamedTuple):
    """The values of a block that share a scale. Each is scale * (code - the format's `zero`) + minimum."""

    codes: list[Value]  # four codes in each word, one in each byte
    scale: Value
    minimum: Value | None = None


@dataclass(frozen=True, repr=False)
class QuantFormat(Format):
    """A block-quantized tensor type. A subclass describes its byte layout by implementing `unpack`."""

    largest_code: int  # codes lie within 0..largest_code
    zero: int = 0  # the zero point, which is subtracted from each code
    sub_block_values: int = 32  # values in a sub-block
    has_minimums: bool = False  # whether each sub-block has a minimum as well as a scale
    levels: tuple[int, ...] = ()  # the integer that each nibble stands for, in the non-linear types
    # The multiples of a block's factor that a sub-block's scale may be, in the blocks of 256 that qvl writes.
    scale_codes: ClassVar[range] = range(0)

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        """Yield the block's sub-blocks, in the order that `sub_block_order` gives."""
        raise NotImplementedError

    @property
    def sub_block_order(self) -> Sequence[int]:
        """The numbers of the sub-blocks, in the order in which `unpack` yields them.

        Sub-blocks that share bytes should be adjacent, so that few words wait in registers.
        """
        return range(self.block_values // self.sub_block_values)

    def sub_blocks_in_order(self, block: QuantBlock) -> Iterator[SubBlock]:
        """Yield the block's sub-blocks in the order of their values in the row."""
        waiting = {}
        sub_blocks = zip(self.sub_block_order, self.unpack(block), strict=True)
        for wanted in sorted(self.sub_block_order):
            while wanted not in waiting:
                number, waiting[number] = next(sub_blocks)
            yield waiting[wanted]

    def codes_of(self, nibbles: Sequence[Value]) -> list[Value]:
        """Map words that hold a nibble in each byte to codes, by looking each nibble up in `levels`."""
        # Matmul flips the top bit of codes that are too wide for the CPU, to make them signed. Flipping it in the table
        # and again after the lookup changes nothing, but that second flip and matmul's cancel at compile time.
        flip = 0x80 * (self.largest_code > ISA.largest_code)
        table = [level + self.zero ^ flip for level in self.levels]
        return [ISA.look_up_bytes(table, word) ^ 0x01010101 * flip for word in nibbles]

    def value(self, sub_block: SubBlock, code: Value | int) -> Value:
        """Dequantize one code of a sub-block to f32."""
        number = (code - self.zero).to(F32) if isinstance(code, Value) else code - self.zero
        return (
            sub_block.scale * number if sub_block.minimum is None else fma(sub_block.scale, number, sub_block.minimum)
        )

    def floats(self, block: QuantBlock) -> Iterator[Value]:
        """Dequantize a block, yielding its values in order, each as an f32 vector with a lane for each row."""
        for sub_block in self.sub_blocks_in_order(block):
            yield from (
                self.value(sub_block, word >> shift & 0xFF) for word in sub_block.codes for shift in (0, 8, 16, 24)
            )


def bits(words: Sequence[Value], lowest: int, count: int) -> list[Value]:
    """Extract `count` bits from every byte of these words, starting at bit `lowest`."""
    return [word >> lowest & 0x01010101 * ((1 << count) - 1) for word in words]


def nibbles(words: Sequence[Value]) -> list[Value]:
    """Return the low nibbles of all the words, then their high nibbles, one nibble in each byte."""
    return bits(words, 0, 4) + bits(words, 4, 4)


def stacked(low_bits: Sequence[Value], high_bits: Sequence[Value], shift: int = 4) -> list[Value]:
    """Combine the low and high bits of codes, word by word: low | high << shift."""
    return [low | high << shift for low, high in zip(low_bits, high_bits, strict=True)]


def field(words: Sequence[Value], number: int, width: int) -> Value:
    """Extract bit field `number` from words that are packed with fields of `width` bits, lowest first."""
    return words[number * width // 32] >> number * width % 32 & (1 << width) - 1


def spread(word: Value, bit: int) -> Value:
    """Move the word's lowest four bits to position `bit` of its four bytes, one bit to each byte.

    The multiplication lays copies of the four bits 7 places apart.
    """
    return (word & 0xF) * (0x00204081 << bit) & 0x01010101 << bit


def half(word: Value) -> Value:
    """Return the f16 in the word's low 16 bits as f32."""
    return ISA.from_half(word.to(I16))
