"""Scoring runs in the scheduler, as a request that ends after its prefill."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qvl
from qvl.engine import memory, runner
from qvl_kernels.program import watching
from tests.support.serving import until

TOKENS = list(range(1, 101))


@pytest.fixture
def model(qwen2, monkeypatch):
    monkeypatch.setattr(runner, "LOGIT_ROWS", 20)
    return qvl.load(qwen2.model, False, parallel=1)


def rows_of(model):
    return model._engine.logit_rows(model._engine.prepare_scoring(model._engine.conversation(TOKENS)))


def test_no_block_is_computed_before_it_is_asked_for_and_others_go_on_meanwhile(model):
    rows = rows_of(model)
    first = next(rows)
    until(lambda: not model._engine._scheduler._thread)
    assert model._engine.stats().prefilled_tokens == 20
    assert len(model.generate("Hi", max_tokens=3, ignore_eos=True).tokens) == 3
    np.testing.assert_array_equal([first, *rows], model.logits(TOKENS))


@pytest.mark.parametrize("count", [20, 100])
def test_rows_that_are_being_read_outlast_another_pass_of_their_shape(qwen2, count):
    model = qvl.load(qwen2.model, False)
    want = model.logits(TOKENS[:count])
    rows = model._engine.logit_rows(model._engine.prepare_scoring(model._engine.conversation(TOKENS[:count])))
    first = next(rows)
    model.logits(TOKENS[:count][::-1])
    np.testing.assert_array_equal([first, *rows], want)


def test_a_preempted_request_sends_each_row_once(model, monkeypatch, caplog):
    caplog.set_level("INFO", "qvl")
    want, rows, scheduler = model.logits(TOKENS), rows_of(model), model._engine._scheduler
    got = [next(rows) for _ in range(30)]
    [paused] = scheduler._states

    def free(*_, **__):  # the answer's second KV block fits only in place of the paused request
        return not (paused.sequence and any(each.sequence and not each.prefill for each in scheduler._states))

    monkeypatch.setattr(memory.MemoryManager, "free", free)
    assert len(model.generate("Hi", max_tokens=80, ignore_eos=True, draft_tokens=0).tokens) == 80
    assert "preempted" in caplog.text
    np.testing.assert_array_equal([*got, *rows], want)


def test_with_memory_for_one_two_requests_take_turns_and_nothing_is_computed_twice(model, monkeypatch):
    scheduler = model._engine._scheduler
    monkeypatch.setattr(
        memory.MemoryManager, "free", lambda *_, **__: not any(each.sequence for each in scheduler._states)
    )
    first = rows_of(model)
    rows = [next(first)]
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(model.logits, TOKENS)
        until(lambda: scheduler.counts() == (1, 1) and not scheduler._thread)
        rows += first
        np.testing.assert_array_equal(second.result(60), rows)
    assert model._engine.stats().prefilled_tokens == 200


def test_an_interrupted_call_frees_its_request_at_once(model, monkeypatch):
    monkeypatch.setattr("qvl.outputs.logprobs.log_softmax", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError) as kept:  # its traceback holds the generator
        model.perplexity("the cat is in the hat. " * 30, chunk_size=128)
    until(lambda: model._engine.stats()[:2] == (0, 0))
    assert kept.traceback


def test_a_dropped_request_leaves_the_scheduler(model):
    next(rows_of(model))
    model.generate("Hi", max_tokens=1)
    assert model._engine.stats()[:2] == (0, 0)


def test_only_score_uses_the_prefix_cache(model):
    model.logits(TOKENS)
    assert model._engine.stats().prefix_cache_bytes == 0
    model.score(TOKENS, [[5, 6], [7, 8, 9]])
    assert model._engine.stats().prefilled_tokens == 100 + 100 + 1 + 2


def test_the_steps_run_in_the_callers_context(model):
    seen = []
    with watching(lambda name, rows: seen.append(name)):
        model.logits(TOKENS, last=1)
    model.logits(TOKENS, last=1)
    assert seen.count("logits") == 1
