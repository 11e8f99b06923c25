"""Holding an answer to a JSON schema, a pattern or a list of choices. llguidance says which tokens may come next."""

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

# Between two of JSON's tokens: a space, or a new line and its indent. Unbounded, a model may write nothing else.
WHITESPACE = r" |\n[ \t]{0,24}"


def json_rule(schema: Mapping[str, Any]) -> str:
    """The right side of a rule in llguidance's Lark."""
    return "%json " + json.dumps({**schema, "x-guidance": {"whitespace_pattern": WHITESPACE}}, ensure_ascii=False)


def answer_rule(settings: Settings) -> str | None:
    if settings.json_schema is not None:
        return json_rule(plain_schema(settings.json_schema))
    if settings.regex is not None:
        from llguidance import regex_to_lark

        return f"/{regex_to_lark(settings.regex, 'd')}/"
    return settings.choices and " | ".join(json.dumps(each, ensure_ascii=False) for each in settings.choices)  # type: ignore[return-value]


def _fault(matcher: "LLMatcher") -> str:
    """Without the place in our own grammar, which would mean nothing to the caller."""
    message = re.split(r"\n *\d+ \| ", re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error()))[0]
    return " ".join(message.split())[:400] or "nothing can match it"


class Constraint:
    """One answer's place in a grammar."""

    def __init__(self, matcher: "LLMatcher", opening: str) -> None:
        self._matcher = matcher
        self.opening = opening

    def copy(self) -> "Constraint":
        return Constraint(self._matcher.deep_copy(), self.opening)

    def masked(self, logits: np.ndarray) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.where(np.unpackbits(bits, count=len(logits), bitorder="little").view(bool), logits, -np.inf)

    def forced_tokens(self) -> list[int]:
        return self._matcher.compute_ff_tokens()

    def count_possible(self, tokens: list[int]) -> int:
        """How many of these may come next."""
        return self._matcher.validate_tokens(tokens)

    def take(self, token: int) -> bool:
        """Whether the answer is complete, and nothing more may follow."""
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        matcher = self._matcher
        if matcher.is_error() or (matcher.is_stopped() and not matcher.is_accepting()):
            raise QvlError(f"the schema or pattern cannot be followed ({_fault(matcher)}); simplify it")


class _Vocabulary:
    """Our tokenizer, in the form that llguidance asks for. The byte 0xFF marks a token that is no text."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = min(tokenizer.end_tokens)
        self.tokens = [
            (token not in tokenizer.end_tokens and tokenizer.piece(token)) or b"\xff<[%d]>" % token
            for token in range(len(tokenizer))
        ]
        self._bytes = {piece[0]: token for token, piece in enumerate(self.tokens) if len(piece) == 1}

    def __call__(self, text: bytes) -> list[int]:
        """For text that a grammar forces, so that it is spelt as the model is used to. Byte by byte, if the
        tokenizer would normalize it to something else."""
        tokens = self._tokenizer.encode(text.decode(), continues=True)
        return tokens if b"".join(self.tokens[each] for each in tokens) == text else [*map(self._bytes.get, text)]  # type: ignore[list-item]


class Grammars:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._vocabulary: LLTokenizer | None = None

    def prepare(self) -> "LLTokenizer":
        """It takes a second, so it waits for the first constraint."""
        from llguidance import LLTokenizer, TokenizerWrapper

        if not self._tokenizer.end_tokens:
            raise QvlError("this model names no token that ends an answer, so it cannot follow a schema or pattern")
        if self._vocabulary is None:
            wrapped = TokenizerWrapper(_Vocabulary(self._tokenizer))
            self._vocabulary = LLTokenizer(wrapped, eos_token=sorted(self._tokenizer.end_tokens))
        return self._vocabulary

    def compile(self, rules: str, opening: str = "") -> Constraint:
        """`rules` starts with the right side of the answer's rule. `opening` comes first, and is no part of it."""
        from llguidance import LLMatcher, LLParserLimits

        grammar = f"start: {json.dumps(opening) if opening else ''} answer\nanswer: {rules}"
        self._tokenizer.check_unicode(grammar := grammar.replace("\x7f", "\\u007f"))  # Lark refuses it as it is
        matcher = LLMatcher(self.prepare(), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            raise QvlError(f"the schema or pattern does not compile ({_fault(matcher)}); see docs/library.md")
        constraint = Constraint(matcher, opening)
        trial = constraint.copy()  # one that nothing matches fails only at its first token
        trial._matcher.consume_tokens(self._tokenizer.encode(opening, continues=True))
        trial.masked(np.zeros(1))
        return constraint
