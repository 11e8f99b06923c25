"""A document as Markdown, and as plain text."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qvl.ocr.blocks import Block
from qvl.ocr.escaping import escaped
from qvl.ocr.pages import Page, notes_on
from qvl.ocr.structure.merging import whole_blocks


class Section(NamedTuple):
    """The blocks that begin on a page, and the notes after them, each with its label."""

    page: int | None  # None for a run of pages that were not read
    blocks: list[Block]
    notes: list[tuple[str, str]]


def sections_of(pages: Sequence[Page]) -> Iterator[Section]:
    blocks = defaultdict(list)
    for block in whole_blocks(pages):
        blocks[block.parts[0].page].append(block)
    for is_read, run in itertools.groupby(pages, lambda each: each.status != "not read"):
        if is_read:
            yield from (Section(each.number, blocks[each.number], notes_on(each)) for each in run)
        else:
            first, *others = (each.number for each in run)
            yield Section(None, [], [("Not read:", f"page {first} to {others[-1]}" if others else f"page {first}")])


def markdown_of(pages: Sequence[Page]) -> str:
    """Join the pages. In a document of several, a comment marks where each begins."""
    text = ""
    marks: list[str] = []  # the comments and the notes that are due
    before: Block | None = None
    counts: dict[str, int] = {}  # for each open list with numbers, by its indentation, what a viewer would show next
    for section in sections_of(pages):
        marks += [f"<!-- page {section.page} -->"] if section.page and pages[1:] else []
        for block in (each for each in section.blocks if each.markdown):
            indent, number = re.match(r"( *)(?:(\d{1,9})[.)] )?", block.markdown).groups()  # type: ignore[union-attr]
            # A viewer counts on from a list's first number, so one that jumps must begin another list.
            if number and not marks and counts.get(indent, int(number)) != int(number):
                marks = ["<!-- -->"]
            # Only the number 1 can begin a list on the line after a text.
            is_tight = not (indent and number and int(number) != 1 and indent not in counts)
            if marks:  # they are indented as the item is, and so its list goes on
                text += "".join(f"\n\n{indent}{each}" for each in marks) + "\n\n"
            else:
                text += "\n" if before and before.kind == block.kind == "list" and is_tight else "\n\n"
            text += block.markdown
            counts = {key: each for key, each in counts.items() if len(key) < len(indent)}
            counts |= {indent: int(number) + 1} if number else {}
            marks, before = [], block
        marks += (f"> **{label}** {escaped(note)}" for label, note in section.notes)
    text = "\n\n".join([text, *marks]).strip()
    return text + "\n" * bool(text)


def _plain(block: Block) -> str:
    """Return a block's text on one line, unless it is a table or code. An item keeps its depth and its bullet."""
    if block.kind in ("table", "code"):
        return block.text
    text = " ".join(block.text.split())
    indent, marker = re.match(r"( *)(\S+ )?", block.markdown).groups("")  # type: ignore[union-attr]
    return indent + marker * (not text.startswith(marker)) + text if block.kind == "list" else text


def plain_text_of(pages: Sequence[Page]) -> str:
    """Return the document without markup, figures or marks for its pages. The notes stand in brackets."""
    text, before = "", None
    for section in sections_of(pages):
        for block in (each for each in section.blocks if each.kind != "figure"):
            text += ("\n" if before == block.kind == "list" else "\n\n") + _plain(block)
            before = block.kind
        for label, note in section.notes:
            text += f"\n\n[{label} {note}]"
            before = None
    return text.lstrip("\n") + "\n" * bool(text)
