"""What this machine can do at best: how fast it reads memory, and multiplies from registers."""

import time
from typing import NamedTuple

from qvl_kernels.isa import ISA, LANES
from qvl_kernels.kernel import Piece, kernel
from qvl_kernels.operands import fast_operands
from qvl_kernels.pool import aligned_bytes
from qvl_kernels.program import Compute, Program
from qvl_kernels.vector import F32, I32, Bytes, Int, Variable, constant, keep_order, loop

READ_BYTES = 1 << 30  # far more than a cache holds
PIECE_BYTES = 4 << 20
STEPS = 1 << 17
CHAINS = ISA.registers * 3 // 4  # independent sums, so that latency does not count
RUN = 8  # byte products in a row: as many as 16-bit sums of 4-bit codes can take


class Limits(NamedTuple):
    read: float  # bytes a second
    int8: float  # operations a second; a product and its addition are two
    floats: float  # the same, in bf16 where the CPU multiplies that, else in f32

    def __str__(self) -> str:
        read, int8, floats = (each / 1e9 for each in self)
        return f"reads {read:.1f} GB/s, int8 {int8:.0f} GOP/s, {fast_operands()} {floats:.0f} GFLOP/s"

    def or_better(self, other: "Limits") -> "Limits":
        return Limits(*map(max, self, other))


@kernel
def read_memory(piece: Piece, data: Bytes, distance: Int, *, streams: int) -> None:
    total, start = Variable(constant(I32, 0, 16)), data + piece.number * PIECE_BYTES
    for offset in loop(0, PIECE_BYTES // streams, 128):
        for stream in range(0, PIECE_BYTES, PIECE_BYTES // streams):
            (start + offset + stream + distance).prefetch(128)
            first, second = (start + offset + stream).view(I32).load(0, 32).split(16)
            total.value += first + second
    piece.scratch(I32, 16).store(0, total.value)


@kernel
def multiply_from_registers(piece: Piece, data: Bytes, *, in_bytes: bool) -> None:
    words = data.view(I32 if in_bytes else F32)
    totals = [Variable(words.load(chain * LANES, LANES)) for chain in range(CHAINS)]
    rows = [totals[chain : chain + CHAINS // 6] for chain in range(0, CHAINS, CHAINS // 6)]
    for _ in loop(0, STEPS // RUN):
        dots = [[ISA.byte_sums(total.value, 15) for total in row] for row in rows] if in_bytes else []
        for step in range(RUN):
            columns = [words.load((step + column) * LANES, LANES) for column in range(CHAINS // 6)]
            if not in_bytes:
                fast_operands().accumulate(rows, (words[step + row].splat(LANES) for row in range(6)), columns)
            for row, row_dots in enumerate(dots):
                for dot, column in zip(row_dots, columns, strict=True):
                    dot.add(column, words[step + row].splat(LANES))
            keep_order()
        for total, dot in zip(totals, (dot for row in dots for dot in row), strict=False):
            total.value = dot.total()
    for total in totals:
        piece.scratch(F32, LANES).store(0, total.value)


def _best_seconds(program: Program, runs: int) -> float:
    program.compile()
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        program.run()
        times.append(time.perf_counter() - began)
    return min(times)


def measure_limits(threads: int) -> Limits:
    """Each is the best of several tries: a neighbour can only make one slower."""
    data, zeros, pieces = aligned_bytes(READ_BYTES), aligned_bytes(4096, zeroed=True), 16 * threads
    data[:] = 1
    seconds = []
    for streams, distance in ((1, 2048), (1, 8192), (2, 2048), (4, 1024)):
        program = Program(Compute(threads))
        program.add(read_memory(streams=streams), READ_BYTES // PIECE_BYTES, data, distance)
        seconds.append(_best_seconds(program, 4))
    peaks = []
    for in_bytes, values in ((True, 4), (False, fast_operands().value)):
        program = Program(Compute(threads))
        program.add(multiply_from_registers(in_bytes=in_bytes), pieces, zeros)
        peaks.append(2 * values * LANES * CHAINS * STEPS * pieces / _best_seconds(program, 20))
    return Limits(READ_BYTES / min(seconds), *peaks)
