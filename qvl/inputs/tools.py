"""Tools in the prompt, for a chat template that does not know them."""

from collections.abc import Mapping, Sequence
from typing import Any

from qvl.outputs.tool_calls import as_json
from qvl.text.markup import CALL_END, CALL_START


def with_tools_as_text(
    messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """For a template that knows no tools, such as Qwen2.5-VL's: they, their calls and their results become text.
    Each message's content is a list of parts."""

    def text(words: str) -> dict[str, str]:
        return {"type": "text", "text": words}

    result: list[dict[str, Any]] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        role = message["role"]
        parts = list(message["content"])
        for call in message.get("tool_calls", ()):
            said = "".join(part.get("text", "") for part in parts[-1:])
            separator = "\n" if said and not said.endswith("\n") else ""
            parts.append(text(f"{separator}{CALL_START}\n{as_json(call['function'])}\n{CALL_END}"))
        if role == "tool":
            role = "user"
            parts = [text("<tool_response>\n"), *parts, text("\n</tool_response>")]
            if before.get("role") == "tool":
                parts = [*result.pop()["content"], text("\n"), *parts]
        result.append({"role": role, "content": parts})
    if tools:
        listed = "\n".join(map(as_json, tools))
        description = (
            f"# Tools\n\nThese functions are at your disposal, should the request need one:\n<tools>\n{listed}\n"
            f"</tools>\n\nTo call one, write its name and its arguments as JSON, like this:\n{CALL_START}\n"
            f'{{"name": <function-name>, "arguments": <args-json-object>}}\n{CALL_END}'
        )
        own = [*result.pop(0)["content"], text("\n\n")] if result[0]["role"] in ("system", "developer") else []
        result.insert(0, {"role": "system", "content": [*own, text(description)]})
    return result
