"""`qvl.load`: open the files, and check all that can be checked before any long work."""

import logging
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

from qvl.engine import machine
from qvl.engine.builder import PromptBuilder
from qvl.engine.caches import PrefixCache, VisionCache
from qvl.engine.checks import checked_integer, checked_number
from qvl.engine.defaults import default_sampling
from qvl.engine.drafting.loading import load_drafter
from qvl.engine.drafting.speculator import Speculator
from qvl.engine.memory import Memory
from qvl.engine.messages import checked_fps, read_turns
from qvl.engine.model import Files, Model
from qvl.engine.pairing import check_roles, fitting_neighbours, load_paired
from qvl.engine.runner import Runner
from qvl.engine.scheduler import Scheduler
from qvl.engine.settings import Settings
from qvl.engine.sources import HubOptions, find_model
from qvl.engine.thinking import Tags
from qvl.errors import QvlError
from qvl.files.gguf import GgufFile
from qvl.files.plain import exists, user_path
from qvl.models.decoder import Decoder
from qvl.models.features import unknown_keys
from qvl.models.normalize import as_projector, normalized, open_model, own_projector
from qvl.models.vision import Budget
from qvl.progress import readable_size
from qvl.stores.source import Source
from qvl.text.sandbox import RENDERER
from qvl.text.template import CHATML, THINKING_CHATML, ChatTemplate
from qvl.text.tokenizer import Tokenizer
from qvl_kernels import ISA, Compute

log = logging.getLogger("qvl")

CACHE_TYPES = ("f16", "q8_0", "f32")
PARALLEL, CACHE_RAM, VISION_CACHE_RAM = 16, 2048, 256
PathName: TypeAlias = str | os.PathLike[str]


def load(
    model: PathName,
    mmproj: PathName | Literal[False] | None = None,
    *,
    threads: int | None = None,
    ctx_size: int | None = None,
    precision: Literal["fast", "exact"] = "fast",
    image_max_tokens: int | None = None,
    image_min_tokens: int | None = None,
    cache_type_k: str | None = None,
    cache_type_v: str | None = None,
    chat_template: str | None = None,
    hf_file: str | None = None,
    hf_token: str | None = None,
    offline: bool = False,
    lora: PathName | Sequence[PathName] | Mapping[Any, float] | None = None,
    parallel: int | None = None,
    cache_ram: float | None = None,
    vision_cache_ram: float | None = None,
    video_max_tokens: int | None = None,
    video_fps: float | None = None,
    draft: PathName | None = None,
    draft_tokens: int | None = None,
    draft_max_tokens: int | None = None,
) -> Model:
    """Load a GGUF file, `"owner/repo[:quant]"` from the hub, or a name that `qvl models` lists, such as Ollama's.

    Unless `mmproj` names a projector or is False, the model brings its own: the repository's, the one inside its file,
    or the only one beside it that fits. docs/library.md describes each keyword.
    """
    if not isinstance(model, str | os.PathLike) or not (
        mmproj in (None, False) or isinstance(mmproj, str | os.PathLike)
    ):
        raise QvlError("the model and its mmproj must be paths; the model may also be owner/repo")
    if precision not in ("fast", "exact"):
        raise QvlError(f"precision is {precision!r}; choose 'fast' or 'exact'")
    compute = Compute(checked_threads(threads), exact=precision == "exact")
    cache_types = [checked_cache_type(each, compute.exact) for each in (cache_type_k, cache_type_v)]
    ctx_size, budget = positive_or_none("ctx_size", ctx_size), checked_budget(image_min_tokens, image_max_tokens)
    budget = budget._replace(
        video=positive_or_none("video_max_tokens", video_max_tokens), fps=checked_fps("video_fps", video_fps)
    )
    adapters, parallel = _adapters(lora), positive_or_none("parallel", parallel) or PARALLEL
    prefix_bytes = _cache_bytes("cache_ram", cache_ram, CACHE_RAM)
    views = VisionCache(_cache_bytes("vision_cache_ram", vision_cache_ram, VISION_CACHE_RAM))

    if not isinstance(draft, str | os.PathLike | None):
        raise QvlError("the draft must be a path, or owner/repo")
    most_guesses = None if draft_max_tokens is None else checked_integer("draft_max_tokens", draft_max_tokens, 0)
    guessing = {"draft_tokens": 0 if most_guesses == 0 else draft_tokens}
    Settings().updated(guessing)

    hub = HubOptions(hf_file, mmproj is None, hf_token, offline)
    draft_source = find_model(draft, HubOptions(None, False, hf_token, offline, as_draft=True)) if draft else None
    source = find_model(model, hub)
    adapters = [*((GgufFile(path), 1.0) for path in source.adapters), *adapters]
    file, projector_file, beside = _open_pair(source, mmproj)
    decoder = Decoder(file, compute, cache_types[0], cache_types[1], adapters)
    if unknown := unknown_keys(file):
        log.warning(
            "%s has keys that qvl does not know, so its answers may be wrong: %s", file.path, ", ".join(unknown)
        )
    RENDERER.start()
    tokenizer = Tokenizer(file)
    if len(tokenizer) != decoder.vocabulary:
        raise file.unsupported(f"it has {len(tokenizer)} tokens and {decoder.vocabulary} embeddings")
    projector = load_paired(file, projector_file, compute) if projector_file else None
    template = _template(file, source, tokenizer, chat_template)
    tags = Tags.of(tokenizer, template, decoder.family.thinking_shown_by)
    defaults = default_sampling(file, source, template, tags)
    draft_file = open_model(draft_source.model) if draft_source else None
    drafter = load_drafter(file, decoder, draft_file) if draft_file or guessing["draft_tokens"] != 0 else None

    context_size = ctx_size or decoder.context_length
    if context_size > decoder.context_length:
        log.warning("%s was trained for %d tokens, and may answer badly beyond them", file.path, decoder.context_length)
    mapped = sum(each.size for each in (file, projector_file, draft_file) if each)
    if mapped > (available := machine.available_memory()):
        sizes = readable_size(mapped), readable_size(available)
        log.warning(
            "%s takes %s and %s of memory is free, so it will be very slow; a smaller one would fit", file.path, *sizes
        )
    if ISA.name == "portable":
        log.warning("this CPU has neither AVX2 nor NEON with dot product, so the slower portable kernels are used")

    prompts = PromptBuilder(
        str(file.path),
        tokenizer,
        template,
        projector,
        budget,
        bool(decoder.family.rope_axes),
        context_size,
        tags,
        read_turns(source.messages, []) if source.messages else (),
        [each.path for each in beside],
    )
    memory = Memory(str(file.path), mapped, PrefixCache(prefix_bytes, decoder.new_cache), views)
    files = Files(
        file.paths, projector_file.paths if projector_file else [], [(each.path, scale) for each, scale in adapters]
    )
    runner = Runner(decoder, projector, drafter, memory, str(file.path), str(projector_file and projector_file.path))
    scheduler = Scheduler(runner, Speculator(drafter, most_guesses, compute.exact), parallel)
    return Model(runner, prompts, defaults.settings.updated(guessing), scheduler, files, defaults.advised)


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
    threads, most = positive_or_none("threads", asked) or machine.default_threads(), machine.most_threads()
    if threads > most:
        log.warning("using %d threads, not %d: this process has no more CPUs", most, threads)
    return min(threads, most)


def checked_budget(least: int | None, most: int | None) -> Budget:
    least, most = positive_or_none("image_min_tokens", least), positive_or_none("image_max_tokens", most)
    if least and most and least > most:
        raise QvlError(f"image_min_tokens ({least}) is above image_max_tokens ({most}); change one of them")
    return Budget(least, most)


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
