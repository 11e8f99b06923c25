"""A tensor of a GGUF file, and the names of the tensor types."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from qvl_kernels import FORMATS

# The types in ggml.h that no kernel reads. The `gguf` package is slow to import, and lacks the newest of them.
_OTHER_TYPES = {
    4: "Q4_2",
    5: "Q4_3",
    9: "Q8_1",
    15: "Q8_K",
    24: "I8",
    25: "I16",
    26: "I32",
    27: "I64",
    28: "F64",
    31: "Q4_0_4_4",
    32: "Q4_0_4_8",
    33: "Q4_0_8_8",
    36: "IQ4_NL_4_4",
    37: "IQ4_NL_4_8",
    38: "IQ4_NL_8_8",
    41: "Q1_0",
    42: "Q2_0",
    43: "F8_E4M3",
}
_TYPE_NAMES = _OTHER_TYPES | {each.type_id: each.name for each in FORMATS.values()}


def type_name(type_id: int) -> str:
    """Return ggml's name for a tensor type, whether or not qvl can run it."""
    return _TYPE_NAMES.get(type_id, f"{type_id} (unknown)")


class Tensor(NamedTuple):
    """A tensor's shape, type and raw bytes, which usually stay memory-mapped."""

    shape: tuple[int, ...]  # in NumPy's order
    type_name: str
    data: np.ndarray  # uint8 and read-only. It is flat, unless it is a strided view of a larger tensor.

    @staticmethod
    def from_floats(values: np.ndarray) -> "Tensor":
        """Make an F32 tensor from an array."""
        return Tensor(values.shape, "F32", np.ascontiguousarray(values, "<f4").ravel().view(np.uint8))

    def floats(self) -> np.ndarray:
        """Dequantize to float32. An F32 tensor is not copied, so the result is read-only."""
        if self.type_name == "BF16":
            values = (self.data.view("<u2").astype(np.uint32) << 16).view(np.float32)
        elif self.type_name in ("F32", "F16"):
            values = self.data.view("<f4" if self.type_name == "F32" else "<f2").astype(np.float32, copy=False)
        else:
            import gguf

            values = gguf.dequantize(self.data, gguf.GGMLQuantizationType[self.type_name])
        return values.reshape(self.shape)

    def split(self, lengths: Sequence[int], axis: int) -> list["Tensor"]:
        """Split along an axis into tensors that share these bytes. No cut may fall within a quantization block."""
        outer = self.shape[:axis]
        data = self.data.reshape(*outer, self.shape[axis], -1)
        return [
            Tensor(
                (*outer, end - start, *self.shape[axis + 1 :]),
                self.type_name,
                data[..., start:end, :].reshape(*outer, -1),
            )
            for start, end in pairwise(accumulate(lengths, initial=0))
        ]
