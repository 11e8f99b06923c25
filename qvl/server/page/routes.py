"""The routes of the chat page. Those under /page are no part of the server's public interface."""

import base64
import io
from collections.abc import Callable
from importlib import resources

from fastapi import Response
from PIL import Image

from qvl.errors import QvlError
from qvl.media.data_urls import content_of
from qvl.media.formats import format_of
from qvl.media.pictures import DecodeOptions, Document, Picture
from qvl.media.sources import Attachment, open_file
from qvl.server.dialects.fields import Body, Json
from qvl.server.dialects.reply import Ready, Reply
from qvl.server.dialects.turns import url_in
from qvl.server.media import Link
from qvl.server.page.markdown import html_of
from qvl.server.preparing import Preparer
from qvl.server.queue import Ticket

PREVIEW_PIXELS = 1024  # along its longer side; an answer's boxes are drawn on it

# Each URL path's file and `text/` subtype.
FILES = {"/": ("index.html", "html"), "/chat.css": ("chat.css", "css")} | {
    f"/{name}.js": (f"{name}.js", "javascript")
    for name in ("answer", "chat", "elements", "server", "store", "tiles", "view")
}
# With these headers, even text that was wrongly rendered as HTML could run no script and reach no other site.
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",
    "Cache-Control": "no-cache",
}


def static_file(path: str) -> Response:
    name, kind = FILES[path]
    content = resources.files("qvl.server.page").joinpath(name).read_bytes()
    return Response(content, headers=_HEADERS, media_type=f"text/{kind}")


def _preview(picture: Picture) -> str:
    """Return a data URL of the picture as the model sees it. Browsers cannot show a PDF, a TIFF or a HEIC as one."""
    scale = min(1, PREVIEW_PIXELS / max(picture.size))
    width, height = (max(1, round(side * scale)) for side in picture.size)
    picture.resized(Image.Resampling.BICUBIC, (width, height)).save(file := io.BytesIO(), "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def _count_pages(url: str, name: str) -> int:
    """Return the number of pages of a PDF or a TIFF in a data URL, without opening any. Any other file has one."""
    data = content_of(url, name) if url.startswith("data:") else None
    if not isinstance(data, bytes) or format_of(data) not in ("pdf", "tiff"):
        return 1
    opened = open_file(Attachment(data), name, DecodeOptions(kept_pixels=0, isolated=True))
    return opened.count if isinstance(opened, Document) else 1


class PageRoutes:
    """What the page needs beside `/v1/chat/completions`."""

    def __init__(self, preparer: Preparer) -> None:
        self._preparer = preparer
        self.about = {
            "model": preparer.name,
            "max_body": preparer.policy.body_bytes,
            "sees": bool(preparer.engine.info.vision),
        }

    def by_path(self) -> dict[str, Callable[[Body, Ticket], Reply]]:
        return {"/page/markdown": self.markdown, "/page/file": self.file}

    def markdown(self, body: Body, ticket: Ticket) -> Reply:
        return Ready({"html": html_of(body.text("text"))})

    def file(self, body: Body, ticket: Ticket) -> Reply:
        """Check that the model can read a file, and describe it. A document with a damaged page has a `fault`."""
        url, name, pages = url_in(body, "url"), body.text("name"), body.take("pages")
        try:
            return Ready(self._described(Attachment(Link(url, name), pages=pages), ticket))
        except QvlError as error:
            if pages is not None or (count := _count_pages(url, name)) < 2:
                raise
            self._preparer.engine.check_medium("image", name)
            return Ready({"kind": "image", "count": count, "fault": str(error)})

    def _described(self, attachment: Attachment, ticket: Ticket) -> Json:
        """The preview is of the first of the chosen pages."""
        media = self._preparer.loader(ticket).open(attachment)
        first = media[0]
        self._preparer.engine.check_medium(first.kind, first.name)
        about: Json = {"kind": first.kind, "count": len(media)}
        return about | ({"size": first.size, "preview": _preview(first)} if isinstance(first, Picture) else {})
