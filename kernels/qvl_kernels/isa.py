"""Instruction sets: the few primitives and tile sizes in which CPUs differ. All kernels are written over these."""

import platform
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import ClassVar

import numpy as np
from llvmlite import binding, ir
from numba.core import config

from qvl_kernels.vector import (
    F16,
    F32,
    I8,
    I16,
    I32,
    Pointer,
    Value,
    Variable,
    builder,
    call,
    constant,
    minimum,
    select,
)


@dataclass(frozen=True)
class Portable:
    """Plain LLVM vectors, which compile for any CPU. The others override what their hardware does better."""

    name: str = "portable"
    needs: str = ""  # LLVM's names for the CPU features
    lanes: int = 4  # of 32 bits, in one register
    registers: int = 16
    float_tile: tuple[int, int] = (2, 4)  # matmul's accumulators: (vectors of weight rows, tokens)
    byte_tile: tuple[int, int] = (2, 4)
    largest_code: int = 127  # `dot_bytes` takes weights up to this; wider ones must be made signed
    has_byte_dot: bool = False  # whether 8-bit weights multiply as fast as 4-bit ones
    has_bf16_dot: bool = False
    has_short_dot: ClassVar[bool] = False

    def from_half(self, halves: Value) -> Value:
        """i16 lanes that hold f16 bits, as f32. LLVM's own software conversion calls a routine that a JIT may lack."""
        bits = halves.to(I32, signed=False)
        magnitude = bits & 0x7FFF
        normal = (magnitude << 13) + (112 << 23)
        normal = select(magnitude >= 0x7C00, normal | 0x7F800000, normal)
        subnormal = (magnitude.to(F32) * 2.0**-24).view(I32)
        return (select(magnitude < 0x400, subnormal, normal) | (bits & 0x8000) << 16).view(F32)

    def to_half(self, floats: Value) -> Value:
        """f32 lanes as f16 bits, rounded to nearest even."""
        magnitude = abs(floats).view(I32)
        normal = minimum((magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13, 0x7C00)
        subnormal = (abs(floats) + 0.5).view(I32) - (126 << 23)  # the addition rounds to a multiple of 2^-24
        bits = select(magnitude < 113 << 23, subnormal, normal)
        bits = select(magnitude > 0x7F800000, bits | 0x200, bits)
        return (bits | floats.view(I32) >> 16 & 0x8000).to(I16)

    def splats(self, words: Pointer) -> Iterator[Value]:
        """Each word in turn, in every lane."""
        return (words[offset].splat(self.lanes) for offset in count())

    def look_up_bytes(self, table: Sequence[int], nibbles: Value) -> Value:
        """Each byte, from 0 to 15, replaced by that entry of the table."""
        indexes = nibbles.view(I8)
        entries = [indexes.like(entry) for entry in table]
        for bit in (1, 2, 4, 8):
            entries = [select(indexes & bit > 0, *pair) for pair in zip(entries[1::2], entries[::2], strict=True)]
        return entries[0].view(I32)

    def byte_sums(self, start: Value, largest_code: int) -> "ByteSums":
        return ByteSums(self, start, largest_code)

    def dot_bytes(self, sums: Value, weights: Value, inputs: Value) -> Value:
        """Each i32 lane gains the dot product of its four weight bytes and four signed input bytes."""
        for shift in (8, 0):  # even bytes, then odd bytes, each sign-extended within its 16 bits
            left, right = (_high_bytes(each.view(I16) << shift).to(I32) for each in (weights, inputs))
            products = left * right
            sums = sums + (products[0::2] + products[1::2])
        return sums

    def dot_shorts(self, sums: Value, weights: Value, inputs: Value) -> Value:
        """Each i32 lane gains the dot product of its two pairs of i16."""
        raise NotImplementedError

    def to_bf16_pairs(self, first: Value, second: Value) -> Value:
        """Two f32 vectors, in order, as one vector with two bf16 in each i32 lane."""
        raise NotImplementedError

    def dot_bf16(self, sums: Value, first: Value, second: Value) -> Value:
        """Each f32 lane gains the dot product of its two bf16 pairs."""
        raise NotImplementedError


def _high_bytes(words: Value) -> Value:
    return ((words >> 8) ^ 0x80) - 0x80


class ByteSums:
    """Running i32 sums of byte products. Inputs lie within ±127. Weights lie within 0..`largest_code`, unless that is
    more than the instruction set takes: then they are signed."""

    def __init__(self, isa: Portable, start: Value, largest_code: int) -> None:
        self.isa = isa
        self.sums = Variable(start)
        self.largest_code = largest_code

    def add(self, weights: Value, inputs: Value) -> None:
        self.sums.value = self.isa.dot_bytes(self.sums.value, weights, inputs)

    def total(self) -> Value:
        return self.sums.value


def _settled(value: Value) -> Value:
    """The same value, computed by now. LLVM would regroup a chain of additions, and run out of registers."""
    return Value(builder().asm(ir.FunctionType(value.llvm.type, [value.llvm.type]), "", "=v,0", [value.llvm], False))


class PairedByteSums(ByteSums):
    """x86 without VNNI sums pairs of products in 16 bits. They are widened only when one more might overflow."""

    def __init__(self, isa: Portable, start: Value, largest_code: int) -> None:
        super().__init__(isa, start, largest_code)
        self.room = 32767 // (2 * min(largest_code, 128) * 127)  # 8 for 4-bit codes, 2 for 6-bit, 1 for 8-bit
        self.pairs = Variable(constant(I16, 0, 2 * isa.lanes))
        self.pending = 0
        self.multiply = "llvm.x86.avx512.pmaddubs.w.512" if isa.lanes == 16 else "llvm.x86.avx2.pmadd.ub.sw"

    def add(self, weights: Value, inputs: Value) -> None:
        weights = weights.view(I8)
        inputs = inputs.view(I8)
        if self.largest_code > self.isa.largest_code:  # one side must be unsigned: move the weights' signs across
            if self.isa.lanes == 16:
                inputs = select(weights < 0, -inputs, inputs)
            else:
                inputs = call("llvm.x86.avx2.psign.b", inputs.llvm.type, inputs, weights)
            weights = abs(weights)
        self.pairs.value = _settled(self.pairs.value + call(self.multiply, self.pairs.value.llvm.type, weights, inputs))
        self.pending += 1
        if self.pending == self.room:
            self.total()

    def total(self) -> Value:
        if self.pending:
            pairs = self.pairs.value
            self.sums.value = self.isa.dot_shorts(self.sums.value, pairs, pairs.like(1))
            self.pairs.value = pairs.like(0)
            self.pending = 0
        return self.sums.value


class NativeHalves(Portable):
    def from_half(self, halves: Value) -> Value:
        return halves.view(F16).to(F32)

    def to_half(self, floats: Value) -> Value:
        return floats.to(F16).view(I16)


class X86(NativeHalves):
    def look_up_bytes(self, table: Sequence[int], nibbles: Value) -> Value:
        name = "avx512.pshuf.b.512" if self.lanes == 16 else "avx2.pshuf.b"
        tables = np.tile(table, self.lanes // 4)
        return call(f"llvm.x86.{name}", nibbles.view(I8).llvm.type, constant(I8, tables), nibbles.view(I8)).view(I32)


class Avx(X86):
    has_short_dot = True

    def byte_sums(self, start: Value, largest_code: int) -> ByteSums:
        return PairedByteSums(self, start, largest_code)

    def dot_shorts(self, sums: Value, weights: Value, inputs: Value) -> Value:
        name = "llvm.x86.avx512.pmaddw.d.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.wd"
        return sums + call(name, sums.llvm.type, weights.view(I16), inputs.view(I16))


class _BFloat(ir.Type):  # llvmlite lacks it
    def _to_string(self) -> str:
        return "bfloat"


class Vnni(X86):
    BF16 = _BFloat()
    has_short_dot = True

    def dot_bytes(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return call(f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}", sums.llvm.type, sums, weights, inputs)

    def dot_shorts(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return call(f"llvm.x86.avx512.vpdpwssd.{32 * self.lanes}", sums.llvm.type, sums, weights, inputs)

    def to_bf16_pairs(self, first: Value, second: Value) -> Value:
        return call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(self.BF16, 32), second, first).view(I32)

    def dot_bf16(self, sums: Value, first: Value, second: Value) -> Value:
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return call(name, sums.llvm.type, sums, first.view(self.BF16), second.view(self.BF16))


class NeonDot(NativeHalves):
    def splats(self, words: Pointer) -> Iterator[Value]:
        """`sdot` and `fmla` can pick a lane themselves, so one load serves four steps."""
        for offset in count(0, 4):
            four = words.load(offset, 4)
            yield from (four[lane].splat(4) for lane in range(4))

    def look_up_bytes(self, table: Sequence[int], nibbles: Value) -> Value:
        entries = constant(I8, np.array(table))
        return call("llvm.aarch64.neon.tbl1.v16i8", entries.llvm.type, entries, nibbles.view(I8)).view(I32)

    def dot_bytes(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return call("llvm.aarch64.neon.sdot.v4i32.v16i8", sums.llvm.type, sums, weights.view(I8), inputs.view(I8))


_AVX2 = "avx2 fma f16c"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl"
# Best first. A tile leaves registers for its weights and one input, and for the 16-bit sums where there is no VNNI.
INSTRUCTION_SETS = (
    Vnni("avx512-bf16", f"{_AVX512} avx512vnni avx512bf16", 16, 32, (4, 6), (2, 6), 255, True, True),
    Vnni("avx512-vnni", f"{_AVX512} avx512vnni", 16, 32, (4, 6), (2, 6), 255, True),
    Avx("avx512", _AVX512, 16, 32, (4, 6), (2, 6)),
    Vnni("avx-vnni", f"{_AVX2} avxvnni", 8, 16, (2, 6), (2, 6), 255, True),
    Avx("avx2", _AVX2, 8, 16, (2, 6), (2, 4)),
    NeonDot("neon-dot", "dotprod", 4, 32, (4, 5), (4, 5), 127, True),
    Portable(),
)


def cpu_features() -> frozenset[str]:
    """What Numba may compile for. NUMBA_CPU_NAME=generic and NUMBA_CPU_FEATURES narrow it."""
    listed = config.CPU_FEATURES
    if listed is None:
        try:
            listed = binding.get_host_cpu_features().flatten()
        except RuntimeError:
            listed = ""
        if sys.platform == "darwin" and platform.machine() == "arm64":  # every Apple chip has it; LLVM may not say so
            listed += ",+dotprod"
    features = {feature[1:] for feature in listed.split(",") if feature.startswith("+")}
    return frozenset(features if config.ENABLE_AVX else {name for name in features if not name.startswith("avx")})


FEATURES = cpu_features()
ISA = next(isa for isa in INSTRUCTION_SETS if FEATURES.issuperset(isa.needs.split()))
LANES = ISA.lanes
