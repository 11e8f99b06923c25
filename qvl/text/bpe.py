"""Byte-level BPE (byte pair encoding), built on the `tokenizers` library."""

import json
import unicodedata
from typing import Any

import numpy as np
import tokenizers

from qvl.errors import QvlError
from qvl.files.gguf import GgufFile

_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Qwen3.5's split pattern is Qwen2's, except that combining marks count as letters.
_QWEN35 = _QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")


def _byte_level(split_as_gpt2: bool) -> dict[str, Any]:
    """Describe the pre-tokenizer step that maps bytes to characters, optionally splitting by GPT-2's pattern first."""
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": split_as_gpt2}


def _split(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


# Keyed by `tokenizer.ggml.pre`. That name is all that a GGUF stores about how text is split before merging.
PRE_TOKENIZERS = {
    "qwen2": [_split(_QWEN2), _byte_level(False)],
    "qwen35": [_split(_QWEN35), _byte_level(False)],
    "llama-bpe": [_split(_QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), _byte_level(False)],
    "smollm": [{"type": "Digits", "individual_digits": True}, _byte_level(True)],
    "gpt-2": [_byte_level(True)],
}
_ALIASES = {"deepseek-r1-qwen": "qwen2", "granite-docling": "gpt-2", "llama3": "llama-bpe", "llama-v3": "llama-bpe"}

# Tokens spell bytes as printable characters: Latin-1's visible ones as themselves, the others from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
BYTE_OF = {chr(byte): bytes([byte]) for byte in _VISIBLE} | {
    chr(256 + n): bytes([byte]) for n, byte in enumerate(_HIDDEN)
}


_CHARACTER_OF = {byte[0]: character for character, byte in BYTE_OF.items()}
# Texts of up to `SHORT_BYTES` are encoded without the whole vocabulary, until they add up to `PARTIAL_BYTES`. Each
# counts `CALL_BYTES` more.
SHORT_BYTES = 400
PARTIAL_BYTES = 2000
CALL_BYTES = 100


def _is_surely_composed(text: str) -> bool:
    """Return whether NFC leaves a text as it is, in the library's version of Unicode as in Python's."""
    return unicodedata.is_normalized("NFC", text) and "Cn" not in map(unicodedata.category, text)


def default_pre_tokenizer(architecture: str) -> str:
    """Return the pre-tokenizer to assume for a GGUF that names none."""
    if architecture.startswith("qwen35"):
        return "qwen35"
    return "qwen2" if architecture.startswith("qwen") else "gpt-2"


def pre_tokenizer(file: GgufFile) -> str:
    """Return the file's pre-tokenizer as a key of `PRE_TOKENIZERS`. Raise `QvlError` for an unknown one."""
    pre = file.text("tokenizer.ggml.pre", default_pre_tokenizer(file.architecture))
    pre = _ALIASES.get(pre, pre)
    if pre not in PRE_TOKENIZERS:
        raise file.error(f"its pre-tokenizer is {pre!r}, and qvl knows {', '.join(PRE_TOKENIZERS)}; use another model")
    return pre


class BytePairs:
    """A byte-level BPE tokenizer built from a GGUF's vocabulary and merges. `Tokenizer` handles the added tokens."""

    prefix = ""  # BPE puts nothing before a text, whereas SentencePiece may add a space

    def __init__(self, file: GgufFile, tokens: list[str]) -> None:
        pre = pre_tokenizer(file)
        # Qwen's tokenizers normalize to NFC by default, as they do in transformers.
        uses_nfc = file.integer("tokenizer.ggml.normalizer.nfc", pre.startswith("qwen"), minimum=0)
        self._normalizes = bool(uses_nfc)
        self._pre = pre
        self._path = file.path
        self._merges = file.texts("tokenizer.ggml.merges") if "tokenizer.ggml.merges" in file.metadata else []
        ids = dict(zip(tokens, range(len(tokens)), strict=True))
        try:
            merged = np.array([ids[merge.replace(" ", "")] for merge in self._merges], np.int64)
        except KeyError as error:
            raise file.unsupported(f"its vocabulary lacks {str(error)[:80]}, which one of its merges makes") from None
        # Each token's id, and the id that each merge makes, until the whole encoder is built.
        self._index: tuple[dict[str, int], np.ndarray] | None = ids, merged
        self._allowance = PARTIAL_BYTES
        self._whole: Any = None

    def _encoder(self, ids: dict[str, int], merges: list[str]) -> Any:
        description: dict[str, Any] = {
            "version": "1.0",
            "added_tokens": [],
            "normalizer": {"type": "NFC"} if self._normalizes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": PRE_TOKENIZERS[self._pre]},
            "model": {"type": "BPE", "vocab": ids, "merges": merges, "ignore_merges": self._pre == "llama-bpe"},
        }
        try:
            built = tokenizers.Tokenizer.from_str(json.dumps(description, ensure_ascii=False))
            return built.compile() if hasattr(built, "compile") else built  # a step of its own from version 1.0 on
        except BaseException as error:  # the library raises nothing narrower, and its Rust panics are not Exceptions
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            fault = f"the tokenizers library does not take its vocabulary ({error})"
            raise QvlError(f"{self._path}: {fault}; use another conversion or another model") from None

    def prepare(self) -> None:
        """Build the encoder of the whole vocabulary, which takes half a second for Qwen's."""
        if index := self._index:
            self._whole = self._encoder(index[0], self._merges)
            self._index = None

    def _encode_short(self, text: str, ids: dict[str, int], merged: np.ndarray) -> list[int] | None:
        """Encode a text with only the tokens that occur in it, and the merges that make those.

        No other can apply, unless the vocabulary lacks one of its bytes, whose neighbours then meet. That gives None.
        """
        spelt = "".join(map(_CHARACTER_OF.__getitem__, text.encode()))
        if not ids.keys() >= {*spelt}:
            return None
        parts = {spelt[start:end] for end in range(len(spelt) + 1) for start in range(end)}
        own = sorted(ids.keys() & parts.union(BYTE_OF))
        own_ids = [ids[each] for each in own]
        merges = [self._merges[each] for each in np.flatnonzero(np.isin(merged, own_ids, kind="table"))]
        encoder = self._encoder(dict(zip(own, range(len(own)), strict=True)), merges)
        return [own_ids[each] for each in encoder.encode(text, add_special_tokens=False).ids]

    def encode(self, text: str) -> list[int]:
        """Return a text's tokens. A program that only asks a short question never waits for `prepare`."""
        if index := self._index:
            self._allowance -= CALL_BYTES + len(text.encode())
            is_short = self._allowance >= 0 and len(text.encode()) <= SHORT_BYTES and _is_surely_composed(text)
            if is_short and (tokens := self._encode_short(text, *index)):
                return tokens
            self.prepare()
        return list(self._whole.encode(text, add_special_tokens=False).ids)

    def bytes_of(self, token: str) -> bytes:
        """Return the bytes that a vocabulary entry stands for."""
        return b"".join(BYTE_OF.get(character) or character.encode() for character in token)
