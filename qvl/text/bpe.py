"""Byte-level BPE, on the `tokenizers` library."""

import json
from typing import Any

import tokenizers

from qvl.files.gguf import GgufFile

_QWEN2 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_QWEN35 = _QWEN2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")  # marks join letters


def _bytes(split_as_gpt2: bool) -> dict[str, Any]:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": split_as_gpt2}


def _split(pattern: str) -> dict[str, Any]:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


# By `tokenizer.ggml.pre`, which is all that a GGUF keeps of how text is cut before merging.
PRE_TOKENIZERS = {
    "qwen2": [_split(_QWEN2), _bytes(False)],
    "qwen35": [_split(_QWEN35), _bytes(False)],
    "llama-bpe": [_split(_QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")), _bytes(False)],
    "smollm": [{"type": "Digits", "individual_digits": True}, _bytes(True)],
    "gpt-2": [_bytes(True)],
}
_SAME_AS = {"deepseek-r1-qwen": "qwen2", "granite-docling": "gpt-2", "llama3": "llama-bpe", "llama-v3": "llama-bpe"}

# Tokens spell bytes as printable characters: the visible ones of Latin-1 as themselves, the others from U+0100 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_HIDDEN = [byte for byte in range(256) if byte not in _VISIBLE]
BYTE_OF = {chr(byte): bytes([byte]) for byte in _VISIBLE} | {
    chr(256 + n): bytes([byte]) for n, byte in enumerate(_HIDDEN)
}


def default_pre_tokenizer(architecture: str) -> str:
    return next(
        (pre for start, pre in (("qwen35", "qwen35"), ("qwen", "qwen2")) if architecture.startswith(start)), "gpt-2"
    )


def pre_tokenizer(file: GgufFile) -> str:
    pre = file.text("tokenizer.ggml.pre", default_pre_tokenizer(file.architecture))
    pre = _SAME_AS.get(pre, pre)
    if pre not in PRE_TOKENIZERS:
        raise file.error(f"its pre-tokenizer is {pre!r}, and qvl knows {', '.join(PRE_TOKENIZERS)}; use another model")
    return pre


class BytePairs:
    prefix = ""  # what goes in front of a text

    def __init__(self, file: GgufFile, tokens: list[str]) -> None:
        pre = pre_tokenizer(file)
        composes = file.integer(
            "tokenizer.ggml.normalizer.nfc", pre.startswith("qwen"), minimum=0
        )  # as in transformers
        description: dict[str, Any] = {
            "version": "1.0",
            "added_tokens": [],
            "normalizer": {"type": "NFC"} if composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": PRE_TOKENIZERS[pre]},
            "model": {
                "type": "BPE",
                "vocab": dict(zip(tokens, range(len(tokens)), strict=True)),
                "merges": file.texts("tokenizer.ggml.merges") if "tokenizer.ggml.merges" in file.metadata else [],
                "ignore_merges": pre == "llama-bpe",
            },
        }
        try:
            built = tokenizers.Tokenizer.from_str(json.dumps(description, ensure_ascii=False))
            self._encoder = built.compile() if hasattr(built, "compile") else built  # a step of its own from 1.0 on
        except BaseException as error:  # the library raises nothing narrower, and a panic in it is no Exception
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
                raise
            raise file.unsupported(f"the tokenizers library does not take its vocabulary ({error})") from None

    def encode(self, text: str) -> list[int]:
        return list(self._encoder.encode(text, add_special_tokens=False).ids)

    def bytes_of(self, token: str) -> bytes:
        return b"".join(BYTE_OF.get(character) or character.encode() for character in token)
