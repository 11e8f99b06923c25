import ctypes
import itertools
import sys
import time
from types import SimpleNamespace

import numpy as np
import pytest

from qvl_kernels import Compute, Program
from qvl_kernels.kernel import WorkItem, kernel
from qvl_kernels.pool import ASLEEP, PADDING_WORDS, PER_THREAD, Pool, _yield_address
from qvl_kernels.program import Call
from qvl_kernels.vector import Ints


@kernel
def count_after_neighbour(piece: WorkItem, counts: Ints, earlier: Ints) -> None:
    counts[piece.number] = counts[piece.number] + earlier[piece.number ^ 1] + 1


@kernel
def add_one(piece: WorkItem, counts: Ints, earlier: Ints) -> None:
    counts[piece.number] = counts[piece.number] + earlier[piece.number] + 1


@pytest.mark.parametrize("threads", [1, 2, 64])
@pytest.mark.parametrize("pieces", [2, 6, 1000])
def test_each_piece_runs_once_and_jobs_run_in_order(threads, pieces):
    counts, program = np.zeros((3000, pieces), np.int64), Program(Compute(threads))
    for job in range(1, len(counts)):
        program.add(count_after_neighbour(), pieces, counts[job], counts[job - 1], cost=1e11 * (job % 500 == 0))
    program.run()
    assert (counts == np.arange(len(counts))[:, None]).all()


@pytest.mark.parametrize("threads", [1, 2, 64])
def test_fused_calls_keep_the_order_of_their_chain(threads):
    counts, program = np.zeros((500, 3, 100), np.int64), Program(Compute(threads))
    for before, (first, second, apart) in itertools.pairwise(counts):
        chain = [Call(add_one(), 100, (first, before[2])), Call(add_one(), 100, (second, first))]
        program.add_fused([chain, [Call(add_one(), 70, (apart, before[1]), cost=1e12)]])
    program.run()
    want = np.zeros_like(counts)
    for before, (first, second, apart) in itertools.pairwise(want):
        first[:], second[:], apart[:70] = before[2] + 1, before[2] + 2, before[1][:70] + 1
    np.testing.assert_array_equal(counts, want)


def test_idle_workers_go_to_sleep_and_wake():
    pool = Pool(2)
    deadline = time.monotonic() + 30

    def is_asleep():
        assert time.monotonic() < deadline
        return pool._state[PER_THREAD + PADDING_WORDS + ASLEEP]

    for _ in range(3):  # only a worker that has woken says again that it sleeps
        while not is_asleep():
            time.sleep(0.01)
        pool.run(0, 0)
    pool.close()
    assert not pool._workers[0].is_alive()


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
