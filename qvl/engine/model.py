"""A loaded model, as the library's users see it."""

import math
from collections.abc import Sequence
from typing import TypeAlias, Unpack

import numpy as np

from qvl.engine.checks import Tokens, checked_integer, checked_tokens
from qvl.engine.generation import Stream, generate
from qvl.engine.messages import PromptSource
from qvl.engine.prompt import PromptBuilder
from qvl.engine.result import Result
from qvl.engine.runner import Runner
from qvl.engine.sampler import Sampler
from qvl.engine.scoring import CHUNK_TOKENS, Chunks, log_probability
from qvl.engine.settings import Options, Settings
from qvl.errors import QvlError
from qvl.media.pictures import PictureSource
from qvl.text.markup import unquote

Images: TypeAlias = Sequence[PictureSource] | PictureSource | None


def _listed(images: Images) -> Sequence[PictureSource]:
    return [] if images is None else images if type(images) in (list, tuple) else [images]  # type: ignore[return-value, list-item]


class Model:
    """Made by `qvl.load`. It may be called from several threads.

    A prompt is a string (one user turn), a list of OpenAI-style messages, or token ids. `images` go where the text has
    `<__media__>`, or else in front of the last user message. `raw` leaves out the chat template, and `parse_special`
    lets control-token text in the prompt become control tokens.
    """

    def __init__(self, runner: Runner, prompts: PromptBuilder, defaults: Settings) -> None:
        self._runner, self._prompts, self._defaults = runner, prompts, defaults

    def generate(
        self,
        prompt: PromptSource | Tokens = "",
        images: Images = None,
        *,
        raw: bool = False,
        parse_special: bool = False,
        **options: Unpack[Options],
    ) -> Result:
        """The whole answer."""
        stream = self.stream(prompt, images, raw=raw, parse_special=parse_special, **options)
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
        **options: Unpack[Options],
    ) -> Stream:
        """The answer in pieces of text. At its end the stream's `result` is what `generate` returns."""
        settings, tokenizer = self._defaults.updated(options), self._prompts.tokenizer
        sampler = Sampler(settings, tokenizer)
        built = self._prompts.build(prompt, _listed(images), raw, parse_special, room=1)
        return Stream(generate(self._runner, tokenizer, built, settings, sampler, self._prompts.context_size))

    def logits(
        self,
        prompt: PromptSource | Tokens = "",
        images: Images = None,
        *,
        raw: bool = False,
        parse_special: bool = False,
        last: int | None = None,
    ) -> np.ndarray:
        """float32 [prompt tokens, vocabulary]: row i scores the token after token i. `last` keeps only so many rows."""
        most = math.inf if last is None else checked_integer("last", last, 1)
        built = self._prompts.build(prompt, _listed(images), raw, parse_special, room=0)
        return self._runner.last_logits(built, int(min(len(built), most)))

    def score(
        self,
        prompt: PromptSource | Tokens,
        continuations: Sequence[str | Tokens],
        images: Images = None,
        *,
        raw: bool = False,
        parse_special: bool = False,
    ) -> list[float]:
        """For each continuation, the natural logarithm of its probability after the prompt, which is read once."""
        if not isinstance(continuations, list | tuple):
            raise QvlError(f"continuations is a {type(continuations).__name__}; give a list of strings")
        built, tokens = self._prompts.build_with(prompt, _listed(images), raw, parse_special, continuations)
        return [log_probability(self._runner.continuation_rows(built, each), each) for each in tokens]

    def perplexity(self, text: str, *, chunk_size: int | None = None, chunks: int | None = None) -> float:
        """As `qvl perplexity` gives it. Of a text shorter than one chunk, every token after the first is scored."""
        tokenizer, context = self._prompts.tokenizer, self._prompts.context_size
        size = checked_integer("chunk_size", min(CHUNK_TOKENS, context) if chunk_size is None else chunk_size, 3)
        if size > context:
            raise QvlError(f"chunk_size is {size}, and the context only {context}; lower it, or raise ctx_size")
        tokens = np.array(tokenizer.opening + self.tokenize(text))
        if len(tokens) < 2:
            raise QvlError("the text has no token that follows another; give a longer one")
        most = None if chunks is None else checked_integer("chunks", chunks, 1) * size
        cut = Chunks(tokens[:most], size) if len(tokens) >= size else Chunks(tokens, len(tokens), len(tokens) - 1)
        total = sum(log_probability(cut.rows(self._runner, tokenizer, each), each[-cut.scored :]) for each in cut)
        return float(np.exp(-total / (len(cut) * cut.scored)))

    def render(
        self, prompt: PromptSource = "", images: Images = None, *, raw: bool = False, parse_special: bool = False
    ) -> str:
        """The prompt after the chat template, with one placeholder for each picture."""
        return unquote(self._prompts.render(prompt, _listed(images), raw, parse_special)[0], self._prompts.tokenizer)

    def tokenize(self, text: str) -> list[int]:
        """Plain text: no template, and no special tokens."""
        if not isinstance(text, str):
            raise QvlError(f"cannot tokenize a {type(text).__name__}; give a string")
        return self._prompts.tokenizer.encode(text)

    def detokenize(self, tokens: Tokens) -> str:
        """The inverse of `tokenize`. Control tokens are spelt out."""
        return self._prompts.tokenizer.decode(checked_tokens(tokens, len(self._prompts.tokenizer)))
