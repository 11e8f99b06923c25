"""Embeddings and reranking in the forms of OpenAI, vLLM, llama-server and Ollama."""

import base64
import time
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from qvl.inputs.conversation import Part, Turn
from qvl.media.data_urls import is_data_url
from qvl.retrieval import Embedder, Reranker, Retrieved, budget_of, is_embedder, is_reranker, retrieve
from qvl.server.dialects.fields import Body, Count, Fields, Json, refusal
from qvl.server.dialects.openai.requests import parts_of, read_turns
from qvl.server.dialects.reply import Ready, Reply
from qvl.server.dialects.turns import listed_images
from qvl.server.dialects.unread import warnings_for
from qvl.server.errors import ApiError
from qvl.server.policy import MAX_ITEMS
from qvl.server.preparing import Preparer, read_media_options
from qvl.server.queue import Ticket


def _usage(tokens: int) -> Json:
    return {"usage": {"prompt_tokens": tokens, "total_tokens": tokens}}


def _item(body: Body, given: Any, place: str) -> Turn:
    """Read a text, a `data:` URL, an object with `content`, or an object with `text` and `image`."""
    body.characters = 0  # each item has the context to itself
    if isinstance(given, str):
        given = {"image" if is_data_url(given) else "text": given}
    keys = given.keys() if isinstance(given, dict) else set()
    if keys == {"content"}:
        return Turn("user", parts_of(Fields(given, place, body)))
    if not keys or keys - {"text", "image"}:
        raise refusal(
            place, 'give a string, {"content": [parts]} or {"text": ..., "image": ...}; token ids will not do'
        )
    item = Fields({key: [each] if isinstance(each, str) else each for key, each in given.items()}, place, body)
    return Turn("user", [*listed_images(item, "image"), *item.take("text", list[str], [])])


def _items(body: Body, key: str) -> list[Turn]:
    if key in body and not body.holds(key, list):
        body.unread[key] = [body.unread[key]]
    if not (items := [_item(body, each, place) for place, each in body.items(key, MAX_ITEMS)]):
        raise refusal(key, f"give from 1 to {MAX_ITEMS:,} items")
    return items


def _from_messages(body: Body) -> tuple[str | None, Turn]:
    """Read vLLM's form of one item: any system message is the instruction, and an empty last one opens the answer."""
    body.skip("add_generation_prompt", "continue_final_message", "add_special_tokens")  # the makers' prompt decides
    turns = [turn for turn in read_turns(body) if turn.role != "assistant" or turn.plain_text != ""]
    instruction = turns.pop(0).plain_text if len(turns) == 2 and turns[0].role == "system" else ""
    if instruction is None or [turn.role for turn in turns] != ["user"]:
        raise refusal("messages", "give one user message, after any system message with the instruction")
    return instruction or None, turns[0]


class Retrieval:
    """The routes for embeddings and reranking. Each does all its work on its worker thread."""

    def __init__(self, preparer: Preparer) -> None:
        self._preparer = preparer
        self._engine = preparer.engine
        self._embeds = preparer.policy.embeds or is_embedder(preparer.engine)
        self._reranks = preparer.policy.reranks or is_reranker(preparer.engine)

    def _opened(self, body: Body, ticket: Ticket, items: Sequence[Turn]) -> tuple[list[Sequence[Part]], list[str]]:
        """Read the rest of the body. Return the items with their media opened, and the body's warnings."""
        options = read_media_options(body)._replace(default=budget_of(self._engine))
        body.skip("model", "options")  # Ollama's options say how it loads a model
        warnings = warnings_for(body)
        ticket.take(answers=min(len(items), self._engine.info.parallel) - 1)
        return [turn.parts for turn in self._preparer.loader(ticket, options).opened(items)], warnings

    def _embedded(self, body: Body, ticket: Ticket, key: str) -> Retrieved:
        if not self._embeds:
            raise ApiError("this model is not an embedding model; serve one, or start the server with --embeddings")
        instruction = body.take("instruction")
        if "messages" in body and key not in body:
            own, item = _from_messages(body)
            instruction, items = own or instruction, [item]
        else:
            items = _items(body, key)
        embedder = Embedder(self._engine, instruction, body.take("dimensions"))
        opened, warnings = self._opened(body, ticket, items)
        done = retrieve(self._engine, embedder, opened, ticket.check)
        return done._replace(warnings=warnings + done.warnings)

    def embeddings(self, body: Body, ticket: Ticket) -> Reply:
        encoding = body.take("encoding_format", Literal["float", "base64", ""])
        if "content" in body:  # llama-server's own form
            vectors = self._embedded(body, ticket, "content").values
            return Ready([{"index": index, "embedding": [each.tolist()]} for index, each in enumerate(vectors)])

        def encoded(vector: np.ndarray) -> Any:
            return (
                base64.b64encode(vector.astype("<f4").tobytes()).decode() if encoding == "base64" else vector.tolist()
            )

        name = self._preparer.model_name(body)
        vectors, tokens, warnings = self._embedded(body, ticket, "input")
        data = [{"object": "embedding", "index": at, "embedding": encoded(each)} for at, each in enumerate(vectors)]
        return Ready({"object": "list", "data": data, "model": name} | _usage(tokens), warnings)

    def ollama_embed(self, body: Body, ticket: Ticket) -> Reply:
        began = time.monotonic_ns()
        name = self._preparer.model_name(body)
        vectors, tokens, warnings = self._embedded(body, ticket, "input")
        counts = {"total_duration": time.monotonic_ns() - began, "load_duration": 0, "prompt_eval_count": tokens}
        return Ready({"embeddings": [each.tolist() for each in vectors], "model": name} | counts, warnings)

    def ollama_embed_one(self, body: Body, ticket: Ticket) -> Reply:
        """Answer Ollama's older route, which takes one `prompt`."""
        if body.holds("prompt", list):
            raise refusal("prompt", "give one item, or send a list to /api/embed")
        [vector], _, warnings = self._embedded(body, ticket, "prompt")
        return Ready({"embedding": vector.tolist()}, warnings)

    def rerank(self, body: Body, ticket: Ticket) -> Reply:
        if not self._reranks:
            raise ApiError("this model is not a reranker; serve one, or start the server with --rerank")
        name, top, instruction = self._preparer.model_name(body), body.take("top_n", Count), body.take("instruction")
        items = [_item(body, body.unread.pop("query", None), "query"), *_items(body, "documents")]
        (query, *documents), warnings = self._opened(body, ticket, items)
        done = retrieve(self._engine, Reranker(self._engine, query, instruction), documents, ticket.check)
        ranked = sorted(enumerate(done.values), key=lambda each: -each[1])[:top]
        results = [{"index": index, "relevance_score": score} for index, score in ranked]
        return Ready(
            {"object": "list", "results": results, "model": name} | _usage(done.tokens), warnings + done.warnings
        )
