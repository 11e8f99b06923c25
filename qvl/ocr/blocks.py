"""`Block`, into which every reader's answer is parsed, and the ways to make one."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from qvl.media.boxes import Box
from qvl.media.pdf_navigation import Link
from qvl.ocr.cells import Cell, grid_of, header_and_rows, table_markdown
from qvl.ocr.escaping import escaped_line, inert_latex

Kind: TypeAlias = Literal[
    "heading", "text", "list", "table", "formula", "code", "figure", "caption", "footnote", "header", "footer"
]

FURNITURE = ("header", "footer")  # the kinds that Markdown leaves out
PROSE = ("text", "list", "caption", "footnote")  # the kinds that may run over several lines
INDENT = "    "  # for each list around an item's own
MAX_LEVEL = 6  # of a heading
_NUMBER = re.compile(r"\d{1,9}[.)] ")
_BULLET = re.compile(r"^[\u2022\u00b7\u25aa\u25cf\u25e6]\s*|^\* |^- (?![\d$\u20ac\u00a3])")


class Typography(NamedTuple):
    """How a block's text is set. Lengths other than `size` are in ems, which are sizes of its type."""

    size: float  # as a fraction of the page's longer side
    weight: float  # the width of a stroke
    width: float  # of its column
    indent: float  # of its first line
    slack: float  # the room that its last line leaves


class Part(NamedTuple):
    """Where a block of a document stands on one page, or in one column."""

    page: int
    box: Box | None


@dataclass(frozen=True)
class Block:
    """One part of a page or a document, such as a paragraph or a table.

    Attributes:
        kind: "heading", "text", "list", "table", "formula", "code", "figure", "caption", "footnote", "header" or
            "footer".
        text: Its plain text. A table has a line for each row, with tabs between the cells.
        markdown: The same in Markdown. For a figure it is the link to its picture, if that was written.
        box: (left, top, right, bottom) from the page's top left corner, or None if the model gave none.
        source: Where its letters came from: "pdf" for the PDF's own text, "model", or "both".
        cells: A table's cells, row by row, each with `text`, `row`, `column`, `rows`, `columns` and `is_heading`.
        links: The PDF's links in it, each with `text` and `url`.
        continues: Whether a page's block is the rest of a paragraph or a table from an earlier column or page.
        parts: For a document's block, the `page` and the `box` of each of the pages' blocks that it is made of.
    """

    kind: Kind
    text: str
    markdown: str
    box: Box | None = None  # until `pages.py` converts it, in fractions of the upright page
    source: Literal["model", "pdf", "both"] = "model"
    cells: tuple[Cell, ...] = ()
    links: tuple[Link, ...] = ()
    continues: bool = False
    parts: tuple[Part, ...] = ()
    typography: Typography | None = field(default=None, repr=False, compare=False)

    @property
    def level(self) -> int | None:
        """A heading's level from 1 to 6, or the number of lists that an item lies in."""
        if self.kind == "list":
            return 1 + (len(self.markdown) - len(self.markdown.lstrip(" "))) // len(INDENT)
        return len(self.markdown) - len(self.markdown.lstrip("#")) if self.kind == "heading" else None

    def to_pandas(self) -> Any:
        """Return a table as a `pandas.DataFrame` of strings. A merged cell's text is in every place that it covers."""
        import pandas as pd  # type: ignore[import-untyped]

        header, rows = header_and_rows(self.cells)
        return pd.DataFrame(rows, columns=header or None)


def stored_form(block: Block) -> dict[str, Any]:
    """Return what a row of the results keeps of a block."""
    return {name: value for name, value in vars(block).items() if value or name in ("text", "markdown", "box")}


def stored_block(stored: dict[str, Any]) -> Block:
    cells = tuple(Cell(*each) for each in stored.get("cells", ()))
    typography = Typography(*stored["typography"]) if "typography" in stored else None
    return replace(Block(**stored), box=stored["box"] and tuple(stored["box"]), cells=cells, typography=typography)


def box_of(numbers: Sequence[float], scale: Sequence[float]) -> Box | None:
    """Return two corners on a model's scale as a box in fractions of the page, or None if they enclose nothing."""
    if len(numbers) != 4:
        return None
    (left, right), (top, bottom) = (sorted(min(max(v / scale[at], 0), 1) for v in numbers[at::2]) for at in (0, 1))
    return (left, top, right, bottom) if left < right and top < bottom else None


def text_block(kind: Kind, text: str, box: Box | None = None, prefix: str = "") -> Block:
    """Return a block of plain text. `prefix` is the Markdown of a heading or a list's item."""
    text = text.strip()
    if kind == "code":
        fence = "`" * max([3, *(len(each) + 1 for each in re.findall("`+", text))])
        return Block(kind, text, f"{fence}\n{text}\n{fence}", box)
    if kind == "formula":
        latex = " ".join(re.sub(r"^(\$+|\\[\[(])|(\$+|\\[\])])$", "", text).split())
        return Block(kind, latex, f"$${inert_latex(latex)}$$" if latex else "", box)
    markdown = escaped_line(text)
    if prefix.strip() and prefix[0] != "#":  # a number after a bullet would begin a list within the item
        markdown = re.sub(r"^(\d+)([.)] )", r"\1\\\2", markdown)
    return Block(kind, text, prefix + markdown if markdown else "", box)


def item_block(text: str, box: Box | None, level: int = 1, marker: str = "- ") -> Block:
    """Return a list's item. A number at the start of its text is the page's own, and stands in place of `marker`."""
    text = _BULLET.sub("", text.strip())
    is_numbered = _NUMBER.match(escaped_line(text))
    return text_block("list", text, box, INDENT * (level - 1) + ("" if is_numbered else marker))


def text_of(blocks: Iterable[Block]) -> str:
    return " ".join(each.text for each in blocks)


def with_text(block: Block, text: str) -> Block:
    """Return a block of plain text with other words. It keeps its level or its bullet, and emphasis that still fits."""
    if text.split() == block.text.split() and block.kind != "code":
        return block
    prefix = re.match(r" *((?:#+|[-*+>]|\d{1,9}[.)]) +|)", block.markdown)[1]  # type: ignore[index]
    prefix = "" if block.text.startswith(prefix) else prefix
    if block.kind == "list":
        new = item_block(text, block.box, block.level or 1, prefix or "- ")
    else:
        new = text_block(block.kind, text, block.box, prefix)
    markdown = new.markdown
    for marks, phrase in re.findall(r"(?<![\\*])(\*{1,3})(?=\w)([^*$]+)(?<![\s\\])\1", block.markdown):
        alone = rf"(?<![^\s(]){re.escape(phrase)}(?![\w*$])"
        markdown = re.sub(alone, rf"{marks}\g<0>{marks}", markdown, count=1)
    return replace(block, text=new.text, markdown=new.markdown if block.kind == "code" else markdown)


def table_block(cells: Iterable[Cell], box: Box | None = None) -> Block:
    tidy = (each._replace(text=" ".join(each.text.split())) for each in cells)
    ordered = tuple(sorted(tidy, key=lambda each: (each.row, each.column)))
    if not any(each.text for each in ordered):
        return Block("table", "", "", box)
    return Block("table", "\n".join(map("\t".join, grid_of(ordered))), table_markdown(ordered), box, cells=ordered)


def figure_block(box: Box | None, description: str = "") -> Block:
    """Return a figure's block. It has no Markdown until its picture is written."""
    return Block("figure", " ".join(description.split()), "", box)
