"""The int8 micro-kernel for Arm's i8mm, whose `smmla` multiplies two tokens by two weight rows over eight columns.

So a panel has each pair of steps interleaved. The first vector of a strip holds eight bytes of row 0 and eight of row
1, and the second holds rows 2 and 3. Tiles of inputs keep their layout.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from qvl_kernels.isa import ISA
from qvl_kernels.vector import I32, Pointer, Value, Variable, constant, join, shuffle


def in_panel_order(steps: Sequence[Value]) -> Iterator[Value]:
    """Yield an even number of a strip's steps as a panel holds them: unchanged, unless this CPU has i8mm."""
    if not ISA.has_byte_matrices:
        yield from steps
        return
    for first, second in zip(steps[0::2], steps[1::2], strict=True):
        yield from (shuffle(first, second, np.array([0, 4, 1, 5]) + row) for row in (0, 2))


def matrix_products(words: Callable[[int], list[Value]], inputs: Pointer, tokens: int, steps: int) -> list[list[Value]]:
    """Return one slice's i32 dot products, as [token][strip]. `words` loads a step of the panel for every strip."""
    # [pair of tokens][strip][half of its rows], each a square of [token][row]
    squares = [
        [[Variable(constant(I32, 0, 4)) for _ in range(2)] for _ in range(ISA.byte_tile[0])] for _ in range(tokens // 2)
    ]
    for step in range(0, steps, 2):
        strips = [*zip(words(step), words(step + 1), strict=True)]
        for pair, pair_squares in enumerate(squares):
            both = join([inputs.view(I32).load(token * steps + step, 2) for token in (2 * pair, 2 * pair + 1)])
            for halves, strip in zip(pair_squares, strips, strict=True):
                for square, weights in zip(halves, strip, strict=True):
                    square.value = ISA.multiply_byte_matrices(square.value, both, weights)
    return [
        [shuffle(low.value, high.value, np.array([0, 1, 4, 5]) + token % 2 * 2) for low, high in squares[token // 2]]
        for token in range(tokens)
    ]
