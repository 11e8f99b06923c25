"""Scoring runs in the scheduler, as a request that ends after its prefill."""

import numpy as np
import pytest

import qvl
from qvl.engine import memory, runner
from qvl.inputs.builder import PromptOptions
from qvl_kernels.program import watching
from tests.support.serving import until

TOKENS = list(range(1, 101))


@pytest.fixture
def model(qwen2, monkeypatch):
    monkeypatch.setattr(runner, "LOGIT_ROWS", 20)
    return qvl.load(qwen2.model, False, parallel=1)


def rows_of(model):
    return model._engine.logit_rows(model._engine.prepare_scoring(TOKENS, [], PromptOptions()))


def test_no_block_is_computed_before_it_is_asked_for_and_others_go_on_meanwhile(model):
    rows = rows_of(model)
    first = next(rows)
    until(lambda: not model._engine._scheduler._thread)
    assert model._engine.stats().prefilled_tokens == 20
    assert len(model.generate("Hi", max_tokens=3, ignore_eos=True).tokens) == 3
    np.testing.assert_array_equal([first, *rows], model.logits(TOKENS))


def test_a_preempted_request_sends_each_row_once(model, monkeypatch, caplog):
    caplog.set_level("INFO", "qvl")
    model.generate("Ho", max_tokens=1)  # a first request has a memory check of its own
    want, rows, engine = model.logits(TOKENS), rows_of(model), model._engine
    got = [next(rows) for _ in range(30)]
    paused = engine._scheduler._states[0]
    monkeypatch.setattr(
        memory.MemoryManager, "free", lambda *_, **__: paused.sequence is None or not paused.request.stalled
    )
    model.generate("Hi", max_tokens=2)
    assert "preempted" in caplog.text
    monkeypatch.setattr(memory.MemoryManager, "free", lambda *_, **__: True)
    np.testing.assert_array_equal([*got, *rows], want)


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
