"""Writes a PDF's links into its blocks' Markdown. Their addresses come from the file, and never from the model."""

import html
import re
from collections.abc import Sequence
from dataclasses import replace
from urllib.parse import quote

from rapidfuzz import fuzz

from qvl.media.boxes import as_array, grown, inside, unturned_box
from qvl.media.pdf_navigation import CONTEXT, Link
from qvl.ocr.blocks import Block
from qvl.ocr.escaping import CODE_SPAN, LETTER, MATH
from qvl.ocr.pages import Page

_SAFE = re.compile(r"https?://|ftp://|mailto:|tel:", re.IGNORECASE)  # others may run a script or open a local file
# What a link may not reach into. In a paragraph the last is the number of its item.
_MARKUP = re.compile(rf"{CODE_SPAN}|{MATH}|\\.|</?\w[^<>]*>|&#?\w+;|[*|]|^ *\d+[.)] ")


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", text)


def _likeness(ours: str, theirs: str) -> float:
    """Return how alike the ends of two texts are. Their last letters count most."""
    ours, theirs = _letters(ours), _letters(theirs)
    return sum(fuzz.ratio(ours[-count:], theirs[-count:]) for count in (6, CONTEXT // 2))


def _escaped_end(found: re.Match[str]) -> str:
    return f"\\{found[1]}" if found[1] else found[0]


def with_links_written(block: Block) -> Block:
    """Return a block with each of its `links` in its Markdown, at the words that have the same text before them."""
    source, is_html = block.markdown, block.markdown.startswith("<table>")
    # An escaped mark may lie in a link's text, and other markup may not.
    free = _MARKUP.sub(lambda found: found[0] if found[0][0] == "\\" else "\0" * len(found[0]), source)
    written: dict[tuple[int, int], Link] = {}
    for link in block.links:
        pattern = r"(?:[^\w\0]|_){0,6}".join(map(re.escape, _letters(link.text)))
        if spans := [each.span() for each in re.finditer(f"(?<!{LETTER}){pattern}(?!{LETTER})", free) if pattern]:
            scores = [_likeness(free[max(0, start - 3 * CONTEXT) : start], link.before) for start, _ in spans]
            start, end = spans[scores.index(max(scores))]
            written[start, end] = link
            free = free[:start] + "\0" * (end - start) + free[end:]
    for (start, end), link in sorted(written.items(), reverse=True):
        url, words = quote(link.url, safe="%/:?#@!&+,;=~"), source[start:end]
        if is_html:
            source = f'{source[:start]}<a href="{html.escape(url)}">{words}</a>{source[end:]}'
        else:  # after "!" a link would be a remote picture, and after "]" a reference
            url, words = re.sub(r"&(?=#?\w+;)", "&amp;", url), re.sub(r"[\[\]]", r"\\\g<0>", words)
            source = re.sub(r"\\.|([!\]])\Z", _escaped_end, source[:start]) + f"[{words}]({url}){source[end:]}"
    return replace(block, markdown=source, links=tuple(link for _, link in sorted(written.items())))


def with_links(page: Page, links: Sequence[Link]) -> Page:
    """Return a page with the links that lie on its blocks' words."""
    if not (links := [each for each in links if _SAFE.match(each.url)]):
        return page
    places = as_array(unturned_box(each.box, -page.rotation) for each in links)
    left = dict(enumerate(links))
    blocks = []
    for block in page.blocks:
        is_near = inside(places, grown(block.box, 0.004)) if block.box else [False] * len(links)
        own = [at for at in left if is_near[at] and block.kind not in ("figure", "formula", "code")]
        blocks.append(with_links_written(replace(block, links=tuple(left[at] for at in own))) if own else block)
        left = {at: link for at, link in left.items() if link not in blocks[-1].links}
    return replace(page, blocks=blocks)
