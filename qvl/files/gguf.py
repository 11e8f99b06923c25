"""A GGUF model, whole or split: checked metadata, and tensors that stay memory-mapped."""

import math
import mmap
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qvl.errors import QvlError
from qvl.files.header import Header, TensorEntry, parse_header
from qvl.files.plain import exists, user_path
from qvl_kernels import FORMATS, Format

_FORMAT_OF_ID = {each.type_id: each for each in FORMATS.values()}
SPLIT_NAME = re.compile(r"(?P<prefix>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")


def part_name(prefix: str, number: int, count: int) -> str:
    return f"{prefix}-{number:05}-of-{count:05}.gguf"


class Tensor(NamedTuple):
    shape: tuple[int, ...]  # in NumPy's order
    type_name: str
    data: np.ndarray  # uint8, flat, read-only

    def floats(self) -> np.ndarray:
        """A float32 copy of an F32, F16 or BF16 tensor."""
        if self.type_name == "BF16":
            return (self.data.view("<u2").astype(np.uint32) << 16).view(np.float32).reshape(self.shape)
        return self.data.view({"F32": "<f4", "F16": "<f2"}[self.type_name]).astype(np.float32).reshape(self.shape)


class _Part(NamedTuple):
    path: Path
    header: Header
    data: np.ndarray


def _open_part(path: Path) -> _Part:
    if exists(path) and path.is_dir():
        raise QvlError(f"{path} is a folder; give a .gguf file, or convert a safetensors folder with `qvl convert`")
    try:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
    except OSError as error:
        raise QvlError(f"cannot open {path}: {error.strerror}; check the path") from None
    return _Part(path, parse_header(data, str(path)), np.frombuffer(data, np.uint8))


class GgufFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = user_path(path)
        first = _open_part(self.path)
        self.metadata = first.header.metadata
        self._parts = [first, *self._later_parts()]
        self._homes = {name: part for part in self._parts for name in part.header.tensors}
        if len(self._parts) > 1 and len(self._homes) != self.integer("split.tensors.count", len(self._homes)):
            raise self.error("its parts do not hold the tensors that it lists; download all the parts again")

    def _later_parts(self) -> list[_Part]:
        count = self.integer("split.count", 1, least=0)
        if count <= 1:
            return []
        name = SPLIT_NAME.fullmatch(self.path.name)
        if number := self.integer("split.no", 0, least=0):
            first = part_name(name["prefix"] if name else "NAME", 1, count)
            raise self.error(f"this is part {number + 1} of {count}; give the first part, {first}")
        if not name:
            raise self.error(f"this is the first of {count} parts; name them like {part_name('NAME', 1, count)}")
        parts = []
        for number in range(2, count + 1):
            path = self.path.with_name(part_name(name["prefix"], number, count))
            if not path.exists():
                raise self.error(f"part {number} of {count} is missing; put {path.name} in the same folder")
            parts.append(_open_part(path))
            stated = [parts[-1].header.metadata.get(key) for key in ("split.no", "split.count")]
            if str(stated) != str([number - 1, count]):
                raise QvlError(f"{path} is not part {number} of {self.path.name}; download all the parts again")
        return parts

    def error(self, message: str) -> QvlError:
        return QvlError(f"{self.path}: {message}")

    def damaged(self, fault: str) -> QvlError:
        return self.error(f"{fault}; download or convert the file again")

    def _value(self, key: str, default: Any, kinds: tuple[type, ...]) -> Any:
        value = self.metadata.get(key, default)
        if value is None:
            raise self.damaged(f"the key {key} is missing")
        if not isinstance(value, kinds):
            raise self.damaged(f"the key {key} has the wrong type")
        return value

    def integer(self, key: str, default: int | None = None, least: int = 1) -> int:
        value: int = self._value(key, default, (int,))
        if value < least:
            raise self.damaged(f"{key} is {value}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        """Finite, and above zero."""
        value = float(self._value(key, default, (int, float)))
        if not 0 < value < math.inf:
            raise self.damaged(f"{key} is {value}")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._value(key, default, (str,)))

    def texts(self, key: str) -> list[str]:
        return list(self._value(key, None, (list,)))

    def array(self, key: str) -> np.ndarray:
        return np.asarray(self._value(key, None, (np.ndarray,)))

    @property
    def architecture(self) -> str:
        return self.text("general.architecture")

    @property
    def is_projector(self) -> bool:
        return self.architecture == "clip"

    @property
    def size(self) -> int:
        return sum(len(part.data) for part in self._parts)

    @property
    def tensor_names(self) -> list[str]:
        return list(self._homes)

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    def tensor(self, name: str) -> Tensor:
        """Its bytes are sure to lie within the file."""
        if name not in self._homes:
            raise self.damaged(f"the tensor {name} is missing")
        path, header, data = self._homes[name]
        entry = header.tensors[name]
        format = format_of(entry, name, str(path))
        if entry.shape[-1] % format.block_values or 0 in entry.shape:
            raise self.damaged(f"tensor {name} has the shape {entry.shape}, which {format.name} cannot hold")
        start = header.data_start + entry.offset
        end = start + format.bytes_of(math.prod(entry.shape))
        if end > len(data):
            last = max(header.tensors.values(), key=lambda each: each.offset)
            last_bytes = _FORMAT_OF_ID.get(last.type_id, format).bytes_of(math.prod(last.shape))
            expected = max(end, header.data_start + last.offset + last_bytes)
            raise QvlError(
                f"{path} is cut off: it should have {expected:,} bytes and has {len(data):,}; download it again"
            )
        return Tensor(entry.shape, format.name, data[start:end])


def format_of(entry: TensorEntry, name: str, file: str) -> Format:
    if entry.type_id in _FORMAT_OF_ID:
        return _FORMAT_OF_ID[entry.type_id]

    from gguf import GGMLQuantizationType

    kind = next((each.name for each in GGMLQuantizationType if each == entry.type_id), f"{entry.type_id} (unknown)")
    raise QvlError(
        f"{file}: tensor {name} has the type {kind}, and qvl runs {', '.join(FORMATS)}; "
        "use another quantization, such as Q4_K_M or Q8_0"
    )
