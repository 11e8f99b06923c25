"""The model gives the structure, and the PDF the letters. What each page was typeset with is the reference."""

import io

import pypdf
import pytest
from reportlab.lib.utils import ImageReader

from qvl.media.pdf_words import Word
from qvl.media.sources import open_picture
from qvl.ocr.text_layer.spelling import rows_of
from tests.support.scans import LINES, scan
from tests.support.typeset import SHIFTED, SIDE, Typeset, corrected, misnamed, otsl, tag

FIRST = ("The harbour office confirms that the mooring fee of 1,250.00", "is payable before the first of April.")
SECOND = ("Cadmium (Cd) has the number 37853-59-1 in the register,", "which the inspector signed on Monday.")
THIRD = ("Late payment forfeits the berth for the rest of the season,", "unless the committee decides otherwise.")
ONE, TWO, THREE = map(" ".join, (FIRST, SECOND, THIRD))
MISREAD = TWO.replace("Cd", "Cr").replace("37853", "3853").replace("the inspector ", "") + " Thank you."
ROWS = [["Substance", "Limit", "Number"], ["Cadmium", "100", "7440-43-9"], ["Mercury", "1000", "7439-97-6"]]
ROWS += [["Lead", "1000", "7439-92-1"], ["Chlorine", "900", "7782-50-5"]]


def texts(blocks):
    return [each.text for each in blocks]


def test_misread_dropped_and_invented_words():
    page = Typeset()
    boxes = page.lines(50, 60, "Fees", size=16), page.lines(50, 100, *FIRST), page.lines(50, 150, *SECOND)
    answer = tag("title", boxes[0], "Feet") + tag("text", boxes[1], ONE)
    answer += f"<unordered_list>{tag('list_item', boxes[2], MISREAD)}</unordered_list>"
    blocks = corrected(page, answer + tag("text", (50, 300, 400, 340), "A paragraph that is not on the page."))
    assert [(each.markdown, each.source) for each in blocks] == [("# Fees", "pdf"), (ONE, "pdf"), (f"- {TWO}", "pdf")]


def test_without_boxes_the_markdown_keeps_its_marks():
    page = Typeset()
    page.lines(50, 60, "Harbour fees", size=16)
    boxes = [page.lines(50, y, *lines) for y, lines in ((100, FIRST), (150, SECOND), (200, THIRD))]
    page.grid([50, 200, 300], 260, ROWS)
    page.lines(50, 400, "E = mc2")
    table = "|Substance|Limit|Number|\n|-|-|-|\n|Cadmium|10|7440-43-9|\n|Lead|1000|7439-92-1|\n|Chlorine|900|7782-5-5|"
    misread = MISREAD.replace("register", "**register**")
    blocks = corrected(page, f"## Harbor feet\n\n- {ONE}\n  - {misread}\n\n{table}\n\n$$E = mc^2$$", "markdown")
    marked = TWO.replace("register", "**register**")
    assert [each.markdown for each in blocks[:4]] == ["## Harbour fees", f"- {ONE}", f"    - {marked}", THREE]
    assert texts(blocks[4:]) == ["\n".join(map("\t".join, ROWS)), "E = mc^2"]
    assert blocks[1].box == pytest.approx([each / SIDE for each in boxes[0]], abs=0.01)


def test_what_was_skipped_goes_in_at_its_place():
    page = Typeset()
    page.lines(40, 20, "Harbour News, page 7", size=8)
    title = page.lines(40, 70, "The fees of this year and of the next, in two columns", size=16)
    places = [(x, y) for x in (40, 270) for y in (120, 200, 280)]
    paragraphs = [(f"{ONE[:35]} {n}", f"{TWO[:33]} {n}", f"and that ends part {n}.") for n in range(6)]
    boxes = [page.lines(x, y, *lines) for (x, y), lines in zip(places, paragraphs, strict=True)]
    whole = [*map(" ".join, paragraphs)]
    answer = tag("title", title, "The fees of this year and of the next, in two columns")
    answer += tag("text", (*boxes[0][:3], boxes[0][3] - 12), " ".join(paragraphs[0][:2]))
    blocks = corrected(page, answer + tag("text", boxes[1], whole[1]) + tag("text", boxes[4], whole[4]))
    assert (blocks[0].kind, blocks[0].text, texts(blocks[2:])) == ("header", "Harbour News, page 7", whole)


@pytest.mark.parametrize(
    "read",
    [
        ROWS,
        [ROWS[0], ["Cadmium", "10", "7440-4-9"], *ROWS[2:]],
        [*ROWS[:2], *ROWS[3:]],
        [[row[0], row[2]] for row in ROWS],
        [[row[0], *other[1:]] for row, other in zip(ROWS, [ROWS[0], *ROWS[2:], ROWS[4]], strict=True)],
        [[row[0], " ".join(row[1:])] for row in ROWS],
        [],
        None,
    ],
    ids=["right", "misread", "lost row", "lost column", "shifted", "joined columns", "empty", "skipped"],
)
def test_a_tables_cells(read):
    page = Typeset()
    answer = tag("text", page.lines(50, 60, *FIRST), ONE)
    box = page.grid([50, 200, 300], 130, ROWS)
    [_, table] = corrected(page, answer + (otsl(box, read) if read is not None else ""))
    assert (table.kind, table.text) == ("table", "\n".join(map("\t".join, ROWS)))


def test_a_table_keeps_its_spans_and_its_cells_of_several_lines():
    page = Typeset()
    rows = [["Ship", "Cargo", ""], ["Aurora", "timber and\nrolled steel", "312"], ["Boreas", "grain", "87"]]
    box = page.grid([50, 200, 300], 130, rows)
    read = "<fcel>Ship<fcel>Cargo<lcel><nl><fcel>Aurora<fcel>timber and rolled steel<fcel>812<nl>"
    [table] = corrected(page, tag("otsl", box, read + "<fcel>Boreas<fcel>grain<fcel>87<nl>"))
    assert '<th colspan="2">Cargo</th>' in table.markdown
    assert table.text.endswith("Aurora\ttimber and rolled steel\t312\nBoreas\tgrain\t87")


def test_formulas_keep_their_latex_and_exponents_stay_raised():
    page = Typeset()
    box = page.lines(50, 100, "Take a / b of the timber, which weighs 10")
    page.lines(box[2] - 1, 96, "3", size=7)
    answer = tag("text", (*box[:2], box[2] + 5, box[3]), r"Take $\frac{a}{b}$ of the lumber, which weighs 103")
    answer += tag("formula", page.lines(200, 150, "x2 + 1 = y"), "x^{2} + 1 = y")
    assert texts(corrected(page, answer)) == [
        r"Take $\frac{a}{b}$ of the timber, which weighs 10$^{3}$",
        "x^{2} + 1 = y",
    ]


def test_broken_words_code_and_marks():
    page = Typeset()
    lines = "A well-", "known replace-", "ment for <b>the</b> *old* 37853-", "59-1 dye."
    text = "A well-known replacement for <b>the</b> *old* 37853-59-1 dye."
    answer = tag("text", page.lines(50, 100, *lines), "A well-known replacement for the old dye.")
    code = page.lines(50, 200, "if tide > 2:", "    sail(north)", font="Courier")
    prose, program = corrected(page, answer + tag("code", code, "if tide > 2: sail(north)"))
    assert (prose.text, program.text) == (text, "if tide > 2:\n    sail(north)")
    assert "&lt;b>the&lt;/b> \\*old\\*" in prose.markdown


def test_only_what_a_viewer_shows_is_used():
    page = Typeset()
    box = page.lines(50, 100, *FIRST)
    page.bar(*page.lines(50, 124, "under a bar"))
    page.bar(50, 126, 200, 140)
    page.lines(50, 136, "black on black")
    page.bar(*page.lines(50, 160, "Paid 9,000"), "white")
    page.lines(50, 160, "Owes 1,000")
    page.lines(150, 160, "invisible", mode=3)
    page.saveState()
    page.setFillColor("white")
    page.lines(50, 100, "white over print")
    page.lines(250, 160, "white on white")
    page.setFillColor("black", alpha=0)
    page.lines(350, 160, "transparent")
    page.restoreState()
    card = page.lines(50, 200, "Card 40001234", font="Courier")
    page.bar(80, card[1], 104, card[3])
    page.bar(250, 126, 400, 140, "#231f20")
    page.lines(250, 136, "on a printer's black")
    page.lines(50, 300, "microscopic", size=0.4)
    page.lines(50, 480, "outside the crop")
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(page.getpdfdata()))
    writer.pages[0].cropbox.bottom = 50
    writer.write(file := io.BytesIO())
    answer = tag("text", (*box[:3], 250), f"{ONE} Owes 1,000 Card 1234")
    assert texts(corrected(file.getvalue(), answer)) == [f"{ONE} Owes 1,000 Card 1234"]


@pytest.mark.parametrize("reader", ["docling", "markdown"])
def test_one_page_may_hold_a_sound_font_and_a_garbled_one(reader):
    page = Typeset()
    boxes = page.lines(50, 100, *FIRST, font="Times-Roman"), page.lines(50, 150, *SECOND)
    page.lines(50, 200, *THIRD, font="Times-Roman")
    answer = (
        tag("text", boxes[0], ONE) + tag("text", boxes[1], MISREAD) if reader == "docling" else f"{ONE}\n\n{MISREAD}"
    )
    blocks = corrected(misnamed(page.getpdfdata(), "Times-Roman", SHIFTED), answer, reader)
    assert [(each.text, each.source) for each in blocks] == [(ONE, "model"), (TWO, "pdf")]


@pytest.mark.parametrize("names", [{"m": "\ue000"}, {"f": "k"}, {"0": "7", "1": "8", "2": "9", "5": "3"}])
def test_a_font_that_misnames_a_few_characters(names):
    page = Typeset()
    lines = (*FIRST, "It was 1,020.50 in 2015 and 2,105.00 in 2021, or 5120 in all.")
    answer = tag("text", page.lines(50, 100, *lines), " ".join(lines).replace("harbour", "harbor"))
    [block] = corrected(misnamed(page.getpdfdata(), "Helvetica", names), answer)
    assert (block.text, block.source) == (" ".join(lines), "both")


def test_a_font_that_the_model_did_not_read_is_not_trusted():
    page = Typeset()
    answer = tag("text", page.lines(50, 100, *FIRST), ONE)
    page.lines(50, 200, *THIRD, font="Times-Roman")
    assert texts(corrected(misnamed(page.getpdfdata(), "Times-Roman", SHIFTED), answer)) == [ONE]


def test_print_that_is_not_in_the_layer_keeps_the_models_words():
    page = Typeset()
    page.drawImage(ImageReader(scan()), 0, 0, 310, 250)
    page.acroForm.textfield(
        value="Northern Quay 12", x=160, y=SIDE - 106, width=120, height=16, fontSize=10, borderWidth=0, fillColor=None
    )
    page.lines(50, 100, "Deliver the timber to")
    answer = tag("text", (48, 88, 280, 108), "Deliver the lumber to Northern Quay 12")
    blocks = corrected(page, answer + tag("text", (20, 295, 290, 355), " ".join(LINES)))
    assert [(each.text, each.source) for each in blocks] == [
        ("Deliver the timber to Northern Quay 12", "both"),
        (" ".join(LINES), "model"),
    ]


def test_accents_and_narrow_spaces():
    page = Typeset()
    page.lines(50, 100, "cafe")
    page.lines(64.5, 100, "\xb4")
    page.lines(50, 120, "Date")
    page.lines(50 + page.stringWidth("Date", "Helvetica", 10) + 1.3, 120, "of")
    assert [each.text for each in open_picture(page.getpdfdata()).words()] == ["caf\xe9", "Date", "of"]


@pytest.mark.parametrize(
    ("lines", "read", "wanted"),
    [
        (
            ["The mean is 48 (x = 25) 1984 2001 here."],
            "The mean is 43 ($x = 25$) here.",
            "The mean is 48 ($x = 25$) 1984 2001 here.",
        ),
        (["Set df$price to 4815 times df$count now."], "Set df$prlce to 4315 times df$count now.", None),
        (["Harbour fees " + ". " * 30 + "17"], "Harbour fees . . . 17", "Harbour fees 17"),
        (
            ["See the page https://example.com/my-", "page of the FHS-", "compliant harbour."],
            "See the page of the harbour.",
            "See the page https://example.com/my-page of the FHS-compliant harbour.",
        ),
    ],
    ids=["numbers beside a formula", "dollars", "a leader", "hyphens"],
)
def test_one_paragraph(lines, read, wanted):
    page = Typeset()
    answer = tag("text", page.lines(50, 100, *lines), read)
    assert texts(corrected(page, answer)) == [wanted or lines[0]]


def test_one_drawn_sign_or_tick_stays():
    page = Typeset()
    box = page.lines(50, 100, "The balance of the harbour is     250")
    page.bar(box[2] - 25, 96, box[2] - 19, 97)
    rows = [["Ship", "Paid"], ["Aurora", ""], ["Boreas", "no"]]
    table = page.grid([50, 200], 200, rows)
    page.line(200, SIDE - 214, 203, SIDE - 218)
    page.line(203, SIDE - 218, 208, SIDE - 210)
    answer = tag("text", box, "The balance of the harbour is -250") + otsl(
        table, [rows[0], ["Aurora", "\u2713"], rows[2]]
    )
    assert texts(corrected(page, answer)) == [
        "The balance of the harbour is -250",
        "Ship\tPaid\nAurora\t\u2713\nBoreas\tno",
    ]


def test_actual_text_is_not_what_a_viewer_shows():
    page = Typeset()
    answer = tag("text", page.lines(50, 100, *FIRST), ONE)
    page.addLiteral("/Span << /ActualText (Secret payee 4711) >> BDC")
    answer += tag("text", page.lines(50, 150, "XXXXXXXXXXXX"), "XXXXXXXXXXXX")
    page.addLiteral("EMC")
    assert texts(corrected(page, answer)) == [ONE, "XXXXXXXXXXXX"]


def test_a_formula_without_a_box_takes_no_other_lines():
    page = Typeset()
    page.lines(50, 100, *FIRST)
    page.lines(50, 150, "x = y + 2")
    page.lines(50, 200, "Total 4,512.00")
    assert texts(corrected(page, f"{ONE}\n\n$$x = y + 2$$", "markdown")) == [ONE, "x = y + 2", "Total 4,512.00"]


def test_overprinted_lines_and_a_lone_bold_number():
    page = Typeset()
    for x in (50, 50.3):
        box = page.lines(x, 100, *FIRST, *SECOND, *THIRD, "That is all.")
    text = f"{ONE} {TWO} {THREE} That is all."
    answer = tag("text", box, text) + tag("text", page.lines(50, 250, "785359", font="Helvetica-Bold"), "786359")
    assert texts(corrected(page, answer)) == [text, "785359"]


def test_a_sideways_table():
    page = Typeset()
    page.transform(0, 1, -1, 0, SIDE, 0)
    left, top, right, bottom = page.grid([50, 200, 300], 130, ROWS)
    [table] = corrected(page, otsl((top, SIDE - right, bottom, SIDE - left), ROWS[:4]))
    assert table.text == "\n".join(map("\t".join, ROWS))


def test_latin_words_in_a_line_that_runs_to_the_left():
    seen = ["\u05d2", "Haifa", "Port", "17", "\u05d1", "\u05d0"]
    words = [Word(text, (20 * at, 0, 20 * at + 15, 10), 10, 0, 0, "shown") for at, text in enumerate(seen)]
    assert [each.text for each in rows_of(words)[0]] == ["\u05d0", "\u05d1", "17", "Haifa", "Port", "\u05d2"]


def test_a_stray_mark_keeps_no_misreading():
    page = Typeset()
    rows = [ROWS[0], ["Cadmium (Cd)", "100", "7440-43-9"], *ROWS[2:]]
    box = page.grid([50, 200, 300], 130, rows)
    for x in (116, 250, 260):
        page.bar(x, 142, x + 4, 147)
    read = [rows[0], ["Cadmium (Cr)", "100", "7440-43-9"], ["Mercury", "1000 ppm", "7439-97-6"], *rows[3:]]
    assert texts(corrected(page, otsl(box, read))) == ["\n".join(map("\t".join, rows))]


def test_code_that_the_model_skipped_is_no_sign_of_a_wrong_font():
    page = Typeset()
    code = ["names(table)", "first=alpha", "second=beta", "third=gamma", "fourth=delta", "names(table) of the table"]
    box = page.lines(40, 60, *code, font="Courier")
    prose = page.lines(40, 20, first := "first second third fourth names table of the letters", font="Courier")
    blocks = corrected(page, tag("text", prose, first) + tag("text", box, "names(table)"))
    assert " ".join(each.text for each in blocks).split() == " ".join([first, *code]).split()


def test_a_narrow_justified_column_is_no_table():
    page = Typeset()
    lines = [
        "replacement valves while",
        "the weather remained dry.",
        "Oakridge described their",
        "considerable cost, and",
    ]
    for at, line in enumerate(lines):
        page.lines(50, 100 + 12 * at, line, wordSpace=(150 - page.stringWidth(line, "Helvetica", 10)) / line.count(" "))
    page.lines(50, 148, "paid it.")
    text = " ".join([*lines, "paid it."])
    assert [(each.kind, each.text) for each in corrected(page, tag("text", (48, 88, 202, 152), text))] == [
        ("text", text)
    ]


def test_a_caption_that_is_invented_over_a_ruled_table():
    page = Typeset()
    box = page.grid([50, 150, 220], 100, ROWS)
    for at in range(6):
        page.bar(48, 87 + 18 * at, 300, 88 + 18 * at)
    answer = otsl(box, ROWS) + tag("caption", (48, 110, 300, 170), "Figure 3. Nothing of this is printed.")
    assert [each.kind for each in corrected(page, answer)] == ["table"]
