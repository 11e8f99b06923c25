"""Normalizes the files of Ollama's own converter, which hold both the language model and, under `v.`, the tower."""

import re
from typing import Any

import numpy as np

from qvl.files.gguf import GgufFile
from qvl.files.tensor import Tensor
from qvl.models.families.qwen2_vl import CLIP_MEAN, CLIP_STD
from qvl.models.families.qwen25_vl import QWEN25_VL
from qvl.models.spec import FAMILY_KEY
from qvl.text.bpe import default_pre_tokenizer
from qvl.text.tokenizer import TokenType

_ARCHITECTURES_WITH_TOWERS = ("qwen25vl", "qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")
_QWEN3_VL_SECTIONS = 24, 20, 20  # the M-RoPE sections, which Ollama does not store
# The tables below map Ollama's names to llama.cpp's.
_TEXT_KEYS = {
    "rope.mrope_section": "rope.dimension_sections",
    "mrope_sections": "rope.dimension_sections",
    "norm_top_k_prob": "expert_weights_norm",
}
_VISION_KEYS = {"shortest_edge": "image_min_pixels", "longest_edge": "image_max_pixels"}  # both are areas, not edges
_TOWER_NAMES = {
    r"patch_embd_0\.weight": "v.patch_embd.weight",
    r"patch_embd_1\.weight": "v.patch_embd.weight.1",
    r"patch_embed\.": "v.patch_embd.",
    r"pos_embed\.": "v.position_embd.",
    r"merger\.(ln_q|norm)\.": "v.post_ln.",
    r"merger\.(mlp\.0|linear_fc1)\.": "mm.0.",
    r"merger\.(mlp\.2|linear_fc2)\.": "mm.2.",
    r"(blk\.\d+)\.norm(\d)\.": r"v.\1.ln\2.",
    r"(blk\.\d+)\.mlp\.linear_fc1\.": r"v.\1.ffn_up.",
    r"(blk\.\d+)\.mlp\.linear_fc2\.": r"v.\1.ffn_down.",
}
_MTP_NORMS = {"pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "norm": "shared_head_norm"}


def has_tower(file: GgufFile) -> bool:
    """Return whether this is a model's file with its vision tower inside."""
    return file.architecture in _ARCHITECTURES_WITH_TOWERS and any(name.startswith("v.") for name in file.tensors)


def _tower_tensors(file: GgufFile) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in file.tensors.items() if name.startswith("v.")} if has_tower(file) else {}


def _bytes_in(tensors: dict[str, Tensor]) -> int:
    return sum(tensor.data.size for tensor in tensors.values())


def _deepstack_blocks(file: GgufFile) -> list[int]:
    """Return the indices of the tower's blocks that give deepstack features."""
    key = f"{file.architecture}.vision.deepstack_visual_indexes"
    return file.array(key)[:256].tolist() if key in file.metadata else []


def language_model(file: GgufFile) -> GgufFile:
    """Return a view of the language model alone, with llama.cpp's keys and tensor names.

    Files from other converters have nothing that this changes.
    """
    old = file.architecture
    new = "qwen2vl" if old == "qwen25vl" else old
    keys = {key.removeprefix(f"{old}."): value for key, value in file.metadata.items() if key.startswith(f"{old}.")}
    keys = {key: value for key, value in keys.items() if not key.startswith("vision.")}
    for theirs, ours in _TEXT_KEYS.items():
        if theirs in keys:
            keys.setdefault(ours, keys.pop(theirs))
    if old in ("qwen3vl", "qwen3vlmoe") and f"{old}.vision.block_count" in file.metadata:
        keys.setdefault("rope.dimension_sections", np.array(_QWEN3_VL_SECTIONS))
        keys.setdefault("n_deepstack_layers", len(_deepstack_blocks(file)))

    tower = _tower_tensors(file)
    tensors = {
        re.sub(r"\.ssm_dt$", ".ssm_dt.bias", name): tensor
        for name, tensor in file.tensors.items()
        if name not in tower and not name.startswith("mtp.")
    }
    if "nextn_predict_layers" not in keys and (block := _mtp_block(file)):
        tensors |= block
        keys |= {"block_count": keys["block_count"] + 1, "nextn_predict_layers": 1}

    metadata = {key: value for key, value in file.metadata.items() if not key.startswith(f"{old}.")}
    metadata |= {f"{new}.{key}": value for key, value in keys.items()} | {"general.architecture": new}
    if old == "qwen25vl":
        metadata[FAMILY_KEY] = QWEN25_VL.name
    return file.view(metadata | _tokenizer_keys(file), tensors, file.size - _bytes_in(tower))


def _tokenizer_keys(file: GgufFile) -> dict[str, Any]:
    """Return the tokenizer's keys that need correcting: the pre-tokenizer, and the types of padding tokens."""
    keys: dict[str, Any] = {}
    if has_tower(file) and file.text("tokenizer.ggml.pre", "") == "default":  # Ollama picks it by architecture
        keys["tokenizer.ggml.pre"] = default_pre_tokenizer(file.architecture)
    tokens = file.metadata.get("tokenizer.ggml.tokens")
    types = file.metadata.get("tokenizer.ggml.token_type")
    if isinstance(tokens, list) and isinstance(types, np.ndarray):
        # Ids without a token are filled with "[PADn]", which must not match text that a user writes.
        added = np.flatnonzero(types[: len(tokens)] == TokenType.USER_DEFINED).tolist()
        types = keys["tokenizer.ggml.token_type"] = types.copy()
        types[[token for token in added if re.fullmatch(r"\[PAD\d+\]", tokens[token])]] = TokenType.UNUSED
    return keys


def _mtp_block(file: GgufFile) -> dict[str, Tensor]:
    """Return the tensors of the multi-token prediction (MTP) block, renamed as the block after the last layer.

    The model runs without it. It is left out if its experts are stored one by one, because stacking would copy them.
    """
    names = [name for name in file.tensors if name.startswith("mtp.")]
    if "mtp.fc.weight" not in names or any(".experts." in name for name in names):
        return {}
    block = f"blk.{file.integer(f'{file.architecture}.block_count')}."
    tensors = {name.replace("mtp.layers.0.", block): file.tensors[name] for name in names if ".layers.0." in name}
    tensors[f"{block}nextn.eh_proj.weight"] = file.tensors["mtp.fc.weight"]
    for theirs, ours in _MTP_NORMS.items():  # Qwen3.5's norms scale by 1 + weight; Ollama adds the 1 to all but these
        if f"mtp.{theirs}.weight" in file:
            weight = file.tensor(f"mtp.{theirs}.weight").floats()
            tensors[f"{block}nextn.{ours}.weight"] = Tensor.from_floats(weight + 1)
    return tensors


def projector(file: GgufFile) -> GgufFile:
    """Return a view of the file's vision tower as a llama.cpp mmproj. The file must have a tower."""
    prefix = f"{file.architecture}.vision."
    is_qwen25 = file.architecture == "qwen25vl"
    keys: dict[str, Any] = {
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": np.array(CLIP_MEAN if is_qwen25 else [0.5] * 3),
        "image_std": np.array(CLIP_STD if is_qwen25 else [0.5] * 3),
    }
    for key, value in file.metadata.items():
        # Ollama writes zero or an empty array for a value that it lacks.
        is_unset = not value.size if isinstance(value, np.ndarray) else not value
        if key.startswith(prefix) and not is_unset:
            keys[_VISION_KEYS.get(key.removeprefix(prefix), key.removeprefix(prefix))] = value
    deepstack = _deepstack_blocks(file)
    blocks = file.integer(f"{prefix}block_count", maximum=1 << 12)
    keys["is_deepstack_layers"] = np.isin(np.arange(blocks), deepstack)

    renames = _TOWER_NAMES | {
        rf"deepstack_merger\.{number}\.(?:linear_)?": f"v.deepstack.{block}." for number, block in enumerate(deepstack)
    }
    tower = _tower_tensors(file)
    tensors = {_renamed(name, renames): tensor for name, tensor in tower.items()}
    if "v.patch_embed.weight" in tower:
        tensors |= _patch_kernels(file)
    metadata = {f"clip.vision.{key}": value for key, value in keys.items()}
    metadata["general.architecture"] = "clip"
    metadata["clip.projector_type"] = "qwen2.5vl_merger" if is_qwen25 else "qwen3vl_merger"
    return file.view(metadata, tensors, _bytes_in(tower))


def _renamed(name: str, renames: dict[str, str]) -> str:
    """Rename a tower's tensor by the first pattern that matches after its `v.` prefix."""
    for pattern, replacement in renames.items():
        if found := re.match(rf"v\.{pattern}", name):
            return found.expand(replacement) + name[found.end() :]
    return name


def _patch_kernels(file: GgufFile) -> dict[str, Tensor]:
    """Split the patch embedding, [width * colour, frame, y, x], into a [width, colour, y, x] for each of 2 frames."""
    whole = file.tensor("v.patch_embed.weight")
    if len(whole.shape) != 4 or whole.shape[0] % 3 or whole.shape[1] != 2:
        raise file.unsupported(f"tensor v.patch_embed.weight has the shape {whole.shape}")
    shape = whole.shape[0] // 3, 3, *whole.shape[2:]
    first, second = (frame._replace(shape=shape) for frame in whole.split([1, 1], axis=1))
    return {"v.patch_embd.weight": first, "v.patch_embd.weight.1": second}
