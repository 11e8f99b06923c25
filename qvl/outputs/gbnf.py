"""Turns llama.cpp's grammars into llguidance's Lark, so that they match the same texts.

GBNF has no lexer, and Lark's is greedy: after the lexeme [a-z]+, an "s" could never come. So either the whole grammar
is one lexeme, or else each character is one, which takes a few milliseconds a token. llguidance's own converter does
neither, and it misreads escapes and classes.
"""

import json
import re
from collections import deque
from typing import NamedTuple

from qvl.errors import QvlError

_TOKEN = re.compile(
    r"""\s+ | \#[^\r\n]* | ( "(?:\\.|[^"\\])*" | \[(?:\\.|[^\]\\])+\] | [\w-]+(?:\s*::=)? | \{[\d,\s]+\} | \S )""",
    re.VERBOSE,
)
_CHARACTER = r"\\x[\da-fA-F]{2}|\\u[\da-fA-F]{4}|\\U00(?:0[\da-fA-F]|10)[\da-fA-F]{4}|\\?[\s\S]"
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_REPEATS = {"*": "{0,}", "+": "{1,}", "?": "{0,1}"}
_END = "the end"


class _Expression(NamedTuple):
    """A part of a rule, in Lark.

    `in_loop` takes its place under * or +, where "a"+ is as good as "a". The parser would otherwise keep every way to
    split a run of letters, and take longer with each.
    """

    alone: str
    in_loop: str


def _fault(cause: str) -> QvlError:
    return QvlError(f"the grammar does not compile ({cause:.200}); give GBNF with a rule named root")


def _character(written: str) -> str:
    if len(written) > 2:
        return chr(int(written[2:], 16))
    if len(written) == 2 and written[1].isalnum() and written[1] not in _ESCAPES:
        raise _fault(f"it has the unknown escape {written}")
    return _ESCAPES.get(written[1:], written[-1])


def _class(token: str) -> str:
    """Return a class as a regex. Each member is a number, since such pairs as && and -- are operators there."""
    negation = "^" * token.startswith("[^")
    ranges = re.findall(f"({_CHARACTER})(?:-({_CHARACTER}))?", token[1 + len(negation) : -1])
    members = ("-".join(rf"\x{{{ord(_character(end)):x}}}" for end in ends if end) for ends in ranges)
    return f"/[{negation}{''.join(members)}]/"


def _repeated(part: _Expression, token: str) -> _Expression:
    if not (counts := re.fullmatch(r"\{\s*(\d{1,9})\s*(?:(,)\s*(\d{0,9})\s*)?\}", _REPEATS.get(token, token))):
        raise _fault(f"{token} is no count")
    least, most = int(counts[1]), counts[3] if counts[2] else counts[1]
    if most and int(most) < least:
        raise _fault(f"{token} has the larger count first")
    # A group gets no second pair of brackets, since llguidance limits their depth.
    alone, in_loop = (each if each.endswith(")") else f"({each})" for each in part)
    if not most and least < 2:
        return _Expression(in_loop + "*+"[least], in_loop if least else f"{in_loop}?")
    whole = '""' if most and not int(most) else f"{alone}{{{least},{most}}}"
    return _Expression(whole, whole)


class _Parser:
    """Gives each rule a number after `prefix`. In Lark a name in upper case is a lexeme."""

    def __init__(self, grammar: str, prefix: str) -> None:
        self._tokens = deque([*filter(None, _TOKEN.findall(grammar)), _END])
        names = (each[:-3].rstrip() for each in self._tokens if each.endswith("::="))
        self._names = {name: f"{prefix}{number}" for number, name in enumerate(names)}

    def lark(self) -> str:
        rules: dict[str, str] = {}
        while (head := self._tokens.popleft()) != _END:
            if not head.endswith("::="):
                raise _fault(f"it has {head} where a rule should begin")
            rules |= zip(self._rule(head[:-3].rstrip()), self._alternatives(), strict=True)
        return "\n".join([f"start: {self._rule('root').alone}", *(f"{name}: {body}" for name, body in rules.items())])

    def _rule(self, name: str) -> _Expression:
        if name not in self._names:
            raise _fault(f"it has no rule {name}")
        return _Expression(self._names[name], f"{self._names[name]}_1")

    def _alternatives(self) -> _Expression:
        choices = [self._sequence()]
        while self._tokens[0] == "|":
            self._tokens.popleft()
            choices.append(self._sequence())
        return _Expression(*map(" | ".join, zip(*choices, strict=True)))

    def _sequence(self) -> _Expression:
        parts: list[_Expression] = []
        while self._tokens[0] not in ("|", ")", _END) and not self._tokens[0].endswith("::="):
            token = self._tokens.popleft()
            parts.append(_repeated(parts.pop(), token) if parts and token[0] in "*+?{" else self._atom(token))
        whole = " ".join(each.alone for each in parts) or '""'
        return parts[0] if len(parts) == 1 else _Expression(whole, whole)

    def _atom(self, token: str) -> _Expression:
        if token == "(":
            inner = self._alternatives()
            if self._tokens.popleft() != ")":
                raise _fault("a bracket is not closed")
            return _Expression(f"({inner.alone})", f"({inner.in_loop})")
        if token[0].isalnum() or token[0] in "_-":
            return self._rule(token)
        if token == ".":
            text = r"/[\s\S]/"
        elif token[0] == "[" and token[1:]:
            text = _class(token)
        elif token[0] == '"' and token[1:]:
            characters = map(_character, re.findall(_CHARACTER, token[1:-1]))
            text = " ".join(json.dumps(each, ensure_ascii=False) for each in characters) or '""'
            text = text.replace("\x7f", r"\u007f")  # JSON allows a bare DEL, and Lark does not
        else:
            raise _fault(f"it has a stray {token}")
        return _Expression(text, text)


def as_lark(grammar: str) -> str:
    """Return a grammar in GBNF or in Lark as Lark."""
    from llguidance import LLMatcher
    from llguidance.gbnf_to_lark import is_lark_syntax

    if is_lark_syntax(grammar) and not re.search(r"(?m)^\s*root\s*::=", grammar):
        return grammar
    try:
        as_one_lexeme = _Parser(grammar, "R").lark()
        is_recursive = LLMatcher.validate_grammar(as_one_lexeme)
        return _Parser(grammar, "r").lark() if is_recursive else as_one_lexeme
    except RecursionError:
        raise _fault("its brackets are nested too deeply") from None
