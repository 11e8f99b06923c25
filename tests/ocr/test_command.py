"""`qvl ocr` and `Model.ocr`, with a model that reads from a script."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import qvl
from tests.support.media import pdf_of
from tests.support.piles import rows_in
from tests.support.scans import FIGURE, LINES, SIZE, paper, scan, script_pages

TEXT = " ".join(LINES)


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


@pytest.mark.slow
def test_several_helpers_write_what_one_does(ocr, asked, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "0")  # a PDF's font has the time at which it was made
    monkeypatch.setattr("qvl.ocr.documents.in_worker", lambda work, *given, **_: work(*given))

    def files():
        assert ocr("--format", "md,json,pdf").status == 3
        found = {name: Path("out", name).read_bytes() for name in written() if name != "results.jsonl"}
        shutil.rmtree("out")
        return found

    for number in range(5):
        scan(str(number % 4)).save(f"scans/{number}.png")
    Path("scans/b.pdf").write_bytes(pdf_of([scan("5"), paper(), scan("6"), scan("5")]))
    Path("scans/broken.jpg").write_text("no picture")
    monkeypatch.setattr("qvl.system.background.MAX_HELPERS", 1)
    want = files()
    monkeypatch.setattr("qvl.system.background.MAX_HELPERS", 4)
    monkeypatch.setattr("qvl.system.machine.max_threads", lambda: 8)
    assert files() == want and len(asked) == 2 * 6 and len(want) == 28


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
    assert [each for each in written() if each.endswith(("md", "json"))] == [
        "a.edited.json",
        "a.json",
        "a.md",
        "a.replaced/a.json",
        "a.replaced/a.md",
    ]


def test_a_document_whose_input_is_replaced_keeps_its_files(ocr, asked):
    """A scanner uses a name again after its file has been taken away."""
    earlier = []
    for mark in "123":
        scan(mark).save("scans/a.png")
        assert ocr("--format", "md,pdf").status == 0
        earlier.append(Path("out/a.pdf").read_bytes())
    assert [Path(f"out/a.{each}/a.pdf").read_bytes() for each in ("replaced", "replaced-2")] == earlier[:2]
    assert {"a.replaced/a.md", "a.replaced/a.figures/1-1.png"} < {*written()}


def test_a_name_stays_with_its_document(ocr, asked):
    for mark, name in enumerate(["a.png", "a.jpg"]):
        scan(str(mark)).save(f"scans/{name}")
        ocr("--format", "json")
    assert ocr("--format", "json", inputs=[Path("scans").absolute()]).status == 0
    Path("scans/a.png").rename("scans/b.png")
    scan("2").save("scans/a.bmp")
    assert ocr("--format", "json").status == 0 and len(asked) == 3
    sources = {each: json.loads(text_of(f"out/{each}"))["source"][-5:] for each in written() if each.endswith("json")}
    assert sources == {"a.json": "a.png", "a.jpg.json": "a.jpg", "a.bmp.json": "a.bmp", "b.json": "b.png"}


@pytest.mark.parametrize("suffix", [".md", ".png"])
def test_a_file_written_just_before_a_kill_is_not_taken_for_the_users(ocr, asked, monkeypatch, suffix):
    def dying(source, target, replace=os.replace):
        replace(source, target)
        if Path(target).suffix == suffix:
            raise KeyboardInterrupt

    scan().save("scans/a.png")
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", dying)
        assert ocr().status != 0
    assert ocr().status == 0 and written() == ["a.figures/1-1.png", "a.md", "results.jsonl"]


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


@pytest.mark.slow
def test_limit_pages_and_dry_run(ocr, asked):
    Path("scans/a.pdf").write_bytes(pdf_of([paper(), *map(scan, "1234")]))
    done = ocr("--dry-run")
    assert "pages: 5, to read now: 4, blank or repeated: 1" in done.out and "time to expect" in done.out
    assert not Path("out").exists()
    assert ocr("--limit", 2).status == 0 and text_of("out/a.md").endswith("> **Not read:** page 3 to 5\n")
    assert ocr("--pages", 4).status == 0 and text_of("out/a.md").count("Not read") == 2
    assert ocr().status == 0 and text_of("out/a.md").count(TEXT) == 4


def test_a_page_that_is_cut_off_says_so_until_it_is_retried(ocr, asked):
    scan().save("scans/a.png")
    assert ocr("-n", 90).status == 3 and len(asked) == 1
    assert text_of("out/a.md").startswith("The harbour") and "the answer was cut off" in text_of("out/a.md")
    assert ocr("--retry-failed").status == 0 and "cut off" not in text_of("out/a.md")


@pytest.mark.slow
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
        (["--format", "docx"], "choose among md,txt,json,docling,csv,pdf"),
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
