"""Amounts in Markdown, whose signs would pass for a list's bullet or a quotation's mark."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, blockquote

# What follows a minus, a plus or a "greater than" that is a sign.
AMOUNT = re.compile(
    r"""[=\d] | [ \t*(]* (?: [-+\u2212](?![ ]) )?  # a sign of its own, and no bullet
    (?: [A-Z]{0,2}[$\xa3\xa5\u20a0-\u20bf] | [A-Z]{3} | Rs\.? )? [ ]? -?  # a currency
    [.,]? [\d\xbc-\xbe] (?! \d*[.)][ ]+\S )  # a number, and not that of a list's item
    """,
    re.VERBOSE,
)
# A quoted sentence that only begins with a number: its line ends in a word, and the next goes on in lower case.
_WRAPPED = re.compile(r".*[^\W\d_],? *\n *> ?[a-z]")


def _quotation(state: StateBlock, first: int, limit: int, silent: bool) -> bool:
    start = state.bMarks[first] + state.tShift[first]
    is_sign = AMOUNT.match(state.src, start + 1, state.eMarks[first]) and not _WRAPPED.match(state.src, start)
    return not is_sign and blockquote(state, first, limit, silent)


def comparisons_as_text(parser: MarkdownIt) -> None:
    """A markdown-it plugin, under which a line such as "> 100" or ">= x" keeps its sign and is no quotation."""
    parser.block.ruler.at("blockquote", _quotation, {"alt": ["paragraph", "reference", "blockquote", "list"]})
