"""Decodes sound to 16 kHz mono, and computes Whisper's log-mel spectrogram of it."""

import contextlib
import hashlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from qvl.errors import QvlError
from qvl.media.decoders import in_worker
from qvl.media.recordings import Recording
from qvl.system.notices import Warnings, warning_of

RATE = 16000  # samples per second
WINDOW = 400  # samples in each FFT window (25 ms)
HOP = 160  # samples from one spectrogram frame to the next (10 ms)
MAX_MINUTES = 30  # 45,000 tokens, which is beyond Qwen2.5-Omni's context
_FRAMES_PER_BATCH = 4096  # bounds the memory of the FFT's intermediate arrays


@dataclass(frozen=True)
class Sound:
    """A sound clip of 16 kHz mono samples, which are produced on demand."""

    kind: ClassVar[str] = "audio"

    name: str
    digest: bytes
    length: int  # in samples
    samples: Callable[[], np.ndarray]
    warnings: Warnings = tuple

    @property
    def frames(self) -> int:
        """The number of frames in the spectrogram."""
        return -(-self.length // HOP)


def open_sound(recording: Recording, name: str) -> Sound:
    """Open a recording's sound. Only its length is kept.

    The samples are decoded again when they are needed, so that only one clip is in memory at a time.
    """
    length, stated_seconds = in_worker(_length, name, recording)
    warnings = []
    if (seconds := length / RATE) < 0.95 * stated_seconds - 0.2:
        warnings.append(f"only {seconds:.1f} of the {stated_seconds:.1f} seconds that {name} states can be decoded")
    digest = recording.digest + b"sound"
    return Sound(name, digest, length, lambda: in_worker(_samples, name, recording), warning_of(*warnings))


def sound_of(array: np.ndarray, name: str) -> Sound:
    """Make a sound from a one-dimensional float array of 16 kHz samples."""
    if array.ndim != 1 or array.dtype.kind != "f" or not np.abs(array).max(initial=0) <= 8:
        raise QvlError(
            f"{name} is a {array.dtype} array of shape {array.shape}; give sound as one row of floats from -1 to 1, "
            f"{RATE} to the second"
        )
    samples = array.astype(np.float32)
    return Sound(name, hashlib.sha256(samples.tobytes()).digest(), len(samples), lambda: samples)


def _length(name: str, recording: Recording) -> tuple[int, float]:
    """Return the number of samples, and the duration in seconds that the file states."""
    samples, stated_seconds = _decode(name, recording)
    return len(samples), stated_seconds


def _samples(name: str, recording: Recording) -> np.ndarray:
    return _decode(name, recording)[0]


def _audio_frames(container: Any, stream: Any) -> Iterator[Any]:
    """Yield the stream's decoded frames. Like a player, skip invalid packets, such as a tag in the middle of an MP3."""
    import av

    for packet in container.demux(stream):
        with contextlib.suppress(av.InvalidDataError):
            yield from packet.decode()


def _decode(name: str, recording: Recording) -> tuple[np.ndarray, float]:
    """Return the 16 kHz samples, averaged over the channels, and the duration in seconds that the file states."""
    import av

    chunks = [np.empty(0, np.float32)]
    length = 0
    with recording.opened(name) as container:
        if not container.streams.audio:
            raise QvlError(f"{name} has no sound; if it is a silent video, give it as video")
        stream = container.streams.best("audio")
        stated_seconds = float((stream.duration or 0) * stream.time_base)
        # The sample rate or channel layout may change within a stream, and each change needs a new resampler.
        for _, frames in itertools.groupby(
            _audio_frames(container, stream), lambda each: (each.rate, each.layout.name)
        ):
            resampler = av.AudioResampler("flt", rate=RATE)
            # The final None flushes the resampler.
            for frame in itertools.chain.from_iterable(map(resampler.resample, itertools.chain(frames, [None]))):
                chunks.append(frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1))
                if (length := length + frame.samples) > MAX_MINUTES * 60 * RATE:
                    raise QvlError(f"{name} is longer than {MAX_MINUTES} minutes; cut it into pieces")
    if not np.isfinite(samples := np.concatenate(chunks)).all():
        raise QvlError(f"{name} is damaged: some of its samples are no numbers; check the file")
    return samples, stated_seconds


def _mel_filters(bands: int) -> np.ndarray:
    """Return the mel filter bank, [frequencies, bands].

    The filters are triangles of equal area on Slaney's scale, which is linear up to 15 mels, or 1,000 Hz.
    """
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
    low = edges[:-2]
    middle = edges[1:-1]
    high = edges[2:]
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)[:, None]
    return np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(0) * 2 / (high - low)


def log_mel(sound: Sound, bands: int) -> np.ndarray:
    """Return the log-mel spectrogram as float32 [frames, bands].

    As in transformers, the start is padded by reflection and the end with silence.
    """
    samples = np.pad(np.pad(sound.samples(), (0, WINDOW)), (WINDOW // 2, 0), mode="reflect")
    windows = np.lib.stride_tricks.sliding_window_view(samples, WINDOW)[::HOP]
    hann = np.hanning(WINDOW + 1)[:-1]
    filters = _mel_filters(bands)
    mel = np.empty((len(windows), bands), np.float32)
    for start in range(0, len(windows), _FRAMES_PER_BATCH):
        rows = np.s_[start : start + _FRAMES_PER_BATCH]
        mel[rows] = np.log10((np.abs(np.fft.rfft(windows[rows] * hann)) ** 2 @ filters).clip(1e-10))
    # As in Whisper, limit the dynamic range to 8 powers of ten (80 dB), and rescale.
    return (mel[: sound.frames].clip(mel.max() - 8) + 4) / 4
