"""Decoding video and sound, and their budgets. The peers tier holds the models' use of them to transformers."""

import base64
import io
import sys
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

import qvl
from qvl.media.sources import Attachment, open_media
from tests.support.checkpoints import picture
from tests.support.media import chirp, frames_of, video_of, wav_of, with_display_matrix
from tests.support.prompts import built
from tests.support.serving import server_in_thread

FRAMES = frames_of(12, (84, 56))
CLIP = video_of(FRAMES, 3)


def opened(source, kind=None):
    return open_media(Attachment(source, kind), "clip")[0]


def greys(count):
    """Each frame's brightness tells its number, after any lossy codec."""
    return [Image.new("RGB", (64, 48), (4 * number,) * 3) for number in range(count)]


def numbers_of(video, wanted):
    return [round(np.asarray(each).mean() / 4) for each in video.frames(wanted, video.size)]


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("mp4", "libx264", {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0:open-gop=1:qp=4"}),
        ("mpegts", "libx264", {"x264-params": "keyint=12:bframes=2:b-adapt=0:scenecut=0:qp=4"}),
        ("matroska", "libx264", {"x264-params": "intra-refresh=1:keyint=12:qp=4"}),
        ("webm", "libvpx-vp9", {"lossless": "1", "g": "10"}),
        ("avi", "mpeg4", {"qmax": "1", "qmin": "1"}),
        *(
            (container, "libx264", {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0:open-gop=1:qp=4"})
            for container in ("avi", "asf", "flv", "vob")
        ),
        ("avi", "mpeg4", {"qmax": "1", "qmin": "1", "bf": "2"}),
    ],
)
def test_the_frames_asked_for_come(container, codec, options):
    video = opened(video_of(greys(60), Fraction(30000, 1001), container, codec, options=options))
    rate = 29.98 if container == "asf" else 29.97  # ASF states no rate, and has 59 intervals in 1,968 milliseconds
    assert (video.count, video.size, round(video.rate, 2)) == (60, (64, 48), rate)
    for wanted in ([0, 1, 11, 12, 13, 35, 59, 59], [23], [10, 47, 58]):
        assert numbers_of(video, wanted) == wanted
    assert not video.warnings()


def with_wiped(data, numbers):
    """Zeros in place of these packets."""
    with av.open(io.BytesIO(data)) as file:
        packets = [bytes(each) for each in file.demux(video=0) if each.size]
    for packet in (packets[number] for number in numbers):
        assert data.count(packet) == 1
        data = data.replace(packet, bytes(len(packet)))
    return data


@pytest.mark.parametrize(("container", "codec"), [("mp4", "libx264"), ("matroska", "libx264"), ("mov", "png")])
@pytest.mark.parametrize(("wiped", "stand_in"), [(5, 4), (11, 10)])
def test_a_damaged_frame_costs_that_frame(container, codec, wiped, stand_in):
    data = video_of(greys(12), 2, container, codec, options={"g": "1", "qp": "4"} if codec == "libx264" else None)
    video = opened(with_wiped(data, [wiped]))
    assert numbers_of(video, range(12)) == [stand_in if each == wiped else each for each in range(12)]
    assert f"1 of its frames cannot be decoded, the first at {wiped / 2} seconds" in video.warnings()[0]


@pytest.mark.parametrize(("codec", "want"), [("png", [1, 1, 2]), ("libx264", [1, 2, 3])])
def test_a_damaged_first_frame(codec, want):
    """In H.264 it no longer passes for a key frame, so the video starts after it."""
    options = {"g": "1", "qp": "4"} if codec == "libx264" else None
    video = opened(with_wiped(video_of(greys(12), 2, "mov", codec, options=options), [0]))
    assert numbers_of(video, range(3)) == want and "1 of its frames cannot be decoded" in video.warnings()[0]


def test_frames_without_presentation_times_fall_into_step_at_the_next_key_frame():
    options = {"x264-params": "keyint=10:min-keyint=10:bframes=2:b-adapt=0:scenecut=0:qp=4"}
    video = opened(with_wiped(video_of(greys(40), 5, "avi", "libx264", options=options), [10]))
    assert numbers_of(video, [3, 21, 24, 30, 39]) == [3, 21, 24, 30, 39] and video.warnings()


def test_damage_is_in_every_result_and_a_ruin_is_refused(model, caplog):
    first, cached = (model.generate("?", with_wiped(CLIP, [4]), max_tokens=1) for _ in range(2))
    assert cached.usage.cached_tokens and first.warnings == cached.warnings and first.warnings[0] in caplog.text
    with pytest.raises(qvl.QvlError, match="none of its frames"):
        opened(with_wiped(CLIP, range(12)))


def test_a_varying_rate_is_sampled_by_time():
    video = opened(video_of(greys(11), 10, times=[*range(0, 900, 100), 7000, 10000]))
    assert (video.rate, video.count) == (30, 301) and numbers_of(video, [0, 15, 30, 209, 210, 300]) == [
        0,
        5,
        8,
        8,
        9,
        10,
    ]


@pytest.mark.parametrize(
    "matrix", [(0, 1, -1, 0), (-1, 0, 0, -1), (0, -1, 1, 0), (-1, 0, 0, 1), (1, 0, 0, -1), (0, 1, 1, 0), (0, -1, -1, 0)]
)
def test_frames_are_upright(matrix):
    (a, b, c, d), (y, x) = matrix, np.indices((56, 84))
    across, down = a * x + c * y, b * x + d * y
    want = np.zeros((np.ptp(down) + 1, np.ptp(across) + 1, 3), np.uint8)
    want[down - down.min(), across - across.min()] = FRAMES[4]
    video = opened(with_display_matrix(CLIP, *matrix))
    np.testing.assert_array_equal(video.frames([4], video.size)[0], want)


def test_wide_pixels_are_made_square():
    assert opened(video_of(greys(4), 2, "mp4", "libx264", sar=Fraction(3, 2))).size == (96, 48)


def test_a_gif_is_a_video_when_given_as_one():
    greys(8)[0].save(data := io.BytesIO(), "GIF", save_all=True, append_images=greys(8)[1:], duration=500)
    video = opened(data.getvalue(), "video")
    assert video.rate == 2 and numbers_of(video, [1, 6]) == [1, 6]


def test_frames_may_be_given_as_pictures(model):
    sampled = [FRAMES[each] for each in (0, 1, 3, 4, 6, 7, 9, 10)]
    np.testing.assert_array_equal(model.logits("?", CLIP), model.logits("?", [{"type": "video", "video": sampled}]))


def test_two_equal_frames_are_a_still_picture(model):
    np.testing.assert_array_equal(model.logits("?", video_of(FRAMES[:1] * 2, 2)), model.logits("?", FRAMES[0]))


@pytest.mark.parametrize(
    ("size", "tokens", "frames", "read_at"),
    [
        ((560, 420), None, 20, (560, 420)),
        ((560, 420), 1500, 20, (392, 280)),
        ((560, 420), 400, 6, (364, 252)),
        ((56, 56), 20, 10, (56, 56)),
        ((560, 420), 1, 2, (28, 28)),
    ],
)
def test_a_video_keeps_within_its_budget(qwen2, size, tokens, frames, read_at):

    model = qvl.load(qwen2.model, qwen2.mmproj, video_max_tokens=tokens)
    [read] = built(model, "", [video_of([Image.new("RGB", size)] * 30, 3)]).pictures
    assert (read.frames, read.read_at) == (frames, read_at) and read.tokens <= (tokens or 8192)


def test_another_sampling_is_not_taken_from_the_cache(qwen25):
    def first_logprob(model, fps):
        part = {"type": "video", "video": CLIP, "fps": fps}
        return model.generate("?", [part], max_tokens=1, logprobs=True, temperature=0).logprobs[0].logprob

    used, fresh = (qvl.load(qwen25.model, qwen25.mmproj, precision="exact") for _ in range(2))
    assert first_logprob(used, 2) != first_logprob(used, 1) == first_logprob(fresh, 1)


def test_sound_is_the_mean_of_its_channels_at_16_khz():
    tone = np.sin(2 * np.pi * 440 * np.arange(44100) / 44100)
    samples = opened(wav_of(0.6 * tone, 0.2 * tone, rate=44100)).samples()
    assert len(samples) == 16000
    np.testing.assert_allclose(samples[50:-50], 0.4 * np.sin(2 * np.pi * 440 * np.arange(50, 15950) / 16000), atol=1e-3)


@pytest.mark.parametrize(
    ("given", "fact"),
    [
        (CLIP[: len(CLIP) // 2], "cannot read"),
        (video_of(frames_of(60, (64, 48)), 5, "matroska", "libx264")[:30_000], "cut off"),
        ({"type": "video", "video": wav_of(chirp(4000))}, "has no video"),
        ({"type": "audio", "audio": CLIP}, "has no sound"),
        (wav_of(chirp(200)), "ms of sound"),
        ({"type": "audio", "audio": np.zeros((2, 500))}, "one row of floats"),
        ({"type": "video", "video": [picture(56, 56), picture(84, 56)]}, "several sizes"),
        ({"type": "video", "video": CLIP, "fps": 0}, "fps is 0"),
        ({"type": "video", "video": CLIP, "video_end": 1}, "sets video_end"),
        ({"type": "audio", "audio": chirp(4000), "sampling_rate": 44100}, "resample it"),
    ],
    ids=range(10),
)
def test_bad_recordings(omni, given, fact):
    with pytest.raises(qvl.QvlError, match=fact):
        qvl.load(omni.model, omni.mmproj).logits("?", [given])


def test_an_mp3_with_junk_in_it_and_one_that_is_cut_off(caplog):
    with av.open(data := io.BytesIO(), "w", "mp3") as file:
        stream, frame = file.add_stream("mp3", 16000), av.AudioFrame.from_ndarray(chirp(64000)[None], "flt", "mono")
        frame.sample_rate = 16000
        file.mux([*stream.encode(frame), *stream.encode()])
    mp3 = data.getvalue()
    assert 8 <= opened(mp3 + mp3 + bytes(2000)).length / 16000 < 8.3 and not caplog.text
    half = mp3[: len(mp3) // 2]
    with av.open(io.BytesIO(half)) as file:  # the delay that an MP3 declares depends on the PyAV that wrote it
        decodable = sum(frame.samples for frame in file.decode(audio=0))
    assert opened(half).length == decodable and "only 2.0 of the 4.0 seconds that clip states" in caplog.text


def test_metadata_that_is_not_utf_8_stops_no_file():
    with av.open(data := io.BytesIO(), "w", "matroska") as file:
        stream = file.add_stream("pcm_s16le", 16000, layout="mono")
        file.metadata["title"] = stream.metadata["title"] = "Caf? cr?me"
        frame = av.AudioFrame.from_ndarray(chirp(4000)[None], "flt", "mono")
        frame.sample_rate = 16000
        file.mux([*stream.encode(frame), *stream.encode()])
    assert data.getvalue().count(b"Caf? cr?me") == 2
    assert opened(data.getvalue().replace(b"Caf? cr?me", "Café crème".encode("cp1252"))).length == 4000

    assert CLIP.count(b"VideoHandler") == 1
    assert opened(CLIP.replace(b"VideoHandler", "VidéoHandler".encode("cp1252"))).count == len(FRAMES)


def test_a_place_in_a_message_gives_its_kind_and_rate(model):
    message = {"role": "user", "content": [{"type": "video", "fps": 1}]}
    assert model.generate([message], [FRAMES[:6]], max_tokens=0).pictures[0].frames == 6
    assert model.generate([message], [CLIP], max_tokens=0).pictures[0].frames == 4


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.mov").write_bytes(CLIP)
    (tmp_path / "list.ffconcat").write_text("ffconcat version 1.0\nfile own.mov\n")
    with pytest.raises(qvl.QvlError, match="cannot read"):
        opened("list.ffconcat", "video")


def test_a_file_that_changes_after_it_was_opened(tmp_path):
    (path := tmp_path / "a.mov").write_bytes(CLIP)
    video = opened(path)
    path.write_bytes(video_of(FRAMES[:6], 3))
    with pytest.raises(qvl.QvlError, match="has changed"):
        video.frames([0], video.size)


def test_a_model_says_what_it_cannot_take(model, generated, monkeypatch):
    with pytest.raises(qvl.QvlError, match=r"takes no sound; use Qwen2\.5-Omni"):
        model.generate("?", wav_of(chirp(4000)))
    with pytest.raises(qvl.QvlError, match="InternVL takes no video"):
        qvl.load(generated("internvl").model, generated("internvl").mmproj).generate("?", CLIP)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(qvl.QvlError, match="pip install av"):
        model.generate("?", CLIP)


def test_the_command_the_chat_and_the_server_answer_as_the_library(omni, command, tmp_path, monkeypatch):
    sound, model = wav_of(chirp(9000)), qvl.load(omni.model, omni.mmproj, precision="exact")
    want = model.generate("?", [{"type": "audio", "audio": chirp(9000)}, CLIP], max_tokens=10, temperature=0)
    assert want.text != model.generate("?", [CLIP, sound], max_tokens=10, temperature=0).text

    (tmp_path / "a").write_bytes(sound), (tmp_path / "v").write_bytes(CLIP)
    flags = [*omni.flags, "--precision", "exact", "-n", 10, "--temp", 0]
    assert (
        command(*flags, "--audio", tmp_path / "a", "--video", tmp_path / "v", "-p", "?").out.strip()
        == want.text.strip()
    )
    typed = io.StringIO(f"/audio {tmp_path / 'a'}\n/video {tmp_path / 'v'}\n?\n")
    typed.isatty = lambda: True
    monkeypatch.setattr(sys, "stdin", typed)
    assert command(*flags).out.strip() == want.text.strip()

    parts = [
        {"type": "input_audio", "input_audio": {"data": base64.b64encode(sound).decode(), "format": "wav"}},
        {"type": "video_url", "video_url": {"url": "data:video/quicktime;base64," + base64.b64encode(CLIP).decode()}},
        {"type": "text", "text": "?"},
    ]
    messages = [{"role": "user", "content": parts}]
    assert model.generate(messages, max_tokens=10, temperature=0).text == want.text
    with server_in_thread(model) as client:
        _, answer = client.ask("/v1/chat/completions", {"messages": messages, "max_tokens": 10, "temperature": 0})
    assert answer["choices"][0]["message"]["content"] == want.text
