"""The readers' output formats, as their makers document them, and the Markdown that they become."""

import html
import random
import re
from types import SimpleNamespace

import pytest
from bs4 import BeautifulSoup
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from qvl.ocr.blocks import Block, table_block, text_block
from qvl.ocr.cells import Cell
from qvl.ocr.formats.olmocr import olmocr_rotation
from qvl.ocr.pages import Page
from qvl.ocr.readers import READERS, reader_for
from qvl.ocr.structure.running import with_running_text_marked
from qvl.ocr.texts import markdown_of

AT = "<loc_50><loc_100><loc_250><loc_200>"
BOX = (0.1, 0.2, 0.5, 0.4)


def blocks_of(reader, answer):
    return READERS[reader].parse(answer, (800, 400))


def markdown(reader, answer):
    return markdown_of([Page(1, "read", blocks_of(reader, answer))]).strip()


def shown(text):
    return BeautifulSoup(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text), "html.parser")


def test_doctags():
    answer = (
        f"<doctag><page_header>{AT}Annual review</page_header><title>{AT}Harbour</title>\n"
        f"<section_header_level_1>{AT}Traffic</section_header_level_1><text>{AT}It grew by $x_{{1}}$.</text>"
        f"<unordered_list><list_item>{AT}\u2022 Dredge</list_item><list_item>{AT}Build</list_item></unordered_list>"
        f"<ordered_list><list_item>{AT}7. Seventh</list_item></ordered_list><formula>{AT}e ^ {{ i }} < b</formula>"
        f"<otsl>{AT}<ched>Code<ched>Sum<nl><fcel>007<fcel>1.10<nl><caption>{AT}Table 1</caption></otsl>"
        f"<picture>{AT}<logo></picture><code>{AT}<_Python_>x = 1</code><checkbox_selected>{AT}Paid</checkbox_selected>"
        f"<page_footer>{AT}7</page_footer></doctag><|end_of_text|>"
    )
    assert markdown("docling", answer).split("\n\n") == [
        "# Harbour",
        "## Traffic",
        "It grew by $x_{1}$.",
        "- Dredge\n- Build\n7. Seventh",
        "$$e ^ { i } < b$$",
        "Table 1",
        "| Code | Sum |\n|---|---|\n| 007 | 1.10 |",
        "```\nx = 1\n```",
        "[x] Paid",
    ]
    blocks = blocks_of("docling", answer)
    assert {each.box for each in blocks} == {BOX} and {"header", "figure", "footer"} < {each.kind for each in blocks}


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        (f"<text>{AT}Write to <post@example.org> if a<b and c>d</text>", "Write to <post@example.org> if a<b and c>d"),
        (f"<text>{AT}Done.</text><text>{AT}Cut off in the mid", "Done. Cut off in the mid"),
        (f"<unordered_list><list_item>{AT}One</list_item><list_item>{AT}Tw", "One Tw"),
        (f"<otsl>{AT}<fcel>A<fcel>B<nl><fcel>1<fcel>2<nl><fc", "A B 1 2"),
        (f"<paragraph>{AT}Under a rare tag</paragraph><list_item>{AT}Alone</list_item>", "Under a rare tag Alone"),
        (
            f"<key_value_region>{AT}<key_0>{AT}Total<link_1></key_0><value_1>{AT}7</value_1></key_value_region>",
            "Total 7",
        ),
        ("<picture><loc_400><loc_9><loc_3><loc_9></picture><text>No box</text>", "No box"),
    ],
)
def test_no_text_of_doctags_is_lost(answer, text):
    assert shown(markdown("docling", f"<doctag>{answer}")).get_text(" ").split() == text.split()


def test_merged_cells_stay_merged():
    table = shown(markdown("docling", f"<otsl>{AT}<ched>Year<lcel><nl><fcel>A<fcel>1 < 2<nl><ucel><fcel>3<nl></otsl>"))
    cells = [(each.name, each.text, each.attrs) for each in table(["td", "th"])]
    assert cells == [
        ("th", "Year", {"colspan": "2"}),
        ("td", "A", {"rowspan": "2"}),
        ("td", "1 < 2", {}),
        ("td", "3", {}),
    ]


@pytest.mark.parametrize(("reader", "box"), [("qwen3", "100 200 500 400"), ("qwen2.5", "80 80 400 160")])
def test_qwens_html(reader, box):
    at = f'data-bbox="{box}"'
    answer = (
        f'```html\n<html><body><h2 {at}>Traffic</h2>\n<div class="text" {at}>10<sup>3</sup> t, <post@example.org></div>'
        f"<ol {at}><li {at}>Dredge</li><li>Build</li></ol>"
        f'<div class="formula" {at}><img {at}/><div>$$a<b$$</div></div><div class="image" {at}></div>'
        f'<div class="table" {at}><table><tr><td>Code</td><td>a|b</td></tr><tr><td>007</td><td></td></tr></table></div>'
        f'<div class="image caption" {at}><img {at}/><p>A crane</p></div><p {at}>Cut o<div cla'
    )
    assert markdown(reader, answer).split("\n\n") == [
        "## Traffic",
        "10$^{3}$ t, &lt;post@example.org>",
        "1. Dredge\n2. Build",
        "$$a< b$$",
        "| Code | a\\|b |\n|---|---|\n| 007 |  |",
        "Cut o",
    ]
    blocks = blocks_of(reader, answer)
    assert {each.box for each in blocks} == {BOX}
    assert [each.text for each in blocks if each.kind == "figure"] == ["", "A crane"]


def test_olmocr():
    front = "---\nprimary_language: en\nis_rotation_valid: {}\nrotation_correction: 90\nis_table: False\n---\n"
    answer = front.format("True") + (
        "# Traffic\n\nIt grew by \\( x_1 \\).\n\n\\[\na = b\n\\]\n\n[1]: A note\n\n"
        "![A crane](page_205_205_819_205.png)\n"
        "<table><tr><th>Code</th></tr><tr><td onclick='x'>007</td></tr></table>"
    )
    want = ["# Traffic", "It grew by $x_1$.", "$$a = b$$", "[1]\\: A note", "| Code |\n|---|\n| 007 |"]
    assert markdown("olmocr", answer).split("\n\n") == want
    [figure] = (each for each in blocks_of("olmocr", answer) if each.box)  # on a page of 2,048 by 1,024
    assert (figure.text, figure.box) == ("A crane", (205 / 2048, 205 / 1024, 0.5, 410 / 1024))
    assert (olmocr_rotation(answer), olmocr_rotation(front.format("False"))) == (0, 270)


def test_lightonocr():
    at = "(100,200,500,400)"
    answer = (
        f"![header]{at} Annual review\n![title]{at} ## Traffic\n![text+]{at} It **grew** by \\$x_1\\$, for \\$5.\n"
        f"![list]{at}\n- Dredge\n- Build\n![image]{at} A crane\n![formula]{at} $$a = b$$\n"
        f"![chart]{at} <table><tr><td>2025</td></tr></table>\n![page_number]{at} 7\n![text](12,"
    )
    want = ["## Traffic", "It **grew** by $x_1$, for \\$5.", "- Dredge\n- Build", "$$a = b$$", "| 2025 |\n|---|"]
    assert markdown("lightonocr", answer).split("\n\n") == want
    blocks = blocks_of("lightonocr", answer)
    assert {each.box for each in blocks} == {BOX} and blocks[2].text == "It grew by $x_1$, for $5."


@pytest.mark.parametrize("reader", READERS)
def test_a_pages_text_never_becomes_html_or_a_link(reader):
    text = "<script>a()</script> <img src=x onerror=a()> ![b](http://example.org/b.png) "
    text += "[c](javascript:a()) $<i onclick=a>$"
    wrapped = {"docling": f"<text>{AT}{text.replace('script>', 'Script>')}</text>", "qwen3": f"<html><p>{text}</p>"}
    for answer in (text, wrapped.get(reader, text)):
        page = shown(markdown(reader, answer))
        assert {each.name for each in page()} == {"p"} and "example.org/b.png" in page.get_text()


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.text("ab1 *_`\\<>[]()!#&;~|-+=:/\n", min_size=1))
def test_plain_text_is_shown_as_it_is(text):
    if text.strip() and text.strip()[0] != "1":  # "1) a" stays a list
        assert shown(text_block("text", text).markdown).get_text().split() == text.split()
        assert shown(table_block([Cell(text, 0, 0)]).markdown).th.get_text().split() == text.split()


PIECES = [
    *"<>/|\n $`#-",
    "<table>",
    "<tr>",
    "<td colspan=9>",
    "</table>",
    "<otsl>",
    "</otsl>",
    "<fcel>",
    "<lcel>",
    "<ucel>",
]
PIECES += [
    "<xcel>",
    "<nl>",
    AT,
    "<loc_999>",
    "<text>",
    "<picture>",
    "<chart>",
    "<doctag>",
    "<html>",
    "<li>",
    "word",
    "```",
]
PIECES += ['<div data-bbox="1 2 3">', "![text](1,2,3,4)", "![a](page_1_2_0_0.png)", "<key_value_region>", "<caption>"]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
def test_any_answer_is_parsed(answer):
    for reader in READERS:
        assert all(not each.box or 0 <= each.box[0] < each.box[2] <= 1 for each in blocks_of(reader, answer))


def test_running_headers_that_the_model_did_not_mark():
    def page(number, top, bottom):
        texts = {top: (0.1, 0.02, 0.5, 0.05), "The same body": (0.1, 0.2, 0.9, 0.8), bottom: (0.4, 0.95, 0.6, 0.98)}
        return Page(number, "read", [Block("text", text, text, box) for text, box in texts.items()])

    book = markdown_of(with_running_text_marked([page(n, "Annual review", f"Page {n + 40} of 99") for n in (1, 2, 3)]))
    assert "review" not in book and "of 99" not in book and book.count("The same body") == 3
    bills = markdown_of(with_running_text_marked([page(n, f"Invoice {4816 + n}", f"Total {n}.00") for n in (1, 2)]))
    assert all(each in bills for each in ("Invoice 4817", "Invoice 4818", "Total 1.00", "Total 2.00"))
    bills = markdown_of(with_running_text_marked([page(n, f"Invoice {100 + n}", "Total 120.00") for n in (1, 2)]))
    assert "Invoice 101" in bills and "Invoice 102" in bills and bills.count("Total 120.00") == 2
    bill = markdown_of(with_running_text_marked([page(n, "Invoice 4817", f"- {n + 6} -") for n in (1, 2)]))
    assert bill.count("Invoice 4817") == 1 and "- 7 -" not in bill and "- 8 -" not in bill


@pytest.mark.parametrize(
    ("reader", "answer", "text"),
    [
        ("docling", f"<doctag><text>{AT}Type <name>, then <enter></text></doctag>", "Type <name>, then <enter>"),
        ("docling", f"<doctag><picture>{AT}<photograph></picture><text>{AT}A</text></doctag>", "A"),
        ("qwen3", "<body><table><tr><td>1<p>2</p><p>3</p></td></tr></table></body>", "1 2 3"),
        ("markdown", "Total<br>12 of 10<sup>3</sup> is $a*b*c\\{$", "Total\n12 of 10$^{3}$ is $a*b*c\\{$"),
        ("markdown", "| a | b |\n|---|---|\n| 1 | 2 | 999 |", "a\tb\t\n1\t2\t999"),
    ],
)
def test_values_are_neither_joined_nor_dropped(reader, answer, text):
    assert "".join(block.text for block in blocks_of(reader, answer)) == text


def test_a_page_of_nothing_but_a_header_keeps_it():
    assert (
        markdown("docling", f"<page_header>{AT}Paid in full</page_header><page_footer>{AT}7</page_footer>")
        == "Paid in full"
    )


def test_a_placeholder_for_an_unnamed_glyph_is_no_text():
    answer = f"<text>{AT}Open GLYPH<0>access glyph<c=3,font=/Times-Roman,Bold>today</text>"
    assert markdown("docling", answer) == "Open access today"


@pytest.mark.parametrize(
    ("reader", "answer", "text", "written"),
    [
        ("markdown", "60*40*25 and (a)*(b)*c, **bold**", "60*40*25 and (a)*(b)*c, bold", None),
        ("markdown", "Run `a*b*c <d>` now", "Run a*b*c <d> now", "Run `a*b*c <d>` now"),
        ("markdown", "12. Add 3.\n15. Add 4.", "12. Add 3.|15. Add 4.", "12. Add 3.\n\n<!-- -->\n\n15. Add 4."),
        ("markdown", "It is\n\n004817.", "It is|004817.", "It is\n\n004817\\."),
        ("markdown", "5%*3*2, 5*-3*2, \u957f*\u5bbd*\u9ad8", "5%*3*2, 5*-3*2, \u957f*\u5bbd*\u9ad8", None),
        ("markdown", "$2 ab$ and $2 dx$", "$2 ab$ and $2 dx$", "$2 ab$ and $2 dx$"),
        ("markdown", "Use `<table>`.\n\n## Next", "Use <table>.|Next", None),
        ("markdown", "In HTML, <html> comes first.\n\n## Next", "In HTML, <html> comes first.|Next", None),
        ("markdown", "Here is the picture we took:\n\nA roof", "Here is the picture we took:|A roof", None),
        ("markdown", "```markdown\nThe page's first line\n```\nAn image.", "The page's first line|An image.", None),
        ("markdown", "> " * 120 + "Deep\n\nAfter", "> " * 120 + "Deep|After", None),
        ("lightonocr", "![code](1,2,3,4) # a __b__", "# a __b__", None),
        (
            "qwen3",
            "<body><table border><tr><td>1<td>2<tr><td>3<td>4</table><ol><li>A<li>B",
            "1\t2\n3\t4|1. A|2. B",
            None,
        ),
        ("qwen3", '<p>Name: <input type="text" value="Ann"></p>', "Name:  Ann", "Name: Ann"),
        ("markdown", ">5 years", ">5 years", "\\>5 years"),
        ("markdown", "40$/seat or 95$/seat", "40$/seat or 95$/seat", "40\\$/seat or 95\\$/seat"),
        ("docling", f"<text>{AT}In ($) or US$/t, 3$d$</text>", "In ($) or US$/t, 3$d$", "In (\\$) or US\\$/t, 3$d$"),
        ("markdown", "| a | b |\n|-|-|\n| $|x|$ | 5 |", "a\tb\n$|x|$\t5", "| a | b |\n|---|---|\n| $\\|x\\|$ | 5 |"),
        ("markdown", "a | b\n-|-\n$5 | 6$", "a\tb\n$5\t6$", None),
        ("olmocr", "<table><tr><td>\\(\\sigma_0\\)</td></tr></table>", "$\\sigma_0$", "| $\\sigma_0$ |\n|---|"),
        ("qwen3", '<ol start="4"><li>A</li><li value="9">B</li></ol>', "4. A|9. B", "4. A\n\n<!-- -->\n\n9. B"),
        ("qwen3", '<ol type="i" start="4"><li>A</li></ol>', "iv. A", "- iv. A"),
        ("qwen3", '<div class="image ocr" data-bbox="1 2 3 4"><img/><p>Exit 7</p></div>', "|Exit 7", "Exit 7"),
        ("xiaomi", "A\n\n<fcel>B<fcel>C<nl>\n<ecel><fcel>1<nl>\n\nD<|im_end|>", "A|B\tC\n\t1|D", None),
    ],
)
def test_text_is_not_damaged(reader, answer, text, written):
    assert "|".join(each.text for each in blocks_of(reader, answer)) == text
    assert written in (None, markdown(reader, answer))


def outline(text):
    """Each text as a viewer shows it, with the number of lists that it lies in."""
    return [(len(each.find_parents("li")), each.strip()) for each in shown(text).strings if each.strip()]


@pytest.mark.parametrize(
    ("reader", "answer"),
    [
        ("markdown", "9. A\n   - B\n     - C\n   - D\n10. E\n\nF"),
        ("qwen3", "<ol><li>A<ul><li>B<ol start='3'><li>C</li></ol></li><li>D</li></ul></li><li>E</li></ol><p>F</p>"),
        (
            "docling",
            f"<ordered_list><list_item>{AT}A</list_item><unordered_list><list_item>{AT}B<ordered_list><list_item>{AT}C"
            f"</list_item></ordered_list></list_item><list_item>{AT}D</list_item></unordered_list><list_item>{AT}E"
            f"</list_item></ordered_list><text>{AT}F</text>",
        ),
    ],
)
def test_nested_lists(reader, answer):
    assert outline(markdown(reader, answer)) == [*zip((1, 2, 3, 2, 1, 0), "ABCDEF", strict=True)]


PAGE = (
    '<!DOCTYPE html>\n<html lang="en"><head><meta charset="UTF-8"><title>Page</title><style>p { color: red }</style>'
    '</head><body><header><h1>Fees</h1></header><main><article><p>Pay <a href="#">here</a>.</p></article>'
    "<button>Yes</button><button>No</button><script>pay()</script></main></body></html>"
)
AS_MARKDOWN = "# Fees\n\nPay here.\n\nYes No"


@pytest.mark.parametrize("reader", ["qwen3", "qwen2.5", "markdown"])
@pytest.mark.parametrize(
    "answer",
    [
        PAGE,
        f"Here is the page as HTML:\n\n```html\n{PAGE}\n```\n\nThis HTML keeps the layout.",
        f"\u5c06\u56fe\u7247\u5185\u5bb9\u89e3\u6790\u5982\u4e0b:\n```\n{PAGE[:-20]}",
        f"Sure, this is the HTML:\n{PAGE}",
        "<h1>Fees</h1>\n<p>Pay here.</p>\n<p>Yes No</p>",
        f"The image says:\n```markdown\n{AS_MARKDOWN}\n```",
        f"Certainly! Here is the transcription:\n\n{AS_MARKDOWN}",
    ],
)
def test_a_chat_models_own_format(reader, answer):
    assert markdown(reader, answer) == AS_MARKDOWN


def test_a_page_about_html_keeps_its_listing():
    answer = "# Forms\n\nIn HTML:\n\n```html\n<html><p>A</p></html>\n```\n\nThat is all."
    assert [each.text for each in blocks_of("qwen3", answer)] == [
        "Forms",
        "In HTML:",
        "<html><p>A</p></html>",
        "That is all.",
    ]


@pytest.mark.parametrize(("attribute", "description"), [("", ""), (' alt="R&amp;D < 5"', "R&D < 5")])
def test_ovisocrs_figure(attribute, description):
    blocks = blocks_of("ovisocr", f'A\n\n<img src="images/bbox_100_200_500_400.jpg"{attribute} />\n\nB')
    want = [("text", None, "A"), ("figure", BOX, description), ("text", None, "B")]
    assert [(each.kind, each.box, each.text) for each in blocks] == want


@pytest.mark.parametrize(
    "line", ["> 7,250,000", "> $12.50", "> -3", "> 2,5 %", "> 5.", "> 5 years", "> +5", "> \xbd", "> \u20ac9", ">= x"]
)
@pytest.mark.parametrize("before", ["", "- ", "```\n> 1\n```\n"], ids=["alone", "in an item", "after code"])
def test_a_sign_before_a_number_is_no_quotation(before, line):
    *code, block = blocks_of("ovisocr", before + line)
    assert block.text == line and [each.text for each in code] == ["> 1"] * ("`" in before)
    assert f"&gt;{line[1:]}<" in MarkdownIt().render(block.markdown)


@pytest.mark.parametrize(
    ("answer", "texts", "written"),
    [
        ("> It was in\n> 1984.", ["It was in\n1984."], "> It was in 1984."),
        ("> (1) He shall pay\n> the rent.", ["(1) He shall pay\nthe rent."], "> (1) He shall pay\nthe rent."),
        ("> 1) one\n> 2) two", ["1) one", "2) two"], "1) one"),
        ("> - 5 apples\n> - 6 pears", ["5 apples", "6 pears"], "- 5 apples"),
        ("< 5\n> 100\n>= 3", ["< 5\n> 100\n>= 3"], "< 5\n\\> 100\n\\>= 3"),
        ("> 5. ", ["> 5."], "\\> 5."),
        (">97. Perzentile", [">97. Perzentile"], "\\>97. Perzentile"),
        ("> ISO 9001 says\n> that it is.", ["ISO 9001 says\nthat it is."], "> ISO 9001 says\nthat it is."),
        ("> 5 years\n> 9 years", ["> 5 years\n> 9 years"], "\\> 5 years\n\\> 9 years"),
    ],
)
def test_quotations_and_comparisons_are_told_apart(answer, texts, written):
    blocks = blocks_of("ovisocr", answer)
    assert [each.text for each in blocks] == texts and blocks[0].markdown == written


def test_a_block_that_lightonocr_continues_is_one():
    at = "(100,200,500,400)"
    answer = f"![text]{at} It ends.\n![image]{at}\n![caption]{at} A crane\n![text+]{at} Or not."
    assert markdown("lightonocr", answer) == "It ends. Or not.\n\nA crane"


@pytest.mark.parametrize(
    ("title", "reader"),
    [
        ("allenai_olmOCR-2-7B-1025", "olmocr"),
        ("RolmOCR", "markdown"),
        ("OvisOCR3", "ovisocr"),
        ("Ovis2.5-2B", "markdown"),
        ("Xiaomi OCR 0", "xiaomi"),
        ("MinerU2.5-Pro-2605-1.2B", "mineru"),
        ("MinerU-HTML", "markdown"),
    ],
)
def test_a_preset_is_chosen_by_a_whole_name(title, reader):
    engine = SimpleNamespace(info=SimpleNamespace(titles=[title], vision=None), tokenizer=SimpleNamespace(added={}))
    assert reader_for(engine, None) == reader


WORDS = r"""
    harbour 4817 007 3.5 1,250 60*40*25 2**10 a*b x_1 snake_case_name __init__ 40$/seat $5 US$ 7$ R&D a<b c>d <name>
    <post@example.org> [1] [a](b) (see) [x]: #5 5% 1. 2) - + = > * ~ ~~9~~ a\b C:\new "so" it's 10^3 {n}
    \u00fcber 3/4 ! a|b
""".replace(r"\u00fc", "\u00fc").split()


def drawn_answer(choose, reader):
    """Return an answer in a reader's format, and the page's words in their order."""
    said = []
    is_html, is_doctags = reader.startswith("qwen"), reader == "docling"
    has_html_tables = is_html or reader in ("olmocr", "lightonocr", "ovisocr")

    def phrase(is_cell=False):
        words = [choose.choice(["So", "B52"]), *choose.choices(WORDS, k=choose.randint(0, 6))]
        said.append(text := " ".join(words))
        in_pipes = is_cell and reader == "markdown"
        return (
            text.replace("|", "\\|") if in_pipes else html.escape(text) if is_html and choose.random() < 0.5 else text
        )

    def element(name, tag, prefix):
        return (
            f"<{name}>{AT}{phrase()}</{name}>"
            if is_doctags
            else f"<{tag}>{phrase()}</{tag}>"
            if is_html
            else prefix + phrase()
        )

    def items():
        start = choose.randint(1, 30)
        if is_doctags or reader == "mineru":
            return "\n".join(element("list_item", "", "- ") for _ in range(3))
        lines = []
        for number in range(start, start + 3):
            said.append(str(number))
            lines.append(element("", "li", f"{number}. "))
        return f'<ol start="{start}">{"".join(lines)}</ol>' if is_html else "\n".join(lines)

    def table():
        rows = [[phrase(is_cell=True) for _ in range(2)] for _ in range(choose.randint(1, 3))]
        if has_html_tables:
            return "<table>" + "".join(f"<tr><td>{a}</td><td>{b}</td></tr>" for a, b in rows) + "</table>"
        if reader == "markdown":
            return "\n".join(f"| {a} | {b} |" + "\n|---|---|" * (not at) for at, (a, b) in enumerate(rows))
        otsl = "".join(f"<fcel>{a}<fcel>{b}<nl>" for a, b in rows)
        return f"<otsl>{AT}{otsl}</otsl>" if is_doctags else otsl

    makers = [lambda: element("text", "p", ""), lambda: element("title", "h2", "## "), items, table]
    parts = [each() for each in choose.choices(makers, k=1 if reader == "mineru" else choose.randint(1, 5))]
    opening = {"lightonocr": "![text](1,2,3,4) "}.get(reader, "")
    answer = "\n\n".join(opening + each for each in parts)
    return f'<html><body><div data-bbox="1 2 3 4">{answer}</div></body></html>' if is_html else answer, " ".join(said)


@pytest.mark.parametrize("reader", READERS)
def test_no_parser_loses_joins_or_reorders_letters_and_digits(reader):
    def words(text):
        return re.findall(r"[^\W_]+", text)

    for seed in range(150):
        answer, said = drawn_answer(random.Random(seed), reader)
        assert words(" ".join(each.text for each in blocks_of(reader, answer))) == words(said), answer
        page = shown(markdown(reader, answer))
        for numbered in page("ol"):  # as a viewer counts
            for number, item in enumerate(numbered("li", recursive=False), int(numbered.get("start", 1))):
                item.insert(0, f"{number} ")
        assert words(page.get_text()) == words(said), answer


def test_doctags_are_read_as_docling_core_reads_them():
    from docling_core.types.doc import DoclingDocument, DocTagsDocument

    otsl = "<ched>A<lcel><ched>B<nl><fcel>C<lcel><fcel>D<nl><ucel><xcel><ecel><nl><rhed>E<fcel>F<ucel><nl>"
    answer = f"<doctag><title>{AT}Fees</title><text>{AT}Pay.</text><otsl>{AT}{otsl}</otsl></doctag>"
    theirs = DoclingDocument.load_from_doctags(DocTagsDocument.from_doctags_and_image_pairs([answer], None))
    *texts, table = blocks_of("docling", answer)
    assert [each.text for each in texts] == [each.text for each in theirs.texts]
    assert [each[:5] for each in table.cells] == [
        (each.text, each.start_row_offset_idx, each.start_col_offset_idx, each.row_span, each.col_span)
        for each in theirs.tables[0].data.table_cells
    ]
