"""Reading a manifest: a CSV, TSV or JSONL file whose rows each name files, and optionally an id, prompt and pages.

A plain list of paths, with no header, is a manifest too.
"""

import contextlib
import csv
import io
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from qvl.batch.answering import page_count
from qvl.batch.items import Input
from qvl.errors import QvlError
from qvl.files.plain import exists, user_path, with_slashes
from qvl.files.text import json_rows, read_text
from qvl.media import formats
from qvl.media.pages import page_ranges
from qvl.system.notices import note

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
_MEDIA_SUFFIX = re.compile(rf"({'|'.join(map(re.escape, formats.SUFFIXES))})\b", re.IGNORECASE)
_MAX_TITLE_ROWS = 50  # how many rows are searched for the header
_MAX_COUNTED = 20  # how many documents are opened to see whether a column holds their page counts


class NoManifest(QvlError):
    """A text has no header with a file column, and is no list of paths, so it may not be meant as a manifest at all."""


def _role(column: str) -> str | None:
    """Return the key of `_COLUMNS` that a column's name matches, ignoring case and punctuation, or None."""
    name = re.sub(r"[\W_]", "", column).lower()
    return next((role for role, pattern in _COLUMNS.items() if re.fullmatch(pattern, name)), None)


def _header(text: str) -> tuple[str, int] | None:
    """Return the separator and the header's row number: the pair that gives the most known columns, if any does.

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
    return found


def _listed_paths(text: str, path: str) -> Iterator[tuple[str, Cells]]:
    """Yield the rows of a list with one path on each line. A spreadsheet may have added quotes and empty cells."""
    folder = user_path(path).parent
    lines = {number: line.strip(" \t,;").strip('"') for number, line in enumerate(text.split("\n"), 1)}
    names = {number: line for number, line in lines.items() if line}
    paths = {number: _paths(name, folder) for number, name in names.items()}
    found = [number for number, each in paths.items() if any(map(os.path.isfile, each))]
    with_media = [number for number, name in names.items() if _MEDIA_SUFFIX.search(name)]
    fix = "start it with a row like id,file,prompt, or list only paths from its own folder"
    if not found:
        kind = QvlError if 2 * len(with_media) > len(names) else NoManifest
        raise kind(f"{path} has no header with a column named file, and none of its lines is the path of a file; {fix}")
    for number in with_media:
        if not all(exists(each) or Path(each).suffix.lower() in formats.SUFFIXES for each in paths[number]):
            raise QvlError(
                f"{path} has no header with a column named file, and line {number} is more than paths; {fix}"
            )
    first = min(found + with_media)
    if titles := [name for number, name in names.items() if number < first]:
        note(f"these lines of {path} are taken for its title: {', '.join(titles)[:300]}")
    return ((f"{path}, line {number}", [("file", name)]) for number, name in names.items() if number >= first)


def _table_rows(path: str) -> Iterator[tuple[str, Cells]]:
    """Yield each row below a table's header, as (place for messages, cells)."""
    text = read_text(path)
    if not (found := _header(text)):
        yield from _listed_paths(text, path)
        return
    separator, header_row = found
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


def _input(place: str, cells: Cells, manifest: str) -> Input:
    """Build the input for one row. Without an id of its own, its id is its paths joined by |."""
    by_role: dict[str | None, list[str]] = {role: [] for role in _COLUMNS}
    for column, value in cells:
        for element in value if isinstance(value, list) else [value]:
            if (role := _role(column)) and element is not None:
                if type(element) not in (str, int) and not (role == "pages" and type(element) is float):
                    raise QvlError(f"{place} has {element!r:.40} as its {column}; give a string")
                by_role[role] += filter(None, [str(element).strip()])
    if not by_role["file"]:
        raise QvlError(f'{place} names no file; give one as "file", or remove the row')
    if doubled := [role for role in ("id", "prompt") if len(by_role[role]) > 1]:
        raise QvlError(f"{place} has more than one {doubled[0]}; leave one out")
    try:
        pages = ",".join(by_role["pages"]) or None
        page_ranges(pages)  # raises an error if they are malformed
        files = tuple(path for cell in by_role["file"] for path in _paths(cell, user_path(manifest).parent))
    except QvlError as error:
        raise QvlError(f"{place}: {error}") from None
    return Input("|".join(by_role["id"] or files), files, "".join(by_role["prompt"]) or None, pages, manifest)


def _check_for_page_counts(path: str, inputs: Sequence[Input]) -> None:
    """Refuse a column `pages` that seems to hold each document's count of pages, and so would choose only the last."""
    given = [each for each in inputs if each.pages]
    chosen = [page_ranges(each.pages) for each in given]
    if not all(len(ranges) == 1 and ranges[0].stop == ranges[0].start + 1 for ranges in chosen):
        return
    numbers = {(each.files[0], page.start) for each, [page] in zip(given, chosen, strict=True)}
    if len(dict(numbers)) < len(numbers):  # one file has several, so they are no counts
        return
    later = sorted((file, number) for file, number in numbers if number > 1)
    are_counts = []
    for file, number in later[:: len(later) // _MAX_COUNTED + 1]:
        with contextlib.suppress(QvlError):  # the file gets a row with that error
            are_counts += [count == number] if (count := page_count(file)) else []
    if any(are_counts) and 2 * sum(are_counts) >= len(are_counts):
        raise QvlError(
            f'the column "pages" of {path} seems to hold each file\'s count of pages, but it chooses pages, so only '
            'the last would be read; to read them all, rename it "page count", or for those pages, "page"'
        )


def read_manifest(path: str) -> list[tuple[str, Input]]:
    """Return (place, input) for each row that is not empty. The place names the row in messages.

    Relative paths start from the manifest's folder.
    """
    is_json = path.lower().endswith(JSON_SUFFIXES)
    columns = set()
    listed = []
    may_count = False
    rows = ((at, [*row.items()]) for at, row in json_rows(path)) if is_json else _table_rows(path)
    for place, cells in rows:
        if filled := [column for column, value in cells if value is not None and str(value).strip()]:
            columns.update(filled)
            # Neither a column named "page" nor a list is a count.
            may_count |= any(
                _role(key) == "pages" and "s" in key.lower() and type(value) is not list for key, value in cells
            )
            listed.append((place, _input(place, cells, path)))
    if may_count:
        _check_for_page_counts(path, [each for _, each in listed])
    if unused := {column.strip() or "one without a name" for column in columns if not _role(column)}:
        note(f"these columns of {path} are not used: {', '.join(sorted(unused))}")
    return listed
