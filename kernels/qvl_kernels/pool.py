"""The threads that run jobs. Workers are Python threads inside a native loop; they spin briefly, then sleep.

Each thread is dealt a contiguous range of a job's pieces, so its reads stay sequential, and takes from the far end of
the others' ranges when its own is done. The caller works too, so a job ends even if no worker ever wakes.
"""

import atexit
import ctypes
import functools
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

from qvl_kernels.cache import compile_function
from qvl_kernels.kernel import SCRATCH_BYTES
from qvl_kernels.vector import I32, I64, call, constant, emitting_into

# A job is four words.
FUNCTION, ARGUMENTS, FIRST_PIECE, END_PIECE = range(4)
# The shared state. Words that different threads write lie 128 bytes apart.
LINE = 16
THREADS, SCRATCH, YIELD, RUNNING, CLOSED = range(5)
JOB_FUNCTION, JOB_ARGUMENTS, JOBS_DEALT = range(LINE, LINE + 3)
UNFINISHED = 2 * LINE
RANGES = 3 * LINE  # one for each thread: its next piece in the low half, its end in the high half

SPINS = 2_000  # about 40 us of waiting, after which each look yields the CPU
LINGER = 8_000  # a few ms on an idle core: enough to bridge the Python between two tokens

Words = Any  # a pointer to int64
_WORDS = types.CPointer(types.int64)


@intrinsic
def _load(_: Any, words: Any, at: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load_atomic(builder.gep(values[0], [values[1]]), "acquire", 8)

    return types.int64(_WORDS, types.int64), emit


@intrinsic
def _store(_: Any, words: Any, at: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store_atomic(values[2], builder.gep(values[0], [values[1]]), "release", 8)

    return types.void(_WORDS, types.int64, types.int64), emit


@intrinsic
def _subtract(_: Any, words: Any, at: Any, amount: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.atomic_rmw("sub", builder.gep(values[0], [values[1]]), values[2], "acq_rel")

    return types.void(_WORDS, types.int64, types.int64), emit


@intrinsic
def _replace(_: Any, words: Any, at: Any, old: Any, new: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        outcome = builder.cmpxchg(builder.gep(values[0], [values[1]]), values[2], values[3], "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(_WORDS, types.int64, types.int64, types.int64), emit


@intrinsic
def _call(_: Any, function: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        words = cgutils.unpack_tuple(builder, values[1])
        builder.call(
            builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [I64] * len(words)).as_pointer()), words
        )

    return types.void(types.int64, arguments), emit


@intrinsic
def _pause(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        with emitting_into(builder):
            if platform.machine().lower() in ("x86_64", "amd64"):
                call("llvm.x86.sse2.pause", ir.VoidType())
            elif platform.machine().lower() in ("aarch64", "arm64"):
                call("llvm.aarch64.isb", ir.VoidType(), constant(I32, 15))

    return types.void(), emit


@njit(inline="always")
def _wait(state: Words, looks: int) -> None:
    if looks < SPINS:
        _pause()
    else:
        _call(state[YIELD], ())


@njit(inline="always")
def _take_pieces(state: Words, thread: int) -> None:
    done = 0
    for distance in range(state[THREADS]):
        at = RANGES + (thread + distance) % state[THREADS] * LINE
        while True:
            dealt = _load(state, at)
            first, end = dealt & 0xFFFFFFFF, dealt >> 32
            if first >= end:
                break
            piece, rest = (first, dealt + 1) if distance == 0 else (end - 1, dealt - (1 << 32))
            if _replace(state, at, dealt, rest):  # the job cannot change until this piece is reported
                _call(state[JOB_FUNCTION], (state[JOB_ARGUMENTS], piece, state[SCRATCH] + thread * SCRATCH_BYTES))
                done += 1
    if done:
        _subtract(state, UNFINISHED, done)


def _work(state: Words, thread: int) -> None:
    seen = -1
    looks = 0
    while (looks < LINGER or _load(state, RUNNING)) and not _load(state, CLOSED):
        dealt = _load(state, JOBS_DEALT)
        if dealt != seen:
            _take_pieces(state, thread)
            seen = dealt
            looks = 0
        _wait(state, looks)
        looks += 1


def _lead(state: Words, jobs: Words, count: int) -> None:
    threads = state[THREADS]
    for job in range(0, 4 * count, 4):
        first = jobs[job + FIRST_PIECE]
        pieces = jobs[job + END_PIECE] - jobs[job + FIRST_PIECE]
        if pieces == 1:
            _call(jobs[job + FUNCTION], (jobs[job + ARGUMENTS], first, state[SCRATCH]))
            continue
        state[JOB_FUNCTION] = jobs[job + FUNCTION]
        state[JOB_ARGUMENTS] = jobs[job + ARGUMENTS]
        state[UNFINISHED] = pieces
        for thread in range(threads):
            start, end = first + pieces * thread // threads, first + pieces * (thread + 1) // threads
            _store(state, RANGES + thread * LINE, end << 32 | start)
        _store(state, JOBS_DEALT, state[JOBS_DEALT] + 1)
        _take_pieces(state, 0)
        looks = 0
        while _load(state, UNFINISHED):
            _wait(state, looks)
            looks += 1


@functools.cache
def _native_loops() -> tuple[Any, Any]:
    return (
        compile_function("pool-lead", _lead, types.void(_WORDS, _WORDS, types.int64)),
        compile_function("pool-work", _work, types.void(_WORDS, types.int64)),
    )


def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    elif sys.platform == "darwin" and hasattr(ctypes.CDLL(None), "swtch"):
        # There `sched_yield` also drops the thread to the lowest priority, so that any other program keeps it off its
        # core for a time slice. This Mach call only yields.
        function = ctypes.CDLL(None).swtch
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def aligned_bytes(size: int, zeroed: bool = False) -> np.ndarray:
    """Bytes that start on a cache line."""
    raw = (np.zeros if zeroed else np.empty)(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size]


def _sleep(bell: SimpleQueue[None]) -> None:
    bell.get()


class Pool:
    def __init__(self, threads: int) -> None:
        self._loops = _native_loops()
        self._scratch = aligned_bytes(threads * SCRATCH_BYTES)
        self._state = aligned_bytes(8 * (RANGES + threads * LINE), zeroed=True).view(np.int64)
        self._state[[THREADS, SCRATCH, YIELD]] = threads, self._scratch.ctypes.data, _yield_address()
        self._lead = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(self._loops[0].address)
        self._work = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(self._loops[1].address)
        self._lock = threading.Lock()
        # Not `threading.Event`: setting one is Python code, which Ctrl-C can cut short.
        self._bells: list[SimpleQueue[None]] = [SimpleQueue() for _ in range(1, threads)]
        self._workers = [
            threading.Thread(target=self._serve, args=(thread, bell), name=f"qvl-{thread}", daemon=True)
            for thread, bell in enumerate(self._bells, 1)
        ]
        for worker in self._workers:
            worker.start()

    def _serve(self, thread: int, bell: SimpleQueue[None]) -> None:
        while not self._state[CLOSED]:
            _sleep(bell)
            self._work(self._state.ctypes.data, thread)

    def run(self, jobs: np.ndarray) -> None:
        """Do int64 [jobs, 4] in order. Callers take turns."""
        with self._lock:
            try:
                self._state[RUNNING] = 1
                for bell in self._bells:
                    if bell.empty():
                        bell.put(None)
                self._lead(self._state.ctypes.data, jobs.ctypes.data, len(jobs))
            finally:
                self._state[RUNNING] = 0

    def close(self) -> None:
        """Workers must have left the compiled code before the interpreter frees it."""
        with self._lock:
            self._state[CLOSED] = 1
            for bell, worker in zip(self._bells, self._workers, strict=True):
                bell.put(None)
                worker.join()


_pools: dict[int, Pool] = {}


def shared_pool(threads: int) -> Pool:
    if threads not in _pools and _pools.setdefault(threads, new := Pool(threads)) is not new:
        new.close()  # another thread was first
    return _pools[threads]


@atexit.register
def _close_pools() -> None:
    for pool in _pools.values():
        pool.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)  # a child has none of its parent's threads
