"""The matmul epilogue: scale, bias, activation and combining with the existing output, fused into the final store."""

from enum import IntEnum
from typing import NamedTuple

from qvl_kernels.functions import Activation
from qvl_kernels.isa import LANES
from qvl_kernels.linear.groups import Group
from qvl_kernels.vector import Floats, Int, Pointer, Rows, Value, Variable, cases, minimum, select, vectors, when


class OutputMode(IntEnum):
    """How a matmul's result is combined with what the output rows already hold."""

    REPLACE = 0
    ADD = 1
    MULTIPLY = 2


class Epilogue(NamedTuple):
    """A matmul's output rows, and what to apply to the sums before they are stored there."""

    rows: Rows
    bias: Floats
    bias_stride: Int  # floats from one token's bias to the next; 0 if all tokens share one bias
    has_bias: Int
    scale: Floats  # [matrices of the stack, outputs]
    has_scale: Int
    activation: Int  # an `Activation`
    mode: Int  # an `OutputMode`

    def of(self, group: Group) -> "Epilogue":
        """Return the epilogue for one group's rows and matrix."""
        rows = self.rows._replace(data=self.rows.row(group.first), height=group.tokens)
        bias = self.bias + group.first * self.bias_stride
        return self._replace(rows=rows, bias=bias, scale=self.scale + group.matrix * self.rows.width)

    def write(self, token: Value, first_column: Value, count: int, sums: Pointer) -> None:
        """Apply the epilogue to `count` sums of one token and store them. Any past the last column are dropped."""
        target = self.rows.row(token) + first_column
        for offset, mask in vectors(minimum(self.rows.width - first_column, count), LANES):
            result = Variable(sums.load(offset, LANES))
            with when(self.has_scale > 0):
                result.value *= self.scale.load(first_column + offset, LANES, mask)
            with when(self.has_bias > 0):
                result.value += self.bias.load(token * self.bias_stride + first_column + offset, LANES, mask)
            with when(self.activation > Activation.NONE):
                for activation in cases(self.activation, list(Activation)[1:]):
                    result.value = Activation(activation).apply(result.value)
            with when(self.mode > OutputMode.REPLACE):
                existing = target.load(offset, LANES, mask)
                result.value = select(
                    self.mode.equals(OutputMode.ADD), existing + result.value, existing * result.value
                )
            target.store(offset, result.value, mask)
