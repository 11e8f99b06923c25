"""The scheduler: the one generation loop, with continuous batching and chunked prefill.

Requests join and leave the batch between steps:

    waiting -> prefill (pictures and prompt, in short steps) -> decode (one or more tokens a step, batched) -> ended
        ^------------------- preempted, when memory runs short ------'

A scoring request ends after its prefill. The loop runs on a thread of its own, which lives only while there is work.
So Ctrl-C reaches a caller that is merely waiting, and cannot leave a batch half advanced.
"""

import atexit
import contextlib
import contextvars
import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np

from qvl.engine.request import GenerationRequest, Request, ScoringRequest
from qvl.engine.runner import ModelRunner
from qvl.engine.sequence import SequenceState
from qvl.engine.speculative.speculator import Draft, RequestSpeculator, Speculator
from qvl.engine.steps import Steps
from qvl.errors import QvlError, TimedOut
from qvl.files.stamps import Stamp
from qvl.outputs.events import Failed, LogitRows
from qvl.outputs.sampler import Sampling
from qvl_kernels.pool import close_pools

log = logging.getLogger("qvl")

SHORT_PROMPT_TOKENS = 256  # a request with no more to prefill, and no picture to encode, need not wait behind a page
MAX_PREFILL_CREDIT = 0.4  # seconds; however long a decode step took, prefill gets no more than this before the next
CLOSED = "the model was closed; load it again"


class _Released:
    """Takes the place of a closed model's parts, so that a late call from any thread gets a clear error."""

    def __getattr__(self, name: str) -> NoReturn:
        raise QvlError(CLOSED)


RELEASED: Any = _Released()


class LoopDied(QvlError):
    """The scheduler failed outside any one request, the weights were overwritten, or the model was closed."""


@dataclass(eq=False)
class _RequestState:
    """The scheduler's own record of a request."""

    request: Request
    is_short: bool = False  # see `SHORT_PROMPT_TOKENS`
    sequence: SequenceState | None = None  # None while the request waits
    prefill: Steps[np.ndarray | None] | None = None  # the steps that remain of its prefill
    reserved: int = 0  # bytes that its prefill may take; the system counts them only once they are touched

    @property
    def generation_request(self) -> GenerationRequest:
        """The request, once it has reached decoding, which a scoring request never does."""
        assert isinstance(self.request, GenerationRequest)
        return self.request

    @cached_property
    def speculator(self) -> RequestSpeculator:
        return RequestSpeculator(self.generation_request)

    @property
    def active(self) -> bool:
        """Whether it is admitted, and not stalled by a slow reader."""
        return self.sequence is not None and not self.request.stalled


class Scheduler:
    """Admits requests as memory allows, and shares time between steps of prefill and batched steps of decoding."""

    def __init__(self, runner: ModelRunner, speculator: Speculator, parallel: int, stamps: Sequence[Stamp]) -> None:
        self._stamps = stamps
        self._speculator = speculator
        self._runner = runner
        self._memory = runner.memory
        self.parallel = parallel
        self.fault: LoopDied | None = None
        self._arrivals: deque[Request] = deque()
        self._states: list[_RequestState] = []  # oldest first
        self._lock = threading.Lock()
        self._running = threading.Lock()
        self._woken = False
        self._thread: threading.Thread | None = None
        self._prefill_lead = 0.0  # the seconds that prefill has had beyond what decoding has had
        self._short_of_memory = False  # then nothing is admitted until a request has left, or none is active
        self._prefill_turn = 0
        _schedulers.add(self)

    # Any thread may call these.

    def submit(self, request: Request) -> None:
        if isinstance(request, ScoringRequest):
            request.context = contextvars.copy_context()
        else:
            self._runner.compile_for(request.prompt)
        with self._lock:
            if self.fault:
                raise LoopDied(*self.fault.args)
            self._arrivals.append(request)
        self.wake()

    def wake(self) -> None:
        """Start the loop if it has work. Call this when a request arrives, is cancelled or is no longer stalled."""
        with self._lock:
            self._woken = True
            if (self._arrivals or self._states) and not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, name="qvl-loop", daemon=True)
                self._thread.start()

    def counts(self) -> tuple[int, int]:
        """Return how many requests are running, and how many are waiting."""
        states = list(self._states)
        running = sum(state.sequence is not None for state in states)
        return running, len(states) - running + len(self._arrivals)

    def stop(self, reason: str) -> None:
        """Fail every request and wait for the loop, which must leave compiled code before Python frees that."""
        requests = self._requests()
        for request in requests:
            request.cancelled = True
        if (thread := self._thread) and thread.is_alive():
            thread.join()
        for request in requests:  # a later exit handler may wait for a thread that waits for these
            request.send(Failed(QvlError(reason)))

    def close(self) -> None:
        """Stop for good, and let go of the model. The kernels' threads end with the last model that is open."""
        with self._lock:
            self.fault = LoopDied(CLOSED)
        self.stop(CLOSED)
        with self._running:
            self._fail_all(self.fault)
            self._runner = self._memory = self._speculator = RELEASED
        _schedulers.discard(self)
        if not _schedulers:
            close_pools()

    def reset_after_fork(self) -> None:
        """Fail the parent's requests in a forked child. It has no loop, and they may be in the middle of a step."""
        self._lock = threading.Lock()
        self._running = threading.Lock()
        self._thread = None
        for request in self._requests():
            request.notify = None
        self._fail_all(QvlError("this answer was begun before the process forked; ask again"))

    def _requests(self) -> list[Request]:
        return [*list(self._arrivals), *(state.request for state in list(self._states))]

    def _fail_all(self, error: QvlError) -> None:
        requests = self._requests()
        self._states = []
        self._arrivals.clear()
        for request in requests:
            with contextlib.suppress(Exception):
                request.send(Failed(type(error)(*error.args)))

    # The loop.

    def _run(self) -> None:
        try:
            with self._running:  # Ctrl-C in `wake` can leave a second thread that it has not seen start
                while self._step() or not self._may_exit():
                    pass
        except BaseException as error:
            if not isinstance(error, LoopDied):
                log.exception("the generation loop died")
                error = LoopDied(
                    f"the generation loop died with {type(error).__name__}; load the model again, and report this"
                )
            with self._lock:
                self.fault = LoopDied(*error.args)
                self._fail_all(self.fault)

    def _check_weights(self) -> None:
        """Raise `LoopDied` if a memory-mapped file has been overwritten, which changes the weights."""
        for stamp in self._stamps:
            if stamp.overwritten:
                raise LoopDied(
                    f"{stamp.path} was overwritten while the model was loaded from it; load it again. To replace a "
                    "model that is in use, move the new file over it, and do not copy it"
                )

    def _may_exit(self) -> bool:
        """Return whether the idle thread may end, which it may if `wake` has not been called since the last check."""
        with self._lock:
            woken = self._woken
            self._woken = False
            if not woken:
                self._thread = None
            return not woken

    def _step(self) -> bool:
        """Run one step of prefill or of decoding, and return whether there was one to run.

        While there is both to do decoding gets at least half of the time, unless all requests run in the background.
        Then prefill goes first, so that the decode batches are as large as possible.
        """
        self._check_weights()
        self._take_arrivals()
        for state in [state for state in self._states if state.request.cancelled]:
            with self._guarding(state):
                self._end(state)
        for state in [state for state in self._states if state.request.deadline < time.monotonic()]:
            with self._guarding(state):
                raise TimedOut("the answer was stopped at its timeout; raise that, or ask for less")
        self._admit()
        active = [state for state in self._states if state.active]
        prefilling = [state for state in active if state.prefill]
        decoding = [state for state in active if not state.prefill]
        interactive = bool(decoding) and not all(state.request.background for state in active)
        began = time.perf_counter()
        if prefilling and not (interactive and self._prefill_lead > 0):
            self._prefill_turn += 1
            self._prefill(prefilling[self._prefill_turn % len(prefilling)])
            self._prefill_lead = self._prefill_lead + time.perf_counter() - began if interactive else 0.0
        elif decoding:
            self._decode(self._make_room_to_decode(decoding))
            self._prefill_lead = max(self._prefill_lead - (time.perf_counter() - began), -MAX_PREFILL_CREDIT)
        return bool(active)

    @contextlib.contextmanager
    def _guarding(self, state: _RequestState) -> Iterator[None]:
        """Make any exception fail this request alone."""
        try:
            yield
        except BaseException as error:
            self._fail(state, error)

    def _fail(self, state: _RequestState, error: BaseException) -> None:
        """End a request with an error. Its sequence does not enter the prefix cache."""
        self._check_weights()  # if they have changed, that is the cause, and it is not this request's alone
        self._remove(state)
        state.request.send(Failed(error))

    # Admission and memory.

    def _take_arrivals(self) -> None:
        while self._arrivals:
            state = _RequestState(self._arrivals[0])
            self._states.append(state)
            self._arrivals.popleft()  # only now, so that other threads find the request in one list or the other
            with self._guarding(state):
                prompt = state.request.prompt
                cached = self._runner.new_sequence(state.request)
                uncached = len(prompt) - len(cached.token_keys)
                state.is_short = uncached <= SHORT_PROMPT_TOKENS and not self._runner.views_to_encode(cached, prompt)

    def _admit(self) -> None:
        """Start waiting requests, oldest first.

        Only one short and one long request prefill at a time, so a second request about a picture finds it cached.
        """
        for state in [state for state in self._states if state.sequence is None and not state.request.stalled]:
            active = [each for each in self._states if each.active]
            if len(active) >= self.parallel or (active and self._short_of_memory):
                return
            if not any(each.prefill and each.is_short == state.is_short for each in active):
                with self._guarding(state):
                    self._start(state)

    def _start(self, state: _RequestState) -> None:
        """Start prefill for a waiting request.

        If memory is short, preempt a stalled stream or wait for a running one. If there is neither, end the request.
        """
        request = state.request
        sequence = self._runner.new_sequence(request)
        needed = self._runner.request_bytes(sequence, request)
        held = sum(each.sequence.cache.bytes + each.reserved for each in self._states if each.sequence)
        fits = needed <= self._memory.obtainable + held
        while fits and not self._free(needed):
            holders = [each for each in self._states if each.sequence]
            # A scoring request stalls only briefly, after each block, and would have to start again from its beginning.
            if streams := [each for each in holders if each.request.streams and not each.active]:
                self._preempt(streams[-1])
            elif holders:
                self._short_of_memory = True
                return
            else:
                fits = False
        if fits:
            state.sequence = sequence
            state.reserved = needed
            state.prefill = self._run_prefill(request, sequence)
            self._short_of_memory = False
        elif isinstance(request, GenerationRequest) and request.generation.tokens:
            self._cut_off(state)
        else:
            raise self._memory.refusal(needed, len(request.prompt))

    def _free(self, needed: int) -> bool:
        """Evict cache entries until `needed` bytes are free beyond all reservations. Return whether they are."""
        needed += sum(state.reserved for state in self._states)
        if not self._memory.can_spare(needed):
            for state in self._states:
                if state.sequence:
                    state.sequence.cache.drop_spares()
        return self._memory.free(needed)

    def _make_room_to_decode(self, decoding: list[_RequestState]) -> list[_RequestState]:
        """Preempt requests until the others have memory for one more token, and return those others.

        Stalled requests go first, then the newest. The oldest is preempted last, so it always makes progress.
        """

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

    def _preempt(self, state: _RequestState) -> None:
        """Drop a request's KV cache and make it wait. It keeps its tokens and its sampler, and is recomputed later."""
        log.info("memory is short, so a request is preempted: it is set aside until another has ended")
        self._release(state)
        state.is_short = False
        self._short_of_memory = True

    # Prefill.

    def _run_prefill(self, request: Request, sequence: SequenceState) -> Steps[np.ndarray | None]:
        """Yield between the steps of a request's prefill. Return the logits for an answer's first token."""
        if isinstance(request, GenerationRequest):
            if not request.generation.tokens:
                request.cached_tokens = len(sequence.token_keys)
            logits = yield from self._runner.prefill(
                sequence, request.prompt_so_far(), request.timings, request.progress
            )
            # A batch runs many requests at once. If each kept its checkpoints, they would exceed the cache's limit.
            if request.background:
                sequence.cache.release_checkpoints()
            return logits
        assert isinstance(request, ScoringRequest)
        blocks = 0
        rows = 0
        for block in self._runner.score(sequence, request):
            if block is not None:
                blocks += 1
                rows += len(block)
                if blocks > request.blocks_sent:  # after a preemption, the first have already been sent
                    request.blocks_sent = blocks
                    request.send(LogitRows(block))
            if rows < request.rows:
                yield
        return None

    def _prefill(self, state: _RequestState) -> None:
        """Run one step of a request's prefill."""
        assert state.prefill
        request = state.request
        with self._guarding(state):
            try:
                if isinstance(request, ScoringRequest):
                    request.context.run(next, state.prefill)
                else:
                    next(state.prefill)
            except StopIteration as end:
                state.prefill = None
                state.reserved = 0
                if isinstance(request, ScoringRequest):
                    self._finish(state)
                else:
                    self._sample({state: state.generation_request.extend([end.value])}, time.perf_counter())

    # Decoding.

    def _decode(self, states: list[_RequestState]) -> None:
        """Run one forward pass over the last token and the draft tokens of every request, and sample from it."""
        if not states:
            return
        began = time.perf_counter()
        sequences = [state.sequence for state in states if state.sequence]
        try:
            drafts = self._drafts(states, sequences)
            tokens = [
                [state.generation_request.generation.tokens[-1], *draft.tokens]
                for state, draft in zip(states, drafts, strict=True)
            ]
            forward_began = time.perf_counter()
            rows = self._runner.decode(sequences, tokens)
        except BaseException:  # each KV cache is unchanged or marked as spoilt, so each request can retry alone
            if len(states) == 1:
                with self._guarding(states[0]):
                    raise
            else:
                for state in states:
                    self._decode([state])
            return
        seconds = time.perf_counter() - forward_began - self._runner.decoder.recording_seconds
        if any(state.speculator.fixed_length is None for state in states):
            self._speculator.costs_of(len(states)).record(sum(map(len, tokens)), seconds)
        steps = zip(states, drafts, rows, strict=True)
        self._sample({state: self._verify(state, draft, logits, len(states)) for state, draft, logits in steps}, began)

    def _sample(self, samplings: dict[_RequestState, Sampling[Any]], began: float) -> None:
        """Run the requests' samplings side by side, then end the answers that are complete.

        Each request's time of decoding gains all the seconds since the step `began`.
        """
        tokens: dict[_RequestState, Any] = dict.fromkeys(samplings)  # None starts a generator
        while tokens:
            draws = {}
            for state, token in tokens.items():
                try:
                    draws[state] = samplings[state].send(token)
                except StopIteration:
                    pass
                except BaseException as error:
                    self._fail(state, error)
            tokens = {}
            try:
                tokens = dict(zip(draws, self._runner.samplers.sample([*draws.values()]), strict=True))
            except BaseException as error:
                for state in draws:
                    self._fail(state, error)
        seconds = time.perf_counter() - began
        for state in samplings:
            state.generation_request.timings.decode += seconds
            if state.sequence and state.generation_request.generation.finish_reason:
                with self._guarding(state):
                    self._finish(state)

    def _drafts(self, states: list[_RequestState], sequences: list[SequenceState]) -> list[Draft]:
        """Return each request's draft tokens. If memory is short there are none: nothing is evicted for a draft."""
        drafts = self._speculator.drafts([state.speculator for state in states], sequences)
        pairs = zip(sequences, drafts, strict=True)
        needed = sum(each.cache.bytes_to_verify(1 + draft.length) for each, draft in pairs if draft.length)
        if needed and not self._memory.can_spare(2 * needed + sum(state.reserved for state in self._states)):
            for draft in drafts:
                draft.length = 0
        return drafts

    def _verify(self, state: _RequestState, draft: Draft, rows: Iterable[np.ndarray], batch: int) -> Sampling[None]:
        """Sample from a request's rows of logits, and roll its KV cache back past any rejected draft tokens."""
        assert state.sequence
        generation = state.generation_request.generation
        known = len(generation.tokens)
        state.generation_request.timings.decode_steps += 1
        accepted = yield from state.generation_request.extend(rows, draft.tokens)
        state.sequence.rollback(draft.length - accepted)
        self._runner.done["decoded"] += accepted
        self._speculator.learn(state.speculator, draft, generation.tokens[known:], batch)

    # Ending requests.

    def _cut_off(self, state: _RequestState) -> None:
        """End an answer early because there is no memory for its next token."""
        generation = state.generation_request.generation
        log.warning("the answer ends here, after %d tokens: there is no memory for more", len(generation.tokens))
        with self._guarding(state):
            state.request.send(generation.cut_off())
            self._finish(state)

    def _finish(self, state: _RequestState) -> None:
        self._check_weights()
        self._end(state)
        state.request.send(None)

    def _end(self, state: _RequestState) -> None:
        """Remove a finished or cancelled request. An answer's sequence enters the prefix cache, for the next turn."""
        if state.sequence and isinstance(state.request, GenerationRequest):
            self._runner.cache_prefix(state.sequence)
        self._remove(state)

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
def _stop_all_at_exit() -> None:
    for scheduler in list(_schedulers):
        scheduler.stop("the program is ending; wait for the answer before it exits")


def _reset_all_after_fork() -> None:
    for scheduler in list(_schedulers):
        scheduler.reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all_after_fork)
