"""Renders PDF pages with PDFium, directly at the size that the model needs, so nothing is resampled twice.

The file is sent to a worker process once, and stays open there, so a page costs the same in a document of any length.
"""

import contextlib
import functools
import hashlib
import io
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from PIL import Image

from qvl.errors import QvlError
from qvl.media.decoders import in_worker
from qvl.media.formats import format_of
from qvl.media.pdf_navigation import Bookmark, Link, bookmarks_of, links_of
from qvl.media.pdf_pages import missing_fonts, scan_resolution
from qvl.media.pdf_words import MAX_CHARACTERS, Word, words_of
from qvl.media.pictures import LARGE_PIXELS, Document, Picture, page_name
from qvl.media.sizes import Size
from qvl.system.notices import logged
from qvl.system.worker_process import Resident

PIXELS_PER_POINT = 2  # 144 DPI
WORDS_PIXELS = 2_000_000, 12_000_000  # the least and the most in the drawings that tell which words are shown
MAX_NESTING = 8  # of portfolios within portfolios
_FOR_PROGRAMS = (".xml", ".json", ".joboptions")  # attachments that need no warning, such as an e-invoice's data


def open_pdf(data: bytes, name: str) -> Document:
    """Open a PDF as a document. Only the page sizes are read now; a page is rendered when its pixels are needed."""
    if _is_cut_off(data):
        raise QvlError(f"{name} is a PDF that is cut off before its end; copy or download it again")
    file = Resident(hashlib.sha256(data).digest(), data)
    sizes, unread = in_worker(_outline, name, file)
    about_file = []
    if unread:
        about_file = logged(f"{name} has attached files that are not read: {', '.join(unread)[:500]}; give them too")

    def page(number: int) -> Picture:
        title = page_name(name, number, len(sizes))
        if not (outline := sizes[number - 1]):
            raise QvlError(f"{title} is damaged; leave that page out, or save the PDF anew")
        size, points = outline

        def drawn(_: Image.Resampling | None, sizes: Sequence[Size]) -> Image.Image:
            return in_worker(_draw, title, file, number, sizes[-1])

        def text() -> str:
            with contextlib.suppress(QvlError):  # the text is optional: it supplies drafts, and hints at conventions
                return in_worker(_text_layer, title, file, number)
            return ""

        @functools.cache
        def examined() -> tuple[Size | None, list[str]]:
            scan_size, warnings = in_worker(_examine, title, file, number)
            return scan_size, logged(*warnings)

        return Picture(
            title,
            size,
            file.key + b"%d" % number,
            lambda: drawn(None, [size]),
            number,
            resizer=drawn,
            decodes_small=True,
            text=text,
            scan_size=lambda: examined()[0],
            points=points,
            words=functools.cache(lambda: in_worker(_words, title, file, number, size)),
            navigation=lambda: in_worker(_navigation, title, file, number),
            warnings=lambda: about_file + examined()[1],
        )

    return Document(name, len(sizes), page)


def _is_cut_off(data: bytes) -> bool:
    """Return whether objects may be missing. PDFium would repair such a file, and render what is missing as white.

    The objects of a PDF, and those of each update to it, are followed by a trailer, `startxref` and `%%EOF`. Some
    programs leave out the last of those, and any of them shows that the objects are complete.
    """
    end = max(data.rfind(mark) for mark in (b"%%EOF", b"startxref", b"trailer"))
    return end < 0 or bool(re.search(rb"\d obj\b", data[end:]))


class _Page(NamedTuple):
    """Where to find a page: in the file itself, or in a document of its portfolio."""

    pdf: Any
    number: int  # from 0
    unit: float  # its /UserUnit, the points in one unit of its coordinates


def editable(data: bytes, pdf: Any = None) -> Any:
    """Return pypdf's reader of a file, with the pages that PDFium's document `pdf` has, or None. Use it in a worker.

    Where pypdf cannot repair or decrypt the file, it reads a copy that PDFium has saved.
    """
    import pypdf
    from pypdfium2 import PdfDocument, raw

    pdf = PdfDocument(data) if pdf is None else pdf
    for resaved in (False, True):
        with contextlib.suppress(Exception):  # a damaged file can raise anything
            file = io.BytesIO(b"" if resaved else data)
            if resaved:
                pdf.save(file, flags=raw.FPDF_REMOVE_SECURITY)
            reader = pypdf.PdfReader(file)
            if not reader.is_encrypted and len(reader.pages) == len(pdf):
                return reader
    return None


def _structure(data: bytes, pdf: Any) -> tuple[list[float], bool]:
    """Return each page's /UserUnit, and whether the file is a portfolio. PDFium reports neither, so pypdf is asked."""
    with contextlib.suppress(Exception):
        reader = editable(data, pdf)
        units = [float(page.user_unit) for page in reader.pages]
        return [unit if unit > 0 else 1 for unit in units], "/Collection" in reader.root_object
    return [1] * len(pdf), False


def _pages_in(data: bytes, depth: int = 0) -> tuple[list[_Page], list[str]]:
    """Open a PDF, and return its pages and the names of the attached files that are not read.

    The pages of a portfolio are its cover's, followed by those of each PDF in it.
    """
    from pypdfium2 import PdfDocument, PdfiumError, raw

    pdf = PdfDocument(data)
    if pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:  # its pages only say that another viewer is needed
        raise QvlError("it is a dynamic XFA form, which PDFium cannot draw; print it to a plain PDF")
    pdf.init_forms()
    units, is_portfolio = _structure(data, pdf)
    pages = [_Page(pdf, number, unit) for number, unit in enumerate(units)]
    unread = []
    for attachment in map(pdf.get_attachment, range(pdf.count_attachments())):
        title = attachment.get_name()
        with contextlib.suppress(PdfiumError, QvlError):
            content = bytes(attachment.get_data()) if is_portfolio and depth < MAX_NESTING else b""
            if format_of(content) == "pdf" and not _is_cut_off(content):
                more_pages, more_unread = _pages_in(content, depth + 1)
                pages += more_pages
                unread += more_unread
                continue
        if is_portfolio or not title.lower().endswith(_FOR_PROGRAMS):
            unread.append(title)
    return pages, unread


@functools.lru_cache(1)
def _contents(data: bytes) -> tuple[list[_Page], list[str]]:
    """Keep the latest file open. This runs only in a worker, which has one thread."""
    return _pages_in(data)


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    """Turn the errors inside the block into a `QvlError` that names the file."""
    from pypdfium2 import PdfiumError, raw

    try:
        yield
    except QvlError as error:
        raise QvlError(f"cannot read {name}: {error}") from None
    except PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise QvlError(f"{name} is an encrypted PDF; open it with its password, and save a copy without") from None
        raise QvlError(f"{name} is a damaged PDF, or has no pages ({error}); check the file") from None


@contextlib.contextmanager
def _loaded(name: str, data: bytes, number: int) -> Iterator[Any]:
    """Yield PDFium's page with this number, which counts from 1."""
    with _reading(name):
        place = _contents(data)[0][number - 1]
        with contextlib.closing(place.pdf[place.number]) as page:
            yield page


def _size_at(place: _Page, pixels_per_unit: float) -> Size:
    """Return a page's size in pixels, after rotation and cropping. A huge page gets a lower resolution."""
    width, height = place.pdf.get_page_size(place.number)
    scale = min(pixels_per_unit, math.sqrt(LARGE_PIXELS / max(width * height, 1)))
    return max(1, round(width * scale)), max(1, round(height * scale))


def _outline(name: str, data: bytes) -> tuple[list[tuple[Size, tuple[float, float]] | None], list[str]]:
    """Return each page's size in pixels and in points, or None if it is damaged, and the attached files not read."""
    from pypdfium2 import PdfiumError

    def size_of(place: _Page) -> tuple[Size, tuple[float, float]] | None:
        try:
            width, height = (round(side * place.unit, 2) for side in place.pdf.get_page_size(place.number))
            return _size_at(place, PIXELS_PER_POINT * place.unit), (width, height)
        except PdfiumError:
            return None

    with _reading(name):
        pages, unread = _contents(data)
        return [*map(size_of, pages)], unread


def _examine(name: str, data: bytes, number: int) -> tuple[Size | None, list[str]]:
    """Return a page's size at the resolution of its scan, if it has one, and its warnings."""
    with _loaded(name, data, number) as page:
        place = _contents(data)[0][number - 1]
        resolution = scan_resolution(page)
        warnings = [
            f"{name} has {count} characters in the font {font}, which is neither in the file nor on this machine, so "
            "they are blank; install a font for that script, such as Noto's, or save the PDF with its fonts embedded"
            for font, count in missing_fonts(page, place.number).items()
        ]
        return _size_at(place, resolution) if resolution else None, warnings


def _text_layer(name: str, data: bytes, number: int) -> str:
    with _loaded(name, data, number) as page:
        return str(page.get_textpage().get_text_bounded())[:MAX_CHARACTERS].replace("\r\n", "\n")


def _words(name: str, data: bytes, number: int, size: Size) -> list[Word]:
    scale = math.sqrt(min(max(math.prod(size), WORDS_PIXELS[0]), WORDS_PIXELS[1]) / math.prod(size))
    size = math.ceil(size[0] * scale), math.ceil(size[1] * scale)
    with _loaded(name, data, number) as page:
        return words_of(page, size, functools.partial(_rendered, page, size))


_bookmarks = functools.lru_cache(1)(bookmarks_of)


def _navigation(name: str, data: bytes, number: int) -> tuple[list[Bookmark], list[Link]]:
    with _loaded(name, data, number) as page:
        place = _contents(data)[0][number - 1]
        return _bookmarks(place.pdf).get(place.number, []), links_of(page)


def _rendered(page: Any, size: Size) -> Image.Image:
    """Render a page at exactly `size`. This uses the raw API, since pypdfium2's `render` scales both sides alike."""
    from pypdfium2 import PdfBitmap, raw

    bitmap = PdfBitmap.new_native(*size, raw.FPDFBitmap_BGRx)
    bitmap.fill_rect((255, 255, 255, 255), 0, 0, *size)
    target = bitmap, page, 0, 0, *size, 0, raw.FPDF_ANNOT
    raw.FPDF_RenderPageBitmap(*target)
    if forms := page.pdf.formenv:
        raw.FPDF_RemoveFormFieldHighlight(forms)
        raw.FPDF_FFLDraw(forms, *target)
    return Image.frombytes("RGB", size, bitmap.buffer, "raw", "BGRX", bitmap.stride)


def _draw(name: str, data: bytes, number: int, size: Size) -> Image.Image:
    from pypdfium2 import raw

    with _loaded(name, data, number) as page:
        pixels = _rendered(page, size)
        # PDFium silently skips an image that it cannot decode. So if the page came out in one colour, decode each of
        # its images separately, which raises an error for a damaged one.
        if pixels.getcolors(1):
            for scan in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
                scan.get_bitmap()
        return pixels
