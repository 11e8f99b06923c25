"""Renders an answer's Markdown as HTML that runs no script, fetches nothing, and hides no part of the answer."""

import re
from collections.abc import Iterator
from itertools import pairwise

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, heading
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from qvl.text.amounts import AMOUNT, comparisons_as_text

# Text whose stars, underscores and backslashes are its own, and no markup.
_LITERAL = re.compile(
    r"""\$\$.{1,2000}?\$\$ | \\\[.{1,2000}?\\\] | \\\(.{1,2000}?\\\)  # LaTeX
    | \$[^\s\d$](?:[^$\n]{0,500}[^\s$])?\$ | \$\d[^$\n]{0,500}[^\s$*]\$(?!\d)  # the same, unlike two prices
    | \\[*$] | _+  # models write emphasis with stars, and names with underscores
    | \*{4,} | (?<=[A-Za-z\d)\]^])\*+(?=[A-Za-z\d(\[]) | (?<=\^)\*  # a masked number, a product or a power
    """,
    re.VERBOSE | re.DOTALL,
)
_NUMBER_SIGN = re.compile(r"#(?: +\d[\d./-]*)? *")  # a line such as "# 4817" is no heading
_BULLETS = {"-": "minus", "+": "plus"}  # these are drawn as they are written, in case they are signs
_LIST_NUMBER = re.compile(r"0|[1-9]\d{0,2}")  # a browser drops leading zeros, and cuts a longer one off on a phone
_FORMULA_ENDS = {"$$": "$$", r"\[": r"\]"}
_MAX_FORMULA_LINES = 100
_CELL_BORDER = re.compile(r"(?<!\\)\|")
_BREAK_TAG = re.compile(r"<br ?/?>", re.IGNORECASE)


def _literal(state: StateInline, silent: bool) -> bool:
    if not (found := _LITERAL.match(state.src, state.pos, state.posMax)):
        return False
    state.pending += "" if silent else found[0]
    state.pos = found.end()
    return True


def _formula(state: StateBlock, first: int, limit: int, silent: bool) -> bool:
    """Take a formula on lines of its own as a code block, since a line such as "- b" would become a list."""

    def line(number: int) -> str:
        return state.src[state.bMarks[number] : state.eMarks[number]].strip()

    if not (end := _FORMULA_ENDS.get(line(first))):
        return False
    following = range(first + 1, min(limit, first + _MAX_FORMULA_LINES))
    last = next((number for number in following if line(number) == end), None)
    if last and not silent:
        state.push("code_block", "code", 0).content = state.getLines(first, last + 1, state.blkIndent, True)
        state.line = last + 1
    return bool(last)


def _heading(state: StateBlock, first: int, limit: int, silent: bool) -> bool:
    start = state.bMarks[first] + state.tShift[first]
    return not _NUMBER_SIGN.fullmatch(state.src, start, state.eMarks[first]) and heading(state, first, limit, silent)


def _with_markers_as_text(tokens: list[Token]) -> Iterator[Token]:
    """Write out the marker of an item that is empty, whose bullet is a sign, or whose number a browser would change."""
    marker = None
    for at, token in enumerate(tokens):
        if token.type == "list_item_open":
            text = tokens[at + 2].content if tokens[at + 1].type == "paragraph_open" else ""
            is_sign = token.markup in "+-" and AMOUNT.match(text)
            is_empty = tokens[at + 1].type == "list_item_close"
            if is_empty or is_sign or (token.info and not _LIST_NUMBER.fullmatch(token.info)):
                token.attrs["class"] = "written"
                marker = Token("text", "", 0, content=f"{token.info}{token.markup} ")
        yield token
        # In an item that begins with a paragraph, it goes inside that.
        if marker and (token.type == "paragraph_open" or tokens[at + 1].type != "paragraph_open"):
            yield marker
            marker = None


class _TooManyTokens(Exception):
    """Markdown fills a table's short rows with cells, so a few characters can make thousands of tokens."""


class _BoundedTokens(list[Token]):
    """The tokens of a text's blocks. A full row of empty cells has three for every two characters."""

    def __init__(self, text: str) -> None:
        self._most = 2 * len(text) + 1000

    def append(self, token: Token) -> None:
        if len(self) == self._most:
            raise _TooManyTokens
        super().append(token)


def _bound_tokens(state: StateCore) -> None:
    state.tokens = _BoundedTokens(state.src)


class _Renderer(MarkdownIt):
    """CommonMark with tables. Without the rule `image`, a picture is only a link.

    The other rules that are off would hide backslashes, a line such as "[1]: page 4" or "=", and the text "&lt;".
    """

    def __init__(self) -> None:
        super().__init__("js-default", {"html": False, "breaks": True})
        self.disable(["image", "escape", "reference", "lheading", "entity"])
        self.core.ruler.before("block", "bound", _bound_tokens)
        self.inline.ruler.before("backticks", "literal", _literal)
        self.use(comparisons_as_text)
        self.block.ruler.at("heading", _heading, {"alt": ["paragraph", "reference", "blockquote"]})
        self.block.ruler.before("fence", "formula", _formula, {"alt": ["paragraph"]})

    def validateLink(self, url: str) -> bool:
        return url.lower().startswith(("http://", "https://", "mailto:"))


_RENDERER = _Renderer()


def _drops_cells(table: list[Token], rows: list[str]) -> bool:
    """Return whether a row has more cells than the header, since Markdown leaves those out."""
    columns = sum(token.type == "th_open" for token in table)
    return any("".join(_CELL_BORDER.split(row.lstrip("> \t").removeprefix("|"))[columns:]).strip() for row in rows[2:])


def _with_ragged_tables_as_code(tokens: list[Token], lines: list[str]) -> Iterator[Token]:
    rest = iter(tokens)
    for token in rest:
        if token.type != "table_open" or not token.map:
            yield token
            continue
        table = [token]
        while table[-1].type != "table_close":
            table.append(next(rest))
        rows = lines[slice(*token.map)]
        yield from [Token("code_block", "code", 0, content="\n".join(rows))] if _drops_cells(table, rows) else table


def _with_line_breaks(cell: list[Token]) -> Iterator[Token]:
    """Take `<br>` in a table's cell for a line break, since Markdown has no other way to write one there."""
    for token in cell:
        if token.type != "text":
            yield token
            continue
        for number, line in enumerate(_BREAK_TAG.split(token.content)):
            if number:
                yield Token("hardbreak", "br", 0)
            yield token.copy(content=line)


def html_of(text: str) -> str:
    try:
        tokens = [*_with_ragged_tables_as_code(_RENDERER.parse(text), re.split(r"\r\n?|\n", text))]
    except _TooManyTokens:
        tokens = [Token("code_block", "code", 0, content=text)]
    for opening, cell in pairwise(tokens):
        if opening.type in ("th_open", "td_open"):
            cell.children = [*_with_line_breaks(cell.children or [])]
    for token in (each for block in tokens for each in (block, *(block.children or ()))):
        if token.type == "link_open":
            token.attrs |= {"target": "_blank", "rel": "noopener noreferrer"}
        elif token.type == "bullet_list_open" and token.markup in _BULLETS:
            token.attrs["class"] = _BULLETS[token.markup]
        elif token.type == "list_item_open" and token.info:  # or a browser would number the items anew
            token.attrs["value"] = token.info
        elif token.type == "fence" and not re.fullmatch(r"\s*([A-Za-z][\w+#-]*)?\s*", token.info):  # no language's name
            token.content = f"{token.info}\n{token.content}"
        elif style := token.attrs.pop("style", None):  # the page's security policy allows no inline style
            token.attrs["class"] = str(style).removeprefix("text-align:")
    return str(_RENDERER.renderer.render([*_with_markers_as_text(tokens)], _RENDERER.options, {}))
