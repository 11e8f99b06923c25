"""Translates a body of `/v1/responses` into OpenAI's chat form."""

from typing import Any

from qvl.inputs.messages import text_part
from qvl.server.dialects.reply import Json
from qvl.server.dialects.translation import listed, media_part, refusal, renamed, schema_format, taken_object

# Keys whose work is done by OpenAI's own service. If they were ignored, the answer would seem to have followed them.
_UNSUPPORTED_KEYS = {
    "background": "stream",
    "conversation": "previous_response_id",
    "prompt": "instructions",
}


def _part(part: Any, place: str) -> Json:
    match part:
        case {"type": "input_text" | "output_text" | "text", "text": str(text)} | {
            "type": "refusal",
            "refusal": str(text),
        }:
            return text_part(text)
        case {"type": "input_image", "image_url": str(url)} | {"type": "input_file", "file_url": str(url)}:
            return {"type": "image_url", "image_url": {"url": url, "detail": part.get("detail")}}
        case {"type": "input_file", "file_data": str(data)}:
            return media_part(data, detail=part.get("detail"), pages=part.get("pages"))
    raise refusal(place, "give input_text, input_image with an image_url, or input_file with its file_data")


def _parts(content: Any, place: str) -> list[Json]:
    return (
        [text_part(content)] if isinstance(content, str) else [_part(part, at) for at, part in listed(content, place)]
    )


def messages_of(items: Any) -> list[Json]:
    """Return the messages of an `input`, or of an earlier `output`. One turn of the model's may be several items."""
    messages: list[Json] = []

    def assistant(is_over: str) -> Json:
        """Return the model's last message, unless it has any of the keys that come only later in a turn."""
        if not messages or messages[-1]["role"] != "assistant" or any(messages[-1][key] for key in is_over.split()):
            messages.append({"role": "assistant", "content": [], "tool_calls": []})
        return messages[-1]

    for at, item in listed([{"role": "user", "content": items}] if isinstance(items, str) else items, "input"):
        match item:
            case {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}:
                assistant("")["tool_calls"].append({"id": id, "function": {"name": name, "arguments": arguments}})
            case {"type": "function_call_output", "call_id": id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": id, "content": _parts(output, f"{at}.output")})
            case {"type": "reasoning"}:
                parts = listed(item.get("content") or item.get("summary"), f"{at}.content")
                text = "".join(str(part.get("text", "")) for _, part in parts if isinstance(part, dict))
                assistant("content tool_calls")["reasoning_content"] = text
            case {"role": "assistant", "content": content}:
                assistant("content")["content"] = _parts(content, f"{at}.content")
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": _parts(content, f"{at}.content")})
            case _:
                raise refusal(at, "give a message, a function_call, its output or reasoning, whole and not by its id")
    return messages


def _tool(tool: Any, place: str) -> Json:
    if not isinstance(tool, dict) or tool.get("type") != "function":
        raise refusal(place, "give a tool of the type function; this server has none of its own")
    return {"function": tool | {"type": None}}


def _tool_choice(choice: Any) -> Any:
    match choice:
        case {"type": "allowed_tools"}:
            tools = [_tool(each, at) for at, each in listed(choice.get("tools"), "tool_choice.tools")]
            return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode"), "tools": tools}}
        case dict():
            return _tool(choice, "tool_choice")
    return choice


def as_chat(given: Json, history: list[Json]) -> Json:
    """`history` has the messages of earlier responses and of `input`. Their `instructions` do not carry over."""
    for key, instead in _UNSUPPORTED_KEYS.items():
        if given.get(key):
            raise refusal(key, f"this server does not take it; use {instead}")
    given = renamed(given, max_output_tokens="max_tokens")
    if not history:
        raise refusal("input", "give a string, or a list of at least one item")
    instructions = given.pop("instructions", None)
    text = taken_object(given, "text")
    answer_format = taken_object(text, "format")
    reasoning = taken_object(given, "reasoning")
    chat = {
        "messages": [*([{"role": "system", "content": instructions}] if instructions else []), *history],
        "add_generation_prompt": True,
        "tools": [_tool(tool, at) for at, tool in listed(given.get("tools"), "tools")],
        "tool_choice": _tool_choice(given.get("tool_choice")),
        "logprobs": any(each == "message.output_text.logprobs" for _, each in listed(given.get("include"), "include")),
        "reasoning_effort": reasoning.get("effort"),
        "response_format": schema_format(answer_format.get("schema")) if "schema" in answer_format else answer_format,
        "verbosity": text.get("verbosity"),
        "n": 1,
    }
    handled = ("input", "previous_response_id", "include", "background")
    return {key: value for key, value in given.items() if key not in handled} | chat
