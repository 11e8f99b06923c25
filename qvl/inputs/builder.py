"""Builds the prompt of a request from its conversation."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from qvl.errors import QvlError
from qvl.inputs.conversation import Conversation, Turn, in_call_order
from qvl.inputs.layouts import MediaPlanner
from qvl.inputs.prompt import PlacedMedium, Prompt, lay_out
from qvl.inputs.template_messages import message_of, quoted, with_tools_as_text
from qvl.inputs.tokens import Tokens, checked_tokens
from qvl.media.pictures import Picture
from qvl.media.sound import Sound
from qvl.media.sources import Medium, open_media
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
from qvl.text.template import ChatTemplate, Message, text_part
from qvl.text.tokenizer import Tokenizer

log = logging.getLogger("qvl")

MAX_HINT_CHARACTERS = 1 << 18
TOO_LONG = "prompt is too long"


class TooLong(QvlError):
    """A prompt does not fit in the context."""

    def __init__(self, message: str, tokens: int = 0) -> None:
        super().__init__(message)
        self.tokens = tokens


class Rendered(NamedTuple):
    """A prompt after the chat template."""

    markup: str  # with one marker for each medium
    media: list[Medium]
    budgets: list[TokenBudget]  # one for each medium
    latest: int  # how many of the media are in the last turn that has any


@dataclass(frozen=True)
class PromptBuilder:
    """Builds a `Prompt` from a conversation: it renders the chat template, lays out the media and tokenizes."""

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

    @property
    def markers(self) -> list[str]:
        """The control tokens that stand for each kind of medium in a rendered prompt."""
        return [each.marker for each in self.projector.family.media_tokens.values()] if self.projector else []

    def render(self, conversation: Conversation, settings: Settings) -> Rendered:
        """Apply the chat template. Of the settings, the schema, the thinking switch and the variables count."""
        self._unread_variables(conversation, settings)
        turns = in_call_order(conversation.turns)
        by_turn = [[(each, part.budget) for part in turn.attachments for each in open_media(part)] for turn in turns]
        media = [each for own in by_turn for each, _ in own]
        markers = {each.kind: self.media_tokens_for(each.kind, each.name).marker for each in media}
        if conversation.raw:
            parts = message_of(turns[0], self.tokenizer, conversation.parse_special)["content"]
            bos = "".join(self.tokenizer.tokens[token] for token in self.tokenizer.bos_tokens)
            markup = bos + "".join(markers.get(part["type"]) or part["text"] for part in parts).removeprefix(bos)
        else:
            markup = self._templated(replace(conversation, turns=turns), settings, markers)
        budgets = [budget or self.budget for own in by_turn for _, budget in own]
        return Rendered(markup, media, budgets, len(next(filter(None, reversed(by_turn)), [])))

    def _messages(self, conversation: Conversation) -> list[Message]:
        """Return the template's `messages`: the preamble and the turns."""
        turns = conversation.turns
        for number, turn in enumerate(turns, 1):
            if (
                any(not isinstance(call.arguments, dict) for call in turn.calls)
                and self.template.uses_tagged_tool_calls
            ):
                raise QvlError(f"a tool call in message {number} has no JSON object as its arguments; give one")
        system = turns[:1] if turns[0].role == "system" else []
        preamble = [each for each in self.preamble if not system or each.role != "system"]
        turns = [*system, *preamble, *turns[len(system) :]]
        return [message_of(turn, self.tokenizer, conversation.parse_special) for turn in turns]

    def _templated(self, conversation: Conversation, settings: Settings, markers: dict[str, str]) -> str:
        parse_special = conversation.parse_special
        messages = self._messages(conversation)
        tools = quoted(conversation.tools.definitions, self.tokenizer)
        has_tools = tools or any(turn.calls or turn.role == "tool" for turn in conversation.turns)
        if has_tools and not self.template.takes_tools:
            messages = with_tools_as_text(messages, tools)
            tools = []
        if settings.instruction and (asked := [each["content"] for each in messages if each["role"] == "user"]):
            text = "\n\n" * any("text" in part for part in asked[-1][-1:]) + settings.instruction
            asked[-1].append(text_part(quote(text, self.tokenizer)))
        variables = self.template.adapt_variables(quoted(settings.chat_template_kwargs, self.tokenizer, parse_special))
        variables["tools"] = tools or None
        variables |= {} if settings.thinking is None else {"enable_thinking": settings.thinking}
        # The template would close <think> in an unfinished assistant message, so that text is appended afterwards.
        if (begun := self._unfinished_reasoning(conversation)) is not None:
            markup = self.template.render(messages[:-1], markers, variables, continues=False)
            if begun:
                return LAST_TAGS.sub("", markup) + quote(begun.lstrip(), self.tokenizer, parse_special, keep_tags=True)
        else:
            markup = self.template.render(messages, markers, variables, continues=True)
        if self.thinking_tags and settings.thinking is False and markup.rstrip().endswith(START):
            markup += f"\n{END}\n\n"  # a template that has no switch
        return markup

    def _unread_variables(self, conversation: Conversation, settings: Settings) -> list[str]:
        """Return a warning for each of the caller's template variables that the template never mentions."""
        names = () if conversation.raw else settings.chat_template_kwargs
        unread = [name for name in names if not self.template.mentions(name)]
        return [
            logged_once(f"the chat template does not read {name!r:.60}, so it has no effect") for name in unread[:20]
        ]

    def _unfinished_reasoning(self, conversation: Conversation) -> str | None:
        """Return the text of a thinking model's open message, if it is empty or holds only unfinished reasoning."""
        text = conversation.continued.plain_text if conversation.continued else None
        if not self.thinking_tags or len(conversation.turns) < 2 or text is None:
            return None
        if text:
            return text if is_unfinished(text) else None
        template_knows_reasoning = self.thinking_tags.start is not None or self.template.mentions(START)
        return "" if template_knows_reasoning else None

    def build(self, conversation: Conversation, settings: Settings, room: int) -> Prompt:
        """Build the prompt. `room` is how many more tokens must fit in the context after it."""
        if conversation.tokens is not None:
            self._check_length(len(conversation.tokens), 0, room)
            return Prompt.of_tokens(checked_tokens(conversation.tokens, len(self.tokenizer)))
        markup, media, budgets, latest = self.render(conversation, settings)
        layouts, warnings = self._layouts(markup, media, budgets)
        tokens = encode_markup(self._with_layouts(markup, media, layouts), self.tokenizer)

        picture_tokens = sum(layout.tokens for layout in layouts)
        self._check_length(
            len(tokens) - sum(len(layout.views) for layout in layouts) + picture_tokens, picture_tokens, room
        )
        placeholders = [self.tokenizer.added[self.media_tokens_for(each.kind, each.name).token] for each in media]
        placed = [*map(PlacedMedium, media, layouts, placeholders)]
        prompt = lay_out(tokens, placed, self.tokenizer.end_tokens, self.grid_positions)
        for medium in media:  # this examines PDF pages, so that their warnings are logged before the long work begins
            medium.warnings()
        return replace(
            prompt,
            canvases=self._canvases(media, layouts, latest),
            begun=(conversation.continued.plain_text if conversation.continued else None) or "",
            warnings=[*self._unread_variables(conversation, settings), *warnings],
        )

    def _layouts(
        self, markup: str, media: Sequence[Medium], budgets: Sequence[TokenBudget]
    ) -> tuple[list[MediaLayout], list[str]]:
        """Return the media's layouts and their warnings."""
        if not (self.projector and media):
            return [], []
        planner = MediaPlanner(self.projector, self.context_size, self.prune_tolerance)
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
        question = Turn("user", ["?"])
        try:
            begun = self.render(Conversation([question, Turn("assistant")]), Settings()).markup
        except WorkerKilled:
            raise
        except QvlError:  # a template for one question only
            return ""
        return " " if begun == self.render(Conversation([question]), Settings()).markup + " " else ""

    def leading_space(self, conversation: Conversation) -> str:
        """Return what the model is expected to write first after this prompt: a space, or nothing."""
        return "" if conversation.raw or conversation.continued else self._leading_space

    def thinking(
        self, conversation: Conversation, prompt: Prompt, settings: Settings, constrained: bool, call_start: str
    ) -> ReasoningParser | None:
        """Return a reasoning parser for one answer to this prompt, or None if it cannot start with reasoning."""
        if not self.thinking_tags or conversation.raw:
            return None
        last = last_tag(self.tokenizer, prompt.token_keys)
        begun = last == START or bool(self._unfinished_reasoning(conversation))
        if not begun and (last is not None or conversation.has_begun_answer):
            return None
        kind = TextReasoningParser if self.thinking_tags.start is None else ReasoningParser
        if kind is TextReasoningParser and settings.constraints and not begun:  # it is constrained from the start
            return None
        budget = 0 if settings.thinking is False else settings.thinking_budget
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
        self, conversation: Conversation, settings: Settings, continuations: Sequence[str | Tokens]
    ) -> tuple[Prompt, list[list[int]]]:
        """Build a prompt, and tokenize each text that might follow it."""
        prompt = self.build(conversation, settings, room=0)
        tokens = []
        for each in continuations:
            if isinstance(each, str):
                text = self.leading_space(conversation) + each if each[:1].strip() else each
                markup = quote(text, self.tokenizer, conversation.parse_special, keep_tags=True)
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
            raise TooLong(  # Anthropic's clients look for this opening and its numbers, and then compact their history
                f"{TOO_LONG}: {length} tokens > {self.context_size - room} maximum{pictures}, which leaves no room in "
                f"the context of {self.context_size} that {self.model_name} was loaded with; raise --ctx-size, "
                + ("give fewer pages, lower --image-max-tokens or --video-max-tokens, " if picture_tokens else "")
                + "or shorten the prompt",
                length,
            )
