"""What coding agents rely on: calls as they are written, streams that are never silent, and errors that they know."""

import json
import re
import time
import tracemalloc

import pytest

import qvl
from qvl.cli.serve import _policy, read_flags
from qvl.engine.runner import ModelRunner
from qvl.server import exchange
from qvl.server.page.markdown import html_of
from tests.server.test_tagged_calls import TAGGING, call
from tests.support.checkpoints import IDS, picture
from tests.support.files import rewritten
from tests.support.serving import script, server_in_thread
from tools.client import CHAT, user

INTEGER = {"type": "integer"}
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}, "offset": INTEGER, "limit": INTEGER}}
ARGUMENTS = {"limit": 10, "text": "A line.\n" * 12, "offset": 200}
CALLS = {
    None: f'<tool_call>\n{{"name": "go", "arguments": {json.dumps(ARGUMENTS)}}}\n</tool_call>',
    TAGGING: call(**ARGUMENTS),
}
ASKED = [{"role": "user", "content": "?"}]
BODIES = {
    CHAT: {"messages": ASKED, "tools": [{"function": {"name": "go", "parameters": SCHEMA}}]},
    "/v1/responses": {"input": ASKED, "tools": [{"type": "function", "name": "go", "parameters": SCHEMA}]},
    "/v1/messages": {"messages": ASKED, "tools": [{"name": "go", "input_schema": SCHEMA}]},
}


def events(server, route, body):
    with server.open(route, body | {"stream": True}) as connection:
        lines = [line.removeprefix(b"data: ") for line in connection.getresponse()]
    return [json.loads(line) for line in lines if line.startswith(b"{")]


def arguments_in(event):
    match event:
        case (
            {"choices": [{"delta": {"tool_calls": [{"function": {"arguments": text}}]}}]}
            | {"type": "response.function_call_arguments.delta", "delta": text}
            | {"delta": {"partial_json": text}}
        ):
            return text
    return ""


@pytest.mark.parametrize("template", CALLS, ids=["json", "tags"])
def test_arguments_come_as_they_are_written_and_in_any_order(qwen2, monkeypatch, template):
    model = qvl.load(qwen2.model, precision="exact", chat_template=template)
    script(monkeypatch, model, CALLS[template])
    with server_in_thread(model) as server:
        for route, body in BODIES.items():
            pieces = [*map(arguments_in, events(server, route, body))]
            assert json.loads("".join(pieces)) == ARGUMENTS and max(map(len, pieces)) < 20

            cut = events(server, route, body | {"max_tokens": 100})
            start = "".join(map(arguments_in, cut))
            assert "A line" in start and "".join(pieces).startswith(start) and "tool_call>" not in json.dumps(cut)
            assert re.search('"length"|"max_tokens"|"incomplete"', json.dumps(cut[-2:]))
        sent_back = {"type": "function_call", "call_id": "c", "name": "go", "arguments": start}
        assert server.ask("/v1/responses", {"input": [*ASKED, sent_back, *ASKED], "max_tokens": 1})[0] == 200
        [made] = (
            each["message"]["tool_calls"] for each in events(server, "/api/chat", BODIES[CHAT]) if "go" in str(each)
        )
        assert made[0]["function"]["arguments"] == ARGUMENTS


def test_a_call_that_is_held_back_has_signs_of_life(model, monkeypatch):
    """Ollama's calls come whole, while the engine is not silent at all."""
    decode = ModelRunner.decode
    monkeypatch.setattr(ModelRunner, "decode", lambda *given: time.sleep(0.002) or decode(*given))
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.02)
    script(monkeypatch, model, CALLS[None])
    with server_in_thread(model) as server:
        assert len(events(server, "/api/chat", BODIES[CHAT] | {"options": {"draft_tokens": 0}})) > 4


def test_a_long_wait_and_a_failure_are_events_of_the_responses_api(model, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(exchange, "FIRST_TOKEN_SECONDS", 0.01)
    monkeypatch.setattr(ModelRunner, "prefill", lambda *_: time.sleep(0.5) / 0)
    with server_in_thread(model) as server:
        sent = events(server, "/v1/responses", {"input": "?"})
    kinds = [each["type"] for each in sent]
    assert kinds[1:-2] == ["response.in_progress"] * (len(kinds) - 3) and len(kinds) > 5
    assert kinds[-2:] == ["error", "response.failed"] and sent[-1]["response"]["error"]["code"] == "server_error"


def test_every_overflow_says_that_the_prompt_is_too_long(qwen2):
    image = user(picture(28, 28))["content"][0]["image_url"]["url"]
    pictures = [{"type": "image", "source": {"type": "url", "url": image}}] * 2
    with server_in_thread(qvl.load(qwen2.model, qwen2.mmproj, ctx_size=300), max_images=1) as server:
        answers = [
            server.ask("/v1/messages", {"messages": [{"role": "user", "content": content}]})
            for content in ("1" * 400, "1" * 200_000, pictures)
        ]
    messages = [answer["error"]["message"] for status, answer in answers if status == 400]
    assert len(messages) == 3 and all(each.startswith("prompt is too long") for each in messages)
    assert re.match(r"prompt is too long: 4\d\d tokens > 299 maximum", messages[0])


def test_doctags_are_not_stripped(qwen2, tmp_path):
    tokens = [*qvl.load(qwen2.model)._engine.tokenizer.tokens]
    tokens[IDS["<|vision_end|>"]] = "<doctag>"
    model = qvl.load(rewritten(qwen2.model, tmp_path / "m.gguf", {"tokenizer.ggml.tokens": tokens}))
    body = {"messages": ASKED, "max_tokens": 1, "logit_bias": {IDS["<|vision_end|>"]: 100}}
    with server_in_thread(model) as server:
        answers = [server.ask(CHAT, body | {"skip_special_tokens": each})[1] for each in (None, True)]
    assert [each["choices"][0]["message"]["content"] for each in answers] == ["<doctag>", ""]


def test_every_key_that_the_flags_give_works(tmp_path, monkeypatch):
    monkeypatch.setenv("QVL_API_KEY", "replaced")
    files = [
        word for key in "cd" if (tmp_path / key).write_text(key) for word in ("--api-key-file", str(tmp_path / key))
    ]
    assert _policy(read_flags(["-m", "m", "--api-key", "a", "--api-key", "b", *files])).api_keys == [*"abcd"]


LARGE = 20 << 20


@pytest.mark.slow
@pytest.mark.parametrize(
    "body",
    [
        lambda: {"messages": [user("a " * (LARGE // 2), "😀")]},
        lambda: {"messages": [user("😀", {"type": "image_url", "image_url": "data:image/png;base64," + "A" * LARGE})]},
        lambda: {"messages": [user("😀")], "grammar": "a" * LARGE},
        lambda: {"messages": [user("😀")], "a" * LARGE: 1, "n": 0},
    ],
    ids=["text", "picture", "grammar", "key"],
)
def test_a_refused_body_takes_memory_in_proportion(model, body):
    data = json.dumps(body(), ensure_ascii=False).encode()
    with server_in_thread(model) as server:
        server.ask(CHAT, {"messages": ASKED, "max_tokens": 1})
        tracemalloc.start()
        try:
            assert server.ask(CHAT, data)[0] == 400
            assert tracemalloc.get_traced_memory()[1] < 3.5 * LARGE
        finally:
            tracemalloc.stop()


def test_a_ragged_table_is_not_filled_out():
    text = "|a" * 200 + "|\n" + "|-" * 200 + "|\n" + "|b\n" * 300
    assert len(html_of(text)) < 2 * len(text) and html_of(text).count("|b") == 300
    assert html_of("|a|b|c|\n|-|-|-|\n|1\n" + "| | | |\n" * 1000).count("<td>") == 3003
