"""`Document` and `Page`: what was read, in the page's own coordinates."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, TypeAlias

from qvl.media.boxes import Box, scaled, unturned_box
from qvl.ocr.blocks import Block

Status: TypeAlias = Literal["read", "blank", "incomplete", "failed", "looped", "cut off", "not read"]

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


def notes_on(page: Page) -> list[tuple[str, str]]:
    """Return what a document says at the end of a page that is incomplete or has warnings, each after its label."""
    notes = [(f"Warning on page {page.number}:", each) for each in page.warnings]
    if page.error or page.status in _NOTES:
        cause = page.error or _NOTES[page.status]
        notes.insert(0, (f"Page {page.number}", f"{'failed' if page.status == 'failed' else 'is incomplete'}: {cause}"))
    return notes


@dataclass(frozen=True)
class Document:
    """One input, as `Model.ocr` returns it.

    Attributes:
        source: The input's path.
        markdown: Its text. A page that is incomplete or has a warning says so in its place.
        pages: A `Page` for each of its pages.
        files: The paths that it has in the output folder, by format.
        blocks: Its blocks in reading order, without headers and footers. A paragraph or a table that crosses a column
            or a page is one, and its `parts` say where.
    """

    source: str
    markdown: str
    pages: list[Page]
    files: dict[str, Path]
    blocks: list[Block] = field(default_factory=list)

    @property
    def tables(self) -> list[Block]:
        """Its tables, each with `cells` and `to_pandas()`."""
        return [each for each in self.blocks if each.kind == "table"]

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
