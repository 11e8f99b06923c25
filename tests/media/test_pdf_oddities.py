"""PDFs that a viewer shows in full, although PDFium alone would give less. reportlab and pypdf write them."""

import io

import numpy as np
import pypdf
import pypdfium2
import pytest
from PIL import Image
from pypdf.generic import DictionaryObject, FloatObject, NameObject
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase import cidfonts, pdfdoc, pdfmetrics

import qvl
from qvl.media.pictures import DecodeOptions
from qvl.media.sources import open_media, open_picture
from qvl.system import workers
from tests.media.test_documents import PAGES, drawn, ink
from tests.support.checkpoints import picture
from tests.support.media import pdf_of, tiff_of
from tests.support.prompts import built

SCAN = picture(448, 280)


def edited(data, edit):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(data))
    edit(writer)
    writer.write(file := io.BytesIO())
    return file.getvalue()


def prompt_for(model, *media):
    return built(model, "", media)


def scanned(dpi, draw=lambda canvas, *size: canvas.drawImage(ImageReader(SCAN), 0, 0, *size)):
    size = [side * 72 / dpi for side in SCAN.size]
    return drawn(lambda canvas: draw(canvas, *size), size)


def in_strips(canvas, width, height):
    for number in range(10):
        strip = SCAN.crop((0, 28 * number, 448, 28 * number + 28))
        canvas.drawImage(ImageReader(strip), 0, height * (9 - number) / 10, width, height / 10)


def in_a_form(canvas, width, height):
    canvas.beginForm("scan", 0, 0, 4 * width, 4 * height)
    canvas.drawImage(ImageReader(SCAN), 0, 0, 4 * width, 4 * height)
    canvas.endForm()
    canvas.scale(0.25, 0.25)
    canvas.doForm("scan")


@pytest.mark.parametrize("cut_at", [b"", b"%%EOF", b"startxref"])
def test_a_user_unit_scales_its_own_page(cut_at):
    def in_units_of_four_points(writer):
        writer.pages[1].scale_by(0.25)
        writer.pages[1][NameObject("/UserUnit")] = FloatObject(4)

    data = edited(pdf_of(PAGES), in_units_of_four_points)
    pages = open_media(data[: data.rindex(cut_at)])
    assert [each.pixels().tobytes() for each in pages] == [each.tobytes() for each in PAGES]


@pytest.mark.parametrize("data", [scanned(288), scanned(576, in_strips), scanned(288, in_a_form)], ids=range(3))
def test_a_scan_is_read_as_the_picture_that_it_is(model, data):
    np.testing.assert_array_equal(model.logits("", data), model.logits("", SCAN))


def test_a_scans_boxes_stay_at_two_pixels_to_a_point(model):
    [size] = model.generate("", scanned(288), max_tokens=0).pictures
    assert (size.original, size.read_at) == ((224, 140), (448, 280))


def test_a_fine_logo_does_not_raise_a_pages_resolution(model):
    logo = drawn(lambda canvas: canvas.drawImage(ImageReader(SCAN), 0, 0, 32, 20), (112, 70))
    assert prompt_for(model, logo).pictures[0].read_at == (224, 140)


def test_scans_keep_within_the_budget_and_leave_room_in_the_context(qwen2):
    assert prompt_for(qvl.load(qwen2.model, qwen2.mmproj, image_max_tokens=90), scanned(288)).pictures[0].tokens == 84
    result = qvl.load(qwen2.model, qwen2.mmproj, ctx_size=300).generate("", [scanned(288)] * 2, max_tokens=1)
    assert [each.tokens for each in result.pictures] == [40, 40] and "read at 144 dpi" in result.warnings[0]


def test_a_long_page_gets_what_the_budget_allows_or_a_warning(model):
    receipt = prompt_for(model, drawn(lambda canvas: None, (84, 8400)))
    assert receipt.pictures[0].read_at == (168, 16800) and not receipt.all_warnings()
    for source, fact in [
        (drawn(lambda canvas: None, (612, 14400)), "very long, and is read at 30%"),
        (Image.new("RGB", (1080, 20000)), "very long"),
        (drawn(lambda canvas: None, (2384, 3370)), "very large"),
    ]:
        assert fact in prompt_for(model, source).all_warnings()[0]


def test_a_portfolio_has_the_pages_of_its_documents(model, caplog):
    def holding(files, collection=True):
        def edit(writer):
            for name, content in files.items():
                writer.add_attachment(name, content)
            if collection:
                writer.root_object[NameObject("/Collection")] = DictionaryObject()

        return edited(pdf_of(PAGES[:1]), edit)

    files = {"a.pdf": pdf_of(PAGES[1:]), "b.pdf": holding({"c.pdf": pdf_of(PAGES[2:])})}
    want = [*PAGES, PAGES[0], PAGES[2]]
    assert [each.pixels().tobytes() for each in open_media(holding(files))] == [each.tobytes() for each in want]
    assert not open_picture(holding({"factur-x.xml": b"<a/>"}, collection=False)).warnings() and not caplog.text
    for data, names in [
        (holding({"a.docx": b"PK", "b.pdf": pdf_of(PAGES, encrypt="x")}), "a.docx, b.pdf"),
        (holding(files, collection=False), "a.pdf, b.pdf"),
    ]:
        [warning] = model.generate("", data, max_tokens=1).warnings
        assert f"not read: {names}" in warning and warning in caplog.text


@pytest.mark.parametrize("mark", [b"%%EOF", b"OF", b"startxref"])
def test_a_file_that_lacks_only_its_last_lines(mark):
    data = pdf_of(PAGES)
    assert [each.pixels().tobytes() for each in open_media(data[: data.rindex(mark)])] == [
        each.tobytes() for each in PAGES
    ]


def test_text_is_drawn_or_its_missing_font_is_named(model):
    def page(font, words, mode=0, angle=0, annotation=False):
        def draw(canvas):
            if annotation:
                canvas.beginForm("look")
            canvas.rotate(angle)
            text = canvas.beginText(10, 40)
            text.setFont(font, 20)
            text.setTextRenderMode(mode)
            text.textOut(words)
            canvas.drawText(text)
            if annotation:
                canvas.endForm()
                look = pdfdoc.PDFDictionary({"N": pdfdoc.PDFObjectReference(pdfdoc.xObjectName("look"))})
                kind = pdfdoc.PDFName("FreeText")
                canvas._addAnnotation(
                    pdfdoc.PDFDictionary({"Subtype": kind, "Rect": pdfdoc.PDFArray([0, 0, 200, 100]), "AP": look})
                )

        return drawn(draw)

    pdfmetrics.registerFont(cidfonts.UnicodeCIDFont("STSong-Light"))
    is_blank = not ink(page("STSong-Light", "应付金额"))  # it depends on this machine's fonts
    for words, how in [("No. 1 ", {}), ("", {"angle": 2}), ("", {"angle": -90}), ("", {"annotation": True})]:
        warnings = model.generate("", page("STSong-Light", words + "应付金额", **how), max_tokens=1).warnings
        assert ["4 characters in the font STSong-Light" in each for each in warnings] == [True] * is_blank, how
    slanted = open_picture(data := page("Helvetica", "Total", angle=10))
    assert not slanted.warnings()
    np.testing.assert_array_equal(slanted.pixels(), pypdfium2.PdfDocument(data)[0].render(2).to_pil().convert("RGB"))
    for data in (page("Helvetica", "a _ — | é"), page("STSong-Light", "应付金额", mode=3)):
        assert not open_picture(data).warnings()


def test_pages_beyond_the_end_are_in_the_result(model):
    assert "page 7 is left out" in model.generate("", pdf_of(PAGES), pages="1,7", max_tokens=1).warnings[0]


@pytest.mark.parametrize("make", [pdf_of, tiff_of])
def test_a_document_goes_to_a_worker_only_once(make, monkeypatch):
    sent, send = [], workers.send
    monkeypatch.setattr(workers, "send", lambda pipe, request: (sent.append(len(request)), send(pipe, request)))
    monkeypatch.setattr(workers, "MAX_CALLS", 10)
    pictures = [picture(84, 56, seed) for seed in range(100, 130)]
    pages = open_media(data := make(pictures), decode_options=DecodeOptions(isolated=True))
    assert [each.pixels().tobytes() for each in pages] == [each.tobytes() for each in pictures]
    assert len(data) < sum(sent) < 2.2 * len(data)  # twice, if the worker reaches its limit on calls


@pytest.mark.parametrize("options", [{}, {"compression": "tiff_lzw"}, {"big_tiff": True}], ids=str)
def test_a_tiffs_pages_open_in_any_order(options):
    pages = open_media(tiff_of(PAGES, **options))
    assert [pages[at].pixels().tobytes() for at in (2, 0, 1)] == [PAGES[at].tobytes() for at in (2, 0, 1)]
