"""Decodes `data:` URLs, in the spellings that clients really send."""

import binascii
import re
from urllib.parse import unquote, unquote_to_bytes

from qvl.errors import QvlError
from qvl.media.formats import format_of

_FRAMES = re.compile(r"data:video/(jpe?g|png);base64,", re.IGNORECASE)  # vLLM's form of a video: pictures, with commas


def _from_base64(source: str, name: str, start: int = 0) -> bytes:
    """Decode base64 in either alphabet, with or without padding, line breaks and percent-encoding."""
    text = unquote(source[start:]).replace("-", "+").replace("_", "/")  # plain base64 is copied only by the slice
    text += "=="
    try:
        return binascii.a2b_base64(text)
    except ValueError as error:
        raise QvlError(f"{name} is not a valid base64 data URL ({error}); encode it again") from None


def is_data_url(text: str) -> bool:
    """Return whether a string that could be any text is a `data:` URL in base64."""
    return bool(re.match(r"(?i)data:[\w/.+;=-]{0,200};base64,", text))


def is_bare_base64(source: object) -> bool:
    """Return whether a source is a picture or document as base64 with no `data:` before it, and so not a path."""
    if not isinstance(source, str) or not (start := re.match(r"(?a)(?:[\w+/-]{4}){8,400}", source)):
        return False
    return format_of(_from_base64(start[0], "")) is not None


def as_url(source: str) -> str:
    """Return a URL as it is, and bare base64 as a `data:` URL."""
    return source if ":" in source[:8] else f"data:;base64,{source}"


def content_of(url: str, name: str) -> bytes | list[bytes]:
    """Return the file in a `data:` URL, or the files of a video's frames."""
    if frames := _FRAMES.match(url):
        return [_from_base64(each, name) for each in url[frames.end() :].split(",") if each.strip()]
    if mark := re.search(";base64,", url, re.IGNORECASE):
        return _from_base64(url, name, mark.end())
    return unquote_to_bytes(url.partition(",")[2].encode(errors="replace"))
