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

import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise, starmap
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from qvl_kernels.kernel import Variant
from qvl_kernels.native import prepare_all
from qvl_kernels.pool import JOB_WORDS, aligned_bytes, shared_pool

STEP_COST = 2e10  # operations per thread between two returns to Python: 20 ms to a second, depending on the CPU
_ONCE = np.ones(1, np.int64)


@dataclass(frozen=True)
class Compute:
    """The settings with which programs run.

    With `exact`, all arithmetic is f32 and results are batch-invariant: none depends on what else is in the batch.
    With `coarse`, GEMM rounds weights of any type to int8, and so does a tower's attention. The errors of that are in
    docs/architecture.md. With `stepwise`, a matmul rounds each of any number of tokens as it would round one alone.
    """

    threads: int = 1
    exact: bool = False
    coarse: bool = False
    stepwise: bool = False
    more_threads: int = 0  # for efficiency cores, which help only where jobs are long enough to steal from
    shows_inputs: bool = False  # whether each matmul shows its inputs to an observer: see `linear.INPUTS`

    def for_many_tokens(self) -> "Compute":
        """Return the settings for prefill and for towers."""
        return replace(self, threads=self.threads + self.more_threads, more_threads=0)


@dataclass
class Profile:
    """The time and the operation counts that `profiling` collects."""

    seconds: defaultdict[str, float] = field(
        default_factory=lambda: defaultdict(float)
    )  # by the names of a job's kernels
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


Observer: TypeAlias = Callable[..., None]
_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


@contextmanager
def watching(observer: Observer) -> Iterator[None]:
    """Call `observer` with the arguments of each `show`, when a program that runs inside this context gets there.

    The program pauses for the call. The observer must copy what it keeps, because the memory is reused.
    """
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


class Call(NamedTuple):
    """A kernel variant with its arguments, which is called once for each of `items` work items."""

    kernel: Variant
    items: int
    arguments: tuple[Any, ...]
    cost: float = 0  # an estimate of its arithmetic operations
    arithmetic: str = "f32"  # their number type, for profiles


class _Job(NamedTuple):
    """What the pool runs between two barriers."""

    calls: range  # in `Program._calls`
    items: range
    times: np.ndarray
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
        # Each call's kernel, where its argument block starts in `_words`, and its range of the job's work items.
        self._calls: list[tuple[Variant, int, int, int]] = []
        self._words: list[int] = []
        self._kept: list[object] = []  # keeps alive all memory that the argument blocks point into
        self._free: list[np.ndarray] = []  # scratch blocks that no array uses any more
        # The arguments of `show`, keyed by the number of jobs that run before them.
        self._shown: defaultdict[int, list[tuple[str, SimpleNamespace, tuple[Any, ...]]]] = defaultdict(list)

    def bytes(self, size: int) -> np.ndarray:
        """Allocate scratch bytes for operations to write.

        Python must not fill them: an earlier operation may use the same memory, and would overwrite them.
        """
        fitting = [position for position, block in enumerate(self._free) if len(block) >= size]
        if fitting:
            block = self._free.pop(min(fitting, key=lambda position: len(self._free[position])))
        else:
            self._kept.append(block := aligned_bytes(size))
        return np.asarray(_Loan(block, self._free))[:size]

    def rows(self, height: int, width: int) -> np.ndarray:
        """Allocate float32 scratch of shape [height, width], under the same rule as `bytes`."""
        return _spaced_rows(self.bytes, height, width)

    def input(self, height: int, width: int) -> np.ndarray:
        """Allocate float32 [height, width] for Python to fill before each run. It is never reused as scratch."""
        return _spaced_rows(aligned_bytes, height, width)

    def keep(self, owner: object) -> None:
        """Keep `owner` alive as long as the program, for memory that kernels reach through a table of addresses."""
        self._kept.append(owner)

    def show(self, name: str, rows: np.ndarray, *details: Any) -> None:
        """Name what `rows` holds at this point of the program, so that an observer set by `watching` receives it."""
        if not _is_lent(rows):
            self.keep(rows)
        unowned = SimpleNamespace(__array_interface__=rows.__array_interface__)
        self._shown[len(self._jobs)].append((name, unowned, details))

    def add(
        self,
        kernel: Variant,
        items: int,
        *arguments: Any,
        cost: float = 0,
        arithmetic: str = "f32",
        times: np.ndarray = _ONCE,
    ) -> None:
        """Record a job that calls `kernel` for each of `items` work items, in any order and on any thread.

        `times` holds one int64, which multiplies the number of items, and may change from run to run.
        """
        self.add_fused([[Call(kernel, items, arguments, cost, arithmetic)]], times)

    def add_fused(self, chains: Sequence[Sequence[Call]], times: np.ndarray = _ONCE) -> None:
        """Record several calls as one job, which spares the threads the barriers between them.

        The chains must not depend on each other. The calls of one chain have equally many work items, and each item may
        depend on the same item of the calls before it. A costly job is split, so that `steps` can pause within it.
        """
        first_call = len(self._calls)
        arrays: list[np.ndarray] = []
        items = 0
        for chain in chains:
            end = sys.maxsize if chain is chains[-1] else items + chain[0].items
            for call in chain:
                assert call.items == chain[0].items and (times is _ONCE or len(chains) == 1)
                self._calls.append((call.kernel, len(self._words), items, end))
                self._words += call.kernel.pack(call.arguments, arrays)
            items += chain[0].items
        self._kept += [array for array in arrays if not _is_lent(array)]
        cost = sum(call.cost for chain in chains for call in chain)
        calls = range(first_call, len(self._calls))
        parts = max(1, min(int(cost / self._step_cost), items // (8 * self.compute.threads)))
        for part in range(parts if items else 0):
            part_items = range(items * part // parts, items * (part + 1) // parts)
            self._jobs.append(_Job(calls, part_items, times, cost / parts, chains[0][0].arithmetic))

    @property
    def _step_cost(self) -> float:
        return STEP_COST * self.compute.threads

    @cached_property
    def _table(self) -> int:
        """The address of the jobs, as the pool takes them. Building that table compiles the kernels."""

        def stored(words: Sequence[Any]) -> int:
            self._kept.append(array := np.array(words, np.int64))
            return array.ctypes.data

        prepare_all(call[0] for call in self._calls)
        words = stored(self._words)
        calls = stored([(kernel.address, words + 8 * start, *items) for kernel, start, *items in self._calls])
        jobs = [
            (calls + 32 * own.start, calls + 32 * own.stop, items.start, items.stop, times.ctypes.data)
            for own, items, times, *_ in self._jobs
        ]
        return stored(jobs)

    @cached_property
    def _steps(self) -> list[range]:
        """The jobs' numbers, in steps that each cost about `_step_cost`."""
        spent = np.cumsum([job.cost for job in self._jobs]) // self._step_cost
        return [*starmap(range, pairwise([0, *(np.flatnonzero(np.diff(spent)) + 1).tolist(), len(self._jobs)]))]

    def compile(self) -> None:
        """Compile or load every kernel, and start the thread pool. No job may be added afterwards."""
        shared_pool(self.compute.threads)
        _ = self._table

    def steps(self) -> Iterator[float]:
        """Run the program in short steps, yielding the fraction that is done after each.

        Between steps the caller may stop, or do other work.
        """
        profile = _profile.get()
        observer = _observer.get()

        def show(jobs_done: int) -> None:
            for name, rows, details in self._shown.get(jobs_done, ()) if observer else ():
                observer(name, np.asarray(rows), *details)  # type: ignore[misc]

        table = self._table
        steps = [range(job, job + 1) for job in range(len(self._jobs))] if profile or observer else self._steps
        show(0)
        for number, jobs in enumerate(steps):
            start = time.perf_counter()
            # The pool is looked up each time, as the process may have forked.
            shared_pool(self.compute.threads).run(table + 8 * JOB_WORDS * jobs.start, len(jobs))
            if profile:
                seconds = time.perf_counter() - start
                job = self._jobs[number]
                profile.seconds[" + ".join(dict.fromkeys(self._calls[call][0].name for call in job.calls))] += seconds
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
