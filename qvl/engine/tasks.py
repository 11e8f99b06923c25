"""Keeps many tasks in flight in one engine, as a batch, `generate_batch`, `embed` and `rerank` do."""

import copy
import functools
import logging
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, Generic, TypeAlias, TypeVar

from qvl.engine.engine import Engine
from qvl.engine.handle import Handle, wait_for
from qvl.engine.memory import NoMemory
from qvl.engine.request import Request, ScoringRequest
from qvl.errors import QvlError
from qvl.system.background import started

log = logging.getLogger("qvl")

Key = TypeVar("Key")
Value = TypeVar("Value")
# A piece of work that needs answers in turn. It yields one or more requests at a time, and is sent their results: a
# `Result` for an answer, and an array for a scoring request, whose rows must be few enough to come in one block.
Task: TypeAlias = Generator[Sequence[Request], list[Any], Value]


class Unexpected(QvlError):
    """A task failed with an exception that qvl did not foresee."""


@dataclass(eq=False)
class _Turn(Generic[Key, Value]):
    """A task's own work between two answers, which a helper thread does, and then the requests that it has made."""

    key: Key
    task: Task[Value]
    work: Future[Any] = field(default_factory=Future)
    requests: Sequence[Request] = ()
    handles: list[Handle] = field(default_factory=list)
    unanswered: int = 0


def _advanced(task: Task[Value], handles: Sequence[Handle]) -> tuple[Sequence[Request], Value | QvlError | None]:
    """Send a task the results of its last requests. Return its next, with their pictures decoded, or its outcome."""
    try:
        results = [each.rows() if isinstance(each.request, ScoringRequest) else each.result() for each in handles]
        requests = task.send(results) if results else next(task)
        for request in requests:
            request.prompt = request.prompt.decoded()
            request.background = True
        return requests, None
    except StopIteration as end:
        return (), end.value
    except Exception as error:  # a class's validator may raise anything
        return (), _as_qvl_error(error)


class _Tasks(Generic[Key, Value]):
    """The tasks that have begun and not ended. Only the caller's thread touches this."""

    def __init__(self, engine: Engine, helpers: int, check: Callable[[], object]) -> None:
        self._engine = engine
        self._check = check
        self._slots = threading.Semaphore(helpers)
        self.working: deque[_Turn[Key, Value]] = deque()  # their requests are submitted in this order
        self._asking: set[_Turn[Key, Value]] = set()
        self.events: SimpleQueue[_Turn[Key, Value] | None] = SimpleQueue()  # who has an answer; None for finished work

    @property
    def load(self) -> int:
        return len(self.working) + sum(turn.unanswered for turn in self._asking)

    def begin(self, key: Key, task: Task[Value], handles: Sequence[Handle] = ()) -> None:
        self.working.append(turn := _Turn(key, task, started(functools.partial(_advanced, task, handles), self._slots)))
        turn.work.add_done_callback(lambda _: self.events.put(None))

    def collect(self) -> Iterator[tuple[Key, Value | QvlError]]:
        """Wait for one event and act on it. Yield the tasks that have ended."""
        if (turn := wait_for(self.events, self._check)) in self._asking:
            assert turn
            turn.unanswered -= 1
            if not turn.unanswered:
                self._end(turn)
                self.begin(turn.key, turn.task, turn.handles)
        while self.working and self.working[0].work.done():
            turn = self.working.popleft()
            turn.requests, outcome = turn.work.result()
            if not turn.requests or (outcome := self._submit(turn)):
                yield turn.key, outcome

    def _submit(self, turn: _Turn[Key, Value]) -> QvlError | None:
        self._asking.add(turn)
        turn.unanswered = len(turn.requests)
        try:
            turn.handles += (
                self._engine.submit(each, functools.partial(self.events.put, turn)) for each in turn.requests
            )
        except Exception as error:
            self._end(turn)
            return _as_qvl_error(error)
        return None

    def _end(self, turn: _Turn[Key, Value]) -> None:
        self._asking.discard(turn)
        for request in turn.requests:
            request.cancelled = True
            request.notify = None  # or the request would refer to itself, and keep its pictures until a GC pass

    def cancel(self) -> None:
        for turn in self.working:
            turn.work.cancel()
        for turn in [*self._asking]:
            self._end(turn)


def as_completed(
    engine: Engine, tasks: Iterable[tuple[Key, Task[Value]]], helpers: int = 1, check: Callable[[], object] = bool
) -> Generator[tuple[Key, Value | QvlError], None, None]:
    """Run tasks, and yield each key with its task's value or error as it ends. `helpers` do their own work at a time.

    A task is begun shortly before its turn, while the others run, and its pictures are decoded then. So only a few are
    open at a time, and the scheduler never waits for one. `check` is called often, and may raise an exception to
    cancel all.
    """
    running: _Tasks[Key, Value] = _Tasks(engine, helpers, check)
    try:
        for key, task in tasks:
            running.begin(key, task)
            while len(running.working) >= helpers or running.load > engine.info.parallel or not running.events.empty():
                yield from running.collect()
        while running.load:
            yield from running.collect()
    finally:
        running.cancel()


def _as_qvl_error(error: Exception) -> QvlError:
    """Return a new error without the traceback, whose frames hold pictures and scratch memory."""
    if isinstance(error, MemoryError):
        return NoMemory("out of memory; shorten the prompt, lower image_max_tokens, or close other programs")
    if isinstance(error, QvlError):
        return copy.copy(error)
    log.warning("a request failed", exc_info=error)
    return Unexpected(repr(error))
