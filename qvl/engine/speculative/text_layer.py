"""Drafting from a PDF's text layer, which has the answer's words but not its tags, line ends or spacing.

So the two are matched by their letters and digits alone, and what follows in the layer is tokenized anew in each step.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence

from qvl.engine.speculative.estimates import DraftToken
from qvl.text.tokenizer import Tokenizer

TAIL_TOKENS = 64  # how much of the answer is looked at: enough to see past the tags between two blocks
DRAFT_CHARACTERS = 160
# The lengths of match that are tried, in letters, and how often the next token is then accepted.
_MATCHES = {48: 0.95, 24: 0.95, 12: 0.85, 6: 0.65, 3: 0.35}
_AT_A_BREAK = 0.45  # the chance of a token where the layer's line ends with a sentence, as a paragraph's last line does
_LETTER = re.compile(r"[^\W_]")
# What readers write around the page's words: HTML and DocTags, a link's target, and LaTeX commands.
_MARKUP = re.compile(r"<[/a-zA-Z][^<>]*>|!\[[^\]]*\]\([^)]*\)|\\[a-zA-Z]+")
_UNFINISHED_MARKUP = re.compile(r"(<([/a-zA-Z][^<>]*)?|!\[[^\]]*(\](\([^)]*)?)?)\Z")
_BREAK = re.compile(r"(?<=[.:!?])\n")


def _flowing(layer: str) -> str:
    """Return a text layer as a reader writes it, with lines and hyphenated words joined. Only a `_BREAK` is kept."""
    layer = re.sub("[\x02\xad\ufffe]\n?", "", layer)  # PDFium's marks for a hyphen at a line's end
    layer = re.sub("[\ufb00-\ufb06]", lambda ligature: unicodedata.normalize("NFKC", ligature[0]), layer)
    layer = re.sub(r"\s+", lambda space: "\n" if "\n" in space[0] else " ", layer)
    return re.sub(r"(?<![.:!?])\n", " ", layer)


class TextLayerLookup:
    """Drafts tokens for one request from the text layer of its pages."""

    def __init__(self, layer: str, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._text = _flowing(layer)
        self._letters = "".join(_LETTER.findall(self._text))
        self._ends = [0, *(each.end() for each in _LETTER.finditer(self._text))]  # in `_text`, by count of letters
        self._copied = 0  # the letters of the layer up to the end of the last long match

    def _match(self, letters: str) -> tuple[int, float]:
        """Return where the answer's last letters end among the layer's, and the confidence in that place.

        Of several places, the first from the last long match on is taken, since the page is read in order.
        """
        if not letters:
            return self._copied, _MATCHES[6]
        for length, confidence in _MATCHES.items():
            tail = letters[-length:]
            ahead = self._letters.find(tail, max(0, self._copied - len(tail)))
            if (start := ahead if ahead >= 0 else self._letters.rfind(tail)) >= 0:
                end = start + len(tail)
                if length >= 12 or 0 <= end - self._copied <= 24:  # or the copy resumes after a misread word
                    self._copied = end
                    confidence = max(confidence, _MATCHES[12])
                return end, confidence
        return 0, 0.0

    def draft_tokens(self, generated: Sequence[int]) -> Iterator[DraftToken]:
        """Yield draft tokens to follow the generated tokens. There are none inside a tag."""
        written = self._tokenizer.decode(generated[-TAIL_TOKENS:])
        if written.endswith("\ufffd") or _UNFINISHED_MARKUP.search(written):
            return
        written = _MARKUP.sub("\n", written)
        count, confidence = self._match("".join(_LETTER.findall(written)))
        if not confidence:
            return
        rest = self._text[self._ends[count] :][:DRAFT_CHARACTERS]
        # Skip the punctuation that the answer already has after its last letter.
        for mark in _LETTER.split(written)[-1]:
            if rest.lstrip().startswith(mark):
                rest = rest.lstrip()[1:]
            elif mark.isspace():
                rest = rest.lstrip()
        for number, line in enumerate(_BREAK.split("." + rest if rest[:1] == "\n" else rest)):
            if not number and rest[:1] == "\n":
                continue
            tokens = self._tokenizer.encode(" " * bool(number) + line, continues=True)
            first = _AT_A_BREAK if number else confidence
            yield from map(DraftToken, tokens, itertools.chain([first], itertools.repeat(max(confidence, 0.85))))
