"""A recurrent model goes back only to a checkpoint. From any, exact answers are those of a fresh start."""

import mmap
import weakref

import numpy as np
import pytest

import qvl
from qvl.engine import runner
from qvl.models.cache import recurrent as states
from qvl.options.settings import Settings
from qvl_kernels import Program
from tests.support.checkpoints import TEMPLATE, picture
from tests.support.prompts import built
from tests.support.serving import until

OPTIONS = {"max_tokens": 40, "seed": 0, "logprobs": True, "regex": "[b-d]{40}"}
# As Qwen3.5's does, it starts an answer with text that it leaves out of the history.
FORGETFUL = TEMPLATE.replace("assistant\n{% endif %}", "assistant\nHm.\n{% endif %}")
PICTURE, LONG = picture(320, 256), "Say what you see, and take your time over it. "


@pytest.fixture
def load(generated):
    files = generated("qwen3_5")
    return lambda **options: qvl.load(files.model, files.mmproj, precision="exact", chat_template=FORGETFUL, **options)


@pytest.fixture
def ask(load):
    """Returns the answer as a message, and how many of the prompt's tokens were read."""
    fresh = load(cache_ram=0)

    def asked(model, *messages):
        messages = [{"role": "user", "content": each} if isinstance(each, str | list) else each for each in messages]
        result = model.generate(messages, **OPTIONS)
        assert result.logprobs == fresh.generate(messages, **OPTIONS).logprobs
        return {"role": "assistant", "content": result.text}, result.usage.prompt_tokens - result.usage.cached_tokens

    return asked


def about_the_picture(text):
    return [{"type": "image", "image": PICTURE}, {"type": "text", "text": text}]


def test_a_follow_up_an_edit_and_a_regeneration_do_not_reread_the_chat(load, ask):
    model, first = load(), about_the_picture(LONG)
    answer, whole = ask(model, first)
    assert whole > 150 and ask(model, first)[1] == 0
    ending = len(model.tokenize("\nassistant\nHm.\n")) + 1  # after the user's turn has ended
    turn = len(model.tokenize("\nuser\n")) + 2

    second, read = ask(model, first, answer, LONG)
    assert read == ending - 4 + 40 + 1 + turn + len(model.tokenize(LONG)) + ending
    assert ask(model, first, answer, "Or not?")[1] == turn + len(model.tokenize("Or not?")) + ending
    assert ask(model, about_the_picture("Which?"))[1] == 1 + len(model.tokenize("Which?")) + 1 + ending
    assert ask(model, first, answer, LONG, second, "And?")[1] < 100
    assert model._engine.runner.done["views"] == 1


def test_another_ending_of_a_long_text_rereads_at_most_a_chunk(load, ask, monkeypatch):
    monkeypatch.setattr(runner, "PREFILL_TOKENS", 100)
    model = load()
    assert ask(model, LONG * 30 + "Why?")[1] > 1000
    assert ask(model, LONG * 30 + "When?")[1] < 125


def test_the_end_of_a_picture_has_a_checkpoint_wherever_chunks_end(load, ask, monkeypatch):
    model = load(vision_cache_ram=0)
    end = built(model, [{"role": "user", "content": about_the_picture("")}], []).spans[0].end
    monkeypatch.setattr(runner, "PREFILL_TOKENS", end - 5)
    for question in (LONG, "Which?"):
        ask(model, about_the_picture(question))
    assert model._engine.runner.done["views"] == 1


@pytest.mark.slow
def test_states_are_few_and_count_against_the_cache(load, ask, monkeypatch):
    live, counts, size = weakref.WeakSet(), [], load()._engine.runner.decoder.new_cache().state_bytes

    def counted(size, whole=False):
        live.add(memory := mmap.mmap(-1, size))
        counts.append(len(live))
        return np.frombuffer(memory, np.uint8)

    monkeypatch.setattr(states, "new_block", counted)
    monkeypatch.setattr(runner, "PREFILL_TOKENS", 300)
    chat = [{"role": role, "content": f"{number} {LONG}"} for number in range(10) for role in ("user", "assistant")]
    for mebibytes, most, guesses in ((2048, states.MAX_CHECKPOINTS, 0), (15, 3, 0), (15, 3, 4)):
        model = load(cache_ram=mebibytes)
        counts.clear()
        model.generate([*chat, {"role": "user", "content": "So?"}], **OPTIONS, draft_tokens=guesses)
        assert max(counts) <= states.MAX_CHECKPOINTS + 2 + guesses  # as is reserved, and a state for each guess
        until(lambda: 0 < len(live) <= most)  # noqa: B023
        assert len(live) * size < model._engine.runner.memory.prefixes.bytes <= mebibytes << 20
        assert ask(model, *chat, "So?")[1] == 0
        model._engine.runner.memory.free(2**62)
        until(lambda: not live)


def test_a_prompt_that_is_given_up_midway_leaves_only_true_states(load, ask, monkeypatch):
    monkeypatch.setattr(runner, "PREFILL_TOKENS", 100)
    model, steps, calls = load(), Program.steps, []

    def cancelling(program):
        yield from steps(program)
        calls.append(program)
        if len(calls) == 6:  # two to get ready, and two for each chunk
            for request in model._engine._scheduler._requests():
                request.cancelled = True
            yield 1.0

    with monkeypatch.context() as patch:
        patch.setattr(Program, "steps", cancelling)
        model._engine._scheduler.submit(*model._engine.prepare(model._engine.conversation(LONG * 12), Settings()))
        until(lambda: len(calls) == 6 and model._engine._scheduler.counts() == (0, 0))
    assert 50 < len(model.logits(LONG * 12)) - ask(model, LONG * 12)[1] <= 100


def test_a_step_that_fails_midway_is_an_error_and_never_a_wrong_answer(load, ask, monkeypatch, hold_until):
    model, steps, failures = load(), Program.steps, [RuntimeError("midway")]

    def failing(program):
        yield from steps(program)
        if model._engine.runner.done["decoded"] > 10 and len(program._jobs) > 9 and failures:
            raise failures.pop()

    monkeypatch.setattr(Program, "steps", failing)
    hold_until(2)
    results = model.generate_batch(["a", "b"], **OPTIONS, draft_tokens=0)  # an answer outlasts a drafter's failure
    assert all("spoilt" in str(each) for each in results)
    assert ask(model, "a")[1] == 0


@pytest.mark.slow
def test_a_batch_keeps_only_the_checkpoints_that_fit_in_the_prefix_cache(load, monkeypatch):
    live, counts, decode = weakref.WeakSet(), [], runner.ModelRunner.decode

    def counted(size, whole=False):
        live.add(memory := mmap.mmap(-1, size))
        return np.frombuffer(memory, np.uint8)

    prompts = [[{"role": "user", "content": about_the_picture(f"{number} {LONG}")}] for number in range(6)]
    options = OPTIONS | {"draft_tokens": 0}
    expected = [load(cache_ram=0).generate(prompt, **options).logprobs for prompt in prompts]
    monkeypatch.setattr(states, "new_block", counted)
    monkeypatch.setattr(runner.ModelRunner, "decode", lambda *given: counts.append(len(live)) or decode(*given))
    model = load(cache_ram=15)
    assert [result.logprobs for result in model.generate_batch(prompts, **options)] == expected
    state_bytes = model._engine.runner.decoder.new_cache().state_bytes
    assert (max(counts) - len(prompts)) * state_bytes <= 15 << 20  # beside the state that each answer decodes with

    roomy = load(parallel=2)  # here the checkpoint after the picture outlasts the answer that saved it
    assert [result.logprobs for result in roomy.generate_batch(prompts, **options)] == expected
    later = roomy.generate([{"role": "user", "content": about_the_picture("Which?")}], **options)
    assert later.usage.prompt_tokens - later.usage.cached_tokens < 40
