"""The units of a batch's work, `Input` and `Item`, and the digests that detect changes to them."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from qvl.files.stamps import file_digest
from qvl.media.formats import HEAD_BYTES

DIGEST_LENGTH = 16  # hexadecimal digits: they detect changes, and need not withstand forgery


def digest_of(value: Any) -> str:
    """Return a short hexadecimal digest of a JSON value. Results files store these, so the method must not change."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:DIGEST_LENGTH]


def head_of(path: str | Path) -> bytes:
    """Return a file's first bytes, which show its format, or no bytes if it cannot be read."""
    with contextlib.suppress(OSError, ValueError):
        if Path(path).is_file():
            with Path(path).open("rb") as file:
                return file.read(HEAD_BYTES)
    return b""


class Input(NamedTuple):
    """A file that the user named, or one row of a manifest, which may have several files."""

    id: str
    files: tuple[str, ...]
    prompt: str | None = None  # replaces the run's prompt
    pages: str | None = None  # the page ranges to use, as for `--pages`
    manifest: str | None = None  # the path of the manifest that lists it

    @property
    def source(self) -> str | list[str]:
        """The `source` field of the input's rows: its one path, or a list of several."""
        return self.files[0] if len(self.files) == 1 else list(self.files)

    def fingerprint(self, by_page: bool) -> str:
        """Return a digest of all in this input that its answers depend on: file contents, prompt and pages.

        With `by_page` the pages are left out, since one page's answer does not depend on which others are chosen.
        """
        return digest_of([[*map(file_digest, self.files)], self.prompt, None if by_page else self.pages])


class Item(NamedTuple):
    """The part of an input that gets one answer and one row: a single page, or the whole input."""

    input: Input
    fingerprint: str  # empty if a file cannot be read
    by_page: bool  # whether each page of the input gets its own answer
    page: int | None = None
    pages: int | None = None  # the document's page count
    fault: str | None = None  # the error message, if the item is already known to fail

    def seed(self, run_seed: int) -> int:
        """Return the item's sampling seed, which depends only on the run's seed, the input's id and the page."""
        return int(digest_of([run_seed, self.input.id, self.page]), 16)
