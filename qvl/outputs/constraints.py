"""Constrained decoding to a JSON schema, a regex or a list of choices. llguidance says which tokens may come next."""

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from qvl.errors import QvlError
from qvl.options.schemas import plain_schema
from qvl.options.settings import Settings
from qvl.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# The white space allowed between JSON tokens: a space, or a newline and its indent. Without a bound, a model may
# generate nothing else.
WHITESPACE = r" |\n[ \t]{0,24}"


def json_rule(schema: Mapping[str, Any]) -> str:
    """Return the right side of a rule, in llguidance's Lark syntax, that matches JSON of this schema."""
    return "%json " + json.dumps({**schema, "x-guidance": {"whitespace_pattern": WHITESPACE}}, ensure_ascii=False)


def answer_rule(settings: Settings) -> str | None:
    """Return the right side of the Lark rule for the settings' schema, regex or choices, or None if they have none."""
    if settings.json_schema is not None:
        return json_rule(plain_schema(settings.json_schema))
    if settings.regex is not None:
        from llguidance import regex_to_lark

        return f"/{regex_to_lark(settings.regex, 'd')}/"
    return settings.choices and " | ".join(json.dumps(each, ensure_ascii=False) for each in settings.choices)  # type: ignore[return-value]


def _error_text(matcher: "LLMatcher") -> str:
    """Return the matcher's error without its location in our generated grammar, which means nothing to the caller."""
    message = re.split(r"\n *\d+ \| ", re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error()))[0]
    return " ".join(message.split())[:400] or "nothing can match it"


class Constraint:
    """One answer's state in a grammar, which decides the tokens that may come next.

    `opening` is text that the grammar requires first, and that is not part of the answer.
    """

    def __init__(self, matcher: "LLMatcher", opening: str) -> None:
        self._matcher = matcher
        self.opening = opening

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self.opening)

    def masked(self, logits: np.ndarray) -> np.ndarray:
        """Return the logits with minus infinity for each token that the grammar does not allow next."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.where(np.unpackbits(bits, count=len(logits), bitorder="little").view(bool), logits, -np.inf)

    def forced_tokens(self) -> list[int]:
        """Return the tokens that the grammar forces next (llguidance's fast-forward tokens)."""
        return self._matcher.compute_ff_tokens()

    def count_possible(self, tokens: list[int]) -> int:
        """Return the length of the longest prefix of `tokens` that the grammar allows next."""
        return self._matcher.validate_tokens(tokens)

    def take(self, token: int) -> bool:
        """Advance by one token, and return whether the answer is complete, so that nothing more may follow."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        """Raise `QvlError` if the matcher has failed or reached a dead end."""
        matcher = self._matcher
        if matcher.is_error() or (matcher.is_stopped() and not matcher.is_accepting()):
            raise QvlError(f"the schema or pattern cannot be followed ({_error_text(matcher)}); simplify it")


class _Vocabulary:
    """Adapts our tokenizer to llguidance's interface, in which a leading byte 0xFF marks a token that is not text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(tokenizer.end_tokens)
        self.tokens = [
            (token not in tokenizer.end_tokens and tokenizer.piece(token)) or b"\xff<[%d]>" % token
            for token in range(len(tokenizer))
        ]
        self._byte_tokens = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """Tokenize text that a grammar forces, so that it is spelt in the tokens that the model is used to.

        If the tokenizer would normalize the text to something else, it is spelt byte by byte.
        """
        tokens = self._tokenizer.encode(text.decode(), continues=True)
        return tokens if b"".join(self.tokens[each] for each in tokens) == text else [*map(self._byte_tokens.get, text)]  # type: ignore[list-item]


class Grammars:
    """Compiles grammars into constraints for one tokenizer."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._vocabulary: LLTokenizer | None = None

    def prepare(self) -> "LLTokenizer":
        """Return llguidance's tokenizer. It takes a second to build, so that waits until it is first needed."""
        from llguidance import LLTokenizer, TokenizerWrapper

        if not self._tokenizer.end_tokens:
            raise QvlError("this model names no token that ends an answer, so it cannot follow a schema or pattern")
        if self._vocabulary is None:
            wrapped = TokenizerWrapper(_Vocabulary(self._tokenizer))
            self._vocabulary = LLTokenizer(wrapped, eos_token=sorted(self._tokenizer.end_tokens))
        return self._vocabulary

    def compile(self, rules: str, opening: str = "") -> Constraint:
        """Compile a grammar into a constraint, or raise `QvlError` if it is invalid or matches nothing.

        `rules` starts with the right side of the answer's rule, and further rules may follow. The model must write
        `opening` first, which is not part of the answer.
        """
        from llguidance import LLMatcher, LLParserLimits

        grammar = f"start: {json.dumps(opening) if opening else ''} answer\nanswer: {rules}"
        grammar = grammar.replace("\x7f", "\\u007f")  # Lark refuses an unescaped DEL character
        self._tokenizer.check_unicode(grammar)
        matcher = LLMatcher(self.prepare(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            raise QvlError(f"the schema or pattern does not compile ({_error_text(matcher)}); see docs/library.md")
        # A grammar that matches nothing fails only at its first token, so compute that token's mask on a copy.
        trial = matcher.deep_copy()
        trial.consume_tokens(self._tokenizer.encode(opening, continues=True))
        Constraint(trial, opening).masked(np.zeros(1))
        return Constraint(matcher, opening)
