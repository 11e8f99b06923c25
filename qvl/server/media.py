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
from pathlib import Path
from typing import Any

from qvl.engine.engine import Engine
from qvl.engine.memory import IMAGE_DECODE_BYTES_PER_PIXEL
from qvl.errors import printable
from qvl.media.data_urls import content_of
from qvl.media.formats import format_of
from qvl.media.pictures import DecodeOptions
from qvl.media.sizes import Size
from qvl.media.sources import Attachment, Opened, open_media
from qvl.server.errors import ApiError
from qvl.server.fetching import fetching
from qvl.server.policy import Policy
from qvl.server.queue import Ticket

# At most two pictures are decoded at once in this process, because a large one takes hundreds of MB meanwhile.
_decoding = threading.Semaphore(2)


class MediaLoader:
    """Loads the media of one request within the policy's limits, and numbers them for error messages."""

    def __init__(self, policy: Policy, engine: Engine, ticket: Ticket) -> None:
        self._policy = policy
        self._engine = engine
        self._ticket = ticket
        self._count = 0

    def open(self, attachment: Attachment, filename: str = "") -> Opened:
        """Load and open an attachment whose source is a data, http(s) or file URL. Messages use any `filename`."""
        self._count += 1
        url = attachment.source
        name = printable(filename[:255]) or f"{attachment.kind or 'picture'} {self._count}"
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
            self._ticket.take()  # takes nothing, but fails if the client has disconnected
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
