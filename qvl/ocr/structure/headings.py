"""Gives headings their levels across a document, from its bookmarks, their numbers and their type.

The title has level 1. Each other heading lies one level under the last that outranks it, and at 2 if none does.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median
from typing import NamedTuple

from rapidfuzz import fuzz

from qvl.media.pdf_navigation import Bookmark
from qvl.ocr.blocks import MAX_LEVEL, Block, Typography, text_block
from qvl.ocr.pages import Page
from qvl.ocr.text_layer.tokens import key_of

# Type is larger or bolder from these ratios on. A scan's sizes are measured, and so less exact than a PDF's.
LARGER = {"pdf": 1.03, "both": 1.03, "model": 1.08}
FAR_LARGER = 1.15
BOLDER = 1.25
TITLE_SIZE = 1.5  # of the body's, for a title that is the only heading
MAX_CHARACTERS = 120  # of a heading that the model took for something else
SAME_TITLE = 90  # percent
_NUMBER = re.compile(
    r"(?:(?:chapter|part|section|appendix|annex|article|kapitel|chapitre|cap[i\xed]tulo) +)?"
    r"(?-i:(\d{1,3}(?:\.\d{1,3})*|[A-Z](?:\.\d{1,3})+)\.?|([A-Z]|[IVX]{2,5})(?:[.:]|(?<=\w\w \w)))(?:[:)]?\s|$)",
    re.IGNORECASE,
)


class _Heading(NamedTuple):
    page: int  # its place among the pages
    at: int  # its place among that page's blocks
    block: Block
    number: tuple[str, ...]  # ("2", "1") for "2.1"
    bookmark: int  # the level of its bookmark, or 0


def _number_of(text: str) -> tuple[str, ...]:
    found = _NUMBER.match(text)
    return tuple(re.sub(r"^(\d+)\.0$", r"\1", found[1] or found[2]).split(".")) if found else ()


def _bookmark_levels(blocks: Sequence[Block], bookmarks: Sequence[Bookmark]) -> dict[int, int]:
    """Return the level of the bookmark that names a block, by the block's place. Either may lack the other's number."""

    def key(text: str) -> str:
        found = _NUMBER.match(text)
        return key_of(text[found.end() :] if found else text) or key_of(text)

    kinds = ("heading", "text", "list")
    keys = {at: key(each.text) for kind in kinds for at, each in enumerate(blocks) if each.kind == kind}
    levels = {}
    for bookmark in bookmarks if keys else ():
        scores = {at: fuzz.ratio(own, key(bookmark.title)) * bool(own) for at, own in keys.items() if at not in levels}
        if scores and scores[best := max(scores, key=scores.__getitem__)] >= SAME_TITLE:
            levels[best] = bookmark.level
    return levels


def _contrast(one: Typography, other: Typography, larger: float) -> int:
    """Return 1 if one type stands out more than another, -1 if less, and 0 if they are alike."""
    for ratio, least in ((one.size / other.size, larger), (one.weight / max(other.weight, 1e-3), BOLDER)):
        if not 1 / least < ratio < least:
            return 1 if ratio > 1 else -1
    return 0


def _prominence(one: _Heading, other: _Heading) -> int:
    """Return whether one heading looks more important than another (1) or less (-1). Else the model may tell."""
    ours, theirs = one.block.typography, other.block.typography
    if ours and theirs:
        larger = max(LARGER[each.block.source] for each in (one, other))
        in_capitals = [each.block.text.isupper() and len(each.block.text) > 6 for each in (one, other)]
        contrast = _contrast(ours._replace(weight=1), theirs._replace(weight=1), larger)
        contrast = contrast or in_capitals[0] - in_capitals[1] or _contrast(ours, theirs, larger)
        if contrast or one.page != other.page:  # the model's levels hold only within a page
            return contrast
    if not (one.block.kind == other.block.kind == "heading"):
        return 0
    return max(-1, min((other.block.level or 0) - (one.block.level or 0), 1))


def _is_under(heading: _Heading, above: _Heading) -> bool:
    ours, theirs = heading.number, above.number
    if theirs and ours[: len(theirs)] == theirs != ours:
        return True
    if heading.bookmark and above.bookmark:
        return heading.bookmark > above.bookmark
    if ours and theirs and ours[0].isdigit() == theirs[0].isdigit():
        types = heading.block.typography, above.block.typography
        is_far_smaller = types[0] and types[1] and types[1].size > FAR_LARGER * types[0].size
        is_restart = ours == ("1",)  # as numbered steps are, within a section
        if not (is_far_smaller or is_restart or len(ours) > len(theirs) or not ours[0].isdigit()):
            return False
        return _prominence(above, heading) + (len(ours) > len(theirs)) > 0
    return _prominence(above, heading) > 0


def _body_type(pages: Sequence[Page]) -> Typography | None:
    """Return the size and the weight of the paragraphs' type."""
    blocks = (each for page in pages for each in page.blocks if each.kind == "text")
    types = [each.typography for each in blocks if each.typography for _ in range(1 + len(each.text) // 100)]
    return Typography(*map(median, zip(*types, strict=True))) if types else None


def _as_text_if_prose(block: Block, body: Typography | None) -> Block:
    """A model may take a paragraph's last line, alone at the top of a page, for a heading."""
    own = block.typography
    is_sentence_end = block.kind == "heading" and block.text[:1].islower() and block.text.endswith(".")
    if is_sentence_end and own and body and not _contrast(own, body, LARGER[block.source]):
        return replace(block, kind="text", markdown=block.markdown.lstrip("# "))
    return block


def _headings_of(
    pages: Sequence[Page], bookmarks: Mapping[int, Sequence[Bookmark]], body: Typography | None
) -> list[_Heading]:
    """Return the headings, and the short blocks that a bookmark names or that are set as the model's headings are."""
    types = {each.typography for page in pages for each in page.blocks if each.kind == "heading"}
    styles = {
        each._replace(size=round(each.size, 4), weight=round(each.weight, 2), width=0, indent=0, slack=0)
        for each in types
        if each
    }
    headers = Counter(
        re.sub(r"[\W\d]", "", each.text) for page in pages for each in page.blocks if each.kind == "header"
    )

    def looks_like_one(block: Block) -> bool:
        own, text = block.typography, block.text
        if not (own and body and re.search(r"[^\W\d]{3}", text)) or len(text) > MAX_CHARACTERS or text[-1] in ".,;:":
            return False
        if block.kind == "header":  # a model takes a heading at the top of a page for one
            is_possible = headers[re.sub(r"[\W\d]", "", text)] == 1 and own.size > FAR_LARGER * body.size
        else:
            is_possible = block.kind in ("text", "list") and (
                own.size > FAR_LARGER * body.size or bool(_number_of(text))
            )
        larger = LARGER[block.source]
        stands_out = is_possible and _contrast(own, body, larger) > 0
        return stands_out and any(not _contrast(own, each, larger) for each in styles)

    headings: list[_Heading] = []
    for number, page in enumerate(pages):
        levels = _bookmark_levels(page.blocks, bookmarks.get(page.number, ()))
        headings += (
            _Heading(number, at, each, _number_of(each.text), levels.get(at, 0))
            for at, each in enumerate(page.blocks)
            if each.kind == "heading" or (at in levels and len(each.text) <= MAX_CHARACTERS) or looks_like_one(each)
        )
    return headings


def _title_among(headings: Sequence[_Heading], body: Typography | None) -> _Heading | None:
    """Return the heading on the first page that outranks all others, apart from its own repeats."""
    if not (candidates := [each for each in headings if not each.page and not each.number][:3]):
        return None
    best = max(candidates, key=lambda each: sum(_prominence(each, other) for other in candidates))
    others = [each for each in headings if key_of(each.block.text) != key_of(best.block.text)]
    if others:
        is_root = best.bookmark == 1 and min((each.bookmark for each in others if each.bookmark), default=0) > 1
        is_stated = best.block.level == 1 and all(each.block.level != 1 for each in others)
        least = min(_prominence(best, each) for each in others)
        return best if is_root or least > 0 or (is_stated and not least) else None
    own = best.block.typography
    return best if best.block.level == 1 or (own and body and own.size >= TITLE_SIZE * body.size) else None


def _at_level(block: Block, level: int) -> Block:
    hashes = "#" * min(level, MAX_LEVEL) + " "
    if block.kind == "heading":
        return replace(block, markdown=hashes + block.markdown.lstrip("# "))
    return replace(block, kind="heading", markdown=text_block("heading", block.text, None, hashes).markdown)


def with_heading_levels(pages: Sequence[Page], bookmarks: Mapping[int, Sequence[Bookmark]]) -> list[Page]:
    """Return the pages with their headings' levels. `bookmarks` are by page. With no evidence, the model's stay."""
    body = _body_type(pages)
    pages = [replace(page, blocks=[_as_text_if_prose(each, body) for each in page.blocks]) for page in pages]
    headings = _headings_of(pages, bookmarks, body)
    if not any(each.number or each.bookmark or each.block.typography for each in headings):
        return [*pages]
    title = _title_among(headings, body)
    bookmarked = {each.bookmark for each in headings if each.bookmark and each is not title}
    blocks = [[*page.blocks] for page in pages]
    above: list[tuple[_Heading, int]] = []  # the headings of the sections that are open, with their levels
    for heading in headings:
        level = 1
        if heading is not title:
            # Bookmarks that all have one level may only be a list of pages.
            heading = heading._replace(bookmark=heading.bookmark if len(bookmarked) > 1 else 0)
            while above and not _is_under(heading, above[-1][0]):
                above.pop()
            parent, level = above[-1] if above else (None, 1)
            # A number tells how many levels the model has missed, and in an excerpt how many lie on other pages.
            level += max(1, len(heading.number) - len(parent.number) if parent and parent.number else 0)
            level = max(
                level, 0 if title else 1 + len(heading.number), 2 + heading.bookmark - min(bookmarked, default=0)
            )
            above.append((heading, level))
        blocks[heading.page][heading.at] = _at_level(heading.block, level)
    return [replace(page, blocks=own) for page, own in zip(pages, blocks, strict=True)]
