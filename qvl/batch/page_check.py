"""Looks for an answer's values in the text that its PDF pages show, and corrects those that are misread."""

import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

from qvl.media.boxes import scaled
from qvl.media.pdf_words import UNSPACED
from qvl.media.pictures import Picture
from qvl.media.sources import Medium
from qvl.media.word_lines import lines_in
from qvl.outputs.values.printed import CURRENCY, GROUP_MARKS, MINUS, MODIFIER, Readings, date_readings, number_readings

MIN_WORDS = 3  # a page with fewer has a stamp or a number at most
MIN_CORRECTED = 4  # letters and digits; a shorter value is one character away from another by chance
CELL_GAP = 0.7  # in sizes of type; a space, even a typewriter's, is narrower
GARBLED_SHARE = 0.3
_ALIKE = ("06", "08", "09", "17", "27", "35", "38", "39", "49", "56", "58", "59", "68", "89")  # pairs of digits

_SIGN = rf"(?<![\w.,)])[({MINUS}]|(?m:^)[{MINUS}] "
_NUMBER = re.compile(
    rf"(?:(?:{_SIGN})(?:{CURRENCY} ?)?|{CURRENCY}[{MINUS}(])?"
    rf"(?<![\d.,])(?:\d{{1,3}}(?:[{GROUP_MARKS}]\d{{3}}(?!\d))+|\d+)(?:[.,]\d+)*"
    rf"(?: ?(?:{CURRENCY}|%))?(?:\)|[{MINUS}](?!\S))?(?: ?(?:{MODIFIER}))?"
)
_MONTH = r"[^\W\d_]{3,}\.?"
_DATE = re.compile(
    r"(?<![\d.,/-])(?:\d{1,4} ?([-./]) ?\d\d? ?\1 ?\d{1,4}|\d{4} ?[年년] ?\d\d? ?[月월] ?\d\d? ?[日일]"
    rf"|\d\d?(?:\.|[a-z]{{2}})? ?(?:de |of )?{_MONTH},? ?(?:de )?(?:19|20)\d\d"
    rf"|\d\d?[-/]{_MONTH}[-/]\d\d(?:\d\d)?)(?!\d)|{_MONTH} \d\d?(?:[a-z]{{2}})?,? (?:19|20)\d\d(?!\d)"
)
_TOKEN = re.compile(rf"[^\W_{UNSPACED}]+|\S")
# What no word of a language has, and a font that names its glyphs wrongly gives at once.
_GARBLED = re.compile(r"[\x00-\x1f\ue000-\uf8ff\ufffd]|[a-z][A-Z][a-z]|^[b-df-hj-np-tv-xzA-Z][b-df-hj-np-tv-xz]{2,}$")


class Match(NamedTuple):
    """What the page prints for a value."""

    printed: str
    is_exact: bool  # or else the model misread it
    readings: Mapping[str, str] = {}  # of a number or a date
    doubt: str = ""


def _key(text: str) -> str:
    """Return text without its case, accents and spaces."""
    return "".join(
        each for each in unicodedata.normalize("NFKD", text).casefold() if unicodedata.category(each)[0] not in "MZC"
    )


@functools.lru_cache(1 << 14)
def _digits(text: str) -> str:
    return re.sub(r"\D", "", text)


def _shown_text(page: Picture) -> str:
    """Return the words that a page shows, with a line for each of its lines and each cell of a table."""
    words = [
        each._replace(box=scaled(each.box, page.size), size=each.size * max(page.size))
        for each in page.words()
        if each.visibility == "shown"
    ]
    text = "\n".join(" ".join(words[at].text for at in line) for line in lines_in(words, CELL_GAP))
    text = re.sub("\xad\n?", "", re.sub(r"\$[_^]\{(.*?)\}\$", r"\1", text))
    return re.sub(f" ?([{UNSPACED}]) ?", r"\1", unicodedata.normalize("NFC", text))


class PageText:
    """The text of the pages that one answer is about."""

    def __init__(self, media: Sequence[Medium]) -> None:
        self._pages = [each for each in media if isinstance(each, Picture) and each.points]
        self._has_other_media = len(self._pages) < len(media)
        self._texts = [*map(_shown_text, self._pages)]
        self.text = "\n".join(self._texts)

    def is_sound(self, is_borne_out: bool) -> bool:
        """Return whether a value that the text lacks is not on the pages. `is_borne_out` if it has one of the answer's.

        The model's reading is the best test. Without it, text is doubted if it lies on a scan or looks garbled.
        """
        if (
            not self.text
            or self._has_other_media
            or any(
                len(_TOKEN.findall(text)) < MIN_WORDS and page.scan_size()
                for page, text in zip(self._pages, self._texts, strict=True)
            )
        ):
            return False
        if is_borne_out:
            return True
        words = self.text.split()
        is_garbled = sum(bool(_GARBLED.search(each)) for each in words) > GARBLED_SHARE * len(words)
        return len(words) >= MIN_WORDS and not is_garbled and not any(each.scan_size() for each in self._pages)

    def _spans(self, texts: Iterable[str], read: Callable[[str], Readings]) -> dict[str, Mapping[str, str]]:
        return {each: read(each).values for each in texts if read(each).values}

    def count(self, match: Match) -> int:
        """Return how often a match is printed."""
        return self._counts.get(match.printed, 0) if match.readings else max(1, self.text.count(match.printed))

    @functools.cached_property
    def _counts(self) -> dict[str, int]:
        return {**Counter(self._numbers_in_text), **Counter(self._dates_in_text)}

    @functools.cached_property
    def _dates(self) -> dict[str, Mapping[str, str]]:
        return self._spans(self._dates_in_text, date_readings)

    @functools.cached_property
    def _dates_in_text(self) -> list[str]:
        return [each[0] for each in _DATE.finditer(self.text.replace("\n", " "))]

    @functools.cached_property
    def _numbers_in_text(self) -> list[str]:
        found = (each[0] for each in _NUMBER.finditer(self.text))
        return [each if ("(" in each) == (")" in each) else re.sub("[()]", "", each) for each in found]

    @functools.cached_property
    def _numbers(self) -> dict[str, Mapping[str, str]]:
        return self._spans(self._numbers_in_text, number_readings)

    @functools.cached_property
    def amounts(self) -> dict[float, list[str]]:
        """The printed forms of each number, by its value without the sign."""
        printed: dict[float, list[str]] = {}
        for text, readings in self._numbers.items():
            for amount in {abs(float(each)) for each in readings.values()}:
                printed.setdefault(amount, []).append(text)
        return printed

    def number(self, copied: str) -> Match | None:
        """Return the number that the model has copied. It may have converted it, or lost its sign."""
        numbers, digits = self._numbers, _digits(copied)
        ours = {float(each) for each in number_readings(copied).values.values()}

        def has_our_sign(text: str) -> bool:
            return any(float(each) in ours for each in numbers[text].values())

        if same := [text for amount in sorted(ours) for text in self.amounts.get(abs(amount), ())]:
            best = min(same, key=lambda text: (not has_our_sign(text), _digits(text) != digits, len(numbers[text])))
            if has_our_sign(best):
                return Match(best, True, numbers[best], number_readings(best).doubt)
            return self._with_other_sign(copied, best)
        # A quantity beside a price may look like one number, as in 2 150,00.
        if any(
            digits == _digits(part)
            for text in numbers
            for part in text.split(" ", 1)
            if " " in text and digits != _digits(text)
        ):
            return None
        near = _nearest(digits, numbers, _digits)
        is_negative = min(ours, default=0) < 0
        return near if near and is_negative == next(iter(near.readings.values())).startswith("-") else None

    def _with_other_sign(self, copied: str, printed: str) -> Match:
        """Return a number whose sign the model and the page seem to differ on. Only a minus that touches it is sure."""
        ours, doubt = number_readings(copied).values, f"the model wrote {copied}, and the page has {printed}"
        if next(iter(ours.values())).startswith("-"):  # the sign may stand apart, or before an unknown currency
            has_sign = re.search(rf"[({MINUS}]\D{{0,6}}{re.escape(printed)}|{re.escape(printed)} ?[{MINUS}]", self.text)
            return Match(copied, True, ours, "" if has_sign else doubt)
        return Match(
            printed, False, self._numbers[printed], "" if re.search(rf"[{MINUS}](?! )\D*\d", printed) else doubt
        )

    def date(self, copied: str) -> Match | None:
        """Return the date that the model has copied, or converted."""
        dates = self._dates
        ours = {*date_readings(copied).values.values()}
        if same := [text for text, readings in dates.items() if ours.intersection(readings.values())]:
            best = min(same, key=lambda text: (_digits(text) != _digits(copied), len({*dates[text].values()})))
            return Match(best, True, dates[best])
        if ours and (found := self.words(copied)) and found.is_exact:
            return Match(copied, True, date_readings(copied).values)
        if copied in ours:
            return _nearest(copied, dates, lambda text: next(iter(dates[text].values())))
        return _nearest(_letters(copied), dates, _letters)

    @functools.cached_property
    def _tokens(self) -> tuple[str, dict[int, int], dict[int, int]]:
        """The keys of all words and marks in a row, and the places in that of their starts and ends in the text."""
        tokens = [(each, key) for each in _TOKEN.finditer(self.text) if (key := _key(each[0]))]
        places = [0, *itertools.accumulate(len(key) for _, key in tokens)]
        starts = {at: token.start() for at, (token, _) in zip(places, tokens, strict=False)}
        ends = {at: token.end() for at, (token, _) in zip(places[1:], tokens, strict=True)}
        return "".join(key for _, key in tokens), starts, ends

    def words(self, text: str) -> Match | None:
        """Return the words of a text field. Their case and their spaces are the model's to choose."""
        (letters, starts, ends), key = self._tokens, _key(text)
        half = len(key) // 2
        # One wrong character leaves one half whole.
        near = {at.start() for at in re.finditer(f"(?={re.escape(key[:half] or key)})", letters)}
        near |= {
            at.start() - half + by for at in re.finditer(f"(?={re.escape(key[half:])})", letters) for by in (-1, 0, 1)
        }
        found: dict[int, list[str]] = {0: [], 1: []}  # by distance
        for start, by in itertools.product(sorted(near & starts.keys()), (0, -1, 1)):
            if (end := start + len(key) + by) in ends and (
                distance := Levenshtein.distance(key, letters[start:end], score_cutoff=1)
            ) < 2:
                found[distance].append(" ".join(self.text[starts[start] : ends[end]].split()))
        if any(_with_accents(each) == _with_accents(text) for each in found[0]):
            return Match(text, True)
        if found[0] or (len(_letters(text)) >= MIN_CORRECTED and len({*map(_letters, found[1])}) == 1):
            return Match(min(found[0] or found[1], key=len), False)
        # An address or a wrapped cell may be joined in another way than the page has it.
        parts = [_key(each) for each in _TOKEN.findall(text) if each.isalnum()]
        return Match(text, True) if len(parts) > 2 and self._all_words.issuperset(parts) else None

    @functools.cached_property
    def _all_words(self) -> set[str]:
        return {*map(_key, _TOKEN.findall(self.text))}


def _letters(text: str) -> str:
    return re.sub(r"[\W_]", "", _key(text))


def _with_accents(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def _nearest(key: str, spans: Mapping[str, Mapping[str, str]], key_of: Callable[[str], str]) -> Match | None:
    """Return the span whose key is the same or differs by one character, unless another value is as near."""
    most = int(len(key) >= MIN_CORRECTED)
    near = process.extract(
        key, {each: key_of(each) for each in spans}, scorer=Levenshtein.distance, score_cutoff=most, limit=None
    )
    texts = [text for _, distance, text in near if distance == near[0][1]]
    return Match(texts[0], False, spans[texts[0]]) if len({str(spans[each]) for each in texts}) == 1 else None


def may_be_misread(copied: str, printed: str) -> bool:
    """Return whether the digits of two texts look alike. If not, the model may have computed its value."""
    ours, theirs = _digits(copied), _digits(printed)
    if len(ours) != len(theirs):  # a letter may have been taken for a digit
        return len(_letters(copied)) == len(_letters(printed))
    return all(one == other or "".join(sorted(one + other)) in _ALIKE for one, other in zip(ours, theirs, strict=True))
