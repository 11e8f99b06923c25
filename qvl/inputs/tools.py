"""The tools of a request: how they enter the prompt, and the format in which the model calls them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from qvl.errors import QvlError
from qvl.inputs.messages import text_part
from qvl.options.schemas import plain_schema
from qvl.outputs.constraints import Grammars, json_rule
from qvl.outputs.tool_calls import ToolFormat, as_json
from qvl.outputs.tool_formats import JsonToolFormat, TaggedToolFormat
from qvl.text.markup import CALL_END, CALL_START
from qvl.text.template import ChatTemplate

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


class BadTool(QvlError):
    """The schema of a strict tool cannot be enforced."""


class ToolDefinition(NamedTuple):
    """A tool that the model may call."""

    function: Mapping[str, Any]  # its "name", and optionally its "description" and the schema of its "parameters"
    strict: bool = False  # whether the arguments must follow the schema


@dataclass(frozen=True)
class ToolOptions:
    """The tools of one request. Even with none, the messages may hold earlier calls and their results."""

    tools: Sequence[ToolDefinition] = ()
    required: bool = False  # whether the answer must be a call
    parallel: bool = True  # whether it may have several

    def formats(self, template: ChatTemplate, grammars: Grammars) -> list[ToolFormat]:
        """Return the call format of each tool. The chat template shows whether the model writes JSON or tags."""
        format_class = TaggedToolFormat if template.uses_tagged_tool_calls else JsonToolFormat
        return [_tool_format(tool, format_class, grammars) for tool in self.tools]

    @property
    def definitions(self) -> list[dict[str, Any]]:
        """The `tools` variable for the chat template."""
        return [{"type": "function", "function": tool.function} for tool in self.tools]

    def need_writing(self, messages: Any, template: ChatTemplate) -> bool:
        """Return whether there are tools or calls that the template cannot write, so `with_tools_as_text` must."""
        listed = [each for each in messages if isinstance(each, Mapping)] if isinstance(messages, list | tuple) else []
        has_calls = any(message.get("tool_calls") or message.get("role") == "tool" for message in listed)
        return bool(self.tools or has_calls) and not template.takes_tools


def _tool_format(tool: ToolDefinition, format_class: type[ToolFormat], grammars: Grammars) -> ToolFormat:
    """Clients attach tools of their own to plain chat, so only a strict tool's schema has to compile."""
    name = tool.function["name"]
    parameters = tool.function.get("parameters")
    try:
        schema = plain_schema(parameters or _NO_ARGUMENTS) | {"type": "object"}
        grammars.compile(json_rule(schema), schema=schema)  # so that no format meets a malformed schema
        tool_format = format_class(name, schema, tool.strict)
        if format_class is TaggedToolFormat:
            grammars.compile("\n".join(["tool", *tool_format.rules("tool")]))
    except QvlError as error:
        if tool.strict:
            raise BadTool(f"tool {name}: {error}") from None
        return format_class(name, parameters or {}, enforced=False)
    return tool_format


def with_tools_as_text(
    messages: Sequence[Mapping[str, Any]], tools: Sequence[Mapping[str, Any]]
) -> list[dict[str, Any]]:
    """Write tools, their calls and their results into the messages, for a template that knows no tools.

    Qwen2.5-VL's template is one. The messages and tools are already quoted, and each content is a list of parts.
    """
    result: list[dict[str, Any]] = []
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
                parts = [*result.pop()["content"], text_part("\n"), *parts]
        result.append({"role": role, "content": parts})
    if tools:
        listed = "\n".join(map(as_json, tools))
        description = (
            f"# Tools\n\nThese functions are at your disposal, should the request need one:\n<tools>\n{listed}\n"
            f"</tools>\n\nTo call one, write its name and its arguments as JSON, like this:\n{CALL_START}\n"
            f'{{"name": <function-name>, "arguments": <args-json-object>}}\n{CALL_END}'
        )
        own = [*result.pop(0)["content"], text_part("\n\n")] if result[0]["role"] in ("system", "developer") else []
        result.insert(0, {"role": "system", "content": [*own, text_part(description)]})
    return result
