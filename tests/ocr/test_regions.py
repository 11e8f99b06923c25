"""Print that was not read is read again, with a model that reads from a script."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

from qvl.media.boxes import inside
from qvl.media.sources import open_picture
from qvl.ocr.asking import Asker
from qvl.ocr.blocks import Block, with_text
from qvl.ocr.cutting import parts_of
from qvl.ocr.regions import without_copies
from qvl.ocr.sheet import Sheet
from qvl.ocr.unread import Region
from tests.support.piles import rows_in
from tests.support.scans import ANSWER, FONT, LINES, box_of, scan, script_pages
from tests.support.typeset import SHIFTED, Typeset, misnamed

TEXT = " ".join(LINES)
LOOP = "and so on " * 400
FIGURE = '<div class="image" data-bbox="500 600 800 900"></div>'


def paragraph(text, box="20 20 980 980"):
    return f'<p data-bbox="{box}">{text}</p>'


def answering(monkeypatch, *answers):
    """The model gives these answers in turn, and then the last one for ever."""
    script = itertools.chain(answers, itertools.repeat(answers[-1]))
    return script_pages(monkeypatch, lambda _: next(script))


def page_of(name="a"):
    return json.loads(Path(f"out/{name}.json").read_text("utf-8"))["pages"][0]


def words_of(page):
    return " ".join(each["text"] for each in page["blocks"]).split()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (paragraph(f"{LINES[0]} {LINES[2]}", "70 190 930 410"), paragraph(TEXT)),
        (paragraph(" ".join(LINES[:2]), "70 190 930 340"), paragraph(TEXT)),
        ('<table data-bbox="70 190 930 410"></table>', paragraph(TEXT)),
        ('<div class="image" data-bbox="70 190 930 410"></div>', paragraph(TEXT)),
        ("", paragraph(TEXT)),
    ],
    ids=["a line within the box", "a line below the box", "an empty table", "text taken for a figure", "nothing"],
)
def test_what_is_missing_is_read_again(ocr, monkeypatch, first, second):
    asked = answering(monkeypatch, first + FIGURE, second)
    scan().save("scans/a.png")
    assert ocr("--format", "json").status == 0 and len(asked) == 2
    page = page_of()
    assert (page["status"], page["warnings"], words_of(page)) == ("read", [], TEXT.split())
    assert [each["kind"] for each in page["blocks"]] == ["text", "figure"]
    assert page["blocks"][0]["box"] == pytest.approx([50, 100, box_of("before,")[2], 200], abs=20)


def test_a_region_shows_only_what_was_not_read_and_its_blocks_go_in_at_their_place(ocr, monkeypatch):
    asked = answering(monkeypatch, ANSWER, paragraph("Signed by the warden"))
    page = scan()
    ImageDraw.Draw(page).text((50, 250), "Signed by the warden", "black", FONT)
    page.save("scans/a.png")
    assert ocr().status == 0
    assert Path("out/a.md").read_text("utf-8") == f"{TEXT}\n\nSigned by the warden\n\n![](a.figures/1-1.png)\n"
    assert len(Sheet(asked[1].prompt.spans[0].medium, 0).letters) == pytest.approx(len("Signedbythewarden"), abs=2)


def test_lines_that_are_read_in_turn_are_kept_although_their_boxes_are_wrong(ocr, monkeypatch):
    """The second box lies between two lines, and a repeat of the last line lies on print."""
    texts = [*LINES, LINES[2]]
    boxes = ["20 20 980 300", "20 328 980 348", "20 380 980 620", "20 700 980 980"]
    asked = answering(monkeypatch, FIGURE, "".join(map(paragraph, texts, boxes)))
    scan().save("scans/a.png")
    assert ocr("--format", "json").status == 0 and len(asked) == 2 and words_of(page_of()) == TEXT.split()


def test_a_box_that_is_too_small_doubles_nothing(ocr, monkeypatch):
    asked = answering(monkeypatch, paragraph(TEXT, "70 190 930 270") + FIGURE)
    scan().save("scans/a.png")
    assert ocr("--format", "json").status == 0 and len(asked) == 1 and words_of(page_of()) == TEXT.split()


@pytest.mark.parametrize(("count", "readings"), [(3, 1), (2, 2)])
def test_underscores_are_not_taken_for_missing_words(ocr, monkeypatch, count, readings):
    lines = ["READ_ERROR and DATA_ERROR", "STREAM_END and RUN_OK", "FLUSH_OK and MEM_ERROR"]
    page = Image.new("RGB", scan().size, "white")
    for number, line in enumerate(lines):
        ImageDraw.Draw(page).text((50, 100 + 35 * number), line, "black", FONT)
    page.save("scans/a.png")
    asked = answering(monkeypatch, paragraph(" ".join(lines[:count]), "70 190 930 410"), paragraph(" ".join(lines)))
    assert ocr("--format", "json", "--rotate", "0").status == 0
    assert words_of(page_of()) == " ".join(lines).split() and min(len(asked), 2) == readings


def test_two_readings_that_agree_settle_a_doubt_and_the_first_is_a_draft(ocr, monkeypatch):
    monkeypatch.setattr(Asker, "can_begin", True)
    short = " ".join(each for each in TEXT.split() if each not in ("and", "the", "was", "in"))
    asked = answering(monkeypatch, paragraph(short, "70 190 930 410") + FIGURE, paragraph(short))
    scan().save("scans/a.png")
    assert ocr("--format", "json").status == 0 and words_of(page_of()) == short.split()
    assert [each.text_layer for each in asked] == ["", short]


@pytest.mark.parametrize(("count", "readings"), [(3, 1), (2, 2)])
def test_narrow_marks_in_code_are_not_taken_for_missing_words(ocr, monkeypatch, count, readings):
    lines = ["55:text:diff:patch:cs", "50:text:plain:txt:cs", "40:image:png:apng:cs"]
    page = Image.new("RGB", scan().size, "white")
    for number, line in enumerate(lines):
        for column, letter in enumerate(line):
            ImageDraw.Draw(page).text((60 + 19 * column, 120 + 35 * number), letter, "black", FONT, "ms")
    page.save("scans/a.png")
    asked = answering(monkeypatch, '<pre data-bbox="70 190 930 410">' + "\n".join(lines[:count]) + "</pre>")
    ocr("--format", "json", "--rotate", "0")
    assert min(len(asked), 2) == readings


def test_a_passage_that_the_model_wrote_twice_stands_once(ocr, monkeypatch):
    answering(monkeypatch, ANSWER + paragraph(TEXT, "70 450 930 550"))
    scan().save("scans/a.png")
    assert ocr("--format", "json").status == 0 and words_of(page_of()) == TEXT.split()


@pytest.mark.parametrize(
    "second", ["", LOOP, paragraph(3 * f"{TEXT} "), paragraph("1 2 3 4 5 6 7 8 9 1 2 3 4 5 6 7 8 9")]
)
def test_a_page_that_still_lacks_print_says_so_until_it_is_retried(ocr, monkeypatch, second):
    asked = answering(monkeypatch, paragraph(LINES[0], "70 190 930 270") + FIGURE, second)
    scan().save("scans/a.png")
    done = ocr("--format", "md,json")
    assert done.status == 3 and "incomplete: scans/a.png: the model could not read about" in done.err
    page = page_of()
    assert (page["status"], words_of(page), len(page["unread"])) == ("incomplete", LINES[0].split(), 1)
    assert "> **Page 1** is incomplete: the model could not read" in Path("out/a.md").read_text("utf-8")
    count = len(asked)
    assert ocr().status == 3 and len(asked) == count


def test_retry_failed_takes_an_incomplete_page(ocr, monkeypatch):
    answers = [""]
    script_pages(monkeypatch, lambda _: answers[0])
    scan().save("scans/a.png")
    assert ocr().status == 3
    answers[0] = ANSWER
    assert ocr("--retry-failed").status == 0 and Path("out/a.md").read_text("utf-8").startswith(f"{TEXT}\n\n![]")


@pytest.mark.parametrize("loop", [LOOP, "".join(paragraph(n**3, "1 2 30 40") + "\n" for n in range(40))])
def test_a_page_that_loops_is_read_in_parts_and_not_sampled(ocr, monkeypatch, loop):
    asked = answering(monkeypatch, loop, TEXT)
    scan().save("scans/a.png")
    assert ocr("--format", "json").status == 0 and words_of(page_of()) == TEXT.split()
    assert [each.generation.settings.temperature for each in asked] == [0, 0]


def test_a_reader_without_boxes_that_skips_much(ocr, monkeypatch):
    answering(monkeypatch, LINES[0], TEXT)
    scan().save("scans/a.png")
    assert ocr("--reader", "markdown").status == 0 and Path("out/a.md").read_text("utf-8") == f"{TEXT}\n"


@pytest.mark.slow
def test_a_long_page_is_cut_along_its_gaps(ocr, monkeypatch):
    page = Image.new("RGB", (800, 9000), "white")
    for number in range(12):
        ImageDraw.Draw(page).multiline_text((50, 200 + 730 * number), "\n".join(LINES), "black", FONT, spacing=12)
    page.save("scans/a.png")
    asked = script_pages(monkeypatch, "")
    assert ocr().status == 3
    regions = rows_in(Path("out/results.jsonl"))["scans/a.png", None]["regions"]
    edges = np.array([each["box"][1::2] for each in regions]) * 9000
    first = edges[: 1 + np.flatnonzero(edges[:, 1] == 9000)[0]]
    assert len(asked) == len(regions) and first[0, 0] == 0 and (first[1:, 0] == first[:-1, 1]).all()
    assert np.ptp(first, axis=1).max() < 3700
    assert all(np.asarray(page)[round(y)].min() == 255 for y in first[1:, 0])


def test_columns_are_cut_apart_and_come_in_their_order():
    page = Typeset()
    page.lines(40, 50, "A headline that runs across both of the columns below it", size=16)
    for x in (40, 270):
        page.lines(x, 90, *(line[:40] for line in LINES * 8))
    sheet = Sheet(open_picture(page.getpdfdata()), 0)
    parts = parts_of((0, 0, *sheet.size), sheet.lines, 900, sheet.ink)
    words = np.array([each.box for each in sheet.words])
    assert [at for box in parts for at in np.flatnonzero(inside(words, box))] == [*range(len(words))]
    assert len(parts) == 3


def typeset():
    page = Typeset()
    page.lines(50, 100, *LINES)
    page.lines(50, 200, "Late payment forfeits the berth.", font="Times-Roman")
    return page.getpdfdata()


@pytest.mark.parametrize(("names", "source", "word"), [({}, "pdf", "forfeits"), (SHIFTED, "model", "forfeit")])
def test_a_second_reading_tests_a_font_that_the_first_skipped(ocr, monkeypatch, names, source, word):
    answering(monkeypatch, paragraph(TEXT, "95 180 520 256"), paragraph("Late payment forfeit the berth."))
    Path("scans/a.pdf").write_bytes(misnamed(typeset(), "Times-Roman", names))
    assert ocr("--format", "json").status == 0
    blocks = [(each["text"], each["source"]) for each in page_of()["blocks"]]
    assert blocks == [(TEXT, "pdf"), (f"Late payment {word} the berth.", source)]


def test_the_text_layer_can_be_turned_off(ocr, monkeypatch):
    misread = TEXT.replace("timber", "lumber")
    answering(
        monkeypatch,
        paragraph(misread, "95 180 520 256") + paragraph("Late payment forfeits the berth.", "95 380 400 410"),
    )
    Path("scans/a.pdf").write_bytes(typeset())
    assert ocr("--format", "json", "--text-layer", "off").status == 0
    assert (page_of()["blocks"][0]["text"], page_of()["blocks"][0]["source"]) == (misread, "model")
    assert "another --text-layer" in ocr().err


def test_the_models_confidence_decides_which_way_up_a_doubtful_page_is(ocr, monkeypatch):
    from qvl.outputs.generation import Generation

    monkeypatch.setattr("qvl.ocr.reading.likely_rotations", lambda ink: [0, 180])
    asked = script_pages(monkeypatch, ANSWER)
    scripted = Generation.extend

    def unsure_of_the_first(generation, logits):
        logits = logits.copy()
        if generation is asked[0].generation:
            logits[:] = 0
            logits[generation.script[len(generation.tokens)]] = 1 - 1000  # the script's token has a small lead
        return scripted(generation, logits)

    monkeypatch.setattr(Generation, "extend", unsure_of_the_first)
    scan().rotate(180).save("scans/a.png")
    assert ocr("--format", "json").status == 0 and page_of()["rotation"] == 180


def test_code_that_runs_on_into_the_next_paragraph_loses_only_the_copy():
    prose = Block(
        "text",
        text := "To have it read all of these functions, make sure that the file is on the path.",
        text,
        (0.1, 0.3, 0.9, 0.4),
    )
    code = with_text(
        Block("code", "", "", (0.1, 0.1, 0.9, 0.3)), f"function one ()\n  path\n{text.replace(', ', ',' + chr(10))}"
    )
    ink = Region((0, 0, 100, 20), [], [code], words=3, is_lacking=False)
    assert [each.text for each in without_copies([code, prose], [ink])] == ["function one ()\n  path", text]
