"""Qwen's own chat templates: qvl's prompts against transformers', as text and as tokens."""

import json

import pytest

import qvl
from tests.support.checkpoints import picture
from tests.support.files import public_file
from tests.support.serving import server_in_thread
from tools.client import data_url

NAMES = ["qwen2_5_vl", "qwen3_vl", "qwen3_5_nothink", "qwen3_5_think", "qwen3_6"]
PICTURE = picture(56, 56)
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Is it wet?", "parameters": PARAMETERS}}]
SYSTEM = {"role": "system", "content": "Write calls as <tool_call>…</tool_call>, after any <think>."}
ASKED = {"role": "user", "content": "Tromsø & <Oslo>?"}
ANSWERED = {"role": "assistant", "content": "Rain.", "reasoning_content": "It is autumn."}
SHOWN = {"role": "user", "content": [{"type": "text", "text": "Here: "}, {"type": "image"}]}


def calling(*arguments):
    calls = [{"type": "function", "function": {"name": "weather", "arguments": each}} for each in arguments]
    return {"role": "assistant", "content": "Looking.", "reasoning_content": "Ask.", "tool_calls": calls}


RESULTS = [{"role": "tool", "content": text} for text in ("-5 °C", '{"wet": true}')]
CALLED = [ASKED, calling({"days": 2, "city": "Tromsø"}, {"city": 'a "b"\n', "at": [1.5, None, True]}), *RESULTS]
# The messages, the tools, and the template's variables.
CASES = {
    "question": ([ASKED], None, {}),
    "tags in a system prompt": ([SYSTEM, ASKED], None, {}),
    "history": ([SYSTEM, ASKED, ANSWERED, ASKED], None, {}),
    "kept reasoning": ([ASKED, ANSWERED, ASKED], None, {"preserve_thinking": True}),
    "reasoning in the text": (
        [ASKED, {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nNo."}, ASKED],
        None,
        {},
    ),
    "thinking": ([ASKED], None, {"enable_thinking": True}),
    "no thinking": ([ASKED], None, {"enable_thinking": False}),
    "begun answer": ([ASKED, {"role": "assistant", "content": "It is"}], None, {}),
    "pictures": ([SHOWN, ANSWERED, SHOWN], None, {"add_vision_id": True}),
    "tools": ([SYSTEM, ASKED], TOOLS, {}),
    "results": (CALLED, TOOLS, {}),
    "a picture as a result": ([*CALLED[:3], SHOWN | {"role": "tool"}], TOOLS, {}),
    "after the results": ([*CALLED, ANSWERED, ASKED], TOOLS, {}),
}


def as_openais(message):
    """With pictures as URLs, and arguments as text."""
    message = json.loads(json.dumps(message))
    for part in message["content"] if isinstance(message["content"], list) else ():
        if part["type"] == "image":
            part |= {"type": "image_url", "image_url": {"url": data_url(PICTURE)}}
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return message


@pytest.mark.parametrize("name", NAMES)
def test_prompts_are_transformers(qwen3, name):
    from transformers import AutoTokenizer

    source = public_file(f"templates/{name}.jinja").read_text("utf-8")
    theirs = AutoTokenizer.from_pretrained(qwen3.folder)
    model = qvl.load(qwen3.model, qwen3.mmproj, chat_template=source)
    with server_in_thread(model) as server:
        for case, (messages, tools, variables) in CASES.items():
            if tools and name == "qwen2_5_vl":  # it drops them, so qvl writes them itself
                continue
            is_begun = messages[-1]["role"] == "assistant"
            ending = {"add_generation_prompt": not is_begun, "continue_final_message": is_begun}
            want = theirs.apply_chat_template(
                messages, tools=tools, chat_template=source, tokenize=False, **ending, **variables
            )
            sent = [*map(as_openais, messages)]
            body = {"messages": sent, "tools": tools, "chat_template_kwargs": variables}
            assert server.ask("/apply-template", body)[1].get("prompt") == want, case
            keys = model._engine.prepare_one(sent, tools=tools, chat_template_kwargs=variables).prompt.token_keys
            pad = theirs.convert_tokens_to_ids("<|image_pad|>")
            tokens = theirs.encode(want, add_special_tokens=False)
            assert keys[keys >= 0].tolist() == [each for each in tokens if each != pad], case
            assert "tags" not in case or theirs.convert_tokens_to_ids("<tool_call>") in keys
