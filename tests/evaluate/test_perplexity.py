"""Scores and their statistics, against the NumPy reference."""

import json
import re
import shutil
import tracemalloc
from pydoc_data.topics import topics
from types import SimpleNamespace

import numpy as np
import pytest

import qvl
from qvl.engine.runner import ModelRunner
from qvl.evaluate.passages import text_chunks
from qvl.files.text import text_pieces
from tests.support.checkpoints import IDS, converted, picture
from tests.support.files import rewritten
from tests.support.numbers import log_softmax, relative_error
from tests.support.reference import Reference

TEXT = topics["assignment"][:300]
EXACT = ("--precision", "exact")


@pytest.fixture
def measure(command):
    def run(*arguments):
        status, out, err = command("perplexity", *arguments, "--json")
        assert status == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT + "\n", "utf-8")
    return "-f", tmp_path / "text", "-c", 64


def losses(files, size=64, stride=0):
    reference = Reference(files.folder)
    tokens, result = reference.tokenizer.encode(TEXT).ids, []
    for start in range(0, len(tokens) - size + 1, stride or size):
        chunk = tokens[start : start + size]
        rows = log_softmax(reference.logits(chunk, []))
        result += [-rows[at - 1, chunk[at]] for at in range(size - stride if stride else size // 2 + 1, size)]
    return np.array(result)


def answer_rows(files, prompt, pictures, answer):
    reference = Reference(files.folder)
    tokens = reference.tokenizer.encode(answer).ids
    parts = [{"type": "image"}] * len(pictures) + [{"type": "text", "text": prompt}]
    rows = log_softmax(reference.logits(reference.prompt_tokens(parts) + tokens[:-1], pictures)[-len(tokens) :])
    return rows[np.arange(len(tokens)), tokens]


def test_perplexity(qwen2, model, command, measure, text):
    want = losses(qwen2)
    status, out, _ = command("perplexity", "-m", qwen2.model, *text, *EXACT, "-b", 512, "-ngl", 99)
    found = re.fullmatch(r"(?:\[\d\][\d.]+,){4}\nFinal estimate: PPL = (\d+\.\d{4}) \+/- (\d+\.\d{5})\n", out)
    assert status == 0 and float(found[1]) == pytest.approx(np.exp(want.mean()), 1e-5)
    assert float(found[2]) == pytest.approx(np.exp(want.mean()) * want.std(ddof=1) / np.sqrt(len(want)), 1e-4)
    assert model.perplexity(TEXT, chunk_size=64) == pytest.approx(np.exp(want.mean()), 1e-5)
    for flags, scored in ((("--chunks", 2), want[:62]), (("--ppl-stride", 50), losses(qwen2, stride=50))):
        result = measure("-m", qwen2.model, *text, *EXACT, *flags)
        assert (result["tokens"], result["perplexity"]) == (len(scored), pytest.approx(np.exp(scored.mean()), 1e-5))


def test_a_short_text_is_scored_whole(qwen2, model):
    count = len(model.tokenize(TEXT))
    assert model.perplexity(TEXT) == pytest.approx(np.exp(losses(qwen2, count, count - 1).mean()), 1e-5)


def test_a_text_in_pieces_has_the_tokens_of_the_whole(model):
    rng, alphabet = np.random.default_rng(0), [*"aeth' .\n\r\t09é中。\u0301", " the", "\n\n", "'s", "<tool_call>"]
    for _ in range(300):
        pieces = ["".join(rng.choice(alphabet, 6)) for _ in range(6)]
        tokens = [token for each in model._engine.tokenizer.encode_pieces(pieces) for token in each]
        assert tokens == model.tokenize("".join(pieces))


@pytest.mark.slow
def test_memory_does_not_grow_with_the_text(model, tmp_path):
    peaks = []
    for copies in (500, 4000):
        (tmp_path / "text").write_text(TEXT * copies, "utf-8")
        tracemalloc.start()
        chunks = text_chunks(text_pieces(tmp_path / "text"), "", model._engine.tokenizer, 512, 0, 0)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(chunks) == len(model.tokenize(TEXT * copies)) // 512
    assert peaks[1] < 1.5 * peaks[0]


def test_kl_divergence_directly_and_through_a_file(qwen2, model, measure, text, tmp_path):
    quantized = converted(qwen2.folder, "q4_0").model
    chunks = np.reshape(model.tokenize(TEXT)[:256], (4, 64))
    base, rows = (
        np.concatenate([log_softmax(each.logits(chunk)[32:-1]) for chunk in chunks])
        for each in (model, qvl.load(quantized, precision="exact"))
    )
    divergences = (np.exp(base) * (base - rows)).sum(1)
    saved = ("--kl-divergence-base", tmp_path / "base.kld")
    measure("-m", qwen2.model, *text, *EXACT, *saved)
    assert saved[1].stat().st_size == 20 + 4 * 256 + 4 * 31 * (8 + 2 * 288)
    for flags in ((*text, "--base-model", qwen2.model), (*saved, "--kl-divergence")):
        result = measure("-m", quantized, *EXACT, *flags)
        assert result["kl_divergence"] == pytest.approx(divergences.mean(), 2e-3)
        assert result["kl_divergence_percentiles"]["99"] == pytest.approx(np.percentile(divergences, 99), 2e-3)
        assert result["same_top_token"] == pytest.approx(np.mean(base.argmax(1) == rows.argmax(1)))
        assert result["base_perplexity"] == pytest.approx(np.exp(losses(qwen2).mean()), 1e-4)


def test_base_files_that_cannot_be_used(qwen2, command, measure, text, tmp_path, monkeypatch):
    def refused(*flags):
        status, _, err = command("perplexity", "-m", qwen2.model, "--kl-divergence-base", path, *flags)
        assert status == 1 and path.name in err
        return err

    path = tmp_path / "base.kld"
    measure("-m", qwen2.model, *text, "--save-all-logits", path)
    whole = path.read_bytes()
    for damaged, fact in (
        (whole[:-1], f"{len(whole):,} bytes"),
        (whole[:12], "header"),
        (whole[:20] + b"\xff" * 4 + whole[24:], "tokens outside"),
        (whole[:-5000] + bytes(5000), "probabilities"),
        (b"my notes", "not a file of base logits"),
    ):
        path.write_bytes(damaged)
        assert fact in refused("--kl-divergence")
    assert "would be lost" in refused(*text)
    path.write_bytes(whole)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "--base-model" in refused(*text)
    both = ("--kl-divergence-base", path, "--base-model", qwen2.model)
    assert "one model" in command("perplexity", "-m", qwen2.model, *text, *both).err
    assert path.read_bytes() == whole


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_answers_about_pictures(qwen2, measure, tmp_path, png, encoding):
    rows = [
        {"image": png.name, "prompt": "What is it?", "answer": "the\u2028total"},
        {"images": [png.name, str(png)], "prompt": "", "answer": "é"},
        {"picture": None, "prompt": "Hi", "answer": "a"},
    ]
    lines = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows) + "\r\n  \r\n"
    (tmp_path / "rows.jsonl").write_bytes(lines.encode(encoding))
    want = np.concatenate(
        [
            answer_rows(qwen2, row["prompt"], [picture(140, 84)] * n, row["answer"])
            for row, n in zip(rows, (1, 2, 0), strict=True)
        ]
    )
    flags = ("-m", qwen2.model, "--jsonl", tmp_path / "rows.jsonl", *EXACT)
    result = measure(*flags, "--mmproj", converted(qwen2.folder, "q8_0").mmproj, "--base-mmproj", qwen2.mmproj)
    assert (result["rows"], result["tokens"]) == (3, len(want))
    assert result["base_perplexity"] == pytest.approx(np.exp(-want.mean()), 1e-5)
    assert 1e-6 < result["kl_divergence"] < 1e-3


@pytest.mark.parametrize(
    ("row", "fact"),
    [
        ('{"img": "x.png", "prompt": "", "answer": "a"}', '"image"'),
        ('{"image": "y.png", "prompt": "", "answer": "a"}', "y.png"),
        ('{"image": "x.png", "prompt": "", "answer": 4}', '"answer"'),
        ('{"image": "x.png",', "not JSON"),
        ("[1]", "not a JSON object"),
    ],
)
def test_a_bad_row_is_found_before_the_model_is_opened(command, png, row, fact):
    png.with_name("rows").write_text(f"\n{row}")
    status, _, err = command("perplexity", "-m", "absent.gguf", "--jsonl", png.with_name("rows"))
    assert status == 1 and "rows, line 2" in err and fact in err


def test_score_reads_the_prompt_once(qwen2, model, monkeypatch):
    encode, encoded, pictures = ModelRunner.encode, [], [picture(140, 84)]
    monkeypatch.setattr(ModelRunner, "encode", lambda *arguments: encoded.append(1) or encode(*arguments))
    answers = ["a", "a cat", "a cap", "a", TEXT]
    want = [answer_rows(qwen2, "What?", pictures, answer).sum() for answer in answers]
    np.testing.assert_allclose(model.score("What?", answers, images=pictures), want, 2e-5)
    assert model.generate("What?", pictures, max_tokens=1).usage.cached_tokens == len(model.logits("What?", pictures))
    assert len(encoded) == 1
    ended = [*model.tokenize("b"), IDS["<|im_end|>"]]
    assert model.score("a", ["b<|im_end|>"], parse_special=True) == model.score("a", [ended])
    assert model.score("a", ["b<|im_end|>"]) == model.score("a", [model.tokenize("b<|im_end|>")])
    for continuations in ("a", [""], [[288]]):
        with pytest.raises(qvl.QvlError):
            model.score("What?", continuations)


def test_token_ids_and_last_rows(qwen2, model):
    tokens = model.tokenize(TEXT * 5)
    want = Reference(qwen2.folder).logits(tokens, [])
    for last in (1, 300, 5000):
        assert relative_error(model.logits(np.array(tokens), last=last), want[-last:]) < 2e-5
    greedy = {"max_tokens": 5, "temperature": 0}
    assert (
        model.generate(tokens[:40], **greedy).tokens
        == model.generate(model.detokenize(tokens[:40]), raw=True, **greedy).tokens
    )
    assert model.detokenize([*model.tokenize(" Décris 中"), IDS["<|im_end|>"]]) == " Décris 中<|im_end|>"
    for bad in ([288], [-1], [1.5], [1, "a"], [True], np.zeros((2, 2), int), np.zeros(0, int)):
        with pytest.raises(qvl.QvlError):
            model.logits(bad)


def planted(source, tmp_path, name, change):
    return rewritten(
        source, tmp_path / "faulty.gguf", edit=lambda tensors: tensors.update({name: change(tensors[name])})
    )


@pytest.mark.parametrize(
    ("tensor", "point"),
    [
        ("blk.1.ffn_down.weight", "blk.1 feed-forward"),
        ("blk.2.attn_v.weight", "blk.2 attention"),
        ("output.weight", "logits"),
        (None, None),
    ],
)
def test_diagnosis_names_the_first_faulty_layer(qwen2, measure, text, tmp_path, tensor, point):
    faulty = planted(qwen2.model, tmp_path, tensor, lambda rows: np.roll(rows, 1, 0)) if tensor else qwen2.model
    base = converted(qwen2.folder, "q8_0").model
    diagnosis = measure("-m", faulty, *text, "--base-model", base, "--diagnose")["diagnosis"]
    assert (diagnosis["parts_at"], diagnosis["first_past_f16"], diagnosis["first_non_finite"]) == (point, None, None)


def test_diagnosis_of_a_tower(qwen2, measure, tmp_path, png):
    faulty = planted(qwen2.mmproj, tmp_path, "v.blk.2.attn_out.weight", np.transpose)
    (tmp_path / "rows").write_text(json.dumps({"image": png.name, "prompt": "What?", "answer": "This."}))
    flags = ("--mmproj", faulty, "--base-mmproj", qwen2.mmproj, "--jsonl", tmp_path / "rows", "--diagnose")
    assert measure("-m", qwen2.model, *flags)["diagnosis"]["parts_at"] == "v.blk.2 attention"


def test_a_coarse_tower_hides_no_fault_in_the_decoder(qwen2, command, measure, tmp_path, png):
    faulty = planted(qwen2.model, tmp_path, "blk.1.ffn_down.weight", lambda rows: 1.5 * rows)
    assert command("quantize", qwen2.mmproj, tmp_path / "p.gguf", "Q4_0").status == 0
    (tmp_path / "rows").write_text(json.dumps({"image": png.name, "prompt": "What?", "answer": "This."}))
    flags = ("--mmproj", tmp_path / "p.gguf", "--base-model", qwen2.model, "--jsonl", tmp_path / "rows", "--diagnose")
    assert measure("-m", faulty, *flags)["diagnosis"]["parts_at"] == "blk.1 feed-forward"


def test_rows_are_checked_before_any_is_scored(qwen2, command, tmp_path, png):
    png.with_name("cut.png").write_bytes(png.read_bytes()[:999])
    rows = [json.dumps({"image": name, "prompt": "", "answer": "a"}) for name in (png.name, "cut.png")]
    (tmp_path / "rows").write_text("\n".join(rows))
    status, out, err = command("perplexity", *qwen2.flags, "--jsonl", tmp_path / "rows")
    assert (status, out) == (1, "") and "line 2" in err
    other = rewritten(qwen2.model, tmp_path / "m.gguf", {"tokenizer.chat_template": "{{ messages[0].content }}"})
    flags = ("--jsonl", tmp_path / "rows", "--chunks", 1, "--base-model", other)
    assert "chat templates differ" in command("perplexity", *qwen2.flags, *flags).err


def test_diagnosis_of_ranges_and_worst_tokens(qwen2, model, command, measure, text, tmp_path):
    diagnosis = measure("-m", qwen2.model, *text, *EXACT, "--diagnose")["diagnosis"]
    np.testing.assert_allclose(
        [each["badness"] for each in diagnosis["worst_tokens"]], np.sort(losses(qwen2))[:-11:-1], 1e-4
    )
    used = Reference(qwen2.folder).tensors["model.embed_tokens.weight"][
        np.reshape(model.tokenize(TEXT)[:256], (4, 64))[:, :-1]
    ]
    assert (diagnosis["points"][0]["lowest"], diagnosis["points"][0]["highest"]) == (used.min(), used.max())

    faulty = planted(qwen2.model, tmp_path, "blk.1.attn_v.weight", lambda rows: rows * 1e5)
    status, out, _ = command("perplexity", "-m", faulty, *text, "-ctv", "f16", "--diagnose")  # they overflow f16
    assert status == 1
    assert "first passes f16's range at blk.1 keys and values" in out
    assert "first holds NaN or infinity at blk.1 attention" in out
    faulty = planted(qwen2.model, tmp_path, "blk.1.attn_v.weight", lambda rows: rows * np.float32(3e38))
    out = command("perplexity", "-m", qwen2.model, "--base-model", faulty, *text, "--diagnose").out
    assert "The model was not run" in out and "stays finite" not in out


def test_a_folder_is_scored_on_the_base_model_s_own_answers(qwen2, model, measure, command, tmp_path, monkeypatch):
    monkeypatch.setattr("qvl.evaluate.pictures.Asker.__init__.__defaults__", (12,))
    pictures = [picture(112, 84, seed) for seed in range(3)]
    (tmp_path / "pages").mkdir()
    pictures[0].save(tmp_path / "pages" / "a.png")
    pictures[1].save(tmp_path / "pages" / "b.tiff", save_all=True, append_images=pictures[2:])
    other = converted(qwen2.folder, "q4_0")
    flags = *other.flags, "--base-model", qwen2.model, "--base-mmproj", qwen2.mmproj, "-f", tmp_path / "pages", *EXACT
    got = measure(*flags, "-p", "What is it?")

    reference = Reference(qwen2.folder)
    prompt = reference.prompt_tokens([{"type": "image"}, {"type": "text", "text": "What is it?"}])
    logprobs = []
    for each in pictures:
        answer = model.generate("What is it?", [each], temperature=0, max_tokens=12).tokens
        rows = log_softmax(reference.logits(prompt + answer[:-1], [each])[-len(answer) :])
        logprobs += [*rows[np.arange(len(answer)), answer]]
    assert (got["pages"], got["tokens"]) == (3, len(logprobs)) and got["kl_divergence"] > 0
    assert got["base_perplexity"] == pytest.approx(np.exp(-np.mean(logprobs)), 1e-3)
    assert measure(*flags, "--chunks", 2)["pages"] == 2
    (tmp_path / "pages" / "c.png").write_bytes(b"\x89PNG cut off")
    status, out, err = command("perplexity", *flags)
    assert (status, out) == (1, "") and "c.png" in err
