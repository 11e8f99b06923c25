"""What the model is shown, and what comes back, for requests as agents send them."""

import json

import pytest

import qvl
from qvl.engine.scheduler import Scheduler
from tests.support.checkpoints import TEMPLATE, picture
from tests.support.serving import script, server_in_thread
from tools.client import CHAT, data_url

TOOL = {"name": "w", "parameters": {"properties": {"city": {"type": "string"}}}}
CITIES = {"a": "Oslo", "b": "Rome"}
RESULTS = {"b": "35C", "a": "-5C"}
ASKED = {"role": "user", "content": "?"}


def call(name="w"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"city": "Oslo"}}}}\n</tool_call>'


@pytest.fixture
def server(qwen2, monkeypatch):
    """Its `prompts` are those that have reached the scheduler."""
    model, submit = qvl.load(qwen2.model, qwen2.mmproj, precision="exact"), Scheduler.submit
    with server_in_thread(model) as client:
        client.model, client.prompts = model, []
        monkeypatch.setattr(Scheduler, "submit", lambda s, r: client.prompts.append(r.prompt) or submit(s, r))
        yield client


def shown(server, route, body):
    status, answer = server.ask(route, {"max_tokens": 1, "stream": False} | body)
    assert status == 200, answer
    keys = server.prompts[-1].token_keys
    return server.model.detokenize(keys[keys >= 0])


def test_results_follow_the_order_of_their_calls(server):
    calls = [{"id": id, "function": {"name": id, "arguments": {"city": city}}} for id, city in CITIES.items()]
    turn = [ASKED, {"role": "assistant", "tool_calls": calls}]
    by_id = [*turn, *({"role": "tool", "tool_call_id": id, "content": text} for id, text in RESULTS.items())]
    by_name = [*turn, *({"role": "tool", "tool_name": id, "content": text} for id, text in RESULTS.items())]
    items = [{"type": "function_call", "call_id": each["id"], **each["function"]} for each in calls]
    items += [{"type": "function_call_output", "call_id": id, "output": text} for id, text in RESULTS.items()]
    uses = [{"type": "tool_use", "id": id, "name": id, "input": {"city": city}} for id, city in CITIES.items()]
    blocks = [{"type": "tool_result", "tool_use_id": id, "content": text} for id, text in RESULTS.items()]
    messages = [ASKED, {"role": "assistant", "content": uses}, *({"role": "user", "content": [b]} for b in blocks)]
    want = shown(server, CHAT, {"messages": by_id})
    assert want.index("Oslo") < want.index("Rome") < want.index("-5C") < want.index("35C")
    assert shown(server, "/api/chat", {"messages": by_name}) == want
    assert shown(server, "/v1/responses", {"input": [ASKED, *items]}) == want
    assert shown(server, "/v1/messages", {"messages": messages}) == want
    assert server.model.render(by_id).index("-5C") < server.model.render(by_id).index("35C")


def test_texts_stay_apart_and_billing_data_stays_out(server):
    parts = [{"type": "text", "text": each} for each in ("Total 12", "34 items")]
    system = [{"type": "text", "text": "x-anthropic-billing-header: cch=1a2b3;"}, {"type": "text", "text": "Be brief."}]
    message = {"role": "user", "content": parts}
    want = shown(server, "/v1/responses", {"instructions": "Be brief.", "input": [message]})
    assert "Total 12\n34 items" in want
    assert shown(server, "/v1/messages", {"system": system, "messages": [message]}) == want


def test_namespaces_other_tools_and_references(server, monkeypatch):
    script(monkeypatch, server.model, call("mcp.w"))
    tools = [{"type": "web_search"}, {"type": "namespace", "name": "mcp", "tools": [{"type": "function", **TOOL}]}]
    response = server.ask("/v1/responses", {"input": "?", "tools": tools})[1]
    [item] = response["output"]
    assert (item["namespace"], item["name"]) == ("mcp", "w") and "web_search" in response["warnings"][0]
    reference = {"type": "item_reference", "id": item["id"]}
    assert call("mcp.w") in shown(server, "/v1/responses", {"input": [ASKED, reference, ASKED]})


@pytest.mark.parametrize(("route", "key"), [("/v1/responses", "input"), ("/v1/messages", "messages")])
def test_the_chat_form_s_keys_work_unless_they_contradict_its_own(server, route, key):
    body = {key: [ASKED], "response_format": {"type": "json_object", "schema": {"const": "chat"}}}
    assert '\\"chat\\"' in json.dumps(answer := server.ask(route, body)[1]) and "warnings" not in answer
    own = {"format": {"type": "json_schema", "schema": {"const": "own"}}}
    answer = server.ask(route, body | {"text" if key == "input" else "output_config": own})[1]
    assert "response_format: it contradicts" in answer["error"]["message"]


def test_a_raw_prompt_names_its_pictures_by_number(server):
    images = [data_url(picture(width, 56)) for width in (56, 84)]
    shown(server, "/api/generate", {"raw": True, "prompt": "A [img-1] B [img-0]", "images": images})
    assert [each.original for each in server.prompts[-1].pictures] == [(84, 56), (56, 56)]
    assert server.ask("/api/chat", {"prompt": "Hi"})[0] == 400


def test_a_call_that_is_cut_off_follows_the_whole_one(server, monkeypatch):
    script(monkeypatch, server.model, f"{call()}\n{call()}")
    body = {"input": "?", "tools": [{"type": "function", **TOOL}], "max_output_tokens": 70}
    output = server.ask("/v1/responses", body)[1]["output"]
    assert [(each["type"], each["status"]) for each in output] == [
        ("function_call", "completed"),
        ("message", "incomplete"),
    ]


def test_an_argument_that_no_float_holds_stays_as_written(server, monkeypatch):
    script(monkeypatch, server.model, '<tool_call>\n{"name": "w", "arguments": {"x": [1e999, 0.5]}}\n</tool_call>')
    body, schema = {"messages": [ASKED], "stream": False}, {"type": "object"}
    tool = {"type": "function", "function": {"name": "w", "parameters": schema}}
    [made] = server.ask("/api/chat", body | {"tools": [tool]})[1]["message"]["tool_calls"]
    tools = [{"name": "w", "input_schema": schema}]
    [used] = server.ask("/v1/messages", body | {"tools": tools, "max_tokens": 200})[1]["content"]
    assert made["function"]["arguments"] == used["input"] == {"x": ["1e999", 0.5]}


def test_the_logprobs_are_those_of_the_text(server, monkeypatch):
    script(monkeypatch, server.model, "<think>Hm</think>Y€s")
    body = {"input": "?", "include": ["message.output_text.logprobs"]}
    with server.open("/v1/responses", body | {"stream": True}) as connection:
        streamed = json.loads(connection.getresponse().read().rpartition(b"data: ")[2])["response"]
    for response in (streamed, server.ask("/v1/responses", body)[1]):
        [text] = response["output"][1]["content"]
        assert b"".join(bytes(each["bytes"]) for each in text["logprobs"]).decode() == "Y€s"
    usage = server.ask("/v1/responses", body | {"max_output_tokens": 9})[1]["usage"]
    assert usage["output_tokens_details"]["reasoning_tokens"] == 9


def test_a_late_system_message_is_the_user_s_where_the_template_has_no_place_for_it(qwen2):
    strict = "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('no') }}{% endfor %}" + TEMPLATE
    model = qvl.load(qwen2.model, chat_template=strict)
    late, as_user = ([ASKED, {"role": role, "content": "Be brief."}] for role in ("system", "user"))
    assert model.render(late) == model.render(as_user)
