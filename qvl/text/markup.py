"""Markup is prompt text in which control tokens are parsed. Quoting keeps a user's text from injecting them.

A chat template may trim and join its inputs, so the quoting must travel inside the string. A quoted control token is
its id between two U+FDD0, a code point that Unicode reserves for such internal use.
"""

import re

from qvl.text.tokenizer import Tokenizer

_QUOTE = "\ufdd0"
_QUOTED = re.compile(f"{_QUOTE}([0-9]*){_QUOTE}")


def quote(text: str, tokenizer: Tokenizer, parse_special: bool = False, keep_tags: bool = False) -> str:
    """Escape the control tokens in `text`, and tags such as `</think>`, so that they encode as plain text.

    With `parse_special` they all stay active. `keep_tags` is for the model's own words, in which the tags do.
    """
    text = text.replace(_QUOTE, 2 * _QUOTE)
    if parse_special:
        return text
    pattern = tokenizer.control_pattern if keep_tags else tokenizer.reserved_pattern
    return pattern.sub(lambda match: f"{_QUOTE}{tokenizer.added[match[0]]}{_QUOTE}", text)


def unquote(markup: str, tokenizer: Tokenizer) -> str:
    """Undo `quote`, restoring the text of each quoted control token."""
    return _QUOTED.sub(lambda match: tokenizer.tokens[int(match[1])] if match[1] else _QUOTE, markup)


def encode_markup(markup: str, tokenizer: Tokenizer, continues: bool = False) -> list[int]:
    """Tokenize markup: control tokens and tags become their ids, and quoted ones are encoded as plain text.

    `continues` means that other text comes before it, as in `Tokenizer.encode`.
    """
    tokens: list[int] = []
    for position, segment in enumerate(tokenizer.reserved_pattern.split(markup)):
        if position % 2:  # `split` puts the control tokens at the odd positions
            tokens.append(tokenizer.added[segment])
        else:
            tokens += tokenizer.encode(unquote(segment, tokenizer), continues and not position, tags=False)
    return tokens


# The tags around a tool call in a model's output.
CALL_START = "<tool_call>"
CALL_END = "</tool_call>"
