"""PDFs with real text, and what a reader's answer becomes when it is checked against one."""

import io

import pypdf
from pypdf.generic import NameObject, StreamObject
from reportlab.pdfgen.canvas import Canvas

from qvl.media.sources import open_picture
from qvl.ocr.readers import READERS
from qvl.ocr.sheet import Sheet
from qvl.ocr.text_layer.check import checked

SIDE = 500  # points, so that a place in DocTags is a place on the page


class Typeset(Canvas):
    """A square page on which `y` counts from the top."""

    def __init__(self):
        super().__init__(io.BytesIO(), (SIDE, SIDE))

    def lines(self, x, y, *lines, font="Helvetica", size=10, **options):
        """Write lines with the first baseline at `y`, and return their box."""
        self.setFont(font, size)
        for number, line in enumerate(lines):
            self.drawString(x, SIDE - y - 1.2 * size * number, line, **options)
        width = max(self.stringWidth(each, font, size) for each in lines)
        return x - 1, y - size, x + width + 1, y + 1.2 * size * (len(lines) - 1) + 3

    def grid(self, xs, y, rows):
        """Write a table whose cells may have several lines, and return its box."""
        top = y
        for row in rows:
            for x, cell in zip(xs, row, strict=True):
                self.lines(x, y, *cell.split("\n"))
            y += 18 + 12 * max(cell.count("\n") for cell in row)
        return xs[0] - 2, top - 12, xs[-1] + 80, y - 12

    def bar(self, left, top, right, bottom, colour="black"):
        self.saveState()
        self.setFillColor(colour)
        self.rect(left, SIDE - bottom, right - left, bottom - top, stroke=0, fill=1)
        self.restoreState()


def misnamed(data, font, names):
    """Return a PDF in which a font names some of its characters wrongly."""
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(data))
    pairs = [f"<{code:02X}> <{ord(names.get(chr(code), chr(code))):04X}>" for code in range(32, 127)]
    cmap = StreamObject()
    ranges = f"1 begincodespacerange <00> <FF> endcodespacerange 95 beginbfchar {' '.join(pairs)} endbfchar"
    cmap.set_data(f"/CIDInit /ProcSet findresource begin 12 dict begin begincmap {ranges} endcmap end end".encode())
    for each in writer.pages[0]["/Resources"]["/Font"].values():
        if each["/BaseFont"] == f"/{font}":
            each.get_object()[NameObject("/ToUnicode")] = writer._add_object(cmap)
    writer.write(file := io.BytesIO())
    return file.getvalue()


SHIFTED = {chr(code): chr(code + 1) for code in range(ord("A"), ord("z"))}


def tag(name, box, text):
    return f"<{name}>{''.join(f'<loc_{round(each)}>' for each in box)}{text}</{name}>\n"


def otsl(box, rows):
    cells = ("".join(f"<fcel>{cell}" if cell else "<ecel>" for cell in row) + "<nl>" for row in rows)
    return tag("otsl", box, "".join(cells))


def corrected(pdf, answer, reader="docling"):
    data = pdf if isinstance(pdf, bytes) else pdf.getpdfdata()
    blocks = READERS[reader].parse(f"<doctag>{answer}</doctag>" if reader == "docling" else answer, (SIDE, SIDE))
    return checked(blocks, Sheet(open_picture(data), 0)).blocks
