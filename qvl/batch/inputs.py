"""Expanding the folders, glob patterns, files and manifests that a user names into a list of inputs."""

import contextlib
import glob
import logging
import os
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from qvl.batch import manifest
from qvl.batch.items import Input, head_of
from qvl.batch.results import START
from qvl.errors import QvlError, printable
from qvl.files.plain import exists, in_natural_order, user_path, with_slashes
from qvl.files.walking import is_folder, walk
from qvl.media import formats
from qvl.system.notices import warn

log = logging.getLogger("qvl")

OUTPUT_MARK = ".qvl-output"  # a file in each folder that a batch writes, so that later runs skip the folder
TABLE_START = b'\xef\xbb\xbf"source","id","page"'  # how a CSV export starts, with its byte order mark
WORKBOOK_AUTHOR = "qvl batch"  # marks an XLSX export
_RESULTS_START = re.compile(re.escape(START) + rb'.*, "id": .*, "page": (null|\d+), "pages": ')
MAX_NAMED = 50
_LISTS = (".txt", ".lst", ".list")  # these may be manifests, or any other text
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


def is_table(path: str | Path) -> bool:
    """Return whether a file is a table that a batch exported, as CSV or XLSX."""
    if (head := head_of(path)).startswith(b"PK"):
        with contextlib.suppress(Exception), zipfile.ZipFile(path) as book:  # a damaged file can raise anything
            return f">{WORKBOOK_AUTHOR}<".encode() in book.open("docProps/core.xml").read(1 << 16)
    return head.startswith(TABLE_START)


def _is_output(path: str) -> bool:
    """Return whether a batch wrote this path: a results file, a table, or an export folder or a file in one."""
    real = Path(os.path.realpath(path))
    in_our_folder = exists(real / OUTPUT_MARK) or exists(real.parent / OUTPUT_MARK)
    return in_our_folder or is_table(path) or bool(_RESULTS_START.match(head_of(path)))


def _walk(folder: str) -> Iterator[str]:
    """Yield the files under a folder, except hidden ones. Symbolic links are followed, to each folder once."""
    seen = {os.path.realpath(folder): Path(folder)}

    def skips(inner: Path) -> bool:
        return inner.name.startswith(".") or seen.setdefault(os.path.realpath(inner), inner) != inner

    paths = walk(Path(folder), lambda inner, error: warn(f"{inner} is left out: {error.strerror}"), skips)
    return (str(path) for path in paths if not path.name.startswith(".") and not is_folder(path))


def _media_among(paths: Iterator[str], where: str) -> list[str]:
    """Return the media files among `paths`, in natural order, and log what is left out of `where`."""
    media = []
    outputs = []
    skipped = []
    for path in sorted(paths, key=in_natural_order):
        if _is_output(path):
            outputs.append(path)
        elif Path(path).suffix.lower() in formats.SUFFIXES or formats.format_of(head_of(path)):
            media.append(path)
        else:
            skipped.append(path)
    if outputs:
        log.info("left out of %s, as a batch's output: %d, such as %s", where, len(outputs), printable(outputs[0]))
    if skipped:
        warn(f"skipped in {where}, as no picture, PDF, video or sound: {_listed(skipped)}")
    return media


def _listed(paths: Sequence[str]) -> str:
    """Return the paths for a message. Of each suffix, only the first `MAX_NAMED` are named, and the rest counted."""
    by_suffix = defaultdict(list)
    for path in paths:
        by_suffix[Path(path).suffix.lower()].append(path)
    names = []
    for suffix, alike in by_suffix.items():
        names += alike[:MAX_NAMED]
        if len(alike) > MAX_NAMED:
            names.append(f"{len(alike) - MAX_NAMED} more {suffix or 'such'} files")
    return printable(", ".join(names))


def _matches(pattern: str) -> Iterator[str]:
    """Return the files that a glob pattern matches, including those under the folders that it matches."""
    if not (matches := glob.glob(pattern, recursive=True)):  # noqa: PTH207
        raise QvlError(
            f"{pattern} is no file or folder, and matches none; check the path, and write [ as [[] in a pattern"
        )
    return (path for match in matches for path in (_walk(match) if Path(match).is_dir() else [match]))


def _named_by(argument: str) -> list[tuple[str, Input]]:
    """Return the inputs that one argument names, each as (place in its manifest, input). A plain file's place is ""."""
    path = str(user_path(argument))
    suffix = Path(path).suffix.lower()
    if not exists(path):
        files = _media_among(_matches(path), argument)
    elif Path(path).is_dir():
        files = _media_among(_walk(path), argument)
    elif _is_output(path):  # a shell's * also matches earlier outputs
        files = _media_among(iter([path]), "the inputs")
    elif suffix in _SPREADSHEETS:
        raise QvlError(f"{path} is a spreadsheet; save it as CSV")
    elif suffix in manifest.SUFFIXES:
        return manifest.read_manifest(path)
    else:
        head = head_of(path)
        if (suffix in _LISTS or (not suffix and head and b"\0" not in head)) and not formats.format_of(head):
            with contextlib.suppress(manifest.NoManifest if suffix else QvlError):
                return manifest.read_manifest(path)
        files = [path]
    return [("", Input(name, (name,))) for name in (with_slashes(str(Path(each))) for each in files)]


def list_inputs(arguments: Sequence[str], outputs: Sequence[Path]) -> list[Input]:
    """Return the inputs that the arguments name, without the run's own `outputs`.

    A file that is named twice counts once. Any other two inputs with the same id are an error.
    """
    inputs: dict[str, tuple[str, Input]] = {}
    seen = set()
    own = {os.path.realpath(each) for each in outputs}
    for argument in dict.fromkeys(arguments):
        if os.path.realpath(user_path(argument)) in own:
            continue
        for place, given in _named_by(argument):
            if not place:
                file = Path(given.files[0])
                if (key := (os.path.realpath(file.parent), file.name)) in seen or os.path.realpath(file) in own:
                    continue
                seen.add(key)
            if given.id in inputs:
                first, second = (at or "a file" for at in (inputs[given.id][0], place))
                raise QvlError(f"{first} and {second} both have the id {given.id}; give each row an id of its own")
            inputs[given.id] = place, given
    if not inputs:
        raise QvlError(f"there is nothing to read in {', '.join(arguments)}; give folders, files or a manifest")
    return [each for _, each in inputs.values()]
