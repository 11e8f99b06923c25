"""Writes a GGUF from a plan, with one tensor in memory at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from qvl.errors import QvlError

Type = gguf.GGMLQuantizationType
_FILE_TYPES = {Type.F32: 0, Type.F16: 1, Type.Q8_0: 7, Type.BF16: 32}
_SLICE_VALUES = 1 << 22  # converted at a time, so that no float32 copy of a whole tensor is made


class Planned(NamedTuple):
    name: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


@dataclass
class Plan:
    """In the metadata an int is written as u32 and a float as f32. In a list, ints are i32."""

    architecture: str
    metadata: dict[str, Any] = field(default_factory=dict)
    tensors: list[Planned] = field(default_factory=list)


def stored_type(tensor: Planned, wanted: Type) -> Type:
    """llama.cpp's rules for what stays wide."""
    if len(tensor.shape) == 1 or "position_embd" in tensor.name:
        return Type.F32
    if "patch_embd" in tensor.name:
        return Type.F16 if wanted == Type.F16 else Type.F32
    return Type.F16 if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _encode(tensor: Planned, kind: Type) -> np.ndarray:
    rows = tensor.read().reshape(-1, tensor.shape[-1])
    encoded = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, kind), np.uint8)
    step = max(1, _SLICE_VALUES // rows.shape[1])
    for start in range(0, len(rows), step):
        floats = rows[start : start + step].astype(np.float32, order="C")
        if kind == Type.F16 and np.abs(floats).max() >= 65520:
            raise QvlError(f"tensor {tensor.name} has values too large for f16; convert with --outtype bf16")
        encoded[start : start + step] = gguf.quantize(floats, kind).view(np.uint8)
    return encoded


def write_plan(path: Path, plan: Plan, wanted: Type) -> Iterator[float]:
    """Yields the share that is written."""
    kinds = [stored_type(tensor, wanted) for tensor in plan.tensors]
    metadata = {"general.file_type": _FILE_TYPES[wanted], "general.quantization_version": 2, **plan.metadata}
    encoded = (_encode(tensor, kind) for tensor, kind in zip(plan.tensors, kinds, strict=True))
    return write_gguf(path, Plan(plan.architecture, metadata, plan.tensors), kinds, encoded)


def write_gguf(path: Path, plan: Plan, kinds: list[Type], encoded: Iterator[np.ndarray]) -> Iterator[float]:
    """`encoded` gives each planned tensor's bytes, in its kind."""
    writer = gguf.GGUFWriter(path, plan.architecture)
    for key, value in plan.metadata.items():
        if isinstance(value, np.int32):
            writer.add_int32(key, int(value))
        elif type(value) is int:
            writer.add_uint32(key, value)
        elif value != []:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    sizes = []
    for tensor, kind in zip(plan.tensors, kinds, strict=True):
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
        sizes.append(math.prod(shape))
        writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), sizes[-1], kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for written, data in zip(np.cumsum(sizes), encoded, strict=True):
            writer.write_tensor_data(data)
            yield written / sum(sizes)
    finally:
        writer.close()
