"""Directory walks that warn of an unreadable folder and go on. `Path.glob` would skip it silently, or raise."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

from qvl.system.notices import logged_once

# `Path`'s own methods raise PermissionError below an unreadable folder. These return False.
is_file = os.path.isfile
is_folder = os.path.isdir
OnError: TypeAlias = Callable[[Path, OSError], object]


def _leave_out(folder: Path, error: OSError) -> None:
    logged_once(f"cannot read {folder}: {error.strerror}; any models in it are left out")


def contents(folder: Path, on_error: OnError = _leave_out) -> list[Path] | None:
    """Return a folder's entries, sorted. A missing folder has none, and an unreadable one gives None."""
    try:
        # The final dot makes this fail too for a folder that can be listed but not entered.
        return [folder / name for name in sorted(os.listdir(f"{folder}{os.sep}."))]  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        on_error(folder, error)
        return None


def entries_at(folder: Path, depth: int = 1) -> list[Path]:
    """Return the readable entries that lie exactly `depth` levels below a folder, sorted."""
    entries = contents(folder) or []
    return entries if depth == 1 else [path for entry in entries for path in entries_at(entry, depth - 1)]


def walk(
    folder: Path, on_error: OnError = _leave_out, skips: Callable[[Path], bool] = os.path.islink
) -> Iterator[Path]:
    """Yield the entries at any depth. A folder is among them only if the walk `skips` it, as by default a link."""
    for path in contents(folder, on_error) or ():
        yield from walk(path, on_error, skips) if is_folder(path) and not skips(path) else [path]


def files_under(folder: Path) -> list[str]:
    """Return the relative names of the files at any depth, sorted. Dangling links and linked folders are skipped."""
    return sorted(path.relative_to(folder).as_posix() for path in walk(folder) if is_file(path))
