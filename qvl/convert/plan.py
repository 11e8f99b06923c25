"""The plan of a GGUF file: its metadata, and tensors that are read only when they are written."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import gguf
import numpy as np

from qvl.convert.mixes import Choice, Mix, Type, bytes_of, choose_types
from qvl.errors import QvlError
from qvl.files.tensor import Tensor
from qvl.system.progress import readable_size

log = logging.getLogger("qvl")

# The largest integer that rounds to a finite f16. It limits quantized types too, since their scales are f16.
_LARGEST_F16 = 65519


class PlannedTensor(NamedTuple):
    """A tensor to be written, with its GGUF name and shape. Its data is not loaded until `read` is called."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]
    packed: Type | None = None  # if set, `read` returns the raw bytes of this type instead of numbers
    choice: Choice = Choice(Type.F32, Type.F32)
    factors: np.ndarray | None = None  # each column is multiplied by its own: see `folding.py`
    importances: np.ndarray | None = None  # [1, columns], or a row for each expert

    @property
    def size(self) -> int:
        """Its bytes in the chosen type."""
        return bytes_of(self.choice.stored, self.shape)

    def part(self, name: str, where: Any) -> "PlannedTensor":
        """Plan a part of this tensor under `name`. `where` is a NumPy index of slices and integers."""
        return PlannedTensor(name, np.broadcast_to(0, self.shape)[where].shape, lambda: self.read()[where])

    def in_type(self, kind: Type) -> "PlannedTensor":
        return self._replace(choice=Choice(kind, kind))

    def rows(self) -> np.ndarray:
        """Read the tensor as a matrix, whose rows may still be packed."""
        return self.read().reshape(math.prod(self.shape[:-1]), -1)

    def floats(self, rows: np.ndarray) -> np.ndarray:
        """Return some of its `rows` as contiguous float32, after checking that the chosen type can hold them."""
        with np.errstate(all="ignore"):
            if self.packed is not None:
                rows = Tensor((len(rows), self.shape[-1]), self.packed.name, rows).floats()
            floats = np.ascontiguousarray(rows if self.factors is None else rows * self.factors, np.float32)
        largest = max(floats.max(), -floats.min())
        if not np.isfinite(largest):
            raise QvlError(f"tensor {self.name} holds NaN or infinity, so its file is damaged; download it again")
        if largest > _LARGEST_F16 and self.choice.stored not in (Type.F32, Type.BF16):
            raise QvlError(f"tensor {self.name} has values too large for f16; choose bf16 as the type (--outtype bf16)")
        return floats


@dataclass
class GgufPlan:
    """The contents of a GGUF file to be written: its architecture, metadata and tensors.

    In the metadata an int is written as u32 and a float as f32. In a list, ints are i32.
    """

    architecture: str
    metadata: dict[str, Any] = field(default_factory=dict)
    tensors: list[PlannedTensor] = field(default_factory=list)

    def in_mix(self, mix: Mix) -> "GgufPlan":
        """Return the plan with the tensor types that `mix` chooses."""
        choices = choose_types({tensor.name: tensor.shape for tensor in self.tensors}, mix)
        metadata = {"general.file_type": mix.file_type, "general.quantization_version": 2}
        metadata |= {key: value for key, value in self.metadata.items() if key not in metadata}
        tensors = [tensor._replace(choice=choice) for tensor, choice in zip(self.tensors, choices, strict=True)]
        return GgufPlan(self.architecture, metadata, tensors)

    def updated(self, tensors: Iterable[PlannedTensor]) -> "GgufPlan":
        """Return the plan with these tensors in place of its own of the same names. Any others are ignored."""
        by_name = {tensor.name: tensor for tensor in tensors}
        return replace(self, tensors=[by_name.get(tensor.name, tensor) for tensor in self.tensors])

    @property
    def size(self) -> int:
        """The bytes of all the tensors."""
        return sum(tensor.size for tensor in self.tensors)

    def summary(self) -> str:
        """Return the size and the tensor types, in words."""
        bits = 8 * self.size / sum(math.prod(tensor.shape) for tensor in self.tensors)
        counts = Counter(tensor.choice.stored.name for tensor in self.tensors).most_common()
        return f"{readable_size(self.size)}, {bits:.2f} bits a weight: {', '.join(f'{n} {kind}' for kind, n in counts)}"

    def report(self) -> None:
        """Log the summary, and warn of tensors that fall back to another type."""
        log.info("%s", self.summary())
        fallbacks: dict[tuple[int, Type, Type], list[str]] = {}
        for tensor in self.tensors:
            wanted, stored, _ = tensor.choice
            if stored != wanted:
                name = re.sub(r".*blk\.\d+\.|\.weight", "", tensor.name)
                fallbacks.setdefault((tensor.shape[-1], wanted, stored), []).append(name)
        for (length, wanted, stored), names in fallbacks.items():
            log.warning(
                "rows of %d are no multiple of %s's %d, so %d tensors fall back to %s: %s",
                *(length, wanted.name, gguf.GGML_QUANT_SIZES[wanted][0], len(names), stored.name),
                ", ".join(dict.fromkeys(names)),
            )
