"""The f32, bf16 and int16 multiply-accumulate step on a register tile, which matmul and attention share."""

from collections.abc import Iterable, Sequence
from enum import Enum

from qvl_kernels.functions import round_to_int
from qvl_kernels.isa import ISA, LANES
from qvl_kernels.vector import F32, I16, I32, Index, Pointer, Value, Variable, fma, join


class Operands(Enum):
    """The number type of a micro-kernel's operands. Vectors of their 32-bit words are typed f32, and so are sums."""

    F32 = "f32"
    BF16 = "bf16"
    INT16 = "int16"  # the caller scales them, and reads the sums as i32

    def __str__(self) -> str:
        return self.value

    @property
    def per_word(self) -> int:
        return 1 if self is Operands.F32 else 2

    def words(self, floats: Sequence[Value]) -> Value:
        """Pack `per_word` vectors of f32 into one vector of 32-bit words."""
        if self is Operands.INT16:
            return round_to_int(join(floats)).to(I16).view(F32)
        return floats[0] if self is Operands.F32 else ISA.to_bf16_pairs(*floats).view(F32)

    def load(self, floats: Pointer, word: Index) -> Value:
        """Load from an f32 row and pack one vector of words. The offset `word` counts packed words."""
        return self.words([floats.load(word * self.per_word + part * LANES, LANES) for part in range(self.per_word)])

    def accumulate(self, tile: Sequence[Sequence[Variable]], splats: Iterable[Value], columns: Sequence[Value]) -> None:
        """Add an outer product to a register tile: tile[i][j] += splats[i] * columns[j].

        Each of `splats` has one word broadcast to every lane.
        """
        for row, splat in zip(tile, splats, strict=True):
            for total, column in zip(row, columns, strict=True):
                if self is Operands.F32:
                    total.value = fma(column, splat, total.value)
                elif self is Operands.INT16:
                    total.value = ISA.dot_shorts(total.value.view(I32), column.view(I32), splat.view(I32)).view(F32)
                else:
                    total.value = ISA.dot_bf16(total.value, column.view(I32), splat.view(I32))


def fast_operands() -> Operands:
    """Return the fastest operand type on this CPU: bf16 if it has a bf16 dot product, otherwise f32."""
    return Operands.BF16 if ISA.has_bf16_dot else Operands.F32
