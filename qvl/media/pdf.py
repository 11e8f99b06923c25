"""PDF pages. PDFium draws each at the size that the model will read, so nothing is resampled twice."""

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

PIXELS_PER_POINT = 2  # 144 to the inch
LONGEST_SIDE = 8192
MAX_CHARACTERS = 1 << 16  # of a page's text


def open_pdf(data: bytes, name: str) -> Document:
    # PDFium repairs a file that is cut off, and draws what is missing as white.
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
            with contextlib.suppress(QvlError):  # it only helps to guess
                return in_worker(_text_layer, title, data, number)
            return ""

        return Picture(title, size, digest + b"%d" % number, lambda: drawn_at(size), number, drawn_at, text)

    return Document(name, len(sizes), page)


@contextlib.contextmanager
def _opened(name: str, data: bytes) -> Iterator[Any]:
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
    import pypdfium2

    def size_of(index: int) -> Size | None:
        try:
            width, height = pdf.get_page_size(index)  # upright, and cropped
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
    """pypdfium2's own `render` has one scale for both sides."""
    from pypdfium2 import PdfBitmap, raw

    with _opened(name, data) as pdf:
        pdf.init_forms()
        bitmap = PdfBitmap.new_native(*size, raw.FPDFBitmap_BGRx)
        bitmap.fill_rect((255, 255, 255, 255), 0, 0, *size)
        target = bitmap, (page := pdf[number - 1]), 0, 0, *size, 0, raw.FPDF_ANNOT
        raw.FPDF_RenderPageBitmap(*target)
        if pdf.formenv:
            raw.FPDF_RemoveFormFieldHighlight(pdf.formenv)
            raw.FPDF_FFLDraw(pdf.formenv, *target)
        pixels = bitmap.to_pil().convert("RGB")
        if pixels.getcolors(1):  # PDFium leaves out a scan that it cannot decode. Asked for it alone, it fails.
            for scan in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
                scan.get_bitmap()
        return pixels
