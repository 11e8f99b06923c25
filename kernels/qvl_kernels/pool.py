"""The work-stealing thread pool that runs jobs. A job is one kernel, called for a range of work items.

Workers are Python threads inside a native loop. When idle they spin briefly, then sleep. Each thread gets a contiguous
range of a job's work items, so its reads stay sequential, and steals from the far end of the others' ranges when its
own is done. The calling thread works too, so a job finishes even if no worker ever wakes.
"""

import atexit
import ctypes
import os
import platform
import sys
import threading
from queue import SimpleQueue
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from qvl_kernels.kernel import SCRATCH_BYTES
from qvl_kernels.native import NumbaFunction, prepare_all
from qvl_kernels.vector import I32, I64, call, constant, emitting_into

# A job is four int64 words: the addresses of its kernel and argument block, and its range of work items.
FUNCTION, ARGUMENTS, FIRST_ITEM, END_ITEM = range(4)
# Indexes into the shared state, an int64 array. Words that different threads write lie 128 bytes apart, to avoid false
# sharing.
PADDING_WORDS = 16  # words in 128 bytes
THREADS, SCRATCH, YIELD_FUNCTION, RUNNING, CLOSED = range(5)
JOB_FUNCTION, JOB_ARGUMENTS, JOBS_STARTED = range(PADDING_WORDS, PADDING_WORDS + 3)
UNFINISHED = 2 * PADDING_WORDS  # how many work items of the current job are not yet reported as done
RANGES = (
    3 * PADDING_WORDS
)  # a word for each thread: its next work item in the low 32 bits, its range's end in the high 32

SPINS = 2_000  # polls that only spin, about 40 us in all; each later poll yields the CPU
IDLE_POLLS = 8_000  # polls before a worker sleeps: a few ms on an idle core, to span the Python between two tokens

Words = Any  # a pointer to int64
_WORDS = types.CPointer(types.int64)


@intrinsic
def _load(_: Any, words: Any, at: Any) -> Any:
    """Load words[at] atomically, with acquire ordering."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(builder.gep(values[0], [values[1]]), "acquire", 8)

    return types.int64(_WORDS, types.int64), emit


@intrinsic
def _store(_: Any, words: Any, at: Any, value: Any) -> Any:
    """Store to words[at] atomically, with release ordering."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store_atomic(values[2], builder.gep(values[0], [values[1]]), "release", 8)

    return types.void(_WORDS, types.int64, types.int64), emit


@intrinsic
def _subtract(_: Any, words: Any, at: Any, amount: Any) -> Any:
    """Subtract from words[at] atomically."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.atomic_rmw("sub", builder.gep(values[0], [values[1]]), values[2], "acq_rel")

    return types.void(_WORDS, types.int64, types.int64), emit


@intrinsic
def _compare_and_swap(_: Any, words: Any, at: Any, old: Any, new: Any) -> Any:
    """Set words[at] to `new` atomically if it equals `old`, and return whether it did."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        outcome = builder.cmpxchg(builder.gep(values[0], [values[1]]), values[2], values[3], "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(_WORDS, types.int64, types.int64, types.int64), emit


@intrinsic
def _call(_: Any, function: Any, arguments: Any) -> Any:
    """Call the native function at this address with a tuple of int64 arguments."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        words = cgutils.unpack_tuple(builder, values[1])
        builder.call(
            builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [I64] * len(words)).as_pointer()), words
        )

    return types.void(types.int64, arguments), emit


@intrinsic
def _pause(_: Any) -> Any:
    """Emit the CPU's spin-wait hint."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        with emitting_into(builder):
            if platform.machine().lower() in ("x86_64", "amd64"):
                call("llvm.x86.sse2.pause", ir.VoidType())
            elif platform.machine().lower() in ("aarch64", "arm64"):
                call("llvm.aarch64.isb", ir.VoidType(), constant(I32, 15))

    return types.void(), emit


@njit(inline="always")
def _wait(state: Words, polls: int) -> None:
    """Wait between two polls: spin for the first `SPINS` polls, and yield the CPU after that."""
    if polls < SPINS:
        _pause()
    else:
        _call(state[YIELD_FUNCTION], ())


@njit(inline="always")
def _run_items(state: Words, thread: int) -> None:
    """Run the current job's work items until none is unclaimed: this thread's range first, then the others'."""
    done = 0
    for victim_offset in range(state[THREADS]):
        at = RANGES + (thread + victim_offset) % state[THREADS] * PADDING_WORDS
        while True:
            bounds = _load(state, at)
            first, end = bounds & 0xFFFFFFFF, bounds >> 32
            if first >= end:
                break
            if victim_offset == 0:  # its own range: take from the front
                item = first
                new_bounds = bounds + 1
            else:  # another thread's range: steal from the back
                item = end - 1
                new_bounds = bounds - (1 << 32)
            # The job cannot change until this item is reported done.
            if _compare_and_swap(state, at, bounds, new_bounds):
                _call(state[JOB_FUNCTION], (state[JOB_ARGUMENTS], item, state[SCRATCH] + thread * SCRATCH_BYTES))
                done += 1
    if done:
        _subtract(state, UNFINISHED, done)


def _work(state: Words, thread: int) -> None:
    """Run a worker's loop, helping with each new job. Return after a long enough idle time, or if the pool closes."""
    seen = -1
    polls = 0
    while (polls < IDLE_POLLS or _load(state, RUNNING)) and not _load(state, CLOSED):
        started = _load(state, JOBS_STARTED)
        if started != seen:
            _run_items(state, thread)
            seen = started
            polls = 0
        _wait(state, polls)
        polls += 1


def _dispatch_jobs(state: Words, jobs: Words, count: int) -> None:
    """Run `count` jobs in order on the calling thread: share each among the threads, help, and wait for it."""
    threads = state[THREADS]
    for job in range(0, 4 * count, 4):
        first = jobs[job + FIRST_ITEM]
        items = jobs[job + END_ITEM] - jobs[job + FIRST_ITEM]
        if items == 1:
            _call(jobs[job + FUNCTION], (jobs[job + ARGUMENTS], first, state[SCRATCH]))
            continue
        state[JOB_FUNCTION] = jobs[job + FUNCTION]
        state[JOB_ARGUMENTS] = jobs[job + ARGUMENTS]
        state[UNFINISHED] = items
        for thread in range(threads):
            start, end = first + items * thread // threads, first + items * (thread + 1) // threads
            _store(state, RANGES + thread * PADDING_WORDS, end << 32 | start)
        _store(state, JOBS_STARTED, state[JOBS_STARTED] + 1)
        _run_items(state, 0)
        polls = 0
        while _load(state, UNFINISHED):
            _wait(state, polls)
            polls += 1


_FILES = ("pool.py", "kernel.py", "vector.py")
_LEAD = NumbaFunction("pool-lead", _dispatch_jobs, types.void(_WORDS, _WORDS, types.int64), _FILES)
_WORK = NumbaFunction("pool-work", _work, types.void(_WORDS, types.int64), _FILES)


def _yield_address() -> int:
    """Return the address of the operating system's function that yields the CPU."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    elif sys.platform == "darwin" and hasattr(ctypes.CDLL(None), "swtch"):
        # On macOS `sched_yield` also drops the thread to the lowest priority, so that any other program keeps it off
        # its core for a time slice. This Mach call only yields.
        function = ctypes.CDLL(None).swtch
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def aligned_bytes(size: int, zeroed: bool = False) -> np.ndarray:
    """Allocate a uint8 array that starts on a 64-byte cache line."""
    raw = (np.zeros if zeroed else np.empty)(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size]


def _sleep(wakeup: SimpleQueue[None]) -> None:
    """Block until the worker is woken. This is a function of its own so that a stack trace shows a sleeping worker."""
    wakeup.get()


class Pool:
    """A pool of `threads` threads, of which one is the caller of `run` and the rest are workers."""

    def __init__(self, threads: int) -> None:
        prepare_all([_LEAD, _WORK])
        self._scratch = aligned_bytes(threads * SCRATCH_BYTES)
        self._state = aligned_bytes(8 * (RANGES + threads * PADDING_WORDS), zeroed=True).view(np.int64)
        self._state[[THREADS, SCRATCH, YIELD_FUNCTION]] = threads, self._scratch.ctypes.data, _yield_address()
        self._lock = threading.Lock()
        # Queues wake the workers. Setting a `threading.Event` runs Python code, which Ctrl-C can interrupt.
        self._wakeups: list[SimpleQueue[None]] = [SimpleQueue() for _ in range(1, threads)]
        self._workers = [
            threading.Thread(target=self._serve, args=(thread, wakeup), name=f"qvl-{thread}", daemon=True)
            for thread, wakeup in enumerate(self._wakeups, 1)
        ]
        for worker in self._workers:
            worker.start()

    def _serve(self, thread: int, wakeup: SimpleQueue[None]) -> None:
        while not self._state[CLOSED]:
            _sleep(wakeup)
            _WORK.call(self._state.ctypes.data, thread)

    def run(self, jobs: np.ndarray) -> None:
        """Run the jobs of an int64 [jobs, 4] table in order, and return when all are done. Callers are serialized."""
        with self._lock:
            try:
                self._state[RUNNING] = 1
                for wakeup in self._wakeups:
                    if wakeup.empty():
                        wakeup.put(None)
                _LEAD.call(self._state.ctypes.data, jobs.ctypes.data, len(jobs))
            finally:
                self._state[RUNNING] = 0

    def close(self) -> None:
        """Stop and join the workers, which must leave the compiled code before the interpreter frees it."""
        with self._lock:
            self._state[CLOSED] = 1
            for wakeup, worker in zip(self._wakeups, self._workers, strict=True):
                wakeup.put(None)
                worker.join()


_pools: dict[int, Pool] = {}


def shared_pool(threads: int) -> Pool:
    """Return the process's one pool with this number of threads, starting it on first use."""
    if threads not in _pools:
        new = Pool(threads)
        if _pools.setdefault(threads, new) is not new:
            new.close()  # another thread created the pool first
    return _pools[threads]


@atexit.register
def close_pools() -> None:
    """End the workers of every pool. The next job starts a new one."""
    while _pools:
        _pools.popitem()[1].close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)  # a forked child has none of its parent's threads
