"""Opens a video as upright frames at a constant frame rate. Only the frames that a model asks for are decoded."""

import bisect
import functools
import hashlib
import heapq
import struct
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeAlias

from PIL import Image

from qvl.errors import QvlError
from qvl.media.decoders import in_worker
from qvl.media.pictures import Picture
from qvl.media.recordings import Recording, video_stream
from qvl.media.sizes import Size
from qvl.system.notices import Warnings, logged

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
    warnings: Warnings = tuple


@functools.lru_cache(1024)
def _known_damage(digest: bytes) -> set[float]:
    """Return the times, in seconds, of the frames of a recording that have been found damaged.

    They outlive the `Video`, because a later request about it finds its embeddings cached, and decodes nothing.
    """
    return set()


def open_video(recording: Recording, name: str, fps: float | None) -> Video:
    """Open a recording's video. Only the first frame is decoded now, to learn the size."""
    damage = _known_damage(recording.digest)

    def warnings() -> list[str]:
        if not (times := sorted(damage)):
            return []
        return [
            f"{name} is damaged: {len(times)} of its frames cannot be decoded, the first at {max(0, times[0]):.1f} "
            "seconds. The nearest whole frame is read in place of each, and those that follow may be garbled"
        ]

    def frames(numbers: Sequence[int], size: Size) -> list[Image.Image]:
        images, damaged = in_worker(
            _frames, name, recording, numbers, size, more_seconds=SECONDS_PER_FRAME * len(numbers)
        )
        damage.update(damaged)
        logged(*warnings())
        return images

    size, count, rate = in_worker(_probe, name, recording)
    return Video(name, size, recording.digest, count, rate, frames, fps, warnings)


def video_of(pictures: Sequence[Picture], name: str, fps: float | None) -> Video:
    """Make a video from pictures that are frames already sampled at `fps`."""
    if len({each.size for each in pictures}) != 1:
        raise QvlError(f"{name} has no frames, or frames of several sizes; give pictures of one size")

    def frames(numbers: Sequence[int], size: Size) -> list[Image.Image]:
        return [pictures[number].resized(BICUBIC, size) for number in numbers]

    def warnings() -> list[str]:
        return [warning for each in pictures for warning in each.warnings()]

    rate = fps or DEFAULT_FPS
    digest = hashlib.sha256(b"".join([repr(rate).encode(), *(each.digest for each in pictures)])).digest()
    return Video(name, pictures[0].size, digest, len(pictures), rate, frames, rate, warnings)


class _Timeline(NamedTuple):
    """The timestamps of a video stream's packets and frames, in units of the stream's time base."""

    times: list[int]  # each packet's presentation timestamp, in decoding order
    keys: list[int]  # the indices of the key frames' packets, where decoding can start
    shown: list[int]  # the timestamps of the displayed frames, sorted
    rate: float  # frames per second
    unit: float  # the time base: seconds per timestamp unit
    # False if `times` merely count the packets, as in AVI, although the codec may reorder frames (B-frames).
    has_presentation_times: bool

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
    stamps: list[int | None] = []
    keys = []
    discarded = set()
    end = 0.0
    with recording.opened(name) as container:
        if (stream := video_stream(container)) is None:
            raise QvlError(f"{name} has no video; if it is sound, give it as audio")
        for packet in container.demux():
            if packet.size and packet.pts is not None:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.size and packet.stream is stream:
                keys += [len(stamps)] * packet.is_keyframe
                discarded |= {len(stamps)} if packet.is_discard else set()
                stamps.append(packet.pts)
        unit = float(stream.time_base)
        stated_rate = float(stream.average_rate or 0)
        duration = (container.duration or 0) / 1e6
        reorders = bool(stream.codec_context and stream.codec_context.has_b_frames)
    times = [each for each in stamps if each is not None]
    has_presentation_times = len(times) == len(stamps) and not (reorders and times == sorted(times))
    if len(times) < len(stamps):  # MPEG program streams stamp only some of their frames
        if not stated_rate:
            raise QvlError(f"{name} does not say when its frames are shown; convert it to MP4")
        times = [round(number / stated_rate / unit) for number in range(len(stamps))]
        end = max(end, len(times) / stated_rate)
    shown = [
        time
        for packet, time in enumerate(times)
        if keys and packet >= keys[0] and time >= times[keys[0]] and packet not in discarded
    ]
    if times and not keys:
        raise QvlError(f"{name} is damaged: it has no key frame to start from; check the file")
    if not shown or end < 0.95 * duration - 1:
        raise QvlError(f"{name} is cut off after {end:.1f} of {duration:.1f} seconds; copy or download it again")
    shown.sort()
    intervals = len(shown) - 1
    span = (shown[-1] - shown[0]) * unit
    # Use the stated rate, unless it is off by more than a quarter of a frame over the whole video.
    rate = intervals / span if span and abs(stated_rate * span - intervals) > 0.25 else stated_rate or DEFAULT_FPS
    if any(abs((time - shown[0]) * unit - number / rate) > UNEVEN_SECONDS for number, time in enumerate(shown)):
        rate = UNEVEN_RATE
    return _Timeline(times, keys, shown, rate, unit, has_presentation_times)


_Decoded: TypeAlias = tuple[list[Image.Image], set[float]]  # frames, and the seconds at which damaged ones were met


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
    return _decode(name, recording, timeline, [0], None)[0][0].size, timeline.frames, timeline.rate


def _frames(name: str, recording: Recording, numbers: Sequence[int], size: Size) -> _Decoded:
    return _decode(name, recording, _timeline(name, recording), numbers, size)


def _decode(
    name: str, recording: Recording, timeline: _Timeline, numbers: Sequence[int], size: Size | None
) -> _Decoded:
    """Decode the frames with these numbers, resized to `size` if it is given.

    Unneeded packets are skipped, which is exact in every container, whereas seeking is not. In some streams a key
    frame is not a whole picture, so a second attempt decodes every packet from the start. That is also the only way to
    count frames that have no presentation times.
    """
    times = [*map(timeline.time_of, numbers)]
    every_packet = range(timeline.keys[0], len(timeline.times))
    attempts: list[Collection[int]] = [timeline.packets_for(set(times))] if timeline.has_presentation_times else []
    for packets in (*attempts, every_packet):
        damaged: set[int] = set()
        with recording.opened(name) as container:
            stream = video_stream(container)
            images = {}
            for wanted, time, frame in _nearest(_frames_in(container, stream, timeline, packets, damaged), times):
                images[wanted] = _as_shown(frame, stream.sample_aspect_ratio or 1, size)
                damaged |= {wanted} - {time}
        if images and (packets is every_packet or not damaged):
            damaged.update(timeline.times[: timeline.keys[0]])  # nothing before the first key frame can be decoded
            return [images[each] for each in times], {(each - timeline.shown[0]) * timeline.unit for each in damaged}
    raise QvlError(f"{name} is damaged: none of its frames can be decoded; check the file")


def _nearest(frames: Iterator[tuple[int, Any]], times: Collection[int]) -> Iterator[tuple[int, int, Any]]:
    """Yield (wanted time, its frame's time, frame) for each of `times`. A missing frame gets the nearest that came."""
    wanted = sorted(set(times), reverse=True)
    before: tuple[int, Any] | None = None
    for time, frame in frames:
        while wanted and wanted[-1] <= time:
            goal = wanted.pop()
            yield goal, *(before if before and goal - before[0] <= time - goal else (time, frame))
        if not wanted:
            return
        before = time, frame
    if before:
        yield from ((time, *before) for time in wanted)


def _frames_in(
    container: Any, stream: Any, timeline: _Timeline, needed: Collection[int], damaged: set[int]
) -> Iterator[tuple[int, Any]]:
    """Decode only the packets whose indices are in `needed`, and yield (time, frame) in presentation order.

    The times of packets that cannot be decoded are added to `damaged`, and decoding goes on, as in a player.
    """
    import av

    pending: list[int] = []  # a heap of the times of the packets whose frames the decoder still holds

    def decoded(packet: Any, time: int) -> Iterator[tuple[int, Any]]:
        if packet is not None and not timeline.has_presentation_times:
            packet.pts = time
        try:
            frames = stream.decode(packet)
        except av.FFmpegError:
            damaged.add(time)
            return
        if packet is not None and not timeline.has_presentation_times:
            heapq.heappush(pending, time)
        for frame in frames:
            # No frame is shown after a key frame and stored before it, so any that are left were dropped.
            while frame.key_frame and frame.pts is not None and pending and pending[0] < frame.pts:
                damaged.add(heapq.heappop(pending))
            # A decoder returns frames in presentation order, so each takes the earliest time that is left.
            shown_at = heapq.heappop(pending) if pending else frame.pts
            if frame.is_corrupt:
                damaged.add(time if shown_at is None else shown_at)
            elif shown_at is not None:
                yield shown_at, frame

    packets = (each for each in container.demux(stream) if each.size)
    for number, packet in zip(range(max(needed) + 1), packets, strict=False):
        if number in needed:
            yield from decoded(packet, timeline.times[number])
            if number + 1 not in needed:
                yield from decoded(None, timeline.times[number])  # drain the frames that are held back for reordering
                stream.codec_context.flush_buffers()


def _as_shown(frame: Any, pixel_aspect: float, size: Size | None) -> Image.Image:
    """Convert a frame to an upright image with square pixels, resized to `size` if it is given."""
    image = frame.to_image()
    transpose = _upright_transpose(frame)
    image = image.resize((max(1, round(image.width * pixel_aspect)), image.height), BICUBIC)
    image = image if transpose is None else image.transpose(transpose)
    return image.resize(size or image.size, BICUBIC)
