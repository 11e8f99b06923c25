"""Turns what callers give to `embed` and `rerank` into the parts of a turn."""

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from qvl.errors import QvlError
from qvl.files.plain import exists
from qvl.inputs.conversation import Part
from qvl.inputs.lists import as_list
from qvl.media.data_urls import is_data_url
from qvl.media.sources import Attachment, MediaSource

Item: TypeAlias = MediaSource | Mapping[str, Any]  # a string is text, unless it is a `data:` URL

_KEYS = ("text", "image", "video", "pages")
_FILE_NAME = re.compile(r"(?i)\.(png|jpe?g|pdf|tiff?|webp|gif|bmp|heic|mp4)$")


def parts_of(item: Item) -> list[Part]:
    """Return the parts of a text, a picture, or a mapping in which each of the `_KEYS` has one value or a list."""
    if item is None:
        raise QvlError("an item is None; give a string or a picture")
    if isinstance(item, str) and _FILE_NAME.search(item) and exists(item):
        raise QvlError(f'{item[:200]} is a picture, and a string is taken as text; give a Path, or {{"image": ...}}')
    if not isinstance(item, Mapping):
        item = {"text" if isinstance(item, str) and not is_data_url(item) else "image": item}
    if unknown := item.keys() - _KEYS:
        raise QvlError(f"an item has the key {min(map(str, unknown))!r}; choose from {', '.join(_KEYS)}")
    listed = {kind: as_list(item.get(kind)) for kind in _KEYS[:3]}
    if not all(isinstance(each, str) for each in listed["text"]):
        raise QvlError("an item's text must be a string, or a list of strings")
    if any(each is None for each in listed["image"] + listed["video"]):
        raise QvlError("an item's pictures or videos include None; give paths or bytes")
    videos = [Attachment(each, "video") for each in listed["video"]]
    return [*videos, *(Attachment(each, pages=item.get("pages")) for each in listed["image"]), *listed["text"]]
