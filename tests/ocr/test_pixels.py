"""What is decided without a model: whether a page is blank, and which way up it is."""

import io

import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from qvl.media.sources import open_picture
from qvl.ocr.ink import Ink
from qvl.ocr.orientation import likely_rotations
from qvl.ocr.sheet import drawn
from tests.support.checkpoints import picture
from tests.support.scans import paper, scan
from tools.draw_invoice import draw_invoice
from tools.draw_report import draw_report


def as_jpeg(page):
    page.save(file := io.BytesIO(), "JPEG", quality=60)
    return Image.open(file).convert("RGB")


def written(text, size, colour="black", ground="white", at=(600, 1650)):
    page = Image.new("RGB", (1240, 1754), ground)
    ImageDraw.Draw(page).text(at, text, colour, ImageFont.load_default(size))
    return page


@pytest.mark.parametrize("size", [(1240, 1754), (2480, 3508)])
def test_an_old_sheet_is_blank_until_it_has_a_pencilled_note(size):
    assert Ink(paper(size)).is_blank and Ink(as_jpeg(paper(size))).is_blank
    assert not Ink(paper(size, "call Tue")).is_blank and not Ink(as_jpeg(paper(size, "42", 40))).is_blank


def test_what_is_not_blank():
    assert all(Ink(Image.new("RGB", size, ground)).is_blank for size in ((1, 1), (900, 3)) for ground in ("white", 0))
    pages = {
        "one small digit": written("7", 20),
        "small print": written("see overleaf", 9),
        "a note at the very edge": written("paid 3 May", 22, at=(2, 2)),
        "white on black": written("End", 22, "white", "black"),
        "yellow on white": written("End", 22, "yellow"),
        **{f"black on {each}": written("End", 22, "black", each) for each in ("yellow", "orange", "red", "blue")},
        "red on yellow": written("End", 22, "red", "yellow"),
        "green on black": written("End", 22, "lime", "black"),
        "noise": picture(84, 56),
        "a word that fills the picture": written("Paid", 60, at=(0, 0)).crop((4, 14, 112, 60)),
    }
    assert [name for name, page in pages.items() if Ink(page).is_blank] == []


@pytest.mark.parametrize("turn", [0, 90, 180, 270])
def test_pages_are_turned_upright(turn, tmp_path):
    """Pillow's own font, which the first four are drawn in, was not among those of the training."""
    draw_report(tmp_path / "report.pdf")
    pages = [
        scan(),
        draw_invoice(),
        written("\n".join(["DELIVERY NOTE FOR THE NORTHERN QUAY"] * 5), 26, at=(90, 90)),
        written("\n".join(f"{37 * row**3:,}.50    {row * 7919}" for row in range(20)), 26, at=(90, 90)),
        as_jpeg(drawn(open_picture(tmp_path / "report.pdf")).rotate(2, fillcolor="white").filter(ImageFilter.SMOOTH)),
    ]
    assert [likely_rotations(Ink(each.rotate(turn, expand=True))) for each in pages] == [[turn]] * len(pages)


def test_a_page_without_letters_is_left_as_it_is():
    assert [likely_rotations(Ink(each))[0] for each in (paper(), picture(400, 300), written("7", 20))] == [0, 0, 0]
