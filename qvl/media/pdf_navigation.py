"""A PDF's bookmarks, and the links on its pages."""

import ctypes
import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from qvl.media.boxes import Box, as_array, inside
from qvl.media.pdf_words import MAX_CHARACTERS, to_pixels_of

CONTEXT = 40  # characters
MAX_BOOKMARK_LEVEL = 8
STEPS = 10_000  # across a page, in which PDFium converts coordinates


class Bookmark(NamedTuple):
    title: str
    level: int  # from 1


class Link(NamedTuple):
    """Some text on a page that leads to an address."""

    text: str
    url: str
    before: str  # the text that comes before it, which tells it from the same words elsewhere
    box: Box  # of its first character, in fractions of the page as it is shown


def bookmarks_of(pdf: Any) -> dict[int, list[Bookmark]]:
    """Return the bookmarks of PDFium's document, by the number from 0 of the page that they lead to."""
    found = defaultdict(list)
    for each in pdf.get_toc(MAX_BOOKMARK_LEVEL):
        if (target := each.get_dest()) and (number := target.get_index()) is not None:
            found[number].append(Bookmark(each.get_title(), each.level + 1))
    return dict(found)


def _areas(page: Any) -> Iterator[tuple[str, Box]]:
    """Yield the address and the box of each line of each link that leaves the file, in the page's own coordinates."""
    from pypdfium2 import raw

    position, link, quad, rectangle = ctypes.c_int(), raw.FPDF_LINK(), raw.FS_QUADPOINTSF(), raw.FS_RECTF()
    while raw.FPDFLink_Enumerate(page, position, link):
        action = raw.FPDFLink_GetAction(link)
        if not action or not (length := raw.FPDFAction_GetURIPath(page.pdf, action, None, 0)):
            continue
        raw.FPDFAction_GetURIPath(page.pdf, action, address := ctypes.create_string_buffer(length), length)
        corners = [
            ((quad.x1, quad.x2, quad.x3, quad.x4), (quad.y1, quad.y2, quad.y3, quad.y4))
            for at in range(raw.FPDFLink_CountQuadPoints(link))
            if raw.FPDFLink_GetQuadPoints(link, at, quad)
        ]
        raw.FPDFLink_GetAnnotRect(link, rectangle)
        for xs, ys in corners or [((rectangle.left, rectangle.right), (rectangle.top, rectangle.bottom))]:
            yield address.value.decode("utf-8", "replace").strip(), (min(xs), min(ys), max(xs), max(ys))


def links_of(page: Any) -> list[Link]:
    """Return the links of PDFium's page that lie over its text. One that is broken over lines is given once."""
    from pypdfium2 import raw

    if not (areas := [*_areas(page)]):
        return []
    layer = page.get_textpage()
    count = min(layer.count_chars(), MAX_CHARACTERS)
    text = "".join(chr(min(raw.FPDFText_GetUnicode(layer, at), 0x10FFFF)) for at in range(count))
    printed = [at for at, each in enumerate(text) if each.isalnum()]
    boxes = as_array(map(layer.get_charbox, printed))
    urls = np.full(len(printed), "", object)
    for url, box in areas:
        urls[inside(boxes, box)] = url
    to_pixels = to_pixels_of(page, (STEPS, STEPS))
    links = []
    for url, run in itertools.groupby(range(len(printed)), urls.__getitem__):
        first, last = (own := [*run])[0], own[-1]
        start, end = printed[first], printed[last] + 1
        words, before = (
            " ".join(unicodedata.normalize("NFKC", each).replace("\x02", "").replace("\ufffe", "").split())
            for each in (text[start:end], text[max(0, start - CONTEXT) : start])
        )
        (left, right), (top, bottom) = np.sort(
            [(corners := to_pixels(boxes[first, ::2], boxes[first, 1::2]) / STEPS).real, corners.imag]
        ).tolist()
        links += [Link(words, url, before, (left, top, right, bottom))] * bool(url)
    return links
