"""Responses in OpenAI's formats: one whole object, or the chunks of a stream."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import ClassVar

from qvl.outputs.events import TokenDelta
from qvl.outputs.result import Result, TokenLogprob
from qvl.outputs.tool_calls import CallDelta, ToolCall
from qvl.server.dialects.fields import Json
from qvl.server.dialects.reply import Prepared, Reply, logprob_entries, new_id, slices


def timings_of(result: Result) -> Json:
    """Return an answer's timings, under llama.cpp's names."""
    usage = result.usage
    timings = result.timings
    prefilled = usage.prompt_tokens - usage.cached_tokens
    decoded = timings.decode_steps + result.accepted
    figures = {
        "cache_n": usage.cached_tokens,
        "encode_ms": 1000 * timings.encode,
        "prompt_n": prefilled,
        "prompt_ms": 1000 * timings.prefill,
        "prompt_per_second": timings.prefill and prefilled / timings.prefill,
        "prompt_per_token_ms": 1000 * timings.prefill / max(prefilled, 1),
        "predicted_n": usage.completion_tokens,
        "predicted_ms": 1000 * timings.decode,
        "predicted_per_second": timings.decode and decoded / timings.decode,
        "predicted_per_token_ms": 1000 * timings.decode / max(decoded, 1),
        "draft_n": result.drafted,
        "draft_n_accepted": result.accepted,
    }
    return {name: round(value, 2) for name, value in figures.items()}


class ChoicesReply(Reply):
    """A response with a choice for each answer. Each route has a subclass that formats a choice."""

    ending = "data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, prepared: Prepared) -> None:
        super().__init__(prepared)
        self._head = {"id": new_id(f"{self.id_prefix}-"), "created": int(time.time()), "model": prepared.model}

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
        figures = {"usage": self.usage(), "timings": timings_of(self.results[0])}
        return self._head | {"object": self.whole_object, "choices": choices} | figures | self._warnings()

    def _finish(self, index: int, result: Result) -> Json:
        """Return the keys that end a choice.

        `finish_reason` is always one of OpenAI's, since clients know no others. The other keys are qvl's own, and are
        left out when empty.
        """
        reason = "length" if result.finish_reason != "stop" else "tool_calls" if self._calls[index] else "stop"
        is_full = result.finish_reason == "length" and self.requests[index].generation.fills_context
        extras = {"finish_cause": "loop" if result.finish_reason == "loop" else "context" * is_full}
        marks = {"boxes": [*map(asdict, result.boxes)], "points": [*map(asdict, result.points)]}
        return {"finish_reason": reason} | {key: value for key, value in (extras | marks).items() if value}

    def _chunk(self, index: int, choice: Json) -> Json:
        choice = {"index": index, "logprobs": None, "finish_reason": None} | choice
        usage = {"usage": None} if self._prepared.with_usage else {}  # as in OpenAI's chunks, all but the last
        return self._head | {"object": self.chunk_object, "choices": [choice]} | usage

    def opening_chunks(self) -> list[Json]:
        """Return the chunks that start a stream, before any token."""
        choices = [self._opening_choice(index) for index in range(len(self.requests))]
        return [self._chunk(index, choice) for index, choice in enumerate(choices) if choice]

    def _delta_chunks(self, index: int, delta: TokenDelta) -> list[Json]:
        return [self._chunk(index, choice) for choice in self._delta_choices(index, delta)] if any(delta[:3]) else []

    def _closing_chunks(self, index: int, result: Result) -> list[Json]:
        """The very last chunk has the timings and the warnings."""
        chunks = [self._chunk(index, self._closing_choice(index, result))]
        if len(self.results) == len(self.requests):
            if self._prepared.with_usage:
                chunks.append(chunks[-1] | {"choices": [], "usage": self.usage()})
            chunks[-1] |= {"timings": timings_of(self.results[0])} | self._warnings()
        return chunks

    def usage(self) -> Json:
        """Return OpenAI's `usage` object. A prompt counts once, however many answers it has."""
        prompts = [self.results[index].usage for index in range(0, len(self.requests), self._prepared.n)]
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


def _chat_logprobs(tokens: Sequence[TokenLogprob]) -> Json:
    return {"content": logprob_entries(tokens), "refusal": None}


def _call(call: ToolCall) -> Json:
    return {"id": new_id("call_"), "type": "function", "function": call._asdict()}


class ChatReply(ChoicesReply):
    """The response of `/v1/chat/completions`."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _opening_choice(self, index: int) -> Json:
        return {"delta": {"role": "assistant", "content": ""}}

    def empty_chunk(self, index: int) -> Json:
        return self._chunk(index, {"delta": {}})

    def _call_chunks(self, index: int, delta: CallDelta) -> list[Json]:
        pieces = [_call(ToolCall(delta.name, ""))] if delta.name else []
        pieces += [{"function": {"arguments": text}} for text in slices(delta.arguments)]
        number = {"index": len(self._calls[index])}
        return [self._chunk(index, {"delta": {"tool_calls": [number | each]}}) for each in pieces]

    def _delta_choices(self, index: int, delta: TokenDelta) -> list[Json]:
        first, *others = slices(delta.text) or [""]
        fields = {"reasoning_content": delta.reasoning} if delta.reasoning else {"content": first}
        logprobs = _chat_logprobs(delta.logprobs) if delta.logprobs else None
        return [{"delta": fields, "logprobs": logprobs}, *({"delta": {"content": each}} for each in others)]

    def _closing_choice(self, index: int, result: Result) -> Json:
        return {"delta": {}} | self._finish(index, result)

    def _whole_choice(self, index: int, result: Result) -> Json:
        text = self._text(index)
        calls = self._calls[index]
        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if result.reasoning:
            message["reasoning_content"] = result.reasoning
        if calls:
            message |= {"content": text or None, "tool_calls": [*map(_call, calls)]}
        logprobs = None if result.logprobs is None else _chat_logprobs(result.logprobs)
        return {"message": message, "logprobs": logprobs} | self._finish(index, result)


class CompletionReply(ChoicesReply):
    """The response of `/v1/completions`. `echoes` has the text to put before each choice: its prompt, or nothing."""

    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, prepared: Prepared, echoes: Sequence[str]) -> None:
        super().__init__(prepared)
        self._echoes = echoes
        self._offsets = [0] * len(echoes)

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

    def empty_chunk(self, index: int) -> Json:
        return self._chunk(index, {"text": ""})

    def _delta_choices(self, index: int, delta: TokenDelta) -> list[Json]:
        return [{"text": delta.text, "logprobs": self._logprobs(index, delta.logprobs) if delta.logprobs else None}]

    def _closing_choice(self, index: int, result: Result) -> Json:
        return {"text": ""} | self._finish(index, result)

    def _whole_choice(self, index: int, result: Result) -> Json:
        self._offsets[index] = 0
        logprobs = None if result.logprobs is None else self._logprobs(index, result.logprobs)
        return {"text": self._echoes[index] + result.text, "logprobs": logprobs} | self._finish(index, result)
