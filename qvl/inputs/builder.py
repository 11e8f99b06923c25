"""Builds the prompt of a request from its messages and media."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

from qvl.errors import QvlError
from qvl.inputs.layouts import MediaPlanner
from qvl.inputs.messages import (
    MediaInput,
    PromptSource,
    Turn,
    begun_text,
    continued_message,
    read_turns,
    with_parsed_arguments,
)
from qvl.inputs.prompt import PlacedMedium, Prompt, lay_out
from qvl.inputs.tokens import Tokens, are_tokens, checked_tokens
from qvl.inputs.tools import with_tools_as_text
from qvl.media.pages import Pages
from qvl.media.pictures import Picture
from qvl.media.sound import Sound
from qvl.media.sources import Medium
from qvl.models.vision.projector import MediaLayout, MediaTokens, Projector
from qvl.options.budget import TokenBudget
from qvl.options.settings import Settings
from qvl.outputs.grounding import Canvas
from qvl.outputs.thinking import (
    END,
    LAST_TAGS,
    START,
    ReasoningParser,
    TextReasoningParser,
    ThinkingTags,
    is_unfinished,
    last_tag,
)
from qvl.system.notices import logged_once
from qvl.system.workers import WorkerKilled
from qvl.text.markup import encode_markup, quote
from qvl.text.template import ChatTemplate
from qvl.text.tokenizer import Tokenizer

log = logging.getLogger("qvl")

MAX_HINT_CHARACTERS = 1 << 18


class TooLong(QvlError):
    """A prompt does not fit in the context."""

    def __init__(self, message: str, tokens: int = 0) -> None:
        super().__init__(message)
        self.tokens = tokens


@dataclass(frozen=True)
class PromptOptions:
    """The options that decide how a caller's text and media become a prompt."""

    raw: bool = False
    parse_special: bool = False
    instruction: str = ""  # goes after the last user message, unless the prompt is raw
    thinking: bool | None = None  # None leaves it to the template
    tools: Sequence[Mapping[str, Any]] = ()  # for the template
    writes_tools: bool = False  # whether tools and calls are written into the messages, since the template cannot
    budget: TokenBudget | None = None  # for every medium, in place of the model's
    budgets: Sequence[TokenBudget] = ()  # one for each medium, in place of either
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    pages: Pages = None  # of each document that does not name its own

    def updated_from(self, settings: Settings) -> "PromptOptions":
        """Return a copy with the generation settings that also shape the prompt."""
        return replace(
            self, instruction=settings.instruction, thinking=settings.thinking, variables=settings.chat_template_kwargs
        )


class Rendered(NamedTuple):
    """A prompt after the chat template."""

    markup: str  # with one marker for each medium
    media: list[list[Medium]]  # of each turn


@dataclass(frozen=True)
class PromptBuilder:
    """Builds a `Prompt` from messages and media: it renders the chat template, lays out the media and tokenizes."""

    model_name: str
    tokenizer: Tokenizer
    template: ChatTemplate
    projector: Projector | None
    budget: TokenBudget
    grid_positions: bool  # whether a picture's tokens have rows and columns, or count on like text
    context_size: int
    thinking_tags: ThinkingTags | None  # if the model may think
    preamble: Sequence[Turn] = ()  # opens every conversation. A caller's system message replaces its own.
    projectors_beside: Sequence[Path] = ()  # those that fit, if none was named; a single one is the `projector`
    projector_doubt: str = ""  # why that one may belong to another model
    prune_tolerance: int | None = None  # for patch pruning; None is off

    def media_tokens_for(self, kind: str, name: str) -> MediaTokens:
        """Return the tokens for a kind of medium, or raise an error that says why the model cannot take `name`."""
        if not self.projector:
            fitting = f"; several beside it fit: {', '.join(map(str, self.projectors_beside))}"
            raise QvlError(
                f"{self.model_name} cannot {'hear' if kind == 'audio' else 'see'} {name} without a projector; give "
                "its mmproj file with --mmproj (in Python, mmproj=...)" + fitting * bool(self.projectors_beside)
            )
        self._announce_projector()
        tokens = self.projector.family.media_tokens.get(kind)
        if not tokens or tokens.token not in self.tokenizer.added:
            noun, alternative = ("sound", "Qwen2.5-Omni") if kind == "audio" else ("video", "a Qwen model")
            raise QvlError(f"cannot use {name}: this {self.projector.family.name} takes no {noun}; use {alternative}")
        return tokens

    @cached_property
    def _announce_projector(self) -> Callable[[], None]:
        """A function that logs, on its first call only, which projector was found beside the model."""
        # The function must not refer to `self`. That cycle would keep the projector's file mapped until a GC pass.
        found = self.projectors_beside
        doubt = self.projector_doubt

        def announce() -> None:
            if found:
                level = logging.WARNING if doubt else logging.INFO
                log.log(level, "using the projector beside the model: %s%s", found[0], doubt)

        return cache(announce)

    def check_grounding(self) -> None:
        if self.projector and not self.projector.family.box_scale:
            raise QvlError(
                f"{self.projector.family.name} was not trained to answer with boxes; use a Qwen model or InternVL"
            )

    def render(self, source: PromptSource, images: Sequence[MediaInput], options: PromptOptions) -> Rendered:
        """Open the media, and apply the chat template."""
        self._unread_variables(options)
        if options.raw and not isinstance(source, str):
            raise QvlError("a raw prompt has no template to join messages with; give one string")
        media_tokens = self.projector.family.media_tokens.values() if self.projector and options.parse_special else ()
        turns = read_turns(source, images, [each.marker for each in media_tokens], options.pages)
        media = [[part for part in turn.parts if not isinstance(part, str)] for turn in turns]
        markers = {each.kind: self.media_tokens_for(each.kind, each.name).marker for turn in media for each in turn}
        if any(turn.extras.get("tool_calls") for turn in turns) and self.template.uses_tagged_tool_calls:
            turns = [with_parsed_arguments(turn, number) for number, turn in enumerate(turns, 1)]
        if self.preamble and not options.raw:
            system = turns[:1] if turns[0].role == "system" else []
            turns = [
                *system,
                *(each for each in self.preamble if not system or each.role != "system"),
                *turns[len(system) :],
            ]
        messages = [self._message(turn, options.parse_special) for turn in turns]
        if not options.raw:
            tools = self._quoted(options.tools, parse_special=False)
            if options.writes_tools:
                messages = with_tools_as_text(messages, tools)
                tools = []
            if options.instruction and (asked := [each["content"] for each in messages if each["role"] == "user"]):
                text = "\n\n" * any("text" in part for part in asked[-1][-1:]) + options.instruction
                asked[-1].append({"type": "text", "text": self._quoted(text, parse_special=False)})
            variables = self.template.adapt_variables(self._quoted(options.variables, options.parse_special))
            variables["tools"] = tools or None
            variables |= {} if options.thinking is None else {"enable_thinking": options.thinking}
            # The template would close <think> in an unfinished assistant message, so that text is appended afterwards.
            if (begun := self._unfinished_reasoning(source)) is not None:
                markup = self.template.render(messages[:-1], markers, variables, continues=False)
                if begun:
                    reasoning = quote(begun.lstrip(), self.tokenizer, options.parse_special, keep_tags=True)
                    return Rendered(LAST_TAGS.sub("", markup) + reasoning, media)
            else:
                markup = self.template.render(messages, markers, variables, continues=True)
            if self.thinking_tags and options.thinking is False and markup.rstrip().endswith(START):
                markup += f"\n{END}\n\n"  # a template that has no switch
            return Rendered(markup, media)
        markup = "".join(markers.get(part["type"]) or part["text"] for part in messages[0]["content"])
        bos = "".join(self.tokenizer.tokens[token] for token in self.tokenizer.bos_tokens)
        return Rendered(bos + markup.removeprefix(bos), media)

    def _unread_variables(self, options: PromptOptions) -> list[str]:
        """Return a warning for each of the caller's template variables that the template never mentions."""
        unread = [name for name in options.variables if not options.raw and not self.template.mentions(name)]
        return [
            logged_once(f"the chat template does not read {name!r:.60}, so it has no effect") for name in unread[:20]
        ]

    def _unfinished_reasoning(self, source: PromptSource | Tokens) -> str | None:
        """Return the text of a thinking model's open message, if it is empty or holds only unfinished reasoning."""
        if not self.thinking_tags or len(source) < 2 or (text := begun_text(source)) is None:
            return None
        if text:
            return text if is_unfinished(text) else None
        template_knows_reasoning = self.thinking_tags.start is not None or self.template.mentions(START)
        return "" if template_knows_reasoning else None

    def _quoted(self, value: Any, parse_special: bool) -> Any:
        """Return a value as plain JSON, with each string quoted so that it cannot become control tokens."""
        if isinstance(value, Mapping):
            return {
                self._quoted(str(key), parse_special): self._quoted(each, parse_special) for key, each in value.items()
            }
        if isinstance(value, list | tuple):
            return [self._quoted(each, parse_special) for each in value]
        if value is None or isinstance(value, int | float):
            return value
        if not isinstance(value, str | Enum) and hasattr(value, "__dict__"):  # such as a client's tool call
            return self._quoted(vars(value), parse_special)
        return quote(value if isinstance(value, str) else str(value), self.tokenizer, parse_special)

    def _message(self, turn: Turn, parse_special: bool) -> dict[str, Any]:
        """Return a turn as the template takes it. Only an assistant's text may hold reasoning and tool calls."""
        content = [
            {"type": "text", "text": quote(part, self.tokenizer, parse_special, keep_tags=turn.role == "assistant")}
            if isinstance(part, str)
            else {"type": part.kind}
            for part in turn.parts
        ]
        return {**self._quoted(turn.extras, parse_special), "role": turn.role, "content": content}

    def build(
        self, source: PromptSource | Tokens, images: Sequence[MediaInput], options: PromptOptions, room: int
    ) -> Prompt:
        """Build the prompt. `room` is how many more tokens must fit in the context after it."""
        if are_tokens(source):
            if images:
                raise QvlError("token ids cannot go with pictures; give the prompt as text, with raw=True if need be")
            self._check_length(len(source), 0, room)
            return Prompt.of_tokens(checked_tokens(source, len(self.tokenizer)))
        markup, turns = self.render(cast(PromptSource, source), images, options)
        media = [each for turn in turns for each in turn]
        layouts, warnings = self._layouts(markup, media, options)
        tokens = encode_markup(self._with_layouts(markup, media, layouts), self.tokenizer)

        picture_tokens = sum(layout.tokens for layout in layouts)
        self._check_length(
            len(tokens) - sum(len(layout.views) for layout in layouts) + picture_tokens, picture_tokens, room
        )
        latest = next(filter(None, reversed(turns)), [])
        placeholders = [self.tokenizer.added[self.media_tokens_for(each.kind, each.name).token] for each in media]
        placed = [*map(PlacedMedium, media, layouts, placeholders)]
        prompt = lay_out(tokens, placed, self.tokenizer.end_tokens, self.grid_positions)
        for medium in media:  # this examines PDF pages, so that their warnings are logged before the long work begins
            medium.warnings()
        return replace(
            prompt,
            canvases=self._canvases(media, layouts, len(latest)),
            begun=begun_text(source) or "",
            warnings=[*self._unread_variables(options), *warnings],
        )

    def _layouts(
        self, markup: str, media: Sequence[Medium], options: PromptOptions
    ) -> tuple[list[MediaLayout], list[str]]:
        """Return the media's layouts and their warnings."""
        if not (self.projector and media):
            return [], []
        planner = MediaPlanner(self.projector, self.context_size, self.prune_tolerance)
        budgets = options.budgets or [options.budget or self.budget] * len(media)
        return planner.plan(media, budgets, lambda: len(encode_markup(markup, self.tokenizer)))

    def _with_layouts(self, markup: str, media: Sequence[Medium], layouts: Sequence[MediaLayout]) -> str:
        """Replace each medium's marker with its layout, which has one placeholder token for each view."""
        if not self.projector:
            return markup
        wanted = [self.projector.family.media_tokens[each.kind].replaced for each in media]
        placeholders = {
            self.projector.family.image_token,
            *wanted,
            *(self.projector.family.media_tokens[each.kind].token for each in media),
        }
        pieces = re.split(f"({'|'.join(map(re.escape, sorted(placeholders, key=len, reverse=True)))})", markup)
        if (found := pieces[1::2]) != wanted:
            placeholder = max(sorted(placeholders), key=lambda each: found.count(each) != wanted.count(each))
            raise QvlError(
                f"the rendered prompt has {found.count(placeholder)} {placeholder} for {wanted.count(placeholder)} "
                "pictures; put pictures in user messages, and see --print-prompt"
            )
        pieces[1::2] = [layout.markup for layout in layouts]
        return "".join(pieces)

    def _canvases(self, media: Sequence[Medium], layouts: Sequence[MediaLayout], latest: int) -> list[Canvas]:
        """Return the coordinate systems for boxes. An answer is taken to be about the last `latest` media."""
        first = len(media) - latest
        seen = [(at, each, layouts[at]) for at, each in enumerate(media) if not isinstance(each, Sound)]
        return [
            Canvas(number, medium.size, self.projector.coordinate_scale(layout))
            for number, (at, medium, layout) in enumerate(seen)
            if at >= first and self.projector and self.projector.family.box_scale
        ]

    @cached_property
    def _leading_space(self) -> str:
        """The space that some templates put before an answer, and leave to the model when they ask for one."""
        question: list[dict[str, Any]] = [{"role": "user", "content": "?"}]
        try:
            begun = self.render([*question, {"role": "assistant"}], [], PromptOptions()).markup
        except WorkerKilled:
            raise
        except QvlError:  # a template for one question only
            return ""
        return " " if begun == self.render(question, [], PromptOptions()).markup + " " else ""

    def leading_space(self, source: PromptSource | Tokens, options: PromptOptions) -> str:
        """Return what the model is expected to write first after this prompt: a space, or nothing."""
        return "" if options.raw or are_tokens(source) or continued_message(source) else self._leading_space

    def thinking(
        self,
        source: PromptSource | Tokens,
        options: PromptOptions,
        prompt: Prompt,
        settings: Settings,
        constrained: bool,
        call_start: str,
    ) -> ReasoningParser | None:
        """Return a reasoning parser for one answer to this prompt, or None if it cannot start with reasoning."""
        if not self.thinking_tags or options.raw or are_tokens(source):
            return None
        last = last_tag(self.tokenizer, prompt.token_keys)
        begun = last == START or bool(self._unfinished_reasoning(source))
        if not begun and (last is not None or (continued_message(source) or {}).get("content")):
            return None
        kind = TextReasoningParser if self.thinking_tags.start is None else ReasoningParser
        if kind is TextReasoningParser and settings.constraints and not begun:  # it is constrained from the start
            return None
        budget = 0 if options.thinking is False else settings.thinking_budget
        call = self.tokenizer.added.get(call_start)
        return kind(self.thinking_tags, self.tokenizer, begun, budget, constrained, call)

    def hints(self, prediction: str) -> list[list[int]]:
        """Return the predicted answer as tokens, to draft from. The model does not see it."""
        return [self.tokenizer.encode(prediction[:MAX_HINT_CHARACTERS], continues=True)] if prediction else []

    def text_layer(self, prompt: Prompt) -> str:
        """Return the text layer of the prompt's PDF pages. The model does not see it."""
        pages = (each.text() for each in prompt.media() if isinstance(each, Picture))
        return "\n".join(filter(None, pages))[:MAX_HINT_CHARACTERS]

    def build_with_continuations(
        self,
        source: PromptSource | Tokens,
        images: Sequence[MediaInput],
        options: PromptOptions,
        continuations: Sequence[str | Tokens],
    ) -> tuple[Prompt, list[list[int]]]:
        """Build a prompt, and tokenize each text that might follow it."""
        prompt = self.build(source, images, options, room=0)
        tokens = []
        for each in continuations:
            if isinstance(each, str):
                text = self.leading_space(source, options) + each if each[:1].strip() else each
                markup = quote(text, self.tokenizer, options.parse_special, keep_tags=True)
                tokens.append(encode_markup(markup, self.tokenizer, continues=True))
            else:
                tokens.append(checked_tokens(each, len(self.tokenizer)))
            if not tokens[-1]:
                raise QvlError("a continuation is empty, so there is nothing to score; leave it out")
            self._check_length(len(prompt) + len(tokens[-1]), sum(size.tokens for size in prompt.pictures), room=0)
        return prompt, tokens

    def _check_length(self, length: int, picture_tokens: int, room: int) -> None:
        if not length:
            raise QvlError("the prompt has no tokens; give some text or a picture")
        if length + room > self.context_size:
            pictures = f" ({picture_tokens} for pictures)" if picture_tokens else ""
            raise TooLong(
                f"the prompt has {length} tokens{pictures} and leaves no room in the context of {self.context_size} "
                f"that {self.model_name} was loaded with; raise --ctx-size, "
                + ("give fewer pages, lower --image-max-tokens or --video-max-tokens, " if picture_tokens else "")
                + "or shorten the prompt",
                length,
            )
