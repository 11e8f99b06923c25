"""Responses in the form of OpenAI's Responses API."""

import itertools
import time
from collections.abc import Callable, Sequence

from qvl.inputs.conversation import Turn
from qvl.outputs.result import Result, TokenLogprob
from qvl.server.dialects.fields import Json
from qvl.server.dialects.reply import Part, PartsReply, Prepared, logprob_entries, new_id
from qvl.server.dialects.turns import call_of

_ITEM_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}
_EVENTS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
# The keys of a request that its response repeats, with their defaults.
_REPEATED: Json = {
    **dict.fromkeys(("instructions", "max_output_tokens", "previous_response_id", "reasoning", "user")),
    "metadata": {},
    "parallel_tool_calls": True,
    "store": True,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "truncation": "disabled",
}


def repeated_keys(given: Json) -> Json:
    return {key: given.get(key, default) for key, default in _REPEATED.items()}


def _content(part: Part) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": [], "logprobs": logprob_entries(part.logprobs)}


def _item(part: Part, status: str, namespaced: dict[str, Json]) -> Json:
    head = {"id": _ITEM_PREFIXES[part.kind] + part.id, "status": status}
    content = [] if status == "in_progress" else [_content(part)]
    if part.kind == "call":
        call = {"type": "function_call", "call_id": f"call_{part.id}", "name": part.name, "arguments": part.text}
        return head | call | namespaced.get(part.name, {})
    if part.kind == "reasoning":
        return head | {"type": "reasoning", "summary": [], "content": content}
    return head | {"type": "message", "role": "assistant", "content": content}


def _place(part: Part) -> Json:
    place = {"item_id": _ITEM_PREFIXES[part.kind] + part.id, "output_index": part.number}
    return place | ({} if part.kind == "call" else {"content_index": 0})


class ResponsesReply(PartsReply):
    """The response of `/v1/responses`. `keep` is given the finished response and its turn, to store them."""

    def __init__(
        self, prepared: Prepared, repeated: Json, namespaced: dict[str, Json], keep: Callable[[Json, Turn], None]
    ) -> None:
        super().__init__(prepared)
        self._keep = keep
        self._namespaced = namespaced
        self._sequence_numbers = itertools.count()
        settings = prepared.requests[0].generation.settings
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": prepared.model,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            **repeated,
        }
        self._at_start = self._response

    def whole(self) -> Json:
        return self._response

    def encoded(self, chunk: Json) -> str:
        return super().encoded(chunk | {"sequence_number": next(self._sequence_numbers)})

    def error_chunks(self, body: Json) -> list[Json]:
        """OpenAI's client fails only at an event's key `error`, and Codex reads only the second event."""
        error = {"code": body["error"]["code"] or "server_error", "message": body["error"]["message"]}
        failed = self._at_start | {"status": "failed", "error": error}
        return [body["error"] | body | {"type": "error"}, {"type": "response.failed", "response": failed}]

    def empty_chunk(self, index: int) -> Json:
        return self.opening_chunks()[-1]

    def opening_chunks(self) -> list[Json]:
        return [{"type": f"response.{stage}", "response": self._at_start} for stage in ("created", "in_progress")]

    def _status(self, part: Part) -> str:
        is_cut_off = self.results and self.results[0].finish_reason != "stop" and part is self._parts[-1]
        return "incomplete" if is_cut_off and (part.kind != "call" or self._calling) else "completed"

    def _opened(self, part: Part) -> list[Json]:
        added = [
            {
                "type": "response.output_item.added",
                "output_index": part.number,
                "item": _item(part, "in_progress", self._namespaced),
            }
        ]
        content = {"type": "response.content_part.added", "part": _content(part)} | _place(part)
        return added if part.kind == "call" else [*added, content]

    def _grown(self, part: Part, text: str, logprobs: Sequence[TokenLogprob]) -> Json:
        scores = {"logprobs": logprob_entries(logprobs)} if part.kind == "text" else {}
        return {"type": f"response.{_EVENTS[part.kind]}.delta", "delta": text} | _place(part) | scores

    def _closed(self, part: Part) -> list[Json]:
        done = {"type": f"response.{_EVENTS[part.kind]}.done"} | _place(part)
        item = {
            "type": "response.output_item.done",
            "output_index": part.number,
            "item": _item(part, self._status(part), self._namespaced),
        }
        if part.kind == "call":
            return [done | {"name": part.name, "arguments": part.text}, item]
        scores = {"logprobs": logprob_entries(part.logprobs)} if part.kind == "text" else {}
        content = {"type": "response.content_part.done", "part": _content(part)} | _place(part)
        return [done | {"text": part.text} | scores, content, item]

    def _finished(self, result: Result) -> list[Json]:
        is_complete = result.finish_reason == "stop"
        usage = result.usage
        self._response = self._at_start | self._warnings()
        self._response |= {
            "status": "completed" if is_complete else "incomplete",
            "incomplete_details": None if is_complete else {"reason": "max_output_tokens"},
            "output": [_item(part, self._status(part), self._namespaced) for part in self._parts],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self.requests[0].generation.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
        }
        calls = [call_of(part.name, part.text, f"call_{part.id}") for part in self._parts if part.kind == "call"]
        self._keep(self._response, Turn("assistant", [self._text(0)], result.reasoning or None, calls))
        return [{"type": f"response.{self._response['status']}", "response": self._response}]
