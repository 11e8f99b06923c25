"""The output folder: which name each input has in it, and which of its files are up to date.

A journal in the folder records both. So a later run keeps the names, rewrites only what has changed, and leaves a
file that the user has corrected alone.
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

from PIL import Image

from qvl.batch.inputs import OUTPUT_MARK
from qvl.batch.items import Input, digest_of
from qvl.batch.results import Results, Row
from qvl.errors import QvlError, printable
from qvl.files.plain import exists, replacing, user_path
from qvl.ocr.documents import FORMATS, DocumentWriter
from qvl.ocr.pages import Document

log = logging.getLogger("qvl")

RESULTS = "results.jsonl"
JOURNAL = ".written.jsonl"  # each line has a name, the id that it belongs to, and a digest of the rows in each format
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


class OutputFolder:
    """Writes documents under `root`, in the structure of their inputs."""

    def __init__(self, root: Path, formats: Sequence[str], results: Results) -> None:
        self._root = root
        self._formats = formats
        self._results = results
        self._names: dict[str, str] = {}  # by id
        self._records: dict[str, dict[str, str]] = {}  # the journal's last line for each folded name
        self.failed: set[str] = set()  # the ids of inputs with a file that could not be written
        for line in (root / JOURNAL).read_bytes().splitlines() if exists(root / JOURNAL) else ():
            with contextlib.suppress(ValueError, LookupError, TypeError):  # a kill may have torn it
                self._records[_folded(json.loads(line)["name"])] = json.loads(line)

    def assign_names(self, arguments: Sequence[str], inputs: Sequence[Input]) -> None:
        """Give each input its first name that is not another document's, or that of a file of the user's."""
        common = _common_folder(arguments, inputs)
        ids = {each.id for each in inputs} | self._results.entries.keys()
        owners = {name: record["id"] for name, record in self._records.items() if record.get("id") in ids}
        for given in inputs:
            for name in _names_for(given, common):
                key = _folded(name)
                is_foreign = key not in self._records and any(exists(self._path(name, each)) for each in FORMATS)
                if not is_foreign and owners.setdefault(key, given.id) == given.id:
                    self._names[given.id] = name
                    break

    def _path(self, name: str, suffix: str) -> Path:
        return self._root / f"{name}.{suffix}"

    def _record(self, name: str, id: str, **digests: str) -> None:
        record = self._records.setdefault(_folded(name), {})
        record |= {"name": name, "id": id, **digests}
        with (self._root / JOURNAL).open("a", encoding="ascii") as file:
            file.write("\n" + json.dumps(record))

    def _make_folder(self, folder: Path) -> None:
        """Create a folder, marked so that no run takes its files as inputs."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / OUTPUT_MARK).touch()

    def _save_figure(self, pixels: Image.Image, path: Path) -> None:
        self._make_folder(path.parent)
        with replacing(path) as temporary:
            pixels.save(temporary, "PNG")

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
        if due != ["pdf"]:
            for old in self._path(name, FIGURES).glob("[0-9]*-[0-9]*.png"):
                old.unlink()
            writer.link_figures(self._path(name, FIGURES), self._save_figure)
        methods = {"md": writer.write_markdown, "json": writer.write_json, "pdf": writer.write_pdf}
        for format in due:
            methods[format](self._path(name, format))
            self._record(name, given.id, **{format: digest})

    def document(self, given: Input) -> Document:
        """Return an input's document, with links to the figures that `write` has saved."""
        name = self._names[given.id]
        writer = DocumentWriter(given, self._rows(given))
        if {"md", "json"}.intersection(self._formats):
            writer.link_figures(self._path(name, FIGURES), None)
        return writer.document({each: path for each in self._formats if exists(path := self._path(name, each))})
