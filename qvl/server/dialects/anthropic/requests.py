"""Translates a body of `/v1/messages` into OpenAI's chat form."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from qvl.inputs.messages import text_part
from qvl.server.dialects.reply import Json
from qvl.server.dialects.translation import listed, media_part, refusal, renamed, schema_format, taken_object


def _blocks(content: Any, place: str) -> Iterator[tuple[str, Any]]:
    return listed([text_part(content)] if isinstance(content, str) else content, place)


def _parts(block: Any, place: str) -> list[Json]:
    """Return the content parts of a block of text, a picture or a document."""
    match block:
        case {"type": "text", "text": str(text)}:
            return [text_part(text)]
        case {"type": "image" | "document", "source": source}:
            about = [text_part(f"{block[key]}\n") for key in ("title", "context") if isinstance(block.get(key), str)]
            match source:
                case {"type": "base64", "data": str(data)}:
                    return [*about, media_part(f"data:;base64,{data}")]
                case {"type": "url", "url": str(url)}:
                    return [*about, {"type": "image_url", "image_url": url}]
                case {"type": "text", "data": str(text)}:
                    return [*about, text_part(text)]
                case {"type": "content", "content": content}:
                    return about + _all_parts(content, f"{place}.source.content")
            raise refusal(f"{place}.source", "give base64, a URL or text; this server stores no files")
    raise refusal(place, "give a block of type text, image, document, thinking, tool_use or tool_result, with its keys")


def _all_parts(content: Any, place: str) -> list[Json]:
    """Return the parts of several blocks. Texts that follow each other are separate paragraphs."""
    return _paragraphs([part for at, block in _blocks(content, place) for part in _parts(block, at)])


def _paragraphs(parts: list[Json]) -> list[Json]:
    for before, part in pairwise(parts):
        if before["type"] == part["type"] == "text" and not before["text"].endswith("\n"):
            before["text"] += "\n"
    return parts


def _messages(message: Any, place: str) -> Iterator[Json]:
    """Yield a turn's messages: one for each result of a tool, and then one for the rest."""
    if not isinstance(message, dict) or message.get("role") not in ("user", "assistant", "system"):
        raise refusal(place, "give an object whose role is user or assistant")
    rest: Json = {"role": message["role"], "content": [], "tool_calls": []}
    has_results = False
    for at, block in _blocks(message.get("content"), f"{place}.content"):
        match block:
            case {"type": "tool_result", "tool_use_id": id}:
                has_results = True
                failed = [text_part("Error: ")] if block.get("is_error") else []
                content = failed + _all_parts(block.get("content"), f"{at}.content")
                yield {"role": "tool", "tool_call_id": id, "content": content}
            case {"type": "tool_use", "id": id, "name": name, "input": arguments}:
                rest["tool_calls"].append({"id": id, "function": {"name": name, "arguments": arguments}})
            case {"type": "thinking", "thinking": str(thinking)}:
                rest["reasoning_content"] = rest.get("reasoning_content", "") + thinking
            case {"type": "redacted_thinking"}:
                pass  # only Anthropic's own models could read it
            case _:
                rest["content"] += _parts(block, at)
    if rest["content"] or not has_results:
        yield rest | {"content": _paragraphs(rest["content"])}


def _tool(tool: Any, place: str) -> Json:
    if not isinstance(tool, dict) or tool.get("type") not in (None, "custom"):
        raise refusal(place, "give a tool with a name and an input_schema; this server has none of its own")
    return {"function": renamed(tool | {"type": None, "eager_input_streaming": None}, input_schema="parameters")}


def _tool_choice(choice: Json) -> Json:
    modes = {"auto": "auto", "any": "required", "none": "none", "tool": {"function": {"name": choice.get("name")}}}
    if (kind := choice.get("type", "auto")) not in [*modes]:
        raise refusal("tool_choice.type", "give auto, any, tool or none")
    return {"tool_choice": modes[kind], "parallel_tool_calls": not choice.get("disable_parallel_tool_use")}


def as_chat(given: Json) -> Json:
    """As in Anthropic's API, a model thinks only if `thinking` asks it to."""
    given = renamed(given, stop_sequences="stop")
    system = _all_parts(given.pop("system", None), "system")
    turns = [each for at, message in listed(given.get("messages"), "messages") for each in _messages(message, at)]
    thinking = taken_object(given, "thinking")
    config = taken_object(given, "output_config")
    chat = _tool_choice(taken_object(given, "tool_choice")) | {
        "messages": [*([{"role": "system", "content": system}] if system and turns else []), *turns],
        "tools": [_tool(tool, at) for at, tool in listed(given.get("tools"), "tools")],
        "enable_thinking": (thinks := thinking.get("type", "disabled") != "disabled"),
        "thinking_budget": thinking.get("budget_tokens"),
        "reasoning_effort": config.pop("effort", "") if thinks else "",
    }
    if answer_format := taken_object(config, "format") or taken_object(given, "output_format"):
        chat["response_format"] = schema_format(answer_format.get("schema"))
    config.pop("effort", None)
    return given | chat | {"output_config": config, "n": 1}
