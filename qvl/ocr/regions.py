"""Reads regions of a page, and puts their blocks in their place.

This one mechanism serves for print that was skipped, for a page that loops, for one too large for a single pass,
and for a reader that finds a page's layout first.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from rapidfuzz import fuzz
from rapidfuzz.distance import Indel

from qvl.batch.results import Row
from qvl.engine.tasks import Task
from qvl.media.boxes import around, grown, in_fractions, inside, overlap, scaled
from qvl.ocr.asking import Asker
from qvl.ocr.blocks import PROSE, Block, figure_block, text_of, with_text
from qvl.ocr.cells import shape_of
from qvl.ocr.crops import Crop, zoom_for
from qvl.ocr.cutting import parts_of
from qvl.ocr.formats.mineru import Area
from qvl.ocr.order import inserted, with_furniture_marked
from qvl.ocr.print_lines import lines_of
from qvl.ocr.sheet import Sheet, drawn
from qvl.ocr.structure.merging import merged
from qvl.ocr.text_layer.tokens import key_of, tokens_of
from qvl.ocr.unread import Region, could_be_read_from, count_words, has_surplus, misfit, region_of, repeats_itself
from qvl.outputs.result import Result

GOOD_FIT = 0.12  # a reading with a greater `misfit` is asked for in the other way too
MIN_FIT = 0.5  # the greatest `misfit` for print that may be mere specks
MAX_PARAGRAPH_LETTERS = 800  # a larger part is cut, rather than read as one paragraph with no structure
# So is one with more letters than this whose lines stand apart: to join a heading and a list, a model invents words.
MAX_APART = 120
SAME = 70  # the percentage from which two texts are taken for readings of the same print
MIN_COPIED_LETTERS = 25  # in a line of code that is taken for a paragraph's
COPY = 90  # the percentage from which one text is taken for a copy of another


def _parts(region: Region, sheet: Sheet, max_letters: float) -> list[Region]:
    whole = scaled(in_fractions(grown(region.box, 0.4 * sheet.letter_height), sheet.size), sheet.size)
    boxes = [whole] if region.is_turned else parts_of(whole, region.lines, max_letters, sheet.ink)
    if len(boxes) == 1:
        return [region._replace(box=whole)]
    letters = np.vstack([each.letters for each in region.lines])
    return [
        region_of(sheet, lines_of(letters[inside(letters, box)]), region.blocks, box)._replace(box=box) for box in boxes
    ]


def _answer_row(asker: Asker, crop: Crop, result: Result, as_paragraph: bool = False) -> Row:
    return {
        "box": [round(each, 4) for each in crop.place],
        "text": asker.text(result),
        "as_paragraph": as_paragraph,
        "prompt_tokens": result.usage.prompt_tokens,
        "completion_tokens": result.usage.completion_tokens,
    }


def _crops(
    asker: Asker, sheet: Sheet, parts: Sequence[Region], blocks: Sequence[Block], zoom: float = 1
) -> Iterator[list[Crop]]:
    """Yield the parts' crops, as many at a time as are decoded together. The other `blocks` are painted out."""
    zooms = [(part, zoom * zoom_for(part, sheet)) for part in parts]
    page = drawn(sheet.picture, math.ceil(max(sheet.size) * max((each for _, each in zooms), default=1)))
    together = asker.engine.info.parallel
    for start in range(0, len(zooms), together):
        yield [
            Crop(part, own, page, sheet, [each for each in blocks if each not in part.blocks])
            for part, own in zooms[start : start + together]
        ]


def _read_parts(asker: Asker, crops: Sequence[Crop], answers: list[Row]) -> Task[list[list[Block]]]:
    """Return each crop's blocks. It is read as one paragraph or freely, and the other way too if that fits badly."""
    readings: dict[Crop, list[Block]] = {}
    ways = {each: asker.can_begin and each.is_paragraph for each in crops}
    for _ in range(1 + asker.can_begin):
        results = (yield [crop.request(asker, way) for crop, way in ways.items()]) if ways else []
        for (crop, way), result in zip(ways.items(), results, strict=True):
            blocks = crop.blocks(asker, result, way)
            if not (crop.part.is_known or could_be_read_from(blocks, crop.part)):
                blocks = [each for each in blocks if each.kind in ("figure", "formula")]
            if crop not in readings or misfit(blocks, crop.part) < misfit(readings[crop], crop.part) - GOOD_FIT / 2:
                readings[crop] = [*(each for each in readings.get(crop, ()) if each.kind == "figure"), *blocks]
            answers.append(_answer_row(asker, crop, result, way))
        ways = {crop: not way for crop, way in ways.items() if _is_worth_another(readings[crop], crop, not way)}
    return [readings[each] for each in crops]


def _is_worth_another(blocks: Sequence[Block], crop: Crop, as_paragraph: bool) -> bool:
    part = crop.part
    if as_paragraph and part.letters > (MAX_PARAGRAPH_LETTERS if part.blocks or crop.is_paragraph else MAX_APART):
        return False
    is_borne_out = part.blocks and key_of(text_of(blocks)) == key_of(text_of(part.blocks))
    if is_borne_out and not (part.is_lacking or part.is_unreliable):
        return False  # two readings agree in every letter, which settles a mere doubt
    has_formula = part.is_known or any(each.kind == "formula" for each in blocks)
    return not has_formula and part.words > 0 and misfit(blocks, part) > GOOD_FIT


def _with_words_added(old: str, new: str) -> str:
    """Return a paragraph with the words that only a second reading has. Where they merely differ, the first stands."""
    ours, theirs = tokens_of(old), tokens_of(new)
    keys = ([each.key or each.text for each in tokens] for tokens in (ours, theirs))
    text, done, seen = "", 0, 0
    for start, at, size in Indel.opcodes(*keys).as_matching_blocks():  # the last is empty
        first, second = ours[done:start], theirs[seen:at]
        lengths = [sum(len(each.key) for each in tokens) for tokens in (first, second)]
        chosen = second if lengths[1] > 1.5 * lengths[0] + 2 * bool(lengths[0]) else first
        text += "".join(
            (each.space or " " * (each is ours[0] or each is theirs[0])) + each.text
            for each in [*chosen, *ours[start : start + size]]
        )
        done, seen = start + size, at + size
    return text.strip()


def _joined(upper: Block, lower: Block) -> Block | None:
    """Return the one block that a cut has split into these two, or None if they are two."""
    if not (upper.box and lower.box and overlap(upper.box, lower.box, 0) > 0):
        return None
    if upper.kind == lower.kind == "table":
        is_one = bool(upper.cells) and shape_of(upper.cells)[1] == shape_of(lower.cells)[1]
    else:
        is_one = (
            upper.kind in PROSE and lower.kind == "text" and lower.text[:1].islower() and upper.text[-1:] not in ".:?!"
        )
    return replace(merged([upper, lower]), box=around([upper.box, lower.box])) if is_one else None


def _as_one(readings: Sequence[list[Block]]) -> list[Block]:
    """Return the blocks of a region's parts."""
    blocks: list[Block] = []
    for own in readings:
        both = _joined(blocks[-1], own[0]) if blocks and own else None
        blocks = [*blocks[:-1], both, *own[1:]] if both else [*blocks, *own]
    return blocks


def _improved(region: Region, new: list[Block]) -> list[Block] | None:
    """Return the blocks for a region that has a `new` reading, or None if those that it has fit its ink as well."""
    old = region.blocks
    if region.is_known:
        return [each for each in new if each.kind == "formula"] or None
    if not count_words(new):
        return None
    if not count_words(old):
        return new if region.is_lacking or misfit(new, region) < MIN_FIT else None
    if all(each.box and each.kind != "figure" for each in old):
        new = [each for each in new if each.kind != "figure"]
    if old[0].kind == "table" and not region.is_lacking and all(each.kind != "table" for each in new):
        return None
    before, text = text_of(old), text_of(new)
    # A reading that bears out a part of the first is no reason to drop the rest, unless that repeats itself.
    if (
        len(text) < len(before)
        and fuzz.partial_ratio(text, before) >= COPY
        and not (region.is_unreliable or repeats_itself(before))
    ):
        return None
    is_trusted = not (region.is_unreliable or has_surplus(old, region))
    if region.has_one_paragraph:
        # The model saw this block on its page, so its kind stays, and its words if it has only skipped some.
        is_same = is_trusted and fuzz.partial_ratio(before, text) >= SAME
        if is_trusted and not is_same and misfit(new, region) > GOOD_FIT:
            return None
        if is_same or len(new) == 1 or old[0].kind != "text":
            box = around(each.box for each in [*old, *new] if each.box)
            new = [replace(with_text(old[0], _with_words_added(before, text) if is_same else text), box=box)]
    return (
        new
        if misfit(new, region)
        < max(misfit(old, region) - (0 if is_trusted else GOOD_FIT / 4), GOOD_FIT * region.is_unreliable)
        else None
    )


def without_copies(blocks: Sequence[Block], regions: Sequence[Region]) -> list[Block]:
    """Return the blocks without those that have too little print in their box, and whose text is in others."""
    suspects = [each for region in regions if has_surplus(region.blocks, region) for each in region.blocks if each.box]
    kept = [*blocks]
    for at in reversed(range(len(kept))):
        if kept[at] in suspects:
            others = text_of([*kept[:at], *kept[at + 1 :]])
            if len(others) >= len(kept[at].text) and fuzz.partial_ratio(kept[at].text, others, score_cutoff=COPY):
                del kept[at]
    prose = key_of(text_of(each for each in kept if each.kind in PROSE))
    return [
        _without_copied_lines(each, prose) if each.kind == "code" and each.source == "model" else each for each in kept
    ]


def _without_copied_lines(code: Block, prose: str) -> Block:
    """Return code without the paragraph that the model has run on into. One line may be quoted on purpose."""
    lines = code.text.split("\n")
    own = [each for each in lines if len(key_of(each)) < MIN_COPIED_LETTERS or key_of(each) not in prose]
    return with_text(code, "\n".join(own).rstrip()) if len(own) < len(lines) - 1 else code


def read_regions(
    asker: Asker,
    sheet: Sheet,
    blocks: list[Block],
    regions: Sequence[Region],
    max_letters: Sequence[float],
    zoom: float,
    answers: list[Row],
) -> Task[list[Block]]:
    """Read each region in parts of at most its `max_letters`, and return the page's blocks with the better readings.

    `zoom` varies the pixels from those of an earlier reading. `answers` gets what the model wrote.
    """
    parts = [_parts(each, sheet, most) if each.lines else [] for each, most in zip(regions, max_letters, strict=True)]
    readings: list[list[Block]] = []
    for crops in _crops(asker, sheet, [part for own in parts for part in own], blocks, zoom):
        readings += yield from _read_parts(asker, crops, answers)
    in_turn = iter(readings)
    for region, own in zip(regions, parts, strict=True):
        reading = _as_one([next(in_turn) for _ in own])
        if new := _improved(region, reading):
            places = [at for at, each in enumerate(blocks) if each in region.blocks]
            blocks = [each for each in blocks if each not in region.blocks]
            new = with_furniture_marked(new, blocks)
            within = in_fractions(region.box, sheet.size)
            blocks = [*blocks[: places[0]], *new, *blocks[places[0] :]] if places else inserted(blocks, new, within)
    return without_copies(blocks, regions)  # a block whose box was wrong may now have been read at its place


def read_areas(
    asker: Asker, sheet: Sheet, areas: Sequence[Area], answers: list[Row]
) -> Task[tuple[list[Block], list[Block]]]:
    """Read the areas of a layout. Return the page's blocks, and those among them whose reading did not end."""

    def part_of(area: Area) -> Region:
        box = scaled(area.box, sheet.size)
        lines = lines_of(sheet.ink.letters[inside(sheet.ink.letters, box)])
        return region_of(sheet, lines, [Block(area.kind, "", "", area.box)], box)._replace(box=box, turn=area.turn)

    results: list[Result] = []
    for crops in _crops(asker, sheet, [part_of(each) for each in areas if each.kind != "figure"], []):
        own = yield [each.request(asker, False, is_first=True) for each in crops]
        answers += (_answer_row(asker, crop, result) for crop, result in zip(crops, own, strict=True))
        results += own
    blocks, unfinished = [], []
    in_turn = iter(results)
    for area in areas:
        if area.kind == "figure":
            blocks.append(figure_block(area.box))
        else:
            blocks += (read := area.blocks(asker.blocks(result := next(in_turn))))
            unfinished += read if result.finish_reason != "stop" else []
    return blocks, unfinished
