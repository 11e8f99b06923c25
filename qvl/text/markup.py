"""Prompt text in which control tokens count, and the quoting that keeps a user's text from becoming one.

A template may trim and join what it is given, so the quoting must travel inside the string. A quoted control token is
its id between two U+FDD0, a code point that Unicode sets aside for such internal use.
"""

import re

from qvl.text.tokenizer import Tokenizer

_QUOTE = "\ufdd0"
_QUOTED = re.compile(f"{_QUOTE}([0-9]*){_QUOTE}")


def quote(text: str, tokenizer: Tokenizer, parse_special: bool = False) -> str:
    text = text.replace(_QUOTE, 2 * _QUOTE)
    if parse_special:
        return text
    return tokenizer.control_pattern.sub(lambda found: f"{_QUOTE}{tokenizer.added[found[0]]}{_QUOTE}", text)


def unquote(markup: str, tokenizer: Tokenizer) -> str:
    return _QUOTED.sub(lambda found: tokenizer.tokens[int(found[1])] if found[1] else _QUOTE, markup)


def encode_markup(markup: str, tokenizer: Tokenizer, continues: bool = False) -> list[int]:
    tokens: list[int] = []
    for position, piece in enumerate(tokenizer.control_pattern.split(markup)):
        if position % 2:
            tokens.append(tokenizer.added[piece])
        else:
            tokens += tokenizer.encode(unquote(piece, tokenizer), continues and not position)
    return tokens


CALL_START = "<tool_call>"
CALL_END = "</tool_call>"
