"""The library's end of a request: waiting for what the generation loop sends."""

import contextlib
import functools
import logging
from collections.abc import Callable, Generator, Iterable
from queue import Empty, SimpleQueue
from typing import TypeVar

from qvl.engine.request import Request
from qvl.engine.scheduler import Scheduler
from qvl.errors import QvlError
from qvl.outputs.events import TokenDelta
from qvl.outputs.result import Result

log = logging.getLogger("qvl")

Item = TypeVar("Item")


def _next(queue: SimpleQueue[Item]) -> Item:
    while True:
        with contextlib.suppress(Empty):
            return queue.get(timeout=0.25)  # on Windows, Ctrl-C cannot end an endless wait


def _follow(scheduler: Scheduler, request: Request) -> Generator[TokenDelta, None, Result]:
    try:
        scheduler.submit(request)
        while (event := _next(request.events)) is not None:
            if isinstance(event, BaseException):
                raise event
            scheduler.wake()
            yield event
        return request.result()
    finally:
        request.cancelled = True


class Stream:
    """An answer's text, piece by piece. Work starts at the first read, and stays only a little ahead of the reader."""

    def __init__(self, scheduler: Scheduler, request: Request) -> None:
        self._scheduler = scheduler
        self._pieces = _follow(scheduler, request)
        self.result: Result | None = None  # set when the last piece has been read

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> str:
        while not (text := self._next_piece().text):
            pass
        return text

    def _next_piece(self) -> TokenDelta:
        """With the reasoning too."""
        try:
            return next(self._pieces)
        except StopIteration as end:
            self.result = self.result or end.value
            raise StopIteration from None

    def close(self) -> None:
        """Stop early. Dropping the stream does the same."""
        self._pieces.close()
        self._scheduler.wake()


def _as_ours(error: Exception) -> QvlError:
    """Without the traceback, whose frames hold pictures and scratch."""
    if isinstance(error, MemoryError):
        return QvlError("out of memory; shorten the prompt, lower image_max_tokens, or close other programs")
    if isinstance(error, QvlError):
        return QvlError(str(error))
    log.warning("a request failed", exc_info=error)
    return QvlError(repr(error))


def as_answered(
    scheduler: Scheduler, makers: Iterable[tuple[Item, Callable[[], Request]]]
) -> Generator[tuple[Item, Result | QvlError], None, None]:
    """Each item with its outcome, as they end. A request is made shortly before its turn, while the others run, and its
    pictures are decoded then. So few are open at a time, and the loop waits for none."""
    running: dict[Request, Item] = {}
    ended: SimpleQueue[Request] = SimpleQueue()

    def collect() -> tuple[Item, Result | QvlError]:
        item = running.pop(request := _next(ended))
        request.notify = lambda: None  # or it would hold itself, and its pictures, until the garbage is collected
        try:
            if isinstance(ending := request.events.get(), BaseException):
                raise ending
            return item, request.result()
        except Exception as error:  # a class's validator may raise anything
            return item, _as_ours(error)

    try:
        for item, make in makers:
            while len(running) > scheduler.parallel or not ended.empty():
                yield collect()
            request = None
            try:
                running[request := make()] = item
                request.prompt = request.prompt.decoded()
                request.background = True
                request.notify = functools.partial(ended.put, request)
                scheduler.submit(request)
            except Exception as error:
                if request:
                    del running[request]
                yield item, _as_ours(error)
        while running:
            yield collect()
    finally:
        for request in running:
            request.cancelled = True
