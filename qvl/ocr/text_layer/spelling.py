"""Spells a block's or a cell's text with the words of the text layer, keeping only what the model alone knows."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from rapidfuzz import fuzz
from rapidfuzz.distance import Indel, Levenshtein

from qvl.media.pdf_words import UNSPACED, Word
from qvl.media.word_lines import gap_between
from qvl.ocr.text_layer.tokens import SCRIPT, Token, is_prose, key_of, tokens_of

Piece: TypeAlias = Token | Word
ALIKE = 60  # the percentage from which two words are taken for readings of one
MAX_BESIDE = 20  # words on each side of a formula that the model may have skipped
_SIGNS = "-+\u2013\u2212\xb1<>"
_OPERATOR = re.compile(r"\\(sin|cos|tan|log|ln|exp|lim|min|max|det|dim|sup|inf|mod|gcd)\b")  # these are printed
_LIGATURE = re.compile("(ffi|ffl|tti|ff|fi|fl|ft|ti|tt|tf|Th)")
_HAS_UNSPACED = re.compile(f"[{UNSPACED}]").search
_RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff]").search


class Evidence(NamedTuple):
    """What is known of a page's text layer as a whole."""

    unsound: set[Word]
    text: str  # in lower case


class Spelt(NamedTuple):
    text: str
    has_model_words: bool  # apart from LaTeX


def _in_order(row: Sequence[Word]) -> list[Word]:
    """Return a line's words as they are read. Those of a script that runs the other way keep their own order."""
    row = sorted(row, key=lambda each: each.box[0])
    sides = [-1 if _RIGHT_TO_LEFT(each.text) else int(bool(re.search(r"[^\W\d]", each.text))) for each in row]
    if -1 not in sides:
        return row
    main = -1 if sides.count(-1) >= sides.count(1) else 1
    row, marks = row[::main], "".join("n" if not each else "m" if each == main else "o" for each in sides[::main])
    for run in re.finditer("o[on]*o", marks):  # main, other or neutral
        row[run.start() : run.end()] = row[run.start() : run.end()][::-1]
    return row


def rows_of(words: Sequence[Word]) -> list[list[Word]]:
    """Return words by their lines from the top."""
    rows: list[list[Word]] = []
    for word in sorted(words, key=lambda each: each.box[1] + each.box[3]):
        if not rows or gap_between(max(rows[-1], key=lambda each: each.size), word) is None:
            rows.append([])
        rows[-1].append(word)
    return [*map(_in_order, rows)]


def _keys(pieces: Sequence[Piece]) -> list[str]:
    return [key_of(each.text) or each.text for each in pieces]


def _in_reading_order(words: Sequence[Word], tokens: Sequence[Token]) -> Sequence[Word]:
    """Return the words line by line, unless the PDF's own order is nearer to the model's."""
    if any(each.angle for each in words):
        return words
    orders = [word for row in rows_of(words) for word in row], words
    return max(orders, key=lambda order: Indel.similarity(_keys(tokens), _keys(order)))


def _has_misnamed_ligature(token: Token, word: Word) -> bool:
    """Return whether a word is the model's with a sign for a ligature, as many fonts give "informa5on"."""
    parts = _LIGATURE.split(token.text.strip(".,;:()"))
    parts[::2] = map(re.escape, parts[::2])
    parts[1::2] = (f"(?:{each}|[^a-z\xad-])" for each in parts[1::2])
    text = word.text.strip(".,;:()")
    return len(parts) > 1 and len(text) > 2 and key_of(text) != token.key and bool(re.fullmatch("".join(parts), text))


def _span_of(formula: str, words: Sequence[Word]) -> slice:
    """Return the run of words for which some LaTeX stands. Symbols and Greek letters at its ends belong to it."""
    letters = key_of(_OPERATOR.sub(r" \1", formula)).encode("ascii", "ignore")
    keys = [key_of(each.text).encode("ascii", "ignore") for each in words]
    ends = range(max(0, len(words) - MAX_BESIDE), len(words) + 1)
    spans = (slice(start, end) for start in range(min(MAX_BESIDE, len(words)) + 1) for end in ends if start <= end)

    def cost(span: slice) -> tuple[int, int]:
        return Levenshtein.distance(letters, b"".join(keys[span.start : span.stop])), span.start - span.stop

    return min(spans, key=cost)


class _Speller:
    """Chooses between the model's words and the layer's. `other_marks` counts the place's marks that are in no word."""

    def __init__(self, unsound: set[Word], other_marks: int) -> None:
        self._unsound = unsound
        self._other_marks = other_marks

    def _better(self, token: Token, word: Word) -> Piece:
        """Choose between two readings of one word."""
        has_drawn_sign = self._other_marks and token.text[1:] == word.text and token.text[0] in _SIGNS
        is_misnamed = word in self._unsound or _has_misnamed_ligature(token, word)
        return token if token.has_formula or has_drawn_sign or is_misnamed else word

    def _settled(self, tokens: list[Token], words: list[Word]) -> list[Piece]:
        """Return the text for a stretch in which the model and the layer differ."""
        if formulas := [at for at, each in enumerate(tokens) if each.has_formula]:
            first, last = formulas[0], formulas[-1] + 1
            span = _span_of(" ".join(each.text for each in tokens[first:last]), words)
            before, after = (
                self._settled(tokens[:first], words[: span.start]),
                self._settled(tokens[last:], words[span.stop :]),
            )
            return [*before, *tokens[first:last], *after]
        ends: tuple[list[Piece], list[Piece]] = [], []
        for end in (0, -1):
            while tokens and words and fuzz.ratio(*_keys([tokens[end], words[end]])) >= ALIKE:
                ends[end].append(self._better(tokens.pop(end), words.pop(end)))
        return [*ends[0], *self._unlike(tokens, words), *ends[1][::-1]]

    def _unlike(self, tokens: list[Token], words: list[Word]) -> Sequence[Piece]:
        """Return the text for a stretch in which the two have no word in common at either end."""
        sound = [each for each in words if each not in self._unsound]
        ours, theirs = "".join(_keys(tokens)), "".join(_keys(words))
        if len(words) > 2 and ours == theirs and all(len(each.text) == 1 for each in words):
            return tokens  # the letters are spaced out
        if tokens and len(sound) < len(words):
            return [
                *tokens,
                *(each for each in sound if is_prose(each) and fuzz.partial_ratio(key_of(each.text), ours) < 75),
            ]
        own = [each for each in tokens if (each.key or each.text) not in theirs and each.text.strip(".,;:")]
        is_printed = self._other_marks >= 0.4 * len("".join(_keys(own)))
        is_misreading = fuzz.ratio(ours, theirs) >= ALIKE or len(ours) <= 1.5 * len(theirs)
        return [*sound, *own] if is_printed and not is_misreading else sound

    def pieces(self, tokens: list[Token], words: Sequence[Word]) -> Iterator[Piece]:
        ours = theirs = 0
        for start, at, size in Indel.opcodes(_keys(tokens), _keys(words)).as_matching_blocks():  # the last is empty
            yield from self._settled(tokens[ours:start], [*words[theirs:at]])
            ours, theirs = start + size, at + size
            yield from map(self._better, tokens[start:ours], words[at:theirs])


def _joint(before: Piece, after: Piece, written: str, page: str) -> str:
    """Return what stands between two pieces. At the end of a line, the model's text and the `page` decide."""
    is_unspaced = bool(_HAS_UNSPACED(before.text[-1] + after.text[0]))
    if isinstance(after, Token):
        return " " if after.space or (isinstance(before, Word) and not is_unspaced) else ""
    if isinstance(before, Token):
        return "" if is_unspaced or after.text in ".,;:)" else " "
    tail, head = before.text.removesuffix("\xad"), after.text
    gap = gap_between(before, after)
    if gap is not None and tail == before.text and before.size < 1.8 * after.size:  # or it is a drop capital
        return "" if is_unspaced and gap < 0.3 else " "
    is_address = "/" in tail or "@" in tail
    whole = f"{tail}-{head}".strip(".,;:()").casefold()
    tail, head = tail[-6:], head[:6].rstrip(".,;:)")
    if before.text.endswith("\xad"):
        is_one_word = tail[-1:].isalpha() and head[:1].isalpha() and tail[-2:].isupper() == head[:1].isupper()
        return "" if is_one_word and not (is_address or f"{tail}-{head}" in written or whole in page) else "-"
    is_broken = bool(re.search(r"\w[-\u2010\u2013\u2014]$", tail)) or (head != "" and tail + head in written)
    return "" if is_unspaced or (is_broken and f"{tail} {head}" not in written) else " "


def _spaced(piece: Piece, written: str) -> str:
    """Return a piece's text, with a space at each wide gap at which the model has one."""
    text = piece.text
    for at in piece.gaps[::-1] if isinstance(piece, Word) and text not in written else ():
        before, after = text[:at][-3:], text[at:].split()[0][:3]
        if after[0].isalnum() and f"{before} {after}" in written:
            text = f"{text[:at]} {text[at:]}"
    return text


def _as_code(words: Sequence[Word]) -> str:
    """Return words with the lines and the indentation that they have on the page."""
    step = sorted((each.box[2] - each.box[0]) / len(each.text) for each in words)[3 * len(words) // 4]
    margin = min(each.box[0] for each in words)
    lines = (" " * round((row[0].box[0] - margin) / step) + " ".join(w.text for w in row) for row in rows_of(words))
    return "\n".join(lines).replace("\xad", "-")


def spelt(
    written: str, words: Sequence[Word], evidence: Evidence, other_marks: int = 0, is_code: bool = False
) -> Spelt:
    """Return the text of `words`, for which the model has `written`.

    The model's words stand where they are LaTeX, where the layer's are unsound, and where the layer has none although
    the place shows `other_marks`, such as those of a filled-in field.
    """
    if is_code and other_marks < 3 and evidence.unsound.isdisjoint(words) and not any(each.angle for each in words):
        return Spelt(_as_code(words), False)
    dollars = sum(SCRIPT.sub("", each.text).count("$") for each in words)
    tokens = tokens_of(written, may_have_latex=written.count("$") > dollars)
    pieces = [*_Speller(evidence.unsound, other_marks).pieces(tokens, _in_reading_order(words, tokens))]
    text = _spaced(pieces[0], written) if pieces else ""
    for before, after in itertools.pairwise(pieces):
        text = text.removesuffix("\xad") + _joint(before, after, written, evidence.text) + _spaced(after, written)
    has_model_words = any(isinstance(each, Token) and not each.has_formula for each in pieces)
    return Spelt(re.sub("\xad$", "-", text).replace("\xad", ""), has_model_words)
