"""Many more threads than this machine may have cores give the same answers, and nothing hangs."""

import pytest

import qvl
from qvl.system import machine
from tests.support.checkpoints import picture
from tests.support.numbers import relative_error

pytestmark = pytest.mark.slow
SEEDED = {"max_tokens": 12, "ignore_eos": True, "temperature": 1, "top_k": 0, "seed": 1, "logprobs": True}
PROMPTS = ["Hi", "Read it. " * 30, "What is this?"]
PICTURES = [None, None, picture(140, 84)]


@pytest.fixture(params=["qwen3_vl", "qwen3_5_moe", "internvl"])
def load(request, generated, monkeypatch):
    monkeypatch.setattr(machine, "max_threads", lambda: 64)
    files = generated(request.param)
    return lambda **options: qvl.load(files.model, files.mmproj, cache_ram=0, **options)


def answers(model, **options):
    with model:
        results = model.generate_batch(PROMPTS, PICTURES, **SEEDED, **options)
    return [[(each.token, each.logprob) for each in result.logprobs] for result in results]


def test_exact_answers_are_the_same_to_the_bit(load):
    assert answers(load(threads=64, precision="exact")) == answers(load(threads=1, precision="exact"))


def test_drafts_change_no_bit_in_fast_mode(load):
    assert answers(load(threads=64), draft_tokens=3, prediction="Hi") == answers(load(threads=64), draft_tokens=0)


def test_efficiency_cores_join_only_long_jobs(generated, monkeypatch):
    from qvl_kernels import program

    monkeypatch.setattr(machine, "default_threads", lambda: 1)
    monkeypatch.setattr(machine, "efficiency_threads", lambda: 5)
    files, used, shared_pool = generated("qwen3_5"), [], program.shared_pool
    want = qvl.load(files.model, files.mmproj, threads=1).logits(PROMPTS[1], PICTURES[2])
    model = qvl.load(files.model, files.mmproj)
    assert relative_error(model.logits(PROMPTS[1], PICTURES[2]), want) < 1e-4
    monkeypatch.setattr(program, "shared_pool", lambda threads: used.append(threads) or shared_pool(threads))
    model.generate("Another. " * 30, max_tokens=20, ignore_eos=True, draft_tokens=0)
    assert 6 in used and used[-40:] == [1] * 40
