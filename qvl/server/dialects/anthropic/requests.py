"""Reads the conversation of `/v1/messages`."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Literal

from qvl.inputs.conversation import Conversation, Part, Role, Turn
from qvl.inputs.tools import ToolOptions
from qvl.media.data_urls import as_url
from qvl.server.dialects.fields import REQUIRED, Body, Fields, refusal
from qvl.server.dialects.turns import (
    as_paragraphs,
    attachment_in,
    call_of,
    definition_of,
    functions_among,
    tool_name,
    url_in,
)
from qvl.server.policy import MAX_TOOLS

# Claude Code starts its system prompt with this line, which differs in every request and would defeat the prefix cache.
_BILLING_LINE = "x-anthropic-billing-header:"


def _blocks(owner: Fields, key: str) -> Iterable[Fields]:
    if owner.holds(key, str):
        owner.unread[key] = [{"type": "text", "text": owner.unread[key]}]
    return owner.objects(key)


def _parts(block: Fields, kind: str) -> list[Part]:
    """Return the parts of a block of text, a picture, a document or a search result."""
    match kind:
        case "text":
            return [block.text("text")]
        case "tool_reference":
            return [block.text("tool_name")]
        case "search_result":
            return [f"{block.text('title')}\n{block.text('source')}", *_all_parts(block, "content")]
        case "image" | "document":
            about = [f"{block.text(key)}\n" for key in ("title", "context") if key in block]
            source = block.object("source")
            source.skip("media_type")
            match source.text("type"):
                case "base64" | "url":
                    return [*about, attachment_in(as_url(url_in(source, "data url")), None, block)]
                case "text":
                    return [*about, source.text("data")]
                case "content":
                    return [*about, *_all_parts(source, "content")]
            raise refusal(source.place, "give base64, a URL or text; this server stores no files")
    raise refusal(block.place, "give a block of type text, image, document, thinking, tool_use or tool_result")


def _all_parts(owner: Fields, key: str) -> list[Part]:
    return as_paragraphs(part for block in _blocks(owner, key) for part in _parts(block, block.text("type")))


def _turns(role: Role, blocks: Iterable[Fields]) -> Iterator[Turn]:
    """Yield a turn for each result of a tool, and then one for the rest."""
    parts, calls, thoughts = [], [], []
    has_results = False
    for block in blocks:
        match kind := block.text("type"):
            case "tool_result":
                has_results = True
                failed = ["Error: "] if block.take("is_error", bool) else []
                yield Turn("tool", [*failed, *_all_parts(block, "content")], call_id=block.text("tool_use_id"))
            case "tool_use":
                calls.append(call_of(block.text("name"), block.take("input"), block.text("id")))
                block.skip("caller")
            case "thinking":
                thoughts.append(block.text("thinking"))
                block.skip("signature")
            case "redacted_thinking":
                block.skip("data")  # only Anthropic's own models could read it
            case _:
                parts += _parts(block, kind)
    if parts or not has_results:
        yield Turn(role, as_paragraphs(parts), "".join(thoughts) if thoughts else None, calls)


def _system(body: Body) -> list[Turn]:
    parts = _all_parts(body, "system")
    if parts and isinstance(parts[0], str) and parts[0].startswith(_BILLING_LINE):
        rest = parts[0].partition("\n")[2]
        parts = [rest, *parts[1:]] if rest else parts[2:] if parts[1:2] == ["\n"] else parts[1:]
    return [Turn("system", parts)] if parts else []


def _tools(body: Body) -> ToolOptions:
    offered = [*map(definition_of, functions_among(body.objects("tools", MAX_TOOLS), "custom"))]
    choice = body.object("tool_choice")
    mode = choice.take("type", Literal["auto", "any", "tool", "none"], "auto")
    parallel = not choice.take("disable_parallel_tool_use", bool) and mode != "tool"
    names = [tool_name(choice)] if mode == "tool" else () if mode == "none" else None
    return ToolOptions.chosen(offered, names, mode in ("any", "tool"), parallel)


def read_conversation(body: Body) -> Conversation:
    """Messages of one role in a row are one turn."""
    turns = _system(body)
    if not (messages := [*body.objects("messages")]):
        raise refusal("messages", "give a list of at least one message")
    for role, run in groupby(
        messages, lambda each: each.take("role", Literal["user", "assistant", "system"], REQUIRED)
    ):
        turns += _turns(role, (block for message in run for block in _blocks(message, "content")))
    return Conversation(turns, _tools(body))
