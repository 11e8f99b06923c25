"""A GGUF on the hub, of which only the header is downloaded. That is enough to describe it and to check it."""

from pathlib import Path

import numpy as np

from qvl.errors import QvlError
from qvl.files.gguf import GgufFile, Shard, tensor_bytes
from qvl.files.header import MAX_HEADER_BYTES, TensorEntry, parse_header
from qvl.files.hub import Repository

# The bytes to request, in turn: enough for a projector's header, for one with Qwen's vocabulary, and for any.
_REQUEST_SIZES = (1 << 18, 16 << 20, MAX_HEADER_BYTES)


class NoHeader(QvlError):
    """A remote file's header could not be fetched or used, so the file cannot be checked before it is downloaded."""


class RemoteGguf(GgufFile):
    """A `GgufFile` made from a remote file's header alone. Every weight reads as zero."""

    has_weights = False

    def __init__(self, repository: Repository, file: str) -> None:
        self._repository = repository
        self._zeros = np.zeros(0, np.uint8)
        super().__init__(Path(repository.name, file))

    def _name_of(self, path: Path) -> str:
        return path.relative_to(self._repository.name).as_posix()

    def _has_part(self, path: Path) -> bool:
        return self._name_of(path) in self._repository.files

    def _open_part(self, path: Path) -> Shard:
        for count in _REQUEST_SIZES:
            data = b""
            try:
                data = self._repository.first_bytes(self._name_of(path), count)
                header = parse_header(data, str(path))
                break
            except QvlError as error:
                if len(data) < count or count == _REQUEST_SIZES[-1]:
                    raise NoHeader(str(error)) from None
        entries = header.tensors.values()
        try:  # all tensors share these pages, which take no memory until they are written
            self._zeros = np.zeros(max([len(self._zeros), *map(tensor_bytes, entries)]), np.uint8)
        except (MemoryError, ValueError):
            raise NoHeader(f"{path} has a tensor larger than this machine's memory; use a smaller model") from None
        size = header.data_start + max((each.offset + tensor_bytes(each) for each in entries), default=0)
        return Shard(path, header, data, size)

    def _bytes_of(self, part: Shard, entry: TensorEntry) -> np.ndarray:
        return self._zeros[: tensor_bytes(entry)]
