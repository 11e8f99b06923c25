"""The results as tables: one with a column for each field of a JSON answer, and one for each list of line items."""

import codecs
import contextlib
import csv
import datetime
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from qvl.batch.results import Row
from qvl.outputs.confidence import field_name

_PLACE = ("source", "id", "page")
_LAST_COLUMNS = ("finish_reason", "prompt_tokens", "completion_tokens", "error")
_BY_NAME = ("confidence", "check", "causes", "printed", "misread")  # the keys of a row that name its values
_UNSCORED = "(answered by an earlier qvl, with no confidence)"
# The starts of a cell that a spreadsheet may take for a formula, including the full-width forms of = + - @.
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NEGATIVE_OR_DASH = re.compile(r"-(\d[\d.,]*%?)?")


def write_csv_rows(file: BinaryIO, rows: Iterable[Iterable[Any]], has_numbers_as_text: bool = False) -> None:
    """Write CSV. Text that starts like a formula gets an apostrophe, or a spreadsheet would run it."""

    def guarded(cell: Any) -> Any:
        is_formula = isinstance(cell, str) and _FORMULA.match(cell)
        return f"'{cell}" if is_formula and not (has_numbers_as_text and _NEGATIVE_OR_DASH.fullmatch(cell)) else cell

    # Without the byte order mark, Excel would not read the file as UTF-8.
    writer = csv.writer(codecs.getwriter("utf-8-sig")(file, "replace"), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(guarded, row) for row in rows)


class Cell(NamedTuple):
    value: str | float | datetime.date | None
    is_doubtful: bool


def _leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the values of nested objects, each with its path of keys."""
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _leaves(inner, (*path, key))
    else:
        yield path, value


def _column(group: str, name: str) -> str:
    return f"{group}.{name}" if name else group


def _answer_cells(row: Row) -> dict[str, Any]:
    """Return a row's answer by column. Fields of parsed JSON go under `parsed.`, so none can shadow another column."""
    cells: dict[str, Any] = {name: row[name] for name in ("boxes", "points") if name in row}
    cells["warnings"] = "\n".join(row.get("warnings", ())) or None
    cells = {name: value for name, value in cells.items() if value is not None}
    if "parsed" in row:
        return {field_name(("parsed", *path)): value for path, value in _leaves(row["parsed"])} | cells
    return ({"text": row["text"]} if "text" in row else {}) | cells


def _check_cells(row: Row) -> dict[str, Any]:
    """Return the columns `check` and `confidence.FIELD`. A list has the confidence of its least sure value."""
    if "confidence" not in row:
        return {"qvl.check": _UNSCORED} if "parsed" in row else {}
    causes = row.get("causes", {})
    named = ((name or "parsed") + (f" ({causes[name]})" if name in causes else "") for name in row["check"])
    cells = {"qvl.check": ", ".join(named) or None}
    for path, value in _leaves(row["parsed"]):
        name = field_name(path)
        members = (each for key, each in row["confidence"].items() if not name or key.startswith(f"{name}."))
        least = min(members, default=None) if isinstance(value, list) and value else row["confidence"].get(name)
        cells[_column("qvl.confidence", name)] = least
    return cells


def _printed_cells(row: Row) -> dict[str, Any]:
    """Return the columns `printed.FIELD` and `misread.FIELD`, for the values that have a column."""
    names = [field_name(path) for path, _ in _leaves(row.get("parsed"))]
    return {
        _column(f"qvl.{key}", name): row[key][name]
        for key in ("printed", "misread")
        for name in names
        if name in row.get(key, ())
    }


def _line_items(row: Row, name: str) -> Iterator[Row]:
    """Yield a row for each object in the list of this name, as if that were the whole answer."""
    listed = next((value for path, value in _leaves(row.get("parsed")) if field_name(path) == name), None)
    keyed: dict[tuple[str, int], dict[str, Any]] = defaultdict(dict)
    for key in _BY_NAME:
        for field in row.get(key, ()):
            if found := re.fullmatch(re.escape(name and f"{name}.") + r"(\d+)\.(.*)", field, re.DOTALL):
                keyed[key, int(found[1])][found[2]] = None if key == "check" else row[key][field]
    for number, item in enumerate(listed if isinstance(listed, list) else ()):
        if isinstance(item, dict) and any(each is not None for each in item.values()):
            own = {key: keyed[key, number] for key in _BY_NAME if key in row}
            yield {key: row[key] for key in _PLACE} | {"line": number + 1, "parsed": item} | own


class Table:
    """The titles and the cells of a table. `rows` returns the same rows at each call, so that none is kept in memory.

    A column's name starts with `parsed.` or `qvl.`, which its title drops unless two titles would then clash.
    """

    def __init__(
        self, rows: Callable[[], Iterable[Row]], first: Sequence[str] = _PLACE, last: Sequence[str] = _LAST_COLUMNS
    ) -> None:
        self._rows = rows
        self._own_columns = [*first, *last]
        answers: dict[str, Any] = {}
        checks: dict[str, Any] = {}
        printed: dict[str, Any] = {}
        self._lists: dict[str, None] = {}  # the names of lists that hold objects
        self.length = 0
        for row in rows():
            self.length += 1
            answers |= _answer_cells(row)
            checks |= _check_cells(row)
            printed |= _printed_cells(row)
            for path, value in _leaves(row.get("parsed")):
                if isinstance(value, list) and any(isinstance(each, dict) for each in value):
                    self._lists[field_name(path)] = None
        self._converted = {name.replace("qvl.printed", "parsed", 1) for name in printed}
        self._columns = [*first, *answers, *last, *checks, *printed]
        self.titles: list[str] = []
        taken = {*self._own_columns, "text", "boxes", "points", "warnings", "parsed"}
        for name in self._columns:
            short = re.sub(r"^(parsed|qvl)\.", "", name)
            self.titles.append(name if short in taken else short)
            taken.add(short)

    def line_items(self) -> dict[str, "Table"]:
        """Return a table for each list of objects, with a row for each of those, by the list's name."""

        def table(name: str) -> Table:
            return Table(
                lambda: (each for row in self._rows() for each in _line_items(row, name)), (*_PLACE, "line"), ()
            )

        return {name or "items": table(name) for name in self._lists}

    def rows(self) -> Iterator[list[Cell]]:
        """Yield each row's cells. A list, an object or a boolean becomes JSON."""
        for row in self._rows():
            values = {name: row.get(name) for name in self._own_columns}
            values |= _answer_cells(row) | _check_cells(row) | _printed_cells(row)
            # A list is in doubt if one of its members is.
            doubtful = {_column("parsed", re.sub(r"(^|\.)\d+(\..*)?\Z", "", name)) for name in row.get("check", ())}
            doubtful |= {_column("parsed", name) for name in row.get("check", ())}
            yield [Cell(self._typed(name, values.get(name)), name in doubtful) for name in self._columns]

    def _typed(self, column: str, value: Any) -> Any:
        if isinstance(value, str) and column in self._converted and re.fullmatch(r"\d{4}-\d\d-\d\d", value):
            with contextlib.suppress(ValueError):
                return datetime.date.fromisoformat(value)
        return json.dumps(value, ensure_ascii=False) if isinstance(value, bool | list | dict) else value

    def write_csv(self, path: Path) -> None:
        with path.open("wb") as file:
            write_csv_rows(
                file, itertools.chain([self.titles], ([cell.value for cell in each] for each in self.rows()))
            )
