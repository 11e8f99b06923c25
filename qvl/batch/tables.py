"""The results as a table, in CSV or XLSX, with a column for each field of a JSON answer."""

import contextlib
import csv
import json
import logging
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from qvl.batch.inputs import WORKBOOK_AUTHOR
from qvl.batch.results import Entry, Results, Row
from qvl.errors import QvlError
from qvl.files.plain import replacing
from qvl.outputs.confidence import field_name

log = logging.getLogger("qvl")

_FIRST_COLUMNS = ("source", "id", "page")
_LAST_COLUMNS = ("finish_reason", "prompt_tokens", "completion_tokens", "error")
_RESERVED = (*_FIRST_COLUMNS, *_LAST_COLUMNS, "text", "boxes", "points", "warnings", "parsed")
_UNSCORED = "(answered by an earlier qvl, with no confidence)"
# The starts of a cell that a spreadsheet may take for a formula, including the full-width forms of = + - @.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
# Excel's limits.
MAX_ROWS = 1 << 20
MAX_COLUMNS = 1 << 14
MAX_CELL_CHARACTERS = (1 << 15) - 1
MAX_EXACT_INTEGER = 10**15 - 1
_CUT_OFF = " [cut off at Excel's limit; the results file has all of it]"


def _leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the values of nested objects, each with its path of keys."""
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _leaves(inner, (*path, key))
    else:
        yield path, value


def _answer_cells(row: Row) -> dict[str, Any]:
    """Return a row's answer by column. Fields of parsed JSON go under `parsed.`, so none can shadow another column."""
    cells: dict[str, Any] = {name: row[name] for name in ("boxes", "points") if name in row}
    cells["warnings"] = "\n".join(row.get("warnings", ())) or None
    cells = {name: value for name, value in cells.items() if value is not None}
    if "parsed" in row:
        return {field_name(("parsed", *path)): value for path, value in _leaves(row["parsed"])} | cells
    return ({"text": row["text"]} if "text" in row else {}) | cells


def _confidence_cells(row: Row) -> dict[str, Any]:
    """Return the columns `check` and `confidence.FIELD`. A list has the confidence of its least sure value."""
    if "confidence" not in row:
        return {"qvl.check": _UNSCORED} if "parsed" in row else {}
    cells = {"qvl.check": ", ".join(name or "parsed" for name in row["check"]) or None}
    for path, value in _leaves(row["parsed"]):
        name = field_name(path)
        members = (each for key, each in row["confidence"].items() if not name or key.startswith(f"{name}."))
        least = min(members, default=None) if isinstance(value, list) and value else row["confidence"].get(name)
        cells[field_name(("qvl", "confidence", *path))] = least
    return cells


class Table:
    """The titles and the cells of the results' table.

    A column's name starts with `parsed.` or `qvl.`, which its title drops unless two titles would then clash.
    """

    def __init__(self, results: Results, entries: Sequence[Entry]) -> None:
        self._results = results
        self._entries = entries
        answers: dict[str, Any] = {}
        confidences: dict[str, Any] = {}
        for row in results.rows(entries):
            answers |= _answer_cells(row)
            confidences |= _confidence_cells(row)
        self.columns = [*_FIRST_COLUMNS, *answers, *_LAST_COLUMNS, *confidences]
        self.titles: list[str] = []
        taken = set(_RESERVED)
        for name in self.columns:
            short = re.sub(r"^(parsed|qvl)\.", "", name)
            self.titles.append(name if short in taken else short)
            taken.add(short)

    def rows(self) -> Iterator[list[Any]]:
        """Yield each row's cells as numbers, strings and None. Other values become JSON."""
        for row in self._results.rows(self._entries):
            cells = {name: row.get(name) for name in (*_FIRST_COLUMNS, *_LAST_COLUMNS)}
            values = map((cells | _answer_cells(row) | _confidence_cells(row)).get, self.columns)
            yield [json.dumps(v, ensure_ascii=False) if isinstance(v, bool | list | dict) else v for v in values]

    def write_csv(self, path: Path) -> None:
        """Write CSV. Text that starts like a formula gets an apostrophe, or a spreadsheet would run it."""

        def as_text(cells: Sequence[Any]) -> list[Any]:
            return [f"'{each}" if isinstance(each, str) and _FORMULA.match(each) else each for each in cells]

        # Without the byte order mark, Excel would not read the file as UTF-8.
        with replacing(path) as partial, partial.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            writer.writerow(as_text(self.titles))
            writer.writerows(map(as_text, self.rows()))

    def write_xlsx(self, path: Path, doubtful_below: float) -> None:
        """Write a workbook. Every cell has a stated type, so text is never taken for a number, a date or a formula."""
        import xlsxwriter

        if len(self._entries) >= MAX_ROWS or len(self.columns) > MAX_COLUMNS:
            raise QvlError(
                f"the table has more rows or columns than Excel's {MAX_ROWS:,} by {MAX_COLUMNS:,}; use --csv"
            )
        position = {name: number for number, name in enumerate(self.columns)}
        scores = [position.get(name.replace("parsed", "qvl.confidence", 1)) for name in self.columns]
        with replacing(path) as partial, _workbook(xlsxwriter, partial) as book:
            book.set_properties({"author": WORKBOOK_AUTHOR})
            sheet = book.add_worksheet("Results")
            bold = book.add_format({"bold": True, "num_format": "@"})
            styles = {
                (is_text, doubtful): book.add_format(
                    {"num_format": "@" if is_text else "General"} | ({"bg_color": "#FFF2AB"} if doubtful else {})
                )
                for is_text in (False, True)
                for doubtful in (False, True)
            }
            for column, title in enumerate(self.titles):
                sheet.set_column(column, column, min(max(len(title) + 4, 14), 40))
                sheet.write_string(0, column, _fitted(title), bold)
            for number, cells in enumerate(self.rows(), 1):
                for column, (cell, score) in enumerate(zip(cells, scores, strict=True)):
                    confidence = None if score in (None, column) else cells[score or 0]
                    is_text = isinstance(cell, str) or (cell is not None and not abs(cell) <= MAX_EXACT_INTEGER)
                    style = styles[is_text, confidence is not None and confidence < doubtful_below]
                    if cell is None:
                        sheet.write_blank(number, column, None, style)
                    elif is_text:
                        sheet.write_string(number, column, _fitted(str(cell)), style)
                    else:
                        sheet.write_number(number, column, cell, style)
            sheet.freeze_panes(1, 0)
            sheet.autofilter(0, 0, len(self._entries), len(self.columns) - 1)


@contextlib.contextmanager
def _workbook(xlsxwriter: Any, path: Path) -> Iterator[Any]:
    """Yield a new workbook, and save it afterwards. A failure to save is raised as the `OSError` behind it."""
    book = xlsxwriter.Workbook(path, {"use_zip64": True})
    yield book
    try:
        book.close()
    except xlsxwriter.exceptions.FileCreateError as error:
        raise error.args[0] from None


def _fitted(text: str) -> str:
    """Return text as a cell can hold it. Excel counts the units of UTF-16."""
    units = text.encode("utf-16-le", "replace")
    if len(units) <= 2 * MAX_CELL_CHARACTERS:
        return units.decode("utf-16-le")
    log.warning("warning: a cell is cut off at Excel's limit of %d characters", MAX_CELL_CHARACTERS)
    return units[: 2 * (MAX_CELL_CHARACTERS - len(_CUT_OFF))].decode("utf-16-le", "ignore") + _CUT_OFF
