"""The state that all of a server's requests share."""

import logging
import threading
from collections.abc import Callable
from typing import TypeVar

import anyio

from qvl.engine.engine import Engine
from qvl.errors import printable
from qvl.server.errors import ApiError
from qvl.server.metrics import Metrics
from qvl.server.policy import BODIES_HELD, PAGE_REQUESTS, Policy
from qvl.server.queue import Queue

log = logging.getLogger("qvl")

Value = TypeVar("Value")


class Service:
    """The engine with its policy, queue, metrics and worker threads. The engine warms up in the background."""

    def __init__(self, engine: Engine, policy: Policy) -> None:
        self.engine = engine
        self.policy = policy
        self.queue = Queue(engine.info.parallel + policy.max_queue, BODIES_HELD * policy.body_bytes)
        # The page renders an answer while that holds its place in the queue, which may be the last.
        self.page_queue = Queue(PAGE_REQUESTS, 2 * policy.body_bytes)
        self.metrics = Metrics(engine)
        self._paths = sorted(engine.info.files.mentioned, key=lambda path: -len(str(path)))
        self._threads: anyio.CapacityLimiter | None = None  # it must be made on the event loop
        self._warm_up_fault: str | None = None
        self._warming = threading.Thread(target=self._warm_up, name="qvl-warm-up")
        self._warming.start()

    def _warm_up(self) -> None:
        try:
            self.engine.warm_up()
        except Exception as error:
            log.exception("the kernels could not be compiled")
            self._warm_up_fault = f"the kernels could not be compiled ({type(error).__name__}); see the server's log"

    @property
    def compiling(self) -> bool:
        """Whether the warm-up, which compiles the kernels, is still running."""
        return self._warming.is_alive()

    def check_health(self) -> None:
        """Raise a 503 if the warm-up has failed or the scheduler has died."""
        if fault := self._warm_up_fault or self.engine.fault:
            raise ApiError(str(fault), 503, "loop_died")

    def without_paths(self, error: ApiError) -> ApiError:
        """Return an error for a client, in which this machine's files have only their names. The log has the paths."""
        message = str(error)
        for path in self._paths:
            message = message.replace(printable(str(path)), printable(path.name))
        return ApiError(message, error.status, error.code, error.param)

    async def on_thread(self, work: Callable[[], Value]) -> Value:
        """Run blocking work on a worker thread, and return its result. If the caller is cancelled, the thread runs on.

        Every request in the queue may have a thread, so that none waits for another's slow picture.
        """
        self._threads = self._threads or anyio.CapacityLimiter(self.queue.max_answers + PAGE_REQUESTS)
        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._threads)

    async def until_ready(self) -> None:
        """Wait for the warm-up to end, and then check the engine's health."""
        while self.compiling:
            await anyio.sleep(0.05)
        self.check_health()
