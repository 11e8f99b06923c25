"""Microbenchmarks for the roofline model: this machine's peak memory bandwidth and peak arithmetic throughput."""

import time
from typing import NamedTuple

from qvl_kernels.isa import ISA, LANES
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.operands import Operands
from qvl_kernels.pool import aligned_bytes
from qvl_kernels.program import Compute, Program
from qvl_kernels.vector import F32, I32, Bytes, Int, Variable, constant, keep_order, loop

READ_BYTES = 1 << 30  # far more than a CPU cache holds
ITEM_BYTES = 4 << 20  # read by one work item
STEPS = 1 << 17  # multiply-accumulate steps in one work item
CHAINS = ISA.registers * 3 // 4  # independent accumulators, to hide the latency of the instructions
INNER_STEPS = 8  # consecutive int8 steps: as many as 16-bit sums of 4-bit codes can take without overflow
VALUES_IN_A_WORD = {
    "int8": 8 if ISA.has_byte_matrices else 4,  # products that one instruction adds to a lane
    **({"fp16": 2} if ISA.has_half_fma else {}),
    **({"bf16": 2} if ISA.has_bf16_dot else {}),
    **({"int16": 2} if ISA.has_short_dot else {}),
    "f32": 1,
}


class Roofline(NamedTuple):
    """A machine's measured roofline: its memory read bandwidth and its peak throughput for each number type."""

    read: float  # bytes per second
    peaks: dict[str, float]  # operations per second, by number type; a multiply-add counts as two

    def __str__(self) -> str:
        peaks = ", ".join(f"{arithmetic} {peak / 1e9:.0f}" for arithmetic, peak in self.peaks.items())
        return f"reads {self.read / 1e9:.1f} GB/s; {peaks} GOP/s"

    def or_better(self, other: "Roofline") -> "Roofline":
        """Return the higher of the two measurements for each limit."""
        return Roofline(max(self.read, other.read), {key: max(self.peaks[key], other.peaks[key]) for key in self.peaks})


@kernel
def read_memory(item: WorkItem, data: Bytes, distance: Int, *, streams: int, locality: int) -> None:
    """Read `ITEM_BYTES` as `streams` interleaved sequential streams, prefetching `distance` bytes ahead."""
    total = Variable(constant(I32, 0, 16))
    start = data + item.number * ITEM_BYTES
    for offset in loop(0, ITEM_BYTES // streams, 128):
        for stream in range(0, ITEM_BYTES, ITEM_BYTES // streams):
            (start + offset + stream + distance).prefetch(128, locality)
            first, second = (start + offset + stream).view(I32).load(0, 32).split(16)
            total.value += first + second
    item.scratch(I32, 16).store(0, total.value)


@kernel
def multiply_from_registers(item: WorkItem, data: Bytes, *, arithmetic: str) -> None:
    """Run `STEPS` multiply-accumulate steps on a register tile of `CHAINS` accumulators, with operands in L1."""
    on_words = {"int8": ISA.multiply_byte_matrices, "int16": ISA.dot_shorts, "fp16": ISA.add_half_products}
    uses_byte_sums = arithmetic == "int8" and not ISA.has_byte_matrices
    words = data.view(I32 if arithmetic in on_words else F32)
    totals = [Variable(words.load(chain * LANES, LANES)) for chain in range(CHAINS)]
    rows = [totals[chain : chain + CHAINS // 6] for chain in range(0, CHAINS, CHAINS // 6)]
    for _ in loop(0, STEPS // INNER_STEPS):
        dots = [[ISA.byte_sums(total.value, 15) for total in row] for row in rows] if uses_byte_sums else []
        for step in range(INNER_STEPS) if dots else loop(0, INNER_STEPS):
            columns = [words.load((step + column) * LANES, LANES) for column in range(CHAINS // 6)]
            for row in range(6):
                splat = words[step + row].splat(LANES)
                for number, (total, column) in enumerate(zip(rows[row], columns, strict=True)):
                    if dots:
                        dots[row][number].add(column, splat)
                    elif arithmetic in on_words:
                        total.value = on_words[arithmetic](total.value, column, splat)
                    else:
                        Operands[arithmetic.upper()].accumulate([[total]], [splat], [column])
                keep_order()
        for total, dot in zip(totals, (dot for row in dots for dot in row), strict=False):
            total.value = dot.total()
    for total in totals:
        item.scratch(F32, LANES).store(0, total.value)


def _best_seconds(program: Program, runs: int) -> float:
    program.compile()
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        program.run()
        times.append(time.perf_counter() - began)
    return min(times)


def measure_roofline(threads: int) -> Roofline:
    """Measure the roofline with this many threads.

    Each figure is the best of several runs, because other load on the machine can only slow a run down.
    """
    data = aligned_bytes(READ_BYTES)
    zeros = aligned_bytes(4096, zeroed=True)
    items = 16 * threads
    data[:] = 1
    seconds = []
    for streams, distance, locality in ((1, 2048, 3), (1, 8192, 2), (2, 2048, 3), (2, 8192, 2), (4, 1024, 3)):
        program = Program(Compute(threads))
        program.add(read_memory(streams=streams, locality=locality), READ_BYTES // ITEM_BYTES, data, distance)
        seconds.append(_best_seconds(program, 4))
    peaks = {}
    for arithmetic, values in VALUES_IN_A_WORD.items():
        program = Program(Compute(threads))
        program.add(multiply_from_registers(arithmetic=arithmetic), items, zeros)
        peaks[arithmetic] = 2 * values * LANES * CHAINS * STEPS * items / _best_seconds(program, 12)
    return Roofline(READ_BYTES / min(seconds), peaks)
