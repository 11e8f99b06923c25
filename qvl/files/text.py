"""Reads the text files that users bring, in whatever encoding and with whatever line endings they were saved."""

import io
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qvl.errors import QvlError
from qvl.files.plain import user_path
from qvl.system.notices import note

_PIECE_CHARACTERS = 1 << 16
_SAMPLE_BYTES = 16 << 20  # the encoding is detected from this much of a file's start
# Below this, a guess that departs from Windows-1252 is often wrong: chardet reads a table with £5 in it as Ł5.
_LEAST_CONFIDENCE = 0.05


def _decoded(stream: io.BufferedReader, name: str) -> Iterator[str]:
    """Decode a stream in the encoding that chardet detects, in one piece or more. Line endings become newlines."""
    import chardet

    sample = stream.peek()
    guess = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=_SAMPLE_BYTES)
    encoding, is_sure = guess["encoding"], guess["confidence"] >= _LEAST_CONFIDENCE
    if encoding in ("ascii", None):  # only the start was seen, and None is also for ASCII with a terminal's colours
        encoding = "utf-8"
    elif not is_sure and sample.decode(encoding, "replace") != sample.decode("cp1252", "replace"):
        raise QvlError(f"{name} is not UTF-8, and its code page cannot be told; save it as UTF-8")
    if not encoding.lower().startswith("utf"):
        note(f"{name} is read as {encoding}; if letters come out wrong, save it as UTF-8")
    try:
        with io.TextIOWrapper(stream, encoding) as text:
            for piece in itertools.chain(iter(lambda: text.read(_PIECE_CHARACTERS), ""), [""]):
                if "\0" in piece:
                    raise QvlError(f"{name} holds NUL bytes, so it is not text; save it as UTF-8")
                yield piece
    except UnicodeError:
        raise QvlError(f"{name} is not text in {encoding}; save it as UTF-8") from None


def decode_text(data: bytes, name: str) -> str:
    """Decode bytes as `read_text` decodes a file. `name` says what they are, in error messages."""
    return "".join(_decoded(io.BufferedReader(io.BytesIO(data), _SAMPLE_BYTES), name))


def text_pieces(path: str | Path) -> Iterator[str]:
    """Yield a text file's contents in parts, so that it may have any size."""
    try:
        with user_path(path).open("rb") as file:  # its reads wait for a pipe's writer, and so the whole sample is seen
            yield from _decoded(io.BufferedReader(file, _SAMPLE_BYTES), str(path))
    except OSError as error:
        raise QvlError(f"cannot read {path}: {error.strerror}; check the path") from None


def read_text(path: str | Path) -> str:
    """Return a file's text, in any encoding that can be detected, with plain newlines."""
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
