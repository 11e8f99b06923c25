"""Running items through one engine, and turning the answers into rows."""

import contextlib
import functools
import json
import logging
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any

from qvl.batch.checks import Evidence, checked
from qvl.batch.items import Input, Item, head_of
from qvl.batch.job import Job
from qvl.batch.page_check import PageText
from qvl.batch.results import FORMAT, Row
from qvl.engine.engine import Engine
from qvl.engine.tasks import Task, as_completed
from qvl.errors import QvlError
from qvl.inputs.conversation import Conversation
from qvl.media.formats import format_of
from qvl.media.pictures import DecodeOptions, Document
from qvl.media.sources import Attachment, MediaSource, Medium, Opened, open_file, open_media
from qvl.options.schemas import listed_values
from qvl.options.settings import CONSTRAINTS
from qvl.outputs.result import Result
from qvl.system.background import helper_count

# Decode in a worker process, so that a decoder's crash fails only one item. Running items keep no pixels.
ISOLATED = DecodeOptions(isolated=True, kept_pixels=0)


@contextlib.contextmanager
def _without_details_logged() -> Iterator[None]:
    """Silence the logs of picture sizes and of doubtful values, which would have lines for every item."""
    logs = [logging.getLogger(name) for name in ("qvl.sizes", "qvl.values")]
    for log in logs:
        log.disabled = True
    try:
        yield
    finally:
        for log in logs:
            log.disabled = False


def _open(given: Input, fingerprint: str, by_page: bool) -> Document | list[Opened]:
    """Open an input's files, after checking that they have not changed since the run was planned.

    With `by_page`, a PDF or TIFF is returned as a `Document`, from which each item takes its page.
    """
    if given.fingerprint(by_page) != fingerprint:
        raise QvlError(f"{given.id} has changed since the run began; the same command reads it anew")
    if not by_page:
        return [open_media(each, pages=given.pages, decode_options=ISOLATED) for each in given.files]
    opened: Document | Medium = open_file(Attachment(given.files[0]), given.id, ISOLATED)
    return opened if isinstance(opened, Document) else [Opened([opened])]


def media_opener() -> Callable[[Item], list[MediaSource]]:
    """Return a function that opens an item's media. The last inputs stay open, for their other pages."""
    open_input = functools.lru_cache(helper_count())(_open)
    opening = functools.lru_cache(2 * helper_count())(lambda _: threading.Lock())  # so that a long file is read once

    def media_of(item: Item) -> list[MediaSource]:
        if item.fault:
            raise QvlError(item.fault)
        with opening(item.input):
            opened = open_input(item.input, item.fingerprint, item.by_page)
        return [opened.page(item.page or 1)] if isinstance(opened, Document) else [*opened]

    return media_of


def page_count(path: str) -> int | None:
    """Return the number of pages of a PDF or TIFF, or None for any other file. A damaged one raises `QvlError`."""
    if format_of(head_of(path)) not in ("pdf", "tiff"):
        return None
    document = open_file(Attachment(path), path, ISOLATED)
    return document.count if isinstance(document, Document) else None


def answer_fields(engine: Engine, job: Job, result: Result) -> Row:
    """Return a row's fields for an answer."""
    opening = engine.leading_space(Conversation(raw=job.wording.raw))  # the chat template's, not the answer's
    constrained = any(job.options.get(name) is not None for name in CONSTRAINTS)
    fields: dict[str, Any] = {
        "text": result.text if constrained or job.wording.prefill else result.text.removeprefix(opening)
    }
    if constrained and result.finish_reason != "stop":
        fields["error"] = (
            "the answer was cut off, so it lacks the form asked for; raise -n or --ctx-size, with --retry-failed"
        )
    elif job.options.get("json_schema") is not None:
        # A number beyond the range of floats parses as infinity, which JSON cannot hold, so it becomes a string.
        fields["parsed"] = json.loads(json.dumps(result.parsed), parse_constant=str)
        fields["confidence"] = {name: round(each, 4) for name, each in result.confidence.items()}
    fields |= {
        "finish_reason": result.finish_reason,
        "prompt_tokens": result.usage.prompt_tokens,
        "completion_tokens": result.usage.completion_tokens,
        "pictures": [*map(asdict, result.pictures)],
    }
    optional = {
        "warnings": result.warnings,
        "reasoning": result.reasoning,
        "boxes": [*map(asdict, result.boxes)],
        "points": [*map(asdict, result.points)],
    }
    return fields | {name: value for name, value in optional.items() if value}


def ask_once(engine: Engine, job: Job, item: Item, media: list[MediaSource]) -> Task[Row]:
    """The task of `qvl batch`: one answer to the job's prompt, or to the input's own."""
    wording = job.wording._replace(question=item.input.prompt or job.wording.question)
    options: dict[str, Any] = job.options | {"seed": item.seed(job.run["seed"])}
    request = engine.prepare_one(images=media, **wording.arguments, **options)
    [result] = yield [request]
    fields = answer_fields(engine, job, replace(result, warnings=request.prompt.all_warnings()))
    if "parsed" not in fields:
        return fields
    generation = request.generation
    evidence = Evidence(
        generation.transcript.values(),
        generation.minus_chances(),
        PageText(request.prompt.media()),
        is_whole=(item.pages or 1) == 1 if item.by_page else not item.input.pages,
        choices=listed_values(options["json_schema"]),
        allows=functools.partial(engine.allows, generation.settings),
        locale=generation.settings.locale,
    )
    return checked(fields, evidence)


def row_of(job: Job, item: Item, fields: Row) -> Row:
    """Return an item's whole row, given the fields of its answer or its error."""
    place = {"source": item.input.source, "id": item.input.id, "page": item.page, "pages": item.pages}
    return place | fields | place | {"input": item.fingerprint, "format": FORMAT, "run": job.run}


def answered_rows(engine: Engine, job: Job, items: Iterable[Item]) -> Generator[Row, None, None]:
    """Answer the items with continuous batching, and yield their rows in the order in which they finish.

    An item that fails gets a row with an `error`. A fault of the engine itself is raised.
    """
    media_of = media_opener()

    def task(item: Item) -> Task[Row]:
        return (yield from job.task(engine, job, item, media_of(item)))

    tasks = ((item, task(item)) for item in items)
    with _without_details_logged(), contextlib.closing(as_completed(engine, tasks, helper_count())) as answered:
        for item, outcome in answered:
            if isinstance(outcome, QvlError) and engine.fault:  # the engine has failed, not this item
                raise engine.fault
            yield row_of(job, item, {"error": str(outcome)} if isinstance(outcome, QvlError) else outcome)
