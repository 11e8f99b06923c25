"""Presents every writer's GGUF in one form, so that the models know only that one.

The form is llama.cpp's: a language model and a projector as two files, with no merged matrices. A normalized file is a
view with other keys and tensor names. Its matrices are the same memory-mapped bytes.
"""

import os

import numpy as np

from qvl.files.gguf import GgufFile
from qvl.models.normalize import ollama
from qvl.models.normalize.merged import unmerged

_OTHER_KINDS = {"imatrix": "an importance matrix, which llama-quantize reads", "vocab": "only a vocabulary"}
_PER_LAYER_KEYS = ("attention.head_count", "attention.head_count_kv", "feed_forward_length")


def open_model(path: str | os.PathLike[str]) -> GgufFile:
    return normalized(GgufFile(path))


def normalized(file: GgufFile) -> GgufFile:
    """The file as a language model, a projector or an adapter. Of a model with its tower inside, the language model."""
    kind = file.text("general.type", "") if file.tensors else "vocab"
    if kind in _OTHER_KINDS:
        raise file.error(f"it holds {_OTHER_KINDS[kind]}; give a model's own GGUF file")
    if file.is_adapter:
        return file
    if file.is_projector:
        return _projector(file)
    model = _with_one_value_for_all_layers(ollama.language_model(file))
    return unmerged(model, model)


def own_projector(file: GgufFile) -> GgufFile | None:
    """The tower inside a model's file, if it has one."""
    return _projector(ollama.projector(file)) if ollama.has_tower(file) else None


def as_projector(file: GgufFile) -> GgufFile:
    """A file that was given as the mmproj."""
    return own_projector(file) or normalized(file)


def _with_one_value_for_all_layers(model: GgufFile) -> GgufFile:
    """Some keys may be lists with a value for each layer, and 0 for the layers that have no use for it."""
    metadata = dict(model.metadata)
    for key in (f"{model.architecture}.{each}" for each in _PER_LAYER_KEYS):
        if isinstance(metadata.get(key), np.ndarray) and len(values := set(metadata[key].tolist()) - {0}) == 1:
            [metadata[key]] = values
    return model.view(metadata, model.tensors)


def _projector(file: GgufFile) -> GgufFile:
    metadata = dict(file.metadata)
    for limit in ("min_pixels", "max_pixels"):  # as Ollama spells them when it migrates a model to two files
        if metadata.get(f"clip.vision.{limit}") is not None:
            metadata.setdefault(f"clip.vision.image_{limit}", metadata[f"clip.vision.{limit}"])

    # Files from before May 2025 call the first layer `ffn_down`. Their keys do not tell; the shapes do.
    tensors = dict(file.tensors)
    for sense in ("vision", "audio"):
        blocks = f"{sense[0]}.blk."
        if (down := tensors.get(f"{blocks}0.ffn_down.weight")) and _is_first_layer(file, sense, down.shape):
            tensors = {_swapped(name) if name.startswith(blocks) else name: each for name, each in tensors.items()}
    projector = file.view(metadata, tensors)
    return unmerged(projector, projector)


def _is_first_layer(file: GgufFile, sense: str, shape: tuple[int, ...]) -> bool:
    return shape[-1] == file.integer(f"clip.{sense}.embedding_length") != shape[0]


def _swapped(name: str) -> str:
    return name.replace(".ffn_up.", ".ffn_down.") if ".ffn_up." in name else name.replace(".ffn_down.", ".ffn_up.")
