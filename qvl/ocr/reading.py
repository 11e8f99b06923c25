"""The reading of one page: it is turned upright, read as its preset says, and read again if the answer loops."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from qvl.batch.answering import answer_fields
from qvl.batch.items import Item
from qvl.batch.job import Job
from qvl.batch.results import Row
from qvl.engine.engine import Engine, Task
from qvl.errors import QvlError, printable
from qvl.inputs.builder import PromptOptions
from qvl.inputs.layouts import legibility_warnings
from qvl.media.pictures import Picture
from qvl.media.sizes import Size
from qvl.media.sources import MediaSource, open_picture
from qvl.ocr.blocks import Block
from qvl.ocr.ink import SIDE, Ink
from qvl.ocr.orientation import rotation_of
from qvl.ocr.readers import READERS, Reader
from qvl.outputs.result import Result
from qvl.system.notices import logged

log = logging.getLogger("qvl")

# The sampling of the second and third attempts at a page that loops.
RETRIES = ({"temperature": 0.4}, {"temperature": 0.8, "min_p": 0.05, "repeat_penalty": 1.1})
ENDLESS_SHARE = 0.75  # of the limit; the context may end an answer a little before it
# A page gets a warning if this share of its letters, and at least this many, lie outside every block.
MISSED_SHARE = 0.15
MISSED_LETTERS = 30
DOUBTFUL_REPEATS = 4  # of one sentence on a page
_SAMPLED = "the first reading looped, and this one was sampled, so it may invent text: check it against the page"
_BOX_SLACK = 0.01  # of the page's side


def fitted(picture: Picture, longest_side: int) -> Size:
    """Return a picture's size with this longer side. Only a PDF's page is enlarged, since it can be drawn finer."""
    scale = longest_side / max(picture.size)
    scale = scale if picture.points else min(scale, 1)
    return max(1, round(picture.size[0] * scale)), max(1, round(picture.size[1] * scale))


def drawn(picture: Picture, longest_side: int = SIDE) -> Image.Image:
    return picture.resized(Image.Resampling.LANCZOS, fitted(picture, longest_side))


def extent_of(page: Picture) -> Row:
    """Return a row's fields for the page's own coordinates."""
    return {"size": page.points or page.size, "unit": "pt" if page.points else "px"}


def _ask(engine: Engine, job: Job, item: Item, page: Picture, sampling: Mapping[str, Any]) -> Task[Result]:
    """Ask for one reading of an upright page. A budget of the user's own replaces the preset's resolution."""
    reader = READERS[job.run["reader"]]
    budget = engine.info.budget
    if not (budget.min_tokens or budget.max_tokens):
        if reader.tokens:
            budget = budget._replace(min_tokens=reader.tokens[0], max_tokens=reader.tokens[1])
        if reader.longest_side:
            size = fitted(page, reader.longest_side)
            warnings = [*page.warnings(), *logged(*legibility_warnings(page, size))]
            page = replace(page, size=size, scan_size=lambda: None, warnings=warnings.copy)
    wording = job.wording._replace(question=item.input.prompt or job.wording.question)
    options = PromptOptions(wording.raw, wording.parse_special, budgets=[budget])
    settings = replace(engine.defaults.updated({**job.options, **sampling}), box_pattern=reader.box_pattern)
    [request] = engine.prepare(wording.arguments["prompt"], [page], options, settings)
    return (yield request)


def _doubts(blocks: list[Block], letters: np.ndarray) -> list[str]:
    """Return a warning if the blocks repeat, or miss much of the page. `letters` are centres, in its fractions."""
    written = [each for each in blocks if each.kind != "figure" and each.text]
    if not written:
        return ["the model found no text on this page, although it is not blank"]
    if max(Counter(each.text for each in written if len(each.text) >= 30).values(), default=0) >= DOUBTFUL_REPEATS:
        return ["the model wrote one passage several times, so it may have invented text: check it against the page"]
    if any(each.kind == "table" and not each.text for each in blocks):
        return ["the model saw a table and left it empty, so text is missing"]
    if not any(each.box for each in written):
        return []
    missed = np.ones(len(letters), bool)
    for box in (np.array(each.box) for each in blocks if each.box):
        missed &= ((letters < box[:2] - _BOX_SLACK) | (letters > box[2:] + _BOX_SLACK)).any(1)
    if missed.sum() < max(MISSED_LETTERS, MISSED_SHARE * len(letters)):
        return []
    return [f"about {missed.mean():.0%} of this page's print lies outside what the model read, so text may be missing"]


def _loops(result: Result, reader: Reader) -> bool:
    """Return whether an answer loops. One that fills most of a preset's limit does too, with text that varies."""
    is_endless = result.finish_reason == "length" and len(result.tokens) > ENDLESS_SHARE * reader.settings["max_tokens"]
    return result.finish_reason == "loop" or is_endless


def read_page(engine: Engine, job: Job, item: Item, media: list[MediaSource], reseed: int = 0) -> Task[Row]:
    """The task of `qvl ocr`. If every attempt loops, the row has the first, whose sampling is the most careful.

    `reseed` is added to the seeds of later attempts, so that a page which is retried gets new ones.
    """
    reader = READERS[job.run["reader"]]
    page = open_picture(media[0])
    seed = item.seed(job.run["seed"])
    is_auto = job.run["rotate"] == "auto"
    rotation = rotation_of(Ink(drawn(page))) if is_auto else job.run["rotate"]
    first = yield from _ask(engine, job, item, page.turned(rotation), {"seed": seed})
    if is_auto and (asked := reader.rotation_asked(first.text)):
        rotation = (rotation + asked) % 360
        first = yield from _ask(engine, job, item, page.turned(rotation), {"seed": seed})

    result = first
    attempts = 1
    while _loops(result, reader) and attempts <= len(RETRIES):
        log.info("%s looped, so it is read again with other sampling", printable(page.name))
        sampling = RETRIES[attempts - 1] | {"seed": seed + reseed + attempts}
        result = yield from _ask(engine, job, item, page.turned(rotation), sampling)
        attempts += 1
    result = first if _loops(result, reader) else result

    row = {key: value for key, value in answer_fields(engine, job, result).items() if key not in ("boxes", "points")}
    try:
        blocks = reader.parse(row["text"], result.pictures[0].read_at)
    except Exception as error:  # a parser may raise anything on what a model writes
        raise QvlError(f"the answer cannot be parsed ({error!r}); try another --reader or --temp") from None
    warnings = [*result.warnings]
    if result.finish_reason == "stop":
        warnings += _doubts(blocks, Ink(drawn(page.turned(rotation))).centres)
        warnings += [_SAMPLED] if attempts > 1 else []
    row |= extent_of(page) | {"rotation": rotation, "attempts": attempts}
    return row | ({"warnings": warnings} if warnings else {})
