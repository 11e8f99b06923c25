"""What a printed number or date can mean. Babel converts the numbers, and dateparser the dates."""

import contextlib
import datetime
import functools
import re
import threading
import unicodedata
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from typing import NamedTuple

GROUP_MARKS = " '\u2019\xa0\u2009\u202f"  # these never mark decimals
MINUS = "\\-\u2010-\u2013\u2212\uff0d\u25b2\u25b3"  # for a character class; Japanese accounts use triangles
CURRENCY = r"(?:[$€£¥₹]|(?<![A-Za-z])(?:[A-Z]{3}(?![A-Za-z])|Fr\.))"
FIRST_YEAR, YEARS_AHEAD = 1900, 25  # any other year may have the wrong century, or be of another calendar
JSON_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_NUMBER = re.compile(rf"(\D*?)((?:(?<![\w.,/])[.,])?\d+(?:(?:[.,]|, ?|[{GROUP_MARKS}])\d+)*)(\D*)")
# What changes a number beside it, in ways that differ between countries and trades.
MODIFIER = (
    r"(?i:\b(?:k|cr|dr|bn|mn|md|mln|mld|mio|mrd|tsd|teur|thousand|mill\w*|billion\w*|lakhs?|crores?)\b)"
    r"|\b(?:M|MM|B)\b|[千万亿億<>≤≥¼-¾⅐-⅞¢]"
)
_NUMERIC_DATE = re.compile(r"(?<![\d:])(\d{1,4}) ?[-./ ] ?(\d{1,2}) ?[-./ ] ?(\d{1,4})(?![\d:])")
_DATE_SETTINGS = {"STRICT_PARSING": True, "PARSERS": ["absolute-time"]}
_DATEPARSER = threading.Lock()  # it keeps its settings in shared objects


class Readings(NamedTuple):
    """The values that a printed text can have: decimal numbers or ISO dates. There are none if it is neither."""

    # By convention, which is a decimal mark or an order such as "DMY". The likeliest is first.
    values: Mapping[str, str]
    doubt: str = ""  # why even the right one may not be what the document means


def _parsed_number(digits: str, decimal_mark: str) -> Decimal | None:
    """Return the value of digits and marks, or None if they are grouped as no country with this decimal mark does."""
    from babel.numbers import NumberFormatError, parse_decimal

    digits = re.sub(f"[{GROUP_MARKS}]", "," if decimal_mark == "." else ".", digits)
    for locale in ("en_US", "en_IN") if decimal_mark == "." else ("de_DE",):
        with contextlib.suppress(NumberFormatError, InvalidOperation):
            return parse_decimal(digits, locale, strict=True)
    return None


def _is_negative(before: str, after: str) -> bool:
    """Return whether the text around a number is a sign, as in -$5, CHF-5, ($5) and 5-, but not in A-5 and 5.-"""
    from babel.numbers import is_currency

    sign = re.search(rf"([^\W\d_]*)[{MINUS}]", before)
    in_brackets = re.fullmatch(r"\W*\w{0,3}\W*", before) and re.search(r"\([^)]*\Z", before) and "%" not in after
    is_trailing = re.fullmatch(rf" ?(\W|[A-Z]{{3}})? ?(?<![.,{MINUS}])[{MINUS}]( ?(\W|[A-Z]{{3}}))?", after)
    is_yen = re.search("[¥\uffe5]", before)  # a dash only closes such an amount
    return bool((sign and (not sign[1] or is_currency(sign[1]))) or in_brackets or (is_trailing and not is_yen))


@functools.lru_cache(4096)
def number_readings(printed: str) -> Readings:
    """Read one number, with any sign, currency or unit."""
    if JSON_NUMBER.fullmatch(printed) and not re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", printed):
        return Readings({".": printed})
    if not (found := _NUMBER.fullmatch(printed.strip())):
        return Readings({})
    before, digits, after = found.groups()
    digits = unicodedata.normalize("NFKC", digits).replace(", ", ",")
    # A model may take one mark for the other, as in 5,763,67. No group has fewer than three digits at the end.
    if confused := re.fullmatch(r"(\d{1,3}(?:([.,])\d{3})+)\2(\d\d)", digits):
        digits = re.sub(r"\D", "", confused[1]) + confused[2] + confused[3]
    numbers = {mark: number for mark in ".," if (number := _parsed_number(digits, mark)) is not None}
    if no_cents := re.match(rf"[.,](?=[{MINUS}])", after):
        numbers = {mark: number for mark, number in numbers.items() if mark == no_cents[0]}
    sign = "-" * _is_negative(before, after)
    values = {mark: f"{sign * bool(number)}{number:f}" for mark, number in numbers.items()}
    if not JSON_NUMBER.fullmatch(printed):  # three decimals are rarer in print than thousands
        values = dict(sorted(values.items(), key=lambda each: "." in each[1]))
    modifier = re.search(MODIFIER, f"{before} {after}") or re.match(r"[mp]\b", after)
    if not modifier and not sign and "%" not in after:
        modifier = re.search(rf"[({MINUS}](?=[^\w)]*\Z)", before)
    return Readings(values, f'"{modifier[0]}" in {printed} is left out of the number' if modifier else "")


def _parsed_date(printed: str, order: str) -> datetime.date | None:
    from dateparser.date import DateDataParser

    languages = None if re.search(r"[^\W\d]", printed) else ["en"]  # trying them all takes a second
    with _DATEPARSER, contextlib.suppress(ValueError, OverflowError):
        moment = DateDataParser(languages, settings=_DATE_SETTINGS | {"DATE_ORDER": order}).get_date_data(printed)
        return moment.date_obj.date() if moment.date_obj else None
    return None


def _has_day_and_year(printed: str) -> bool:
    """Return whether a text has just the numbers of one date. dateparser would make one of "March 2025, net 30"."""
    without_time = re.sub(r"\d\d?[:h]\d\d(:\d\d)?", "", printed)
    count = len(re.findall(r"\d+", without_time)) - bool(re.search(r"\d ?[月월]", printed))
    return count == 2 and not re.match(r"\D*\w\D*\b\d{4}\b\D+\d", without_time)


@functools.lru_cache(4096)
def date_readings(printed: str) -> Readings:
    """Read a date that has a day, a month and a year, in any language."""
    dates: dict[str, datetime.date | None] = {}
    if re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}|(19|20)[0-9]{6}", printed):
        with contextlib.suppress(ValueError):
            dates = {"YMD": datetime.date.fromisoformat(printed)}
    elif numeric := _NUMERIC_DATE.search(printed):
        for order in ["YMD"] if len(numeric[1]) > 2 else ["DMY", "MDY", "YMD"]:
            date = _parsed_date("/".join(numeric.groups()), order)
            parts = dict(zip(order, map(int, numeric.groups()), strict=True))
            # dateparser tries other orders if this one gives no date.
            dates[order] = date if date and (date.day, date.month) == (parts["D"], parts["M"]) else None
        dates = {} if len(_NUMERIC_DATE.findall(printed)) > 1 else dates
    elif _has_day_and_year(printed):
        dates = {order: _parsed_date(printed, order) for order in ("DMY", "YMD")}
    values = {order: date.isoformat() for order, date in dates.items() if date}
    year = int(next(iter(values.values()), str(FIRST_YEAR))[:4])
    is_odd = printed not in values.values() and not FIRST_YEAR <= year <= datetime.date.today().year + YEARS_AHEAD
    return Readings(values, f"the year of {printed} is taken to be {year}" if is_odd else "")
