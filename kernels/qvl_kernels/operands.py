"""The register tile of float products, which matmul and attention share."""

from collections.abc import Iterable, Sequence
from enum import Enum

from qvl_kernels.isa import ISA, LANES
from qvl_kernels.vector import F32, I32, Index, Pointer, Value, Variable, fma


class Operands(Enum):
    """What one 32-bit word of a float product holds. The enum's value is the number of values."""

    F32 = 1
    BF16 = 2

    def __str__(self) -> str:
        return self.name.lower()

    def words(self, floats: Sequence[Value]) -> Value:
        """One vector of words, from `value` vectors of f32."""
        return floats[0] if self is Operands.F32 else ISA.to_bf16_pairs(*floats).view(F32)

    def load(self, floats: Pointer, word: Index) -> Value:
        """The vector of words that starts at this word of an f32 row."""
        return self.words([floats.load(word * self.value + each * LANES, LANES) for each in range(self.value)])

    def accumulate(self, tile: Sequence[Sequence[Variable]], splats: Iterable[Value], columns: Sequence[Value]) -> None:
        """One step: tile[i][j] += splats[i], which has one word in every lane, times columns[j]."""
        for row, splat in zip(tile, splats, strict=True):
            for total, column in zip(row, columns, strict=True):
                if self is Operands.F32:
                    total.value = fma(column, splat, total.value)
                else:
                    total.value = ISA.dot_bf16(total.value, column.view(I32), splat.view(I32))


def fast_operands() -> Operands:
    return Operands.BF16 if ISA.has_bf16_dot else Operands.F32
