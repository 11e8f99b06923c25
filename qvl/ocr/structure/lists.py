"""Gives the items of lists their depths: as the model has nested them, or else as the page indents them."""

import itertools
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace

from qvl.media.boxes import overlap
from qvl.ocr.blocks import FURNITURE, INDENT, Block
from qvl.ocr.pages import Page

MIN_INDENT = 0.9  # ems; numbers that are aligned at their right differ by less


def _columns(items: Sequence[Block]) -> Iterator[Sequence[Block]]:
    def is_apart(upper: Block, lower: Block) -> bool:
        return not (upper.box and lower.box and overlap(upper.box, lower.box, 0) > 0)

    starts = [at for at in range(1, len(items)) if is_apart(items[at - 1], items[at])]
    return (items[start:end] for start, end in itertools.pairwise([0, *starts, len(items)]))


def _indented_levels(items: Sequence[Block], page: Page) -> list[int]:
    """Return the depths of items that follow one another in one column, from where their lines begin."""
    sizes = [each.typography.size for each in items if each.typography]
    is_reversed = any(unicodedata.bidirectional(each) in ("R", "AL") for each in items[0].text)
    starts = [-each.box[2] if is_reversed else each.box[0] for each in items if each.box]
    if len(sizes) < len(items) or not page.size:
        return [1] * len(items)
    step = MIN_INDENT * max(sizes) * max(page.size) / page.size[page.rotation // 90 % 2]
    stops = [later for earlier, later in itertools.pairwise(sorted(starts)) if later - earlier > step]
    return [1 + sum(start >= stop for stop in stops) for start in starts]


def _at_level(item: Block, level: int) -> Block:
    return replace(item, markdown=INDENT * (level - 1) + item.markdown.lstrip(" "))


def with_lists_nested(pages: Sequence[Page]) -> list[Page]:
    """Return the pages with their items' depths. None is more than one below the last, or Markdown would show code."""
    nested = []
    level = 0  # of the last block, if that is an item
    for page in pages:
        blocks: list[Block] = []
        for is_list, group in itertools.groupby(page.blocks, lambda each: each.kind == "list"):
            run = [*group]
            if not is_list:
                level *= all(each.kind in FURNITURE or each.continues for each in run)
                blocks += run
                continue
            levels = [each.level or 1 for each in run]
            if max(levels) == 1:
                levels = [own for column in _columns(run) for own in _indented_levels(column, page)]
            above = [*range(1, level + 1)]  # the stated levels of the items that are open
            for item, own in zip(run, levels, strict=True):
                above = [*(each for each in above if each < own), own]
                blocks.append(_at_level(item, level := len(above)))
        nested.append(replace(page, blocks=blocks))
    return nested
