"""What a server's requests share."""

import logging
import threading
from collections.abc import Callable
from typing import TypeVar

import anyio

from qvl.engine.engine import Engine
from qvl.server.errors import ApiError
from qvl.server.metrics import Metrics
from qvl.server.policy import BODIES_HELD, Policy
from qvl.server.queue import Queue

log = logging.getLogger("qvl")

Value = TypeVar("Value")


class Service:
    def __init__(self, engine: Engine, policy: Policy) -> None:
        self.engine = engine
        self.policy = policy
        self.queue = Queue(engine.info.parallel + policy.max_queue, BODIES_HELD * policy.body_bytes)
        self.metrics = Metrics(engine)
        self._threads: anyio.CapacityLimiter | None = None  # it must be made on the event loop
        self._warm_up_fault: str | None = None
        self._warming = threading.Thread(target=self._warm_up, name="qvl-warm-up")
        self._warming.start()

    def _warm_up(self) -> None:
        try:
            self.engine.warm_up()
        except Exception as error:
            log.exception("the kernels could not be compiled")
            self._warm_up_fault = f"the kernels could not be compiled ({error!r}); see the server's log"

    @property
    def compiling(self) -> bool:
        return self._warming.is_alive()

    def check_health(self) -> None:
        if fault := self._warm_up_fault or self.engine.fault:
            raise ApiError(str(fault), 503, "loop_died")

    async def on_thread(self, work: Callable[[], Value]) -> Value:
        """Every request in the queue may have one, so that none waits for another's slow picture."""
        self._threads = self._threads or anyio.CapacityLimiter(self.queue.max_answers)
        return await anyio.to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._threads)

    async def until_ready(self) -> None:
        while self.compiling:
            await anyio.sleep(0.05)
        self.check_health()
