"""A weight matrix, as Python holds it and as kernels see it."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from qvl_kernels.formats import FORMATS, FloatFormat, Format, QuantBlock, QuantFormat
from qvl_kernels.isa import LANES
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.lanes import transpose
from qvl_kernels.linear.groups import Group
from qvl_kernels.program import Program, ceil_div
from qvl_kernels.vector import Bytes, Index, Int, Ints, Pointer, Rows, Value, loop, minimum, vectors


class Matrix:
    """[height, width] weights in a file's own blocks, and a bias for each row: `width` inputs, `height` outputs."""

    def __init__(
        self, type_name: str, blocks: np.ndarray, bias: np.ndarray | None = None, scale: np.ndarray | None = None
    ) -> None:
        """`blocks` is uint8 [height, bytes in a row], or a stack of those, such as a layer's experts.

        `scale` multiplies the weights, and not the bias. It is broadcast to [matrices, height].
        """
        self.format = FORMATS[type_name]
        self.count = len(blocks) if blocks.ndim == 3 else 1
        self.height, row_bytes = blocks.shape[-2:]
        self.blocks = blocks if blocks.strides[-2:] == (row_bytes, 1) else np.ascontiguousarray(blocks)
        self.width = row_bytes // self.format.block_bytes * self.format.block_values
        if self.format.bytes_of(self.width) != row_bytes or (bias is not None and bias.shape != (self.height,)):
            raise ValueError(f"{blocks.shape} bytes and their bias do not make a {type_name} matrix")
        self.bias = None if bias is None else np.ascontiguousarray(bias, np.float32)
        self.scale = None if scale is None else np.full((self.count, self.height), scale, np.float32)
        self.update: tuple[Matrix, Matrix] | None = None

    def scaled(self, factors: np.ndarray) -> "Matrix":
        """With each output, bias and low-rank update included, multiplied by its factor."""
        bias = None if self.bias is None else self.bias * factors
        scaled = Matrix(self.format.name, self.blocks, bias, factors if self.scale is None else self.scale * factors)
        scaled.update = self.update and (self.update[0], self.update[1].scaled(factors))
        return scaled

    def plus_low_rank(self, down: np.ndarray, up: np.ndarray) -> "Matrix":
        """This matrix + up @ down, with the same blocks. The update takes over the bias."""
        if down.shape[1:] != (self.width,) or up.shape != (self.height, len(down)) or self.update:
            raise ValueError(f"{up.shape} times {down.shape} cannot update this matrix")
        updated = Matrix(self.format.name, self.blocks, scale=self.scale)
        updated.update = Matrix.from_floats(down), Matrix.from_floats(up, self.bias)
        return updated

    @staticmethod
    def from_floats(weights: np.ndarray, bias: np.ndarray | None = None) -> "Matrix":
        return Matrix("F32", np.ascontiguousarray(weights, np.float32).view(np.uint8), bias)

    @property
    def weights(self) -> tuple[np.ndarray, int, int, int, int]:
        """The `MatrixArgs` argument of a kernel."""
        return self.blocks, self.blocks.strides[0], self.blocks.shape[-1], self.height, self.width


class MatrixArgs(NamedTuple):
    blocks: Bytes
    stack_stride: Int
    row_bytes: Int
    height: Int
    width: Int

    def of(self, group: Group) -> "MatrixArgs":
        return self._replace(blocks=self.blocks + group.matrix * self.stack_stride)

    def row(self, number: Value) -> Pointer:
        """Rows past the last repeat it, so that a strip never reads beyond the matrix."""
        return self.blocks + minimum(number, self.height - 1) * self.row_bytes

    def strip(self, first: Value) -> list[Pointer]:
        return [self.row(first + lane) for lane in range(LANES)]


def blocks_of(rows: list[Pointer], format: QuantFormat, start: Index, end: Value) -> Iterator[tuple[Value, QuantBlock]]:
    """A run-time loop over a strip's blocks, with each one's first column."""
    for number in loop(start // format.block_values, end // format.block_values):
        yield number * format.block_values, QuantBlock(rows, number * format.block_bytes)


@kernel
def dequantize(piece: WorkItem, weights: MatrixArgs, numbers: Ints, output: Rows, *, format: Format) -> None:
    wanted = [minimum(piece.number * LANES + lane, output.height - 1) for lane in range(LANES)]
    if isinstance(format, QuantFormat):
        for start, block in blocks_of([weights.row(numbers[each]) for each in wanted], format, 0, weights.width):
            values = format.floats(block)
            for column in range(0, format.block_values, LANES):
                for each, floats in zip(wanted, transpose([*islice(values, LANES)]), strict=True):
                    (output.row(each) + start).store(column, floats)
    elif isinstance(format, FloatFormat):
        for each in loop(wanted[0], wanted[-1] + 1):
            for offset, mask in vectors(weights.width, LANES):
                output.row(each).store(offset, format.floats(weights.row(numbers[each]), offset, mask), mask)


def look_up(program: Program, matrix: Matrix, numbers: np.ndarray) -> np.ndarray:
    """The rows with these numbers, as float32."""
    numbers = np.array(numbers, np.int64)
    if numbers.size and not 0 <= numbers.min() <= numbers.max() < matrix.height:
        raise ValueError(f"row numbers lie outside a matrix of {matrix.height}")
    if matrix.scale is not None:
        raise ValueError("rows of a scaled matrix cannot be looked up")
    output = program.rows(len(numbers), matrix.width)
    program.add(dequantize(format=matrix.format), ceil_div(len(numbers), LANES), matrix.weights, numbers, output)
    return output
