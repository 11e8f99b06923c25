"""Translates a body of `/v1/messages` into OpenAI's chat form."""

from collections.abc import Iterator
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

# Claude Code starts its system prompt with this line, which differs in every request and would defeat the prefix cache.
_BILLING_LINE = "x-anthropic-billing-header:"
_THINKING_KEYS = ("enable_thinking", "think", "reasoning_effort", "reasoning", "thinking_budget")  # of the chat form


def _blocks(content: Any, place: str) -> Iterator[tuple[str, Any]]:
    return listed([text_part(content)] if isinstance(content, str) else content, place)


def _parts(block: Any, place: str) -> list[Json]:
    """Return the content parts of a block of text, a picture, a document or a search result."""
    match block:
        case {"type": "text", "text": str()}:
            return [{**block}]
        case {"type": "tool_reference", "tool_name": str(name)}:
            return [text_part(name)]
        case {"type": "search_result", "source": str(source), "title": str(title), "content": content}:
            return [text_part(f"{title}\n{source}"), *_all_parts(content, f"{place}.content")]
        case {"type": "image" | "document", "source": source}:
            about = [text_part(f"{block[key]}\n") for key in ("title", "context") if isinstance(block.get(key), str)]
            others = without(block, "type", "source", "title", "context")
            match source:
                case {"type": "base64", "data": str(url)} | {"type": "url", "url": str(url)}:
                    return [*about, others | media_part(url)]
                case {"type": "text", "data": str(text)}:
                    return [*about, others | text_part(text)]
                case {"type": "content", "content": content}:
                    return about + _all_parts(content, f"{place}.source.content")
            raise refusal(f"{place}.source", "give base64, a URL or text; this server stores no files")
    raise refusal(place, "give a block of type text, image, document, thinking, tool_use or tool_result, with its keys")


def _all_parts(content: Any, place: str) -> list[Json]:
    return as_paragraphs([part for at, block in _blocks(content, place) for part in _parts(block, at)])


def _joined_turns(messages: Any) -> list[tuple[str, list[tuple[str, Any]]]]:
    """Return each turn's role and its blocks, with their places. Messages of one role in a row are one turn."""
    turns: list[tuple[str, list[tuple[str, Any]]]] = []
    for at, message in listed(messages, "messages"):
        if not isinstance(message, dict) or message.get("role") not in ("user", "assistant", "system"):
            raise refusal(at, "give an object whose role is user or assistant")
        if not turns or turns[-1][0] != message["role"]:
            turns.append((message["role"], []))
        turns[-1][1].extend(_blocks(message.get("content"), f"{at}.content"))
    return turns


def _messages(role: str, blocks: list[tuple[str, Any]]) -> Iterator[Json]:
    """Yield a turn's messages: one for each result of a tool, and then one for the rest."""
    rest: Json = {"role": role, "content": [], "tool_calls": []}
    has_results = False
    for at, block in blocks:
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
        yield rest | {"content": as_paragraphs(rest["content"])}


def _tool(tool: Json) -> Json:
    return {"function": renamed(without(tool, "type", "eager_input_streaming"), input_schema="parameters")}


def _tool_choice(choice: Json) -> Json:
    modes = {"auto": "auto", "any": "required", "none": "none", "tool": {"function": {"name": choice.get("name")}}}
    if (kind := choice.get("type", "auto")) not in [*modes]:
        raise refusal("tool_choice.type", "give auto, any, tool or none")
    return {"tool_choice": modes[kind], "parallel_tool_calls": not choice.get("disable_parallel_tool_use")}


def _thinking(given: Json, effort: Any) -> Json:
    """Take out `thinking`, and translate it. As in Anthropic's API, a model thinks only if it is asked to."""
    thinking = taken_object(given, "thinking")
    if not thinking and (given.keys() & _THINKING_KEYS or "enable_thinking" in str(given.get("chat_template_kwargs"))):
        return {}
    if thinking.get("type", "disabled") == "disabled":
        return {"enable_thinking": False}
    return {"enable_thinking": True, "thinking_budget": thinking.get("budget_tokens"), "reasoning_effort": effort}


def as_chat(given: Json) -> Json:
    given = renamed(given, stop_sequences="stop")
    system = _all_parts(given.pop("system", None), "system")
    if system and system[0].get("text", "").startswith(_BILLING_LINE):
        rest = system[0]["text"].partition("\n")[2]
        system[:1] = [text_part(rest)] if rest else []
    turns = [each for turn in _joined_turns(given.pop("messages", None)) for each in _messages(*turn)]
    tools, skipped = offered(objects(given.pop("tools", None), "tools"), (None, "custom"))
    config = taken_object(given, "output_config")
    answer_format = taken_object(config, "format") or taken_object(given, "output_format")
    chat = {
        **_tool_choice(taken_object(given, "tool_choice")),
        **_thinking(given, config.pop("effort", None)),
        "messages": [*([{"role": "system", "content": system}] if system and turns else []), *turns],
        "tools": [*map(_tool, tools)],
        "response_format": answer_format and schema_format(answer_format.get("schema")),
        "output_config": config,
        "n": 1,
    }
    return merged(given, chat) | skipped
