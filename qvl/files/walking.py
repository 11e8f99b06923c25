"""Directory walks that warn of an unreadable folder and go on. `Path.glob` would skip it silently, or raise."""

import os
from pathlib import Path

from qvl.system.notices import logged_once

# `Path`'s own methods raise PermissionError below an unreadable folder. These return False.
is_file = os.path.isfile
is_folder = os.path.isdir


def _leave_out(folder: object, error: OSError) -> None:
    logged_once(f"cannot read {folder}: {error.strerror}; any models in it are left out")


def contents(folder: Path) -> list[Path] | None:
    """Return a folder's entries, sorted. A missing folder has none, and an unreadable one gives None and a warning."""
    try:
        # The final dot makes this fail too for a folder that can be listed but not entered.
        return [folder / name for name in sorted(os.listdir(f"{folder}{os.sep}."))]  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        _leave_out(folder, error)
        return None


def entries_at(folder: Path, depth: int = 1) -> list[Path]:
    """Return the readable entries that lie exactly `depth` levels below a folder, sorted."""
    entries = contents(folder) or []
    return entries if depth == 1 else [path for entry in entries for path in entries_at(entry, depth - 1)]


def files_under(folder: Path) -> list[str]:
    """Return the relative names of the files at any depth, sorted. Dangling links and linked folders are skipped."""
    names = []
    for path in entries_at(folder):
        if is_file(path):
            names.append(path.name)
        elif is_folder(path) and not path.is_symlink():
            names += [f"{path.name}/{name}" for name in files_under(path)]
    return sorted(names)
