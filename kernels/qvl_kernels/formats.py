"""How each GGUF tensor type stores its values. Matmul and row lookup are written once, over these.

Rows are read in spans of 256 values. A quantized span is 16 groups of 16 values, and each group gets one vector lane:
its 16 codes lie in that lane of four vectors, beside its scale and its minimum.
"""

from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from qvl_kernels.isa import ISA, LANES
from qvl_kernels.vector import F32, I8, I16, I32, Pointer, Value, fma, join, vector

SPAN = 256
GROUP = 16
PARTS = SPAN // GROUP // LANES  # registers that the groups of a span fill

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

    def write_floats(self, span: Pointer, target: Pointer) -> None:
        """The span's 256 values as f32."""
        raise NotImplementedError


class FloatFormat(Format):
    def floats(self, span: Pointer, offset: int) -> Value:
        if self.name == "F32":
            return span.view(F32).load(offset, LANES)
        bits = span.view(I16).load(offset, LANES)
        return ISA.from_half(bits) if self.name == "F16" else (bits.to(I32, signed=False) << 16).view(F32)

    def write_floats(self, span: Pointer, target: Pointer) -> None:
        for offset in range(0, SPAN, LANES):
            target.store(offset, self.floats(span, offset))


class Groups(NamedTuple):
    """One group to a lane. A value is scale * (code - the format's zero) + minimum."""

    codes: list[Value]  # four i32 vectors: codes 0-3 of each group, one to a byte, then codes 4-7, ...
    scales: Value
    minimums: Value | None = None


@dataclass(frozen=True, repr=False)
class QuantFormat(Format):
    largest_code: int
    zero: int = 0
    scale_values: int = 32  # how many values share a scale
    has_minimums: bool = False

    def unpack(self, span: Pointer, first: np.ndarray) -> Groups:
        """The groups that start at the values numbered `first`."""
        raise NotImplementedError

    def groups(self, span: Pointer, part: int) -> Groups:
        """One register's worth: a span has `PARTS` of them."""
        return self.unpack(span, GROUP * (part * LANES + np.arange(LANES)))

    def offsets(self, groups: Groups, zero: int) -> Value | None:
        """What makes a value scale * code + offset, for codes whose zero is `zero`."""
        if groups.minimums is None:
            return groups.scales * -zero if zero else None
        return fma(groups.scales, -zero, groups.minimums) if zero else groups.minimums

    def write_floats(self, span: Pointer, target: Pointer) -> None:
        for part in range(PARTS):
            groups = self.groups(span, part)
            for lane in range(LANES):
                codes = vector([quarter[lane] for quarter in groups.codes]).view(I8).to(I32, signed=False)
                values = (codes - self.zero).to(F32) * groups.scales[lane]
                target.store(
                    (part * LANES + lane) * GROUP, values if groups.minimums is None else values + groups.minimums[lane]
                )


def _runs(span: Pointer, offsets: np.ndarray) -> list[Value]:
    """For each lane, the 16 bytes at its offset, as four i32 vectors."""
    starts, run_of_lane = np.unique(offsets, return_inverse=True)
    stretches = np.split(starts, np.flatnonzero(np.diff(starts) != 16) + 1)  # adjacent runs are loaded together
    words = join([(span + int(stretch[0])).view(I32).load(0, 4 * len(stretch)) for stretch in stretches])
    return [words[4 * run_of_lane + quarter] for quarter in range(4)]


def _bits(span: Pointer, offsets: np.ndarray, shifts: np.ndarray, count: int) -> list[Value]:
    """`count` bits of each byte of those runs, from bit `shifts` up."""
    return [words >> shifts & 0x01010101 * ((1 << count) - 1) for words in _runs(span, offsets)]


def _halves(span: Pointer, offsets: np.ndarray) -> Value:
    """For each lane, the f16 at its offset."""
    starts, start_of_lane = np.unique(offsets, return_inverse=True)
    return ISA.from_half(vector([(span + int(start)).view(I16)[0] for start in starts])[start_of_lane])


class Q8_0(QuantFormat):
    """34 bytes for 32 values: f16 scale, 32 signed bytes."""

    def unpack(self, span: Pointer, first: np.ndarray) -> Groups:
        block = first // 32 * 34
        return Groups([words ^ 0x80808080 for words in _runs(span, block + 2 + first % 32)], _halves(span, block))


class Q4_K(QuantFormat):
    """144 bytes for 256 values: f16 d, f16 dmin, 12 bytes of 6-bit scales and minimums for each 32, 128 of nibbles.

    32 bytes hold 64 values: the first 32 in the low nibbles.
    """

    def unpack(self, span: Pointer, first: np.ndarray) -> Groups:
        codes = _bits(span, 16 + first // 64 * 32 + first % 32, first // 32 % 2 * 4, 4)
        # Scales 0-3 are the low 6 bits of word 1's bytes. Scales 4-7 join those bytes' top 2 bits to the low nibbles of
        # word 3. Minimums do the same with word 2 and the high nibbles.
        byte, late = first // 32 % 4 * 8, first // 128

        def six_bits(word: int, nibble: int) -> Value:
            own, shared = (span.view(I32)[each].splat(LANES) for each in (word, 3))
            return (own >> byte + 2 * late & np.where(late, 0x30, 0x3F) | shared >> byte + nibble & late * 0xF).to(F32)

        factors = ISA.from_half(span.view(I16).load(0, 4))
        return Groups(codes, six_bits(1, 0) * factors[0], six_bits(2, 4) * -factors[1])


class Q6_K(QuantFormat):
    """210 bytes for 256 values: 128 of low nibbles, 64 of high bit pairs, a signed scale for each 16, f16 d.

    In each half of the block, 64 bytes hold the nibbles of 128 values, and 32 bytes their bit pairs.
    """

    def unpack(self, span: Pointer, first: np.ndarray) -> Groups:
        half, within = first // 128, first % 128
        low = _bits(span, 64 * half + within % 64, within // 64 * 4, 4)
        high = _bits(span, 128 + 32 * half + within % 32, within // 32 * 2, 2)
        scales = span.load(192 + int(first[0]) // 16, LANES).to(F32) * _halves(span, np.full(LANES, 208))
        return Groups([nibbles | pairs << 4 for nibbles, pairs in zip(low, high, strict=True)], scales)


FORMATS: dict[str, Format] = {
    each.name: each
    for each in (
        FloatFormat("F32", 0, 1, 4),
        FloatFormat("F16", 1, 1, 2),
        FloatFormat("BF16", 30, 1, 2),
        Q8_0("Q8_0", 8, 32, 34, largest_code=255, zero=128),
        Q4_K("Q4_K", 12, 256, 144, largest_code=15, has_minimums=True),
        Q6_K("Q6_K", 14, 256, 210, largest_code=63, zero=32, scale_values=16),
    )
}
