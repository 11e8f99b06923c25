"""Markdown, as most readers write it, with tables in HTML or OTSL and figures with boxes."""

import html
import re
from collections.abc import Iterator
from dataclasses import replace

from markdown_it import MarkdownIt
from markdown_it.token import Token

from qvl.media.boxes import Box
from qvl.media.sizes import Size
from qvl.ocr.blocks import INDENT, Block, box_of, figure_block, table_block, text_block
from qvl.ocr.cells import Cell, pipe_table
from qvl.ocr.escaping import CODE_SPAN, MATH, in_dollars, model_markdown
from qvl.ocr.formats.html import parse_html, soup_of
from qvl.ocr.formats.otsl import CELL_TAG, otsl_cells
from qvl.text.amounts import comparisons_as_text

THOUSANDTHS = (1000, 1000)
OLMOCR_SIDE = 2048  # its figures' boxes are on a page with this longer side, whatever the size that it has read
MAX_NESTING = 100  # the parser drops what follows a deeper list or quotation
# With these rules, "[1]: A note" would vanish as a link's definition, and an indented paragraph would be code.
_PARSER = MarkdownIt("commonmark", {"maxNesting": MAX_NESTING}).disable(["reference", "code", "html_block"])
_PARSER.use(comparisons_as_text)
_RULE = r"[ \t]*(?=[^\n]*\|)\|?(?:[ \t]*:?-+:?[ \t]*(?:\||$))+[ \t]*$"  # under a pipe table's header
# What is taken out before the Markdown is parsed. A fence only hides what is in it.
_EMBEDDED = re.compile(
    r"(?P<fence>^[ \t]*```[^`\n]*$.*?(?:^[ \t]*```|\Z))"
    r"|(?P<html><table\b[^<>]*>\s*<(?:t[rdh]|tbody|caption|col).*?(?:</table>|\Z))"
    rf"|(?P<otsl>(?:<otsl>)?{CELL_TAG}.*?(?:<nl>(?! *\n?{CELL_TAG})(?:\s*</otsl>)?|\Z))"
    rf"|(?P<pipes>^[^\n|]*\|[^\n]*\n{_RULE}(?:\n[^\n|]*\|[^\n]*)*)"
    r"|^[ \t]*(?P<formula>\$\$(?:(?!\$\$|\n\n).)+\$\$|\\\[(?:(?!\\\]|\n\n).)+\\\])[ \t]*$"
    r"|!\[(?P<description>[^\]\n]*)\]\(page_(?P<olmocr>\d+_\d+_\d+_\d+)\.png\)"  # x, y, width and height
    r'|<img src="images/bbox_(?P<ovis>\d+_\d+_\d+_\d+)\.jpg"(?: alt="(?P<alt>[^"\n]*)")? ?/?>',  # two corners
    re.DOTALL | re.MULTILINE,
)
_KEPT = re.compile(f"{CODE_SPAN}|{MATH}")


def _inline(source: str) -> tuple[str, str]:
    """Return the plain text of inline Markdown, and its safe form. Formulas stay as they are written."""
    source = in_dollars(source.strip())
    literal = model_markdown(source, lambda formula: re.sub(r"[\\*_&<\[]", r"\\\g<0>", formula))
    shown = soup_of(_PARSER.renderInline(literal)).get_text()
    return "\n".join(map(str.strip, shown.strip().split("\n"))), model_markdown(source)


def _row(line: str, width: int) -> list[str]:
    """Split a pipe table's row. If that gives more than `width` cells, the bars in formulas and code part none."""

    def split(text: str) -> list[str]:
        cells = re.split(r"(?<!\\)\|", re.sub(r"^\||(?<!\\)\|$", "", text.strip()))
        return [each.replace("\\|", "|") for each in cells]

    if len(cells := split(line)) <= width:
        return cells
    return split(_KEPT.sub(lambda kept: kept[0].replace("|", "\\|"), in_dollars(line)))


def _pipe_table(source: str, box: Box | None) -> Block:
    """Return a pipe table's block. It is as wide as its widest row, since viewers drop the cells beyond the header."""
    header, rule, *lines = source.split("\n")
    rows = [[*map(_inline, _row(line, len(re.findall("-+", rule))))] for line in (header, *lines)]
    width = max(map(len, rows))
    rows = [row + [("", "")] * (width - len(row)) for row in rows]
    cells = [
        Cell(text, at, column, 1, 1, not at) for at, row in enumerate(rows) for column, (text, _) in enumerate(row)
    ]
    block = table_block(cells, box)
    return replace(block, markdown=pipe_table([[each for _, each in row] for row in rows])) if block.text else block


def _paragraph(opening: Token, source: str, box: Box | None, marker: str, level: int, quotes: int) -> Block:
    """Return the block of a heading or a paragraph, which is an item at this `level` if it has a `marker`."""
    text, markdown = _inline(source)
    markdown = re.sub(r"(?m)^[ \t]*>", r"\\>", markdown)  # a comparison, which a viewer would take for a quotation
    # Without its indentation, a later line could begin a block of its own.
    markdown = re.sub(r"\n\s*(?=[-+*#=|~\d])", " ", markdown)
    number = marker if marker[:1].isdigit() else ""
    if opening.type == "heading_open":
        return Block("heading", number + text, f"{'#' * int(opening.tag[1])} {number}{' '.join(markdown.split())}", box)
    if marker:
        return Block("list", number + text, INDENT * (level - 1) + marker + markdown, box)
    return Block("text", text, "> " * quotes + markdown, box)


def _plain_markdown(markdown: str, box: Box | None) -> Iterator[Block]:
    """Yield the blocks of Markdown that has nothing `_EMBEDDED` but fences."""
    tokens = _PARSER.parse(markdown)
    if any(each.level >= MAX_NESTING - 1 for each in tokens):
        yield from (text_block("text", each, box) for each in markdown.split("\n\n"))
        return
    level = quotes = 0
    marker = ""  # of an item whose first paragraph is still to come
    for at, token in enumerate(tokens):
        level += token.nesting * token.type.startswith(("bullet_list", "ordered_list"))
        quotes += token.nesting * token.type.startswith("blockquote")
        if token.type == "inline":
            yield _paragraph(tokens[at - 1], token.content, box, marker, level, quotes)
            marker = ""
        elif token.type in ("list_item_open", "list_item_close", "fence"):
            if marker[:1].isdigit():  # a number alone, as at the end of a sentence
                yield text_block("text", marker, box)
            marker = f"{token.info}{token.markup} " if token.type == "list_item_open" else ""
        if token.type == "fence":
            is_language = len(token.info.split()) < 2
            yield text_block("code", token.content if is_language else f"{token.info}\n{token.content}", box)


def _embedded_blocks(found: re.Match[str], read_at: Size, box: Box | None) -> list[Block]:
    if found["html"]:
        return parse_html(found["html"], read_at, box)
    if found["otsl"]:
        return [table_block(otsl_cells(in_dollars(found["otsl"])), box)]
    if found["pipes"]:
        return [_pipe_table(found["pipes"], box)]
    if found["formula"]:
        return [text_block("formula", found["formula"], box)]
    if found["ovis"]:
        place = box_of([*map(float, found["ovis"].split("_"))], THOUSANDTHS)
        return [figure_block(place, html.unescape(found["alt"] or ""))]
    x, y, width, height = (float(each) * max(read_at) / OLMOCR_SIDE for each in found["olmocr"].split("_"))
    return [figure_block(box_of((x, y, x + width, y + height), read_at), found["description"])]


def parse_markdown(answer: str, read_at: Size, box: Box | None = None) -> list[Block]:
    """Return the blocks of Markdown, which all get the same `box`. A fence around all of it is left out."""
    answer = re.sub(r"\r\n?", "\n", re.sub(r"<\|(?:im_end|endoftext)\|>", "", answer))
    if fenced := re.fullmatch(r"\s*```(?:markdown|md)\n(.*?)(?:\n?```\s*)?", answer, re.DOTALL):
        answer = fenced[1]
    blocks: list[Block] = []
    done = 0
    for found in _EMBEDDED.finditer(answer):
        if not found["fence"]:
            blocks += [*_plain_markdown(answer[done : found.start()], box), *_embedded_blocks(found, read_at, box)]
            done = found.end()
    return [*blocks, *_plain_markdown(answer[done:], box)]
