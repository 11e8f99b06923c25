"""How a page's text is written in Markdown, so that a viewer shows it unchanged, and where it has inline LaTeX."""

import re
from collections.abc import Callable

from qvl.media.pdf_words import UNSPACED

# What follows a dollar that belongs to a price or a path: 40$/seat, ($), $5 or 6$, 40$-95$.
_NO_FORMULA = r"[\s/,;:)\]]|\.(?!\d)|\d[^$\\{\n]{0,80} (?:or|to|and|per|for|at|is|of|the) |(?<=\d\$)[-\u2013]\d"
# Inline LaTeX. It narrows Pandoc's rule, under which "$5 or $10" is not a formula.
MATH = rf"\$\$[^`\n]+?\$\$|(?<!\\)\$(?!{_NO_FORMULA})[^$`\n]+?(?<![\s\\/:])(?<!\bUS)\$(?!\d)"
CODE_SPAN = r"(?<![\\`])`[^`\n]+`(?!`)"
_OPENS_HTML = r"<(?=[a-zA-Z/!?]|[^\s<>@]+@)"
_OPENS_LINK = r"(?<=\])[(:]"
_MARKS = re.compile(rf"[\\`*]|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w+;)|~(?=~)|{_OPENS_HTML}|{_OPENS_LINK}")
_LINE_MARKS = re.compile(r"^(?=[#>|]|[-+](?:\s|$)|[-=][-=\s]*$)")
LETTER = rf"[^\W_{UNSPACED}]"  # or a digit, of a script that has spaces
# Asterisks within a word multiply, as in 60*40*25. Chinese and Japanese have no spaces around their double ones.
_TIMES = rf"(?<={LETTER})\*+(?={LETTER})|(?:(?<=[^\W_])|(?<=[)\]%]))\*(?=[^\W_]|[(\[]|-\d)"
_MODEL_MARKS = re.compile(
    rf"(?P<escape>\\[^\w\s])|(?!</?(?:br|sup|sub|b|i|u)(?: ?/)?>){_OPENS_HTML}|{_OPENS_LINK}|{_TIMES}|`"
)


def inert_latex(latex: str) -> str:
    """Return a formula in which a viewer without LaTeX finds no HTML, link or emphasis. LaTeX ignores the spaces."""
    latex = re.sub(r"(?<![\w\\])([^\W_]+)(\*+)(?=[^\W_])", r"\1 \2 ", latex)
    return re.sub(rf"{_OPENS_HTML}|\](?=[(:])", r"\g<0> ", latex)


def in_dollars(text: str) -> str:
    r"""Return a text with its formulas between dollars, and not between \( and \)."""

    def rewritten(found: re.Match[str]) -> str:
        latex = " ".join(found[1].split())
        return f"${latex}$" if re.search(MATH, f"0${latex}$") else f"${{{latex}}}$"

    return re.sub(r"\\\(\s*(\S[^\n]*?)\s*\\\)", rewritten, text)


def _as_text(mark: re.Match[str]) -> str:
    return mark[0] if mark.lastgroup == "escape" else "&lt;" if mark[0] == "<" else "".join(f"\\{c}" for c in mark[0])


def _escaped(text: str, marks: re.Pattern[str], kept: str, formula: Callable[[str], str] = inert_latex) -> str:
    """Escape the `marks` outside what is `kept`, and the dollars that a viewer might pair up."""
    parts = re.split(f"({kept})", text)
    parts[::2] = [marks.sub(_as_text, each) for each in parts[::2]]
    if text.count("$") > 1:
        parts[::2] = [re.sub(r"(\\.)|\$(?!\d)", lambda found: found[1] or r"\$", each) for each in parts[::2]]
    parts[1::2] = [formula(each) if each[0] == "$" else each for each in parts[1::2]]
    return "".join(parts)


def escaped(text: str) -> str:
    """Return plain text as Markdown that shows it unchanged. Inline LaTeX stays."""
    return _escaped(text, _MARKS, MATH)


def escaped_line(text: str) -> str:
    """Return plain text as a paragraph. One that begins with a list's number stays an item."""
    line = escaped(" ".join(text.split()))
    return re.sub(r"^(\d+)([.)])(?=$| [#>+-]| \d+[.)]( |$))", r"\1\\\2", _LINE_MARKS.sub(r"\\", line))


def model_markdown(markdown: str, formula: Callable[[str], str] = inert_latex) -> str:
    """Return inline Markdown that a model wrote, without links, remote pictures or HTML other than that for type.

    A page can show such things as text, and the model then copies them. `formula` rewrites each formula.
    """
    return _escaped(markdown, _MODEL_MARKS, f"{CODE_SPAN}|{MATH}", formula)
