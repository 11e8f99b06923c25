"""What users stored with a release opens whole. Each folder of tests/released was written by the commit that it names.

4299560 holds a converted Qwen2.5-VL and an EAGLE-3 head with random weights, the logits that the commit gave on them, a
batch's results, and a KL base file. c86d94b holds a folder of `qvl ocr` and a batch with `--fields`, from that model
with scripted answers, and the chat page's storage, which tests/peers/page/test_storage.py opens.
"""

import datetime
import json
import shutil
from pathlib import Path

import numpy as np
import openpyxl
import pytest

import qvl
from tests.support.checkpoints import picture
from tests.support.files import ROOT
from tests.support.numbers import relative_error
from tests.support.scans import ANSWER, scan, script_pages

MODEL = ["-m", "tiny-F16.gguf", "--mmproj", "mmproj-tiny-F16.gguf", "--precision", "exact"]


@pytest.fixture(params=["4299560"])
def release(request, tmp_path, monkeypatch):
    folder = shutil.copytree(ROOT / "tests" / "released" / request.param, tmp_path / "copy")
    monkeypatch.chdir(folder)
    return folder


def test_converted_files(release):
    model = qvl.load("tiny-F16.gguf", "mmproj-tiny-F16.gguf", precision="exact", draft="eagle3-F16.gguf")
    clip = {"type": "video", "video": [picture(56, 56, seed) for seed in range(4)]}  # for qvl.tokens_per_second
    assert relative_error(model.logits("Read it.", ["scans/1.png", clip], last=2), np.load("logits.npy")) < 2e-5
    assert model.generate("Hi", max_tokens=4, ignore_eos=True, draft_tokens=2).drafted


def test_batch_results_resume_and_export(release, command):
    stored = (release / "results.jsonl").read_bytes()
    picture(28, 28, seed=1).save("scans/3.png")
    question = ["-p", "Read it.", "-n", 8, "--temp", 0, "--regex", "[a-z]{4}"]
    _, _, err = command("batch", "scans", "-o", "results.jsonl", *MODEL, *question, "--csv", "table.csv")
    assert "items: 3, already done: 2" in err
    now = (release / "results.jsonl").read_bytes()
    assert now.startswith(stored) and json.loads(now.removeprefix(stored))["id"] == "scans/3.png"
    assert '"heow"' in (release / "table.csv").read_text("utf-8")


def test_a_batch_with_fields_resumes_and_exports(release, command, monkeypatch):
    shutil.copytree(ROOT / "tests" / "released" / "c86d94b" / "fields", release, dirs_exist_ok=True)
    stored = {name: Path(name).read_bytes() for name in ("results.jsonl", "table.xlsx")}
    asked = script_pages(monkeypatch, '{"number": "8", "date": "27.11.2025", "total": "73,25", "state": "open"}')
    fields = "number, date:date, total:number, state:[paid, open]"
    picture(28, 28, seed=1).save("scans/2.png")
    done = command(
        "batch", "scans", "-o", "results.jsonl", *MODEL, "--temp", 0, "--fields", fields, "--xlsx", "table.xlsx"
    )
    assert done.status == 0 and len(asked) == 1 and "YYYY" not in asked[0].generation.settings.instruction
    assert Path("results.jsonl").read_bytes().startswith(stored["results.jsonl"])
    assert Path("table.earlier.xlsx").read_bytes() == stored["table.xlsx"]
    assert [row[3:7] for row in openpyxl.load_workbook("table.xlsx").active.values][1:] == [
        ("007", datetime.datetime(2025, 3, 4), 12.5, "paid"),
        ("8", datetime.datetime(2025, 11, 27), 73.25, "open"),
    ]


def test_a_kl_base_file(release, command):
    result = json.loads(
        command("perplexity", *MODEL, "--kl-divergence-base", "base.kld", "--kl-divergence", "--json").out
    )
    assert result["perplexity"] == pytest.approx(500.1034, 1e-4)
    assert result["kl_divergence"] == pytest.approx(0, abs=1e-4) and result["same_top_token"] == 1


def test_an_ocr_folder_resumes(release, command, monkeypatch):
    shutil.copytree(ROOT / "tests" / "released" / "c86d94b", release / "ocr")
    monkeypatch.chdir(release / "ocr")
    asked = script_pages(monkeypatch, ANSWER)
    stored = {each: each.read_bytes() for each in Path("out").rglob("[!.]*") if each.is_file()}
    model = [f"../{each}" if each.endswith("gguf") else each for each in MODEL]
    flags = [
        "ocr",
        "scans",
        "-o",
        "out",
        *model,
        "--format",
        "md,json,pdf",
        "--reader",
        "qwen3",
        "--image-max-tokens",
        20,
    ]
    assert command(*flags).status == 0 and not asked
    assert stored == {each: each.read_bytes() for each in Path("out").rglob("[!.]*") if each.is_file()}
    # A file that is written anew gets the PDF's letters, and a picture that is replaced leaves its files.
    Path("out/b.md").unlink()
    scan("1").save("scans/a.png")
    assert command(*flags).status == 0 and len(asked) == 1 and not [*Path("out").rglob("*.edited.*")]
    assert "more lumber than" in Path("out/b.md").read_text("utf-8")
    assert Path("out/a.replaced/a.pdf").read_bytes() == stored[Path("out/a.pdf")]
