"""The tools that a conversation offers, and the format in which the model calls them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from qvl.errors import QvlError
from qvl.options.schemas import plain_schema
from qvl.outputs.constraints import Grammars, json_rule
from qvl.outputs.tool_calls import ToolFormat
from qvl.outputs.tool_formats import JsonToolFormat, TaggedToolFormat
from qvl.text.template import ChatTemplate

_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}


class BadTool(QvlError):
    """The tools contradict each other or `tool_choice`, or the schema of a strict one cannot be enforced."""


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

    @staticmethod
    def chosen(
        offered: Sequence[ToolDefinition], names: Collection[str] | None, required: bool, parallel: bool
    ) -> "ToolOptions":
        """Return those of the offered tools that a `tool_choice` names, or all of them if `names` is None."""
        by_name = {each.function["name"]: each for each in offered}
        if len(by_name) < len(offered):
            raise BadTool("two tools have the same name; rename one")
        tools = [each for name, each in by_name.items() if names is None or name in names]
        missing = sorted({*(names or ())} - by_name.keys())
        if missing or (required and not tools):
            asked = repr(missing[0]) if missing else "'required'"
            raise BadTool(f"tool_choice is {asked}, which asks for a tool that is not in tools; add it, or give 'auto'")
        return ToolOptions(tools, required, parallel)

    def formats(self, template: ChatTemplate, grammars: Grammars) -> list[ToolFormat]:
        """Return the call format of each tool. The chat template shows whether the model writes JSON or tags."""
        is_tagged = bool(self.tools) and template.uses_tagged_tool_calls
        format_class = TaggedToolFormat if is_tagged else JsonToolFormat
        return [_tool_format(tool, format_class, grammars) for tool in self.tools]

    @property
    def definitions(self) -> list[dict[str, Any]]:
        """The `tools` variable for the chat template."""
        return [{"type": "function", "function": tool.function} for tool in self.tools]


def _tool_format(tool: ToolDefinition, format_class: type[ToolFormat], grammars: Grammars) -> ToolFormat:
    """Clients attach tools of their own to plain chat, so only a strict tool's schema has to compile."""
    name = tool.function["name"]
    parameters = tool.function.get("parameters")
    try:
        schema = plain_schema(parameters or _NO_ARGUMENTS) | {"type": "object"}
        grammars.check(json_rule(schema), schema)  # so that no format meets a malformed schema
        tool_format = format_class(name, schema, tool.strict)
        grammars.check("\n".join(["tool", *tool_format.rules("tool")]))
    except QvlError as error:
        if tool.strict:
            raise BadTool(f"tool {name}: {error}") from None
        return format_class(name, parameters or {}, enforced=False)
    return tool_format
