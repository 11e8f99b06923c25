"""Constrained decoding to a JSON schema, a regex, choices or a grammar. llguidance says which tokens may come next."""

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from qvl.errors import QvlError
from qvl.options.schemas import Schema, plain_schema
from qvl.options.settings import Settings
from qvl.outputs.boundaries import ValueBoundaries
from qvl.outputs.gbnf import as_lark
from qvl.outputs.schema_faults import faulty_property
from qvl.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# The white space allowed between JSON tokens: a space, or a newline and its indent. Without a bound, a model may
# generate nothing else.
WHITESPACE = r" |\n[ \t]{0,24}"
MAX_ALTERNATIVES = 20_000  # that a recursive grammar may have open at one place
MAX_PARSER_ITEMS = 1_000_000  # for one token. A recursive GBNF grammar may need more than llguidance's 50,000.
MAX_REMEMBERED = 1024  # grammars that have been checked


def json_rule(schema: Mapping[str, Any]) -> str:
    """Return the right side of a rule, in llguidance's Lark syntax, that matches JSON of this schema."""
    return "%json " + json.dumps({**schema, "x-guidance": {"whitespace_pattern": WHITESPACE}}, ensure_ascii=False)


def answer_rule(settings: Settings) -> str | None:
    """Return the right side of the Lark rule for the settings' constraint, or None if they have none."""
    if settings.json_schema is not None:
        return json_rule(plain_schema(settings.json_schema))
    if settings.grammar is not None:
        return f"%lark {{\n{as_lark(settings.grammar)}\n}}"
    if settings.regex is not None:
        from llguidance import regex_to_lark

        return f"/{regex_to_lark(settings.regex, 'd')}/"
    return settings.choices and " | ".join(json.dumps(each, ensure_ascii=False) for each in settings.choices)  # type: ignore[return-value]


def _error_text(error: str) -> str:
    """Return llguidance's error without its location in our generated grammar, which means nothing to the caller."""
    message = re.split(r"\n *\d+ \| ", re.sub(r"^at \d+\(\d+\): ", "", error))[0]
    return " ".join(message.split())[:400] or "nothing can match it"


def _grammar(rules: str, opening: str = "") -> str:
    """Return the whole Lark grammar for an answer's rules. Lark refuses an unescaped DEL character."""
    return f"start: {json.dumps(opening) if opening else ''} answer\nanswer: {rules}".replace("\x7f", "\\u007f")


def _schema_fault(schema: Any) -> str:
    """Return why a schema, or any value in a schema's place, does not compile, or "" if it does."""
    from llguidance import LLMatcher

    is_error, messages = LLMatcher.validate_grammar_with_warnings(_grammar(json_rule({"allOf": [schema]})))
    return _error_text(messages[0]) if is_error else ""


class Constraint:
    """One answer's state in a grammar, which decides the tokens that may come next.

    `opening` is text that the grammar requires first, and that is not part of the answer.
    """

    def __init__(self, matcher: "LLMatcher", opening: str, boundaries: ValueBoundaries) -> None:
        self.matcher = matcher
        self.boundaries = boundaries
        self.opening = opening
        self._previous: int | None = None  # the last token that was taken

    def copy(self) -> "Constraint":
        """Return a copy, for another answer. No token may have been taken yet."""
        return Constraint(self.matcher.deep_copy(), self.opening, self.boundaries)

    def masked(self, logits: np.ndarray) -> np.ndarray:
        """Return the logits with minus infinity for each token that may not come next."""
        masked = np.where(self.allowed(len(logits)), logits, -np.inf)
        self.boundaries.adjust(logits, masked, self.boundaries.ends_in_digit(self._previous))
        return masked

    def allowed(self, vocabulary: int) -> np.ndarray:
        """Return whether the grammar allows each token next, or raise `QvlError` at a dead end."""
        bits = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=vocabulary, bitorder="little").view(bool)

    def forced_tokens(self) -> list[int]:
        """Return the tokens that the grammar forces next (llguidance's fast-forward tokens)."""
        return self.matcher.compute_ff_tokens()

    def count_possible(self, tokens: list[int]) -> int:
        """Return the length of the longest prefix of `tokens` that may come next."""
        return self.matcher.validate_tokens(tokens)

    def take(self, token: int, data: bytes) -> bytes:
        """Advance by one token, whose bytes are `data`. Return the bytes that this adds to the answer."""
        self.matcher.consume_token(token)
        self._previous = token
        self._check()
        return data

    def release(self) -> bytes:
        """Return the bytes of the answer that are still held back, when no more tokens will come."""
        return b""

    @property
    def is_complete(self) -> bool:
        """Whether nothing more may follow."""
        return self.matcher.is_stopped()

    def _check(self) -> None:
        """Raise `QvlError` if the matcher has failed or reached a dead end."""
        matcher = self.matcher
        if matcher.is_error() or (matcher.is_stopped() and not matcher.is_accepting()):
            raise QvlError(
                f"the schema or pattern cannot be followed ({_error_text(matcher.get_error())}); simplify it"
            )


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
        self._prepared: tuple[LLTokenizer, ValueBoundaries] | None = None
        self._compiling: set[int] = set()  # the hashes of rules that are known to compile

    def prepare(self) -> "tuple[LLTokenizer, ValueBoundaries]":
        """Return llguidance's tokenizer, and our groups of tokens. They take a second to build, so only when needed."""
        from llguidance import LLTokenizer, TokenizerWrapper

        if not self._tokenizer.end_tokens:
            raise QvlError("this model names no token that ends an answer, so it cannot follow a schema or pattern")
        if self._prepared is None:
            vocabulary = _Vocabulary(self._tokenizer)
            built = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=sorted(self._tokenizer.end_tokens))
            self._prepared = built, ValueBoundaries(vocabulary.tokens, self._tokenizer.end_tokens)
        return self._prepared

    def check(self, rules: str, schema: Schema | None = None) -> None:
        """Raise an error if `compile` would. An agent sends the same tools in every request, so they are remembered."""
        if hash(rules) not in self._compiling:
            self.compile(rules, schema=schema)
            self._compiling = {hash(rules), *(self._compiling if len(self._compiling) < MAX_REMEMBERED else ())}

    def compile(self, rules: str, opening: str = "", schema: Schema | None = None) -> Constraint:
        """Compile a grammar into a constraint, or raise `QvlError` if it is invalid or matches nothing.

        `rules` starts with the right side of the answer's rule, and further rules may follow. The model must write
        `opening` first, which is not part of the answer. Given the `schema` in the rules, an error names its property.
        """
        from llguidance import LLMatcher, LLParserLimits

        grammar = _grammar(rules, opening)
        self._tokenizer.check_unicode(grammar)
        vocabulary, boundaries = self.prepare()
        limits = LLParserLimits(
            max_items_in_row=MAX_ALTERNATIVES, step_max_items=MAX_PARSER_ITEMS, verbose_errors=False
        )
        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            fault = _error_text(matcher.get_error())
            name = "" if schema is None else faulty_property(plain_schema(schema), fault, _schema_fault)
            culprit = f"the schema's property {name[:200]}" if name else "the schema, pattern or grammar"
            raise QvlError(f"{culprit} does not compile ({fault}); see docs/library.md")
        # A grammar that matches nothing fails only at its first token, so compute that token's mask on a copy.
        trial = matcher.deep_copy()
        trial.consume_tokens(self._tokenizer.encode(opening, continues=True))
        Constraint(trial, opening, boundaries).allowed(1)
        return Constraint(matcher, opening, boundaries)
