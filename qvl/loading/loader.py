"""`qvl.load`: open the files, and check all that can be checked before any long work."""

import logging
import os
import sys
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias

from qvl.errors import QvlError
from qvl.files.gguf import GgufFile
from qvl.files.plain import exists, user_path
from qvl.loading.pairing import check_roles, fitting_neighbours
from qvl.loading.stores.source import Source
from qvl.models.normalize import as_projector, normalized, own_projector
from qvl.models.vision.projector import TokenBudget
from qvl.options.checks import checked_integer, checked_number
from qvl.system import machine
from qvl.text.template import CHATML, THINKING_CHATML, ChatTemplate
from qvl.text.tokenizer import Tokenizer

log = logging.getLogger("qvl")

CACHE_TYPES = ("f16", "q8_0", "f32")
PARALLEL = 16
CACHE_RAM = 2048
VISION_CACHE_RAM = 256
PathName: TypeAlias = str | os.PathLike[str]


def _open_pair(
    source: Source, mmproj: PathName | Literal[False] | None
) -> tuple[GgufFile, GgufFile | None, list[GgufFile]]:
    """The model, its projector, and the projectors that fit beside it if nothing else named one."""
    whole = GgufFile(source.model)
    model = normalized(whole)
    named = source.projector if mmproj is None else mmproj
    projector = as_projector(GgufFile(named)) if named else own_projector(whole) if mmproj is None else None
    check_roles(model, projector)
    beside = fitting_neighbours(model) if mmproj is None and not projector else []
    return model, beside[0] if len(beside) == 1 else projector, beside


def _cache_bytes(name: str, mebibytes: float | None, default: int) -> int:
    """As in llama.cpp, -1 is no limit."""
    if mebibytes == -1:
        return sys.maxsize
    return int(checked_number(name, default if mebibytes is None else mebibytes, 0, 2**40) * 2**20)


def positive_or_none(name: str, value: int | None) -> int | None:
    """As in llama.cpp, 0 and -1 ask for the default."""
    return None if value is None or checked_integer(name, value, -1) < 1 else int(value)


def _adapters(lora: Any) -> list[tuple[GgufFile, float]]:
    listed = lora.items() if isinstance(lora, Mapping) else lora if isinstance(lora, list | tuple) else [lora]
    adapters = []
    for each in [] if lora is None else listed:
        path, scale = each if isinstance(each, tuple) and len(each) == 2 else (each, 1.0)
        if not isinstance(path, str | os.PathLike):
            raise QvlError(f"lora holds {path!r}; give a path, a list of paths, or a mapping from paths to scales")
        if exists(user_path(path) / "adapter_config.json") or os.fspath(path).endswith(".safetensors"):
            raise QvlError(f"{path} is a PEFT adapter, not a GGUF one; merge it with `qvl convert MODEL --lora DIR`")
        adapters.append((GgufFile(path), checked_number(f"the scale of {path}", scale, -1e6, 1e6)))
    return adapters


def checked_threads(asked: int | None) -> int:
    threads = positive_or_none("threads", asked) or machine.default_threads()
    maximum = machine.max_threads()
    if threads > maximum:
        log.warning("using %d threads, not %d: this process has no more CPUs", maximum, threads)
    return min(threads, maximum)


def checked_budget(minimum: int | None, maximum: int | None) -> TokenBudget:
    minimum = positive_or_none("image_min_tokens", minimum)
    maximum = positive_or_none("image_max_tokens", maximum)
    if minimum and maximum and minimum > maximum:
        raise QvlError(f"image_min_tokens ({minimum}) is above image_max_tokens ({maximum}); change one of them")
    return TokenBudget(minimum, maximum)


def checked_cache_type(asked: str | None, exact: bool) -> str:
    if asked not in (None, *CACHE_TYPES):
        raise QvlError(f"the KV cache cannot be {asked!r}; choose from {', '.join(CACHE_TYPES)}")
    if exact and asked not in (None, "f32"):
        raise QvlError(f"exact precision keeps the KV cache in f32, not {asked}; leave out the cache type")
    return asked or ("f32" if exact else "f16")


def _template(file: GgufFile, source: Source, tokenizer: Tokenizer, given: str | None) -> ChatTemplate:
    if given not in (None, "chatml") and not (isinstance(given, str) and ("{{" in given or "{%" in given)):
        raise QvlError(f"the chat template {str(given)[:40]!r} is not Jinja; give a template's text, or 'chatml'")
    ollama_uses_chatml = "<|im_start|>" in source.go_template
    if given is None and "tokenizer.chat_template" not in file.metadata:
        if not (source.thinks or ollama_uses_chatml):
            log.warning("%s has no chat template, so ChatML is used; --chat-template-file gives another", file.path)
    elif given is None and not ollama_uses_chatml and source.go_template.strip() not in ("", "{{ .Prompt }}"):
        log.info("note: Ollama's template for %s is in Go's language, so the file's own is used", source.name)
    fallback = THINKING_CHATML if source.thinks else CHATML
    text = CHATML if given == "chatml" else given or file.text("tokenizer.chat_template", fallback)
    bos, eos = ("" if token is None else tokenizer.tokens[token] for token in (tokenizer.bos, tokenizer.eos))
    return ChatTemplate(text, "the given chat template" if given else f"the chat template of {file.path}", bos, eos)
