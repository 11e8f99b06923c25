"""Turns llama.cpp's grammars into llguidance's Lark, so that they match the same texts.

GBNF has no lexer, and Lark's is greedy: after the lexeme [a-z]+, an "s" could never come. So either the whole grammar
is one lexeme, or else each character is one, which takes a few milliseconds a token.
"""

import re

from qvl.errors import QvlError

_STRING = r'"(?:\\.|[^"\\])*"'
_GBNF_TOKEN = rf"{_STRING}|\[(?:\\.|[^\]\\])*\]|#.*|[\w-]+|[.(]"
_LARK_TOKEN = rf"{_STRING}|//.*|/(?:\\.|[^/\\])+/|\w+"
_CHARACTER = r"\\(x\w{2}|u\w{4}|U\w{8})|\\?."  # of a string


def _in_llguidances_terms(token: re.Match[str]) -> str:
    """Respell what llguidance reads otherwise than llama.cpp: a dot, a rule named start, a group and code points."""

    def character(escape: re.Match[str]) -> str:
        code = int(escape[1][1:], 16) if escape[1] else 0
        return chr(code) if code > 0x7F else escape[0]

    if token[0].startswith('"'):
        return re.sub(_CHARACTER, character, token[0])
    # It would drop the brackets of a group of one, and write (a+)? as a+?.
    return {".": r"([^\n] | [\n])", "start": "qvl-start", "(": '("" '}.get(token[0], token[0])


def _by_characters(token: re.Match[str]) -> str:
    """Split a string into its characters, and make a lexeme a rule, whose name is in lower case."""
    if token[0].startswith('"') and (text := token[0][1:-1]):
        return "(" + re.sub(_CHARACTER, r' "\g<0>"', text) + ")"
    return token[0] if token[0].startswith("/") else token[0].lower()


def as_lark(grammar: str) -> str:
    """Return a grammar in GBNF or in Lark as Lark."""
    from llguidance import LLMatcher
    from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

    if is_lark_syntax(grammar) and not re.search(r"(?m)^\s*root\s*::=", grammar):
        return grammar
    try:
        lark = gbnf_to_lark(re.sub(_GBNF_TOKEN, _in_llguidances_terms, grammar))
    except Exception as error:  # it raises plain ones too
        raise QvlError(f"the grammar does not compile ({error!s:.200}); give GBNF with a rule named root") from None
    as_one_lexeme = re.sub(r"(?m)^start:", "start: QVL_ROOT\nQVL_ROOT:", lark)
    is_recursive = LLMatcher.validate_grammar(as_one_lexeme)
    return re.sub(_LARK_TOKEN, _by_characters, lark) if is_recursive else as_one_lexeme
