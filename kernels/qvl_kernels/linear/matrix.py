"""A weight matrix, as Python holds it and as kernels see it, and the lookup of its rows (embeddings)."""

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
    """A linear layer's weights, kept in the GGUF file's own blocks, with an optional bias and scale for each row.

    The shape is [height, width]: `width` inputs and `height` outputs.
    """

    def __init__(
        self, type_name: str, blocks: np.ndarray, bias: np.ndarray | None = None, scale: np.ndarray | None = None
    ) -> None:
        """Wrap `blocks`, which is uint8 [height, bytes in a row], or a stack of those, such as a layer's experts.

        `scale` multiplies the weights but not the bias. It is broadcast to [matrices, height].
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
        self.update: tuple[Matrix, Matrix] | None = None  # a low-rank (LoRA) update: (down, up)

    def scaled(self, factors: np.ndarray) -> "Matrix":
        """Return a matrix whose outputs, bias and low-rank update included, are each multiplied by their factor."""
        bias = None if self.bias is None else self.bias * factors
        scaled = Matrix(self.format.name, self.blocks, bias, factors if self.scale is None else self.scale * factors)
        scaled.update = self.update and (self.update[0], self.update[1].scaled(factors))
        return scaled

    def plus_low_rank(self, down: np.ndarray, up: np.ndarray) -> "Matrix":
        """Return this matrix plus `up @ down` (LoRA), sharing its blocks. The bias moves to the update."""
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
        """The values of a kernel's `MatrixArgs` argument."""
        return self.blocks, self.blocks.strides[0], self.blocks.shape[-1], self.height, self.width


class MatrixArgs(NamedTuple):
    """A `Matrix`, or a stack of them, as a kernel sees it."""

    blocks: Bytes
    stack_stride: Int  # bytes from one matrix of a stack to the next
    row_bytes: Int
    height: Int
    width: Int

    def of(self, group: Group) -> "MatrixArgs":
        """Return the matrix of the stack that `group` multiplies."""
        return self._replace(blocks=self.blocks + group.matrix * self.stack_stride)

    def row(self, number: Value) -> Pointer:
        """Return a row's address. Rows past the last repeat it, so that a strip never reads beyond the matrix."""
        return self.blocks + minimum(number, self.height - 1) * self.row_bytes

    def strip(self, first: Value) -> list[Pointer]:
        """Return the addresses of the `LANES` rows that start at row `first`."""
        return [self.row(first + lane) for lane in range(LANES)]


def blocks_of(rows: list[Pointer], format: QuantFormat, start: Index, end: Value) -> Iterator[tuple[Value, QuantBlock]]:
    """Emit a loop over a strip's quantized blocks from column `start` to `end`, yielding (first column, block)."""
    for number in loop(start // format.block_values, end // format.block_values):
        yield number * format.block_values, QuantBlock(rows, number * format.block_bytes)


@kernel
def dequantize(item: WorkItem, weights: MatrixArgs, numbers: Ints, output: Rows, *, format: Format) -> None:
    """Write the weight rows listed in `numbers` to `output` as f32. One work item does `LANES` rows."""
    # Lanes past the last output row repeat it.
    output_rows = [minimum(item.number * LANES + lane, output.height - 1) for lane in range(LANES)]
    if isinstance(format, QuantFormat):
        for start, block in blocks_of([weights.row(numbers[row]) for row in output_rows], format, 0, weights.width):
            values = format.floats(block)
            for column in range(0, format.block_values, LANES):
                for row, floats in zip(output_rows, transpose([*islice(values, LANES)]), strict=True):
                    (output.row(row) + start).store(column, floats)
    elif isinstance(format, FloatFormat):
        for row in loop(output_rows[0], output_rows[-1] + 1):
            for offset, mask in vectors(weights.width, LANES):
                output.row(row).store(offset, format.floats(weights.row(numbers[row]), offset, mask), mask)


def look_up(program: Program, matrix: Matrix, numbers: np.ndarray) -> np.ndarray:
    """Dequantize the rows with these numbers into new float32 rows, as for an embedding lookup (ggml's get_rows).

    An int64 array of `numbers` is read at run time, so it may be refilled with others that the matrix has.
    """
    numbers = np.ascontiguousarray(numbers, np.int64)
    if numbers.size and not 0 <= numbers.min() <= numbers.max() < matrix.height:
        raise ValueError(f"row numbers lie outside a matrix of {matrix.height}")
    if matrix.scale is not None:
        raise ValueError("rows of a scaled matrix cannot be looked up")
    output = program.rows(len(numbers), matrix.width)
    program.add(dequantize(format=matrix.format), ceil_div(len(numbers), LANES), matrix.weights, numbers, output)
    return output
