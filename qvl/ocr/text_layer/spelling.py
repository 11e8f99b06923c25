"""Spells a block's or a cell's text with the words of the text layer, keeping only what the model alone knows."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from rapidfuzz import fuzz
from rapidfuzz.distance import Indel

from qvl.media.pdf_words import UNSPACED, Word
from qvl.ocr.text_layer.tokens import Token, gap_between, is_prose, key_of, tokens_of

Piece: TypeAlias = Token | Word
ALIKE = 60  # the percentage from which two words are taken for readings of one
_LIGATURE = re.compile("(ffi|ffl|tti|ff|fi|fl|ft|ti|tt|tf|Th)")
_HAS_UNSPACED = re.compile(f"[{UNSPACED}]").search
_RIGHT_TO_LEFT = re.compile("[\u0590-\u08ff]").search


class Spelt(NamedTuple):
    text: str
    has_model_words: bool  # apart from LaTeX


def rows_of(words: Sequence[Word]) -> list[list[Word]]:
    """Return words by their lines from the top, each from the left. A line that runs the other way keeps its order."""
    rows: list[list[int]] = []
    for at in sorted(range(len(words)), key=lambda each: words[each].box[1] + words[each].box[3]):
        if not rows or gap_between(max((words[each] for each in rows[-1]), key=lambda w: w.size), words[at]) is None:
            rows.append([])
        rows[-1].append(at)
    lines = [[words[at] for at in sorted(row)] for row in rows]
    return [row if any(_RIGHT_TO_LEFT(w.text) for w in row) else sorted(row, key=lambda w: w.box[0]) for row in lines]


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


def _better(token: Token, word: Word, unsound: set[Word]) -> Piece:
    """Choose between two readings of one word."""
    has_formula = token.has_formula and token.text.count("$") > word.text.count("$")
    return token if has_formula or word in unsound or _has_misnamed_ligature(token, word) else word


def _settled(tokens: list[Token], words: list[Word], unsound: set[Word], has_other_print: bool) -> list[Piece]:
    """Return the text for a stretch in which the model and the layer differ."""
    ends: tuple[list[Piece], list[Piece]] = [], []
    for end in (0, -1):
        while tokens and words and not tokens[end].has_formula:
            if fuzz.ratio(tokens[end].key, key_of(words[end].text)) < ALIKE:
                break
            ends[end].append(_better(tokens.pop(end), words.pop(end), unsound))
    sound = [each for each in words if each not in unsound]
    ours, theirs = "".join(each.key for each in tokens), "".join(key_of(each.text) for each in words)
    middle: Sequence[Piece] = sound
    if len(words) > 2 and ours == theirs and all(len(each.text) == 1 for each in words):
        middle = tokens  # the letters are spaced out
    elif tokens and (len(sound) < len(words) or any(each.has_formula for each in tokens)):
        skipped = [each for each in sound if is_prose(each) and fuzz.partial_ratio(key_of(each.text), ours) < 75]
        first = [each for each in skipped if 2 * words.index(each) < len(words) - 1]
        middle = [*first, *tokens, *skipped[len(first) :]]
    elif has_other_print and ours and fuzz.ratio(ours, theirs) < ALIKE:
        middle = [*sound, *(each for each in tokens if not each.key or each.key not in theirs)]
    return [*ends[0], *middle, *ends[1][::-1]]


def _pieces(tokens: list[Token], words: Sequence[Word], unsound: set[Word], has_other_print: bool) -> Iterator[Piece]:
    ours = theirs = 0
    for start, at, size in Indel.opcodes(_keys(tokens), _keys(words)).as_matching_blocks():  # the last is empty
        yield from _settled(tokens[ours:start], [*words[theirs:at]], unsound, has_other_print)
        ours, theirs = start + size, at + size
        for token, word in zip(tokens[start:ours], words[at:theirs], strict=True):
            yield _better(token, word, unsound)


def _joint(before: Piece, after: Piece, written: str) -> str:
    """Return what stands between two pieces. At the end of a line, the model's text `written` helps to decide."""
    is_unspaced = bool(_HAS_UNSPACED(before.text[-1] + after.text[0]))
    if isinstance(after, Token):
        return " " if after.space or (isinstance(before, Word) and not is_unspaced) else ""
    if isinstance(before, Token):
        return "" if is_unspaced or after.text in ".,;:)" else " "
    tail, head = before.text.removesuffix("\xad"), after.text
    gap = gap_between(before, after)
    if gap is not None and tail == before.text and before.size < 1.8 * after.size:  # or it is a drop capital
        return "" if is_unspaced and gap < 0.3 else " "
    tail, head = tail[-6:], head[:6].rstrip(".,;:)")
    if before.text.endswith("\xad"):
        is_compound = f"{tail}-{head}" in written or not (tail[-1:].isalpha() and head[:1].isalpha())
        return "-" if is_compound or (head[:1].isupper() and not tail.isupper()) else ""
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
    written: str, words: Sequence[Word], unsound: set[Word], has_other_print: bool = False, is_code: bool = False
) -> Spelt:
    """Return the text of `words`, for which the model has `written`.

    The model's words stand where they are LaTeX, where the layer's are `unsound`, and, if the place `has_other_print`
    such as a filled-in field, where the layer has none.
    """
    if is_code and not has_other_print and unsound.isdisjoint(words) and not any(each.angle for each in words):
        return Spelt(_as_code(words), False)
    tokens = tokens_of(written)
    pieces = [*_pieces(tokens, _in_reading_order(words, tokens), unsound, has_other_print)]
    text = _spaced(pieces[0], written) if pieces else ""
    for before, after in itertools.pairwise(pieces):
        text = text.removesuffix("\xad") + _joint(before, after, written) + _spaced(after, written)
    has_model_words = any(isinstance(each, Token) and each.key and not each.has_formula for each in pieces)
    return Spelt(re.sub("\xad$", "-", text).replace("\xad", ""), has_model_words)
