"""`qvl.load`."""

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from qvl.api.model import Files, Model
from qvl.engine.caches import PrefixCache, VisionCache
from qvl.engine.memory import MemoryManager
from qvl.engine.runner import ModelRunner
from qvl.engine.scheduler import Scheduler
from qvl.engine.speculative.speculator import Speculator
from qvl.errors import QvlError
from qvl.files.gguf import GgufFile
from qvl.inputs.builder import PromptBuilder
from qvl.inputs.messages import checked_fps, read_turns
from qvl.loading.defaults import default_sampling
from qvl.loading.drafters import load_drafter
from qvl.loading.loader import (
    CACHE_RAM,
    PARALLEL,
    VISION_CACHE_RAM,
    PathName,
    _adapters,
    _cache_bytes,
    _open_pair,
    _template,
    checked_budget,
    checked_cache_type,
    checked_threads,
    positive_or_none,
)
from qvl.loading.pairing import load_paired
from qvl.loading.sources import HubOptions, find_model
from qvl.models.decoder import Decoder
from qvl.models.families import architecture_of
from qvl.models.features import unknown_keys
from qvl.models.normalize import open_model
from qvl.options.checks import checked_integer
from qvl.options.settings import Settings
from qvl.outputs.thinking import ThinkingTags
from qvl.system import machine
from qvl.system.progress import readable_size
from qvl.text.sandbox import RENDERER
from qvl.text.tokenizer import Tokenizer
from qvl_kernels import ISA, Compute

log = logging.getLogger("qvl")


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
    ctx_size = positive_or_none("ctx_size", ctx_size)
    budget = checked_budget(image_min_tokens, image_max_tokens)
    budget = budget._replace(
        video=positive_or_none("video_max_tokens", video_max_tokens), fps=checked_fps("video_fps", video_fps)
    )
    adapters = _adapters(lora)
    parallel = positive_or_none("parallel", parallel) or PARALLEL
    prefix_bytes = _cache_bytes("cache_ram", cache_ram, CACHE_RAM)
    views = VisionCache(_cache_bytes("vision_cache_ram", vision_cache_ram, VISION_CACHE_RAM))

    if not isinstance(draft, str | os.PathLike | None):
        raise QvlError("the draft must be a path, or owner/repo")
    max_draft_tokens = None if draft_max_tokens is None else checked_integer("draft_max_tokens", draft_max_tokens, 0)
    guessing = {"draft_tokens": 0 if max_draft_tokens == 0 else draft_tokens}
    Settings().updated(guessing)

    hub = HubOptions(hf_file, mmproj is None, hf_token, offline)
    draft_source = find_model(draft, HubOptions(None, False, hf_token, offline, as_draft=True)) if draft else None
    source = find_model(model, hub)
    adapters = [*((GgufFile(path), 1.0) for path in source.adapters), *adapters]
    file, projector_file, beside = _open_pair(source, mmproj)
    decoder = Decoder(file, architecture_of(file), compute, cache_types[0], cache_types[1], adapters)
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
    tags = ThinkingTags.of(tokenizer, template, decoder.architecture.thinking_shown_by)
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
        bool(decoder.architecture.rope_axes),
        context_size,
        tags,
        read_turns(source.messages, []) if source.messages else (),
        [each.path for each in beside],
    )
    memory = MemoryManager(str(file.path), mapped, PrefixCache(prefix_bytes, decoder.new_cache), views)
    files = Files(
        file.paths, projector_file.paths if projector_file else [], [(each.path, scale) for each, scale in adapters]
    )
    runner = ModelRunner(
        decoder, projector, drafter, memory, str(file.path), str(projector_file and projector_file.path)
    )
    scheduler = Scheduler(runner, Speculator(drafter, max_draft_tokens, compute.exact), parallel)
    return Model(runner, prompts, defaults.settings.updated(guessing), scheduler, files, defaults.advised)
