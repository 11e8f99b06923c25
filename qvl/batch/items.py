"""What a batch works on. An input is a file or a manifest's row, and an item is the part of it that gets one answer."""

import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from qvl.errors import QvlError

DIGEST_LENGTH = 16  # hexadecimal digits: they tell changes, and need not withstand forgery


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:DIGEST_LENGTH]


def file_digest(path: str | Path) -> str:
    try:
        if Path(path).exists() and not Path(path).is_file():  # reading a pipe might never end
            raise QvlError(f"{path} is a folder or a device; name a file")
        with Path(path).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, ValueError) as error:
        raise QvlError(f"cannot read {path}: {getattr(error, 'strerror', error)}; check the file") from None


class Input(NamedTuple):
    id: str
    files: tuple[str, ...]
    prompt: str | None = None  # in place of the run's
    pages: str | None = None

    @property
    def source(self) -> str | list[str]:
        return self.files[0] if len(self.files) == 1 else list(self.files)

    def fingerprint(self, by_page: bool) -> str:
        """Of all that its answers depend on. Which other pages are read is nothing to one page's answer."""
        return digest_of([[*map(file_digest, self.files)], self.prompt, None if by_page else self.pages])


class Item(NamedTuple):
    input: Input
    fingerprint: str  # empty if a file cannot be read
    by_page: bool
    page: int | None = None
    pages: int | None = None  # how many its document has
    fault: str | None = None  # if it is already known to fail

    def seed(self, of_run: int) -> int:
        return int(digest_of([of_run, self.input.id, self.page]), 16)
