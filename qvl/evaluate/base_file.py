"""Reads and writes llama-perplexity's file of a base model's log-probabilities (`--kl-divergence-base`).

The format has no version number, and is little-endian throughout:

    "_logits_", u32 chunk size, i32 vocabulary size, i32 chunk count, then every chunk's tokens as i32
    for each scored token: f32 step, f32 lowest, and a u16 for each vocabulary entry, padded to an even count

A log-probability is lowest + step * its u16. Those more than 16 below the highest are stored as the lowest.
"""

import logging
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from qvl.engine.chunks import Chunks
from qvl.errors import QvlError, is_closed_pipe
from qvl.files.plain import check_disk, exists, replacing

log = logging.getLogger("qvl")

_HEADER = struct.Struct("<8sIii")
_MAGIC = b"_logits_"
LOGPROB_RANGE = 16.0  # the range of log-probabilities that a row stores, in nats below its highest


def _row_bytes(vocabulary: int) -> int:
    return 8 + 2 * (vocabulary + vocabulary % 2)


def _file_bytes(chunk_size: int, vocabulary: int, chunk_count: int) -> int:
    return _HEADER.size + chunk_count * (
        4 * chunk_size + Chunks(np.empty(0), chunk_size).scored * _row_bytes(vocabulary)
    )


class BaseFile:
    """A validated file of base log-probabilities, with `count` chunks of `size` tokens each."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                header = file.read(_HEADER.size)
                actual = path.stat().st_size
        except OSError as error:
            raise QvlError(f"cannot read {path}: {error.strerror}; write it first, without --kl-divergence") from None
        if not header.startswith(_MAGIC):
            raise QvlError(f"{path} is not a file of base logits; write one with --kl-divergence-base alone")
        _, self.size, self.vocabulary, self.count = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        if self.size < 3 or self.vocabulary < 1 or self.count < 1:
            raise self._damaged("its header is cut off, or holds impossible numbers")
        if (expected := _file_bytes(self.size, self.vocabulary, self.count)) != actual:
            raise self._damaged(f"it should have {expected:,} bytes and has {actual:,}")
        self.tokens = np.memmap(path, "<i4", "r", _HEADER.size, self.count * self.size)
        if not 0 <= self.tokens.min() <= self.tokens.max() < self.vocabulary:
            raise self._damaged("it holds tokens outside its vocabulary")

    def _damaged(self, fault: str) -> QvlError:
        return QvlError(f"{self.path} is damaged: {fault}; write it again")

    def rows(self) -> Iterator[np.ndarray]:
        """Yield the log-probabilities over the vocabulary for each scored token in turn."""
        with self.path.open("rb") as file:
            file.seek(_HEADER.size + self.tokens.nbytes)
            while stored := file.read(_row_bytes(self.vocabulary)):
                step, lowest = np.frombuffer(stored, "<f4", 2)
                if not (0 <= step <= 1 and -1000 < lowest <= 0):
                    raise self._damaged("it holds numbers that are no log-probabilities")
                row = np.frombuffer(stored, "<u2", self.vocabulary, 8) * step + lowest
                if not 0.9 < np.exp(row.clip(max=1)).sum() < 1.1:
                    raise self._damaged("its probabilities do not add up to 1")
                yield row


@contextmanager
def writing_base(path: Path, chunks: Chunks, vocabulary: int) -> Iterator[Callable[[np.ndarray], None]]:
    """Write a base file, yielding a function to call with each scored token's log-probabilities.

    The file takes the place of `path` only if the block ends without an error.
    """

    def write(row: np.ndarray) -> None:
        lowest = max(row.min(), row.max() - np.float32(LOGPROB_RANGE))
        step = (row.max() - lowest) / np.float32(65535)
        codes = np.rint((row - lowest).clip(0) / (step or 1)).clip(max=65535).astype("<u2")
        file.write((struct.pack("<ff", step, lowest) + codes.tobytes()).ljust(_row_bytes(vocabulary), b"\0"))

    try:
        if exists(path) and path.is_file() and path.stat().st_size:
            with path.open("rb") as old:
                if old.read(len(_MAGIC)) != _MAGIC:
                    raise QvlError(f"{path} holds something else, which would be lost; give another name")
            log.warning("%s will be replaced when this run ends; to compare with it, add --kl-divergence", path)
        remedy = "lower --chunks, or compare directly with --base-model, which needs no file"
        check_disk(path, _file_bytes(chunks.size, vocabulary, len(chunks)), remedy)
        with replacing(path) as temporary, temporary.open("wb") as file:
            file.write(_HEADER.pack(_MAGIC, chunks.size, vocabulary, len(chunks)))
            file.writelines(chunk.astype("<i4").tobytes() for chunk in chunks)
            yield write
    except OSError as error:
        if is_closed_pipe(error):
            raise
        raise QvlError(f"cannot write {path}: {error.strerror}; check the folder and its free space") from None
