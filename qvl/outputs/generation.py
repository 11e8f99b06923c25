"""The generation of one answer: from each row of logits to a token, its text, and the decision whether to stop."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qvl.options.settings import Settings
from qvl.outputs.bans import Bans
from qvl.outputs.confidence import TokenChances, field_confidences, minus_chances
from qvl.outputs.constraints import Constraint
from qvl.outputs.events import TokenDelta
from qvl.outputs.logprobs import log_softmax
from qvl.outputs.loops import LoopGuard
from qvl.outputs.result import Alternative, FinishReason, TokenLogprob
from qvl.outputs.sampler import Sampler, Sampling
from qvl.outputs.thinking import ReasoningParser
from qvl.outputs.values.constraint import CopyingConstraint
from qvl.outputs.values.settling import Transcript
from qvl.text.stream import TextStream
from qvl.text.tokenizer import Tokenizer

log = logging.getLogger("qvl")


class Ending(NamedTuple):
    """What qvl's own callers add to the settings that end an answer."""

    stop_tokens: Sequence[int] = ()  # each ends the answer as a stop string does
    stops_until: str = ""  # once the answer has this text, such as the start of a tool call, `stop` no longer holds
    box_pattern: str = ""  # for the loop guard: how the answer writes the box of a page's block
    is_shown: bool = True  # whether `show_special` also shows the token that ends the answer
    keeps_stop: bool = False  # whether the text includes the stop string at which it ends


PLAIN_ENDING = Ending()


class Generation:
    """One answer in progress: its sampler, constraint, reasoning parser, stop conditions and the tokens so far.

    `room` is the number of tokens that the context has left after the prompt.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: Settings,
        constraint: Constraint | None,
        thinking: ReasoningParser | None,
        room: int,
        ending: Ending = PLAIN_ENDING,
    ) -> None:
        self.tokenizer = tokenizer
        self.settings = settings
        self._room = room
        self._ending = ending
        self._constraint = constraint
        self._thinking = thinking
        self._limit = room if settings.max_tokens < 0 else min(room, settings.max_tokens)
        self._sampler = Sampler(settings, tokenizer)
        self._bans = Bans(settings, tokenizer) if settings.allowed_token_ids or settings.bad_words else None
        opening = constraint.opening if constraint else ""
        self._text = TextStream(settings.stop, opening, ending.stops_until, ending.keeps_stop)
        self._after_thinking = False  # while true, newlines only separate reasoning from answer, and are dropped
        guarded = not settings.ignore_eos if settings.loop_guard is None else settings.loop_guard
        self._loop_guard = LoopGuard(tokenizer, ending.box_pattern) if guarded else None
        self.reasoning_tokens = 0
        self._scored: list[tuple[bytes, TokenChances]] = []  # for each token of a JSON answer
        self.tokens: list[int] = []
        self.deltas: list[TokenDelta] = []
        self.finish_reason: FinishReason | None = None

    @property
    def tokens_left(self) -> int:
        """The number of tokens that may still be generated, under `max_tokens` and the context size."""
        return self._limit - len(self.tokens)

    @property
    def stop_string(self) -> str | None:
        """The stop string at which the answer has ended, if it has at one."""
        return self._text.stopped or None

    @property
    def _open_thinking(self) -> ReasoningParser | None:
        """The reasoning parser while reasoning may still come, and None after that."""
        return self._thinking if self._thinking and not self._thinking.over else None

    def forced_tokens(self) -> list[int]:
        """Return the tokens that the constraint forces next. There are none while reasoning may still come."""
        return self._constraint.forced_tokens() if self._constraint and not self._open_thinking else []

    def count_possible(self, draft_tokens: list[int]) -> int:
        """Return how many of these draft tokens could be accepted: those before any end token or forbidden token."""
        end_tokens = self.tokenizer.end_tokens
        count = next((at for at, token in enumerate(draft_tokens) if token in end_tokens), len(draft_tokens))
        if self._constraint and count and not self._open_thinking:
            return self._constraint.count_possible(draft_tokens[:count])
        return count

    @property
    def _is_too_short(self) -> bool:
        return len(self.tokens) < self.settings.min_tokens

    def _masked(self, logits: np.ndarray) -> np.ndarray:
        """Return the logits with minus infinity for each token that may not come next."""
        allowed = self._constraint.masked(logits) if self._constraint else logits
        if self._bans:
            allowed = self._bans.masked(allowed)
        if thinking := self._open_thinking:
            allowed = thinking.masked(logits, allowed)
        if self._is_too_short:
            allowed = allowed.copy()
            allowed[[*self.tokenizer.end_tokens, *self._ending.stop_tokens]] = -np.inf
        return allowed

    def _completes_a_bad_word(self, token: int) -> bool:
        if not self._bans or ((thinking := self._open_thinking) and thinking.begun):
            return False
        return self._bans.completes_a_word(self.tokens[self.reasoning_tokens :], token)

    def extend(self, logits: np.ndarray) -> Sampling[TokenDelta]:
        """Sample the next token from a row of logits and return its delta. Set `finish_reason` if it is the last."""
        if not self._limit:
            return self.cut_off()
        thinking = self._open_thinking
        token = yield from self._sampler.choose(self._masked(logits), self._completes_a_bad_word)
        is_last = token in self.tokenizer.end_tokens
        if token in self._ending.stop_tokens and not is_last:
            self.finish_reason = "length" if self.settings.constraints else "stop"
            return self._add(TokenDelta("", []))
        logprobs = []
        text = ""
        reasoning = None
        if not is_last:
            self.tokens.append(token)
            logprobs = [self._logprob(logits, token)] if self.settings.logprobs else []
            reasoning = thinking.take(token) if thinking else None
        if reasoning is None:
            data = self._bytes_of(token)
            if self._constraint:
                if self.settings.json_schema is not None:
                    self._scored.append((data, self._constraint.boundaries.chances(logits, token)))
                data = self._constraint.take(token, data)
                is_last = is_last or self._constraint.is_complete
                data += self._constraint.release() if is_last or len(self.tokens) == self._limit else b""
            text = self._text.add(self._answer_bytes(data), may_stop=not self._is_too_short)
        elif thinking and thinking.begun:
            self._after_thinking = not self._constraint
            self.reasoning_tokens = len(self.tokens)
        elif self._constraint:  # text that is held back as a possible tag may yet be the start of the answer
            self._constraint.take(token, b"")

        if self._text.stopped and self.settings.constraints:  # a stop string left the structured output incomplete
            self.finish_reason = "length"
        elif is_last or self._text.stopped:
            self.finish_reason = "stop"
        elif self._loop_guard and self._loop_guard.trips_at(token) and not self._is_too_short:
            self.finish_reason = "loop"
            log.warning(
                "an answer repeated itself, and was stopped after %d tokens; see --no-loop-guard", len(self.tokens)
            )
        elif len(self.tokens) == self._limit:
            self.finish_reason = "length"
            if self.fills_context:
                log.warning("the answer was cut off after %d tokens: the context is full; raise --ctx-size", self._room)
        return self._add(
            TokenDelta(text, logprobs, reasoning or "", () if token in self.tokenizer.end_tokens else (token,))
        )

    @property
    def fills_context(self) -> bool:
        return len(self.tokens) == self._room

    def _bytes_of(self, token: int) -> bytes:
        """Return a token's bytes in the text. An end token has none, unless `show_special` and no constraint."""
        show_special = self.settings.show_special
        if token in self.tokenizer.end_tokens and (self._constraint or not (show_special and self._ending.is_shown)):
            return b""
        return self.tokenizer.piece(token, show_special)

    def _answer_bytes(self, data: bytes) -> bytes:
        """Return `data` after any bytes held back as a possible tag, without the newlines that follow reasoning."""
        data = self._thinking.release() + data if self._thinking else data
        if self._after_thinking:
            data = data.lstrip(b"\n")
            self._after_thinking = not data
        return data

    def with_control_tokens(self) -> str:
        """Return the answer's text with its control tokens, and without the reasoning.

        Qwen2-VL writes its boxes between control tokens, which the usual text hides.
        """
        if self.settings.constraints:  # they allow no control tokens, and may convert a value
            return "".join(delta.text for delta in self.deltas)
        return self.tokenizer.decode(self.tokens[self.reasoning_tokens :])

    def confidence(self) -> dict[str, float]:
        """Return the confidence in each field of an answer that is complete JSON."""
        return field_confidences(self.transcript.as_written(), self._scored)

    def minus_chances(self) -> dict[str, float]:
        """Return how likely the model found a sign before each value of an answer that is complete JSON."""
        return minus_chances(self.transcript.as_written(), self._scored)

    @property
    def transcript(self) -> Transcript:
        """The values that a JSON answer or a tool call has converted."""
        assert isinstance(self._constraint, CopyingConstraint)
        return self._constraint.transcript

    def cut_off(self) -> TokenDelta:
        """End the answer with the finish reason "length", and return the last delta."""
        self.finish_reason = "length"
        return self._add(TokenDelta("", []))

    def _add(self, delta: TokenDelta) -> TokenDelta:
        """Record a delta and return it. The last one also gets any text that was still held back."""
        held = self._constraint.release() if self._constraint and self.finish_reason else b""
        rest = self._text.add(self._answer_bytes(held), last=True) if self.finish_reason else ""
        self.deltas.append(delta._replace(text=delta.text + rest))
        return self.deltas[-1]

    def _logprob(self, logits: np.ndarray, token: int) -> TokenLogprob:
        """Return the token's log-probability and top alternatives, before any bias, penalty, mask or temperature."""
        logprobs = log_softmax(logits)
        count = min(self.settings.top_logprobs, len(logits))
        likeliest = np.argpartition(-logprobs, count - 1)[:count].tolist() if count else []

        def fields(token: int) -> tuple[int, bytes, float]:
            return token, self.tokenizer.piece(token, show_special=True), float(logprobs[token])

        top = [Alternative(*fields(each)) for each in sorted(likeliest, key=lambda each: (-logprobs[each], each))]
        return TokenLogprob(*fields(token), top)
