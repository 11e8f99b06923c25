"""Opens what a caller passes (a path, bytes, a file, a PIL image or an array) as checked pictures, video or sound."""

import contextlib
import io
import os
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias
from urllib.request import url2pathname

import numpy as np
from PIL import Image

from qvl.errors import QvlError
from qvl.files.plain import user_path
from qvl.media.data_urls import content_of
from qvl.media.decoders import in_worker
from qvl.media.formats import HEAD_BYTES, format_of
from qvl.media.pages import Pages, chosen_pages, page_ranges
from qvl.media.pdf import open_pdf
from qvl.media.pictures import DecodeOptions, Document, Picture, decode_picture, decoding, open_tiff, picture_of
from qvl.media.recordings import Recording, has_video
from qvl.media.sound import Sound, open_sound, sound_of
from qvl.media.video import Video, open_video, video_of
from qvl.options.budget import TokenBudget
from qvl.system.notices import logged

MAX_FILE_BYTES = 1 << 30  # the limit for files that are loaded into memory
DEFAULT_DECODE_OPTIONS = DecodeOptions()

Medium: TypeAlias = Picture | Video | Sound


class Opened(list[Medium]):
    """The media opened from one source: a single medium, or a document's pages. It can be passed as a source again."""


class Attachment(NamedTuple):
    """A media source together with the caller's options for it."""

    source: Any
    kind: str | None = None  # "video" or "audio"; None detects it from the content
    pages: Pages = None
    fps: float | None = None  # the frames per second at which to sample a video
    budget: TokenBudget | None = None  # None is the model's


MediaSource: TypeAlias = (
    str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | np.ndarray | Medium | Opened | Attachment
)


def open_media(
    source: MediaSource, name: str = "the picture", pages: Pages = None, decode_options: DecodeOptions | None = None
) -> Opened:
    """Open a source as one medium, or as the selected pages of a document.

    Messages use `name` if the source has no name of its own. An attachment's own pages override `pages`.
    """
    attachment = source if isinstance(source, Attachment) else Attachment(source)
    if isinstance(attachment.source, Opened):
        return attachment.source
    pages = pages if attachment.pages is None else attachment.pages
    ranges = page_ranges(pages)
    opened = open_file(attachment, name, decode_options or DEFAULT_DECODE_OPTIONS)
    if not isinstance(opened, Document):
        return Opened([opened])
    first, *others = map(opened.page, chosen_pages(pages, opened.count, opened.name))
    if beyond := [each.start for each in ranges if each.start > opened.count]:
        left_out = logged(f"{opened.name} ends at page {opened.count}, so page {beyond[0]} is left out")
        own = first.warnings
        first = replace(first, warnings=lambda: [*left_out, *own()])
    return Opened([first, *others])


def open_picture(
    source: MediaSource, name: str = "the picture", pages: Pages = None, decode_options: DecodeOptions | None = None
) -> Picture:
    """Open a source that must be exactly one picture or one page."""
    first, *others = open_media(source, name, pages, decode_options)
    if others or not isinstance(first, Picture):
        raise QvlError(f"{first.name} is not a single picture; give one, or one page")
    return first


def open_file(attachment: Attachment, name: str, decode_options: DecodeOptions) -> Medium | Document:
    """Open a source with the decoder that its kind or content calls for. A PDF or TIFF gives a whole `Document`."""
    source = attachment.source
    if isinstance(source, Medium):
        return source
    is_video = attachment.kind == "video"
    if isinstance(source, str) and source[:5].lower() == "data:":
        source = content_of(source, name)
        is_video |= isinstance(source, list)
    if is_video and isinstance(source, list | tuple | np.ndarray) and np.iterable(source):
        frames = [
            open_picture(frame, f"frame {number} of {name}", decode_options=decode_options)
            for number, frame in enumerate(source, 1)
        ]
        return video_of(frames, name, attachment.fps)
    if attachment.kind == "audio" and isinstance(source, np.ndarray):
        return sound_of(source, name)
    if isinstance(source, np.ndarray | Image.Image) and not attachment.kind:
        return picture_of(source, name)

    content, name = _content(source, name)
    with decoding(name):
        if isinstance(content, Path):
            content = _read_unless_recording(content, name, bool(attachment.kind))
        file_format = "recording" if attachment.kind or isinstance(content, Path) else format_of(content)
        if file_format == "recording":
            recording = Recording.of(content, name)
            is_video = is_video if attachment.kind else in_worker(has_video, name, recording)
            return open_video(recording, name, attachment.fps) if is_video else open_sound(recording, name)
    assert isinstance(content, bytes)
    if file_format == "pdf":
        return open_pdf(content, name)
    return (
        open_tiff(content, name, decode_options)
        if file_format == "tiff"
        else decode_picture(content, name, decode_options)
    )


def _content(source: Any, name: str) -> tuple[Path | bytes, str]:
    """Resolve a source to a path or bytes, and return that with the name to use in messages."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source), name
    if hasattr(source, "read") and not isinstance(source, os.PathLike):
        name = source.name if isinstance(getattr(source, "name", None), str) else name
        return _read_open_file(source, name), name
    if not isinstance(source, str | os.PathLike):
        raise QvlError(
            f"{name} is a {type(source).__name__}; give a path, bytes, or a picture as a PIL image or an array"
        )
    if isinstance(source, str):
        if source.startswith(("http://", "https://")):
            raise QvlError(f"{source} is a URL, and qvl fetches none; download the file and give its path")
        if source.startswith("file://"):
            source = url2pathname(source.removeprefix("file://"))
    return user_path(source), os.fspath(source)


def _read_open_file(file: IO[bytes], name: str) -> bytes:
    """Return all of an open file. As in Pillow it is read from its start, so one that was just written will do."""
    if isinstance(file, io.TextIOBase):
        raise QvlError(f"{name} is open as text; open it with the mode 'rb'")
    data = io.BytesIO()
    try:
        with contextlib.suppress(AttributeError, io.UnsupportedOperation):  # a pipe, or an HTTP response
            file.seek(0)
        while data.tell() <= MAX_FILE_BYTES and data.write(file.read(1 << 20)):
            pass
    except (OSError, ValueError, TypeError) as error:
        raise QvlError(f"{name} cannot be read ({error}); keep it open, with the mode 'rb'") from None
    if data.tell() > MAX_FILE_BYTES:
        raise QvlError(f"{name} is above the limit of 1 GiB for an open file; give its path")
    return data.getvalue()


def _read_unless_recording(path: Path, name: str, is_recording: bool) -> Path | bytes:
    """Return a file's bytes, or just its path if it is a regular file of video or sound, which stays on disk."""
    data = io.BytesIO()
    with path.open("rb") as file:
        data.write(file.read(HEAD_BYTES))
        if path.is_file() and (is_recording or format_of(data.getvalue()) == "recording"):
            return path
        if path.stat().st_size <= MAX_FILE_BYTES:
            while data.tell() <= MAX_FILE_BYTES and data.write(file.read(1 << 20)):  # a pipe reports no size
                pass
    if max(path.stat().st_size, data.tell()) > MAX_FILE_BYTES:
        raise QvlError(f"{name} is not a picture, or is above the limit of 1 GiB; check the file")
    return data.getvalue()
