"""Detects that a file has changed: quickly from its size and time, or surely from a digest of its content."""

import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from qvl.errors import QvlError


def file_digest(path: str | Path) -> str:
    """Return the SHA-256 of a file's content, or raise `QvlError` if it cannot be read."""
    try:
        if Path(path).exists() and not Path(path).is_file():  # reading a pipe might never end
            raise QvlError(f"{path} is a folder or a device; name a file")
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, ValueError) as error:
        raise QvlError(f"cannot read {path}: {getattr(error, 'strerror', error)}; check the file") from None


def size_and_time(status: os.stat_result) -> list[int]:
    return [status.st_size, status.st_mtime_ns]


class Stamp(NamedTuple):
    """A file's state at the moment it was opened."""

    path: Path
    status: os.stat_result

    @staticmethod
    def of(path: Path, descriptor: int) -> "Stamp":
        return Stamp(Path(os.path.realpath(path)), os.fstat(descriptor))

    def _status_now(self) -> os.stat_result | None:
        """Return the file's present status, or None if its path no longer leads to it."""
        try:
            now = self.path.stat()
        except OSError:
            return None
        return now if os.path.samestat(now, self.status) else None

    @property
    def overwritten(self) -> bool:
        """Whether the file itself has been written to, which changes what a memory mapping of it holds.

        Deleting it, or moving another file to its path, does not.
        """
        now = self._status_now()
        return bool(now and size_and_time(now) != size_and_time(self.status))

    @property
    def outdated(self) -> bool:
        """Whether opening the path again may give other content."""
        return self._status_now() is None or self.overwritten
