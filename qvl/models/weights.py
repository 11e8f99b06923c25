"""A file's tensors by name. Kernels use raw addresses, so each is checked against the shape that the model expects."""

import numpy as np

from qvl.files.gguf import GgufFile, Tensor
from qvl_kernels import FORMATS, Matrix


class Weights:
    def __init__(self, file: GgufFile) -> None:
        self.file, self._unused = file, set(file.tensor_names)

    def __contains__(self, name: str) -> bool:
        return name in self.file

    def shape(self, name: str, rank: int = 2) -> tuple[int, ...]:
        shape = self.file.tensor(name).shape
        if len(shape) != rank:
            raise self.file.damaged(f"tensor {name} has {len(shape)} dimensions, not {rank}")
        return shape

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self.file.tensor(name)
        if tensor.shape != shape:
            raise self.file.damaged(f"tensor {name} has the shape {tensor.shape} where the model needs {shape}")
        self._unused.discard(name)
        return tensor

    def floats(self, name: str, *shape: int) -> np.ndarray:
        tensor = self._take(name, shape)
        if FORMATS[tensor.type_name].block_values > 1:
            raise self.file.damaged(f"tensor {name} is {tensor.type_name}, and must not be quantized")
        return tensor.floats()

    def optional_floats(self, name: str, *shape: int) -> np.ndarray | None:
        return self.floats(name, *shape) if name in self else None

    def matrix(self, name: str, inputs: int, outputs: int) -> Matrix:
        """`name`.weight, with `name`.bias if there is one."""
        tensor = self._take(f"{name}.weight", (outputs, inputs))
        return Matrix(tensor.type_name, tensor.data.reshape(outputs, -1), self.optional_floats(f"{name}.bias", outputs))

    def refuse_unused(self, *ignored_prefixes: str) -> None:
        """A tensor that the model leaves out would mean wrong answers, and no error."""
        if unused := sorted(name for name in self._unused if not name.startswith(ignored_prefixes)):
            raise self.file.error(
                f"it is a variant that qvl does not know, with the tensor {unused[0]}; use another model"
            )
