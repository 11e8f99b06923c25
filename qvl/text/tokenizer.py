"""The tokenizer, built from a GGUF's metadata. It matches added tokens itself, and gives the rest to BPE or SPM."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum

import numpy as np

from qvl.errors import QvlError
from qvl.files.gguf import GgufFile
from qvl.text.bpe import BytePairs, pre_tokenizer
from qvl.text.spm import SentencePieces


class TokenType(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


ADDED_TYPES = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)  # matched before any merging
# A GGUF's metadata may not name every end-of-generation token, so these are also recognised by their text.
_END_TEXTS = (
    *("<|im_end|>", "<|endoftext|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
    *("<end_of_utterance>", "<|eot_id|>", "<|end_of_text|>"),
)
# Added tokens that are not control tokens, since they are part of an answer's text, but that give a chat its structure.
TAGS = frozenset(f"<{end}{name}>" for name in ("think", "tool_call", "tool_response") for end in ("", "/"))

# The end of a word, which no token spans, so text can be cut there. U+3002 and U+FF0C are the CJK full stop and comma.
_WORD_END = re.compile(r"[^\W_](?=[ \n\u3002\uff0c])")
MAX_ADDED_CHARACTERS = 1 << 18  # limits the added tokens' total length, since they are compiled into regexes
NO_TOKEN = chr(sys.maxunicode)  # a vocabulary's ids lie below it


def as_characters(tokens: Iterable[int]) -> str:
    """Return one character for each token, so that `str.find` can search them. A negative one is `NO_TOKEN`."""
    return "".join([chr(each) if each >= 0 else NO_TOKEN for each in tokens])


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern that matches any of `texts`, longest first. It is one group, so `split` keeps the matches."""
    return re.compile(
        "(" + ("|".join(map(re.escape, sorted(filter(None, texts), key=len, reverse=True))) or "(?!)") + ")"
    )


def tokenizer_kind(file: GgufFile) -> str:
    """Return "gpt2" (BPE) or "llama" (SPM). Raise `QvlError` for an unsupported tokenizer or pre-tokenizer."""
    kind = file.text("tokenizer.ggml.model")
    if kind not in ("gpt2", "llama"):
        raise file.error(f"its tokenizer is {kind!r}, and qvl reads 'gpt2' (BPE) and 'llama' (SPM); use another model")
    if kind == "gpt2":
        pre_tokenizer(file)
    return kind


class Tokenizer:
    """Converts between text and token ids, and knows the vocabulary's special tokens."""

    def __init__(self, file: GgufFile) -> None:
        self.tokens = file.texts("tokenizer.ggml.tokens")
        self._types = file.array("tokenizer.ggml.token_type")
        if self._types.dtype.kind not in "iu" or not np.isin(self._types, range(len(TokenType) + 1)).all():
            raise file.damaged("its token types are unknown ones")
        if len(self._types) != len(self.tokens):
            raise file.damaged("its vocabulary and its token types differ in length")
        if len(self.tokens) > ord(NO_TOKEN):
            raise file.unsupported(f"its vocabulary has more than {ord(NO_TOKEN):,} tokens")
        kind = tokenizer_kind(file)
        self._model = BytePairs(file, self.tokens) if kind == "gpt2" else SentencePieces(file, self.tokens, self._types)

        self._pieces: dict[int, bytes] = {}  # of the plain tokens so far

        def of_type(*types: TokenType) -> dict[str, int]:
            return {self.tokens[token]: token for token in np.flatnonzero(np.isin(self._types, types)).tolist()}

        controls = of_type(TokenType.CONTROL, TokenType.UNKNOWN)
        user_defined = of_type(TokenType.USER_DEFINED)
        self.added = user_defined | controls  # the id of each added token, by its text
        if sum(map(len, self.added)) > MAX_ADDED_CHARACTERS:
            raise file.unsupported(
                f"its {len(self.added):,} special tokens have more than {MAX_ADDED_CHARACTERS:,} characters in all"
            )
        self.control_pattern = _any_of(controls)
        self.reserved_pattern = _any_of([*controls, *TAGS.intersection(user_defined)])
        self._user_defined_pattern = _any_of(user_defined)
        self._without_tags_pattern = _any_of(user_defined.keys() - TAGS)

        def special_id(role: str) -> int | None:
            token = file.metadata.get(f"tokenizer.ggml.{role}_token_id")
            return token if isinstance(token, int) and 0 <= token < len(self.tokens) else None

        self.bos = special_id("bos")
        self.eos = special_id("eos")
        adds_bos = file.integer("tokenizer.ggml.add_bos_token", kind == "llama", minimum=0)
        self.bos_tokens = [self.bos] if adds_bos and self.bos is not None else []  # the tokens that start every text
        adds_eos = file.integer("tokenizer.ggml.add_eos_token", 0, minimum=0)
        self.eos_tokens = [self.eos] if adds_eos and self.eos is not None else []  # these end a text that is embedded
        ends = {self.eos, special_id("eot"), special_id("eom"), *(self.added.get(text) for text in _END_TEXTS)}
        if "tokenizer.ggml.eos_token_ids" in file.metadata:  # Ollama's list
            ends.update(file.array("tokenizer.ggml.eos_token_ids").astype(np.int64).tolist())
        self.end_tokens = frozenset(token for token in ends if token is not None and 0 <= token < len(self.tokens))

    def __len__(self) -> int:
        return len(self.tokens)

    def prepare(self) -> None:
        """Do now what the first long text would wait for."""
        if isinstance(self._model, BytePairs):
            self._model.prepare()

    @staticmethod
    def check_unicode(text: str) -> None:
        """Raise `QvlError` if the text has a lone surrogate, which UTF-8 cannot encode."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            around = ascii(text[max(0, error.start - 10) : error.start + 10])
            raise QvlError(f"the text is not valid Unicode near {around}; give it as UTF-8") from None

    def encode(self, text: str, continues: bool = False, tags: bool = True) -> list[int]:
        """Tokenize plain text, without adding BOS. Text that looks like a control token stays text.

        `continues` means that other text comes before it, so SentencePiece's leading space is not added. Without
        `tags`, the `TAGS` stay text too.
        """
        self.check_unicode(text)
        tokens: list[int] = []
        pattern = self._user_defined_pattern if tags else self._without_tags_pattern
        for position, segment in enumerate(pattern.split(text)):
            if segment:
                prefix = "" if continues and not position else self._model.prefix
                tokens += [self.added[segment]] if position % 2 else self._model.encode(prefix + segment)
        return tokens

    def encode_pieces(
        self, pieces: Iterable[str], encode: Callable[[str, bool], list[int]] | None = None
    ) -> Iterator[list[int]]:
        """Tokenize a text that arrives in chunks, yielding the same tokens as if it had come whole.

        `encode` stands in for the method of that name.
        """
        encode = encode or self.encode
        pending = ""
        continues = False
        for piece in pieces:
            if cut := max((match.end() for match in _WORD_END.finditer(piece)), default=0):
                yield encode(pending + piece[:cut], continues)
                pending = ""
                continues = True
            pending += piece[cut:]
        yield encode(pending, continues)

    def decode(self, tokens: Iterable[int]) -> str:
        """Return the text of the tokens, as the inverse of `encode`. Control tokens are spelt out."""
        text = b"".join(self.piece(token, show_special=True) for token in tokens).decode(errors="replace")
        return text.removeprefix(self._model.prefix)

    def piece(self, token: int, show_special: bool = False) -> bytes:
        """Return a token's bytes, which may be part of a character. Control tokens are empty unless `show_special`."""
        if (known := self._pieces.get(token)) is not None:
            return known
        match int(self._types[token]):  # NumPy compares its own integers with an enum very slowly
            case TokenType.UNUSED:
                return b""
            case TokenType.CONTROL | TokenType.UNKNOWN:
                return self.tokens[token].encode() if show_special else b""
            case TokenType.USER_DEFINED:
                return self.tokens[token].encode()
        return self._pieces.setdefault(token, self._model.bytes_of(self.tokens[token]))
