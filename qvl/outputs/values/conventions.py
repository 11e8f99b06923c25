"""Which decimal mark and which order of day and month a document uses, from what else it prints or from a locale."""

import datetime
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from qvl.options.locales import conventions_of
from qvl.outputs.values.printed import JSON_NUMBER

AMBIGUOUS = "is ambiguous: it may be"
ENOUGH_VOTES = 2
MAJORITY = 4  # a decimal mark needs this many times the other's votes, since a document may quote a foreign amount
_CURRENCY = r"(?:[$€£¥₹]|\b(?:USD|EUR|GBP|CHF|CAD|AUD|NZD|INR|CNY|[SDN][EKO]K|PLN|CZK|BRL|MXN|ZAR)\b|\bFr\.)"
_DATE = re.compile(r"(?<![\d./-])(\d\d?)([./-])(\d\d?)\2((?:19|20)\d\d|(?<=/)\d\d)(?![\d/-]|\.\d)")


def _decimal_signs(mark: str, group: str) -> list[tuple[re.Pattern[str], str, int]]:
    """Return the patterns of amounts with cents. Without a currency or thousands, 4.10 may be a time or a clause."""
    amount = rf"(?<![\d.,])\d+[{mark}]\d\d(?![.,/-]?\d)"
    grouped = rf"(?<![\d.,])[1-9]\d{{0,2}}(?:[{group}'\u2019]\d{{3}})+[{mark}](?:\d\d?(?![.,]?\d)|-)"
    patterns = {amount: int(mark == ","), rf"{_CURRENCY} ?-?{amount}|{amount} ?{_CURRENCY}": 2, grouped: 2}
    return [(re.compile(pattern), mark, votes) for pattern, votes in patterns.items()]


# Each pattern, with the convention that it shows and the votes that this gets.
_SIGNS = [
    *_decimal_signs(".", ","),
    *_decimal_signs(",", "."),
    (re.compile(r"[$£][1-9]\d{0,2},\d{3}(?![.,]?\d)"), ".", 2),
    (re.compile(r"(?i)\b(dd|tt|jj)[./-]mm[./-][yja]{2}"), "DMY", 2),
    (re.compile(r"(?i)\bmm[./-]dd[./-]yy"), "MDY", 2),
    (re.compile(r"\$|\bUSD\b"), "dollars", 2),
    (re.compile("[¥₩\u3040-\u9fff\uac00-\ud7af]"), "East Asian", 2),
]


class Choice(NamedTuple):
    """The reading that is taken for a printed value."""

    convention: str
    doubt: str  # "" if it is settled


def votes_in(text: str) -> Counter[str]:
    """Return the votes that a document's text gives each convention."""
    votes: Counter[str] = Counter()
    for pattern, convention, each in _SIGNS:
        votes[convention] += each * len(set(pattern.findall(text)))
    for first, _, second, _ in set(_DATE.findall(text)):
        if 0 < min(int(first), int(second)) <= 12 < max(int(first), int(second)) <= 31:
            votes["DMY" if int(first) > 12 else "MDY"] += ENOUGH_VOTES
    return +votes


def votes_of_numbers(numbers: Iterable[Mapping[str, str]]) -> Counter[str]:
    """Return the votes of texts that are known to be numbers, given the readings of each."""
    marks = ([*each] for each in numbers if any("." in value for value in each.values()))
    return Counter({mark: ENOUGH_VOTES for mark, *others in marks if not others and mark in ".,"})


@dataclass(frozen=True)
class Conventions:
    """What is known of how one document prints its numbers and dates. The document overrules the locale."""

    votes: Counter[str] = field(default_factory=Counter)
    locale: str | None = None

    def _has(self, convention: str, rival: str = "", majority: float = float("inf")) -> bool:
        own, against = self.votes[convention], self.votes[rival]
        return own >= ENOUGH_VOTES and (not against or own >= majority * against)

    def _allowed(self, printed: str, readings: Mapping[str, str]) -> Iterator[set[str]]:
        """Yield sets of conventions, of which the document follows one, from the surest evidence to the weakest.

        In Unicode's CLDR, no country with a decimal comma or with points in its dates puts the month first.
        """
        marks = {mark for mark, rival in (".,", ",.") if self._has(mark, rival, MAJORITY)}
        yield marks
        if self._has("DMY", "MDY"):
            yield {"DMY", "YMD"}  # 25/03/04 votes so too
        elif self._has("MDY", "DMY"):
            yield {"MDY"} if self.votes[","] else {"MDY", "."}
        is_dotted = re.search(r"\d\. ?\d\d?\. ?\d", printed) and not self.votes["dollars"]
        of_locale = conventions_of(self.locale) if self.locale else set()
        if is_dotted and "MDY" in of_locale and "," not in marks:  # the date and the locale contradict each other
            of_locale = {"DMY", "MDY"}
        elif ("," in marks or is_dotted) and not self.votes["MDY"]:
            yield {"DMY", "YMD"}
        yield of_locale
        # A year of two digits comes last, unless the script, hyphens or a date long ago speak against that.
        year, today = int(next(iter(readings.values()))[:4]) if "YMD" in readings else 0, datetime.date.today()
        is_long_ago = year < today.year - 10 and str(today.year - 10) < readings.get("YMD", "") <= today.isoformat()
        if not (self.votes["East Asian"] or re.search(r"\d-\d\d?-\d", printed) or is_long_ago):
            yield {"DMY", "MDY"}

    def choice(self, printed: str, readings: Mapping[str, str]) -> Choice:
        """Choose among the readings of a printed value. If nothing settles it, take the likeliest, with a doubt."""
        left = [*readings]
        for allowed in self._allowed(printed, readings) if are_several(readings.values()) else ():
            left = [each for each in left if each in allowed] or left
        values = [*dict.fromkeys(readings[each] for each in left)]
        if not are_several(values):
            return Choice(left[0], "")
        is_american = self.votes["dollars"] or (self.locale and "MDY" in conventions_of(self.locale))
        likeliest = "MDY" if "MDY" in left and is_american else left[0]
        return Choice(
            likeliest, f"{printed} {AMBIGUOUS} {' or '.join(values)}{'' if self.locale else '; give a locale'}"
        )


def are_several(values: Iterable[str]) -> bool:
    """Return whether readings differ in value."""
    return len({float(each) if JSON_NUMBER.fullmatch(each) else each for each in values}) > 1
