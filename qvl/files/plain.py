"""Paths as users type them, text as editors save it, and files of ours that appear whole or not at all."""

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

_PIECE_BYTES = 1 << 16
_PATIENCE = (0.01, 0.05, 0.2, 0.5, 0)  # seconds of waiting after each try to replace a file
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def user_path(name: str | os.PathLike[str]) -> Path:
    """With `~` expanded. `Path.expanduser` would fail on a name that merely starts with one."""
    if "\0" in os.fspath(name):
        raise QvlError(f"the path {os.fspath(name)!r} holds a NUL character; check it")
    return Path(os.path.expanduser(name))  # noqa: PTH111


def exists(name: str | os.PathLike[str]) -> bool:
    """`Path.exists` would fail on a name that is too long to exist."""
    return os.path.exists(user_path(name))  # noqa: PTH110


def in_natural_order(name: str) -> list[str | int]:
    """So that scan2 comes before scan10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]{1,18})", name))]


def with_slashes(path: str) -> str:
    """As every system reads it. Only Windows' form for very long paths must keep its backslashes."""
    return path if path.startswith("\\\\?\\") else path.replace(os.sep, "/")


def _decoded(stream: BinaryIO, name: str) -> Iterator[str]:
    """UTF-8, or whatever a byte order mark says. Every line ends in a plain newline."""
    data = stream.read(_PIECE_BYTES)
    read = 0
    encoding = next((encoding for mark, encoding in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    while True:
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            raise QvlError(f"{name} is not UTF-8 text (see byte {read + error.start}); save it as UTF-8") from None
        if "\0" in text:
            raise QvlError(f"{name} holds NUL bytes, so it is binary or unmarked UTF-16; save it as UTF-8")
        yield text
        if not data:
            return
        data, read = stream.read(_PIECE_BYTES), read + len(data)


def decode_text(data: bytes, name: str) -> str:
    return "".join(_decoded(io.BytesIO(data), name))


def text_pieces(path: str | Path) -> Iterator[str]:
    """A text file of any size, a piece at a time."""
    try:
        with user_path(path).open("rb") as file:
            yield from _decoded(file, str(path))
    except OSError as error:
        raise QvlError(f"cannot read {path}: {error.strerror}; check the path") from None


def read_text(path: str | Path) -> str:
    return "".join(text_pieces(path))


def json_rows(path: str | Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The objects of a JSONL file, each after its place, for messages. Blank lines are skipped."""
    rest = ""
    numbers = itertools.count(1)
    for piece in itertools.chain(text_pieces(path), "\n"):
        *lines, rest = (rest + piece).split("\n")  # not `splitlines`: a JSON string may hold U+2028
        for line, number in zip(lines, numbers, strict=False):
            place = f"{path}, line {number}"
            if line := line.lstrip("\ufeff").strip():  # files that were joined keep their marks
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
    """Before writing a file of that many bytes."""
    if needed > (free := shutil.disk_usage(path.absolute().parent).free):
        raise QvlError(
            f"{path} would take {readable_size(needed)}, and its disk has {readable_size(free)} free; {remedy}"
        )


def is_held_open(error: OSError) -> bool:
    """Windows denies access to a file that another program has open, as it does to one that is read-only."""
    return sys.platform == "win32" and isinstance(error, PermissionError)


def held_open(path: Path) -> QvlError:
    return QvlError(
        f"cannot write {path}: another program, such as Excel, has it open, or it is read-only; close it there or "
        "make it writable, and give the same command again"
    )


def _replace(temporary: Path, path: Path) -> None:
    """A virus scanner or an indexer holds a file for a moment, so that is waited out."""
    for pause in _PATIENCE:
        try:
            temporary.replace(path)
            return
        except OSError as error:
            if not is_held_open(error):
                raise
        time.sleep(pause)
    raise held_open(path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which takes its place if the block succeeds."""
    path = Path(os.path.realpath(path))  # a link keeps pointing at the file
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
