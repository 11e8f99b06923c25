"""Responses in Ollama's form. A stream is a line of JSON for each chunk."""

import json
import time
from datetime import UTC, datetime

from qvl.outputs.events import TokenDelta
from qvl.outputs.result import Result
from qvl.outputs.tool_calls import CallDelta, ToolCall, from_json
from qvl.server.dialects.fields import Json
from qvl.server.dialects.reply import Prepared, Reply, logprob_entries, new_id


def chunk_of(model: str, is_chat: bool, text: str = "", thinking: str = "", **more: object) -> Json:
    """Return a chunk of `/api/chat` or `/api/generate`. `more` goes beside the text."""
    extras = {key: value for key, value in {"thinking": thinking, **more}.items() if value}
    content = {"message": {"role": "assistant", "content": text} | extras} if is_chat else {"response": text} | extras
    return {"model": model, "created_at": datetime.now(UTC).isoformat().replace("+00:00", "Z"), "done": False} | content


class OllamaReply(Reply):
    """The response of `/api/chat`, or of `/api/generate`."""

    content_type = "application/x-ndjson"
    streams_calls = False  # its arguments are an object, and not text

    def __init__(self, prepared: Prepared, is_chat: bool) -> None:
        super().__init__(prepared)
        self._head = prepared.model, is_chat
        self._began = time.monotonic_ns()

    def encoded(self, chunk: Json) -> str:
        return json.dumps(chunk) + "\n"

    def empty_chunk(self, index: int) -> Json:
        return chunk_of(*self._head)

    def _call(self, number: int, call: ToolCall | CallDelta) -> Json:
        function = {"index": number, "name": call.name, "arguments": from_json(call.arguments)}
        return {"id": new_id("call_"), "function": function}

    def _delta_chunks(self, index: int, delta: TokenDelta) -> list[Json]:
        scores = {"logprobs": logprob_entries(delta.logprobs)} if delta.logprobs else {}
        return [chunk_of(*self._head, delta.text, delta.reasoning) | scores]

    def _call_chunks(self, index: int, delta: CallDelta) -> list[Json]:
        return [chunk_of(*self._head, tool_calls=[self._call(len(self._calls[0]), delta)])]

    def _done(self, result: Result) -> Json:
        timings = result.timings
        return self._warnings() | {
            "done": True,
            "done_reason": "stop" if result.finish_reason == "stop" else "length",
            "total_duration": time.monotonic_ns() - self._began,
            "load_duration": 0,
            "prompt_eval_count": result.usage.prompt_tokens,
            "prompt_eval_duration": round(1e9 * (timings.encode + timings.prefill)),
            "eval_count": result.usage.completion_tokens,
            "eval_duration": round(1e9 * timings.decode),
        }

    def _closing_chunks(self, index: int, result: Result) -> list[Json]:
        return [chunk_of(*self._head) | self._done(result)]

    def whole(self) -> Json:
        result = self.results[0]
        calls = [self._call(*each) for each in enumerate(self._calls[0])]
        scores = {"logprobs": logprob_entries(result.logprobs)} if result.logprobs else {}
        return chunk_of(*self._head, self._text(0), result.reasoning, tool_calls=calls) | scores | self._done(result)
