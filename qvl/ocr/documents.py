"""Builds a document from its rows, and renders it as Markdown, JSON, figures and a searchable PDF."""

import json
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from urllib.parse import quote

from PIL import Image

from qvl.batch.answering import media_opener
from qvl.batch.items import Input, Item, head_of
from qvl.batch.results import Row
from qvl.errors import printable
from qvl.files.plain import replacing
from qvl.media.decoders import in_worker
from qvl.media.formats import format_of
from qvl.media.pictures import Picture, decoding, stated_dpi
from qvl.media.sources import open_picture
from qvl.ocr.blocks import Block, Box, escaped
from qvl.ocr.ink import Ink
from qvl.ocr.pages import Document, Page, Status, in_page_coordinates, markdown_of, with_running_text_marked
from qvl.ocr.placement import placed_lines
from qvl.ocr.readers import READERS
from qvl.ocr.reading import drawn
from qvl.ocr.searchable import Layer, pdf_of_scans, scan_of, searchable_pdf

log = logging.getLogger("qvl")

FORMATS = ("md", "json", "pdf")
JSON_FORMAT = 1
FIGURE_SIDE = 2400  # pixels on the longer side of the page from which figures are cropped
# A scan's visible text is a stamp, and no text layer, if it is less than this share of what was read.
STAMP_SHARE = 0.25
_STATUSES: dict[str, Status] = {"stop": "read", "loop": "looped", "length": "cut off"}


def _without_loop(answer: str) -> str:
    """Return an answer that ends in exact repeats with only the first of them."""
    tail = answer[-200:]
    period = len(answer) - len(tail) - answer.rfind(tail, 0, -1)
    end = len(answer)
    while end > period and answer[end - 1] == answer[end - 1 - period]:
        end -= 1
    return answer[:end] if len(answer) - end >= 2 * period else answer


def _page_of(row: Row) -> Page:
    """Return a row as a page, with its boxes in fractions of the upright page."""
    number = row["page"] or 1
    if "error" in row:
        return Page(number, "failed", error=row["error"])
    page = Page(number, "blank", size=tuple(row["size"]), unit=row["unit"], warnings=row.get("warnings", []))
    if row.get("blank"):
        return page
    has_looped = row["finish_reason"] != "stop" and row["attempts"] > 1
    answer = _without_loop(row["text"]) if has_looped else row["text"]
    blocks = READERS[row["run"]["reader"]].parse(answer, tuple(row["pictures"][0]["read_at"]))
    blocks = [each for each in blocks if each.text or each.kind == "figure"]
    if has_looped:
        blocks = [*{(each.kind, each.text or each.box): each for each in blocks}.values()]
    return replace(page, status=_STATUSES[row["finish_reason"]], blocks=blocks, rotation=row["rotation"])


def _cropped(pixels: Image.Image, box: Box) -> Image.Image:
    left, top, right, bottom = (int(fraction * side) for fraction, side in zip(box, pixels.size * 2, strict=True))
    return pixels.crop((left, top, max(right, left + 1), max(bottom, top + 1)))


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text).casefold()


class DocumentWriter:
    """A document on its way to the output folder. Its boxes are in fractions of the upright pages."""

    def __init__(self, given: Input, rows: Sequence[Row]) -> None:
        self._given = given
        self._fingerprint = rows[0]["input"]
        self._media_of = media_opener()
        read = {page.number: page for page in map(_page_of, rows)}
        numbers = range(1, (rows[0].get("pages") or 1) + 1)
        self._pages = with_running_text_marked([read.get(each) or Page(each, "not read") for each in numbers])

    def _picture(self, page: Page) -> Picture:
        return open_picture(self._media_of(Item(self._given, self._fingerprint, True, page.number))[0])

    def document(self, files: dict[str, Path]) -> Document:
        return Document(self._given.files[0], markdown_of(self._pages), [*map(in_page_coordinates, self._pages)], files)

    def link_figures(self, folder: Path, save: Callable[[Image.Image, Path], None] | None) -> None:
        """Give each located figure a link into `folder`, which lies beside the Markdown, and crop it for `save`."""
        for page in self._pages:
            figures = [(at, each) for at, each in enumerate(page.blocks) if each.kind == "figure" and each.box]
            pixels = drawn(self._picture(page).turned(page.rotation), FIGURE_SIDE) if figures and save else None
            for count, (at, figure) in enumerate(figures, 1):
                path = folder / f"{page.number}-{count}.png"
                if pixels and save and figure.box:
                    save(_cropped(pixels, figure.box), path)
                description = escaped(re.sub(r"[\[\]]", "", figure.text))
                link = quote(f"{folder.name}/{path.name}", errors="surrogateescape")
                page.blocks[at] = replace(figure, markdown=f"![{description}]({link})")

    def write_markdown(self, path: Path) -> None:
        with replacing(path) as temporary:
            temporary.write_text(markdown_of(self._pages), "utf-8", "replace", newline="")

    def write_json(self, path: Path) -> None:
        pages = [asdict(in_page_coordinates(each)) for each in self._pages]
        text = json.dumps(
            {"format": JSON_FORMAT, "source": self._given.files[0], "pages": pages}, ensure_ascii=False, indent=1
        )
        with replacing(path) as temporary:
            temporary.write_text(text + "\n", "utf-8", "backslashreplace", newline="")

    def _unsearchable_blocks(self, page: Page, picture: Picture) -> list[Block]:
        """Return the blocks that a page's own text lacks: none if it has any, other than a stamp on a scan."""
        blocks = [each for each in page.blocks if each.kind != "figure"]
        if own := _letters(picture.text()):
            is_little = len(own) < STAMP_SHARE * sum(len(_letters(each.text)) for each in blocks)
            if not (is_little and picture.scan_size() and not picture.has_hidden_text()):
                return []
        return [each for each in blocks if not own or _letters(each.text) not in own]

    def write_pdf(self, path: Path) -> None:
        layers = {}
        unplaced = 0
        for page in self._pages:
            if page.blocks and (blocks := self._unsearchable_blocks(page, picture := self._picture(page))):
                ink = Ink(drawn(picture.turned(page.rotation)))
                layers[page.number] = Layer([*placed_lines(blocks, ink)], ink.size, page.rotation)
                unplaced += any(not each.box for each in blocks)
        name = self._given.files[0]
        self._picture(next(each for each in self._pages if each.size))  # this fails if the file has changed
        data = Path(name).read_bytes()
        if format_of(head_of(name)) != "pdf":
            dpi = in_worker(stated_dpi, name, data)
            with decoding(name):
                data = pdf_of_scans((scan_of(self._picture(each).pixels(), data, dpi) for each in self._pages), layers)
        elif layers:
            data = in_worker(searchable_pdf, name, data, layers, more_seconds=len(self._pages) + len(data) / 1e6)
        with replacing(path) as temporary:
            temporary.write_bytes(data)
        if unplaced:
            log.warning(
                "note: the model gave no boxes for text on %d of the pages of %s, so it is placed by page: a search "
                "finds the page, but not the spot",
                unplaced,
                printable(str(path)),
            )
