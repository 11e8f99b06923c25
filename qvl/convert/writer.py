"""Writes a GGUF file from a plan. Tensors are quantized in slices on several threads, and streamed to the file."""

import contextlib
import logging
from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from qvl.convert.encoding import Guide, encoded
from qvl.convert.plan import GgufPlan, PlannedTensor
from qvl.files.header import StoredValue
from qvl.files.plain import check_disk, replacing
from qvl.system.progress import run_with_progress

log = logging.getLogger("qvl")

_SLICE_VALUES = 1 << 20  # values that one thread encodes at a time


def _encode(tensor: PlannedTensor, rows: np.ndarray, guide: Guide | None, threads: int) -> np.ndarray:
    """Convert some of a tensor's rows to its chosen type."""
    if tensor.packed == tensor.choice.stored and tensor.factors is None:
        return rows
    return encoded(tensor.floats(rows), tensor.choice.stored.name, threads, guide)


def _encoded(plan: GgufPlan, threads: int) -> Iterator[np.ndarray]:
    """Yield the tensors' encoded slices in file order. Few are in flight at a time, which bounds the memory."""
    pending: deque[Future[np.ndarray]] = deque()
    with ThreadPoolExecutor(threads) as workers:
        for tensor in plan.tensors:
            guides = [None] if tensor.importances is None else [*map(Guide, tensor.importances)]
            step = max(1, _SLICE_VALUES // tensor.shape[-1])
            for rows, guide in zip(np.split(tensor.rows(), len(guides)), guides, strict=True):
                for start in range(0, len(rows), step):
                    pending.append(workers.submit(_encode, tensor, rows[start : start + step], guide, threads))
                    if len(pending) > 2 * threads:
                        yield pending.popleft().result()
        yield from (each.result() for each in pending)


def check_room(files: Mapping[Path, GgufPlan]) -> None:
    """Raise an error if the disk has no room for the files, which lie in one folder."""
    needed = sum(plan.size for plan in files.values())
    check_disk(min(files), needed, "free some space, or choose another folder")


def write_files(files: Mapping[Path, GgufPlan], threads: int) -> None:
    """Write the files, with a report and a progress bar for each. None is replaced until all are written."""
    check_room(files)
    with contextlib.ExitStack() as pending:
        for path, plan in files.items():
            temporary = pending.enter_context(replacing(path))
            log.info("writing %s", path.name)
            plan.report()
            run_with_progress(path.name, write_gguf(temporary, plan, _encoded(plan, threads)))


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


def write_header(path: Path, plan: GgufPlan) -> None:
    """Write all of a GGUF file that comes before its first tensor's bytes."""
    writer = gguf.GGUFWriter(path, plan.architecture)
    if not plan.architecture:  # as in an importance matrix, or a later shard
        writer.kv_data[0].clear()
    for key, value in plan.metadata.items():
        _add_key(writer, key, value)
    for tensor in plan.tensors:
        shape = gguf.quant_shape_to_byte_shape(tensor.shape, tensor.choice.stored)
        writer.add_tensor_info(tensor.name, shape, np.dtype(np.uint8), tensor.size, tensor.choice.stored)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    with path.open("ab") as file:
        writer.write_padding(file, file.tell())


def write_gguf(path: Path, plan: GgufPlan, encoded: Iterator[np.ndarray]) -> Iterator[float]:
    """Write a GGUF file from tensors that are already encoded, yielding the fraction written.

    `encoded` yields the planned tensors' bytes in order, in their chosen types. A tensor may come in several chunks.
    """
    write_header(path, plan)
    with path.open("ab") as file:  # the `gguf` package's writer would need each tensor whole in memory
        total = plan.size
        written = 0
        for end in accumulate(tensor.size for tensor in plan.tensors):
            while written < end:
                written += file.write(next(encoded).data)
                yield written / total
            file.write(bytes(-file.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
