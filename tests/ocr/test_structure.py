"""Whole documents: headings' levels, joins, lists, links, and the formats that carry them."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from markdown_it import MarkdownIt
from reportlab.pdfgen.canvas import Canvas

import qvl
from qvl.media.pdf_navigation import Link
from qvl.ocr.blocks import table_block, text_block
from qvl.ocr.cells import Cell
from qvl.ocr.formats.markdown import parse_markdown
from qvl.ocr.pages import Page
from qvl.ocr.structure.headings import with_heading_levels
from qvl.ocr.structure.joins import with_joins_marked
from qvl.ocr.structure.links import with_links_written
from qvl.ocr.structure.merging import whole_blocks
from qvl.ocr.texts import markdown_of
from tests.support.scans import LINES, scan, script_pages

SIZE = 300, 400
FULL = "The channel loses a hand's breadth of depth in each of"  # it fills a line
OPEN = [FULL, "the winters, and the deepest ships that come to the port"]
HEADER = ["Quay", "Ships", "Change"]
ROWS = [["North", "312", "-12"], ["South", "87", "=1+1"], ["Ferry", "164", "+5"], ["East", "20", "7"]]


class Drawing:
    """A PDF, and the answer in Qwen's HTML that a model would give for each page, with every heading at one level."""

    def __init__(self):
        self.canvas, self.answers, self.y = Canvas("scans/a.pdf", SIZE), [""], 40

    def _element(self, tag, html, height, left=30):
        box = (left - 2) / SIZE[0], self.y / SIZE[1], 0.95, (self.y + height) / SIZE[1]
        self.answers[-1] += f'<{tag} data-bbox="{" ".join(str(round(1000 * each)) for each in box)}">{html}</{tag}>'
        self.y += height + 10

    def text(self, *lines, tag="p", size=10, font="Helvetica", left=30):
        self.canvas.setFont(font, size)
        for at, line in enumerate(lines):
            self.canvas.drawString(left, SIZE[1] - self.y - size * (1 + 1.3 * at), line)
        self._element(tag, " ".join(lines), 1.3 * size * len(lines), left)

    def heading(self, text, size=13, bookmark=None, **style):
        self.text(text, **{"tag": "h2", "size": size, "font": "Helvetica-Bold", **style})
        if bookmark is not None:
            self.canvas.bookmarkPage(text)
            self.canvas.addOutlineEntry(text, text, bookmark)

    def table(self, *rows):
        self.canvas.setFont("Helvetica", 10)
        for at, row in enumerate(rows):
            for column, text in enumerate(row):
                self.canvas.drawString(30 + 80 * column, SIZE[1] - self.y - 10 - 16 * at, text)
        html = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
        self._element("table", html, 16 * len(rows))

    def link(self, line, start, end, url):
        self.text(line)
        left, right = (30 + self.canvas.stringWidth(line[:each]) for each in (start, end))
        self.canvas.linkURL(url, (left, SIZE[1] - self.y + 10, right, SIZE[1] - self.y + 23))

    def turn(self):
        self.canvas.showPage()
        self.answers.append("")
        self.y = 40


@pytest.fixture
def read(ocr, monkeypatch):
    def run(drawing, *flags):
        drawing.canvas.save()
        for number, answer in enumerate(drawing.answers, 1):
            with monkeypatch.context() as patch:
                script_pages(patch, answer)
                assert ocr("--rotate", 0, "--pages", number, *flags).status == 0
        return Path("out/a.md").read_text("utf-8")

    return run


def headings(markdown):
    return [each for each in markdown.splitlines() if each.startswith("#")]


def test_levels_from_type_across_pages(read):
    drawing = Drawing()
    for text, size in (("Harbour Report", 22), ("Traffic", 16), ("Timber", 13), ("Softwood", 10)):
        drawing.heading(text, size)
        drawing.text(f"{text} grew in this year.")
    drawing.turn()
    drawing.heading("Gravel", 13, tag="p")  # the model takes it for a paragraph
    drawing.text("It fell by a third.")
    drawing.heading("Plans", 16)
    drawing.text("There are none.")
    wanted = ["# Harbour Report", "## Traffic", "### Timber", "#### Softwood", "### Gravel", "## Plans"]
    assert headings(read(drawing)) == wanted


def test_levels_from_bookmarks(read):
    drawing = Drawing()
    for text, level in (("Traffic", 0), ("Timber", 1), ("Softwood", 2), ("Plans", 0)):
        drawing.heading(text, 10, level, tag="p" if level == 2 else "h2")
        drawing.text(f"Nothing is known of the {text.lower()} in this year.")
    assert headings(read(drawing)) == ["## Traffic", "### Timber", "#### Softwood", "## Plans"]


@pytest.mark.parametrize(
    "wanted",
    [
        "# Report|## 1 Traffic|### 1.1 Timber|#### 1.1.1 Pine|### 1.2 Gravel|## 2. Plans|## References",
        "## Chapter 3: Traffic|### 3.1 Timber|## Appendix A Tables|### A.1 Ships",
        "#### 2.3.1 Pine|### 2.4 Gravel|## 3.0 Plans|### 3.1 Cranes",
        "## 2026 in figures|## A new crane|## 12 Angry Men",
    ],
)
def test_levels_from_numbers(wanted):
    lines = wanted.split("|")
    flat = ["## " + each.lstrip("# ") if each != "# Report" else each for each in lines]
    pages = [Page(number, "read", parse_markdown(each, (1, 1))) for number, each in enumerate(flat, 1)]
    assert headings(markdown_of(with_heading_levels(pages, {}))) == lines


@pytest.mark.parametrize(
    ("end", "start", "is_one"),
    [
        (OPEN, "must wait for the tide.", True),
        (OPEN, "Authority's berths must wait.", True),
        ([FULL, "the winters, and the deepest ships must wait for a tide."], "Most of them carry timber.", False),
        ([FULL, "the winters"], "eBooks are sold at the quay.", False),
    ],
)
def test_a_paragraph_that_crosses_a_page(read, end, start, is_one):
    drawing = Drawing()
    drawing.y = 330
    drawing.text(*end)
    drawing.turn()
    drawing.text(start, tag="h2" if start.startswith("must") else "p")  # as a model may label a line at the top
    assert (f"{' '.join(end)} {start}\n\n<!-- page 2 -->" in read(drawing, "--format", "md,json")) == is_one
    document = json.loads(Path("out/a.json").read_text("utf-8"))
    [first], [second] = (each["blocks"] for each in document["pages"])
    assert (second["text"], second.get("continues", False)) == (start, is_one)
    parts = [part for each in document["blocks"] for part in each["parts"]]
    assert parts == [{"page": 1, "box": first["box"]}, {"page": 2, "box": second["box"]}]


def test_after_a_full_stop_only_a_missing_indent_joins(read):
    drawing = Drawing()
    for start in ("Timber", "Gravel", "Salt"):
        drawing.text(f"      {start} comes down the river by barge, and it leaves", "for the islands in small ships.")
    drawing.y = 330
    drawing.text(f"      {FULL[:-6]}", "the winters, and the deepest ships must wait for a tide.")
    drawing.turn()
    drawing.text(
        "Most of them carry timber from the forests in the north,",
        "and they must all wait for the tide to be high enough.",
    )
    drawing.turn()
    drawing.text("      Passengers come by the ferry, which sails each day", "at noon.")
    markdown = read(drawing)
    assert "for a tide. Most of them" in markdown and "<!-- page 3 -->\n\nPassengers" in markdown


def joined(*pages, **fields):
    pages = [Page(number, **{"status": "read", "blocks": each, **fields}) for number, each in enumerate(pages, 1)]
    return [each.text for each in whole_blocks(with_joins_marked(pages))]


def test_what_a_paragraph_is_joined_across():
    opening = "It was a well-known and very dear"
    left = text_block("text", f"{opening} under-", (0.1, 0.7, 0.45, 0.9))
    right = text_block("text", "taking, and well-", (0.55, 0.4, 0.9, 0.9))
    caption = text_block("caption", "A crane", (0.55, 0.3, 0.9, 0.35))
    assert joined([left, caption, right]) == [f"{opening} undertaking, and well-", "A crane"]
    rest = text_block("text", "known to all.")
    assert joined([text_block("text", f"{opening} well-")], [rest]) == [f"{opening} well-known to all."]
    assert joined([left], [text_block("text", "and over-paid")]) == [f"{opening} under- and over-paid"]
    assert len(joined([text_block("text", f"{opening} sum"), table(HEADER)], [text_block("text", "where x is")])) == 3
    assert len(joined([left], [rest], status="incomplete")) == 2  # the print between them may be what is lacking
    assert len(joined([left], [text_block("heading", "Plans", None, "## "), rest])) == 3
    assert len(joined([left, text_block("text", "below it", (0.1, 0.92, 0.45, 0.95))])) == 2


def table(*rows, bottom=0.9):
    cells = (
        Cell(text, at, column, is_heading=not at) for at, row in enumerate(rows) for column, text in enumerate(row)
    )
    return table_block(cells, (0.1, 0.1, 0.9, bottom))


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [
        ([table(HEADER, *ROWS[:3])], [table(ROWS[3])], 1),
        ([table(HEADER, *ROWS[:3])], [text_block("caption", "Table 2 (continued)"), table(HEADER, ROWS[3])], 1),
        ([table(HEADER, *ROWS[:3], bottom=0.4)], [table(HEADER, ROWS[3])], 2),
        ([table(HEADER, *ROWS[:3])], [table(["Crane", "Age", "Load"], ROWS[3])], 2),
        ([table(HEADER, *ROWS[:3])], [text_block("heading", "Executive Suite"), table(HEADER, ROWS[3])], 3),
        ([table(["Minimum temperature", "Day"], ["1", "2"])], [table(["Maximum temperature", "Day"], ["1", "2"])], 2),
        ([table(["Item", "Price ($)"], ["A", "2"])], [table(["Item", "Price (\u20ac)"], ["B", "2"])], 2),
        ([table(HEADER, *ROWS[:3])], [table(["Quay", "Ships", "Chonge"], ROWS[3])], 1),
        ([table(HEADER, *ROWS[:3])], [table(HEADER[:2], ROWS[3][:2])], 2),
        ([table(HEADER, *ROWS[:3])], [text_block("caption", "Table 3: Last year"), table(HEADER, ROWS[3])], 3),
    ],
)
def test_when_tables_are_one(first, second, count):
    texts = joined(first, second)
    assert len(texts) == count and (count > 1 or texts == [table(HEADER, *ROWS).text])


def test_a_table_in_every_format(read, qwen3):
    from docling_core.types.doc import DoclingDocument

    drawing = Drawing()
    drawing.heading("1 Traffic")
    drawing.heading("1.1 Quays")
    for text, left in (("\u2022 Open ones", 30), ("\u2022 With cranes", 50), ("\u2022 Closed ones", 30)):
        drawing.text(text, tag="li", left=left)
    drawing.y = 320
    drawing.table(HEADER, *ROWS[:2])
    drawing.turn()
    drawing.table(HEADER, *ROWS[2:])
    page = BeautifulSoup(
        MarkdownIt().enable("table").render(read(drawing, "--format", "md,txt,csv,json,docling")), "html.parser"
    )
    assert [[cell.text for cell in row(["th", "td"])] for row in page("tr")] == [HEADER, *ROWS]
    assert page.li.li.text == "With cranes"
    lines = "\n".join(map("\t".join, [HEADER, *ROWS]))
    wanted = f"1 Traffic\n\n1.1 Quays\n\n- Open ones\n    - With cranes\n- Closed ones\n\n{lines}\n"
    assert Path("out/a.txt").read_text("utf-8") == wanted
    [file] = Path("out/a.tables").glob("*.csv")
    assert [row[2] for row in csv.reader(file.read_text("utf-8-sig").splitlines())] == [
        "Change",
        "-12",
        "'=1+1",
        "'+5",
        "7",
    ]
    last = json.loads(Path("out/a.json").read_text("utf-8"))["blocks"][-1]["cells"][-1]
    assert last == {"text": "7", "row": 4, "column": 2, "rows": 1, "columns": 1, "is_heading": False}

    theirs = DoclingDocument.load_from_json("out/a.docling.json")
    assert theirs.tables[0].export_to_dataframe(theirs).to_numpy().tolist() == ROWS
    assert [each.page_no for each in theirs.tables[0].prov] == [1, 2]
    assert theirs.export_to_markdown().startswith(
        "## 1 Traffic\n\n### 1.1 Quays\n\n- Open ones\n    - With cranes\n- Closed"
    )

    file.unlink()  # a table that is missing is written again
    model = qvl.load(qwen3.model, mmproj=qwen3.mmproj, image_max_tokens=20)
    [document] = model.ocr("scans", "out", rotate=0, formats="csv")
    frame = document.tables[0].to_pandas()
    assert ([*frame.columns], frame.to_numpy().tolist()) == (HEADER, ROWS) and document.files["csv"] == file.parent
    assert file.exists()


def test_merged_cells_in_a_frame_and_across_pages():
    head = [Cell("Quay", 0, 0, 2, 1, True), Cell("Ships", 0, 1, 1, 2, True), Cell("In", 1, 1), Cell("Out", 1, 2)]
    parts = [[table_block([*head, *(Cell(text, 2, at) for at, text in enumerate(row))])] for row in ROWS[:2]]
    [whole] = whole_blocks(with_joins_marked([Page(number, "read", each) for number, each in enumerate(parts, 1)]))
    frame = whole.to_pandas()
    assert ([*frame.columns], frame.to_numpy().tolist()) == (["Quay", "Ships In", "Ships Out"], ROWS[:2])
    assert [len(row(["td", "th"])) for row in BeautifulSoup(whole.markdown, "html.parser")("tr")] == [2, 2, 3, 3]


def test_only_the_files_links_become_links(read):
    drawing = Drawing()
    drawing.link("Pay here today, or pay here tomorrow.", 23, 27, "https://example.org/a (b)?c=1&copy;")
    drawing.link("Look!this way for the ferry", 5, 13, "https://example.org/b.png")
    drawing.link("Never run a script from here", 0, 5, "javascript:alert(1)")
    drawing.text("A page may show [one](https://example.org/c) too.")
    markdown = read(drawing)
    page = BeautifulSoup(MarkdownIt().render(markdown), "html.parser")
    assert [(each.text, each["href"]) for each in page(["a", "img"])] == [
        ("here", "https://example.org/a%20%28b%29?c=1&copy;"),
        ("this way", "https://example.org/b.png"),
    ]
    assert markdown.startswith("Pay here today, or pay [here](")


@pytest.mark.parametrize(("source", "linked"), [("wow\\!here", ["here"]), ("There is a heretic", [])])
def test_a_link_is_on_whole_words_and_no_picture(source, linked):
    [block] = parse_markdown(source, (1, 1))
    block = with_links_written(replace(block, links=(Link("here", "https://example.org", "", (0, 0, 1, 1)),)))
    page = BeautifulSoup(MarkdownIt().render(block.markdown), "html.parser")
    assert [each.text for each in page(["a", "img"])] == linked and page.p.text == block.text


def test_versions_are_no_sections():
    text = "# Changes\n\n## 2.1.3\n\n### Fixed\n\n## 2.1.0\n"
    assert markdown_of(with_heading_levels([Page(1, "read", parse_markdown(text, (1, 1)))], {})) == text


def test_mineru_finds_the_layout_and_reads_each_area(ocr, monkeypatch):
    def area(box, label, tail=""):
        return f"<|box_start|>{box}<|box_end|><|ref_start|>{label}<|ref_end|><|rotate_up|>{tail}\n"

    layout = area("070 190 930 335", "text") + area("070 338 930 410", "table") + area("100 340 300 400", "text")
    layout += area("070 190 930 335", "text") + area("500 600 800 900", "image")
    answers = {0: layout, 0.05: " ".join(LINES[:2]), 0.005: "<fcel>Silt remains<fcel>the largest expense.<nl>"}
    asked = script_pages(monkeypatch, lambda settings: answers[settings.frequency_penalty])
    scan().save("scans/a.png")
    assert ocr("--reader", "mineru", "--format", "json").status == 0 and len(asked) == 3
    blocks = json.loads(Path("out/a.json").read_text("utf-8"))["blocks"]
    assert [(each["kind"], each["text"]) for each in blocks] == [
        ("text", " ".join(LINES[:2])),
        ("table", "Silt remains\tthe largest expense."),
        ("figure", ""),
    ]
    assert blocks[2]["box"] == [310, 300, 496, 450]
    prompts = [
        each.generation.tokenizer.decode([key for key in each.prompt.token_keys.tolist() if key >= 0]) for each in asked
    ]
    tasks = "Layout Detection", "Text Recognition", "Table Recognition"
    assert all(f"\n{task}:<|im_end|>" in prompt for task, prompt in zip(tasks, prompts, strict=True))
