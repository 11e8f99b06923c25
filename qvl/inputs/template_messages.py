"""Turns as a chat template takes them: plain JSON, with each text quoted so that it cannot become control tokens."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

from qvl.inputs.conversation import Turn, joined
from qvl.media.sources import open_media
from qvl.outputs.tool_calls import as_json
from qvl.text.markup import CALL_END, CALL_START, quote
from qvl.text.template import Message, text_part
from qvl.text.tokenizer import Tokenizer


def quoted(value: Any, tokenizer: Tokenizer, parse_special: bool = False) -> Any:
    """Return any value as plain JSON, with each string quoted."""

    def plain(each: Any) -> Any:
        if isinstance(each, Mapping):
            return {plain(str(key)): plain(inner) for key, inner in each.items()}
        if isinstance(each, list | tuple):
            return [*map(plain, each)]
        if each is None or isinstance(each, int | float):
            return each
        if not isinstance(each, str | Enum) and hasattr(each, "__dict__"):  # such as a client's object
            return plain(vars(each))
        return quote(each if isinstance(each, str) else str(each), tokenizer, parse_special)

    return plain(value)


def message_of(turn: Turn, tokenizer: Tokenizer, parse_special: bool) -> Message:
    """Return a turn's message.

    Tags such as `<tool_call>` are tokens in the model's own text, and in a system prompt, which may show how to write
    them. In a user's or a tool's text they stay text.
    """
    content: list[dict[str, Any]] = []
    for part in joined(turn.parts):
        if isinstance(part, str):
            content.append(text_part(quote(part, tokenizer, parse_special, turn.role in ("assistant", "system"))))
        else:
            content += ({"type": medium.kind} for medium in open_media(part))
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in turn.calls
    ]
    own = {
        "reasoning_content": turn.reasoning,
        "tool_calls": calls or None,
        "tool_call_id": turn.call_id,
        "name": turn.name,
    }
    keys = {**turn.extras, **{key: value for key, value in own.items() if value is not None}}
    return {**quoted(keys, tokenizer, parse_special), "role": turn.role, "content": content}


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Write tools, their calls and their results into the messages, for a template that knows no tools.

    Qwen2.5-VL's template is one. The messages and tools are already quoted, and each content is a list of parts.
    """
    result: list[Message] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        role = message["role"]
        parts = list(message["content"])
        for call in message.get("tool_calls", ()):
            said = "".join(part.get("text", "") for part in parts[-1:])
            separator = "\n" if said and not said.endswith("\n") else ""
            parts.append(text_part(f"{separator}{CALL_START}\n{as_json(call['function'])}\n{CALL_END}"))
        if role == "tool":
            role = "user"
            parts = [text_part("<tool_response>\n"), *parts, text_part("\n</tool_response>")]
            if before.get("role") == "tool":
                result[-1]["content"] += [text_part("\n"), *parts]
                continue
        result.append({"role": role, "content": parts})
    if tools:
        listed = "\n".join(map(as_json, tools))
        description = (
            f"# Tools\n\nThese functions are at your disposal, should the request need one:\n<tools>\n{listed}\n"
            f"</tools>\n\nTo call one, write its name and its arguments as JSON, like this:\n{CALL_START}\n"
            f'{{"name": <function-name>, "arguments": <args-json-object>}}\n{CALL_END}'
        )
        own = [*result.pop(0)["content"], text_part("\n\n")] if result[0]["role"] == "system" else []
        result.insert(0, {"role": "system", "content": [*own, text_part(description)]})
    return result
