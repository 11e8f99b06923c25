"""Video in every Qwen family, and Qwen2.5-Omni's pictures and sound, against transformers."""

import functools
from fractions import Fraction

import numpy as np
import pytest

import qvl
from qvl.files.gguf import GgufFile
from qvl.inputs import prompt
from qvl.media.sound import log_mel, sound_of
from qvl.models.families import qwen2_vl as qwen_vision
from qvl.models.families import qwen3_vl as qwen3_vision
from qvl.models.families import qwen25_omni as omni_model
from qvl.models.families.qwen25_vl import Qwen25Projector
from tests.peers.test_families import EXACT, check_gap
from tests.peers.test_qwen import ENDS, FAST, llama_cpp
from tests.support.checkpoints import picture
from tests.support.files import rewritten
from tests.support.media import chirp, frames_of, video_of, wav_of
from tests.support.numbers import relative_error
from tests.support.omni import SPELLINGS
from tests.support.truth_in_time import TransformersInTime

truth_of = functools.cache(TransformersInTime)
QUESTION = {"type": "text", "text": "What happens?"}
# frames, their rate, and the rate to read them at
VIDEOS = {"odd": (43, 12, 2), "brief": (3, 25, 2), "NTSC": (100, Fraction(30000, 1001), 3), "slow": (13, 1, 0.5)}


@pytest.fixture
def files_of(request, generated):
    return lambda kind: generated(kind) if "_" in kind else request.getfixturevalue(kind)


def a_video(kind, name):
    """As qvl takes it, and as the truth does."""
    count, rate, fps = VIDEOS[name]
    frames = frames_of(count, (160, 96) if "_" in kind else (168, 84))
    return {"type": "video", "video": video_of(frames, rate), "fps": fps}, (frames, float(rate), fps)


def check(files, ours, theirs, kinds, fast=True):
    truth, parts = truth_of(files.folder), [*({"type": kind} for kind in kinds), QUESTION]
    want, exact = truth.logits(parts, theirs), qvl.load(files.model, files.mmproj, precision="exact")
    errors = [relative_error(exact.logits(QUESTION["text"], ours), want)]
    if fast:
        errors.append(relative_error(qvl.load(files.model, files.mmproj).logits(QUESTION["text"], ours), want))
    print("relative error, exact and fast:", *(f"{each:.1e}" for each in errors))
    assert errors[0] < EXACT and errors[-1] < FAST
    answer = exact.generate(QUESTION["text"], ours, temperature=0, max_tokens=12)
    assert answer.tokens == truth.greedy(parts, theirs, 12, ENDS)


@pytest.mark.parametrize("name", VIDEOS)
@pytest.mark.parametrize("kind", ["qwen2", "qwen25", "omni", "qwen3_vl", "qwen3_5"])
def test_video(files_of, kind, name):
    ours, theirs = a_video(kind, name)
    check(files_of(kind), [ours], [theirs], ["video"])


@pytest.mark.parametrize("kind", ["qwen2", "qwen25", "qwen3_vl_moe", "qwen3_5_moe"])
def test_a_picture_after_a_video(files_of, kind):
    (ours, theirs), still = a_video(kind, "odd"), picture(140, 100)
    check(files_of(kind), [ours, still], [theirs, still], ["video", "image"], fast="moe" not in kind)


# One token; a ragged last piece; whole pieces; one frame more; and more than a view.
@pytest.mark.parametrize("samples", [400, 83_333, 64_000, 32_100, 500_000])
def test_sound(omni, samples):
    check(omni, [wav_of(chirp(samples))], [chirp(samples)], ["audio"])


def test_omni_takes_all_three_at_once(omni):
    (ours, theirs), still, sound = a_video("omni", "odd"), picture(250, 70), chirp(20_000)
    check(omni, [still, wav_of(sound), ours], [still, sound, theirs], ["image", "audio", "video"])


@pytest.mark.parametrize("samples", [1000, 48_000, 48_001])
def test_the_spectrogram_is_whispers(omni, samples):
    inputs, _ = truth_of(omni.folder)._sound(chirp(samples))
    want = inputs["input_features"][0].T[inputs["feature_attention_mask"][0].bool()]
    np.testing.assert_allclose(log_mel(sound_of(chirp(samples), ""), 128), want, atol=1e-4)


def test_llama_cpp_loads_our_omni_and_agrees_on_a_picture(omni, tmp_path):
    """It writes Qwen2.5-VL's markers around a picture, so it gets a vocabulary that spells them so."""
    truth, parts, still = truth_of(omni.folder), [{"type": "image"}, QUESTION], picture(224, 112)
    usual, key = {new: old for old, new in SPELLINGS.items()}, "tokenizer.ggml.tokens"
    respelt = rewritten(
        omni.model, tmp_path / "m.gguf", {key: [usual.get(x, x) for x in GgufFile(omni.model).texts(key)]}
    )
    with llama_cpp(omni.model, omni.mmproj):
        pass
    with llama_cpp(respelt, omni.mmproj) as peer:
        from llama_cpp import mtmd_cpp

        assert mtmd_cpp.mtmd_support_audio(peer._projector)
        text = truth.prompt(parts).replace("<|vision_bos|><|IMAGE|><|vision_eos|>", "<__media__>")
        check_gap(peer.read(text, [still]), truth.logits(parts, [still])[-1])


FAULTS = {
    "frames swapped": (
        "qwen2",
        qwen_vision.Qwen2Projector,
        "_embed_in_order",
        lambda f: lambda a, b, pair, *c: f(a, b, pair[::-1], *c),
    ),
    "no time": ("qwen2", prompt, "grid_positions", lambda f: lambda *given: f(*given[:3])),
    "time in pairs": (
        "qwen25",
        Qwen25Projector,
        "_times",
        lambda f: lambda *given: np.arange(len(f(*given))),
    ),
    "Qwen2.5-VL's time in Omni": ("omni", omni_model, "POSITIONS_PER_SECOND", lambda _: 2),
    "Qwen2's frames in Qwen3": (
        "qwen3_vl",
        qwen3_vision,
        "from_end_to_end",
        lambda _: lambda _, n: [*range(0, 6 * int(n), 6)],
    ),
    "sound in one piece": ("sound", omni_model, "WINDOW_FRAMES", lambda _: 3000),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_check_notices_a_broken_feature(files_of, monkeypatch, fault):
    kind, owner, name, broken = FAULTS[fault]
    files, sound = files_of(kind.replace("sound", "omni")), chirp(83_333)
    ours, theirs = (wav_of(sound), sound) if kind == "sound" else a_video(kind, "odd")
    want = truth_of(files.folder).logits([{"type": "audio" if kind == "sound" else "video"}, QUESTION], [theirs])
    monkeypatch.setattr(owner, name, broken(getattr(owner, name)))
    got = qvl.load(files.model, files.mmproj, precision="exact").logits(QUESTION["text"], [ours])
    assert relative_error(got, want) > 50 * EXACT
