"""The bridge from the scheduler's thread to asyncio, for the library's async methods and for the server."""

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import Sequence
from typing import Self

from qvl.engine.engine import Engine
from qvl.engine.handle import Handle
from qvl.engine.request import GenerationRequest
from qvl.outputs.events import Event, Failed, Finished


class AsyncAnswers:
    """An asynchronous iterator over the events of some answers, each with its answer's index.

    A failure is raised, not yielded. A read may be abandoned, as at a timeout, and no event is lost. Dropping the
    object cancels the answers.
    """

    def __init__(self, engine: Engine, streams: bool) -> None:
        self._engine = engine
        self._streams = streams
        self._unfinished: dict[int, GenerationRequest] = {}
        self._handles: list[Handle] = []
        self._arrived: asyncio.Queue[int] = asyncio.Queue()  # an answer's index, for each message that it has sent
        self._events: deque[tuple[int, Event]] = deque()
        self._is_cancelled = False

    async def submit(self, requests: Sequence[GenerationRequest]) -> None:
        """Submit all the requests, on a thread, since the first may have to compile kernels."""
        if self._is_cancelled or not requests:
            return
        loop = asyncio.get_running_loop()
        engine, streams, arrived = self._engine, self._streams, self._arrived  # a request must not hold `self`

        def notify(index: int) -> None:
            with contextlib.suppress(RuntimeError):  # the event loop has ended
                loop.call_soon_threadsafe(arrived.put_nowait, index)

        def submit_all() -> list[Handle]:
            return [engine.submit(each, functools.partial(notify, at), streams) for at, each in enumerate(requests)]

        self._unfinished = dict(enumerate(requests))
        handles = await asyncio.to_thread(submit_all)
        self._handles = [] if self._is_cancelled else handles

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Event]:
        while self._unfinished and not self._events:
            index = await self._arrived.get()
            if index in self._unfinished:
                self._events += ((index, event) for event in self._handles[index].poll())
        if not self._events:
            self._handles = []
            raise StopAsyncIteration
        index, event = self._events.popleft()
        if isinstance(event, Failed):
            raise event.error
        if isinstance(event, Finished):
            del self._unfinished[index]
        return index, event

    def cancel(self) -> None:
        """Stop the answers that have not ended, and end any read that waits."""
        self._is_cancelled = True
        self.__del__()
        for handle in self._handles:
            handle.cancel()
        self._handles = []
        self._unfinished = {}
        self._events.clear()
        self._arrived.put_nowait(-1)

    def __del__(self) -> None:
        for request in self._unfinished.values():  # the garbage collector may run this on any thread, so take no lock
            request.cancelled = True
