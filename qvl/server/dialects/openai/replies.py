"""Responses in OpenAI's formats: one whole object, or the chunks of a stream."""

import secrets
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any, ClassVar, TypeAlias

from qvl.engine.request import GenerationRequest
from qvl.outputs.events import Finished, TokenDelta
from qvl.outputs.result import Alternative, Result, TokenLogprob
from qvl.outputs.tool_calls import ToolCall
from qvl.server.dialects.openai.bodies import Body

Json: TypeAlias = dict[str, Any]

CHUNK_CHARACTERS = 2000  # longer text is split over several chunks, since some clients fail on a long line


def _slices(text: str) -> list[str]:
    return [text[at : at + CHUNK_CHARACTERS] for at in range(0, len(text), CHUNK_CHARACTERS)]


def _finish(result: Result, calls: Sequence[ToolCall] = ()) -> Json:
    """Return the keys that end a choice.

    `finish_reason` is always one of OpenAI's, since clients know no others. The other keys are qvl's own, and are left
    out when empty.
    """
    reason = "length" if result.finish_reason != "stop" else "tool_calls" if calls else "stop"
    extras = {"finish_cause": "loop" * (result.finish_reason == "loop")}
    marks = {"boxes": [*map(asdict, result.boxes)], "points": [*map(asdict, result.points)]}
    return {"finish_reason": reason} | {key: value for key, value in (extras | marks).items() if value}


class Reply:
    """The response to one HTTP request, built from the events of its engine requests, one for each choice.

    Each route has a subclass that formats a choice.
    """

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Body, model_name: str, requests: Sequence[GenerationRequest], warnings: list[str]) -> None:
        self.requests = requests
        self._request_warnings = warnings
        self.streams = body.stream
        self.results: dict[int, Result] = {}
        self._texts: list[list[str]] = [[] for _ in requests]
        self._calls: list[list[ToolCall]] = [[] for _ in requests]
        self._n = body.n
        self._sends_usage = body.stream_options.include_usage
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": body.model or model_name,
        }

    def _opening_choice(self, index: int) -> Json | None:
        """Return the choice that is streamed before any token, if there is one."""
        raise NotImplementedError

    def _delta_choices(self, index: int, delta: TokenDelta) -> list[Json]:
        """Return the choices that stream one delta. This is also called when the response is not streamed."""
        raise NotImplementedError

    def _closing_choice(self, index: int, result: Result) -> Json:
        """Return the last streamed choice of an answer, which has its finish reason."""
        raise NotImplementedError

    def _whole_choice(self, index: int, result: Result) -> Json:
        """Return the choice for a response that is not streamed."""
        raise NotImplementedError

    def whole(self) -> Json:
        """Return the body of a response that is not streamed. All answers must have finished."""
        choices = [{"index": index} | self._whole_choice(index, self.results[index]) for index in sorted(self.results)]
        figures = {"usage": self.usage(), "timings": self.timings()}
        return self._head | {"object": self.whole_object, "choices": choices} | figures | self._warnings()

    def _warnings(self) -> Json:
        """Return the `warnings` key, which is qvl's own, or nothing if there are none."""
        of_answers = (text for result in self.results.values() for text in result.warnings)
        warnings = [*dict.fromkeys([*self._request_warnings, *of_answers])]
        return {"warnings": warnings} if warnings else {}

    def _chunk(self, index: int, choice: Json) -> Json:
        choice = {"index": index, "logprobs": None, "finish_reason": None} | choice
        usage = {"usage": None} if self._sends_usage else {}  # as in OpenAI's chunks, all but the last
        return self._head | {"object": self.chunk_object, "choices": [choice]} | usage

    def opening_chunks(self) -> list[Json]:
        """Return the chunks that start a stream, before any token."""
        choices = [self._opening_choice(index) for index in range(len(self.requests))]
        return [self._chunk(index, choice) for index, choice in enumerate(choices) if choice]

    def add(self, index: int, event: TokenDelta | ToolCall | Finished) -> list[Json]:
        """Record an event of answer number `index`, and return its chunks. The very last has timings and warnings."""
        if isinstance(event, TokenDelta):
            return [self._chunk(index, choice) for choice in self._delta_choices(index, event)]
        if isinstance(event, ToolCall):
            self._calls[index].append(event)
            return [self._chunk(index, choice) for choice in _call_choices(len(self._calls[index]) - 1, event)]
        self.results[index] = event.result
        chunks = [self._chunk(index, self._closing_choice(index, event.result))]
        if len(self.results) == len(self.requests):
            if self._sends_usage:
                chunks.append(chunks[-1] | {"choices": [], "usage": self.usage()})
            chunks[-1] |= {"timings": self.timings()} | self._warnings()
        return chunks

    def usage(self) -> Json:
        """Return OpenAI's `usage` object. A prompt counts once, however many answers it has."""
        prompts = [self.results[index].usage for index in range(0, len(self.requests), self._n)]
        prompt = sum(each.prompt_tokens for each in prompts)
        cached = sum(each.cached_tokens for each in prompts)
        completion = sum(result.usage.completion_tokens for result in self.results.values())
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        details = {"prompt_tokens_details": {"cached_tokens": cached}}
        if self.requests[0].generation.settings.prediction:
            accepted = sum(result.accepted for result in self.results.values())
            drafted = sum(result.drafted for result in self.results.values())
            drafts = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": drafted - accepted}
            details["completion_tokens_details"] = drafts
        return counts | details

    def timings(self) -> Json:
        """Return the first choice's timings, under llama.cpp's names."""
        result = self.results[0]
        usage = result.usage
        timings = result.timings
        prefilled = usage.prompt_tokens - usage.cached_tokens
        figures = {
            "cache_n": usage.cached_tokens,
            "encode_ms": 1000 * timings.encode,
            "prompt_n": prefilled,
            "prompt_ms": 1000 * timings.prefill,
            "prompt_per_second": timings.prefill and prefilled / timings.prefill,
            "predicted_n": usage.completion_tokens,
            "predicted_ms": 1000 * timings.decode,
            "predicted_per_second": timings.decode and (timings.decode_steps + result.accepted) / timings.decode,
            "draft_n": result.drafted,
            "draft_n_accepted": result.accepted,
        }
        return {name: round(value, 2) for name, value in figures.items()}


def _chat_logprobs(tokens: Sequence[TokenLogprob]) -> Json:
    def entry(token: Alternative) -> Json:
        return {"token": token.text, "logprob": token.logprob, "bytes": list(token.bytes)}

    return {"content": [entry(token) | {"top_logprobs": [*map(entry, token.top)]} for token in tokens], "refusal": None}


def _call(call: ToolCall) -> Json:
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}


def _call_choices(number: int, call: ToolCall) -> Iterator[Json]:
    """Yield the deltas of a streamed tool call: its name, and then its arguments in slices."""
    yield {"delta": {"tool_calls": [{"index": number} | _call(call._replace(arguments=""))]}}
    for text in _slices(call.arguments):
        yield {"delta": {"tool_calls": [{"index": number, "function": {"arguments": text}}]}}


class ChatReply(Reply):
    """The response of `/v1/chat/completions`.

    `opening` is the space that the chat template puts before an answer. It is stripped, because the template will write
    it again when the answer comes back as history.
    """

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(
        self, body: Body, model: str, requests: Sequence[GenerationRequest], warnings: list[str], opening: str
    ) -> None:
        super().__init__(body, model, requests, warnings)
        self._openings = [opening] * len(requests)

    def _opening_choice(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def _delta_choices(self, index: int, delta: TokenDelta) -> list[Json]:
        text = delta.text.removeprefix(self._openings[index])
        if delta.text:
            self._openings[index] = ""
        self._texts[index].append(text)
        if not text and not delta.logprobs and not delta.reasoning:
            return []
        first, *others = _slices(text) or [""]
        fields = {"reasoning_content": delta.reasoning} if delta.reasoning else {"content": first}
        logprobs = _chat_logprobs(delta.logprobs) if delta.logprobs else None
        return [{"delta": fields, "logprobs": logprobs}, *({"delta": {"content": each}} for each in others)]

    def _closing_choice(self, index: int, result: Result) -> Json:
        return {"delta": {}} | _finish(result, self._calls[index])

    def _whole_choice(self, index: int, result: Result) -> Json:
        text = "".join(self._texts[index])
        calls = self._calls[index]
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        if calls:
            message |= {"content": text or None, "tool_calls": [*map(_call, calls)]}
        logprobs = None if result.logprobs is None else _chat_logprobs(result.logprobs)
        return {"message": message, "logprobs": logprobs} | _finish(result, calls)


class CompletionReply(Reply):
    """The response of `/v1/completions`. `echoes` has the text to put before each choice: its prompt, or nothing."""

    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(
        self, body: Body, model: str, requests: Sequence[GenerationRequest], warnings: list[str], echoes: Sequence[str]
    ) -> None:
        super().__init__(body, model, requests, warnings)
        self._echoes = echoes
        self._offsets = [0] * len(requests)

    def _logprobs(self, index: int, tokens: Sequence[TokenLogprob]) -> Json:
        """Return the `logprobs` object for a choice's next tokens, and advance its text offset past them."""
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            # Offsets count characters, and every byte but a UTF-8 continuation byte starts one.
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in token.bytes)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [{other.text: other.logprob for other in reversed(token.top)} for token in tokens],
            "text_offset": offsets,
        }

    def _opening_choice(self, index: int) -> Json | None:
        return {"text": self._echoes[index]} if self._echoes[index] else None

    def _delta_choices(self, index: int, delta: TokenDelta) -> list[Json]:
        if not any(delta):
            return []
        return [{"text": delta.text, "logprobs": self._logprobs(index, delta.logprobs) if delta.logprobs else None}]

    def _closing_choice(self, index: int, result: Result) -> Json:
        return {"text": ""} | _finish(result)

    def _whole_choice(self, index: int, result: Result) -> Json:
        logprobs = None if result.logprobs is None else self._logprobs(index, result.logprobs)
        return {"text": self._echoes[index] + result.text, "logprobs": logprobs} | _finish(result)
