"""Resolving a model's name to files: a path, a model in another program's store, or a Hugging Face repository."""

import contextlib
import logging
import os
from pathlib import Path
from typing import NamedTuple

from qvl.errors import QvlError
from qvl.files import choice
from qvl.files.gguf import GgufFile, part_names
from qvl.files.names import HubName, HubOnly, parse_hub_name
from qvl.files.plain import exists, user_path
from qvl.loading.pairing import check_runs
from qvl.loading.stores import ollama
from qvl.loading.stores.source import Source

log = logging.getLogger("qvl")

# What safetensors are converted to: the finest type that takes the int8 kernels.
DEFAULT_CONVERSION = "q8_0"


class HubOptions(NamedTuple):
    """How to choose and fetch a repository's files."""

    file: str | None = None  # the model's file, which overrides the quant in the name
    with_projector: bool = True
    token: str | None = None
    offline: bool = False
    as_draft: bool = False  # prefer the repository's draft models, for speculative decoding
    unquantized: bool = False  # convert safetensors in their own type, not `DEFAULT_CONVERSION`, if no quant is named


def find_model(name: str | os.PathLike[str], options: HubOptions) -> Source:
    """Return the files that a name means, downloading or converting them if necessary."""
    found = locate(name, options)
    return found if isinstance(found, Source) else found.fetch()


def locate(name: str | os.PathLike[str], options: HubOptions) -> "Source | HubModel":
    """Resolve a name, and download no weights.

    The order is: a path that exists, Ollama's store, a listed name in qvl's or the Hugging Face cache, the hub, and
    then the other stores. A `HubOnly` name goes straight to the hub.
    """
    if isinstance(name, HubOnly) or options.file:
        if not (parsed := parse_hub_name(os.fspath(name))):
            raise QvlError(f"{name} is no repository; write owner/repo or owner/repo:quant, and a file as --hf-file")
        return HubModel(parsed, options)
    if not isinstance(name, str) or exists(name):
        return ollama.of_blob(user_path(name)) or Source(user_path(name))

    # The hub's client takes a while to import, and a path has no use for it.
    from qvl.files.hub import NoRepository
    from qvl.loading.stores.listing import cached_models, find_in_ollama, find_listed, local_models

    source = find_in_ollama(name)
    if not source and (parsed := parse_hub_name(name)):
        # As a draft, the same name means the repository's draft file, if it has one.
        source = None if options.as_draft else find_listed(name, cached_models(parsed.repository))
        if source and source.is_safetensors:
            return HubModel(parsed, options._replace(offline=True))
        if not source or not all(map(exists, source.files)):  # the hub completes a download that was cut short
            try:
                return HubModel(parsed, options)
            except NoRepository as error:
                raise QvlError(f"cannot open {name}: {_why_no_file(name)}, and {error}") from None
        if options.with_projector and not source.projector:  # an earlier download may have left it out
            with contextlib.suppress(QvlError):
                if len((remote := HubModel(parsed, options)).files) > 1:
                    return remote
    source = source or find_listed(name, local_models())
    if not source:
        fetching = f", or fetch it with `ollama pull {name}`" if ":" in name and not {"/", "\\"} & set(name) else ""
        raise QvlError(
            f"cannot open {name}: {_why_no_file(name)}; check the path, or take a name from `qvl models`{fetching}"
        )
    if source.fault:
        raise QvlError(source.fault)
    log.info("from %s: %s", source.store, source.model)
    return source


def _why_no_file(name: str) -> str:
    """Say why a name is no usable path: the file is missing, or a folder on the way to it is unreadable."""
    with contextlib.suppress(OSError, ValueError):
        try:
            user_path(name).stat()
        except PermissionError as error:
            return str(error.strerror)
    return "No such file or directory"


class HubModel:
    """The files that a name selects in a repository. A repository with no GGUF files selects none, and is converted."""

    def __init__(self, name: HubName, options: HubOptions) -> None:
        from qvl.files.hub import Repository

        self._repository: Repository = Repository(name.repository, options.token, options.offline)
        self._quant = name.quant
        self._options = options
        self.files: list[str] = []  # the model, then any projector
        listed = choice.gguf_files(self._repository)
        if (file := options.file or name.file) and file not in self._repository.files:
            raise QvlError(f"{name.repository} has no file {file}; choose among {', '.join(listed) or 'none'}")
        if file or listed:
            model = file or choice.choose_model(self._repository, name.quant, options.as_draft)
            projector = choice.choose_projector(self._repository, model) if options.with_projector else None
            self.files = [model, projector] if projector else [model]

    def headers(self) -> list[GgufFile]:
        """Open each of `files`. For one that is not cached, only the header is downloaded."""
        from qvl.files.remote import RemoteGguf

        return [
            GgufFile(self._repository.fetch(file)) if self._is_cached(file) else RemoteGguf(self._repository, file)
            for file in self.files
        ]

    def _is_cached(self, file: str) -> bool:
        return all(map(self._repository.cached, part_names(file)))

    def fetch(self) -> Source:
        """Download the files that are not cached, or convert the repository, and return the local paths."""
        if not self.files:
            return self._convert()
        from qvl.files.remote import NoHeader

        if not self._options.as_draft and not self._repository.offline and not all(map(self._is_cached, self.files)):
            with contextlib.suppress(NoHeader):  # refuse an unsupported model before downloading gigabytes
                check_runs(*self.headers())
        projector = self.files[1] if self.files[1:] else "no projector"
        log.info("from %s: %s with %s", self._repository.name, self.files[0], projector)
        # The projector comes first, so that an interrupted download never leaves a model that looks whole without it.
        paths = [self._fetch_all_parts(file) for file in reversed(self.files)][::-1]
        return Source(paths[0], next(iter(paths[1:]), None))

    def _fetch_all_parts(self, file: str) -> Path:
        paths = [self._repository.fetch(part) for part in part_names(file)]
        return paths[0]

    def _convert(self) -> Source:
        from qvl.convert.cached import converted

        default = "auto" if self._options.unquantized else DEFAULT_CONVERSION
        model, projector = converted(self._repository, (self._quant or default).lower())
        projector = projector if self._options.with_projector else None
        name = self._repository.name
        log.info("from %s, converted: %s with %s", name, model.name, projector.name if projector else "no projector")
        return Source(model, projector)


def from_hub(name: str) -> tuple[Path, Path | None]:
    """Fetch a repository as -hf would, and return the paths of its model and its projector."""
    source = find_model(HubOnly(name), HubOptions())
    return source.model, source.projector
