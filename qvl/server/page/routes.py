"""The routes of the chat page. Those under /page are no part of the server's public interface."""

import base64
import io
from collections.abc import Callable
from importlib import resources

from fastapi import Response
from PIL import Image

from qvl.media.pictures import Picture
from qvl.media.sources import Attachment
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
    f"/{name}.js": (f"{name}.js", "javascript") for name in ("answer", "chat", "server", "store", "view")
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
        """Check that the model can read a file, and describe it. The preview is of the first of the chosen pages."""
        engine = self._preparer.engine
        attachment = Attachment(Link(url_in(body, "url"), body.text("name")), pages=body.take("pages"))
        media = self._preparer.loader(ticket).open(attachment)
        first = media[0]
        engine.check_medium(first.kind, first.name)
        about: Json = {"kind": first.kind, "count": len(media)}
        return Ready(about | ({"size": first.size, "preview": _preview(first)} if isinstance(first, Picture) else {}))
