"""Choosing the model and projector that `-hf owner/repo[:quant]` means. The order of preference is llama.cpp's."""

import re
from pathlib import PurePosixPath
from typing import Protocol

from qvl.errors import QvlError
from qvl.files.gguf import is_later_part

_DEFAULT_QUANTS = ("Q4_K_M", "Q8_0")
# llama.cpp's prefixes for the files of draft models. Some are the names of their architectures too.
_USABLE_DRAFTS = ("mtp-", "eagle3-")
_DRAFTS = (*_USABLE_DRAFTS, "dflash-", "dspark-")
_PROJECTOR_HINT = re.compile("mmproj|projector|vision", re.IGNORECASE)


class RepositoryListing(Protocol):
    """A repository on the hub, or a folder that holds a copy of one."""

    name: str
    files: list[str]
    offline: bool

    def architecture(self, file: str) -> str | None: ...


def gguf_files(repository: RepositoryListing) -> list[str]:
    """List a repository's GGUF files, without importance matrices and without the later shards of split models."""
    names = [
        name for name in repository.files if name.lower().endswith(".gguf") and not re.search(r"imatrix[^-_]*$", name)
    ]
    return [name for name in names if not is_later_part(name)]


def _is_projector(name: str, architecture: str | None) -> bool:
    return architecture == "clip" if architecture else "mmproj" in name.lower()


def is_projector(repository: RepositoryListing, name: str) -> bool:
    """Check whether a file is a projector, by its header, or by its name if the header cannot be read."""
    return _is_projector(name, repository.architecture(name))


def _has_quant(name: str, quant: str) -> bool:
    """Check for a quant as a whole word of a file's name: F16 must not match BF16, nor Q4_K match Q4_K_M."""
    return bool(re.search(rf"(?<![a-z0-9]){re.escape(quant)}[.\-/]", name, re.IGNORECASE))


def choose_model(repository: RepositoryListing, quant: str | None, as_draft: bool = False) -> str:
    """Return the model file with the given quant. With none given, prefer Q4_K_M, then Q8_0, then the first.

    `as_draft` prefers the draft models that qvl can use. Without it, no draft is chosen in place of a model.
    """
    files = {name: PurePosixPath(name).name.lower() for name in gguf_files(repository)}
    drafts = [name for name, own in files.items() if as_draft and own.startswith(_USABLE_DRAFTS)]
    names = drafts or [name for name, own in files.items() if not own.startswith(_DRAFTS)]
    wanted = [name for each in ([quant] if quant else _DEFAULT_QUANTS) for name in names if _has_quant(name, each)]
    hidden_drafts = []  # whose names do not start as a draft's
    for name in wanted if quant else wanted + names:
        architecture = repository.architecture(name)
        if _is_projector(name, architecture):
            continue
        if as_draft or not any(each in PurePosixPath(name).name or each == f"{architecture}-" for each in _DRAFTS):
            return name
        hidden_drafts.append(name)
    if hidden_drafts:
        return hidden_drafts[0]
    place = f"the cached copy of {repository.name}" if repository.offline else repository.name
    raise QvlError(f"{place} has no {quant or 'language'} model; choose among its files: {', '.join(names)}")


def _bits(name: str) -> int:
    """Return the bits per weight that a file's name suggests, or 16 if it names no type."""
    tags = re.findall(r"(?<![a-z0-9])(?:i?q|bf|fp?)(\d+)", PurePosixPath(name).name, re.IGNORECASE)
    return int(tags[-1]) if tags else 16


def choose_projector(repository: RepositoryListing, model: str) -> str | None:
    """Return the projector for a model, from the model's folder or one above it.

    Files named like projectors are tried first, then the deepest, then the nearest in bits. The header decides whether
    a file is one.
    """

    def preference(name: str) -> tuple[bool, int, int]:
        return not _PROJECTOR_HINT.search(name), -name.count("/"), abs(_bits(name) - _bits(model))

    beside = [name for name in gguf_files(repository) if PurePosixPath(name).parent in PurePosixPath(model).parents]
    return next(
        (name for name in sorted(beside, key=preference) if name != model and is_projector(repository, name)), None
    )
