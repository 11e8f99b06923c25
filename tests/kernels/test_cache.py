"""Compiled code on disk. Each run is a process of its own."""

import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import qvl_kernels

SCRIPT = """
import numpy as np, qvl_kernels as k
program = k.Program(k.Compute(2))
rows = k.normalize(program, np.full((20, 4), 2, np.float32), np.full(4, 3, np.float32), None, 0)
program.run()
print(rows.sum())
"""


COUNTING = """
import sys
from qvl_kernels import cache
write = cache.write
cache.write = lambda path, data: (len(data) > 200 and print("compiled", path.name, file=sys.stderr), write(path, data))
"""


def run(cache, want="240.0", script=SCRIPT, **environment):
    """What it says on stderr."""
    done = subprocess.run(
        [sys.executable, "-B", "-c", script],
        capture_output=True,
        text=True,
        env=os.environ | {"QVL_CACHE": str(cache)} | environment,
    )
    assert (done.returncode, done.stdout.strip()) == (0, want), done.stderr
    return done.stderr


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    """Filled by two first runs at once, which compile nothing twice."""
    cache = tmp_path_factory.mktemp("cache")
    with ThreadPoolExecutor(2) as pool:
        said = [*pool.map(lambda _: run(cache, script=COUNTING + SCRIPT), range(2))]
    assert max(each.count("compiling") for each in said) == 1
    assert sorted(re.findall(r"^compiled (\w+)", "".join(said), re.MULTILINE)) == ["norm", "pool_leader", "pool_worker"]
    return cache


def test_a_second_run_compiles_and_writes_nothing(warm):
    before = {path: path.stat().st_mtime_ns for path in warm.rglob("*")}
    assert run(warm) == ""
    assert {path: path.stat().st_mtime_ns for path in warm.rglob("*")} == before


def test_damaged_entries_are_rebuilt(warm, tmp_path):
    cache = shutil.copytree(warm, tmp_path / "cache")
    flipped, cut, emptied = (path for path in cache.glob("kernels/*/*") if path.is_file())
    next(cache.glob("kernels/*/source-*/*")).write_text("damaged")
    data = bytearray(flipped.read_bytes())
    data[len(data) // 3] ^= 1
    flipped.write_bytes(data)
    cut.write_bytes(cut.read_bytes()[:-100])
    emptied.write_bytes(b"")
    assert "compiling" in run(cache)
    assert run(cache) == ""


def test_a_change_in_any_source_file_is_noticed_unless_it_changes_no_code(warm, tmp_path):
    install = shutil.copytree(Path(qvl_kernels.__file__).parent, tmp_path / "install" / "qvl_kernels")
    before = set(install.rglob("*"))
    assert run(warm, PYTHONPATH=str(install.parent)) == ""  # where it is installed does not matter
    for name in ("vector.py", "pool.py", "rowwise.py"):
        (install / name).write_text("# A comment.\n" + (install / name).read_text())
    (install / "linear/gemv.py").write_text((install / "linear/gemv.py").read_text().replace("= 4096", "= 2048"))
    assert run(shutil.copytree(warm, tmp_path / "commented"), PYTHONPATH=str(install.parent)) == ""
    vector = install / "vector.py"  # not the file that defines the kernel
    vector.write_text(vector.read_text().replace("llvm.sqrt", "llvm.fabs"))
    assert "compiling" in run(shutil.copytree(warm, tmp_path / "cache"), "120.0", PYTHONPATH=str(install.parent))
    assert set(install.rglob("*")) == before  # so a read-only install is no obstacle


def test_it_runs_where_nothing_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert "set QVL_CACHE" in run(tmp_path / "file" / "cache")


def test_ctrl_c_inside_the_compiler_stops_the_program(tmp_path):
    """LLVM reports each compiled object through a ctypes callback, which would swallow the KeyboardInterrupt."""
    interrupting = """
import signal
from numba.core.codegen import CPUCodeLibrary
hook = CPUCodeLibrary._object_compiled_hook.__func__
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupted(*arguments):
    hook(*arguments)
    signal.raise_signal(signal.SIGINT)
CPUCodeLibrary._object_compiled_hook = classmethod(interrupted)
"""
    environment = os.environ | {"QVL_CACHE": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", interrupting + SCRIPT], capture_output=True, text=True, env=environment
    )
    assert done.returncode and not done.stdout and "KeyboardInterrupt" in done.stderr
