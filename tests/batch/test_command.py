"""`qvl batch`: its rows, resuming, and its exports."""

import contextlib
import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from qvl.batch import results
from qvl.batch.items import Input, Item
from qvl.batch.results import Results, locked_results
from qvl.media import pdf, pictures
from tests.support import media
from tests.support.checkpoints import picture
from tests.support.command import COMMAND
from tests.support.media import pdf_of
from tests.support.piles import interrupt, rows_in, write_pile
from tests.support.serving import script

RESULTS = Path("r.jsonl")
PAGES = [picture(84, 56, seed) for seed in range(4)]
A, B, C = (f"scans/{name}" for name in ("a.png", "b.pdf", "c.jpg"))


@pytest.fixture
def flags(qwen2):
    return [*qwen2.flags, "--precision", "exact", "-p", "Read it.", "-n", 8, "--temp", 1]


@pytest.fixture
def batch(command, flags, tmp_path, monkeypatch):
    """In a folder with a picture, a PDF of three pages, a broken file, and two that are no input."""
    monkeypatch.chdir(tmp_path)
    Path("scans").mkdir()
    PAGES[0].save(A)
    Path(B).write_bytes(pdf_of(PAGES[1:]))
    for name in (C, "scans/notes.txt", "scans/._a.png"):
        Path(name).write_text("no picture")
    return lambda *more, inputs=("scans",): command("batch", *inputs, "-o", RESULTS, *flags, *more)


def test_the_rows(batch, model):
    done, rows = batch("--seed", 7), rows_in(RESULTS)
    assert done.status == 3 and "4 answered, 1 failed" in done.err and not done.out
    assert "not a picture" in rows.pop((C, None))["error"]
    for key, page in zip([(A, None), (B, 1), (B, 2), (B, 3)], PAGES, strict=True):
        seed, row = Item(Input(key[0], ()), "", True, key[1]).seed(7), rows.pop(key)
        want = model.generate("Read it.", page, max_tokens=8, temperature=1, seed=seed)
        assert (row["source"], row["text"], row["finish_reason"]) == (key[0], want.text, want.finish_reason)
        assert (row["prompt_tokens"], row["completion_tokens"]) == (want.usage.prompt_tokens, len(want.tokens))
        assert row["pictures"][0]["read_at"] == [84, 56]
    assert not rows


def test_whole_documents_and_ranges(batch, model):
    assert (
        batch("--per", "document", "--pages", "2-", "--temp", 0, inputs=["scans/*.pdf", B, Path(B).absolute()]).status
        == 0
    )
    [row] = rows_in(RESULTS).values()
    assert (
        row["page"] is None and row["text"] == model.generate("Read it.", PAGES[2:], max_tokens=8, temperature=0).text
    )


def test_more_pages_may_be_asked_for_later(batch):
    assert "so none of 9" in batch("--pages", 9, inputs=[B]).err
    assert batch("--pages", 2, inputs=[B]).status == 0 and [*rows_in(RESULTS)] == [(B, 2)]
    assert "already done: 1" in batch(inputs=[B]).err and len(rows_in(RESULTS)) == 3


@pytest.mark.parametrize("end", [b"", b"\0" * 40])
@pytest.mark.parametrize("kept", [0, 3, 90, -1])
def test_a_torn_row_is_redone_with_the_stored_seed(batch, kept, end):
    batch()
    want, lines = rows_in(RESULTS), RESULTS.read_bytes().splitlines(keepends=True)
    RESULTS.write_bytes(lines[0] + lines[1] + lines[2][:kept] + end)
    batch("--parallel", 1, inputs=[C, B, A])
    assert rows_in(RESULTS) == want


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="sends signals")
def test_kills_change_no_row(command, flags, tmp_path):
    arguments = [write_pile(tmp_path / "pile", 50), *flags, "--seed", 1, "--parallel", 3]
    assert command("batch", *arguments, "-o", tmp_path / "calm").status == 3
    want = rows_in(tmp_path / "calm")
    assert len({row["id"] for row in want.values()}) == 50 and len({row.get("text") for row in want.values()}) > 40
    assert interrupt(arguments, tmp_path / "stopped", len(want), 3)
    command("batch", *arguments, "-o", tmp_path / "stopped")
    assert rows_in(tmp_path / "stopped") == want


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="limits a file's size")
@pytest.mark.parametrize("replacing", [False, True])
def test_a_full_disk_loses_nothing(batch, flags, replacing):
    batch()
    want, lines = rows_in(RESULTS), RESULTS.read_bytes().splitlines(keepends=True)
    RESULTS.write_bytes(before := b"".join(lines if replacing else lines[:3]))
    size = len(before) + (-20 if replacing else 20)
    limit = f"import os, sys, resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))"
    limit += "; os.execv(sys.executable, sys.argv[1:])"
    arguments = [*COMMAND, "batch", "scans", "-o", RESULTS, "--retry-failed", *flags]
    done = subprocess.run([sys.executable, "-c", limit, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 1 and "free some space" in done.stderr
    assert RESULTS.read_bytes() == before and not [*Path().glob("*.part")]
    batch()
    assert rows_in(RESULTS) == want


def test_changed_inputs_are_redone(batch):
    batch()
    old, times = rows_in(RESULTS), Path(B).stat()
    Path(B).write_bytes(pdf_of(PAGES[:2]))
    os.utime(B, ns=(times.st_atime_ns, times.st_mtime_ns))
    PAGES[0].save(C)
    done, new = batch(), rows_in(RESULTS)
    assert done.status == 0 and "already done: 1; changed inputs: 2" in done.err
    assert new[A, None] == old[A, None] and new[B, 1]["text"] != old[B, 1]["text"] and (B, 3) not in new
    assert rows_in(Path("r.replaced.jsonl")) == {(B, page): old[B, page] for page in (1, 2, 3)}


def test_rows_outlast_their_files_and_follow_them(batch):
    batch()
    texts = sorted(row.get("text", "") for row in rows_in(RESULTS).values())
    Path("scans").rename("filed")
    assert "already done: 5" in batch(inputs=["filed"]).err
    assert "already done: 5" in batch(inputs=[Path("filed").absolute()]).err
    assert sorted(row.get("text", "") for row in rows_in(RESULTS).values()) == texts
    assert all(Path(row["source"]).is_absolute() for row in rows_in(RESULTS).values())

    Path("m.csv").write_text("id,file\none,filed/a.png\n")
    batch(inputs=["m.csv"])
    before = RESULTS.read_bytes()
    shutil.rmtree("filed")
    done = batch(inputs=["m.csv"])
    assert done.status == 3 and "earlier rows of one are kept" in done.err and RESULTS.read_bytes() == before
    Path("m.csv").write_text("id,file\none,other.png\n")
    assert batch(inputs=["m.csv"]).status == 3 and "other.png" in rows_in(RESULTS)["one", None]["error"]


def test_a_renamed_or_respelt_file_has_one_row(batch):
    batch()
    Path(B).rename("scans/acme.pdf")
    PAGES[1].save(A)
    assert "already done: 4; changed inputs: 1" in batch(inputs=[Path("scans").absolute()]).err
    assert len(rows_in(RESULTS)) == 5


def test_a_retry_may_raise_the_limit_on_tokens(batch):
    batch("-n", 12, "--seed", 1)
    want = rows_in(RESULTS)
    RESULTS.unlink()
    batch("--seed", 1)
    assert "another sampling" in batch("-n", 4, "--retry-failed").err
    assert batch("-n", 12, "--retry-failed").status == 3 and rows_in(RESULTS) == want


def test_a_text_file_tells_of_pages_that_it_lacks(batch):
    batch("--pages", 3, "--text-dir", "texts", inputs=[B])
    [text] = Path("texts").glob("*.txt")
    row = rows_in(RESULTS)[B, 3]
    assert text.read_bytes().decode() == "[not read: page 1 to 2]\f" + page_text(row)


def page_text(row):
    return row["text"] + "\n[cut off: the answer reached a limit on its length]" * (row["finish_reason"] == "length")


def test_warnings_and_unfinished_pages_reach_the_rows_and_exports(batch):
    PAGES[0].save("scans/two.gif", save_all=True, append_images=[PAGES[1]])
    done = batch("--ignore-eos", "--text-dir", "texts", "--csv", "t.csv", inputs=["scans/two.gif", A])
    rows = rows_in(RESULTS)
    [warning] = rows["scans/two.gif", None]["warnings"]
    assert "only number 1 is read" in warning and "warnings" not in rows[A, None] and "1 with warnings" in done.err
    [text] = Path("texts").glob("two*.txt")
    assert text.read_bytes().decode().endswith(f"reached a limit on its length]\n[warning: {warning}]")
    assert warning in Path("t.csv").read_text("utf-8")


def test_a_prompt_files_last_blank_lines_count_only_in_a_run_that_began_with_them(batch, command, flags):
    Path("p.txt").write_text("Read it. \n\n\n")
    from_file = ["-f", "p.txt", *(each for each in flags if each not in ("-p", "Read it."))]
    for prompt in ("Read it.", "Read it. \n\n"):
        RESULTS.unlink(missing_ok=True)
        batch("-p", prompt, inputs=[A])
        assert "already done: 1" in command("batch", A, "-o", RESULTS, *from_file).err


def test_skipped_files_are_named(batch):
    for name in ("letter.docx", "sums.xlsx", *(f"{number}.xml" for number in range(60))):
        Path("scans", name).write_bytes(b"PK")
    said = batch().err
    assert all(name in said for name in ("letter.docx", "sums.xlsx", "notes.txt", "49.xml, 10 more .xml files"))


@pytest.mark.parametrize("inputs", [["scans"], ["m.csv"]])
@pytest.mark.parametrize("archived", [False, True])
def test_another_folders_file_of_the_same_name_replaces_no_answer(
    command, flags, tmp_path, monkeypatch, inputs, archived
):
    def run(folder, *inputs):
        monkeypatch.chdir(tmp_path / folder)
        return command("batch", *inputs, "-o", tmp_path / RESULTS, *flags)

    for month, page in zip(("may", "june"), PAGES, strict=False):
        (tmp_path / month / "scans").mkdir(parents=True)
        page.save(tmp_path / month / "scans/1.png")
        (tmp_path / month / "m.csv").write_text("id,file\n1,scans/1.png\n")
    assert run("may", *inputs).status == 0
    monkeypatch.chdir(tmp_path)
    before = RESULTS.read_bytes()
    if archived:
        shutil.rmtree("may")
    done = run("june", *inputs)
    assert done.status == 1 and os.path.join("may", "scans", "1.png") in done.err and "would be lost" in done.err  # noqa: PTH118
    assert (tmp_path / RESULTS).read_bytes() == before
    assert run(".", "june/scans").status == 0 and len(rows_in(RESULTS)) == 2


def test_a_folder_that_has_moved_may_still_change(batch, command, flags, monkeypatch):
    batch(inputs=[A])
    Path("moved").mkdir()
    Path("scans").rename("moved/scans")
    monkeypatch.chdir("moved")
    assert "already done: 1" in command("batch", A, "-o", ".." / RESULTS, *flags).err
    PAGES[1].save(A)
    assert "changed inputs: 1" in command("batch", A, "-o", ".." / RESULTS, *flags).err


def test_results_that_have_moved_alone_take_a_changed_input(batch):
    batch(inputs=[A])
    Path("out").mkdir()
    PAGES[1].save(A)
    assert "changed inputs: 1" in batch("-o", RESULTS.rename("out/r.jsonl"), inputs=[A]).err


@pytest.mark.slow
def test_retrying_many_rows_rewrites_the_file_few_times(batch, monkeypatch):
    Path("m.csv").write_text("id,file\n" + "".join(f"{number},{C}\n" for number in range(40)) + f"pdf,{B}\n")
    batch("--seed", 1, inputs=["m.csv"])
    PAGES[0].save(C)
    Path(B).write_bytes(pdf_of(PAGES))
    rewrites, replace = [], Results.replace
    monkeypatch.setattr(results, "REWRITE_PATIENCE", 1e12)
    monkeypatch.setattr(Results, "replace", lambda self, *given: (rewrites.append(given[0]), replace(self, *given)))
    assert batch("--retry-failed", inputs=["m.csv"]).status == 0 and len([*filter(None, rewrites)]) == 2
    got = rows_in(RESULTS)
    RESULTS.unlink()
    batch("--seed", 1, inputs=["m.csv"])
    assert len(got) == 44 and got == rows_in(RESULTS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "failing"), [(pdf, "_draw", 3), (pdf, "_outline", 1), (pictures, "_decode_first", 1)]
)
def test_a_crash_costs_its_own_rows_until_they_are_retried(batch, monkeypatch, owner, name, failing):
    batch("--seed", 1, inputs=[A, B])
    want = rows_in(RESULTS)
    RESULTS.unlink()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, media.crashing)
        assert batch("--seed", 1, inputs=[A, B]).status == 3
    failed = RESULTS.read_text()
    assert failed.count("decoder crashed") == failing and '"text"' in failed
    assert batch(inputs=[A, B]).status == 3 and RESULTS.read_text() == failed
    assert batch("--retry-failed", inputs=[A, B]).status == 0 and rows_in(RESULTS) == want


def test_another_run_is_refused(batch, qwen2, qwen25):
    batch("--seed", 1)
    before = RESULTS.read_bytes()
    for source, target in ((qwen2.model, "same.gguf"), (qwen2.mmproj, "tuned.gguf")):
        shutil.copy(source, target)
    with Path("tuned.gguf").open("r+b") as file:
        file.seek(-4000, os.SEEK_END), file.write(b"\0")
    for other, fact in [
        (qwen25.flags, "model"),
        (["--mmproj", "tuned.gguf"], "projector"),
        (["-p", "Other"], "prompt"),
        (["-sys", "Other"], "prompt"),
        (["--chat-template", "chatml"], "prompt"),
        (["-j", "{}"], "schema"),
        (["--image-max-tokens", 9], "budget"),
        (["--top-k", 3], "sampling"),
        (["-n", 9], "sampling"),
        (["-l", "5-inf"], "sampling"),
        (["--seed", 2], "seed"),
        (["--precision", "fast"], "precision"),
        (["--per", "document"], "--per"),
    ]:
        done = batch(*other)
        assert done.status == 1 and f"from another {fact}" in done.err
    assert "already done: 5" in batch("-m", "same.gguf", "-t", 1, "-c", 4000, "--top-k", 40).err
    assert RESULTS.read_bytes() == before


@pytest.mark.parametrize("name", [RESULTS, Path("link")], ids=str)
def test_two_runs_cannot_write_one_file(batch, name):
    if name != RESULTS:
        with contextlib.suppress(OSError):
            name.symlink_to(RESULTS)
        if sys.platform == "win32" and not name.is_symlink():
            pytest.skip("needs symbolic links, which take a privilege on Windows, and which Wine does not make")
    with locked_results(name):
        assert "another run is writing" in batch().err
    assert batch().status == 3


@pytest.mark.parametrize(
    ("content", "fact"),
    [
        ("my notes", "no row of"),
        ('{"source": "x"}\n', "no row of"),
        ('{"format": 2}\n', "later qvl"),
        ("\0a binary", "no row of"),
    ],
)
def test_other_files_are_left_alone(batch, content, fact):
    RESULTS.write_text(content)
    assert fact in batch().err and RESULTS.read_text() == content


@pytest.mark.parametrize(
    ("more", "fact"),
    [
        (["--no-mmproj"], "without a projector"),
        (["-j", '{"not": {}}'], "schema"),
        (["-p", ""], "no prompt"),
        (["--csv", A], "would be lost"),
        (["--text-dir", "scans"], "holds other files"),
        (["nowhere"], "no file or folder"),
    ],
)
def test_what_would_fail_for_all_fails_first(batch, more, fact):
    done = batch(*more)
    assert done.status == 1 and fact in done.err and not RESULTS.exists()


def test_outputs_never_become_inputs(batch):
    batch("--csv", "t.csv", "--text-dir", "texts", "--draw", "scans/drawn", inputs=["."])
    PAGES[0].save("scans/drawn/copy.png")
    for inputs in (["."], ["**"], [*Path().glob("[!.]*")], ["scans/drawn/copy.png", "scans"]):
        assert "items: 5, already done: 5" in batch(inputs=inputs).err


def test_the_table(batch, monkeypatch, model):
    value = {"id": "007", "name": '=1+1, "é"\n', "sum": {"net": -5.5, "sign": "-"}, "lines": [1], "paid": True}
    script(monkeypatch, model, json.dumps(value, ensure_ascii=False))
    batch("-j", "{}", "-n", 200, "--csv", "t.csv", inputs=[A, C])
    assert rows_in(RESULTS)[A, None]["parsed"] == value
    with Path("t.csv").open(encoding="utf-8-sig", newline="") as file:
        good, bad = csv.DictReader(file)
    cells = {
        "id": A,
        "parsed.id": "007",
        "name": "'" + value["name"],
        "sum.net": "-5.5",
        "sum.sign": "'-",
        "lines": "[1]",
        "paid": "true",
    }
    assert good.items() >= cells.items() and "not a picture" in bad["error"] and not bad["name"]


def test_json_that_is_cut_off_is_a_failure(batch):
    assert batch("-j", '{"type": "array", "minItems": 50}', inputs=[A]).status == 3
    [row] = rows_in(RESULTS).values()
    assert row["finish_reason"] == "length" and "cut off" in row["error"] and "parsed" not in row


def test_text_files_have_names_of_their_own(batch, command):
    ids = ["a", "A", "x/a", "../../a", "a.", "CON", "é" * 300, "é" * 301, "\udc80"]
    Path("m.jsonl").write_text("".join(json.dumps({"id": each, "file": B}) + "\n" for each in ids))
    batch(inputs=["m.jsonl"])
    assert command("batch", "-o", RESULTS, "--text-dir", "out/texts").status == 0
    rows, files = rows_in(RESULTS), [*Path("out/texts").glob("*.txt")]
    assert len({each.name.lower() for each in files}) == len(ids)
    want = {"\f".join(page_text(rows[each, page]) for page in (1, 2, 3)) for each in ids}
    assert {each.read_bytes().decode() for each in files} == want and len(want) == len(ids)


FORMAT_1 = """\
{"source": "scans/a.txt", "id": "one", "page": null, "pages": null, "text": "Kept", "finish_reason": "stop", \
"prompt_tokens": 9, "completion_tokens": 1, "pictures": [], "input": "71f617b93cd59bb7", "format": 1, "run": RUN}
"""
RUN_1 = {
    "model": "a1b93e4c095824ef",
    "projector": "a1b93e4c095824ef",
    "prompt": "5656f9e268708a91",
    "schema": "24122e49e97172ef",
    "budget": {"image_max_tokens": 99},
    "sampling": {"max_tokens": 8, "temperature": 1.0},
    "precision": "exact",
    "per": "page",
    "seed": 4,
}


def test_a_file_of_format_1_resumes(batch, monkeypatch):
    """The digests and the seed here are part of the format: a release that computes others must migrate."""
    from qvl.batch import job

    monkeypatch.setattr(job, "model_digest", lambda path: "0" * 64)
    Path("scans/a.txt").write_text("content")
    Path("m.csv").write_text("id,file,prompt\none,scans/a.txt,Why?\n")
    RESULTS.write_text(FORMAT_1.replace("RUN", json.dumps(RUN_1)))
    done = batch("--image-max-tokens", 99, "-j", '{"type": "object"}', "--csv", "t.csv", inputs=["m.csv"])
    assert done.status == 0 and "already done: 1" in done.err and '"Kept"' in Path("t.csv").read_text("utf-8")
    assert Item(Input("one", ()), "", True, 2).seed(Results(RESULTS).run["seed"]) == 0x54FC07FBAEA7E2D9


@pytest.mark.parametrize(
    "manifest", ["", "file\nscans/a.png|scans/b.pdf\nscans/gone.png\n", "id,file\nx\\1,scans/a.png\n"]
)
def test_results_with_backslashes_resume(batch, manifest):
    """As the first release wrote them on Windows."""
    Path("m.csv").write_text(manifest)
    inputs = ["m.csv" if manifest else "scans"]
    batch(inputs=inputs)
    want = rows_in(RESULTS)
    assert "scans\\" not in json.dumps([(row["source"], row["id"]) for row in want.values()])
    RESULTS.write_bytes(RESULTS.read_bytes().replace(b"scans/", b"scans\\\\"))
    assert f"already done: {len(want)}" in batch(inputs=inputs).err
    keys = ("source", "text", "input")
    assert {item: [row.get(key) for key in keys] for item, row in rows_in(RESULTS).items()} == {
        item: [row.get(key) for key in keys] for item, row in want.items()
    }


def test_rows_with_backslashes_outlast_their_files(batch):
    Path("m.csv").write_text(f"id,file\none,{A}\n")
    batch(inputs=["m.csv"])
    want = rows_in(RESULTS)
    RESULTS.write_bytes(RESULTS.read_bytes().replace(b'"source": "scans/', b'"source": "scans\\\\'))
    Path(A).unlink()
    assert "earlier rows of one are kept" in batch(inputs=["m.csv"]).err and rows_in(RESULTS) == want


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows keeps an open file from being replaced")
@pytest.mark.parametrize("held", ["t.csv", RESULTS])
def test_a_file_that_another_program_has_open(batch, held):
    batch("--csv", "t.csv")
    before = Path(held).read_bytes()
    with Path(held).open("rb"):
        done = batch("--csv", "t.csv", "--retry-failed")
    assert done.status == 1 and "has it open" in done.err and "space" not in done.err
    assert Path(held).read_bytes() == before and not [*Path().glob("*.part")]
    assert "exported to t.csv" in batch("--csv", "t.csv", "--retry-failed").err
