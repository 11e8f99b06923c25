"""Helpers for long work that is written as a generator.

Such a generator yields between steps of a fraction of a second, so that the scheduler can interleave or cancel it.
"""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import wait
from typing import TypeAlias, TypeVar

from qvl.system.background import started

Value = TypeVar("Value")
Steps: TypeAlias = Generator[None, None, Value]


def finish(steps: Generator[object, None, Value]) -> Value:
    """Run all the steps, and return the generator's value."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value


def silently(steps: Generator[object, None, Value]) -> Steps[Value]:
    """Pass on the steps and the generator's value, without what the steps yield."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value
        yield


def timed(steps: Iterable[object]) -> Steps[float]:
    """Run the steps one at a time, and return the seconds spent in them, without the time between them."""
    seconds = 0.0
    began = time.perf_counter()
    for _ in steps:
        seconds += time.perf_counter() - began
        yield
        began = time.perf_counter()
    return seconds + time.perf_counter() - began


class Progress:
    """How far a prefill has come, for other threads to read. A token counts once more if its view must be encoded."""

    def __init__(self) -> None:
        self.start(0)

    def start(self, total: int) -> None:
        self.began = time.monotonic()
        self.total = total
        self._done = 0.0

    @property
    def fraction(self) -> float:
        return min(1.0, self._done / max(self.total, 1))

    def counting(self, steps: Iterable[object], tokens: int) -> Iterator[object]:
        """Pass on the steps of the work on some tokens. A step that yields a float tells the fraction that is done."""
        before = self._done
        for step in steps:
            if isinstance(step, float):
                self._done = before + step * tokens
            yield step
        self._done = before + tokens


def in_background(work: Callable[[], Value]) -> Steps[Value]:
    """Run one long call that releases the GIL on another thread, and yield until it returns."""
    outcome = started(work)
    while not wait([outcome], 0.1).done:
        yield
    return outcome.result()
