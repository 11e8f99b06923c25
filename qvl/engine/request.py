"""A request, as it passes between the generation loop and whoever asked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import TypeAlias

from qvl.engine.answer import Answer, Piece
from qvl.engine.grounding import marks_in
from qvl.engine.prompt import Prompt
from qvl.engine.result import Result, Timings, Usage
from qvl.engine.schemas import parsed

MOST_UNREAD = 32  # pieces; a stream whose reader is further behind is given no more time

# The last is a request's final event: its end, or why it failed.
Event: TypeAlias = Piece | BaseException | None


@dataclass(eq=False)
class Request:
    prompt: Prompt
    answer: Answer
    hints: Sequence[Sequence[int]] = ()  # texts that the answer may well follow
    streams: bool = False  # whether pieces are sent, or only the end
    patient: bool = False  # nobody watches it grow, so it decodes when that is cheapest: in as large a batch as can be
    notify: Callable[[], None] = lambda: None  # called by the loop after each event
    cancelled: bool = False  # the asker sets it, and the loop looks between steps
    cached_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    first_token_time: float = 0.0  # by `time.monotonic`
    timings: Timings = field(default_factory=Timings)
    events: SimpleQueue[Event] = field(default_factory=SimpleQueue)

    @property
    def stalled(self) -> bool:
        return self.events.qsize() >= MOST_UNREAD

    def send(self, event: Event) -> None:
        if self.streams or not isinstance(event, Piece):
            self.events.put(event)
            self.notify()

    def result(self) -> Result:
        """After its end. For the asker to call, since parsing may run the validators of their class."""
        answer, settings = self.answer, self.answer.settings
        assert answer.finish_reason
        schema = settings.json_schema
        text = "".join(piece.text for piece in answer.pieces)
        return Result(
            text,
            answer.tokens,
            answer.finish_reason,
            Usage(len(self.prompt), self.cached_tokens, len(answer.tokens)),
            self.timings,
            self.prompt.pictures,
            parsed(text, schema) if schema is not None and answer.finish_reason == "stop" else None,
            [each for piece in answer.pieces for each in piece.logprobs] if settings.logprobs else None,
            "".join(piece.reasoning for piece in answer.pieces),
            *marks_in(self.prompt.begun + answer.with_control_tokens(), self.prompt.canvases),
            self.drafted,
            self.accepted,
        )
