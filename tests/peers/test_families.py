"""The three-way check for Qwen3-VL, Qwen3.5, InternVL, their mixtures of experts, and the text-only models."""

import dataclasses
from collections import defaultdict

import numpy as np
import pytest
import safetensors.numpy

import qvl
from qvl.convert.families import qwen35 as qwen35_conversion
from qvl.files.gguf import GgufFile
from qvl.loading import loader
from qvl.media.sizes import closest_grid
from qvl.models import decoder
from qvl.models.families import internvl, qwen35
from qvl.models.families import qwen3_vl as qwen3_vision
from qvl.models.layers import experts
from qvl.models.layers.rope import mrope_chunked
from qvl.text.bpe import PRE_TOKENIZERS
from qvl_kernels import Matrix
from qvl_kernels.program import watching
from tests.peers.test_qwen import ENDS, FAST, llama_cpp, truth_of, with_markers
from tests.support.checkpoints import CASES, case, converted, mostly_blank, picture
from tests.support.families import KINDS, TILE, WITH_PICTURES, write_family
from tests.support.numbers import log_softmax, relative_error

EXACT = 2e-5
NEAR_TIE = 3 * FAST * 1.3  # three deviations, if scores, whose own is 1.3, were as far off as the logits may be


def check_gap(logits, want, bound=0.02):
    gap = np.abs(log_softmax(logits) - log_softmax(want)).max()
    print(f"largest gap in log-probability: {gap:.4f}")
    assert gap < bound


def check_agreement(folder, name, *files, **options):
    """Between transformers on the checkpoint in `folder`, and qvl on these files, in one of the `CASES`."""
    text, pictures, parts = case(name)
    truth = truth_of(folder)
    exact, fast = (qvl.load(*files, precision=each, **options) for each in ("exact", "fast"))
    plain, scores = truth.logits(parts, pictures), defaultdict(list)
    errors = [relative_error(exact.logits(text, pictures), plain)]
    with watching(lambda point, rows: point.endswith("router") and scores[point].append(rows.copy())):
        got = fast.logits(text, pictures)
    # Any rounding can turn a near tie between two experts. So the truth follows fast mode there, and only there.
    want, shortfall = truth.logits_routed_by([*map(np.concatenate, scores.values())], parts, pictures)
    errors.append(relative_error(got, want))
    print(f"relative error: exact {errors[0]:.1e}, fast {errors[1]:.1e}; widest tie {shortfall:.3f}")
    print(f"fast, where the truth chooses its own experts: {relative_error(got, plain):.1e}")
    assert errors[0] < EXACT and errors[1] < FAST and shortfall < NEAR_TIE
    assert exact.generate(text, pictures, temperature=0, max_tokens=24).tokens == truth.greedy(
        parts, pictures, 24, ENDS
    )


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind in KINDS for name in (CASES if kind in WITH_PICTURES else ["no picture"])]
)
def test_qvl_agrees_with_transformers(generated, kind, name):
    files = generated(kind)
    check_agreement(files.folder, name, files.model, files.mmproj)


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5"])
def test_pruning_agrees_with_transformers_without_the_same_patches(generated, kind):
    (text, _, parts), (page, kept), files = case("one picture"), mostly_blank(), generated(kind)
    truth = truth_of(files.folder)
    assert relative_error(truth.logits_pruned(parts, page, kept | True), truth.logits(parts, [page])) < EXACT
    want = truth.logits_pruned(parts, page, kept)
    model = qvl.load(files.model, files.mmproj, precision="exact", prune_patches=True)
    print(f"relative error: {relative_error(model.logits(text, [page]), want):.1e}")
    assert relative_error(model.logits(text, [page]), want) < EXACT

    # Decoding goes on from the position that the whole picture would have reached.
    answer = model.generate(text, [page], temperature=0, max_tokens=2, logprobs=True, ignore_eos=True)
    want = log_softmax(truth.logits_pruned(parts, page, kept, answer.tokens[:1])[-2:])[[0, 1], answer.tokens]
    np.testing.assert_allclose([each.logprob for each in answer.logprobs], want, atol=1e-4)


# llama.cpp resizes in its own way, and knows the 6B tower by its exact width.
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        *((kind, sizes) for kind in WITH_PICTURES[:4] for sizes in ([(256, 96)], [(96, 160), (224, 128)])),
        ("internvl", [(TILE, TILE)]),
        ("internvl", [(3 * TILE, 2 * TILE)]),
    ],
    ids=str,
)
def test_llama_cpp_agrees_with_transformers_on_our_files(generated, kind, sizes):
    pictures, files = [picture(*size) for size in sizes], generated(kind)
    truth = truth_of(files.folder)
    parts = [*[{"type": "image"}] * len(sizes), {"type": "text", "text": "What is the total?"}]
    prompt = with_markers(truth.prompt(parts)).replace("<IMG_CONTEXT>", "<__media__>")
    with llama_cpp(files.model, files.mmproj) as peer:
        check_gap(peer.read(prompt, pictures), truth.logits(parts, pictures)[-1])


@pytest.mark.parametrize("kind", ["qwen2", "qwen3", "qwen3_moe"])
def test_llama_cpp_agrees_on_text_models(generated, kind):
    truth, parts = truth_of(generated(kind).folder), case("no picture")[2]
    with llama_cpp(generated(kind).model) as peer:
        check_gap(peer.feed(truth.inputs(parts, [])["input_ids"][0].tolist())[0], truth.logits(parts)[-1])


def _nothing(*_, **__):
    pass


def _transposed(bilinear_corners):
    def broken(side, *grid):
        corners, weights = bilinear_corners(side, *grid)
        return corners % side * side + corners // side, weights

    return broken


FAULTS = {
    "no deepstack": ("qwen3_vl", decoder, "add", lambda _: _nothing),
    "sections in runs": (
        "qwen3_5",
        loader,
        "architecture_of",
        lambda f: lambda file: dataclasses.replace(f(file), rope_axes=mrope_chunked),
    ),
    "positions transposed": ("qwen3_vl", qwen3_vision, "bilinear_corners", _transposed),
    "an expert too few": ("qwen3_vl_moe", experts, "route", lambda f: lambda *given: f(*given[:2], given[2] - 1)),
    "no shared expert": ("qwen3_5_moe", experts.ExpertsWithShared, "_add", lambda _: experts.Experts._add),
    "no attention gate": ("qwen3_5", qwen35, "apply_gates", lambda _: _nothing),
    "value heads not reordered": ("qwen3_5", qwen35_conversion, "_reordered", lambda _: lambda tensor, *_: tensor),
    "no layer scale": ("internvl", Matrix, "scaled", lambda _: lambda matrix, _: matrix),
    "tiles in reverse": ("internvl", internvl.InternVlProjector, "_tiles", lambda f: lambda *given: f(*given)[::-1]),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_notices_a_broken_feature(generated, monkeypatch, tmp_path, fault):
    (kind, owner, name, broken), (text, pictures, parts) = FAULTS[fault], case("one picture")
    want = truth_of(generated(kind).folder).logits(parts, pictures)
    monkeypatch.setattr(owner, name, broken(getattr(owner, name)))
    files = converted(write_family(tmp_path / "tiny", kind))
    assert (
        relative_error(qvl.load(files.model, files.mmproj, precision="exact").logits(text, pictures), want) > 50 * EXACT
    )


@pytest.mark.parametrize(("precision", "bound"), [("exact", EXACT), ("fast", FAST)])
def test_2000_steps_of_decoding_do_not_drift(generated, precision, bound):
    """qvl samples them one by one, and transformers then reads them all."""
    import torch

    (text, pictures, parts), files = case("one picture"), generated("qwen3_5")
    model, truth, rows = (
        qvl.load(files.model, files.mmproj, precision=precision, draft_tokens=0),
        truth_of(files.folder),
        [],
    )
    step = model._engine.runner.decode
    model._engine.runner.decode = lambda *given: rows.extend(each.copy() for each in step(*given)) or rows[-1:]
    tokens = model.generate(text, pictures, regex="[a-z ]{3000}", max_tokens=2001, temperature=1, seed=0).tokens
    inputs = truth.inputs(parts, pictures)
    more = {"input_ids": tokens[:-1], "attention_mask": [1] * 2000, "mm_token_type_ids": [0] * 2000}
    inputs |= {key: torch.cat([inputs[key], torch.tensor([values])], 1) for key, values in more.items()}
    with torch.no_grad():
        want = truth.model(**inputs).logits[0, -2000:].numpy()
    errors = [*map(relative_error, np.split(np.concatenate(rows), 10), np.split(want, 10))]
    print("relative error by 200 steps:", *(f"{error:.1e}" for error in errors))
    assert max(errors) < bound and errors[-1] < 2 * errors[0]


def test_internvl_chooses_the_grid_that_transformers_does():
    from transformers.models.got_ocr2.image_processing_pil_got_ocr2 import get_optimal_tiled_canvas

    sizes = [
        *np.random.default_rng(0).integers(1, 3000, (300, 2)).tolist(),
        *([n, n * k] for n in (9, 500, 634, 1500) for k in (1, 2)),
    ]
    for width, height in sizes:
        for bounds in ((1, 12), (1, 1), (3, 7)):
            assert closest_grid((width, height), 448, *bounds) == get_optimal_tiled_canvas(
                (height, width), (448, 448), *bounds
            )


def test_qwen35_splits_text_as_transformers_does():
    from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX

    assert PRE_TOKENIZERS["qwen35"][0]["pattern"]["Regex"] == PRETOKENIZE_REGEX


@pytest.mark.parametrize("kind", ["qwen3_vl_moe", "qwen3_5_moe", "internvl"])
def test_what_transformers_saves_converts_to_the_same_model(generated, tmp_path, kind):
    files, (text, pictures, _) = generated(kind), case("one picture")
    folder = write_family(tmp_path / "saved", kind)
    truth_of(files.folder).model.save_pretrained(folder)
    assert not any("mtp" in name for name in safetensors.numpy.load_file(folder / "model.safetensors"))
    logits = [
        qvl.load(each.model, each.mmproj, precision="exact").logits(text, pictures)
        for each in (files, converted(folder))
    ]
    np.testing.assert_array_equal(*logits)


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe", "qwen3_moe"])
def test_quantizing_chooses_llama_quantizes_types_and_runs_them_as_finely(
    generated, llama_tool, command, tmp_path, kind
):
    ours, theirs, source = tmp_path / "ours.gguf", tmp_path / "theirs.gguf", generated(kind).model
    assert command("quantize", source, ours, "Q4_K_M").status == 0
    llama_tool("llama-quantize", source, theirs, "Q4_K_M")
    got, want = (
        {name: file.tensor(name).type_name for name in file.tensor_names} for file in map(GgufFile, (ours, theirs))
    )
    assert got == want

    tokens = np.random.default_rng(0).integers(0, 256, 200).tolist()
    want, fast = (qvl.load(theirs, precision=each).logits(tokens) for each in ("exact", "fast"))
    with llama_cpp(theirs) as peer:
        errors = [np.median([*map(relative_error, each, want)]) for each in (fast, peer.feed(tokens, len(tokens)))]
    print(f"median relative error from exact mode: fast {errors[0]:.3f}, llama.cpp {errors[1]:.3f}")
    assert errors[0] < 1.25 * errors[1] < 0.3
