"""Makes the searchable copy of a PDF. It keeps a signature, and refuses what it cannot keep."""

import io
from collections.abc import Mapping
from typing import Any

from pypdf import PdfWriter

from qvl.errors import QvlError
from qvl.media.pdf import editable
from qvl.ocr.searchable.layers import Layer, add_layers
from qvl.ocr.searchable.objects import copied


def searchable_copy(name: str, data: bytes, layers: Mapping[int, Layer]) -> bytes:
    """Return a PDF with these layers, by page number. It runs in a worker, since a damaged file may hang a parser."""
    from pypdfium2 import PdfDocument, raw

    pdf = PdfDocument(data)
    remedy = "so it gets no searchable PDF; use its Markdown, or give a copy that is printed to PDF"
    if raw.FPDF_GetSecurityHandlerRevision(pdf) != -1:
        raise QvlError(f"{name} is restricted by a password, which a changed copy would lose, {remedy}")
    reader: Any = editable(data, pdf)
    if reader is None:
        raise QvlError(f"{name} is too damaged to be copied; save it anew")
    if max(layers) > len(reader.pages):
        raise QvlError(f"{name} is a portfolio, whose attached PDFs cannot be given text; save them one by one")
    if raw.FPDF_GetSignatureCount(pdf) <= 0 and b"/ByteRange" not in data:
        writer = PdfWriter(clone_from=reader)
        writer.pdf_header = max(reader.pdf_header, "%PDF-1.4")
    elif "/DocMDP" in copied(reader.root_object.get("/Perms")):
        raise QvlError(f"{name} is certified by a signature that allows no change to its pages, {remedy}")
    elif reader.stream.getvalue() != data or reader.xref_index:
        raise QvlError(f"{name} is signed, and needs a repair that would break the signature, {remedy}")
    else:  # the signed bytes stay, and the changes follow them (PDF 1.7, 7.5.6)
        writer = PdfWriter(reader, incremental=True)
    add_layers(writer, layers)
    writer.write(written := io.BytesIO())
    return written.getvalue()
