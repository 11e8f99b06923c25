"""Which guesses a step checks: as many as promise the most tokens for their time, which may be none.

The `Speculator` belongs to the model and a `RequestSpeculator` to one answer. For each step they make that answer a `Draft`.
"""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from qvl.engine.request import MAX_UNREAD, GenerationRequest
from qvl.engine.sequence import SequenceState
from qvl.engine.speculative.drafters import Drafter
from qvl.engine.speculative.estimates import Calibration, DraftToken, StepCosts
from qvl.engine.speculative.lookup import PromptLookup
from qvl_kernels import GEMV_TOKENS

MAX_DRAFT_TOKENS = GEMV_TOKENS - 1  # a larger step would round otherwise than a single token's
# for a recurrent model each guess needs a state of its own
DEFAULT_MAX_DRAFT_TOKENS = 15
DEFAULT_MAX_DRAFT_TOKENS_RECURRENT = 5
STEP_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24)  # for one answer: those that the kernels' batches fill
PLAIN_EVERY = 32  # steps. Guessing is measured against plain decoding, so that must be timed now and then.
SURE_ENOUGH = 0.65  # a lookup's first guess with this chance spares the drafting model
# A drafting model has an account, in tokens' time. In debt it pauses, until an allowance has paid for a new try.
FIRST_CREDIT = 1.5
NEW_TRY = 0.7
MAX_CREDIT = 4.0
ALLOWANCE = 0.01


@dataclass
class Draft:
    """One answer's guesses for one step. The first `length` are checked, and any others only compared afterwards."""

    draft_tokens: list[tuple[DraftToken, Calibration | None]] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that a guess and all before it are right
    length: int = 0
    seconds: float = 0.0  # that a drafting model took

    @property
    def tokens(self) -> list[int]:
        return [draft_token.token for draft_token, _ in self.draft_tokens[: self.length]]

    def add(self, draft_token: DraftToken, calibration: Calibration | None) -> None:
        chance = calibration.chance(draft_token.confidence) if calibration else draft_token.confidence
        self.chances.append(chance * (self.chances or [1.0])[-1])
        self.draft_tokens.append((draft_token, calibration))


class RequestSpeculator:
    """One answer's drafters, and what it has learnt of them."""

    def __init__(self, request: GenerationRequest) -> None:
        self.request = request
        self.lookup = PromptLookup(request.prompt.keys, request.hints)
        self.of_lookup = Calibration()
        self.of_model = Calibration()
        self.credit = FIRST_CREDIT
        self.paused = False

    @property
    def fixed(self) -> int | None:
        return self.request.generation.settings.draft_tokens


class Speculator:
    def __init__(self, drafter: Drafter | None, maximum: int | None, exact: bool) -> None:
        self._exact = exact
        self._steps_with_drafts = 0
        self._drafter = drafter
        self._max_draft_tokens = maximum
        self.costs = StepCosts()

    def drafts(self, speculators: Sequence[RequestSpeculator], sequences: Sequence[SequenceState]) -> list[Draft]:
        drafts = [self._draft(*each, len(speculators)) for each in zip(speculators, sequences, strict=True)]
        free = []
        for speculator, draft in zip(speculators, drafts, strict=True):
            if speculator.fixed is None:
                free.append(draft)
            else:
                draft.length = len(draft.draft_tokens)
        self._choose_lengths(free, len(drafts) + sum(each.length for each in drafts), alone=len(drafts) == 1)
        self._steps_with_drafts = self._steps_with_drafts + 1 if any(each.length for each in drafts) else 0
        return drafts

    def _room(self, speculator: RequestSpeculator, sequence: SequenceState, batch: int) -> int:
        """The most guesses that this answer may have. In fast mode the whole step must fit the direct path."""
        request = speculator.request
        if speculator.fixed is not None:
            wanted = speculator.fixed if self._exact else min(speculator.fixed, GEMV_TOKENS // batch - 1)
        elif self.costs.of(batch) and self._steps_with_drafts < PLAIN_EVERY:
            usual = DEFAULT_MAX_DRAFT_TOKENS_RECURRENT if sequence.cache.state_bytes else DEFAULT_MAX_DRAFT_TOKENS
            wanted = min(self._max_draft_tokens or usual, GEMV_TOKENS - batch)
        else:
            wanted = 0
        unread = MAX_UNREAD - 1 - request.messages.qsize()
        return max(
            0,
            min(
                wanted,
                self._max_draft_tokens or MAX_DRAFT_TOKENS,
                MAX_DRAFT_TOKENS,
                request.generation.tokens_left - 1,
                unread,
            ),
        )

    def _draft(self, speculator: RequestSpeculator, sequence: SequenceState, batch: int) -> Draft:
        """What a schema forces, and then what a lookup finds; or else what the drafting model expects."""
        draft = Draft()
        generation = speculator.request.generation
        room = self._room(speculator, sequence, batch)
        if not room:
            return draft
        for token in (forced := generation.forced_tokens()[:room]):
            draft.add(DraftToken(token, 1.0), None)
        for draft_token in itertools.islice(
            speculator.lookup.draft_tokens(generation.tokens, forced), room - len(forced)
        ):
            draft.add(draft_token, speculator.of_lookup)
        can_spare = speculator.fixed is None and (speculator.paused or max(draft.chances, default=0) >= SURE_ENOUGH)
        if self._drafter and sequence.draft_state and not forced and not can_spare:
            began = time.perf_counter()
            with sequence.drafting():
                sequence.draft_state.settle(sequence.keys)
                draft_tokens = self._drafter.draft_tokens(sequence.draft_state, sequence.keys, generation.tokens[-1])
                modelled = self._while_it_pays(speculator, itertools.islice(draft_tokens, room), batch)
                draft = modelled if modelled.draft_tokens else draft
            draft.seconds = time.perf_counter() - began
        possible = generation.count_possible([draft_token.token for draft_token, _ in draft.draft_tokens])
        del draft.draft_tokens[possible:], draft.chances[possible:]
        return draft

    def _while_it_pays(self, speculator: RequestSpeculator, draft_tokens: Iterator[DraftToken], batch: int) -> Draft:
        draft = Draft()
        began = time.perf_counter()
        for count, draft_token in enumerate(draft_tokens, 1):
            draft.add(draft_token, speculator.of_model)
            if speculator.fixed is None:
                spent = time.perf_counter() - began
                step = self.costs.of(batch + count)
                rate = (batch + sum(draft.chances)) / (step + spent)
                one_more = spent / count + (self.costs.of(batch + count + 2) - step) / 2
                if draft.chances[-1] * speculator.of_model.usual < rate * one_more:
                    break
        return draft

    def _choose_lengths(self, drafts: Sequence[Draft], sure: int, alone: bool) -> None:
        """The step has `sure` tokens without these. The likeliest guesses of all answers come first."""
        ranked = sorted(((chance, draft) for draft in drafts for chance in draft.chances), key=lambda each: -each[0])
        if not ranked:
            return
        gains = np.cumsum([sure, *(chance for chance, _ in ranked[: max(0, GEMV_TOKENS - sure)])])
        counts = [count for count in range(len(gains)) if not alone or sure + count in STEP_SIZES]
        for _, draft in ranked[: max(counts, key=lambda count: gains[count] / self.costs.of(sure + count))]:
            draft.length += 1

    def learn(self, speculator: RequestSpeculator, draft: Draft, chosen: Sequence[int], batch: int) -> None:
        """`chosen` are the tokens that the step gave this answer."""
        for (draft_token, calibration), token in zip(draft.draft_tokens, chosen, strict=False):
            if calibration:
                calibration.record(draft_token.confidence, draft_token.token == token)
        gain = ALLOWANCE
        if draft.seconds and (plain := self.costs.of(batch)):
            extra_seconds = draft.seconds + self.costs.of(batch + draft.length) - plain
            gain += max(0, len(chosen) - 1) - extra_seconds * batch / plain
        speculator.credit = min(speculator.credit + gain, MAX_CREDIT)
        speculator.paused = speculator.credit < (NEW_TRY if speculator.paused else 0)
