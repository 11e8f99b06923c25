"""Which decimal mark and which order of day and month a document uses, from what else it prints or from a locale."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NamedTuple

from qvl.options.locales import conventions_of
from qvl.outputs.values.printed import CURRENCY, JSON_NUMBER

AMBIGUOUS = "is ambiguous: it may be"
ENOUGH_VOTES = 2
MAJORITY = 4  # a decimal mark needs this many times the other's votes, since times and versions look like decimals
_DATE = re.compile(r"(?<![\d./-])(\d\d?)([./-])(\d\d?)\2((?:19|20)\d\d|(?<=/)\d\d)(?![\d/-]|\.\d)")


def _decimal_signs(mark: str, group: str) -> list[tuple[re.Pattern[str], str, int]]:
    """An amount with cents gets one vote, and more if it has a currency or thousands."""
    amount = rf"(?<![\d.,])\d+[{mark}]\d\d(?![.,/-]?\d)"
    grouped = rf"(?<![\d.,])[1-9]\d{{0,2}}(?:[{group}'\u2019]\d{{3}})+[{mark}]\d\d?(?![.,]?\d)"
    patterns = {rf"{amount}(?!\.)": 1, rf"{CURRENCY} ?-?{amount}|{amount} ?{CURRENCY}": 1, grouped: 2}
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

    def _allowed(self, printed: str) -> Iterator[set[str]]:
        """Yield sets of conventions, of which the document follows one, from the surest evidence to the weakest.

        In Unicode's CLDR, no country with a decimal comma or with points in its dates puts the month first.
        """
        marks = {mark for mark, rival in (".,", ",.") if self._has(mark, rival, MAJORITY)}
        yield marks | {order for order, rival in (("DMY", "MDY"), ("MDY", "DMY")) if self._has(order, rival)}
        if self._has("MDY", "DMY") and not self.votes[","]:
            yield {"."}
        is_dotted = re.search(r"\d\. ?\d\d?\. ?\d", printed) and not self.votes["dollars"]
        if ("," in marks or is_dotted) and not self.votes["MDY"]:
            yield {"DMY", "YMD"}
        if self.locale:
            yield conventions_of(self.locale)
        if not self.votes["East Asian"] and not re.search(r"\d-\d\d?-\d", printed):  # or a short year may be first
            yield {"DMY", "MDY"}

    def choice(self, printed: str, readings: Mapping[str, str]) -> Choice:
        """Choose among the readings of a printed value. If nothing settles it, take the likeliest, with a doubt."""
        left = [*readings]
        for allowed in self._allowed(printed) if are_several(readings.values()) else ():
            left = [each for each in left if each in allowed] or left
        values = [*dict.fromkeys(readings[each] for each in left)]
        if not are_several(values):
            return Choice(left[0], "")
        likeliest = "MDY" if "MDY" in left and self.votes["dollars"] else left[0]
        return Choice(likeliest, f"{printed} {AMBIGUOUS} {' or '.join(values)}; give --locale")


def are_several(values: Iterable[str]) -> bool:
    """Return whether readings differ in value."""
    return len({Decimal(each) if JSON_NUMBER.fullmatch(each) else each for each in values}) > 1
