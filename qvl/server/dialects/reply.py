"""`Reply`, the base of every dialect's responses. It gathers the engine's events, and a subclass formats them."""

import json
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias

import numpy as np

from qvl.engine.request import GenerationRequest, ScoringRequest
from qvl.outputs.events import Finished, TokenDelta
from qvl.outputs.result import Alternative, Result, TokenLogprob
from qvl.outputs.tool_calls import ToolCall

Json: TypeAlias = dict[str, Any]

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


class Reply:
    """The response to one HTTP request. It is sent whole, or as chunks, which are server-sent events by default."""

    content_type: ClassVar[str] = "text/event-stream; charset=utf-8"
    ending: ClassVar[str] = ""  # what follows a stream's last chunk

    def __init__(self, prepared: Prepared) -> None:
        self.requests = prepared.requests
        self.scoring: Sequence[ScoringRequest] = ()  # a reply has these in place of `requests`, or none
        self.streams = prepared.streams
        self.results: dict[int, Result] = {}
        self._prepared = prepared
        self._openings = [prepared.opening] * len(self.requests)
        self._texts: list[list[str]] = [[] for _ in self.requests]
        self._calls: list[list[ToolCall]] = [[] for _ in self.requests]

    @property
    def is_complete(self) -> bool:
        return len(self.results) == len(self.requests)

    def add_rows(self, index: int, rows: np.ndarray) -> None:
        """Record the rows of scoring request number `index`."""
        raise NotImplementedError

    def opening_chunks(self) -> list[Json]:
        """Return the chunks that start a stream, before any token."""
        return []

    def _delta_chunks(self, index: int, delta: TokenDelta) -> list[Json]:
        """Return the chunks for a delta that is not empty. All three are called for a whole response too."""
        raise NotImplementedError

    def _call_chunks(self, index: int, call: ToolCall) -> list[Json]:
        raise NotImplementedError

    def _closing_chunks(self, index: int, result: Result) -> list[Json]:
        raise NotImplementedError

    def whole(self) -> Any:
        """Return the body of a response that is not streamed. All answers must have finished."""
        raise NotImplementedError

    def encoded(self, chunk: Json) -> str:
        """Return a chunk as it is sent."""
        return f"data: {json.dumps(chunk)}\n\n"

    def error_chunk(self, body: Json) -> Json:
        """Return the chunk that ends a stream with an error, given that error's body in this dialect."""
        return body

    def keep_alive(self) -> str:
        """Return what is sent to show that a silent stream lives."""
        return ": working\n\n"

    @property
    def reports_progress(self) -> bool:
        return self._prepared.with_progress and not all(each.first_token_time for each in self.requests)

    def _empty_chunk(self, index: int) -> Json | None:
        """Return a chunk that adds nothing to an answer, if the dialect can report progress in one."""
        return None

    def progress_chunks(self) -> list[Json]:
        """Return llama-server's `prompt_progress` for each prompt that is being read."""
        chunks = []
        for index, request in enumerate(self.requests if self.reports_progress else ()):
            if request.progress.total and not request.first_token_time and (chunk := self._empty_chunk(index)):
                total, cached = len(request.prompt), request.cached_tokens
                processed = cached + int((total - cached) * request.progress.fraction)
                spent = round(1000 * (time.monotonic() - request.progress.began))
                report = {"total": total, "cache": cached, "processed": processed, "time_ms": spent}
                chunks.append(chunk | {"prompt_progress": report})
        return chunks

    def add(self, index: int, event: TokenDelta | ToolCall | Finished) -> list[Json]:
        """Record an event of answer number `index`, and return its chunks."""
        if isinstance(event, TokenDelta):
            delta = event._replace(text=event.text.removeprefix(self._openings[index]))
            if event.text:
                self._openings[index] = ""
            self._texts[index].append(delta.text)
            return self._delta_chunks(index, delta) if any(delta) else []
        if isinstance(event, ToolCall):
            self._calls[index].append(event)
            return self._call_chunks(index, event)
        self.results[index] = event.result
        return self._closing_chunks(index, event.result)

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

    def __init__(self, body: Any) -> None:
        super().__init__(Prepared(()))
        self._body = body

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
        if not self._parts or self._parts[-1].kind != new.kind or new.kind == "call":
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

    def _call_chunks(self, index: int, call: ToolCall) -> list[Json]:
        return self._extend(Part("call", len(self._parts), call.name), call.arguments)

    def _closing_chunks(self, index: int, result: Result) -> list[Json]:
        chunks = [] if self._parts else self._extend(Part("text", 0), "")  # clients expect at least one part
        return [*chunks, *self._close_last(), *self._finished(result)]
