"""Work that may crash, hang or fill memory runs in worker processes, under limits. Then it fails alone.

`multiprocessing` would import the caller's script again in each worker, and its pools cannot stop one call.
This is a guard against faults, not a sandbox: a worker has its parent's rights.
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
MAX_CALLS = 1000  # then a worker is replaced, with whatever it has leaked
# Threads and their arenas reserve address space by the number of cores, and that is what the limit counts.
_FRUGAL = {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "2"}


class Stopped(Exception):
    def __init__(self, cause: Literal["time", "memory", "crash"]) -> None:
        self.cause = cause


class Workers:
    """Up to `count` processes, started when needed. Each ends when its input closes."""

    def __init__(self, count: int, max_bytes: int, module: str) -> None:
        """A new worker imports `module` at once."""
        self._count = count
        self._arguments = [str(max_bytes), module]
        self._calls: dict[subprocess.Popen[bytes], int] = {}  # of every process, busy or idle
        self._start_anew()
        atexit.register(self.stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_anew)

    def _start_anew(self) -> None:
        """A forked child must not share its parent's processes."""
        for process in self._calls:
            process.returncode = 0
            process.__exit__(None, None, None)
        self._calls = {}
        self._places = threading.Semaphore(self._count)
        self._idle: list[subprocess.Popen[bytes]] = []

    def _take(self) -> subprocess.Popen[bytes]:
        with contextlib.suppress(IndexError):
            while (process := self._idle.pop()).poll() is not None:
                self._end(process)
            return process
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "qvl.system.worker_process", *self._arguments],
                bufsize=0,  # so that a forked child inherits no half-written request
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | _FRUGAL | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
        except OSError as error:
            raise QvlError(f"cannot run {sys.executable} as a worker process: {error.strerror}") from None
        self._calls[process] = 0
        return process

    def _end(self, process: subprocess.Popen[bytes]) -> None:
        self._calls.pop(process, None)
        with process:
            process.kill()

    def start(self) -> None:
        """So that one gets ready while other work goes on."""
        with self._places, contextlib.suppress(QvlError):
            self._idle.append(self._take())

    def stop(self) -> None:
        for process in list(self._calls):
            process.kill()
            process.wait()

    def call(self, seconds: float, function: Callable[..., Value], *arguments: Any) -> Value:
        """What the function returns, raises and logs there, it does here. Raises `Stopped` if it breaks a limit."""
        request = pickle.dumps((seconds, function, arguments))
        with self._places:
            process = self._take()
            answer = None
            began = time.monotonic()
            assert process.stdin and process.stdout
            try:
                with contextlib.suppress(OSError):
                    send(process.stdin, request)
                    answer = receive(process.stdout)
            finally:
                self._calls[process] += 1
                if answer and self._calls[process] < MAX_CALLS:
                    self._idle.append(process)
                else:  # after Ctrl-C, too: a late answer must not be taken for the next one's
                    self._end(process)
        if not answer:
            raise Stopped("time" if time.monotonic() - began >= seconds else "crash")
        value, error, messages = pickle.loads(answer)
        for level, message in messages:
            log.log(level, "%s", message)
        if error:
            raise Stopped("memory") if isinstance(error, MemoryError) else error
        return value
