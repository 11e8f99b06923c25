"""`qvl.Model`: the library's view of an `Engine`."""

import contextlib
import functools
import gc
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack, cast

import numpy as np

from qvl.api.chat import Chat
from qvl.api.documents import read_documents
from qvl.api.keywords import CALL_KEYWORDS, Keywords
from qvl.api.stream import AsyncStream, Stream
from qvl.engine.chunks import CHUNK_TOKENS, Chunks
from qvl.engine.engine import Engine
from qvl.engine.scheduler import CLOSED
from qvl.engine.tasks import Task, as_completed
from qvl.errors import QvlError
from qvl.inputs.items import Item, parts_of
from qvl.inputs.lists import Media, as_list, checked_list, is_several
from qvl.inputs.messages import PromptSource
from qvl.inputs.tokens import Tokens, checked_tokens
from qvl.media.pages import Pages
from qvl.options.checks import checked_integer
from qvl.options.loading import PathName
from qvl.options.schemas import Parsed, Schema
from qvl.options.settings import Options, Settings
from qvl.outputs.result import Result
from qvl.retrieval import Embedder, Reranker, retrieve
from qvl.system.machine import return_freed_memory

if TYPE_CHECKING:
    from qvl.ocr.pages import Document

log = logging.getLogger("qvl")


class Model:
    """A loaded model, as `qvl.load` returns it. Calls from several threads are batched together."""

    def __init__(self, engine: Engine) -> None:
        self._open: Engine | None = engine

    @property
    def _engine(self) -> Engine:
        if not self._open:
            raise QvlError(CLOSED)
        return self._open

    def close(self) -> None:
        """Release the model's memory, mapped files and threads. Answers that are under way fail with `QvlError`."""
        engine, self._open = self._open, None
        if engine:
            engine.close()
            del engine  # it holds the tokenizer
            gc.collect()  # a file stays mapped until the last array over it is freed, and some are in cycles
            return_freed_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def generate(
        self,
        prompt: PromptSource | Tokens = "",
        images: Media = None,
        *,
        raw: bool = False,
        parse_special: bool = False,
        pages: Pages = None,
        **options: Unpack[Keywords[Parsed]],
    ) -> Result[Parsed]:
        """Generate an answer to a prompt, and return it whole.

        Args:
            prompt: A string (one user turn), a list of OpenAI-style messages, or token ids. A final assistant message
                is continued.
            images: A picture or any iterable of them: paths, bytes, open files, data URLs, PIL images or NumPy arrays.
                They may also be documents, video and sound. They go where the text has `<__media__>`, or else in
                front of the last user message.
            raw: Apply no chat template.
            parse_special: Let text such as "<|im_start|>" in the prompt become control tokens.
            pages: The pages to read of each PDF or TIFF, counted from 1, such as 2, [1, 3] or "1-3,7".
            **options: The generation settings below. None means the default, and the model's file may have other
                sampling defaults than those given here.

        Keyword Args:
            max_tokens: The most tokens in the answer. By default there is no limit.
            temperature: 0 is greedy. The default is 0.2.
            top_k: The default is 40, and 0 is off.
            top_p: The default is 0.95, and 1 is off.
            min_p: The default is 0.05, and 0 is off.
            repeat_penalty: The default is 1, which is off. The penalties count only the answer's tokens.
            repeat_last_n: How many tokens the penalties look back on. The default is 64, and -1 is all.
            presence_penalty: The default is 0, which is off.
            frequency_penalty: The default is 0, which is off.
            logit_bias: A mapping from token ids to biases. `-math.inf` bans a token.
            seed: The seed for sampling. By default each call has a new one.
            stop: A string or a list of them. The answer ends before the first that appears.
            min_tokens: The answer cannot end before it has this many tokens.
            allowed_token_ids: The only tokens that the answer may have. List an end token, or it runs to `max_tokens`.
            bad_words: Texts that the answer must not contain, even inside a longer word.
            ignore_eos: Never sample a token that ends the answer.
            show_special: Put control tokens in the text.
            logprobs: Give each token's log-probability in `Result.logprobs`.
            top_logprobs: Also give this many of the likeliest tokens at each position.
            json_schema: A JSON schema or a Pydantic class that the answer must follow. See `Result.parsed`.
            show_schema: Whether the schema is also added to the prompt, which it is by default.
            as_printed: Ask for the schema's numbers and dates as the page prints them. qvl converts them.
            locale: How to read what the document leaves ambiguous, such as 03/04/2025: "en_US", "de_DE" and so on.
            regex: A regular expression that the whole answer must match.
            choices: A list of strings, one of which must be the answer.
            grammar: A grammar in GBNF, or in llguidance's Lark, that the whole answer must follow.
            thinking: Whether a thinking model reasons first. By default the chat template decides.
            thinking_budget: The most tokens of reasoning. By default there is no limit.
            chat_template_kwargs: Variables for the chat template.
            loop_guard: Stop an answer that repeats itself. It is on by default, unless `ignore_eos` is set.
            prediction: Text that the answer will be much like. It only makes the answer come sooner.
            draft_tokens: A fixed number of draft tokens in each step. 0 switches speculative decoding off.
            tools: Functions with type annotations, or their schemas, that the model may call. See `Result.tool_calls`.
            tool_choice: "auto" (the default), "none", "required" or the name of the tool that must be called.
            image_max_tokens: Larger pictures are shrunk to this many tokens. The default is that of `load`.
            image_min_tokens: Smaller pictures are enlarged to this many tokens.
            timeout: The seconds after which the work stops, with a `QvlError` that is also a `TimeoutError`.

        Returns:
            A `Result` with the text, the tokens, the finish reason, the usage and the timings.

        Raises:
            QvlError: The input is wrong, or the prompt does not fit in the context or in memory.
        """
        request = self._engine.prepare_one(prompt, images, raw, parse_special, pages, **options)
        return self._engine.submit(request).result()

    def stream(
        self,
        prompt: PromptSource | Tokens = "",
        images: Media = None,
        *,
        raw: bool = False,
        parse_special: bool = False,
        pages: Pages = None,
        **options: Unpack[Keywords[Parsed]],
    ) -> Stream[Parsed]:
        """Generate an answer, and return its text piece by piece.

        Args:
            prompt: The prompt, in any form that `generate` takes.
            images: Its media, as for `generate`.
            raw: Apply no chat template.
            parse_special: Let text such as "<|im_start|>" in the prompt become control tokens.
            pages: The pages to read of each document, as for `generate`.
            **options: The generation settings of `generate`.

        Returns:
            A `Stream` of strings. At its end, its `result` is what `generate` would return.

        Raises:
            QvlError: The input is wrong. This is raised at once, before the stream is read.
        """
        return Stream(self._engine, self._engine.prepare_one(prompt, images, raw, parse_special, pages, **options))

    async def agenerate(
        self,
        prompt: PromptSource | Tokens = "",
        images: Media = None,
        *,
        raw: bool = False,
        parse_special: bool = False,
        pages: Pages = None,
        **options: Unpack[Keywords[Parsed]],
    ) -> Result[Parsed]:
        """Generate an answer as `generate` does, without blocking the event loop. Cancelling the task stops the work.

        Args:
            prompt: The prompt, in any form that `generate` takes.
            images: Its media, as for `generate`.
            raw: Apply no chat template.
            parse_special: Let text such as "<|im_start|>" in the prompt become control tokens.
            pages: The pages to read of each document, as for `generate`.
            **options: The keywords of `generate`.
        """
        prepare = functools.partial(self._engine.prepare_one, prompt, images, raw, parse_special, pages, **options)
        answer: AsyncStream[Parsed] = AsyncStream(self._engine, prepare, streams=False)
        async for _ in answer:
            pass
        assert answer.result
        return answer.result

    def astream(
        self,
        prompt: PromptSource | Tokens = "",
        images: Media = None,
        *,
        raw: bool = False,
        parse_special: bool = False,
        pages: Pages = None,
        **options: Unpack[Keywords[Parsed]],
    ) -> AsyncStream[Parsed]:
        """Generate an answer as `stream` does, for `async for`.

        Args:
            prompt: The prompt, in any form that `generate` takes.
            images: Its media, as for `generate`.
            raw: Apply no chat template.
            parse_special: Let text such as "<|im_start|>" in the prompt become control tokens.
            pages: The pages to read of each document, as for `generate`.
            **options: The keywords of `generate`.
        """
        prepare = functools.partial(self._engine.prepare_one, prompt, images, raw, parse_special, pages, **options)
        return AsyncStream(self._engine, prepare)

    def chat(self, system: str | None = None, **options: Unpack[Keywords[Any]]) -> Chat:
        """Begin a conversation that keeps its history and its pictures.

        Args:
            system: The system prompt.
            **options: The keywords of `generate`, for every turn.
        """
        self._check_settings(options)
        return Chat(lambda: self._engine, system, options)

    def _check_settings(self, keywords: Mapping[str, Any]) -> None:
        """Refuse wrong settings that many answers share, once and before any work."""
        settings = {name: value for name, value in keywords.items() if name not in CALL_KEYWORDS}
        self._engine.check_constraint(self._engine.defaults.updated(settings))

    def generate_batch(
        self,
        prompts: Iterable[PromptSource | Tokens | Mapping[str, Any]],
        images: Iterable[Media] | None = None,
        *,
        raw: bool = False,
        parse_special: bool = False,
        pages: Pages = None,
        **options: Unpack[Keywords[Parsed]],
    ) -> list[Result[Parsed] | QvlError]:
        """Generate an answer to each of several prompts, with continuous batching.

        Args:
            prompts: Any iterable of prompts. An item may also be a mapping of `generate`'s arguments, which then
                override the shared ones.
            images: A list with the media of each prompt, or None in its place.
            raw: Apply no chat template.
            parse_special: Let text such as "<|im_start|>" in the prompt become control tokens.
            pages: The pages to read of each document, as for `generate`.
            **options: The generation settings of `generate`, for every prompt.

        Returns:
            A `Result` for each prompt, in order. A prompt that fails has its `QvlError` in that place.

        Raises:
            QvlError: An argument that all the prompts share is wrong.
        """
        prompts = checked_list("prompts", prompts, "prompts, or call generate")
        if any(isinstance(each, Mapping) and "role" in each for each in prompts):
            raise QvlError("prompts must be a list of prompts, and a conversation a list within it; or call generate")
        if images is not None and (not is_several(images) or len(images := [*images]) != len(prompts)):
            raise QvlError(f"images must be a list of {len(prompts)}: for each prompt a picture, a list, or None")
        self._check_settings(options)
        shared: dict[str, Any] = {"raw": raw, "parse_special": parse_special, "pages": pages, **options}
        arguments: list[dict[str, Any]] = [
            shared | {"images": pictures} | (dict(each) if isinstance(each, Mapping) else {"prompt": each})
            for each, pictures in zip(prompts, images or [None] * len(prompts), strict=True)
        ]

        def answer(keywords: dict[str, Any]) -> Task[Result]:
            [result] = yield [self._engine.prepare_one(**keywords)]
            return result

        outcomes = {}
        with contextlib.closing(as_completed(self._engine, enumerate(map(answer, arguments)))) as answered:
            for number, outcome in answered:
                outcomes[number] = outcome
                if isinstance(outcome, QvlError):
                    log.warning("prompt %d of %d failed: %s", number + 1, len(arguments), outcome)
        return [outcomes[number] for number in range(len(arguments))]

    def ocr(
        self,
        inputs: Media,
        output: PathName | None = None,
        *,
        formats: str | Sequence[str] = "md",
        prompt: str | None = None,
        pages: Pages = None,
        reader: str | None = None,
        rotate: Literal["auto", 0, 90, 180, 270] = "auto",
        text_layer: Literal["auto", "off"] = "auto",
        retry_failed: bool = False,
        **options: Unpack[Options],
    ) -> "list[Document]":
        """Read scans and PDFs as `qvl ocr` does, and return a document for each. It needs the `ocr` extra.

        Args:
            inputs: A folder, a file, a glob pattern or a manifest, or any iterable of them. Without `output`, bytes,
                PIL images and arrays will do too.
            output: The folder to write the documents and their figures in. A later call with it resumes.
            formats: What to write there: any of "md", "txt", "json", "docling", "csv" and "pdf", as a list or with
                commas.
            prompt: Replaces the preset's prompt.
            pages: The pages to read of each document, as for `generate`.
            reader: The preset: "lightonocr", "ovisocr", "xiaomi", "mineru", "olmocr", "docling", "qwen3", "qwen2.5" or
                "markdown". By default it is chosen from the model's file.
            rotate: The degrees clockwise by which to turn every page. By default each is turned upright.
            text_layer: With "off", a PDF's own text does not correct the model's words.
            retry_failed: Read again the pages that failed or were incomplete in an earlier call.
            **options: The sampling settings of `generate`, which override the preset's.

        Returns:
            A `Document` for each input, in order, with its `markdown`, `blocks`, `tables` and `pages`. A page that
            cannot be read raises nothing: it has a `status`, and the document is not `complete`.

        Raises:
            QvlError: An argument is wrong, there is nothing to read, or `output` holds other files or another run.
        """
        choices = {"reader": reader, "rotate": rotate, "text_layer": text_layer, "retry_failed": retry_failed}
        return read_documents(self._engine, as_list(inputs), output, formats, prompt, pages, dict(options), **choices)

    def embed(
        self, items: Item | Iterable[Item], *, instruction: str | None = None, dimensions: int | None = None
    ) -> np.ndarray:
        """Return vectors of length 1 for texts and pictures. The dot product of two says how alike they are.

        Args:
            items: An item, or a list of them. A string is text. A `Path`, bytes, a `data:` URL, a PIL image or an array
                is a picture. A mapping joins any of "text", "image" and "video", and may choose a document's "pages".
            instruction: What the vectors are for, such as "Find the page that answers the question".
            dimensions: Keep only this many of each vector's values.

        Returns:
            A float32 array of the shape [items, dimensions], or [dimensions] for one item that is not in a list.
        """
        embedder = Embedder(self._engine, instruction, dimensions)
        is_list = is_several(items)
        parts = [*map(parts_of, as_list(items) if is_list else [cast(Item, items)])]
        vectors = retrieve(self._engine, embedder, parts).values
        stacked = np.array(vectors, np.float32).reshape(len(parts), embedder.dimensions)
        return stacked if is_list else stacked[0]

    def rerank(self, query: Item, documents: Iterable[Item], *, instruction: str | None = None) -> list[float]:
        """Return a score from 0 to 1 for how well each document answers a query, in the documents' order.

        Args:
            query: An item, in any form that `embed` takes.
            documents: A list of such items.
            instruction: What makes a document relevant.
        """
        documents = checked_list("documents", documents, "texts or pictures")
        reranker = Reranker(self._engine, parts_of(query), instruction)
        return retrieve(self._engine, reranker, [*map(parts_of, documents)]).values

    def logits(
        self,
        prompt: PromptSource | Tokens = "",
        images: Media = None,
        *,
        raw: bool = False,
        parse_special: bool = False,
        pages: Pages = None,
        last: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> np.ndarray:
        """Return the logits after each token of a prompt. The prefix cache is not used.

        Args:
            prompt: The prompt, in any form that `generate` takes.
            images: Its media, as for `generate`.
            raw: Apply no chat template.
            parse_special: Let text such as "<|im_start|>" in the prompt become control tokens.
            pages: The pages to read of each document, as for `generate`.
            last: Return only this many rows, for the prompt's last tokens.
            chat_template_kwargs: Variables for the chat template.

        Returns:
            A float32 array of the shape [prompt tokens, vocabulary]. Row i scores the token that follows token i.
        """
        last = None if last is None else checked_integer("last", last, 1)
        settings = Settings().updated({"chat_template_kwargs": chat_template_kwargs})
        conversation = self._engine.conversation(prompt, images, raw, parse_special, pages)
        return self._engine.logits(self._engine.prepare_scoring(conversation, settings, last))

    def score(
        self,
        prompt: PromptSource | Tokens,
        continuations: Iterable[str | Tokens],
        images: Media = None,
        *,
        raw: bool = False,
        parse_special: bool = False,
        pages: Pages = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[float]:
        """Return how likely each of several texts is as the answer to a prompt. The prompt is prefilled once.

        Args:
            prompt: The prompt, in any form that `generate` takes.
            continuations: A list of strings, or of lists of token ids.
            images: Its media, as for `generate`.
            raw: Apply no chat template.
            parse_special: Let text such as "<|im_start|>" in the prompt become control tokens.
            pages: The pages to read of each document, as for `generate`.
            chat_template_kwargs: Variables for the chat template.

        Returns:
            The natural logarithm of each continuation's probability.
        """
        continuations = checked_list("continuations", continuations, "strings")
        settings = Settings().updated({"chat_template_kwargs": chat_template_kwargs})
        conversation = self._engine.conversation(prompt, images, raw, parse_special, pages)
        prepared = self._engine.prepare_continuations(conversation, settings, continuations)
        return [self._engine.log_probability(request, tokens) for tokens, request in prepared]

    def perplexity(self, text: str, *, chunk_size: int | None = None, chunks: int | None = None) -> float:
        """Return the model's perplexity on a text, as `qvl perplexity` computes it.

        The text is cut into chunks, and the second half of each is scored. If it is shorter than one chunk, every token
        after the first is scored.

        Args:
            text: Plain text. No chat template is applied.
            chunk_size: The tokens in a chunk. The default is 512, or the context size if that is less.
            chunks: Score only this many chunks.
        """
        engine = self._engine
        context = engine.info.context_size
        size = checked_integer("chunk_size", min(CHUNK_TOKENS, context) if chunk_size is None else chunk_size, 3)
        if size > context:
            raise QvlError(f"chunk_size is {size}, and the context only {context}; lower it, or raise ctx_size")
        tokens = np.array(engine.tokenizer.bos_tokens + self.tokenize(text))
        if len(tokens) < 2:
            raise QvlError("the text has no token that follows another; give a longer one")
        maximum = None if chunks is None else checked_integer("chunks", chunks, 1) * size
        cut = Chunks(tokens[:maximum], size) if len(tokens) >= size else Chunks(tokens, len(tokens), len(tokens) - 1)
        total = sum(engine.log_probability(cut.request(chunk, engine.tokenizer), chunk[-cut.scored :]) for chunk in cut)
        return float(np.exp(-total / (len(cut) * cut.scored)))

    def render(
        self,
        prompt: PromptSource = "",
        images: Media = None,
        *,
        raw: bool = False,
        parse_special: bool = False,
        pages: Pages = None,
        json_schema: Schema | None = None,
        thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the prompt's text after the chat template, with one placeholder for each picture.

        Args:
            prompt: The prompt, as a string or a list of messages.
            images: Its media, as for `generate`.
            raw: Apply no chat template.
            parse_special: Let text such as "<|im_start|>" in the prompt become control tokens.
            pages: The pages to read of each document, as for `generate`.
            json_schema: A schema, which is shown in the prompt as `generate` would show it.
            thinking: Whether a thinking model is asked to reason first.
            chat_template_kwargs: Variables for the chat template.
        """
        options = {"json_schema": json_schema, "thinking": thinking, "chat_template_kwargs": chat_template_kwargs}
        conversation = self._engine.conversation(prompt, images, raw, parse_special, pages)
        return self._engine.render(conversation, Settings().updated(options))

    def tokenize(self, text: str) -> list[int]:
        """Return the token ids of plain text.

        Args:
            text: Any string. No chat template is applied, and nothing in it becomes a control token.
        """
        if not isinstance(text, str):
            raise QvlError(f"cannot tokenize a {type(text).__name__}; give a string")
        return self._engine.tokenizer.encode(text)

    def detokenize(self, tokens: Tokens) -> str:
        """Return the text of token ids. This is the inverse of `tokenize`.

        Args:
            tokens: A list or an array of token ids. Control tokens are spelt out, as in "<|im_end|>".
        """
        return self._engine.tokenizer.decode(checked_tokens(tokens, len(self._engine.tokenizer)))
