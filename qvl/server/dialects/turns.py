"""What the dialects share in reading turns and tools."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Annotated, Any, Literal

from pydantic import Field, StrictInt
from pydantic_core import from_json

from qvl.inputs.conversation import Call, Part
from qvl.inputs.tools import ToolDefinition, ToolOptions
from qvl.media.data_urls import as_url
from qvl.media.sources import Attachment
from qvl.server.dialects.fields import REQUIRED, Count, Fields, list_of, refusal
from qvl.server.media import Link
from qvl.server.policy import MAX_TOOLS

Fps = Annotated[float, Field(ge=0.001, le=1000)]
Pages = Annotated[str, Field(max_length=1000)] | StrictInt | list_of(StrictInt, 1000)
Urls = list_of(str)
_ToolName = Annotated[str, Field(min_length=1, max_length=256)]


def listed_images(owner: Fields, key: str = "images") -> list[Attachment]:
    """Return the attachments for a list of URLs or of bare base64."""
    return [Attachment(Link(as_url(each))) for each in owner.take(key, Urls, [], is_text=False) if each]


def attachment_in(url: str, kind: str | None, *owners: Fields) -> Attachment:
    """Return the attachment for a URL, with the options that any of these objects give. The first counts most."""

    def given(key: str, kind: Any) -> list[Any]:
        return [value for each in owners if (value := each.take(key, kind)) is not None]

    is_low = "low" in map(str.lower, given("detail", str))
    name = next(iter(given("filename", Any)), "")
    link = Link(url, str(name), given("min_pixels", Count), given("max_pixels", Count), is_low)
    return Attachment(link, kind, next(iter(given("pages", Pages)), None), next(iter(given("fps", Fps)), None))


def url_in(owner: Fields, spellings: str) -> str:
    return owner.take(spellings, str, REQUIRED, is_text=False)


def as_paragraphs(parts: Iterable[Part]) -> list[Part]:
    """End each text that another follows with a line break, since a chat template joins them with nothing."""
    result: list[Part] = []
    for before, part in pairwise([None, *parts]):
        assert part is not None
        is_apart = isinstance(before, str) and isinstance(part, str) and not before.endswith("\n")
        result += ["\n", part] if is_apart else [part]
    return result


def call_of(name: str, arguments: Any, id: str) -> Call:
    """Return an earlier call. Clients send back one that was cut off too, and it keeps the arguments that it has."""
    return Call.of(name, arguments, id, functools.partial(from_json, allow_partial="trailing-strings"))


def functions_among(tools: Iterable[Fields], *types: str) -> Iterator[Fields]:
    """Yield the tools of these types. Any other, such as a provider's web search, is left out with a warning."""
    for tool in tools:
        if (kind := tool.text("type", types[0])) in types:
            yield tool
        else:
            tool.body.without_effect.append(f"tool of the type {kind}")
            tool.unread.clear()


def tool_name(function: Fields, prefix: str = "") -> str:
    return prefix + function.take("name", _ToolName, REQUIRED)


def definition_of(function: Fields, prefix: str = "") -> ToolDefinition:
    described = {
        "name": tool_name(function, prefix),
        "description": function.take("description", str),
        "parameters": function.take("parameters input_schema", dict),
    }
    strict = function.take("strict", bool, False)
    return ToolDefinition({key: value for key, value in described.items() if value is not None}, strict)


def chosen_tools(
    body: Fields, offered: Sequence[ToolDefinition], names_in: Callable[[Iterable[Fields]], list[str]]
) -> ToolOptions:
    """Apply `tool_choice` in either of OpenAI's APIs. `names_in` returns the names in some of its objects for tools."""
    if len(offered) > MAX_TOOLS:
        raise refusal("tools", f"give at most {MAX_TOOLS}")
    parallel = body.take("parallel_tool_calls", bool, True)
    if not body.holds("tool_choice", dict):
        mode = body.take("tool_choice", Literal["none", "auto", "required"], "auto")
        return ToolOptions.chosen(offered, () if mode == "none" else None, mode == "required", parallel)
    choice = body.object("tool_choice")
    if choice.unread.get("type") != "allowed_tools":
        return ToolOptions.chosen(offered, names_in([choice]), required=True, parallel=False)
    choice.skip("type")
    allowed = choice.object("allowed_tools") if "allowed_tools" in choice else choice
    required = allowed.take("mode", Literal["auto", "required"]) == "required"
    return ToolOptions.chosen(offered, names_in(allowed.objects("tools")), required, parallel)
