"""From what a caller named, a path or a hub repository, to files on this machine."""

import logging
import os
import re
from pathlib import Path

from qvl.errors import QvlError
from qvl.files.gguf import format_of
from qvl.files.plain import exists
from qvl.models.families import family_of

log = logging.getLogger("qvl")


def is_hub_name(source: str | os.PathLike[str]) -> bool:
    """A path that exists wins, and so does anything that ends like a file's name."""
    looks_so = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+(:[\w.-]*)?", source)
    return bool(looks_so) and not str(source).endswith(".gguf") and not exists(source)


def from_hub(
    name: str, file: str | None, with_projector: bool, token: str | None, offline: bool, as_draft: bool = False
) -> tuple[Path, Path | None]:
    """The model and its projector. A repository without GGUF files is converted."""
    from qvl.files import choice
    from qvl.files.hub import Repository

    name, _, quant = name.partition(":")
    repository = Repository(name, token, offline)
    if file or choice.gguf_files(repository):
        if file and file not in repository.files:
            raise QvlError(
                f"{name} has no file {file}; choose among {', '.join(choice.gguf_files(repository)) or 'none'}"
            )
        chosen = file or choice.choose_model(repository, quant or None, as_draft)
        if not as_draft and (header := repository.header(chosen)):  # refuse now what would be refused after gigabytes
            family_of(str(header.metadata.get("general.architecture")), chosen)
            for tensor, entry in header.tensors.items():
                format_of(entry, tensor, chosen)
        companion = choice.choose_projector(repository, chosen) if with_projector else None
        log.info("from %s: %s with %s", name, chosen, companion or "no projector")
        return choice.fetch_all_parts(repository, chosen), choice.fetch_all_parts(
            repository, companion
        ) if companion else None

    from qvl.convert.cached import converted

    model, projector = converted(repository, quant.lower() or "auto")
    projector = projector if with_projector else None
    log.info("from %s, converted: %s with %s", name, model.name, projector.name if projector else "no projector")
    return model, projector
