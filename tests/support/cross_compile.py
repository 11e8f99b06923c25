"""Compile the kernels of every tensor type for 64-bit Arm, and print the instructions of each. Nothing is run.

Start it with NUMBA_CPU_FEATURES=+dotprod, which makes the kernels take their NEON form.
"""

import json
import re
from collections import Counter

import numpy as np
from llvmlite import binding, ir

from qvl_kernels import (
    FORMATS,
    ISA,
    Compute,
    Heads,
    Matrix,
    Program,
    Rotation,
    Sequences,
    attend,
    look_up,
    matmul,
    normalize,
    rotate,
)
from qvl_kernels.vector import I64


def every_variant():
    program, x = Program(Compute(4)), np.zeros((64, 256), np.float32)
    for name, format in FORMATS.items():
        matrix = Matrix(name, np.zeros((64, format.bytes_of(256)), np.uint8))
        look_up(program, matrix, np.arange(1))
        for rows, exact in ((x[:1], False), (x, False), (x, True)):
            matmul(program, rows, matrix, exact=exact)
    for kind in ("f32", "f16", "q8_0"):
        heads = Heads(2, 2, 128, kind, kind)
        attend(program, x[:1], x[:1], x[:1], heads, Sequences([1], heads, causal=True))
    normalize(program, x, x[0], x[0], 1e-6)
    rotate(program, x, Rotation(x[:, :128], 128))
    return {job.kernel for job in program._jobs}


def assembly(variant, machine):
    module = ir.Module()
    module.triple = machine.triple
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 3), "kernel")
    builder = ir.IRBuilder(function.append_basic_block())
    variant.emit(builder, *function.args)
    builder.ret_void()
    parsed = binding.parse_assembly(str(module))
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_assembly(parsed)


if __name__ == "__main__":
    assert ISA.name == "neon-dot"
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine("neoverse-n1", opt=3)
    for each in every_variant():
        text = assembly(each, target)
        counts = Counter(re.findall(r"^\t([a-z]\w*)", text, re.MULTILINE))
        print(each.name, json.dumps({**counts, "calls": re.findall(r"\tbl\t(\w+)", text)}))
