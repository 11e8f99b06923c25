"""The main program of a worker process in a `qvl.system.workers` pool.

Requests arrive on stdin and responses leave on stdout. A message is an 8-byte length followed by a pickle.
"""

import contextlib
import faulthandler
import importlib
import logging
import os
import pickle
import signal
import sys
from typing import IO, NamedTuple

from qvl.errors import QvlError


class Resident(NamedTuple):
    """A large argument of a call, which stays in the worker, so that further calls need not send it again.

    The function receives the bytes, as the same object each time. A worker keeps only the latest.
    """

    key: bytes  # a digest of the data
    data: bytes | None  # None in a request to a worker that already has it


_resident: dict[bytes, bytes] = {}


def _bytes_of(argument: Resident) -> bytes:
    if argument.data is not None:
        _resident.clear()
        _resident[argument.key] = argument.data
    return _resident[argument.key]


def send(pipe: IO[bytes], message: bytes) -> None:
    """Write one length-prefixed message, continuing after partial writes."""
    header = len(message).to_bytes(8)
    for unwritten in (memoryview(header), memoryview(message)):
        while unwritten:
            unwritten = unwritten[pipe.write(unwritten) :]


def receive(pipe: IO[bytes]) -> bytearray:
    """Read one length-prefixed message. The result is empty if the other end has closed the pipe."""

    def read(count: int) -> bytearray:
        data = bytearray(count)
        unread = memoryview(data)
        while unread and (size := pipe.readinto(unread)):  # type: ignore[attr-defined]
            unread = unread[size:]
        return bytearray() if unread else data

    return read(int.from_bytes(read(8)))


class _LogCollector(logging.Handler):
    """A logging handler that collects a call's messages, for the parent process to log."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append((record.levelno, record.getMessage()))


def _handle(request: bytearray) -> bytes:
    """Run one pickled request under its time limit, and return the pickled (value, error, log messages)."""
    collector = _LogCollector()
    logging.getLogger("qvl").handlers = [collector]
    try:
        seconds, function, arguments = pickle.loads(request)
        request.clear()  # free the pickled copy before the call
        arguments = [_bytes_of(each) if isinstance(each, Resident) else each for each in arguments]
        # This watchdog needs no GIL, so it ends the process even in the middle of a long native call.
        faulthandler.dump_traceback_later(seconds, exit=True)
        return pickle.dumps((function(*arguments), None, collector.messages))
    except Exception as error:  # send only the text, since not every library's exceptions can be pickled
        error_type = next((each for each in (QvlError, MemoryError) if isinstance(error, each)), RuntimeError)
        return pickle.dumps((None, error_type(str(error)), collector.messages))
    finally:
        faulthandler.cancel_dump_traceback_later()


def serve(max_bytes: int, module: str) -> None:
    """Import `module`, limit the address space to `max_bytes`, and run requests until stdin closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    responses = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # redirect stdout to stderr, so that what a library prints cannot corrupt the responses
    importlib.import_module(module)
    with contextlib.suppress(ImportError, OSError, ValueError):  # not every system has these limits
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    while request := receive(sys.stdin.buffer):
        send(responses, _handle(request))


if __name__ == "__main__":
    from qvl.system import worker_process  # the module that the classes in a request belong to, which `__main__` is not

    worker_process.serve(int(sys.argv[1]), sys.argv[2])
