"""Every model on this machine, each under a name that leads to it."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from qvl.convert import VERSION
from qvl.convert.cached import conversions
from qvl.files.hub import cache_of
from qvl.files.names import parse_hub_name
from qvl.files.plain import exists
from qvl.loading.stores import folders, ollama
from qvl.loading.stores.source import Source, Store


def _converted() -> Iterator[Source]:
    """A conversion of an earlier revision, or by an earlier converter, is found only by its path."""
    for each in conversions():
        name = str(each.files[0])
        with contextlib.suppress(OSError):
            if (each.revision, each.version) == (
                (cache_of(each.repository) / "refs/main").read_text().strip(),
                VERSION,
            ):
                name = each.repository if each.outtype == "auto" else f"{each.repository}:{each.outtype.upper()}"
        yield Source(each.files[0], next(iter(each.files[1:]), None), name, Store.QVL)


def means_the_cache(name: str) -> bool:
    """Ollama's names may look like owner/repo:quant too. A repository that is in the hub's cache comes first."""
    parsed = parse_hub_name(name)
    return bool(parsed and name.startswith(parsed.repository) and exists(cache_of(parsed.repository)))


def local_models() -> list[Source]:
    from_ollama = [
        replace(each, name=f"{ollama.HOST}/{each.name}") if means_the_cache(each.name) else each
        for each in ollama.models()
    ]
    sources = []
    taken = set()
    for source in (*folders.hugging_face(), *from_ollama, *folders.lm_studio(), *folders.llama_cpp()):
        sources.append(replace(source, name=str(source.model)) if source.name.lower() in taken else source)
        taken.add(source.name.lower())
    return [*_converted(), *sources]
