"""Reads the text files that users bring, in whatever encoding and with whatever line endings they were saved."""

import codecs
import io
import itertools
import json
import locale
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from qvl.errors import QvlError
from qvl.files.plain import user_path
from qvl.system.notices import note

_PIECE_BYTES = 1 << 16
_SAMPLE_BYTES = 16 << 20  # the encoding is detected from this much of a file's start
# A few accents are too little to tell the one-byte code pages apart, so the only candidates among those are Western
# Europe's and this machine's own, which is the one that Excel saves "CSV" in.
_ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1252", "cp932", "cp949", "gb18030", "big5hkscs"),
    *{locale.getencoding()}.intersection(f"cp{number}" for number in (874, *range(1250, 1259))),
]


def _encoding_of(sample: bytes, name: str) -> str:
    """Detect a text's encoding. Anything but Unicode is a guess, which the user is told of."""
    import chardet

    # With a few bytes after it, a last accent cannot pass for the start of a UTF-8 character that the sample cuts off.
    encoding = chardet.detect(sample + sample[:4], max_bytes=_SAMPLE_BYTES, include_encodings=_ENCODINGS)["encoding"]
    if encoding is None or encoding == "ascii":  # None is also for text with control characters, such as colours
        return "utf-8"
    if not encoding.lower().startswith("utf"):
        note(f"{name} is read as {encoding}; if letters come out wrong, save it as UTF-8")
    return encoding


def _decoded(stream: BinaryIO, name: str) -> Iterator[str]:
    """Decode a stream piece by piece. Line endings become plain newlines."""
    sample = stream.read(_SAMPLE_BYTES)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(_encoding_of(sample, name))(), translate=True)
    start = io.BytesIO(sample)
    for offset in itertools.count(0, _PIECE_BYTES):
        data = start.read(_PIECE_BYTES) or stream.read(_PIECE_BYTES)
        try:
            text = decoder.decode(data, final=not data)
        except UnicodeDecodeError as error:
            raise QvlError(f"{name} is not text (see byte {offset + error.start}); save it as UTF-8") from None
        if "\0" in text:
            raise QvlError(f"{name} holds NUL bytes, so it is not text; save it as UTF-8")
        yield text
        if not data:
            return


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
