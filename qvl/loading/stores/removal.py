"""Removing a model from qvl's own cache and from the Hugging Face cache. No other store is ever changed."""

import contextlib
import functools
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import CacheNotFound, HFCacheInfo, scan_cache_dir

from qvl.convert.cached import conversions_of
from qvl.convert.mixes import mix_named
from qvl.errors import QvlError
from qvl.files.names import parse_hub_name
from qvl.files.plain import exists, user_path
from qvl.loading.stores import ollama
from qvl.loading.stores.listing import local_models
from qvl.loading.stores.source import Source, Store


class Removal(NamedTuple):
    description: str
    size: int  # the bytes that it frees
    execute: Callable[[], None]


def _of_conversions(name: str, folder: Path) -> Removal:
    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
    return Removal(f"{name}, converted, from qvl's cache", size, functools.partial(shutil.rmtree, folder))


def _hub_cache() -> HFCacheInfo | None:
    with contextlib.suppress(CacheNotFound):
        return scan_cache_dir()
    return None


def _of_repository(name: str) -> Iterator[Removal]:
    """All that either cache holds of it."""
    cache = _hub_cache()
    for repository in cache.repos if cache else ():
        if cache and repository.repo_type == "model" and repository.repo_id.lower() == name.lower():
            name = repository.repo_id
            only_this = replace(cache, repos=frozenset([repository]))  # a fork has the same commits
            plan = only_this.delete_revisions(*(each.commit_hash for each in repository.revisions))
            plan = replace(plan, repos=frozenset([repository.repo_path]))  # also if no download was ever finished
            unfinished = sum(path.stat().st_size for path in repository.repo_path.glob("blobs/*.incomplete"))
            yield Removal(f"{name} from the Hugging Face cache", plan.expected_freed_size + unfinished, plan.execute)
    if exists(folder := conversions_of(name)):
        yield _of_conversions(name, folder)


def _of_cached_model(source: Source, others: list[Source]) -> Removal:
    """Its projector goes too, unless another model uses it."""
    cache = scan_cache_dir()
    kept = {path.resolve() for each in others for path in each.files}
    doomed = {path.resolve() for path in source.files} - kept
    [repository] = (each for each in cache.repos if each.repo_path.resolve() in source.model.parent.resolve().parents)
    files = [file for each in repository.revisions for file in each.files if file.file_path.resolve() in doomed]
    plan = cache.delete_files(*files)
    names = ", ".join(sorted({file.file_name for file in files}))
    return Removal(f"{source.name} ({names}) from the Hugging Face cache", plan.expected_freed_size, plan.execute)


def _is_named(source: Source, name: str) -> bool:
    spellings = [name]
    if (parsed := parse_hub_name(name)) and source.store in (Store.QVL, Store.HUGGING_FACE):
        spellings.append(f"{parsed.repository}/{parsed.file}" if parsed.file else f"{parsed.repository}:{parsed.quant}")
        with contextlib.suppress(QvlError):  # a conversion that was asked for as Q4_K is listed as Q4_K_M
            spellings += [f"{parsed.repository}:{mix_named(parsed.quant or '').name}"] * (source.store == Store.QVL)
    return source.name.lower() in map(str.lower, spellings) or source.model == user_path(name).absolute()


def plan_removal(name: str) -> list[Removal]:
    """owner/repo is all of a repository. A name from `qvl models` with a quant or a file is that one model."""
    parsed = parse_hub_name(name)
    if parsed and not parsed.quant and not parsed.file and (removals := [*_of_repository(parsed.repository)]):
        return removals
    sources = local_models()
    source = next((each for each in sources if _is_named(each, name)), None) or ollama.find(name)
    if not source:
        raise QvlError(f"neither qvl's cache nor the Hugging Face cache holds {name}; `qvl models` lists the names")
    if source.store == Store.QVL:
        return [_of_conversions(source.name, source.model.parent)]
    if source.store == Store.HUGGING_FACE:
        return [
            _of_cached_model(source, [each for each in sources if each is not source and each.store == source.store])
        ]
    how = f"run `ollama rm {source.name}`" if source.store == Store.OLLAMA else f"its file is {source.model}"
    raise QvlError(f"{name} belongs to {source.store}, whose store qvl only reads; {how}")
