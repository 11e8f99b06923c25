"""Instruction sets (ISAs): the SIMD primitives and GEMM register tile sizes that differ between CPUs.

All kernels are written over these primitives. The register tile sizes are chosen in `INSTRUCTION_SETS`, and `ISA` is
the first entry there that this CPU supports.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import ClassVar

import numpy as np
from llvmlite import ir

from qvl_kernels.features import FEATURES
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
    join,
    minimum,
    select,
)


@dataclass(frozen=True)
class Portable:
    """The base instruction set: plain LLVM vectors, which compile for any CPU. Subclasses override the primitives that
    their hardware does better.
    """

    name: str = "portable"
    needs: str = ""  # the required CPU features, by LLVM's names, separated by spaces
    lanes: int = 4  # 32-bit lanes in one vector register
    registers: int = 16  # vector registers
    # The GEMM register tile sizes, as (vectors of weight rows, tokens). `INSTRUCTION_SETS` explains the choice.
    float_tile: tuple[int, int] = (2, 4)  # for the f32, bf16 and int16 micro-kernels
    byte_tile: tuple[int, int] = (2, 4)  # for the int8 micro-kernel
    gemv_tokens: int = 24  # the most tokens for which GEMV is faster than unpacking quantized weights into a panel
    largest_code: int = 127  # the largest unsigned weight that `dot_bytes` takes; wider codes must be made signed
    has_byte_dot: bool = False  # whether 8-bit weights multiply as fast as 4-bit ones
    has_bf16_dot: bool = False  # whether `dot_bf16` and `to_bf16_pairs` are available
    has_half_fma: bool = False  # whether `add_half_products` is available
    has_byte_matrices: bool = False  # whether `multiply_byte_matrices` is available
    has_short_dot: ClassVar[bool] = False  # whether `dot_shorts` is available
    has_byte_pairs: ClassVar[bool] = False  # whether `add_byte_pairs` is available

    def enable(self) -> None:
        """Allow this instruction set in the function that is being emitted, if Numba may not know of it."""

    def pause(self) -> None:
        """Emit the hint that a thread is spinning, if there is one."""

    def from_half(self, halves: Value) -> Value:
        """Convert i16 lanes that hold f16 bits to f32.

        This uses bit operations, because LLVM's own software conversion calls a routine that a JIT may lack.
        """
        bits = halves.to(I32, signed=False)
        magnitude = bits & 0x7FFF
        normal = (magnitude << 13) + (112 << 23)  # 112 is f32's exponent bias minus f16's
        normal = select(magnitude >= 0x7C00, normal | 0x7F800000, normal)
        subnormal = (magnitude.to(F32) * 2.0**-24).view(I32)
        return (select(magnitude < 0x400, subnormal, normal) | (bits & 0x8000) << 16).view(F32)

    def to_half(self, floats: Value) -> Value:
        """Convert f32 lanes to f16 bits in i16 lanes, rounding to nearest even."""
        magnitude = abs(floats).view(I32)
        normal = minimum((magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13, 0x7C00)
        subnormal = (abs(floats) + 0.5).view(I32) - (126 << 23)  # the addition rounds to a multiple of 2^-24
        bits = select(magnitude < 113 << 23, subnormal, normal)
        bits = select(magnitude > 0x7F800000, bits | 0x200, bits)  # a NaN stays a NaN
        return (bits | floats.view(I32) >> 16 & 0x8000).to(I16)

    def splats(self, words: Pointer) -> Iterator[Value]:
        """Yield consecutive 32-bit words from memory, each broadcast to every lane."""
        return (words[offset].splat(self.lanes) for offset in count())

    def look_up_bytes(self, table: Sequence[int], nibbles: Value) -> Value:
        """Replace each byte of `nibbles`, which must be from 0 to 15, by that entry of the 16-byte table."""
        indexes = nibbles.view(I8)
        entries = [indexes.like(entry) for entry in table]
        for bit in (1, 2, 4, 8):
            entries = [select(indexes & bit > 0, *pair) for pair in zip(entries[1::2], entries[::2], strict=True)]
        return entries[0].view(I32)

    def byte_sums(self, start: Value, largest_code: int) -> "ByteSums":
        """Return an accumulator of int8 dot products that begins at `start`, for weights up to `largest_code`."""
        return ByteSums(self, start, largest_code)

    def dot_bytes(self, sums: Value, weights: Value, inputs: Value) -> Value:
        """Return `sums` plus, in each i32 lane, the dot product of four weight bytes and four signed input bytes."""
        for shift in (8, 0):  # even bytes, then odd bytes, each sign-extended within its 16 bits
            left, right = (_sign_extend_high_bytes(side.view(I16) << shift).to(I32) for side in (weights, inputs))
            products = left * right
            sums = sums + (products[0::2] + products[1::2])
        return sums

    def dot_shorts(self, sums: Value, weights: Value, inputs: Value) -> Value:
        """Return `sums` plus, in each i32 lane, the dot product of two i16 weights and two i16 inputs."""
        raise NotImplementedError

    def add_byte_pairs(self, sums: Value, weights: Value, inputs: Value) -> Value:
        """Return `sums` plus, in each i16 lane, the dot product of two weight bytes and two input bytes.

        The weights are unsigned. The dot product saturates, and the addition wraps.
        """
        raise NotImplementedError

    def add_half_products(self, sums: Value, weights: Value, inputs: Value) -> Value:
        """Return `sums` plus `weights` times `inputs`. Each i32 lane holds two f16 values, which stay apart."""
        raise NotImplementedError

    def multiply_byte_matrices(self, sums: Value, inputs: Value, weights: Value) -> Value:
        """Return `sums`, i32 [2, 2], plus `inputs @ weights.T`. Both are signed bytes, [2, 8]."""
        raise NotImplementedError

    def to_bf16_pairs(self, first: Value, second: Value) -> Value:
        """Convert two f32 vectors, in order, to one vector with two bf16 values in each i32 lane."""
        raise NotImplementedError

    def dot_bf16(self, sums: Value, first: Value, second: Value) -> Value:
        """Return `sums` plus, in each f32 lane, the dot product of a bf16 pair from each operand."""
        raise NotImplementedError


def _sign_extend_high_bytes(words: Value) -> Value:
    """Return the high byte of each i16 lane, sign-extended to 16 bits."""
    return ((words >> 8) ^ 0x80) - 0x80


class ByteSums:
    """An accumulator of int8 dot products, with one i32 sum in each lane.

    Inputs lie within ±127. Weights lie within 0..`largest_code`, unless that is more than the instruction set's own
    `largest_code`: then they must be given as signed bytes.
    """

    def __init__(self, isa: Portable, start: Value, largest_code: int) -> None:
        self.isa = isa
        self.sums = Variable(start)
        self.largest_code = largest_code

    def add(self, weights: Value, inputs: Value) -> None:
        """Add to each lane the dot product of its four weight bytes and four input bytes."""
        self.sums.value = self.isa.dot_bytes(self.sums.value, weights, inputs)

    def total(self) -> Value:
        """Return the i32 sums of everything added so far."""
        return self.sums.value


def _optimization_barrier(value: Value) -> Value:
    """Return the same value through empty inline assembly, which forces it to be computed by this point.

    Otherwise LLVM would reassociate a chain of additions, or delay it past later loads, and run out of registers.
    """
    return Value(builder().asm(ir.FunctionType(value.llvm.type, [value.llvm.type]), "", "=v,0", [value.llvm], True))


class PairedByteSums(ByteSums):
    """The int8 accumulator for x86 without VNNI, where `pmaddubsw` sums pairs of products in 16 bits.

    The 16-bit sums are widened to i32 only when one more addition might overflow them.
    """

    def __init__(self, isa: Portable, start: Value, largest_code: int) -> None:
        super().__init__(isa, start, largest_code)
        # How many additions the 16-bit sums can take without overflow.
        self.max_pending = 32767 // (2 * min(largest_code, 128) * 127)  # 8 for 4-bit codes, 2 for 6-bit, 1 for 8-bit
        self.pairs = Variable(constant(I16, 0, 2 * isa.lanes))
        self.pending = 0

    def add(self, weights: Value, inputs: Value) -> None:
        weights = weights.view(I8)
        inputs = inputs.view(I8)
        if self.largest_code > self.isa.largest_code:  # one operand must be unsigned: move the signs to the inputs
            if self.isa.lanes == 16:
                inputs = select(weights < 0, -inputs, inputs)
            else:
                inputs = call("llvm.x86.avx2.psign.b", inputs.llvm.type, inputs, weights)
            weights = abs(weights)
        self.pairs.value = self.isa.add_byte_pairs(self.pairs.value, weights, inputs)
        self.pending += 1
        if self.pending == self.max_pending:
            self.total()

    def total(self) -> Value:
        if self.pending:
            pairs = self.pairs.value
            self.sums.value = self.isa.dot_shorts(self.sums.value, pairs, pairs.like(1))
            self.pairs.value = pairs.like(0)
            self.pending = 0
        return self.sums.value


class NativeHalves(Portable):
    """An instruction set that converts between f16 and f32 in hardware."""

    def from_half(self, halves: Value) -> Value:
        return halves.view(F16).to(F32)

    def to_half(self, floats: Value) -> Value:
        return floats.to(F16).view(I16)


class X86(NativeHalves):
    """What all x86 instruction sets share: table lookup with `pshufb`."""

    def pause(self) -> None:
        call("llvm.x86.sse2.pause", ir.VoidType())

    def look_up_bytes(self, table: Sequence[int], nibbles: Value) -> Value:
        name = "avx512.pshuf.b.512" if self.lanes == 16 else "avx2.pshuf.b"
        tables = np.tile(table, self.lanes // 4)
        return call(f"llvm.x86.{name}", nibbles.view(I8).llvm.type, constant(I8, tables), nibbles.view(I8)).view(I32)


class Avx(X86):
    """AVX2 or AVX-512 without VNNI."""

    has_short_dot = True
    has_byte_pairs = True

    def byte_sums(self, start: Value, largest_code: int) -> ByteSums:
        return PairedByteSums(self, start, largest_code)

    def add_byte_pairs(self, sums: Value, weights: Value, inputs: Value) -> Value:
        name = "llvm.x86.avx512.pmaddubs.w.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.ub.sw"
        return _optimization_barrier(sums + call(name, sums.llvm.type, weights.view(I8), inputs.view(I8)))

    def dot_shorts(self, sums: Value, weights: Value, inputs: Value) -> Value:
        name = "llvm.x86.avx512.pmaddw.d.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.wd"
        return sums + call(name, sums.llvm.type, weights.view(I16), inputs.view(I16))


class _BFloat(ir.Type):
    """LLVM's `bfloat` type, which llvmlite lacks."""

    def _to_string(self) -> str:
        return "bfloat"


BF16 = _BFloat()


class Vnni(X86):
    """x86 with VNNI's int8 and int16 dot products. The bf16 methods also need AVX-512 BF16 (`has_bf16_dot`)."""

    has_short_dot = True

    def dot_bytes(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return call(f"llvm.x86.avx512.vpdpbusd.{32 * self.lanes}", sums.llvm.type, sums, weights, inputs)

    def dot_shorts(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return call(f"llvm.x86.avx512.vpdpwssd.{32 * self.lanes}", sums.llvm.type, sums, weights, inputs)

    def to_bf16_pairs(self, first: Value, second: Value) -> Value:
        return call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", ir.VectorType(BF16, 32), second, first).view(I32)

    def dot_bf16(self, sums: Value, first: Value, second: Value) -> Value:
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        return call(name, sums.llvm.type, sums, first.view(BF16), second.view(BF16))


class Neon(NativeHalves):
    """Arm NEON with the dot product extension (`sdot`). The f16, i8mm and bf16 methods need their extensions too."""

    def enable(self) -> None:
        features = ",".join(f"+{name}" for name in ("neon", *self.needs.split()))
        set.add(builder().function.attributes, f'"target-features"="{features}"')  # llvmlite's `add` takes no strings

    def pause(self) -> None:
        call("llvm.aarch64.isb", ir.VoidType(), constant(I32, 15))

    def splats(self, words: Pointer) -> Iterator[Value]:
        """Yield broadcast words, loading four at a time: `sdot` and `fmla` can select a lane themselves."""
        for offset in count(0, 4):
            four = words.load(offset, 4)
            yield from (four[lane].splat(4) for lane in range(4))

    def look_up_bytes(self, table: Sequence[int], nibbles: Value) -> Value:
        entries = constant(I8, np.array(table))
        return call("llvm.aarch64.neon.tbl1.v16i8", entries.llvm.type, entries, nibbles.view(I8)).view(I32)

    def dot_bytes(self, sums: Value, weights: Value, inputs: Value) -> Value:
        return call("llvm.aarch64.neon.sdot.v4i32.v16i8", sums.llvm.type, sums, weights.view(I8), inputs.view(I8))

    def add_half_products(self, sums: Value, weights: Value, inputs: Value) -> Value:
        operands = [each.view(F16) for each in (weights, inputs, sums)]
        return call("llvm.fma.v8f16", operands[0].llvm.type, *operands).view(I32)

    def multiply_byte_matrices(self, sums: Value, inputs: Value, weights: Value) -> Value:
        return call("llvm.aarch64.neon.smmla.v4i32.v16i8", sums.llvm.type, sums, inputs.view(I8), weights.view(I8))

    def to_bf16_pairs(self, first: Value, second: Value) -> Value:
        return join([first, second]).to(BF16).view(I32)

    def dot_bf16(self, sums: Value, first: Value, second: Value) -> Value:
        return call("llvm.aarch64.neon.bfdot.v4f32.v8bf16", sums.llvm.type, sums, first.view(BF16), second.view(BF16))


_NEON = Neon("neon-dot", "dotprod", lanes=4, registers=32, float_tile=(4, 5), byte_tile=(4, 5), has_byte_dot=True)
_NEON_FP16 = replace(_NEON, name="neon-fp16", needs="dotprod fullfp16", has_half_fma=True)
_AVX2 = "avx2 fma f16c"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl"
# The instruction sets, fastest first. The GEMM register tile sizes are chosen here.
#
# A register tile of (V, T) is the V * T accumulators of the micro-kernel: V vectors of weight rows by T tokens. A step
# does V * T multiply-adds for V + T loads, so a larger tile is faster as long as it stays in registers. It must leave
# registers for its V weight vectors and one input: (4, 6) takes 24 + 4 + 1 of AVX-512's 32, and (2, 6) takes 12 + 2 + 1
# of AVX2's 16. The int8 tile is smaller on some CPUs because it has both integer sums and f32 totals, and also 16-bit
# sums where there is no VNNI.
INSTRUCTION_SETS = (
    Vnni(
        "avx512-bf16",
        f"{_AVX512} avx512vnni avx512bf16",
        lanes=16,
        registers=32,
        float_tile=(4, 6),
        byte_tile=(2, 6),
        gemv_tokens=8,
        largest_code=255,
        has_byte_dot=True,
        has_bf16_dot=True,
    ),
    Vnni(
        "avx512-vnni",
        f"{_AVX512} avx512vnni",
        lanes=16,
        registers=32,
        float_tile=(4, 6),
        byte_tile=(2, 6),
        gemv_tokens=8,
        largest_code=255,
        has_byte_dot=True,
    ),
    Avx("avx512", _AVX512, lanes=16, registers=32, float_tile=(4, 6), byte_tile=(2, 6)),
    Vnni(
        "avx-vnni",
        f"{_AVX2} avxvnni",
        lanes=8,
        registers=16,
        float_tile=(2, 6),
        byte_tile=(2, 6),
        gemv_tokens=8,
        largest_code=255,
        has_byte_dot=True,
    ),
    Avx("avx2", _AVX2, lanes=8, registers=16, float_tile=(2, 6), byte_tile=(2, 4), gemv_tokens=4),
    replace(
        _NEON_FP16,
        name="neon-i8mm",
        needs="dotprod fullfp16 i8mm bf16",
        byte_tile=(4, 4),  # `smmla` takes tokens in pairs
        has_byte_matrices=True,
        has_bf16_dot=True,
    ),
    _NEON_FP16,
    _NEON,
    Portable(),
)


ISA = next(isa for isa in INSTRUCTION_SETS if FEATURES.issuperset(isa.needs.split()))
LANES = ISA.lanes
