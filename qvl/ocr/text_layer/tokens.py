"""The words of a model's text and of a text layer, in a form in which they can be compared."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from qvl.media.boxes import Box, around, overlap
from qvl.media.pdf_words import UNSPACED, Word
from qvl.ocr.escaping import MATH

MAX_PLACES = 300  # a run does not begin at a word that the page has more often, as a table may have "0"
BULLET = "[\u2022\u00b7\u2023\u2043\u2219\u25a0-\u25ff\u2713-\u27a4\ufffd]"  # the last is a glyph of a symbol font
_TOKEN = re.compile(rf"(\s*)((?:{MATH}|[^\s{UNSPACED}])+|\S)")
_PLAIN_TOKEN = re.compile(rf"(\s*)([^\s{UNSPACED}]+|\S)")
SCRIPT = re.compile(r"\$[_^]\{[^{}\\]*\}\$")


class Token(NamedTuple):
    """A word that the model wrote. Inline LaTeX is not split at its spaces."""

    text: str
    key: str
    space: str  # what comes before it
    has_formula: bool  # LaTeX other than a plain superscript or subscript, which a text layer has too


@functools.lru_cache(1 << 14)
def key_of(text: str) -> str:
    """Return a word's letters and digits, without case, accents or LaTeX commands. Punctuation alone gives ""."""
    text = re.sub(r"\\[a-zA-Z]+", "", text) if "$" in text else text
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKD", text)).casefold()


def tokens_of(text: str, may_have_latex: bool = True) -> list[Token]:
    def has_formula(word: str) -> bool:
        return may_have_latex and "$" in word and bool(re.search(MATH, SCRIPT.sub("", word)))

    found = (_TOKEN if may_have_latex else _PLAIN_TOKEN).findall(text)
    return [Token(word, key_of(word), space, has_formula(word)) for space, word in found]


def is_prose(word: Word) -> bool:
    """Return whether a word is one of a language, and no part of a formula."""
    return bool(re.fullmatch(rf"\W*([^\W\d_]{{3,}}|[{UNSPACED}])\W*", word.text))


def common_runs(ours: Sequence[str], theirs: Sequence[str]) -> Iterator[list[tuple[int, int]]]:
    """Yield each longest run of keys that two lists share, as pairs of places. Empty keys are passed over."""
    left, right = ([at for at, key in enumerate(keys) if key] for keys in (ours, theirs))
    one, other = [ours[at] for at in left], [theirs[at] for at in right]
    places = defaultdict(list)
    for at, key in enumerate(other):
        places[key].append(at)
    for start, key in enumerate(one):
        for at in places[key] if len(places[key]) <= MAX_PLACES else ():
            if start and at and one[start - 1] == other[at - 1] and len(places[one[start - 1]]) <= MAX_PLACES:
                continue
            length = 1
            while start + length < len(one) and at + length < len(other) and one[start + length] == other[at + length]:
                length += 1
            yield [*zip(left[start : start + length], right[at : at + length], strict=True)]


def box_of_words(words: Sequence[Word]) -> Box:
    return around(each.box for each in words)


def continues(upper: Sequence[Word], lower: Sequence[Word]) -> bool:
    """Return whether one line stands under another as the lines of a paragraph do."""
    first, second = (max(line, key=lambda word: len(word.text)) for line in (upper, lower))
    size = max(first.size, second.size)
    shared = overlap(box_of_words(upper), box_of_words(lower), 0)
    is_alike = first.angle == second.angle == 0 and abs(first.size - second.size) < 0.12 * size
    return is_alike and -0.3 * size < second.box[1] - first.box[3] < 0.55 * size and shared > 0


def starts_item(line: Sequence[Word]) -> bool:
    """Return whether a line begins with a list's bullet or number."""
    return len(line) > 1 and bool(re.fullmatch(rf"{BULLET}|\d{{1,2}}[.)]", line[0].text))
