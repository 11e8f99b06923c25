"""What users stored with a release opens whole. Each folder of tests/released was written by the commit that it names.

It holds a converted Qwen2.5-VL and an EAGLE-3 head with random weights, the logits that the commit gave on them, a
batch's results, and a KL base file.
"""

import json
import shutil

import numpy as np
import pytest

import qvl
from tests.support.checkpoints import picture
from tests.support.files import ROOT
from tests.support.numbers import relative_error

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


def test_a_kl_base_file(release, command):
    result = json.loads(
        command("perplexity", *MODEL, "--kl-divergence-base", "base.kld", "--kl-divergence", "--json").out
    )
    assert result["perplexity"] == pytest.approx(500.1034, 1e-4)
    assert result["kl_divergence"] == pytest.approx(0, abs=1e-4) and result["same_top_token"] == 1
