"""A small Qwen2.5-Omni with seeded random weights, in the published layout: a thinker, and a voice beside it."""

import json

import numpy as np
import safetensors.numpy

from tests.support.checkpoints import IDS, TEMPLATE, qwen_tensors, random_tensors, write_json, write_qwen

WIDTH = 192
HIDDEN = 320
LAYERS = 3
BANDS = 128
SPELLINGS = {
    "<|vision_start|>": "<|vision_bos|>",
    "<|vision_end|>": "<|vision_eos|>",
    "<|image_pad|>": "<|IMAGE|>",
    "<|video_pad|>": "<|VIDEO|>",
    "<|object_ref_start|>": "<|AUDIO|>",
    "<|object_ref_end|>": "<|audio_bos|>",
    "<|box_start|>": "<|audio_eos|>",
}


def _audio_tensors(output):
    linear = {"conv1": ((WIDTH, BANDS, 3), True), "conv2": ((WIDTH, WIDTH, 3), True), "proj": ((output, WIDTH), True)}
    linear["audio_bos_eos_token"] = ((2, output), False)
    norms = {"ln_post": (WIDTH, True)}
    for layer in map("layers.{}.".format, range(LAYERS)):
        norms |= {f"{layer}{name}_layer_norm": (WIDTH, True) for name in ("self_attn", "final")}
        linear |= {f"{layer}self_attn.{name}_proj": ((WIDTH, WIDTH), name != "k") for name in ("q", "k", "v", "out")}
        linear |= {f"{layer}fc1": ((HIDDEN, WIDTH), True), f"{layer}fc2": ((WIDTH, HIDDEN), True)}
    tensors = random_tensors(linear, norms, 50)
    # An mmproj keeps the convolutions in f16, which holds a published bf16 weight exactly.
    return {f"audio_tower.{name}": each.astype(np.float16).astype(np.float32) for name, each in tensors.items()}


def write_omni(folder):
    write_qwen(folder, tie_word_embeddings=False)
    text = json.loads((folder / "config.json").read_text())
    tensors = _audio_tensors(text["hidden_size"])
    for name, values in qwen_tensors(text, 2).items():
        parts = zip("qkv", np.split(values, 3), strict=True) if ".qkv." in name else [("", values)]
        tensors |= {name.replace("qkv", letter): part for letter, part in parts}
    tensors = {f"thinker.{name}": values for name, values in tensors.items()}
    voice = {f"{part}.norm.weight": np.ones(4, np.float32) for part in ("talker.model", "token2wav")}
    safetensors.numpy.save_file(tensors | voice, folder / "model.safetensors", {"format": "pt"})

    ids = {new.strip("<|>"): IDS[old] for old, new in SPELLINGS.items()}
    audio = {"d_model": WIDTH, "encoder_layers": LAYERS, "encoder_attention_heads": 3, "encoder_ffn_dim": HIDDEN}
    thinker = {
        "vision_config": text.pop("vision_config"),
        "audio_config": audio | {"num_mel_bins": BANDS, "output_dim": text["hidden_size"]},
        "text_config": text
        | {"model_type": "qwen2_5_omni_text", "rope_scaling": {"mrope_section": [16, 24, 24], "type": "default"}},
        **{f"{kind}_token_index": ids[kind.upper()] for kind in ("image", "video", "audio")},
        **{f"{kind}_start_token_id": ids[f"{kind}_bos"] for kind in ("vision", "audio")},
        **{f"{kind}_end_token_id": ids[f"{kind}_eos"] for kind in ("vision", "audio")},
        "tie_word_embeddings": False,
    }
    template = TEMPLATE.replace("   else", "else '<|audio_bos|><|AUDIO|><|audio_eos|>' if part.type == 'audio' else")
    config = {"model_type": "qwen2_5_omni", "thinker_config": thinker}
    write_json(folder, {"config.json": config, "chat_template.json": {"chat_template": template}})
    for path in (folder / "tokenizer.json", folder / "chat_template.json"):
        content = path.read_text()
        for old, new in SPELLINGS.items():
            content = content.replace(old, new)
        path.write_text(content)
    return folder
