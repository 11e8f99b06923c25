"""Plans the GGUF of a language model: its tensors, hyperparameters, RoPE scaling and sampling defaults."""

import functools
import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from qvl.convert.checkpoint import Checkpoint
from qvl.convert.names import in_block_order, in_blocks, rename_mtp_layers, renamed
from qvl.convert.plan import GgufPlan, PlannedTensor
from qvl.convert.vocabulary import vocabulary_metadata
from qvl.models.layers.positions import base_frequencies

DECODER_NAMES = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"} | in_blocks(
    "layers",
    "blk",
    {
        "input_layernorm": "attn_norm",
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.o_proj": "attn_output",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "post_attention_layernorm": "ffn_norm",
        "mlp.gate_proj": "ffn_gate",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
    },
)
# A rewrite takes the checkpoint, its text config and the planned tensors by GGUF name. It may change the tensors in
# place, and returns metadata keys, without the architecture's prefix.
Rewrite: TypeAlias = Callable[[Checkpoint, dict[str, Any], dict[str, PlannedTensor]], dict[str, Any]]


def permute_qk_for_rope(
    checkpoint: Checkpoint, config: dict[str, Any], tensors: dict[str, PlannedTensor]
) -> dict[str, Any]:
    """Permute the rows of Q and K for the `llama` architecture's RoPE, which rotates adjacent pairs.

    Within each head, rows j and j + head_dim / 2 become rows 2j and 2j + 1.
    """

    def paired(tensor: PlannedTensor) -> np.ndarray:
        halves = tensor.read().reshape(-1, 2, config["head_dim"] // 2, *tensor.shape[1:])
        return halves.swapaxes(1, 2).reshape(tensor.shape)

    for name, tensor in tensors.items():
        if ".attn_q." in name or ".attn_k." in name:
            tensors[name] = tensor._replace(read=functools.partial(paired, tensor))
    return {}


class DecoderConversion(NamedTuple):
    """The rules that turn one decoder architecture's checkpoints into GGUF."""

    defaults: dict[str, Any]  # transformers' defaults for missing config keys, where they differ from `_DEFAULTS`
    names: dict[str, str] = DECODER_NAMES  # from transformers' tensor names to GGUF's
    rewrites: tuple[Rewrite, ...] = ()  # applied in order, after the tensors are renamed
    ties_in_text_config: bool = False  # whether transformers also reads `tie_word_embeddings` from `text_config`


_DEFAULTS = {"rope_theta": 1e4, "rms_norm_eps": 1e-6, "max_position_embeddings": 32768}
POOLING_FILE = "1_Pooling/config.json"
_SAMPLING_KEYS = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}


def language_plan(
    checkpoint: Checkpoint, architecture: str, conversion: DecoderConversion, stored_names: dict[str, str]
) -> GgufPlan:
    """Plan the GGUF of a language model. `stored_names` maps its tensors' short names to their stored names."""
    config: dict[str, Any] = _DEFAULTS | conversion.defaults | checkpoint.text_config
    if config.get("hidden_act", "silu") != "silu" or config.get("use_sliding_window"):
        raise checkpoint.error(
            "it uses sliding windows or an activation other than SiLU, which its GGUF cannot describe"
        )
    layers = config.get("num_hidden_layers") or sum(
        bool(re.match(r"layers\.\d+\.input_", each)) for each in stored_names
    )
    tensors = {
        each.name: each for each in renamed(checkpoint, rename_mtp_layers(stored_names, layers), conversion.names)
    }
    tied = checkpoint.config.get("tie_word_embeddings") or (
        conversion.ties_in_text_config and config.get("tie_word_embeddings")
    )
    if "output.weight" not in tensors and config.get("tie_word_embeddings") is False and not tied:
        raise checkpoint.error(
            "it has no lm_head.weight, though its config says that it is not tied; download it again"
        )
    if (
        tied
        and "output.weight" in tensors
        and np.array_equal(tensors["output.weight"].read(), tensors["token_embd.weight"].read())
    ):
        del tensors["output.weight"]

    vocabulary_size, width = tensors["token_embd.weight"].shape
    heads = config["num_attention_heads"]
    kv_width = next((each.shape[0] for name, each in tensors.items() if name.endswith(".attn_k.weight")), 0)
    head_size = config.get("head_dim") or tensors["blk.0.attn_q.weight"].shape[0] // heads
    keys = {
        "block_count": layers,
        "context_length": config["max_position_embeddings"],
        "embedding_length": width,
        "feed_forward_length": next((each.shape[0] for name, each in tensors.items() if ".ffn_up." in name), 0),
        "attention.head_count": heads,
        "attention.head_count_kv": kv_width // head_size,
        "attention.layer_norm_rms_epsilon": float(config["rms_norm_eps"]),
    }
    # transformers ignores `partial_rotary_factor` in the architectures that have no default for it.
    rotary_fraction = (
        _rope_settings(config)["partial_rotary_factor"] if "partial_rotary_factor" in conversion.defaults else 1
    )
    rotary_dims = int(head_size * rotary_fraction)
    if head_size * heads != width or rotary_dims != head_size:
        keys |= {
            "attention.key_length": head_size,
            "attention.value_length": head_size,
            "rope.dimension_count": rotary_dims,
        }
    keys |= rope_keys(checkpoint, config, rotary_dims, tensors) | _pooling_keys(checkpoint)
    for rewrite in conversion.rewrites:
        keys |= rewrite(checkpoint, config | {"head_dim": head_size, "num_hidden_layers": layers}, tensors)

    metadata = _sampling_keys(checkpoint) | {f"{architecture}.{key}": value for key, value in keys.items()}
    metadata |= vocabulary_metadata(checkpoint, vocabulary_size, architecture)
    return GgufPlan(architecture, metadata, in_block_order(tensors.values()))


def _rope_settings(config: dict[str, Any]) -> dict[str, Any]:
    """Return the RoPE settings, merged from the places where different versions of transformers keep them."""
    default = {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")}
    return default | (config.get("rope_parameters") or {}) | (config.get("rope_scaling") or {})


def rope_keys(
    checkpoint: Checkpoint, config: dict[str, Any], rotary_dims: int, tensors: dict[str, PlannedTensor]
) -> dict[str, Any]:
    """Return the RoPE metadata keys for heads in which `rotary_dims` dimensions are rotated.

    GGUF stores Llama 3's RoPE scaling as a tensor, which this adds to `tensors`.
    """
    rope = _rope_settings(config)
    keys: dict[str, Any] = {"rope.freq_base": float(rope["rope_theta"])}
    if sections := rope.get("mrope_section", config.get("default_mrope_section")):
        keys["rope.dimension_sections"] = [*sections, 0][:4]  # GGUF stores four sections
    if (kind := rope.get("rope_type", rope.get("type", "default"))) == "llama3":
        tensors["rope_freqs.weight"] = PlannedTensor(
            "rope_freqs.weight", (rotary_dims // 2,), functools.partial(_llama3_divisors, rope, rotary_dims)
        )
    elif kind not in ("default", "mrope", "dynamic"):  # dynamic scaling has no effect within the stated context length
        keys |= _scaling_keys(checkpoint, kind, rope, config["max_position_embeddings"])
    return keys


def _llama3_divisors(rope: dict[str, Any], rotary_dims: int) -> np.ndarray:
    """Return what Llama 3's scaling divides each RoPE frequency by: from 1 for high ones to `factor` for low ones."""
    rotations = (
        rope["original_max_position_embeddings"]
        * base_frequencies(rotary_dims // 2, rope["rope_theta"])
        / (2 * math.pi)
    )
    unscaled = np.clip(
        (rotations - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1
    )
    return np.asarray(1 / (unscaled + (1 - unscaled) / rope["factor"]))


def _scaling_keys(checkpoint: Checkpoint, kind: str, rope: dict[str, Any], context: int) -> dict[str, Any]:
    """Return the metadata keys for linear or YaRN RoPE scaling."""
    if kind not in ("linear", "yarn"):
        raise checkpoint.error(f"its RoPE scaling is {kind!r}, and qvl converts linear, yarn and llama3; remove it")
    for option, default in {"attention_factor": None, "mscale": None, "mscale_all_dim": None, "truncate": True}.items():
        if rope.get(option, default) != default:
            raise checkpoint.error(f"qvl cannot keep its RoPE scaling's {option}; remove that from config.json")
    keys = {"type": kind, "factor": float(rope["factor"])}
    if kind == "yarn":
        keys["original_context_length"] = rope.get("original_max_position_embeddings", context)
        keys |= {f"yarn_{beta}": float(rope[beta]) for beta in ("beta_fast", "beta_slow") if rope.get(beta)}
    return {f"rope.scaling.{key}": value for key, value in keys.items()}


def _pooling_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return how an embedding model pools its tokens, which sentence-transformers has stated in two ways."""
    stated = checkpoint.json(POOLING_FILE)
    modes = {"mean": "mean_tokens", "cls": "cls_token", "lasttoken": "lasttoken"}  # llama.cpp numbers them from 1
    for number, (mode, switch) in enumerate(modes.items(), 1):
        if stated.get("pooling_mode") == mode or stated.get(f"pooling_mode_{switch}"):
            return {"pooling_type": number}
    return {}


def _sampling_keys(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the sampling defaults in generation_config.json as metadata keys."""
    stated = {key: value for key, value in checkpoint.json("generation_config.json").items() if value is not None}
    keys: dict[str, Any] = {key: float(stated[name]) for name, key in _SAMPLING_KEYS.items() if name in stated}
    if stated.get("do_sample") is False:
        keys["temp"] = 0.0
    if "top_k" in stated:
        keys["top_k"] = np.int32(stated["top_k"])
    return {f"general.sampling.{key}": value for key, value in keys.items()}
