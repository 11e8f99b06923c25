"""What an answer comes back as."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from PIL import Image

from qvl.errors import QvlError
from qvl.media.drawing import with_marks
from qvl.media.sources import MediaSource, open_picture

FinishReason: TypeAlias = Literal["stop", "length", "loop"]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int  # pictures included
    cached_tokens: int  # of those, the ones that an earlier call had already processed
    completion_tokens: int

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass
class Timings:
    """In seconds of the steps that this answer had a part in. Waiting for others is not counted."""

    encode: float = 0.0  # resizing pictures, and the vision tower
    prefill: float = 0.0
    decode: float = 0.0
    decode_steps: int = 0  # forward calls; the first token needs none, nor does one that was guessed


@dataclass(frozen=True)
class PictureSize:
    """Sizes are (width, height)."""

    original: tuple[int, int]
    read_at: tuple[int, int]
    tokens: int


@dataclass(frozen=True)
class PageSize(PictureSize):
    page: int


@dataclass(frozen=True)
class VideoSize(PictureSize):
    frames: int  # that were read


@dataclass(frozen=True)
class Box:
    label: str
    box: tuple[int, int, int, int]  # left, top, right, bottom, in pixels of the upright original
    picture: int | None  # which of the result's `pictures`; None if it may be any of several that have one size


@dataclass(frozen=True)
class Point:
    label: str
    point: tuple[int, int]
    picture: int | None


@dataclass(frozen=True)
class Alternative:
    token: int
    bytes: bytes  # may be part of a character
    logprob: float

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")


@dataclass(frozen=True)
class TokenLogprob(Alternative):
    top: list[Alternative]  # the likeliest first


@dataclass(frozen=True)
class Result:
    text: str
    tokens: list[int]  # the answer's, without the one that ended it
    finish_reason: FinishReason
    usage: Usage
    timings: Timings
    pictures: list[PictureSize]
    parsed: Any = None  # with a `json_schema`, the value of an answer that is whole
    logprobs: list[TokenLogprob] | None = None  # one for each of `tokens`
    reasoning: str = ""  # what a thinking model wrote first. It is in `tokens`, and not in `text`.
    boxes: list[Box] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    drafted: int = 0  # tokens that were guessed, and checked
    accepted: int = 0  # of those, the ones that were right. Each spared a step.

    def draw(self, picture: MediaSource) -> Image.Image:
        """An upright copy of the picture that was asked about, with the boxes and points on it."""
        marks: list[Box | Point] = [*self.boxes, *self.points]
        if not self.pictures or any(each.picture is None for each in marks):
            raise QvlError("the answer is not about one picture; ask about a single picture or page, and draw on that")
        read = self.pictures[marks[0].picture or 0 if marks else -1]
        if (opened := open_picture(picture, pages=getattr(read, "page", None))).size != read.original:
            raise QvlError(f"{opened.name} has another size than the picture that was asked about; give that one")
        places = [(each.label, each.box if isinstance(each, Box) else each.point) for each in marks]
        return with_marks(opened.pixels(), places)
