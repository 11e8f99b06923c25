"""A parser for GGUF headers, versions 2 and 3. The `gguf` package's reader takes 9 s on Qwen's vocabulary.

magic "GGUF", u32 version, u64 tensor count, u64 key count
keys:     string name, u32 type, value
tensors:  string name, u32 rank, u64 sizes (row length first), u32 type, u64 offset into the data
padding to `general.alignment`, then the data

A string is a u64 length and UTF-8. An array is a u32 type, a u64 count and the values.
"""

import codecs
import contextlib
import mmap
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qvl.errors import QvlError

# GGUF's value types. Each numeric type maps to its `struct` code.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
# These limits are far above any published file's needs. They bound the time and memory spent on a damaged header.
MAX_HEADER_BYTES = 128 << 20
MAX_STRINGS = 2 << 20
MAX_TENSORS = 1 << 16
MAX_KEYS = 1 << 14
ARCHITECTURE_BYTES = 1 << 16  # enough to find `general.architecture`, which is among the first keys
MAX_NESTING = 8  # of arrays within arrays
MAX_DIMENSIONS = 8  # ggml has 4, and image generators' files have more


class TensorEntry(NamedTuple):
    """A tensor's description in the header."""

    shape: tuple[int, ...]  # in NumPy's order: row length last
    type_id: int
    offset: int  # from the start of the data


@dataclass
class Header:
    """A parsed header. `data_start` is the offset in the file at which the tensors' data begins."""

    metadata: dict[str, Any]
    tensors: dict[str, TensorEntry]
    data_start: int
    alignment: int


class StoredValue(NamedTuple):
    """A metadata value with the GGUF type that it is stored as. From `stored_metadata`, strings stay bytes."""

    value: Any
    type_id: int
    element_type_id: int | None  # the type of an array's elements


class _Cursor:
    """A bounds-checked reader of a header. It starts by reading the magic, the version and the two counts."""

    def __init__(self, data: bytes | mmap.mmap, name: str, decodes: bool = True) -> None:
        self.data = data
        self.name = name
        self.decodes = decodes
        self.position = 4
        self.size = min(len(data), MAX_HEADER_BYTES)
        self.strings_read = 0
        if data[:4] != b"GGUF":
            raise QvlError(f"{name} is not a GGUF file: {_diagnose_other_format(data[:200])}")
        version = self.number("I")
        if version not in (2, 3):
            fault = "big-endian" if version & 0xFFFF == 0 else f"GGUF version {version}"
            raise QvlError(f"{name} is {fault}, and qvl reads little-endian versions 2 and 3; use a newer conversion")
        self.tensor_count, self.key_count = self.count(24, MAX_TENSORS), self.count(12, MAX_KEYS)

    def damaged(self, fault: str) -> QvlError:
        return QvlError(f"{self.name} is damaged or cut off: {fault}; download it again")

    def overrun(self) -> QvlError:
        return self.damaged(
            f"its header runs past {'its' if self.size == len(self.data) else 'the limit of'} {self.size:,} bytes"
        )

    def take(self, size: int) -> bytes:
        if self.position + size > self.size:
            raise self.overrun()
        self.position += size
        return self.data[self.position - size : self.position]

    def number(self, code: str) -> Any:
        return struct.unpack("<" + code, self.take(struct.calcsize("<" + code)))[0]

    def count(self, min_bytes_each: int, maximum: int = MAX_HEADER_BYTES) -> int:
        """Read a count of items, and check that so large a number could fit in the file."""
        count: int = self.number("Q")
        if count * min_bytes_each > len(self.data):
            raise self.damaged(f"its header lists {count:,} items, more than its {len(self.data):,} bytes can hold")
        if count > maximum:
            raise self.damaged(f"its header lists {count:,} items, where at most {maximum:,} make sense")
        return count

    def strings(self, count: int) -> list[Any]:
        """Read `count` strings. This is the hot loop, since a vocabulary has 300,000 of them."""
        data = self.data
        at = self.position
        length_at = struct.Struct("<Q").unpack_from
        result = []
        size = self.size
        for _ in range(count):
            if at + 8 > size or (end := at + 8 + length_at(data, at)[0]) > size:
                raise self.overrun()
            result.append(data[at + 8 : end])
            at = end
        self.position = at
        self.strings_read = self.strings_read + count
        return [each.decode("utf-8", "replace") for each in result] if self.decodes else result

    def value(self, kind: int, depth: int = 0) -> StoredValue:
        if kind in _NUMBERS:
            return StoredValue(self.number(_NUMBERS[kind]), kind, None)
        if kind == _STRING:
            return StoredValue(self.strings(1)[0], kind, None)
        if kind == _ARRAY:
            kind = self.number("I")
            if kind == _STRING:
                return StoredValue(self.strings(self.count(8, MAX_STRINGS - self.strings_read)), _ARRAY, kind)
            if kind == _ARRAY and depth < MAX_NESTING:  # a tuple, so that nobody takes it for a list of strings
                count = self.count(12, MAX_STRINGS - self.strings_read)
                self.strings_read += count
                return StoredValue(tuple(self.value(_ARRAY, depth + 1).value for _ in range(count)), _ARRAY, kind)
            if kind in _NUMBERS:
                dtype = np.dtype("<" + _NUMBERS[kind])
                return StoredValue(
                    np.frombuffer(self.take(self.count(dtype.itemsize) * dtype.itemsize), dtype), _ARRAY, kind
                )
        raise self.damaged(f"a value in its header has the unknown type {kind}")

    def keys_and_values(self) -> Iterator[tuple[Any, StoredValue]]:
        for _ in range(self.key_count):
            yield self.strings(1)[0], self.value(self.number("I"))


def _diagnose_other_format(start: bytes) -> str:
    """Say what a file that is no GGUF seems to be, judging by its first bytes, and what to do about it."""
    if not start.strip(b"\0"):
        return f"it {'starts with zeros' if start else 'is empty'}; download it again"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer; run `git lfs pull`, or use -hf"
    if start.removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"<", b'{"error')):
        return "it is a web page; download the file itself, or use -hf"
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "it is in one of the GGML formats that came before GGUF; use a newer conversion"
    return "give a .gguf file, or make one from a safetensors folder with `qvl convert`"


def parse_header(data: bytes | mmap.mmap, name: str) -> Header:
    """Parse and check the header at the start of `data`. `name` is the file's name for error messages."""
    cursor = _Cursor(data, name)
    metadata = {key: stored.value for key, stored in cursor.keys_and_values()}
    if len(metadata) < cursor.key_count:
        raise cursor.damaged("its header lists a key twice")
    tensors = {}
    for _ in range(cursor.tensor_count):
        tensor = cursor.strings(1)[0]
        rank = cursor.number("I")
        if rank > MAX_DIMENSIONS or tensor in tensors:
            raise cursor.damaged(f"tensor {tensor[:80]!r} is listed twice, or has {rank} dimensions")
        shape = tuple([cursor.number("Q") for _ in range(rank)][::-1]) or (1,)
        tensors[tensor] = TensorEntry(shape, cursor.number("I"), cursor.number("Q"))
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
        raise cursor.damaged("its alignment is no power of two")
    return Header(metadata, tensors, cursor.position + -cursor.position % alignment, alignment)


def stored_metadata(data: bytes | mmap.mmap, name: str) -> dict[str, StoredValue]:
    """Return the metadata with its original types and undecoded strings, for copying into another file."""
    return {key.decode("utf-8", "replace"): each for key, each in _Cursor(data, name, False).keys_and_values()}


def architecture_of(start: bytes) -> str | None:
    """Read `general.architecture` from the first bytes of a file, or return None if they do not hold it."""
    with contextlib.suppress(QvlError):
        return next(
            (str(each.value) for key, each in _Cursor(start, "").keys_and_values() if key == "general.architecture"),
            None,
        )
    return None


def architecture_at(path: Path) -> str | None:
    """Read `general.architecture` from a file on disk, or return None if it is unreadable or no GGUF."""
    with contextlib.suppress(OSError):
        if path.is_file():  # opening a pipe might never end
            with path.open("rb") as file:
                return architecture_of(file.read(ARCHITECTURE_BYTES))
    return None
