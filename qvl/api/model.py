"""A loaded model, as the library's users see it."""

import contextlib
import functools
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, Unpack

import numpy as np

from qvl.api.stream import Stream, as_answered
from qvl.engine.chunks import CHUNK_TOKENS, Chunks
from qvl.engine.request import Request
from qvl.engine.runner import ModelRunner
from qvl.engine.scheduler import Scheduler
from qvl.errors import QvlError
from qvl.inputs.builder import PromptBuilder, PromptOptions
from qvl.inputs.messages import Given, PromptSource, open_message
from qvl.inputs.tokens import Tokens, checked_tokens
from qvl.media.pages import Pages
from qvl.options.checks import checked_integer
from qvl.options.schemas import Schema
from qvl.options.settings import Options, Settings
from qvl.outputs.constraints import Grammars, answer_rule
from qvl.outputs.generation import Generation
from qvl.outputs.logprobs import log_probability
from qvl.outputs.result import Result
from qvl.text.markup import unquote

log = logging.getLogger("qvl")

Images: TypeAlias = Sequence[Given] | Given | None


def _listed(images: Images) -> Sequence[Given]:
    return [] if images is None else images if type(images) in (list, tuple) else [images]  # type: ignore[return-value, list-item]


def _form(raw: bool, parse_special: bool, pages: Pages, **options: Any) -> PromptOptions:
    """For a call that takes some of the settings that shape a prompt, and generates nothing."""
    return PromptOptions(raw, parse_special, pages=pages).updated_from(Settings().updated(options))


class Files(NamedTuple):
    """What a model was loaded from."""

    model: Sequence[Path]
    projector: Sequence[Path]
    adapters: Sequence[tuple[Path, float]]


class Model:
    """Made by `qvl.load`. It may be called from several threads.

    A prompt is a string (one user turn), a list of OpenAI-style messages, or token ids. `images` go where the text has
    `<__media__>`, or else in front of the last user message. They may also be documents, whose `pages` can be
    chosen, video and sound. `raw` leaves out the chat template, and `parse_special` lets control-token text in the
    prompt become control tokens.
    """

    def __init__(
        self,
        runner: ModelRunner,
        prompts: PromptBuilder,
        defaults: Settings,
        scheduler: Scheduler,
        files: Files,
        advised: Sequence[str] = (),
    ) -> None:
        self._files = files
        self._advised = advised  # the names of the defaults that follow the makers' advice
        self._runner = runner
        self._prompts = prompts
        self._defaults = defaults
        self._scheduler = scheduler
        self._grammars = Grammars(prompts.tokenizer)

    def _request(
        self,
        prompt: PromptSource | Tokens = "",
        images: Images = None,
        raw: bool = False,
        parse_special: bool = False,
        pages: Pages = None,
        **options: Any,
    ) -> Request:
        """Whatever can be wrong with it is found here, before any picture is encoded."""
        settings = self._defaults.updated(options)
        return self._requests(
            prompt, _listed(images), PromptOptions(raw, parse_special, pages=pages), [settings], answer_rule(settings)
        )[0]

    def _requests(
        self,
        source: PromptSource | Tokens,
        images: Sequence[Given],
        form: PromptOptions,
        each_settings: Sequence[Settings],
        rules: str | None,
    ) -> list[Request]:
        """Several answers to one prompt."""
        prompts = self._prompts
        shared = each_settings[0]
        form = form.updated_from(shared)
        prompt = prompts.build(source, images, form, room=1)
        if shared.json_schema is not None and (open_message(source) or {}).get("content"):
            raise QvlError("a schema is for a whole answer, and this one is already begun; leave out one or the other")
        constraint = self._grammars.compile(rules, prompts.answer_opening(source, form)) if rules else None

        def answer(settings: Settings) -> Generation:
            thinking = prompts.thinking(source, form, prompt, settings, bool(rules))
            room = prompts.context_size - len(prompt)
            return Generation(prompts.tokenizer, settings, constraint and constraint.copy(), thinking, room)

        hints = [] if shared.draft_tokens == 0 else prompts.hints(prompt, shared.prediction)
        return [Request(prompt, answer(settings), hints) for settings in each_settings]

    def generate(
        self,
        prompt: PromptSource | Tokens = "",
        images: Images = None,
        *,
        raw: bool = False,
        parse_special: bool = False,
        pages: Pages = None,
        **options: Unpack[Options],
    ) -> Result:
        """The whole answer."""
        stream = Stream(self._scheduler, self._request(prompt, images, raw, parse_special, pages, **options))
        for _ in stream:
            pass
        assert stream.result is not None
        return stream.result

    def stream(
        self,
        prompt: PromptSource | Tokens = "",
        images: Images = None,
        *,
        raw: bool = False,
        parse_special: bool = False,
        pages: Pages = None,
        **options: Unpack[Options],
    ) -> Stream:
        """The answer in pieces of text. At its end the stream's `result` is what `generate` returns."""
        request = self._request(prompt, images, raw, parse_special, pages, **options)
        request.streams = True
        return Stream(self._scheduler, request)

    def generate_batch(
        self,
        prompts: Sequence[PromptSource | Tokens | Mapping[str, Any]],
        images: Sequence[Images] | None = None,
        *,
        raw: bool = False,
        parse_special: bool = False,
        pages: Pages = None,
        **options: Unpack[Options],
    ) -> list[Result | QvlError]:
        """An answer for each prompt, in order, decoded together. One that fails has its error in its place.

        `images` has an entry for each prompt. In place of a prompt may stand a mapping of `generate`'s arguments.
        """
        if not isinstance(prompts, list | tuple) or any(isinstance(p, Mapping) and "role" in p for p in prompts):
            raise QvlError("prompts must be a list of prompts, and a conversation a list within it; or call generate")
        if images is not None and (not isinstance(images, list | tuple) or len(images) != len(prompts)):
            raise QvlError(f"images must be a list of {len(prompts)}: for each prompt a picture, a list, or None")
        if rule := answer_rule(self._defaults.updated(options)):  # what all share is refused once
            self._grammars.compile(rule)
        shared: dict[str, Any] = {"raw": raw, "parse_special": parse_special, "pages": pages, **options}
        arguments: list[dict[str, Any]] = [
            shared | {"images": pictures} | (dict(each) if isinstance(each, Mapping) else {"prompt": each})
            for each, pictures in zip(prompts, images or [None] * len(prompts), strict=True)
        ]
        outcomes = {}
        makers = (functools.partial(self._request, **each) for each in arguments)
        with contextlib.closing(as_answered(self._scheduler, enumerate(makers))) as answered:
            for number, outcome in answered:
                outcomes[number] = outcome
                if isinstance(outcome, QvlError):
                    log.warning("prompt %d of %d failed: %s", number + 1, len(arguments), outcome)
        return [outcomes[number] for number in range(len(arguments))]

    def logits(
        self,
        prompt: PromptSource | Tokens = "",
        images: Images = None,
        *,
        raw: bool = False,
        parse_special: bool = False,
        pages: Pages = None,
        last: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> np.ndarray:
        """float32 [prompt tokens, vocabulary]: row i scores the token after token i. `last` keeps only so many rows."""
        maximum = math.inf if last is None else checked_integer("last", last, 1)
        form = _form(raw, parse_special, pages, chat_template_kwargs=chat_template_kwargs)
        built = self._prompts.build(prompt, _listed(images), form, room=0)
        return self._runner.last_logits(built, int(min(len(built), maximum)))

    def score(
        self,
        prompt: PromptSource | Tokens,
        continuations: Sequence[str | Tokens],
        images: Images = None,
        *,
        raw: bool = False,
        parse_special: bool = False,
        pages: Pages = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[float]:
        """For each continuation, the natural logarithm of its probability after the prompt, which is read once."""
        if not isinstance(continuations, list | tuple):
            raise QvlError(f"continuations is a {type(continuations).__name__}; give a list of strings")
        form = _form(raw, parse_special, pages, chat_template_kwargs=chat_template_kwargs)
        built, tokens = self._prompts.build_with(prompt, _listed(images), form, continuations)
        return [log_probability(self._runner.continuation_rows(built, each), each) for each in tokens]

    def perplexity(self, text: str, *, chunk_size: int | None = None, chunks: int | None = None) -> float:
        """As `qvl perplexity` gives it. Of a text shorter than one chunk, every token after the first is scored."""
        tokenizer = self._prompts.tokenizer
        context = self._prompts.context_size
        size = checked_integer("chunk_size", min(CHUNK_TOKENS, context) if chunk_size is None else chunk_size, 3)
        if size > context:
            raise QvlError(f"chunk_size is {size}, and the context only {context}; lower it, or raise ctx_size")
        tokens = np.array(tokenizer.opening + self.tokenize(text))
        if len(tokens) < 2:
            raise QvlError("the text has no token that follows another; give a longer one")
        maximum = None if chunks is None else checked_integer("chunks", chunks, 1) * size
        cut = Chunks(tokens[:maximum], size) if len(tokens) >= size else Chunks(tokens, len(tokens), len(tokens) - 1)
        total = sum(log_probability(cut.rows(self._runner, tokenizer, each), each[-cut.scored :]) for each in cut)
        return float(np.exp(-total / (len(cut) * cut.scored)))

    def render(
        self,
        prompt: PromptSource = "",
        images: Images = None,
        *,
        raw: bool = False,
        parse_special: bool = False,
        pages: Pages = None,
        json_schema: Schema | None = None,
        thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """The prompt after the chat template, with one placeholder for each picture."""
        form = _form(
            raw,
            parse_special,
            pages,
            json_schema=json_schema,
            thinking=thinking,
            chat_template_kwargs=chat_template_kwargs,
        )
        return unquote(self._prompts.render(prompt, _listed(images), form)[0], self._prompts.tokenizer)

    def tokenize(self, text: str) -> list[int]:
        """Plain text: no template, and no special tokens."""
        if not isinstance(text, str):
            raise QvlError(f"cannot tokenize a {type(text).__name__}; give a string")
        return self._prompts.tokenizer.encode(text)

    def detokenize(self, tokens: Tokens) -> str:
        """The inverse of `tokenize`. Control tokens are spelt out."""
        return self._prompts.tokenizer.decode(checked_tokens(tokens, len(self._prompts.tokenizer)))
