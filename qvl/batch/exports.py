"""Exporting the results as a CSV table, as text files, and as pictures with their boxes drawn on them."""

import contextlib
import csv
import itertools
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qvl.batch.answering import ISOLATED
from qvl.batch.inputs import OUTPUT_MARK, TABLE_START
from qvl.batch.items import Input, digest_of, head_of
from qvl.batch.results import Entry, Results, Row
from qvl.errors import QvlError
from qvl.files.plain import exists, in_natural_order, replacing
from qvl.media.drawing import save_drawing, with_marks
from qvl.media.pictures import Picture
from qvl.media.sources import open_media

log = logging.getLogger("qvl")

_FIRST_COLUMNS = ("source", "id", "page")
_LAST_COLUMNS = ("finish_reason", "prompt_tokens", "completion_tokens", "error")
_UNFINISHED = {  # by finish reason
    "length": "cut off: the answer reached a limit on its length",
    "loop": "cut off: the answer repeated itself",
}
# The starts of a cell that a spreadsheet may take for a formula, including the full-width forms of = + - @.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


class Exports(NamedTuple):
    """The paths of `--csv`, `--text-dir` and `--draw`. None means that the export was not asked for."""

    table: Path | None
    texts: Path | None
    drawings: Path | None

    def check(self, results: Path) -> None:
        """Check the export paths before any work, and create the folders.

        A file that qvl did not write must not be replaced, or hidden from later runs by an `OUTPUT_MARK`.
        """
        if table := self.table:
            if not table.absolute().parent.is_dir() or table.is_dir() or table.resolve() == results.resolve():
                raise QvlError(f"cannot write {table}; give --csv a name of its own, in a folder that exists")
            if head_of(table) and not head_of(table).startswith(TABLE_START):
                raise QvlError(f"{table} is no export of qvl's, and would be lost; give --csv another name")
        own = {each.resolve() for each in (results, *filter(None, self))}
        for folder in filter(None, (self.texts, self.drawings)):
            foreign = folder.is_file() or any(each.resolve() not in own for each in folder.glob("[!.]*"))
            if foreign and not exists(folder / OUTPUT_MARK):
                raise QvlError(f"{folder} holds other files; give a new or empty folder to write in")
            folder.mkdir(parents=True, exist_ok=True)

    def write(self, results: Results, inputs: Sequence[Input]) -> None:
        """Write each export. Rows come in the order of `inputs`, followed by any others that the results hold."""
        ids = dict.fromkeys([*(each.id for each in inputs), *sorted(results.entries, key=in_natural_order)])
        groups = [sorted(results.entries[id], key=lambda each: each.page or 0) for id in ids if id in results.entries]
        entries = [entry for group in groups for entry in group]
        if self.table:
            with _exporting(self.table):
                _write_table(results, entries, self.table)
        if self.texts:
            with _exporting(self.texts):
                for group in groups:
                    _write_text([*results.rows(group)], self.texts / f"{_file_name(group[0].id)}.txt")
        if self.drawings:
            with _exporting(self.drawings):
                for row in results.rows(entries):
                    _write_drawing(row, self.drawings)


@contextlib.contextmanager
def _exporting(path: Path) -> Iterator[None]:
    """Wrap the writing of one export: mark a folder as output, and turn an `OSError` into a `QvlError`."""
    try:
        if path.is_dir():
            (path / OUTPUT_MARK).touch()
        yield
    except OSError as error:
        raise QvlError(f"cannot write {path}: {error.strerror}; the results are whole, so export them again") from None
    log.info("exported to %s", path)


def _file_name(id: str) -> str:
    """Return a file name for an id, without a suffix, that is safe on every system.

    The digest keeps apart ids that differ only in folder, in case, or in the characters that are left out.
    """
    readable = re.sub(r"[^\w-]+", "_", id.rpartition("/")[2]).strip("_-")
    return f"{readable.encode()[:120].decode(errors='ignore') or 'item'}-{digest_of(id)}"


def _flattened(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested objects under dotted names. A dot within a key is doubled."""
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _flattened(inner, f"{name}.{key.replace('.', '..')}")
    else:
        yield name, value


def _cells(row: Row) -> dict[str, Any]:
    """Return a row's answer by column. Fields of parsed JSON go under `parsed.`, so none can shadow another column."""
    answer = dict(_flattened(row["parsed"], "parsed")) if "parsed" in row else {"text": row.get("text")}
    answer |= {name: row[name] for name in ("boxes", "points") if name in row}
    answer["warnings"] = "\n".join(row.get("warnings", ())) or None
    return {name: value for name, value in answer.items() if value is not None}


def _as_cell(value: Any) -> Any:
    """Format a value for CSV. Text that starts like a formula gets an apostrophe, or a spreadsheet would run it."""
    if isinstance(value, bool | list | dict):
        value = json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _write_table(results: Results, entries: Sequence[Entry], path: Path) -> None:
    """Write the CSV table. A column's title drops `parsed.`, unless it would then clash with one of qvl's own."""
    answer_columns = dict.fromkeys(name for row in results.rows(entries) for name in _cells(row))
    columns = [*_FIRST_COLUMNS, *answer_columns, *_LAST_COLUMNS]
    short = (name.removeprefix("parsed.") for name in columns)
    reserved = (*_FIRST_COLUMNS, *_LAST_COLUMNS, "text", "boxes", "points", "warnings", "parsed")
    titles = [name if title in reserved else title for name, title in zip(columns, short, strict=True)]
    # Without the byte order mark, Excel would not read the file as UTF-8.
    with replacing(path) as temporary, temporary.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_as_cell, titles))
        for row in results.rows(entries):
            cells = {name: row.get(name) for name in (*_FIRST_COLUMNS, *_LAST_COLUMNS)} | _cells(row)
            writer.writerow(_as_cell(cells.get(name)) for name in columns)


def _page_text(row: Row) -> str:
    """Return a row's answer, followed by a line in brackets for each reason why it may not be the whole page."""
    if "error" in row:
        return f"[page {row['page']} failed: {row['error']}]"
    ending = _UNFINISHED.get(row.get("finish_reason", ""))
    notes = [*filter(None, [ending]), *(f"warning: {each}" for each in row.get("warnings", ()))]
    return "\n".join([row["text"], *(f"[{note}]" for note in notes)])


def _write_text(rows: Sequence[Row], path: Path) -> None:
    """Write one input's answers to a text file, with form feeds between pages.

    Failed, skipped and unfinished pages get a note. If every row has failed, the file is removed.
    """
    if all("error" in row for row in rows):
        path.unlink(missing_ok=True)
        return
    pages = {row["page"] or 1: _page_text(row) for row in rows}
    for before, after in itertools.pairwise([0, *pages, 1 + (rows[0].get("pages") or 1)]):
        if after - before > 1:
            pages[before + 1] = f"[not read: page {before + 1}{f' to {after - 1}' * (after - before > 2)}]"
    text = "\f".join(pages[number] for number in sorted(pages))
    with replacing(path) as temporary:
        temporary.write_text(text, "utf-8", "replace", newline="")


def _write_drawing(row: Row, folder: Path) -> None:
    """Save a row's picture with its boxes and points drawn on it. If it has none, remove any earlier drawing."""
    path = folder / f"{_file_name(row['id'])}{'' if row['page'] is None else '-' + str(row['page'])}.png"
    marks = [(each["label"], each.get("box") or each["point"]) for each in row.get("boxes", []) + row.get("points", [])]
    if not marks:
        path.unlink(missing_ok=True)
        return
    try:
        recorded, *others = row["pictures"]
        picture = None if others else open_media(row["source"], pages=recorded.get("page"), decode_options=ISOLATED)[0]
        if not isinstance(picture, Picture) or list(picture.size) != recorded["original"]:
            raise QvlError("it is not one picture, or no longer the one that was read")
        save_drawing(with_marks(picture.pixels(), marks), path)
    except QvlError as error:
        log.warning("warning: the boxes of %s are not drawn: %s", ascii(row["id"]), error)
