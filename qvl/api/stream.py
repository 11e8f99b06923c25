"""`qvl.Stream` and `qvl.AsyncStream`."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, Self

from qvl.engine.engine import Engine
from qvl.engine.handle import Cancelled, Handle
from qvl.engine.request import GenerationRequest
from qvl.options.schemas import Parsed
from qvl.outputs.events import Event, Failed, Finished, TokenDelta
from qvl.outputs.result import Result


class Stream(Generic[Parsed]):
    """An iterator over an answer's text, as `Model.stream` returns it.

    Work starts at the first read, and stays only a little ahead of the reader. Each item is a string that is not empty.
    A failure is raised as `QvlError` by the read that meets it.

    Attributes:
        result: None until the stream has been read to its end, and then the `Result` that `generate` would return.
    """

    def __init__(
        self, engine: Engine, request: GenerationRequest, on_result: Callable[[Result], object] | None = None
    ) -> None:
        self._engine = engine
        self._unsubmitted: GenerationRequest | None = request
        self._on_result = on_result
        self._handle: Handle | None = None
        self._events: Iterator[Event] = iter(())
        self.result: Result[Parsed] | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if request := self._unsubmitted:
            self._unsubmitted = None
            self._handle = self._engine.submit(request, stream=True)
            self._events = iter(self._handle)
        with contextlib.suppress(Cancelled):  # another thread has closed the stream
            for event in self._events:
                if isinstance(event, TokenDelta) and event.text:
                    return event.text
                if isinstance(event, Finished):
                    self.result = event.result
                    if self._on_result:
                        self._on_result(event.result)
        self._handle = None
        raise StopIteration

    def close(self) -> None:
        """Stop the answer early, and free its memory. Any thread may call this. Dropping the stream does the same."""
        self._unsubmitted = None
        self._events = iter(())
        if handle := self._handle:
            handle.cancel()
            self._handle = None


class AsyncStream(Generic[Parsed]):
    """An asynchronous iterator over an answer's text, as `Model.astream` returns it.

    It is like `Stream`, except that wrong input is raised by the first read. Cancelling a read stops the answer.

    Attributes:
        result: None until the stream has been read to its end, and then the `Result` that `generate` would return.
    """

    def __init__(self, engine: Engine, prepare: Callable[[], GenerationRequest], streams: bool = True) -> None:
        self._engine = engine
        self._prepare: Callable[[], GenerationRequest] | None = prepare
        self._streams = streams
        self._closed = False
        self._request: GenerationRequest | None = None
        self._handle: Handle | None = None
        self._unread = asyncio.Semaphore(0)  # counts the request's messages
        self._events: deque[Event] = deque()
        self.result: Result[Parsed] | None = None

    def __aiter__(self) -> Self:
        return self

    async def _start(self, prepare: Callable[[], GenerationRequest]) -> None:
        """Submit the request. Opening pictures and compiling kernels take long, so they are left to a thread."""
        loop = asyncio.get_running_loop()
        release = self._unread.release  # the request must not hold the stream, which could then never be dropped

        def notify() -> None:
            with contextlib.suppress(RuntimeError):  # the event loop has ended
                loop.call_soon_threadsafe(release)

        self._request = await asyncio.to_thread(prepare)
        if not self._closed:
            self._handle = await asyncio.to_thread(self._engine.submit, self._request, notify, self._streams)
        if self._closed:  # another task has closed the stream meanwhile
            await self.aclose()

    async def __anext__(self) -> str:
        try:
            if prepare := self._prepare:
                self._prepare = None
                await self._start(prepare)
            while self._handle:
                if not self._events:
                    await self._unread.acquire()
                    self._events += self._handle.poll() if self._handle else ()
                    continue
                event = self._events.popleft()
                if isinstance(event, Failed):
                    raise event.error
                if isinstance(event, TokenDelta) and event.text:
                    return event.text
                if isinstance(event, Finished):
                    self.result = event.result
                    self._handle = self._request = None
        except BaseException:
            await self.aclose()
            raise
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Stop the answer early, and free its memory. Dropping the stream does the same."""
        self._closed = True
        self.__del__()
        if self._handle:
            self._handle.cancel()
        self._prepare = self._handle = self._request = None
        self._unread.release()  # another task may be waiting

    def __del__(self) -> None:
        if self._request:  # the garbage collector may run this on any thread, so it takes no lock
            self._request.cancelled = True
