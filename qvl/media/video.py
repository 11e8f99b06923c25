"""A video, as upright frames at an even rate. Only the frames that a model asks for are decoded."""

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
from qvl.media.recordings import Recording, picture_stream
from qvl.media.sizes import Size

DEFAULT_FPS = 2.0
# a video whose frames stray so far from an even rate is taken at this one
UNEVEN_SECONDS = 0.25
UNEVEN_RATE = 30.0
SECONDS_PER_FRAME = 2  # of a worker's time: each may lie at the end of a long run from a key frame
BICUBIC = Image.Resampling.BICUBIC
_TURNS = {  # by a display matrix's a, b, c, d, which show the point (x, y) at (ax + cy, bx + dy)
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
    kind: ClassVar[str] = "video"

    name: str
    size: Size
    digest: bytes
    count: int  # of frames
    rate: float  # frame n is what is shown after n / rate seconds
    frames: Callable[[Sequence[int], Size], list[Image.Image]]  # those of these numbers, resized
    fps: float | None  # at which its caller wants it sampled


def open_video(recording: Recording, name: str, fps: float | None) -> Video:
    def frames(numbers: Sequence[int], size: Size) -> list[Image.Image]:
        return in_worker(_frames, name, recording, numbers, size, more_seconds=SECONDS_PER_FRAME * len(numbers))

    size, count, rate = in_worker(_survey, name, recording)
    return Video(name, size, recording.digest, count, rate, frames, fps)


def video_of(pictures: Sequence[Picture], name: str, fps: float | None) -> Video:
    """From frames that were sampled at that rate."""
    if len({each.size for each in pictures}) != 1:
        raise QvlError(f"{name} has no frames, or frames of several sizes; give pictures of one size")

    def frames(numbers: Sequence[int], size: Size) -> list[Image.Image]:
        return [pictures[number].resized(BICUBIC, size) for number in numbers]

    rate = fps or DEFAULT_FPS
    digest = hashlib.sha256(b"".join([repr(rate).encode(), *(each.digest for each in pictures)])).digest()
    return Video(name, pictures[0].size, digest, len(pictures), rate, frames, rate)


class _Timeline(NamedTuple):
    """Times are in the stream's own unit."""

    times: list[int]  # of each packet, in the order of decoding
    keys: list[int]  # the packets that decoding can start at
    shown: list[int]  # the times of the frames, in order
    rate: float
    unit: float  # in seconds

    @property
    def frames(self) -> int:
        return round((self.shown[-1] - self.shown[0]) * self.unit * self.rate) + 1

    def time_of(self, number: int) -> int:
        """Phones and screen recorders vary their rate, so a frame is found by its time and not by counting."""
        return self.shown[bisect.bisect(self.shown, self.shown[0] + (number + 0.5) / self.rate / self.unit) - 1]

    def packets_for(self, times: set[int]) -> set[int]:
        needed: set[int] = set()
        for packet, time in enumerate(self.times):
            if time in times:
                starts = (key for key in reversed(self.keys) if key <= packet and self.times[key] <= time)
                needed.update(range(next(starts, 0), packet + 1))
        return needed


def _timeline(name: str, recording: Recording) -> _Timeline:
    """From the packets alone: nothing is decoded."""
    times: list[int] = []
    keys = []
    shown = []
    end = 0.0
    with recording.opened(name) as container:
        if (stream := picture_stream(container)) is None:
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
        stated = float(stream.average_rate or 0)
        length = (container.duration or 0) / 1e6
    if not shown or end < 0.95 * length - 1:
        raise QvlError(f"{name} is cut off after {end:.1f} of {length:.1f} seconds; copy or download it again")
    shown.sort()
    steps = len(shown) - 1
    span = (shown[-1] - shown[0]) * unit
    rate = steps / span if span and abs(stated * span - steps) > 0.25 else stated or DEFAULT_FPS
    if any(abs((time - shown[0]) * unit - number / rate) > UNEVEN_SECONDS for number, time in enumerate(shown)):
        rate = UNEVEN_RATE
    return _Timeline(times, keys, shown, rate, unit)


def _turn(frame: Any) -> Image.Transpose | None:
    if not (matrix := frame.side_data.get("DISPLAYMATRIX")):
        return None
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    scale = max(abs(a), abs(b), 1), max(abs(c), abs(d), 1)
    return _TURNS.get((round(a / scale[0]), round(b / scale[0]), round(c / scale[1]), round(d / scale[1])))


def _survey(name: str, recording: Recording) -> tuple[Size, int, float]:
    timeline = _timeline(name, recording)
    return _decoded(name, recording, timeline, [0], None)[0].size, timeline.frames, timeline.rate


def _frames(name: str, recording: Recording, numbers: Sequence[int], size: Size) -> list[Image.Image]:
    return _decoded(name, recording, _timeline(name, recording), numbers, size)


def _decoded(
    name: str, recording: Recording, timeline: _Timeline, numbers: Sequence[int], size: Size | None
) -> list[Image.Image]:
    """Skipping packets is exact in every container, and seeking is not. Some streams' key frames are no whole picture,
    and then nothing can be skipped."""
    times = [*map(timeline.time_of, numbers)]
    needed = timeline.packets_for(set(times))
    for packets in (needed, range(max(needed) + 1)):
        with recording.opened(name) as container:
            stream = picture_stream(container)
            frames = (
                each for each in _frames_in(container, stream, packets) if each.pts in times and not each.is_corrupt
            )
            found = {each.pts: _as_shown(each, stream.sample_aspect_ratio or 1, size) for each in frames}
        if not (lost := [time for time in times if time not in found]):
            return [found[time] for time in times]
    seconds = (lost[0] - timeline.shown[0]) * timeline.unit
    raise QvlError(f"{name} is damaged: its frame at {seconds:.1f} seconds cannot be decoded; check the file")


def _frames_in(container: Any, stream: Any, needed: Collection[int]) -> Iterator[Any]:
    packets = (each for each in container.demux(stream) if each.size)
    for number, packet in zip(range(max(needed) + 1), packets, strict=False):
        if number in needed:
            yield from stream.decode(packet)
            if number + 1 not in needed:
                yield from stream.decode(None)  # those that it holds back for reordering
                stream.codec_context.flush_buffers()


def _as_shown(frame: Any, pixel_width: float, size: Size | None) -> Image.Image:
    image = frame.to_image()
    turn = _turn(frame)
    image = image.resize((max(1, round(image.width * pixel_width)), image.height), BICUBIC)
    image = image if turn is None else image.transpose(turn)
    return image.resize(size or image.size, BICUBIC)
