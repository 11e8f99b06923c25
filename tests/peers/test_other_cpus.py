"""The kernels on other instruction sets. Numba's features are fixed at import, so each gets a process of its own."""

import json
import os
import platform
import subprocess
import sys

import pytest

from qvl_kernels.isa import FEATURES, INSTRUCTION_SETS
from tests.support.files import ROOT

X86 = [isa for isa in INSTRUCTION_SETS if "avx2" in isa.needs]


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
    tests = [f"tests/kernels/test_{name}.py" for name in ("matmul", "attention", "rowwise")]
    python("-m", "pytest", "-q", "-x", *tests, "tests/test_answers.py::test_logits", environment=restricted_to(isa))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="on Arm the other tests run these kernels themselves")
def test_arm_kernels_cross_compile_to_the_right_instructions():
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "+dotprod"}
    output = python("-m", "tests.support.cross_compile", environment=environment)
    counts = {line.split()[0]: json.loads(line.partition(" ")[2]) for line in output.splitlines() if line.endswith("}")}
    assert len(counts) > 20
    for name, instructions in counts.items():
        assert not set(instructions["calls"]) - {"memset", "memcpy", "memmove"}, name  # a JIT may lack other routines
        if name.startswith(("direct-Q", "tiled-Q")) and not name.endswith("f32"):
            assert instructions["sdot"] >= 100, name
        elif name.startswith(("direct", "tiled", "attention")):
            assert instructions["fmla"] >= 16, name
    assert counts["direct_floats-F16"]["fcvtl"]
