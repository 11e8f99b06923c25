"""The generation loop. Every answer comes from here, and requests join and leave between its steps.

    waiting -> reading (pictures and prompt, in steps) -> writing (a token or more a step, in one batch) -> ended
        ^---------------------- set aside, when memory runs short ----'

It runs on a thread of its own, which lives only while there is work. So Ctrl-C reaches a caller that is merely
waiting, and cannot leave a batch half advanced.
"""

import atexit
import contextlib
import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from qvl.engine.request import Request
from qvl.engine.runner import ModelRunner
from qvl.engine.sequence import SequenceState
from qvl.engine.speculative.speculator import Draft, RequestSpeculator, Speculator
from qvl.engine.steps import Steps
from qvl.errors import QvlError

log = logging.getLogger("qvl")

SHORT_PROMPT_TOKENS = 256  # a request with no more to read, and no picture to encode, need not wait behind a page
MAX_DEBT = 0.4  # seconds; however long a step of writing took, reading gets no more than this before the next


class LoopDied(QvlError):
    pass


@dataclass(eq=False)
class _RequestState:
    """The loop's own record of a request."""

    request: Request
    is_short: bool = False
    sequence: SequenceState | None = None  # None while it waits
    prefill: Steps[np.ndarray] | None = None
    reserved: int = 0  # bytes that its reading may take. The system counts them only once they are touched.

    @cached_property
    def speculator(self) -> RequestSpeculator:
        return RequestSpeculator(self.request)

    @property
    def active(self) -> bool:
        return self.sequence is not None and not self.request.stalled


class Scheduler:
    def __init__(self, runner: ModelRunner, speculator: Speculator, parallel: int) -> None:
        self._speculator = speculator
        self._runner = runner
        self._memory = runner.memory
        self.parallel = parallel
        self.fault: LoopDied | None = None
        self._arrivals: deque[Request] = deque()
        self._states: list[_RequestState] = []  # oldest first
        self._lock = threading.Lock()
        self._running = threading.Lock()
        self._stirred = False
        self._thread: threading.Thread | None = None
        self._owed = 0.0  # seconds that reading has had, beyond what writing has
        self._short_of_memory = False  # then nothing is admitted until a request has left, or none is active
        self._prefill_steps = 0
        _schedulers.add(self)

    # For any thread.

    def submit(self, request: Request) -> None:
        self._runner.compile_for(request.prompt)
        with self._lock:
            if self.fault:
                raise LoopDied(*self.fault.args)
            self._arrivals.append(request)
        self.wake()

    def wake(self) -> None:
        """Something may have become possible: a request has come, or a stalled reader has read."""
        with self._lock:
            self._stirred = True
            if (self._arrivals or self._states) and not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, name="qvl-loop", daemon=True)
                self._thread.start()

    def counts(self) -> tuple[int, int]:
        """How many requests are running, and how many waiting."""
        states = list(self._states)
        running = sum(state.sequence is not None for state in states)
        return running, len(states) - running + len(self._arrivals)

    def _requests(self) -> list[Request]:
        return [*list(self._arrivals), *(state.request for state in list(self._states))]

    def _fail_all(self, error: QvlError) -> None:
        requests = self._requests()
        self._states = []
        self._arrivals.clear()
        for request in requests:
            with contextlib.suppress(Exception):
                request.send(type(error)(*error.args))

    # The loop.

    def _run(self) -> None:
        try:
            with self._running:  # Ctrl-C in `wake` can leave a thread that it has not seen start
                while self._step() or not self._rests():
                    pass
        except BaseException as error:
            log.exception("the generation loop died")
            with self._lock:
                self.fault = LoopDied(f"the generation loop died ({error!r}); load the model again, and report this")
                self._fail_all(self.fault)

    def _rests(self) -> bool:
        with self._lock:
            stirred = self._stirred
            self._stirred = False
            if not stirred:
                self._thread = None
            return not stirred

    def _step(self) -> bool:
        """One step of reading or of writing. While there is both to do, writing gets half of the time or more."""
        self._take_arrivals()
        for state in [state for state in self._states if state.request.cancelled]:
            with self._guarding(state):
                self._end(state)
        self._admit()
        prefilling = [state for state in self._states if state.prefill]
        decoding = [state for state in self._states if state.active and not state.prefill]
        watched = bool(decoding) and not all(state.request.background for state in (*prefilling, *decoding))
        began = time.perf_counter()
        if prefilling and not (watched and self._owed > 0):
            self._prefill_steps += 1
            self._prefill(prefilling[self._prefill_steps % len(prefilling)])
            self._owed = self._owed + time.perf_counter() - began if watched else 0.0
        elif decoding:
            self._decode(self._with_room(decoding))
            self._owed = max(self._owed - (time.perf_counter() - began), -MAX_DEBT)
        return bool(prefilling or decoding)

    @contextlib.contextmanager
    def _guarding(self, state: _RequestState) -> Iterator[None]:
        """Whatever goes wrong is this request's own. Nothing of it is cached."""
        try:
            yield
        except BaseException as error:
            self._remove(state)
            state.request.send(error)

    def _take_arrivals(self) -> None:
        while self._arrivals:
            self._states.append(state := _RequestState(self._arrivals[0]))
            self._arrivals.popleft()
            with self._guarding(state):
                prompt = state.request.prompt
                start = self._memory.prefixes.match(prompt)
                unread = len(prompt) - len(start.keys)
                state.is_short = unread <= SHORT_PROMPT_TOKENS and not self._runner.views_to_encode(start, prompt)

    def _admit(self) -> None:
        """One brief request and one other read at a time, so a second request for a picture finds the first's work."""
        for state in [state for state in self._states if state.sequence is None and not state.request.stalled]:
            active = [each for each in self._states if each.active]
            if len(active) >= self.parallel or (active and self._short_of_memory):
                return
            if not any(each.prefill and each.is_short == state.is_short for each in active):
                with self._guarding(state):
                    self._start(state)

    def _start(self, state: _RequestState) -> None:
        """Or leave it waiting for another's memory, or refuse it if there is nobody to wait for."""
        request = state.request
        prompt = request.prompt.followed_by(request.generation.tokens)  # it has some if it was set aside
        sequence = self._memory.prefixes.match(prompt)
        drafter = self._runner.drafter if request.generation.settings.draft_tokens != 0 else None
        sequence.draft_state = (sequence.draft_state or drafter.new_draft_state()) if drafter else None
        needed = self._runner.prefill_bytes(sequence, prompt)
        held = sum(each.sequence.cache.bytes + each.reserved for each in self._states if each.sequence)
        possible = needed <= self._memory.obtainable + held
        while possible and not self._free(needed):
            if stalled := [each for each in self._states if each.sequence and not each.active]:
                self._preempt(stalled[-1])
            elif any(each.active for each in self._states):
                self._short_of_memory = True
                return
            else:
                possible = False
        if possible:
            if not request.generation.tokens:
                request.cached_tokens = len(sequence.keys)
            state.sequence = sequence
            state.reserved = needed
            self._short_of_memory = False
            state.prefill = self._runner.prefill(sequence, prompt, request.timings)
        elif request.generation.tokens:
            self._cut_off(state)
        else:
            raise self._memory.refusal(needed, len(prompt))

    def _free(self, needed: int) -> bool:
        needed += sum(state.reserved for state in self._states)
        if not self._memory.can_spare(needed):
            for state in self._states:
                if state.sequence:
                    state.sequence.cache.drop_spares()
        return self._memory.free(needed)

    def _with_room(self, decoding: list[_RequestState]) -> list[_RequestState]:
        """Those that memory allows one more token. The oldest request is the last to give way, so it always goes on."""

        def growth() -> int:
            caches = [state.sequence.cache for state in decoding if state.sequence]
            return sum(cache.bytes_to_hold(cache.length + 1) for cache in caches)

        while (needed := growth()) and not self._free(2 * needed):
            holders = [state for state in self._states if state.sequence]
            if len(holders) > 1:
                self._preempt(([state for state in holders if not state.active] or holders)[-1])
            else:
                self._cut_off(holders[0])
        return [state for state in decoding if state.sequence]

    def _prefill(self, state: _RequestState) -> None:
        assert state.prefill
        with self._guarding(state):
            try:
                next(state.prefill)
            except StopIteration as end:
                state.prefill = None
                state.reserved = 0
                state.request.extend([end.value])
                self._end_if_finished(state)

    def _decode(self, states: list[_RequestState]) -> None:
        if not states:
            return
        began = time.perf_counter()
        sequences = [state.sequence for state in states if state.sequence]
        try:
            drafts = self._drafts(states, sequences)
            tokens = [
                [state.request.generation.tokens[-1], *draft.tokens]
                for state, draft in zip(states, drafts, strict=True)
            ]
            stepping = time.perf_counter()
            rows = self._runner.decode(sequences, tokens)
        except BaseException:  # each cache is as it was, or knows that it is spoilt, so each can try alone
            if len(states) == 1:
                with self._guarding(states[0]):
                    raise
            else:
                for state in states:
                    self._decode([state])
            return
        ended = time.perf_counter()
        self._speculator.costs.record(sum(map(len, tokens)), ended - stepping)
        for state, draft, logits in zip(states, drafts, rows, strict=True):
            state.request.timings.decode += ended - began
            state.request.timings.decode_steps += 1
            with self._guarding(state):
                self._verify(state, draft, logits, len(states))

    def _drafts(self, states: list[_RequestState], sequences: list[SequenceState]) -> list[Draft]:
        """Nothing gives way to a guess when memory is short."""
        drafts = self._speculator.drafts([state.speculator for state in states], sequences)
        pairs = zip(sequences, drafts, strict=True)
        needed = sum(each.cache.bytes_to_try(1 + draft.length) for each, draft in pairs if draft.length)
        if needed and not self._memory.can_spare(2 * needed + sum(state.reserved for state in self._states)):
            for draft in drafts:
                draft.length = 0
        return drafts

    def _verify(self, state: _RequestState, draft: Draft, rows: np.ndarray, batch: int) -> None:
        assert state.sequence
        request = state.request
        known = len(state.request.generation.tokens)
        right = request.extend(map(self._runner.finite, rows), draft.tokens)
        state.sequence.rollback(draft.length - right)
        self._runner.done["decoded"] += right
        self._speculator.learn(state.speculator, draft, request.generation.tokens[known:], batch)
        self._end_if_finished(state)

    def _end_if_finished(self, state: _RequestState) -> None:
        if state.request.generation.finish_reason:
            self._end(state)

    def _cut_off(self, state: _RequestState) -> None:
        generation = state.request.generation
        log.warning("the answer ends here, after %d tokens: there is no memory for more", len(generation.tokens))
        with self._guarding(state):
            state.request.send(generation.cut_off())
            self._end(state)

    def _preempt(self, state: _RequestState) -> None:
        """It keeps its tokens and its random stream, and is read again when there is room."""
        log.info("memory is short, so a request is set aside until another has ended")
        self._release(state)
        state.is_short = False
        self._short_of_memory = True

    def _end(self, state: _RequestState) -> None:
        if state.sequence:
            self._runner.cache_prefix(state.sequence)
        self._remove(state)
        if state.request.generation.finish_reason:
            state.request.send(None)

    def _remove(self, state: _RequestState) -> None:
        self._release(state)
        self._states = [each for each in self._states if each is not state]
        self._short_of_memory = False

    def _release(self, state: _RequestState) -> None:
        if state.prefill:
            state.prefill.close()
        state.sequence = None
        state.prefill = None
        state.reserved = 0


_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """The loops must have left the compiled code before the interpreter frees it."""
    for scheduler in list(_schedulers):
        for request in (requests := scheduler._requests()):
            request.cancelled = True
        if (thread := scheduler._thread) and thread.is_alive():
            thread.join()
        for request in requests:  # a later exit handler may wait for whoever waits for these
            request.send(QvlError("the program is ending; wait for the answer before it exits"))


def _start_anew() -> None:
    """A forked child has no loop, and its parent's requests may be in the middle of a step."""
    for scheduler in list(_schedulers):
        scheduler._lock = threading.Lock()
        scheduler._running = threading.Lock()
        scheduler._thread = None
        for request in scheduler._requests():
            request.notify = lambda: None
        scheduler._fail_all(QvlError("this answer was begun before the process forked; ask again"))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_anew)
