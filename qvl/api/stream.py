"""`qvl.Stream`."""

import contextlib
from collections.abc import Iterator

from qvl.engine.engine import Engine
from qvl.engine.handle import Cancelled, Handle
from qvl.engine.request import GenerationRequest
from qvl.outputs.events import Event, Finished, TokenDelta
from qvl.outputs.result import Result


class Stream:
    """An iterator over an answer's text, as `Model.stream` returns it.

    Work starts at the first read, and stays only a little ahead of the reader. Each item is a string that is not empty.
    A failure is raised as `QvlError` by the read that meets it.

    Attributes:
        result: None until the stream has been read to its end, and then the `Result` that `generate` would return.
    """

    def __init__(self, engine: Engine, request: GenerationRequest) -> None:
        self._engine = engine
        self._unsubmitted: GenerationRequest | None = request
        self._handle: Handle | None = None
        self._events: Iterator[Event] = iter(())
        self.result: Result | None = None

    def __iter__(self) -> "Stream":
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
        self._handle = None
        raise StopIteration

    def close(self) -> None:
        """Stop the answer early, and free its memory. Any thread may call this. Dropping the stream does the same."""
        self._unsubmitted = None
        self._events = iter(())
        if handle := self._handle:
            handle.cancel()
            self._handle = None
