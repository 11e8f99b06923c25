"""A request, as it passes between the generation loop and whoever asked."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import TypeAlias

import numpy as np

from qvl.inputs.prompt import Prompt
from qvl.options.schemas import parsed
from qvl.outputs.events import TokenDelta
from qvl.outputs.generation import Generation
from qvl.outputs.grounding import marks_in
from qvl.outputs.result import Result, Timings, Usage

MAX_UNREAD = 32  # pieces; a stream whose reader is further behind is given no more time

# The last is a request's final event: its end, or why it failed.
Event: TypeAlias = TokenDelta | BaseException | None


@dataclass(eq=False)
class Request:
    prompt: Prompt
    generation: Generation
    hints: Sequence[Sequence[int]] = ()  # texts that the answer may well follow
    streams: bool = False  # whether pieces are sent, or only the end
    background: bool = (
        False  # nobody watches it grow, so it decodes when that is cheapest: in as large a batch as can be
    )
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
        return self.events.qsize() >= MAX_UNREAD

    def send(self, event: Event) -> None:
        if self.streams or not isinstance(event, TokenDelta):
            self.events.put(event)
            self.notify()

    def extend(self, rows: Iterable[np.ndarray], draft_tokens: Sequence[int] = ()) -> int:
        """Choose a token from each row of logits, for as long as the one before was guessed. Returns how many were."""
        generation = self.generation
        began = time.perf_counter()
        for right, logits in enumerate(rows):
            delta = generation.extend(logits)
            self.first_token_time = self.first_token_time or time.monotonic()
            self.send(delta)
            if generation.finish_reason or [*draft_tokens[right : right + 1]] != generation.tokens[-1:]:
                break
        self.drafted = self.drafted + len(draft_tokens)
        self.accepted = self.accepted + right
        self.timings.decode += time.perf_counter() - began
        return right

    def result(self) -> Result:
        """After its end. For the asker to call, since parsing may run the validators of their class."""
        generation = self.generation
        settings = self.generation.settings
        assert generation.finish_reason
        schema = settings.json_schema
        text = "".join(delta.text for delta in generation.deltas)
        return Result(
            text,
            generation.tokens,
            generation.finish_reason,
            Usage(len(self.prompt), self.cached_tokens, len(generation.tokens)),
            self.timings,
            self.prompt.pictures,
            parsed(text, schema) if schema is not None and generation.finish_reason == "stop" else None,
            [each for delta in generation.deltas for each in delta.logprobs] if settings.logprobs else None,
            "".join(delta.reasoning for delta in generation.deltas),
            *marks_in(self.prompt.begun + generation.with_control_tokens(), self.prompt.canvases),
            self.drafted,
            self.accepted,
        )
