"""The POST routes of every dialect. Each turns a body into a `Reply`, on a worker thread."""

from collections.abc import Callable, Sequence
from typing import Any

from qvl.inputs.conversation import Conversation, Turn
from qvl.inputs.messages import with_slots
from qvl.inputs.tokens import checked_tokens
from qvl.media.sources import Attachment
from qvl.retrieval import is_embedder
from qvl.server.dialects.anthropic import requests as anthropic
from qvl.server.dialects.anthropic.replies import MessagesReply
from qvl.server.dialects.fields import Body, Json, refusal
from qvl.server.dialects.llama_server import requests as llama_server
from qvl.server.dialects.llama_server.replies import NativeReply
from qvl.server.dialects.ollama import requests as ollama
from qvl.server.dialects.ollama.cards import Cards
from qvl.server.dialects.ollama.replies import OllamaReply, chunk_of
from qvl.server.dialects.openai import requests as openai
from qvl.server.dialects.openai.replies import ChatReply, CompletionReply
from qvl.server.dialects.reply import Ready, Reply
from qvl.server.dialects.responses import requests as responses
from qvl.server.dialects.responses.replies import ResponsesReply, repeated_keys
from qvl.server.dialects.responses.store import History, ResponseStore
from qvl.server.dialects.retrieval import Retrieval
from qvl.server.errors import ApiError
from qvl.server.policy import STORED_BODIES
from qvl.server.preparing import Preparer
from qvl.server.queue import Ticket

_THINKS_ONLY_IF_ASKED = {"thinking": False}  # as in Anthropic's API


def _raw(prompt: str | Sequence[int], media: Sequence[Attachment] = ()) -> Conversation:
    """Return the conversation of a raw prompt. `media` go at its markers, or before it."""
    if not isinstance(prompt, str):
        return Conversation(raw=True, tokens=prompt)
    [turn] = with_slots([Turn("user", [prompt])], len(media))
    unplaced = iter(media)
    return Conversation([turn.with_attachments(lambda _: next(unplaced))], raw=True)


class Routes:
    """Each route has its dialect read the conversation, and `preparer` the rest."""

    def __init__(self, preparer: Preparer) -> None:
        self._preparer = preparer
        self._engine = preparer.engine
        self._tokenizer = preparer.engine.tokenizer
        self.store = ResponseStore(STORED_BODIES * preparer.policy.body_bytes)
        self._retrieval = Retrieval(preparer)
        self.cards = Cards(preparer.engine.info, preparer.name, is_embedder(preparer.engine))

    def by_path(self) -> dict[str, Callable[[Body, Ticket], Reply]]:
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
            "/api/show": lambda body, ticket: Ready(self.cards.shown),
            **dict.fromkeys(("/completion", "/completions"), self.native_completion),
            "/tokenize": self.tokenize,
            "/detokenize": self.detokenize,
            "/apply-template": self.apply_template,
        }

    # OpenAI.

    def chat(self, body: Body, ticket: Ticket) -> Reply:
        return ChatReply(self._preparer.prepared(body, ticket, [openai.read_chat(body)], takes_n=True))

    def completion(self, body: Body, ticket: Ticket) -> Reply:
        prompts = openai.read_prompts(body)
        if (echoes := body.take("echo", bool, False)) and "logprobs" in body:
            raise refusal("echo", "this server gives no log-probabilities of a prompt; leave it out")
        prepared = self._preparer.prepared(body, ticket, [*map(_raw, prompts)], takes_n=True)
        texts = [each if isinstance(each, str) else self._tokenizer.decode(each) for each in prompts]
        return CompletionReply(prepared, [text * echoes for text in texts for _ in range(prepared.n)])

    def responses(self, body: Body, ticket: Ticket) -> Reply:
        """The `instructions` of earlier responses do not carry over."""
        repeated = repeated_keys(body.unread)
        earlier = History([], 0, 0)
        if "previous_response_id" in body:
            earlier = self.store.get(body.take("previous_response_id")).history
            if ticket.bytes + earlier.bytes > self._preparer.policy.body_bytes:
                raise ApiError("the conversation has outgrown --max-body; start a new one, or raise that", 413)
            ticket.take(size=earlier.bytes)
            body.characters = earlier.characters
        if not (turns := earlier.turns + responses.read_turns(body, self.store.items)):
            raise refusal("input", "give a string, or a list of at least one item")
        history = History(turns, ticket.bytes, body.characters)
        system = [Turn("system", [text])] if (text := body.text("instructions", "")) else []
        opening = [Turn("assistant")] if turns[-1].role == "assistant" else []
        tools, namespaced = responses.read_tools(body)
        fixed = {"logprobs": True} if "message.output_text.logprobs" in body.take("include", list, []) else {}
        body.object("reasoning").skip("summary")  # the whole reasoning is sent
        prepared = self._preparer.prepared(body, ticket, [Conversation([*system, *turns, *opening], tools)], fixed)

        def keep(response: Json, answer: Turn) -> None:
            if response["store"]:
                self.store.put(response, history, answer)

        return ResponsesReply(prepared, repeated, namespaced, keep)

    # Anthropic.

    def messages(self, body: Body, ticket: Ticket) -> Reply:
        conversation = anthropic.read_conversation(body)
        return MessagesReply(self._preparer.prepared(body, ticket, [conversation], _THINKS_ONLY_IF_ASKED))

    def count_tokens(self, body: Body, ticket: Ticket) -> Reply:
        asked = self._preparer.question(body, ticket, [anthropic.read_conversation(body)], _THINKS_ONLY_IF_ASKED)
        return Ready({"input_tokens": self._engine.count_tokens(asked.conversations[0], asked.settings)})

    # Ollama. A request with nothing to answer asks it to load the model, or with `keep_alive` 0 to unload it.

    def _ollama(self, body: Body, ticket: Ticket, is_chat: bool) -> Reply:
        given = {key for key in ("messages", "prompt", "images") if body.unread.get(key)}
        if not given:
            reason = "unload" if body.take("keep_alive") in (0, "0", "0s") else "load"
            return Ready(chunk_of(self._preparer.model_name(body), is_chat) | {"done": True, "done_reason": reason})
        if is_chat != ("messages" in given):
            raise ApiError("/api/chat takes messages, and /api/generate a prompt; use the other route")
        ollama.lift_options(body)
        body.unread.setdefault("stream", True)
        conversation = openai.read_chat(body) if is_chat else ollama.read_generate(body)
        return OllamaReply(self._preparer.prepared(body, ticket, [conversation]), is_chat)

    def ollama_chat(self, body: Body, ticket: Ticket) -> Reply:
        return self._ollama(body, ticket, is_chat=True)

    def ollama_generate(self, body: Body, ticket: Ticket) -> Reply:
        return self._ollama(body, ticket, is_chat=False)

    # llama-server.

    def native_completion(self, body: Body, ticket: Ticket) -> Reply:
        prompts, media = llama_server.read_prompts(body, self._tokenizer)
        returns_tokens = body.take("return_tokens", bool, False)
        prepared = self._preparer.prepared(body, ticket, [_raw(each, media) for each in prompts], takes_n=True)
        return NativeReply(prepared, self._tokenizer, returns_tokens)

    def tokenize(self, body: Body, ticket: Ticket) -> Reply:
        special = body.take("add_special", bool, False), body.take("parse_special", bool, True)
        tokens: list[Any] = llama_server.tokens_of(
            body.take("content", default=[]), self._tokenizer, "content", *special
        )
        if body.take("with_pieces", bool):
            tokens = [llama_server.with_piece(each, self._tokenizer) for each in tokens]
        return Ready({"tokens": tokens})

    def detokenize(self, body: Body, ticket: Ticket) -> Reply:
        tokens = checked_tokens(body.take("tokens", default=[], is_text=False), len(self._tokenizer))
        return Ready({"content": self._tokenizer.decode(tokens)})

    def apply_template(self, body: Body, ticket: Ticket) -> Reply:
        body.skip("n")
        [conversation], settings, _, reply = self._preparer.question(body, ticket, [openai.read_chat(body)])
        return Ready({"prompt": self._engine.render(conversation, settings)}, reply.warnings)
