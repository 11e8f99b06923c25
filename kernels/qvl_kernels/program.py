"""Programs: lists of kernel calls that are recorded once, then run natively any number of times, like a CUDA graph.

    program = Program(Compute(threads=4))
    x = program.input(tokens, width)
    y = normalize(program, x, weight, None, 1e-6)  # records a job; y holds no values yet
    x[:] = embeddings
    program.run()  # now y holds the result

An operation such as `normalize` is a Python function that calls `Program.add` to record a job: a kernel variant (see
`kernel.py`), its arguments, and a number of work items. Jobs run one after another, and the work items of each run in
parallel on the thread pool (see `pool.py`).

Operations take and return NumPy arrays, but record only their addresses: the values appear when the program runs.
Running it again, with new values in its input arrays, costs no Python for each operation.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from qvl_kernels.kernel import Variant
from qvl_kernels.native import prepare_all
from qvl_kernels.pool import aligned_bytes, shared_pool

STEP_COST = 2e10  # operations per thread between two returns to Python: 20 ms to a second, depending on the CPU


@dataclass(frozen=True)
class Compute:
    """The settings with which programs run.

    With `exact`, all arithmetic is f32 and results are batch-invariant: none depends on what else is in the batch.
    With `coarse`, GEMM rounds weights of any type to int8, and so does a tower's attention. The errors of that are in
    docs/architecture.md.
    """

    threads: int = 1
    exact: bool = False
    coarse: bool = False


@dataclass
class Profile:
    """The time and the operation counts that `profiling` collects."""

    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by kernel variant name
    operations: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by number type


_profile: ContextVar[Profile | None] = ContextVar("profile", default=None)


@contextmanager
def profiling() -> Iterator[Profile]:
    """Profile the programs that run inside this context. They run one job at a time, so that each can be timed."""
    token = _profile.set(profile := Profile())
    try:
        yield profile
    finally:
        _profile.reset(token)


Observer: TypeAlias = Callable[[str, np.ndarray], None]
_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


@contextmanager
def watching(observer: Observer) -> Iterator[None]:
    """Call `observer(name, array)` for each array that a program run inside this context marked with `show`.

    The program pauses for the call. The observer must copy what it keeps, because the memory is reused.
    """
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


class _Job(NamedTuple):
    """A kernel variant with its arguments, and the range of work items for which to call it."""

    kernel: Variant
    first_word: int  # where its argument block starts in `Program._words`
    items: range
    cost: float
    arithmetic: str


class _Loan:
    """The base object of arrays that borrow a scratch block.

    When the last of them is dropped, the block returns to the free list, and operations recorded later may reuse it.
    """

    def __init__(self, block: np.ndarray, free: list[np.ndarray]) -> None:
        self.block = block
        self.free = free
        self.__array_interface__ = block.__array_interface__

    def __del__(self) -> None:
        self.free.append(self.block)


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


class Program:
    """A recorded list of jobs, and the memory that they use."""

    def __init__(self, compute: Compute) -> None:
        self.compute = compute
        self._jobs: list[_Job] = []
        self._words: list[int] = []  # the argument blocks of all jobs
        self._kept: list[object] = []  # keeps alive all memory that the argument blocks point into
        self._free: list[np.ndarray] = []  # scratch blocks that no array uses any more
        # The arrays given to `show`, keyed by the number of jobs that run before them.
        self._shown: defaultdict[int, list[tuple[str, SimpleNamespace]]] = defaultdict(list)

    def bytes(self, size: int) -> np.ndarray:
        """Allocate scratch bytes for operations to write.

        Python must not fill them: an earlier operation may use the same memory, and would overwrite them.
        """
        fitting = [position for position, block in enumerate(self._free) if len(block) >= size]
        if not fitting:
            return self._lend_new(size)
        block = self._free.pop(min(fitting, key=lambda position: len(self._free[position])))
        return np.asarray(_Loan(block, self._free))[:size]

    def rows(self, height: int, width: int) -> np.ndarray:
        """Allocate float32 scratch of shape [height, width], under the same rule as `bytes`."""
        return _spaced_rows(self.bytes, height, width)

    def input(self, height: int, width: int, once: bool = False) -> np.ndarray:
        """Allocate float32 [height, width] for Python to fill before each run.

        Its memory is never reused as scratch, unless the program will run only `once`.
        """
        return _spaced_rows(self._lend_new if once else aligned_bytes, height, width)

    def _lend_new(self, size: int) -> np.ndarray:
        self._kept.append(block := aligned_bytes(size))
        return np.asarray(_Loan(block, self._free))

    def keep(self, owner: object) -> None:
        """Keep `owner` alive as long as the program, for memory that kernels reach through a table of addresses."""
        self._kept.append(owner)

    def show(self, name: str, rows: np.ndarray) -> None:
        """Name what `rows` holds at this point of the program, so that an observer set by `watching` receives it."""
        if not _is_lent(rows):
            self.keep(rows)
        self._shown[len(self._jobs)].append((name, SimpleNamespace(__array_interface__=rows.__array_interface__)))

    def add(self, kernel: Variant, items: int, *arguments: Any, cost: float = 0, arithmetic: str = "f32") -> None:
        """Record a job that calls `kernel` for each of `items` work items, in any order and on any thread.

        `cost` estimates the job's arithmetic operations, and `arithmetic` names their number type for profiles. A
        costly job is split into several, so that `steps` can pause between them.
        """
        arrays: list[np.ndarray] = []
        start = len(self._words)
        self._words += kernel.pack(arguments, arrays)
        self._kept += [array for array in arrays if not _is_lent(array)]
        parts = max(1, min(int(cost / self._step_cost), items // (8 * self.compute.threads)))
        for part in range(parts if items else 0):
            part_items = range(items * part // parts, items * (part + 1) // parts)
            self._jobs.append(_Job(kernel, start, part_items, cost / parts, arithmetic))

    @property
    def _step_cost(self) -> float:
        return STEP_COST * self.compute.threads

    @cached_property
    def _table(self) -> np.ndarray:
        """The jobs as the int64 [jobs, 4] table that `Pool.run` takes. Building it compiles the kernels."""
        words = np.array(self._words, np.int64)
        self._kept.append(words)
        base = words.ctypes.data
        prepare_all(job.kernel for job in self._jobs)
        rows = [(job.kernel.address, base + 8 * job.first_word, job.items.start, job.items.stop) for job in self._jobs]
        return np.array(rows, np.int64)

    @cached_property
    def _steps(self) -> list[np.ndarray]:
        """The job table, split into steps that each cost about `_step_cost`."""
        spent = np.cumsum([job.cost for job in self._jobs]) // self._step_cost
        return np.split(self._table, np.flatnonzero(np.diff(spent)) + 1)

    def compile(self) -> None:
        """Compile or load every kernel, and start the thread pool. No job may be added afterwards."""
        shared_pool(self.compute.threads)
        _ = self._steps

    def steps(self) -> Iterator[float]:
        """Run the program in short steps, yielding the fraction that is done after each.

        Between steps the caller may stop, or do other work.
        """
        profile = _profile.get()
        observer = _observer.get()

        def show(jobs_done: int) -> None:
            for name, rows in self._shown.get(jobs_done, ()) if observer else ():
                observer(name, np.asarray(rows))  # type: ignore[misc]

        steps = list(self._table[:, None]) if profile or observer else self._steps
        show(0)
        for number, jobs in enumerate(steps):
            start = time.perf_counter()
            shared_pool(self.compute.threads).run(jobs)  # looked up each time, as the process may have forked
            if profile:
                job = self._jobs[number]
                profile.seconds[job.kernel.name] += time.perf_counter() - start
                profile.operations[job.arithmetic] += job.cost
            show(number + 1)
            yield (number + 1) / len(steps)

    def run(self) -> None:
        """Run the program to its end."""
        for _ in self.steps():
            pass


def _spaced_rows(allocate: Callable[[int], np.ndarray], height: int, width: int) -> np.ndarray:
    """Allocate float32 rows an odd number of cache lines apart, so that a column spreads over the cache's sets."""
    stride = (ceil_div(width, 16) | 1) * 16
    return allocate(4 * height * stride).view(np.float32).reshape(height, stride)[:, :width]


def _is_lent(array: Any) -> bool:
    """Return whether the array is a view of a program's reusable scratch memory."""
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, _Loan)
