"""Helpers for ordinary files: paths that users type, text in Unicode encodings, JSONL, and atomic writes."""

import codecs
import io
import itertools
import json
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from qvl.errors import QvlError
from qvl.system.progress import readable_size

_READ_BYTES = 1 << 16
_RETRY_DELAYS = (0.01, 0.05, 0.2, 0.5, 0)  # seconds to wait after each failed attempt to replace a file
# UTF-32 comes first, because its little-endian byte order mark starts with UTF-16's.
_BOM_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def user_path(name: str | os.PathLike[str]) -> Path:
    """Return a path with `~` expanded. `Path.expanduser` would fail on a name that merely starts with one."""
    if "\0" in os.fspath(name):
        raise QvlError(f"the path {os.fspath(name)!r} holds a NUL character; check it")
    return Path(os.path.expanduser(name))  # noqa: PTH111


def exists(name: str | os.PathLike[str]) -> bool:
    """Return whether a user's path exists. `Path.exists` would fail on a name that is too long to exist."""
    return os.path.exists(user_path(name))  # noqa: PTH110


def in_natural_order(name: str) -> list[str | int]:
    """Return a sort key that compares digits as numbers, so that scan2 comes before scan10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,18})", name))]


def with_slashes(path: str) -> str:
    """Return a path with forward slashes, which every system accepts. Windows' long-path form keeps its backslashes."""
    return path if path.startswith("\\\\?\\") else path.replace(os.sep, "/")


def _decoded(stream: BinaryIO, name: str) -> Iterator[str]:
    """Decode a stream incrementally, as UTF-8 or as its byte order mark says. Line endings become plain newlines."""
    data = stream.read(_READ_BYTES)
    offset = 0
    encoding = next((encoding for mark, encoding in _BOM_ENCODINGS.items() if data.startswith(mark)), "utf-8-sig")
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    while True:
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            raise QvlError(f"{name} is not UTF-8 text (see byte {offset + error.start}); save it as UTF-8") from None
        if "\0" in text:
            raise QvlError(f"{name} holds NUL bytes, so it is binary or unmarked UTF-16; save it as UTF-8")
        yield text
        if not data:
            return
        offset += len(data)
        data = stream.read(_READ_BYTES)


def decode_text(data: bytes, name: str) -> str:
    """Decode bytes as `read_text` decodes a file. `name` says what they are, in error messages."""
    return "".join(_decoded(io.BytesIO(data), name))


def text_pieces(path: str | Path) -> Iterator[str]:
    """Yield a text file's contents in parts, so that it may have any size."""
    try:
        with user_path(path).open("rb") as file:
            yield from _decoded(file, str(path))
    except OSError as error:
        raise QvlError(f"cannot read {path}: {error.strerror}; check the path") from None


def read_text(path: str | Path) -> str:
    """Return a file's text, decoded as UTF-8 or as its byte order mark says, with plain newlines."""
    return "".join(text_pieces(path))


def json_rows(path: str | Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield (place, object) for each line of a JSONL file that is not blank. `place` names the file and line."""
    rest = ""
    numbers = itertools.count(1)
    for part in itertools.chain(text_pieces(path), "\n"):
        *lines, rest = (rest + part).split("\n")  # not `splitlines`: a JSON string may hold U+2028
        for line, number in zip(lines, numbers, strict=False):
            place = f"{path}, line {number}"
            if line := line.lstrip("\ufeff").strip():  # concatenated files keep their byte order marks
                try:
                    row = json.loads(line)
                except (ValueError, RecursionError) as error:
                    raise QvlError(
                        f"{place} is not JSON ({getattr(error, 'msg', error)}); write one object to a line"
                    ) from None
                if not isinstance(row, dict):
                    raise QvlError(f"{place} is not a JSON object; write one object to a line")
                yield place, row


def check_disk(path: Path, needed: int, remedy: str) -> None:
    """Raise an error that ends with `remedy` if the disk has no room for `needed` bytes at `path`."""
    if needed > (free := shutil.disk_usage(path.absolute().parent).free):
        raise QvlError(
            f"{path} would take {readable_size(needed)}, and its disk has {readable_size(free)} free; {remedy}"
        )


def is_held_open(error: OSError) -> bool:
    """Return whether the error may mean that another program has the file open.

    Windows denies access to such a file, as it does to one that is read-only.
    """
    return sys.platform == "win32" and isinstance(error, PermissionError)


def held_open_error(path: Path) -> QvlError:
    """Return the error to raise for a file that `is_held_open`."""
    return QvlError(
        f"cannot write {path}: another program, such as Excel, has it open, or it is read-only; close it there or "
        "make it writable, and give the same command again"
    )


def _replace(temporary: Path, path: Path) -> None:
    """Rename `temporary` to `path`, with retries, since a virus scanner or an indexer may hold a file for a moment."""
    for pause in _RETRY_DELAYS:
        try:
            temporary.replace(path)
            return
        except OSError as error:
            if not is_held_open(error):
                raise
        time.sleep(pause)
    raise held_open_error(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file atomically: yield a temporary path beside `path`, which replaces it if the block succeeds."""
    path = Path(os.path.realpath(path))  # replace a symlink's target, not the link
    if exists(path) and not path.is_file():
        raise QvlError(f"{path} is a folder or a device; give the name of a file to write")
    temporary = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        _replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
