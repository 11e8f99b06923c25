"""Predict qvl's time on more cores than this machine has, and check the prediction on those that it has.

    python -m bench.many_cores decode MODEL [--cores 16] [--bandwidth 80,200] [--check]
    python -m bench.many_cores first-token MODEL --mmproj MMPROJ
    python -m bench.many_cores ocr MODEL --pages FOLDER

Work is recorded for that many threads, and each job then runs on one thread and is timed. The prediction adds up:

- each job's time for its busiest thread, if its work items are equal, and a barrier;
- the scheduler's Python, in full;
- the time of helper threads and worker processes, shared among the cores, since it overlaps the kernels. What the
  helpers do with the GIL counts in full, and they may not take longer than the whole.

With a memory bandwidth, a decode step takes at least as long as reading its weights and caches. The prediction knows
nothing of caches that cores share, of lower clocks when all are busy, or of several sockets.
"""

import argparse
import ctypes
import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import numpy as np
import psutil

import qvl
from qvl.engine.runner import ModelRunner
from qvl.engine.scheduler import Scheduler
from qvl.system import background, machine
from qvl_kernels import pool, program

BARRIER = 2e-6  # seconds; an assumption for one socket
GIL_SHARE = 0.35  # of the helper threads' time in `qvl ocr`, by `py-spy record --gil`
DECODED_TOKENS = 128
A4 = (1696, 1184, 3)


@dataclass
class Clock:
    """Stands in for the thread pool. All its figures are seconds."""

    cores: int
    one_core: float = 0  # of the kernels
    shared: float = 0  # the same, as predicted
    in_pool: float = 0  # with the timing's own cost
    scheduler: float = 0  # its thread's time, with the kernels
    steps: list[tuple[float, int]] = field(default_factory=list)  # each decode step's `shared`, and the bytes it moves

    def __post_init__(self) -> None:
        self._pool = pool.Pool(1)
        self._overhead = median(self._timed(0, 0) for _ in range(1000))

    def _timed(self, address: int, count: int) -> float:
        began = time.thread_time()
        self._pool.run(address, count)
        return time.thread_time() - began

    def run(self, address: int, count: int) -> None:
        began = time.thread_time()
        for job in range(address, address + 8 * pool.JOB_WORDS * count, 8 * pool.JOB_WORDS):
            words = (ctypes.c_int64 * pool.JOB_WORDS).from_address(job)
            times = ctypes.c_int64.from_address(words[pool.TIMES]).value
            items = (words[pool.END_ITEM] - words[pool.FIRST_ITEM]) * times
            seconds = max(0, self._timed(job, 1) - self._overhead)
            self.one_core += seconds
            self.shared += seconds * math.ceil(items / self.cores) / items + BARRIER * (min(items, self.cores) > 1)
        self.in_pool += time.thread_time() - began

    def timing_steps(self, step: Callable[[Scheduler], bool]) -> Callable[[Scheduler], bool]:
        def timed(scheduler: Scheduler) -> bool:
            began = time.thread_time()
            try:
                return step(scheduler)
            finally:
                self.scheduler += time.thread_time() - began

        return timed

    def counting_bytes(self, decode: Callable[..., Any]) -> Callable[..., Any]:
        def counted(runner: ModelRunner, sequences: Sequence[Any], tokens: Any) -> Any:
            before = self.shared
            logits = decode(runner, sequences, tokens)
            # A recurrent state is both read and written.
            caches = sum(
                len(each.cache.addresses) * each.cache.block_bytes + 2 * each.cache.state_bytes for each in sequences
            )
            self.steps.append((self.shared - before, runner.decoder.bytes_per_token + caches))
            return logits

        return counted


def work_of(flags: argparse.Namespace, threads: int) -> Callable[[], object]:
    """Load the model, and return the job. It has run once, on a little input if it is long."""
    budget = None if flags.job == "ocr" else 2048
    model = qvl.load(
        flags.model, flags.mmproj, threads=threads, image_max_tokens=budget, cache_ram=0, vision_cache_ram=0
    )

    def read(pages: object = flags.pages) -> None:
        with tempfile.TemporaryDirectory() as output:
            model.ocr(pages, output, formats=["md", "json", "pdf"])

    def decode() -> None:
        model.generate("Hi", max_tokens=DECODED_TOKENS, ignore_eos=True, temperature=1.5, draft_tokens=0)

    def first_token() -> None:
        model.generate("Read.", [np.random.default_rng().integers(0, 256, A4, np.uint8)], max_tokens=1)

    model._engine.warm_up(with_grammars=False)  # noqa: SLF001
    work = {"decode": decode, "first-token": first_token, "ocr": read}[flags.job]
    read(min(Path(flags.pages).iterdir())) if flags.job == "ocr" else work()
    return work


def workers_seconds() -> float:
    return sum(sum(each.cpu_times()[:2]) for each in psutil.Process().children())


def predicted(flags: argparse.Namespace, cores: int) -> tuple[float, list[float]]:
    """Return the seconds on one core, and those on `cores`: with no limit of bandwidth, and then with each."""
    clock = Clock(cores)
    with (
        mock.patch.object(program, "shared_pool", lambda threads: clock),
        mock.patch.object(machine, "max_threads", lambda: cores),
        mock.patch.object(Scheduler, "_step", clock.timing_steps(Scheduler._step)),  # noqa: SLF001
        mock.patch.object(ModelRunner, "decode", clock.counting_bytes(ModelRunner.decode)),
    ):
        helpers = background.helper_count()
        work = work_of(flags, cores)
        clock.__init__(cores)  # type: ignore[misc]
        began, workers_before = time.process_time(), workers_seconds()
        work()
        threads, workers = time.process_time() - began - clock.scheduler, workers_seconds() - workers_before
    python = clock.scheduler - clock.in_pool
    serial = threads * (GIL_SHARE if flags.job == "ocr" else 1)  # a lone request's own work overlaps nothing
    overlapping = threads - serial + workers
    print(
        f"  {cores} cores: kernels {clock.one_core:.2f} s on one core and {clock.shared:.2f} s shared; the scheduler "
        f"{python:.2f} s, other threads {threads:.2f} s, worker processes {workers:.2f} s"
    )
    waits = [sum(max(0, size / (rate * 1e9) - each) for each, size in clock.steps) for rate in flags.bandwidth]
    whole = clock.shared + python + serial + overlapping / cores
    times = [max(whole + wait, (threads + workers) / helpers) for wait in (0, *waits)]
    return clock.one_core + python + threads + workers, times


def measured(flags: argparse.Namespace, cores: int) -> float:
    """Return the seconds of a real run on this many CPUs."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    work = work_of(flags, cores)
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=("decode", "first-token", "ocr"))
    parser.add_argument("model")
    parser.add_argument("--mmproj")
    parser.add_argument("--pages", help="the folder for ocr")
    parser.add_argument("--cores", type=int, default=16)
    parser.add_argument("--bandwidth", type=lambda text: [*map(float, text.split(","))], default=[80, 200], help="GB/s")
    parser.add_argument("--check", action="store_true", help="also predict one and two cores, and run on them (Linux)")
    flags = parser.parse_args()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    one_core, times = in_new_process(predicted, flags, flags.cores)
    for limit, seconds in zip(["no limit", *(f"{each:g} GB/s" for each in flags.bandwidth)], times, strict=True):
        print(f"predicted, {limit}: {seconds:.2f} s, {one_core / seconds / flags.cores:.0%} of linear", flush=True)
    if flags.check:
        _, (on_two, *_) = in_new_process(predicted, flags, 2)
        for cores, seconds in ((1, one_core), (2, on_two)):
            print(f"on {cores}: predicted {seconds:.2f} s, measured {in_new_process(measured, flags, cores):.2f} s")


if __name__ == "__main__":
    main()
