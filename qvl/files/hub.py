"""Repositories on the Hugging Face hub, and their copies in its cache."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub import constants, errors, utils

from qvl.errors import QvlError
from qvl.files.header import ARCHITECTURE_BYTES, architecture_of
from qvl.files.plain import exists
from qvl.files.walking import entries_at, files_under

log = logging.getLogger("qvl")


def _folder_of(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE, "models--" + repository.replace("/", "--"))


def cached_repositories(root: Path | None = None) -> dict[str, Path]:
    """Return the folder of each model repository, by name, in the Hugging Face cache or in another of its layout."""
    folders = [path for path in entries_at(root or Path(constants.HF_HUB_CACHE)) if path.name.startswith("models--")]
    return {path.name.removeprefix("models--").replace("--", "/"): path for path in folders}


def _cached_spelling(repository: str) -> str:
    """Return the name as the cache spells it. The hub ignores case, and most file systems do not."""
    if exists(_folder_of(repository)):
        return repository
    return next((name for name in cached_repositories() if name.lower() == repository.lower()), repository)


def cache_of(repository: str) -> Path:
    """Return a repository's folder in the Hugging Face cache, which need not exist."""
    return _folder_of(_cached_spelling(repository))


class NoRepository(QvlError):
    """The repository could not be fetched from the hub, and is not in the cache."""


class Repository:
    """A repository's main branch: its `revision` and `files`, and the means to fetch them.

    If the hub cannot be reached or refuses, the cached copy is used and `offline` becomes True.
    """

    def __init__(self, name: str, token: str | None = None, offline: bool = False) -> None:
        if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name, re.ASCII):
            raise QvlError(f"{name!r} is no repository name; write owner/repo or owner/repo:quant")
        name = _cached_spelling(name)
        self.name = name
        self._token = token
        self.offline = offline or constants.HF_HUB_OFFLINE
        self._cache = cache_of(name)
        failure = f"{name} is not in the cache, and qvl is offline; run once with a connection"
        if not self.offline:
            try:
                with self._translating_errors(name):
                    response = utils.http_backoff("GET", f"{constants.ENDPOINT}/api/models/{name}", **self._options())
                    utils.hf_raise_for_status(response)
                    info = hub.ModelInfo(**response.json())
                self.revision = str(info.sha)
                self.files = sorted(each.rfilename for each in info.siblings or ())
                return
            except QvlError as error:
                self.offline = True
                failure = str(error)
        try:
            self.revision = (self._cache / "refs" / "main").read_text().strip()
        except PermissionError as error:
            raise QvlError(f"cannot read {self._cache}: {error.strerror}; check its permissions") from None
        except OSError:
            raise NoRepository(failure) from None
        log.info("using the cached copy of %s", name)
        self.files = files_under(self._snapshot)

    @property
    def _snapshot(self) -> Path:
        return self._cache / "snapshots" / self.revision

    def _options(self, **headers: str) -> dict[str, Any]:
        """Return the options of a request. At status 429 the client waits as long as the hub asks, and tries again."""
        return {
            "headers": utils.build_hf_headers(token=self._token) | headers,
            "follow_redirects": True,
            "timeout": 20,
            "retry_on_status_codes": 429,
            "retry_on_exceptions": (),  # without a connection, the cached copy is used at once
        }

    @contextmanager
    def _translating_errors(self, what: str) -> Iterator[None]:
        """Turn any error of the hub's client into a QvlError that says what to do."""
        try:
            yield
        except errors.GatedRepoError:
            raise QvlError(f"{self.name} is gated; accept its terms on its page, and set HF_TOKEN") from None
        except errors.RepositoryNotFoundError:
            raise QvlError(
                f"{self.name} was not found on the hub; check the name, or set HF_TOKEN if it is private"
            ) from None
        except Exception as error:  # the hub's HTTP client, and with it the error types, differs between versions
            responses = (getattr(each, "response", None) for each in (error, error.__cause__))
            if any(getattr(each, "status_code", None) == 429 for each in responses):
                message = f"cannot fetch {what}: the hub has had too many requests; try again later, or set HF_TOKEN"
                raise QvlError(message) from None
            cause = next(filter(None, str(error).splitlines()), type(error).__name__)
            raise QvlError(
                f"cannot fetch {what}: {cause} (check the name, the connection and the free disk)"
            ) from error

    def fetch(self, file: str) -> Path:
        """Return a file's path in the cache, first downloading it with a progress bar if it is not there."""
        if self.offline:
            if file not in self.files:
                raise QvlError(f"{file} of {self.name} is not in the cache; run once with a connection")
            return self._snapshot / file
        if not self.cached(file):
            log.info("downloading %s from %s", file, self.name)
        with self._translating_errors(f"{file} from {self.name}"):
            return Path(hub.hf_hub_download(self.name, file, token=self._token))

    def cached(self, file: str) -> Path | None:
        """Return a file's path if the cache has it at this revision."""
        return self._snapshot / file if exists(self._snapshot / file) else None

    def first_bytes(self, file: str, count: int) -> bytes:
        """Return the first `count` bytes of a file, from the cache or by a range request."""
        if path := self.cached(file):
            with path.open("rb") as cached:
                return cached.read(count)
        options = self._options(Range=f"bytes=0-{count - 1}")
        request = utils.http_stream_backoff("GET", hub.hf_hub_url(self.name, file), **options)
        with self._translating_errors(f"{file} from {self.name}"), request as response:
            utils.hf_raise_for_status(response)
            return next(response.iter_bytes(count), b"")

    def architecture(self, file: str) -> str | None:
        """Read a GGUF's architecture from its first bytes, or return None if they do not give it."""
        with suppress(QvlError):
            return architecture_of(self.first_bytes(file, ARCHITECTURE_BYTES))
        return None
