"""A file's tensors by name. Kernels use raw addresses, so each is checked against the shape that the model expects."""

import re
from collections.abc import Callable

import numpy as np

from qvl.errors import QvlError
from qvl.files.gguf import GgufFile
from qvl.files.tensor import Tensor
from qvl.models.features import refuse_unsupported
from qvl_kernels import Matrix


class WeightLoader:
    def __init__(self, file: GgufFile, advice: str = "", adapt: Callable[[str, Matrix], Matrix] | None = None) -> None:
        """`advice` is for a tensor that does not fit, if the file is likely to belong to another model."""
        refuse_unsupported(file)
        self.file = file
        self._advice = advice
        self._adapt = adapt
        self._unused = set(file.tensor_names)

    def __contains__(self, name: str) -> bool:
        return name in self.file

    def _tensor(self, name: str) -> Tensor:
        """If it is missing, the error names what is left of its block, which shows what the file has in its place."""
        if name not in self and (block := re.match(r".*blk\.\d+\.", name)):
            others = sorted(each.removeprefix(block[0]) for each in self._unused if each.startswith(block[0]))
            if others:
                raise self.misfit(f"it has no tensor {name}, and that block has {', '.join(others[:12])}")
        return self.file.tensor(name)

    def shape(self, name: str, rank: int = 2) -> tuple[int, ...]:
        shape = self._tensor(name).shape
        if len(shape) != rank:
            raise self.misfit(f"tensor {name} has {len(shape)} dimensions, not {rank}")
        return shape

    def misfit(self, fault: str) -> QvlError:
        return self.file.error(f"{fault}; {self._advice}") if self._advice else self.file.unsupported(fault)

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._tensor(name)
        if tensor.shape != shape:
            raise self.misfit(f"tensor {name} has the shape {tensor.shape} where the model needs {shape}")
        self._unused.discard(name)
        return tensor

    def floats(self, name: str, *shape: int) -> np.ndarray:
        return self._take(name, shape).floats()

    def integers(self, name: str) -> np.ndarray:
        self._unused.discard(name)
        return self.file.integers(name)

    def optional_floats(self, name: str, *shape: int) -> np.ndarray | None:
        return self.floats(name, *shape) if name in self else None

    def squeezed(self, name: str, *shape: int) -> np.ndarray:
        """Floats that some converters store with leading axes of one, and some without."""
        extra = len(self._tensor(name).shape) - len(shape)
        return self.floats(name, *(1,) * extra, *shape).reshape(shape)

    def _scale(self, name: str, count: int) -> np.ndarray | None:
        """NVFP4 files keep a factor beside each matrix. Their `input_scale` is only for activations in NVFP4."""
        self._unused.discard(f"{name}.input_scale")
        return self.floats(f"{name}.scale", count)[:, None] if f"{name}.scale" in self else None

    def stack(self, name: str, count: int, inputs: int, outputs: int) -> Matrix:
        tensor = self._take(f"{name}.weight", (count, outputs, inputs))
        return Matrix(tensor.type_name, tensor.data.reshape(count, outputs, -1), scale=self._scale(name, count))

    def matrix(self, name: str, inputs: int, outputs: int, bias_name: str = "") -> Matrix:
        """`name`.weight, with `bias_name`.bias, or else `name`.bias if there is one."""
        tensor = self._take(f"{name}.weight", (outputs, inputs))
        bias = self.floats(f"{bias_name}.bias", outputs) if bias_name else self.optional_floats(f"{name}.bias", outputs)
        matrix = Matrix(tensor.type_name, tensor.data.reshape(outputs, -1), bias, self._scale(name, 1))
        return self._adapt(name, matrix) if self._adapt else matrix

    def embeddings(self, name: str, width: int, vocabulary: int) -> Matrix:
        """A matrix whose rows are looked up."""
        if f"{name}.scale" in self:
            raise self.misfit(f"its embeddings have a scale, {name}.scale")
        return self.matrix(name, width, vocabulary)

    def refuse_unused(self, *ignored_prefixes: str) -> None:
        """A tensor that the model leaves out would mean wrong answers, and no error."""
        if unused := sorted(name for name in self._unused if not name.startswith(ignored_prefixes)):
            raise self.misfit(f"the model has no place for its tensor {unused[0]}")
