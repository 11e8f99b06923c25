"""Exporting the results as tables, as text files, and as pictures with their boxes drawn on them."""

import contextlib
import itertools
import logging
import re
from collections.abc import Callable, Container, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from qvl.batch.answering import ISOLATED
from qvl.batch.export_files import ExportFiles, is_export
from qvl.batch.inputs import OUTPUT_MARK, is_table
from qvl.batch.items import Input, digest_of, head_of
from qvl.batch.results import Results, Row
from qvl.batch.tables import Table
from qvl.batch.workbook import distinct_name, write_workbook
from qvl.errors import QvlError
from qvl.files.plain import exists, in_natural_order
from qvl.media.drawing import with_marks
from qvl.media.pictures import Picture
from qvl.media.sources import open_media
from qvl.system.notices import warn

log = logging.getLogger("qvl")

UNFINISHED = {  # by finish reason
    "length": "cut off: the answer reached a limit on its length",
    "loop": "cut off: the answer repeated itself",
}


def check_folder(folder: Path, own: Container[Path] = ()) -> None:
    """Refuse a folder to write in unless it is new, qvl's own, or empty but for the resolved paths in `own`.

    A file that qvl did not write must not be replaced, or hidden from later runs by an `OUTPUT_MARK`.
    """
    foreign = folder.is_file() or any(each.resolve() not in own for each in folder.glob("[!.]*"))
    if foreign and not exists(folder / OUTPUT_MARK):
        raise QvlError(f"{folder} holds other files; give a new or empty folder to write in")


class Exports(NamedTuple):
    """The paths of `--csv`, `--xlsx`, `--text-dir` and `--draw`. None means that the export was not asked for."""

    csv: Path | None
    xlsx: Path | None
    texts: Path | None
    drawings: Path | None

    def check(self, results: Path) -> None:
        """Check the export paths before any work."""
        own = [each.resolve() for each in (results, *filter(None, self))]
        for flag, table in (("--csv", self.csv), ("--xlsx", self.xlsx)):
            if table and (not table.absolute().parent.is_dir() or table.is_dir() or own.count(table.resolve()) > 1):
                raise QvlError(f"cannot write {table}; give {flag} a name of its own, in a folder that exists")
            if table and head_of(table) and not is_table(table) and not is_export(table):
                raise QvlError(f"{table} is no export of qvl's, and would be lost; give {flag} another name")
        for folder in filter(None, (self.texts, self.drawings)):
            check_folder(folder, own)

    def make_folders(self) -> None:
        for folder in filter(None, (self.texts, self.drawings)):
            folder.mkdir(parents=True, exist_ok=True)

    def write(self, results: Results, inputs: Sequence[Input]) -> None:
        """Write each export. Rows come in the order of `inputs`, followed by any others that the results hold."""
        ids = dict.fromkeys([*(each.id for each in inputs), *sorted(results.entries, key=in_natural_order)])
        groups = [sorted(results.entries[id], key=lambda each: each.page or 0) for id in ids if id in results.entries]
        entries = [entry for group in groups for entry in group]
        files = ExportFiles(results)
        table = Table(lambda: results.rows(entries)) if self.csv or self.xlsx else None
        if table and self.csv:
            tables, names = {self.csv: table}, ["edited", "earlier"]
            for name, items in table.line_items().items():
                names.append(distinct_name(name, names))
                tables[self.csv.with_name(f"{self.csv.stem}.{names[-1]}{self.csv.suffix}")] = items
            for path, each in tables.items():
                with _exporting(path):
                    files.put(path, entries, each.write_csv)
        if table and self.xlsx:
            with _exporting(self.xlsx):
                files.put(self.xlsx, entries, lambda path: write_workbook(path, table))
        if self.texts:
            with _exporting(self.texts):
                for group in groups:
                    path = self.texts / f"{_file_name(group[0].id)}.txt"
                    files.put(path, group, _text_writer([*results.rows(group)]))
        if self.drawings:
            with _exporting(self.drawings):
                for entry, row in zip(entries, results.rows(entries), strict=True):
                    path = self.drawings / f"{_file_name(entry.id)}{'' if entry.page is None else f'-{entry.page}'}.png"
                    try:
                        files.put(path, [entry], _drawing_writer(row))
                    except QvlError as error:
                        warn(f"the boxes of {entry.id!a} are not drawn: {error}")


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


def _page_text(row: Row) -> str:
    """Return a row's answer, followed by a line in brackets for each reason why it may not be the whole page."""
    if "error" in row:
        return f"[page {row['page']} failed: {row['error']}]"
    ending = UNFINISHED.get(row.get("finish_reason", ""))
    notes = [*filter(None, [ending]), *(f"warning: {each}" for each in row.get("warnings", ()))]
    return "\n".join([row["text"], *(f"[{note}]" for note in notes)])


def _text_writer(rows: Sequence[Row]) -> Callable[[Path], object] | None:
    """Return the function that writes one input's answers as text, or None if every row has failed.

    Form feeds separate the pages. Failed, skipped and unfinished pages get a note.
    """
    if all("error" in row for row in rows):
        return None
    pages = {row["page"] or 1: _page_text(row) for row in rows}
    for before, after in itertools.pairwise([0, *pages, 1 + (rows[0].get("pages") or 1)]):
        if after - before > 1:
            pages[before + 1] = f"[not read: page {before + 1}{f' to {after - 1}' * (after - before > 2)}]"
    text = "\f".join(pages[number] for number in sorted(pages))
    return lambda path: path.write_text(text, "utf-8", "replace", newline="")


def _drawing_writer(row: Row) -> Callable[[Path], object] | None:
    """Return the function that writes a row's picture with its boxes and points on it, or None if it has none."""
    marks = [(each["label"], each.get("box") or each["point"]) for each in row.get("boxes", []) + row.get("points", [])]
    if not marks:
        return None
    recorded, *others = row["pictures"]
    picture = None if others else open_media(row["source"], pages=recorded.get("page"), decode_options=ISOLATED)[0]
    if not isinstance(picture, Picture) or list(picture.size) != recorded["original"]:
        raise QvlError("it is not one picture, or no longer the one that was read")
    return lambda path: with_marks(picture.pixels(), marks).save(path, "PNG")
