"""The font of the invisible text. It has one glyph, which stands for every character."""

import io
import struct
from collections.abc import Mapping

from pypdf import PdfWriter
from pypdf.generic import PdfObject, TextStringObject

from qvl.ocr.searchable.objects import added

FONT = "/QvlText"
GLYPH_WIDTH = 500  # in thousandths of the type's size, as are the next two
ASCENT = 800
DESCENT = -200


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


def add_font(writer: PdfWriter, codes: Mapping[str, int]) -> PdfObject:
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
        "FontFile2": added(writer, {"Length1": len(font_file)}, font_file),
    }
    system = {"Registry": TextStringObject("Adobe"), "Ordering": TextStringObject("Identity"), "Supplement": 0}
    glyphs = {
        "Type": "/Font",
        "Subtype": "/CIDFontType2",
        "BaseFont": FONT,
        "CIDSystemInfo": system,
        "DW": GLYPH_WIDTH,
        "CIDToGIDMap": added(writer, {}, struct.pack(">H", 1) * (len(codes) + 1)),
        "FontDescriptor": added(writer, descriptor),
    }
    font = {"Type": "/Font", "Subtype": "/Type0", "BaseFont": FONT, "Encoding": "/Identity-H"}
    parts = {"DescendantFonts": [added(writer, glyphs)], "ToUnicode": added(writer, {}, to_unicode.encode())}
    return added(writer, font | parts)
