"""The generation loop with many requests in it: their answers, the caches, memory, and each one's trouble."""

import gc
import itertools
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import qvl
from qvl.engine import memory, scheduler
from qvl.engine.request import MAX_UNREAD
from qvl.engine.runner import ModelRunner
from qvl.models.passes import PassShape
from qvl_kernels import program
from tests.support.checkpoints import IDS, picture
from tests.support.files import rewritten
from tests.support.serving import until

GREEDY = {"temperature": 0, "max_tokens": 20, "ignore_eos": True}
LETTERS = {"logit_bias": {IDS[letter]: 30 for letter in "bcdfgjklm"}, "ignore_eos": True}


@pytest.fixture
def load(qwen2):
    return lambda **options: qvl.load(qwen2.model, qwen2.mmproj, **{"precision": "exact"} | options)


@pytest.fixture
def alone(load):
    """With nothing cached, and nothing beside it."""
    return load(cache_ram=0, vision_cache_ram=0, parallel=1).generate


@pytest.fixture
def batches(monkeypatch):
    """The size of each step of decoding."""
    sizes, step = [], ModelRunner.decode
    monkeypatch.setattr(ModelRunner, "decode", lambda *arguments: sizes.append(len(arguments[1])) or step(*arguments))
    return sizes


def sixteen_requests():
    return [
        {
            "prompt": f"Question {number}" * (1 + number % 5),
            "images": [picture(56 + 28 * (number % 4), 56 + 28 * (number % 3), seed=number)] * (number != 7),
            "temperature": 0.3 * (number % 5),
            "top_k": 5 + number,
            "repeat_penalty": 1 + number % 2,
            "seed": number,
            "max_tokens": 60 + number,
            "top_logprobs": 2,
            **({"regex": "[a-z ]{70}"} if number % 4 == 1 else {"ignore_eos": True}),
        }
        for number in range(16)
    ]


@pytest.mark.slow
def test_sixteen_at_once_each_equal_their_solo_run(load, alone, batches, hold_until):
    requests = sixteen_requests()
    want = [alone(**each) for each in requests]
    assert len({tuple(result.tokens) for result in want}) == 16 and set(batches) == {1}

    def check(results):
        assert [(each.text, each.logprobs) for each in results] == [(each.text, each.logprobs) for each in want]

    hold_until(9)
    check(load().generate_batch(requests))
    assert max(batches) > 8
    batches.clear()
    with ThreadPoolExecutor(16) as pool:
        model = load()
        check(pool.map(lambda each: model.generate(**each), requests))
    assert max(batches) > 1


def test_a_batch_keeps_to_its_limit_and_a_failure_to_its_place(load, alone, png, batches, hold_until):
    hold_until(2)
    images = [png, "absent.png", None, [png, png], None]
    results = load(parallel=2).generate_batch(["a", "b", "c", "d", {"prompt": "e", "temp": 1}], images, **GREEDY)
    assert max(batches) == 2
    assert "absent.png" in str(results[1]) and isinstance(results[4], qvl.QvlError)
    for number in (0, 2, 3):
        assert results[number].tokens == alone("abcd"[number], images[number], **GREEDY).tokens


@pytest.mark.parametrize(
    "arguments",
    [
        {"prompts": "Hi"},
        {"prompts": [{"role": "user", "content": "Hi"}]},
        {"prompts": ["a", "b"], "images": ["x.png"]},
        {"prompts": ["a"], "regex": "("},
    ],
    ids=str,
)
def test_a_batch_that_is_wrong_as_a_whole_is_refused(model, arguments):
    with pytest.raises(qvl.QvlError):
        model.generate_batch(**arguments)


def test_the_same_bytes_in_another_shape_are_another_picture(model, alone):
    data = picture(140, 84).tobytes()
    for size, text in itertools.product([(140, 84), (84, 140)], ["<__media__>Hi", "Hi<__media__>"]):
        shaped = Image.frombytes("RGB", size, data)
        options = GREEDY | {"logprobs": True}
        assert model.generate(text, [shaped], **options).logprobs == alone(text, [shaped], **options).logprobs
    assert model._engine.runner.done["views"] == 2


def test_forks_of_one_conversation_do_not_disturb_each_other(model, alone):
    """They part at every kind of place in a block, and are then all gone on with."""
    base = np.random.default_rng(0).integers(0, 256, 200).tolist()
    prompts = [[*base[:length], 1, 2, number] for number, length in enumerate([200, 128, 127, 129, 70, 199])]
    for _ in range(2):
        results = model.generate_batch(prompts, **GREEDY, logprobs=True)
        assert [each.logprobs for each in results] == [
            alone(each, **GREEDY, logprobs=True).logprobs for each in prompts
        ]
        assert all(each.usage.cached_tokens >= 70 for each in results[1:])
        prompts = [prompt + result.tokens + [7] for prompt, result in zip(prompts, results, strict=True)]
    assert [each.usage.prompt_tokens - each.usage.cached_tokens for each in results] == [2] * 6


def test_caches_keep_to_their_limits_and_drop_the_least_lately_used(load):
    block, view = load()._engine.runner.decoder.new_cache().block_bytes, 15 * 512 * 4
    model = load(cache_ram=4.5 * block / 2**20, vision_cache_ram=2.5 * view / 2**20)

    def ask(seed):
        result, held = model.generate("Hi", [picture(140, 84, seed)], max_tokens=1), model._engine.runner.memory
        assert held.prefixes.bytes <= 4.5 * block and held.views.bytes <= 2.5 * view
        assert 64 < result.usage.prompt_tokens <= 128
        return result.usage.cached_tokens == result.usage.prompt_tokens

    assert [ask(seed) for seed in (0, 1, 0, 2, 0, 1)] == [False, False, True, False, True, False]
    assert model._engine.runner.done["views"] == 3
    ask(3), ask(4), ask(1)
    assert model._engine.runner.done["views"] == 6
    model.generate("long " * 100, max_tokens=1)
    assert model.generate("long " * 100, max_tokens=1).usage.cached_tokens == 4 * 64


def test_streams_go_on_while_a_picture_is_read_and_a_brief_question_overtakes_it(load, monkeypatch):
    monkeypatch.setattr(program, "STEP_COST", 2e7)
    model = load(image_min_tokens=4000, ctx_size=10**6)
    stream = model.stream("Hi", **LETTERS)
    next(stream)
    page = model._engine.prepare_one("Hi", [picture(140, 84)], max_tokens=1)
    model._engine._scheduler.submit(page)
    for _ in range(MAX_UNREAD + 5):
        next(stream)
    assert model.generate("Ho", max_tokens=2, **LETTERS).usage.completion_tokens == 2
    assert not page.generation.finish_reason
    page.cancelled = True


def test_a_prefill_of_one_token_keeps_its_logits_while_others_decode(load):
    """It runs as a decode step does, and those share the memory for their logits."""
    model, plain, start = load(), load(cache_ram=0), [*range(100, 170)]
    model.generate(start, max_tokens=1)
    other = model._engine.submit(model._engine.prepare_one("Hi", max_tokens=-1, ignore_eos=True, draft_tokens=0))
    for last in range(20):
        got, want = (
            each.generate([*start, last], max_tokens=1, temperature=0, logprobs=True) for each in (model, plain)
        )
        assert (got.usage.cached_tokens, got.logprobs) == (70, want.logprobs)
    other.cancel()


def test_attention_over_a_long_past_is_cut_into_more_steps(model):
    short, long = (
        model._engine.runner.decoder._record(PassShape((1024,), (1,), (past,), 512, False)).program
        for past in (0, 100_000)
    )
    assert len(long._steps) > 5 * len(short._steps)


def test_a_stalled_or_abandoned_stream_costs_nothing_and_holds_no_place(load, alone):
    model = load(parallel=1)
    stalled, dropped = (model.stream("Hi", max_tokens=100, temperature=0, **LETTERS) for _ in range(2))
    first = next(stalled), next(dropped)
    del dropped
    assert model.generate("Ho", **GREEDY).tokens == alone("Ho", **GREEDY).tokens
    until(lambda: not model._engine._scheduler._thread)
    assert (
        model._engine._scheduler.counts() == (1, 0)
        and model._engine.runner.done["decoded"] <= 2 * (MAX_UNREAD + 1) + 20
    )
    assert first[0] + "".join(stalled) == alone("Hi", max_tokens=100, temperature=0, **LETTERS).text


def test_closing_a_stalled_stream_frees_it(model):
    next(stream := model.stream("Hi", **LETTERS))
    until(lambda: not model._engine._scheduler._thread)
    stream.close()
    until(lambda: model._engine._scheduler.counts() == (0, 0))


def test_closing_a_stream_from_another_thread_ends_its_reader(load):
    model = load(ctx_size=10**6)
    stream = model.stream("Hi", **LETTERS, loop_guard=False)
    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(list, stream)
        until(lambda: model._engine.stats().decoded_tokens > 5)
        stream.close()
        assert reader.result(60) and stream.result is None


def test_a_batch_goes_on_while_another_caller_is_reading(load, monkeypatch):
    monkeypatch.setattr(program, "STEP_COST", 2e7)
    model = load(image_min_tokens=2000)
    model._engine._scheduler.submit(page := model._engine.prepare_one("Hi", [picture(140, 84)], max_tokens=1))
    assert len(model.generate_batch(["Hi"], **GREEDY)[0].tokens) == 20 and not page.generation.finish_reason
    page.cancelled = True


def test_a_pass_that_one_thread_has_taken_is_not_put_back_by_another(model):
    class Taken(dict):
        def __iter__(self):
            return iter([self.popitem()[0]])  # just after it was seen

    model.generate("Hi", **GREEDY, draft_tokens=0)
    decoder = model._engine.runner.decoder
    decoder._passes = Taken(decoder._passes)
    decoder.release_scratch()
    assert not len(decoder._passes)


def test_an_exit_handler_that_waits_for_a_caller_does_not_hang(qwen2):
    program = f"""if True:
        import atexit, threading, qvl
        atexit.register(lambda: worker.join())
        next(stream := qvl.load({str(qwen2.model)!r}).stream("Hi", ignore_eos=True))
        (worker := threading.Thread(target=list, args=(stream,), daemon=True)).start()"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=300).returncode == 0


def test_a_dropped_model_is_freed_without_the_garbage_collector(load, png):
    """Windows lets nobody replace a file that is still mapped."""
    gc.disable()
    try:
        model = load()
        model.generate("Hi", [png], max_tokens=2)
        model.score("Hi", ["yes", "no way"], [png])
        parts = [weakref.ref(each) for each in (model._engine.runner.decoder, model._engine.runner.projector)]
        del model
        until(lambda: not any(part() for part in parts))
    finally:
        gc.enable()


def test_an_idle_model_has_no_loop_and_can_be_freed(load):
    model = load()
    model.generate("Hi", max_tokens=2)
    runner = weakref.ref(model._engine.runner)
    del model
    until(lambda: gc.collect() is not None and not runner())
    until(lambda: "qvl-loop" not in [thread.name for thread in threading.enumerate()])


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_a_nan_fails_its_own_request_alone(qwen2, tmp_path, precision):
    poison = IDS["z"]
    file = rewritten(qwen2.model, tmp_path / "m.gguf", edit=lambda all: all["token_embd.weight"][poison].fill(np.nan))
    model, healthy = qvl.load(file, precision=precision), {"prompt": "Hi", "temperature": 0, **LETTERS}
    results = model.generate_batch([healthy, {"logit_bias": {poison: 100}}, "z", healthy], max_tokens=5)
    assert all("NaN" in str(each) for each in results[1:3])
    assert results[0].tokens == results[3].tokens == model.generate(**healthy, max_tokens=5).tokens


def test_an_exception_in_a_shared_step_fails_its_own_request_alone(model, alone, monkeypatch):
    want, step = alone("Hi", **GREEDY, logit_bias={5: -100}).tokens, ModelRunner.decode

    def fragile(runner, conversations, tokens):
        if any(5 in each for each in tokens):
            raise MemoryError
        return step(runner, conversations, tokens)

    monkeypatch.setattr(ModelRunner, "decode", fragile)
    good, bad = model.generate_batch([{"prompt": "Hi", "logit_bias": {5: bias}} for bias in (-100, 100)], **GREEDY)
    assert good.tokens == want and "out of memory" in str(bad)


def test_when_the_loop_dies_every_waiter_is_told(load, monkeypatch):
    model = load(parallel=2)
    turn = scheduler.Scheduler._step
    monkeypatch.setattr(scheduler.Scheduler, "_step", lambda self: 1 / 0 if sum(self.counts()) == 4 else turn(self))
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(model.generate, "Hi", ignore_eos=True) for _ in range(4)]
        assert all("loop died" in str(call.exception(120)) for call in calls)
    with pytest.raises(qvl.QvlError, match="ZeroDivisionError"):
        model.generate("Hi")


@pytest.fixture
def small_machine(monkeypatch):
    """Its only memory is so many blocks of KV cache. Returns the most that were ever in use."""

    def limit(model, blocks):
        from qvl.engine import runner
        from qvl.models.cache import kv as cache

        size, new_block, live, peak = model._engine.runner.decoder.new_cache().block_bytes, cache.new_block, [], [0]

        def counted(size):
            weakref.finalize(block := new_block(size), live.pop)
            live.append(1)
            peak[0] = max(peak[0], len(live))
            return block

        monkeypatch.setattr(cache, "new_block", counted)
        monkeypatch.setattr(runner, "working_bytes", lambda *_: 0)
        monkeypatch.setattr(memory, "available_memory", lambda: int((blocks + 0.5 - len(live)) * size))
        return peak

    return limit


@pytest.mark.slow
def test_when_memory_is_short_requests_take_turns_and_lose_nothing(model, alone, small_machine, caplog, batches):
    caplog.set_level("INFO", "qvl")
    requests = [{"prompt": f"Hi {seed}", "seed": seed, "temperature": 1, "max_tokens": 200} for seed in range(5)]
    want = [alone(**each, ignore_eos=True).tokens for each in requests]
    peak = small_machine(model, 8)
    assert [each.tokens for each in model.generate_batch(requests, ignore_eos=True)] == want
    assert "set aside" in caplog.text and peak[0] <= 8 and max(batches) > 1


@pytest.mark.slow
def test_a_preempted_prompt_of_a_batch_decodes_its_picture_again(load, alone, small_machine, monkeypatch, caplog):
    caplog.set_level("INFO", "qvl")
    monkeypatch.setattr(
        ModelRunner, "prefill_bytes", lambda _, sequence, prompt: sequence.cache.bytes_to_hold(len(prompt) + 1)
    )
    options = {"temperature": 0, "max_tokens": 200, "ignore_eos": True}
    pictures = [picture(56, 56, seed=seed) for seed in range(4)]
    want = [alone("Hi", each, **options).tokens for each in pictures]
    small_machine(model := load(vision_cache_ram=0, cache_ram=0), 8)
    assert [each.tokens for each in model.generate_batch(["Hi"] * 4, pictures, **options)] == want
    assert "set aside" in caplog.text and model._engine.runner.done["views"] > 4


def test_a_stalled_stream_gives_up_its_memory_and_goes_on_later(model, alone, small_machine):
    options = {"temperature": 1, "seed": 1, "max_tokens": 100, **LETTERS}
    want = alone("Hi", **options).text
    peak, stream = small_machine(model, 5), model.stream("Hi", **options)
    first = next(stream)
    assert len(model.generate([1] * 260, **GREEDY).tokens) == 20
    assert first + "".join(stream) == want and peak[0] <= 5


def test_what_can_never_fit_is_refused_and_the_rest_go_on(model, small_machine):
    small_machine(model, 4)
    model.generate("Hi", max_tokens=1)
    before, refused, after = model.generate_batch(["Hi", [1] * 1000, "Ho"], **GREEDY)
    assert "of memory" in str(refused) and len(before.tokens) == len(after.tokens) == 20


def test_running_out_of_memory_keeps_the_answer_so_far(model, small_machine, caplog):
    small_machine(model, 3)
    result = model.generate("Hi", ignore_eos=True)
    assert (result.finish_reason, result.usage.total_tokens) == ("length", 2 * 64 + 1)
    assert "no memory" in caplog.text
