"""`Reply`, the base of every dialect's responses. It gathers the engine's events, and a subclass formats them."""

import json
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple

from qvl.engine.request import GenerationRequest
from qvl.outputs.events import Event, Finished, TokenDelta
from qvl.outputs.result import Alternative, Result, TokenLogprob
from qvl.outputs.tool_calls import CallDelta, ToolCall
from qvl.server.dialects.fields import Json

CHUNK_CHARACTERS = 2000  # longer text is split over several chunks, since some clients fail on a long line


def slices(text: str) -> list[str]:
    return [text[at : at + CHUNK_CHARACTERS] for at in range(0, len(text), CHUNK_CHARACTERS)]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def logprob_entries(tokens: Sequence[TokenLogprob], with_ids: bool = False) -> list[Json]:
    """Return log-probabilities in OpenAI's form, which the other dialects have copied. llama-server adds the ids."""

    def entry(token: Alternative) -> Json:
        fields = {"token": token.text, "logprob": token.logprob, "bytes": list(token.bytes)}
        return fields | ({"id": token.token} if with_ids else {})

    return [entry(token) | {"top_logprobs": [*map(entry, token.top)]} for token in tokens]


class Prepared(NamedTuple):
    """What a body asks of the engine, in any dialect."""

    requests: Sequence[GenerationRequest]  # one for each answer
    model: str = ""  # the model's name in the response
    streams: bool = False
    warnings: Sequence[str] = ()  # about the body
    # The space that the chat template puts before an answer. It is stripped, because the template will write it again
    # when the answer comes back as history.
    opening: str = ""
    with_progress: bool = False  # whether a stream reports how much of the prompt has been read
    with_usage: bool = False  # whether a stream of OpenAI's ends with the counts of tokens
    n: int = 1  # the answers to each prompt


class Reply:
    """The response to one HTTP request. It is sent whole, or as chunks, which are server-sent events by default."""

    content_type: ClassVar[str] = "text/event-stream; charset=utf-8"
    ending: ClassVar[str] = ""  # what follows a stream's last chunk
    streams_calls: ClassVar[bool] = True  # whether a stream has a call's arguments as they are written

    def __init__(self, prepared: Prepared) -> None:
        self.requests = prepared.requests
        self.streams = prepared.streams
        self.results: dict[int, Result] = {}
        self._prepared = prepared
        self._openings = [prepared.opening] * len(self.requests)
        self._texts: list[list[str]] = [[] for _ in self.requests]
        self._calls: list[list[ToolCall]] = [[] for _ in self.requests]  # those that have ended
        self._calling: set[int] = set()  # the answers whose stream is in the middle of a call

    @property
    def is_complete(self) -> bool:
        return len(self.results) == len(self.requests)

    def opening_chunks(self) -> list[Json]:
        """Return the chunks that start a stream, before any token."""
        return []

    def _delta_chunks(self, index: int, delta: TokenDelta) -> list[Json]:
        """Return the chunks for a delta that is not empty. All three are called for a whole response too."""
        raise NotImplementedError

    def _call_chunks(self, index: int, delta: CallDelta) -> list[Json]:
        """Return the chunks for a whole call, or for a piece of one. Only its first has the name."""
        raise NotImplementedError

    def _closing_chunks(self, index: int, result: Result) -> list[Json]:
        raise NotImplementedError

    def whole(self) -> Any:
        """Return the body of a response that is not streamed. All answers must have finished."""
        raise NotImplementedError

    def encoded(self, chunk: Json) -> str:
        """Return a chunk as it is sent."""
        return f"data: {json.dumps(chunk)}\n\n"

    def error_chunks(self, body: Json) -> list[Json]:
        """Return the chunks that end a stream with an error, given that error's body in this dialect."""
        return [body]

    def empty_chunk(self, index: int) -> Json:
        """Return a chunk that adds nothing to an answer. Unlike a comment, it resets the idle timers of clients."""
        raise NotImplementedError

    def signs_of_life(self) -> list[Json]:
        """Return what a silent stream sends. That has llama-server's `prompt_progress`, if it was asked for."""
        chunks = []
        for index, request in enumerate(self.requests if self.reports_progress else ()):
            if request.progress.total and not request.first_token_time:
                total, cached = len(request.prompt), request.cached_tokens
                processed = cached + int((total - cached) * request.progress.fraction)
                spent = round(1000 * (time.monotonic() - request.progress.began))
                report = {"total": total, "cache": cached, "processed": processed, "time_ms": spent}
                chunks.append(self.empty_chunk(index) | {"prompt_progress": report})
        return chunks or [self.empty_chunk(min({*range(len(self.requests))} - self.results.keys()))]

    @property
    def reports_progress(self) -> bool:
        return self._prepared.with_progress and not all(each.first_token_time for each in self.requests)

    def add(self, index: int, event: Event) -> list[Json]:
        """Record an event of answer number `index`, and return its chunks."""
        if isinstance(event, TokenDelta):
            # A call that was cut off comes again as text, which a client that has seen its start must not get.
            text = "" if index in self._calling else event.text.removeprefix(self._openings[index])
            if event.text:
                self._openings[index] = ""
            self._texts[index].append(text)
            return self._delta_chunks(index, delta) if any(delta := event._replace(text=text)) else []
        if isinstance(event, CallDelta) and self.streams and self.streams_calls:
            self._calling.add(index)
            return self._call_chunks(index, event)
        if isinstance(event, ToolCall):
            chunks = [] if index in self._calling else self._call_chunks(index, CallDelta(*event))
            self._calling.discard(index)
            self._calls[index].append(event)
            return chunks
        if isinstance(event, Finished):
            self.results[index] = event.result
            return self._closing_chunks(index, event.result)
        return []

    def _text(self, index: int) -> str:
        """Return an answer's text so far, without its tool calls."""
        return "".join(self._texts[index])

    def _warnings(self) -> Json:
        """Return the `warnings` key, which is qvl's own, or nothing if there are none."""
        of_answers = (text for result in self.results.values() for text in result.warnings)
        warnings = [*dict.fromkeys([*self._prepared.warnings, *of_answers])]
        return {"warnings": warnings} if warnings else {}


class Ready(Reply):
    """A response that needs no answer from the model, such as a count of tokens."""

    def __init__(self, body: Any, warnings: Sequence[str] = ()) -> None:
        super().__init__(Prepared((), warnings=warnings))
        self._body = body | self._warnings() if warnings else body

    def whole(self) -> Any:
        return self._body


@dataclass
class Part:
    """A part of an answer: its reasoning, its text, or one tool call, whose `pieces` are its arguments."""

    kind: Literal["reasoning", "text", "call"]
    number: int
    name: str = ""  # of the tool
    id: str = field(default_factory=lambda: new_id(""))
    pieces: list[str] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class PartsReply(Reply):
    """A reply of one answer, whose stream opens, fills and closes each part in turn, in events that have a `type`."""

    def __init__(self, prepared: Prepared) -> None:
        super().__init__(prepared)
        self._parts: list[Part] = []
        self._logprobs: list[TokenLogprob] = []  # of every token so far
        self._logprobs_sent = 0

    def _opened(self, part: Part) -> list[Json]:
        raise NotImplementedError

    def _grown(self, part: Part, text: str, logprobs: Sequence[TokenLogprob]) -> Json:
        raise NotImplementedError

    def _closed(self, part: Part) -> list[Json]:
        raise NotImplementedError

    def _finished(self, result: Result) -> list[Json]:
        raise NotImplementedError

    def encoded(self, chunk: Json) -> str:
        return f"event: {chunk['type']}\n{super().encoded(chunk)}"

    def _close_last(self) -> list[Json]:
        return self._closed(self._parts[-1]) if self._parts else []

    def _extend(self, new: Part, text: str, logprobs: Sequence[TokenLogprob] = ()) -> list[Json]:
        """Add text to the last part if it is of `new`'s kind, and otherwise to `new`. Each call has its own part."""
        chunks = []
        if not self._parts or self._parts[-1].kind != new.kind or new.name:
            chunks = [*self._close_last(), *self._opened(new)]
            self._parts.append(new)
        part = self._parts[-1]
        part.pieces.append(text)
        part.logprobs += logprobs
        return chunks + [self._grown(part, each, () if at else logprobs) for at, each in enumerate(slices(text))]

    def _delta_chunks(self, index: int, delta: TokenDelta) -> list[Json]:
        chunks = self._extend(Part("reasoning", len(self._parts)), delta.reasoning) if delta.reasoning else []
        self._logprobs += delta.logprobs
        if delta.text:  # it may end a character that earlier tokens began
            first = max(self._logprobs_sent, self.requests[0].generation.reasoning_tokens)
            self._logprobs_sent = len(self._logprobs)
            chunks += self._extend(Part("text", len(self._parts)), delta.text, self._logprobs[first:])
        return chunks

    def _call_chunks(self, index: int, delta: CallDelta) -> list[Json]:
        return self._extend(Part("call", len(self._parts), delta.name), delta.arguments)

    def _closing_chunks(self, index: int, result: Result) -> list[Json]:
        chunks = [] if self._parts else self._extend(Part("text", 0), "")  # clients expect at least one part
        return [*chunks, *self._close_last(), *self._finished(result)]
