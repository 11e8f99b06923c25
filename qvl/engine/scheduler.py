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
from qvl.engine.runner import Runner
from qvl.engine.sequence import Conversation
from qvl.engine.speculative.speculator import Draft, Guesser, Speculator
from qvl.engine.steps import Steps
from qvl.errors import QvlError

log = logging.getLogger("qvl")

BRIEF_TOKENS = 256  # a request with no more to read, and no picture to encode, need not wait behind a page
MOST_DEBT = 0.4  # seconds; however long a step of writing took, reading gets no more than this before the next


class LoopDied(QvlError):
    pass


@dataclass(eq=False)
class _Job:
    """The loop's own record of a request."""

    request: Request
    brief: bool = False
    conversation: Conversation | None = None  # None while it waits
    reading: Steps[np.ndarray] | None = None
    reserved: int = 0  # bytes that its reading may take. The system counts them only once they are touched.

    @cached_property
    def guesser(self) -> Guesser:
        return Guesser(self.request)

    @property
    def active(self) -> bool:
        return self.conversation is not None and not self.request.stalled


class Scheduler:
    def __init__(self, runner: Runner, speculator: Speculator, parallel: int) -> None:
        self._speculator = speculator
        self._runner, self._memory, self.parallel = runner, runner.memory, parallel
        self.fault: LoopDied | None = None
        self._arrivals: deque[Request] = deque()
        self._jobs: list[_Job] = []  # oldest first
        self._lock, self._running, self._stirred = threading.Lock(), threading.Lock(), False
        self._thread: threading.Thread | None = None
        self._owed = 0.0  # seconds that reading has had, beyond what writing has
        self._short_of_memory = False  # then nothing is admitted until a request has left, or none is active
        self._reading_steps = 0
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
            if (self._arrivals or self._jobs) and not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._run, name="qvl-loop", daemon=True)
                self._thread.start()

    def census(self) -> tuple[int, int]:
        """How many requests are running, and how many waiting."""
        jobs = list(self._jobs)
        running = sum(job.conversation is not None for job in jobs)
        return running, len(jobs) - running + len(self._arrivals)

    def _requests(self) -> list[Request]:
        return [*list(self._arrivals), *(job.request for job in list(self._jobs))]

    def _fail_all(self, error: QvlError) -> None:
        requests, self._jobs = self._requests(), []
        self._arrivals.clear()
        for request in requests:
            with contextlib.suppress(Exception):
                request.send(type(error)(*error.args))

    # The loop.

    def _run(self) -> None:
        try:
            with self._running:  # Ctrl-C in `wake` can leave a thread that it has not seen start
                while self._turn() or not self._rests():
                    pass
        except BaseException as error:
            log.exception("the generation loop died")
            with self._lock:
                self.fault = LoopDied(f"the generation loop died ({error!r}); load the model again, and report this")
                self._fail_all(self.fault)

    def _rests(self) -> bool:
        with self._lock:
            stirred, self._stirred = self._stirred, False
            if not stirred:
                self._thread = None
            return not stirred

    def _turn(self) -> bool:
        """One step of reading or of writing. While there is both to do, writing gets half of the time or more."""
        self._take_arrivals()
        for job in [job for job in self._jobs if job.request.cancelled]:
            with self._guarding(job):
                self._end(job)
        self._admit()
        readers = [job for job in self._jobs if job.reading]
        writers = [job for job in self._jobs if job.active and not job.reading]
        watched = bool(writers) and not all(job.request.patient for job in (*readers, *writers))
        began = time.perf_counter()
        if readers and not (watched and self._owed > 0):
            self._reading_steps += 1
            self._read(readers[self._reading_steps % len(readers)])
            self._owed = self._owed + time.perf_counter() - began if watched else 0.0
        elif writers:
            self._write(self._with_room(writers))
            self._owed = max(self._owed - (time.perf_counter() - began), -MOST_DEBT)
        return bool(readers or writers)

    @contextlib.contextmanager
    def _guarding(self, job: _Job) -> Iterator[None]:
        """Whatever goes wrong is this request's own. Nothing of it is cached."""
        try:
            yield
        except BaseException as error:
            self._remove(job)
            job.request.send(error)

    def _take_arrivals(self) -> None:
        while self._arrivals:
            self._jobs.append(job := _Job(self._arrivals[0]))
            self._arrivals.popleft()
            with self._guarding(job):
                prompt = job.request.prompt
                start = self._memory.prefixes.resume(prompt)
                unread = len(prompt) - len(start.keys)
                job.brief = unread <= BRIEF_TOKENS and not self._runner.views_to_encode(start, prompt)

    def _admit(self) -> None:
        """One brief request and one other read at a time, so a second request for a picture finds the first's work."""
        for job in [job for job in self._jobs if job.conversation is None and not job.request.stalled]:
            active = [each for each in self._jobs if each.active]
            if len(active) >= self.parallel or (active and self._short_of_memory):
                return
            if not any(each.reading and each.brief == job.brief for each in active):
                with self._guarding(job):
                    self._start(job)

    def _start(self, job: _Job) -> None:
        """Or leave it waiting for another's memory, or refuse it if there is nobody to wait for."""
        request = job.request
        prompt = request.prompt.followed_by(request.answer.tokens)  # it has some if it was set aside
        conversation = self._memory.prefixes.resume(prompt)
        drafter = self._runner.drafter if request.answer.settings.draft_tokens != 0 else None
        conversation.trail = (conversation.trail or drafter.new_trail()) if drafter else None
        needed = self._runner.bytes_to_read(conversation, prompt)
        held = sum(each.conversation.cache.bytes + each.reserved for each in self._jobs if each.conversation)
        possible = needed <= self._memory.obtainable + held
        while possible and not self._free(needed):
            if stalled := [each for each in self._jobs if each.conversation and not each.active]:
                self._set_aside(stalled[-1])
            elif any(each.active for each in self._jobs):
                self._short_of_memory = True
                return
            else:
                possible = False
        if possible:
            if not request.answer.tokens:
                request.cached_tokens = len(conversation.keys)
            job.conversation, job.reserved, self._short_of_memory = conversation, needed, False
            job.reading = self._runner.prefill(conversation, prompt, request.timings)
        elif request.answer.tokens:
            self._cut_off(job)
        else:
            raise self._memory.refusal(needed, len(prompt))

    def _free(self, needed: int) -> bool:
        needed += sum(job.reserved for job in self._jobs)
        if not self._memory.can_spare(needed):
            for job in self._jobs:
                if job.conversation:
                    job.conversation.cache.drop_spares()
        return self._memory.free(needed)

    def _with_room(self, writers: list[_Job]) -> list[_Job]:
        """Those that memory allows one more token. The oldest request is the last to give way, so it always goes on."""

        def growth() -> int:
            caches = [job.conversation.cache for job in writers if job.conversation]
            return sum(cache.bytes_to_hold(cache.length + 1) for cache in caches)

        while (needed := growth()) and not self._free(2 * needed):
            holders = [job for job in self._jobs if job.conversation]
            if len(holders) > 1:
                self._set_aside(([job for job in holders if not job.active] or holders)[-1])
            else:
                self._cut_off(holders[0])
        return [job for job in writers if job.conversation]

    def _read(self, job: _Job) -> None:
        assert job.reading
        with self._guarding(job):
            try:
                next(job.reading)
            except StopIteration as end:
                job.reading, job.reserved = None, 0
                job.request.extend([end.value])
                self._end_if_finished(job)

    def _write(self, jobs: list[_Job]) -> None:
        if not jobs:
            return
        began, conversations = time.perf_counter(), [job.conversation for job in jobs if job.conversation]
        try:
            drafts = self._drafts(jobs, conversations)
            tokens = [[job.request.answer.tokens[-1], *draft.tokens] for job, draft in zip(jobs, drafts, strict=True)]
            stepping = time.perf_counter()
            rows = self._runner.step(conversations, tokens)
        except BaseException:  # each cache is as it was, or knows that it is spoilt, so each can try alone
            if len(jobs) == 1:
                with self._guarding(jobs[0]):
                    raise
            else:
                for job in jobs:
                    self._write([job])
            return
        ended = time.perf_counter()
        self._speculator.costs.record(sum(map(len, tokens)), ended - stepping)
        for job, draft, logits in zip(jobs, drafts, rows, strict=True):
            job.request.timings.decode += ended - began
            job.request.timings.decode_steps += 1
            with self._guarding(job):
                self._check(job, draft, logits, len(jobs))

    def _drafts(self, jobs: list[_Job], conversations: list[Conversation]) -> list[Draft]:
        """Nothing gives way to a guess when memory is short."""
        drafts = self._speculator.drafts([job.guesser for job in jobs], conversations)
        pairs = zip(conversations, drafts, strict=True)
        needed = sum(each.cache.bytes_to_try(1 + draft.length) for each, draft in pairs if draft.length)
        if needed and not self._memory.can_spare(2 * needed + sum(job.reserved for job in self._jobs)):
            for draft in drafts:
                draft.length = 0
        return drafts

    def _check(self, job: _Job, draft: Draft, rows: np.ndarray, batch: int) -> None:
        assert job.conversation
        request, known = job.request, len(job.request.answer.tokens)
        right = request.extend(map(self._runner.finite, rows), draft.tokens)
        job.conversation.take_back(draft.length - right)
        self._runner.done["decoded"] += right
        self._speculator.learn(job.guesser, draft, request.answer.tokens[known:], batch)
        self._end_if_finished(job)

    def _end_if_finished(self, job: _Job) -> None:
        if job.request.answer.finish_reason:
            self._end(job)

    def _cut_off(self, job: _Job) -> None:
        answer = job.request.answer
        log.warning("the answer ends here, after %d tokens: there is no memory for more", len(answer.tokens))
        with self._guarding(job):
            job.request.send(answer.cut_off())
            self._end(job)

    def _set_aside(self, job: _Job) -> None:
        """It keeps its tokens and its random stream, and is read again when there is room."""
        log.info("memory is short, so a request is set aside until another has ended")
        self._release(job)
        job.brief, self._short_of_memory = False, True

    def _end(self, job: _Job) -> None:
        if job.conversation:
            self._runner.keep(job.conversation)
        self._remove(job)
        if job.request.answer.finish_reason:
            job.request.send(None)

    def _remove(self, job: _Job) -> None:
        self._release(job)
        self._jobs = [each for each in self._jobs if each is not job]
        self._short_of_memory = False

    def _release(self, job: _Job) -> None:
        if job.reading:
            job.reading.close()
        job.conversation, job.reading, job.reserved = None, None, 0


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
        scheduler._lock, scheduler._running, scheduler._thread = threading.Lock(), threading.Lock(), None
        for request in scheduler._requests():
            request.notify = lambda: None
        scheduler._fail_all(QvlError("this answer was begun before the process forked; ask again"))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_anew)
