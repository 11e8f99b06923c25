"""Work on other threads, such as drawing and resizing pages. Most of it is in libraries that release the GIL.

The threads are daemons, unlike an executor's, so that Ctrl-C waits for no decoder and a program's end refuses no work.
"""

import contextlib
import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import TypeVar

from qvl.system import machine

Item = TypeVar("Item")
Value = TypeVar("Value")
MAX_HELPERS = 8


def helper_count() -> int:
    """Return how many pages to work on at a time. The kernels need the cores too, for many times as long."""
    return min(MAX_HELPERS, max(1, machine.max_threads() // 2))


def started(work: Callable[[], Value], slots: threading.Semaphore | None = None) -> Future[Value]:
    """Run `work` on a new thread, once it has one of any `slots`. Until then it can be cancelled."""
    outcome: Future[Value] = Future()

    def run() -> None:
        with slots or contextlib.nullcontext():
            try:
                if outcome.set_running_or_notify_cancel():
                    outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=[run], name="qvl-helper", daemon=True).start()
    return outcome


def result_of(outcome: Future[Value]) -> Value:
    """Wait for a result in short spells, since Windows cannot interrupt an endless wait."""
    while not wait([outcome], 0.25).done:
        pass
    return outcome.result()


def in_parallel(function: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[Value]:
    """Yield what `map` would, working on `helper_count` items at a time."""
    count = helper_count()
    pending: deque[Future[Value]] = deque()
    for item in items:
        pending.append(started(lambda item=item: function(item)))  # type: ignore[misc]
        if len(pending) == count:
            yield result_of(pending.popleft())
    while pending:
        yield result_of(pending.popleft())
