"""The output folder: which name each input has in it, and which of its files are up to date.

A journal in the folder records both. So a later run keeps the names, rewrites only what has changed, and leaves a
file that the user has corrected alone. If such a file is out of date, it is kept under another name.
"""

import contextlib
import itertools
import json
import logging
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from qvl.batch.inputs import OUTPUT_MARK
from qvl.batch.items import Input, digest_of, file_digest
from qvl.batch.results import Results, Row
from qvl.errors import QvlError, printable
from qvl.files.plain import exists, replacing, user_path
from qvl.ocr.documents import FORMATS, DocumentWriter
from qvl.ocr.pages import Document

log = logging.getLogger("qvl")

RESULTS = "results.jsonl"
# Each line has a name, the id that it belongs to, a digest of the rows in each format, and the hashes of its files.
JOURNAL = ".written.jsonl"
FIGURES = "figures"  # NAME.figures is the folder of a document's figures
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
        yield "/".join([*folders, name])


def _folded(name: str) -> str:
    """Return a name as file systems that ignore case compare it."""
    return unicodedata.normalize("NFC", name).casefold()


def _keep_if_edited(path: Path, hashes: dict[str, str]) -> None:
    """Move a file that is about to be replaced out of the way, unless it is as qvl wrote it."""
    if exists(path) and hashes.get(path.name) != file_digest(path):
        endings = itertools.chain([".edited"], (f".edited-{number}" for number in itertools.count(2)))
        kept = next(each for each in (path.with_stem(path.stem + ending) for ending in endings) if not exists(each))
        path.rename(kept)
        log.warning("note: %s is written anew, and your version is kept as %s", *map(printable, (str(path), kept.name)))


class OutputFolder:
    """Writes documents under `root`, in the structure of their inputs."""

    def __init__(self, root: Path, formats: Sequence[str], results: Results) -> None:
        self._root = root
        self._formats = formats
        self._results = results
        self._names: dict[str, str] = {}  # by id
        self._records: dict[str, dict[str, Any]] = {}  # the journal's last line for each folded name
        self.failed: set[str] = set()  # the ids of inputs with a file that could not be written
        for line in (root / JOURNAL).read_bytes().splitlines() if exists(root / JOURNAL) else ():
            with contextlib.suppress(ValueError, LookupError, TypeError):  # a kill may have torn it
                self._records[_folded(json.loads(line)["name"])] = json.loads(line)

    def assign_names(self, arguments: Sequence[str], inputs: Sequence[Input]) -> None:
        """Give each input its earlier name, or else its first that is not another document's or a user's file's."""
        common = _common_folder(arguments, inputs)
        ids = {each.id for each in inputs} | self._results.entries.keys()
        owners = {name: record["id"] for name, record in self._records.items() if record.get("id") in ids}
        earlier = {record["id"]: [record["name"]] for record in self._records.values() if "id" in record}
        for given in inputs:
            for name in itertools.chain(earlier.get(given.id, ()), _names_for(given, common)):
                key = _folded(name)
                is_foreign = key not in self._records and any(exists(self._path(name, each)) for each in FORMATS)
                if not is_foreign and owners.setdefault(key, given.id) == given.id:
                    self._names[given.id] = name
                    break

    def _path(self, name: str, suffix: str) -> Path:
        return self._root / f"{name}.{suffix}"

    def _record(self, name: str, id: str, **fields: Any) -> None:
        record = self._records.setdefault(_folded(name), {})
        record |= {"name": name, "id": id, **fields}
        with (self._root / JOURNAL).open("a", encoding="ascii") as file:
            file.write("\n" + json.dumps(record))

    def _make_folder(self, folder: Path) -> None:
        """Create a folder, marked so that no run takes its files as inputs."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / OUTPUT_MARK).touch()

    def _write_figures(self, writer: DocumentWriter, folder: Path, hashes: dict[str, str], are_stale: bool) -> None:
        """Crop the figures that are missing, after removing those of an earlier reading."""

        def save(pixels: Image.Image, path: Path) -> None:
            if not exists(path):
                self._make_folder(folder)
                with replacing(path) as temporary:
                    pixels.save(temporary, "PNG")
                hashes[path.name] = file_digest(path)

        for old in [*folder.glob("*.png")] if are_stale else ():
            if re.fullmatch(r"\d+-\d+", old.stem):
                _keep_if_edited(old, hashes)
                old.unlink(missing_ok=True)
        writer.link_figures(folder, save)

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
        digest = digest_of([[row.get(key) for key in ("input", "page", "text", "error", "rotation")] for row in rows])
        record = self._records.get(_folded(name), {})
        if record.get("id") != given.id:  # first, so that after a kill the files are known as ours
            self._record(name, given.id)
        due = [each for each in self._formats if record.get(each) != digest or not exists(self._path(name, each))]
        due = [each for each in due if each != "pdf" or not all("error" in row for row in rows)]
        if not due:
            return
        writer = DocumentWriter(given, rows)
        self._make_folder(self._path(name, "md").parent)
        hashes = record.get("hashes", {})
        if due != ["pdf"]:
            self._write_figures(writer, self._path(name, FIGURES), hashes, record.get(FIGURES) != digest)
            self._record(name, given.id, figures=digest, hashes=hashes)
        methods = {"md": writer.write_markdown, "json": writer.write_json, "pdf": writer.write_pdf}
        for format in due:
            _keep_if_edited(path := self._path(name, format), hashes)
            methods[format](path)
            hashes[path.name] = file_digest(path)
            self._record(name, given.id, hashes=hashes, **{format: digest})

    def document(self, given: Input) -> Document:
        """Return an input's document, with links to the figures that `write` has saved."""
        name = self._names[given.id]
        writer = DocumentWriter(given, self._rows(given))
        if {"md", "json"}.intersection(self._formats):
            writer.link_figures(self._path(name, FIGURES), None)
        return writer.document({each: path for each in self._formats if exists(path := self._path(name, each))})
