"""Describes a GGUF file from its header alone, and estimates the memory that running it takes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

from qvl.engine.memory import working_bytes
from qvl.errors import QvlError
from qvl.files.gguf import GgufFile, quantization_name
from qvl.loading.pairing import fitting_neighbours, load_paired
from qvl.media.pictures import Picture
from qvl.media.sizes import Size
from qvl.models.decoder import Decoder
from qvl.models.families import FAMILIES, architecture_of, load_projector, projector_types
from qvl.models.normalize import as_projector, normalized, own_projector
from qvl.models.spec import FAMILY_KEY
from qvl.options.budget import TokenBudget
from qvl.text.tokenizer import tokenizer_kind
from qvl_kernels import Compute

PROGRAM_BYTES = 300 << 20  # Python, Numba, the kernels and a large vocabulary
# The GGUF key of each reported hyperparameter, without the architecture's prefix.
_HYPERPARAMETERS = {
    "layers": "block_count",
    "width": "embedding_length",
    "heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
    "draft_layers": "nextn_predict_layers",
    "experts": "expert_count",
    "experts_used": "expert_used_count",
    "recurrent_heads": "ssm.time_step_rank",
    "context_length": "context_length",
    "patch_size": "patch_size",
}


@dataclass(frozen=True)
class Workload:
    """The context length, picture size and options that memory is estimated for."""

    context: int | None
    picture: Size
    budget: TokenBudget
    compute: Compute
    key_type: str
    value_type: str


def _tensors(file: GgufFile) -> Iterator[dict[str, Any]]:
    for name, tensor in file.tensors.items():
        yield {"name": name, "shape": tensor.shape, "type": tensor.type_name, "bytes": tensor.data.size or None}


def _outline(file: GgufFile, view: GgufFile) -> dict[str, Any]:
    """Return the facts that any GGUF file has, even one that qvl cannot run.

    Tensors are listed as `file` stores them. Hyperparameters come from `view`, its normalized form.
    """
    tensors = [*_tensors(file)]
    types: dict[str, dict[str, int]] = {}
    for tensor in tensors:
        totals = types.setdefault(tensor["type"], {"tensors": 0, "bytes": 0})
        totals["tensors"] += 1
        totals["bytes"] += tensor["bytes"] or 0
    architecture = file.text("general.architecture", "none")
    prefix = "clip.vision" if architecture == "clip" else view.text("general.architecture", "")
    hyperparameters = {name: view.metadata.get(f"{prefix}.{key}") for name, key in _HYPERPARAMETERS.items()}
    hyperparameters = {name: value if type(value) is int else None for name, value in hyperparameters.items()}
    if hyperparameters["layers"] and hyperparameters["draft_layers"]:
        hyperparameters["layers"] -= hyperparameters["draft_layers"]
    texts = {"name": "general.name", "tokenizer": "tokenizer.ggml.model", "chat_template": "tokenizer.chat_template"}
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    return {
        "path": str(file.path),
        "kind": "adapter" if file.is_adapter else "projector" if architecture == "clip" else "model",
        "architecture": architecture,
        "family": None,
        "quantization": quantization_name(file.file_type),
        "bytes": file.size,
        "parts": len(file.paths),
        "parameters": sum(math.prod(tensor["shape"]) for tensor in tensors),
        **hyperparameters,
        **{name: file.text(key, "") or None for name, key in texts.items()},
        "vocabulary": len(tokens) if isinstance(tokens, list) else None,
        "types": types,
        "tensors": tensors,
    }


def _memory(model: GgufFile, decoder: Decoder, mmproj: GgufFile | None, workload: Workload) -> dict[str, Any]:
    """Estimate the bytes that the workload needs: weights, KV cache, working buffers and the program itself."""
    context = workload.context or min(decoder.context_length, 8192)
    projector = None
    view_tokens = 0
    facts: dict[str, Any] = {"context": context, "mmproj": None, "picture": None}
    if mmproj:
        projector = load_paired(model, mmproj, workload.compute)
        layout = projector.layout_image(Picture("", workload.picture, b"", cast(Any, None)), workload.budget)
        view_tokens = max(view.tokens for view in layout.views)
        facts |= {
            "mmproj": str(mmproj.path),
            "picture": {"size": workload.picture, "read_at": layout.size, "tokens": layout.tokens},
        }
    parts = {
        "weights": model.size + (mmproj.size if mmproj else 0),
        "kv_cache": decoder.new_cache().bytes_to_hold(context, checkpoint_hints=range(0, context, 1 + context // 64)),
        "working": working_bytes(decoder, projector, context, view_tokens),
        "program": PROGRAM_BYTES,
    }
    return facts | parts | {"total": sum(parts.values())}


def inspect(stored: GgufFile, mmproj: GgufFile | None, workload: Workload) -> dict[str, Any]:
    """Return the facts that `qvl inspect` prints. If qvl cannot run the file, "fault" gives the reason.

    Without `mmproj`, a model's memory counts the vision tower inside it, or the first projector in its folder that
    fits.
    """
    unknown = {"fault": None, "fits": None, "memory": None}
    try:
        file = normalized(stored)
    except QvlError as error:
        return _outline(stored, stored) | unknown | {"fault": str(error)}
    facts = _outline(stored, file) | unknown
    try:
        if file.is_projector:
            projector = load_projector(file, workload.compute)
            facts["family"] = projector.family.name
            architectures = tuple(each.name for each in projector.family.architectures)
            facts["fits"] = {
                "architecture": architectures[0],
                "architectures": architectures,
                "width": projector.output_width,
            }
        elif not file.is_adapter:
            decoder = Decoder(file, architecture_of(file), workload.compute, workload.key_type, workload.value_type)
            tokens = file.texts("tokenizer.ggml.tokens")
            tokenizer_kind(file)  # raises if the tokenizer is not supported
            families = [each for each in FAMILIES if each.fits(file.architecture) and each.image_token in tokens]
            kinds = projector_types(families)
            names = [each.name for each in families if kinds[0] in each.projector_types]
            facts["family"] = file.text(FAMILY_KEY, "") or " or ".join(names) or None
            facts["fits"] = {"projector_types": kinds, "width": decoder.width} if kinds else None
        own = own_projector(stored)
        fitting = [own] if own else fitting_neighbours(file) if facts["fits"] else []
        if mmproj and not fitting:  # it came with the model, from a repository or a store
            load_paired(file, as_projector(mmproj), workload.compute)
            fitting = [mmproj]
        if facts["fits"]:
            facts["fits"]["files"] = [str(each.path) for each in fitting]
        if facts["kind"] == "model":
            facts["memory"] = _memory(
                file, decoder, as_projector(mmproj) if mmproj else next(iter(fitting), None), workload
            )
    except QvlError as error:
        facts["fault"] = str(error)
    return facts
