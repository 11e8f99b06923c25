"""Writes tables as an Excel workbook. Every cell has a stated type, so text never becomes a number or a formula."""

import datetime
import functools
import itertools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from qvl.batch.inputs import WORKBOOK_AUTHOR
from qvl.batch.tables import Cell, Table
from qvl.errors import QvlError
from qvl.system.notices import warn

# Excel's limits.
MAX_ROWS = 1 << 20
MAX_COLUMNS = 1 << 14
MAX_CELL_CHARACTERS = (1 << 15) - 1
MAX_EXACT_INTEGER = 10**15 - 1
FIRST_DATE = datetime.date(1900, 3, 1)  # Excel has no earlier year, and counts a 29 February in this one
_CUT_OFF = " [cut off at Excel's limit; the results file has all of it]"
_CREATED = datetime.datetime(2000, 1, 1)  # fixed, so that the same tables give the same bytes


def write_workbook(path: Path, results: Table) -> None:
    """Write a sheet for the results, and one for each list of line items."""
    import xlsxwriter

    book = xlsxwriter.Workbook(path, {"use_zip64": True})
    book.set_properties({"author": WORKBOOK_AUTHOR, "created": _CREATED})

    @functools.cache
    def style(number_format: str, is_doubtful: bool = False, is_bold: bool = False) -> Any:
        return book.add_format(
            {"num_format": number_format, "bold": is_bold} | ({"bg_color": "#FFF2AB"} if is_doubtful else {})
        )

    for name, table in [("Results", results), *results.line_items().items()]:
        if table.length >= MAX_ROWS or len(table.titles) > MAX_COLUMNS:
            raise QvlError(
                f"the table has more rows or columns than Excel's {MAX_ROWS:,} by {MAX_COLUMNS:,}; use --csv"
            )
        sheet = book.add_worksheet(distinct_name(name, (each.name for each in book.worksheets())))
        for column, title in enumerate(table.titles):
            sheet.set_column(column, column, 40 if title.endswith("check") else min(max(len(title) + 4, 14), 40))
            sheet.write_string(0, column, _fitted(title), style("@", is_bold=True))
        for number, cells in enumerate(table.rows(), 1):
            for column, cell in enumerate(cells):
                _write_cell(sheet, number, column, cell, style)
        sheet.freeze_panes(1, 0)
        sheet.autofilter(0, 0, table.length, len(table.titles) - 1)
    try:
        book.close()
    except xlsxwriter.exceptions.FileCreateError as error:
        raise error.args[0] from None


def distinct_name(name: str, taken: Iterable[str]) -> str:
    """Return a name that a sheet or a file may have, and that differs from those `taken` in more than case."""
    safe = re.sub(r"[^\w -]+", "_", name)[:27].strip() or "_"
    others = {"history", *(each.lower() for each in taken)}  # Excel keeps that name for itself
    names = itertools.chain([safe], (f"{safe}-{number}" for number in itertools.count(2)))
    return next(each for each in names if each.lower() not in others)


def _write_cell(sheet: Any, row: int, column: int, cell: Cell, style: Callable[[str, bool], Any]) -> None:
    value, is_doubtful = cell
    if value is None:
        sheet.write_blank(row, column, None, style("General", is_doubtful))
    elif isinstance(value, datetime.date) and value >= FIRST_DATE:
        sheet.write_datetime(row, column, value, style("yyyy-mm-dd", is_doubtful))
    elif isinstance(value, int | float) and abs(value) <= MAX_EXACT_INTEGER:
        sheet.write_number(row, column, value, style("General", is_doubtful))
    else:
        sheet.write_string(row, column, _fitted(str(value)), style("@", is_doubtful))


def _fitted(text: str) -> str:
    """Return text as a cell can hold it. Excel counts the units of UTF-16."""
    units = text.encode("utf-16-le", "replace")
    if len(units) <= 2 * MAX_CELL_CHARACTERS:
        return units.decode("utf-16-le")
    warn(f"a cell is cut off at Excel's limit of {MAX_CELL_CHARACTERS} characters")
    return units[: 2 * (MAX_CELL_CHARACTERS - len(_CUT_OFF))].decode("utf-16-le", "ignore") + _CUT_OFF
