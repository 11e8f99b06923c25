"""Adds invisible text to the pages of a PDF, and takes that of an earlier OCR out."""

import itertools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from bidi.algorithm import get_display
from pypdf import PageObject, PdfWriter
from pypdf.generic import ArrayObject, ByteStringObject, ContentStream, NameObject, PdfObject

from qvl.media.boxes import unturned
from qvl.media.sizes import Size
from qvl.ocr.searchable.font import FONT, GLYPH_WIDTH, add_font
from qvl.ocr.searchable.objects import added, copied
from qvl.ocr.searchable.placement import Line

MAX_CHARACTERS = 0xFFFE  # different ones in a document, since their codes have two bytes
MAX_NESTING = 8  # of forms within forms
INVISIBLE = 3  # the render mode; those above it add the text to the clipping path
_SHOWS_TEXT = (b"Tj", b"TJ", b"'", b'"')
_SETS_PLACE = (b"Td", b"TD", b"Tm", b"T*", b"ET", b"'", b'"')  # otherwise each string moves the next
_OF_ENCODING = ("/Filter", "/DecodeParms", "/Length")


class Layer(NamedTuple):
    """The text for one page."""

    lines: Sequence[Line]
    size: Size  # of the upright page, in the lines' pixels
    rotation: int  # the degrees clockwise by which the page was turned upright
    replaces: Literal["invisible", "all"] | None = None  # which of the page's own text is taken out


def _without_text(
    writer: PdfWriter, content: ContentStream, resources: Any, modes: range, mode: int = 0, depth: int = 0
) -> tuple[bytes, PdfObject] | None:
    """Return a page's or a form's content and resources without the text in these render modes, or None if it has none.

    Forms are copied, since other pages may share them. `mode` is the render mode at the start.
    """
    resources = copied(resources)
    resources[NameObject("/XObject")] = forms = copied(resources.get("/XObject"))
    saved = []
    pending: list[list[Any]] = []  # the operands of strings to take out, unless one that stays is placed after them
    has_changed = False
    for operands, operator in content.operations:
        if operator in _SETS_PLACE:
            for each in pending:
                each[-1] = ArrayObject() if isinstance(each[-1], list) else ByteStringObject()
            has_changed, pending = has_changed or bool(pending), []
        if operator == b"q":
            saved.append(mode)
        elif operator == b"Q" and saved:
            mode = saved.pop()
        elif operator == b"Tr" and operands:
            mode = int(operands[0])
        elif operator in _SHOWS_TEXT and operands:
            pending = [*pending, operands] if mode in modes else []
        elif operator == b"Do" and depth < MAX_NESTING and operands[0] in forms:
            form: Any = forms[operands[0]]
            if form.get("/Subtype") != "/Form":
                continue
            inner = ContentStream(form, writer), form.get("/Resources", resources)
            if without := _without_text(writer, *inner, modes, mode, depth + 1):
                entries = {key[1:]: each for key, each in form.items() if key not in _OF_ENCODING}
                forms[operands[0]] = added(writer, entries | {"Resources": without[1]}, without[0])
                has_changed = True
    content.operations = content.operations  # this has pypdf write them anew
    return (content.get_data(), resources) if has_changed else None


def _visual(text: str) -> str:
    """Return a line from left to right, as a PDF stores it. Its direction is that of most of its letters."""
    kinds = Counter(map(unicodedata.bidirectional, text))
    if not (right_to_left := kinds["R"] + kinds["AL"]):
        return text
    text = re.sub("[\u2066-\u2069]", "", text)  # python-bidi does not know these invisible marks
    return str(get_display(text, base_dir="R" if right_to_left > kinds["L"] else "L"))


def _add_layer(writer: PdfWriter, page: PageObject, layer: Layer, font: PdfObject, codes: Mapping[str, int]) -> None:
    """Put the text before the page's own content, so that no state that the content leaves behind can move it."""
    boxes = [(*sorted(map(float, box[0::2])), *sorted(map(float, box[1::2]))) for box in (page.cropbox, page.mediabox)]
    (left, right, bottom, top) = (
        pick(sides) for pick, sides in zip((max, min) * 2, zip(*boxes, strict=True), strict=True)
    )

    def on_page(x: float, y: float) -> np.ndarray:
        x, y = unturned(x / layer.size[0], y / layer.size[1], layer.rotation + page.rotation)
        return np.array([left + x * (right - left), top - y * (top - bottom)])

    resources = copied(page.get("/Resources"))
    resources[NameObject("/Font")] = fonts = copied(resources.get("/Font"))
    name = next(each for each in (f"{FONT}{number}" for number in itertools.count()) if each not in fonts)
    fonts[NameObject(name)] = font  # an earlier run may have added one
    page[NameObject("/Resources")] = resources
    commands = [f"q BT {INVISIBLE} Tr"]
    for line in layer.lines:
        start = on_page(*line.start)
        along = on_page(*line.end) - start
        length = max(math.hypot(*along), 1e-3)
        size = max(math.hypot(*(on_page(line.start[0], line.start[1] - line.size) - start)), 1e-3)
        cos, sin = along / length
        stretch = 100 * length / (len(line.text) * size * GLYPH_WIDTH / 1000)
        shown = "".join(f"{codes.get(each, 0):04X}" for each in _visual(line.text) + " ")
        matrix = f"{cos:.4f} {sin:.4f} {-sin:.4f} {cos:.4f} {start[0]:.2f} {start[1]:.2f}"
        commands.append(f"{name} {size:.3f} Tf {stretch:.2f} Tz {matrix} Tm <{shown}> Tj")
    text = added(writer, {}, "\n".join([*commands, "ET Q\n"]).encode())
    own = page.raw_get("/Contents") if "/Contents" in page else ArrayObject()
    streams = found if isinstance(found := own.get_object(), list) else [own]
    page[NameObject("/Contents")] = ArrayObject([text, *streams])


def add_layers(writer: PdfWriter, layers: Mapping[int, Layer]) -> None:
    """Add these layers, by page number."""
    characters = {each for layer in layers.values() for line in layer.lines for each in _visual(line.text)}
    codes = {each: code for code, each in enumerate(sorted({" ", *characters})[:MAX_CHARACTERS], 1)}
    font = add_font(writer, codes)
    for number, layer in layers.items():
        page = writer.pages[number - 1]
        if layer.replaces and (content := page.get_contents()) is not None:
            modes = range(INVISIBLE * (layer.replaces == "invisible"), INVISIBLE + 1)
            if without := _without_text(writer, content, page.get("/Resources"), modes):
                page[NameObject("/Contents")] = added(writer, {}, without[0])
                page[NameObject("/Resources")] = without[1]
        _add_layer(writer, page, layer, font, codes)
