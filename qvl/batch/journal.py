"""The journal of the files that qvl has written in a folder, by which it never overwrites what a person has changed."""

import contextlib
import itertools
import json
import unicodedata
from pathlib import Path
from typing import Any

from qvl.files.plain import exists, rename
from qvl.files.stamps import file_digest
from qvl.system.notices import note


def folded(name: str) -> str:
    """Return a name as file systems that ignore case compare it."""
    return unicodedata.normalize("NFC", name).casefold()


def free_path(path: Path, mark: str, suffix: str) -> Path:
    """Return the first of NAME.MARK, NAME.MARK-2 and so on that does not exist. `path` is NAME with `suffix`."""
    endings = itertools.chain([mark], (f"{mark}-{number}" for number in itertools.count(2)))
    paths = (path.with_name(f"{path.name.removesuffix(suffix)}.{ending}{suffix}") for ending in endings)
    return next(each for each in paths if not exists(each))


def keep(path: Path, mark: str, whose: str) -> None:
    """Move a file that is about to be replaced out of the way, to NAME.MARK with its suffix."""
    rename(path, kept := free_path(path, mark, path.suffix))
    note(f"{path} is written anew, and {whose} is kept as {kept.name}")


class Journal:
    """Each line of its file has a name, the id that the name belongs to, and news of it.

    A file's SHA-256 is recorded under `hashes` before it is written, so that it is known as qvl's after a kill.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.records: dict[str, dict[str, Any]] = {}  # the latest news of each folded name
        self._own: set[tuple[str, str, str]] = set()  # a folded name, a file's name and a hash, for all that qvl wrote
        for line in path.read_bytes().splitlines() if exists(path) else ():
            with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):  # a kill may have torn it
                self._take_in(json.loads(line))

    def _take_in(self, line: dict[str, Any]) -> None:
        key = folded(line["name"])
        self._own.update((key, file, digest) for file, digest in line.pop("hashes", {}).items())
        self.records.setdefault(key, {}).update(line)

    def record(self, name: str, id: str, **fields: Any) -> None:
        line = {"name": name, "id": id, **fields}
        with self._path.open("a", encoding="ascii") as file:
            file.write("\n" + json.dumps(line))
        self._take_in(line)

    def keep_if_edited(self, name: str, path: Path) -> None:
        """Move one of a name's files out of the way, unless it is as qvl wrote it."""
        if exists(path) and (folded(name), path.name, file_digest(path)) not in self._own:
            keep(path, "edited", "your version")
