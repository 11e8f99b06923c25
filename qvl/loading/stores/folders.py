"""The stores that keep GGUF files under their own names: the Hugging Face cache, llama.cpp's cache and LM Studio's."""

import contextlib
import fnmatch
import json
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import platformdirs
from huggingface_hub import constants

from qvl.convert import is_convertible
from qvl.errors import QvlError
from qvl.files.choice import choose_model, choose_projector, gguf_files, is_projector
from qvl.files.header import architecture_at
from qvl.files.hub import cached_repositories
from qvl.files.plain import exists, user_path
from qvl.files.text import read_text
from qvl.files.walking import entries_at, files_under, is_file, is_folder
from qvl.loading.stores.source import Source, Store

_QUANT = re.compile(r"(?<![a-z0-9])(?:[it]?q\d|b?f\d\d|[a-z]{2}fp4)[a-z0-9_]*", re.IGNORECASE)


class Folder:
    """A local copy of a repository, or of some of its files, as a `RepositoryListing`."""

    offline = True

    def __init__(self, name: str, path: Path, files: list[str] | None = None) -> None:
        self.name = name
        self.path = path
        self.files = files_under(path) if files is None else files

    def architecture(self, file: str) -> str | None:
        return architecture_at(self.path / file)

    def models(self, store: Store) -> Iterator[Source]:
        """Yield each model as owner/repo/file.gguf, with the projector that -hf would choose for it."""
        for file in gguf_files(self):
            if not is_projector(self, file):
                projector = choose_projector(self, file)
                yield Source(
                    self.path / file, self.path / projector if projector else None, f"{self.name}/{file}", store
                )


def snapshots(name: str, repository: Path) -> list[tuple[Folder, bool]]:
    """Return a cached repository's snapshots, each with whether it is main's. That one is first, then the newest."""
    main = ""
    with contextlib.suppress(QvlError):
        main = read_text(repository / "refs" / "main").strip()
    paths = [path for path in entries_at(repository, depth=2) if path.parent.name == "snapshots" and is_folder(path)]
    paths.sort(key=lambda path: (path.name != main, -path.stat().st_mtime))
    return [(Folder(name, path), path.name == main) for path in paths]


def _with_quant_name(source: Source, snapshot: Folder) -> Source:
    """Rename a model to owner/repo:quant, if -hf would choose this file by that name."""
    file = source.model.relative_to(snapshot.path).as_posix()
    for quant in _QUANT.findall(source.model.name)[-1:]:
        with contextlib.suppress(QvlError):
            if choose_model(snapshot, quant) == file:
                return replace(source, name=f"{snapshot.name}:{quant}", alias=source.name)
    return source


def hugging_face(only: str | None = None) -> Iterator[Source]:
    """Yield the models in the Hugging Face cache, or only those of one repository."""
    for name, repository in cached_repositories().items():
        if only and name.lower() != only.lower():
            continue
        seen = set()  # snapshots share their files
        for snapshot, is_main in snapshots(name, repository):
            for source in snapshot.models(Store.HUGGING_FACE):
                if (identity := (source.model.name, source.model.resolve())) not in seen:
                    seen.add(identity)
                    yield _with_quant_name(source, snapshot) if is_main else source
            if is_main and not gguf_files(snapshot) and is_convertible(snapshot.path):
                yield Source(snapshot.path, name=snapshot.name, store=Store.HUGGING_FACE)


def llama_cpp() -> Iterator[Source]:
    """Yield the models in llama.cpp's own cache.

    Current builds use the Hugging Face cache, or its layout under LLAMA_CACHE if that is set. Older builds kept all
    files in one flat folder.
    """
    root = user_path(
        os.environ.get("LLAMA_CACHE") or platformdirs.user_cache_path("", False, opinion=False) / "llama.cpp"
    )
    if root.resolve() != Path(constants.HF_HUB_CACHE).resolve():
        for name, repository in cached_repositories(root).items():
            for snapshot, _ in snapshots(name, repository):
                yield from snapshot.models(Store.LLAMA_CPP)

    # A flat file is owner_repo_file.gguf. Only manifest=owner=repo=tag.json shows where the repository's name ends.
    flat = Folder("", root, [path.name for path in entries_at(root) if is_file(path)])
    prefixes = {"_".join(name.split("=")[1:3]) + "_" for name in fnmatch.filter(flat.files, "manifest=*=*=*.json")}
    for file in gguf_files(flat):
        if not is_projector(flat, file):
            prefix = max((each for each in prefixes if file.startswith(each)), key=len, default=None)
            siblings = [name for name in flat.files if prefix and name.startswith(prefix)]
            projector = choose_projector(Folder("", root, siblings), file)
            yield Source(root / file, root / projector if projector else None, file, Store.LLAMA_CPP)


def _lm_studio_root() -> Path:
    """Return the downloads folder in LM Studio's settings, or else `models` in its home."""
    with contextlib.suppress(QvlError, ValueError, KeyError, TypeError):
        settings = platformdirs.user_config_path("LM Studio", False, roaming=True) / "settings.json"
        if chosen := json.loads(read_text(settings))["downloadsFolder"]:
            return user_path(chosen)
    home = os.environ.get("LMSTUDIO_HOME")
    with contextlib.suppress(QvlError):
        home = home or read_text("~/.lmstudio-home-pointer").strip()
    return user_path(home or ("~/.cache/lm-studio" if exists("~/.cache/lm-studio") else "~/.lmstudio")) / "models"


def lm_studio() -> Iterator[Source]:
    """Yield LM Studio's models, which it keeps in a folder for each owner/repo."""
    for path in entries_at(_lm_studio_root(), depth=2):
        yield from Folder(f"{path.parent.name}/{path.name}", path).models(Store.LM_STUDIO)
