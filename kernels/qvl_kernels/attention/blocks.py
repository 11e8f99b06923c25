"""The KV cache's layout: blocks of 64 tokens, arranged as the attention kernel's register tiles read them.

For each KV head a block holds its keys as [dimension][token], then its values as [token][dimension]. In bf16, two
neighbours along the first axis share a 32-bit word.
"""

import math
from dataclasses import dataclass

from qvl_kernels.functions import round_to_int
from qvl_kernels.isa import ISA, LANES
from qvl_kernels.lanes import reduce
from qvl_kernels.operands import Operands
from qvl_kernels.program import ceil_div, round_up
from qvl_kernels.vector import F32, I8, I16, I32, Index, Pointer, Value, bits_of, constant, join, maximum, select

BLOCK = 64  # tokens in one block of the KV cache


class Storage:
    """How keys or values are stored in one number type. This base class is f32.

    A `region` is one head's keys, or its values, in a block, and a `slot` is a token's position in the block. `size` is
    the head size rounded up to a multiple of 16; the extra dimensions hold zeros.
    """

    name = "f32"
    operands = Operands.F32
    element = F32

    def __str__(self) -> str:
        return self.name

    def region_bytes(self, size: int) -> int:
        """Return the bytes that one head's keys, or its values, take in a block."""
        return BLOCK * size * bits_of(self.element) // 8

    def narrow(self, floats: Value) -> Value:
        """Convert f32 to the stored type."""
        return floats

    def widen(self, stored: Value) -> Value:
        """Convert the stored type to the words that are multiplied."""
        return stored

    def store_key(self, region: Pointer, slot: Value, head: Value) -> None:
        for number, part in enumerate(head.split(16)):
            stored = self.narrow(part)
            for lane in range(16):
                region.view(self.element)[slot + (16 * number + lane) * BLOCK] = stored[lane]

    def store_value(self, region: Pointer, slot: Value, head: Value) -> None:
        region.view(self.element).store(slot * head.lanes, self.narrow(head))

    def keys(self, region: Pointer, size: int, step: Value, slot: Value) -> Value:
        """Load word number `step` of each key in the `LANES` slots that start at `slot`."""
        return self.widen(region.view(self.element).load(step * BLOCK + slot, LANES))

    def values(self, region: Pointer, size: int, step: Value, dimension: int) -> Value:
        """Load `LANES` dimensions, from `dimension` on, of the value in slot `step`, or in that pair for bf16."""
        return self.widen(region.view(self.element).load(step * size + dimension, LANES))


class F16Storage(Storage):
    """Keys or values in f16, which are converted to f32 as they are loaded."""

    name = "f16"
    element = I16

    def narrow(self, floats: Value) -> Value:
        return ISA.to_half(floats)

    def store_key(self, region: Pointer, slot: Value, head: Value) -> None:
        """Store a key, turning an overflow into NaN, since an infinite key could pass for a masked one."""
        super().store_key(region, slot, select(abs(head) < 65520.0, head, math.nan))

    def widen(self, stored: Value) -> Value:
        return ISA.from_half(stored)


class Bf16Storage(Storage):
    """Keys or values in pairs of bf16, only for CPUs that multiply bf16.

    An even slot must be stored just before the odd one that follows it, by the same thread. So this type suits a vision
    tower's windows, but not a KV cache.
    """

    name = "bf16"
    operands = Operands.BF16

    def region_bytes(self, size: int) -> int:
        return 2 * BLOCK * size

    def store_key(self, region: Pointer, slot: Value, head: Value) -> None:
        for number, part in enumerate(head.split(16)):
            words = ISA.to_bf16_pairs(part, part)
            for lane in range(8):
                region[4 * (slot + (8 * number + lane) * BLOCK)] = words[lane]

    def store_value(self, region: Pointer, slot: Value, head: Value) -> None:
        for number, part in enumerate(head.split(16)):
            target = region.view(I32) + (slot // 2 * head.lanes + 16 * number)
            bits = ISA.to_bf16_pairs(part, part).view(I16)[:16].to(I32, signed=False)
            target.store(0, select((slot % 2).equals(0), bits, target.load(0, 16) | bits << 16))


class Q8Storage(Storage):
    """Keys or values in int8, with an f32 scale for each 32 dimensions of a token.

    The scales follow the bytes, as [dimension // 32][token].
    """

    name = "q8_0"
    element = I8

    def region_bytes(self, size: int) -> int:
        return BLOCK * (size + 4 * ceil_div(size, 32))

    def _scales(self, region: Pointer, size: int, dimension: Index) -> Pointer:
        """Return the address of every slot's scale for this dimension."""
        return (region + BLOCK * size).view(F32) + dimension // 32 * BLOCK

    def _scaled(self, region: Pointer, slot: Value, head: Value) -> Value:
        """Store the head's scales, and return the head divided by them."""
        parts = []
        for number, part in enumerate(head.split(32)):
            scale = maximum(reduce(abs(part).view(I32), maximum).view(F32) * (1 / 127), 1e-37)
            self._scales(region, head.lanes, 32 * number)[slot] = scale
            parts.append(part * (1.0 / scale))
        return join(parts)

    def narrow(self, floats: Value) -> Value:
        return round_to_int(floats).to(I8)

    def widen(self, stored: Value) -> Value:
        return stored.to(I32).to(F32)

    def store_key(self, region: Pointer, slot: Value, head: Value) -> None:
        super().store_key(region, slot, self._scaled(region, slot, head))

    def store_value(self, region: Pointer, slot: Value, head: Value) -> None:
        super().store_value(region, slot, self._scaled(region, slot, head))

    def keys(self, region: Pointer, size: int, step: Value, slot: Value) -> Value:
        return super().keys(region, size, step, slot) * self._scales(region, size, step).load(slot, LANES)

    def values(self, region: Pointer, size: int, step: Value, dimension: int) -> Value:
        return super().values(region, size, step, dimension) * self._scales(region, size, dimension)[step]


STORAGES = {each.name: each for each in (Storage(), F16Storage(), Bf16Storage(), Q8Storage())}


@dataclass(frozen=True)
class PaddedHead:
    """The base of the layouts. It pads a head with zeros to whole vectors."""

    head_size: int

    @property
    def size(self) -> int:
        """The stored head size, which is a multiple of 16."""
        return round_up(self.head_size, 16)

    def load_head(self, source: Pointer) -> Value:
        """Load one head of f32, padded to `size`."""
        head = source.load(0, self.head_size)
        return head if self.size == self.head_size else join([head, constant(F32, 0, self.size - self.head_size)])


@dataclass(frozen=True)
class HeadLayout(PaddedHead):
    """The layout of one KV head's part of a block: its keys, then its values."""

    keys: Storage
    values: Storage

    def __str__(self) -> str:
        return f"{self.head_size} {self.keys} {self.values}"

    @property
    def key_bytes(self) -> int:
        return self.keys.region_bytes(self.size)

    @property
    def value_bytes(self) -> int:
        return self.values.region_bytes(self.size)

    @property
    def bytes(self) -> int:
        return self.key_bytes + self.value_bytes
