"""The POST routes of every dialect. Each turns a body into a `Reply`, on a worker thread."""

from collections.abc import Callable
from typing import Any

from qvl.inputs.tokens import checked_tokens
from qvl.retrieval import is_embedder
from qvl.server.dialects.anthropic import requests as anthropic
from qvl.server.dialects.anthropic.replies import MessagesReply
from qvl.server.dialects.llama_server import requests as llama_server
from qvl.server.dialects.llama_server.replies import NativeReply
from qvl.server.dialects.ollama import requests as ollama
from qvl.server.dialects.ollama.cards import Cards
from qvl.server.dialects.ollama.replies import OllamaReply, chunk_of
from qvl.server.dialects.openai.bodies import ChatBody, CompletionBody, validated
from qvl.server.dialects.openai.ignored import warnings_for
from qvl.server.dialects.openai.parser import RequestParser
from qvl.server.dialects.openai.replies import ChatReply, CompletionReply
from qvl.server.dialects.reply import Json, Prepared, Ready, Reply
from qvl.server.dialects.responses import requests as responses
from qvl.server.dialects.responses.replies import ResponsesReply
from qvl.server.dialects.responses.store import ResponseStore
from qvl.server.dialects.retrieval import Retrieval
from qvl.server.dialects.translation import refusal
from qvl.server.errors import ApiError
from qvl.server.policy import STORED_BODIES
from qvl.server.queue import Ticket


class Routes:
    """The routes, over one parser. All but OpenAI's first two translate their bodies into the form of those."""

    def __init__(self, parser: RequestParser) -> None:
        self._parser = parser
        self._tokenizer = parser.engine.tokenizer
        self.store = ResponseStore(STORED_BODIES * parser.policy.body_bytes)
        self._retrieval = Retrieval(parser)
        self.cards = Cards(parser.engine.info, parser.name, is_embedder(parser.engine))

    def by_path(self) -> dict[str, Callable[[Json, Ticket], Reply]]:
        return {
            **dict.fromkeys(("/v1/chat/completions", "/chat/completions"), self.chat),
            "/v1/completions": self.completion,
            **dict.fromkeys(("/v1/responses", "/responses"), self.responses),
            "/v1/messages": self.messages,
            "/v1/messages/count_tokens": self.count_tokens,
            "/api/chat": self.ollama_chat,
            "/api/generate": self.ollama_generate,
            **dict.fromkeys(("/v1/embeddings", "/embeddings", "/embedding"), self._retrieval.embeddings),
            **dict.fromkeys(("/v1/rerank", "/rerank", "/v1/reranking", "/reranking"), self._retrieval.rerank),
            "/api/embed": self._retrieval.ollama_embed,
            "/api/embeddings": self._retrieval.ollama_embed_one,
            "/api/show": lambda given, ticket: Ready(self.cards.shown),
            **dict.fromkeys(("/completion", "/completions"), self.native_completion),
            "/tokenize": self.tokenize,
            "/detokenize": self.detokenize,
            "/apply-template": self.apply_template,
        }

    def _prepared_chat(self, chat: Json, ticket: Ticket) -> Prepared:
        return self._parser.chat(*validated(chat, ChatBody), ticket)

    # OpenAI.

    def chat(self, given: Json, ticket: Ticket) -> Reply:
        body, ignored = validated(given, ChatBody)
        return ChatReply(body, self._parser.chat(body, ignored, ticket))

    def completion(self, given: Json, ticket: Ticket) -> Reply:
        body, ignored = validated(given, CompletionBody)
        prepared = self._parser.completion(body, ignored, ticket)
        texts = [each if isinstance(each, str) else self._tokenizer.decode(each) for each in body.prompts]
        return CompletionReply(body, prepared, [text * body.echo for text in texts for _ in range(body.n)])

    def responses(self, given: Json, ticket: Ticket) -> Reply:
        history: list[Json] = []
        if given.get("previous_response_id") is not None:
            _, history, size = self.store.get(given["previous_response_id"])
            if ticket.bytes + size > self._parser.policy.body_bytes:
                raise ApiError("the conversation has outgrown --max-body; start a new one, or raise that", 413)
            ticket.take(size=size)
        history = history + responses.messages_of(given.get("input"), self.store.item)
        size = ticket.bytes

        def keep(response: Json) -> None:
            if response["store"]:
                self.store.put(response, history + responses.messages_of(response["output"], self.store.item), size)

        return ResponsesReply(self._prepared_chat(responses.as_chat(given, history), ticket), given, keep)

    # Anthropic.

    def messages(self, given: Json, ticket: Ticket) -> Reply:
        return MessagesReply(self._prepared_chat(anthropic.as_chat(given), ticket))

    def count_tokens(self, given: Json, ticket: Ticket) -> Reply:
        return Ready({"input_tokens": self._parser.count(validated(anthropic.as_chat(given), ChatBody)[0], ticket)})

    # Ollama. A request with nothing to answer asks it to load the model, or with `keep_alive` 0 to unload it.

    def _loaded(self, given: Json, is_chat: bool) -> Reply:
        if given.get("prompt") or given.get("messages"):
            raise ApiError("/api/chat takes messages, and /api/generate a prompt; use the other route")
        name: Any = given.get("model") or self._parser.name
        reason = "unload" if given.get("keep_alive") in (0, "0", "0s") else "load"
        return Ready(chunk_of(name, is_chat) | {"done": True, "done_reason": reason})

    def ollama_chat(self, given: Json, ticket: Ticket) -> Reply:
        if not given.get("messages"):
            return self._loaded(given, is_chat=True)
        return OllamaReply(self._prepared_chat(ollama.chat_as_chat(given), ticket), is_chat=True)

    def ollama_generate(self, given: Json, ticket: Ticket) -> Reply:
        if not given.get("prompt") and not given.get("images"):
            return self._loaded(given, is_chat=False)
        if not isinstance(given.setdefault("prompt", ""), str | None):
            raise refusal("prompt", "give a string")
        if given.get("raw"):
            body, images = ollama.generate_as_completion(given)
            return OllamaReply(self._parser.completion(*validated(body, CompletionBody), ticket, images), is_chat=False)
        return OllamaReply(self._prepared_chat(ollama.generate_as_chat(given), ticket), is_chat=False)

    # llama-server.

    def native_completion(self, given: Json, ticket: Ticket) -> Reply:
        if not isinstance(given.get("prompt"), dict):
            self._parser.check_text(given.get("prompt"))
        body, media = llama_server.as_completion(given, self._tokenizer)
        prepared = self._parser.completion(*validated(body, CompletionBody), ticket, media)
        return NativeReply(prepared, self._tokenizer, bool(given.get("return_tokens")))

    def tokenize(self, given: Json, ticket: Ticket) -> Reply:
        self._parser.check_text(given)
        special = bool(given.get("add_special")), given.get("parse_special") is not False
        tokens = llama_server.tokens_of(given.get("content"), self._tokenizer, "content", *special)
        pieces = given.get("with_pieces")
        return Ready(
            {"tokens": [llama_server.with_piece(each, self._tokenizer) for each in tokens] if pieces else tokens}
        )

    def detokenize(self, given: Json, ticket: Ticket) -> Reply:
        return Ready(
            {"content": self._tokenizer.decode(checked_tokens(given.get("tokens") or [], len(self._tokenizer)))}
        )

    def apply_template(self, given: Json, ticket: Ticket) -> Reply:
        body, ignored = validated(given, ChatBody)
        warnings = warnings_for(ignored + self._parser.overruled(body))
        return Ready({"prompt": self._parser.render(body, ticket)} | ({"warnings": warnings} if warnings else {}))
