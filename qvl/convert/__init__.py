"""From a transformers checkpoint to a model and its mmproj, in llama.cpp's format."""

import contextlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from qvl.convert.checkpoint import Checkpoint, read_json, refuse_quantized, refuse_rotated, weight_files
from qvl.convert.eagle3 import eagle3_plan, is_eagle3
from qvl.convert.families.internvl import internvl_plan
from qvl.convert.families.qwen25_omni import omni_plan
from qvl.convert.language import language_plan
from qvl.convert.merged import Merged
from qvl.convert.mixes import mix_named, tower_mix
from qvl.convert.names import split_towers
from qvl.convert.projectors import idefics3_plan, qwen3_plan, qwen_plan
from qvl.convert.writer import GgufPlan, write_plan
from qvl.errors import QvlError
from qvl.files.gguf import GgufFile
from qvl.files.hub import Repository
from qvl.files.plain import check_disk, replacing
from qvl.models.families import EAGLE3, FAMILY_KEY
from qvl.system.machine import default_threads
from qvl.system.progress import run_with_progress

log = logging.getLogger("qvl")

VERSION = 1  # raise it when the same checkpoint would give different files: cached conversions are then made again


class Recipe(NamedTuple):
    architecture: str  # empty if it is that of the language model that the config names
    family: str = ""
    projector_plan: Callable[[Checkpoint, dict[str, str]], GgufPlan] | None = None


RECIPES = {
    "qwen2_vl": Recipe("qwen2vl", "Qwen2-VL", qwen_plan),
    "qwen2_5_vl": Recipe("qwen2vl", "Qwen2.5-VL", qwen_plan),
    "qwen2_5_omni": Recipe("qwen2vl", "Qwen2.5-Omni", omni_plan),
    "qwen2_5_omni_thinker": Recipe("qwen2vl", "Qwen2.5-Omni", omni_plan),
    "qwen3_vl": Recipe("qwen3vl", "Qwen3-VL", qwen3_plan),
    "qwen3_vl_moe": Recipe("qwen3vlmoe", "Qwen3-VL", qwen3_plan),
    "qwen3_5": Recipe("qwen35", "Qwen3.5", qwen3_plan),
    "qwen3_5_moe": Recipe("qwen35moe", "Qwen3.5", qwen3_plan),
    "internvl": Recipe("", "InternVL", internvl_plan),
    "internvl_chat": Recipe("", "InternVL", internvl_plan),
    "qwen2": Recipe("qwen2"),
    "qwen3": Recipe("qwen3"),
    "qwen3_moe": Recipe("qwen3moe"),
    "qwen3_5_text": Recipe("qwen35"),
    "qwen3_5_moe_text": Recipe("qwen35moe"),
    "idefics3": Recipe("llama", "SmolVLM", idefics3_plan),
    "smolvlm": Recipe("llama", "SmolVLM", idefics3_plan),
    "llama": Recipe("llama"),
}


def _recipe(config: dict[str, Any], name: str) -> Recipe:
    if is_eagle3(config):
        return Recipe(EAGLE3)
    kind = str(config.get("model_type"))
    if kind not in RECIPES:
        raise QvlError(f"cannot convert {name}: its model type is {kind!r}, and qvl converts {', '.join(RECIPES)}")
    if RECIPES[kind].architecture:
        return RECIPES[kind]
    inner = (config.get("text_config") or config.get("llm_config") or {}).get("model_type", "qwen2")
    if inner not in ("qwen2", "qwen3", "qwen3_moe"):
        raise QvlError(f"cannot convert {name}: its language model is {inner!r}; choose one that is built on Qwen")
    return RECIPES[kind]._replace(architecture=RECIPES[inner].architecture)


def is_convertible(folder: Path) -> bool:
    """Whether it holds all the weights of a checkpoint of a model that qvl converts."""
    try:
        return _recipe(Checkpoint(folder, folder.name).config, folder.name).architecture != EAGLE3
    except QvlError:
        return False


def download_checkpoint(repository: Repository) -> Path:
    """Its config is checked before its weights are fetched."""
    weights = weight_files(repository.files, repository.fetch)
    if not weights or "config.json" not in repository.files:
        place = f"the cached copy of {repository.name}" if repository.offline else repository.name
        raise QvlError(f"{place} has no model in safetensors form to convert; choose another repository")
    config_path = repository.fetch("config.json")
    config = read_json(config_path)
    refuse_quantized(config, repository.name)
    refuse_rotated(repository.files, repository.name)
    _recipe(config, repository.name)
    small = [
        file
        for file in repository.files
        if "/" not in file and file.endswith((".json", ".jinja", "merges.txt", "tokenizer.model"))
    ]
    for file in small + weights:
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
    """Write the model, then its mmproj if it has one. "auto" keeps the checkpoint's own number type.

    `target` is the model that an EAGLE-3 head is for.
    """
    checkpoint = Merged(folder, name, adapter) if adapter else Checkpoint(folder, name)
    recipe = _recipe(checkpoint.config, name)
    title = Path(name).name + (f"-{adapter.resolve().name}" if adapter else "")
    text, vision = split_towers(checkpoint)
    if recipe.projector_plan and not vision:
        raise checkpoint.error(
            f"it is a {recipe.family} without its vision tower; save the whole model, and convert that"
        )
    if target and recipe.architecture != EAGLE3:
        raise checkpoint.error("it is no EAGLE-3 head, so it has no target; leave out --target")
    try:
        is_head = recipe.architecture == EAGLE3
        plans = {
            title: eagle3_plan(checkpoint, text, target)
            if is_head
            else language_plan(checkpoint, recipe.architecture, text)
        }
        if recipe.projector_plan:
            plans[title].metadata[FAMILY_KEY] = recipe.family
            plans[f"mmproj-{title}"] = recipe.projector_plan(checkpoint, vision)
        typical = text.get("layers.0.mlp.up_proj.weight") or text["fc.weight" if is_head else "embed_tokens.weight"]
    except KeyError as error:
        raise checkpoint.error(f"its config or its tensors lack {error}; download it again") from None
    mix = mix_named(checkpoint.tensors[typical].dtype if outtype == "auto" else outtype)
    mixes = [mix, tower_mix(mix)][: len(plans)]

    paths = [outdir / f"{stem}-{each.name}.gguf" for stem, each in zip(plans, mixes, strict=True)]
    try:
        outdir.mkdir(parents=True, exist_ok=True)
        needed = sum(plan.bytes_in(each) for plan, each in zip(plans.values(), mixes, strict=True))
        check_disk(paths[0], needed, "free some space, or choose another folder")
        with contextlib.ExitStack() as pending:  # neither file is replaced until both are written
            for path, plan, mix, role in zip(paths, plans.values(), mixes, ("model", "mmproj"), strict=False):
                log.info("writing %s", path.name)
                plan.report(mix)
                plan.metadata = {"general.type": role, "general.name": title, **plan.metadata}
                run_with_progress(
                    path.name,
                    write_plan(pending.enter_context(replacing(path)), plan, mix, threads or default_threads()),
                )
    except OSError as error:
        raise QvlError(
            f"cannot write to {outdir}: {error.strerror or error}; free some space, or choose another folder"
        ) from None
    return paths
