"""Which guesses a step checks: as many as promise the most tokens for their time, which may be none.

The `Speculator` belongs to the model and a `Guesser` to one answer. For each step they make that answer a `Draft`.
"""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from qvl.engine.request import MOST_UNREAD, Request
from qvl.engine.sequence import Conversation
from qvl.engine.speculative.drafters import Drafter
from qvl.engine.speculative.estimates import Calibration, Guess, StepCosts
from qvl.engine.speculative.lookup import Lookup
from qvl_kernels import DIRECT_TOKENS

MOST_GUESSES = DIRECT_TOKENS - 1  # a larger step would round otherwise than a single token's
USUAL_MOST, USUAL_MOST_WITH_STATES = 15, 5  # for a recurrent model each guess needs a state of its own
STEP_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24)  # for one answer: those that the kernels' batches fill
PLAIN_EVERY = 32  # steps. Guessing is measured against plain decoding, so that must be timed now and then.
SURE_ENOUGH = 0.65  # a lookup's first guess with this chance spares the drafting model
# A drafting model has an account, in tokens' time. In debt it pauses, until an allowance has paid for a new try.
FIRST_CREDIT, NEW_TRY, MOST_CREDIT, ALLOWANCE = 1.5, 0.7, 4.0, 0.01


@dataclass
class Draft:
    """One answer's guesses for one step. The first `length` are checked, and any others only compared afterwards."""

    guesses: list[tuple[Guess, Calibration | None]] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)  # that a guess and all before it are right
    length: int = 0
    seconds: float = 0.0  # that a drafting model took

    @property
    def tokens(self) -> list[int]:
        return [guess.token for guess, _ in self.guesses[: self.length]]

    def add(self, guess: Guess, calibration: Calibration | None) -> None:
        chance = calibration.chance(guess.confidence) if calibration else guess.confidence
        self.chances.append(chance * (self.chances or [1.0])[-1])
        self.guesses.append((guess, calibration))


class Guesser:
    """One answer's drafters, and what it has learnt of them."""

    def __init__(self, request: Request) -> None:
        self.request, self.lookup = request, Lookup(request.prompt.keys, request.hints)
        self.of_lookup, self.of_model, self.credit = Calibration(), Calibration(), FIRST_CREDIT
        self.paused = False

    @property
    def fixed(self) -> int | None:
        return self.request.answer.settings.draft_tokens


class Speculator:
    def __init__(self, drafter: Drafter | None, most: int | None, exact: bool) -> None:
        self._exact, self._steps_with_guesses = exact, 0
        self._drafter, self._most, self.costs = drafter, most, StepCosts()

    def drafts(self, guessers: Sequence[Guesser], conversations: Sequence[Conversation]) -> list[Draft]:
        drafts = [self._draft(*each, len(guessers)) for each in zip(guessers, conversations, strict=True)]
        free = []
        for guesser, draft in zip(guessers, drafts, strict=True):
            if guesser.fixed is None:
                free.append(draft)
            else:
                draft.length = len(draft.guesses)
        self._choose_lengths(free, len(drafts) + sum(each.length for each in drafts), alone=len(drafts) == 1)
        self._steps_with_guesses = self._steps_with_guesses + 1 if any(each.length for each in drafts) else 0
        return drafts

    def _room(self, guesser: Guesser, conversation: Conversation, batch: int) -> int:
        """The most guesses that this answer may have. In fast mode the whole step must fit the direct path."""
        request = guesser.request
        if guesser.fixed is not None:
            wanted = guesser.fixed if self._exact else min(guesser.fixed, DIRECT_TOKENS // batch - 1)
        elif self.costs.of(batch) and self._steps_with_guesses < PLAIN_EVERY:
            usual = USUAL_MOST_WITH_STATES if conversation.cache.state_bytes else USUAL_MOST
            wanted = min(self._most or usual, DIRECT_TOKENS - batch)
        else:
            wanted = 0
        unread = MOST_UNREAD - 1 - request.events.qsize()
        return max(0, min(wanted, self._most or MOST_GUESSES, MOST_GUESSES, request.answer.tokens_left - 1, unread))

    def _draft(self, guesser: Guesser, conversation: Conversation, batch: int) -> Draft:
        """What a schema forces, and then what a lookup finds; or else what the drafting model expects."""
        draft, answer, room = Draft(), guesser.request.answer, self._room(guesser, conversation, batch)
        if not room:
            return draft
        for token in (forced := answer.forced_tokens()[:room]):
            draft.add(Guess(token, 1.0), None)
        for guess in itertools.islice(guesser.lookup.guesses(answer.tokens, forced), room - len(forced)):
            draft.add(guess, guesser.of_lookup)
        can_spare = guesser.fixed is None and (guesser.paused or max(draft.chances, default=0) >= SURE_ENOUGH)
        if self._drafter and conversation.trail and not forced and not can_spare:
            began = time.perf_counter()
            with conversation.drafting():
                conversation.trail.settle(conversation.keys)
                guesses = self._drafter.guesses(conversation.trail, conversation.keys, answer.tokens[-1])
                modelled = self._while_it_pays(guesser, itertools.islice(guesses, room), batch)
                draft = modelled if modelled.guesses else draft
            draft.seconds = time.perf_counter() - began
        possible = answer.count_possible([guess.token for guess, _ in draft.guesses])
        del draft.guesses[possible:], draft.chances[possible:]
        return draft

    def _while_it_pays(self, guesser: Guesser, guesses: Iterator[Guess], batch: int) -> Draft:
        draft, began = Draft(), time.perf_counter()
        for count, guess in enumerate(guesses, 1):
            draft.add(guess, guesser.of_model)
            if guesser.fixed is None:
                spent, step = time.perf_counter() - began, self.costs.of(batch + count)
                rate = (batch + sum(draft.chances)) / (step + spent)
                one_more = spent / count + (self.costs.of(batch + count + 2) - step) / 2
                if draft.chances[-1] * guesser.of_model.usual < rate * one_more:
                    break
        return draft

    def _choose_lengths(self, drafts: Sequence[Draft], sure: int, alone: bool) -> None:
        """The step has `sure` tokens without these. The likeliest guesses of all answers come first."""
        ranked = sorted(((chance, draft) for draft in drafts for chance in draft.chances), key=lambda each: -each[0])
        if not ranked:
            return
        gains = np.cumsum([sure, *(chance for chance, _ in ranked[: max(0, DIRECT_TOKENS - sure)])])
        counts = [count for count in range(len(gains)) if not alone or sure + count in STEP_SIZES]
        for _, draft in ranked[: max(counts, key=lambda count: gains[count] / self.costs.of(sure + count))]:
            draft.length += 1

    def learn(self, guesser: Guesser, draft: Draft, chosen: Sequence[int], batch: int) -> None:
        """`chosen` are the tokens that the step gave this answer."""
        for (guess, calibration), token in zip(draft.guesses, chosen, strict=False):
            if calibration:
                calibration.record(guess.confidence, guess.token == token)
        gain = ALLOWANCE
        if draft.seconds and (plain := self.costs.of(batch)):
            extra_seconds = draft.seconds + self.costs.of(batch + draft.length) - plain
            gain += max(0, len(chosen) - 1) - extra_seconds * batch / plain
        guesser.credit = min(guesser.credit + gain, MOST_CREDIT)
        guesser.paused = guesser.credit < (NEW_TRY if guesser.paused else 0)
