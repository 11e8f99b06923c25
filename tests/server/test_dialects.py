"""All dialects on one server, over plain HTTP. Their real clients are in the peers tier."""

import copy
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import qvl
from qvl.server.dialects.responses import store
from tests.support.checkpoints import IDS, picture
from tests.support.serving import server_in_thread, until
from tools.client import CHAT, data_url

SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
# Only letters, so that no answer ends early or has half a character.
LETTERS = {"logit_bias": {IDS[letter]: 30 for letter in "bcdfgjklm"}, "temperature": 0}


def bodies(question, url, limit):
    """The same question in each dialect."""
    bare, text = url.partition(",")[2], {"type": "text", "text": question}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": bare}}
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": question}]
    raw = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n<__media__>"
    raw += f"{question}<|im_end|>\n<|im_start|>assistant\n"
    options = {"options": LETTERS | {"num_predict": limit}}
    return {
        CHAT: {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": url}, text]}]}
        | {"max_tokens": limit, **LETTERS},
        "/v1/responses": {"input": [{"role": "user", "content": parts}], "max_output_tokens": limit, **LETTERS},
        "/v1/messages": {"messages": [{"role": "user", "content": [image, text]}], "max_tokens": limit, **LETTERS},
        "/api/chat": {"messages": [{"role": "user", "content": question, "images": [bare]}], **options},
        "/api/generate": {"prompt": question, "images": [bare], **options},
        "/completion": {"prompt": {"prompt_string": raw, "multimodal_data": [bare]}, "n_predict": limit, **LETTERS},
    }


def text_of(message):
    """The answer's text in a whole response or in a chunk, of any dialect."""
    match message:
        case (
            {"choices": [{"message": {"content": text}} | {"delta": {"content": text}}]}
            | {"object": "response", "output": [{"content": [{"text": text}]}]}
            | {"type": "response.output_text.delta", "delta": text}
            | {"type": "message", "content": [{"text": text}]}
            | {"type": "content_block_delta", "delta": {"text": text}}
            | {"message": {"content": str(text)}}
            | {"response": str(text)}
            | {"content": str(text)}
        ):
            return text
    return ""


@pytest.mark.slow
def test_mixed_dialects_equal_their_solo_answers_despite_disconnects(model, qwen2):
    solo = qvl.load(qwen2.model, qwen2.mmproj, precision="exact", cache_ram=0, vision_cache_ram=0)
    pictures = [picture(84 + 28 * seed, 56, seed) for seed in range(4)]
    wanted = [solo.generate(f"What is {n}?", each, max_tokens=20, **LETTERS).text for n, each in enumerate(pictures)]
    assert len(set(wanted)) == 4
    routes = [*bodies("", "", 0)]
    plans = [(route, n, way) for route in routes for n in range(4) for way in ("whole", "stream", "leave", "vanish")]
    random.Random(0).shuffle(plans)

    def ask(plan):
        route, n, way = plan
        body = bodies(f"What is {n}?", data_url(pictures[n]), 20 if way in ("whole", "stream") else 4000)[route]
        with server.open(route, body | {"stream": way in ("stream", "leave")}) as connection:
            if way == "vanish":
                return
            with connection.getresponse() as response:
                assert response.status == 200
                if way == "leave":
                    response.readline()
                    return
                lines = [line.removeprefix(b"data: ") for line in response]
        assert "".join(text_of(json.loads(line)) for line in lines if line.startswith(b"{")) == wanted[n], plan

    def embed(n):
        body = {"input": [{"image": data_url(pictures[n])}]}
        assert server.ask("/v1/embeddings", body)[1]["data"][0]["embedding"] == solo.embed(pictures[n]).tolist()

    with server_in_thread(model, embeds=True) as server, ThreadPoolExecutor(16) as pool:
        for each in [*(pool.submit(embed, n) for n in range(4)), *(pool.submit(ask, plan) for plan in plans)]:
            each.result()
        until(lambda: not model._engine._scheduler._states)
        assert not [name for name in server.metrics() if 'status="5' in name]
    assert model._engine.stats().decoded_tokens < 48 * 1000  # the 48 that were left asked for 4,000 tokens each


def full_bodies():
    """For each route, a valid body that has most of its keys."""
    url = data_url(picture(28, 28))
    given = bodies("Hi", url, 1)
    function = {"name": "f", "description": "d", "parameters": SCHEMA}
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "c", "output": "o"}
    given["/v1/responses"]["input"] += [{"type": "reasoning", "summary": [{"text": "t"}]}, call, result]
    given["/v1/responses"] |= {
        "instructions": "i",
        "tools": [{"type": "function", **function}],
        "tool_choice": {"type": "function", "name": "f"},
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "reasoning": {"effort": "low"},
        "include": ["message.output_text.logprobs"],
        "previous_response_id": None,
        "store": False,
    }
    use = [{"type": "thinking", "thinking": "t"}, {"type": "tool_use", "id": "c", "name": "f", "input": {}}]
    result = {"type": "tool_result", "tool_use_id": "c", "content": "o", "is_error": True}
    given["/v1/messages"]["messages"] += [{"role": "assistant", "content": use}, {"role": "user", "content": [result]}]
    given["/v1/messages"] |= {
        "system": [{"type": "text", "text": "s"}],
        "tools": [{"name": "f", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "f"},
        "thinking": {"type": "enabled", "budget_tokens": 1},
        "output_config": {"effort": "low", "format": {"schema": SCHEMA}},
        "stop_sequences": ["x"],
    }
    call = {"role": "assistant", "thinking": "t", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
    given["/api/chat"]["messages"] += [call, {"role": "tool", "tool_name": "f", "content": "o"}]
    given["/api/chat"] |= {"model": "m", "tools": [{"function": function}], "format": SCHEMA, "think": "low"}
    given["/api/generate"] |= {"raw": True, "logprobs": True, "top_logprobs": 1}
    given["/completion"] |= {"n_probs": 1, "logit_bias": [["a", False], [5, 1]]}
    return given | {
        "/v1/messages/count_tokens": given["/v1/messages"],
        "/apply-template": given.pop(CHAT),
        "/completions": {"prompt": [["a", 5]], "n_predict": 1},
        "/tokenize": {"content": ["a", 5], "with_pieces": True},
        "/detokenize": {"tokens": [5]},
        "/v1/embeddings": {"input": ["a", {"text": "a", "image": url}], "dimensions": 2, "instruction": "i"},
        "/api/embed": {"input": "a", "model": "m"},
    }


def spoiled(value):
    """Yield the value with one place in it replaced by something of another type."""
    yield from (None, True, -1, 1.5, "\ud800", [], [[None]], {"type": []})
    if isinstance(value, dict | list):
        for key in value.keys() - {"logit_bias"} if isinstance(value, dict) else range(len(value)):
            for each in spoiled(value[key]):
                changed = copy.copy(value)
                changed[key] = each
                yield changed


@pytest.mark.slow
@pytest.mark.parametrize("route", sorted(full_bodies().keys() - {CHAT}))
def test_no_spoiled_body_gets_a_5xx(model, route):
    body = full_bodies()[route]
    with server_in_thread(model, embeds=True, max_tokens=1) as server:
        assert server.ask(route, body | {"stream": False})[0] == 200
        for each in spoiled(body | {"stream": False}):
            with server.open(route, each) as connection, connection.getresponse() as response:
                assert response.status < 500 and b"see the server's log" not in response.read(), each


def test_a_clients_text_cannot_break_a_line_of_the_log(model, caplog):
    with server_in_thread(model) as server, caplog.at_level("INFO", "qvl"):
        assert server.ask("/v1/responses", {"input": "Hi", "previous_response_id": "é\nb\x1b[2J"})[0] == 404
    assert caplog.messages[-1].startswith(r"status 404: no response é\nb\x1b[2J is stored")


def test_every_route_needs_the_key_and_says_so_in_its_own_form(model):
    with server_in_thread(model, api_keys=["a", "b"]) as server:
        refusals = {route: server.ask(route, body) for route, body in full_bodies().items()}
        refusals |= {route: server.ask(route) for route in ("/props", "/api/tags", "/v1/responses/x", "/models")}
        assert server.ask("/props", **{"x-api-key": "b"})[0] == 200
    assert {status for status, _ in refusals.values()} == {401}
    message = refusals["/api/chat"][1]["error"]
    error = {"type": "authentication_error", "message": message}
    assert refusals["/v1/messages"][1] == {"type": "error", "error": error}
    assert refusals["/completion"][1] == {"error": error | {"code": 401}}
    assert refusals["/v1/responses"][1] == {"error": error | {"code": "invalid_api_key", "param": None}}


def test_the_store_of_responses_is_bounded(model, monkeypatch):
    monkeypatch.setattr(store, "MAX_RESPONSES", 3)

    def stored(**more):
        return server.ask("/v1/responses", {"input": "Hi", "max_output_tokens": 1} | more)[1]["id"]

    def are_kept(ids):
        return [server.ask(f"/v1/responses/{each}")[0] == 200 for each in ids]

    with server_in_thread(model, max_body=1) as server:
        assert are_kept([*(stored() for _ in range(4)), stored(store=False)]) == [False, True, True, True, False]
        assert are_kept([stored(metadata={"a": "x" * 400_000}) for _ in range(3)]) == [False, True, True]
