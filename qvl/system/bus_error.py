"""Explains SIGBUS, with which the system ends a process that reads a memory-mapped file beyond its end.

That happens when a model's file is truncated while it is in use, as `cp` does before it writes. Python's own signal
handlers run too late, since the faulting instruction is retried as soon as the system's handler returns.
"""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Iterator

_MESSAGE = (
    b"qvl: error: a model's file was overwritten, cut off or disconnected while it was in use (SIGBUS); give the same "
    b"command again once it is whole. To replace a model that is in use, move the new file over it; do not copy it\n"
)
_exiting = threading.RLock()  # several threads fault at once, and only the first reports


@ctypes.CFUNCTYPE(None, ctypes.c_int)
def _report_and_exit(_: int) -> None:
    with _exiting:
        try:
            os.write(2, _MESSAGE)
        finally:
            os._exit(1)


@contextlib.contextmanager
def explaining_bus_errors() -> Iterator[None]:
    """Make SIGBUS end the process with a message and exit status 1. Windows has no need, as it locks mapped files."""
    if not hasattr(signal, "SIGBUS"):
        yield
        return
    set_handler = ctypes.CDLL(None).signal
    set_handler.argtypes = ctypes.c_int, ctypes.c_void_p
    set_handler.restype = ctypes.c_void_p
    previous = set_handler(signal.SIGBUS, ctypes.cast(_report_and_exit, ctypes.c_void_p))
    try:
        yield
    finally:
        set_handler(signal.SIGBUS, previous)
