"""A file's tensors by name. Kernels use raw addresses, so each is checked against the shape that the model expects."""

from collections.abc import Callable

import numpy as np

from qvl.errors import QvlError
from qvl.files.gguf import GgufFile, Tensor
from qvl_kernels import FORMATS, Matrix


class Weights:
    def __init__(self, file: GgufFile, advice: str = "", adapt: Callable[[str, Matrix], Matrix] | None = None) -> None:
        """`advice` is for a tensor that does not fit, if damage is not the likely cause."""
        self.file, self._advice, self._adapt, self._unused = file, advice, adapt, set(file.tensor_names)

    def __contains__(self, name: str) -> bool:
        return name in self.file

    def shape(self, name: str, rank: int = 2) -> tuple[int, ...]:
        shape = self.file.tensor(name).shape
        if len(shape) != rank:
            raise self.file.damaged(f"tensor {name} has {len(shape)} dimensions, not {rank}")
        return shape

    def misfit(self, fault: str) -> QvlError:
        return self.file.error(f"{fault}; {self._advice}") if self._advice else self.file.damaged(fault)

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self.file.tensor(name)
        if tensor.shape != shape:
            raise self.misfit(f"tensor {name} has the shape {tensor.shape} where the model needs {shape}")
        self._unused.discard(name)
        return tensor

    def floats(self, name: str, *shape: int) -> np.ndarray:
        tensor = self._take(name, shape)
        if FORMATS[tensor.type_name].block_values > 1:
            raise self.file.damaged(f"tensor {name} is {tensor.type_name}, and must not be quantized")
        return tensor.floats()

    def integers(self, name: str) -> np.ndarray:
        self._unused.discard(name)
        return self.file.integers(name)

    def optional_floats(self, name: str, *shape: int) -> np.ndarray | None:
        return self.floats(name, *shape) if name in self else None

    def squeezed(self, name: str, *shape: int) -> np.ndarray:
        """Floats that some converters store with leading axes of one, and some without."""
        extra = len(self.file.tensor(name).shape) - len(shape)
        return self.floats(name, *(1,) * extra, *shape).reshape(shape)

    def stack(self, name: str, count: int, inputs: int, outputs: int) -> Matrix:
        tensor = self._take(f"{name}.weight", (count, outputs, inputs))
        return Matrix(tensor.type_name, tensor.data.reshape(count, outputs, -1))

    def matrix(self, name: str, inputs: int, outputs: int, bias_name: str = "") -> Matrix:
        """`name`.weight, with `bias_name`.bias, or else `name`.bias if there is one."""
        tensor = self._take(f"{name}.weight", (outputs, inputs))
        bias = self.floats(f"{bias_name}.bias", outputs) if bias_name else self.optional_floats(f"{name}.bias", outputs)
        matrix = Matrix(tensor.type_name, tensor.data.reshape(outputs, -1), bias)
        return self._adapt(name, matrix) if self._adapt else matrix

    def refuse_unused(self, *ignored_prefixes: str) -> None:
        """A tensor that the model leaves out would mean wrong answers, and no error."""
        if unused := sorted(name for name in self._unused if not name.startswith(ignored_prefixes)):
            advice = self._advice or "it is a variant that qvl does not know, so use another model"
            raise self.file.error(f"the model has no place for its tensor {unused[0]}; {advice}")
