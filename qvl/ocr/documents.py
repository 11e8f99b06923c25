"""Builds a document from its rows, and renders it in each format."""

import contextlib
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from PIL import Image

from qvl.batch.answering import media_opener
from qvl.batch.items import Input, Item, head_of
from qvl.batch.results import Row
from qvl.batch.tables import write_csv_rows
from qvl.errors import QvlError
from qvl.media.boxes import WHOLE, Box
from qvl.media.decoders import in_worker
from qvl.media.formats import format_of
from qvl.media.pdf_navigation import Bookmark, Link
from qvl.media.pictures import Picture, decoding
from qvl.media.sources import MediaSource, open_picture
from qvl.ocr.asking import parsed
from qvl.ocr.blocks import Block, stored_block
from qvl.ocr.cells import grid_of
from qvl.ocr.escaping import escaped
from qvl.ocr.pages import Document, Page, Status, in_page_coordinates
from qvl.ocr.readers import READERS
from qvl.ocr.reading import page_to_read
from qvl.ocr.searchable.copies import searchable_copy
from qvl.ocr.searchable.missing import layer_for, needs_layer
from qvl.ocr.searchable.scans import pdf_of_scans
from qvl.ocr.sheet import Sheet, drawn, in_true_shape, length_of
from qvl.ocr.structure.headings import with_heading_levels
from qvl.ocr.structure.joins import with_joins_marked
from qvl.ocr.structure.links import with_links
from qvl.ocr.structure.lists import with_lists_nested
from qvl.ocr.structure.merging import whole_blocks
from qvl.ocr.structure.running import with_running_text_marked
from qvl.ocr.structure.typography import with_typography
from qvl.ocr.text_layer.check import checked
from qvl.ocr.texts import markdown_of, plain_text_of
from qvl.system.background import in_parallel
from qvl.system.notices import note

# Each with the suffix of its file. That of the tables is a folder's.
FORMATS = {"md": "md", "txt": "txt", "json": "json", "docling": "docling.json", "csv": "tables", "pdf": "pdf"}
JSON_FORMAT = 1
FIGURE_SIDE = 2400  # pixels on the longer side of the page from which figures are cropped
PNG_LEVEL = 3  # of zlib
_STATUSES: dict[str, Status] = {"stop": "read", "loop": "looped", "length": "cut off"}


def _cropped(pixels: Image.Image, box: Box) -> bytes:
    """Return a part of a page as a PNG file."""
    left, top, right, bottom = (int(fraction * side) for fraction, side in zip(box, pixels.size * 2, strict=True))
    pixels.crop((left, top, max(right, left + 1), max(bottom, top + 1))).save(
        file := io.BytesIO(), "PNG", compress_level=PNG_LEVEL
    )
    return file.getvalue()


def _figures_of(page: Page) -> dict[str, tuple[int, Block]]:
    """Return the located figures with their places among the blocks, by their files' names."""
    figures = [(at, each) for at, each in enumerate(page.blocks) if each.kind == "figure" and each.box]
    return {f"{page.number}-{count}.png": each for count, each in enumerate(figures, 1)}


def _in_json(block: Block) -> Row:
    """Return a block's keys. Those that only some blocks have are left out of the others."""
    optional = {
        "level": block.level,
        "cells": [each._asdict() for each in block.cells],
        "links": [{"text": each.text, "url": each.url} for each in block.links],
        "continues": block.continues,
        "parts": [each._asdict() for each in block.parts],
    }
    always = {name: getattr(block, name) for name in ("kind", "text", "markdown", "box", "source")}
    return always | {name: value for name, value in optional.items() if value}


class DocumentWriter:
    """A document on its way to the output folder. Its boxes are in fractions of the upright pages."""

    def __init__(self, given: Input, rows: Sequence[Row]) -> None:
        self._given = given
        self._fingerprint = rows[0]["input"]
        self._media_of = media_opener()
        read = {page.number: page for page in map(self._page_of, rows)}
        numbers = range(1, (rows[0].get("pages") or 1) + 1)
        pages = with_running_text_marked([read.get(each) or Page(each, "not read") for each in numbers])
        # Links are not kept with a page's row, which serves for every page that has its pixels.
        bookmarks, links = zip(*in_parallel(self._navigation, pages), strict=True)
        pages = with_heading_levels(pages, dict(zip(numbers, bookmarks, strict=True)))
        self._pages = [*map(with_links, with_lists_nested(with_joins_marked(pages)), links)]

    def _navigation(self, page: Page) -> tuple[Sequence[Bookmark], Sequence[Link]]:
        with contextlib.suppress(QvlError):  # the file may be out of reach by now
            if page.unit == "pt" and page.blocks:
                return open_picture(self._source(page.number)).navigation()
        return (), ()

    def _source(self, number: int) -> MediaSource:
        return self._media_of(Item(self._given, self._fingerprint, True, number))[0]

    def _picture(self, page: Page) -> Picture:
        return in_true_shape(open_picture(self._source(page.number)))

    def _blocks_of(self, row: Row) -> list[Block]:
        """Return a row's blocks. One that was cut off, or is from the first release, has only the model's answer."""
        if "blocks" in row:
            return [*map(stored_block, row["blocks"])]
        has_looped = row["finish_reason"] != "stop" and row["attempts"] > 1
        blocks = parsed(READERS[row["run"]["reader"]], row["text"], row["pictures"][0]["read_at"], has_looped)
        with contextlib.suppress(QvlError):  # the file may be out of reach by now
            if row["unit"] == "pt" and (page := page_to_read(self._source(row["page"] or 1), row["run"])).words():
                sheet = Sheet(page, row["rotation"])
                blocks = with_typography(checked(blocks, sheet).blocks, sheet)
        return [each for each in blocks if each.text or each.kind == "figure"]

    def _page_of(self, row: Row) -> Page:
        number = row["page"] or 1
        if "error" in row:
            return Page(number, "failed", error=row["error"])
        page = Page(number, "blank", size=tuple(row["size"]), unit=row["unit"], warnings=row.get("warnings", []))
        if row.get("blank"):
            return page
        return replace(
            page,
            status="incomplete" if "incomplete" in row else _STATUSES[row["finish_reason"]],
            blocks=self._blocks_of(row),
            rotation=row["rotation"],
            error=row.get("incomplete"),
            unread=[*map(tuple, row.get("unread", ()))],
        )

    def document(self, files: dict[str, Path]) -> Document:
        pages = [*map(in_page_coordinates, self._pages)]
        return Document(self._given.files[0], markdown_of(pages), pages, files, whole_blocks(pages))

    def link_figures(self, folder: str) -> None:
        """Give each located figure a link into the folder of this name, which lies beside the Markdown."""
        for page in self._pages:
            for name, (at, figure) in _figures_of(page).items():
                description = escaped(re.sub(r"[\[\]]", "", figure.text))
                link = quote(f"{folder}/{name}", errors="surrogateescape")
                page.blocks[at] = replace(figure, markdown=f"![{description}]({link})")

    def figures(self) -> Iterator[tuple[str, bytes]]:
        """Yield the name and the PNG file of each located figure."""

        def cropped(page: Page) -> dict[str, bytes]:
            picture = self._picture(page).turned(page.rotation)
            pixels = drawn(picture, round(FIGURE_SIDE * length_of(picture)))
            return {name: _cropped(pixels, each.box or WHOLE) for name, (_, each) in _figures_of(page).items()}

        for files in in_parallel(cropped, filter(_figures_of, self._pages)):
            yield from files.items()

    def as_markdown(self) -> bytes:
        return markdown_of(self._pages).encode("utf-8", "replace")

    def as_text(self) -> bytes:
        return plain_text_of(self._pages).encode("utf-8", "replace")

    def as_json(self) -> bytes:
        pages = [*map(in_page_coordinates, self._pages)]
        content = {
            "format": JSON_FORMAT,
            "source": self._given.files[0],
            "pages": [vars(each) | {"blocks": [*map(_in_json, each.blocks)]} for each in pages],
            "blocks": [*map(_in_json, whole_blocks(pages))],
        }
        return (json.dumps(content, ensure_ascii=False, indent=1) + "\n").encode("utf-8", "backslashreplace")

    def as_docling(self) -> bytes:
        from qvl.ocr.docling import docling_json  # it takes a second to import

        pages = [*map(in_page_coordinates, self._pages)]
        return (docling_json(self._given.files[0], self._fingerprint, pages) + "\n").encode()

    def tables(self) -> Iterator[tuple[str, bytes]]:
        """Yield the name and the CSV file of each table, which is numbered on the page where it begins."""
        counts: Counter[int] = Counter()
        for table in (each for each in whole_blocks(self._pages) if each.kind == "table"):
            counts[page := table.parts[0].page] += 1
            write_csv_rows(file := io.BytesIO(), grid_of(table.cells, repeats=True), has_numbers_as_text=True)
            yield f"{page}-{counts[page]}.csv", file.getvalue()

    def as_pdf(self) -> bytes:
        name = self._given.files[0]
        layers = {}
        unplaced = 0
        pages = [*filter(needs_layer, self._pages)]
        made = in_parallel(lambda page: layer_for(page, Sheet(self._picture(page), page.rotation)), pages)
        for page, layer in zip(pages, made, strict=True):
            if layer:
                layers[page.number] = layer
                unplaced += any(not each.box for each in needs_layer(page))
        if unplaced:
            note(
                f"the model gave no boxes for text on {unplaced} of the pages of {name}, so it is placed by page: a"
                " search finds the page, but not the spot"
            )
        self._picture(next(each for each in self._pages if each.size))  # this fails if the file has changed
        data = Path(name).read_bytes()
        if format_of(head_of(name)) != "pdf":
            with decoding(name):
                return pdf_of_scans(map(self._picture, self._pages), data, layers)
        more_seconds = 2 * len(self._pages) + len(data) / 1e6
        return in_worker(searchable_copy, name, data, layers, more_seconds=more_seconds) if layers else data
