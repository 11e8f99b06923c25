"""The KV cache's layout: blocks of 64 tokens, arranged as the attention kernel's register tiles read them.

For each KV head a block holds its keys as [dimension][token], then its values as [token][dimension]. In bf16 and int16,
two neighbours along the first axis share a 32-bit word.
"""

import math
from dataclasses import dataclass

import numpy as np

from qvl_kernels.functions import round_to_int
from qvl_kernels.isa import ISA, LANES
from qvl_kernels.lanes import reduce, reduce_all
from qvl_kernels.operands import Operands
from qvl_kernels.program import ceil_div, round_up
from qvl_kernels.vector import F32, I8, I16, I32, Index, Pointer, Value, bits_of, constant, join, maximum, select, sqrt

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


def largest_of(values: Value) -> Value:
    """Return the largest magnitude, or NaN if there is one. It is never so small that its inverse overflows."""
    return maximum(reduce_all([abs(values).view(I32)], maximum)[0].view(F32), 1e-30)


class Int16Storage(Storage):
    """Keys or values in pairs of int16, which x86 multiplies twice as fast as f32. Each token's scale follows them.

    No sum can overflow an i32: queries and keys have bounded L2 norms, and values and weights have 14 and 12 bits.
    """

    name = "int16"
    operands = Operands.INT16
    NORM = 46_000  # with what rounding adds, under the root of 2^31
    LARGEST_VALUE = 8191
    LARGEST_WEIGHT = 4095

    def region_bytes(self, size: int) -> int:
        return BLOCK * (2 * size + 4)

    @staticmethod
    def scales(region: Pointer, size: int) -> Pointer:
        return (region + 2 * BLOCK * size).view(F32)

    @staticmethod
    def scale_of(head: Value) -> Value:
        """Return the scale of a query or a key."""
        shrunk = head * (1.0 / (largest := largest_of(head)))
        return largest * maximum(sqrt(reduce_all([shrunk * shrunk])[0]) * (1 / Int16Storage.NORM), 1 / 32767)

    def store_key(self, region: Pointer, slot: Value, head: Value) -> None:
        self.scales(region, head.lanes)[slot] = scale = self.scale_of(head)
        for number, part in enumerate(head.split(16)):
            words = round_to_int(part, 1.0 / scale).to(I16).view(I32)
            for lane in range(8):
                region[4 * (slot + (8 * number + lane) * BLOCK)] = words[lane]

    def store_value(self, region: Pointer, slot: Value, head: Value) -> None:
        """Store a value in its halves of the words alone, since another thread may be storing its neighbour."""
        self.scales(region, head.lanes)[slot] = scale = largest_of(head) * (1 / self.LARGEST_VALUE)
        target = region.view(I16) + (slot // 2 * 2 * head.lanes + slot % 2)
        for number, part in enumerate(head.split(16)):
            codes = round_to_int(part, 1.0 / scale).to(I16)
            target.store(32 * number, codes[np.arange(32) // 2], constant(I32, np.arange(32) % 2).equals(0))


STORAGES = {each.name: each for each in (Storage(), F16Storage(), Bf16Storage(), Q8Storage(), Int16Storage())}
# The fastest type for a KV cache that is about as precise as f16.
FAST_CACHE_TYPE = "int16" if ISA.has_short_dot else "f16"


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
