"""Turns a body and its conversation into the engine's requests. Any bad input is found here, before they run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, NamedTuple

from pydantic import Field

from qvl.engine.engine import Engine
from qvl.inputs.conversation import Conversation
from qvl.inputs.tools import ToolOptions
from qvl.options.settings import Settings
from qvl.outputs.generation import Ending
from qvl.server.dialects.fields import Body, Count, Json, list_of, refusal
from qvl.server.dialects.options import read_ending, read_options, read_template_options
from qvl.server.dialects.reply import Prepared
from qvl.server.dialects.turns import Fps, Pages
from qvl.server.dialects.unread import warnings_for
from qvl.server.media import MediaLoader, MediaOptions
from qvl.server.policy import DEFAULT_MAX_TOKENS, MAX_CHOICES, Policy
from qvl.server.queue import Ticket

_Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
_ModelName = Annotated[str, Field(max_length=1000)]
_Rates = Fps | list_of(Fps)
_Area = Annotated[int, Field(gt=3000, le=1 << 40)]  # less is a length, as the processors of other families mean it


def read_media_options(body: Body) -> MediaOptions:
    """Read what holds for all the media of a request: qvl's own keys, and vLLM's."""
    processor = body.object("mm_processor_kwargs")
    fps = body.take("mm_processor_kwargs.fps media_io_kwargs.video.fps", _Rates)
    return MediaOptions(
        min_tokens=body.take("image_min_tokens", Count),
        max_tokens=body.take("image_max_tokens", Count),
        video_tokens=body.take("video_max_tokens", Count),
        min_pixels=processor.take("min_pixels", Count, processor.take("size.shortest_edge", _Area)),
        max_pixels=processor.take("max_pixels", Count, processor.take("size.longest_edge", _Area)),
        pages=processor.take("pages", Pages),
        rates=fps if isinstance(fps, list) else [fps],
    )


class Question(NamedTuple):
    """All that a body asks, with its media opened."""

    conversations: list[Conversation]  # several only if they are raw
    settings: Settings
    ending: Ending
    reply: Prepared  # as yet without requests


@dataclass(frozen=True)
class Preparer:
    """Reads the keys that all dialects share, once a dialect has read its own. It runs on a worker thread."""

    engine: Engine
    name: str  # the model's name in replies, unless the request gives one
    defaults: Settings
    policy: Policy

    def model_name(self, body: Body) -> str:
        return body.take("model", _ModelName) or self.name

    def loader(self, ticket: Ticket, options: MediaOptions | None = None) -> MediaLoader:
        return MediaLoader(self.policy, self.engine, ticket, options or MediaOptions())

    def question(
        self, body: Body, ticket: Ticket, conversations: Sequence[Conversation], fixed: Json | None = None
    ) -> Question:
        """Read the rest of the body, and only then load the media. `fixed` has settings that the dialect has read."""
        fixed = {**(fixed or {})}
        engine = self.engine
        is_raw = conversations[0].raw
        options = read_options(body, engine.tokenizer)
        options |= read_template_options(body, engine.info.facts.chat_template, fixed.pop("thinking", None))
        limit = DEFAULT_MAX_TOKENS if options["max_tokens"] is None else options["max_tokens"]
        if (most := self.policy.max_tokens) is not None:
            limit = most if options["max_tokens"] is None else min(limit, most)
        settings = self.defaults.updated(options | fixed | {"max_tokens": limit})
        ending = read_ending(body, engine.tokenizer)
        parse_special = body.take("parse_special", bool, is_raw)
        tools = conversations[0].tools
        if self.policy.ignore_tools and tools.tools and not tools.required:
            body.without_effect.append("tools")
            tools = ToolOptions()
        loader = self.loader(ticket, read_media_options(body))
        reply = Prepared(
            (),
            self.model_name(body),
            streams=body.take("stream", bool, False),
            with_progress=body.take("return_progress", bool, False),
            with_usage=body.take("stream_options.include_usage", bool, False),
        )
        reply = reply._replace(warnings=warnings_for(body))
        opened = [
            replace(each, turns=loader.opened(each.turns), tools=tools, parse_special=parse_special)
            for each in conversations
        ]
        return Question(opened, settings, ending, reply)

    def prepared(
        self,
        body: Body,
        ticket: Ticket,
        conversations: Sequence[Conversation],
        fixed: Json | None = None,
        takes_n: bool = False,
    ) -> Prepared:
        """Build the requests for the answers, and charge all but the first to `ticket`, which already holds one."""
        n = body.take("n n_cmpl", _Choices, 1) if takes_n else 1
        if body.unread.get("best_of") == n:  # the best n of n are all of them
            body.skip("best_of")
        if len(conversations) * n > MAX_CHOICES:
            raise refusal("prompt", f"give at most {MAX_CHOICES} prompts, times n")
        ticket.take(answers=len(conversations) * n - 1)
        opened, settings, ending, reply = self.question(body, ticket, conversations, fixed)
        requests = [each for own in opened for each in self.engine.prepare(own, settings, n, ending)]
        # The reply strips the space that opens an answer, but constrained decoding leaves that out by itself.
        opening = "" if opened[0].tools.tools or settings.constraints else self.engine.leading_space(opened[0])
        return reply._replace(requests=requests, n=n, opening=opening)
