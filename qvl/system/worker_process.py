"""The program that a worker runs: see `qvl.system.workers`. A message is 8 bytes of length, and then a pickle."""

import contextlib
import faulthandler
import importlib
import logging
import os
import pickle
import signal
import sys
from typing import IO

from qvl.errors import QvlError


def send(pipe: IO[bytes], message: bytes) -> None:
    for rest in (memoryview(len(message).to_bytes(8)), memoryview(message)):
        while rest:
            rest = rest[pipe.write(rest) :]


def receive(pipe: IO[bytes]) -> bytearray:
    """Empty if the other end has gone."""

    def read(count: int) -> bytearray:
        data = bytearray()
        while len(data) < count and (more := pipe.read(min(count - len(data), 1 << 20))):
            data += more
        return data if len(data) == count else bytearray()

    return read(int.from_bytes(read(8)))


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.messages: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append((record.levelno, record.getMessage()))


def _answer(request: bytearray) -> bytes:
    collector = _Collector()
    logging.getLogger("qvl").handlers = [collector]
    try:
        seconds, function, arguments = pickle.loads(request)
        request.clear()
        faulthandler.dump_traceback_later(seconds, exit=True)  # it needs no GIL, so it ends even one long call
        return pickle.dumps((function(*arguments), None, collector.messages))
    except Exception as error:  # not every library's errors survive a pickle
        kind = next((each for each in (QvlError, MemoryError) if isinstance(error, each)), RuntimeError)
        return pickle.dumps((None, kind(str(error)), collector.messages))
    finally:
        faulthandler.cancel_dump_traceback_later()


def serve(max_bytes: int, module: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # what a library prints must not mix with them
    importlib.import_module(module)
    with contextlib.suppress(ImportError, OSError, ValueError):  # not every system has these limits
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    while request := receive(sys.stdin.buffer):
        send(answers, _answer(request))


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2])
