"""Normalizes the forms in which callers give a prompt into turns, whose parts are text and opened media, in order."""

import contextlib
import json
import logging
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from qvl.errors import QvlError
from qvl.media.data_urls import is_bare_base64
from qvl.media.pages import Pages
from qvl.media.sound import RATE
from qvl.media.sources import Attachment, MediaSource, Medium, open_media
from qvl.options.checks import checked_number

log = logging.getLogger("qvl")

MEDIA_MARKER = "<__media__>"
# Options of a part that qvl refuses. The sizing keys are those of Qwen's own helper package.
_SIZING_KEYS = {"min_pixels", "max_pixels", "resized_width", "resized_height"}
_CUTTING_KEYS = {"video_start", "video_end", "nframes", "num_frames", "min_frames", "max_frames", "total_pixels"}
_OWN_KEYS = ("role", "content", "images")  # of a message; the others go to the chat template
# The kind of medium for each type of part. None means that it is detected from the content.
_PART_KINDS = {
    **dict.fromkeys(("image", "image_url", "file")),
    **dict.fromkeys(("video", "video_url"), "video"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
}
PromptSource: TypeAlias = str | Sequence[Mapping[str, Any]]
# An entry of `images`, given beside the messages: a source, or a content part as in a message.
MediaInput: TypeAlias = MediaSource | Mapping[str, Any]


class Turn(NamedTuple):
    """One message, with its media opened."""

    role: str
    parts: list[str | Medium]  # no two strings are adjacent
    extras: dict[str, Any]  # the message's other keys, for the template


_SLOT = Attachment(None)  # an attachment without a source marks the place for the next entry of `images`


def _is_slot(part: Any) -> bool:
    return isinstance(part, Attachment) and part.source is None


def read_turns(
    prompt: PromptSource, images: Sequence[MediaInput], markers: Sequence[str] = (), pages: Pages = None
) -> list[Turn]:
    """Validate a prompt, open its media, and return its messages as turns.

    `images` go where the text has `<__media__>` or one of `markers`, or else in front of the last user message.
    """
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, list | tuple) or not messages:
        raise QvlError("the prompt must be a string, or a list of at least one message with a role and content")
    roles = [_role(message, number) for number, message in enumerate(messages, 1)]
    contents = [
        [*_listed_images(message.get("images"), number), *_parts(message.get("content"), number)]
        for number, message in enumerate(messages, 1)
    ]
    if images:
        contents = [[split for part in parts for split in _split_at_markers(part, markers)] for parts in contents]
    elif any(isinstance(part, str) and MEDIA_MARKER in part for part in contents[-1]):
        log.warning("the prompt has %s and no picture was given, so it is read as text", MEDIA_MARKER)

    slots = sum(_is_slot(part) for parts in contents for part in parts)
    if images and not slots:
        if "user" not in roles:
            raise QvlError("pictures were given, and no message is the user's; add one")
        last_user = len(roles) - 1 - roles[::-1].index("user")
        contents[last_user][:0] = [_SLOT] * len(images)
    elif slots != len(images):
        raise QvlError(
            f"the prompt has {slots} {MEDIA_MARKER} markers for {len(images)} pictures; give one for each, or none"
        )

    turns = []
    unplaced = iter(images)
    count = 0
    for message, role, parts in zip(messages, roles, contents, strict=True):
        turn = Turn(role, [], {key: value for key, value in message.items() if key not in _OWN_KEYS})
        for part in parts:
            if not isinstance(part, str):
                count += 1
                turn.parts.extend(_open_part(part, next(unplaced) if _is_slot(part) else part.source, count, pages))
            elif turn.parts and isinstance(turn.parts[-1], str):
                turn.parts[-1] += part
            elif part:
                turn.parts.append(part)
        turns.append(turn)
    return [turns[number] for number in in_call_order(messages)]


def in_call_order(messages: Sequence[Any]) -> list[int]:
    """Return the messages' indices, with the results of tools in the order of their calls.

    The APIs pair a result with its call by an id, or in Ollama by the tool's name, but a prompt has only their order.
    """
    order = [*range(len(messages))]
    for number, message in enumerate(messages):
        with contextlib.suppress(AttributeError, KeyError, TypeError):  # a malformed message is refused elsewhere
            calls = [*map(_fields, message["tool_calls"])]
            following = takewhile(lambda at: messages[at]["role"] == "tool", range(number + 1, len(messages)))
            results = [*following]
            key, labels = "tool_call_id", [call.get("id") for call in calls]
            if not all(messages[at].get(key) for at in results):
                key, labels = "name", [_fields(call["function"])["name"] for call in calls]
            places = {label: place for place, label in enumerate(labels)}
            if len(places) == len(calls):
                order[number + 1 : number + 1 + len(results)] = sorted(
                    results, key=lambda at: places[messages[at][key]]
                )
    return order


def user_message(text: str, images: Sequence[MediaInput], pages: Pages = None) -> dict[str, Any]:
    """Return a user's message that holds its media opened, so that later turns need not read their files again."""
    [turn] = read_turns(text, images, pages=pages)
    parts = [text_part(p) if isinstance(p, str) else {"type": "image", "image": p} for p in turn.parts]
    return {"role": "user", "content": parts}


def _listed_images(images: Any, number: int) -> list[Attachment]:
    """Return the pictures under a message's `images` key. As in Ollama, a string is a path or bare base64."""
    listed = images if isinstance(images, list | tuple) else [] if images is None else [images]
    if any(each is None for each in listed):
        raise QvlError(f"the images of message {number} include None; give paths, bytes or base64")
    return [Attachment(f"data:;base64,{each}" if is_bare_base64(each) else each) for each in listed]


def _open_part(part: Attachment, given: MediaInput, count: int, pages: Pages) -> list[Medium]:
    """Open the media of one part. Options given with the source override those of its place in the message.

    `count` is the part's number among the prompt's media, for error messages.
    """
    name = f"{part.kind or 'picture'} {count}"
    if isinstance(given, Mapping):
        own = _attachment(given, name)
    else:
        own = given if isinstance(given, Attachment) else Attachment(given)
    if own is None or (own.source is None and given is not None):
        raise QvlError(f"{name} is a dict that names no file; give a part as in a message")
    merged = part._replace(**{key: value for key, value in own._asdict().items() if value is not None})
    return open_media(merged, f"{merged.kind or 'picture'} {count}", pages)


def _attachment(part: Mapping[str, Any], place: str) -> Attachment | None:
    """Return the attachment that a content part describes, or None if it is not a media part.

    OpenAI's parts nest their source and options under their type's name, and transformers' parts have them beside it.
    `place` names the part in error messages.
    """
    if sizing := sorted(_SIZING_KEYS.intersection(part)):
        raise QvlError(f"{place} sets {sizing[0]}; resize the picture, or load with image_max_tokens")
    if not isinstance(name := part.get("type"), str) or name not in _PART_KINDS:
        return None
    fields = {**part, **part[name], name: None} if isinstance(part.get(name), Mapping) else part
    if cutting := sorted(_CUTTING_KEYS.intersection(fields)):
        raise QvlError(f"{place} sets {cutting[0]}; cut the video first, give fps, or load with video_max_tokens")
    source_keys = (name, "audio_url", "path", "url", "file_data", "data")
    key = next((key for key in source_keys if fields.get(key) is not None), "")
    if not key and (name in part or name not in ("image", "video", "audio")):
        return None
    source = fields.get(key)
    if key.endswith("data") and isinstance(source, str) and not source.startswith("data:"):
        source = f"data:;base64,{source}"
    if isinstance(source, np.ndarray) and fields.get("sampling_rate", RATE) != RATE:
        raise QvlError(
            f"{place} has a sampling_rate of {fields['sampling_rate']}; resample it to {RATE}, or give a file"
        )
    return Attachment(source, _PART_KINDS[name], fields.get("pages"), checked_fps("fps", fields.get("fps")))


def checked_fps(name: str, fps: Any) -> float | None:
    """Return a frame rate as a float, or None for None. Raise `QvlError` if it is not a number in range."""
    return None if fps is None else checked_number(name, fps, 0.001, 1000)


def continued_message(prompt: Any) -> Mapping[str, Any] | None:
    """Return the final assistant message, which the answer continues, or None. The prompt must already be validated."""
    last = None if isinstance(prompt, str) else prompt[-1]
    return last if isinstance(last, Mapping) and last["role"] == "assistant" else None


def begun_text(prompt: Any) -> str | None:
    """Return the text of the final assistant message. Return None if there is none, or it has more than text.

    Media, reasoning and tool calls all count as more than text.
    """
    message = continued_message(prompt)
    if message is None or message.get("tool_calls") or message.get("reasoning_content"):
        return None
    parts = _parts(message.get("content"), len(prompt))
    return "".join(parts) if all(isinstance(part, str) for part in parts) else None


def with_parsed_arguments(turn: Turn, number: int) -> Turn:
    """Return the turn with the arguments of its tool calls parsed into dicts.

    OpenAI's format has them as one JSON string, but some templates write the arguments one by one.
    """

    def parsed(call: Any) -> dict[str, Any]:
        try:
            call = _fields(call)
            function = _fields(call.get("function", call))
            given = function.get("arguments") or {}
            arguments = json.loads(given) if isinstance(given, str) else given
            return call | {"function": function | {"arguments": {**(arguments or {})}}}
        except (ValueError, TypeError, RecursionError):
            raise QvlError(f"a tool call in message {number} has no JSON object as its arguments; give one") from None

    calls = turn.extras.get("tool_calls")
    if not isinstance(calls, list | tuple):
        return turn
    return turn._replace(extras=turn.extras | {"tool_calls": [*map(parsed, calls)]})


def _fields(given: Any) -> dict[str, Any]:
    return dict(given if isinstance(given, Mapping) else vars(given))


def _role(message: Any, number: int) -> str:
    """Return a message's validated role. OpenAI's "developer" becomes "system"."""
    role = message.get("role") if isinstance(message, Mapping) else None
    if role not in ("system", "developer", "user", "assistant", "tool"):
        raise QvlError(f'message {number} needs a "role" of system, user, assistant or tool')
    return "system" if role == "developer" else str(role)


def _parts(content: Any, number: int) -> list[Any]:
    """Return a message's content as a list of strings and `Attachment`s."""
    if content is None or isinstance(content, str):
        return [content or ""]
    if not isinstance(content, list | tuple):
        raise QvlError(
            f"the content of message {number} is a {type(content).__name__}; give a string or a list of parts"
        )
    parts: list[Any] = []
    for part in content:
        attachment = _attachment(part, f"message {number}") if isinstance(part, Mapping) else None
        match part:
            case {"type": "text", "text": str(text)}:
                parts.append(text)
            case _ if attachment:
                parts.append(attachment)
            case _:
                raise QvlError(
                    f'message {number} has the part {str(part)[:60]}; give parts of type "text", "image_url", "file", '
                    '"video_url" or "input_audio", each with its content'
                )
    return parts


def _split_at_markers(part: Any, markers: Sequence[str]) -> list[Any]:
    """Split a text part at its media markers, with a slot in place of each."""
    if not isinstance(part, str):
        return [part]
    for marker in markers:
        part = part.replace(marker, MEDIA_MARKER)
    return [each for text in part.split(MEDIA_MARKER) for each in (_SLOT, text)][1:]


def text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}
