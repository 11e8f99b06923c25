"""The searchable PDF, as PDFium finds and draws it."""

import io
import json
import re
from pathlib import Path

import numpy as np
import pypdf
import pypdfium2
import pytest
from PIL import Image, ImageCms, ImageDraw, TiffImagePlugin
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from qvl.ocr.searchable.objects import added, as_pdf
from tests.support.media import pdf_of, tiff_of
from tests.support.scans import ANSWER, CORNERS, FONT, LINES, SIZE, box_of, scan, script_pages
from tests.support.typeset import SHIFTED, misnamed

TEXT = " ".join(LINES)


def rendered(source):
    document = pypdfium2.PdfDocument(source)
    return [np.asarray(page.render(scale=2).to_pil().convert("RGB")) for page in document]


def found_at(path, word, number=0):
    """The middle of a word, in pixels of `rendered`."""
    page = pypdfium2.PdfDocument(path)[number]
    text = page.get_textpage()
    start, count = text.search(word).get_next()
    boxes = np.array([text.get_charbox(each, loose=True) for each in range(start, start + count)])
    bitmap = page.render(scale=2)
    return bitmap.get_posconv(page).to_bitmap(boxes[:, 0::2].mean(), boxes[:, 1::2].mean())


def assert_searchable(path, turn, number=0):
    """Each word is found on its own pixels, on a page that shows `scan()` turned anticlockwise."""
    for word in ("harbour", "before", "northern", "spring", "expense"):
        where = Image.new("1", SIZE)
        where.paste(1, [*map(round, box_of(word))])
        assert where.rotate(turn, expand=True).getpixel(found_at(path, word, number)), word


@pytest.mark.slow
@pytest.mark.parametrize("turn", [0, 90, 180, 270])
def test_a_turned_scan_is_read_upright_and_searched_where_it_stands(ocr, asked, turn):
    """The file itself is also rotated and cropped, and its content leaves a transform behind."""
    page = scan().rotate(turn + 90, expand=True)
    canvas = Canvas(data := io.BytesIO(), (600, 600))
    canvas.translate(30, 40)
    canvas.drawImage(ImageReader(page), 0, 0, page.width / 2, page.height / 2)
    canvas.save()
    writer = pypdf.PdfWriter(clone_from=data)
    writer.pages[0].rotate(90).cropbox = pypdf.generic.RectangleObject(
        [30, 40, 30 + page.width / 2, 40 + page.height / 2]
    )
    writer.add_outline_item(title="Start", page_number=0)
    writer.write("scans/a.pdf")
    assert ocr("--format", "md,json,pdf").status == 0
    [read] = json.loads(Path("out/a.json").read_text("utf-8"))["pages"]
    assert read["rotation"] == turn and read["warnings"] == []
    seen = np.asarray(asked[0].prompt.spans[0].medium.pixels(), int)
    assert np.abs(seen - scan()).mean() < 3
    [before], [after] = rendered("scans/a.pdf"), rendered("out/a.pdf")
    assert np.array_equal(before, after) and pypdf.PdfReader("out/a.pdf").outline[0].title == "Start"
    left, top, right, bottom = (round(2 * each) for each in read["blocks"][1]["box"])
    assert (before[top + 2 : bottom - 2, left + 2 : right - 2] == (0, 0, 255)).all() and (right - left) * (
        bottom - top
    ) > 27000
    assert_searchable("out/a.pdf", turn)


def test_pictures_become_pdfs_with_their_own_pixels(ocr, asked):
    sideways = Image.Exif()
    sideways[0x0112] = 6
    scan().rotate(90, expand=True).save("scans/photo.jpg", exif=sideways, dpi=(144, 144))
    pages = [scan("1"), scan("2").convert("L"), scan("3").convert("1")]
    Path("scans/fax.tif").write_bytes(tiff_of(pages, dpi=(144, 144)))
    assert ocr("--format", "pdf").status == 0
    assert Path("scans/photo.jpg").read_bytes() in Path("out/photo.pdf").read_bytes()
    assert all(
        np.array_equal(got, page.convert("RGB")) for got, page in zip(rendered("out/fax.pdf"), pages, strict=True)
    )
    assert_searchable("out/photo.pdf", 0)
    assert_searchable("out/fax.pdf", 0, number=1)


def test_text_without_boxes_is_placed_by_page(ocr, monkeypatch):
    words = ["Gr\u00f6\u00dfe", "\u6e2f\u53e3", "\U0001d465", "(a\\b)"]
    words += TEXT.split()[4:]
    script_pages(monkeypatch, "# " + " ".join(words))
    scan().save("scans/a.png")
    assert "so it is placed by page" in ocr("--format", "pdf").err
    assert pypdfium2.PdfDocument("out/a.pdf")[0].get_textpage().get_text_bounded().split() == words


def words_in(path):
    return pypdfium2.PdfDocument(path)[0].get_textpage().get_text_bounded().split()


def write_lines(canvas, lines=LINES, **options):
    canvas.setFont("Helvetica", 11.5)
    for (x, y), line in zip(CORNERS, lines, strict=False):
        for word in re.finditer(r"\S+", line):
            canvas.drawString((x + FONT.getlength(line[: word.start()])) / 2, 239 - y / 2, f"{word[0]} ", **options)


def draw_scan(canvas):
    canvas.drawImage(ImageReader(scan()), 0, 0, 310, 250)


POOR = ["Tlie harbonr handled rnore tirnber tlian before,", "aud the northem qnay was bnsiest in spriug.", "Sllt"]


def poor_ocr_in_a_form(canvas):
    canvas.beginForm("old")
    write_lines(canvas, POOR, mode=3)
    canvas.endForm()
    draw_scan(canvas)
    canvas.doForm("old")


def poor_ocr_with_a_visible_space(canvas):
    draw_scan(canvas)
    canvas.addLiteral(f"BT /F1 11.5 Tf 3 Tr 25 189 Td ({POOR[0]}) Tj 0 Tr 0 -180 Td ( ) Tj ET")


def a_typed_line_on_a_scan(canvas):
    canvas.drawImage(ImageReader(scan().crop((0, 134, 620, 500))), 0, 0, 310, 183)
    write_lines(canvas, LINES[:1])


@pytest.mark.parametrize(
    ("steps", "is_changed"),
    [
        ([write_lines], False),
        ([draw_scan, lambda canvas: write_lines(canvas, mode=3)], False),
        ([draw_scan, lambda canvas: canvas.drawString(5, 5, "i", 3)], True),
        ([draw_scan, lambda canvas: write_lines(canvas, POOR, mode=3)], True),
        ([lambda canvas: write_lines(canvas, POOR), draw_scan], True),
        ([poor_ocr_in_a_form], True),
        ([poor_ocr_with_a_visible_space], True),
        ([a_typed_line_on_a_scan], True),
    ],
    ids=[
        "typed",
        "good OCR",
        "a stray letter",
        "poor OCR",
        "poor OCR under the scan",
        "in a form",
        "one object",
        "mixed",
    ],
)
def test_each_word_is_found_once(ocr, asked, steps, is_changed):
    canvas = Canvas("scans/a.pdf", (310, 250))
    for step in steps:
        step(canvas)
    canvas.save()
    assert ocr("--format", "pdf").status == 0
    assert (Path("out/a.pdf").read_bytes() != Path("scans/a.pdf").read_bytes()) == is_changed
    assert sorted(words_in("out/a.pdf")) == sorted(TEXT.split())
    assert np.array_equal(rendered("out/a.pdf"), rendered("scans/a.pdf"))
    assert_searchable("out/a.pdf", 0)


def test_a_searchable_pdf_may_be_read_again(ocr, monkeypatch):
    answers = [ANSWER]
    script_pages(monkeypatch, lambda _: answers[0])
    scan().save("scans/a.png")
    ocr("--format", "pdf")
    Path("out/a.pdf").rename("scans/b.pdf")
    answers[0] = ANSWER.replace("timber", "lumber")
    assert ocr("--format", "pdf").status == 0
    assert sorted(words_in("out/b.pdf")) == sorted([*TEXT.split(), "lumber"])


def test_over_a_garbled_font(ocr, asked):
    write_lines(canvas := Canvas(io.BytesIO(), (310, 250)))
    Path("scans/a.pdf").write_bytes(misnamed(canvas.getpdfdata(), "Helvetica", SHIFTED))
    assert ocr("--format", "pdf").status == 0 and TEXT in " ".join(words_in("out/a.pdf"))
    assert np.array_equal(rendered("out/a.pdf"), rendered("scans/a.pdf"))


def signed(certifies):
    """The structure of a signature, without its cryptography."""
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(pdf_of([scan()])))
    value = added(writer, {"Type": "/Sig", "Filter": "/Adobe.PPKLite", "ByteRange": [0, 1, 2, 3]})
    form = {"SigFlags": 3, "Fields": [added(writer, {"FT": "/Sig", "V": value})]}
    writer.root_object.update(as_pdf({"AcroForm": form} | ({"Perms": {"DocMDP": value}} if certifies else {})))
    return writer


def test_a_signed_revision_is_kept(ocr, asked):
    signed(False).write("scans/a.pdf")
    assert ocr("--format", "pdf").status == 0
    assert Path("out/a.pdf").read_bytes().startswith(Path("scans/a.pdf").read_bytes())
    assert_searchable("out/a.pdf", 0)


@pytest.mark.parametrize("cause", ["certified by a signature", "restricted by a password"])
def test_a_protected_pdf_is_not_stripped(ocr, asked, cause):
    writer = signed(True) if "certified" in cause else pypdf.PdfWriter(clone_from=io.BytesIO(pdf_of([scan()])))
    if "restricted" in cause:
        writer.encrypt("", "owner")
    writer.write("scans/a.pdf")
    done = ocr("--format", "md,pdf")
    assert done.status == 3 and cause in done.err and not Path("out/a.pdf").exists()
    assert TEXT in Path("out/a.md").read_text("utf-8")


def test_each_page_has_its_true_size(ocr, asked):
    with TiffImagePlugin.AppendingTiffWriter("scans/a.tif", new=True) as file:
        for mark, dpi in {"1": (200, 200), "2": (400, 400), "3": (200, 400)}.items():
            scan(mark).resize((620 * dpi[0] // 200, 500 * dpi[1] // 200)).save(file, "TIFF", dpi=dpi)
            file.newFrame()
    assert ocr("--format", "pdf").status == 0
    assert [each.get_size() for each in pypdfium2.PdfDocument("out/a.pdf")] == [pytest.approx((223.2, 180))] * 3
    assert {round(each.prompt.pictures[0].original[0] / each.prompt.pictures[0].original[1], 2) for each in asked} == {
        1.24
    }


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_a_colour_profile_is_kept(ocr, asked, suffix):
    """This profile swaps red and blue, so the figure is red to a viewer."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"tXYZ", 1).replace(b"bXYZ", b"rXYZ", 1).replace(b"tXYZ", b"bXYZ", 1)
    scan().save(f"scans/a.{suffix}", icc_profile=swapped, dpi=(144, 144))
    assert ocr("--format", "pdf").status == 0
    assert rendered("out/a.pdf")[0][375, 400].tolist() == pytest.approx([255, 0, 0], abs=8)


def test_right_to_left(ocr, monkeypatch):
    words = [
        "\u05d4\u05de\u05d7\u05d9\u05e8",
        "17%",
        "(\u05d4\u05d7\u05d3\u05e9)",
        "\u05d4\u05d5\u05d0",
        "$250",
        "\u05d0\u05d7\u05d3",
    ]
    script_pages(monkeypatch, f'<p data-bbox="70 190 930 270">{" ".join(words)}</p>')
    page = scan()
    page.paste("white", (0, 134, *SIZE))
    page.save("scans/a.png")
    ocr("--format", "pdf")
    assert words_in("out/a.pdf") == words


def test_columns_of_japanese(ocr, monkeypatch):
    text = "".join(map(chr, range(0x4E00, 0x4E18)))
    script_pages(monkeypatch, f'<p data-bbox="600 180 860 800">{text}</p>')
    page = Image.new("RGB", SIZE, "white")
    corners = [(500 - 60 * (at // 8), 100 + 36 * (at % 8)) for at in range(24)]
    for x, y in corners:
        ImageDraw.Draw(page).rectangle((x, y, x + 29, y + 29), outline="black", width=3)
    page.save("scans/a.png", dpi=(144, 144))
    assert ocr("--format", "pdf", "--rotate", 0).status == 0
    for at in (1, 12, 22):
        assert found_at("out/a.pdf", text[at]) == pytest.approx(np.add(corners[at], 15), abs=15)
