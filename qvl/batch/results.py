"""The results file: JSONL with a row for each item. docs/batch.md has the format.

Each row records how it was made, so the file needs no other beside it. A new row is appended and synced. A kill or a
full disk can leave part of a row at the end, which is truncated. Any other change rewrites the file atomically, so
rows that replace others are written in groups.
"""

import contextlib
import functools
import json
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import filelock

from qvl.batch.items import Input
from qvl.errors import QvlError
from qvl.files.plain import (
    exists,
    held_open_error,
    is_held_open,
    remove_leftovers,
    replacing,
    with_real_folder,
    with_slashes,
)

Row: TypeAlias = dict[str, Any]

FORMAT = 1  # the version of the rows' format
START = b'{"source": '  # how every row begins
# Rows that replace others wait for a rewrite until this many times the last rewrite's duration has passed. So rewriting
# takes the same share of a run at any size of the file, and a kill loses only those seconds of work.
REWRITE_PATIENCE = 20
_TYPES: dict[str, Any] = {"source": str | list, "id": str, "page": int | None, "input": str, "run": dict}


class Entry(NamedTuple):
    """The in-memory index of one row: the fields that planning needs, and the row's position in the file."""

    source: tuple[str, ...]
    id: str
    page: int | None
    pages: int | None
    fingerprint: str
    error: str | None
    finish_reason: str | None
    origin: tuple[str, ...]  # see `Results.origin_of`; empty in the rows of the first release
    has_warnings: bool
    has_doubts: bool  # whether it has fields to check
    has_readings: bool  # whether it has values that its own page leaves ambiguous
    incomplete: str | None  # what a page of `qvl ocr` lacks
    offset: int
    length: int  # in bytes, with the newline, even if the file's last line lacks one

    def is_replaced_by(self, row: Row) -> bool:
        """Return whether a new row with the same id replaces this one: the input has changed, or the pages overlap."""
        return self.fingerprint != row["input"] or self.page == row["page"] or None in (self.page, row["page"])


def _line(row: Row) -> bytes:
    """Encode a row as one line of UTF-8.

    Unicode's line separators are escaped, because some readers end a line at them. So are the surrogates that stand for
    bytes in a file name that are not UTF-8.
    """
    text = re.sub("[\x85\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(row, ensure_ascii=False))
    return text.encode(errors="backslashreplace") + b"\n"


class Results:
    """An open results file, with an index of its rows. Use `locked_results`, since only one may be open on a path.

    With `read_only`, for a dry run, `replace` changes the index alone.
    """

    def __init__(self, path: Path, read_only: bool = False) -> None:
        self.path = path
        self._read_only = read_only
        self.entries: dict[str, list[Entry]] = {}  # by id
        self.run: dict[str, Any] | None = None  # the run record that all rows share
        self._size = 0  # bytes of the file that are indexed
        self._missing_newline = b""  # a newline, if the last line lacks one
        self._waiting: list[Row] = []  # rows that replace others
        self._next_rewrite = 0.0  # by `time.monotonic`
        if exists(self.path):
            with self.path.open("rb") as file:
                for number, line in enumerate(file, 1):
                    if not self._load_line(line, f"{self.path}, line {number},") and not read_only:
                        os.truncate(self.path, self._size)

    def _load_line(self, line: bytes, place: str) -> bool:
        """Check and index one line. Return False if it is the file's torn end, which a power cut may pad with zeros."""
        try:
            row = json.loads(line) if line.strip() else None
        except (ValueError, RecursionError):
            if not line.endswith(b"\n") and START.startswith(line.rstrip(b"\0")[: len(START)]):
                return False
            row = ()  # `_check` rejects this
        if row is not None:
            self._check(row, place)
            self._add_entry(row, len(line) + (not line.endswith(b"\n")))
        self._size += len(line)
        self._missing_newline = b"" if line.endswith(b"\n") else b"\n"
        return True

    def _check(self, row: Any, place: str) -> None:
        """Raise an error unless `row` has this release's format and is from the same run as the rows before it."""
        version = row.get("format") if isinstance(row, dict) else None
        if isinstance(version, int) and version > FORMAT:
            raise QvlError(f"{place} has format {version}, from a later qvl; upgrade qvl, or give -o another name")
        if version != FORMAT or not all(isinstance(row.get(key, ()), kind) for key, kind in _TYPES.items()):
            remedy = "delete that line, and its item is redone" if self.run else "give -o another name"
            raise QvlError(f"{place} is no row of qvl's results; {remedy}")
        if self.run not in (None, row["run"]):
            raise QvlError(f"{place} is from another run than the lines before it; keep each run in a file of its own")

    def _add_entry(self, row: Row, length: int) -> None:
        """Add an entry for a row that starts at offset `_size`."""
        source = tuple(row["source"]) if isinstance(row["source"], list) else (row["source"],)
        fields = (
            source,
            row["id"],
            row["page"],
            row.get("pages"),
            row["input"],
            row.get("error"),
            row.get("finish_reason"),
            tuple(map(str, origin)) if isinstance(origin := row.get("origin"), list | tuple) else (),
            bool(row.get("warnings")),
            bool(row.get("check")),
            bool(row.get("readings")),
            row.get("incomplete"),
        )
        self.entries.setdefault(row["id"], []).append(Entry(*fields, self._size, length))
        self.run = row["run"]

    @functools.cached_property
    def folder(self) -> str:
        return os.path.dirname(os.path.realpath(self.path))  # noqa: PTH120

    def origin_of(self, given: Input) -> tuple[str, ...]:
        """Return where an input's first file and its manifest lie: as paths from the results' folder, then in full.

        These tell two inputs of one id apart, wherever the command is given. The first still hold if everything is
        moved together, and the others if only the results are.
        """
        places = [with_real_folder(path) for path in (given.files[0], given.manifest) if path]
        with contextlib.suppress(ValueError):  # on Windows, no relative path leads to another drive
            places = [*(os.path.relpath(each, self.folder) for each in places), *places]
        return tuple(map(with_slashes, places))

    def all_entries(self) -> list[Entry]:
        return [each for group in self.entries.values() for each in group]

    def rows(self, entries: Iterable[Entry]) -> Iterator[Row]:
        """Read the entries' full rows from the file."""
        for entry in entries:
            with self.path.open("rb") as file:
                file.seek(entry.offset)
                yield json.loads(file.read(entry.length))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Wrap a write: check that no other program has changed the file's size, and explain any `OSError`."""
        if (self.path.stat().st_size if exists(self.path) else 0) != self._size:
            raise QvlError(f"another program has changed {self.path}; the same command goes on from what is there")
        try:
            yield
        except OSError as error:
            if is_held_open(error):
                raise held_open_error(self.path) from None
            raise QvlError(
                f"cannot write {self.path}: {error.strerror}; free some space, and the same command goes on"
            ) from None

    def put(self, row: Row) -> None:
        """Store a row. It is appended durably, unless it replaces earlier rows. Call `flush` after the last."""
        if self._replaced_by(row):
            self._waiting.append(row)
        else:
            self._append(row)
        if time.monotonic() >= self._next_rewrite:
            self.flush()

    @property
    def is_flushed(self) -> bool:
        """Whether every row that has been put is in the file and the index."""
        return not self._waiting

    def _replaced_by(self, row: Row) -> list[Entry]:
        return [each for each in self.entries.get(row["id"], ()) if each.is_replaced_by(row)]

    def flush(self) -> None:
        """Write the rows that replace others, each in the place of the first that it replaces."""
        if not (waiting := self._waiting):
            return
        self._waiting = []
        began = time.monotonic()
        changes: dict[Entry, Row | None] = {}
        added = []
        outdated = []
        for row in waiting:
            if old := [each for each in self._replaced_by(row) if each not in changes]:
                changes |= dict.fromkeys(old) | {old[0]: row}
                outdated += [each for each in old if each.fingerprint != row["input"] and not each.error]
            else:
                added.append(row)
        self._set_aside(outdated)
        self.replace(changes, added)
        self._next_rewrite = time.monotonic() + REWRITE_PATIENCE * (time.monotonic() - began)

    @property
    def replaced_path(self) -> Path:
        """The file that keeps the answers to inputs that have since changed."""
        return self.path.with_name(f"{self.path.stem}.replaced{self.path.suffix}")

    def _set_aside(self, entries: Sequence[Entry]) -> None:
        """Append these rows to `replaced_path`, since their inputs may no longer exist to be read again."""
        if entries:
            with self._writing(), self.replaced_path.open("ab") as file:
                file.writelines(map(_line, self.rows(entries)))
                file.flush()
                os.fsync(file.fileno())

    def _append(self, row: Row) -> None:
        line = _line(row)
        with self._writing(), self.path.open("ab", buffering=0) as file:
            try:
                rest = self._missing_newline + line
                while rest:
                    rest = rest[file.write(rest) :]
                os.fsync(file.fileno())
            except OSError:
                file.truncate(self._size)
                raise
        self._size += len(self._missing_newline)
        self._missing_newline = b""
        self._add_entry(row, len(line))
        self._size += len(line)

    def replace(self, changes: Mapping[Entry, Row | None], added: Sequence[Row] = ()) -> None:
        """Rewrite the file atomically, with each entry in `changes` replaced by its new row, or removed for None."""
        if not changes:
            return
        entries = sorted(self.all_entries(), key=lambda each: each.offset)
        if self._read_only:
            self.entries = {}
            for entry in entries:
                self._size = entry.offset
                if entry not in changes:
                    self.entries.setdefault(entry.id, []).append(entry)
                elif row := changes[entry]:
                    self._add_entry(row, entry.length)
            return
        lines = {entry: _line(row) for entry, row in changes.items() if row}
        with (
            self._writing(),
            replacing(self.path) as temporary,
            self.path.open("rb") as old,
            temporary.open("wb") as new,
        ):
            temporary.chmod(self.path.stat().st_mode)
            for entry in entries:
                old.seek(entry.offset)
                new.write(lines.get(entry, b"") if entry in changes else old.read(entry.length - 1) + b"\n")
            new.writelines(map(_line, added))
        self.entries = {}
        self._size = 0
        self._missing_newline = b""
        for entry in entries:
            if entry not in changes:
                self.entries.setdefault(entry.id, []).append(entry._replace(offset=self._size))
                self._size += entry.length
            elif row := changes[entry]:
                self._add_entry(row, len(lines[entry]))
                self._size += len(lines[entry])
        for row in added:
            self._add_entry(row, length := len(_line(row)))
            self._size += length


@contextlib.contextmanager
def locked_results(path: Path) -> Iterator[Results]:
    """Open the results under an exclusive lock, which ends with the process at the latest.

    The lock is on a separate file, because the results file is sometimes replaced.
    """
    real = Path(os.path.realpath(path))
    if not real.parent.is_dir() or (exists(real) and not real.is_file()):
        raise QvlError(f"cannot write {path}; give -o the name of a file, in a folder that exists")
    lock = filelock.FileLock(real.with_name(f".{real.name}.lock"), timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise QvlError(f"another run is writing {path}; wait for its end, or give -o another name") from None
    try:
        remove_leftovers(real)
        yield Results(path)
    finally:
        lock.release()
