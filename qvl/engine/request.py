"""A request, as it passes between the generation loop and whoever asked."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import TypeAlias

import numpy as np

from qvl.inputs.prompt import Prompt
from qvl.options.schemas import parsed
from qvl.outputs.events import Piece
from qvl.outputs.generation import Answer
from qvl.outputs.grounding import marks_in
from qvl.outputs.result import Result, Timings, Usage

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

    def extend(self, rows: Iterable[np.ndarray], guesses: Sequence[int] = ()) -> int:
        """Choose a token from each row of logits, for as long as the one before was guessed. Returns how many were."""
        answer, began = self.answer, time.perf_counter()
        for right, logits in enumerate(rows):
            piece = answer.extend(logits)
            self.first_token_time = self.first_token_time or time.monotonic()
            self.send(piece)
            if answer.finish_reason or [*guesses[right : right + 1]] != answer.tokens[-1:]:
                break
        self.drafted, self.accepted = self.drafted + len(guesses), self.accepted + right
        self.timings.decode += time.perf_counter() - began
        return right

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
