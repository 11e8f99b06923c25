"""Renders PDF pages with PDFium, directly at the size that the model needs, so nothing is resampled twice."""

import contextlib
import hashlib
import re
from collections.abc import Iterator
from typing import Any

from PIL import Image

from qvl.errors import QvlError
from qvl.media.decoders import in_worker
from qvl.media.pictures import Document, Picture, page_name
from qvl.media.sizes import Size

PIXELS_PER_POINT = 2  # 144 DPI
LONGEST_SIDE = 8192  # pixels; a larger page gets a lower resolution
MAX_CHARACTERS = 1 << 16  # a page's text layer is cut off at this length


def open_pdf(data: bytes, name: str) -> Document:
    """Open a PDF as a document. Only the page sizes are read now; a page is rendered when its pixels are needed."""
    # Detect truncation here: PDFium would repair the file, and render what is missing as white.
    end = data.rfind(b"%%EOF")
    if end < 0 or re.search(rb"\d obj\b", data[end:]):
        raise QvlError(f"{name} is a PDF that is cut off before its end; copy or download it again")
    sizes = in_worker(_page_sizes, name, data)
    digest = hashlib.sha256(data).digest()

    def page(number: int) -> Picture:
        title = page_name(name, number, len(sizes))
        size = sizes[number - 1]
        if not size:
            raise QvlError(f"{title} is damaged; leave that page out, or save the PDF anew")

        def drawn_at(size: Size) -> Image.Image:
            return in_worker(_draw, title, data, number, size)

        def text() -> str:
            with contextlib.suppress(QvlError):  # the text is optional: it only supplies draft tokens
                return in_worker(_text_layer, title, data, number)
            return ""

        return Picture(title, size, digest + b"%d" % number, lambda: drawn_at(size), number, drawn_at, text)

    return Document(name, len(sizes), page)


@contextlib.contextmanager
def _opened(name: str, data: bytes) -> Iterator[Any]:
    """Open the PDF with PDFium, and turn PDFium's errors into `QvlError`."""
    import pypdfium2
    from pypdfium2 import raw

    try:
        with pypdfium2.PdfDocument(data) as pdf:
            if pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:  # its pages only say that another viewer is needed
                raise QvlError(f"{name} is a dynamic XFA form, which PDFium cannot draw; print it to a plain PDF")
            yield pdf
    except pypdfium2.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise QvlError(f"{name} is an encrypted PDF; open it with its password, and save a copy without") from None
        raise QvlError(f"{name} is a damaged PDF, or has no pages ({error}); check the file") from None


def _page_sizes(name: str, data: bytes) -> list[Size | None]:
    """Return each page's default size in pixels, or None for a damaged page."""
    import pypdfium2

    def size_of(index: int) -> Size | None:
        try:
            width, height = pdf.get_page_size(index)  # in points, after rotation and cropping
        except pypdfium2.PdfiumError:
            return None
        scale = min(PIXELS_PER_POINT, LONGEST_SIDE / max(width, height, 1))
        return max(1, round(width * scale)), max(1, round(height * scale))

    with _opened(name, data) as pdf:
        return [size_of(index) for index in range(len(pdf))]


def _text_layer(name: str, data: bytes, number: int) -> str:
    with _opened(name, data) as pdf:
        return str(pdf[number - 1].get_textpage().get_text_bounded())[:MAX_CHARACTERS].replace("\r\n", "\n")


def _draw(name: str, data: bytes, number: int, size: Size) -> Image.Image:
    """Render a page at exactly `size`. This uses the raw API, since pypdfium2's `render` scales both sides alike."""
    from pypdfium2 import PdfBitmap, raw

    with _opened(name, data) as pdf:
        pdf.init_forms()
        bitmap = PdfBitmap.new_native(*size, raw.FPDFBitmap_BGRx)
        bitmap.fill_rect((255, 255, 255, 255), 0, 0, *size)
        page = pdf[number - 1]
        target = bitmap, page, 0, 0, *size, 0, raw.FPDF_ANNOT
        raw.FPDF_RenderPageBitmap(*target)
        if pdf.formenv:
            raw.FPDF_RemoveFormFieldHighlight(pdf.formenv)
            raw.FPDF_FFLDraw(pdf.formenv, *target)
        pixels = bitmap.to_pil().convert("RGB")
        # PDFium silently skips an image that it cannot decode. So if the page came out in one colour, decode each of
        # its images separately, which raises an error for a damaged one.
        if pixels.getcolors(1):
            for scan in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
                scan.get_bitmap()
        return pixels
