"""The requests that the scheduler runs: one kind generates an answer, and the other only scores a prompt.

A request is shared by two threads. The scheduler's thread puts messages in its queue, and the caller's thread takes
them out through a `Handle`.
"""

import contextvars
import logging
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from typing import TypeAlias

import numpy as np

from qvl.engine.steps import Progress
from qvl.inputs.prompt import Prompt
from qvl.options.schemas import parsed
from qvl.outputs.events import Event, Failed, Finished, LogitRows, TokenDelta
from qvl.outputs.generation import Generation
from qvl.outputs.grounding import marks_in
from qvl.outputs.result import FunctionCall, Result, Timings, Usage
from qvl.outputs.sampler import Sampling
from qvl.outputs.tool_calls import ToolCallParser, from_json
from qvl.system.notices import logged
from qvl.text.markup import CALL_START

MAX_UNREAD = 32  # token deltas; a stream whose reader is this far behind is paused
MAX_DOUBTS = 20  # among an answer's warnings; its `check` has them all
DOUBTS_LOG = logging.getLogger("qvl.values")

Message: TypeAlias = TokenDelta | LogitRows | Failed | None  # None marks the end of a request that did not fail


@dataclass(eq=False)
class Request:
    """What both kinds of request have in common: a prompt, and a queue of messages for the caller."""

    prompt: Prompt
    messages: SimpleQueue[Message] = field(default_factory=SimpleQueue, init=False)
    messages_read: int = field(default=0, init=False)  # how many the caller has finished with
    notify: Callable[[], None] | None = field(default=None, init=False)  # the scheduler calls it after each message
    streams: bool = field(default=False, init=False)  # whether each token delta is sent as it comes
    # Nobody watches a background request grow, so it decodes when that is cheapest: in the largest possible batch.
    background: bool = field(default=False, init=False)
    cancelled: bool = field(default=False, init=False)  # the caller sets it, and the scheduler looks between steps
    deadline: float = field(default=math.inf, init=False)  # by `time.monotonic`; the request fails after it

    @property
    def stalled(self) -> bool:
        """Whether the request is paused until the caller reads more. A stalled request gets no steps."""
        return self.messages.qsize() >= MAX_UNREAD

    def send(self, message: Message) -> None:
        if self.streams or not isinstance(message, TokenDelta):
            self.messages.put(message)
            if notify := self.notify:
                notify()

    def events_for(self, message: Message) -> list[Event]:
        """Turn a message into the events that the caller sees. This runs on the caller's thread."""
        return [] if message is None else [message]


@dataclass(eq=False)
class ScoringRequest(Request):
    """A prefill-only request for the logits after each token of `prompt`, from token number `first_row` on."""

    first_row: int
    # If set, this start of `prompt` goes through the prefix cache, and `first_row` is its last token or a later one.
    # Otherwise the cache is neither read nor written, so that the logits cannot depend on earlier requests.
    cached_prefix: Prompt | None = None
    keeps_rows: bool = False  # whether the caller holds all rows at once, which the memory check must then count
    final_states: bool = False  # whether the rows are the LM head's input, in place of the logits
    # If given, `prompt` is any `cached_prefix` and then several texts that end here. Each follows the prefix alone, and
    # has one row, its last. They are prefilled side by side.
    ends: Sequence[int] = ()
    blocks_sent: int = field(default=0, init=False)
    # Its steps run in the caller's context, so that `watching` and `profiling` see them.
    context: contextvars.Context = field(default_factory=contextvars.copy_context, init=False)

    @property
    def prefix_length(self) -> int:
        return len(self.cached_prefix or ())

    @property
    def rows(self) -> int:
        return len(self.ends) or len(self.prompt) - self.first_row

    @property
    def stalled(self) -> bool:
        """One block of rows can take 150 MB, so the next is computed only when the caller has finished with it."""
        return self.blocks_sent > self.messages_read


@dataclass(eq=False)
class GenerationRequest(Request):
    """A request for one answer to a prompt."""

    generation: Generation
    hints: Sequence[Sequence[int]] = ()  # texts that the answer may follow, for prompt lookup to draft from
    text_layer: str = ""  # of the prompt's PDF pages, to draft from
    tool_parser: ToolCallParser | None = None
    cached_tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    first_token_time: float = 0.0  # by `time.monotonic`
    timings: Timings = field(default_factory=Timings)
    progress: Progress = field(default_factory=Progress, init=False)
    _spoken: list[str] = field(default_factory=list, init=False)  # the text so far, without its tool calls

    def prompt_so_far(self) -> Prompt:
        """Return what a prefill must cover: the prompt, and after a preemption also the tokens generated until then."""
        return self.prompt.followed_by(self.generation.tokens)

    def extend(self, rows: Iterable[np.ndarray], draft_tokens: Sequence[int] = ()) -> Sampling[int]:
        """Sample a token from each row of logits until one differs from its draft token. Return the number accepted."""
        generation = self.generation
        for accepted, logits in enumerate(rows):
            delta = yield from generation.extend(logits)
            self.first_token_time = self.first_token_time or time.monotonic()
            self.send(delta)
            if generation.finish_reason or [*draft_tokens[accepted : accepted + 1]] != generation.tokens[-1:]:
                break
        self.drafted += len(draft_tokens)
        self.accepted += accepted
        return accepted

    def events_for(self, message: Message) -> list[Event]:
        """Take tool calls out of the text, and build the result at the end.

        A request that does not stream gets all of its text and reasoning in one token delta.
        """
        if isinstance(message, TokenDelta):
            return self._split(message)
        if message is not None:
            return [message]
        result = self._result()
        whole = TokenDelta(result.text, result.logprobs or [], result.reasoning)
        events = [] if self.streams else self._split(whole)
        if parser := self.tool_parser:
            rest = parser.finish()
            events += [TokenDelta(rest, [])] if rest else []
            made = [FunctionCall(each.name, from_json(each.arguments)) for each in parser.calls]
            result = replace(result, text="".join(self._spoken) + rest, tool_calls=made)
        return [*events, Finished(result)]

    def _split(self, delta: TokenDelta) -> list[Event]:
        """Return a delta without what it has of tool calls, and then the events of those."""
        if not self.tool_parser:
            return [delta]
        text, calls = self.tool_parser.add(delta.text)
        self._spoken.append(text)
        return [delta._replace(text=text), *calls]

    def _result(self) -> Result:
        """Build the result. Parsing may run the validators of the caller's class, so the scheduler must not do this."""
        generation = self.generation
        settings = generation.settings
        assert generation.finish_reason
        text = "".join(delta.text for delta in generation.deltas)
        is_call = self.tool_parser and text.lstrip().startswith(CALL_START)
        schema = settings.json_schema if generation.finish_reason == "stop" and not is_call else None
        boxes, points = marks_in(self.prompt.begun + generation.with_control_tokens(), self.prompt.canvases)
        is_json = schema is not None and not self.tool_parser
        values = generation.transcript.values() if is_json else {}
        check = {name: each.cause for name, each in values.items() if each.cause}
        doubts = [f"{name or 'the answer'}: {cause}" for name, cause in check.items()]
        doubts = generation.transcript.doubts() if self.tool_parser else doubts
        return Result(
            text=text,
            tokens=generation.tokens,
            finish_reason=generation.finish_reason,
            usage=Usage(len(self.prompt), self.cached_tokens, len(generation.tokens)),
            timings=self.timings,
            pictures=self.prompt.pictures,
            parsed=None if schema is None else parsed(text, schema),
            logprobs=[each for delta in generation.deltas for each in delta.logprobs] if settings.logprobs else None,
            reasoning="".join(delta.reasoning for delta in generation.deltas),
            boxes=boxes,
            points=points,
            drafted=self.drafted,
            accepted=self.accepted,
            warnings=self.prompt.all_warnings() + logged(*doubts[:MAX_DOUBTS], to=DOUBTS_LOG),
            confidence=generation.confidence() if is_json else {},
            printed={name: each.printed for name, each in values.items() if each.printed},
            check=check,
        )
