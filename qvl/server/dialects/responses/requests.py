"""Reads the conversation of `/v1/responses`."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from qvl.inputs.conversation import ROLES, Call, Part, Turn
from qvl.inputs.tools import ToolOptions
from qvl.media.data_urls import as_url
from qvl.server.dialects.fields import Body, Fields, Json, refusal
from qvl.server.dialects.turns import (
    as_paragraphs,
    attachment_in,
    call_of,
    chosen_tools,
    definition_of,
    functions_among,
    tool_name,
    url_in,
)
from qvl.server.errors import ApiError


def _part(part: Fields) -> Part:
    part.skip("annotations", "logprobs")
    match part.text("type"):
        case "input_text" | "output_text" | "text" | "refusal":
            return part.text("text refusal")
        case "input_image" | "input_file" if part.unread.keys() & {"image_url", "file_url", "file_data"}:
            return attachment_in(as_url(url_in(part, "image_url file_url file_data")), None, part)
    raise refusal(part.place, "give input_text, input_image with an image_url, or input_file with its file_data")


def _parts(item: Fields, key: str) -> list[Part]:
    return [item.text(key)] if item.holds(key, str) else as_paragraphs(map(_part, item.objects(key)))


def _prefix(namespace: str) -> str:
    """Return what comes before the name of a tool in a namespace, for the model."""
    return namespace and f"{namespace}."


@dataclass
class _Answer:
    """An assistant's turn, which is several items: its reasoning, its text and its calls."""

    thoughts: list[str] = field(default_factory=list)
    parts: list[Part] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)

    def turn(self) -> Turn:
        return Turn(
            "assistant", self.parts, "\n".join(filter(None, self.thoughts)) if self.thoughts else None, self.calls
        )


def read_turns(body: Body, stored_items: Callable[[], Mapping[str, Json]]) -> list[Turn]:
    """Return the turns of `input`. An `item_reference` names one of `stored_items`."""
    if body.holds("input", str):
        return [Turn("user", [body.text("input")])]
    turns: list[Turn | _Answer] = []
    stored_items = functools.cache(stored_items)

    def answer(*closing: str) -> _Answer:
        """Return the assistant's last turn, or a new one if that already has any of these fields filled."""
        last = turns[-1] if turns else None
        if not isinstance(last, _Answer) or any(getattr(last, name) for name in closing):
            turns.append(last := _Answer())
        return last

    for item in body.objects("input"):
        if item.unread.get("type") == "item_reference":
            if (id := item.text("id")) not in stored_items():
                raise ApiError(
                    f"no item {id:.100} is stored: only the latest are kept; send it whole", 404, param="input"
                )
            item.unread = {**stored_items()[id]}
        item.skip("id", "status", "phase")
        match item.text("type", "message"), item.text("role", ""):
            case "function_call", _:
                name = _prefix(item.text("namespace", "")) + item.text("name")
                answer().calls.append(call_of(name, item.take("arguments"), item.text("call_id")))
            case "function_call_output", _:
                turns.append(Turn("tool", _parts(item, "output"), call_id=item.text("call_id")))
            case "reasoning", _:
                parts = item.objects("content" if item.unread.get("content") else "summary")
                answer("parts", "calls").thoughts += map(_text, parts)
                item.skip("summary", "encrypted_content")
            case "message", "assistant":
                answer("parts").parts = _parts(item, "content")
            case "message", role if role in ROLES:
                turns.append(Turn(ROLES[role], _parts(item, "content")))
            case _:
                raise refusal(item.place, "give a message, a function_call, its output, reasoning or an item_reference")
    return [each if isinstance(each, Turn) else each.turn() for each in turns]


def _text(part: Fields) -> str:
    part.skip("type")
    return part.text("text", "")


def _functions(tools: Iterable[Fields]) -> Iterator[tuple[str, Fields]]:
    """Yield each function with the name of its namespace, if it is in one."""
    for tool in tools:
        if tool.unread.get("type") == "namespace":
            namespace = tool.text("name")
            tool.skip("type", "description")
            yield from ((namespace, each) for each in functions_among(tool.objects("tools"), "function"))
        else:
            yield from ((each.text("namespace", ""), each) for each in functions_among([tool], "function"))


def _names(tools: Iterable[Fields]) -> list[str]:
    return [tool_name(function, _prefix(namespace)) for namespace, function in _functions(tools)]


def read_tools(body: Body) -> tuple[ToolOptions, dict[str, Json]]:
    """Also return the `namespace` and `name` of each tool that is in one, by the name that the model knows it by."""
    offered = []
    namespaced = {}
    for namespace, function in _functions(body.objects("tools")):
        offered.append(definition_of(function, _prefix(namespace)))
        if namespace:
            name = offered[-1].function["name"]
            namespaced[name] = {"namespace": namespace, "name": name.removeprefix(_prefix(namespace))}
    return chosen_tools(body, offered, _names), namespaced
