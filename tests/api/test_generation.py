import multiprocessing
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import qvl
from tests.support.checkpoints import IDS, picture
from tests.support.files import rewritten
from tests.support.reference import Reference

GREEDY = {"temperature": 0, "max_tokens": 20, "ignore_eos": True}
LETTERS = {"logit_bias": {IDS[letter]: 30 for letter in "bcdfgjklm"}}  # they merge with nothing


def test_a_stream_is_the_answer_in_pieces(model, png):
    stream = model.stream("Hi", [png], **GREEDY)
    assert stream.result is None
    pieces, result = list(stream), model.generate("Hi", [png], **GREEDY)
    assert list(stream) == []
    assert "".join(pieces) == stream.result.text == result.text
    assert (stream.result.tokens, result.finish_reason) == (result.tokens, "length")
    assert (result.usage.prompt_tokens, result.usage.completion_tokens) == (len(model.logits("Hi", [png])), 20)


@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_a_seed_fixes_the_answer(qwen2, png, precision):
    model = qvl.load(qwen2.model, qwen2.mmproj, precision=precision)

    def tokens(seed):
        return model.generate("Hi", [png], temperature=1.5, max_tokens=30, ignore_eos=True, seed=seed).tokens

    assert tokens(1) == tokens(1) != tokens(2)
    assert tokens(None) != tokens(None)


def test_end_tokens(model):
    for end in ("<|im_end|>", "<|endoftext|>"):
        bias = {"logit_bias": {IDS[end]: 100}, "max_tokens": 5}
        result = model.generate("Hi", **bias)
        assert (result.text, result.tokens, result.finish_reason) == ("", [], "stop")
        assert model.generate("Hi", show_special=True, **bias).text == end
        assert len(model.generate("Hi", ignore_eos=True, **bias).tokens) == 5


def test_control_tokens_are_hidden_unless_asked_for(model):
    bias = {"logit_bias": {IDS["<|box_start|>"]: 100}, "max_tokens": 2}
    assert (model.generate("Hi", **bias).text, model.generate("Hi", show_special=True, **bias).text) == (
        "",
        "<|box_start|>" * 2,
    )


def test_stop_strings(model):
    whole = model.generate("Hi", **GREEDY, **LETTERS).text
    result = model.generate("Hi", stop=["never", whole[8:11]], **GREEDY, **LETTERS)
    assert (result.text, result.finish_reason) == (whole[: whole.index(whole[8:11])], "stop")


@pytest.mark.parametrize(
    "option",
    [
        {"repeat_penalty": 3},
        {"presence_penalty": 2},
        {"frequency_penalty": 1},
        {"frequency_penalty": 1, "repeat_last_n": 3},
    ],
    ids=str,
)
def test_penalties(qwen2, model, option):
    tokens, reference = model.generate("Hi", **GREEDY, **LETTERS, **option).tokens, Reference(qwen2.folder)
    logits = reference.logits(reference.prompt_tokens([{"text": "Hi"}]) + tokens[:-1], [])[-20:]
    logits[:, list(LETTERS["logit_bias"])] += 30
    for step, row in enumerate(logits):
        for token, count in Counter(tokens[:step][-option.get("repeat_last_n", 64) :]).items():
            row[token] = (
                row[token] / option.get("repeat_penalty", 1)
                - option.get("presence_penalty", 0)
                - count * option.get("frequency_penalty", 0)
            )
    assert tokens == logits.argmax(1).tolist() != model.generate("Hi", **GREEDY, **LETTERS).tokens


def test_a_temperature_that_the_file_makes_useless_gets_a_warning(qwen2, tmp_path, caplog):
    greedy = qvl.load(rewritten(qwen2.model, tmp_path / "m.gguf", {"general.sampling.top_k": 1}))
    greedy.stream("Hi", temperature=1, top_k=40)
    assert "no effect" not in caplog.text
    greedy.stream("Hi", temperature=1)
    assert "no effect" in caplog.text


def test_the_files_sampling_defaults_yield_to_the_callers(qwen2, model, tmp_path):
    other = qvl.load(rewritten(qwen2.model, tmp_path / "m.gguf", {"general.sampling.temp": 5.0}), precision="exact")
    options = {"max_tokens": 20, "seed": 0, "ignore_eos": True}
    assert other.generate("Hi", **options).tokens == model.generate("Hi", temperature=5, **options).tokens
    assert other.generate("Hi", **GREEDY).tokens == model.generate("Hi", **GREEDY).tokens


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": 1.5},
        {"max_tokens": "3"},
        {"stop": [""]},
        {"logit_bias": {999: 1}},
        {"logit_bias": {-1: 1}},
        {"temp": 1},
        {"repeat_penalty": 0},
    ],
    ids=str,
)
def test_bad_settings_are_refused_at_once(model, option):
    with pytest.raises(qvl.QvlError, match=next(iter(option))):
        model.stream("Hi", **option)


def test_a_full_context_ends_the_answer(qwen2, caplog):
    result = qvl.load(qwen2.model, ctx_size=70).generate("Hi", ignore_eos=True)
    assert (result.finish_reason, result.usage.total_tokens) == ("length", 70)
    assert "the context is full" in caplog.text


def test_a_huge_context_costs_nothing_until_it_is_filled(qwen2):
    qvl.load(qwen2.model).generate("Hi", max_tokens=2)
    before = psutil.Process().memory_info().vms
    model = qvl.load(qwen2.model, ctx_size=10**9)
    model.generate("Hi", max_tokens=2)
    assert psutil.Process().memory_info().vms - before < 100 << 20


def test_a_later_turn_processes_only_its_new_text(qwen2, model):
    messages = [
        {"role": "user", "content": [{"type": "image", "image": picture(140, 84)}, {"type": "text", "text": "Hi"}]}
    ]
    first = model.generate(messages, **GREEDY, **LETTERS)
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "And then?"}]
    second = model.generate(messages, **GREEDY)
    assert second.usage.cached_tokens == first.usage.total_tokens - 1  # the last token was chosen, and never fed
    assert first.timings.encode > second.timings.encode == 0
    assert second.tokens == qvl.load(qwen2.model, qwen2.mmproj, precision="exact").generate(messages, **GREEDY).tokens


def test_earlier_calls_never_change_an_exact_answer(qwen2, model):
    one, other = picture(140, 84), picture(140, 84, seed=1)
    calls = [
        ("Hi", [one]),
        ("Hi", [other]),
        ("Ho", [other]),
        ("Ho", [other]),
        ("Ho", [other, one]),
        ("Ho", [other]),
        ("Hi", []),
        ("Hi", []),
    ]
    for call in calls:
        fresh = qvl.load(qwen2.model, qwen2.mmproj, precision="exact")
        assert model.generate(*call, **GREEDY).tokens == fresh.generate(*call, **GREEDY).tokens


@pytest.mark.parametrize("calls", range(1, 9))
def test_an_interruption_anywhere_leaves_the_model_usable(qwen2, model, png, monkeypatch, calls):
    from qvl_kernels.pool import Pool

    def interrupted(pool, *jobs, original=Pool.run, remaining=[calls]):  # noqa: B006
        original(pool, *jobs)
        remaining[0] -= 1
        if not remaining[0]:
            raise KeyboardInterrupt

    want = qvl.load(qwen2.model, qwen2.mmproj, precision="exact").generate("Hi", [png], **GREEDY).tokens
    monkeypatch.setattr(Pool, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model.generate("Hi", [png], **GREEDY)
    assert model.generate("Hi", [png], **GREEDY).tokens == want


def test_threads_and_interleaved_streams_keep_their_own_answers(model, png):
    calls = [(f"Question {number}", [png] * (number % 2)) for number in range(8)]
    want = [model.generate(*call, **GREEDY, **LETTERS).text for call in calls]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda call: model.generate(*call, **GREEDY, **LETTERS).text, calls)) == want
    streams = [model.stream(*call, **GREEDY, **LETTERS) for call in calls]
    assert ["".join(pieces) for pieces in zip(*zip(*streams, strict=True), strict=True)] == want


def _answer_in_child(source, results):
    model = source if isinstance(source, qvl.Model) else qvl.load(source, precision="exact")
    results.put(model.generate("Hi", **GREEDY).tokens)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("method", sorted({"fork", "spawn"} & set(multiprocessing.get_all_start_methods())))
def test_a_child_process_answers_while_the_parent_is_busy(qwen2, model, method):
    want, context = model.generate("Hi", **GREEDY).tokens, multiprocessing.get_context(method)
    busy = threading.Thread(target=model.generate, args=("Ho",), kwargs={"max_tokens": 300, "ignore_eos": True})
    busy.start()
    results = context.Queue()
    child = context.Process(target=_answer_in_child, args=(model if method == "fork" else qwen2.model, results))
    child.start()
    assert results.get(timeout=120) == want
    child.join(60)
    busy.join()
    assert child.exitcode == 0


def test_logits_are_the_callers_own(model):
    logits = model.logits("Hi")
    kept = logits.copy()
    model.logits("Ho")
    assert logits.dtype == np.float32
    np.testing.assert_array_equal(logits, kept)
