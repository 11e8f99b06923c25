"""The list of every model on this machine, each under a name that finds exactly that model."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from qvl.convert import VERSION
from qvl.convert.cached import conversions, conversions_of
from qvl.files.hub import cache_of
from qvl.files.names import parse_hub_name
from qvl.files.plain import exists
from qvl.files.walking import entries_at
from qvl.loading.stores import folders, ollama
from qvl.loading.stores.source import Source, Store


def _converted() -> Iterator[Source]:
    """Yield qvl's conversions as owner/repo:type. One of an earlier revision or converter is named by its path."""
    if not entries_at(conversions_of(""), depth=3):  # this also warns of unreadable folders
        return
    for conversion in conversions():
        name = str(conversion.files[0])
        with contextlib.suppress(OSError):
            revision = (cache_of(conversion.repository) / "refs/main").read_text().strip()
            if conversion.revision == revision and conversion.version == VERSION:
                name = (
                    f"{conversion.repository}:{'auto' if conversion.outtype == 'auto' else conversion.outtype.upper()}"
                )
        yield Source(conversion.files[0], next(iter(conversion.files[1:]), None), name, Store.QVL)


def _means_the_cache(name: str) -> bool:
    """Check whether a name without hf.co/ is that of a repository in the Hugging Face cache."""
    parsed = parse_hub_name(name)
    return bool(parsed and name.startswith(parsed.repository) and exists(cache_of(parsed.repository)))


def find_in_ollama(name: str) -> Source | None:
    """Find Ollama's model. Its names can look like owner/repo:quant too, and then a cached repository wins."""
    return None if _means_the_cache(name) else ollama.find(name)


def find_listed(name: str, sources: Sequence[Source]) -> Source | None:
    """Find a model by its listed name, or else by its alias, in any case."""
    by_name = [each for each in sources if each.name.lower() == name.lower()]
    by_alias = [each for each in sources if each.alias and each.alias.lower() == name.lower()]
    return next(iter(by_name + by_alias), None)


def cached_models(repository: str) -> list[Source]:
    """Return a repository's models in qvl's cache and in the Hugging Face cache."""
    converted = [each for each in _converted() if each.name.lower().startswith(f"{repository.lower()}:")]
    return [*converted, *folders.hugging_face(repository)]


def local_models() -> list[Source]:
    """Return the models of all the stores. A model whose name is already taken is named by its path."""
    from_ollama = [
        replace(each, name=f"{ollama.HOST}/{each.name}") if _means_the_cache(each.name) else each
        for each in ollama.models()
    ]
    sources = []
    taken = set()
    for source in (*_converted(), *folders.hugging_face(), *from_ollama, *folders.lm_studio(), *folders.llama_cpp()):
        sources.append(replace(source, name=str(source.model)) if source.name.lower() in taken else source)
        taken.add(source.name.lower())
    return sources
