"""Normalizes the GGUF files of different converters to one layout, so that the models need to know only that one.

The layout is llama.cpp's: the language model and the projector as two files, with no merged matrices. A normalized file
is a view with other keys and tensor names. Its matrices are the same memory-mapped bytes.
"""

import os

import numpy as np

from qvl.files.gguf import GgufFile
from qvl.models.normalize import ollama
from qvl.models.normalize.merged import unmerged

_OTHER_KINDS = {"imatrix": "an importance matrix, which llama-quantize reads", "vocab": "only a vocabulary"}
_PER_LAYER_KEYS = ("attention.head_count", "attention.head_count_kv", "feed_forward_length")


def open_model(path: str | os.PathLike[str]) -> GgufFile:
    """Open a GGUF file and normalize it."""
    return normalized(GgufFile(path))


def normalized(file: GgufFile) -> GgufFile:
    """Return the normalized view of a language model, a projector or an adapter.

    For a model's file that also holds its vision tower, this is the language model alone.
    """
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
    """Return the vision tower inside a model's file as an mmproj, or None if it has none."""
    return _projector(ollama.projector(file)) if ollama.has_tower(file) else None


def as_projector(file: GgufFile) -> GgufFile:
    """Normalize a file that was given as the mmproj, which may be a whole model with its tower inside."""
    return own_projector(file) or normalized(file)


def _with_one_value_for_all_layers(model: GgufFile) -> GgufFile:
    """Replace each per-layer list by a single value, if its layers agree. Layers that do not use the key have 0."""
    metadata = dict(model.metadata)
    for key in (f"{model.architecture}.{each}" for each in _PER_LAYER_KEYS):
        if isinstance(metadata.get(key), np.ndarray) and len(values := set(metadata[key].tolist()) - {0}) == 1:
            [metadata[key]] = values
    return model.view(metadata, model.tensors)


def _projector(file: GgufFile) -> GgufFile:
    """Normalize an mmproj's keys and tensor names, and split its merged matrices."""
    metadata = dict(file.metadata)
    for limit in ("min_pixels", "max_pixels"):  # as Ollama spells them when it migrates a model to two files
        if metadata.get(f"clip.vision.{limit}") is not None:
            metadata.setdefault(f"clip.vision.image_{limit}", metadata[f"clip.vision.{limit}"])

    # Files from before May 2025 call the MLP's up projection `ffn_down`. Only the shapes show this, not the keys.
    tensors = dict(file.tensors)
    for modality in ("vision", "audio"):
        blocks = f"{modality[0]}.blk."
        if (down := tensors.get(f"{blocks}0.ffn_down.weight")) and _is_up_projection(file, modality, down.shape):
            tensors = {_swapped(name) if name.startswith(blocks) else name: tensor for name, tensor in tensors.items()}
    projector = file.view(metadata, tensors)
    return unmerged(projector, projector)


def _is_up_projection(file: GgufFile, modality: str, shape: tuple[int, ...]) -> bool:
    """Return whether a matrix of this shape maps from the tower's width to another, as an MLP's first layer does."""
    return shape[-1] == file.integer(f"clip.{modality}.embedding_length") != shape[0]


def _swapped(name: str) -> str:
    """Exchange `ffn_up` and `ffn_down` in a tensor's name."""
    return name.replace(".ffn_up.", ".ffn_down.") if ".ffn_up." in name else name.replace(".ffn_down.", ".ffn_up.")
