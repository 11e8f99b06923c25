"""Compile kernels for a CPU that this one is not, and print the instructions of each. Nothing is run.

NUMBA_CPU_FEATURES decides the instruction set. The arguments are tensor types; without any, all are taken.
"""

import json
import re
import sys
from collections import Counter

import numpy as np
from llvmlite import binding

from qvl_kernels import (
    FAST_CACHE_TYPE,
    FORMATS,
    ISA,
    AttentionBatch,
    Compute,
    DeltaHeads,
    Heads,
    Matrix,
    Program,
    Rotation,
    Segments,
    Windows,
    add_weighted,
    aligned_bytes,
    attend,
    convolve,
    delta_rule,
    look_up,
    matmul,
    normalize,
    rotate,
    route,
)
from qvl_kernels.divergence import divergences
from qvl_kernels.kernel import Variant
from qvl_kernels.linear.gram import add_gram
from qvl_kernels.linear.groups import BATCH_SIZES
from qvl_kernels.pool import pool_leader, pool_worker
from qvl_kernels.quantize_bytes import write_q8_0
from qvl_kernels.quantize_feedback import feedback_size, quantize_weighted
from qvl_kernels.rowwise import flag_rows
from qvl_kernels.sampling import sample


def every_variant(type_names):
    program = Program(Compute(4))
    x = np.zeros((64, 256), np.float32)
    for name in type_names:
        matrix = Matrix(name, np.zeros((64, FORMATS[name].bytes_of(256)), np.uint8))
        look_up(program, matrix, np.arange(1))
        for rows, exact in ((x[:1], False), (x, False), (x, True)):
            matmul(program, rows, matrix, exact=exact)
    for kind in {"f32", "f16", "q8_0", FAST_CACHE_TYPE}:
        heads = Heads(2, 2, 128, kind, kind)
        attend(program, x[:1], x[:1], x[:1], heads, AttentionBatch([1], heads, causal=True))
    heads = Heads(2, 2, 128, "f16", "f16")
    attend(program, x, x, x, heads, AttentionBatch([64], heads, causal=True))
    coarse = Program(Compute(4, coarse=True))
    matmul(coarse, x, Matrix("F16", np.zeros((64, 512), np.uint8)))
    for each in (program, coarse):
        heads = Windows.heads(4, 64, each.compute)
        attend(each, x, x, x, heads, Windows([64], heads, aligned_bytes(Windows.bytes_needed([64], heads))))
    normalize(program, x, x[0], x[0], 1e-6)
    segments = Segments([64])
    gates = x[:, :2]
    convolve(program, x, x[:4], segments, 0)
    for tokens in (1, 64):
        rows = np.zeros((tokens, 512), np.float32), gates[:tokens], gates[:tokens], gates[0]
        delta_rule(program, *rows, DeltaHeads(1, 2, 128), Segments([tokens]), 0)
    add_weighted(program, x, route(program, x, 1).shares, to=x)
    rotate(program, x, Rotation(x[:, :128], 128))
    add_gram(program, x, np.zeros((256, 256), np.float32))
    divergences(program, x, x)
    quantize_weighted(program, x, FORMATS["IQ4_XS"], x[0], None, np.zeros(feedback_size(256), np.uint16))
    # One GEMV with every size stands for those with one each.
    variants = {call[0] for call in (*program._calls, *coarse._calls)} | {
        pool_leader(),
        pool_worker(),
        sample(),
        write_q8_0(),
        flag_rows(),
    }
    return [
        Variant(each.body, each.settings | {"sizes": BATCH_SIZES}) if "sizes" in each.settings else each
        for each in variants
    ]


def assembly(variant, machine):
    module = variant.module()
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    parsed = binding.parse_assembly(str(module))
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_assembly(parsed)


if __name__ == "__main__":
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    triple, cpu = ("aarch64", "generic") if ISA.name.startswith("neon") else ("x86_64", "x86-64")
    # On Arm, Numba may know of no extension, so each kernel must enable its own.
    features = ",".join(f"+{name}" for name in ISA.needs.split() if triple == "x86_64")
    target = binding.Target.from_triple(f"{triple}-unknown-linux-gnu").create_target_machine(cpu, features, opt=3)
    for each in every_variant(sys.argv[1:] or FORMATS):
        text = assembly(each, target)
        counts = Counter(re.findall(r"^\t(?:{vex}\t)?([a-z]\w*)", text, re.MULTILINE))
        print(
            re.sub(r"-1-2-3-4.*", "", each.name),
            json.dumps({**counts, "calls": re.findall(r"\t(?:bl|callq)\t(\S+)", text)}),
        )
