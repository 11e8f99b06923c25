"""Helpers for ordinary files: paths that users type, and atomic writes."""

import glob
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qvl.errors import QvlError
from qvl.system.progress import readable_size

_RETRY_DELAYS = (0.01, 0.05, 0.2, 0.5, 0)  # seconds to wait after each failed attempt to replace a file


def user_path(name: str | os.PathLike[str]) -> Path:
    """Return a path with `~` expanded. `Path.expanduser` would fail on a name that merely starts with one."""
    if "\0" in os.fspath(name):
        raise QvlError(f"the path {os.fspath(name)!r} holds a NUL character; check it")
    if sys.getfilesystemencoding() == "ascii":  # in the C locale, a name from a text file is found by its UTF-8 bytes
        name = os.fsdecode(os.fspath(name).encode(errors="surrogateescape"))
    return Path(os.path.expanduser(name))  # noqa: PTH111


def exists(name: str | os.PathLike[str]) -> bool:
    """Return whether a user's path exists. `Path.exists` would fail on a name that is too long to exist."""
    return os.path.exists(user_path(name))  # noqa: PTH110


def in_natural_order(name: str) -> list[str | int]:
    """Return a sort key that compares digits as numbers, so that scan2 comes before scan10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,18})", name))]


def with_slashes(path: str) -> str:
    """Return a path with forward slashes, which every system accepts. Windows' long-path form keeps its backslashes."""
    return path if path.startswith("\\\\?\\") else path.replace(os.sep, "/")


def with_real_folder(path: str) -> str:
    """Return a path with its folder resolved, so that it is the same however the folder is spelt."""
    return str(Path(os.path.realpath(Path(path).parent), Path(path).name))


def check_disk(path: Path, needed: int, remedy: str) -> None:
    """Raise an error that ends with `remedy` if the disk has no room for `needed` bytes at `path`."""
    if needed > (free := shutil.disk_usage(path.absolute().parent).free):
        raise QvlError(
            f"{path} would take {readable_size(needed)}, and its disk has {readable_size(free)} free; {remedy}"
        )


def is_held_open(error: OSError) -> bool:
    """Return whether the error may mean that another program has the file open.

    Windows denies access to such a file, as it does to one that is read-only.
    """
    return sys.platform == "win32" and isinstance(error, PermissionError)


def held_open_error(path: Path) -> QvlError:
    """Return the error to raise for a file that `is_held_open`."""
    return QvlError(
        f"cannot write {path}: another program, such as Excel, has it open, or it is read-only; close it there or "
        "make it writable, and give the same command again"
    )


def rename(source: Path, path: Path) -> None:
    """Rename `source` to `path`, with retries, since a virus scanner or an indexer may hold a file for a moment."""
    for pause in _RETRY_DELAYS:
        try:
            source.replace(path)
            return
        except OSError as error:
            if not is_held_open(error):
                raise
        time.sleep(pause)
    raise held_open_error(path if exists(path) else source)


def remove_leftovers(path: Path) -> None:
    """Delete the temporary files that `replacing` left for a path when its process was killed. Hold a lock for this."""
    real = Path(os.path.realpath(path))
    for leftover in real.parent.glob(f".{glob.escape(real.name)}.*.part"):
        if leftover.name.removeprefix(f".{real.name}.").removesuffix(".part").isdecimal():
            leftover.unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file atomically: yield a temporary path beside `path`, which replaces it if the block succeeds.

    If the block leaves no file there, nothing is replaced.
    """
    path = Path(os.path.realpath(path))  # replace a symlink's target, not the link
    if exists(path) and not path.is_file():
        raise QvlError(f"{path} is a folder or a device; give the name of a file to write")
    temporary = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        yield temporary
        if exists(temporary):
            with temporary.open("rb+") as written:
                os.fsync(written.fileno())
            rename(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
