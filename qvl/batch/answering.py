"""Running items through one engine, and turning the answers into rows."""

import contextlib
import functools
import json
import logging
from collections.abc import Generator, Iterable, Iterator
from dataclasses import asdict
from typing import Any

from qvl.batch.items import Input, Item, head_of
from qvl.batch.job import Job
from qvl.batch.results import FORMAT, Row
from qvl.engine.engine import Engine
from qvl.engine.request import GenerationRequest
from qvl.errors import QvlError
from qvl.inputs.builder import PromptOptions
from qvl.media.formats import format_of
from qvl.media.pictures import DecodeOptions, Document
from qvl.media.sources import Attachment, Medium, Opened, open_file, open_media
from qvl.outputs.result import Result

# Decode in a worker process, so that a decoder's crash fails only one item. Running items keep no pixels.
ISOLATED = DecodeOptions(isolated=True, kept_pixels=0)


@contextlib.contextmanager
def _without_sizes_logged() -> Iterator[None]:
    """Silence the log of picture sizes, which would have a line for every item."""
    log = logging.getLogger("qvl.sizes")
    log.disabled = True
    try:
        yield
    finally:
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


def page_count(path: str) -> int | None:
    """Return the number of pages of a PDF or TIFF, or None for any other file. A damaged one raises `QvlError`."""
    if format_of(head_of(path)) not in ("pdf", "tiff"):
        return None
    document = open_file(Attachment(path), path, ISOLATED)
    return document.count if isinstance(document, Document) else None


def _answer_fields(result: Result, job: Job, opening: str) -> dict[str, Any]:
    """Return a row's fields for an answer. `opening` is the chat template's space, to strip from its start."""
    constrained = any(job.options.get(name) is not None for name in ("json_schema", "regex", "choices"))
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


def answered_rows(engine: Engine, job: Job, items: Iterable[Item]) -> Generator[Row, None, None]:
    """Answer the items with continuous batching, and yield their rows in the order in which they finish.

    An item that fails gets a row with an `error`. A fault of the engine itself is raised.
    """
    open_input = functools.lru_cache(1)(_open)  # a document's pages come one after another
    opening = engine.leading_space("", PromptOptions(raw=job.wording.raw))

    def request(item: Item) -> GenerationRequest:
        if item.fault:
            raise QvlError(item.fault)
        opened = open_input(item.input, item.fingerprint, item.by_page)
        media = [opened.page(item.page or 1)] if isinstance(opened, Document) else opened
        wording = job.wording._replace(question=item.input.prompt or job.wording.question)
        options: dict[str, Any] = job.options | {"seed": item.seed(job.run["seed"])}
        return engine.prepare_one(images=media, **wording.arguments, **options)

    makers = ((item, functools.partial(request, item)) for item in items)
    with _without_sizes_logged(), contextlib.closing(engine.as_completed(makers)) as answered:
        for item, outcome in answered:
            if isinstance(outcome, QvlError) and engine.fault:  # the engine has failed, not this item
                raise engine.fault
            row: Row = {"source": item.input.source, "id": item.input.id, "page": item.page, "pages": item.pages}
            row |= {"error": str(outcome)} if isinstance(outcome, QvlError) else _answer_fields(outcome, job, opening)
            yield row | {"input": item.fingerprint, "format": FORMAT, "run": job.run}
