"""Run pytest with the kernels in their AVX-512 form (16 lanes, byte and bf16 dot products), on any CPU.

Plain LLVM arithmetic stands in for the instructions. So this checks the kernels' logic, where the CPU cannot.
"""

import importlib.util
import sys

import pytest

if __name__ == "__main__":
    # The package is held back until its instruction set is replaced, since every kernel reads that at import.
    specification = importlib.util.find_spec("qvl_kernels")
    package = sys.modules["qvl_kernels"] = importlib.util.module_from_spec(specification)
    from qvl_kernels import isa
    from qvl_kernels.vector import F32, I8, I16, I32, fma, join

    class Wide(isa.NativeHalves):
        def dot_bytes(self, sums, weights, inputs):
            products = weights.view(I8).to(I32, signed=False) * inputs.view(I8).to(I32)
            return sum((products[byte::4] for byte in range(4)), sums)

        def to_bf16_pairs(self, first, second):
            bits = join([first, second]).view(I32)
            return (bits + 0x7FFF + (bits >> 16 & 1) >> 16).to(I16).view(I32)

        def dot_bf16(self, sums, first, second):
            sums = fma((first << 16).view(F32), (second << 16).view(F32), sums)
            return fma((first & 0xFFFF0000).view(F32), (second & 0xFFFF0000).view(F32), sums)

    isa.ISA = Wide(**vars(isa.INSTRUCTION_SETS[0]) | {"name": "wide"})
    isa.LANES = 16
    specification.loader.exec_module(package)
    sys.exit(pytest.main(sys.argv[1:]))
