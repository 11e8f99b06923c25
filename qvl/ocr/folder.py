"""The output folder: which name each input has in it, and which of its files are up to date.

A journal in the folder records both. So a later run keeps the names, rewrites only what has changed, and leaves a
file that the user has corrected alone. If such a file is out of date, it is kept under another name. So are
the files of an input that has been replaced by another.
"""

import hashlib
import itertools
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from qvl.batch.inputs import OUTPUT_MARK
from qvl.batch.items import Input, digest_of
from qvl.batch.journal import Journal, folded, free_path
from qvl.batch.results import Results, Row
from qvl.errors import QvlError, printable
from qvl.files.plain import exists, replacing, user_path
from qvl.ocr.documents import FORMATS, DocumentWriter
from qvl.ocr.pages import Document
from qvl.system.notices import note

log = logging.getLogger("qvl")

RESULTS = "results.jsonl"
# Its news of a name are the input's fingerprint, a digest of the rows in each format written, and its tables' files.
JOURNAL = ".written.jsonl"
FIGURES = "figures"  # NAME.figures is the folder of a document's figures
FOLDERS = {FIGURES: ".png", FORMATS["csv"]: ".csv"}  # with the suffix of their files, which are named PAGE-COUNT
WITH_FIGURES = {"md", "json"}  # the formats that link to figures
MAX_NAME_BYTES = 200  # file systems allow 255, and the suffixes of a temporary file need the rest


def _common_folder(arguments: Sequence[str], inputs: Sequence[Input]) -> Path | None:
    """Return the folder whose structure the output repeats: the deepest that holds all that the user named."""
    folders = [Path(each.files[0]).parent for each in inputs]
    for path in map(user_path, arguments):
        before_pattern = itertools.takewhile(lambda part: not re.search(r"[*?[]", part), path.parts)
        fixed = path if exists(path) else Path(*before_pattern)
        folders += [fixed] if fixed.is_dir() else []
    try:
        return Path(os.path.commonpath([os.path.abspath(each) for each in folders]))  # noqa: PTH100
    except ValueError:  # they are on several of Windows' drives
        return None


def _safe(part: str) -> str:
    """Return one part of a manifest's id as a file name that every system allows, and that is not hidden."""
    part = re.sub(r'[\x00-\x1f<>:"|?*]|^\.|[. ]$', "_", part)
    return f"_{part}" if re.match(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", part, re.IGNORECASE) else part


def _names_for(given: Input, common: Path | None) -> Iterator[str]:
    """Yield the names that an input would like, without a format's suffix: "a/scan", "a/scan.png", "a/scan.png-2"."""
    path = Path(os.path.abspath(given.files[0]))  # noqa: PTH100
    if given.manifest and not given.id.endswith(path.name):  # the row has an id of its own
        *folders, whole = [_safe(each) for each in re.split(r"[/\\]", given.id) if each] or ["_"]
        stem = whole
    else:
        *folders, whole = path.relative_to(common or path.anchor).parts
        stem = path.stem
    *folders, stem, whole = (
        each if len(os.fsencode(each)) <= MAX_NAME_BYTES else each[: MAX_NAME_BYTES // 4]
        for each in (*folders, stem, whole)
    )
    for name in itertools.chain([stem, whole], (f"{whole}-{number}" for number in itertools.count(2))):
        if not folded(name).endswith(".docling"):  # its JSON would have the name of another's Docling file
            yield "/".join([*folders, name])


class OutputFolder:
    """Writes documents under `root`, in the structure of their inputs."""

    def __init__(self, root: Path, formats: Sequence[str], results: Results) -> None:
        self._root = root
        self._formats = formats
        self._results = results
        self._names: dict[str, str] = {}  # by id
        self._journal = Journal(root / JOURNAL)
        self.failed: set[str] = set()  # the ids of inputs with a file that could not be written
        for record in [*self._journal.records.values()]:  # the first release recorded no fingerprint
            if "input" not in record and (fingerprint := self._fingerprint(record.get("id", ""))):
                self._journal.record(record["name"], record["id"], input=fingerprint)

    def _fingerprint(self, id: str) -> str | None:
        """Return the fingerprint of the file that an id's stored answers are from."""
        return next((each.fingerprint for each in self._results.entries.get(id, ()) if not each.error), None)

    def assign_names(self, arguments: Sequence[str], inputs: Sequence[Input]) -> None:
        """Give each input its earlier name, or else its first that is not another document's or a user's file's."""
        common = _common_folder(arguments, inputs)
        ids = {each.id for each in inputs} | self._results.entries.keys()
        owners = {name: record.get("id") for name, record in self._journal.records.items()}
        earlier = {record["id"]: [record["name"]] for record in self._journal.records.values() if "id" in record}
        for given in inputs:
            for name in itertools.chain(earlier.get(given.id, ()), _names_for(given, common)):
                key = folded(name)
                record = self._journal.records.get(key)
                # An input has another id if its path is spelt another way.
                if record and owners[key] not in ids and record.get("input") in (self._fingerprint(given.id), None):
                    owners[key] = given.id
                is_foreign = not record and any(exists(self._path(name, each)) for each in FORMATS.values())
                if not is_foreign and owners.setdefault(key, given.id) == given.id:
                    self._names[given.id] = name
                    break

    def _path(self, name: str, suffix: str) -> Path:
        return self._root / f"{name}.{suffix}"

    def _save(self, name: str, id: str, path: Path, data: bytes) -> None:
        """Write one of a document's files. If the user has edited it, that version is kept under another name."""
        self._journal.record(name, id, hashes={path.name: hashlib.sha256(data).hexdigest()})
        self._journal.keep_if_edited(name, path)
        self._make_folder(path.parent)
        with replacing(path) as temporary:
            temporary.write_bytes(data)

    def _own_files(self, name: str, folder: str) -> list[Path]:
        """Return the figures or tables that are as qvl wrote them, after moving any that are edited out of the way."""
        found = self._path(name, folder).glob(f"*{FOLDERS[folder]}")
        paths = [each for each in found if re.fullmatch(r"\d+-\d+", each.stem)]
        for path in paths:
            self._journal.keep_if_edited(name, path)
        return [*filter(exists, paths)]

    def _save_folder(self, name: str, id: str, folder: str, files: Iterable[tuple[str, bytes]], is_new: bool) -> None:
        """Write those of a document's figures or tables that are missing, and all if their rows are new."""
        for path in self._own_files(name, folder) if is_new else ():
            path.unlink()
        for file, data in files:
            if not exists(path := self._path(name, folder) / file):
                self._save(name, id, path, data)

    def _set_aside(self, name: str) -> None:
        """Move the files of an input that has been replaced into NAME.replaced. It may no longer exist to be read."""
        base = self._root / name
        files = [self._path(name, each) for each in FORMATS.values() if each not in FOLDERS]
        for path in files:
            self._journal.keep_if_edited(name, path)
        if paths := [*filter(exists, files), *(path for each in FOLDERS for path in self._own_files(name, each))]:
            folder = free_path(base, "replaced", "")
            for path in paths:
                self._make_folder((kept := folder / path.relative_to(base.parent)).parent)
                path.rename(kept)
            note(f"the input of {name} has changed, and the earlier files are in {folder}")

    def _make_folder(self, folder: Path) -> None:
        """Create a folder, marked so that no run takes its files as inputs."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / OUTPUT_MARK).touch()

    def _rows(self, given: Input) -> list[Row]:
        return [*self._results.rows(sorted(self._results.entries[given.id], key=lambda each: each.page or 0))]

    def write(self, given: Input) -> None:
        """Write an input's files that are missing or out of date. A failure is logged, and kept in `failed`."""
        if given.id in self._results.entries and given.id not in self.failed:
            try:
                self._write(given, self._names[given.id], self._rows(given))
            except (QvlError, OSError) as error:
                self.failed.add(given.id)
                log.warning("failed to write all files for %s: %s", printable(given.id), printable(str(error)))

    def _write(self, given: Input, name: str, rows: Sequence[Row]) -> None:
        keys = ("input", "page", "text", "error", "rotation")
        digest = digest_of([[*map(row.get, keys), *([row["blocks"]] if "blocks" in row else [])] for row in rows])
        record = self._journal.records.get(folded(name), {})
        if record.get("input") not in (None, rows[0]["input"]):
            self._set_aside(name)
        if (record.get("id"), record.get("input")) != (given.id, fingerprint := self._fingerprint(given.id)):
            self._journal.record(name, given.id, input=fingerprint)
        due = [
            each for each in self._formats if record.get(each) != digest or not exists(self._path(name, FORMATS[each]))
        ]
        lacks_table = not all(
            exists(self._path(name, FORMATS["csv"]) / each) for each in record.get(FORMATS["csv"], ())
        )
        due += ["csv"] * (lacks_table and "csv" in self._formats and "csv" not in due)
        due = [each for each in due if each != "pdf" or not all("error" in row for row in rows)]
        if not due:
            return
        writer = DocumentWriter(given, rows)
        if WITH_FIGURES.intersection(due):
            writer.link_figures(self._path(name, FIGURES).name)
            self._save_folder(name, given.id, FIGURES, writer.figures(), record.get(FIGURES) != digest)
            self._journal.record(name, given.id, figures=digest)
        methods = {"md": writer.as_markdown, "txt": writer.as_text, "json": writer.as_json}
        methods |= {"docling": writer.as_docling, "pdf": writer.as_pdf}
        for format in due:
            path = self._path(name, FORMATS[format])
            if format == "csv":
                self._make_folder(path)  # an empty one says that there are no tables
                tables = dict(writer.tables())
                self._save_folder(name, given.id, FORMATS[format], tables.items(), record.get(format) != digest)
                self._journal.record(name, given.id, tables=[*tables])
            else:
                self._save(name, given.id, path, methods[format]())
            self._journal.record(name, given.id, **{format: digest})

    def document(self, given: Input) -> Document:
        """Return an input's document, with links to the figures that `write` has saved."""
        name = self._names[given.id]
        writer = DocumentWriter(given, self._rows(given))
        if WITH_FIGURES.intersection(self._formats):
            writer.link_figures(self._path(name, FIGURES).name)
        return writer.document(
            {each: path for each in self._formats if exists(path := self._path(name, FORMATS[each]))}
        )
