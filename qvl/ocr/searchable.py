"""Writes searchable PDFs: the original's pages, with invisible text in a font of one glyph."""

import io
import math
import re
import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from pypdf import PageObject, PdfWriter
from pypdf.generic import (
    ArrayObject,
    DictionaryObject,
    NameObject,
    NumberObject,
    PdfObject,
    StreamObject,
    TextStringObject,
)

from qvl.errors import QvlError
from qvl.media.pdf import editable
from qvl.media.sizes import Size
from qvl.ocr.pages import unturned
from qvl.ocr.placement import Line

FONT = "/QvlText"
GLYPH_WIDTH = 500  # in thousandths of the type's size, as are the next two
ASCENT = 800
DESCENT = -200
MAX_CHARACTERS = 0xFFFE  # different ones in a document, since their codes have two bytes
_RIGHT_TO_LEFT = "\u0590-\u065f\u066a-\u06ef\u06fa-\u08ff\ufb1d-\ufdff\ufe70-\ufefc"  # without the Arabic digits


class Layer(NamedTuple):
    """The text for one page."""

    lines: Sequence[Line]
    size: Size  # of the upright page, in the lines' pixels
    rotation: int  # the degrees clockwise by which the page was turned upright


class Scan(NamedTuple):
    """A picture that becomes a page: its compressed pixels, and the entries of its image object."""

    data: bytes
    entries: dict[str, Any]
    points: tuple[float, float]  # the page's size before `rotation`
    rotation: int = 0


def scan_of(pixels: Image.Image, original: bytes, dpi: float | None) -> Scan:
    """Return a picture as a page, with no loss. A plain JPEG keeps its own bytes, which are far fewer."""
    points_per_pixel = 72 / dpi if dpi else 842 / max(pixels.size)  # A4's longer side
    rotation = 0
    entries: dict[str, Any] = {"Type": "/XObject", "Subtype": "/Image", "BitsPerComponent": 8}
    jpeg = Image.open(io.BytesIO(original)) if original.startswith(b"\xff\xd8") else None
    turns = {1: 0, 3: 180, 6: 90, 8: 270}  # by EXIF orientation; the others mirror
    if jpeg and jpeg.mode in ("L", "RGB") and (orientation := jpeg.getexif().get(0x0112, 1)) in turns:
        data, (width, height), is_gray, rotation = original, jpeg.size, jpeg.mode == "L", turns[orientation]
        entries["Filter"] = "/DCTDecode"
    else:
        array = np.asarray(pixels)
        width, height = pixels.size
        if is_gray := bool((array == array[..., :1]).all()):
            array = array[..., 0]
            if ((array == 0) | (array == 255)).all():
                array = np.packbits(array > 0, axis=1)
                entries["BitsPerComponent"] = 1
        data = zlib.compress(array.tobytes())
        entries["Filter"] = "/FlateDecode"
    entries |= {"Width": width, "Height": height, "ColorSpace": "/DeviceGray" if is_gray else "/DeviceRGB"}
    return Scan(data, entries, (width * points_per_pixel, height * points_per_pixel), rotation)


def _pdf(value: Any) -> Any:
    """Convert dicts, lists, integers and names to pypdf's objects."""
    if isinstance(value, PdfObject):
        return value
    if isinstance(value, dict):
        return DictionaryObject({NameObject(f"/{key}"): _pdf(each) for key, each in value.items()})
    if isinstance(value, list):
        return ArrayObject(map(_pdf, value))
    return NameObject(value) if isinstance(value, str) else NumberObject(value)


def _added(writer: PdfWriter, entries: dict[str, Any], data: bytes | None = None) -> PdfObject:
    """Add a dictionary, or a stream with `data`, to the file, and return the reference to it."""
    added = _pdf(entries)
    if data is not None:
        added = StreamObject()
        added.set_data(data if "Filter" in entries else zlib.compress(data))
        added.update(_pdf({"Filter": "/FlateDecode"} | entries))
    return writer._add_object(added)  # noqa: SLF001 (pypdf has no public way to add an object)


def _font_file() -> bytes:
    """Return a TrueType font whose glyphs are plain rectangles. PDFium would skip text whose glyphs have no outline."""
    from fontTools.fontBuilder import FontBuilder
    from fontTools.pens.ttGlyphPen import TTGlyphPen

    pen = TTGlyphPen(None)
    pen.moveTo((0, DESCENT))
    for corner in ((0, ASCENT), (GLYPH_WIDTH, ASCENT), (GLYPH_WIDTH, DESCENT)):
        pen.lineTo(corner)
    pen.closePath()
    names = [".notdef", "any"]
    builder = FontBuilder(1000)
    builder.setupGlyphOrder(names)
    builder.setupCharacterMap({32: "any"})
    builder.setupGlyf(dict.fromkeys(names, pen.glyph()))
    builder.setupHorizontalMetrics(dict.fromkeys(names, (GLYPH_WIDTH, 0)))
    builder.setupHorizontalHeader(ascent=ASCENT, descent=DESCENT)
    builder.setupNameTable({"familyName": FONT[1:], "styleName": "Regular"})
    builder.setupPost()
    builder.save(file := io.BytesIO())
    return file.getvalue()


def _add_font(writer: PdfWriter, codes: Mapping[str, int]) -> PdfObject:
    """Add a font in which each code has the same glyph, and stands for its character (PDF 1.7, 9.7 and 9.10.3)."""
    pairs = [f"<{code:04X}> <{character.encode('utf-16-be').hex()}>" for character, code in codes.items()]
    groups = (pairs[start : start + 100] for start in range(0, len(pairs), 100))
    to_unicode = (
        "/CIDInit /ProcSet findresource begin 12 dict begin begincmap\n"
        "/CIDSystemInfo << /Registry (Adobe) /Ordering (UCS) /Supplement 0 >> def\n"
        "/CMapName /Adobe-Identity-UCS def /CMapType 2 def\n1 begincodespacerange <0000> <FFFF> endcodespacerange\n"
        + "".join("\n".join([f"{len(each)} beginbfchar", *each, "endbfchar\n"]) for each in groups)
        + "endcmap CMapName currentdict /CMap defineresource pop end end"
    )
    font_file = _font_file()
    descriptor = {
        "Type": "/FontDescriptor",
        "FontName": FONT,
        "Flags": 5,  # fixed pitch, symbolic
        "FontBBox": [0, DESCENT, GLYPH_WIDTH, ASCENT],
        "ItalicAngle": 0,
        "Ascent": ASCENT,
        "Descent": DESCENT,
        "CapHeight": ASCENT,
        "StemV": 80,
        "FontFile2": _added(writer, {"Length1": len(font_file)}, font_file),
    }
    system = {"Registry": TextStringObject("Adobe"), "Ordering": TextStringObject("Identity"), "Supplement": 0}
    glyphs = {
        "Type": "/Font",
        "Subtype": "/CIDFontType2",
        "BaseFont": FONT,
        "CIDSystemInfo": system,
        "DW": GLYPH_WIDTH,
        "CIDToGIDMap": _added(writer, {}, struct.pack(">H", 1) * (len(codes) + 1)),
        "FontDescriptor": _added(writer, descriptor),
    }
    font = {"Type": "/Font", "Subtype": "/Type0", "BaseFont": FONT, "Encoding": "/Identity-H"}
    parts = {"DescendantFonts": [_added(writer, glyphs)], "ToUnicode": _added(writer, {}, to_unicode.encode())}
    return _added(writer, font | parts)


def _in_visual_order(text: str) -> str:
    """Return a line from left to right, as a PDF stores it. Numbers and Latin words in Arabic keep their order."""
    if 2 * len(re.findall(f"[{_RIGHT_TO_LEFT}]", text)) < len(re.findall(r"[^\W\d]", text)) + 1:
        return re.sub(f"[{_RIGHT_TO_LEFT}]+(?: [{_RIGHT_TO_LEFT}]+)*", lambda run: run[0][::-1], text)
    letter = rf"[^\W{_RIGHT_TO_LEFT}]"
    return re.sub(rf"{letter}+(?:[ .,:/@-]{letter}+)*", lambda run: run[0][::-1], text[::-1])


def _add_layer(writer: PdfWriter, page: PageObject, layer: Layer, font: PdfObject, codes: Mapping[str, int]) -> None:
    """Put the text before the page's own content, so that no state that the content leaves behind can move it."""
    boxes = [(*sorted(map(float, box[0::2])), *sorted(map(float, box[1::2]))) for box in (page.cropbox, page.mediabox)]
    (left, right, bottom, top) = (
        pick(sides) for pick, sides in zip((max, min) * 2, zip(*boxes, strict=True), strict=True)
    )

    def on_page(x: float, y: float) -> np.ndarray:
        x, y = unturned(x / layer.size[0], y / layer.size[1], layer.rotation + page.rotation)
        return np.array([left + x * (right - left), top - y * (top - bottom)])

    commands = ["q BT 3 Tr"]  # render mode 3 is invisible
    for line in layer.lines:
        start = on_page(*line.start)
        along = on_page(*line.end) - start
        length = max(math.hypot(*along), 1e-3)
        size = max(math.hypot(*(on_page(line.start[0], line.start[1] - line.size) - start)), 1e-3)
        cos, sin = along / length
        stretch = 100 * length / (len(line.text) * size * GLYPH_WIDTH / 1000)
        shown = "".join(f"{codes.get(each, 0):04X}" for each in _in_visual_order(line.text) + " ")
        matrix = f"{cos:.4f} {sin:.4f} {-sin:.4f} {cos:.4f} {start[0]:.2f} {start[1]:.2f}"
        commands.append(f"{FONT} {size:.3f} Tf {stretch:.2f} Tz {matrix} Tm <{shown}> Tj")
    text = _added(writer, {}, "\n".join([*commands, "ET Q\n"]).encode())
    own = page.raw_get("/Contents") if "/Contents" in page else ArrayObject()
    streams = found if isinstance(found := own.get_object(), list) else [own]
    page[NameObject("/Contents")] = ArrayObject([text, *streams])
    resources = _dictionary(page.get("/Resources"))
    resources[NameObject("/Font")] = fonts = _dictionary(resources.get("/Font"))
    fonts[NameObject(FONT)] = font
    page[NameObject("/Resources")] = resources


def _dictionary(value: PdfObject | None) -> DictionaryObject:
    """Return a copy of a dictionary that other pages may share, or an empty one."""
    found = None if value is None else value.get_object()
    return DictionaryObject(found if isinstance(found, dict) else {})


def _with_layers(writer: PdfWriter, layers: Mapping[int, Layer]) -> bytes:
    characters = {character for layer in layers.values() for line in layer.lines for character in line.text}
    codes = {each: code for code, each in enumerate(sorted({" ", *characters})[:MAX_CHARACTERS], 1)}
    font = _add_font(writer, codes)
    for number, layer in layers.items():
        _add_layer(writer, writer.pages[number - 1], layer, font, codes)
    writer.write(file := io.BytesIO())
    return file.getvalue()


def searchable_pdf(name: str, data: bytes, layers: Mapping[int, Layer]) -> bytes:
    """Return a PDF with these layers, by page number. It runs in a worker, since a damaged file may hang a parser."""
    reader = editable(data)
    if reader is None:
        raise QvlError(f"{name} is too damaged to be copied; save it anew")
    if max(layers) > len(reader.pages):
        raise QvlError(f"{name} is a portfolio, whose attached PDFs cannot be given text; save them one by one")
    writer = PdfWriter(clone_from=reader)
    writer.pdf_header = max(reader.pdf_header, "%PDF-1.4")
    return _with_layers(writer, layers)


def pdf_of_scans(scans: Iterable[Scan], layers: Mapping[int, Layer]) -> bytes:
    """Return a new PDF with a page for each picture, and these layers."""
    writer = PdfWriter()
    for scan in scans:
        page = writer.add_blank_page(*scan.points).rotate(scan.rotation)
        drawing = f"q {scan.points[0]:.5f} 0 0 {scan.points[1]:.5f} 0 0 cm /Scan Do Q"
        picture = _added(writer, scan.entries, scan.data)
        page.update(
            _pdf({"Resources": {"XObject": {"Scan": picture}}, "Contents": _added(writer, {}, drawing.encode())})
        )
    return _with_layers(writer, layers)
