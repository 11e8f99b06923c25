"""llama.cpp's importance matrix files: for each weight matrix, the summed squares of each column's inputs."""

import functools
import os
import struct
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from qvl.convert.plan import GgufPlan, PlannedTensor
from qvl.errors import QvlError
from qvl.files.gguf import GgufFile

_DAT_TOKENS = 512  # a `.dat` file counts chunks and does not state their size, so this is llama-imatrix's default


class Squares(NamedTuple):
    """One matrix's entry. A stack of experts has a row for each."""

    sums: np.ndarray  # [matrices, columns]
    counts: np.ndarray  # [matrices]: the tokens that each has seen

    def means(self) -> np.ndarray:
        """Return each column's mean square. In an expert that no token has reached, all columns count alike."""
        means = np.where(self.counts[:, None] > 0, self.sums / np.maximum(self.counts, 1)[:, None], 1.0)
        return means + 1e-6 * np.median(means, axis=1, keepdims=True) + 1e-20  # so that no column counts for nothing


@dataclass
class Imatrix:
    """An importance matrix, with the names and the amount of the data that it was measured on."""

    entries: dict[str, Squares] = field(default_factory=dict)
    datasets: list[str] = field(default_factory=list)
    chunks: int = 0
    chunk_size: int = 0

    def add(self, other: "Imatrix") -> None:
        """Merge another measurement of the same model into this one."""
        for name, new in other.entries.items():
            old = self.entries.get(name, Squares(0 * new.sums, 0 * new.counts))
            if old.sums.size != new.sums.size:
                raise QvlError(f"the importance matrices differ in the shape of {name}; merge only those of one model")
            counts = old.counts + new.counts  # a `.dat` file has one count for all experts
            self.entries[name] = Squares((old.sums.ravel() + new.sums.ravel()).reshape(len(counts), -1), counts)
        self.datasets += other.datasets
        self.chunks += other.chunks
        self.chunk_size = other.chunk_size or self.chunk_size

    def plan(self) -> GgufPlan:
        """Return the plan of its file."""
        keys = {"datasets": self.datasets or [""], "chunk_count": self.chunks, "chunk_size": self.chunk_size}
        tensors = [
            PlannedTensor(f"{name}.{suffix}", values.shape, functools.partial(np.asarray, values))
            for name, (sums, counts) in sorted(self.entries.items())
            for suffix, values in (("in_sum2", sums), ("counts", counts[:, None]))
        ]
        return GgufPlan("", {"general.type": "imatrix"} | {f"imatrix.{k}": value for k, value in keys.items()}, tensors)

    def credit(self, path: Path) -> dict[str, Any]:
        """Return the keys with which llama-quantize records the importance matrix in a file that it has guided."""
        dataset = PureWindowsPath(self.datasets[0]).name if self.datasets else ""  # its folder is nobody's business
        keys = {"file": path.name, "dataset": dataset, "entries_count": len(self.entries), "chunks_count": self.chunks}
        return {f"quantize.imatrix.{key}": value for key, value in keys.items() if value}


def _read_gguf(path: Path) -> Imatrix:
    file = GgufFile(path)
    if file.text("general.type", "") != "imatrix":
        raise file.error("it is no importance matrix; make one with `qvl imatrix`")
    entries = {}
    for name in (each.removesuffix(".in_sum2") for each in file.tensor_names if each.endswith(".in_sum2")):
        sums, counts = (file.tensor(f"{name}.{suffix}").floats().astype(float) for suffix in ("in_sum2", "counts"))
        entries[name] = Squares(sums.reshape(counts.size, -1), counts.ravel())
    datasets = file.texts("imatrix.datasets") if "imatrix.datasets" in file.metadata else []
    return Imatrix(entries, datasets, *(file.integer(f"imatrix.chunk_{key}", 0, 0) for key in ("count", "size")))


def _read_dat(path: Path) -> Imatrix:
    """Read the older form, which published `.dat` files have. It holds means, and does not separate the experts."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size

        def number() -> int:
            return int(struct.unpack("<I", file.read(4))[0])

        def counted(item_bytes: int) -> bytes:
            if (length := number() * item_bytes) > size - file.tell():
                raise ValueError
            return file.read(length)

        imatrix = Imatrix()
        for _ in range(number()):
            name, calls = counted(1).decode(), number()
            sums = np.frombuffer(counted(4), "<f4").astype(float)
            imatrix.entries[name] = Squares(_DAT_TOKENS * sums[None], np.array([_DAT_TOKENS * max(calls, 1)], float))
        if file.tell() < size:
            imatrix.chunks = number()
            imatrix.datasets = [counted(1).decode(errors="replace")]
    return imatrix


def read_imatrix(path: Path) -> Imatrix:
    """Read an importance matrix in either of llama.cpp's forms, and check its numbers."""
    try:
        with path.open("rb") as file:
            imatrix = (_read_gguf if file.read(4) == b"GGUF" else _read_dat)(path)
    except OSError as error:
        raise QvlError(f"cannot read {path}: {error.strerror}; check the path") from None
    except (ValueError, struct.error):
        imatrix = Imatrix()
    if not imatrix.entries:
        raise QvlError(
            f"{path} is no importance matrix, or is cut off; make one with `qvl imatrix`, or use --calibration"
        )
    for name, entry in imatrix.entries.items():
        if not all(each.size and (np.isfinite(each) & (each >= 0)).all() for each in entry):
            raise QvlError(f"{path} has negative numbers, NaN or infinity for {name}; make it again")
    return imatrix
