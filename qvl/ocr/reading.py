"""The reading of one page: it is turned upright, read, checked, and read again where print is missing."""

import logging
import math
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from qvl.batch.answering import answer_fields
from qvl.batch.items import Item
from qvl.batch.job import Job
from qvl.batch.results import Row
from qvl.engine.engine import Engine
from qvl.engine.tasks import Task
from qvl.errors import printable
from qvl.media.boxes import around, in_fractions, unturned_box
from qvl.media.pictures import Picture
from qvl.media.sources import MediaSource, open_picture
from qvl.ocr.asking import Asker
from qvl.ocr.blocks import Block, stored_form
from qvl.ocr.crops import SIDE
from qvl.ocr.orientation import likely_rotations
from qvl.ocr.regions import read_areas, read_regions, without_copies
from qvl.ocr.sheet import Sheet, extent_of, in_true_shape, length_of
from qvl.ocr.structure.typography import with_typography
from qvl.ocr.text_layer.check import Checked, checked
from qvl.ocr.unread import (
    Region,
    count_words,
    formula_regions,
    has_lost_its_place,
    has_surplus,
    stands_on_blank_paper,
    unread_regions,
    whole_page,
)

log = logging.getLogger("qvl")

# For each round of reading regions: the most letters in a part, and a zoom that gives the model other pixels to read.
ROUNDS = ((2000, 1.0), (700, 0.75), (250, 1.2))
MAX_REGIONS = 24  # in one round, so that a worn page takes minutes and not hours; those that lack most come first
# A page is cut before it is read if it has more letters, or if they would shrink below this height in pixels.
MAX_LETTERS = 8000
MIN_LETTER_PIXELS = 6.5
MIN_CUT_LETTERS = 200  # a page with fewer is first tried whole again
TRIAL_TOKENS = 96  # that are read of each turn of a page whose way up is in doubt
MIN_TRIAL_LEAD = 0.1  # in mean log-probability, by which a turn must beat leaving the page as it is
DOUBTFUL_REPEATS = 4  # of one sentence on a page


def _upright(asker: Asker, page: Picture) -> Task[Sheet]:
    """Turn a page as its letters' shapes say. If they leave doubt, its text layer decides, or else the model."""
    if asker.job.run["rotate"] != "auto":
        return Sheet(page, asker.job.run["rotate"])
    sheet = Sheet(page, 0)
    turns = likely_rotations(sheet.ink)
    if turns[1:]:
        angles = Counter(-each.angle % 360 for each in sheet.words if each.visibility == "shown" for _ in each.text)
        turns = [each for each in turns if 2 * angles[each] > len(sheet.letters)] or turns
    if turns[1:]:
        limit = min(TRIAL_TOKENS, asker.job.options["max_tokens"])
        # A begun paragraph makes the model write words where it would see only a picture.
        ink = in_fractions(around(sheet.ink.letters.tolist()), sheet.size)
        boxes = [unturned_box(ink, -each) if asker.can_begin else None for each in turns]
        results = yield [
            asker.request(page.turned(turn), None, box, "text", max_tokens=limit, logprobs=True)
            for turn, box in zip(turns, boxes, strict=True)
        ]
        scores = [
            asker.confidence(each) + MIN_TRIAL_LEAD * (not turn) for turn, each in zip(turns, results, strict=True)
        ]
        turns = [turns[scores.index(max(scores))]]
    return Sheet(page, turns[0]) if turns[0] else sheet


def _needs_cutting(asker: Asker, sheet: Sheet) -> bool:
    """Return whether a page is too long or too dense for one pass."""
    if len(sheet.letters) > MAX_LETTERS:
        return True
    tokens = asker.reader.tokens
    by_area = math.sqrt(tokens[1] * 28**2 / math.prod(sheet.size)) if tokens else math.inf  # Qwen2.5-VL's cell
    scale = min((asker.reader.longest_side or SIDE) / max(sheet.size), by_area)
    return (
        len(sheet.letters) >= 20 * length_of(sheet.picture)
        and scale < 0.8
        and scale * sheet.letter_height < MIN_LETTER_PIXELS
    )


def _completed(
    asker: Asker, sheet: Sheet, blocks: list[Block], forced: Sequence[Block], answers: list[Row], reseed: int
) -> Task[tuple[list[Block], list[Region]]]:
    """Read again what the blocks lack, in ever smaller parts. Return the checked blocks, and what is still wrong.

    `blocks` are empty for a page that was not read whole. The `forced` ones are the end of an answer that looped.
    """

    def checks() -> tuple[Checked, list[Region]]:
        check = checked(blocks, sheet)
        return check, unread_regions(check, sheet, forced)

    def read(regions: Sequence[Region], number: int) -> Task[list[Block]]:
        log.debug("%s: reading %d regions", printable(sheet.picture.name), len(regions))
        most, zoom = ROUNDS[number]
        zoom *= random.Random(reseed + number).uniform(0.85, 1.15) if reseed else 1
        # What has failed as a whole is cut at least in two.
        failed = [each.letters if number else max(len(sheet.ink.letters), MIN_CUT_LETTERS) for each in regions]
        limits = [min(most, 0.6 * each) for each in failed]
        return read_regions(asker, sheet, blocks, regions, limits, zoom, answers)

    check, regions = checks()
    if (fewer := without_copies(blocks, regions)) != blocks:
        blocks = fewer
        check, regions = checks()
    if (not blocks or has_lost_its_place(blocks, regions)) and len(sheet.letters):
        blocks = yield from read([whole_page(sheet, blocks)], 0)
        check, regions = checks()
    regions += formula_regions(check, sheet)
    for number in range(len(ROUNDS)):
        # A mere doubt is worth one more reading.
        due = [each for each in regions if each.lines and (not number or each.is_lacking or each.is_unreliable)]
        due.sort(key=lambda each: count_words(each.blocks) - each.words)
        if not (due := due[: round(MAX_REGIONS * length_of(sheet.picture))]):
            break
        blocks = yield from read(due, number)
        check, regions = checks()
    # Text whose box is wrong is kept while it may be the print that is lacking.
    is_whole = not any(each.is_lacking for each in regions)
    invented = [block for each in regions if is_whole and stands_on_blank_paper(each, sheet) for block in each.blocks]
    return [each for each in check.blocks if each not in invented], regions


def _verdict(blocks: Sequence[Block], regions: Sequence[Region], sheet: Sheet) -> Row:
    """Return a row's fields for what is still wrong."""
    fields: Row = {"warnings": []}
    if lacking := [each for each in regions if each.is_lacking]:
        words = sum(max(1, each.words - count_words(each.blocks)) for each in lacking)
        places = f" in {len(lacking)} places" * (len(lacking) > 1)
        fields["incomplete"] = f"the model could not read about {words} word{'s' * (words > 1)} of its print{places}"
        fields["unread"] = [in_fractions(each.box, sheet.size) for each in lacking]
    own = Counter(each.text for each in blocks if each.source == "model" and len(each.text) >= 30)
    if max(own.values(), default=0) >= DOUBTFUL_REPEATS or any(
        each.lines and has_surplus(each.blocks, each) for each in regions
    ):
        fields["warnings"].append("the model wrote more than the page seems to show: check its text against the page")
    if not count_words(blocks) and not lacking and all(each.source == "model" for each in blocks):
        fields["warnings"].append("the model found no text on this page, although it is not blank")
    return fields


def page_to_read(source: MediaSource, run: Row) -> Picture:
    """Open a page in its true shape, and without its words if the run uses none."""
    page = in_true_shape(open_picture(source))
    return replace(page, words=tuple) if run.get("text_layer") == "off" else page


def read_page(engine: Engine, job: Job, item: Item, media: list[MediaSource], reseed: int = 0) -> Task[Row]:
    """The task of `qvl ocr`. The row's `text` is the first answer, and its `blocks` are the outcome.

    `reseed` varies the regions' pixels, so that a page which is retried gets other readings.
    """
    asker = Asker(engine, job, item)
    page = page_to_read(media[0], job.run)
    sheet = yield from _upright(asker, page)
    row: Row = {"text": "", "finish_reason": "stop", "prompt_tokens": 0, "completion_tokens": 0}
    blocks: list[Block] = []
    is_cut_off = False
    answers: list[Row] = []
    forced: list[Block] = []
    if asker.layout or not _needs_cutting(asker, sheet):
        [first] = yield [asker.request(sheet.picture)]
        if job.run["rotate"] == "auto" and (asked := asker.reader.rotation_asked(first.text)):
            sheet = Sheet(page, (sheet.rotation + asked) % 360)
            [first] = yield [asker.request(sheet.picture)]
        row = {key: value for key, value in answer_fields(engine, job, first).items() if key not in ("boxes", "points")}
        blocks, is_cut_off = asker.blocks(first), asker.is_cut_off(first)
        forced = blocks[-1:] if row["finish_reason"] != "stop" else []
        if asker.layout and not is_cut_off:
            blocks, forced = yield from read_areas(asker, sheet, asker.layout.areas(row["text"]), answers)
    row |= extent_of(open_picture(media[0])) | {"rotation": sheet.rotation, "attempts": 1}
    if is_cut_off:  # the user's limit stands
        return row

    blocks, regions = yield from _completed(asker, sheet, blocks, forced, answers, reseed)
    blocks = [each for each in blocks if each.text or each.kind == "figure"]
    verdict = _verdict(blocks, regions, sheet)
    verdict["warnings"] = [*dict.fromkeys([*page.warnings(), *row.get("warnings", ()), *verdict["warnings"]])]
    row |= {key: value for key, value in (verdict | {"regions": answers}).items() if value}
    if len(sheet.letters) and "incomplete" not in row and not any(each in blocks for each in forced):
        row["finish_reason"] = "stop"  # all that the loop left out has been read
    for name in ("prompt_tokens", "completion_tokens"):
        row[name] += sum(each.pop(name) for each in answers)
    return row | {"attempts": 1 + len(answers), "blocks": [*map(stored_form, with_typography(blocks, sheet))]}
