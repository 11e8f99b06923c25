"""Puts blocks that the model's first reading lacked at their place on the page. Boxes are in its fractions."""

from collections.abc import Sequence
from dataclasses import replace

from qvl.media.boxes import Box, around, overlap
from qvl.ocr.blocks import FURNITURE, Block, Kind
from qvl.ocr.structure.running import MARGIN, may_be_running

CLEARANCE = 0.012  # of the page's side: the least gap between a header or a footer and the text
SIDE_MARGIN = 0.12  # of the page's width; it holds stamps that run up the page


def _middle(box: Box, axis: int) -> float:
    return (box[axis] + box[axis + 2]) / 2


def inserted(blocks: Sequence[Block], new: Sequence[Block], within: Box | None = None) -> list[Block]:
    """Return the blocks with the `new` ones together, between those above and below them in their column.

    `within` is the region that they were read from, which may be the rest of their column.
    """
    if not (boxes := [each.box for each in new if each.box]):
        return [*blocks, *new]
    box = around(boxes)
    body = {at: each.box for at, each in enumerate(blocks) if each.box and each.kind not in FURNITURE}
    in_column = [at for at, each in body.items() if overlap(each, box, 0) > 0]
    start = 1 + max((at for at in in_column if _middle(body[at], 1) < _middle(box, 1)), default=-1)
    end = min((at for at in in_column if at >= start), default=len(blocks))
    others = {at: each for at, each in body.items() if start <= at < end}
    column = [box, *(body[at] for at in in_column if at == start - 1)]
    beside = any(
        overlap(each, own, 1) > 0 > overlap(each, own, 0)
        for at, each in others.items()
        for own in column
        if blocks[at].kind != "figure"
    )
    if beside:  # there are columns, and the left comes first
        bottom = max(box[3], (within or box)[3])
        before = [at for at, each in others.items() if each[0] < box[0] and (each[1] < bottom or end < len(blocks))]
    else:
        before = [at for at, each in others.items() if each[1] < box[1]]
    place = max(before, default=start - 1) + 1
    while start and place < end and not blocks[place].box and blocks[place].kind == "formula":
        place += 1
    while not start and not before and place < len(blocks) and blocks[place].kind == "header":
        place += 1
    if all(each.kind in FURNITURE for each in new):
        place = 0 if new[0].kind == "header" else len(blocks)
    return [*blocks[:place], *new, *blocks[place:]]


def with_furniture_marked(new: Sequence[Block], blocks: Sequence[Block]) -> list[Block]:
    """Mark the `new` blocks that are headers or footers: short texts in a margin, well clear of all the page's text."""

    def margin_of(block: Block) -> Kind | None:
        if not block.box or not may_be_running(block):
            return None
        left, top, right, bottom = block.box
        if (
            bottom - top > 3 * (right - left)
            and len(block.text) > 8
            and (right < SIDE_MARGIN or left > 1 - SIDE_MARGIN)
        ):
            return "header"
        return "header" if bottom < MARGIN else "footer" if top > 1 - MARGIN else None

    body = [each.box for each in blocks if each.box and each.kind not in (*FURNITURE, "figure")]
    body += [each.box for each in new if each.box and not margin_of(each)]

    def marked(block: Block) -> Block:
        kind = margin_of(block)
        if not (kind and block.box and body):
            return block
        is_clear = min(overlap(block.box, around(body), axis) for axis in (0, 1)) < -CLEARANCE
        return replace(block, kind=kind) if is_clear else block

    return [*map(marked, new)]
