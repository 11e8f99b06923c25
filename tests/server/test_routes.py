"""The routes, through the official `openai` client wherever it can say what is wanted."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest

import qvl
from qvl.engine.scheduler import Scheduler
from tests.engine.test_batching import sixteen_requests
from tests.outputs.test_structured import ENDING, POINT, Invoice
from tests.support.checkpoints import IDS, TEMPLATE, picture
from tests.support.serving import openai_client, script, server_in_thread, until
from tools.client import CHAT, data_url, serving, user
from tools.soak import soak

LETTERS = {"logit_bias": {IDS[letter]: 30 for letter in "bcdfgjklm"}, "temperature": 0, "max_tokens": 12}
TOOLS = [
    {"type": "function", "function": {"name": "move", "description": "Go <|im_end|>", "parameters": POINT}},
    {"type": "function", "function": {"name": "note", "parameters": {"properties": {"text": {"type": "string"}}}}},
]
CALLS = [("move", '{"x": 42}'), ("note", '{"text": "</tool_call>"}')]
CALLS_TEXT = "\n".join(f'<tool_call>\n{{"name": "{name}", "arguments": {rest}}}\n</tool_call>' for name, rest in CALLS)


@pytest.fixture
def server(model):
    with server_in_thread(model) as client:
        yield client


@pytest.fixture
def chat(server):
    with openai_client(server) as client:
        yield client.chat.completions


@pytest.fixture
def solo(qwen2):
    return qvl.load(qwen2.model, qwen2.mmproj, precision="exact", cache_ram=0, vision_cache_ram=0)


@pytest.fixture
def prompts(monkeypatch, model):
    """The text of each prompt that reaches the loop."""
    seen, submit = [], Scheduler.submit

    def recording(scheduler, request):
        seen.append(model.detokenize(request.prompt.token_keys.clip(0)))
        submit(scheduler, request)

    monkeypatch.setattr(Scheduler, "submit", recording)
    return seen


def test_whole_and_streamed_answers_are_the_librarys(chat, solo):
    messages = [{"role": "developer", "content": "Be brief"}, user("Hi", picture(140, 84))]
    want, asked = solo.generate(messages, top_logprobs=2, **LETTERS), {"model": "any", "messages": messages, **LETTERS}
    whole = chat.create(**asked, logprobs=True, top_logprobs=2)
    [choice] = whole.choices
    assert (choice.message.content, choice.finish_reason, whole.model) == (want.text, "length", "any")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (want.usage.prompt_tokens, 12)
    assert [(each.token, each.logprob, bytes(each.top_logprobs[1].bytes)) for each in choice.logprobs.content] == [
        (each.text, each.logprob, each.top[1].bytes) for each in want.logprobs
    ]
    assert whole.timings["encode_ms"] > 0 and whole.timings["prompt_n"] == want.usage.prompt_tokens

    *chunks, last = chat.create(
        **asked, logprobs=True, top_logprobs=2, stream=True, stream_options={"include_usage": True}
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(each.delta.content or "" for each in choices) == want.text
    assert [entry for each in choices if each.logprobs for entry in each.logprobs.content] == choice.logprobs.content
    assert (choices[0].delta.role, choices[-1].finish_reason, last.choices) == ("assistant", "length", [])
    assert last.usage.prompt_tokens_details.cached_tokens == last.timings["cache_n"] == want.usage.prompt_tokens
    assert len({chunk.id for chunk in [*chunks, last]}) == 1
    *_, last = chat.create(**asked, stream=True)
    assert last.choices[0].finish_reason == "length" and last.usage is None and last.timings["predicted_n"] == 12


def test_n_answers_share_one_reading(chat, model, solo):
    messages, options = [user(picture(140, 84), "Hi")], LETTERS | {"temperature": 1}
    want = [solo.generate(messages, seed=seed, **options) for seed in (5, 6, 7)]
    whole = chat.create(model="", messages=messages, n=3, seed=5, **options)
    assert [each.message.content for each in whole.choices] == [each.text for each in want]
    assert whole.usage.total_tokens == want[0].usage.prompt_tokens + 36
    assert (model._engine.runner.done["views"], model._engine.runner.done["prefilled"]) == (
        1,
        want[0].usage.prompt_tokens,
    )
    with chat.stream(model="", messages=messages, n=3, seed=5, **options) as stream:
        list(stream)
        assert [each.message.content for each in stream.current_completion_snapshot.choices] == [w.text for w in want]


@pytest.mark.slow
def test_sixteen_clients_each_get_their_solo_answer(server, solo):
    def ask(request):
        options = {name: value for name, value in request.items() if name not in ("prompt", "images")}
        _, answer = server.ask(CHAT, {"messages": [user(*request["images"], request["prompt"])], **options})
        return [each["logprob"] for each in answer["choices"][0]["logprobs"]["content"]]

    with ThreadPoolExecutor(16) as pool:
        got = list(pool.map(ask, sixteen_requests()))
    assert got == [[each.logprob for each in solo.generate(**request).logprobs] for request in sixteen_requests()]


def test_open_webuis_sequence_encodes_once_and_reads_only_new_tokens(chat, server):
    def ask(messages, **options):
        return chat.create(model="tiny", messages=messages, **LETTERS, **options)

    messages = [user("What is this?", picture(140, 84))]
    first = ask(messages, tools=TOOLS)
    answer = first.choices[0].message.content
    for task in ("Make a title", "Make tags", "Suggest questions"):
        ask([{"role": "user", "content": f"{task} for this chat: What is this? {answer} " * 3}])
    before = server.metrics()["qvl_prefilled_tokens_total"]
    second = ask([*messages, {"role": "assistant", "content": answer}, user("And then?")], tools=TOOLS)
    cached = second.usage.prompt_tokens_details.cached_tokens
    assert cached == first.usage.total_tokens - 1  # the last token was chosen, and never fed
    assert server.metrics()["qvl_prefilled_tokens_total"] - before == second.usage.prompt_tokens - cached
    ask([user("In a new chat, the text comes first", picture(140, 84))])
    assert server.metrics()["qvl_encoded_views_total"] == 1


def test_parse_and_json_mode(chat):
    asked = {"model": "", "messages": [user("Hi")], "seed": 1, "extra_body": {"show_schema": False}, **ENDING}
    assert isinstance(chat.parse(response_format=Invoice, **asked).choices[0].message.parsed, Invoice)
    with pytest.raises(openai.LengthFinishReasonError):
        chat.parse(response_format=Invoice, **asked | {"max_tokens": 5})
    text = chat.create(response_format={"type": "json_object"}, **asked).choices[0].message.content
    assert isinstance(json.loads(text), dict)


def test_tool_calls_and_their_results(chat, model, monkeypatch, prompts):
    script(monkeypatch, model, f"I <b>will.\n{CALLS_TEXT}")
    asked = {"model": "", "messages": [user("Hi")], "tools": TOOLS}
    with chat.stream(
        **asked | {"tools": [t | {"function": t["function"] | {"strict": True}} for t in TOOLS]}
    ) as stream:
        streamed = stream.get_final_completion()
    whole = chat.create(**asked)
    for [choice] in (streamed.choices, whole.choices):
        assert (choice.message.content, choice.finish_reason) == ("I <b>will.\n", "tool_calls")
        assert [(call.function.name, call.function.arguments) for call in choice.message.tool_calls] == CALLS
    assert json.dumps(TOOLS[0]) in prompts[0]

    results = [{"role": "tool", "tool_call_id": call.id, "content": "Done"} for call in choice.message.tool_calls]
    later = chat.create(**asked | {"messages": [user("Hi"), choice.message, *results]}, max_tokens=1)
    responses = "\n".join(["<tool_response>\nDone\n</tool_response>"] * 2)
    assert f"will.\n{CALLS_TEXT}<|im_end|>\n<|im_start|>user\n{responses}<|im_end|>" in prompts[-1]
    assert later.usage.prompt_tokens_details.cached_tokens == whole.usage.total_tokens

    [cut] = chat.create(**asked, max_tokens=whole.usage.completion_tokens - 3).choices
    assert (cut.finish_reason, len(cut.message.tool_calls)) == ("length", 1) and '"note"' in cut.message.content
    assert len(chat.create(**asked, stop=['"', ">\n"]).choices[0].message.tool_calls) == 2
    assert chat.create(**asked, stop="will").choices[0].message.content == "I <b>"
    assert len(chat.create(**asked, parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert chat.create(**asked, tool_choice="none").choices[0].message.content.endswith(CALLS_TEXT)
    assert "<tools>" not in prompts[-1]


def test_a_required_call_follows_its_schema(chat):
    for choice in ("required", {"type": "function", "function": {"name": "move"}}):
        asked = {"tools": TOOLS[: 1 if choice == "required" else 2], "tool_choice": choice, "seed": 0}
        [answer] = chat.create(model="", messages=[user("Hi")], parallel_tool_calls=False, **asked).choices
        [call] = answer.message.tool_calls
        assert (call.function.name, answer.message.content) == ("move", None)
        jsonschema.validate(json.loads(call.function.arguments), POINT)


def test_with_tools_and_a_schema_the_answer_is_one_or_the_other(chat, model, monkeypatch):
    asked = {"model": "", "messages": [user("Hi")], "tools": TOOLS, "response_format": {"type": "json_object"}}
    for text, calls in ((CALLS_TEXT, 2), ('{"a": "<tool_call>"}', 0)):
        with monkeypatch.context() as patch:
            script(patch, model, text)
            message = chat.create(**asked).choices[0].message
        assert (len(message.tool_calls or ()), message.content) == (calls, None if calls else text)


def test_a_tool_whose_schema_does_not_compile_is_refused_only_if_strict(server):
    function = {"name": "f", "parameters": {"properties": {"a": {"type": "array", "uniqueItems": True}}}}
    for strict, want in ((False, 200), (True, 400)):
        tools = [{"type": "function", "function": function | {"strict": strict}}]
        assert server.ask(CHAT, {"messages": [user("Hi")], "tools": tools, "max_tokens": 1})[0] == want


def test_a_template_that_knows_tools_is_given_them(qwen2, prompts):
    template = (
        "{% if tools %}<tool_call>{{ tools | tojson }}{% endif %}{{ messages[1].tool_calls | default('') | tojson }}"
    )
    model = qvl.load(qwen2.model, chat_template=template.replace("messages[1].", "(messages[1] or {}).") + TEMPLATE)
    call = {"id": "1", "type": "function", "function": {"name": "move", "arguments": '{"x": 42}'}}
    messages = [user("Hi"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Done"}]
    for ignored in (False, True):
        with server_in_thread(model, ignore_tools=ignored) as server:
            assert server.ask(CHAT, {"messages": messages, "tools": TOOLS, "max_tokens": 1})[0] == 200
        assert prompts[-1].startswith(f"<tool_call>{json.dumps(TOOLS)}") != ignored
        assert '"arguments": {"x": 42}' in prompts[-1] and "<|im_start|>tool\nDone" in prompts[-1]


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions(server, solo):
    text, tokens = "<|im_start|>One", [5, 6, 7]
    want = [
        solo.generate(each, raw=True, parse_special=True, top_logprobs=1, **LETTERS) for each in (text, "Two", tokens)
    ]
    with openai_client(server) as client:
        whole = client.completions.create(model="", prompt=[text, "Two"], n=2, logprobs=1, **LETTERS)
        assert [each.text for each in whole.choices] == [want[0].text] * 2 + [want[1].text] * 2
        assert whole.choices[0].logprobs.token_logprobs == [each.logprob for each in want[0].logprobs]
        assert whole.choices[0].logprobs.text_offset == list(range(12))
        assert whole.usage.prompt_tokens == want[0].usage.prompt_tokens + want[1].usage.prompt_tokens
        chunks = client.completions.create(model="", prompt=tokens, stream=True, echo=True, **LETTERS)
        assert "".join(chunk.choices[0].text for chunk in chunks) == solo.detokenize(tokens) + want[2].text
        assert [each.id for each in client.models.list()] == ["tiny"] and client.models.retrieve("a/b").id == "a/b"


def test_a_pictures_budget(qwen2):
    url, sized = data_url(picture(840, 840)), {"max_pixels": 9 * 784}
    with server_in_thread(qvl.load(qwen2.model, qwen2.mmproj, image_max_tokens=400)) as server:

        def tokens(image_url, part={}, **body):  # noqa: B006
            messages = [user({"type": "image_url", "image_url": image_url} | part)]
            return server.ask(CHAT, {"messages": messages, "max_tokens": 0} | body)[1]["usage"]["prompt_tokens"] - rest

        rest = 0
        rest = tokens(url, image_max_tokens=1) - 1
        assert tokens(url.replace("image/png", "image")) == tokens(url, image_max_tokens=5000) == 400
        assert tokens({"url": url} | sized) == tokens(url, sized) == tokens(url, mm_processor_kwargs=sized) == 9
        assert tokens({"url": url, "detail": "low"}) == 18 * 18
        assert tokens(data_url(picture(28, 28)), image_min_tokens=25) == 25


def test_unknown_keys_nulls_and_empty_lists_are_accepted(server, solo):
    nulls = dict.fromkeys(["seed", "n", "stream", "stream_options", "response_format", "tool_choice", "top_p", "model"])
    messages = [user("Hi") | {"name": None, "tool_calls": None, "other": 1}]
    body = {"messages": messages, "tools": [], "stop": "", "reasoning_effort": "low", "mine": {}} | nulls | LETTERS
    status, answer = server.ask(CHAT, body | {"max_completion_tokens": 5})
    assert (status, answer["choices"][0]["message"]["content"]) == (200, solo.generate("Hi", **LETTERS).text[:5])


@pytest.mark.slow
def test_mixed_requests_leave_the_server_well(server):
    assert len(soak(server, 60, reports=1)) == 7


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGTERM")
def test_the_command_serves_and_on_sigterm_lets_answers_finish(qwen2, command):
    with serving(*qwen2.flags, "-n", 1000, "--temp", 0, "-np", 1) as (server, process):
        assert "port" in command("serve", *qwen2.flags, "--port", server.port).err
        body = {"messages": [user("Hi")], "logit_bias": LETTERS["logit_bias"], "max_tokens": 10**6}
        running = server.chunks(body)
        next(running)
        with server.open(CHAT, body) as waiting:
            until(lambda: sum(value for name, value in server.metrics().items() if name.endswith("_answers")) >= 1)
            process.send_signal(signal.SIGTERM)
            text = "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in running)
            assert len(text) == 1000 and json.load(waiting.getresponse())["choices"][0]["message"]["content"] == text
        assert process.wait(60) == 0


@pytest.mark.parametrize(
    "flags",
    [
        ["--api-key", ""],
        ["--port", 70000],
        ["--media-path", "absent"],
        ["--allow-fetch", "https://a/b"],
        ["--max-body", 0],
        ["--temp", -1],
    ],
    ids=str,
)
def test_bad_flags_are_refused_before_the_model_is_opened(command, flags):
    status, _, err = command("serve", "-m", "absent.gguf", *flags)
    assert status == 1 and "absent.gguf" not in err and "error" in err
