"""Embeddings and reranking, with the prompts and the pooling of Qwen3-VL-Embedding and Qwen3-VL-Reranker.

Both are prefill-only. An item is a list of parts, as in a turn. Their text-only forerunners, Qwen3-Embedding
and Qwen3-Reranker, were trained on other prompts, and get those.
"""

import contextlib
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from qvl.engine.engine import Engine
from qvl.engine.packing import packed
from qvl.engine.request import ScoringRequest
from qvl.engine.tasks import Task, as_completed
from qvl.errors import QvlError
from qvl.inputs.conversation import Conversation, Part, Turn
from qvl.inputs.messages import read_turns
from qvl.inputs.prompt import Prompt
from qvl.options.budget import TokenBudget
from qvl.options.checks import checked_integer
from qvl.system.notices import logged_once
from qvl.text.markup import encode_markup, quote

Parts: TypeAlias = Sequence[Part]

LAST_TOKEN_POOLING = 3  # llama.cpp's number for it
OTHER_POOLINGS = {1: "the mean of all tokens", 2: "the first token"}
# The makers' limits: the tokens of a picture and of a video, and a video's frames per second.
BUDGET = TokenBudget(min_tokens=4, max_tokens=1800, video=7680, fps=1)
MIN_SAVED_TOKENS = 128  # a shared query takes a forward pass of its own, which costs more than fewer would save
EMBEDDING_INSTRUCTION = "Represent the user's input."
RERANKING_INSTRUCTION = "Given a search query, retrieve relevant candidates that answer the query."
TEXT_RERANKING_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
RERANKING_SYSTEM = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)


def _in_trained_order(item: Parts) -> Parts:
    """Return an item's videos, pictures and texts, in that order. The models know an empty item as NULL."""
    return sorted(filter(None, item), key=lambda each: 2 if isinstance(each, str) else each.kind != "video") or ["NULL"]


def budget_of(engine: Engine) -> TokenBudget:
    """Return the makers' limits, unless the user has set others."""
    return engine.info.budget.over(BUDGET)


def _opened(engine: Engine, item: Parts) -> Parts:
    return read_turns([Turn("user", _in_trained_order(item))], budget=budget_of(engine))[0].parts


def _is_text_only(engine: Engine) -> bool:
    return engine.info.facts.architecture in ("qwen2", "qwen3")


def _chat_request(engine: Engine, system: str, parts: Parts) -> ScoringRequest:
    return engine.prepare_scoring(Conversation([Turn("system", [system]), Turn("user", parts)]), last=1)


def _text_request(engine: Engine, before: str, parts: Parts, after: str) -> ScoringRequest:
    """Build the request for a text-only model. Only `before` and `after` may have control tokens."""
    if (text := Turn("user", parts).plain_text) is None:
        raise QvlError(f"{engine.info.name} reads only text; for pictures use Qwen3-VL-Embedding or Qwen3-VL-Reranker")
    tokens = encode_markup(before + quote(text, engine.tokenizer) + after, engine.tokenizer)
    return engine.prepare_scoring(Conversation(raw=True, tokens=tokens), last=1)


def _is_named(engine: Engine, word: str) -> bool:
    return any(re.search(word, title, re.IGNORECASE) for title in engine.info.titles)


def is_embedder(engine: Engine) -> bool:
    """Return whether the model was trained for embeddings. Not every converter writes that into the file."""
    return engine.runner.decoder.pooling in (LAST_TOKEN_POOLING, *OTHER_POOLINGS) or _is_named(engine, "embed")


def is_reranker(engine: Engine) -> bool:
    return engine.runner.decoder.classifier is not None or _is_named(engine, "rerank")


def _checked_instruction(instruction: Any) -> str:
    if not isinstance(instruction, str | None):
        raise QvlError(f"the instruction is a {type(instruction).__name__}; give a string")
    return (instruction or "").strip()


class Embedder:
    """Builds the request for an item's embedding, and turns its row into a vector of length 1."""

    def __init__(self, engine: Engine, instruction: str | None = None, dimensions: int | None = None) -> None:
        decoder = engine.runner.decoder
        if pooled := OTHER_POOLINGS.get(decoder.pooling):
            raise QvlError(f"{engine.info.name} embeds by {pooled}, and qvl by the last; use one of Qwen's models")
        self._engine = engine
        self._instruction = _checked_instruction(instruction)
        self.dimensions = decoder.width if dimensions is None else checked_integer("dimensions", dimensions, 1)
        if self.dimensions > decoder.width:
            raise QvlError(f"dimensions is {dimensions}, and the model's vectors have {decoder.width}; ask for no more")
        if not is_embedder(engine):
            logged_once(f"{engine.info.name} is not an embedding model, so a search with its vectors will be poor")

    def requests(self, items: Sequence[Parts]) -> Iterator[ScoringRequest]:
        return map(self.request, items)

    def request(self, item: Parts) -> ScoringRequest:
        parts = _opened(self._engine, item)
        if _is_text_only(self._engine):
            opening = [f"Instruct: {self._instruction}\nQuery:"] if self._instruction else []
            request = _text_request(self._engine, "", [*opening, *parts], "")
        else:
            system = self._instruction or EMBEDDING_INSTRUCTION
            system += "" if unicodedata.category(system[-1]).startswith("P") else "."
            request = _chat_request(self._engine, system, parts)
        prompt = request.prompt.followed_by(self._engine.tokenizer.eos_tokens)
        if len(prompt) > (context := self._engine.info.context_size):
            raise QvlError(f"an item fills the context of {context} tokens; shorten it, or raise ctx_size")
        return replace(request, prompt=prompt, first_row=len(prompt) - 1, final_states=True)

    def value(self, row: np.ndarray) -> np.ndarray:
        vector = row[: self.dimensions]
        return vector / max(float(np.linalg.norm(vector)), 1e-12)


class Reranker:
    """Builds the request that judges a document against a query, and turns its row into the probability of "yes"."""

    def __init__(self, engine: Engine, query: Parts, instruction: str | None = None) -> None:
        self._engine = engine
        self._query = _opened(engine, query)
        self._instruction = _checked_instruction(instruction)
        self._classifier = engine.runner.decoder.classifier
        self._labels = [token for word in ("yes", "no") for token in engine.tokenizer.encode(word)]
        if self._classifier is None and len(self._labels) != 2:
            raise QvlError(f'{engine.info.name} has no tokens for "yes" and "no", so it cannot rerank; use a reranker')
        if not is_reranker(engine):
            logged_once(f"{engine.info.name} is not a reranker, so its scores may be poor")

    def _prefix(self) -> Prompt:
        """Return what two documents' prompts share, less a last token, which a third's first letters might join."""
        one, other = (self.request([text]).prompt for text in ("a", "1"))
        length = min(len(one), len(other))
        return one.prefix(int(np.argmax(one.token_keys[:length] != other.token_keys[:length])) - 1)

    def requests(self, items: Sequence[Parts]) -> Iterator[ScoringRequest]:
        """With several documents, all that comes before each goes through the prefix cache, and is prefilled once."""
        prefix = self._prefix() if len(items) > 1 else None
        if prefix and (len(items) - 1) * len(prefix) < MIN_SAVED_TOKENS:
            prefix = None
        for request in map(self.request, items):
            is_shared = prefix and np.array_equal(request.prompt.token_keys[: len(prefix)], prefix.token_keys)
            yield replace(request, cached_prefix=prefix if is_shared else None)

    def request(self, item: Parts) -> ScoringRequest:
        def joined(opening: str, middle: str) -> Parts:
            return [opening, *self._query, middle, *_opened(self._engine, item)]

        if _is_text_only(self._engine):
            parts = joined(
                f"<Instruct>: {self._instruction or TEXT_RERANKING_INSTRUCTION}\n<Query>: ", "\n<Document>: "
            )
            before = f"<|im_start|>system\n{RERANKING_SYSTEM}<|im_end|>\n<|im_start|>user\n"
            after = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
            request = _text_request(self._engine, before, parts, after)
        else:
            parts = joined(f"<Instruct>: {self._instruction or RERANKING_INSTRUCTION}<Query>:", "\n<Document>:")
            request = _chat_request(self._engine, RERANKING_SYSTEM, parts)
        return replace(request, final_states=self._classifier is not None)

    def value(self, row: np.ndarray) -> float:
        yes, no = row[self._labels] if self._classifier is None else self._classifier @ row
        return float(np.exp(-np.logaddexp(0, float(no - yes))))  # the sigmoid of yes - no, without overflow


class Retrieved(NamedTuple):
    """The outcome of embedding or reranking a list."""

    values: list[Any]  # a vector or a score for each item
    tokens: int  # in all their prompts
    warnings: list[str]


def retrieve(
    engine: Engine, model: Embedder | Reranker, items: Sequence[Parts], check: Callable[[], object] = bool
) -> Retrieved:
    """Embed or rerank items. Each request is built shortly before its turn, so memory does not grow with their number.

    `check` is called often, and may raise an exception to cancel the work.
    """

    def scoring(request: ScoringRequest) -> Task[Retrieved]:
        [rows] = yield [request]
        tokens = len(request.prompt) + (len(rows) - 1) * request.prefix_length
        return Retrieved([*map(model.value, rows)], tokens, request.prompt.all_warnings())

    done = {}
    tasks = enumerate(map(scoring, packed(model.requests(items), engine.info.sequence_bytes)))
    with contextlib.closing(as_completed(engine, tasks, check=check)) as outcomes:
        for number, outcome in outcomes:
            if isinstance(outcome, QvlError):
                raise outcome
            done[number] = outcome
    packs = [done[number] for number in sorted(done)]
    warnings = [*dict.fromkeys(text for pack in packs for text in pack.warnings)]
    return Retrieved([each for pack in packs for each in pack.values], sum(pack.tokens for pack in packs), warnings)
