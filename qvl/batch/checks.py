"""Which values of a row a person should check, and why. The evidence is the pages, the document and the model."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from qvl.batch.page_check import MIN_CORRECTED, Match, PageText, may_be_misread
from qvl.batch.results import Entry, Results, Row
from qvl.batch.sums import sums_of
from qvl.outputs.confidence import field_name
from qvl.outputs.values.conventions import AMBIGUOUS, Conventions, votes_in, votes_of_numbers
from qvl.outputs.values.printed import JSON_NUMBER, number_readings
from qvl.outputs.values.settling import Value
from qvl.system.notices import note

# A value with less confidence is named under `check`, unless a sum confirms it. docs/batch.md has what these find.
DOUBTFUL_BELOW = 0.9
# A value that is on the page is not misread, but may be another field's. A word's spelling costs it confidence.
NUMBER_ON_THE_PAGE, TEXT_ON_THE_PAGE = 0.6, 0.25
LIKELY_MINUS = 0.1
_OPTIONAL = ("unsure", "causes", "printed", "misread", "readings", "conventions", "locale")  # keys of a row


class Evidence(NamedTuple):
    """All that bears on one answer, other than its row."""

    values: Mapping[str, Value]
    minus_chances: Mapping[str, float]  # how likely the model found a sign before each value
    page: PageText
    is_whole: bool  # whether the answer is about all pages of its document
    choices: set[str]  # the values that the schema lists, as JSON; they need not be printed
    allows: Callable[[Any], bool]  # whether the schema allows an answer
    locale: str | None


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


def _with_short_lists(value: Any, name: str, new: Any, path: tuple[str | int, ...] = ()) -> Any:
    """Return a copy of an answer with another value under a name, in which lists keep only that item or their first."""
    if isinstance(value, dict):
        return {key: _with_short_lists(inner, name, new, (*path, key)) for key, inner in value.items()}
    if isinstance(value, list):
        found = re.match(re.escape(field_name([*path, ""])) + r"(\d+)", name)
        at = int(found[1]) if found else 0
        return [_with_short_lists(each, name, new, (*path, at)) for each in value[at : at + 1]]
    return new if field_name(path) == name else value


def _as_json(reading: str) -> Any:
    """Return a number or a date as a value of JSON. A whole number has no fraction, so that it may be an integer."""
    return json.loads(re.sub(r"\.0+\Z", "", reading)) if JSON_NUMBER.fullmatch(reading) else reading


def _with_values(row: Row, changes: Mapping[str, Any]) -> Row:
    parsed = _changed(row["parsed"], changes)
    return row if parsed == row["parsed"] else row | {"parsed": parsed, "text": json.dumps(parsed, ensure_ascii=False)}


def _settled(row: Row, conventions: Conventions) -> Row:
    """Return a row in which each value that has several `readings` is the one that the conventions choose."""
    causes = {name: cause for name, cause in row.get("causes", {}).items() if AMBIGUOUS not in cause}
    changes = {}
    for name, readings in row.get("readings", {}).items():
        choice = conventions.choice(row["printed"][name], readings)
        changes[name] = _as_json(readings[choice.convention])
        if choice.doubt:
            causes.setdefault(name, choice.doubt)
    return _with_check(_with_values(row, changes) | {"causes": causes, "locale": conventions.locale})


def _with_check(row: Row) -> Row:
    """Return a row with its `check`, and without the keys that say nothing."""
    named = {*row.get("unsure", ()), *row.get("causes", ())}
    row = row | {"check": [name for name in row["confidence"] | row.get("causes", {}) if name in named]}
    return {key: value for key, value in row.items() if value or key not in _OPTIONAL}


class _Review:
    """The check of one answer's values against its pages."""

    def __init__(self, parsed: Any, evidence: Evidence) -> None:
        self._parsed, self._evidence = parsed, evidence
        values = evidence.values.items()
        self.leaves = dict(_leaves(parsed))
        self.printed = {name: each.printed for name, each in values if each.printed}
        self.causes = {name: each.doubt for name, each in values if each.doubt}
        self.readings = {name: dict(each.readings) for name, each in values if each.readings}
        self.corrected: dict[str, str] = {}  # texts; a number or a date gets other readings
        self.misread: dict[str, str] = {}  # what the model wrote
        self.on_page: set[str] = set()
        if evidence.page.text:
            self._compare(evidence.page)

    def _is_printed(self, name: str) -> bool:
        """Return whether a value should be on the page: a number, a date, or a text that is no choice."""
        value = self.leaves[name]
        if value is not None and json.dumps(value) in self._evidence.choices:
            return False
        if name in self.printed:
            return bool(re.search(r"\d", self.printed[name]))
        return isinstance(value, str) and bool(re.search(r"\w", value))

    def _match(self, name: str, page: PageText) -> Match | None:
        if name not in self.printed:
            return page.words(self.leaves[name])
        return (page.date if self._evidence.values[name].is_date else page.number)(self.printed[name])

    def _compare(self, page: PageText) -> None:
        matches = {name: self._match(name, page) for name in self.leaves if self._is_printed(name)}
        if not page.is_sound(any(each and len(each.printed) >= MIN_CORRECTED for each in matches.values())):
            return
        taken = Counter(each.printed for each in matches.values() if each and each.is_exact)
        for name, match in matches.items():
            # What another field has is no correction: a due date may differ from the date by one digit.
            if match and not match.is_exact and 0 < page.count(match) <= taken[match.printed]:
                match = None
            if not (match and self._adopt(name, match)):
                self.causes.setdefault(name, "not on the page")

    def _adopt(self, name: str, match: Match) -> bool:
        """Take a value as the page prints it. Return False if the schema does not allow that."""
        own = [self.leaves[name], *map(_as_json, self.readings.get(name, {}).values())]

        def is_allowed(value: Any) -> bool:
            """Try the answer with one item in each list first, so that long lists cost no more for each value."""
            if value in own or self._evidence.allows(_with_short_lists(self._parsed, name, value)):
                return True
            return self._evidence.allows(_changed(self._parsed, {name: value}))

        readings = {key: each for key, each in match.readings.items() if is_allowed(_as_json(each))}
        if not (readings if match.readings else is_allowed(match.printed)):
            return False
        self.on_page.add(name)
        copied = self.printed.get(name, self.leaves[name])
        if readings:
            self.readings[name], self.printed[name] = readings, match.printed
            if self._evidence.values[name].is_plain or self.leaves[name] is None:
                self.causes.pop(name, None)
        else:
            self.corrected[name] = match.printed
        if not match.is_exact:
            self.misread[name] = copied
        # A date that the model has converted is compared in that form.
        forms = [match.printed, *readings.values()] if copied == self.leaves[name] else [match.printed]
        if match.doubt or not (match.is_exact or any(may_be_misread(copied, each) for each in forms)):
            self.causes[name] = match.doubt or f"the model wrote {copied}, and the page has {match.printed}"
        return True

    def votes(self) -> Counter[str]:
        """Return what the pages and the answer show of the document's conventions."""
        texts = [each for each in (self.leaves | self.corrected | self.printed).values() if isinstance(each, str)]
        values = self._evidence.values
        numbers = (number_readings(text).values for name, text in self.printed.items() if not values[name].is_date)
        return votes_in("\n".join([self._evidence.page.text, *texts])) + votes_of_numbers(numbers)

    def least_confidence(self, name: str) -> float:
        """Return the confidence that a value needs, if no sum confirms it."""
        if name not in self.on_page:
            return DOUBTFUL_BELOW
        return NUMBER_ON_THE_PAGE if name in self.printed else 0 if name in self.misread else TEXT_ON_THE_PAGE


def checked(row: Row, evidence: Evidence) -> Row:
    """Return the fields of a row that has `parsed` and `confidence`, with its values corrected, and with `check`."""
    review = _Review(row["parsed"], evidence)
    votes = review.votes()
    row = _with_values(row, review.corrected) | {"printed": review.printed, "misread": review.misread}
    row = _settled(row | {"causes": review.causes, "readings": review.readings}, Conventions(votes, evidence.locale))
    sums = sums_of(row["parsed"], evidence.page.amounts, evidence.is_whole)
    unsigned = sums.confirmed - review.on_page  # a sum does not confirm the sign
    without_sign = {
        name: "the model nearly wrote a minus"
        for name, value in _leaves(row["parsed"])
        if name in unsigned and value > 0 and evidence.minus_chances.get(name, 0) > LIKELY_MINUS
    }
    confidences = row["confidence"].items()
    return _with_check(
        row
        | {
            "unsure": [
                name
                for name, each in confidences
                if each < review.least_confidence(name) and name not in sums.confirmed
            ],
            "causes": without_sign | sums.causes | row.get("causes", {}),
            "readings": {
                name: readings
                for name, readings in review.readings.items()
                if Conventions(votes).choice(review.printed[name], readings).doubt
            },
            "conventions": dict(votes),
        }
    )


def settle_documents(results: Results, locale: str | None, overrules: bool) -> None:
    """Settle what single pages have left ambiguous, by their document's other pages, or else by the locale.

    A row that another locale has settled keeps that one, unless this one `overrules` it.
    """
    kept = 0
    changes: dict[Entry, Row] = {}
    for entries in results.entries.values():
        rows: Sequence[Row] = [*results.rows(entries)] if any(each.has_readings for each in entries) else []
        votes = sum((Counter(each.get("conventions", {})) for each in rows), Counter[str]())
        for entry, row in zip(entries, rows, strict=False):
            if entry.has_readings:
                own = locale if locale and overrules else row.get("locale", locale)
                kept += locale not in (own, None)
                settled = _settled(row, Conventions(votes, own))
                changes |= {entry: settled} if settled != row else {}
    results.replace(changes)
    if kept:
        note(f"{kept} earlier rows keep their locale; to change it, give --locale with only -o and an export")
