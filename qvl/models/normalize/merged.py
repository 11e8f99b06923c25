"""Splits merged (fused) matrices, such as `attn_qkv`, by rows into the separate ones that the layers load."""

import re

from qvl.files.gguf import GgufFile

_MERGED = re.compile(
    r"(?P<block>(?:[av]\.)?blk\.\d+)\.(?P<matrix>attn_qkv|attn_qkv_gate|ssm_beta_alpha|ffn_gate_up_exps)\.(?P<suffix>.*)"
)
_SHARED_SUFFIXES = ("scale", "input_scale", "weight.lora_a")  # tensors with these suffixes go whole to each part


def _part_heights(model: GgufFile, block: str, matrix: str, rows: int) -> dict[str, int]:
    """Return the name and the row count of each part of a merged matrix, in order, or {} if it stays whole."""
    if matrix == "ssm_beta_alpha":
        return dict.fromkeys(("ssm_beta", "ssm_alpha"), rows // 2)
    if matrix == "ffn_gate_up_exps":
        return dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), rows // 2)
    if model.is_projector:
        return dict.fromkeys(("attn_q", "attn_k", "attn_v"), rows // 3)
    if recurrent_output := model.tensors.get(f"{block}.ssm_out.weight"):  # DeltaNet convolves its attn_qkv as one
        values = recurrent_output.shape[-1]
        return {"attn_qkv": rows - values, "attn_gate": values} if matrix == "attn_qkv_gate" else {}
    prefix = model.architecture
    heads = model.integer(f"{prefix}.attention.head_count")
    head_size = model.integer(f"{prefix}.attention.key_length", model.integer(f"{prefix}.embedding_length") // heads)
    kv_rows = model.integer(f"{prefix}.attention.head_count_kv", heads) * head_size
    return {"attn_q": rows - 2 * kv_rows, "attn_k": kv_rows, "attn_v": kv_rows} if matrix == "attn_qkv" else {}


def unmerged(file: GgufFile, model: GgufFile) -> GgufFile:
    """Return a view of `file` with its merged matrices split. `file` is `model` itself, or a LoRA adapter for it.

    A matrix that cannot be split keeps its name, and the loader then refuses it by that name.
    """
    tensors = dict(file.tensors)
    for name, tensor in file.tensors.items():
        if not (found := _MERGED.fullmatch(name)):
            continue
        block, matrix, suffix = found.groups()
        weight = file.tensors.get(f"{block}.{matrix}.weight") or file.tensors.get(f"{block}.{matrix}.weight.lora_b")
        if not weight or len(weight.shape) < 2:
            continue
        rows = weight.shape[-2]
        heights = _part_heights(model, block, matrix, rows)
        names = [f"{block}.{part}.{suffix}" for part in heights]
        if sum(heights.values()) != rows or min(heights.values(), default=0) < 1 or any(map(file.__contains__, names)):
            continue
        if suffix in _SHARED_SUFFIXES:
            parts = [tensor] * len(names)
        elif tensor is weight:
            parts = tensor.split([*heights.values()], axis=len(tensor.shape) - 2)
        elif suffix == "bias" and tensor.shape == (rows,) and tensor.data.size % rows == 0:
            parts = tensor.split([*heights.values()], axis=0)
        else:
            continue
        del tensors[name]
        tensors.update(zip(names, parts, strict=True))
    return file.view(file.metadata, tensors)
