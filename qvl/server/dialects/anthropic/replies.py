"""Responses in the form of Anthropic's Messages API."""

from collections.abc import Sequence

from qvl.outputs.result import Result, TokenLogprob
from qvl.outputs.tool_calls import from_json
from qvl.server.dialects.fields import Json
from qvl.server.dialects.reply import Part, PartsReply, Prepared, new_id

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _block(part: Part) -> Json:
    """Return a part's content block, with what it has so far. No reasoning is signed, since none is verified."""
    if part.kind == "call":
        return {"type": "tool_use", "id": f"toolu_{part.id}", "name": part.name, "input": from_json(part.text or "{}")}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": part.text, "signature": ""}
    return {"type": "text", "text": part.text}


class MessagesReply(PartsReply):
    """The response of `/v1/messages`."""

    def __init__(self, prepared: Prepared) -> None:
        super().__init__(prepared)
        self._head: Json = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": prepared.model}

    def _stop(self, result: Result) -> Json:
        sequence = self.requests[0].generation.stop_string
        reason = "tool_use" if self._calls[0] else "stop_sequence" if sequence else "end_turn"
        if result.finish_reason != "stop":
            is_full = self.requests[0].generation.fills_context
            return {"stop_reason": "model_context_window_exceeded" if is_full else "max_tokens", "stop_sequence": None}
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self, result: Result) -> Json:
        """Here the tokens from the cache are not among the input's."""
        usage = result.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }

    def whole(self) -> Json:
        result = self.results[0]
        body = {"content": [*map(_block, self._parts)], "usage": self._usage(result)}
        return self._head | body | self._stop(result) | self._warnings()

    def opening_chunks(self) -> list[Json]:
        usage = {"input_tokens": len(self.requests[0].prompt), "output_tokens": 0}
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": message}]

    def empty_chunk(self, index: int) -> Json:
        return {"type": "ping"}

    def _opened(self, part: Part) -> list[Json]:
        return [{"type": "content_block_start", "index": part.number, "content_block": _block(part)}]

    def _grown(self, part: Part, text: str, logprobs: Sequence[TokenLogprob]) -> Json:
        kind, key = _DELTAS[part.kind]
        return {"type": "content_block_delta", "index": part.number, "delta": {"type": kind, key: text}}

    def _closed(self, part: Part) -> list[Json]:
        return [{"type": "content_block_stop", "index": part.number}]

    def _finished(self, result: Result) -> list[Json]:
        delta = {"type": "message_delta", "delta": self._stop(result), "usage": self._usage(result)}
        return [delta | self._warnings(), {"type": "message_stop"}]
