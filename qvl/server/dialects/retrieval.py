"""Embeddings and reranking in the forms of OpenAI, llama-server and Ollama. Their replies differ only in their keys."""

import base64
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qvl.engine.packing import packed
from qvl.engine.request import ScoringRequest
from qvl.inputs.messages import text_part
from qvl.options.checks import checked_integer
from qvl.retrieval import Embedder, Reranker, is_embedder, is_reranker
from qvl.server.dialects.openai.ignored import ignored_names, warnings_for
from qvl.server.dialects.openai.parser import RequestParser
from qvl.server.dialects.reply import Json, Prepared, Reply
from qvl.server.dialects.translation import listed, media_part, refusal, renamed, without
from qvl.server.errors import ApiError
from qvl.server.policy import MAX_ITEMS
from qvl.server.queue import Ticket

# The keys that need no warning. Ollama's `truncate` and `options` change nothing that fits, and the rest is refused.
_KNOWN_KEYS = "model", "instruction", "truncate", "options"


class RowsReply(Reply):
    """The response to packed prefill-only requests. `body` builds it from their rows' values and their tokens."""

    def __init__(
        self,
        requests: Sequence[ScoringRequest],
        value: Callable[[np.ndarray], Any],
        body: Callable[[list, int], Any],
        ignored: list[str],
    ) -> None:
        super().__init__(Prepared((), warnings=warnings_for(ignored)))
        self.scoring = requests
        self._value = value
        self._body = body
        self._values: dict[int, list[Any]] = {}

    @property
    def is_complete(self) -> bool:
        return len(self._values) == len(self.scoring)

    def add_rows(self, index: int, rows: np.ndarray) -> None:
        self._values[index] = [*map(self._value, rows)]

    def whole(self) -> Any:
        tokens = sum(len(each.prompt) for each in self.scoring)
        of_media = (text for each in self.scoring for text in each.prompt.all_warnings())
        warnings = [*dict.fromkeys([*self._prepared.warnings, *of_media])]
        body = self._body([each for index in sorted(self._values) for each in self._values[index]], tokens)
        return body | {"warnings": warnings} if warnings and isinstance(body, dict) else body


def _usage(tokens: int) -> Json:
    return {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}}


def _as_llama_server(vectors: list[np.ndarray], tokens: int) -> list[Json]:
    return [{"index": index, "embedding": [each.tolist()]} for index, each in enumerate(vectors)]


def _content_of(item: Any, place: str) -> Any:
    """Return a message's content for a text, an object with `content`, or an object with `text` and `image`."""
    match item:
        case str():
            return item
        case {"content": content} if len(item) == 1:
            return content
        case dict() if item and item.keys() <= {"text", "image"}:
            values = [(key, each) for key, v in item.items() for each in (v if isinstance(v, list) else [v])]
            if all(isinstance(each, str) for _, each in values):
                return [text_part(each) if key == "text" else media_part(each) for key, each in values]
    raise refusal(place, 'give a string, {"content": [parts]} or {"text": ..., "image": ...}; token ids will not do')


class Retrieval:
    """The routes for embeddings and reranking."""

    def __init__(self, parser: RequestParser) -> None:
        self._parser = parser
        self._engine = parser.engine
        self._embeds = parser.policy.embeds or is_embedder(parser.engine)
        self._reranks = parser.policy.reranks or is_reranker(parser.engine)

    def _reply(
        self,
        model: Embedder | Reranker,
        given: Json,
        key: str,
        ticket: Ticket,
        body: Callable[[list, int], Any],
        ignored: list[str],
    ) -> Reply:
        """Build the reply for the items under `key`. `given` no longer has the keys that its route has read."""
        for name in ("image", "images"):
            if given.get(name):
                raise refusal(name, f'give pictures inside {key}, as {{"text": ..., "image": ...}}')
        ignored = ignored + [
            name for each in without(given, key, *_KNOWN_KEYS).items() for name in ignored_names(*each)
        ]
        items = given.get(key) if isinstance(given.get(key), list | None) else [given[key]]
        if not items or len(items) > MAX_ITEMS:
            raise refusal(key, f"give from 1 to {MAX_ITEMS:,} items")
        ticket.take(answers=min(len(items), self._engine.info.parallel) - 1)
        requests = []
        media = 0
        for place, item in listed(items, key):
            parts, unused = self._parser.item(_content_of(item, place), ticket)
            media += sum(len(each[each["type"]]) for each in parts if each["type"] != "text")
            self._parser.check_count(media)
            requests.append(model.request(parts))
            ignored += unused
        return RowsReply([*packed(requests, self._engine.info.sequence_bytes)], model.value, body, ignored)

    def _embedded(self, given: Json, ticket: Ticket, body: Callable[[list[np.ndarray], int], Any]) -> Reply:
        if not self._embeds:
            raise ApiError("this model is not an embedding model; serve one, or start the server with --embeddings")
        embedder = Embedder(self._engine, given.get("instruction"), given.get("dimensions"))
        return self._reply(embedder, without(given, "dimensions", "encoding_format"), "input", ticket, body, [])

    def _name(self, given: Json) -> Json:
        return {"model": given["model"] if isinstance(given.get("model"), str) else self._parser.name}

    def embeddings(self, given: Json, ticket: Ticket) -> Reply:
        if "content" in given:  # llama-server's own form
            return self._embedded(renamed(given, content="input"), ticket, _as_llama_server)
        if (encoding := given.get("encoding_format") or "float") not in ("float", "base64"):
            raise refusal("encoding_format", 'give "float" or "base64"')

        def encoded(vector: np.ndarray) -> Any:
            return vector.tolist() if encoding == "float" else base64.b64encode(vector.astype("<f4").tobytes()).decode()

        def body(vectors: list[np.ndarray], tokens: int) -> Json:
            data = [{"object": "embedding", "index": at, "embedding": encoded(each)} for at, each in enumerate(vectors)]
            return {"object": "list", "data": data} | self._name(given) | _usage(tokens)

        return self._embedded(given, ticket, body)

    def ollama_embed(self, given: Json, ticket: Ticket) -> Reply:
        began = time.monotonic_ns()

        def body(vectors: list[np.ndarray], tokens: int) -> Json:
            counts = {"total_duration": time.monotonic_ns() - began, "load_duration": 0, "prompt_eval_count": tokens}
            return {"embeddings": [each.tolist() for each in vectors]} | self._name(given) | counts

        return self._embedded(given, ticket, body)

    def ollama_embed_one(self, given: Json, ticket: Ticket) -> Reply:
        """Answer Ollama's older route, which takes one `prompt`."""
        item = {"input": [given.get("prompt")]}
        return self._embedded(
            without(given, "prompt") | item, ticket, lambda vectors, _: {"embedding": vectors[0].tolist()}
        )

    def rerank(self, given: Json, ticket: Ticket) -> Reply:
        if not self._reranks:
            raise ApiError("this model is not a reranker; serve one, or start the server with --rerank")
        top = None if given.get("top_n") is None else checked_integer("top_n", given["top_n"], 1)
        query, ignored = self._parser.item(_content_of(given.get("query"), "query"), ticket)
        reranker = Reranker(self._engine, query, given.get("instruction"))

        def body(scores: list[float], tokens: int) -> Json:
            ranked = sorted(enumerate(scores), key=lambda each: -each[1])[:top]
            results = [{"index": index, "relevance_score": score} for index, score in ranked]
            return {"object": "list", "results": results} | self._name(given) | _usage(tokens)

        return self._reply(reranker, without(given, "query", "top_n"), "documents", ticket, body, ignored)
