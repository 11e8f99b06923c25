"""`Engine`: the one way into a loaded model, for the library, the command, the server, batches and evaluation."""

import contextlib
import json
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from qvl.engine.handle import Handle
from qvl.engine.info import EngineStats, ModelInfo
from qvl.engine.request import GenerationRequest, Request, ScoringRequest
from qvl.engine.runner import ModelRunner
from qvl.engine.scheduler import RELEASED, Scheduler
from qvl.errors import QvlError
from qvl.inputs.builder import PromptBuilder, TooLong
from qvl.inputs.conversation import Conversation
from qvl.inputs.functions import Tool, tool_options
from qvl.inputs.lists import Media, as_list
from qvl.inputs.messages import PromptSource, read_turns
from qvl.inputs.tokens import Tokens, are_tokens
from qvl.media.pages import Pages
from qvl.options.budget import TokenBudget
from qvl.options.checks import checked_integer, checked_number
from qvl.options.settings import Settings
from qvl.outputs.constraints import Constraint, Grammars, answer_rule
from qvl.outputs.events import LogitRows
from qvl.outputs.generation import PLAIN_ENDING, Ending, Generation
from qvl.outputs.logprobs import log_probability
from qvl.outputs.tool_calls import ToolCallParser, call_rules
from qvl.outputs.values.constraint import CopyingConstraint
from qvl.outputs.values.settling import Transcript
from qvl.text.markup import CALL_START, unquote

PLAIN = Settings()  # these add nothing to a prompt


class Engine:
    """A loaded model with its scheduler. Any thread may call it.

    A request starts from a `Conversation`, and takes two calls. `prepare` or `prepare_scoring` builds it on the
    caller's thread, and that is where bad input fails, before any picture is encoded. `submit` then hands it to the
    scheduler, and returns a `Handle`.
    """

    def __init__(
        self, info: ModelInfo, defaults: Settings, prompts: PromptBuilder, runner: ModelRunner, scheduler: Scheduler
    ) -> None:
        self.info = info
        self.defaults = defaults
        self.tokenizer = prompts.tokenizer
        self.runner = runner  # only for evaluation and benchmarks, which time stages and look into layers
        self._prompts = prompts
        self._scheduler = scheduler
        self._grammars = Grammars(prompts.tokenizer)

    # Building requests.

    def conversation(
        self,
        prompt: PromptSource | Tokens = "",
        images: Media = None,
        raw: bool = False,
        parse_special: bool = False,
        pages: Pages = None,
        budget: TokenBudget | None = None,
    ) -> Conversation:
        """Read a prompt in any of the library's forms, and open its media."""
        media = as_list(images)
        if are_tokens(prompt):
            if media:
                raise QvlError("token ids cannot go with pictures; give the prompt as text, with raw=True if need be")
            return Conversation(raw=True, parse_special=parse_special, tokens=cast(Sequence[int], prompt))
        if raw and not isinstance(prompt, str):
            raise QvlError("a raw prompt has no template to join messages with; give one string")
        markers = self._prompts.markers if parse_special else ()
        turns = read_turns(cast(PromptSource, prompt), media, markers, pages, budget)
        return Conversation(turns, raw=raw, parse_special=parse_special)

    def render(self, conversation: Conversation, settings: Settings = PLAIN) -> str:
        """Return the prompt's text after the chat template, with one placeholder for each medium."""
        if conversation.tokens is not None:
            raise QvlError("token ids have no template to render; give a string or messages, or call detokenize")
        return unquote(self._prompts.render(conversation, settings).markup, self.tokenizer)

    def count_tokens(self, conversation: Conversation, settings: Settings) -> int:
        """Return the length of a prompt, even if it is too long for the context."""
        try:
            return len(self._prompts.build(conversation, settings, room=0))
        except TooLong as error:
            return error.tokens

    def prepare(
        self, conversation: Conversation, settings: Settings, n: int = 1, ending: Ending = PLAIN_ENDING
    ) -> list[GenerationRequest]:
        """Build the requests for `n` answers to one prompt. Answer number i has the seed `settings.seed + i`."""
        prompts = self._prompts
        tools = conversation.tools
        if self.runner.decoder.classifier is not None:
            raise QvlError(f"{self.info.name} is a reranker, and cannot write answers; use `rerank`, or another model")
        if tools.tools and conversation.raw:
            raise QvlError("tools need the chat template; give the prompt as text or messages, without raw")
        rules = own_rule = answer_rule(settings)
        if formats := tools.formats(prompts.template, self._grammars):
            rules = call_rules(formats, tools.required, tools.parallel, own_rule)
            ending = ending._replace(stops_until=CALL_START)
        if rules and settings.min_tokens:
            raise QvlError("min_tokens would keep a structured answer or a tool call from ending; leave it out")

        prompt = prompts.build(conversation, settings, room=1)
        if settings.json_schema is not None and conversation.has_begun_answer:
            raise QvlError(
                "a JSON schema cannot be combined with an answer that is already begun; remove the schema, or the "
                "final assistant message"
            )
        constraint = None
        if rules:
            constraint = self._grammars.compile(rules, prompts.leading_space(conversation), settings.json_schema)
        is_json = bool(formats) or settings.json_schema is not None
        has_drafts = settings.draft_tokens != 0
        text_layer = prompts.text_layer(prompt) if has_drafts or is_json else ""
        hints = prompts.hints(settings.prediction) if has_drafts else []
        room = prompts.context_size - len(prompt)

        requests = []
        for number in range(n):
            own = replace(settings, seed=settings.seed + number) if settings.seed >= 0 else settings
            thinking = prompts.thinking(conversation, prompt, own, bool(rules), ending.stops_until)
            if constraint and is_json:
                transcript = Transcript(settings, text_layer, has_pictures=bool(prompt.pictures))
                own_constraint: Constraint | None = CopyingConstraint(constraint, transcript)
            else:
                own_constraint = constraint and constraint.copy()
            generation = Generation(self.tokenizer, own, own_constraint, thinking, room, ending)
            parser = ToolCallParser(formats, only_at_start=bool(own_rule)) if formats else None
            requests.append(GenerationRequest(prompt, generation, hints, text_layer * has_drafts, parser))
        return requests

    def prepare_one(
        self,
        prompt: PromptSource | Tokens = "",
        images: Media = None,
        raw: bool = False,
        parse_special: bool = False,
        pages: Pages = None,
        tools: Sequence[Tool] | None = None,
        tool_choice: str | None = None,
        image_min_tokens: int | None = None,
        image_max_tokens: int | None = None,
        timeout: float | None = None,
        **settings: Any,
    ) -> GenerationRequest:
        """Build the request for one answer from the arguments of `Model.generate`."""
        deadline = None if timeout is None else time.monotonic() + checked_number("timeout", timeout, 0)
        low = image_min_tokens and checked_integer("image_min_tokens", image_min_tokens, 1)
        high = image_max_tokens and checked_integer("image_max_tokens", image_max_tokens, 1)
        offered = tool_options(tools, tool_choice)
        chosen = self.defaults.updated(settings)
        budget = TokenBudget(low, high).over(self.info.budget)
        conversation = self.conversation(prompt, images, raw, parse_special, pages, budget)
        [request] = self.prepare(replace(conversation, tools=offered), chosen)
        request.deadline = deadline or request.deadline
        return request

    def prepare_scoring(
        self, conversation: Conversation, settings: Settings = PLAIN, last: int | None = None
    ) -> ScoringRequest:
        """Build a request for the logits after each token of a prompt, or after only its `last` tokens."""
        prompt = self._prompts.build(conversation, settings, room=0)
        return ScoringRequest(prompt, first_row=max(0, len(prompt) - last) if last else 0, keeps_rows=True)

    def prepare_continuations(
        self, conversation: Conversation, settings: Settings, continuations: Sequence[str | Tokens]
    ) -> Iterator[tuple[list[int], ScoringRequest]]:
        """Return each continuation's tokens, and a request for the logits that they would be sampled from.

        The requests share the prompt through the prefix cache, so it is prefilled once. Each holds a copy of the
        prompt's tokens, so they are built one at a time, after all the input has been checked.
        """
        prompt, token_lists = self._prompts.build_with_continuations(conversation, settings, continuations)
        return (
            (tokens, ScoringRequest(prompt.followed_by(tokens[:-1]), len(prompt) - 1, cached_prefix=prompt))
            for tokens in token_lists
        )

    def leading_space(self, conversation: Conversation) -> str:
        """Return the space that the model will write before its answer, where the chat template leaves that to it."""
        return self._prompts.leading_space(conversation)

    # Checks that callers make before long work.

    def check_medium(self, kind: str, name: str) -> None:
        """Raise an error that mentions `name` if the model cannot take this kind: "image", "video" or "audio"."""
        self._prompts.media_tokens_for(kind, name)

    def check_grounding(self) -> None:
        """Raise an error if the model's family was not trained to answer with boxes."""
        self._prompts.check_grounding()

    def check_constraint(self, settings: Settings) -> None:
        """Raise an error if the schema, regular expression or choices in `settings` do not compile."""
        if rule := answer_rule(settings):
            self._grammars.check(rule, settings.json_schema)

    def allows(self, settings: Settings, answer: Any) -> bool:
        """Return whether the schema in `settings` allows this value, as constrained decoding would."""
        tokens = self.tokenizer.encode(json.dumps(answer, ensure_ascii=False), continues=True)
        tokens.append(min(self.tokenizer.end_tokens))
        return self._grammars.compile(answer_rule(settings) or "").count_possible(tokens) == len(tokens)

    # Running requests.

    def submit(self, request: Request, notify: Callable[[], None] | None = None, stream: bool = False) -> Handle:
        """Hand a request to the scheduler.

        The scheduler's thread calls `notify` whenever there is something new to `poll`. With `stream`, an answer's
        text comes token by token, and decoding pauses while the caller is far behind.
        """
        request.notify = notify
        request.streams = stream
        try:
            self._scheduler.submit(request)
        except BaseException:  # Ctrl-C may come when the request is already queued
            request.cancelled = True
            raise
        return Handle(self._scheduler, request)

    def logit_rows(self, request: ScoringRequest) -> Generator[np.ndarray, None, None]:
        """Run a scoring request, and yield its logits row by row.

        Work starts at the first read. Read to the end or close the generator, since others may wait for its memory.
        """
        handle = self.submit(request)
        try:
            for event in handle:
                assert isinstance(event, LogitRows)
                yield from event.logits
        finally:
            handle.cancel()

    def logits(self, request: ScoringRequest) -> np.ndarray:
        """Run a scoring request, and return all its logits as one array."""
        with contextlib.closing(self.logit_rows(request)) as rows:
            for number, row in enumerate(rows):
                if number == 0:  # only now has the scheduler checked that there is memory for all the rows
                    logits = np.empty((request.rows, len(row)), np.float32)
                logits[number] = row
        return logits

    def log_probability(self, request: ScoringRequest, tokens: Iterable[int]) -> float:
        """Run a scoring request, and return the log-probability of `tokens`, which has one token for each row."""
        with contextlib.closing(self.logit_rows(request)) as rows:
            return log_probability(rows, tokens)

    # Housekeeping.

    def warm_up(self, with_grammars: bool = True) -> None:
        """Compile the kernels and prepare constrained decoding, so that the first request waits for neither."""
        self.runner.compile(with_projector=True)
        self.tokenizer.prepare()
        if with_grammars and self.tokenizer.end_tokens:
            self._grammars.prepare()

    def close(self) -> None:
        """Fail every request, and let go of the weights and the caches, even if a stream still holds the engine."""
        self._scheduler.close()
        self.runner = self._prompts = self._grammars = RELEASED

    def make_room(self, size: int) -> bool:
        """Evict cache entries until `size` bytes of memory are free. Return whether that succeeded."""
        return self.runner.memory.free(size)

    @property
    def fault(self) -> QvlError | None:
        """The error that stopped the scheduler for good, if one did. Every later request fails with it."""
        return self._scheduler.fault

    def stats(self) -> EngineStats:
        running, waiting = self._scheduler.counts()
        done = self.runner.done
        memory = self.runner.memory
        return EngineStats(
            running=running,
            waiting=waiting,
            encoded_views=done["views"],
            prefilled_tokens=done["prefilled"],
            decoded_tokens=done["decoded"],
            prefix_cache_bytes=memory.prefixes.bytes,
            vision_cache_bytes=memory.views.bytes,
        )
