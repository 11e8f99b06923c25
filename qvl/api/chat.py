"""`qvl.Chat`."""

import json
from collections.abc import Callable
from dataclasses import asdict, is_dataclass
from datetime import date, time
from decimal import Decimal
from pathlib import PurePath
from typing import Any, Unpack
from uuid import UUID

import numpy as np

from qvl.api.keywords import Keywords
from qvl.api.stream import Stream
from qvl.engine.engine import Engine
from qvl.engine.request import GenerationRequest
from qvl.errors import QvlError
from qvl.inputs.lists import Media, as_list
from qvl.inputs.messages import user_message
from qvl.media.pages import Pages
from qvl.options.schemas import Parsed
from qvl.outputs.result import Result


class Chat:
    """A conversation that keeps its history and its pictures, as `Model.chat` returns it.

    A turn joins the history when its answer has ended, so one that fails or is stopped leaves no trace.

    Attributes:
        messages: The history, in the form that `Model.generate` takes. It may be edited between turns.
    """

    def __init__(self, engine: Callable[[], Engine], system: str | None, keywords: Keywords[Any]) -> None:
        self._engine = engine
        self._keywords = keywords
        self.messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []

    def _prepare(
        self, text: str, images: Media, pages: Pages, keywords: Keywords[Any]
    ) -> tuple[GenerationRequest, Callable[[Result], Result]]:
        """Return the request for the next answer, and the function that adds the turn to the history."""
        if not isinstance(text, str):
            raise QvlError(f"the message is a {type(text).__name__}; give a string, and pictures as `images`")
        media = as_list(images)
        question = [user_message(text, media, pages)] if text or media else []
        if not question and not (self.messages and self.messages[-1]["role"] == "tool"):
            raise QvlError("the message is empty; give some text or a picture")
        engine = self._engine()
        chosen: dict[str, Any] = {**self._keywords, **keywords}
        request = engine.prepare_one([*self.messages, *question], **chosen)

        def remember(result: Result) -> Result:
            # Control tokens in the text are only for display, since the template adds its own.
            reply: dict[str, Any] = {
                "role": "assistant",
                "content": engine.tokenizer.control_pattern.sub("", result.text),
            }
            if result.reasoning:  # some chat templates keep the reasoning of earlier turns
                reply["reasoning_content"] = result.reasoning
            if result.tool_calls:
                reply["tool_calls"] = [{"type": "function", "function": asdict(each)} for each in result.tool_calls]
            self.messages += [*question, reply]
            return result

        return request, remember

    def send(
        self, text: str = "", images: Media = None, *, pages: Pages = None, **options: Unpack[Keywords[Parsed]]
    ) -> Result[Parsed]:
        """Send a message, and return the answer. After `add_tool_result` the message may be empty.

        Args:
            text: The user's message.
            images: Its media, as for `Model.generate`. They are read now, and kept for later turns.
            pages: The pages to read of each document.
            **options: The keywords of `Model.generate`, for this turn. They override those of `Model.chat`.
        """
        request, remember = self._prepare(text, images, pages, options)
        return remember(self._engine().submit(request).result())

    def stream(
        self, text: str = "", images: Media = None, *, pages: Pages = None, **options: Unpack[Keywords[Parsed]]
    ) -> Stream[Parsed]:
        """Send a message as `send` does, and return the answer's text piece by piece."""
        return Stream(self._engine(), *self._prepare(text, images, pages, options))

    def add_tool_result(self, value: Any, images: Media = None) -> None:
        """Add what a tool returned. Add one for each call, in their order.

        Args:
            value: A string, or a value that becomes JSON, such as a dict, a dataclass or a Pydantic model.
            images: Any pictures that the tool returned, as for `Model.generate`.
        """
        try:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_as_plain)
        except (TypeError, ValueError) as error:
            raise QvlError(f"the tool's result is no JSON ({error}); give a string, and pictures as `images`") from None
        self.messages.append(user_message(text, as_list(images)) | {"role": "tool"})


def _as_plain(value: Any) -> Any:
    """Return what stands in JSON for a value that `json` does not know."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, date | time | Decimal | UUID | PurePath):
        return str(value)
    raise TypeError(f"it has a {type(value).__name__}")
