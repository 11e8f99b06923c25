"""`Block`, into which every reader's answer is parsed, and how text and tables are written in Markdown."""

import html
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

from qvl.media.boxes import Box

Kind: TypeAlias = Literal[
    "heading", "text", "list", "table", "formula", "code", "figure", "caption", "footnote", "header", "footer"
]

FURNITURE = ("header", "footer")  # the kinds that Markdown leaves out
PROSE = ("text", "list", "caption", "footnote")  # the kinds that may run over several lines
MAX_SPAN = 1000  # of a table's cell, in rows or columns
# Inline LaTeX, by Pandoc's rule, under which "$5 or $10" is not a formula.
MATH = r"\$\$.+?\$\$|(?<!\\)\$(?!\s)[^$\n]+?(?<![\s\\])\$(?!\d)"
_OPENS_HTML = r"<(?=[a-zA-Z/!?]|[^\s<>@]+@)"
_OPENS_LINK = r"(?<=\])[(:]"
_MARKS = re.compile(rf"[\\`*]|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w+;)|~(?=~)|{_OPENS_HTML}|{_OPENS_LINK}")
_LINE_MARKS = re.compile(r"^[ \t]*(?=[#>|]|[-+](?:\s|$)|[-=]+\s*$)", re.MULTILINE)


@dataclass(frozen=True)
class Block:
    """One part of a page, such as a paragraph or a table.

    Attributes:
        kind: "heading", "text", "list", "table", "formula", "code", "figure", "caption", "footnote", "header" or
            "footer".
        text: Its plain text. A table has a line for each row, with tabs between the cells.
        markdown: The same in Markdown. For a figure it is the link to its picture, if that was written.
        box: (left, top, right, bottom) from the page's top left corner, or None if the model gave none.
        source: Where its letters came from: "pdf" for the PDF's own text, "model", or "both".
    """

    kind: Kind
    text: str
    markdown: str
    box: Box | None = None  # until `pages.py` converts it, in fractions of the upright page
    source: Literal["model", "pdf", "both"] = "model"


class Cell(NamedTuple):
    """A cell of a table, at its first row and column."""

    text: str
    row: int
    column: int
    rows: int = 1
    columns: int = 1
    is_heading: bool = False


def box_of(numbers: Sequence[float], scale: Sequence[float]) -> Box | None:
    """Return two corners on a model's scale as a box in fractions of the page, or None if they enclose nothing."""
    if len(numbers) != 4:
        return None
    (left, right), (top, bottom) = (sorted(min(max(v / scale[at], 0), 1) for v in numbers[at::2]) for at in (0, 1))
    return (left, top, right, bottom) if left < right and top < bottom else None


def inert_latex(latex: str) -> str:
    """Return a formula in which a viewer without LaTeX finds no HTML and no link. LaTeX ignores the added spaces."""
    return re.sub(rf"{_OPENS_HTML}|\](?=[(:])", r"\g<0> ", latex)


def escaped(text: str, marks: re.Pattern[str] = _MARKS) -> str:
    """Return plain text as Markdown that shows it unchanged. Inline LaTeX stays."""
    parts = re.split(f"({MATH})", text)
    parts[::2] = [marks.sub(lambda mark: "&lt;" if mark[0] == "<" else f"\\{mark[0]}", each) for each in parts[::2]]
    parts[1::2] = map(inert_latex, parts[1::2])
    return "".join(parts)


def text_block(kind: Kind, text: str, box: Box | None = None, prefix: str = "") -> Block:
    """Return a block of plain text. `prefix` is the Markdown of a heading or a list's item."""
    text = text.strip()
    if kind == "code":
        fence = "`" * max([3, *(len(each) + 1 for each in re.findall("`+", text))])
        return Block(kind, text, f"{fence}\n{text}\n{fence}", box)
    if kind == "formula":
        latex = " ".join(re.sub(r"^(\$+|\\[\[(])|(\$+|\\[\])])$", "", text).split())
        return Block(kind, latex, f"$${inert_latex(latex)}$$" if latex else "", box)
    markdown = _LINE_MARKS.sub(r"\\", escaped(" ".join(text.split())))
    return Block(kind, text, prefix + markdown if markdown else "", box)


def text_of(blocks: Iterable[Block]) -> str:
    return " ".join(each.text for each in blocks)


def with_text(block: Block, text: str) -> Block:
    """Return a block of plain text with other words. It keeps its level or its bullet, and emphasis that still fits."""
    if text.split() == block.text.split() and block.kind != "code":
        return block
    text = re.sub(r"^[\u2022\u00b7]\s*", "", text) if block.kind == "list" else text
    indent, prefix = re.match(r"( *)((?:#+|[-*+>]|\d{1,9}[.)]) +|)", block.markdown).groups()  # type: ignore[union-attr]
    if block.kind == "list" and re.match(r"\d{1,9}[.)] ", text):  # the page's own number stands
        prefix = ""
    elif block.text.startswith(prefix) or block.markdown.startswith("\\"):
        prefix = "- " * (block.kind == "list")
    new = text_block(block.kind, text, block.box, indent + prefix)
    markdown = new.markdown
    for marks, phrase in re.findall(r"(?<![\\*])(\*{1,3})(?=\w)([^*$]+)(?<![\s\\])\1", block.markdown):
        alone = rf"(?<![^\s(]){re.escape(phrase)}(?![\w*$])"
        markdown = re.sub(alone, rf"{marks}\g<0>{marks}", markdown, count=1)
    return replace(new, markdown=new.markdown if block.kind == "code" else markdown)


def table_block(cells: Sequence[Cell], box: Box | None = None) -> Block:
    """Return a table's block. Its Markdown is a pipe table, or HTML if cells are merged, which that cannot show."""
    height, width = (max((getattr(each, axis) + 1 for each in cells), default=0) for axis in ("row", "column"))
    grid = [[""] * width for _ in range(height)]
    html_rows = [""] * height
    for cell in sorted(cells, key=lambda each: each.column):
        grid[cell.row][cell.column] = text = " ".join(cell.text.split())
        tag = "th" if cell.is_heading else "td"
        spans = f' rowspan="{cell.rows}"' * (cell.rows > 1) + f' colspan="{cell.columns}"' * (cell.columns > 1)
        html_rows[cell.row] += f"<{tag}{spans}>{html.escape(text, quote=False)}</{tag}>"
    if not any(map(any, grid)):
        return Block("table", "", "", box)
    if any(each.rows > 1 or each.columns > 1 for each in cells):
        lines = ["<table>", *(f"<tr>{row}</tr>" for row in html_rows), "</table>"]
    else:
        lines = ["| " + " | ".join(escaped(each).replace("|", "\\|") for each in row) + " |" for row in grid]
        lines.insert(1, "|" + "---|" * width)
    return Block("table", "\n".join(map("\t".join, grid)), "\n".join(lines), box)


def figure_block(box: Box | None, description: str = "") -> Block:
    """Return a figure's block. It has no Markdown until its picture is written."""
    return Block("figure", " ".join(description.split()), "", box)


def model_markdown(markdown: str) -> str:
    """Return Markdown that a model wrote, without links, remote pictures or HTML other than that for type.

    A page can show such things as text, and the model then copies them.
    """
    return escaped(markdown, re.compile(rf"(?!</?(?:br|sup|sub|b|i|u) ?/?>){_OPENS_HTML}|{_OPENS_LINK}"))
