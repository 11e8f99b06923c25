"""Makes one block of the parts of a paragraph or a table."""

import itertools
import re
from collections.abc import Container, Sequence
from dataclasses import replace

from rapidfuzz.distance import Levenshtein

from qvl.media.pdf_words import UNSPACED
from qvl.ocr.blocks import FURNITURE, Block, Part, table_block
from qvl.ocr.cells import Cell, count_header_rows, has_spans, html_table, shape_of
from qvl.ocr.pages import Page
from qvl.ocr.structure.links import with_links_written

MAX_HEADER_ROWS = 3
MIN_MISREAD = 6  # letters of a word in which a scan's header may differ by one
_WORD = r"[^\W\d_]+"


def _are_same(ours: str, theirs: str, is_exact: bool) -> bool:
    """Return whether two rows have the same text. Unless it `is_exact`, one letter of a long word may be misread."""
    differences = [(a, b) for a, b in itertools.zip_longest(ours.split(), theirs.split(), fillvalue="") if a != b]
    is_slip = len(differences) == 1 and all(each.isalpha() and len(each) >= MIN_MISREAD for each in differences[0])
    is_slip = is_slip and not is_exact and Levenshtein.distance(*differences[0]) == 1
    return is_slip or "".join(ours.split()) == "".join(theirs.split())


def count_repeated_rows(upper: Block, lower: Block) -> int:
    """Return how many of a table's leading rows repeat the header of its first part."""
    most = min(max(count_header_rows(upper.cells), 1), MAX_HEADER_ROWS)
    count = 0
    for ours, theirs in zip(*(each.text.split("\n", most + 1)[: most + 1] for each in (upper, lower)), strict=False):
        is_same = _are_same(ours, theirs, upper.source == lower.source == "pdf")
        # A row under the header may repeat by chance, unless a merged cell shows that it belongs to the header.
        is_header = count < most or any(each.columns > 1 for each in upper.cells if each.row == count - 1)
        if not (ours.strip() and is_same and is_header):
            break
        count += 1
    return 0 if any(each.row < count < each.row + each.rows for each in lower.cells) else count


def _merged_table(parts: Sequence[Block]) -> Block:
    """Return one table with the rows of all. Its Markdown is made of theirs, which may have emphasis and links."""
    is_html = any(has_spans(each.cells) for each in parts)
    cells: list[Cell] = []
    lines: list[str] = []
    height = 0
    for at, part in enumerate(parts):
        skipped = count_repeated_rows(parts[0], part) if at else 0
        own = [each._replace(is_heading=each.is_heading and not at) for each in part.cells]
        rows, _ = shape_of(own)
        own = [each._replace(rows=min(each.rows, rows - each.row)) for each in own]
        cells += (each._replace(row=each.row - skipped + height) for each in own if each.row >= skipped)
        height += rows - skipped
        if is_html:
            lines += with_links_written(replace(part, markdown=html_table(own))).markdown.split("\n")[1 + skipped : -1]
        else:
            header, rule, *others = part.markdown.split("\n")
            lines += [header, *others][skipped:] if at else [header, rule, *others]
    return replace(table_block(cells), markdown="\n".join(["<table>", *lines, "</table>"] if is_html else lines))


def _glued(upper: str, lower: str, words: Container[str]) -> tuple[bool, str]:
    """Return whether a hyphen at the end of `upper` only breaks a word, and what goes between the two texts."""
    if re.search(f"[{UNSPACED}]$", upper) or re.match(f"[{UNSPACED}]", lower):
        return False, ""
    is_suspended = re.match(r"(and|or|to|und|oder)\b", lower) and upper.endswith("-")  # short- and long-term
    if is_suspended or not re.search(r"\w[-\u2010\u2013\u2014]$", upper):
        return False, " "
    tail, head = re.search(rf"({_WORD})[-\u2010]$", upper), re.match(_WORD, lower)
    if not (tail and head and head[0].islower()):
        return False, ""
    first, second = tail[1].casefold(), head[0].casefold()
    is_compound = f"{first}-{second}" in words or (first in words and second in words and len(second) > 3)
    return first + second in words or not is_compound, ""


def merged(parts: Sequence[Block], words: Container[str] = ()) -> Block:
    """Return the parts as one block, with the box of the first. `words` are those that the document has elsewhere."""
    first, *others = parts
    whole = _merged_table(parts) if first.kind == "table" and others else first
    for part in others if first.kind != "table" else ():
        is_broken, joint = _glued(whole.text[-60:], part.text, words)
        text, markdown = (
            each[:-1] if is_broken and each[-1] in "-\u2010" else each for each in (whole.text, whole.markdown)
        )
        whole = replace(whole, text=text + joint + part.text, markdown=markdown + joint + part.markdown.lstrip("> "))
    source = first.source if all(each.source == first.source for each in others) else "both"
    return replace(whole, box=first.box, source=source, links=tuple(link for each in parts for link in each.links))


def _body(page: Page) -> list[Block]:
    """Return a page's blocks. Headers and footers stay only if they are all its words, as on a label or a snippet."""
    is_alone = not any(each.markdown for each in page.blocks if each.kind not in FURNITURE)
    return [
        each for each in page.blocks if each.kind not in FURNITURE or (is_alone and re.search(_WORD, each.markdown))
    ]


def whole_blocks(pages: Sequence[Page]) -> list[Block]:
    """Return a document's blocks. One that `continues` is part of the last table, or of the last paragraph or item."""
    groups: list[list[tuple[int, Block]]] = []
    last: dict[str, list[tuple[int, Block]]] = {}  # by kind
    for page in pages:
        for block in _body(page):
            kind = "text" if block.kind == "list" else block.kind
            if not (block.continues and kind in last):
                last[kind] = []
                groups.append(last[kind])
            last[kind].append((page.number, block))
    # The halves of a broken word stand at the ends of their blocks, and do not count.
    inner = " ".join(" ".join(each.text.split()[1:-1]) for page in pages for each in page.blocks).casefold()
    words = set(re.findall(rf"{_WORD}(?:-{_WORD})?", inner))
    return [
        replace(
            merged([each for _, each in group], words), parts=tuple(Part(number, each.box) for number, each in group)
        )
        for group in groups
    ]
