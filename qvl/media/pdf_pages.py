"""Finds what a PDF page needs beyond its size: the resolution of a scan on it, and fonts that this machine lacks."""

import contextlib
import ctypes
import functools
import math
import unicodedata
from typing import Any

SCAN_SHARE = 0.25  # images set a page's resolution only if they cover this share of it, which a logo does not


def scan_resolution(page: Any) -> float:
    """Return the pixels for each unit of length in a page's scan, or 0 if the page has none.

    A scan may be cut into strips, or be a coarse background under a fine layer of text. So this is the resolution that
    the finest images have, as far as they are needed to cover `SCAN_SHARE` of the page.
    """
    from pypdfium2 import raw

    images = []
    for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
        matrix = image.get_matrix()  # it maps the unit square to the image's place in its container
        container = image
        while container := container.container:
            matrix = matrix.multiply(container.get_matrix())
        width, height = image.get_px_size()
        if area := abs(matrix.a * matrix.d - matrix.b * matrix.c):
            images.append((max(width / math.hypot(matrix.a, matrix.b), height / math.hypot(matrix.c, matrix.d)), area))
    uncovered = SCAN_SHARE * math.prod(page.get_size())
    for resolution, area in sorted(images, reverse=True):
        if (uncovered := uncovered - area) <= 0:
            return float(resolution)
    return 0


def missing_fonts(page: Any, index: int) -> dict[str, int]:
    """Return how many characters are left blank on the page with this index, by the name of their font.

    Afterwards the page must be loaded anew before it is drawn.
    """
    from pypdfium2 import PdfDocument, raw

    if not raw.FPDFPage_GetAnnotCount(page):
        return _missing_in_content(page)
    with PdfDocument.new() as copy:  # flattening moves the text of annotations and form fields into the content
        copy.import_pages(page.pdf, [index])
        with contextlib.closing(copy[0]) as annotated:
            raw.FPDFPage_Flatten(annotated, raw.FLAT_NORMALDISPLAY)
        return _missing_in_content(copy[0])


def _level_text(page: Any) -> None:
    """Make all of a loaded page's text horizontal. Only then is a blank character listed, and its box flat."""
    from pypdfium2 import PdfMatrix, raw

    for each in page.get_objects([raw.FPDF_PAGEOBJ_TEXT, raw.FPDF_PAGEOBJ_FORM]):
        if (matrix := each.get_matrix()).b or matrix.c:
            scale = math.hypot(matrix.a, matrix.b)
            each.set_matrix(PdfMatrix(scale, 0, 0, scale, matrix.e, matrix.f))


def _missing_in_content(page: Any) -> dict[str, int]:
    """Count the blank characters in a page's content, by font.

    For a font that the file does not embed, PDFium takes the system's nearest, and skips each character that it lacks.
    """
    from pypdfium2 import raw

    @functools.cache
    def substituted_name(address: int) -> str:
        """Return a font's name, or "" if the file has its glyphs. A Type 3 font has them as drawings, and no data."""
        font = ctypes.cast(address, raw.FPDF_FONT)
        size = ctypes.c_size_t()
        if raw.FPDFFont_GetIsEmbedded(font) or not (raw.FPDFFont_GetFontData(font, None, 0, size) and size.value):
            return ""
        name = ctypes.create_string_buffer(256)
        raw.FPDFFont_GetBaseFontName(font, name, len(name))
        return name.value.decode(errors="replace") or "without a name"

    missing: dict[str, int] = {}
    _level_text(page)
    text = page.get_textpage()
    for index in range(text.count_chars()):
        owner = raw.FPDFText_GetTextObject(text, index)
        # The text layer over a scan is invisible, and needs no font.
        if not owner or raw.FPDFTextObj_GetTextRenderMode(owner) == raw.FPDF_TEXTRENDERMODE_INVISIBLE:
            continue
        font = raw.FPDFTextObj_GetFont(owner)
        if not (font and (name := substituted_name(ctypes.addressof(font.contents)))):
            continue
        code = min(raw.FPDFText_GetUnicode(text, index), 0x10FFFF)
        if unicodedata.category(chr(code)) in ("Zs", "Zl", "Zp", "Cc", "Cf"):
            continue
        # The box of a character with no glyph is flat: its height is a thousandth of the font's size.
        left, bottom, right, top = text.get_charbox(index)
        thinnest, longest = sorted((right - left, top - bottom))
        if thinnest <= longest / 100 and not raw.FPDFFont_GetGlyphPath(font, code, 1):
            missing[name] = missing.get(name, 0) + 1
    return missing
