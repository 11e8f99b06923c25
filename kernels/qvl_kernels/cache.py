"""The on-disk cache of compiled code, in the user's cache folder.

An entry is named by a hash of its own code, such as a kernel's LLVM IR, so an edit recompiles only what it changes.
Emitting that IR takes time too. So for each version of this package's source, an index says which entry a name has.

Numba's own cache checks only the file that defines a function, needs a writable folder even to read, and trusts what it
finds. Here each file has a checksum, and is replaced atomically.
"""

import contextlib
import functools
import hashlib
import importlib.util
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import llvmlite
import platformdirs

from qvl_kernels.features import CPU, LISTED
from qvl_kernels.isa import ISA

log = logging.getLogger("qvl.kernels")


def cache_folder() -> Path:
    """Return qvl's cache folder: `QVL_CACHE` if that is set, otherwise the platform's cache folder for this user."""
    return Path(os.environ.get("QVL_CACHE") or platformdirs.user_cache_dir("qvl", appauthor=False)).expanduser()


def digest_of(*parts: bytes) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def _compiler_digest() -> str:
    """Return a digest of the versions of llvmlite and Numba, without importing Numba."""
    numba = importlib.util.find_spec("numba")
    assert numba and numba.origin
    return digest_of(llvmlite.__version__.encode(), Path(numba.origin).with_name("_version.py").read_bytes())


_TARGET = CPU, LISTED, llvmlite.binding.get_process_triple(), os.environ.get("NUMBA_OPT"), _compiler_digest()
_MACHINE = f"{ISA.name}-{digest_of(repr(_TARGET).encode())}"
# Read at import, while the files on disk still match the loaded code.
_INDEX = f"source-{digest_of(*(path.read_bytes() for path in sorted(Path(__file__).parent.rglob('*.py'))))}"


@functools.cache
def warn_once(message: str) -> None:
    log.warning(message)


def entry_path(entry: str) -> Path:
    return cache_folder() / "kernels" / _MACHINE / entry


def index_path(name: str) -> Path:
    """Return the file that holds the name of this function's entry."""
    return entry_path(_INDEX) / name


def read(path: Path) -> bytes | None:
    """Return what `write` has stored, or None if the file is missing or damaged."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    return stored[32:] if stored[:32] == hashlib.sha256(stored[32:]).digest() else None


def write(path: Path, data: bytes) -> None:
    """Store data after its SHA-256, atomically, or log a warning if that fails."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            written = Path(folder, "entry")
            written.write_bytes(hashlib.sha256(data).digest() + data)
            written.replace(path)
    except OSError as error:
        warn_once(
            f"cannot keep compiled kernels in {cache_folder()} ({error.strerror}), so every run compiles them; "
            "set QVL_CACHE to a folder that you can write to"
        )


@contextlib.contextmanager
def claimed(name: str, wait: bool) -> Iterator[bool]:
    """Keep other processes from compiling a function too. Yield False if one is doing so, unless told to `wait`."""
    import filelock

    lock = filelock.FileLock(entry_path("locks") / name)
    try:
        # A process that has been suspended must not hold up the others for good.
        lock.acquire(timeout=120 if wait else 0, poll_interval=0.02)
    except filelock.Timeout:
        if not wait:
            yield False
            return
    except (OSError, NotImplementedError):  # the folder is read-only, or its file system has no locks
        pass
    try:
        yield True
    finally:
        lock.release()
