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
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from qvl.errors import QvlError
from qvl.system.worker_process import receive, send

log = logging.getLogger("qvl")

Value = TypeVar("Value")
MAX_CALLS = 1000  # a worker is replaced after this many calls, which frees whatever it has leaked
# The memory limit counts address space, which threads and malloc arenas reserve in proportion to the number of cores.
_LOW_MEMORY_ENV = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}


class Stopped(Exception):
    """Raised when a call in a worker runs out of time or memory, or the worker crashes."""

    def __init__(self, cause: Literal["time", "memory", "crash"]) -> None:
        self.cause = cause


class Workers:
    """A pool of up to `count` worker processes, started on demand. Each exits when its stdin closes."""

    def __init__(self, count: int, max_bytes: int, module: str) -> None:
        """Each worker imports `module` as it starts, and is then limited to `max_bytes` of address space."""
        self._count = count
        self._arguments = [str(max_bytes), module]
        self._calls: dict[subprocess.Popen[bytes], int] = {}  # the call count of every process, busy or idle
        self._reset()
        atexit.register(self.stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        """Empty the pool without killing its processes. A forked child must not share its parent's workers."""
        for process in self._calls:
            process.returncode = 0
            process.__exit__(None, None, None)
        self._calls = {}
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
                [sys.executable, "-P", "-m", "qvl.system.worker_process", *self._arguments],
                bufsize=0,  # so that a forked child inherits no half-written request
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | _LOW_MEMORY_ENV | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        except OSError as error:
            raise QvlError(f"cannot run {sys.executable} as a worker process: {error.strerror}") from None
        self._calls[process] = 0
        return process

    def _kill(self, process: subprocess.Popen[bytes]) -> None:
        self._calls.pop(process, None)
        with process:
            process.kill()

    def start(self) -> None:
        """Start a worker ahead of the first call, so that it gets ready while other work goes on."""
        with self._slots, contextlib.suppress(QvlError):
            self._idle.append(self._acquire())

    def stop(self) -> None:
        """Kill all workers, busy or idle."""
        for process in list(self._calls):
            process.kill()
            process.wait()

    def call(self, seconds: float, function: Callable[..., Value], *arguments: Any) -> Value:
        """Return `function(*arguments)`, run in a worker. Its exceptions and log messages are passed on here.

        Raise `Stopped` if it takes more than `seconds`, runs out of memory or crashes. Any other exception except
        `QvlError` arrives as a `RuntimeError`.
        """
        request = pickle.dumps((seconds, function, arguments))
        with self._slots:
            process = self._acquire()
            response = None
            began = time.monotonic()
            assert process.stdin and process.stdout
            try:
                with contextlib.suppress(OSError):
                    send(process.stdin, request)
                    response = receive(process.stdout)
            finally:
                self._calls[process] += 1
                if response and self._calls[process] < MAX_CALLS:
                    self._idle.append(process)
                else:  # also after Ctrl-C: a late response must not be mistaken for the next call's
                    self._kill(process)
        if not response:
            raise Stopped("time" if time.monotonic() - began >= seconds else "crash")
        value, error, messages = pickle.loads(response)
        for level, message in messages:
            log.log(level, "%s", message)
        if error:
            raise Stopped("memory") if isinstance(error, MemoryError) else error
        return value
