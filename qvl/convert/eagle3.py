"""Converts EAGLE-3 heads, which propose draft tokens for speculative decoding.

A head's checkpoint calls itself a Llama, and says little about the target model that it drafts for.
"""

from typing import Any

import numpy as np

from qvl.convert.checkpoint import Checkpoint
from qvl.convert.language import DECODER_NAMES, permute_qk_for_rope, rope_keys
from qvl.convert.mixes import Type
from qvl.convert.names import in_block_order, in_blocks, renamed
from qvl.convert.plan import GgufPlan, PlannedTensor
from qvl.files.gguf import GgufFile
from qvl.models.draft_heads import TARGET_KEY, default_taps
from qvl.models.layers.config import DecoderConfig
from qvl.models.normalize import normalized
from qvl.models.spec import EAGLE3

_NAMES = DECODER_NAMES | {"fc": "fc"} | in_blocks("layers", "blk", {"hidden_norm": "attn_norm_2"})


def is_eagle3(config: dict[str, Any]) -> bool:
    """Return whether a config.json describes an EAGLE-3 head."""
    return "draft_vocab_size" in config


def _taps(checkpoint: Checkpoint, config: dict[str, Any]) -> list[int] | None:
    """Return the three target layers whose input hidden states the head reads, or None if the config names none.

    vLLM's key gives the layer that a hidden state enters, and AngelSlim's gives the layer that it leaves.
    """
    nested = config.get("eagle_config")
    for key, offset in (("eagle_aux_hidden_state_layer_ids", 0), ("aux_hidden_states_layer_ids", 1)):
        if layers := (config | nested if isinstance(nested, dict) else config).get(key):
            if not isinstance(layers, list) or [*map(type, layers)] != [int] * 3:
                raise checkpoint.error(f"its {key} is not a list of three layers; check config.json")
            return [each + offset for each in layers]
    return None


def _token_map(checkpoint: Checkpoint, key: str) -> PlannedTensor:
    """Plan `d2t`, the map from draft token ids to the target's. The checkpoint stores offsets, and GGUF stores ids."""
    offsets = checkpoint.read(key).astype("<i8")
    return PlannedTensor("d2t", offsets.shape, lambda: (offsets + np.arange(len(offsets))).view(np.uint8), Type.I64)


def _target_keys(checkpoint: Checkpoint, target: GgufFile, width: int) -> tuple[list[int], dict[str, Any]]:
    """Return the target's default tap layers, and its tokenizer and architecture as metadata.

    llama.cpp needs the layers and a tokenizer in the head's own file.
    """
    config = DecoderConfig(normalized(target))
    if config.width != width:
        raise checkpoint.error(
            f"its target's width is {width}, and that of {target.path} is {config.width}; check --target"
        )
    tokenizer = {key: value for key, value in target.stored_metadata().items() if key.startswith("tokenizer.ggml.")}
    return default_taps(config.layers), tokenizer | {TARGET_KEY: config.file.architecture}


def eagle3_plan(checkpoint: Checkpoint, stored_names: dict[str, str], target: GgufFile | None) -> GgufPlan:
    """Plan the GGUF of an EAGLE-3 head. `stored_names` maps its tensors' short names to their stored names."""
    config: dict[str, Any] = {"rope_theta": 1e4, "rms_norm_eps": 1e-6, "max_position_embeddings": 2048}
    config |= checkpoint.text_config
    config |= config.get("transformer_layer_config") or {}
    if config.get("num_hidden_layers", 1) != 1 or config.get("hidden_act", "silu") != "silu":
        raise checkpoint.error(
            "it is an EAGLE-3 head of several layers or without SiLU, which its GGUF cannot describe"
        )
    weights = {
        short.replace("midlayer.", "layers.0."): key
        for short, key in stored_names.items()
        if short not in ("d2t", "t2d")
    }
    tensors = {each.name: each for each in renamed(checkpoint, weights, _NAMES)}
    width, features = tensors["fc.weight"].shape
    heads = config["num_attention_heads"]
    if type(heads) is not int or heads < 1 or tensors["blk.0.attn_q.weight"].shape[0] % (2 * heads):
        raise checkpoint.error("its num_attention_heads does not fit its tensors; check config.json")
    head_size = tensors["blk.0.attn_q.weight"].shape[0] // heads
    permute_qk_for_rope(checkpoint, {"head_dim": head_size}, tensors)
    if "d2t" in stored_names:
        tensors["d2t"] = _token_map(checkpoint, stored_names["d2t"])

    keys = {
        "block_count": 1,
        "context_length": config["max_position_embeddings"],
        "embedding_length": width,
        "feed_forward_length": tensors["blk.0.ffn_up.weight"].shape[0],
        "attention.head_count": heads,
        "attention.head_count_kv": tensors["blk.0.attn_k.weight"].shape[0] // head_size,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
        "vocab_size": config["vocab_size"],
        "target_hidden_size": features // 3,
        "norm_before_residual": bool(config.get("norm_before_residual")),
    } | rope_keys(checkpoint, config, head_size, tensors)
    metadata: dict[str, Any] = {}
    if "rope.dimension_sections" in keys:  # the kind of M-RoPE shows the target's architecture
        interleaved = any(
            (config.get(key) or {}).get("mrope_interleaved") for key in ("rope_scaling", "rope_parameters")
        )
        metadata[TARGET_KEY] = "qwen3vl" if interleaved else "qwen2vl"
    taps = _taps(checkpoint, config)
    if target:
        target_taps, target_metadata = _target_keys(checkpoint, target, features // 3)
        taps = taps or target_taps
        metadata = metadata | target_metadata
    keys |= {"target_layers": taps} if taps else {}
    return GgufPlan(
        EAGLE3, metadata | {f"{EAGLE3}.{key}": value for key, value in keys.items()}, in_block_order(tensors.values())
    )
