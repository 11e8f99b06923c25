"""Reads the conversations of `/v1/chat/completions` and `/v1/completions`. Ollama's chat has nearly the same form."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import StrictInt

from qvl.inputs.conversation import ROLES, Call, Conversation, Part, Turn
from qvl.server.dialects.fields import REQUIRED, Body, Fields, agreed, list_of, refusal
from qvl.server.dialects.turns import (
    attachment_in,
    call_of,
    chosen_tools,
    definition_of,
    listed_images,
    url_in,
)
from qvl.server.policy import MAX_CHOICES, MAX_JSON_VALUES, MAX_TOOLS

# The `Attachment.kind` for each type of media part. With None, the content decides.
_MEDIA_KINDS = {"image_url": None, "file": None, "video_url": "video", "audio_url": "audio", "input_audio": "audio"}
_DATA_KEYS = {"file": "file_data", "input_audio": "data"}  # these parts have base64, bare or as a data URL
_PartType: Any = Literal["text", "refusal", *_MEDIA_KINDS]
_Role: Any = Literal[*ROLES]
_Tokens = list_of(StrictInt, MAX_JSON_VALUES)
_Prompts = str | list_of(str, MAX_CHOICES) | _Tokens | list_of(_Tokens, MAX_CHOICES)


def _part(part: Fields) -> Part:
    """A part has its content under the key that its `type` names."""
    kind = part.take("type", _PartType, REQUIRED)
    if kind not in _MEDIA_KINDS:
        return part.text(kind)
    if part.holds(kind, str) and kind not in _DATA_KEYS:
        return attachment_in(url_in(part, kind), _MEDIA_KINDS[kind], part)
    link = part.object(kind)
    if kind in _DATA_KEYS and _DATA_KEYS[kind] not in link:
        raise refusal(link.place, f'give the content as base64 in "{_DATA_KEYS[kind]}"; this server stores no files')
    url = url_in(link, _DATA_KEYS.get(kind, "url"))
    link.skip("format", "file_id")
    is_bare = kind in _DATA_KEYS and not url.startswith("data:")
    return attachment_in(f"data:;base64,{url}" if is_bare else url, _MEDIA_KINDS[kind], link, part)


def parts_of(message: Fields) -> list[Part]:
    """Return a message's content, after any `images` of its own, as Ollama has them."""
    content = [message.text("content")] if message.holds("content", str) else map(_part, message.objects("content"))
    return [*listed_images(message), *content]


def _call(call: Fields) -> Call:
    function = call.object("function")
    call.skip("type", "index")
    function.skip("index", "parsed_arguments")  # Ollama's and OpenAI's clients add them
    return call_of(function.text("name"), function.take("arguments"), call.text("id", ""))


def _turn(message: Fields) -> Turn:
    message.skip("id", "parsed", "annotations")
    return Turn(
        ROLES[message.take("role", _Role, REQUIRED)],
        parts_of(message),
        message.take("reasoning_content reasoning thinking", str),
        [*map(_call, message.objects("tool_calls"))],
        message.take("tool_call_id", str),
        message.take("name tool_name", str),
    )


def read_turns(body: Fields) -> list[Turn]:
    if not (turns := [*map(_turn, body.objects("messages"))]):
        raise refusal("messages", "give a list of at least one message")
    return turns


def _function(tool: Fields) -> Fields:
    tool.take("type", Literal["function"])
    return tool.object("function")


def _names(tools: Iterable[Fields]) -> list[str]:
    return [definition_of(_function(each)).function["name"] for each in tools]


def read_chat(body: Body) -> Conversation:
    """A final assistant message is continued, unless one of vLLM's two keys asks for a new one."""
    turns = read_turns(body)
    opens, continues = body.take("add_generation_prompt", bool), body.take("continue_final_message", bool)
    if turns[-1].role != "assistant":
        if opens is False or continues:
            key = "continue_final_message" if continues else "add_generation_prompt"
            raise refusal(key, "only an assistant's message can be continued; end with one, or leave this key out")
    elif opens or continues is False:
        agreed({"add_generation_prompt": opens is not False, "continue_final_message": not continues})
        turns.append(Turn("assistant"))
    offered = [definition_of(_function(each)) for each in body.objects("tools", MAX_TOOLS)]
    return Conversation(turns, chosen_tools(body, offered, _names))


def read_prompts(body: Body) -> list[str | list[int]]:
    """Return each prompt of a completion, as a text or a list of tokens."""
    prompt = body.take("prompt", _Prompts, REQUIRED)
    return [prompt] if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int) else prompt
