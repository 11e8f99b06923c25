"""The caller's end of a submitted request: read its events, or cancel it."""

import contextlib
from collections.abc import Callable, Generator
from queue import Empty, SimpleQueue
from typing import TypeVar

import numpy as np

from qvl.engine.request import Request
from qvl.engine.scheduler import Scheduler
from qvl.errors import QvlError
from qvl.outputs.events import Event, Failed, Finished, LogitRows
from qvl.outputs.result import Result

Item = TypeVar("Item")


def wait_for(queue: SimpleQueue[Item], check: Callable[[], object] = bool) -> Item:
    """Take the next item from a queue. It waits in short spells, since Windows cannot interrupt an endless wait.

    `check` is called before each spell, and may raise an exception to end the wait.
    """
    while True:
        check()
        with contextlib.suppress(Empty):
            return queue.get(timeout=0.25)


class Cancelled(QvlError):
    """A request was cancelled while another thread waited for it."""


class Handle:
    """A request that has been submitted. Iterate over it to wait for its events, or `poll` it when it notifies you."""

    def __init__(self, scheduler: Scheduler, request: Request) -> None:
        self._scheduler = scheduler
        self.request = request

    def __iter__(self) -> Generator[Event, None, None]:
        """Wait for each event. A failure is raised, not yielded. Dropping the iterator cancels the request."""
        request = self.request
        try:
            while True:
                message = wait_for(request.messages)
                if isinstance(message, Failed):
                    raise message.error
                yield from request.events_for(message)
                if message is None:
                    return
                request.messages_read += 1
                self._scheduler.wake()
        finally:
            # The garbage collector may run this on any thread, so it must not take the scheduler's lock.
            request.cancelled = True

    def poll(self) -> list[Event]:
        """Return the events of the oldest unread message, or none, without waiting. Call it once for each `notify`."""
        try:
            message = self.request.messages.get_nowait()
        except Empty:
            return []
        self.request.messages_read += 1
        self._scheduler.wake()
        return self.request.events_for(message)

    def result(self) -> Result:
        """Wait until the answer has ended, and return it."""
        *_, last = self
        assert isinstance(last, Finished)
        return last.result

    def rows(self) -> np.ndarray:
        """Wait until a scoring request has ended, and return all its rows."""
        return np.concatenate([event.logits for event in self if isinstance(event, LogitRows)])

    def cancel(self) -> None:
        """Stop the request at the scheduler's next step, and free its memory. It is harmless after the end."""
        self.request.cancelled = True
        self.request.messages.put(Failed(Cancelled("the request was cancelled")))  # another thread may be waiting
        self._scheduler.wake()
