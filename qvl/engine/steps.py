"""Helpers for long work that is written as a generator.

Such a generator yields between steps of a fraction of a second, so that the scheduler can interleave or cancel it.
"""

import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from typing import TypeAlias, TypeVar

Value = TypeVar("Value")
Steps: TypeAlias = Generator[None, None, Value]


def finish(steps: Steps[Value]) -> Value:
    """Run all the steps, and return the generator's value."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value


def timed(steps: Iterable[object]) -> Steps[float]:
    """Run the steps one at a time, and return the seconds spent in them, without the time between them."""
    seconds = 0.0
    began = time.perf_counter()
    for _ in steps:
        seconds += time.perf_counter() - began
        yield
        began = time.perf_counter()
    return seconds + time.perf_counter() - began


def in_background(work: Callable[[], Value]) -> Steps[Value]:
    """Run one long call that releases the GIL on another thread, and yield until it returns."""
    outcome: Future[Value] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="qvl-aside", daemon=True).start()
    while not wait([outcome], 0.1).done:
        yield
    return outcome.result()
