"""Writes a GGUF file from a plan. Tensors are quantized in slices on several threads, and streamed to the file."""

import logging
import math
import re
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from qvl.convert.k_quants import K_QUANTS, quantize_k
from qvl.convert.mixes import Choice, Mix, Type, choose_types
from qvl.errors import QvlError
from qvl.files.header import StoredValue
from qvl.system.progress import readable_size
from qvl_kernels import Compute, Program
from qvl_kernels.quantize_bytes import quantize_q8_0

log = logging.getLogger("qvl")

_SLICE_VALUES = 1 << 20  # values that one thread encodes at a time
# The largest integer that rounds to a finite f16. It limits quantized types too, since their scales are f16.
_LARGEST_F16 = 65519


class PlannedTensor(NamedTuple):
    """A tensor to be written, with its GGUF name and shape. Its data is not loaded until `read` is called."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    packed: Type | None = None  # if set, `read` returns the raw bytes of this type instead of numbers

    def part(self, name: str, where: Any) -> "PlannedTensor":
        """Plan a part of this tensor under `name`. `where` is a NumPy index of slices and integers."""
        return PlannedTensor(name, np.broadcast_to(0, self.shape)[where].shape, lambda: self.read()[where])


@dataclass
class GgufPlan:
    """The contents of a GGUF file to be written: its architecture, metadata and tensors.

    In the metadata an int is written as u32 and a float as f32. In a list, ints are i32.
    """

    architecture: str
    metadata: dict[str, Any] = field(default_factory=dict)
    tensors: list[PlannedTensor] = field(default_factory=list)

    def choices(self, mix: Mix) -> list[Choice]:
        """Return the type that each tensor gets in `mix`."""
        return choose_types({tensor.name: tensor.shape for tensor in self.tensors}, mix)

    def sizes(self, kinds: Iterable[Type]) -> list[int]:
        """Return each tensor's size in bytes, given its type in `kinds`."""
        shapes = (tensor.shape for tensor in self.tensors)
        return [math.prod(gguf.quant_shape_to_byte_shape(*each)) for each in zip(shapes, kinds, strict=True)]

    def bytes_in(self, mix: Mix) -> int:
        """Return the total size of the tensors in `mix`."""
        return sum(self.sizes(choice.stored for choice in self.choices(mix)))

    def report(self, mix: Mix) -> None:
        """Log the size and tensor types that `mix` gives, and warn of tensors that fall back to another type."""
        choices = self.choices(mix)
        size = self.bytes_in(mix)
        bits = 8 * size / sum(math.prod(tensor.shape) for tensor in self.tensors)
        counts = ", ".join(
            f"{count} {kind.name}" for kind, count in Counter(each.stored for each in choices).most_common()
        )
        log.info("%s, %.2f bits a weight: %s", readable_size(size), bits, counts)
        fallbacks: dict[tuple[int, Choice], list[str]] = {}
        for tensor, choice in zip(self.tensors, choices, strict=True):
            if choice.stored != choice.wanted:
                fallbacks.setdefault((tensor.shape[-1], choice), []).append(
                    re.sub(r".*blk\.\d+\.|\.weight", "", tensor.name)
                )
        for (length, (wanted, stored)), names in fallbacks.items():
            log.warning(
                "rows of %d are no multiple of %s's %d, so %d tensors fall back to %s: %s",
                *(length, wanted.name, gguf.GGML_QUANT_SIZES[wanted][0], len(names), stored.name),
                ", ".join(dict.fromkeys(names)),
            )


def _encode(tensor: PlannedTensor, rows: np.ndarray, kind: Type, threads: int) -> np.ndarray:
    """Convert some of a tensor's rows to the type `kind`, dequantizing them first if they are packed."""
    if tensor.packed == kind:
        return rows
    with np.errstate(all="ignore"):
        floats = rows if tensor.packed is None else gguf.dequantize(rows, tensor.packed)
        floats = np.ascontiguousarray(floats, np.float32)
    largest = max(floats.max(), -floats.min())
    if not np.isfinite(largest):
        raise QvlError(f"tensor {tensor.name} holds NaN or infinity, so its file is damaged; download it again")
    if largest > _LARGEST_F16 and kind not in (Type.F32, Type.BF16):
        raise QvlError(f"tensor {tensor.name} has values too large for f16; choose bf16 as the type (--outtype bf16)")
    if kind == Type.Q8_0:  # the default type, which the `gguf` package is slow to write
        encoded = quantize_q8_0(program := Program(Compute(threads)), floats)
        program.run()
        return encoded
    return quantize_k(floats, kind.name, threads) if kind.name in K_QUANTS else gguf.quantize(floats, kind)


def _encoded(plan: GgufPlan, kinds: list[Type], threads: int) -> Iterator[np.ndarray]:
    """Yield the tensors' encoded slices in file order. Few are in flight at a time, which bounds the memory."""
    pending: deque[Future[np.ndarray]] = deque()
    with ThreadPoolExecutor(threads) as workers:
        for tensor, kind in zip(plan.tensors, kinds, strict=True):
            rows = tensor.read().reshape(math.prod(tensor.shape[:-1]), -1)
            step = max(1, _SLICE_VALUES // tensor.shape[-1])
            for start in range(0, len(rows), step):
                pending.append(workers.submit(_encode, tensor, rows[start : start + step], kind, threads))
                if len(pending) > 2 * threads:
                    yield pending.popleft().result()
        yield from (each.result() for each in pending)


def write_plan(path: Path, plan: GgufPlan, mix: Mix, threads: int) -> Iterator[float]:
    """Return an iterator that quantizes and writes the file as it is consumed, and yields the fraction written."""
    kinds = [choice.stored for choice in plan.choices(mix)]
    metadata = {"general.file_type": mix.file_type, "general.quantization_version": 2}
    metadata |= {key: value for key, value in plan.metadata.items() if key not in metadata}
    return write_gguf(path, GgufPlan(plan.architecture, metadata, plan.tensors), kinds, _encoded(plan, kinds, threads))


def _add_key(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    """Add a metadata key. A `StoredValue` keeps its GGUF type, and any other value gets one from its Python type."""
    if isinstance(value, StoredValue):
        content = value.value.tolist() if isinstance(value.value, np.ndarray) else value.value
        element = None if value.element_type_id is None else gguf.GGUFValueType(value.element_type_id)
        # Empty and nested arrays are left out, since the `gguf` package cannot preserve them.
        if content != [] and element != gguf.GGUFValueType.ARRAY:
            writer.add_key_value(key, content, gguf.GGUFValueType(value.type_id), element)
    elif isinstance(value, np.int32):
        writer.add_int32(key, int(value))
    elif type(value) is int:
        writer.add_uint32(key, value)
    elif value != []:
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def write_gguf(path: Path, plan: GgufPlan, kinds: list[Type], encoded: Iterator[np.ndarray]) -> Iterator[float]:
    """Write a GGUF file from tensors that are already encoded, yielding the fraction written.

    `encoded` yields the planned tensors' bytes in order, in the types `kinds`. A tensor may come in several chunks.
    """
    writer = gguf.GGUFWriter(path, plan.architecture)
    sizes = plan.sizes(kinds)
    for key, value in plan.metadata.items():
        _add_key(writer, key, value)
    for tensor, kind, size in zip(plan.tensors, kinds, sizes, strict=True):
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
        writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), size, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with path.open("ab") as file:  # the `gguf` package's writer would need each tensor whole in memory
        total = sum(sizes)
        written = 0
        writer.write_padding(file, file.tell())
        for end in np.cumsum(sizes).tolist():
            while written < end:
                written += file.write(next(encoded).data)
                yield written / total
            writer.write_padding(file, file.tell())
