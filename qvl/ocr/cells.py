"""The cells of a table, and their forms: a grid, Markdown, and rows under a header."""

import html
from collections.abc import Sequence
from typing import NamedTuple

from qvl.ocr.escaping import escaped

MAX_SPAN = 1000  # of a cell, in rows or columns


class Cell(NamedTuple):
    """A cell of a table, at its first row and column, which count from 0."""

    text: str
    row: int
    column: int
    rows: int = 1
    columns: int = 1
    is_heading: bool = False


def shape_of(cells: Sequence[Cell]) -> tuple[int, int]:
    """Return the numbers of rows and columns. A span that reaches past the last cell adds none."""
    return max((each.row + 1 for each in cells), default=0), max((each.column + 1 for each in cells), default=0)


def grid_of(cells: Sequence[Cell], repeats: bool = False) -> list[list[str]]:
    """Return the texts by row and column. With `repeats`, a merged cell's stands in every place that it covers."""
    height, width = shape_of(cells)
    grid = [[""] * width for _ in range(height)]
    for cell in cells if repeats else ():
        for row in grid[cell.row : cell.row + cell.rows]:
            row[cell.column : cell.column + cell.columns] = [cell.text] * min(cell.columns, width - cell.column)
    for cell in cells:
        grid[cell.row][cell.column] = cell.text
    return grid


def has_spans(cells: Sequence[Cell]) -> bool:
    return any(each.rows > 1 or each.columns > 1 for each in cells)


def count_header_rows(cells: Sequence[Cell]) -> int:
    """Return the number of leading rows whose texts are all headings, with those that their cells reach into."""
    count = min((each.row for each in cells if each.text and not each.is_heading), default=1)
    return min(max((each.row + each.rows for each in cells if each.row < count), default=0), shape_of(cells)[0])


def header_and_rows(cells: Sequence[Cell]) -> tuple[list[str], list[list[str]]]:
    """Return a name for each column, or none if there is no header, and the rows under it."""
    grid, count = grid_of(cells, repeats=True), count_header_rows(cells)
    return [" ".join(filter(None, dict.fromkeys(each))) for each in zip(*grid[:count], strict=True)], grid[count:]


def pipe_table(grid: Sequence[Sequence[str]]) -> str:
    """Return a pipe table of cells that are in Markdown already."""
    lines = ["| " + " | ".join(each.replace("|", "\\|") for each in row) + " |" for row in grid]
    lines.insert(1, "|" + "---|" * len(grid[0]))
    return "\n".join(lines)


def html_table(cells: Sequence[Cell]) -> str:
    """Return a table in HTML, with a line for each row."""
    rows = [""] * shape_of(cells)[0]
    for cell in cells:
        tag = "th" if cell.is_heading else "td"
        spans = f' rowspan="{cell.rows}"' * (cell.rows > 1) + f' colspan="{cell.columns}"' * (cell.columns > 1)
        rows[cell.row] += f"<{tag}{spans}>{html.escape(cell.text, quote=False)}</{tag}>"
    return "\n".join(["<table>", *(f"<tr>{row}</tr>" for row in rows), "</table>"])


def table_markdown(cells: Sequence[Cell]) -> str:
    """Return a pipe table, or HTML if cells are merged, which that cannot show."""
    return html_table(cells) if has_spans(cells) else pipe_table([[*map(escaped, row)] for row in grid_of(cells)])
