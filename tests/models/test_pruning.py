"""`--prune-patches`, and the other ways in which a tower saves work. Pruned answers are checked in the second tier."""

import json
import logging

import numpy as np
import pytest
from PIL import Image

import qvl
from qvl.models.vision import pruning
from qvl.models.vision.pruning import unpredicted_cells
from qvl_kernels import requantized_form
from qvl_kernels.program import profiling, watching
from tests.support.checkpoints import converted, mostly_blank, picture
from tests.support.families import TILE, write_family
from tests.support.media import chirp, wav_of
from tests.support.numbers import relative_error
from tests.support.omni import write_omni
from tests.support.piles import rows_in


def kept_of(greys, tolerance=0):
    """For cells of one grey each, 1 where the cell is kept."""
    greys = np.array(greys, np.uint8)
    pixels = Image.fromarray(np.kron(greys, np.ones((4, 4), np.uint8))).convert("RGB")
    return np.isin(np.arange(greys.size), unpredicted_cells(pixels, 4, tolerance)).reshape(greys.shape).astype(int)


@pytest.mark.parametrize(
    ("greys", "kept"),
    [
        ([[9, 9], [9, 9]], [[1, 0], [0, 0]]),
        ([[9, 9, 9], [9, 0, 9], [9, 9, 9]], [[1, 0, 0], [0, 1, 1], [0, 1, 0]]),
        ([[9, 0, 9], [9, 0, 9], [9, 0, 9]], [[1, 1, 1], [0, 0, 0], [0, 0, 0]]),
        ([[9, 9, 9], [0, 0, 0], [9, 9, 9]], [[1, 0, 0], [1, 0, 0], [1, 0, 0]]),
    ],
    ids=["blank", "a dot", "a vertical rule", "a horizontal rule"],
)
def test_which_cells_are_kept(greys, kept):
    assert kept_of(greys).tolist() == kept


def test_small_differences_do_not_add_up_along_a_gradient():
    assert kept_of([range(0, 50, 5)], tolerance=12).tolist() == [[1, 0, 0, 1, 0, 0, 1, 0, 0, 1]]


def test_a_scans_grain_is_dropped_and_one_faint_pixel_is_not():
    pixels = np.random.default_rng(0).integers(240, 253, (96, 96, 3), np.uint8)
    assert len(unpredicted_cells(Image.fromarray(pixels), 32, 0)) == 9
    assert unpredicted_cells(Image.fromarray(pixels), 32, 12).tolist() == [0]
    pixels[95, 95, 2] = 220
    assert unpredicted_cells(Image.fromarray(pixels), 32, 12).tolist() == [0, 8]


def test_pruning_saves_tokens_and_leaves_a_full_picture_alone(qwen3):
    plain, pruning = (qvl.load(qwen3.model, qwen3.mmproj, precision="exact", prune_patches=on) for on in (False, True))
    full, (page, kept) = picture(128, 96), mostly_blank()
    np.testing.assert_array_equal(pruning.logits("Hi", [full]), plain.logits("Hi", [full]))
    before, after = (model.generate("Hi", [page], max_tokens=1) for model in (plain, pruning))
    assert (before.pictures[0].tokens, after.pictures[0].tokens) == (len(kept), kept.sum())
    assert before.usage.prompt_tokens - after.usage.prompt_tokens == (~kept).sum()


def test_a_wrong_request_for_pruning(qwen3, qwen2):
    for files, options, fact in (
        (qwen2, {"prune_patches": True}, "only Qwen3-VL and Qwen3.5"),
        (qwen3, {"prune_tolerance": 3}, "add --prune-patches"),
        (qwen3, {"prune_patches": 3}, "any number as prune_tolerance"),
        (qwen3, {"prune_patches": True, "prune_tolerance": 255}, "less than 255"),
        (qwen3, {"prune_patches": True, "prune_tolerance": -1}, "prune_tolerance"),
    ):
        with pytest.raises(qvl.QvlError, match=fact):
            qvl.load(files.model, files.mmproj, **options)


def test_a_batch_does_not_mix_pruned_rows_with_others(qwen3, command, tmp_path):
    (page, kept), results = mostly_blank(), tmp_path / "r.jsonl"
    page.save(tmp_path / "page.png")
    batch = ["batch", tmp_path / "page.png", "-o", results, *qwen3.flags, "-p", "Hi", "-n", 1]
    assert command(*batch, "--prune-patches").status == 0
    [row] = rows_in(results).values()
    assert row["pictures"][0]["tokens"] == kept.sum()
    for flags in ([], ["--prune-patches", "--prune-tolerance", 0]):
        status, _, err = command(*batch, *flags)
        assert status == 1 and "patch pruning" in err


def test_a_picture_is_searched_once_and_the_log_gives_what_is_left(qwen3, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "qvl")
    (page, kept), searches = mostly_blank(), []
    monkeypatch.setattr(pruning, "unpredicted_cells", lambda *given: searches.append(1) or unpredicted_cells(*given))
    model = qvl.load(qwen3.model, qwen3.mmproj, prune_patches=True)
    tokens = [model.generate("Hi", each, max_tokens=1).pictures[0].tokens for each in (page, picture(*page.size), page)]
    assert tokens == [kept.sum(), kept.size, kept.sum()] and len(searches) == 2
    assert f"pruned from {kept.size} to {kept.sum()} tokens" in caplog.text


def test_perplexity_compares_pruned_pictures_with_whole_ones(qwen3, command, tmp_path):
    mostly_blank()[0].save(tmp_path / "page.png")
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"image": "page.png", "prompt": "Hi", "answer": "b c d"}))
    compare = [
        "perplexity",
        *qwen3.flags,
        "--jsonl",
        rows,
        "--precision",
        "exact",
        "--base-precision",
        "exact",
        "--json",
    ]
    whole, pruned = (json.loads(command(*compare, *flags).out) for flags in ([], ["--prune-patches"]))
    assert whole["kl_divergence"] == 0 < pruned["kl_divergence"]
    assert "leave one out" in command(*compare, "--prune-patches", "--diagnose").err


def test_identical_tiles_are_encoded_once(generated):
    """Four of the six tiles are blank. The reference encodes every tile."""
    files, page = generated("internvl"), Image.new("RGB", (3 * TILE, 2 * TILE), "white")
    page.paste(picture(TILE, 2 * TILE), (TILE, 0))
    model, encoded = qvl.load(files.model, files.mmproj, precision="exact", vision_cache_ram=0, cache_ram=0), []
    with watching(lambda point, rows: point == "projector" and encoded.append(point)):
        got = model.logits("Hi", [page])
    assert len(encoded) == 4  # a blank tile, the other two, and the thumbnail

    runner = model._engine.runner
    encode = runner.encode
    runner.encode = lambda span, embeddings, tiles: encode(span, embeddings, type(tiles)())
    np.testing.assert_array_equal(got, model.logits("Hi", [page]))


@pytest.mark.slow
@pytest.mark.skipif(not requantized_form(), reason="this CPU has no int8 that is faster than floats")
def test_only_a_float_projector_in_fast_mode_gets_the_note_and_only_once(qwen3, tmp_path, caplog):
    quantized = converted(write_family(tmp_path / "tiny", "qwen3_vl"), "q8_0")
    caplog.set_level(logging.INFO, "qvl")
    logits = {}
    for files, precision, notes in (
        (qwen3, "fast", 1),
        (qwen3, "fastest", 0),
        (qwen3, "exact", 0),
        (quantized, "fast", 0),
    ):
        caplog.clear()
        model = qvl.load(files.model, files.mmproj, precision=precision)
        model.logits("Hi")
        assert "Q8_0 projector" not in caplog.text
        logits[files is qwen3, precision], _ = (model.logits("Hi", [picture(256, 160, seed)]) for seed in (0, 1))
        assert caplog.text.count("Q8_0 projector") == notes
    fast, fastest = (relative_error(logits[True, each], logits[True, "exact"]) for each in ("fast", "fastest"))
    print(f"relative error: fast {fast:.2%}, fastest {fastest:.2%}")
    assert fast < 3e-2 and fast < fastest < 0.1


def test_a_quantized_projector_encodes_sound_in_coarse_int8_only_when_asked(tmp_path):
    files, sound = converted(write_omni(tmp_path / "tiny"), "q8_0"), wav_of(chirp(32000))
    for precision, is_coarse in (("fast", False), ("fastest", requantized_form() is not None)):
        with profiling() as profile:
            qvl.load(files.model, files.mmproj, precision=precision).logits("Hi", [sound])
        assert any(name.startswith("int8_attention") for name in profile.seconds) == is_coarse
