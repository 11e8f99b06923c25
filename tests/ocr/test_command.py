"""`qvl ocr` and `Model.ocr`, with a model that reads from a script."""

import io
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pypdf
import pypdfium2
import pytest
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

import qvl
from tests.support.media import pdf_of, tiff_of
from tests.support.piles import rows_in
from tests.support.scans import ANSWER, FIGURE, LINES, SIZE, box_of, paper, scan, script_pages

TEXT = " ".join(LINES)
LOOP = "and so on " * 400


@pytest.fixture
def asked(monkeypatch):
    return script_pages(monkeypatch, ANSWER)


@pytest.fixture
def ocr(command, qwen3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scans/2025").mkdir(parents=True)
    flags = [*qwen3.flags, "--image-max-tokens", 20]
    return lambda *more, inputs=("scans",): command("ocr", *inputs, "-o", "out", *flags, *more)


def text_of(path):
    return Path(path).read_text("utf-8")


def written():
    return sorted(each.relative_to("out").as_posix() for each in Path("out").rglob("[!.]*") if each.is_file())


def test_a_folder(ocr, asked):
    scan().save("scans/a.png")
    Path("scans/2025/b c.pdf").write_bytes(pdf_of([scan("1"), paper(), scan("1")]))
    Path("scans/broken.jpg").write_text("no picture")
    done = ocr("--format", "md,JSON")
    assert done.status == 3 and "preset qwen3" in done.err and len(asked) == 2
    assert text_of("out/a.md") == f"{TEXT}\n\n![](a.figures/1-1.png)\n"
    assert text_of("out/2025/b c.md").split("\n\n") == [
        *("<!-- page 1 -->", TEXT, "![](b%20c.figures/1-1.png)"),
        "<!-- page 2 -->",
        *("<!-- page 3 -->", TEXT, "![](b%20c.figures/3-1.png)\n"),
    ]
    assert text_of("out/broken.md").startswith("> **Page 1** failed: scans/broken.jpg is not a picture")
    assert Image.open("out/a.figures/1-1.png").getcolors() == [(186 * 150, (0, 0, 255))]
    [picture], pages = (json.loads(text_of(f"out/{name}.json"))["pages"] for name in ("a", "2025/b c"))
    assert (picture["size"], picture["unit"], picture["blocks"][1]["box"]) == ([*SIZE], "px", [*FIGURE])
    assert (pages[0]["size"], pages[0]["unit"], pages[0]["blocks"][1]["box"]) == (
        [310, 250],
        "pt",
        [155, 150, 248, 225],
    )
    assert [each["status"] for each in pages] == ["read", "blank", "read"]


def test_a_later_run_reads_and_writes_only_what_is_new(ocr, asked):
    scan().save("scans/a.png")
    assert ocr().status == 0
    Path("out/a.md").write_text("corrected")
    Path("out/mine.md").write_text("my notes")
    for name, page in {"A.jpg": scan("1"), "2025/copy.tif": scan(), "mine.png": scan("2")}.items():
        page.save(f"scans/{name}")
    assert ocr("--format", "md,pdf").status == 0 and len(asked) == 3
    assert (text_of("out/a.md"), text_of("out/mine.md")) == ("corrected", "my notes")
    names = ["2025/copy", "A.jpg", "a", "mine.png"]
    assert [each for each in written() if each.endswith("pdf")] == [f"{name}.pdf" for name in names]
    scan("3").save("scans/a.png")
    assert ocr().status == 0 and len(asked) == 4 and TEXT in text_of("out/a.md")
    assert text_of("out/a.edited.md") == "corrected"


def test_no_file_of_the_users_is_lost(ocr, asked):
    scan().save("scans/2025/a.png")
    assert ocr(inputs=["scans/2025"]).status == 0
    mine = ["a.json", "a.figures/1-1.png", "a.figures/1-2 recropped.png"]
    for name in mine:
        Path("out", name).parent.mkdir(exist_ok=True)
        Path("out", name).write_text("mine")
    assert "kept as a.edited.json" in ocr("--format", "md,json").err
    assert [text_of(f"out/{name}") for name in ("a.edited.json", *mine[1:])] == ["mine"] * 3
    scan("2").save("scans/2025/a.png")
    assert ocr("--format", "md,json").status == 0
    assert [text_of(f"out/a.figures/{name}.png") for name in ("1-1.edited", "1-2 recropped")] == ["mine"] * 2
    assert [each for each in written() if each.endswith(("md", "json"))] == ["a.edited.json", "a.json", "a.md"]


def test_two_folders_with_the_same_names_share_an_output(ocr, asked):
    for month in ("jan", "feb"):
        Path(month).mkdir()
        scan(month).save(f"{month}/1.png")
        assert ocr(inputs=[month]).status == 0
    assert [each for each in written() if each.endswith("md")] == ["1.md", "1.png.md"]


def test_the_output_is_never_an_input(command, qwen3, tmp_path, asked):
    (tmp_path / "sub").mkdir()
    scan().save(tmp_path / "sub" / "a.png")
    for _ in range(2):
        done = command("ocr", tmp_path, "-o", tmp_path / "out", "--format", "md,pdf", *qwen3.flags, "-n", 2000)
        assert done.status == 0 and "items: 1," in done.err
    assert "holds other files" in command("ocr", tmp_path, "-o", tmp_path / "sub", *qwen3.flags).err


def test_a_manifests_ids_stay_inside_the_output(ocr, asked):
    for mark in "123":
        scan(mark).save(f"scans/{mark}.png")
    Path("list.csv").write_text("id,file\n../../up,scans/1.png\nlease,scans/2.png|scans/3.png\n")
    assert ocr(inputs=["list.csv"]).status == 0
    assert [each for each in written() if each.endswith("md")] == ["__/__/up.md", "lease/1.md", "lease/2.md"]


def test_limit_pages_and_dry_run(ocr, asked):
    Path("scans/a.pdf").write_bytes(pdf_of([paper(), *map(scan, "1234")]))
    done = ocr("--dry-run")
    assert "pages: 5, to read now: 4, blank or repeated: 1" in done.out and "time to expect" in done.out
    assert not Path("out").exists()
    assert ocr("--limit", 2).status == 0 and text_of("out/a.md").endswith("> **Not read:** page 3 to 5\n")
    assert ocr("--pages", 4).status == 0 and text_of("out/a.md").count("Not read") == 2
    assert ocr().status == 0 and text_of("out/a.md").count(TEXT) == 4


@pytest.mark.parametrize(("hot", "status", "attempts"), [(0.4, 0, 2), (2, 3, 3)])
def test_a_page_that_loops_is_read_again(ocr, monkeypatch, hot, status, attempts):
    asked = script_pages(monkeypatch, lambda settings: ANSWER if settings.temperature >= hot else LOOP)
    scan().save("scans/a.png")
    assert ocr().status == status == ocr().status and len(asked) == attempts
    note = "> **Page 1** is incomplete: the model repeated itself" if status else "the first reading looped"
    assert text_of("out/a.md").count("and so on") <= 1
    assert note in text_of("out/a.md") and (TEXT in text_of("out/a.md")) == (not status)
    seeds = {each.generation.settings.seed for each in asked}
    assert ocr("--retry-failed").status == status
    assert len({each.generation.settings.seed for each in asked} - seeds) == (2 if status else 0)


def test_one_box_for_many_blocks_is_a_loop(ocr, monkeypatch):
    blocks = "".join(f'<p data-bbox="1 2 30 40">{number**3}</p>\n' for number in range(40))
    script_pages(monkeypatch, lambda settings: ANSWER if settings.temperature else blocks)
    scan().save("scans/a.png")
    assert ocr().status == 0 and TEXT in text_of("out/a.md")


def test_a_page_that_is_cut_off_says_so_until_it_is_retried(ocr, asked):
    scan().save("scans/a.png")
    assert ocr("-n", 90).status == 3 and len(asked) == 1
    assert text_of("out/a.md").startswith("The harbour") and "the answer was cut off" in text_of("out/a.md")
    assert ocr("--retry-failed").status == 0 and "cut off" not in text_of("out/a.md")


@pytest.mark.parametrize(
    ("answer", "warning"), [('<p data-bbox="70 190 930 270">One line</p>', "may be missing"), ("", "found no text")]
)
def test_a_page_that_the_model_skims_gets_a_warning(ocr, monkeypatch, answer, warning):
    script_pages(monkeypatch, answer)
    scan().save("scans/a.png")
    assert "1 with warnings" in ocr().err and warning in text_of("out/a.md")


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


@pytest.mark.parametrize("turn", [0, 90, 180, 270])
def test_a_turned_scan_is_read_upright_and_searched_where_it_stands(ocr, asked, turn):
    """The file itself is also rotated, cropped and protected, and its content leaves a transform behind."""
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
    if turn == 180:
        writer.encrypt("", "owner")
    writer.write("scans/a.pdf")
    assert ocr("--format", "md,json,pdf").status == 0
    [read] = json.loads(text_of("out/a.json"))["pages"]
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
    assert ocr("--format", "pdf").status == 0 and written() == ["fax.pdf", "photo.pdf", "results.jsonl"]
    assert Path("scans/photo.jpg").read_bytes() in Path("out/photo.pdf").read_bytes()
    assert all(
        np.array_equal(got, page.convert("RGB")) for got, page in zip(rendered("out/fax.pdf"), pages, strict=True)
    )
    assert_searchable("out/photo.pdf", 0)
    assert_searchable("out/fax.pdf", 0, number=1)


@pytest.mark.parametrize(("own", "mode", "gets_layer"), [(TEXT, 0, False), ("harbour", 3, False), ("No. 12", 0, True)])
def test_a_page_that_has_text_gets_no_second_layer(ocr, asked, own, mode, gets_layer):
    """A visible stamp on a scan is no text layer."""
    canvas = Canvas("scans/a.pdf", (310, 250))
    canvas.drawImage(ImageReader(scan()), 0, 0, 310, 250)
    canvas.setFontSize(5)
    canvas.drawString(5, 5, own, mode)
    canvas.save()
    assert ocr("--format", "pdf").status == 0
    assert (Path("out/a.pdf").read_bytes() != Path("scans/a.pdf").read_bytes()) == gets_layer
    assert pypdf.PdfReader("out/a.pdf").pages[0].extract_text().count("harbour") == 1


def test_text_without_boxes_is_placed_by_page(ocr, monkeypatch):
    words = ["Gr\u00f6\u00dfe", "\u6e2f\u53e3", "\U0001d465", "(a\\b)"]
    script_pages(monkeypatch, "# " + " ".join(words))
    scan().save("scans/a.png")
    assert "so it is placed by page" in ocr("--format", "pdf").err
    assert pypdfium2.PdfDocument("out/a.pdf")[0].get_textpage().get_text_bounded().split() == words


@pytest.mark.parametrize(
    ("files", "name", "ending", "read_at", "temperature"),
    [
        ("qwen3", "tiny", "<|image_pad|><|vision_end|>qwenvl html<|im_end|>", (832, 672), 0),
        ("qwen25", "tiny", "user\nQwenVL HTML <|vision_start|>", (728, 588), 0),
        ("qwen2", "tiny", "<|vision_end|>Transcribe this page as Markdown", (616, 504), 0),
        ("qwen25", "olmOCR-2-7B-1025-Q8_0", "and is_diagram parameters.<|vision_start|>", (1288, 1036), 0.1),
        ("qwen3", "LightOnOCR-3-0.8B", "<|vision_end|>grounding<|im_end|>", (2048, 1664), 0.1),
    ],
)
def test_the_preset_is_chosen_from_the_file(request, tmp_path, monkeypatch, files, name, ending, read_at, temperature):
    files = request.getfixturevalue(files)
    model = qvl.load(shutil.copy(files.model, tmp_path / f"{name}.gguf"), files.mmproj)
    seen = []

    def refused(engine, request, notify):
        seen.append(request)
        raise qvl.QvlError("not run")

    monkeypatch.setattr(type(model._engine), "submit", refused)
    for prompt in (None, "Only the total."):
        assert not model.ocr(pdf_of([scan()]), prompt=prompt)[0].complete
    pad = model._engine.tokenizer.added["<|image_pad|>"]
    own, other = (model.detokenize(np.where(each.prompt.token_keys < 0, pad, each.prompt.token_keys)) for each in seen)
    assert ending in own and "Only the total." in other and "Qwen" not in other and ending not in other
    assert (seen[0].prompt.pictures[0].read_at, seen[0].generation.settings.temperature) == (read_at, temperature)


def test_olmocr_may_ask_for_another_rotation(ocr, monkeypatch):
    answers = iter(
        ["---\nis_rotation_valid: False\nrotation_correction: 90\n---\nNo", "---\nis_table: False\n---\nYes"]
    )
    script_pages(monkeypatch, lambda _: next(answers))
    scan().save("scans/a.png")
    assert ocr("--reader", "olmOCR").status == 0 and text_of("out/a.md") == "Yes\n"
    assert rows_in(Path("out/results.jsonl"))["scans/a.png", None]["rotation"] == 270


def test_the_library_gives_the_same_and_shares_the_output(ocr, asked, qwen3):
    Path("scans/a.pdf").write_bytes(pdf_of([scan("1"), scan("2")]))
    model = qvl.load(qwen3.model, qwen3.mmproj, image_max_tokens=20)
    [document] = model.ocr("scans", "out", formats=["md", "pdf"], pages=2)
    assert [each.status for each in document.pages] == ["not read", "read"] and document.complete
    assert document.markdown == text_of(document.files["md"]) and document.files["pdf"] == Path("out/a.pdf")
    assert "already done: 1" in ocr().err and len(asked) == 2
    one, other = model.ocr([scan(), np.asarray(paper())])
    assert (one.source, one.markdown, one.pages[0].blocks[1].box, other.markdown) == (
        "input 1",
        f"{TEXT}\n",
        FIGURE,
        "",
    )
    for arguments, fact in [
        ({"formats": "pdf"}, "give the folder"),
        ({"output": "o"}, "no name"),
        ({"rotate": 45}, "45"),
    ]:
        with pytest.raises(qvl.QvlError, match=fact):
            model.ocr(scan(), **arguments)


@pytest.mark.parametrize(
    ("more", "fact"),
    [
        (["--format", "docx"], "choose among md,json,pdf"),
        (["--reader", "other"], "choose from docling"),
        (["--limit", "-1"], "give 0 or more"),
        (["--reader", "markdown"], "another command or --reader"),
        (["--rotate", "90"], "another --rotate"),
    ],
)
def test_what_is_refused(ocr, asked, more, fact):
    scan().save("scans/a.png")
    ocr()
    done = ocr(*more)
    assert done.status == 1 and fact in done.err


def test_a_missing_extra_is_named(ocr, monkeypatch):
    monkeypatch.setitem(sys.modules, "docling_core", None)
    assert "`ocr` extra; run `pip install docling-core`" in ocr().err
