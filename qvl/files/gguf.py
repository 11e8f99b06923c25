"""A GGUF model, whole or split: checked metadata, and tensors that stay memory-mapped."""

import copy
import math
import mmap
import os
import re
import reprlib
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from qvl.errors import QvlError
from qvl.files.header import Header, StoredValue, TensorEntry, parse_header, stored_metadata
from qvl.files.plain import exists, user_path
from qvl.files.stamps import Stamp
from qvl.files.tensor import Tensor, type_name
from qvl_kernels import FORMATS

_MAX_PADDING = 16 << 20  # bytes; a larger gap between tensors is taken for damage
SPLIT_NAME = re.compile(r"(?P<prefix>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf")


def quantization_name(file_type: str) -> str | None:
    """Return the name of a `GgufFile.file_type`, such as Q4_K_M, or None."""
    from gguf import LlamaFileType  # loading a model does without this import, which takes 40 ms

    return next((each.name.partition("_")[2] for each in LlamaFileType if str(each.value) == file_type), None)


def part_name(prefix: str, number: int, count: int) -> str:
    """Return the file name of one shard of a split model. `number` counts from 1."""
    return f"{prefix}-{number:05}-of-{count:05}.gguf"


def part_names(first: str) -> list[str]:
    """Return the names of all the shards of a split model, given the first. An unsplit model has the one name."""
    split = SPLIT_NAME.fullmatch(first)
    count = int(split["count"]) if split else 1
    return [first, *(part_name(split["prefix"], number, count) for number in range(2, count + 1) if split)]


def is_later_part(name: str) -> bool:
    """Check whether a name is that of a split model's shard other than the first."""
    split = SPLIT_NAME.fullmatch(name)
    return bool(split and int(split["number"]) != 1)


class Shard(NamedTuple):
    """One file of a model. For a remote file, `data` is only its start and `size` comes from its header."""

    path: Path
    header: Header
    data: bytes | mmap.mmap
    size: int
    stamp: Stamp | None = None  # of a local file


def tensor_bytes(entry: TensorEntry) -> int:
    """Return a tensor's size in bytes, or 0 for a type whose layout qvl does not know."""
    kind = type_name(entry.type_id)
    values = math.prod(entry.shape)
    return FORMATS[kind].bytes_of(values) if kind in FORMATS else 8 * values * (kind == "I64")


def _check_layout(part: Shard) -> None:
    """Check that the tensors are aligned, have only padding between them, and end within the file."""
    header = part.header
    end = 0
    end_is_known = True
    for name, entry in sorted(header.tensors.items(), key=lambda item: item[1].offset):
        if (
            entry.offset % header.alignment
            or entry.offset < end
            or (end_is_known and entry.offset - end > _MAX_PADDING)
        ):
            raise QvlError(
                f"{part.path} is damaged: tensor {name[:80]} has the offset {entry.offset:,}, where the data before it "
                f"ends at {end:,}; download it again"
            )
        format = FORMATS.get(type_name(entry.type_id))
        if format and (entry.shape[-1] % format.block_values or 0 in entry.shape):
            raise QvlError(
                f"{part.path} is damaged: tensor {name[:80]} has the shape {entry.shape}, which {format.name} cannot "
                "hold; download it again"
            )
        end = entry.offset + tensor_bytes(entry)
        end_is_known = bool(format)
    if header.tensors and (expected := header.data_start + end) > part.size:
        raise QvlError(
            f"{part.path} is cut off: it should have {expected:,} bytes and has {part.size:,}; download it again"
        )


class GgufFile:
    """An open GGUF file, or all the shards of a split one, given the path of the first.

    The accessors for metadata raise a QvlError that names the file if a key has the wrong type or range, or is missing
    and has no default.
    """

    has_weights = True  # False where only the header has been downloaded, and every weight reads as zero

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = user_path(path)
        first = self._open_part(self.path)
        self.metadata = first.header.metadata
        self._parts = [first, *self._later_parts()]
        self.size = sum(part.size for part in self._parts)
        # This includes tensors of types that qvl cannot run, which `tensor` refuses.
        self.tensors = {
            name: Tensor(entry.shape, type_name(entry.type_id), self._bytes_of(part, entry))
            for part in self._parts
            for name, entry in part.header.tensors.items()
        }
        listed = sum(len(part.header.tensors) for part in self._parts)
        if len(self._parts) > 1 and not listed == len(self.tensors) == self.integer("split.tensors.count", listed):
            raise self.error(
                "its parts come from different splits, so tensors are missing or doubled; download all the parts again"
            )

    def _open_part(self, path: Path) -> Shard:
        if exists(path) and path.is_dir():
            raise QvlError(f"{path} is a folder; give a .gguf file, or convert a safetensors folder with `qvl convert`")
        if exists(path) and not path.is_file():
            raise QvlError(f"{path} is a pipe or a device, which cannot be memory-mapped; save the model to a file")
        try:
            with path.open("rb") as file:
                stamp = Stamp.of(path, file.fileno())
                data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
        except OSError as error:
            raise QvlError(f"cannot open {path}: {error.strerror}; check the path") from None
        part = Shard(path, parse_header(data, str(path)), data, len(data), stamp)
        _check_layout(part)
        return part

    def _has_part(self, path: Path) -> bool:
        return exists(path)

    def _bytes_of(self, part: Shard, entry: TensorEntry) -> np.ndarray:
        return np.frombuffer(part.data, np.uint8, tensor_bytes(entry), part.header.data_start + entry.offset)

    def view(self, metadata: dict[str, Any], tensors: dict[str, Tensor], size: int | None = None) -> Self:
        """Return the same file with other metadata and tensors. `size` is the view's bytes, if it omits tensors."""
        view = copy.copy(self)
        view.metadata = metadata
        view.tensors = tensors
        view.size = self.size if size is None else size
        return view

    def _later_parts(self) -> list[Shard]:
        """Open the shards after the first, and check that they belong to the same split."""
        count = self.integer("split.count", 1, minimum=0)
        if count <= 1:
            return []
        name = SPLIT_NAME.fullmatch(self.path.name)
        if number := self.integer("split.no", 0, minimum=0):
            first = part_name(name["prefix"] if name else "NAME", 1, count)
            raise self.error(f"this is part {number + 1} of {count}; give the first part, {first}")
        if not name:
            raise self.error(f"this is the first of {count} parts; name them like {part_name('NAME', 1, count)}")
        parts = []
        for number in range(2, count + 1):
            path = self.path.with_name(part_name(name["prefix"], number, count))
            if not self._has_part(path):
                raise self.error(f"part {number} of {count} is missing; put {path.name} in the same folder")
            parts.append(self._open_part(path))
            stated = [parts[-1].header.metadata.get(f"split.{key}") for key in ("no", "count", "tensors.count")]
            if str(stated) != str([number - 1, count, self.metadata.get("split.tensors.count")]):
                raise QvlError(
                    f"{path} is not part {number} of {self.path.name}, but another part or of another split; download "
                    "all the parts again"
                )
        return parts

    def error(self, message: str) -> QvlError:
        """Return an error whose message starts with this file's path."""
        return QvlError(f"{self.path}: {message}")

    def damaged(self, fault: str) -> QvlError:
        """Return the error for values that no working converter writes."""
        return self.error(f"{fault}; download or convert the file again")

    def unsupported(self, fault: str) -> QvlError:
        """Return the error for a file that may be valid, but is not of a form that qvl runs."""
        return self.error(f"{fault}; qvl cannot run this variant, so use another conversion or another model")

    def _value(self, key: str, default: Any, kinds: tuple[type, ...]) -> Any:
        value = self.metadata.get(key, default)
        if value is None:
            raise self.unsupported(f"it has no key {key}")
        if not isinstance(value, kinds):
            raise self.unsupported(f"its key {key} is {describe_value(value)}")
        return value

    def integer(self, key: str, default: int | None = None, minimum: int = 1, maximum: int = 2**32) -> int:
        """Return a key's value as an integer from `minimum` to `maximum`, inclusive."""
        value = int(self._value(key, default, (int,)))
        if not minimum <= value <= maximum:
            raise self.unsupported(f"its key {key} is {value}")
        return value

    def number(self, key: str, default: float | None = None, zero_allowed: bool = False) -> float:
        """Return a key's value as a positive float, well within float32's range."""
        value = float(self._value(key, default, (int, float)))
        if not (1e-30 < value < 1e30 or (zero_allowed and value == 0)):
            raise self.unsupported(f"its key {key} is {value}")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        """Return a key's string."""
        return str(self._value(key, default, (str,)))

    def texts(self, key: str) -> list[str]:
        """Return a key's array of strings."""
        return list(self._value(key, None, (list,)))

    def array(self, key: str) -> np.ndarray:
        """Return a key's array of numbers."""
        return np.asarray(self._value(key, None, (np.ndarray,)))

    def stored_metadata(self) -> dict[str, StoredValue]:
        """Return the metadata with its original types, for copying into another file."""
        return stored_metadata(self._parts[0].data, str(self.path))

    @property
    def architecture(self) -> str:
        return self.text("general.architecture")

    @property
    def is_projector(self) -> bool:
        return self.architecture == "clip"

    @property
    def file_type(self) -> str:
        """llama.cpp's number for the quantization that the file declares, as text. See `quantization_name`."""
        return str(self.metadata.get("general.file_type", ""))

    @property
    def is_adapter(self) -> bool:
        return self.text("general.type", "") == "adapter"

    @property
    def paths(self) -> list[Path]:
        return [part.path for part in self._parts]

    @property
    def stamps(self) -> list[Stamp]:
        return [part.stamp for part in self._parts if part.stamp]

    @property
    def entries(self) -> dict[str, TensorEntry]:
        """The tensors as the shards' headers list them, which a `view` does not change."""
        return {name: entry for part in self._parts for name, entry in part.header.tensors.items()}

    @property
    def data_start(self) -> int:
        """Where the first file's tensors begin."""
        return self._parts[0].header.data_start

    @property
    def names_by_part(self) -> list[list[str]]:
        """The names of each shard's tensors."""
        return [[*part.header.tensors] for part in self._parts]

    def holder_of(self, data: np.ndarray) -> str | None:
        """Return the name of the tensor in whose bytes `data` lies, as a normalized view's tensors do."""
        return next((name for name, tensor in self.tensors.items() if np.may_share_memory(tensor.data, data)), None)

    @property
    def tensor_names(self) -> list[str]:
        return list(self.tensors)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def tensor(self, name: str) -> Tensor:
        """Return a tensor, and raise if it is missing or no kernel reads its type. Its bytes lie within the file."""
        if name not in self.tensors:
            raise self.unsupported(f"it has no tensor {name}")
        if (tensor := self.tensors[name]).type_name not in FORMATS:
            raise self.error(
                f"tensor {name} has the type {tensor.type_name}, which qvl does not run; "
                "use another quantization, such as Q4_K_M or Q8_0"
            )
        return tensor

    def integers(self, name: str) -> np.ndarray:
        """Return the values of a one-dimensional I64 tensor, a type that `tensor` refuses."""
        tensor = self.tensors[name]
        if tensor.type_name != "I64" or len(tensor.shape) != 1 or not tensor.data.size:
            raise self.unsupported(f"tensor {name} is not one row of I64")
        return tensor.data.view("<i8")


def describe_value(value: Any) -> str:
    """Return a metadata value as text that is short enough for a message."""
    return reprlib.repr(value[:7].tolist() if isinstance(value, np.ndarray) else value)
