"""No drafter may change an answer. The peers tier checks the heads' own arithmetic."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest

import qvl
from qvl.engine.runner import ModelRunner
from qvl.engine.speculative.estimates import StepCosts
from qvl.engine.speculative.lookup import PromptLookup
from qvl.engine.speculative.speculator import Draft, Speculator
from qvl.engine.speculative.text_layer import TextLayerLookup
from qvl.files.gguf import GgufFile
from qvl.models.passes import STEP_SIZES, CausalTransformer
from tests.media.test_documents import drawn
from tests.support.checkpoints import IDS, converted, picture, write_qwen
from tests.support.drafts import converted_head, make_mostly_right, write_eagle3
from tests.support.files import rewritten
from tests.support.numbers import log_softmax
from tests.support.serving import script, server_in_thread

LETTERS = {"logit_bias": {IDS[letter]: 30 for letter in "bcdfgjklmopquvwxyz"}, "max_tokens": 70, "logprobs": True}
PICTURE = picture(140, 84)


def same(result, want):
    """To the last bit."""
    assert (result.tokens, result.text, result.finish_reason) == (want.tokens, want.text, want.finish_reason)
    assert [each.logprob for each in result.logprobs] == [each.logprob for each in want.logprobs]
    assert result.timings.decode_steps + result.accepted == want.timings.decode_steps and not want.drafted


@pytest.fixture
def cheap_drafts(monkeypatch):
    """By the real clock, a tiny model's drafts may never pay, and the default length would then be none."""
    monkeypatch.setattr(StepCosts, "of", lambda self, tokens: 1000 + 10 * tokens)


@pytest.fixture(scope="module")
def setups(qwen2, qwen25, generated, tmp_path_factory):
    """A target and its draft."""

    def head_for(target):
        return target, converted_head(write_eagle3(tmp_path_factory.mktemp("head"), target))

    return {
        "text-only model": lambda: (qwen2, generated("qwen2").model),
        "recurrent model": lambda: (generated("qwen3_5"), generated("qwen3_5_moe").model),
        "EAGLE-3 for Qwen2.5-VL": lambda: head_for(qwen25),
        "EAGLE-3 for Qwen3-VL": lambda: head_for(generated("qwen3_vl")),
        "MTP": lambda: (generated("qwen3_5"), None),
        "MTP with experts": lambda: (generated("qwen3_5_moe"), None),
    }


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize(
    "setup",
    ["text-only model", "recurrent model", "EAGLE-3 for Qwen2.5-VL", "EAGLE-3 for Qwen3-VL", "MTP", "MTP with experts"],
)
def test_a_drafting_model_changes_nothing(setups, monkeypatch, cheap_drafts, setup, precision):
    files, draft = setups[setup]()
    plain = qvl.load(files.model, files.mmproj, precision=precision, draft_tokens=0)
    model = qvl.load(files.model, files.mmproj, precision=precision, draft=draft)
    turns = [{"role": "user", "content": [{"type": "image", "image": PICTURE}, {"type": "text", "text": "Read it."}]}]
    for sampling, length in (({"temperature": 0}, 5), ({"temperature": 1, "seed": 1}, None), ({"temperature": 0}, 2)):
        want = plain.generate(turns, **LETTERS, **sampling)
        with monkeypatch.context() as patch:
            make_mostly_right(patch, model, want.usage.prompt_tokens, want.tokens)
            same(result := model.generate(turns, **LETTERS, **sampling, draft_tokens=length), want)
        assert 25 < result.accepted < result.drafted
        turns += [{"role": "assistant", "content": want.text}, {"role": "user", "content": "More."}]


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5"])
def test_a_model_that_drafts_for_itself_is_always_right(generated, kind):
    """So the draft's own cache stays true through steps, turns and forks."""
    model, turns = qvl.load(generated(kind).model, draft=generated(kind).model, precision="exact", draft_tokens=4), []
    for question in ("Hello", "More.", "And more."):
        turns.append({"role": "user", "content": question})
        for _ in range(2):
            result = model.generate(turns, temperature=0, max_tokens=22)
            assert result.accepted == result.drafted > len(result.tokens) // 2
        turns.append({"role": "assistant", "content": "Yes."})


def test_a_file_that_holds_only_the_mtp_block(generated, tmp_path):
    def only_the_block(tensors):
        for name in [name for name in tensors if name.startswith("blk.") and not name.startswith("blk.6.")]:
            del tensors[name]

    whole, options = generated("qwen3_5").model, {"temperature": 0, "max_tokens": 200, "ignore_eos": True}
    part = rewritten(whole, tmp_path / "mtp-tiny.gguf", edit=only_the_block)
    own, apart = (qvl.load(whole, draft=each, draft_tokens=2).generate("Hi", **options) for each in (None, part))
    assert (apart.drafted, apart.accepted) == (own.drafted, own.accepted) and own.drafted > 300


@pytest.mark.parametrize("outtype", [pytest.param("q4_k_m", marks=pytest.mark.slow), "f32"])
def test_a_pile_with_drafts_changes_no_bit_and_records_few_passes(
    tmp_path, monkeypatch, cheap_drafts, hold_until, outtype
):
    files = converted(write_qwen(tmp_path / "tiny", "qwen2_vl"), outtype)
    model, shapes, record = qvl.load(files.model, cache_ram=0), [], CausalTransformer._record
    prompts = [{"prompt": "?" * n, "seed": n, "max_tokens": 30 + 5 * n} for n in range(1, 9)]
    options = LETTERS | {"temperature": 1}
    wanted = model.generate_batch(prompts, **options, draft_tokens=0)
    monkeypatch.setattr(CausalTransformer, "_record", lambda *given: shapes.append(given[1]) or record(*given))
    hinted = [each | {"prediction": with_mistakes(want.text)} for each, want in zip(prompts, wanted, strict=True)]
    hold_until(len(prompts))
    for result, want in zip(model.generate_batch(hinted, **options), wanted, strict=True):
        same(result, want)
        assert result.accepted > 10
    steps = [each.lengths[0] for each in shapes if each.is_step]
    assert len(steps) == len(set(steps)) and set(steps) <= set(STEP_SIZES) and max(steps) > 24


def with_mistakes(text):
    return "".join("#" if at % 13 == 12 else each for at, each in enumerate(text))


@pytest.mark.slow
@pytest.mark.parametrize("outtype", ["q4_k_m", "q8_0", "f16"])
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_in_fast_mode_no_length_changes_a_bit(tmp_path, cheap_drafts, outtype, kv_heads):
    """Lengths follow measured times, so a seeded call would not repeat otherwise. Threads split one KV head."""
    files = converted(write_qwen(tmp_path / "tiny", "qwen2_vl", num_key_value_heads=kv_heads), outtype)
    model, options = qvl.load(files.model, cache_ram=0), LETTERS | {"temperature": 1, "seed": 0, "max_tokens": 150}
    want = model.generate("Hi", **options, draft_tokens=0)
    for length in (1, 3, 5, 12, 40, None):
        same(result := model.generate("Hi", **options, prediction=with_mistakes(want.text), draft_tokens=length), want)
        assert result.accepted > 40


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5"])
def test_a_batch_with_guesses_equals_solo_runs_without(generated, cheap_drafts, kind):
    model = qvl.load(generated(kind).model, generated(kind).mmproj, precision="exact", parallel=4)
    asked = [{"prompt": f"Q{n}", "images": [PICTURE] * (n % 2), "seed": n, "max_tokens": 20 + 7 * n} for n in range(6)]
    options = LETTERS | {"temperature": 1, "stop": "zz"}
    wants = model.generate_batch(asked, **options, draft_tokens=0)
    hinted = [
        each | {"prediction": with_mistakes(want.text), "draft_tokens": (None, 3, 7)[each["seed"] % 3]}
        for each, want in zip(asked, wants, strict=True)
    ]
    for result, want in zip(results := model.generate_batch(hinted, **options), wants, strict=True):
        same(result, want)
    assert sum(each.drafted for each in results) > 20 and all(each.accepted for each in results[::3])


def test_in_fast_mode_a_neighbours_guesses_change_no_bit(tmp_path):
    """They decide when it leaves the batch."""
    files = converted(write_qwen(tmp_path / "tiny", "qwen2_vl", num_key_value_heads=1), "f16")
    model, options = qvl.load(files.model, cache_ram=0), LETTERS | {"temperature": 1, "max_tokens": 120}
    wants = [model.generate("Hi", **options, seed=seed, draft_tokens=0) for seed in range(5)]
    asked = [{"prompt": "Hi", "seed": seed, "prediction": want.text * (seed % 2)} for seed, want in enumerate(wants)]
    for result, want in zip(results := model.generate_batch(asked, **options, draft_tokens=9), wants, strict=True):
        same(result, want)
    assert all(result.accepted > 20 for result in results[1::2])  # those with a prediction did leave early


@pytest.mark.parametrize("method", ["note", "catch_up", "draft_tokens"])
def test_an_answer_outlives_its_drafting_model(generated, monkeypatch, caplog, method):
    model, calls = qvl.load(generated("qwen3_5").model, precision="exact", cache_ram=0), itertools.count()
    want, own = (
        model.generate("Hi", **LETTERS, temperature=0, draft_tokens=0),
        getattr(model._engine.runner.drafter, method),
    )
    monkeypatch.setattr(
        model._engine.runner.drafter,
        method,
        lambda *given: own(*given) if next(calls) < 3 * (method != "catch_up") else 1 / 0,
    )
    same(model.generate("Hi", **LETTERS, temperature=0, draft_tokens=3), want)
    assert "goes on without the drafting model" in caplog.text


@pytest.mark.slow
def test_sampled_tokens_have_the_models_own_distribution(qwen2):
    """Against probabilities from `logits`, which guesses nothing. 45.6 is chi-squared's 1% point at 26 degrees."""
    model, tokens, runs = qvl.load(qwen2.model, precision="exact", draft_tokens=2), [5, 6, 7], 800
    prompt, chances = model.tokenize("Once"), {}
    for answer in itertools.product(tokens, repeat=3):
        rows = log_softmax(model.logits([*prompt, *answer[:2]], last=3)[:, tokens] / 2)
        chances[answer] = np.exp(rows[range(3), [tokens.index(each) for each in answer]].sum())
    options = {"logit_bias": dict.fromkeys(tokens, 200), "temperature": 2, "top_k": 0, "top_p": 1, "min_p": 0}
    prediction = model.detokenize([5, 5, 6, 6, 7, 7, 5])
    results = model.generate_batch(
        [{"prompt": prompt, "seed": n} for n in range(runs)], max_tokens=3, prediction=prediction, **options
    )
    counts = Counter(tuple(each.tokens) for each in results)
    assert 0.1 * runs < sum(each.accepted for each in results) < 0.9 * sum(each.drafted for each in results)
    assert sum((counts[answer] - runs * chance) ** 2 / (runs * chance) for answer, chance in chances.items()) < 45.6


def test_what_a_schema_forces_takes_no_steps(model):
    options = {"regex": "[ab] is the one that comes first, and [cd] is the other", "temperature": 0, "logprobs": True}
    want, result = (model.generate("?", **options, draft_tokens=length) for length in (0, 23))
    same(result, want)
    assert result.timings.decode_steps <= 4 and want.timings.decode_steps > 30

    schema = {
        "type": "object",
        "properties": {"a long name": {"enum": [1, 2]}},
        "required": ["a long name"],
        "additionalProperties": False,
    }
    options = {"json_schema": schema, "temperature": 0, "logprobs": True, "prediction": '{"a long name": 3}'}
    same(result := model.generate("?", **options, draft_tokens=8), model.generate("?", **options, draft_tokens=0))
    assert result.accepted > 5 and json.loads(result.text) == result.parsed


def test_lookup():
    def guessed(prompt, answer, hints=(), count=4):
        lookup = PromptLookup(np.array(prompt), hints, lambda token: token >= 1000)
        return [
            [each.token for each in itertools.islice(lookup.draft_tokens(answer[:n]), count)]
            for n in range(1, len(answer) + 1)
        ]

    assert guessed([1, 2, 3, 4, 9, 2, 7, 8], [1, 2])[-1] == [3, 4, 9, 2]  # the longest match, and not the latest
    assert guessed([1, 2, -5, -5, 3], [1])[-1] == [2]  # never a picture
    assert guessed([1], [5, 6, 5])[-1] == [6, 5, 6, 5]
    assert guessed([1, 2], [7], [[7, 8, 7, 9]])[-1] == [8, 7, 9]
    letter = [*range(100, 120), 7, 8, 9, 1, 2, 7, 3]
    assert guessed(letter, [*range(100, 119), 55, 56, 7])[-1] == [8, 9, 1, 2]  # where the copy was, after a change
    rows = [token for row in range(3) for token in (*range(100, 120), row)]  # equal rows, each with its own end
    assert guessed([1], [2, 1000, 3, 4, 1001, 5, 2, 1002, 3, 4, 1003])[-1] == [5, 2, 1002, 3]  # but for the numbers
    assert [each[0] for each in guessed([50, 51], rows[:-1], [rows])] == rows[1:]


def test_a_pdfs_text_layer_is_looked_up(model, monkeypatch):
    script(monkeypatch, model, text := "Oak desk, 420.00 by post")
    document = drawn(lambda canvas: canvas.drawString(5, 50, text), (168, 84))
    with_layer, scanned = (model.generate("?", each, draft_tokens=7) for each in (document, picture(336, 168)))
    assert (
        with_layer.text == scanned.text == text and with_layer.timings.decode_steps <= 5 < scanned.timings.decode_steps
    )


def test_the_text_layer_is_followed_across_tags_lines_and_hyphens(model):
    tokenizer = model._engine.tokenizer
    layer = "The har\x02bour of\ufb01ce closed\nat noon.\nShips waited (two\ndays) outside."

    def drafted(answer):
        tokens = TextLayerLookup(layer, tokenizer).draft_tokens(tokenizer.encode(answer))
        return tokenizer.decode(each.token for each in tokens)

    assert drafted("<text><loc_7>").startswith("The harbour office closed at noon. Ships")
    assert drafted("The harbour office closed at noon.</text>\n<text><loc_9>").startswith("Ships waited (two days)")
    assert drafted("office closed at noon. Ships **waited** (two days) ") == "outside."
    assert drafted("Ships waited (two days</text><text><loc_") == drafted("Nothing of this page: zzz") == ""


def test_one_slow_step_does_not_end_speculation():
    costs = StepCosts()
    for tokens, seconds in [(1, 1.0)] * 1000 + [(4, 50.0)] * 2 + [(1, 1.0)] * 6000:
        costs.record(tokens, seconds)
    assert costs.of(4) < 1.7 * costs.of(1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slope", "right", "speed"), [(0.02, True, 8), (0.25, True, 3), (2, True, 0.97), (0.25, False, 0.97)]
)
def test_the_length_follows_acceptance_and_cost(model, monkeypatch, slope, right, speed):
    """The clock is a made-up one, with this cost for each guess."""
    options = LETTERS | {"temperature": 1, "seed": 0, "max_tokens": 300}
    text, record, sizes = model.generate("?", **options, draft_tokens=0).text, StepCosts.record, []
    model._engine._scheduler._speculator._costs.clear()
    monkeypatch.setattr(StepCosts, "record", lambda self, n, _: sizes.append(n) or record(self, n, 1 + slope * (n - 1)))
    for _ in range(2):
        sizes.clear()
        model.generate("?", **options, prediction=text if right else text[::-1])
    assert 299 / sum(1 + slope * (n - 1) for n in sizes) > speed


def test_a_drafting_model_that_fails_is_mostly_paused(qwen2, generated, monkeypatch):
    model, calls = qvl.load(qwen2.model, draft=generated("qwen2").model), []
    guesses = model._engine.runner.drafter.draft_tokens
    monkeypatch.setattr(model._engine.runner.drafter, "draft_tokens", lambda *given: calls.append(1) or guesses(*given))
    monkeypatch.setattr(StepCosts, "of", lambda self, tokens: 1e-5 * tokens)
    assert (
        len(model.generate("?", **LETTERS | {"max_tokens": 300}, temperature=1).tokens) == 300 and 0 < len(calls) < 10
    )


def test_guesses_stay_within_the_context_and_the_memory(qwen2, monkeypatch):
    from qvl.engine.memory import MemoryManager

    model, step, longest = (
        qvl.load(qwen2.model, ctx_size=64, draft=qwen2.model, draft_tokens=20),
        ModelRunner.decode,
        [],
    )
    monkeypatch.setattr(
        ModelRunner,
        "decode",
        lambda self, each, fed: longest.append(len(each[0].token_keys) + len(fed[0])) or step(self, each, fed),
    )
    assert len(model.generate([5] * 10, ignore_eos=True, temperature=0).tokens) == 54 and max(longest) == 63
    monkeypatch.setattr(MemoryManager, "can_spare", lambda self, needed: False)
    result = qvl.load(qwen2.model, draft=qwen2.model, draft_tokens=20).generate([5] * 64, max_tokens=3, ignore_eos=True)
    assert (len(result.tokens), result.drafted) == (3, 0)


def test_the_command_and_the_server_report_guesses(qwen2, command, model, tmp_path):
    flags = ["-m", qwen2.model, "-p", "Hi", "--temp", 0, "-n", 11, "--precision", "exact"]
    plain, drafted = (
        command(*flags, "--draft-max", 0),
        command(*flags, "-md", qwen2.model, "--draft-tokens", 4, "-ngld", 9),
    )
    assert drafted.out == plain.out and "8 of 8 guesses right (100%)" in drafted.err and "draft_tokens" not in plain.err

    text = model.generate("Hi", **LETTERS, temperature=0).text
    with server_in_thread(qvl.load(qwen2.model, precision="exact", draft_tokens=6)) as client:
        body = {"messages": [{"role": "user", "content": "Hi"}], "prediction": {"type": "content", "content": text}}
        _, answer = client.ask("/v1/chat/completions", body | LETTERS | {"temperature": 0})
    assert answer["choices"][0]["message"]["content"] == text
    assert (
        answer["usage"]["completion_tokens_details"]["accepted_prediction_tokens"]
        == answer["timings"]["draft_n_accepted"]
        > 50
    )


@pytest.mark.parametrize("outtype", ["f16", "q8_0", "q4_0", "q4_k_m"])
def test_converting_a_head(qwen3, command, tmp_path, outtype):
    done = command(
        "convert",
        write_eagle3(tmp_path / "head", qwen3),
        "--outdir",
        tmp_path,
        "--outtype",
        outtype,
        "--target",
        qwen3.model,
    )
    head = GgufFile(done.out.strip())
    assert head.tensor("fc.weight").type_name == outtype.upper().removesuffix("_M") and head.array(
        "eagle3.target_layers"
    ).tolist() == [0, 2, 1]
    assert (
        qvl.load(qwen3.model, draft=head.path, draft_tokens=2).generate("Hi", max_tokens=9, ignore_eos=True).drafted > 5
    )
    refusal = command("-m", head.path, "-p", "Hi").err
    assert "is an EAGLE-3 draft" in refusal and "-md" in refusal


def test_drafts_for_other_models_are_refused(qwen2, qwen3, generated, tmp_path):
    def head(name, target, **changes):
        return converted_head(write_eagle3(tmp_path / name, target, **changes))

    tokens = GgufFile(qwen2.model).texts("tokenizer.ggml.tokens")
    for target, draft, fact in [
        (qwen2, head("a", qwen3), "architecture is qwen3vl"),
        (qwen3, head("b", qwen2, rope_scaling=None), "width is 512"),
        (qwen3, head("c", qwen3, vocab_size=999), "vocabulary is 999"),
        (qwen3, head("d", qwen3, aux_hidden_states_layer_ids=[1, 17, 32]), "reads the layers"),
        (
            qwen2,
            rewritten(qwen2.model, tmp_path / "e.gguf", {"tokenizer.ggml.tokens": tokens[1::-1] + tokens[2:]}),
            "another vocabulary",
        ),
        (qwen2, qwen2.mmproj, "a projector"),
    ]:
        with pytest.raises(qvl.QvlError, match=fact):
            qvl.load(target.model, draft=draft)


@pytest.mark.parametrize(("seconds", "drafts"), [(1.2, True), (9, False)])
def test_a_batch_drafts_only_if_that_pays(seconds, drafts):
    speculator = Speculator(None, None, exact=False)
    for tokens in (4, 6, 8, 12, 16) * 20:
        speculator.costs_of(4).record(tokens, 1 + (seconds - 1) * (tokens - 4) / 12)
    batch = [Draft(chances=[0.9, 0.8, 0.7]) for _ in range(4)]
    speculator._choose_lengths(batch, 4, 4)
    assert any(each.length for each in batch) == drafts
