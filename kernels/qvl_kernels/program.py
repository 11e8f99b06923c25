"""A program: kernel calls that are recorded once, then run natively, as often as wanted.

Operations take and return NumPy arrays, but only note their addresses: the values appear when the program runs.
Running one again, with new values in its input arrays, costs no Python for each operation.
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
from qvl_kernels.pool import aligned_bytes, shared_pool

STEP_COST = 2e10  # operations between two returns to Python: 20 ms to a second, by CPU


@dataclass(frozen=True)
class Compute:
    """How programs run. With `exact`, everything is f32 and no result depends on what else is in the batch."""

    threads: int = 1
    exact: bool = False


@dataclass
class Profile:
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by kernel
    operations: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by arithmetic


_profile: ContextVar[Profile | None] = ContextVar("profile", default=None)


@contextmanager
def profiling() -> Iterator[Profile]:
    """Within this, programs run one job at a time, and each is timed."""
    token = _profile.set(profile := Profile())
    try:
        yield profile
    finally:
        _profile.reset(token)


Observer: TypeAlias = Callable[[str, np.ndarray], None]
_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


@contextmanager
def watching(observer: Observer) -> Iterator[None]:
    """Within this, programs pause to give the observer each array that they `show`. It must copy what it keeps."""
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


class _Job(NamedTuple):
    kernel: Variant
    first_word: int
    pieces: range
    cost: float
    arithmetic: str


class _Loan:
    """Lends a block to arrays. When the last of them is dropped, later operations may reuse it."""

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
    def __init__(self, compute: Compute) -> None:
        self.compute = compute
        self._jobs: list[_Job] = []
        self._words: list[int] = []
        self._kept: list[object] = []  # all memory that the words point into
        self._free: list[np.ndarray] = []
        self._shown: defaultdict[int, list[tuple[str, SimpleNamespace]]] = defaultdict(list)  # after this many jobs

    def bytes(self, size: int) -> np.ndarray:
        """Scratch for operations to write. Python must not fill it: an earlier operation may use the same memory."""
        fitting = [position for position, block in enumerate(self._free) if len(block) >= size]
        if fitting:
            block = self._free.pop(min(fitting, key=lambda position: len(self._free[position])))
        else:
            block = aligned_bytes(size)
            self._kept.append(block)
        return np.asarray(_Loan(block, self._free))[:size]

    def rows(self, height: int, width: int) -> np.ndarray:
        """Float32 scratch."""
        return _spaced_rows(self.bytes, height, width)

    def input(self, height: int, width: int) -> np.ndarray:
        """Float32 rows for Python to fill before each run."""
        return _spaced_rows(aligned_bytes, height, width)

    def keep(self, owner: object) -> None:
        """Keep alive something whose memory the kernels reach through a table."""
        self._kept.append(owner)

    def show(self, name: str, rows: np.ndarray) -> None:
        """Offer what these rows hold at this point to whoever is `watching`."""
        if not _is_lent(rows):
            self.keep(rows)
        self._shown[len(self._jobs)].append((name, SimpleNamespace(__array_interface__=rows.__array_interface__)))

    def add(self, kernel: Variant, pieces: int, *arguments: Any, cost: float = 0, arithmetic: str = "f32") -> None:
        """Call `kernel` for each piece, in any order and on any thread. `cost` is their operations, roughly."""
        arrays: list[np.ndarray] = []
        start = len(self._words)
        self._words += kernel.pack(arguments, arrays)
        self._kept += [array for array in arrays if not _is_lent(array)]
        parts = max(1, min(int(cost / self._step_cost), pieces // (8 * self.compute.threads)))
        for part in range(parts if pieces else 0):
            share = range(pieces * part // parts, pieces * (part + 1) // parts)
            self._jobs.append(_Job(kernel, start, share, cost / parts, arithmetic))

    @property
    def _step_cost(self) -> float:
        return STEP_COST * self.compute.threads

    @cached_property
    def _table(self) -> np.ndarray:
        words = np.array(self._words, np.int64)
        self._kept.append(words)
        base = words.ctypes.data
        rows = [
            (job.kernel.address, base + 8 * job.first_word, job.pieces.start, job.pieces.stop) for job in self._jobs
        ]
        return np.array(rows, np.int64)

    @cached_property
    def _steps(self) -> list[np.ndarray]:
        spent = np.cumsum([job.cost for job in self._jobs]) // self._step_cost
        return np.split(self._table, np.flatnonzero(np.diff(spent)) + 1)

    def compile(self) -> None:
        """Get every kernel ready. Nothing may be added afterwards."""
        shared_pool(self.compute.threads)
        _ = self._steps

    def steps(self) -> Iterator[float]:
        """Run, pausing often to yield the share that is done. Between steps a caller may stop, or do other work."""
        profile = _profile.get()
        observer = _observer.get()

        def show(jobs_done: int) -> None:
            for name, rows in self._shown.get(jobs_done, ()) if observer else ():
                observer(name, np.asarray(rows))  # type: ignore[misc]

        steps = list(self._table[:, None]) if profile or observer else self._steps
        show(0)
        for number, jobs in enumerate(steps):
            start = time.perf_counter()
            shared_pool(self.compute.threads).run(jobs)  # asked for each time: the process may have forked
            if profile:
                job = self._jobs[number]
                profile.seconds[job.kernel.name] += time.perf_counter() - start
                profile.operations[job.arithmetic] += job.cost
            show(number + 1)
            yield (number + 1) / len(steps)

    def run(self) -> None:
        for _ in self.steps():
            pass


def _spaced_rows(allocate: Callable[[int], np.ndarray], height: int, width: int) -> np.ndarray:
    """Rows lie an odd number of cache lines apart, so that a column spreads over the cache's sets."""
    stride = (ceil_div(width, 16) | 1) * 16
    return allocate(4 * height * stride).view(np.float32).reshape(height, stride)[:, :width]


def _is_lent(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, _Loan)
