"""Long work is a generator that yields between steps of a fraction of a second, so that it can wait or be dropped."""

import threading
import time
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from typing import TypeAlias, TypeVar

Value = TypeVar("Value")
Steps: TypeAlias = Generator[None, None, Value]


def finish(steps: Steps[Value]) -> Value:
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value


def timed(steps: Iterable[object]) -> Steps[float]:
    """Returns the seconds spent in the steps, and not between them."""
    seconds = 0.0
    began = time.perf_counter()
    for _ in steps:
        seconds += time.perf_counter() - began
        yield
        began = time.perf_counter()
    return seconds + time.perf_counter() - began


def aside(work: Callable[[], Value]) -> Steps[Value]:
    """For one long call that lets go of the GIL: it runs on another thread."""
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
