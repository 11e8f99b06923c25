"""A weight matrix, as Python holds it and as kernels see it."""

import math
from typing import NamedTuple

import numpy as np

from qvl_kernels.formats import FORMATS, SPAN, Format
from qvl_kernels.isa import LANES
from qvl_kernels.kernel import Piece, kernel
from qvl_kernels.program import Program, round_up
from qvl_kernels.vector import F32, Bytes, Index, Int, Ints, Pointer, Rows, Value, loop, minimum, vectors


class Matrix:
    """[height, width] weights in a file's own blocks, and a bias for each row. It maps `width` inputs to `height` outputs."""

    def __init__(self, type_name: str, blocks: np.ndarray, bias: np.ndarray | None = None) -> None:
        """`blocks` is uint8 [height, bytes in a row]."""
        self.format = FORMATS[type_name]
        self.height, row_bytes = blocks.shape
        self.width = row_bytes // self.format.block_bytes * self.format.block_values
        if self.format.bytes_of(self.width) != row_bytes or (bias is not None and bias.shape != (self.height,)):
            raise ValueError(f"{blocks.shape} bytes and their bias do not make a {type_name} matrix")
        # Kernels read whole spans and pairs of values. The rare matrix that has neither is copied, with zeros added.
        self._stored_width = max(SPAN, round_up(self.width, 2))
        padding = self.format.bytes_of(self._stored_width) - row_bytes
        self.blocks = np.pad(blocks, ((0, 0), (0, padding))) if padding else np.ascontiguousarray(blocks)
        self.bias = None if bias is None else np.ascontiguousarray(bias, np.float32)

    @staticmethod
    def from_floats(weights: np.ndarray, bias: np.ndarray | None = None) -> "Matrix":
        return Matrix("F32", np.ascontiguousarray(weights, np.float32).view(np.uint8), bias)

    @property
    def weights(self) -> tuple[np.ndarray, int, int, int]:
        """The `Weights` argument of a kernel."""
        return self.blocks, self.blocks.shape[1], self.height, self._stored_width

    @property
    def spans(self) -> int:
        return math.ceil(self._stored_width / SPAN)


class Weights(NamedTuple):
    blocks: Bytes
    row_bytes: Int
    height: Int
    width: Int

    def span_start(self, column: Value) -> Value:
        """Where a row is no whole number of spans, the last one steps back to end with the row, so none reads past it."""
        return minimum(column, self.width - SPAN)

    def row(self, number: Index) -> Pointer:
        """Rows past the last repeat it."""
        return self.blocks + minimum(self.height - 1, number) * self.row_bytes


@kernel
def dequantize(piece: Piece, weights: Weights, numbers: Ints, output: Rows, *, format: Format) -> None:
    floats = piece.scratch(F32, SPAN)
    for column in loop(0, weights.width, SPAN):
        start = weights.span_start(column)
        format.write_floats(weights.row(numbers[piece.number]) + format.bytes_of(start), floats)
        for offset, mask in vectors(minimum(output.width - start, SPAN), LANES):
            output.row(piece.number).store(start + offset, floats.load(offset, LANES), mask)


def look_up(program: Program, matrix: Matrix, numbers: np.ndarray) -> np.ndarray:
    """The rows with these numbers, as float32."""
    numbers = np.array(numbers, np.int64)
    if numbers.size and not 0 <= numbers.min() <= numbers.max() < matrix.height:
        raise ValueError(f"row numbers lie outside a matrix of {matrix.height}")
    output = program.rows(len(numbers), matrix.width)
    program.add(dequantize(format=matrix.format), len(numbers), matrix.weights, numbers, output)
    return output
