"""A GGUF model, whole or split: checked metadata, and tensors that stay memory-mapped."""

import math
import mmap
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qvl.errors import QvlError
from qvl.files.header import Header, Stored, TensorEntry, parse_header, stored_metadata
from qvl.files.plain import exists, user_path
from qvl_kernels import FORMATS, Format

_FORMAT_OF_ID = {each.type_id: each for each in FORMATS.values()}
_MOST_PADDING = 16 << 20
SPLIT_NAME = re.compile(r"(?P<prefix>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")


def part_name(prefix: str, number: int, count: int) -> str:
    return f"{prefix}-{number:05}-of-{count:05}.gguf"


class Tensor(NamedTuple):
    shape: tuple[int, ...]  # in NumPy's order
    type_name: str
    data: np.ndarray  # uint8, flat, read-only

    def floats(self) -> np.ndarray:
        """An F32, F16 or BF16 tensor as float32. The first stays mapped, and so is read-only."""
        if self.type_name == "BF16":
            return (self.data.view("<u2").astype(np.uint32) << 16).view(np.float32).reshape(self.shape)
        return (
            self.data.view({"F32": "<f4", "F16": "<f2"}[self.type_name])
            .astype(np.float32, copy=False)
            .reshape(self.shape)
        )


class _Part(NamedTuple):
    path: Path
    header: Header
    data: bytes | mmap.mmap


def _open_part(path: Path) -> _Part:
    if exists(path) and path.is_dir():
        raise QvlError(f"{path} is a folder; give a .gguf file, or convert a safetensors folder with `qvl convert`")
    if exists(path) and not path.is_file():
        raise QvlError(f"{path} is a pipe or a device, which cannot be memory-mapped; save the model to a file")
    try:
        with path.open("rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
    except OSError as error:
        raise QvlError(f"cannot open {path}: {error.strerror}; check the path") from None
    part = _Part(path, parse_header(data, str(path)), data)
    _check_layout(part)
    return part


def _check_layout(part: _Part) -> None:
    """Tensors follow one another, with only padding between them, and the last ends within the file."""
    header, end, end_is_known = part.header, 0, True
    for name, entry in sorted(header.tensors.items(), key=lambda item: item[1].offset):
        if (
            entry.offset % header.alignment
            or entry.offset < end
            or (end_is_known and entry.offset - end > _MOST_PADDING)
        ):
            raise QvlError(
                f"{part.path} is damaged: tensor {name[:80]} has the offset {entry.offset:,}, where the data before it "
                f"ends at {end:,}; download it again"
            )
        format = _FORMAT_OF_ID.get(entry.type_id)
        if format and (entry.shape[-1] % format.block_values or 0 in entry.shape):
            raise QvlError(
                f"{part.path} is damaged: tensor {name[:80]} has the shape {entry.shape}, which {format.name} cannot "
                "hold; download it again"
            )
        end, end_is_known = entry.offset + (format.bytes_of(math.prod(entry.shape)) if format else 0), bool(format)
    if end and (expected := header.data_start + end) > len(part.data):
        raise QvlError(
            f"{part.path} is cut off: it should have {expected:,} bytes and has {len(part.data):,}; download it again"
        )


class GgufFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = user_path(path)
        first = _open_part(self.path)
        self.metadata = first.header.metadata
        self._parts = [first, *self._later_parts()]
        self._homes = {name: part for part in self._parts for name in part.header.tensors}
        listed = sum(len(part.header.tensors) for part in self._parts)
        if len(self._parts) > 1 and not listed == len(self._homes) == self.integer("split.tensors.count", listed):
            raise self.error(
                "its parts come from different splits, so tensors are missing or doubled; download all the parts again"
            )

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
            if not exists(path):
                raise self.error(f"part {number} of {count} is missing; put {path.name} in the same folder")
            parts.append(_open_part(path))
            stated = [parts[-1].header.metadata.get(f"split.{key}") for key in ("no", "count", "tensors.count")]
            if str(stated) != str([number - 1, count, self.metadata.get("split.tensors.count")]):
                raise QvlError(
                    f"{path} is not part {number} of {self.path.name}, but another part or of another split; download "
                    "all the parts again"
                )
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

    def integer(self, key: str, default: int | None = None, least: int = 1, most: int = 2**32) -> int:
        value = int(self._value(key, default, (int,)))
        if not least <= value <= most:
            raise self.damaged(f"{key} is {value}")
        return value

    def number(self, key: str, default: float | None = None, zero_allowed: bool = False) -> float:
        """Above zero, and within float32's range."""
        value = float(self._value(key, default, (int, float)))
        if not (1e-30 < value < 1e30 or (zero_allowed and value == 0)):
            raise self.damaged(f"{key} is {value}")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._value(key, default, (str,)))

    def texts(self, key: str) -> list[str]:
        return list(self._value(key, None, (list,)))

    def array(self, key: str) -> np.ndarray:
        return np.asarray(self._value(key, None, (np.ndarray,)))

    def stored_metadata(self) -> dict[str, Stored]:
        return stored_metadata(self._parts[0].data, str(self.path))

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
    def paths(self) -> list[Path]:
        return [part.path for part in self._parts]

    @property
    def entries(self) -> dict[str, TensorEntry]:
        """Every tensor, also those of types that qvl cannot run."""
        return {name: part.header.tensors[name] for name, part in self._homes.items()}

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
        size = format.bytes_of(math.prod(entry.shape))
        return Tensor(entry.shape, format.name, np.frombuffer(data, np.uint8, size, header.data_start + entry.offset))

    def integers(self, name: str) -> np.ndarray:
        """A tensor of one row of I64, which no kernel reads."""
        _, header, data = self._homes[name]
        entry = header.tensors[name]
        start = header.data_start + entry.offset
        if type_name(entry) != "I64" or len(entry.shape) != 1 or not start < start + 8 * entry.shape[0] <= len(data):
            raise self.damaged(f"tensor {name} is not a whole row of I64")
        return np.frombuffer(data, "<i8", entry.shape[0], start)


def type_name(entry: TensorEntry) -> str:
    if entry.type_id in _FORMAT_OF_ID:
        return _FORMAT_OF_ID[entry.type_id].name

    from gguf import GGMLQuantizationType

    return next((each.name for each in GGMLQuantizationType if each == entry.type_id), f"{entry.type_id} (unknown)")


def format_of(entry: TensorEntry, name: str, file: str) -> Format:
    if entry.type_id not in _FORMAT_OF_ID:
        raise QvlError(
            f"{file}: tensor {name} has the type {type_name(entry)}, which qvl does not run; "
            "use another quantization, such as Q4_K_M or Q8_0"
        )
    return _FORMAT_OF_ID[entry.type_id]
