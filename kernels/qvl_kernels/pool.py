"""The work-stealing thread pool that runs jobs. A job is a range of work items, each of which calls some kernels.

Workers are Python threads that stay inside a native loop. When idle they spin briefly, then sleep. Each thread gets a
contiguous range of a job's work items, so its reads stay sequential, and steals from the far end of the others' ranges
when its own is done. The calling thread works too, so a job finishes even if no worker ever wakes.
"""

import atexit
import ctypes
import os
import sys
import threading

import numpy as np

from qvl_kernels.isa import ISA
from qvl_kernels.kernel import SCRATCH_BYTES, WorkItem, kernel
from qvl_kernels.native import prepare_all
from qvl_kernels.vector import (
    I8,
    I64,
    Index,
    Ints,
    Pointer,
    Value,
    Variable,
    as_long_as,
    call_at,
    index,
    loop,
    minimum,
    select,
    when,
)

# A job's int64 words are the addresses at which its calls begin and end, its range of work items, and the address of
# its `times` (see `Program.add`). A call has four: the addresses of a kernel and its argument block, and its items.
FIRST_CALL, END_CALL, FIRST_ITEM, END_ITEM, TIMES, JOB_WORDS = range(6)
# Indexes into the shared state, an int64 array. Words that different threads write lie 128 bytes apart, to avoid false
# sharing.
PADDING_WORDS = 16  # words in 128 bytes
THREADS, YIELD_FUNCTION, ACQUIRE_FUNCTION, RELEASE_FUNCTION, RUNNING, CLOSED, SLEEPERS = range(7)
JOB, JOBS_STARTED = range(PADDING_WORDS, PADDING_WORDS + 2)
UNFINISHED = 2 * PADDING_WORDS  # how many work items of the current job are not yet reported as done
LEADER_ASLEEP = 1 << 62  # is added to that while the leader waits on its lock
PER_THREAD = 3 * PADDING_WORDS  # where the threads' own words begin
# A thread's next work item is in the low 32 bits of its range, and the range's end in the high 32. It sleeps on a lock.
RANGE, ASLEEP, LOCK = range(3)

# A worker looks at this many ranges, its own first. If all looked at all, a job would cost the square of their number.
NEAR_RANGES = 3
LATE_POLLS = 250  # about 5 us; if a job is still unfinished then, a worker looks at every range after all
SPINS = 2_000  # polls that only spin, about 40 us in all; each later poll yields the CPU
# Polls, about 0.3 ms, before a thread sleeps in the middle of a job. The one that it waits for may have lost its core
# to other work, and the system moves that thread only to a core that is idle.
STALLED_POLLS = 2_800
IDLE_POLLS = 8_000  # the same between runs: a few ms on an idle core, to span the Python between two tokens


def _words_of(state: Pointer, thread: Value) -> Pointer:
    return state + PER_THREAD + thread * PADDING_WORDS


def _wait(state: Pointer, polls: Variable) -> None:
    """Wait between two polls: spin for the first `SPINS` polls, and yield the CPU after that."""
    ISA.pause()
    with when(polls.value >= SPINS):
        call_at(state[YIELD_FUNCTION])
    polls.value += 1


def _run_item(job: Pointer, number: Value, scratch: Value) -> None:
    for address in loop(job[FIRST_CALL], job[END_CALL], 32):
        function, arguments, first, end = (Pointer.at(address, I64)[word] for word in range(4))
        with when((first <= number) & (number < end)):
            call_at(function, arguments, number - first, scratch)


def _run_items(state: Pointer, thread: Value, ranges: Index, scratch: Value) -> None:
    """Run the current job's unclaimed work items in some `ranges`: this thread's own, and those that follow it."""
    done = Variable(index(0))
    for offset in loop(0, minimum(state[THREADS], ranges)):
        words = _words_of(state, (thread + offset) % state[THREADS])
        bounds = Variable(words.load_acquire(RANGE))
        with as_long_as(lambda: bounds.value & 0xFFFFFFFF < bounds.value >> 32):  # noqa: B023
            # It takes from the front of its own range, and from the back of another's.
            number = select(offset.equals(0), bounds.value & 0xFFFFFFFF, (bounds.value >> 32) - 1)
            rest = select(offset.equals(0), bounds.value + 1, bounds.value - (1 << 32))
            with when(words.compare_and_swap(RANGE, bounds.value, rest)):
                _run_item(Pointer.at(state[JOB], I64), number, scratch)  # the job cannot change until this is reported
                done.value += 1
            bounds.value = words.load_acquire(RANGE)
    with when(done.value > 0), when(state.add_atomically(UNFINISHED, -done.value).equals(done.value + LEADER_ASLEEP)):
        call_at(state[RELEASE_FUNCTION], state[PER_THREAD + LOCK])


def _wake_workers(state: Pointer) -> None:
    with when(state.load_acquire(SLEEPERS) > 0):
        for thread in loop(1, state[THREADS]):
            words = _words_of(state, thread)
            with when(words.compare_and_swap(ASLEEP, index(1), index(0))):
                state.add_atomically(SLEEPERS, -1)
                call_at(state[RELEASE_FUNCTION], words[LOCK])


@kernel
def pool_worker(thread: WorkItem, state: Ints) -> None:
    """Help with each new job, and sleep after a long enough idle time. Return when the pool closes."""
    own = _words_of(state, thread.number)
    seen = Variable(index(0))
    polls = Variable(index(IDLE_POLLS))
    with as_long_as(lambda: state.load_acquire(CLOSED).equals(0)):
        started = state.load_acquire(JOBS_STARTED)
        is_new = started > seen.value
        with when(is_new | polls.value.equals(LATE_POLLS)):
            with when(is_new | (state.load_acquire(UNFINISHED) > 0)):
                ranges = select(is_new, index(NEAR_RANGES), state[THREADS])
                _run_items(state, thread.number, ranges, thread.scratch(I8, 0).address)
            seen.value = started
            polls.value = select(is_new, index(0), polls.value)
        with when(polls.value >= select(state.load_acquire(RUNNING) > 0, index(STALLED_POLLS), IDLE_POLLS)):
            state.add_atomically(SLEEPERS, 1)
            own.store_release(ASLEEP, 1)
            call_at(state[ACQUIRE_FUNCTION], own[LOCK], 1)
            polls.value = index(0)
        _wait(state, polls)


@kernel
def pool_leader(count: WorkItem, state: Ints, jobs: Ints) -> None:
    """Wake the workers, and run `count.number` jobs in order: share each among the threads, help, and wait for it."""
    threads = state[THREADS]
    scratch = count.scratch(I8, 0).address
    _wake_workers(state)
    for number in loop(0, count.number):
        job = jobs + JOB_WORDS * number
        times = Pointer.at(job[TIMES], I64)[0]
        first, items = job[FIRST_ITEM] * times, (job[END_ITEM] - job[FIRST_ITEM]) * times
        with when(items.equals(1)):
            _run_item(job, first, scratch)
        with when(items > 1):
            state[JOB] = job.address
            state[UNFINISHED] = items
            for thread in loop(0, threads):
                start, end = (first + (items * each + threads - 1) // threads for each in (thread, thread + 1))
                _words_of(state, thread).store_release(RANGE, end << 32 | start)
            state.store_release(JOBS_STARTED, state[JOBS_STARTED] + 1)
            with when(state[RUNNING].equals(0)):
                state.store_release(RUNNING, 1)
            _wake_workers(state)
            _run_items(state, index(0), threads, scratch)
            polls = Variable(index(0))
            with as_long_as(lambda: (state.load_acquire(UNFINISHED) > 0) & (polls.value < STALLED_POLLS)):  # noqa: B023
                _wait(state, polls)
            with when(polls.value.equals(STALLED_POLLS)), when(state.add_atomically(UNFINISHED, LEADER_ASLEEP) > 0):
                call_at(state[ACQUIRE_FUNCTION], state[PER_THREAD + LOCK], 1)
    state.store_release(RUNNING, 0)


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


def _python_api(name: str) -> int:
    """Return the address of a function of Python's own. Its locks are portable, and need no GIL."""
    return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0


def _held_lock() -> int:
    lock: int = ctypes.CFUNCTYPE(ctypes.c_void_p)(_python_api("PyThread_allocate_lock"))()
    ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(_python_api("PyThread_acquire_lock"))(lock, 1)
    return lock


class Pool:
    """A pool of `threads` threads, of which one is the caller of `run` and the rest are workers."""

    def __init__(self, threads: int) -> None:
        prepare_all([pool_leader(), pool_worker()])
        self._scratch = aligned_bytes(threads * SCRATCH_BYTES)
        self._state = aligned_bytes(8 * (PER_THREAD + threads * PADDING_WORDS), zeroed=True).view(np.int64)
        functions = _yield_address(), _python_api("PyThread_acquire_lock"), _python_api("PyThread_release_lock")
        self._state[[THREADS, YIELD_FUNCTION, ACQUIRE_FUNCTION, RELEASE_FUNCTION]] = threads, *functions
        self._state[PER_THREAD + LOCK :: PADDING_WORDS] = [_held_lock() for _ in range(threads)]
        self._arguments = np.array([self._state.ctypes.data, 0], np.int64)  # the state, and the leader's jobs
        self._block, self._first_scratch = self._arguments.ctypes.data, self._scratch.ctypes.data
        self._lead = pool_leader().call
        self._lock = threading.Lock()
        self._workers = [
            threading.Thread(target=self._serve, args=[thread], name=f"qvl-{thread}", daemon=True)
            for thread in range(1, threads)
        ]
        for worker in self._workers:
            worker.start()

    def _serve(self, thread: int) -> None:
        pool_worker().call(self._block, thread, self._first_scratch + thread * SCRATCH_BYTES)

    def run(self, address: int, count: int) -> None:
        """Run the `count` jobs at an address in order, and return when all are done. Callers are serialized."""
        with self._lock:
            self._arguments[1] = address
            self._lead(self._block, count, self._first_scratch)

    def close(self) -> None:
        """Stop and join the workers, which must leave the compiled code before the interpreter frees it."""
        self._state[CLOSED] = 1
        for worker in self._workers:
            while worker.is_alive():
                self.run(0, 0)  # this wakes it, unless it is only about to sleep
                worker.join(0.01)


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
