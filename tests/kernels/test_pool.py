import ctypes
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from qvl_kernels import Compute, Program
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.pool import _yield_address, shared_pool
from qvl_kernels.vector import Ints


@kernel
def count_after_neighbour(piece: WorkItem, counts: Ints, earlier: Ints) -> None:
    counts[piece.number] = counts[piece.number] + earlier[piece.number ^ 1] + 1


@pytest.mark.parametrize("threads", [1, 2, 24])
@pytest.mark.parametrize("pieces", [2, 6, 1000])
def test_each_piece_runs_once_and_jobs_run_in_order(threads, pieces):
    counts, program = np.zeros((3000, pieces), np.int64), Program(Compute(threads))
    for job in range(1, len(counts)):
        program.add(count_after_neighbour(), pieces, counts[job], counts[job - 1], cost=1e11 * (job % 500 == 0))
    program.run()
    assert (counts == np.arange(len(counts))[:, None]).all()


def test_idle_workers_go_to_sleep():
    program, counts = Program(Compute(2)), np.zeros(2, np.int64)
    program.add(count_after_neighbour(), 2, counts, counts.copy())
    [worker] = shared_pool(2)._workers
    deadline = time.monotonic() + 30

    def is_asleep():
        assert time.monotonic() < deadline
        return sys._current_frames()[worker.ident].f_code.co_name == "_sleep"

    while is_asleep():  # it starts asleep, so it must first be seen awake
        program.run()
        time.sleep(0)  # the worker needs the GIL to leave `_sleep`
    while not is_asleep():
        time.sleep(0.01)


def test_scratch_is_reused_only_once_it_is_dropped():
    program = Program(Compute())
    view = program.rows(8, 100)[2:, 5:]
    address, other = view.ctypes.data, program.rows(8, 100)
    assert not np.shares_memory(view, other)
    del view
    assert program.rows(8, 100)[2:, 5:].ctypes.data == address


@pytest.mark.parametrize(("offered", "chosen"), [({"sched_yield": 8, "swtch": 16}, 16), ({"sched_yield": 8}, 8)])
def test_macos_yields_without_losing_its_priority(monkeypatch, offered, chosen):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(**offered))
        address = _yield_address()
    assert address == chosen
