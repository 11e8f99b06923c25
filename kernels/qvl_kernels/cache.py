"""The on-disk cache of compiled kernels: compile a function with Numba, or load it from the user's cache folder.

Numba's own cache checks only the file that defines a function, needs a writable folder even to read, and trusts what it
finds. Here an entry is one checksummed file, replaced atomically, in a folder named by a hash of everything that
affects the generated code.
"""

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import llvmlite
import numba
import platformdirs
from numba.core import caching, ccallback, compiler, compiler_lock, config, serialize

from qvl_kernels.isa import FEATURES, ISA

log = logging.getLogger("qvl.kernels")


def cache_folder() -> Path:
    """Return qvl's cache folder: `QVL_CACHE` if that is set, otherwise the platform's cache folder for this user."""
    return Path(os.environ.get("QVL_CACHE") or platformdirs.user_cache_dir("qvl", appauthor=False)).expanduser()


def _fingerprint() -> str:
    """Return a cache key that changes with this package's source, the CPU, and the compiler's versions and options."""
    cpu = config.CPU_NAME or llvmlite.binding.get_host_cpu_name()
    settings = (sys.version, numba.__version__, llvmlite.__version__, cpu, sorted(FEATURES), int(config.OPT))
    digest = hashlib.sha256(repr(settings).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return f"{ISA.name}-{digest.hexdigest()[:16]}"


_FINGERPRINT = _fingerprint()  # taken at import, while the files on disk still match the loaded code


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


if hasattr(os, "register_at_fork"):  # a forked child must not inherit the lock held by a compiling thread
    _lock = compiler_lock.global_compiler_lock
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _Entry(caching.NullCache):
    """A replacement for Numba's cache of one function. Its file holds a SHA-256, then the pickled object code."""

    def __init__(self, name: str) -> None:
        self.path = cache_folder() / "kernels" / _FINGERPRINT / name

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return the cached compilation, or None to make Numba compile if the file is missing or corrupt."""
        try:
            stored = self.path.read_bytes()
        except OSError:
            stored = b""
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            return compiler.CompileResult._rebuild(context, *pickle.loads(stored[32:]))
        _warn_once("compiling kernels for this CPU; later runs will load them from the cache")
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        """Write the compilation to the cache atomically, or log a warning if that fails."""
        payload = serialize.dumps(result._reduce())
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self.path.parent) as folder:
                written = Path(folder, "entry")
                written.write_bytes(hashlib.sha256(payload).digest() + payload)
                written.replace(self.path)
        except OSError as error:
            _warn_once(
                f"cannot keep compiled kernels in {cache_folder()} ({error.strerror}), so every run compiles them; "
                "set QVL_CACHE to a folder that you can write to"
            )


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    """Hold back Ctrl-C and the other signals that stop a program until the block ends.

    LLVM calls back into Python through ctypes, which would swallow the exception that a signal's handler raises.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    stopping = [each for each in signal.Signals if in_main_thread and each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
    handlers = {each: handler for each in stopping if callable(handler := signal.getsignal(each))}
    arrived: list[int] = []
    try:
        for number in handlers:
            signal.signal(number, lambda number, _: arrived.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for each in arrived:
            signal.raise_signal(each)


def compile_function(name: str, function: Callable[..., Any], signature: Any) -> ccallback.CFunc:
    """Compile `function` to a C-callable function, or load it from the cache entry called `name`.

    The result's `.address` is its machine code, and `.ctypes` calls it without the GIL.
    """
    options = {"error_model": "numpy", "_nrt": False}  # no exceptions and no allocation, so no runtime to link
    compiled = ccallback.CFunc(function, (signature.args, signature.return_type), locals={}, options=options)
    compiled._cache = _Entry(name)  # type: ignore[attr-defined]
    with _signals_deferred():
        compiled.compile()
    return compiled
