"""`Document` and `Page`: what was read, in the page's own coordinates, and its Markdown."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, TypeAlias

from qvl.media.boxes import Box, scaled, unturned_box
from qvl.ocr.blocks import FURNITURE, Block, escaped

Status: TypeAlias = Literal["read", "blank", "incomplete", "failed", "looped", "cut off", "not read"]

# A running header or footer lies within this share of the page's height from its edge, and has at most these letters.
MARGIN = 0.09
MAX_RUNNING_CHARACTERS = 150
_SMALL_NUMBER = re.compile(r"(?<![\d.,/-])\d{1,3}(?![\d.,-])")
_BEFORE_PAGE_NUMBER = re.compile(r"(^[\W_]*|\b(p|pg|page|p[a\u00e1]gina|seite)\W*|[|\u00b7\u2022]\s*)$", re.IGNORECASE)
_AMOUNT = re.compile(r"(?<![\d.])\d+[.,]\d\d(?![\d.])")
_NOTES = {
    "looped": "the model repeated itself, in every attempt",
    "cut off": "the answer was cut off at a limit on its length",
}


@dataclass(frozen=True)
class Page:
    """One page of a document.

    Attributes:
        number: Its number, from 1.
        status: "read", "blank", "incomplete" if it shows print that is not in its blocks, "failed", "looped",
            "cut off", or "not read", which is one that was not asked for.
        blocks: Its blocks in reading order, with the headers and footers.
        size: Its (width, height) as a viewer shows it, or None if it was not read. Boxes have the same unit.
        unit: "pt" for a PDF's page, and "px" for a picture.
        rotation: The degrees clockwise by which it was turned to be read. Boxes are on the page as it was given.
        error: Why it failed, or what it lacks.
        warnings: Sentences that say why its text may be wrong or incomplete.
        unread: The boxes of the print that it lacks.
    """

    number: int
    status: Status
    blocks: list[Block] = field(default_factory=list)
    size: tuple[float, float] | None = None
    unit: Literal["pt", "px"] | None = None
    rotation: int = 0
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    unread: list[Box] = field(default_factory=list)


@dataclass(frozen=True)
class Document:
    """One input, as `Model.ocr` returns it.

    Attributes:
        source: The input's path.
        markdown: Its text. A page that is incomplete or has a warning says so in its place.
        pages: A `Page` for each of its pages.
        files: The paths that it has in the output folder, by format.
    """

    source: str
    markdown: str
    pages: list[Page]
    files: dict[str, Path]

    @property
    def complete(self) -> bool:
        """Whether no page lacks print, failed, looped or was cut off."""
        return not any(each.status in ("incomplete", "failed", "looped", "cut off") for each in self.pages)


def in_page_coordinates(page: Page) -> Page:
    """Return the page with its boxes converted from fractions of the upright page."""

    def converted(box: Box) -> Box:
        left, top, right, bottom = (
            round(each, 1) for each in scaled(unturned_box(box, page.rotation), page.size or ())
        )
        return left, top, right, bottom

    blocks = [replace(each, box=each.box and converted(each.box)) for each in page.blocks]
    return replace(page, blocks=blocks, unread=[*map(converted, page.unread)])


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


def _body(page: Page) -> str:
    """Return a page's Markdown. Headers and footers stay if they are all its words, as on a label or a snippet."""
    blocks = [each for each in page.blocks if each.kind not in FURNITURE and each.markdown]
    blocks = blocks or [each for each in page.blocks if re.search(r"[^\W\d]", each.markdown)]
    text = ""
    for before, block in zip([None, *blocks], blocks, strict=False):
        in_list = before and before.kind == block.kind == "list"
        text += ("\n" if in_list else "\n\n") + block.markdown
    return text.strip()


def markdown_of(pages: Sequence[Page]) -> str:
    """Join the pages. In a document of several, a comment marks where each begins."""
    parts: list[str] = []
    for before, page in zip([None, *pages], pages, strict=False):
        if page.status == "not read":
            if not before or before.status != "not read":
                first = page.number
            else:
                parts.pop()
            parts.append(f"> **Not read:** page {first}{f' to {page.number}' * (page.number > first)}")
            continue
        notes = [f"**Warning on page {page.number}:** {escaped(each)}" for each in page.warnings]
        if page.error or page.status in _NOTES:
            cause = page.error or _NOTES[page.status]
            problem = f"failed: {cause}" if page.status == "failed" else f"is incomplete: {cause}"
            notes.insert(0, f"**Page {page.number}** {escaped(problem)}")
        parts += [f"<!-- page {page.number} -->" * (len(pages) > 1), _body(page), *(f"> {each}" for each in notes)]
    text = "\n\n".join(filter(None, parts))
    return text + "\n" * bool(text)
