"""Opens a video as upright frames at a constant frame rate. Only the frames that a model asks for are decoded."""

import bisect
import hashlib
import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from PIL import Image

from qvl.errors import QvlError
from qvl.media.decoders import in_worker
from qvl.media.pictures import Picture
from qvl.media.recordings import Recording, video_stream
from qvl.media.sizes import Size

DEFAULT_FPS = 2.0
# If any frame is more than UNEVEN_SECONDS off a constant rate, the video is treated as UNEVEN_RATE frames per second.
UNEVEN_SECONDS = 0.25
UNEVEN_RATE = 30.0
SECONDS_PER_FRAME = 2  # added to the worker's time limit, since each frame may lie far after its key frame
BICUBIC = Image.Resampling.BICUBIC
_TRANSPOSES = {  # keyed by a display matrix's (a, b, c, d), which shows the point (x, y) at (ax + cy, bx + dy)
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class Video:
    """A video of `count` frames at a constant rate, which are decoded on demand."""

    kind: ClassVar[str] = "video"

    name: str
    size: Size
    digest: bytes
    count: int  # the number of frames
    rate: float  # frame n is what is shown after n / rate seconds
    frames: Callable[[Sequence[int], Size], list[Image.Image]]  # decodes the frames with these numbers, resized
    fps: float | None  # the sampling rate that the caller asked for


def open_video(recording: Recording, name: str, fps: float | None) -> Video:
    """Open a recording's video. Only the first frame is decoded now, to learn the size."""

    def frames(numbers: Sequence[int], size: Size) -> list[Image.Image]:
        return in_worker(_frames, name, recording, numbers, size, more_seconds=SECONDS_PER_FRAME * len(numbers))

    size, count, rate = in_worker(_probe, name, recording)
    return Video(name, size, recording.digest, count, rate, frames, fps)


def video_of(pictures: Sequence[Picture], name: str, fps: float | None) -> Video:
    """Make a video from pictures that are frames already sampled at `fps`."""
    if len({each.size for each in pictures}) != 1:
        raise QvlError(f"{name} has no frames, or frames of several sizes; give pictures of one size")

    def frames(numbers: Sequence[int], size: Size) -> list[Image.Image]:
        return [pictures[number].resized(BICUBIC, size) for number in numbers]

    rate = fps or DEFAULT_FPS
    digest = hashlib.sha256(b"".join([repr(rate).encode(), *(each.digest for each in pictures)])).digest()
    return Video(name, pictures[0].size, digest, len(pictures), rate, frames, rate)


class _Timeline(NamedTuple):
    """The timestamps of a video stream's packets and frames, in units of the stream's time base."""

    times: list[int]  # each packet's presentation timestamp, in decoding order
    keys: list[int]  # the indices of the key frames' packets, where decoding can start
    shown: list[int]  # the timestamps of the displayed frames, sorted
    rate: float  # frames per second
    unit: float  # the time base: seconds per timestamp unit

    @property
    def frames(self) -> int:
        """The number of frames that the video has at the constant `rate`."""
        return round((self.shown[-1] - self.shown[0]) * self.unit * self.rate) + 1

    def time_of(self, number: int) -> int:
        """Return the timestamp of the frame on screen at frame `number` of the constant rate.

        Phones and screen recorders vary their rate, so a frame is found by its time and not by counting.
        """
        return self.shown[bisect.bisect(self.shown, self.shown[0] + (number + 0.5) / self.rate / self.unit) - 1]

    def packets_for(self, times: set[int]) -> set[int]:
        """Return the indices of the packets needed to decode the frames at `times`, each from its key frame on."""
        needed: set[int] = set()
        for packet, time in enumerate(self.times):
            if time in times:
                starts = (key for key in reversed(self.keys) if key <= packet and self.times[key] <= time)
                needed.update(range(next(starts, 0), packet + 1))
        return needed


def _timeline(name: str, recording: Recording) -> _Timeline:
    """Build the timeline from the packets alone, without decoding any."""
    times: list[int] = []
    keys = []
    shown = []
    end = 0.0
    with recording.opened(name) as container:
        if (stream := video_stream(container)) is None:
            raise QvlError(f"{name} has no video; if it is sound, give it as audio")
        for packet in container.demux():
            if packet.size and packet.pts is not None:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.size and packet.stream is stream:
                if packet.pts is None:
                    raise QvlError(f"{name} does not say when its frames are shown; convert it to MP4")
                keys += [len(times)] * packet.is_keyframe
                times.append(packet.pts)
                if keys and packet.pts >= times[keys[0]] and not packet.is_discard:
                    shown.append(packet.pts)
        unit = float(stream.time_base)
        stated_rate = float(stream.average_rate or 0)
        duration = (container.duration or 0) / 1e6
    if not shown or end < 0.95 * duration - 1:
        raise QvlError(f"{name} is cut off after {end:.1f} of {duration:.1f} seconds; copy or download it again")
    shown.sort()
    intervals = len(shown) - 1
    span = (shown[-1] - shown[0]) * unit
    # Use the stated rate, unless it is off by more than a quarter of a frame over the whole video.
    rate = intervals / span if span and abs(stated_rate * span - intervals) > 0.25 else stated_rate or DEFAULT_FPS
    if any(abs((time - shown[0]) * unit - number / rate) > UNEVEN_SECONDS for number, time in enumerate(shown)):
        rate = UNEVEN_RATE
    return _Timeline(times, keys, shown, rate, unit)


def _upright_transpose(frame: Any) -> Image.Transpose | None:
    """Return the rotation or flip that the frame's display matrix asks for, if any."""
    if not (matrix := frame.side_data.get("DISPLAYMATRIX")):
        return None
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    scale = max(abs(a), abs(b), 1), max(abs(c), abs(d), 1)
    return _TRANSPOSES.get((round(a / scale[0]), round(b / scale[0]), round(c / scale[1]), round(d / scale[1])))


def _probe(name: str, recording: Recording) -> tuple[Size, int, float]:
    """Return the video's displayed size, frame count and frame rate."""
    timeline = _timeline(name, recording)
    return _decode(name, recording, timeline, [0], None)[0].size, timeline.frames, timeline.rate


def _frames(name: str, recording: Recording, numbers: Sequence[int], size: Size) -> list[Image.Image]:
    return _decode(name, recording, _timeline(name, recording), numbers, size)


def _decode(
    name: str, recording: Recording, timeline: _Timeline, numbers: Sequence[int], size: Size | None
) -> list[Image.Image]:
    """Decode the frames with these numbers, resized to `size` if it is given.

    Unneeded packets are skipped, which is exact in every container, whereas seeking is not. In some streams a key
    frame is not a whole picture, so a second attempt decodes every packet from the start.
    """
    times = [*map(timeline.time_of, numbers)]
    needed = timeline.packets_for(set(times))
    for packets in (needed, range(max(needed) + 1)):
        with recording.opened(name) as container:
            stream = video_stream(container)
            frames = (
                frame for frame in _frames_in(container, stream, packets) if frame.pts in times and not frame.is_corrupt
            )
            images = {frame.pts: _as_shown(frame, stream.sample_aspect_ratio or 1, size) for frame in frames}
        if not (missing := [time for time in times if time not in images]):
            return [images[time] for time in times]
    seconds = (missing[0] - timeline.shown[0]) * timeline.unit
    raise QvlError(f"{name} is damaged: its frame at {seconds:.1f} seconds cannot be decoded; check the file")


def _frames_in(container: Any, stream: Any, needed: Collection[int]) -> Iterator[Any]:
    """Decode only the packets whose indices are in `needed`, and yield their frames."""
    packets = (each for each in container.demux(stream) if each.size)
    for number, packet in zip(range(max(needed) + 1), packets, strict=False):
        if number in needed:
            yield from stream.decode(packet)
            if number + 1 not in needed:
                yield from stream.decode(None)  # drain the frames that the decoder holds back for reordering
                stream.codec_context.flush_buffers()


def _as_shown(frame: Any, pixel_aspect: float, size: Size | None) -> Image.Image:
    """Convert a frame to an upright image with square pixels, resized to `size` if it is given."""
    image = frame.to_image()
    transpose = _upright_transpose(frame)
    image = image.resize((max(1, round(image.width * pixel_aspect)), image.height), BICUBIC)
    image = image if transpose is None else image.transpose(transpose)
    return image.resize(size or image.size, BICUBIC)
