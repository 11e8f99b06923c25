"""Sound, as one channel of 16,000 samples a second, and Whisper's log-mel spectrogram of that."""

import contextlib
import hashlib
import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from qvl.errors import QvlError
from qvl.media.decoders import in_worker
from qvl.media.recordings import Recording

log = logging.getLogger("qvl")

# samples
RATE = 16000
WINDOW = 400
HOP = 160
MAX_MINUTES = 30  # 45,000 tokens, which is beyond Qwen2.5-Omni's context
_FRAMES_AT_A_TIME = 4096


@dataclass(frozen=True)
class Sound:
    kind: ClassVar[str] = "audio"

    name: str
    digest: bytes
    length: int  # in samples
    samples: Callable[[], np.ndarray]

    @property
    def frames(self) -> int:
        """Of its spectrogram."""
        return -(-self.length // HOP)


def open_sound(recording: Recording, name: str) -> Sound:
    """It is decoded again when its turn comes, so that only one at a time fills memory."""
    length = in_worker(_length, name, recording)
    return Sound(name, recording.digest + b"sound", length, lambda: in_worker(_samples, name, recording))


def sound_of(array: np.ndarray, name: str) -> Sound:
    if array.ndim != 1 or array.dtype.kind != "f" or not np.abs(array).max(initial=0) <= 8:
        raise QvlError(
            f"{name} is a {array.dtype} array of shape {array.shape}; give sound as one row of floats from -1 to 1, "
            f"{RATE} to the second"
        )
    samples = array.astype(np.float32)
    return Sound(name, hashlib.sha256(samples.tobytes()).digest(), len(samples), lambda: samples)


def _length(name: str, recording: Recording) -> int:
    samples, stated = _decoded(name, recording)
    if (seconds := len(samples) / RATE) < 0.95 * stated - 0.2:
        log.warning("only %.1f of the %.1f seconds that %s states can be decoded", seconds, stated, name)
    return len(samples)


def _samples(name: str, recording: Recording) -> np.ndarray:
    return _decoded(name, recording)[0]


def _frames(container: Any, stream: Any) -> Iterator[Any]:
    """As a player does, it passes over what is no sound, such as a tag in the middle of an MP3."""
    import av

    for packet in container.demux(stream):
        with contextlib.suppress(av.InvalidDataError):
            yield from packet.decode()


def _decoded(name: str, recording: Recording) -> tuple[np.ndarray, float]:
    """The mean of the channels, and the seconds that the file says it has."""
    import av

    pieces = [np.empty(0, np.float32)]
    length = 0
    with recording.opened(name) as container:
        if not container.streams.audio:
            raise QvlError(f"{name} has no sound; if it is a silent video, give it as video")
        stream = container.streams.best("audio")
        stated = float((stream.duration or 0) * stream.time_base)
        for _, alike in itertools.groupby(_frames(container, stream), lambda each: (each.rate, each.layout.name)):
            resampler = av.AudioResampler("flt", rate=RATE)
            for frame in itertools.chain.from_iterable(map(resampler.resample, itertools.chain(alike, [None]))):
                pieces.append(frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1))
                if (length := length + frame.samples) > MAX_MINUTES * 60 * RATE:
                    raise QvlError(f"{name} is longer than {MAX_MINUTES} minutes; cut it into pieces")
    if not np.isfinite(samples := np.concatenate(pieces)).all():
        raise QvlError(f"{name} is damaged: some of its samples are no numbers; check the file")
    return samples, stated


def _mel_filters(bands: int) -> np.ndarray:
    """[frequencies, bands]: triangles of equal area on Slaney's scale, which is linear up to 15 mels, or 1,000 Hz."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    low = edges[:-2]
    middle = edges[1:-1]
    high = edges[2:]
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)[:, None]
    return np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(0) * 2 / (high - low)


def log_mel(sound: Sound, bands: int) -> np.ndarray:
    """float32 [frames, bands]. As in transformers, the start is mirrored, and silence follows the end."""
    samples = np.pad(np.pad(sound.samples(), (0, WINDOW)), (WINDOW // 2, 0), mode="reflect")
    windows = np.lib.stride_tricks.sliding_window_view(samples, WINDOW)[::HOP]
    hann = np.hanning(WINDOW + 1)[:-1]
    filters = _mel_filters(bands)
    mel = np.empty((len(windows), bands), np.float32)
    for start in range(0, len(windows), _FRAMES_AT_A_TIME):
        rows = np.s_[start : start + _FRAMES_AT_A_TIME]
        mel[rows] = np.log10((np.abs(np.fft.rfft(windows[rows] * hann)) ** 2 @ filters).clip(1e-10))
    return (mel[: sound.frames].clip(mel.max() - 8) + 4) / 4
