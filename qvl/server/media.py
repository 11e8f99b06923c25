"""Loading the pictures, documents, video and audio in a request.

Only data URLs are accepted, unless the policy allows a host or a folder.
"""

import contextlib
import functools
import http.client
import os
import re
import threading
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qvl.engine.engine import Engine
from qvl.engine.memory import IMAGE_DECODE_BYTES_PER_PIXEL
from qvl.errors import printable
from qvl.inputs.conversation import Turn
from qvl.media.data_urls import content_of
from qvl.media.formats import format_of
from qvl.media.pages import Pages
from qvl.media.pictures import DecodeOptions
from qvl.media.sizes import Size
from qvl.media.sources import Attachment, Opened, open_media
from qvl.models.vision.qwen_video import DEFAULT_VIDEO_TOKENS
from qvl.options.budget import TokenBudget
from qvl.server.errors import ApiError
from qvl.server.fetching import fetching
from qvl.server.policy import Policy
from qvl.server.queue import Ticket

LOW_DETAIL_PIXELS = 512 * 512  # OpenAI's meaning of "low"

# At most two pictures are decoded at once in this process, because a large one takes hundreds of MB meanwhile.
_decoding = threading.Semaphore(2)


class Link(NamedTuple):
    """The source of an attachment as a client gives it. Only `MediaLoader` can open one, so it never names a path."""

    url: str
    filename: str = ""  # for messages
    min_pixels: Sequence[int] = ()  # the first counts
    max_pixels: Sequence[int] = ()  # the lowest counts
    is_low_detail: bool = False


class MediaOptions(NamedTuple):
    """What holds for all the media of a request, unless one has its own."""

    min_tokens: int | None = None
    max_tokens: int | None = None
    video_tokens: int | None = None
    min_pixels: int | None = None
    max_pixels: int | None = None
    pages: Pages = None
    rates: Sequence[float | None] = (None,)  # frames per second: one for all, or one for each video
    default: TokenBudget | None = None  # in place of the model's


class MediaLoader:
    """Loads the media of one request within the policy's limits, and numbers them for error messages."""

    def __init__(self, policy: Policy, engine: Engine, ticket: Ticket, options: MediaOptions) -> None:
        self._policy = policy
        self._engine = engine
        self._ticket = ticket
        self._options = options
        self._count = 0

    def opened(self, turns: Sequence[Turn]) -> list[Turn]:
        """Return the turns with each link opened, and given its token budget."""
        attachments = [each for turn in turns for each in turn.attachments]
        self._check_count(len(attachments))
        rates = [*self._options.rates]
        if len(rates) not in (1, videos := sum(each.kind == "video" for each in attachments)):
            message = f"mm_processor_kwargs.fps has {len(rates)} rates for {videos} videos; give one, or one for each"
            raise ApiError(message, param="mm_processor_kwargs.fps")
        is_common = len(rates) == 1
        count = 0  # each page of a document is a medium

        def opened(part: Attachment) -> Attachment:
            nonlocal count
            budget = self._budget(part.source)
            fps = rates[0] if is_common else rates.pop(0) if part.kind == "video" else None
            pages = self._options.pages if part.pages is None else part.pages
            media = self.open(part._replace(pages=pages, fps=part.fps or fps))
            self._check_count(count := count + len(media))
            return Attachment(media, "video" if media[0].kind == "video" else part.kind, budget=budget)

        return [turn.with_attachments(opened) for turn in turns]

    def _check_count(self, count: int) -> None:
        if count > self._policy.max_images:
            raise ApiError(
                f"the messages have {count} pictures or pages, above this server's {self._policy.max_images}; start a "
                'new chat, choose "pages", or raise --max-images',
                code="too_many_pictures",
                param="messages",
            )

    def _budget(self, link: Link) -> TokenBudget:
        """Return a link's token budget. The lowest of the maximums applies, including the server's own."""
        options = self._options
        default = options.default or self._engine.info.budget
        if not (vision := self._engine.info.vision):
            raise ApiError("this server cannot see pictures; start it with the model's --mmproj", param="messages")
        area = vision.pixels_per_token
        most_pixels = [*link.max_pixels, options.max_pixels, link.is_low_detail * LOW_DETAIL_PIXELS]
        maximums = [*(max(1, each // area) for each in most_pixels if each), *filter(None, [options.max_tokens])]
        minimums = [-(-each // area) for each in (*link.min_pixels, options.min_pixels) if each]
        minimum = minimums[0] if minimums else options.min_tokens
        if options.video_tokens:
            default = default._replace(video=min(options.video_tokens, default.video or DEFAULT_VIDEO_TOKENS))
        if not maximums and not minimum:
            return default
        maximum = min([default.max_tokens or max(vision.max_tokens, default.min_tokens or 0), *maximums])
        return TokenBudget(minimum and min(minimum, maximum), maximum).over(default)

    def open(self, attachment: Attachment) -> Opened:
        """Load and open an attachment whose source is a link to a data, http(s) or file URL."""
        self._count += 1
        url = attachment.source.url
        name = printable(attachment.source.filename[:255]) or f"{attachment.kind or 'picture'} {self._count}"
        scheme = url[:8].partition(":")[0].lower()
        if scheme == "data":
            data = content_of(url, name)
        elif scheme in ("http", "https"):
            data = self._fetch(url, name)
        elif scheme == "file":
            data = self._read(url, name)
        else:
            raise ApiError(f"{name} is not a URL; send it as data:image/png;base64,...")
        if isinstance(data, list):
            attachment = attachment._replace(kind="video")
        in_this_process = isinstance(data, list) or (
            not attachment.kind and format_of(data) in ("picture", "tiff", None)
        )
        # Decoders in worker processes skip the semaphore, so that one that hangs cannot hold up a PNG.
        with _decoding if in_this_process else contextlib.nullcontext():
            self._ticket.check()
            decode_options = DecodeOptions(check=functools.partial(self._check_size, name), kept_pixels=0)
            return open_media(attachment._replace(source=data), name, decode_options=decode_options)

    def _check_size(self, name: str, size: Size, decoded_pixels: int) -> None:
        """Reject a picture with too many pixels, and otherwise make room in memory for decoding it."""
        if size[0] * size[1] > self._policy.max_pixels:
            raise ApiError(
                f"{name} is {size[0]}x{size[1]}, above this server's {self._policy.max_pixels:,} pixels; scale it "
                "down, or raise --max-pixels"
            )
        if not self._engine.make_room(IMAGE_DECODE_BYTES_PER_PIXEL * decoded_pixels):
            raise MemoryError

    def _receive(self, source: Any, name: str) -> bytes:
        """Read a binary stream to its end. Its bytes count towards the request's `--max-body`."""
        data = bytearray()
        while chunk := source.read1(1 << 20):
            if self._ticket.bytes + len(chunk) > self._policy.body_bytes:
                limit = self._policy.max_body
                raise ApiError(f"with {name} the request is above {limit} MiB; scale it down, or raise --max-body", 413)
            self._ticket.take(size=len(chunk))
            data += chunk
        return bytes(data)

    def _fetch(self, url: str, name: str) -> bytes:
        try:
            with fetching(url, self._policy.fetch_hosts, lambda: self._ticket.valid) as response:
                return self._receive(response, name)
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise ApiError(f"cannot fetch {name} ({error}); check its URL") from None

    def _read(self, url: str, name: str) -> bytes:
        """Read a file URL, whose path is absolute or relative to `--media-path`.

        A file outside that folder gets the same error as a missing one, so clients cannot probe for files.
        """
        if not (folder := self._policy.media_path):
            raise ApiError("this server reads no local files; send a data URL, or start it with --media-path FOLDER")
        try:
            requested = urllib.request.url2pathname(re.sub(r"(?i)^file:(//(localhost(?=/))?)?", "", url))
            path = Path(os.path.realpath(folder / requested))
            if path.is_relative_to(folder) and path.is_file():
                with path.open("rb") as file:
                    return self._receive(file, name)
        except (OSError, ValueError):
            pass
        raise ApiError(f"{name} is not a file that can be read in this server's --media-path; check its URL")
