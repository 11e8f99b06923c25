"""`Result`, which holds a finished answer, and the records inside it."""

from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeAlias

from PIL import Image

from qvl.errors import QvlError
from qvl.media.drawing import with_marks
from qvl.media.sources import MediaSource, open_picture
from qvl.options.schemas import Parsed

FinishReason: TypeAlias = Literal["stop", "length", "loop"]


@dataclass(frozen=True)
class Usage:
    """The token counts of one request.

    Attributes:
        prompt_tokens: The tokens in the prompt, those of pictures included.
        cached_tokens: How many of the prompt's tokens came from the prefix cache, and so needed no prefill.
        completion_tokens: The generated tokens, with any reasoning and without the end token.
    """

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int

    @property
    def total_tokens(self) -> int:
        """The sum of `prompt_tokens` and `completion_tokens`."""
        return self.prompt_tokens + self.completion_tokens


@dataclass
class Timings:
    """The time spent in the steps that one request took part in. Waiting for other requests is not counted.

    Attributes:
        encode: Seconds spent resizing pictures and running the vision tower.
        prefill: Seconds spent processing the prompt.
        decode: Seconds spent generating tokens.
        decode_steps: The number of forward passes in decoding. The first token needs none, and each accepted draft
            token saves one.
    """

    encode: float = 0.0
    prefill: float = 0.0
    decode: float = 0.0
    decode_steps: int = 0


@dataclass(frozen=True)
class PictureSize:
    """The size of one picture in the prompt.

    Attributes:
        original: Its own (width, height) in pixels.
        read_at: The (width, height) that it was resized to for the model.
        tokens: The number of prompt tokens that it takes.
    """

    original: tuple[int, int]
    read_at: tuple[int, int]
    tokens: int


@dataclass(frozen=True)
class PageSize(PictureSize):
    """The size of one page of a document, with the attributes of `PictureSize` and one more.

    Attributes:
        page: The page's number, from 1.
    """

    page: int


@dataclass(frozen=True)
class VideoSize(PictureSize):
    """The size of a video, with the attributes of `PictureSize` and one more.

    Attributes:
        frames: The number of frames that the model was given.
    """

    frames: int


@dataclass(frozen=True)
class Box:
    """A bounding box that the answer gives.

    Attributes:
        label: The answer's name for what is in the box, or "" if it gives none.
        box: (left, top, right, bottom), in pixels of the upright original picture.
        picture: The picture's index in `Result.pictures`, or None if it may be any of several that have the same size.
    """

    label: str
    box: tuple[int, int, int, int]
    picture: int | None


@dataclass(frozen=True)
class Point:
    """A point that the answer gives.

    Attributes:
        label: The answer's name for what is at the point, or "" if it gives none.
        point: (x, y), in pixels of the upright original picture.
        picture: The picture's index in `Result.pictures`, or None if it may be any of several that have the same size.
    """

    label: str
    point: tuple[int, int]
    picture: int | None


@dataclass(frozen=True)
class Alternative:
    """A token that the model could generate at one position, with its log-probability.

    Attributes:
        token: The token id.
        bytes: The token's UTF-8 bytes, which may be only part of a character.
        logprob: The natural logarithm of its probability, before any bias, penalty, constraint or temperature.
    """

    token: int
    bytes: bytes
    logprob: float

    @property
    def text(self) -> str:
        """The token's bytes as text, with U+FFFD in place of an incomplete character."""
        return self.bytes.decode(errors="replace")


@dataclass(frozen=True)
class TokenLogprob(Alternative):
    """A generated token and its log-probability, with the attributes of `Alternative` and one more.

    Attributes:
        top: The `top_logprobs` likeliest tokens at this position, the likeliest first.
    """

    top: list[Alternative]


@dataclass(frozen=True)
class FunctionCall:
    """A call that the model made to one of the request's tools. Running it is left to the caller.

    Attributes:
        name: The tool's name.
        arguments: Its arguments by name, as JSON values.
    """

    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Result(Generic[Parsed]):
    """A finished answer, as `Model.generate` returns it.

    Attributes:
        text: The answer's text, without any reasoning or tool calls.
        tokens: The generated token ids, with any reasoning and without the end token.
        finish_reason: Why generation ended. It is "stop" at an end token, a stop string or the end of a structured
            answer, and "loop" if the answer kept repeating itself. It is "length" if `max_tokens`, the context or
            memory ran out, or a stop string cut a structured answer short.
        usage: The token counts, as a `Usage`.
        timings: The seconds spent encoding pictures, in prefill and in decoding, as a `Timings`.
        pictures: A `PictureSize` for each picture in the prompt. A document's page has a `PageSize`, and a video a
            `VideoSize`.
        parsed: With a `json_schema`, the answer's value: an instance of the Pydantic class, or else the parsed JSON. It
            is None without a schema, if the answer was cut off, or if the class's validator refuses it.
        logprobs: A `TokenLogprob` for each of `tokens`, or None if log-probabilities were not asked for.
        reasoning: What a thinking model wrote before its answer.
        boxes: The bounding boxes in the answer, each a `Box` in pixels of the original picture.
        points: The points in the answer, each a `Point` in pixels of the original picture.
        drafted: The number of draft tokens that speculative decoding verified.
        accepted: How many of those were accepted. Each saved a decode step.
        warnings: Sentences that say where the model was given less than the caller meant, such as a PDF's text in a
            missing font, or a video's damaged frame, and which values are under `check`. They are logged too.
        confidence: With a `json_schema`, the probability that the model gave each value before the constraint, by
            names such as "total" or "items.0.price". It is empty if the answer was cut off.
        tool_calls: With `tools`, a `FunctionCall` for each call in the answer.
        printed: With a `json_schema`, each number and date as the model copied it, by the same names.
        check: With a `json_schema`, why a value is in doubt, by its name: it is ambiguous, or could not be converted.
    """

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    usage: Usage
    timings: Timings
    pictures: list[PictureSize]
    parsed: Parsed | Any = None  # with `Any`, a caller need not rule out None first
    logprobs: list[TokenLogprob] | None = None
    reasoning: str = ""
    boxes: list[Box] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)
    drafted: int = 0
    accepted: int = 0
    warnings: list[str] = field(default_factory=list)
    confidence: dict[str, float] = field(default_factory=dict)
    tool_calls: list[FunctionCall] = field(default_factory=list)
    printed: dict[str, str] = field(default_factory=dict)
    check: dict[str, str] = field(default_factory=dict)

    def draw(self, picture: MediaSource) -> Image.Image:
        """Draw the answer's boxes and points on a copy of the picture that was asked about.

        Args:
            picture: That picture again, as a path, bytes, a `data:` or `file:` URL, a PIL image or an array. Of a
                document, the page that was asked about is taken.

        Returns:
            An upright copy of the picture as a PIL image, with the boxes and points on it.

        Raises:
            QvlError: If the prompt had no picture, if the boxes or points may be on any of several pictures, or if
                `picture` cannot be opened as one picture or has another size than the one that was asked about.
        """
        marks: list[Box | Point] = [*self.boxes, *self.points]
        if not self.pictures or any(each.picture is None for each in marks):
            raise QvlError("the answer is not about one picture; ask about a single picture or page, and draw on that")
        index = (marks[0].picture or 0) if marks else -1
        asked_about = self.pictures[index]
        opened = open_picture(picture, pages=getattr(asked_about, "page", None))
        if opened.size != asked_about.original:
            raise QvlError(f"{opened.name} has another size than the picture that was asked about; give that one")
        places = [(each.label, each.box if isinstance(each, Box) else each.point) for each in marks]
        return with_marks(opened.pixels(), places)
