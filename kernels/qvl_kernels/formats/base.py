"""What a tensor type is, and the bit work that the types share.

Quantized rows are read a strip at a time, one row to a vector lane. So an `unpack` routine reads like scalar code for
one block, and no sum over a row ever crosses lanes.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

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


class Words(Sequence[Value]):
    """Words that are read when first used, so that until then they take no registers."""

    def __init__(self, read: Callable[[int], Value], numbers: range) -> None:
        self._read = read
        self._numbers = numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, at: Any) -> Any:
        return Words(self._read, self._numbers[at]) if isinstance(at, slice) else self._read(self._numbers[at])


class QuantBlock(NamedTuple):
    """The block at the same place in each of `LANES` rows."""

    rows: Sequence[Pointer]
    start: Value  # in bytes

    def words(self, offset: int, count: int) -> Words:
        """`count` (a power of two) 32-bit words from byte `offset`, each as a vector over the rows."""
        width = min(count, max(LANES // 2, 4))  # loading half a register does part of the transposing for free

        @functools.cache
        def square(number: int) -> list[Value]:
            loaded = [(row + self.start + offset).view(I32).load(number * width, width) for row in self.rows]
            return transpose([join(loaded[each::width]) for each in range(width)])

        return Words(lambda word: square(word // width)[word % width], range(count))

    def half(self, offset: int) -> Value:
        """The f16 at this byte. It may be the block's first or its last."""
        return half(self.words(offset - 2, 1)[0] >> 16 if offset else self.words(0, 1)[0])


class SubBlock(NamedTuple):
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
    levels: tuple[int, ...] = ()  # what each nibble stands for, in the types that are not evenly spaced

    def unpack(self, block: QuantBlock) -> Iterator[SubBlock]:
        """The block's runs, in the order that `run_numbers` gives."""
        raise NotImplementedError

    @property
    def run_numbers(self) -> Sequence[int]:
        """Runs that share bytes should come together, so that few words wait in registers."""
        return range(self.block_values // self.run_values)

    def runs_in_order(self, block: QuantBlock) -> Iterator[SubBlock]:
        waiting = {}
        runs = zip(self.run_numbers, self.unpack(block), strict=True)
        for wanted in sorted(self.run_numbers):
            while wanted not in waiting:
                number, waiting[number] = next(runs)
            yield waiting[wanted]

    def codes_of(self, nibbles: Sequence[Value]) -> list[Value]:
        flip = 0x80 * (self.largest_code > ISA.largest_code)  # a product would flip that bit: now the two cancel
        table = [level + self.zero ^ flip for level in self.levels]
        return [ISA.look_up_bytes(table, word) ^ 0x01010101 * flip for word in nibbles]

    def value(self, run: SubBlock, code: Value | int) -> Value:
        number = (code - self.zero).to(F32) if isinstance(code, Value) else code - self.zero
        return run.scale * number if run.minimum is None else fma(run.scale, number, run.minimum)

    def floats(self, block: QuantBlock) -> Iterator[Value]:
        for run in self.runs_in_order(block):
            yield from (self.value(run, word >> shift & 0xFF) for word in run.codes for shift in (0, 8, 16, 24))


def bits(words: Sequence[Value], lowest: int, count: int) -> list[Value]:
    """The same bits of every byte."""
    return [word >> lowest & 0x01010101 * ((1 << count) - 1) for word in words]


def nibbles(words: Sequence[Value]) -> list[Value]:
    """All the low ones, then all the high ones."""
    return bits(words, 0, 4) + bits(words, 4, 4)


def stacked(low_bits: Sequence[Value], high_bits: Sequence[Value], shift: int = 4) -> list[Value]:
    return [low | high << shift for low, high in zip(low_bits, high_bits, strict=True)]


def field(words: Sequence[Value], number: int, width: int) -> Value:
    """Of the fields of `width` bits that fill these words, lowest first, the one with this number."""
    return words[number * width // 32] >> number * width % 32 & (1 << width) - 1


def spread(word: Value, bit: int) -> Value:
    """The word's lowest four bits, one to a byte, at this bit. The product lays copies of them 7 places apart."""
    return (word & 0xF) * (0x00204081 << bit) & 0x01010101 << bit


def half(word: Value) -> Value:
    """The f16 in the low 16 bits."""
    return ISA.from_half(word.to(I16))
