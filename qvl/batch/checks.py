"""Which values of a row a person should check, and why. The evidence is the pages, the document and the model."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from qvl.batch.page_check import MIN_CORRECTED, Match, PageText
from qvl.batch.results import Entry, Results, Row
from qvl.outputs.confidence import field_name
from qvl.outputs.values.conventions import AMBIGUOUS, Conventions, are_several, votes_in, votes_of_numbers
from qvl.outputs.values.printed import JSON_NUMBER, number_readings
from qvl.outputs.values.settling import Value

# A value with less confidence is named under `check`. docs/batch.md has what these find.
DOUBTFUL_BELOW = 0.9
DOUBTFUL_ON_THE_PAGE_BELOW = 0.5  # it cannot be misread, but it may be another field's


def _leaves(value: Any, path: tuple[str | int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield the values inside objects and lists, by names such as "items.0.price"."""
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(inner, (*path, key))
    else:
        yield field_name(path), value


def _changed(value: Any, changes: Mapping[str, Any], path: tuple[str | int, ...] = ()) -> Any:
    """Return a copy of an answer with other values under some names."""
    if isinstance(value, dict):
        return {key: _changed(inner, changes, (*path, key)) for key, inner in value.items()}
    if isinstance(value, list):
        return [_changed(inner, changes, (*path, key)) for key, inner in enumerate(value)]
    return changes.get(field_name(path), value)


def _as_json(reading: str) -> Any:
    """Return a number or a date as a value of JSON. A whole number has no fraction, so that it may be an integer."""
    return json.loads(re.sub(r"\.0+\Z", "", reading)) if JSON_NUMBER.fullmatch(reading) else reading


def _with_values(row: Row, changes: Mapping[str, Any]) -> Row:
    parsed = _changed(row["parsed"], changes)
    return row if parsed == row["parsed"] else row | {"parsed": parsed, "text": json.dumps(parsed, ensure_ascii=False)}


def _settled(row: Row, conventions: Conventions) -> Row:
    """Return a row in which each value that has several `readings` is the one that the conventions choose."""
    causes, check, changes = dict(row.get("causes", {})), {*row["check"]}, {}
    for name, readings in row["readings"].items():
        choice = conventions.choice(row["printed"][name], readings)
        changes[name] = _as_json(readings[choice.convention])
        if choice.doubt and name not in causes:
            causes[name] = choice.doubt
        elif not choice.doubt and AMBIGUOUS in causes.get(name, ""):
            del causes[name]
            check -= {name} if row["confidence"].get(name, 1) >= DOUBTFUL_BELOW else set()
    check_in_order = [name for name in row["confidence"] if name in check or name in causes]
    locale = {"locale": conventions.locale} if conventions.locale else {}
    return _with_values(row, changes) | {"check": check_in_order, "causes": causes} | locale


class _Review:
    """The check of one answer's values against its pages. `allows` says whether the schema allows an answer."""

    def __init__(self, parsed: Any, values: Mapping[str, Value], allows: Callable[[Any], bool]) -> None:
        self._parsed, self._values, self._allows = parsed, values, allows
        self.leaves = dict(_leaves(parsed))
        self.printed = {name: each.printed for name, each in values.items() if each.printed}
        self.causes = {name: each.doubt for name, each in values.items() if each.doubt}
        self.readings = {name: dict(each.readings) for name, each in values.items() if each.readings}
        self.changes: dict[str, Any] = {}
        self.misread: dict[str, str] = {}  # what the model wrote
        self.on_page: set[str] = set()

    def _match(self, name: str, page: PageText) -> Match | None:
        if name not in self.printed:
            return page.words(self.leaves[name])
        return (page.date if self._values[name].is_date else page.number)(self.printed[name])

    def against(self, page: PageText, choices: set[str]) -> None:
        """Check all numbers, dates and texts. `choices` are the values that the schema lists, which need not be printed."""
        names = [
            name
            for name, value in self.leaves.items()
            if json.dumps(value) not in choices - {"null"}
            and (
                re.search(r"\d", self.printed[name])
                if name in self.printed
                else isinstance(value, str) and re.search(r"\w", value)
            )
        ]
        matches = {name: self._match(name, page) for name in names}
        if not page.is_sound(any(each and len(each.printed) >= MIN_CORRECTED for each in matches.values())):
            return
        taken = Counter(each.printed for each in matches.values() if each and each.is_exact)
        for name, match in matches.items():
            # A due date may differ from the date by one digit.
            is_free = match and (
                match.is_exact or not match.readings or taken[match.printed] < page.counts[match.printed]
            )
            if not (match and is_free and self._adopt(name, match)):
                self.causes.setdefault(name, f"{self.printed.get(name, 'this')} is not on the page")

    def _adopt(self, name: str, match: Match) -> bool:
        """Take a value as the page prints it. Return False if the schema does not allow that."""
        own = [self.leaves[name], *map(_as_json, self.readings.get(name, {}).values())]

        def is_allowed(value: Any) -> bool:
            return value in own or self._allows(_changed(self._parsed, {name: value}))

        readings = {key: each for key, each in match.readings.items() if is_allowed(_as_json(each))}
        if not (readings if match.readings else is_allowed(match.printed)):
            return False
        self.on_page.add(name)
        copied = self.printed.get(name, self.leaves[name])
        if not match.is_exact:
            self.misread[name] = copied
        if not readings:
            self.changes[name] = match.printed
            return True
        self.readings[name], self.printed[name] = readings, match.printed
        if self._values[name].is_plain or self.leaves[name] is None:
            self.causes.pop(name, None)
        if not match.is_exact and len(re.sub(r"\D", "", copied)) != len(re.sub(r"\D", "", match.printed)):
            self.causes[name] = f"the model wrote {copied}, and the page has {match.printed}"  # it may have computed it
        return True


def checked(
    row: Row,
    values: Mapping[str, Value],
    page: PageText,
    choices: set[str],
    allows: Callable[[Any], bool],
    locale: str | None,
) -> Row:
    """Return the fields of a row that has `parsed` and `confidence`, with its values corrected, and with `check`."""
    review = _Review(row["parsed"], values, allows)
    review.against(page, choices)
    texts = [each for each in (review.leaves | review.changes | review.printed).values() if isinstance(each, str)]
    numbers = (number_readings(text).values for name, text in review.printed.items() if not values[name].is_date)
    votes = votes_in("\n".join([page.text, *texts])) + votes_of_numbers(numbers)
    unsure = [
        name
        for name, confidence in row["confidence"].items()
        if confidence < (DOUBTFUL_ON_THE_PAGE_BELOW if name in review.on_page else DOUBTFUL_BELOW)
    ]
    row = row | {"check": unsure, "causes": review.causes, "printed": review.printed, "readings": review.readings}
    row = _settled(_with_values(row, review.changes), Conventions(votes, locale))
    row["readings"] = {
        name: readings
        for name, readings in review.readings.items()
        if are_several(readings.values()) and Conventions(votes).choice(review.printed[name], readings).doubt
    }
    row |= {"misread": review.misread, "conventions": dict(votes)}
    return {key: value for key, value in row.items() if value or key in ("parsed", "confidence", "check")}


def settle_documents(results: Results, locale: str | None) -> None:
    """Settle what single pages have left ambiguous, by their document's other pages, or else by the locale."""
    changes: dict[Entry, Row] = {}
    for entries in results.entries.values():
        rows: Sequence[Row] = [*results.rows(entries)] if any(each.has_readings for each in entries) else []
        votes = sum((Counter(each.get("conventions", {})) for each in rows), Counter[str]())
        for entry, row in zip(entries, rows, strict=False):
            if entry.has_readings:
                settled = _settled(row, Conventions(votes, locale or row.get("locale")))
                changes |= {entry: settled} if settled != {"causes": {}} | row else {}
    results.replace(changes)
