"""Converts a transformers checkpoint to a GGUF model and its mmproj file, in llama.cpp's format.

Each file is first described by a `GgufPlan`: its metadata, and tensors that are read only when they are written.
"""

from pathlib import Path

from qvl.convert.card import CARD_FILE, card_keys
from qvl.convert.checkpoint import Checkpoint, read_json, refuse_quantized, refuse_rotated, weight_files
from qvl.convert.eagle3 import eagle3_plan, is_eagle3
from qvl.convert.families import DECODER_CONVERSIONS, identify
from qvl.convert.language import POOLING_FILE, language_plan
from qvl.convert.merged import Merged
from qvl.convert.mixes import mix_named, tower_mix
from qvl.convert.names import split_towers
from qvl.convert.writer import write_files
from qvl.errors import QvlError
from qvl.files.gguf import GgufFile
from qvl.files.hub import Repository
from qvl.models.spec import FAMILY_KEY
from qvl.system.machine import default_threads

# Raise the version when the same checkpoint would give a different model. Cached conversions are then made again.
VERSION = 2


def is_convertible(folder: Path) -> bool:
    """Return whether a folder holds a complete checkpoint of a model that qvl converts. EAGLE-3 heads do not count."""
    try:
        config = Checkpoint(folder, folder.name).config
        identify(config, folder.name)
    except QvlError:
        return False
    return not is_eagle3(config)


def download_checkpoint(repository: Repository) -> Path:
    """Download a repository's checkpoint and return its folder. The config is checked before fetching any weights."""
    weights = weight_files(repository.files, repository.fetch)
    if not weights or "config.json" not in repository.files:
        place = f"the cached copy of {repository.name}" if repository.offline else repository.name
        raise QvlError(f"{place} has no model in safetensors form to convert; choose another repository")
    config_path = repository.fetch("config.json")
    config = read_json(config_path)
    refuse_quantized(config, repository.name)
    refuse_rotated(repository.files, repository.name)
    if not is_eagle3(config):
        identify(config, repository.name)
    endings = ".json", ".jinja", "merges.txt", "tokenizer.model"
    config_files = [
        file
        for file in repository.files
        if file in (POOLING_FILE, CARD_FILE) or ("/" not in file and file.endswith(endings))
    ]
    for file in config_files + weights:
        repository.fetch(file)
    return config_path.parent


def convert(
    folder: Path,
    name: str,
    outdir: Path,
    outtype: str,
    adapter: Path | None = None,
    threads: int | None = None,
    target: GgufFile | None = None,
) -> list[Path]:
    """Write a checkpoint as a GGUF model, then its mmproj if it has a vision tower, and return the files' paths.

    `name` identifies the checkpoint in messages and file names. `outtype` names a `Mix`, or is "auto" to keep the
    checkpoint's dtype. `adapter` is a PEFT adapter to merge in. `target` is the model that an EAGLE-3 head drafts for.
    """
    checkpoint = Merged(folder, name, adapter) if adapter else Checkpoint(folder, name)
    architecture, converter = (None, None) if is_eagle3(checkpoint.config) else identify(checkpoint.config, name)
    title = Path(name).name + (f"-{adapter.resolve().name}" if adapter else "")
    text, vision = split_towers(checkpoint)
    if converter and not vision:
        raise checkpoint.error(
            f"it is a {converter.family.name} without its vision tower; save the whole model, and convert that"
        )
    if target and architecture:
        raise checkpoint.error("it is no EAGLE-3 head, so it has no target; leave out --target")
    try:
        if architecture:
            plans = {title: language_plan(checkpoint, architecture.name, DECODER_CONVERSIONS[architecture], text)}
        else:
            plans = {title: eagle3_plan(checkpoint, text, target)}
        if converter:
            plans[title].metadata[FAMILY_KEY] = converter.family.name
            plans[f"mmproj-{title}"] = converter.plan_projector(checkpoint, vision)
        # The dtype of this large matrix is taken as the checkpoint's dtype.
        typical = (
            text.get("layers.0.mlp.up_proj.weight") or text["embed_tokens.weight" if architecture else "fc.weight"]
        )
    except KeyError as error:
        raise checkpoint.error(f"its config or its tensors lack {error}; download it again") from None
    mix = mix_named(checkpoint.tensors[typical].dtype if outtype == "auto" else outtype)

    card = card_keys(checkpoint)
    files = {}
    for (stem, plan), own, role in zip(plans.items(), (mix, tower_mix(mix)), ("model", "mmproj"), strict=False):
        plan.metadata = {"general.type": role, "general.name": title, **card, **plan.metadata}
        files[outdir / f"{stem}-{own.name}.gguf"] = plan.in_mix(own)
    try:
        outdir.mkdir(parents=True, exist_ok=True)
        write_files(files, threads or default_threads())
    except OSError as error:
        raise QvlError(
            f"cannot write to {outdir}: {error.strerror or error}; free some space, or choose another folder"
        ) from None
    return [*files]
