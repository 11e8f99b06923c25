"""The routes of the chat page. Those under /page are no part of the server's public interface."""

import base64
import io
from collections.abc import Callable
from importlib import resources

from fastapi import Response
from PIL import Image

from qvl.media.pictures import Picture
from qvl.media.sources import Attachment
from qvl.server.dialects.openai.parser import RequestParser
from qvl.server.dialects.reply import Json, Ready, Reply
from qvl.server.dialects.translation import refusal
from qvl.server.media import MediaLoader
from qvl.server.page.markdown import html_of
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


def _string(given: Json, key: str) -> str:
    if not isinstance(value := given.get(key), str):
        raise refusal(key, "give a string")
    return value


def _preview(picture: Picture) -> str:
    """Return a data URL of the picture as the model sees it. Browsers cannot show a PDF, a TIFF or a HEIC as one."""
    scale = min(1, PREVIEW_PIXELS / max(picture.size))
    width, height = (max(1, round(side * scale)) for side in picture.size)
    picture.resized(Image.Resampling.BICUBIC, (width, height)).save(file := io.BytesIO(), "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


class PageRoutes:
    """What the page needs beside `/v1/chat/completions`."""

    def __init__(self, parser: RequestParser) -> None:
        self._parser = parser
        self.about = {
            "model": parser.name,
            "max_body": parser.policy.body_bytes,
            "sees": bool(parser.engine.info.vision),
        }

    def by_path(self) -> dict[str, Callable[[Json, Ticket], Reply]]:
        return {"/page/markdown": self.markdown, "/page/file": self.file}

    def markdown(self, given: Json, ticket: Ticket) -> Reply:
        self._parser.check_text(given)
        return Ready({"html": html_of(_string(given, "text"))})

    def file(self, given: Json, ticket: Ticket) -> Reply:
        """Check that the model can read a file, and describe it. The preview is of the first of the chosen pages."""
        engine = self._parser.engine
        attachment = Attachment(_string(given, "url"), pages=given.get("pages"))
        media = MediaLoader(self._parser.policy, engine, ticket).open(attachment, _string(given, "name"))
        first = media[0]
        engine.check_medium(first.kind, first.name)
        about: Json = {"kind": first.kind, "count": len(media)}
        return Ready(about | ({"size": first.size, "preview": _preview(first)} if isinstance(first, Picture) else {}))
