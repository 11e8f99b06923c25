"""`load_engine`: opens a model's files, checks all that can be checked before any long work, and builds the engine."""

import logging
import math
import os
from collections.abc import Mapping
from typing import Any, Literal

from qvl.engine.caches import PrefixCache, VisionCache
from qvl.engine.engine import Engine
from qvl.engine.info import ModelFacts, ModelFiles, ModelInfo, VisionInfo
from qvl.engine.memory import MemoryManager
from qvl.engine.runner import ModelRunner
from qvl.engine.scheduler import Scheduler
from qvl.engine.speculative.speculator import Speculator
from qvl.errors import QvlError
from qvl.files.gguf import GgufFile
from qvl.files.plain import exists, user_path
from qvl.inputs.builder import PromptBuilder
from qvl.inputs.messages import read_turns
from qvl.loading.checks import (
    check_paths,
    checked_budget,
    checked_cache_bytes,
    checked_cache_type,
    checked_draft_tokens,
    checked_prune_tolerance,
    checked_threads,
    positive_or_none,
)
from qvl.loading.defaults import default_sampling
from qvl.loading.drafters import load_drafter
from qvl.loading.pairing import check_roles, fitting_neighbours, load_paired, name_mismatch
from qvl.loading.sources import HubOptions, find_model
from qvl.loading.stores.source import Source
from qvl.models.decoder import Decoder
from qvl.models.families import architecture_of
from qvl.models.features import unknown_keys
from qvl.models.normalize import as_projector, normalized, open_model, own_projector
from qvl.models.vision.projector import Projector
from qvl.options.checks import checked_number
from qvl.options.loading import CACHE_RAM, PARALLEL, PRECISIONS, VISION_CACHE_RAM, LoadOptions, PathName
from qvl.outputs.thinking import START, ThinkingTags
from qvl.system import machine
from qvl.system.notices import note
from qvl.system.progress import readable_size
from qvl.text.sandbox import RENDERER
from qvl.text.template import CHATML, THINKING_CHATML, ChatTemplate
from qvl.text.tokenizer import Tokenizer
from qvl_kernels import ISA, Compute

log = logging.getLogger("qvl")


def load_engine(options: LoadOptions) -> Engine:
    """Find and open the files that `options` name, and build an engine. Bad options fail before any download."""
    check_paths(options)
    if options.precision not in PRECISIONS:
        raise QvlError(f"precision is {options.precision!r}; choose 'fast', 'fastest' or 'exact'")
    threads = checked_threads(options.threads)
    more = machine.efficiency_threads() if positive_or_none("threads", options.threads) is None else 0
    compute = Compute(threads, options.precision == "exact", options.precision == "fastest", more_threads=more)
    key_type = checked_cache_type(options.cache_type_k, compute.exact)
    value_type = checked_cache_type(options.cache_type_v, compute.exact)
    ctx_size = positive_or_none("ctx_size", options.ctx_size)
    budget = checked_budget(options)
    prune_tolerance = checked_prune_tolerance(options)
    adapters = _open_adapters(options.lora)
    parallel = positive_or_none("parallel", options.parallel) or PARALLEL
    prefix_cache_bytes = checked_cache_bytes("cache_ram", options.cache_ram, CACHE_RAM)
    vision_cache_bytes = checked_cache_bytes("vision_cache_ram", options.vision_cache_ram, VISION_CACHE_RAM)
    draft_tokens, max_draft_tokens = checked_draft_tokens(options)

    # Find the files, which may download them.
    unquantized = options.unquantized or compute.exact
    hub = HubOptions(
        options.hf_file, options.mmproj is None, options.hf_token, options.offline, unquantized=unquantized
    )
    draft_hub = hub._replace(file=None, with_projector=False, as_draft=True)
    draft_source = find_model(options.draft, draft_hub) if options.draft else None
    source = find_model(options.model, hub)
    adapters = [*((GgufFile(path), 1.0) for path in source.adapters), *adapters]
    file, mmproj, beside = _open_pair(source, options.mmproj)
    name = str(file.path)

    # Load the model's parts.
    decoder = Decoder(file, architecture_of(file), compute, key_type, value_type, adapters)
    if unknown := unknown_keys(file):
        log.warning("%s has keys that qvl does not know, so its answers may be wrong: %s", name, ", ".join(unknown))
    RENDERER.start()  # the template's sandbox starts while the tokenizer is built
    tokenizer = Tokenizer(file)
    if len(tokenizer) != decoder.vocabulary:
        raise file.unsupported(f"it has {len(tokenizer)} tokens and {decoder.vocabulary} embeddings")
    projector = load_paired(file, mmproj, compute) if mmproj else None
    if projector and prune_tolerance is not None and not projector.can_prune:
        raise QvlError(
            f"{projector.family.name} cannot prune patches, only Qwen3-VL and Qwen3.5 can; leave out --prune-patches"
        )
    template = _template(file, source, tokenizer, options.chat_template)
    thinking_tags = ThinkingTags.of(tokenizer, template, decoder.architecture.thinking_shown_by)
    defaults = default_sampling(file, source, template, thinking_tags)
    draft_file = open_model(draft_source.model) if draft_source else None
    drafter = load_drafter(file, decoder, draft_file) if draft_file or draft_tokens != 0 else None

    context_size = ctx_size or decoder.context_length
    if context_size > decoder.context_length:
        log.warning("%s was trained for %d tokens, and may answer badly beyond them", name, decoder.context_length)
    weight_bytes = sum(each.size for each in (file, mmproj, draft_file) if each)
    _warn_if_slow(name, weight_bytes)

    # Put the engine together.
    prompts = PromptBuilder(
        model_name=name,
        tokenizer=tokenizer,
        template=template,
        projector=projector,
        budget=budget,
        grid_positions=bool(decoder.architecture.rope_axes),
        context_size=context_size,
        thinking_tags=thinking_tags,
        preamble=read_turns(source.messages) if source.messages else (),
        projectors_beside=[each.path for each in beside],
        projector_doubt=name_mismatch(file, beside[0]) if beside else "",
        prune_tolerance=prune_tolerance,
    )
    prefix_cache = PrefixCache(prefix_cache_bytes, decoder.new_cache)
    memory = MemoryManager(name, weight_bytes, prefix_cache, VisionCache(vision_cache_bytes))
    runner = ModelRunner(decoder, projector, drafter, memory, name, str(mmproj and mmproj.path))
    mapped = filter(None, [file, mmproj, draft_file, *(each for each, _ in adapters)])
    stamps = [stamp for each in mapped for stamp in each.stamps]
    scheduler = Scheduler(runner, Speculator(drafter, max_draft_tokens, compute.exact), parallel, stamps)
    other_paths = [each.path for each in (draft_file, *beside) if each]
    adapter_paths = [(each.path, scale) for each, scale in adapters]
    facts = ModelFacts(
        architecture=decoder.architecture.name,
        parameters=sum(math.prod(each.shape) for each in file.tensors.values()),
        file_type=file.file_type,
        bytes=weight_bytes,
        modified=file.path.stat().st_mtime,
        chat_template=template.source,
        thinks=bool(thinking_tags and template.mentions(START)),
        media=[*projector.family.media_tokens] if projector else [],
    )
    info = ModelInfo(
        name=name,
        titles=[file.text("general.name", ""), source.name, file.path.name],
        options=options,
        facts=facts,
        files=ModelFiles(file.paths, mmproj.paths if mmproj else [], adapter_paths, stamps, other_paths),
        context_size=context_size,
        parallel=parallel,
        sequence_bytes=decoder.new_cache().bytes_to_hold(1),
        budget=budget,
        vision=_vision_info(projector) if projector else None,
        preamble=prompts.preamble,
        advised_settings=defaults.advised,
    )
    return Engine(info, defaults.settings.updated({"draft_tokens": draft_tokens}), prompts, runner, scheduler)


def _vision_info(projector: Projector) -> VisionInfo:
    pixels_per_token = projector.tower.patch**2 * projector.patches_per_token
    return VisionInfo(projector.family, pixels_per_token, int(projector.max_tokens))


def _warn_if_slow(name: str, weight_bytes: int) -> None:
    if weight_bytes > (available := machine.available_memory()):
        sizes = readable_size(weight_bytes), readable_size(available)
        log.warning(
            "%s takes %s and %s of memory is free, so it will be very slow; a smaller one would fit", name, *sizes
        )
    if ISA.name == "portable":
        log.warning("this CPU has neither AVX2 nor NEON with dot product, so the slower portable kernels are used")


def _open_pair(
    source: Source, mmproj: PathName | Literal[False] | None
) -> tuple[GgufFile, GgufFile | None, list[GgufFile]]:
    """Open the model and its projector. If nothing names a projector, also return those beside it that fit."""
    whole = GgufFile(source.model)
    model = normalized(whole)
    named = source.projector if mmproj is None else mmproj
    projector = as_projector(GgufFile(named)) if named else own_projector(whole) if mmproj is None else None
    check_roles(model, projector)
    beside = fitting_neighbours(model) if mmproj is None and not projector else []
    return model, beside[0] if len(beside) == 1 else projector, beside


def _open_adapters(lora: Any) -> list[tuple[GgufFile, float]]:
    """Open the LoRA adapters that the `lora` option names, and return each with its scale."""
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


def _template(file: GgufFile, source: Source, tokenizer: Tokenizer, given: str | None) -> ChatTemplate:
    """Return the chat template: the given one, or else the file's, or else ChatML."""
    if given not in (None, "chatml") and not (isinstance(given, str) and ("{{" in given or "{%" in given)):
        raise QvlError(f"the chat template {str(given)[:40]!r} is not Jinja; give a template's text, or 'chatml'")
    ollama_uses_chatml = "<|im_start|>" in source.go_template
    if given is None and "tokenizer.chat_template" not in file.metadata:
        if not (source.thinks or ollama_uses_chatml):
            log.warning("%s has no chat template, so ChatML is used; --chat-template-file gives another", file.path)
    elif given is None and not ollama_uses_chatml and source.go_template.strip() not in ("", "{{ .Prompt }}"):
        note(f"Ollama's template for {source.name} is in Go's language, so the file's own is used", logging.INFO)
    fallback = THINKING_CHATML if source.thinks else CHATML
    text = CHATML if given == "chatml" else given or file.text("tokenizer.chat_template", fallback)
    bos, eos = ("" if token is None else tokenizer.tokens[token] for token in (tokenizer.bos, tokenizer.eos))
    return ChatTemplate(text, "the given chat template" if given else f"the chat template of {file.path}", bos, eos)
