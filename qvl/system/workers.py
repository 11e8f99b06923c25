"""A pool of worker processes with time and memory limits, for work that may crash, hang or exhaust memory.

Such a failure then affects only the one call. `multiprocessing` would import the caller's script again in each worker,
and its pools cannot stop a single call. This is a guard against faults, not a sandbox: a worker has its parent's
rights.
"""

import atexit
import contextlib
import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from qvl.errors import QvlError
from qvl.system.worker_process import Resident, receive, send

log = logging.getLogger("qvl")

Value = TypeVar("Value")
MAX_CALLS = 1000  # a worker is replaced after this many calls, which frees whatever it has leaked
# The memory limit counts address space, which threads and malloc arenas reserve in proportion to the number of cores.
_LOW_MEMORY_ENV = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}
# By exit status, the signals that come from outside a process, and so say nothing about the work that it was doing.
_KILLS = {-each: each.name for each in signal.Signals if each.name in ("SIGKILL", "SIGTERM", "SIGHUP")}
_PYTHON = Path(sys.executable).absolute()  # it is relative if its folder in PATH is


def _module_folders() -> Iterator[str]:
    """Yield `sys.path` as absolute paths. Relative ones are left out once the current folder has been deleted."""
    for folder in sys.path:
        with contextlib.suppress(FileNotFoundError):
            yield str(Path(folder).absolute())


class Stopped(Exception):
    """Raised when a call in a worker runs out of time or memory, or the worker crashes."""

    def __init__(self, cause: Literal["time", "memory", "crash"]) -> None:
        self.cause = cause


class WorkerKilled(QvlError):
    """The system or another program killed a worker, and then its replacement. The input is not at fault."""


@dataclass
class _Worker:
    """What the pool knows about one process."""

    calls: int = 0
    resident: bytes = b""  # the key of the `Resident` that it holds

    def as_sent(self, argument: Any) -> Any:
        """Return an argument for this worker's next request, without any bytes that the worker already holds."""
        if not isinstance(argument, Resident):
            return argument
        if argument.key == self.resident:
            self.calls -= 1  # a document counts once, or a long one would be sent and opened again and again
            return argument._replace(data=None)
        self.resident = argument.key
        return argument


class Workers:
    """A pool of up to `count` worker processes, started on demand. Each exits when its stdin closes."""

    def __init__(self, count: int, max_bytes: int, module: str, job: str) -> None:
        """Each worker imports `module` as it starts, and is then limited to `max_bytes` of address space.

        `job` says in messages what the workers do, as in "decodes files".
        """
        self._job = job
        self._count = count
        self._arguments = [str(max_bytes), module]
        self._workers: dict[subprocess.Popen[bytes], _Worker] = {}  # every process, busy or idle
        self._stopping = False
        self._reset()
        atexit.register(self.stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """Empty the pool without killing its processes. A forked child must not share its parent's workers."""
        for process in self._workers:
            process.returncode = 0
            process.__exit__(None, None, None)
        self._workers = {}
        self._slots = threading.Semaphore(self._count)
        self._idle: list[subprocess.Popen[bytes]] = []

    def _acquire(self) -> subprocess.Popen[bytes]:
        """Return an idle worker that is still alive, or start a new one."""
        with contextlib.suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:
                self._kill(process)
            return process
        try:
            process = subprocess.Popen(
                [_PYTHON, "-P", "-m", "qvl.system.worker_process", *self._arguments],
                bufsize=0,  # so that a forked child inherits no half-written request
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd=_PYTHON.parent,  # the caller may delete its own folder, so a call's paths must be absolute
                env=os.environ | _LOW_MEMORY_ENV | {"PYTHONPATH": os.pathsep.join(_module_folders())},
            )
        except OSError as error:
            raise QvlError(f"cannot start Python as a process that {self._job}: {error.strerror}") from None
        self._workers[process] = _Worker()
        return process

    def _kill(self, process: subprocess.Popen[bytes]) -> None:
        self._workers.pop(process, None)
        with process:
            process.kill()

    def start(self) -> None:
        """Start a worker ahead of the first call, so that it gets ready while other work goes on."""
        with self._slots, contextlib.suppress(QvlError):
            self._idle.append(self._acquire())

    def stop(self) -> None:
        """Kill all workers, busy or idle."""
        self._stopping = True
        for process in list(self._workers):
            process.kill()
            process.wait()

    def call(self, seconds: float, function: Callable[..., Value], *arguments: Any) -> Value:
        """Return `function(*arguments)`, run in a worker. Its exceptions and log messages are passed on here.

        Raise `Stopped` if it takes more than `seconds`, runs out of memory or crashes. Any other exception except
        `QvlError` arrives as a `RuntimeError`. If the worker is killed from outside, a new one repeats the call once.
        """
        for _ in range(2):
            with self._slots:
                began = time.monotonic()
                response, status = self._exchange(seconds, function, arguments)
            if status not in _KILLS or self._stopping:
                break
        else:
            raise WorkerKilled(
                f"the process that {self._job} was killed twice with {_KILLS[status]}, by another program or by the "
                "system when memory ran short; free some memory, and try again"
            )
        if not response:
            raise Stopped("time" if time.monotonic() - began >= seconds else "crash")
        value, error, messages = response
        for level, message in messages:
            log.log(level, "%s", message)
        if error:
            raise Stopped("memory") if isinstance(error, MemoryError) else error
        return value

    def _exchange(self, seconds: float, function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, int]:
        """Send one call to a worker. Return its (value, error, log messages), or else None and its exit status."""
        process = self._acquire()
        worker = self._workers[process]
        response = None
        assert process.stdin and process.stdout
        try:
            request = pickle.dumps((seconds, function, [*map(worker.as_sent, arguments)]))
            with contextlib.suppress(OSError):
                send(process.stdin, request)
                if received := receive(process.stdout):
                    response = pickle.loads(received)
            if not response:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
            return response, process.returncode or 0
        finally:
            worker.calls += 1
            # A worker that has run out of memory may have failed to store its resident argument.
            if response and worker.calls < MAX_CALLS and not isinstance(response[1], MemoryError):
                self._idle.append(process)
            else:  # also after Ctrl-C: a late response must not be mistaken for the next call's
                self._kill(process)
