import pytest

from qvl.engine.scheduler import Scheduler
from tests.support.serving import until


@pytest.fixture
def hold_until(monkeypatch):
    """Holds the loop until this many requests wait. A batch submits them one by one, and the first may end early."""

    def hold(count):
        step = Scheduler._step

        def first_step(scheduler):
            until(lambda: sum(scheduler.counts()) >= count)
            monkeypatch.setattr(Scheduler, "_step", step)
            return step(scheduler)

        monkeypatch.setattr(Scheduler, "_step", first_step)

    return hold
