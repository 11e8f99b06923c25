"""Adds up an answer's line items, as a bookkeeper would. A sum that fits confirms its parts, even on a scan."""

import math
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from qvl.outputs.confidence import field_name

CENT = 0.01
# Items need not add up to any other field, so only one with such a name can put them in doubt.
_TOTAL = re.compile(r"(?i)total|(\b|_)(sum|net|gross|brut|amount|montant|importe)|summe|betrag|合计|总")
_TAX_RATES = (*(half / 2 for half in range(4, 55)), 2.1, 2.6, 3.7, 3.8, 7.7, 8.1)  # percent; the odd ones are Europe's


class Sums(NamedTuple):
    confirmed: set[str]  # the names of values that add up
    causes: dict[str, str]  # by the names of lists and totals that do not


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e15


def _amounts(name: str, items: Any) -> list[dict[str, float]]:
    """Return a list's columns that may hold amounts: those with fractions, or else one. The largest is first."""
    columns: dict[str, dict[str, float]] = {}
    for row, item in enumerate(items if isinstance(items, list) else ()):
        for key, value in item.items() if isinstance(item, dict) else ():
            if _is_number(value):
                columns.setdefault(key, {})[field_name([name, row, key])] = value
    by_size = sorted(columns.values(), key=lambda each: -sum(map(abs, each.values())))
    return [each for each in by_size if any(value % 1 for value in each.values())] or by_size[:1]


def _added(column: dict[str, float]) -> float:
    return round(abs(math.fsum(column.values())), 3)


def sums_of(answer: Any, on_page: Collection[float], is_whole: bool) -> Sums:
    """Compare each list's sums with the answer's other numbers, and with the amounts `on_page`. Signs do not count.

    Unless the answer `is_whole`, other pages may have more items, and a sum that fits nothing means nothing.
    """
    sums = Sums(set(), {})
    fields = answer if isinstance(answer, dict) else {}
    numbers = {field_name([name]): abs(value) for name, value in fields.items() if _is_number(value)}
    total = max(filter(_TOTAL.search, numbers), key=numbers.__getitem__, default=None)
    for name, items in fields.items():
        columns = _amounts(name, items)
        fits_total = is_complete = False
        for column in columns:
            added = _added(column)
            equal = [other for other, value in numbers.items() if abs(value - added) < CENT / 2]
            if sum(map(bool, column.values())) > 1 and (equal or added in on_page):  # one item proves nothing
                sums.confirmed.update(equal, column)
                is_complete = True
            taxed = (added * (1 + rate / 100) for rate in ((0,) if on_page else (0, *_TAX_RATES)))  # or it is printed
            fits_total |= total is not None and any(abs(each - numbers[total]) <= CENT for each in taxed)
        if not (columns and total and is_whole) or fits_total:
            continue
        cause = f"the {name} add up to {_added(columns[0]):.2f}"
        if not is_complete:
            sums.causes[field_name([name])] = "no total fits their sum, so one may be missing or wrong"
        if not is_complete or numbers[total] < _added(columns[0]):  # a higher total may include shipping
            sums.causes[total] = cause
    return sums
