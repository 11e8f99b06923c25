"""How an answer is shown."""

import base64
import io

import pytest
from PIL import Image

import qvl
from tests.outputs.test_boxes import ANSWER
from tests.outputs.test_thinking import file, template  # noqa: F401
from tests.peers.page.handling import (
    CONTROL,
    ESCAPE,
    HAND_OVER,
    RIGHT,
    draft,
    keys,
    written,
)
from tests.support.checkpoints import picture
from tests.support.media import pdf_of
from tests.support.serving import script

MARKUP = '<img src=x onerror="window.ran=1"><script>window.ran=1</script> <b>é</b>'
TABLE = f"**Sum**\n\n|{'Heading|' * 14}\n|{'--:|' * 14}\n|{'12.50|' * 14}\n\n```\nif a < b:\n    pass\n```"


@pytest.mark.parametrize("secure", [True, False])
def test_markdown_and_copying_on_a_phone(visit, model, monkeypatch, secure):
    script(monkeypatch, model, TABLE)
    page = visit(model, width=360)
    if not secure:
        page.run("Object.defineProperty(navigator, 'clipboard', { value: undefined })")
    page.say("Table")
    page.answered()
    assert page.texts(".words strong") == ["Sum"] and page.texts(".words td") == ["12.50"] * 14
    table = page.last("table")
    assert table.get_property("scrollWidth") > 2 * table.get_property("clientWidth")
    assert page.last("td").value_of_css_property("text-align") == "right"
    assert page.run("return [innerWidth, document.body.scrollWidth]") == [360, 360]
    assert page.last("#scroller").get_property("scrollWidth") <= 360 and page.last("#text").rect["width"] > 300
    table.send_keys(RIGHT)
    page.wait(lambda: table.get_property("scrollLeft"))
    for label, want in (("Copy code", "if a < b:\n    pass\n"), ("Copy answer", TABLE)):
        page.last(f"[aria-label='{label}']").click()
        page.wait(lambda label=label: page.texts(f"[aria-label='{label}']") == ["Copied"])
        page.last("#text").send_keys(CONTROL, "a")
        page.last("#text").send_keys(CONTROL, "v")
        page.wait(lambda want=want: draft(page) == want)


def test_text_stays_text_and_nothing_is_fetched(visit, model, png, monkeypatch, asked):
    page = visit(model)
    url = page.driver.current_url.partition("#")[0]
    script(monkeypatch, model, f"{MARKUP}\n\n![a]({url}health) [b](javascript:window.ran=1)")
    for kind in ("drop", "paste"):  # false means that the browser will not open the file itself
        assert not page.run(HAND_OVER, kind, base64.b64encode(png.read_bytes()).decode())
    page.wait(lambda: page.texts("#attached span") == ["<i>a</i>"] * 2)
    page.last("#attached button").click()
    page.say(MARKUP)
    page.answered()
    assert asked == [[("user", "<i>a</i>", MARKUP)]]
    assert page.texts(".question .text, .words p") == [MARKUP, MARKUP, "!a [b](javascript:window.ran=1)"]
    assert not page.all("#chat :is(b, i, script), .words img") and page.run("return window.ran") is None
    assert not page.run("return performance.getEntriesByType('resource').filter((e) => /health|x$/.test(e.name))")


def test_reasoning_is_shown_apart(visit, file, monkeypatch):  # noqa: F811
    model = qvl.load(file, chat_template=template("prompt"))
    script(monkeypatch, model, "<b>Hm</b>\n</think>\n\n42")
    page = visit(model)
    page.say("Hi")
    page.answered()
    page.last("summary").click()
    assert page.texts(".answer .text, .words") == ["<b>Hm</b>", "42"]


def test_boxes_are_drawn_on_their_picture(visit, qwen25, png, tmp_path, monkeypatch):
    """The picture is read at its own size, so the answer's coordinates are its pixels."""
    model = qvl.load(qwen25.model, qwen25.mmproj)
    script(monkeypatch, model, ANSWER)
    page = visit(model, width=360)
    [document] = written(tmp_path, {"a.pdf": pdf_of([picture(56, 56), picture(140, 84)])})
    page.attach(document)
    page.last("#attached input").send_keys("2")
    page.say("Where?")
    page.answered()
    page.reload()
    place = "const [a, b] = ['rect', 'image'].map((tag) => document.querySelector(tag).getBoundingClientRect());"
    place += "return [a.left - b.left, a.top - b.top, a.width, a.height, b.height].map((each) => each * 140 / b.width)"
    assert page.run(place) == pytest.approx([28, 14, 56, 28, 84], abs=2)
    assert [each.get_property("textContent") for each in page.all(".marks text")] == ["total", "dot"]
    page.attach(png, png)
    page.say("And here?")
    page.answered(2)
    assert len(page.all(".marks")) == 1 and "which picture" in page.texts(".warnings")[0]


def test_numbers_and_signs_are_shown_as_written(visit, model, monkeypatch):
    lines = ["20264817.", "004817.", "- $5.00", "+ 12.50", "> 100"]
    script(monkeypatch, model, "\n\n".join(lines))
    page = visit(model, width=360)
    page.say("Hi")
    page.answered()
    assert page.texts(".words")[0].split() == " ".join(lines).split()
    assert {each.value_of_css_property("list-style-type") for each in page.all(".words li")} == {"none"}


def test_a_wide_table_has_a_shadow_where_it_has_more(visit, model, monkeypatch):
    def sides():
        shot = Image.open(io.BytesIO(table.screenshot_as_png)).convert("L")
        return [shot.getpixel((x, 55)) < 220 for x in (3, shot.width - 4)]  # in the row under the header

    script(monkeypatch, model, TABLE)
    page = visit(model, width=360)
    page.say("Table")
    page.answered()
    table = page.last("table")
    assert sides() == [False, True]
    page.run("arguments[0].scrollLeft = 9999", table)
    page.wait(lambda: sides() == [True, False])


def test_a_small_scroll_upwards_holds(visit, endless):
    def place():
        return page.run("const { scrollTop: a, scrollHeight: b } = document.getElementById('scroller'); return [a, b]")

    page = visit(endless, width=360, max_tokens=10**6)
    page.say("Hi")
    page.wait(lambda: place()[0] > 50)
    top, height = page.run("const s = document.getElementById('scroller'); return [(s.scrollTop -= 5), s.scrollHeight]")
    page.wait(lambda: place()[1] > height + 50)
    assert place()[0] == pytest.approx(top, abs=1)
    keys(page, ESCAPE)
    page.answered()
