"""A worker that dies is not mistaken for a fault of its input."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest

import qvl
from qvl.system.workers import WorkerKilled, Workers
from qvl.text import sandbox

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends signals")


def killed_until(path):
    """Each call that does not find the file is killed, after it has made the file if it can."""
    if not path.exists():
        if path.parent.exists():
            path.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return "done"


def test_a_killed_call_is_repeated_once(tmp_path):
    workers = Workers(1, 4 << 30, "os", "tests")
    assert workers.call(60, killed_until, tmp_path / "mark") == "done"
    with pytest.raises(WorkerKilled, match="the process that tests was killed twice with SIGKILL"):
        workers.call(60, killed_until, tmp_path / "absent" / "mark")
    workers.stop()


def test_a_worker_outlives_the_folder_that_it_was_started_in(tmp_path):
    workers = Workers(1, 4 << 30, "os", "tests")
    (folder := tmp_path / "job").mkdir()
    with contextlib.chdir(folder):
        workers.start()
    folder.rmdir()
    assert Path(workers.call(60, os.getcwd)).is_dir()  # some libraries ask for it when they are imported
    workers.stop()


@pytest.mark.parametrize("before", ["", "os.chdir(sys.argv[1]); os.rmdir(sys.argv[1])"], ids=["there", "deleted"])
def test_a_worker_starts_where_pythons_paths_are_relative(tmp_path, before):
    script = f"""import os, sys
sys.executable, sys.prefix = map(os.path.relpath, (sys.executable, sys.prefix))  # as under PATH=venv/bin
from qvl.system.workers import Workers
{before}
print(Workers(1, 4 << 30, "os", "tests").call(60, abs, -7))"""
    above = Path(sys.prefix).parent
    ran = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=above, capture_output=True)
    assert ran.stdout == b"7\n", ran.stderr


def test_a_template_outlives_its_worker(model):
    want = model.render("Hi")
    worker = psutil.Process(sandbox.RENDERER.call(60, os.getpid))
    worker.suspend()  # so that it dies with the request in its hands
    threading.Timer(0.2, worker.kill).start()
    assert model.render("Hi") == want


def test_a_crash_is_not_called_a_lack_of_memory(model, monkeypatch):
    monkeypatch.setattr(sandbox, "_render_in_worker", abort)
    with pytest.raises(qvl.QvlError, match="the process that renders the chat template ended"):
        model.render("Hi")


def abort(*_):
    os.abort()
