"""A loaded model, as the library's users see it."""

from collections.abc import Sequence
from typing import TypeAlias, Unpack

import numpy as np

from qvl.engine.generation import Stream, generate
from qvl.engine.messages import PromptSource
from qvl.engine.prompt import PromptBuilder
from qvl.engine.result import Result
from qvl.engine.runner import Runner
from qvl.engine.sampler import Sampler
from qvl.engine.settings import Options, Settings
from qvl.errors import QvlError
from qvl.media.pictures import PictureSource
from qvl.text.markup import unquote

Images: TypeAlias = Sequence[PictureSource] | PictureSource | None


def _listed(images: Images) -> Sequence[PictureSource]:
    return [] if images is None else images if type(images) in (list, tuple) else [images]  # type: ignore[return-value, list-item]


class Model:
    """Made by `qvl.load`. It may be called from several threads.

    A prompt is a string (one user turn) or a list of OpenAI-style messages. `images` go where the text has
    `<__media__>`, or else in front of the last user message. `raw` leaves out the chat template, and `parse_special`
    lets control-token text in the prompt become control tokens.
    """

    def __init__(self, runner: Runner, prompts: PromptBuilder, defaults: Settings) -> None:
        self._runner, self._prompts, self._defaults = runner, prompts, defaults

    def generate(
        self,
        prompt: PromptSource = "",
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
        prompt: PromptSource = "",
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
        self, prompt: PromptSource = "", images: Images = None, *, raw: bool = False, parse_special: bool = False
    ) -> np.ndarray:
        """float32 [prompt tokens, vocabulary]: row i scores the token that follows token i."""
        return self._runner.all_logits(self._prompts.build(prompt, _listed(images), raw, parse_special, room=0))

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
