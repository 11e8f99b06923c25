"""A manifest: a table or JSONL file with an id, files and perhaps a prompt in each row."""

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

Cells: TypeAlias = list[tuple[str, Any]]  # each after its column's name

JSON_SUFFIXES = (".jsonl", ".ndjson")
SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES)
_COLUMNS = {
    "id": "id",
    "file": r"(file|filename|filepath|path|image)s?\d*",
    "prompt": "prompt|question",
    "pages": "pages?",
}
_MAX_TITLE_ROWS = 50


class NoHeaderRow(QvlError):
    pass


def _role(column: str) -> str | None:
    name = re.sub(r"[\W_]", "", column).lower()
    return next((role for role, pattern in _COLUMNS.items() if re.fullmatch(pattern, name)), None)


def _header(text: str, path: str) -> tuple[str, int]:
    """The separator and the row with which the most columns are known. Titles may stand above it."""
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
    text = read_text(path)
    separator, titles = _header(text, path)
    rows = csv.reader(io.StringIO(text), delimiter=separator, strict=True, skipinitialspace=True)
    try:
        header = next(itertools.islice(rows, titles, None))
        for row in rows:
            place = f"{path}, line {rows.line_num}"
            if "".join(row[len(header) :]).strip():
                raise QvlError(
                    f"{place} has more cells than the header; put quotes around a cell that holds {separator!r}"
                )
            if row != header:  # tables that were joined repeat it
                yield place, [*zip(header, row, strict=False)]
    except (csv.Error, StopIteration) as error:
        raise QvlError(f"{path}, line {rows.line_num}, is not valid CSV ({error}); check its quotes") from None


def _paths(cell: str, folder: Path) -> list[str]:
    """A name that exists wins over any other reading of it."""

    def found(name: str) -> str | None:
        return next((each for each in (name, name.replace("\\", "/")) if exists(folder / user_path(each))), None)

    names = [cell] if found(cell) else [*filter(None, map(str.strip, re.split(r"[|;\n]", cell)))]
    return [with_slashes(os.path.normpath(folder / user_path(found(name) or name))) for name in names]


def _input(place: str, cells: Cells, folder: Path) -> Input:
    given: dict[str | None, list[str]] = {role: [] for role in _COLUMNS}
    for column, value in cells:
        for each in value if isinstance(value, list) else [value]:
            if (role := _role(column)) and each is not None:
                if type(each) not in (str, int):
                    raise QvlError(f"{place} has {each!r:.40} as its {column}; give a string")
                given[role] += filter(None, [str(each).strip()])
    if not given["file"]:
        raise QvlError(f'{place} names no file; give one as "file", or remove the row')
    if doubled := [role for role in ("id", "prompt") if len(given[role]) > 1]:
        raise QvlError(f"{place} has more than one {doubled[0]}; leave one out")
    try:
        page_ranges(pages := ",".join(given["pages"]) or None)
        files = tuple(path for cell in given["file"] for path in _paths(cell, folder))
    except QvlError as error:
        raise QvlError(f"{place}: {error}") from None
    return Input("|".join(given["id"] or files), files, "".join(given["prompt"]) or None, pages)


def read_manifest(path: str) -> Iterator[tuple[str, Input]]:
    """Each input after its place, for messages. Paths count from the manifest's folder."""
    is_json = path.lower().endswith(JSON_SUFFIXES)
    unused = set()
    for place, cells in ((at, [*row.items()]) for at, row in json_rows(path)) if is_json else _table_rows(path):
        if filled := [column for column, value in cells if value is not None and str(value).strip()]:
            unused |= {column.strip() or "one without a name" for column in filled if not _role(column)}
            yield place, _input(place, cells, user_path(path).parent)
    if unused:
        log.warning("note: these columns of %s are not used: %s", path, ", ".join(sorted(unused)))
