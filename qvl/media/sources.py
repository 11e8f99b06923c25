"""From whatever a caller has, a path, bytes, an image or an array, to checked pictures, video and sound."""

import base64
import binascii
import io
import logging
import os
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from urllib.request import url2pathname

import numpy as np
from PIL import Image

from qvl.errors import QvlError
from qvl.files.plain import user_path
from qvl.media.decoders import in_worker
from qvl.media.formats import HEAD_BYTES, format_of
from qvl.media.pages import Pages, chosen_pages, page_ranges
from qvl.media.pdf import open_pdf
from qvl.media.pictures import DecodeOptions, Document, Picture, decoding, open_tiff, picture_in, picture_of
from qvl.media.recordings import Recording, has_video
from qvl.media.sound import Sound, open_sound, sound_of
from qvl.media.video import Video, open_video, video_of

log = logging.getLogger("qvl")

MAX_FILE_BYTES = 1 << 30
DEFAULT_DECODE_OPTIONS = DecodeOptions()

Medium: TypeAlias = Picture | Video | Sound


class Opened(list[Medium]):
    """What one source holds: a medium, or a document's pages. It may stand in for that source."""


class Attachment(NamedTuple):
    """A source, with what its caller says of it."""

    source: Any
    kind: str | None = None  # "video" or "audio"; else its content tells
    pages: Pages = None
    fps: float | None = None


MediaSource: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | Medium | Opened | Attachment


def open_media(
    source: MediaSource, name: str = "the picture", pages: Pages = None, decode_options: DecodeOptions | None = None
) -> Opened:
    """`name` stands in messages if the source has none of its own."""
    given = source if isinstance(source, Attachment) else Attachment(source)
    if isinstance(given.source, Opened):
        return given.source
    ranges = page_ranges(pages := pages if given.pages is None else given.pages)
    opened = open_file(given, name, decode_options or DEFAULT_DECODE_OPTIONS)
    if not isinstance(opened, Document):
        return Opened([opened])
    chosen = chosen_pages(pages, opened.count, opened.name)
    if beyond := [each.start for each in ranges if each.start > opened.count]:
        log.warning("%s ends at page %d, so page %d is left out", opened.name, opened.count, beyond[0])
    return Opened(map(opened.page, chosen))


def open_picture(source: MediaSource, name: str = "the picture", pages: Pages = None) -> Picture:
    """Where only one will do."""
    first, *others = open_media(source, name, pages)
    if others or not isinstance(first, Picture):
        raise QvlError(f"{first.name} is not a single picture; give one, or one page")
    return first


def open_file(given: Attachment, name: str, decode_options: DecodeOptions) -> Medium | Document:
    source = given.source
    if isinstance(source, Medium):
        return source
    if given.kind == "video" and isinstance(source, list | tuple | np.ndarray) and np.iterable(source):
        frames = [open_picture(each, f"frame {number} of {name}") for number, each in enumerate(source, 1)]
        return video_of(frames, name, given.fps)
    if given.kind == "audio" and isinstance(source, np.ndarray):
        return sound_of(source, name)
    if isinstance(source, np.ndarray | Image.Image) and not given.kind:
        return picture_of(source, name)

    content, name = _content(source, name)
    with decoding(name):
        if isinstance(content, Path):
            content = _read_unless_recording(content, name, bool(given.kind))
        found = "recording" if given.kind or isinstance(content, Path) else format_of(content)
        if found == "recording":
            recording = Recording.of(content, name)
            is_video = given.kind == "video" if given.kind else in_worker(has_video, name, recording)
            return open_video(recording, name, given.fps) if is_video else open_sound(recording, name)
    assert isinstance(content, bytes)
    if found == "pdf":
        return open_pdf(content, name)
    return open_tiff(content, name, decode_options) if found == "tiff" else picture_in(content, name, decode_options)


def _content(source: Any, name: str) -> tuple[Path | bytes, str]:
    """With what to call it."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source), name
    if not isinstance(source, str | os.PathLike):
        raise QvlError(
            f"{name} is a {type(source).__name__}; give a path, bytes, or a picture as a PIL image or an array"
        )
    if isinstance(source, str):
        if source.startswith(("http://", "https://")):
            raise QvlError(f"{source} is a URL, and qvl fetches none; download the file and give its path")
        if source.startswith("data:"):
            return bytes_of_data_url(source, name), name
        if source.startswith("file://"):
            source = url2pathname(source.removeprefix("file://"))
    return user_path(source), os.fspath(source)


def _read_unless_recording(path: Path, name: str, is_recording: bool) -> Path | bytes:
    data = io.BytesIO()
    with path.open("rb") as file:
        data.write(file.read(HEAD_BYTES))
        if path.is_file() and (is_recording or format_of(data.getvalue()) == "recording"):
            return path
        if path.stat().st_size <= MAX_FILE_BYTES:
            while data.tell() <= MAX_FILE_BYTES and data.write(file.read(1 << 20)):  # a pipe tells no size
                pass
    if max(path.stat().st_size, data.tell()) > MAX_FILE_BYTES:
        raise QvlError(f"{name} is not a picture, or is above the limit of 1 GiB; check the file")
    return data.getvalue()


def bytes_of_data_url(url: str, name: str) -> bytes:
    try:
        return base64.b64decode(url.partition(";base64,")[2])
    except (binascii.Error, ValueError) as error:
        raise QvlError(f"{name} is not a valid base64 data URL ({error}); encode it again") from None
