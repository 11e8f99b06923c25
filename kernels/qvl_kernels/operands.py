"""The f32 and bf16 multiply-accumulate step on a register tile, which matmul and attention share."""

from collections.abc import Iterable, Sequence
from enum import Enum

from qvl_kernels.isa import ISA, LANES
from qvl_kernels.vector import F32, I32, Index, Pointer, Value, Variable, fma


class Operands(Enum):
    """The number type of a float micro-kernel's operands. A member's value is how many fit in a 32-bit word."""

    F32 = 1
    BF16 = 2

    def __str__(self) -> str:
        return self.name.lower()

    def words(self, floats: Sequence[Value]) -> Value:
        """Pack `self.value` vectors of f32 into one vector of 32-bit words."""
        return floats[0] if self is Operands.F32 else ISA.to_bf16_pairs(*floats).view(F32)

    def load(self, floats: Pointer, word: Index) -> Value:
        """Load from an f32 row and pack one vector of words. The offset `word` counts packed words."""
        return self.words([floats.load(word * self.value + part * LANES, LANES) for part in range(self.value)])

    def accumulate(self, tile: Sequence[Sequence[Variable]], splats: Iterable[Value], columns: Sequence[Value]) -> None:
        """Add an outer product to a register tile: tile[i][j] += splats[i] * columns[j].

        Each of `splats` has one word broadcast to every lane.
        """
        for row, splat in zip(tile, splats, strict=True):
            for total, column in zip(row, columns, strict=True):
                if self is Operands.F32:
                    total.value = fma(column, splat, total.value)
                else:
                    total.value = ISA.dot_bf16(total.value, column.view(I32), splat.view(I32))


def fast_operands() -> Operands:
    """Return the fastest operand type on this CPU: bf16 if it has a bf16 dot product, otherwise f32."""
    return Operands.BF16 if ISA.has_bf16_dot else Operands.F32
