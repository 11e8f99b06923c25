"""Reading a manifest: a CSV, TSV or JSONL file whose rows each name files, and optionally an id, prompt and pages."""

import csv
import io
import itertools
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from qvl.batch.items import Input
from qvl.errors import QvlError
from qvl.files.plain import exists, json_rows, read_text, user_path, with_slashes
from qvl.media.pages import page_ranges

log = logging.getLogger("qvl")

Cells: TypeAlias = list[tuple[str, Any]]  # one row, as (column name, value) pairs

JSON_SUFFIXES = (".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES)
# The roles that a column can have, each with a pattern for its names.
_COLUMNS = {
    "id": "id",
    "file": r"(file|filename|filepath|path|image)s?\d*",
    "prompt": "prompt|question",
    "pages": "pages?",
}
_MAX_TITLE_ROWS = 50  # how many rows are searched for the header


class NoHeaderRow(QvlError):
    """A table has no header with a file column, so it may not be a manifest at all."""


def _role(column: str) -> str | None:
    """Return the key of `_COLUMNS` that a column's name matches, ignoring case and punctuation, or None."""
    name = re.sub(r"[\W_]", "", column).lower()
    return next((role for role, pattern in _COLUMNS.items() if re.fullmatch(pattern, name)), None)


def _header(text: str, path: str) -> tuple[str, int]:
    """Return the separator and the header's row number: the pair that gives the most known columns.

    Title rows may come before the header.
    """
    best = 0
    found = None
    for separator in ",;\t|":
        rows = csv.reader(io.StringIO(text[: csv.field_size_limit()]), delimiter=separator)
        for number, row in enumerate(itertools.islice(rows, _MAX_TITLE_ROWS)):
            roles = [*filter(None, map(_role, row))]
            if "file" in roles and len(roles) > best:
                best = len(roles)
                found = (separator, number)
    if not found:
        raise NoHeaderRow(f"{path} has no header with a column named file; start it with a row like id,file,prompt")
    return found


def _table_rows(path: str) -> Iterator[tuple[str, Cells]]:
    """Yield each row below a table's header, as (place for messages, cells)."""
    text = read_text(path)
    separator, header_row = _header(text, path)
    rows = csv.reader(io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=True)
    try:
        header = next(itertools.islice(rows, header_row, None))
        for row in rows:
            place = f"{path}, line {rows.line_num}"
            if "".join(row[len(header) :]).strip():
                raise QvlError(
                    f"{place} has more cells than the header; put quotes around a cell that holds {separator!r}"
                )
            if row != header:  # concatenated tables repeat the header
                yield place, [*zip(header, row, strict=False)]
    except (csv.Error, StopIteration) as error:
        raise QvlError(f"{path}, line {rows.line_num}, is not valid CSV ({error}); check its quotes") from None


def _paths(cell: str, folder: Path) -> list[str]:
    """Return the paths in a cell, resolved against `folder`.

    The cell is split at |, ; and newlines, and backslashes become slashes, but a name that exists as written wins.
    """

    def existing(name: str) -> str | None:
        return next((each for each in (name, name.replace("\\", "/")) if exists(folder / user_path(each))), None)

    names = [cell] if existing(cell) else [*filter(None, map(str.strip, re.split(r"[|;\n]", cell)))]
    return [with_slashes(os.path.normpath(folder / user_path(existing(name) or name))) for name in names]


def _input(place: str, cells: Cells, folder: Path) -> Input:
    """Build the input for one row. Without an id of its own, its id is its paths joined by |."""
    by_role: dict[str | None, list[str]] = {role: [] for role in _COLUMNS}
    for column, value in cells:
        for element in value if isinstance(value, list) else [value]:
            if (role := _role(column)) and element is not None:
                if type(element) not in (str, int):
                    raise QvlError(f"{place} has {element!r:.40} as its {column}; give a string")
                by_role[role] += filter(None, [str(element).strip()])
    if not by_role["file"]:
        raise QvlError(f'{place} names no file; give one as "file", or remove the row')
    if doubled := [role for role in ("id", "prompt") if len(by_role[role]) > 1]:
        raise QvlError(f"{place} has more than one {doubled[0]}; leave one out")
    try:
        pages = ",".join(by_role["pages"]) or None
        page_ranges(pages)  # raises an error if they are malformed
        files = tuple(path for cell in by_role["file"] for path in _paths(cell, folder))
    except QvlError as error:
        raise QvlError(f"{place}: {error}") from None
    return Input("|".join(by_role["id"] or files), files, "".join(by_role["prompt"]) or None, pages)


def read_manifest(path: str) -> Iterator[tuple[str, Input]]:
    """Yield (place, input) for each row that is not empty. The place names the row in messages.

    Relative paths start from the manifest's folder.
    """
    is_json = path.lower().endswith(JSON_SUFFIXES)
    unused = set()
    rows = ((at, [*row.items()]) for at, row in json_rows(path)) if is_json else _table_rows(path)
    for place, cells in rows:
        if filled := [column for column, value in cells if value is not None and str(value).strip()]:
            unused |= {column.strip() or "one without a name" for column in filled if not _role(column)}
            yield place, _input(place, cells, user_path(path).parent)
    if unused:
        log.warning("note: these columns of %s are not used: %s", path, ", ".join(sorted(unused)))
