"""Loads a GGUF file's tensors by name. Kernels use raw addresses, so every shape is checked against the model's."""

import math
import re
from collections.abc import Callable

import numpy as np

from qvl.errors import QvlError
from qvl.files.gguf import GgufFile
from qvl.files.tensor import Tensor
from qvl.models.features import refuse_unsupported
from qvl_kernels import Matrix


class WeightLoader:
    """Loads the tensors of one file, checks their shapes, and tracks which have not been used."""

    def __init__(self, file: GgufFile, advice: str = "", adapt: Callable[[str, Matrix], Matrix] | None = None) -> None:
        """Wrap a file, or raise an error if it needs a feature that qvl lacks.

        `advice` ends the error for a tensor that does not fit; give it if the file may belong to another model. `adapt`
        is applied to each matrix that `matrix` loads, for LoRA.
        """
        refuse_unsupported(file)
        self.file = file
        self._advice = advice
        self._adapt = adapt
        self._unused = set(file.tensor_names)

    def __contains__(self, name: str) -> bool:
        return name in self.file

    @property
    def is_quantized(self) -> bool:
        """Whether at least half of the file's weights are in quantized types."""
        tensors = self.file.tensors.values()
        in_floats = sum(math.prod(each.shape) for each in tensors if each.type_name in ("F32", "F16", "BF16"))
        return 2 * in_floats <= sum(math.prod(each.shape) for each in tensors)

    def _tensor(self, name: str) -> Tensor:
        """Return a tensor. If it is missing, the error lists its block's unused tensors, which may stand in for it."""
        if name not in self and (block := re.match(r".*blk\.\d+\.", name)):
            others = sorted(each.removeprefix(block[0]) for each in self._unused if each.startswith(block[0]))
            if others:
                raise self.misfit(f"it has no tensor {name}, and that block has {', '.join(others[:12])}")
        return self.file.tensor(name)

    def shape(self, name: str, rank: int = 2) -> tuple[int, ...]:
        """Return a tensor's shape, which must have `rank` dimensions."""
        shape = self._tensor(name).shape
        if len(shape) != rank:
            raise self.misfit(f"tensor {name} has {len(shape)} dimensions, not {rank}")
        return shape

    def misfit(self, fault: str) -> QvlError:
        """Return the error for a file whose tensors do not fit the model."""
        return self.file.error(f"{fault}; {self._advice}") if self._advice else self.file.unsupported(fault)

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """Return a tensor that must have this shape, and mark it as used."""
        tensor = self._tensor(name)
        if tensor.shape != shape:
            raise self.misfit(f"tensor {name} has the shape {tensor.shape} where the model needs {shape}")
        self._unused.discard(name)
        return tensor

    def floats(self, name: str, *shape: int) -> np.ndarray:
        """Return a tensor of this shape, dequantized to float32."""
        return self._take(name, shape).floats()

    def integers(self, name: str) -> np.ndarray:
        """Return a tensor of integers. The caller checks its size and values."""
        self._unused.discard(name)
        return self.file.integers(name)

    def optional_floats(self, name: str, *shape: int) -> np.ndarray | None:
        """Return a tensor as `floats` does, or None if the file lacks it."""
        return self.floats(name, *shape) if name in self else None

    def squeezed(self, name: str, *shape: int) -> np.ndarray:
        """Return a tensor as `floats` does, ignoring the leading axes of size 1 that some converters store."""
        extra = len(self._tensor(name).shape) - len(shape)
        return self.floats(name, *(1,) * extra, *shape).reshape(shape)

    def _scale(self, name: str, count: int) -> np.ndarray | None:
        """Return the scales, [count, 1], that NVFP4 files store beside their matrices, or None.

        Their `input_scale` is ignored, because it is only for activations that are quantized to NVFP4.
        """
        self._unused.discard(f"{name}.input_scale")
        return self.floats(f"{name}.scale", count)[:, None] if f"{name}.scale" in self else None

    def stack(self, name: str, count: int, inputs: int, outputs: int) -> Matrix:
        """Return `name`.weight as a stack of `count` matrices, one for each expert."""
        tensor = self._take(f"{name}.weight", (count, outputs, inputs))
        return Matrix(tensor.type_name, tensor.data.reshape(count, outputs, -1), scale=self._scale(name, count))

    def matrix(self, name: str, inputs: int, outputs: int, bias_name: str = "") -> Matrix:
        """Return the linear layer `name`.weight, still quantized and memory-mapped.

        Its bias is `bias_name`.bias if that is given, and otherwise `name`.bias if the file has one.
        """
        tensor = self._take(f"{name}.weight", (outputs, inputs))
        bias = self.floats(f"{bias_name}.bias", outputs) if bias_name else self.optional_floats(f"{name}.bias", outputs)
        matrix = Matrix(tensor.type_name, tensor.data.reshape(outputs, -1), bias, self._scale(name, 1))
        return self._adapt(name, matrix) if self._adapt else matrix

    def embeddings(self, name: str, width: int, vocabulary: int) -> Matrix:
        """Return an embedding table: a matrix with a row for each token."""
        if f"{name}.scale" in self:
            raise self.misfit(f"its embeddings have a scale, {name}.scale")
        return self.matrix(name, width, vocabulary)

    def refuse_unused(self, *ignored_prefixes: str) -> None:
        """Raise an error if a tensor was never loaded, since ignoring it would silently give wrong answers."""
        if unused := sorted(name for name in self._unused if not name.startswith(ignored_prefixes)):
            raise self.misfit(f"the model has no place for its tensor {unused[0]}")
