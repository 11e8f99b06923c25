"""Translates a body of `/v1/responses` into OpenAI's chat form."""

from collections.abc import Callable
from typing import Any

from qvl.inputs.messages import text_part
from qvl.server.dialects.reply import Json
from qvl.server.dialects.translation import (
    as_paragraphs,
    listed,
    media_part,
    merged,
    objects,
    offered,
    refusal,
    renamed,
    schema_format,
    taken_object,
    without,
)

# Keys whose work is done by OpenAI's own service. If they were ignored, the answer would seem to have followed them.
_UNSUPPORTED_KEYS = {
    "background": "stream",
    "conversation": "previous_response_id",
    "prompt": "instructions",
}


def _part(part: Any, place: str) -> Json:
    match part:
        case {"type": "input_text" | "output_text" | "text", "text": str(text)}:
            return text_part(text)
        case {"type": "refusal", "refusal": str(text)}:
            return text_part(text)
        case (
            {"type": "input_image", "image_url": str(url)}
            | {"type": "input_file", "file_url": str(url)}
            | {"type": "input_file", "file_data": str(url)}
        ):
            part = without(part, "type", "image_url", "file_url", "file_data")
            return {"type": "image_url", "image_url": part | media_part(url)["image_url"]}
    raise refusal(place, "give input_text, input_image with an image_url, or input_file with its file_data")


def _parts(content: Any, place: str) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    return as_paragraphs([_part(part, at) for at, part in listed(content, place)])


def _full_name(namespace: Any, name: Any) -> Any:
    return f"{namespace}.{name}" if namespace else name


def messages_of(items: Any, stored_item: Callable[[object], Json]) -> list[Json]:
    """Return the messages of an `input`, or of an earlier `output`. One turn of the model's may be several items."""
    messages: list[Json] = []

    def open_turn(*closing_keys: str) -> Json:
        """Return the model's last message, or a new one if that has any of these keys filled."""
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, closing_keys)):
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return messages[-1]

    for at, item in listed([{"role": "user", "content": items}] if isinstance(items, str) else items, "input"):
        if isinstance(item, dict) and item.get("type") == "item_reference":
            item = stored_item(item.get("id"))
        match item:
            case {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}:
                function = {"name": _full_name(item.get("namespace"), name), "arguments": arguments}
                open_turn()["tool_calls"].append({"id": id, "function": function})
            case {"type": "function_call_output", "call_id": id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": id, "content": _parts(output, f"{at}.output")})
            case {"type": "reasoning"}:
                parts = objects(item.get("content") or item.get("summary"), f"{at}.content")
                turn = open_turn("content", "tool_calls")
                texts = [turn.get("reasoning_content"), *(part.get("text") for part in parts)]
                turn["reasoning_content"] = "\n".join(map(str, filter(None, texts)))
            case {"role": "assistant", "content": content}:
                open_turn("content")["content"] = _parts(content, f"{at}.content")
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": _parts(content, f"{at}.content")})
            case _:
                raise refusal(at, "give a message, a function_call, its output, reasoning or an item_reference")
    return messages


def _flattened(tools: Any, place: str) -> list[Json]:
    """Return the tools, with each namespace replaced by those in it. Each has its `namespace`, if any."""
    flat = []
    for tool in objects(tools, place):
        if tool.get("type") == "namespace":
            flat += [each | {"namespace": tool.get("name")} for each in objects(tool.get("tools"), place)]
        else:
            flat.append(tool)
    return flat


def namespaced_calls(given: Json) -> dict[str, Json]:
    """Return the `namespace` and `name` of each tool that is in one, by the name that the model knows it by."""
    tools = [each for each in _flattened(given.get("tools"), "tools") if each.get("namespace")]
    return {
        _full_name(each["namespace"], each.get("name")): {"namespace": each["namespace"], "name": each.get("name")}
        for each in tools
    }


def _tool(tool: Json) -> Json:
    name = _full_name(tool.get("namespace"), tool.get("name"))
    return {"function": without(tool, "type", "namespace") | {"name": name}}


def _tool_choice(choice: Any) -> Any:
    match choice:
        case {"type": "allowed_tools"}:
            tools, _ = offered(_flattened(choice.get("tools"), "tool_choice.tools"), ("function",))
            allowed = {"mode": choice.get("mode"), "tools": [*map(_tool, tools)]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        case {"type": "function"}:
            return _tool(choice)
        case dict():
            raise refusal("tool_choice", "this server can call only tools of the type function")
    return choice


def as_chat(given: Json, history: list[Json]) -> Json:
    """`history` has the messages of earlier responses and of `input`. Their `instructions` do not carry over."""
    for key, instead in _UNSUPPORTED_KEYS.items():
        if given.get(key):
            raise refusal(key, f"this server does not take it; use {instead}")
    if not history:
        raise refusal("input", "give a string, or a list of at least one item")
    given = renamed(without(given, "input", "previous_response_id", "background"), max_output_tokens="max_tokens")
    instructions = given.pop("instructions", None)
    text = taken_object(given, "text")
    answer_format = taken_object(text, "format")
    if "schema" in answer_format:
        answer_format = schema_format(answer_format["schema"], description=answer_format.get("description"))
    tools, skipped = offered(_flattened(given.pop("tools", None), "tools"), ("function",))
    included = [each for _, each in listed(given.pop("include", None), "include")]
    chat = {
        "messages": [*([{"role": "system", "content": instructions}] if instructions else []), *history],
        "add_generation_prompt": True,
        "tools": [*map(_tool, tools)],
        "tool_choice": _tool_choice(given.pop("tool_choice", None)),
        "logprobs": "message.output_text.logprobs" in included or None,
        "reasoning_effort": taken_object(given, "reasoning").get("effort"),
        "response_format": answer_format,
        "verbosity": text.get("verbosity"),
        "n": 1,
    }
    return merged(given, chat) | skipped
