"""Small checkpoints of the families after Qwen2.5-VL, with seeded random weights, each in a published layout.

Heads are wider together than the model, a Qwen tower's have 72 values, three value heads of a DeltaNet share each key
head, and its heads remember from a few tokens to hundreds.
"""

import numpy as np
import safetensors.numpy

from tests.support.checkpoints import IDS, TEMPLATE, VOCABULARY, random_tensors, write_json, write_tokenizer

WITH_PICTURES = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "internvl", "internvl_6b")
KINDS = (*WITH_PICTURES, "qwen2", "qwen3", "qwen3_moe")
WIDTH = 256
HIDDEN = 768
EXPERTS = 12
EXPERT_HIDDEN = 96
KEY_HEADS = 2
VALUE_HEADS = 6
HEAD = 128
INTERNVL_TOKENS = ("<img>", "</img>", "<IMG_CONTEXT>")
TILE = 84


def _text_config(kind):
    config = {
        "hidden_size": 512 if kind == "qwen2" else WIDTH,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 8192,
        "rope_theta": 5e6,
        "bos_token_id": IDS["<|endoftext|>"],
        "eos_token_id": IDS["<|im_end|>"],
        "tie_word_embeddings": False,
    }
    if "moe" in kind:
        config |= {"num_experts": EXPERTS, "num_experts_per_tok": 4, "moe_intermediate_size": EXPERT_HIDDEN}
        config |= {"shared_expert_intermediate_size": 512} if "3_5" in kind else {"norm_topk_prob": True}
    if "vl" in kind:
        config["rope_scaling"] = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
    if "3_5" in kind:
        rope = {"rope_type": "default", "mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
        config |= {"head_dim": 256, "rope_parameters": rope | {"rope_theta": config.pop("rope_theta")}}
        config |= {
            "num_hidden_layers": 6,
            "layer_types": 2 * ["linear_attention", "linear_attention", "full_attention"],
        }
        config |= {
            "linear_num_key_heads": KEY_HEADS,
            "linear_num_value_heads": VALUE_HEADS,
            "linear_conv_kernel_dim": 4,
        }
        config |= {"linear_key_head_dim": HEAD, "linear_value_head_dim": HEAD}
    return config


def _swiglu(name, width, hidden):
    return {
        f"{name}.gate_proj": (hidden, width),
        f"{name}.up_proj": (hidden, width),
        f"{name}.down_proj": (width, hidden),
    }


def _layer(kind, config, recurrent, seed):
    width = config["hidden_size"]
    size = config["head_dim"]
    hybrid = "3_5" in kind
    norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), width)
    if recurrent:
        channels = (2 * KEY_HEADS + VALUE_HEADS) * HEAD
        values = VALUE_HEADS * HEAD
        heights = {"qkv": channels, "z": values, "a": VALUE_HEADS, "b": VALUE_HEADS}
        shapes = {f"linear_attn.in_proj_{name}": (height, width) for name, height in heights.items()}
        shapes |= {"linear_attn.conv1d": (channels, 1, 4), "linear_attn.out_proj": (width, values)}
        norms["linear_attn.norm"] = HEAD
    else:
        shapes = {"self_attn.q_proj": ((1 + hybrid) * 4 * size, width), "self_attn.o_proj": (width, 4 * size)}
        shapes |= {f"self_attn.{name}_proj": (2 * size, width) for name in "kv"}
        norms |= {f"self_attn.{name}_norm": size for name in "qk" if kind != "qwen2"}
    if "moe" in kind:
        shapes["mlp.gate"] = EXPERTS, width
        for expert in range(EXPERTS):
            shapes |= _swiglu(f"mlp.experts.{expert}", width, EXPERT_HIDDEN)
        shapes |= _swiglu("mlp.shared_expert", width, 512) | {"mlp.shared_expert_gate": (1, width)} if hybrid else {}
    else:
        shapes |= _swiglu("mlp", width, HIDDEN)
    linear = {
        name: (shape, kind == "qwen2" and name[-7:] in (".q_proj", ".k_proj", ".v_proj"))
        for name, shape in shapes.items()
    }
    tensors = random_tensors(linear, {name: (length, False) for name, length in norms.items()}, seed)
    if recurrent:
        rng = np.random.default_rng(seed)
        tensors["linear_attn.A_log"] = rng.permutation(np.linspace(-6, 1, VALUE_HEADS, dtype=np.float32))
        tensors["linear_attn.dt_bias"] = rng.standard_normal(VALUE_HEADS, np.float32)
    if kind in ("qwen3_vl_moe", "qwen3_5_moe"):
        gate, up, down = (
            np.stack([tensors.pop(f"mlp.experts.{expert}.{part}_proj.weight") for expert in range(EXPERTS)])
            for part in ("gate", "up", "down")
        )
        for name, stack in (("gate_up", np.concatenate([gate, up], axis=1)), ("down", down)):
            tensors[f"mlp.experts.{name}_proj"] = stack if hybrid else stack.swapaxes(1, 2).copy()
    return tensors


def _within(prefix, tensors):
    return {prefix + name: values for name, values in tensors.items()}


def _language(kind, config, prefix, head):
    width = config["hidden_size"]
    layer_types = config.get("layer_types", config["num_hidden_layers"] * [""])
    linear = dict.fromkeys((f"{prefix}embed_tokens", head), ((VOCABULARY, width), False))
    tensors = random_tensors(linear, {f"{prefix}norm": (width, False)}, 0)
    for number, each in enumerate(layer_types):
        tensors |= _within(f"{prefix}layers.{number}.", _layer(kind, config, each == "linear_attention", 1 + number))
    if "3_5" in kind:
        norms = dict.fromkeys(("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"), (width, False))
        tensors |= _within("mtp.", random_tensors({"fc": ((width, 2 * width), False)}, norms, 20))
        tensors |= _within("mtp.layers.0.", _layer(kind, config, False, 21))
        for name, values in tensors.items():
            values -= values.ndim == 1 and "norm" in name and "linear_attn" not in name  # stored without their 1
    return tensors


def _qwen_tower(config):
    patch = config["hidden_size"]
    hidden = config["intermediate_size"]
    shapes = {"patch_embed.proj": (patch, 3, 2, 16, 16)}
    norms = {}
    for merger in ("merger", *(f"deepstack_merger_list.{n}" for n in range(len(config["deepstack_visual_indexes"])))):
        norms[f"{merger}.norm"] = patch if merger == "merger" else 4 * patch, True
        shapes |= {f"{merger}.linear_fc1": (4 * patch, 4 * patch), f"{merger}.linear_fc2": (WIDTH, 4 * patch)}
    for block in map("blocks.{}.".format, range(config["depth"])):
        norms |= {block + name: (patch, True) for name in ("norm1", "norm2")}
        shapes |= {block + "attn.qkv": (3 * patch, patch), block + "attn.proj": (patch, patch)}
        shapes |= {block + "mlp.linear_fc1": (hidden, patch), block + "mlp.linear_fc2": (patch, hidden)}
    linear = {name: (shape, True) for name, shape in shapes.items()}
    tensors = random_tensors(linear | {"pos_embed": ((config["num_position_embeddings"], patch), False)}, norms, 30)
    tensors["pos_embed.weight"] *= 10
    return tensors


def _qwen(folder, kind):
    text = _text_config(kind)
    write_tokenizer(folder, "qwen35" if "3_5" in kind else "qwen2")
    if kind not in WITH_PICTURES:
        return text, _language(kind, text, "model.", "lm_head")
    vision = {"depth": 5, "hidden_size": 288, "num_heads": 4, "intermediate_size": 428, "out_hidden_size": WIDTH}
    vision |= {"num_position_embeddings": 144, "deepstack_visual_indexes": [] if "3_5" in kind else [0, 2, 3]}
    config = {"text_config": text, "vision_config": vision}
    config |= {f"{name}_token_id": IDS[f"<|{name}_pad|>"] for name in ("image", "video")}
    config |= {f"{name}_token_id": IDS[f"<|{name}|>"] for name in ("vision_start", "vision_end")}
    images = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 16}
    images |= dict.fromkeys(("image_mean", "image_std"), [0.5] * 3)
    write_json(
        folder, {"preprocessor_config.json": images | {"size": {"shortest_edge": 4096, "longest_edge": 1 << 24}}}
    )
    language = _language(kind, text, "model.language_model.", "lm_head")
    return config, language | _within("model.visual.", _qwen_tower(vision))


def _internvl(folder, kind):
    """The 6B tower has RMSNorm, norms of Q and K, and no biases for Q, K and V."""
    large = kind == "internvl_6b"
    patch = 192
    hidden = 320
    rng = np.random.default_rng(40)
    text = _text_config("qwen2") | {"model_type": "qwen2", "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
    linear = {"embeddings.patch_embeddings.projection": ((patch, 3, 14, 14), True)}
    norms = {}
    bare = {"embeddings.cls_token": (1, 1, patch), "embeddings.position_embeddings": (1, 1 + (TILE // 14) ** 2, patch)}
    for block in map("encoder.layer.{}.".format, range(3)):
        norms |= {f"{block}layernorm_{name}": (patch, not large) for name in ("before", "after")}
        norms |= {f"{block}attention.{name}_norm": (patch, False) for name in "qk" if large}
        linear |= {f"{block}attention.{name}_proj": ((patch, patch), not large) for name in "qkv"}
        shapes = {"attention.projection_layer": (patch, patch), "mlp.fc1": (hidden, patch), "mlp.fc2": (patch, hidden)}
        linear |= {block + name: (shape, True) for name, shape in shapes.items()}
        bare |= {f"{block}lambda_{half}": (patch,) for half in (1, 2)}
    tower = random_tensors(linear, norms, 41) | {
        name: rng.standard_normal(shape, np.float32) for name, shape in bare.items()
    }
    linear = {"linear_1": ((512, 4 * patch), True), "linear_2": ((512, 512), True)}
    merger = random_tensors(linear, {"layer_norm": (4 * patch, True)}, 42)

    vision = {"hidden_size": patch, "intermediate_size": hidden, "num_hidden_layers": 3, "num_attention_heads": 3}
    vision |= {"image_size": [TILE, TILE], "attention_bias": not large, "use_qk_norm": large}
    config = {"text_config": text, "vision_config": vision | {"norm_type": "rms_norm" if large else "layer_norm"}}
    config |= {"image_token_id": len(IDS) + 2, "image_seq_length": (TILE // 28) ** 2}
    images = {"image_processor_type": "GotOcr2ImageProcessor", "size": {"height": TILE, "width": TILE}}
    images |= {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225], "max_patches": 12}
    write_json(folder, {"preprocessor_config.json": images})
    template = TEMPLATE.replace("<|vision_start|><|image_pad|><|vision_end|>", "<IMG_CONTEXT>\\n")
    write_tokenizer(folder, template=template, more=INTERNVL_TOKENS)
    language = _language("qwen2", text, "language_model.model.", "language_model.lm_head")
    return config, language | _within("vision_tower.", tower) | _within("multi_modal_projector.", merger)


def write_family(folder, kind):
    config, tensors = (_internvl if "internvl" in kind else _qwen)(folder, kind)
    write_json(folder, {"config.json": config | {"model_type": kind.removesuffix("_6b"), "tie_word_embeddings": False}})
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
