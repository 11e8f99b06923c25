"""OTSL, in which Granite-Docling, Xiaomi-OCR and MinerU write tables: a tag for each place, and `<nl>` after a row."""

import re

from qvl.ocr.cells import Cell

CELL_TAG = "<(?:[felux]cel|ched|rhed|srow)>"


def otsl_cells(otsl: str) -> list[Cell]:
    """Return a table's cells. Those of its first row are headings, with any that the model marks."""
    cells: list[Cell] = []
    owners: dict[tuple[int, int], int] = {}  # for each row and column, the number of the cell that covers it
    lines = [each for each in re.sub("</?otsl>", "", otsl).split("<nl>") if each.strip()]
    for row, line in enumerate(lines):
        loose, *parts = re.split(f"({CELL_TAG})", line)
        places = [("<fcel>", loose)] * bool(loose.strip()) + [*zip(parts[::2], parts[1::2], strict=True)]
        for column, (tag, text) in enumerate(places):
            neighbour = {"<lcel>": (row, column - 1), "<ucel>": (row - 1, column), "<xcel>": (row - 1, column)}.get(tag)
            if neighbour in owners and not text.strip():
                owners[row, column] = at = owners[neighbour]
                cell = cells[at]
                if tag == "<lcel>" and cell.row == row:
                    cells[at] = cell._replace(columns=column - cell.column + 1)
                elif cell.column == column:
                    cells[at] = cell._replace(rows=row - cell.row + 1)
            else:
                owners[row, column] = len(cells)
                cells.append(Cell(text, row, column, is_heading=tag == "<ched>" or not row))
    return cells
