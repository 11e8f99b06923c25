"""Detects that a file has been written to since it was opened, from its size and time."""

import os
from pathlib import Path
from typing import NamedTuple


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
        return bool(now and (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns))

    @property
    def outdated(self) -> bool:
        """Whether opening the path again may give other content."""
        return self._status_now() is None or self.overwritten
