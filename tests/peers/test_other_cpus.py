"""The kernels on other instruction sets. Numba's features are fixed at import, so each gets a process of its own."""

import json
import os
import platform
import subprocess
import sys

import pytest

from qvl_kernels.features import FEATURES
from qvl_kernels.isa import INSTRUCTION_SETS, ISA
from tests.kernels.test_matmul import TYPICAL
from tests.support.files import ROOT

X86 = [isa for isa in INSTRUCTION_SETS if "avx2" in isa.needs]
KERNEL_TESTS = [
    *(f"tests/kernels/test_{name}.py" for name in ("matmul", "attention", "rowwise", "recurrence", "routing")),
    *(
        "tests/api/test_reference_answers.py::test_logits",
        "tests/kernels/test_sampling.py",
        "tests/kernels/test_feedback.py",
        "tests/convert/test_quantize.py::test_q8_0_has_the_bytes_of_the_gguf_package",
        "tests/convert/test_quantize.py::test_k_quants_as_the_gguf_package_reads_them",
    ),
    *("-q", "-x", "-n0"),
]


def restricted_to(isa):
    features = ",".join(f"+{name}" for name in isa.needs.split())
    return os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}


def python(*arguments, environment):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-2000:]
    return done.stdout + done.stderr


@pytest.mark.parametrize("isa", [*X86, INSTRUCTION_SETS[-1]], ids=lambda isa: isa.name)
def test_kernels_and_answers(isa, qwen2):
    if not FEATURES.issuperset(isa.needs.split()):
        pytest.skip(f"this CPU cannot run {isa.name}")
    said = python("-m", "qvl", "-m", qwen2.model, "-p", "Hi", "-n", 0, environment=restricted_to(isa))
    assert f"[{isa.name}]" in said
    assert ("portable kernels are used" in said) == (isa.name == "portable")
    if isa != ISA:  # the quick tier has run that one
        python("-m", "pytest", *KERNEL_TESTS, environment=restricted_to(isa))


@pytest.mark.skipif(ISA.lanes == 16, reason="this CPU runs the real instructions")
def test_the_logic_of_the_widest_kernels():
    slow = "exact or Q8_0 or Q5_0 or Q4_K or Q5_K or Q6_K or IQ2"  # without the instructions, minutes to compile
    python("-m", "tests.support.wide", *KERNEL_TESTS, "-k", f"k_quants or not ({slow})", environment=os.environ)


def cross_compiled(isa, *types):
    """Each kernel's instructions, counted."""
    output = python("-m", "tests.support.cross_compile", *types, environment=restricted_to(isa))
    counts = {line.split()[0]: json.loads(line.partition(" ")[2]) for line in output.splitlines() if line.endswith("}")}
    assert len(counts) > 20
    return counts


@pytest.mark.parametrize(
    ("name", "for_bytes", "for_floats"),
    [
        ("avx512-bf16", "vpdpbusd", "vdpbf16ps"),
        ("avx512-vnni", "vpdpbusd", "vpdpwssd"),
        ("avx512", "vpmaddubsw", "vpmaddwd"),
        ("avx-vnni", "vpdpbusd", "vpdpwssd"),
    ],
)
def test_x86_levels_that_cannot_run_here_compile_to_the_right_instructions(name, for_bytes, for_floats):
    [isa] = [each for each in X86 if each.name == name]
    if FEATURES.issuperset(isa.needs.split()):
        pytest.skip("this CPU runs them")
    counts = cross_compiled(isa, "F16", "Q5_0", "IQ4_NL")
    assert counts["gemv-Q5_0"][for_bytes] and counts["gemv-IQ4_NL"]["vpshufb"]
    assert any(instructions.get(for_floats) for name, instructions in counts.items() if name.startswith("gemm-F16"))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="on Arm the other tests run these kernels themselves")
@pytest.mark.parametrize(
    ("name", "for_bytes", "for_floats", "types"),
    [("neon-i8mm", "smmla", "fp16", TYPICAL), ("neon-dot", "sdot", "f32", ("F16", "Q5_0", "IQ4_NL"))],
    ids=["neon-i8mm", "neon-dot"],
)
def test_arm_kernels_cross_compile_to_the_right_instructions(name, for_bytes, for_floats, types):
    [isa] = [each for each in INSTRUCTION_SETS if each.name == name]
    counts = cross_compiled(isa, *types)
    for name, instructions in counts.items():
        assert not set(instructions["calls"]) - {"memset", "memcpy", "memmove"}, name  # a JIT may lack other routines
        if name.startswith(("gemv-Q", "gemv-IQ")):
            assert instructions["sdot"] >= 100, name
        elif name.startswith(("gemm", "int8_attention")) and "int8" in name:
            assert instructions[for_bytes] >= 32, name
        elif name.startswith("attention") and "bf16" in name:
            assert instructions["bfdot"] >= 16, name
        elif name.startswith(("gemv", "gemm", "attention")):
            assert instructions["fmla"] >= 16, name
    assert counts["gemv_floats-F16"]["fcvtl"] and counts["gemv-IQ4_NL"]["tbl"] and counts[f"gemm-F16-{for_floats}"]
