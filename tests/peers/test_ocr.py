"""`qvl ocr` with Granite-Docling on a scan, and its searchable PDF in Poppler."""

import json
import re
import subprocess

import pytest
from PIL import Image

import qvl
from bench.ocr_structure import outcomes
from bench.ocr_words import GRANITE
from tests.support.command import run_qvl
from tests.support.files import ROOT
from tools.draw_long_report import draw_long_report
from tools.draw_report import HEADER, PARAGRAPHS, ROWS, STEPS, TITLE, draw_report


def poppler(*arguments):
    done = subprocess.run([*map(str, arguments)], capture_output=True, check=True)
    assert not done.stderr
    return done.stdout


def words_in(pdf):
    """The middle of each word that occurs once."""
    pattern = r'xMin="(.+?)" yMin="(.+?)" xMax="(.+?)" yMax="(.+?)">(\w{4,})<'
    found = re.findall(pattern, poppler("pdftotext", "-bbox", pdf, "-").decode())
    once = [each for each in found if sum(each[4] == other[4] for other in found) == 1]
    return {word: ((float(x0) + float(x1)) / 2, (float(y0) + float(y1)) / 2) for x0, y0, x1, y1, word in once}


def test_an_upside_down_scan(tmp_path):
    """The words' true places are those in the PDF that the scan was made from."""
    draw_report(original := tmp_path / "original.pdf")
    poppler("pdftoppm", "-r", 200, "-singlefile", original, tmp_path / "pixels")
    Image.open(tmp_path / "pixels.ppm").rotate(180).save(scan := tmp_path / "scan.pdf", resolution=200, quality=85)
    out = tmp_path / "out"
    done = run_qvl("ocr", scan, "-o", out, "--format", "md,json,pdf", "-hf", "ibm-granite/granite-docling-258M")
    assert done.status == 0, done.err

    markdown = (out / "scan.md").read_text("utf-8")
    in_order = [f"# {TITLE}", *PARAGRAPHS[:2]]
    assert re.search(".*".join(map(re.escape, in_order)), markdown, re.DOTALL) and HEADER not in markdown
    # On this JPEG the model's first reading skips the table or a column, by small changes in the pixels.
    rest = [*(f"| {' | '.join(row)} |" for row in ROWS), "# Plans", PARAGRAPHS[2], *(f"- {each}" for each in STEPS)]
    assert re.search(".*".join(map(re.escape, rest)), markdown, re.DOTALL), markdown
    printed = {*re.findall(r"[a-z]{4,}", poppler("pdftotext", original, "-").decode().lower())}
    assert {*re.findall(r"[a-z]{4,}", re.sub(r"!\[.*", "", markdown).lower())} <= printed
    assert json.loads((out / "scan.json").read_text("utf-8"))["pages"][0]["rotation"] == 180

    assert poppler("pdftoppm", scan) == poppler("pdftoppm", out / "scan.pdf")
    want = {word: place for word, place in words_in(original).items() if re.search(rf"\b{word}\b", markdown)}
    got = words_in(out / "scan.pdf")
    near = [
        w
        for w, (x, y) in want.items()
        if w in got and got[w] == (pytest.approx(595 - x, abs=15), pytest.approx(480 - y, abs=6))
    ]
    assert len(want) > 25 and len(near) >= 0.85 * len(want), sorted(want.keys() - set(near))


def test_a_born_digital_page_has_the_words_that_poppler_finds(tmp_path):
    from bench.ocr_words import differences, read_by_qvl, reference

    draw_report(pdf := tmp_path / "report.pdf")
    done = run_qvl("ocr", pdf, "-o", tmp_path / "out", "--format", "json", "-hf", "ibm-granite/granite-docling-258M")
    [got], formulas = read_by_qvl(tmp_path / "out" / "report.json")
    [wanted] = reference(pdf, formulas)
    words, missing, extra = differences(wanted, got)
    assert (done.status, missing, extra) == (0, {}, {}) and words.total() > 50


def test_the_word_score():
    from bench.ocr_words import differences

    _, missing, extra = differences("A replace-\nment for 37853-59-1, \ufb01ne", "A replacement of 3853\u201359-1 fine")
    assert (missing, extra) == ({"for": 1, "37853-59-1": 1}, {"of": 1, "3853-59-1": 1})


TABLE = "<table><tr><th colspan=2>Year</th></tr><tr><td>North</td><td>312</td></tr></table>\n\n|a|b|\n|-|-|\n|1|2|"


@pytest.mark.parametrize(
    ("test", "right", "wrong"),
    [
        ({"type": "present", "text": "It's a-b"}, "**It\u2019s**  a\u2013b", "Its a-b"),
        ({"type": "present", "text": "harbour", "max_diffs": 1}, "harbor", "arbor"),
        ({"type": "absent", "text": "7", "last_n": 3}, "7 ships", "ships 7"),
        ({"type": "order", "before": "one", "after": "two"}, "one two", "two one"),
        ({"type": "table", "cell": "312", "left": "North", "top_heading": "Year"}, TABLE, TABLE.replace("=2", "=1")),
        ({"type": "table", "cell": "2", "up": "b"}, TABLE, TABLE.replace("|2|", "|22|")),
        ({"type": "math", "math": r"\left(a^{2}+b\right)"}, "$$( a ^ 2 + b ) = c$$", "$$( a ^ { 2 + b } )$$"),
        ({"type": "baseline", "max_length": 3}, "", "Page 1"),
    ],
)
def test_the_scorer(test, right, wrong):
    from bench.ocr_score import CHECKS

    assert CHECKS[test["type"]](test, right) and not CHECKS[test["type"]](test, wrong)


def test_a_report_of_several_pages_is_one_document(tmp_path, monkeypatch):
    """ReportLab says where it drew each heading and each piece. This one has narrow, justified columns."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scans").mkdir()
    pieces = draw_long_report(tmp_path / "scans/lease.pdf", 5)
    done = run_qvl("ocr", "scans", "-o", "read", "--format", "json", "-hf", GRANITE)
    assert done.status == 0, done.err
    document = json.loads((tmp_path / "read/lease.json").read_text("utf-8"))
    assert [
        test for test, is_true, _ in outcomes(document, pieces) if is_true != test.endswith(("right", "found"))
    ] == []

    manual = (ROOT / "docs/ocr.md").read_text("utf-8")
    exec(
        re.search(r"```python\n(from docling_core.*?)```", manual, re.DOTALL)[1], names := {"model": qvl.load(GRANITE)}
    )
    headings = [each.text for each in pieces if each.kind == "heading"]
    assert names["chunks"][1].meta.headings == headings[:3]
