"""Granite-Docling, a published page reader, on a page that the tests draw."""

import json
import re
import shutil

import numpy as np
import pypdfium2
import pytest
from reportlab.lib.styles import getSampleStyleSheet
from reportlab.platypus import Paragraph, SimpleDocTemplate, Table

import qvl
from bench.divergence import divergences
from bench.pages import answer_logits, with_tower
from qvl.files.gguf import GgufFile
from tests.support.command import run_qvl
from tests.support.llama_converter import run_converter
from tests.support.numbers import relative_error
from tests.support.serving import recipe, server_in_thread
from tests.support.truth import Transformers

GRANITE, PROMPT = "ibm-granite/granite-docling-258M", "Convert this page to docling."
TITLE, PROSE = (
    "Harbour Report",
    "In 2025 the harbour handled 48,170 tonnes of timber, a third more than in the year before.",
)
ROWS = [["Quay", "Ships"], ["North", "312"], ["South", "87"]]


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    path, styles = tmp_path_factory.mktemp("page") / "page.pdf", getSampleStyleSheet()
    table = Table(ROWS, style=[("GRID", (0, 0), (-1, -1), 0.5, "black")], spaceBefore=20)
    parts = [Paragraph(TITLE, styles["Heading1"]), Paragraph(PROSE, styles["Normal"]), table]
    SimpleDocTemplate(str(path), pagesize=(595, 297)).build(parts)
    return path


def test_exact_mode_gives_transformers_tokens(published, page):
    with pypdfium2.PdfDocument(page) as document:
        picture = document[0].render(scale=2).to_pil().convert("RGB")
    truth = Transformers(published(GRANITE))
    want = truth.greedy(
        [{"type": "image"}, {"type": "text", "text": PROMPT}], [picture], 200, [truth.tokenizer.eos_token_id]
    )
    result = qvl.load(GRANITE, precision="exact").generate(PROMPT, [picture], temperature=0, max_tokens=200)
    assert (result.tokens, result.finish_reason) == (want, "stop")
    assert PROSE in result.text


def test_the_command_reads_the_page(page):
    status, out, err = run_qvl("-hf", GRANITE, "--pdf", page, "-p", PROMPT, "--special", "--temp", 0)
    assert status == 0, err
    assert all(fact in out for fact in ("<doctag>", TITLE, PROSE, *(f">{cell}<" for row in ROWS for cell in row))), out


def test_doclings_own_preset_reads_the_page_through_the_server(page, capsys):
    with server_in_thread(qvl.load(GRANITE)) as server:
        exec(recipe("Docling", "python", server).replace('"report.pdf"', repr(str(page))), {})
    markdown = capsys.readouterr().out
    assert f"# {TITLE}" in markdown and PROSE in markdown and re.search(r"\| North +\| +312 \|", markdown), markdown


def test_the_int8_tower_costs_little_kl_divergence(page):
    """`bench.pages` measures the same on real pages."""
    writer = qvl.load(f"{GRANITE}:q8_0")
    answer = writer.generate(PROMPT, [page], temperature=0, max_tokens=200).tokens
    [divergence] = divergences(*(answer_logits(with_tower("q8_0", each), page, answer) for each in ("exact", "fast")))
    print(f"mean KL divergence over {len(answer)} tokens: {divergence:.5f}")
    assert len(answer) > 50 and 0 < divergence <= 0.002


def test_the_files_from_llama_cpps_converter(published, tmp_path):
    """It too refuses the token that has no embedding, so that is taken out first."""
    import tokenizers

    folder = shutil.copytree(published(GRANITE), tmp_path / "granite")
    (folder / "added_tokens.json").unlink()
    settings = json.loads((folder / "tokenizer_config.json").read_text("utf-8"))
    settings["added_tokens_decoder"].pop("100352", None)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    files = tmp_path / "model.gguf", tmp_path / "mmproj-model.gguf"
    calls = [folder, "--outfile", files[0]], [folder, "--outfile", files[1], "--mmproj"]
    run_converter("convert_hf_to_gguf.py", *([*each, "--outtype", "bf16"] for each in calls))
    assert GgufFile(files[0]).text("tokenizer.ggml.pre") == "granite-docling"

    theirs, ours = (qvl.load(*each, precision="exact", image_max_tokens=64) for each in (files, [GRANITE]))
    picture = np.random.default_rng(0).integers(0, 256, (300, 200, 3), np.uint8)
    assert relative_error(theirs.logits(PROMPT, [picture]), ours.logits(PROMPT, [picture])) < 2e-5
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    rng, alphabet = np.random.default_rng(0), [*"aeT' .,\n\t019éß中🦙\u0301", "the", "  ", "'s", "2025"]
    for text in ("".join(rng.choice(alphabet, 30)) for _ in range(500)):
        assert theirs.tokenize(text) == ours.tokenize(text) == tokenizer.encode(text).ids
