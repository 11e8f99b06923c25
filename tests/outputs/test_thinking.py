"""Reasoning, on a model that is told what to say."""

import json
import shutil

import gguf
import pytest

import qvl
from tests.support.checkpoints import IDS, TEMPLATE
from tests.support.files import keys_of, rewritten
from tests.support.serving import script, server_in_thread
from tools.client import CHAT, user

# How each kind of template ends: the model opens the tag, the prompt does, or the prompt does and has no switch.
ENDINGS = {
    "model": "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}",
    "prompt": "{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false else '<think>\\n' }}",
    "always": "{{ '<think>\\n' }}",
}
SAID = "Hm, é.\n\nSo.\n</think>\n\n42"


@pytest.fixture(scope="module")
def file(qwen3, tmp_path_factory):
    fields, first = gguf.GGUFReader(qwen3.model).fields, len(IDS)
    tokens, types = (fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type"))
    tokens[first : first + 2], types[first : first + 2] = ["<think>", "</think>"], [4, 4]
    keys = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}
    return rewritten(qwen3.model, tmp_path_factory.mktemp("thinking") / "m.gguf", keys)


def template(kind):
    return TEMPLATE + "{% if add_generation_prompt %}" + ENDINGS[kind] + "{% endif %}"


@pytest.fixture(params=ENDINGS)
def thinker(request, file, monkeypatch):
    model = qvl.load(file, chat_template=template(request.param))
    script(monkeypatch, model, "<think>\n" * (request.param == "model") + SAID)
    return model


def test_reasoning_is_apart_from_the_answer_and_from_its_rules(thinker):
    for options in ({}, {"stop": ["\n", "Hm"]}, {"json_schema": {"type": "integer"}}, {"choices": ["42", "x"]}):
        stream = thinker.stream("Hi", logprobs=True, **options)
        assert "".join(stream) == "42"
        result = stream.result
        assert (result.reasoning, result.finish_reason) == ("Hm, é.\n\nSo.", "stop")
        assert thinker.detokenize(result.tokens).endswith(SAID) and len(result.logprobs) == len(result.tokens)
    cut = thinker.generate("Hi", json_schema={}, max_tokens=5)
    assert (cut.text, cut.parsed, cut.finish_reason) == ("", None, "length") and cut.reasoning.startswith("Hm")


def test_a_budget_ends_it_and_it_can_be_switched_off(thinker):
    short = thinker.generate("Hi", thinking_budget=3, choices=["yes"])
    assert short.reasoning in ("Hm", "Hm,") and short.text == "yes"
    assert thinker.detokenize(short.tokens).endswith(f"{short.reasoning}\n</think>\n\nyes")
    assert thinker.generate("Hi", thinking_budget=0, choices=["yes"]).reasoning == ""
    assert thinker.render("Hi", thinking=False).endswith("assistant\n<think>\n\n</think>\n\n")
    off = thinker.generate("Hi", thinking=False, choices=["yes"])
    assert thinker.detokenize(off.tokens) == off.text == "yes"


def test_a_model_need_not_think_and_a_plain_template_parts_nothing(file, monkeypatch):
    optional, plain = qvl.load(file, chat_template=template("model")), qvl.load(file)
    for model, text in ((optional, "\nNo <think>"), (plain, f"<think>\n{SAID}")):
        with monkeypatch.context() as patch:
            script(patch, model, text)
            assert model.generate("Hi").text == text


def test_the_server_and_the_command(file, monkeypatch, command):
    model = qvl.load(file, chat_template=template("prompt"))
    script(monkeypatch, model, SAID)
    status, out, err = command("-m", file, "--chat-template", template("prompt"), "-p", "Hi")
    assert (status, out) == (0, "42\n") and "Hm, é.\n\nSo.\n\n" in err
    flags = "--chat-template", template("prompt"), "-p", "Hi", "--print-prompt", "--reasoning", "off"
    assert "</think>" in command("-m", file, *flags).out
    with server_in_thread(model) as server:
        body = {"messages": [user("Hi")], "tools": [{"function": {"name": "f"}}]}
        message = server.ask(CHAT, body)[1]["choices"][0]["message"]
        assert (message["reasoning_content"], message["content"]) == ("Hm, é.\n\nSo.", "42")
        deltas = [chunk["choices"][0]["delta"] for chunk in server.chunks(body)]
        for key in ("reasoning_content", "content"):
            assert "".join(delta.get(key, "") for delta in deltas) == message[key]
        for off in ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}):
            assert "reasoning_content" not in server.ask(CHAT, body | off)[1]["choices"][0]["message"]
        limited = server.ask(CHAT, body | {"thinking_budget": 2, "max_tokens": 20})[1]
        assert limited["choices"][0]["message"]["reasoning_content"] == "Hm"


def test_a_call_ends_reasoning_that_was_not_closed(file, monkeypatch):
    model = qvl.load(file, chat_template=template("prompt"))
    script(monkeypatch, model, 'Hm\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>')
    with server_in_thread(model) as server:
        [choice] = server.ask(CHAT, {"messages": [user("Hi")], "tools": [{"function": {"name": "f"}}]})[1]["choices"]
    assert (choice["message"]["reasoning_content"], choice["finish_reason"]) == ("Hm", "tool_calls")


@pytest.mark.parametrize("kind", ENDINGS)
def test_an_open_message_that_has_not_got_past_its_reasoning(file, monkeypatch, kind):
    closing = "{{ '<think>\\n\\n</think>\\n\\n' if loop.last and message.role == 'assistant' }}{% if message.content is"
    model = qvl.load(file, chat_template=template(kind).replace("{% if message.content is", closing))

    def begun(text):
        return [user("Hi"), {"role": "assistant", "content": text}]

    assert model.render(begun("")) == model.render("Hi")
    assert model.render(begun("It is")).endswith("assistant\n<think>\n\n</think>\n\nIt is")
    assert model.render(begun("<think>\nWell")).endswith("assistant\n<think>\nWell")
    script(monkeypatch, model, SAID)
    result = model.generate(begun("<think>\nWell"))
    assert (result.reasoning, result.text) == ("Hm, é.\n\nSo.", "42")


def test_a_thinking_model_gets_its_makers_sampling(file, tmp_path):
    def sampling(path, source):
        settings = qvl.load(path, chat_template=source)._engine.defaults
        return settings.temperature, settings.top_p, settings.top_k, settings.min_p

    assert sampling(file, template("prompt")) == (0.6, 0.95, 20, 0)
    assert sampling(file, template("prompt") + "{# reasoning_effort #}") == (1.0, 0.95, 20, 0)
    assert sampling(file, TEMPLATE) == (0.2, 0.95, 40, 0.05)
    stated = rewritten(file, tmp_path / "m.gguf", {"general.sampling.temp": 0.5})
    assert sampling(stated, template("prompt")) == (0.5, 0.95, 40, 0.05)


def test_a_batch_that_began_without_that_advice_goes_on_without_it(file, qwen3, command, png, tmp_path):
    flags = ["-m", file, "--mmproj", qwen3.mmproj, "--chat-template", template("prompt"), "-p", "Hi", "-n", 2]
    second = shutil.copy(png, tmp_path / "y.png")
    for name, earlier in {"old": ["--temp", 0.2, "--top-k", 40, "--min-p", 0.05], "new": []}.items():
        assert command("batch", png, "-o", tmp_path / name, *flags, *earlier).status == 0
        assert command("batch", png, second, "-o", tmp_path / name, *flags).status == 0
        rows = [*map(json.loads, (tmp_path / name).read_bytes().splitlines())]
        assert [row["run"]["sampling"].get("temperature") for row in rows] == [None if earlier else 0.6] * 2


@pytest.fixture(scope="module", params=["spelt", "in longer pieces", "tokens"])
def fine_tune(request, qwen2, tmp_path_factory):
    """A Qwen2-VL whose template says nothing of thinking. Qwen's vocabulary joins a tag's ends to their neighbours."""
    stored, first = keys_of(gguf.GGUFReader(qwen2.model)), len(IDS)
    keys = {key: stored[key] for key in (f"tokenizer.ggml.{each}" for each in ("tokens", "token_type"))}
    pieces = {"spelt": [], "in longer pieces": ["<th", ">\n\n", ">Hm", "\n</"], "tokens": ["<think>", "</think>"]}
    for token, text in enumerate(pieces[request.param], first):
        keys["tokenizer.ggml.tokens"][token], keys["tokenizer.ggml.token_type"][token] = text, 4
    return rewritten(qwen2.model, tmp_path_factory.mktemp("fine-tune") / "m.gguf", keys)


@pytest.mark.parametrize(
    ("said", "reasoning", "text"),
    [
        (f"<think>\n{SAID}", "Hm, é.\n\nSo.", "42"),
        ("<think>Hm, 1 < 2 </b></think><answer>42</answer>", "Hm, 1 < 2 </b>", "<answer>42</answer>"),
        ("<thead>x</think>", "", "<thead>x</think>"),
        ("<thin", "", "<thin"),
        ("\nNo <think>", "", "\nNo <think>"),
    ],
)
def test_a_fine_tune_that_thinks_unannounced(fine_tune, monkeypatch, said, reasoning, text):
    model = qvl.load(fine_tune)
    script(monkeypatch, model, said)
    stream = model.stream("Hi")
    assert ("".join(stream), stream.result.reasoning) == (text, reasoning)
    assert model.generate("Hi", raw=True).text == said


@pytest.mark.parametrize(
    ("said", "want"), [(f"<think>\n{SAID}", ("Hm, é.\n\nSo.", "42")), ("<thead>", (None, "<thead>"))]
)
def test_such_a_fine_tune_with_tools_attached(fine_tune, monkeypatch, said, want):
    model = qvl.load(fine_tune)
    script(monkeypatch, model, said)
    with server_in_thread(model) as server:
        [choice] = server.ask(CHAT, {"messages": [user("Hi")], "tools": [{"function": {"name": "f"}}]})[1]["choices"]
    assert (choice["message"].get("reasoning_content"), choice["message"]["content"]) == want


def test_such_a_fine_tune_under_a_budget_a_stop_string_or_a_constraint(fine_tune, monkeypatch):
    model = qvl.load(fine_tune)
    script(monkeypatch, model, f"<think>\n{SAID}")
    assert model.generate("Hi", stop=["<", "\n"]).text == "42"
    assert model.generate("Hi", choices=["42", "x"]).text in ("42", "x")
    short = model.generate("Hi", thinking_budget=3, max_tokens=30)
    assert short.reasoning == "Hm" and "Hm\n</think>" in model.detokenize(short.tokens)

    monkeypatch.undo()
    opened = qvl.load(fine_tune, chat_template=template("always"))
    script(monkeypatch, opened, SAID)
    result = opened.generate("Hi", json_schema={"type": "integer"})
    assert (result.reasoning, result.parsed) == ("Hm, é.\n\nSo.", 42)


@pytest.mark.parametrize("tag", ["<think>", "</think>", "<tool_call>"])
def test_a_tag_is_a_token_only_in_the_assistants_text_and_the_system_prompt(file, tag):
    model = qvl.load(file, chat_template="chatml")
    [token] = model.tokenize(tag)
    for role in ("system", "user", "tool", "assistant"):
        keys = model._engine.prepare_one([{"role": role, "content": f"a {tag} b"}, user("?")]).prompt.token_keys
        assert (token in keys) == (role in ("assistant", "system")) and f"a {tag} b" in model.detokenize(keys)
    assert model.generate(tag, raw=True, parse_special=True, max_tokens=0).usage.prompt_tokens == 1
