"""Chooses the draft tokens that a decode step verifies: as many as give the most tokens per second, which may be none.

The `Speculator` belongs to the model, and a `RequestSpeculator` to one request. For each step they make a `Draft` for
that request.
"""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from qvl.engine.request import MAX_UNREAD, GenerationRequest
from qvl.engine.sequence import SequenceState
from qvl.engine.speculative.drafters import Drafter
from qvl.engine.speculative.estimates import Calibration, DraftToken, StepCosts
from qvl.engine.speculative.lookup import PromptLookup
from qvl.engine.speculative.text_layer import TextLayerLookup
from qvl.models.passes import MAX_STEP_SEQUENCES, STEP_SIZES

MAX_STEP_TOKENS = STEP_SIZES[-1]  # a larger step would round differently
MAX_DRAFT_TOKENS = 23  # for one request
DEFAULT_MAX_DRAFT_TOKENS = 15
DEFAULT_MAX_DRAFT_TOKENS_RECURRENT = 5  # for the whole batch, because each needs a recurrent state of its own
# Speculation is measured against plain decoding, so a plain step is timed after this many steps with drafts.
PLAIN_STEP_INTERVAL = 32
CONFIDENT_LOOKUP = 0.65  # if the lookup's first token has this chance, the drafting model is not run
# A drafting model has a credit for each request: the time that it has saved, in units of one plain token's time.
# It is paused when that falls below zero, until the credit that every step adds has reached RESUME_CREDIT.
# Without that, a model whose drafts fail costs a tenth of the speed, and not a twentieth.
INITIAL_CREDIT = 1.5
RESUME_CREDIT = 0.7
MAX_CREDIT = 4.0
CREDIT_PER_STEP = 0.01


@dataclass
class Draft:
    """One request's draft tokens for one decode step.

    The first `length` are verified. Any others are only compared with the sampled tokens afterwards, for calibration.
    """

    draft_tokens: list[tuple[DraftToken, Calibration | None]] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that each token and all before it are accepted
    length: int = 0
    seconds: float = 0.0  # the time that the drafting model took

    @property
    def tokens(self) -> list[int]:
        """The token ids that the step verifies."""
        return [draft_token.token for draft_token, _ in self.draft_tokens[: self.length]]

    def add(self, draft_token: DraftToken, calibration: Calibration | None) -> None:
        """Append a draft token. Without a `calibration`, its confidence is taken as its chance of acceptance."""
        chance = calibration.chance(draft_token.confidence) if calibration else draft_token.confidence
        self.chances.append(chance * (self.chances or [1.0])[-1])
        self.draft_tokens.append((draft_token, calibration))


class RequestSpeculator:
    """One request's speculation state: its lookups, its acceptance statistics and its drafting model's credit."""

    def __init__(self, request: GenerationRequest) -> None:
        self.request = request
        tokenizer = request.generation.tokenizer
        self.lookup = PromptLookup(
            request.prompt.token_keys, request.hints, lambda each: tokenizer.piece(each).isdigit()
        )
        self.lookup_calibration = Calibration()
        self.text_layer = TextLayerLookup(request.text_layer, tokenizer) if request.text_layer else None
        self.text_layer_calibration = Calibration()
        self.model_calibration = Calibration()
        self.credit = INITIAL_CREDIT
        self.paused = False

    @property
    def fixed_length(self) -> int | None:
        """The number of draft tokens per step that the caller asked for, or None if it is adaptive."""
        return self.request.generation.settings.draft_tokens

    def looked_up(self, forced: Sequence[int], room: int) -> Draft:
        """Return the forced tokens, followed by those of the lookup that is expected to have more accepted."""
        generated = self.request.generation.tokens
        lookups = [(self.lookup.draft_tokens(generated, forced), self.lookup_calibration)]
        if self.text_layer and not forced:
            lookups.append((self.text_layer.draft_tokens(generated), self.text_layer_calibration))
        drafts = [Draft() for _ in lookups]
        for draft, (draft_tokens, calibration) in zip(drafts, lookups, strict=True):
            for token in forced:
                draft.add(DraftToken(token, 1.0), None)
            for draft_token in itertools.islice(draft_tokens, room - len(forced)):
                draft.add(draft_token, calibration)
        return max(drafts, key=lambda draft: sum(draft.chances))


class Speculator:
    """Drafts tokens for a decode batch, and decides from measured step costs how many of them to verify.

    `maximum` bounds one request's draft tokens in a step; None means the default. `exact` is true in exact mode.
    """

    def __init__(self, drafter: Drafter | None, maximum: int | None, exact: bool) -> None:
        self._exact = exact
        self._steps_with_drafts = 0
        self._drafter = drafter
        self._max_draft_tokens = maximum
        self._costs: dict[int, StepCosts] = {}

    def costs_of(self, batch: int) -> StepCosts:
        """Return the estimates for steps of this many sequences. Each reads its own cache, which drafts share."""
        return self._costs.get(batch) or self._costs.setdefault(batch, StepCosts(batch))

    def drafts(self, speculators: Sequence[RequestSpeculator], sequences: Sequence[SequenceState]) -> list[Draft]:
        """Return a draft for each request of the next decode step, with its `length` chosen."""
        drafts = [self._draft(*each, len(speculators)) for each in zip(speculators, sequences, strict=True)]
        adaptive = []
        for speculator, draft in zip(speculators, drafts, strict=True):
            if speculator.fixed_length is None:
                adaptive.append(draft)
            else:
                draft.length = len(draft.draft_tokens)
        self._choose_lengths(adaptive, len(drafts) + sum(each.length for each in drafts), len(drafts))
        self._steps_with_drafts = self._steps_with_drafts + 1 if any(each.length for each in drafts) else 0
        return drafts

    def _max_length(self, speculator: RequestSpeculator, sequence: SequenceState, batch: int) -> int:
        """Return the most draft tokens that this request may have. In fast mode the step must round as others do."""
        request = speculator.request
        if batch > MAX_STEP_SEQUENCES and not (self._exact and speculator.fixed_length):
            wanted = 0
        elif speculator.fixed_length is not None:
            wanted = min(speculator.fixed_length, MAX_DRAFT_TOKENS if self._exact else MAX_STEP_TOKENS // batch - 1)
        elif self.costs_of(batch).of(batch) and self._steps_with_drafts < PLAIN_STEP_INTERVAL:
            is_recurrent = sequence.cache.state_bytes
            default = DEFAULT_MAX_DRAFT_TOKENS_RECURRENT // batch if is_recurrent else DEFAULT_MAX_DRAFT_TOKENS
            wanted = min(self._max_draft_tokens or default, 2 * MAX_STEP_TOKENS // batch)
        else:
            wanted = 0
        queue_room = MAX_UNREAD - 1 - request.messages.qsize()  # a stream may run only this far ahead of its reader
        limit = min(self._max_draft_tokens or MAX_DRAFT_TOKENS, MAX_DRAFT_TOKENS)
        return max(0, min(wanted, limit, request.generation.tokens_left - 1, queue_room))

    def _draft(self, speculator: RequestSpeculator, sequence: SequenceState, batch: int) -> Draft:
        """Draft for one request: the tokens that its constraint forces, and then those that a lookup finds.

        If nothing is forced, a drafting model's tokens replace these. With an adaptive length, that model is skipped
        while it is paused or the lookup is confident.
        """
        generation = speculator.request.generation
        room = self._max_length(speculator, sequence, batch)
        if not room:
            return Draft()
        forced = generation.forced_tokens()[:room]
        draft = speculator.looked_up(forced, room)
        confident = max(draft.chances, default=0) >= CONFIDENT_LOOKUP
        skip_model = speculator.fixed_length is None and (speculator.paused or confident)
        if self._drafter and sequence.draft_state and not forced and not skip_model:
            began = time.perf_counter()
            with sequence.drafting():
                sequence.draft_state.settle(sequence.token_keys)
                draft_tokens = self._drafter.draft_tokens(
                    sequence.draft_state, sequence.token_keys, generation.tokens[-1]
                )
                model_draft = self._draft_while_it_pays(speculator, itertools.islice(draft_tokens, room), batch)
                draft = model_draft if model_draft.draft_tokens else draft
            draft.seconds = time.perf_counter() - began
        possible = generation.count_possible([draft_token.token for draft_token, _ in draft.draft_tokens])
        del draft.draft_tokens[possible:], draft.chances[possible:]
        return draft

    def _draft_while_it_pays(
        self, speculator: RequestSpeculator, draft_tokens: Iterator[DraftToken], batch: int
    ) -> Draft:
        """Take tokens from the drafting model until one more is expected to lower the tokens per second."""
        draft = Draft()
        costs = self.costs_of(batch)
        began = time.perf_counter()
        for count, draft_token in enumerate(draft_tokens, 1):
            draft.add(draft_token, speculator.model_calibration)
            if speculator.fixed_length is None:
                spent = time.perf_counter() - began
                step = costs.of(batch + count)
                rate = (batch + sum(draft.chances)) / (step + spent)  # expected tokens per second
                next_seconds = spent / count + costs.of_one_more(batch + count)
                if draft.chances[-1] * speculator.model_calibration.acceptance_rate < rate * next_seconds:
                    break
        return draft

    def _choose_lengths(self, drafts: Sequence[Draft], base_tokens: int, batch: int) -> None:
        """Set the drafts' lengths so as to maximize the step's expected tokens per second.

        The step has `base_tokens` tokens without these drafts. The likeliest draft tokens of all requests are taken
        first, up to one of the sizes to which the step would be padded anyway.
        """
        ranked = sorted(((chance, draft) for draft in drafts for chance in draft.chances), key=lambda each: -each[0])
        if not ranked:
            return
        room = max(0, MAX_STEP_TOKENS - base_tokens)
        expected = [*itertools.accumulate((chance for chance, _ in ranked[:room]), initial=base_tokens)]
        counts = {0, *(min(size - base_tokens, len(expected) - 1) for size in STEP_SIZES if size > base_tokens)}
        rates = {count: expected[count] / self.costs_of(batch).of(base_tokens + count) for count in sorted(counts)}
        for _, draft in ranked[: max(rates, key=rates.__getitem__)]:
            draft.length += 1

    def learn(self, speculator: RequestSpeculator, draft: Draft, sampled: Sequence[int], batch: int) -> None:
        """Update a request's calibrations and its drafting model's credit, given the tokens that a step sampled."""
        for (draft_token, calibration), token in zip(draft.draft_tokens, sampled, strict=False):
            if calibration:
                calibration.record(draft_token.confidence, draft_token.token == token)
        gain = CREDIT_PER_STEP
        if draft.seconds and (plain := self.costs_of(batch).of(batch)):
            extra_seconds = draft.seconds + self.costs_of(batch).of(batch + draft.length) - plain
            gain += max(0, len(sampled) - 1) - extra_seconds * batch / plain
        speculator.credit = min(speculator.credit + gain, MAX_CREDIT)
        speculator.paused = speculator.credit < (RESUME_CREDIT if speculator.paused else 0)
