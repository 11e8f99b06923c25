"""Removing models from qvl's own cache and from the Hugging Face cache. No other store is ever changed.

In the Hugging Face cache, a file in `snapshots` is a link to a blob in its repository's `blobs`, and that may be a
link into the cache-wide `blobs`. huggingface_hub's own deletion follows links out of the cache, skips a repository
that has a dangling link, and only logs its failures. So the links are counted here.
"""

import contextlib
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import constants

from qvl.convert.cached import conversions_of, is_of_conversion
from qvl.convert.mixes import mix_named
from qvl.errors import QvlError
from qvl.files.choice import gguf_files, is_projector
from qvl.files.hub import cache_of, cached_repositories
from qvl.files.names import HubName, parse_hub_name
from qvl.files.plain import exists, user_path
from qvl.files.walking import entries_at, walk
from qvl.loading.stores.folders import snapshots
from qvl.loading.stores.listing import find_in_ollama, find_listed, local_models
from qvl.loading.stores.source import Source, Store, all_parts

_HUB_FOLDERS = ("blobs", "refs", "trees", ".no_exist")  # in a repository's folder, beside "snapshots"
_MODEL_FILES = (".gguf", ".safetensors", ".json", ".jinja", ".model", "merges.txt", "README.md")  # that qvl downloads


class Removal(NamedTuple):
    """One step of `qvl rm`, which is reported on one line."""

    description: str
    size: int  # the bytes that it frees, once the steps before it are done
    paths: list[Path]  # the files, links and folders to delete, in order
    kept: Sequence[Path] = ()  # the user's own files among them

    def execute(self) -> None:
        for path in self.paths:
            try:
                if path.is_dir() and not path.is_symlink():
                    shutil.rmtree(path)
                else:
                    path.unlink(missing_ok=True)
            except OSError as error:
                raise QvlError(
                    f"cannot remove {path}: {error.strerror or error}; make its folder writable, close any program "
                    "that uses it, and try again"
                ) from None


def _location(path: Path) -> Path:
    """Resolve the links among a path's folders, but not the path itself if it is a link."""
    return Path(os.path.realpath(path.parent), path.name)


def _link_target(link: Path) -> Path:
    """Follow a link by one step. Windows adds the prefix for long paths, which would defeat comparisons."""
    return _location(link.parent / str(link.readlink()).removeprefix("\\\\?\\"))


class _Cache:
    """The files and links in a cache folder, less those that the removals planned so far will delete."""

    def __init__(self, root: Path) -> None:
        self.root = Path(os.path.realpath(root))
        self._sizes: dict[Path, int] = {}  # a link counts as 0 bytes
        self._targets: dict[Path, Path] = {}  # of the links
        self._unreadable: list[OSError] = []
        for path in walk(self.root, lambda _, error: self._unreadable.append(error)):
            try:
                if path.is_symlink():
                    self._targets[path] = _link_target(path)
                    self._sizes[path] = 0
                elif path.is_file():
                    self._sizes[path] = path.stat().st_size
            except OSError as error:
                self._unreadable.append(error)

    def __contains__(self, path: Path) -> bool:
        return _location(path) in self._sizes

    def files_in(self, folder: Path) -> list[Path]:
        folder = _location(folder)
        return [path for path in self._sizes if path.is_relative_to(folder)]

    def _is_shared_blob(self, path: Path) -> bool:
        return path.is_relative_to(self.root / "blobs")

    def _may_delete_blob(self, blob: Path, folder: Path) -> bool:
        """Check that a link's target is a blob of the repository in `folder`, or a shared one, and is now unused."""
        if blob not in self._sizes or blob in self._targets.values():
            return False
        if self._is_shared_blob(blob):
            return not self._unreadable  # an unreadable repository may link to it
        return blob.parent == folder / "blobs"

    def remove(self, description: str, paths: Iterable[Path], repository: Path) -> list[Removal]:
        """Plan to delete files or folders of a repository, and then the blobs that only they link to."""
        repository = _location(repository)
        doomed = [path for path in dict.fromkeys(map(_location, paths)) if path.is_relative_to(self.root)]
        roots = set(doomed)
        files = [path for path in self._sizes if path in roots or not roots.isdisjoint(path.parents)]
        size = 0
        while files:
            size += sum(self._sizes.pop(path) for path in files)
            targets = {self._targets.pop(path) for path in files if path in self._targets}
            files = sorted(blob for blob in targets if self._may_delete_blob(blob, repository))
            doomed += files
            # Beside a shared blob, the hub keeps a list of the links to it.
            doomed += [blob.with_name(f"{blob.name}.refs") for blob in files if self._is_shared_blob(blob)]
        return [Removal(description, size, doomed)] if doomed else []


def _is_from_hub(repository: Path) -> Callable[[Path], bool]:
    """Return the test of whether a file in a repository's folder is the hub's, and not the user's own.

    In a snapshot the hub's files are links to its blobs. Where it makes no links, as on Windows, only their names tell,
    and only until its references are removed.
    """
    repository = _location(repository)

    def is_link_to_blob(path: Path) -> bool:
        return path.is_symlink() and path.readlink().parent.name == "blobs"

    may_lack_links = sys.platform == "win32" or constants.HF_HUB_DISABLE_SYMLINKS
    has_references = any(walk(repository / "refs", lambda *_: None))
    has_links = any(map(is_link_to_blob, walk(repository / "snapshots", lambda *_: None)))
    has_copies = may_lack_links and has_references and not has_links

    def is_from_hub(path: Path) -> bool:
        path = _location(path)
        if path.is_symlink() or any(path.is_relative_to(repository / each) for each in _HUB_FOLDERS):
            return True
        is_copy = has_copies and path.is_relative_to(repository / "snapshots")
        return is_copy and path.name.endswith(_MODEL_FILES)

    return is_from_hub


class _Planner:
    """Plans one removal after another, each as if those before it were done."""

    def __init__(self) -> None:
        self._hub = _Cache(Path(constants.HF_HUB_CACHE))
        self._converted = _Cache(conversions_of(""))
        self._removed_folders: set[Path] = set()

    def _folder(self, cache: _Cache, description: str, folder: Path, is_ours: Callable[[Path], bool]) -> list[Removal]:
        """Plan to remove a folder, or only the store's own files in it if the user has put others there."""
        if not self._removed_folders.isdisjoint([folder, *folder.parents]):
            return []
        self._removed_folders.add(folder)
        files = cache.files_in(folder)
        kept = {path for path in files if not is_ours(path)}
        if not kept:
            return cache.remove(description, [folder], folder)
        own = [path for path in files if path not in kept]
        [removal] = cache.remove(description, own, folder) or [Removal(description, 0, [])]
        return [removal._replace(kept=sorted(kept))]

    def repository(self, name: str) -> list[Removal]:
        """Plan to remove all that the two caches hold of a repository."""
        removals = []
        for spelling, folder in _hub_folders(name).items():
            removals += self._folder(self._hub, f"{spelling} from the Hugging Face cache", folder, _is_from_hub(folder))
        for folder in _conversion_folders(name):
            removals += self._folder(self._converted, f"{name}, converted, from qvl's cache", folder, is_of_conversion)
        return removals

    def model(self, source: Source) -> list[Removal]:
        """Plan to remove one row of `qvl models`."""
        cache = self._converted if source.store == Store.QVL else self._hub
        if not _location(source.model).is_relative_to(cache.root):
            raise QvlError(f"{source.name} is in a linked folder outside the cache; remove {_location(source.model)}")
        if source.store == Store.QVL:
            return self._folder(
                cache, f"{source.name}, converted, from qvl's cache", source.model.parent, is_of_conversion
            )
        [repository] = (path for path in source.model.parents if path.parent == Path(constants.HF_HUB_CACHE))
        files = source.files if source.is_safetensors else self._gguf_files(source, repository)
        is_from_hub = _is_from_hub(repository)
        files = [path for path in files if path in cache and (is_from_hub(path) or path in all_parts(source.model))]
        names = ", ".join(sorted({path.name for path in files}))
        return cache.remove(f"{source.name} ({names}) from the Hugging Face cache", files, repository)

    def _gguf_files(self, source: Source, repository: Path) -> list[Path]:
        """Return a model's files in every snapshot, and the projectors that no remaining model uses."""
        doomed: list[Path | None] = []
        projectors = []
        is_last_model = True
        for snapshot, _ in snapshots("", repository):
            projectors += [snapshot.path / file for file in gguf_files(snapshot) if is_projector(snapshot, file)]
            models = [each for each in snapshot.models(Store.HUGGING_FACE) if each.model in self._hub]
            copies = [each for each in models if _is_same_file(each.model, source.model)]
            others = [each for each in models if each not in copies]
            doomed += [each.model for each in copies]
            doomed += {each.projector for each in copies} - {each.projector for each in others}
            is_last_model &= not others
        if is_last_model:
            doomed += projectors
        return [part for path in doomed if path for part in all_parts(path)]


def _is_same_file(one: Path, other: Path) -> bool:
    return one.name == other.name and one.resolve() == other.resolve()


def _hub_folders(repository: str) -> dict[str, Path]:
    """Return a repository's folders in the Hugging Face cache, by its spellings, which differ only in case."""
    return {name: folder for name, folder in cached_repositories().items() if name.lower() == repository.lower()}


def _conversion_folders(repository: str) -> list[Path]:
    wanted = conversions_of(repository)
    return [folder for folder in entries_at(wanted.parent) if folder.name.lower() == wanted.name.lower()]


def _find_by_hub_name(name: HubName, sources: Sequence[Source]) -> Source | None:
    """Find the cached model or the conversion that a quant or a file names."""
    cached = [each for each in sources if each.store == Store.HUGGING_FACE]
    if name.file:  # an address means the main branch's file, which is listed before older ones
        wanted = f"{name.repository}/{name.file}".lower()
        return next((each for each in cached if wanted in (each.name.lower(), each.alias.lower())), None)
    if not name.quant:
        return None
    quant = name.quant
    with contextlib.suppress(QvlError):  # a conversion that was asked for as Q4_K is listed as Q4_K_M
        quant = mix_named(quant).name
    converted = [each for each in sources if each.store == Store.QVL]
    return find_listed(f"{name.repository}:{name.quant}", cached) or find_listed(
        f"{name.repository}:{quant}", converted
    )


def _resolve(name: str, sources: Sequence[Source]) -> Source | str:
    """Return the one model that a name means, or else the name of a whole repository. The order is that of `locate`."""
    if exists(name):
        source = next((each for each in sources if _location(each.model) == _location(user_path(name))), None)
        if not source:
            raise QvlError(f"{name} is a path, and no model in qvl's or the Hugging Face cache; see `qvl models`")
    elif not (source := find_in_ollama(name)):
        if not (parsed := parse_hub_name(name)):
            source = find_listed(name, sources)
        elif parsed.file or "show_file_info" in name or ":" in re.sub(r"(?i)^https?://", "", name):
            source = _find_by_hub_name(parsed, sources)
        elif exists(cache_of(parsed.repository)) or _conversion_folders(parsed.repository):
            return parsed.repository
    if not source:
        raise QvlError(f"neither qvl's cache nor the Hugging Face cache holds {name}; `qvl models` lists the names")
    if source.store not in (Store.QVL, Store.HUGGING_FACE):
        how = f"run `ollama rm {source.name}`" if source.store == Store.OLLAMA else f"its file is {source.model}"
        raise QvlError(f"{name} belongs to {source.store}, whose store qvl only reads; {how}")
    return source


def plan_removal(names: Sequence[str]) -> list[Removal]:
    """Plan the removal of all the names, and change nothing. The steps must be executed in order.

    owner/repo is a whole repository. A name with a colon or a file is never more than one model.
    """
    sources = local_models()
    targets = [_resolve(name, sources) for name in names]
    planner = _Planner()
    removals = []
    for target in targets:
        removals += planner.repository(target) if isinstance(target, str) else planner.model(target)
    return removals
