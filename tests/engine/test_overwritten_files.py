"""A model's file that is replaced while it is loaded gives the old weights' answers, or an error that says so."""

import os
import shutil
import subprocess
import sys

import pytest

import qvl
from qvl.outputs.generation import Generation
from tests.support.checkpoints import picture
from tests.support.piles import rows_in

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows does not let a mapped file change")
GREEDY = {"max_tokens": 8, "temperature": 0, "ignore_eos": True}


@pytest.fixture
def copies(qwen2, tmp_path):
    """With their old times, since a file system's clock may not tick between a copy and a write."""
    return [shutil.copy2(each, tmp_path) for each in (qwen2.model, qwen2.mmproj)]


def overwrite(path):
    with open(path, "r+b") as file:  # noqa: PTH123
        file.seek(-4000, os.SEEK_END)
        file.write(bytes(4000))


def test_a_file_that_is_moved_over_it_changes_nothing(copies, qwen25):
    model = qvl.load(*copies, cache_ram=0)
    want = model.generate("Hi", **GREEDY).tokens
    shutil.move(shutil.copy(qwen25.model, copies[0] + ".new"), copies[0])
    os.unlink(copies[1])  # noqa: PTH108
    assert model.generate("Hi", **GREEDY).tokens == want


@pytest.mark.parametrize("which", [0, 1])
def test_a_write_ends_all_answers(copies, which):
    model = qvl.load(*copies)
    overwrite(copies[which])
    for _ in range(2):
        with pytest.raises(qvl.QvlError, match=f"{copies[which]} was overwritten"):
            model.generate("Hi", **GREEDY)


def test_a_batch_stores_no_row_from_the_last_step_before_it_notices(copies, command, tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    for number in range(3):
        picture(56, 56, number).save(tmp_path / "in" / f"{number}.png")
    calls, extend = [], Generation.extend

    def extending(answer, logits):
        calls.append(answer)
        if len(calls) == 2:
            overwrite(copies[0])
        return extend(answer, logits)

    monkeypatch.setattr(Generation, "extend", extending)
    flags = ["-m", copies[0], "--mmproj", copies[1], "-p", "?", "-n", 1, "--parallel", 1]
    done = command("batch", tmp_path / "in", "-o", tmp_path / "r", *flags)
    assert done.status == 1 and "was overwritten" in done.err
    assert [("text" in row) for row in rows_in(tmp_path / "r").values()] == [True]


def test_the_command_explains_a_file_that_is_cut_off_in_the_middle_of_a_step(copies):
    program = """
import os, sys
from qvl.cli import main
from qvl.engine.runner import ModelRunner
decode = ModelRunner.decode
ModelRunner.decode = lambda *arguments: os.truncate(sys.argv[1], 0) or decode(*arguments)
sys.exit(main(["-m", sys.argv[1], "-p", "Hi", "--ignore-eos", "-n", "9"]))
"""
    done = subprocess.run([sys.executable, "-c", program, copies[0]], capture_output=True, text=True, timeout=900)
    assert done.returncode == 1 and done.stderr.count("overwritten, cut off or disconnected") == 1
