"""Paths as users type them, text as editors save it, and files of ours that appear whole or not at all."""

import codecs
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qvl.errors import QvlError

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


def decode_text(data: bytes, name: str) -> str:
    """UTF-8, or whatever a byte order mark says. Every line ends in a plain newline."""
    encoding = next((encoding for mark, encoding in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise QvlError(f"{name} is not UTF-8 text (see byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise QvlError(f"{name} holds NUL bytes, so it is binary or unmarked UTF-16; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str | Path) -> str:
    try:
        return decode_text(user_path(path).read_bytes(), str(path))
    except OSError as error:
        raise QvlError(f"cannot read {path}: {error.strerror}; check the path") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which takes its place if the block succeeds."""
    temporary = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        yield temporary
        with temporary.open("rb+") as written:
            os.fsync(written.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
