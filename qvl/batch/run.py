"""The run of a batch: planning it, answering what is pending, storing the rows, and saying how it went."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeAlias

from qvl.batch.answering import answered_rows
from qvl.batch.cluster import rows_from_ray
from qvl.batch.exports import UNFINISHED
from qvl.batch.items import Input, Item
from qvl.batch.job import Job
from qvl.batch.plan import BatchPlan, plan
from qvl.batch.results import Results, Row
from qvl.engine.engine import Engine
from qvl.errors import printable
from qvl.files.plain import exists
from qvl.system.notices import note
from qvl.system.progress import counting

log = logging.getLogger("qvl")

Rows: TypeAlias = Generator[Row, None, None]
SHOWN_FAILURES = 100
# A dry run times this many items, or as many as begin within this time.
TIMED_ITEMS = 3
TIMING_SECONDS = 45


@dataclass(frozen=True)
class Run:
    """A job, with the engine that answers it and the results that it fills."""

    engine: Engine
    job: Job
    results: Results
    ray: str | None = None  # the address of a Ray cluster to answer on; "" is one on this machine
    strict: bool = False  # whether an answer that looped or was cut off counts as a failure

    def plan(self, inputs: Sequence[Input], retry: bool, limit: int | None) -> BatchPlan:
        """Find the items that still need an answer, at most `limit` of them, and log their number."""
        planned = plan(inputs, self.results, self.job.run["per"] == "page", retry, loops_fail=self.strict)
        notes = [f"items: {len(planned.items)}, already done: {len(planned.items) - len(planned.pending)}"]
        if planned.changed:
            notes.append(f"changed inputs: {len(planned.changed)}, such as {printable(planned.changed[0])}")
        if limit is not None and limit < len(planned.pending):
            notes.append(f"--limit leaves {len(planned.pending) - limit} for a later run")
        log.info("%s", "; ".join(notes))
        return planned._replace(pending=planned.pending[:limit])

    def answered(self, items: Iterable[Item]) -> Rows:
        """Yield the items' rows, from this machine or the cluster, in the order in which they finish."""
        if self.ray is None:
            yield from answered_rows(self.engine, self.job, items)
        elif listed := [*items]:
            yield from rows_from_ray(self.ray, self.job, listed, self.engine.info.parallel)

    def stored(self, planned: BatchPlan, rows: Rows) -> Iterator[Row]:
        """Store the rows of the pending items as they arrive, showing the progress, and yield each once it is put."""
        results = self.results
        origins = {each.id: results.origin_of(each) for each in {item.input for item in planned.pending}}
        try:
            with contextlib.closing(rows):
                for row in counting(rows, len(planned.pending), "item", bar=True, together=self.engine.info.parallel):
                    results.put(row | {"origin": origins[row["id"]]})
                    yield row
        except KeyboardInterrupt:
            log.info("what is finished is in %s, and the same command goes on from there", results.path)
            raise
        finally:
            results.flush()
        if planned.changed and exists(results.replaced_path):
            note(f"the earlier answers to inputs that have changed are kept in {results.replaced_path}")

    def forecast(self, planned: BatchPlan, for_the_model: Callable[[list[Item]], Iterable[Item]] = iter) -> str:
        """Return a dry run's report. It answers a few items from across the pile to time them, and stores nothing."""
        pending = [each for each in planned.pending if not each.fault]
        work = [*for_the_model(pending)]
        counts = {
            "inputs": len({each.input.id for each in [*planned.items, *planned.unreadable]}),
            "pages" if self.job.run["per"] == "page" else "documents": len(planned.items),
            "to read now": len(work),
            "blank or repeated": len(pending) - len(work),
            "unreadable": len(planned.pending) - len(pending) + len(planned.unreadable),
        }
        report = ", ".join(f"{what}: {count}" for what, count in counts.items() if count or what == "to read now")
        seconds: list[float] = []
        if work:
            log.info("timing a few items")
            self.engine.warm_up(with_grammars=self.job.options.get("json_schema") is not None)
        samples = [work[len(work) * (2 * each + 1) // (2 * TIMED_ITEMS)] for each in range(TIMED_ITEMS if work else 0)]
        for item in dict.fromkeys(samples):
            began = time.monotonic()
            [row] = answered_rows(self.engine, self.job, [item])
            seconds += [time.monotonic() - began] if "text" in row else []
            if sum(seconds) > TIMING_SECONDS:
                break
        if not seconds:
            return report + "\nthe items that were tried all failed, so the time is not known" * bool(work)
        each = sum(seconds) / len(seconds)
        expected = timedelta(seconds=round(each * len(work)))
        return f"{report}\ntime to expect on this machine: about {expected} ({len(seconds)} timed, {each:.1f} s each)"

    def summarize(self, planned: BatchPlan) -> int:
        """Log the outcome, and return the number of items that have failed, in this run or an earlier one."""
        keys = {(each.input.id, each.page) for each in planned.items}
        entries = self.results.all_entries()
        current = [each for each in entries if (each.id, each.page) in keys]
        failed = [each for each in current if each.error]
        finish_reasons = Counter(each.finish_reason for each in current)
        unfinished = [
            each
            for each in current
            if self.strict and not each.error and (each.incomplete or each.finish_reason != "stop")
        ]
        problems = [*failed, *unfinished]
        for entry in problems[:SHOWN_FAILURES]:
            page = f", page {entry.page}" if entry.page else ""
            cause = entry.error or entry.incomplete or UNFINISHED[entry.finish_reason or ""]
            outcome = "failed" if entry.error else "incomplete"
            log.warning("%s: %s%s: %s", outcome, printable(entry.id), page, printable(cause))
        if len(problems) > SHOWN_FAILURES:
            log.warning("and %d more, whose rows in %s say why", len(problems) - SHOWN_FAILURES, self.results.path)
        for item in planned.unreadable[:SHOWN_FAILURES]:
            log.warning("the earlier rows of %s are kept: %s", printable(item.input.id), item.fault)
        counts = {
            "answered": len(current) - len(failed),
            "failed": len(failed),
            "with unread print": sum(bool(each.incomplete) for each in current),
            "unreadable now": len(planned.unreadable),
            "cut off at a limit": finish_reasons["length"],
            "stopped in a loop": finish_reasons["loop"],
            "with warnings": sum(each.has_warnings for each in current),
            "with fields to check": sum(each.has_doubts for each in current),
            "not read yet": len(keys) - len(current),
            "rows kept from earlier runs": len(entries) - len(current),
        }
        summary = ", ".join(f"{count} {what}" for what, count in counts.items() if count or what == "answered")
        can_retry = any(each.error or each.incomplete for each in problems)
        advice = "; --retry-failed redoes the failures" if can_retry else ""
        log.log(logging.WARNING if problems else logging.INFO, "%s: %s%s", self.results.path, summary, advice)
        return len(problems) + len(planned.unreadable)
