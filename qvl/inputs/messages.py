"""Reads the forms in which the library's callers give a prompt and its media, as turns."""

import itertools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from qvl.errors import QvlError
from qvl.inputs.conversation import ROLES, Call, Part, Turn, joined
from qvl.media.data_urls import is_bare_base64
from qvl.media.pages import Pages
from qvl.media.sound import RATE
from qvl.media.sources import Attachment, MediaSource, open_media
from qvl.options.budget import TokenBudget
from qvl.options.checks import checked_number
from qvl.text.template import text_part

log = logging.getLogger("qvl")

MEDIA_MARKER = "<__media__>"
# Options of a part that qvl refuses. The sizing keys are those of Qwen's own helper package.
_SIZING_KEYS = {"min_pixels", "max_pixels", "resized_width", "resized_height"}
_CUTTING_KEYS = {"video_start", "video_end", "nframes", "num_frames", "min_frames", "max_frames", "total_pixels"}
# The kind of medium for each type of part. None means that it is detected from the content.
_PART_KINDS = {
    **dict.fromkeys(("image", "image_url", "file")),
    **dict.fromkeys(("video", "video_url"), "video"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
}
PromptSource: TypeAlias = str | Sequence[Mapping[str, Any] | Turn]
# An entry of `images`, given beside the messages: a source, or a content part as in a message.
MediaInput: TypeAlias = MediaSource | Mapping[str, Any]

_SLOT = Attachment(None)  # an attachment without a source marks the place for the next entry of `images`


def read_turns(
    prompt: PromptSource,
    images: Sequence[MediaInput] = (),
    markers: Sequence[str] = (),
    pages: Pages = None,
    budget: TokenBudget | None = None,
) -> list[Turn]:
    """Validate a prompt, open its media, and return its messages as turns.

    `images` go where the text has `<__media__>` or one of `markers`, or else in front of the last user message.
    `pages` and `budget` hold for each medium that has none of its own.
    """
    messages = [Turn("user", [prompt])] if isinstance(prompt, str) else prompt
    if not isinstance(messages, list | tuple) or not messages:
        raise QvlError("the prompt must be a string, or a list of at least one message with a role and content")
    turns = [each if isinstance(each, Turn) else _turn(each, number) for number, each in enumerate(messages, 1)]
    if not images and any(isinstance(part, str) and MEDIA_MARKER in part for part in turns[-1].parts):
        log.warning("the prompt has %s and no picture was given, so it is read as text", MEDIA_MARKER)
    unplaced = iter(images)
    numbers = itertools.count(1)

    def opened(part: Attachment) -> Attachment:
        number = next(numbers)
        if part.source is None:
            part = _filled(part, next(unplaced), number)
        elif isinstance(part.source, Mapping | Attachment):
            part = _filled(part, part.source, number)
        media = open_media(part, f"{part.kind or 'picture'} {number}", pages)
        return part._replace(source=media, budget=part.budget or budget)

    return [turn.with_attachments(opened) for turn in with_slots(turns, len(images), markers)]


def with_slots(turns: Sequence[Turn], count: int, markers: Sequence[str] = ()) -> list[Turn]:
    """Return the turns with a place for each of `count` media: an attachment that has no source."""
    turns = [_split_at_markers(turn, markers) if count else turn for turn in turns]
    slots = sum(part.source is None for turn in turns for part in turn.attachments)
    if count and not slots:
        last_user = max((at for at, turn in enumerate(turns) if turn.role == "user"), default=None)
        if last_user is None:
            raise QvlError("pictures were given, and no message is the user's; add one")
        turns[last_user] = replace(turns[last_user], parts=[*[_SLOT] * count, *turns[last_user].parts])
    elif slots != count:
        raise QvlError(
            f"the prompt has {slots} {MEDIA_MARKER} markers for {count} pictures; give one for each, or none"
        )
    return turns


def _split_at_markers(turn: Turn, markers: Sequence[str]) -> Turn:
    parts: list[Part] = []
    for part in turn.parts:
        if isinstance(part, str):
            for marker in markers:
                part = part.replace(marker, MEDIA_MARKER)
            parts += [each for text in part.split(MEDIA_MARKER) for each in (_SLOT, text)][1:]
        else:
            parts.append(part)
    return replace(turn, parts=parts)


def _filled(slot: Attachment, given: MediaInput, number: int) -> Attachment:
    """Return an entry of `images` in its place. Options that are given with it override those of the place."""
    name = f"{slot.kind or 'picture'} {number}"
    if isinstance(given, Mapping):
        own = _attachment(given, name)
    else:
        own = given if isinstance(given, Attachment) else Attachment(given)
    if own is None or (own.source is None and given is not None):
        raise QvlError(f"{name} is a dict that names no file; give a part as in a message")
    return slot._replace(**{key: value for key, value in own._asdict().items() if value is not None})


def user_message(text: str, images: Sequence[MediaInput], pages: Pages = None) -> dict[str, Any]:
    """Return a user's message that holds its media opened, so that later turns need not read their files again."""
    [turn] = read_turns(text, images, pages=pages)
    content: list[dict[str, Any]] = []
    for part in joined(turn.parts):
        content += (
            [text_part(part)] if isinstance(part, str) else ({"type": "image", "image": each} for each in part.source)
        )
    return {"role": "user", "content": content}


def _turn(message: Any, number: int) -> Turn:
    """Read a message in OpenAI's form. Keys that qvl does not know go to the chat template."""
    fields = dict(message) if isinstance(message, Mapping) else {}
    if not isinstance(role := fields.pop("role", None), str) or role not in ROLES:
        raise QvlError(f'message {number} needs a "role" of system, user, assistant or tool')
    parts = [*_listed_images(fields.pop("images", None), number), *_parts(fields.pop("content", None), number)]
    texts = (fields.pop(key, None) for key in ("reasoning_content", "tool_call_id", "name"))
    reasoning, call_id, name = (None if each is None else str(each) for each in texts)
    try:
        calls = [*map(_call, fields.pop("tool_calls", None) or ())]
    except (KeyError, TypeError):
        raise QvlError(f'the tool_calls of message {number} must be a list, each with a function\'s "name"') from None
    return Turn(ROLES[role], parts, reasoning, calls, call_id, name, fields)


def _call(given: Any) -> Call:
    """Read a tool call, which may be a client's object, with or without its outer `function`."""

    def fields_of(value: Any) -> Mapping[str, Any]:
        return value if isinstance(value, Mapping) else vars(value)

    call = fields_of(given)
    function = fields_of(call.get("function", call))
    return Call.of(str(function["name"]), function.get("arguments"), str(call.get("id") or ""))


def _listed_images(images: Any, number: int) -> list[Attachment]:
    """Return the pictures under a message's `images` key. As in Ollama, a string is a path or bare base64."""
    listed = images if isinstance(images, list | tuple) else [] if images is None else [images]
    if any(each is None for each in listed):
        raise QvlError(f"the images of message {number} include None; give paths, bytes or base64")
    return [Attachment(f"data:;base64,{each}" if is_bare_base64(each) else each) for each in listed]


def _parts(content: Any, number: int) -> list[Part]:
    if content is None or isinstance(content, str):
        return [content or ""]
    if not isinstance(content, list | tuple):
        raise QvlError(
            f"the content of message {number} is a {type(content).__name__}; give a string or a list of parts"
        )
    parts: list[Part] = []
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
