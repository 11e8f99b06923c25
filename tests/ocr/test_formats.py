"""The readers' output formats, as their makers document them, and the Markdown that they become."""

import pytest
from bs4 import BeautifulSoup
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from qvl.ocr.blocks import Block, Cell, table_block, text_block
from qvl.ocr.formats.markdown import olmocr_rotation
from qvl.ocr.pages import Page, markdown_of, with_running_text_marked
from qvl.ocr.readers import READERS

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
        "# Traffic\n\nIt grew by \\( x_1 \\).\n\n\\[\na = b\n\\]\n\n[1]: A note\n\n![A crane](page_80_80_320_80.png)\n"
        "<table><tr><th>Code</th></tr><tr><td onclick='x'>007</td></tr></table>"
    )
    want = ["# Traffic", "It grew by $x_1$.", "$$a = b$$", "[1]\\: A note", "| Code |\n|---|\n| 007 |"]
    assert markdown("olmocr", answer).split("\n\n") == want
    assert [(each.text, each.box) for each in blocks_of("olmocr", answer) if each.box] == [("A crane", BOX)]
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
