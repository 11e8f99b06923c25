"""From the folders, patterns, files and manifests that a user names to a list of inputs."""

import contextlib
import glob
import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from qvl.batch import manifest
from qvl.batch.items import Input
from qvl.batch.results import START
from qvl.errors import QvlError, printable
from qvl.files.plain import exists, in_natural_order, user_path, with_slashes
from qvl.media import formats

log = logging.getLogger("qvl")

OUTPUT_MARK = ".qvl-output"  # in each folder that a batch writes
TABLE_START = b'\xef\xbb\xbf"source","id","page"'
_RESULTS_START = re.compile(re.escape(START) + rb'.*, "id": .*, "page": (null|\d+), "pages": ')
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".numbers")


def head_of(path: str | Path) -> bytes:
    """Empty if it cannot be read."""
    with contextlib.suppress(OSError, ValueError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return file.read(formats.HEAD_BYTES)
    return b""


def _is_output(path: str) -> bool:
    real = Path(os.path.realpath(path))
    head = head_of(path)
    in_our_folder = exists(real / OUTPUT_MARK) or exists(real.parent / OUTPUT_MARK)
    return in_our_folder or head.startswith(TABLE_START) or bool(_RESULTS_START.match(head))


def _walk(folder: str) -> Iterator[str]:
    """Without hidden files. Links are followed, to each folder once."""

    def warn(error: OSError) -> None:
        log.warning("warning: %s is left out: %s", printable(error.filename), error.strerror)

    seen = set()
    for place, folders, files in os.walk(folder, onerror=warn, followlinks=True):
        if (real := os.path.realpath(place)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (str(Path(place, name)) for name in files if not name.startswith("."))


def _media_among(paths: Iterator[str], where: str) -> list[str]:
    media = []
    left_out = defaultdict(list)
    for path in sorted(paths, key=in_natural_order):
        if _is_output(path):
            left_out["a batch's output"].append(path)
        elif Path(path).suffix.lower() in formats.SUFFIXES or formats.format_of(head_of(path)):
            media.append(path)
        else:
            left_out["no picture, PDF, video or sound"].append(path)
    for reason, files in left_out.items():
        log.info("left out of %s, as %s: %d, such as %s", where, reason, len(files), printable(files[0]))
    return media


def _matches(pattern: str) -> Iterator[str]:
    if not (matches := glob.glob(pattern, recursive=True)):  # noqa: PTH207
        raise QvlError(
            f"{pattern} is no file or folder, and matches none; check the path, and write [ as [[] in a pattern"
        )
    return (path for match in matches for path in (_walk(match) if Path(match).is_dir() else [match]))


def _named_by(argument: str) -> list[tuple[str, Input]]:
    path = str(user_path(argument))
    suffix = Path(path).suffix.lower()
    if not exists(path):
        files = _media_among(_matches(path), argument)
    elif Path(path).is_dir():
        files = _media_among(_walk(path), argument)
    elif _is_output(path):  # a shell's * takes them in
        files = _media_among(iter([path]), "the inputs")
    elif suffix in _SPREADSHEETS:
        raise QvlError(f"{path} is a spreadsheet; save it as CSV, in UTF-8")
    elif suffix in manifest.SUFFIXES:
        return [*manifest.read_manifest(path)]
    else:
        if suffix == ".txt":  # what spreadsheets call a table with tabs
            with contextlib.suppress(manifest.NoHeaderRow):
                return [*manifest.read_manifest(path)]
        files = [path]
    return [("", Input(name, (name,))) for name in (with_slashes(str(Path(each))) for each in files)]


def list_inputs(arguments: Sequence[str], outputs: Sequence[Path]) -> list[Input]:
    """A file that is named twice counts once."""
    inputs: dict[str, tuple[str, Input]] = {}
    seen = set()
    own = {os.path.realpath(each) for each in outputs}
    for argument in dict.fromkeys(arguments):
        if os.path.realpath(user_path(argument)) in own:
            continue
        for place, each in _named_by(argument):
            if not place:
                file = Path(each.files[0])
                if (where := (os.path.realpath(file.parent), file.name)) in seen or os.path.realpath(file) in own:
                    continue
                seen.add(where)
            if each.id in inputs:
                first, second = (at or "a file" for at in (inputs[each.id][0], place))
                raise QvlError(f"{first} and {second} both have the id {each.id}; give each row an id of its own")
            inputs[each.id] = place, each
    if not inputs:
        raise QvlError(f"there is nothing to read in {', '.join(arguments)}; give folders, files or a manifest")
    return [each for _, each in inputs.values()]
