"""Turns the `tools` of the library, which are schemas or typed functions, into `ToolOptions`."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, cast

from qvl.errors import QvlError
from qvl.inputs.tools import ToolDefinition, ToolOptions
from qvl.options.schemas import plain_schema

Tool: TypeAlias = Callable[..., Any] | Mapping[str, Any]

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def _of_function(function: Callable[..., Any]) -> ToolDefinition:
    """Describe a function by its name, its docstring and its annotations, which its calls then have to follow."""
    name = getattr(function, "__name__", "")
    try:
        import pydantic
    except ImportError:
        raise QvlError("a function as a tool needs Pydantic; run `pip install pydantic`, or give its schema") from None
    if not name.isidentifier():
        raise QvlError(f"the tool {function!r} has no name; define it with def")
    try:
        if any(each.kind not in _BY_NAME for each in inspect.signature(function).parameters.values()):
            raise ValueError("the model can give only named arguments")
        parameters = pydantic.TypeAdapter(cast(Any, function)).json_schema()
    except (pydantic.PydanticUserError, NameError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise QvlError(f"the tool {name} has no schema ({cause}); change its parameters, or give a schema") from None
    description = {"description": text} if (text := inspect.getdoc(function)) else {}
    return ToolDefinition({"name": name, **description, "parameters": parameters}, strict=True)


def _of_schema(tool: Any) -> ToolDefinition:
    """Read OpenAI's form of a tool, with or without its outer `function`, or Anthropic's, or MCP's."""
    fields = tool.get("function", tool) if isinstance(tool, Mapping) else None
    if not isinstance(fields, Mapping) or not re.fullmatch(r"[\w.:-]+", str(fields.get("name") or "")):
        raise QvlError(f'the tool {tool!r:.60} has no "name"; give a function, or a "name" with its "parameters"')
    given = [fields[key] for key in ("parameters", "input_schema", "inputSchema") if fields.get(key) is not None]
    if not given and (others := fields.keys() - {"name", "description", "type", "strict", "parameters"}):
        raise QvlError(f'the tool {fields["name"]} has {min(map(str, others))!r}; give its schema as "parameters"')
    parameters = plain_schema(given[0]) if given else None
    function = {"name": fields["name"], "description": fields.get("description"), "parameters": parameters}
    return ToolDefinition({key: value for key, value in function.items() if value}, bool(fields.get("strict")))


def tool_options(tools: Sequence[Tool] | None, choice: str | None) -> ToolOptions:
    """Return the tools that may be called. `choice` is "auto", "none", "required" or a tool's name."""
    if not isinstance(tools, list | tuple | None):
        raise QvlError(f"tools is {tools!r:.60}; give a list of functions or schemas")
    if not isinstance(choice, str | None):
        raise QvlError(f"tool_choice is {choice!r:.60}; give 'auto', 'none', 'required' or a tool's name")
    offered = [_of_function(each) if callable(each) else _of_schema(each) for each in tools or ()]
    if choice in (None, "auto", "none", "required"):
        return ToolOptions.chosen(offered, () if choice == "none" else None, choice == "required", parallel=True)
    return ToolOptions.chosen(offered, [str(choice)], required=True, parallel=False)
