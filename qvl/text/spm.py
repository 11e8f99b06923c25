"""SentencePiece (SPM) tokenization, built on the `sentencepiece` library."""

import re
import struct

import numpy as np

from qvl.files.gguf import GgufFile

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, value: int | float | bytes) -> bytes:
    """Serialize one field of a protocol buffer, the only form in which the library accepts a model."""
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    if isinstance(value, float):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    return _varint(number << 3) + _varint(value)


class SentencePieces:
    """A SentencePiece tokenizer built from a GGUF's vocabulary and scores. `Tokenizer` handles the added tokens."""

    def __init__(self, file: GgufFile, tokens: list[str], types: np.ndarray) -> None:
        import sentencepiece

        self.prefix = " " if file.integer("tokenizer.ggml.add_space_prefix", 1, minimum=0) else ""
        try:
            # Field numbers are those of sentencepiece_model.proto, whose piece types GGUF shares.
            pieces = zip(tokens, file.array("tokenizer.ggml.scores").tolist(), types.tolist(), strict=True)
            model = b"".join(
                _field(1, _field(1, text.encode()) + _field(2, float(score)) + _field(3, kind))
                for text, score, kind in pieces
            )
            # trainer_spec: the model type is BPE, with byte fallback if the vocabulary has byte tokens.
            model += _field(2, _field(3, 2) + _field(35, "<0x00>" in tokens))
            # normalizer_spec: no space is added or dropped.
            model += _field(3, _field(3, False) + _field(4, False))
            self._encoder = sentencepiece.SentencePieceProcessor(model_proto=model)
        except (RuntimeError, ValueError) as error:
            raise file.unsupported(f"the sentencepiece library does not take its vocabulary ({error})") from None

    def encode(self, text: str) -> list[int]:
        return list(self._encoder.encode(text))

    def bytes_of(self, token: str) -> bytes:
        """Return the bytes that a vocabulary entry stands for. An entry such as `<0x0A>` is a single byte."""
        byte = _BYTE_TOKEN.fullmatch(token)
        return bytes.fromhex(byte[1]) if byte else token.replace("▁", " ").encode()
