"""Logits and tokens against the NumPy reference, through the converter and the whole engine."""

import functools

import gguf
import numpy as np
import pytest

import qvl
from qvl.engine import runner
from qvl.engine.steps import finish
from qvl.inputs import prompt
from qvl.models.families import qwen2_vl as qwen_vision
from qvl.models.layers import attention, mlp
from qvl.models.layers.positions import text_positions
from qvl.models.passes import Feed
from qvl.models.vision import projector as vision
from qvl_kernels import Activation, AttentionBatch
from tests.support.checkpoints import CASES, case, converted, write_qwen
from tests.support.files import add_dummy_positions, rewritten, swap_up_and_down
from tests.support.numbers import relative_error
from tests.support.reference import Reference

EXACT, FAST = 2e-5, 3e-2  # exact mode may differ from float64 by f32's rounding alone


@functools.cache
def expected(files, name):
    _, pictures, parts = case(name)
    reference = Reference(files.folder)
    return reference.logits(reference.prompt_tokens(parts), pictures)


def error_of(files, name="ragged windows", model=None, mmproj=None, precision="exact", **options):
    loaded = qvl.load(model or files.model, mmproj or files.mmproj, precision=precision, **options)
    return relative_error(loaded.logits(*case(name)[:2]), expected(files, name))


@pytest.mark.parametrize("name", CASES)
def test_logits(family, name):
    assert error_of(family, name) < EXACT
    assert error_of(family, name, precision="fast") < FAST


@pytest.mark.parametrize("outtype", ["f16", "bf16"])
def test_16_bit_files(qwen25, outtype):
    files = converted(qwen25.folder, outtype)
    assert error_of(qwen25, model=files.model, mmproj=files.mmproj, precision="fast") < FAST


def test_q8_0_files_against_their_dequantized_weights(qwen25):
    files, reference = converted(qwen25.folder, "q8_0"), Reference(qwen25.folder)
    for name, tensor in reference.tensors.items():
        if tensor.ndim == 2:
            kind = gguf.GGMLQuantizationType["F16" if tensor.shape[1] % 32 else "Q8_0"]
            reference.tensors[name] = gguf.dequantize(gguf.quantize(tensor.astype(np.float32), kind), kind)
    text, pictures, parts = case("ragged windows")
    got = qvl.load(files.model, files.mmproj, precision="exact").logits(text, pictures)
    assert relative_error(got, reference.logits(reference.prompt_tokens(parts), pictures)) < EXACT


def test_q8_0_cache(qwen25):
    plain, quantized = (
        error_of(qwen25, precision="fast", cache_type_k=kind, cache_type_v=kind) for kind in ("f32", "q8_0")
    )
    assert plain < quantized < FAST


def test_greedy_tokens_after_a_picture(qwen2, model):
    text, pictures, parts = case("two pictures")
    tokens = model.generate(text, pictures, temperature=0, max_tokens=40, ignore_eos=True).tokens
    reference = Reference(qwen2.folder)
    logits = reference.logits(reference.prompt_tokens(parts) + tokens[:-1], pictures)[-40:]
    logits[:, sorted(model._engine.tokenizer.end_tokens)] = -np.inf
    assert tokens == logits.argmax(1).tolist()
    assert len(set(tokens)) > 5


EARLY_SURGERY = {
    "clip.projector_type": "qwen2vl_merger",
    "clip.use_glu_mlp": True,
    "clip.use_rms_norm": True,
    "clip.vision.fullatt_block_indexes": [1, 3],
    "clip.vision.n_wa_pattern": None,
    "clip.vision.feed_forward_length": 0,
}


@pytest.mark.parametrize(
    ("name", "keys", "edits"),
    [
        (
            "qwen2",
            {"clip.use_gelu": False, "clip.use_silu": False, "clip.vision.feed_forward_length": 0},
            [swap_up_and_down, add_dummy_positions],
        ),
        ("qwen2", {"clip.vision.feed_forward_length": 512}, []),
        ("qwen2", {"clip.vision.feed_forward_length": 512}, [swap_up_and_down]),
        ("qwen25", EARLY_SURGERY, [add_dummy_positions]),
        ("qwen25", EARLY_SURGERY | {"clip.projector_type": "qwen2.5vl_merger"}, [add_dummy_positions]),
        (
            "qwen25",
            {
                "clip.vision.window_size": None,
                "clip.vision.image_min_pixels": None,
                "clip.vision.image_max_pixels": None,
            },
            [],
        ),
    ],
    ids=[
        "2-VL surgery",
        "2-VL converter",
        "2-VL early converter",
        "2.5-VL early surgery",
        "2.5-VL later surgery",
        "2.5-VL converter",
    ],
)
def test_every_generation_of_mmproj_gives_the_same_logits(request, tmp_path, name, keys, edits):
    files = request.getfixturevalue(name)
    other = rewritten(files.mmproj, tmp_path / "other.gguf", keys, lambda tensors: [edit(tensors) for edit in edits])
    current, older = (
        qvl.load(files.model, mmproj).logits(*case("ragged windows")[:2]) for mmproj in (files.mmproj, other)
    )
    np.testing.assert_array_equal(older, current)


def test_full_attention_in_blocks_that_no_period_describes(tmp_path):
    files = converted(write_qwen(tmp_path / "tiny", vision_config={"fullatt_block_indexes": [0, 3]}))
    assert error_of(files) < EXACT


@pytest.mark.parametrize(
    ("part", "keys"),
    [
        ("model", {"qwen2vl.rope.dimension_sections": [24, 20, 20, 0]}),
        ("model", {"qwen2vl.rope.dimension_sections": [16, 23, 25, 0]}),
        ("model", {"qwen2vl.rope.freq_base": 5e5}),
        ("mmproj", {"clip.vision.window_size": 140}),
        ("mmproj", {"clip.vision.n_wa_pattern": 4}),
    ],
    ids=str,
)
def test_the_check_notices_a_wrong_file(qwen25, tmp_path, part, keys):
    assert error_of(qwen25, **{part: rewritten(getattr(qwen25, part), tmp_path / "wrong.gguf", keys)}) > EXACT


def _blind_to_order(self, lengths, heads, causal, original=AttentionBatch.__init__, **_):
    original(self, lengths, heads, causal=False)


FAULTS = {
    "no causal mask": (AttentionBatch, "__init__", _blind_to_order),
    "no rotation": (attention, "rotate", lambda *_: None),
    "wrong vision base": (qwen_vision, "ROPE_BASE", 1e5),
    "picture positions as text": (
        prompt,
        "grid_positions",
        lambda start, rows, columns, time: text_positions(start, rows * columns),
    ),
    "tanh GELU in the merger": (
        vision,
        "Activation",
        type("Wrong", (), dict(Activation.__members__) | {"GELU": Activation.TANH_GELU}),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_notices_a_broken_feature(qwen25, monkeypatch, fault):
    monkeypatch.setattr(*FAULTS[fault])
    assert error_of(qwen25) > EXACT


def test_exact_logits_do_not_depend_on_chunks(model, monkeypatch):
    text, pictures, _ = case("two pictures")
    whole = model.logits(text, pictures)
    for rows in (1, 7):
        monkeypatch.setattr(runner, "LOGIT_ROWS", rows)
        monkeypatch.setattr(mlp, "FEED_FORWARD_ROWS", 50)
        np.testing.assert_array_equal(model.logits(text, pictures), whole)


def test_a_ragged_batch_equals_its_sequences_alone(model):
    decoder, rng = model._engine.runner.decoder, np.random.default_rng(0)
    sequences = [decoder.embed(rng.integers(0, 256, length)) for length in (70, 9, 31)]

    def forward(caches, embeddings, wanted):
        feeds = [
            Feed(cache, rows, text_positions(cache.length, len(rows)), count)
            for cache, rows, count in zip(caches, embeddings, wanted, strict=True)
        ]
        return finish(decoder.forward(feeds)).logits.copy()

    alone = [forward([decoder.new_cache()], [rows], [count]) for rows, count in zip(sequences, (1, 4, 2), strict=True)]
    caches = [decoder.new_cache() for _ in sequences]
    forward(caches[:2], [sequences[0][:69], sequences[1][:5]], [0, 0])
    together = forward(caches, [sequences[0][69:], sequences[1][5:], sequences[2]], [1, 4, 2])
    np.testing.assert_array_equal(together, np.concatenate(alone))
