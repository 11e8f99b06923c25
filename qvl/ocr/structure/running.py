"""Finds the running headers and footers that the model has not labelled."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from qvl.ocr.blocks import Block
from qvl.ocr.pages import Page

# A running header or footer lies within this share of the page's height from its edge, and has at most these letters.
MARGIN = 0.09
MAX_RUNNING_CHARACTERS = 150
_SMALL_NUMBER = re.compile(r"(?<![\d.,/-])\d{1,3}(?![\d.,-])")
_BEFORE_PAGE_NUMBER = re.compile(r"(^[\W_]*|\b(p|pg|page|p[a\u00e1]gina|seite)\W*|[|\u00b7\u2022]\s*)$", re.IGNORECASE)
_AMOUNT = re.compile(r"(?<![\d.])\d+[.,]\d\d(?![\d.])")


def may_be_running(block: Block) -> bool:
    """Return whether a block's text could be a header or a footer. An amount never is."""
    return block.kind == "text" and len(block.text) <= MAX_RUNNING_CHARACTERS and not _AMOUNT.search(block.text)


def _with_page_offsets(text: str, page: int) -> list[tuple[str, int, str]]:
    """Split a text at each number that may be a page number, and give that as its distance from `page`."""
    splits = [(text[: each.start()], int(each[0]) - page, text[each.end() :]) for each in _SMALL_NUMBER.finditer(text)]
    return [each for each in splits if not each[1] or _BEFORE_PAGE_NUMBER.search(each[0])]


def with_running_text_marked(pages: Sequence[Page]) -> list[Page]:
    """Mark the headers and footers that the model did not: short text in a margin that most pages repeat.

    It may differ by a page number, which rises with the page. Left and right pages often have a header each, so a third
    of the pages is enough. A text with an amount is always kept. One with another number is kept on its first page.
    """
    places = defaultdict(list)
    for at, page in enumerate(pages):
        for index, block in enumerate(page.blocks):
            if block.box and may_be_running(block):
                kind = "header" if block.box[3] < MARGIN else "footer" if block.box[1] > 1 - MARGIN else None
                for key in [(block.text, None, ""), *_with_page_offsets(block.text, page.number)] if kind else ():
                    places[kind, key].append((at, index))
    blocks = [[*page.blocks] for page in pages]
    enough = max(2, sum(bool(each) for each in blocks) / 3)
    for (kind, (before, _, after)), found in places.items():
        has_number = bool(re.search(r"\d", before + re.sub(r"^\s*(/|\w{2,3}\s)\s*\d+", "", after)))  # not "of 9"
        for at, index in found[has_number:] if len({at for at, _ in found}) >= enough else ():
            blocks[at][index] = replace(blocks[at][index], kind=kind)  # type: ignore[arg-type]
    return [replace(page, blocks=own) for page, own in zip(pages, blocks, strict=True)]
