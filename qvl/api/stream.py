"""`qvl.Stream` and `qvl.AsyncStream`."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from typing import Generic, Self

from qvl.engine.asynchronous import AsyncAnswers
from qvl.engine.engine import Engine
from qvl.engine.handle import Cancelled, Handle
from qvl.engine.request import GenerationRequest
from qvl.options.schemas import Parsed
from qvl.outputs.events import Event, Finished, TokenDelta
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
        self._prepare: Callable[[], GenerationRequest] | None = prepare
        self._answers = AsyncAnswers(engine, streams)
        self.result: Result[Parsed] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        try:
            if prepare := self._prepare:
                self._prepare = None
                await self._answers.submit([await asyncio.to_thread(prepare)])  # opening pictures takes long
            async for _, event in self._answers:
                if isinstance(event, TokenDelta) and event.text:
                    return event.text
                if isinstance(event, Finished):
                    self.result = event.result
        except BaseException:
            await self.aclose()
            raise
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Stop the answer early, and free its memory. Dropping the stream does the same."""
        self._prepare = None
        self._answers.cancel()
