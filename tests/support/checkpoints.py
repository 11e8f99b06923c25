"""Small Qwen checkpoints with seeded random weights, in the layout that Qwen published.

They keep the awkward real shapes: head sizes 80 and 128, a feed-forward width that is no multiple of 8, grouped KV
heads, and tied or untied output. Weights are large enough that positions, windows and masks all move the logits.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image

from qvl.convert import convert
from qvl.text.bpe import BYTE_OF, PRE_TOKENIZERS
from tools.random_weights import CONTROLS

# Ours, with the behaviour of Qwen's: a default system turn, and content as a string or as parts.
TEMPLATE = """\
{% if messages[0].role != 'system' %}<|im_start|>system
You are a helpful assistant.<|im_end|>
{% endif %}
{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}
{{ part.text if part.type == 'text' else '<|vision_start|><|video_pad|><|vision_end|>' if part.type == 'video'
   else '<|vision_start|><|image_pad|><|vision_end|>' }}{% endfor %}
{% endif %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

MERGES = ["Ġ t", "h e", "Ġt he", "i s", "Ġ is", "e r", "a n", "s t", "Ġ a", "i n", "Ã ©", "Ċ Ċ"]
ORDINARY = [*BYTE_OF, *(merge.replace(" ", "") for merge in MERGES)]
IDS = {text: token for token, text in enumerate([*ORDINARY, *CONTROLS, "<tool_call>"])}
VOCABULARY = 288


@dataclass(frozen=True)
class Generated:
    folder: Path
    model: Path
    mmproj: Path

    @property
    def flags(self):
        return ["-m", self.model, "--mmproj", self.mmproj]


def picture(width, height, seed=0):
    """Blotches with noise on them, so that both resizing and a patch's place matter."""
    rng = np.random.default_rng(seed)
    blotches = Image.fromarray(rng.integers(0, 200, (5, 7, 3), np.uint8)).resize(
        (width, height), Image.Resampling.BILINEAR
    )
    return Image.fromarray(np.asarray(blotches) + rng.integers(0, 56, (height, width, 3), np.uint8))


def random_tensors(linear, norms, seed):
    """`linear` maps a module to (shape, has a bias), and `norms` to (width, has a bias)."""
    rng = np.random.default_rng(seed)
    tensors = {}
    for name, (shape, biased) in (
        linear | {name: ((width,), biased) for name, (width, biased) in norms.items()}
    ).items():
        values = rng.standard_normal(shape, np.float32)
        tensors[f"{name}.weight"] = (
            1 + 0.2 * values if name in norms else values * np.float32(1.3 / math.sqrt(math.prod(shape[1:])))
        )
        if biased:
            tensors[f"{name}.bias"] = 0.2 * rng.standard_normal(shape[0], np.float32)
    return tensors


def qwen_tensors(config, seed):
    width = config["hidden_size"]
    hidden = config["intermediate_size"]
    vision = config["vision_config"]
    gated = config["model_type"] == "qwen2_5_vl"
    kv_width = 128 * config["num_key_value_heads"]
    patch_width = 320
    linear = {
        "model.embed_tokens": ((VOCABULARY, width), False),
        "visual.patch_embed.proj": ((patch_width, 3, 2, 14, 14), False),
        "visual.merger.mlp.0": ((4 * patch_width, 4 * patch_width), True),
        "visual.merger.mlp.2": ((width, 4 * patch_width), True),
    } | ({} if config["tie_word_embeddings"] else {"lm_head": ((VOCABULARY, width), False)})
    norms = {"model.norm": (width, False), "visual.merger.ln_q": (patch_width, not gated)}
    for layer in map("model.layers.{}.".format, range(config["num_hidden_layers"])):
        norms |= {layer + name: (width, False) for name in ("input_layernorm", "post_attention_layernorm")}
        linear |= {
            f"{layer}self_attn.{name}_proj": ((rows, width), name != "o")
            for name, rows in zip("qkvo", (width, kv_width, kv_width, width), strict=True)
        }
        linear |= {f"{layer}mlp.{name}_proj": ((hidden, width), False) for name in ("gate", "up")}
        linear[f"{layer}mlp.down_proj"] = (width, hidden), False
    hidden = vision["intermediate_size"] if gated else vision["mlp_ratio"] * patch_width
    for block in map("visual.blocks.{}.".format, range(vision["depth"])):
        norms |= {block + name: (patch_width, not gated) for name in ("norm1", "norm2")}
        linear |= {
            block + "attn.qkv": ((3 * patch_width, patch_width), True),
            block + "attn.proj": ((patch_width, patch_width), True),
        }
        linear |= {
            f"{block}mlp.{name}": ((hidden, patch_width), True)
            for name in (("gate_proj", "up_proj") if gated else ("fc1",))
        }
        linear[block + ("mlp.down_proj" if gated else "mlp.fc2")] = (patch_width, hidden), True
    return random_tensors(linear, norms, seed)


def write_json(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content), "utf-8")


def write_tokenizer(folder, pre="qwen2", template=TEMPLATE, more=()):
    """`more` are special tokens, after all the others."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    added = [
        {"id": token, "content": text, "special": text in (*CONTROLS, *more), **flags}
        for token, text in enumerate([*IDS, *more])
        if token >= len(ORDINARY)
    ]
    described = {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": PRE_TOKENIZERS[pre]},
        "decoder": PRE_TOKENIZERS["qwen2"][1],
        "model": {"type": "BPE", "vocab": {text: IDS[text] for text in ORDINARY}, "merges": MERGES},
    }
    settings = {
        "tokenizer_class": "Qwen2Tokenizer" if pre == "qwen2" else "Qwen3_5Tokenizer",
        "eos_token": "<|im_end|>",
        "pad_token": "<|endoftext|>",
        "bos_token": None,
    }
    write_json(
        folder,
        {
            "tokenizer.json": described,
            "tokenizer_config.json": settings,
            "chat_template.json": {"chat_template": template},
        },
    )


def write_qwen(folder, kind="qwen2_5_vl", seed=0, **changes):
    config = {
        "model_type": kind,
        "hidden_size": 512,
        "intermediate_size": 768,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
        "tie_word_embeddings": kind == "qwen2_5_vl",
        "bos_token_id": IDS["<|endoftext|>"],
        "eos_token_id": IDS["<|im_end|>"],
        **{f"{name}_token_id": IDS[f"<|{name}_pad|>"] for name in ("image", "video")},
        **{f"{name}_token_id": IDS[f"<|{name}|>"] for name in ("vision_start", "vision_end")},
    } | changes
    if kind == "qwen2_5_vl":
        vision = {
            "hidden_size": 320,
            "intermediate_size": 428,
            "out_hidden_size": config["hidden_size"],
            "fullatt_block_indexes": [1, 3],
        }
    else:
        vision = {"embed_dim": 320, "mlp_ratio": 2, "hidden_size": config["hidden_size"]}
    config["vision_config"] = {"depth": 4, "num_heads": 4} | vision | changes.get("vision_config", {})
    images = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 3136, "max_pixels": 12845056}
    write_json(folder, {"config.json": config, "preprocessor_config.json": images})
    write_tokenizer(folder)
    safetensors.numpy.save_file(qwen_tensors(config, seed), folder / "model.safetensors", {"format": "pt"})
    return folder


def converted(folder, outtype="f32"):
    model, *mmproj = convert(folder, folder.name, folder / "gguf", outtype)
    return Generated(folder, model, mmproj[0] if mmproj else None)


def mostly_blank():
    """A white picture of 6 x 4 tokens of Qwen3-VL with noise in five, and whether pruning keeps each token.

    Besides the noise it keeps the first token, and each blank one whose neighbours predict noise.
    """
    page = Image.new("RGB", (192, 128), "white")
    page.paste(picture(96, 32), (32, 32))
    page.paste(picture(64, 32, seed=1), (128, 96))
    kept = [[1, 0, 0, 0, 0, 0], [0, 1, 1, 1, 1, 0], [0, 1, 0, 0, 0, 0], [0, 0, 0, 0, 1, 1]]
    return page, np.ravel(kept).astype(bool)


# name: (text, picture sizes). Windows are 4 tokens, 112 pixels, a side.
CASES = {
    "one picture": ("What is the total?", [(224, 112)]),
    "two pictures": ("This <__media__> and then <__media__>, which is larger?", [(112, 168), (140, 84)]),
    "ragged windows": ("Describe it.", [(308, 196)]),
    "resized": ("Décris l'image.", [(250, 70)]),
    "enlarged": ("", [(20, 31)]),
    "no picture": ("Is there a thing in the theatre? 123", []),
}


def case(name):
    """Its text and pictures, and the same as a chat template's parts."""
    text, sizes = CASES[name]
    pieces = text.split("<__media__>") if "<__media__>" in text else [""] * len(sizes) + [text]
    parts = [part for piece in pieces for part in ({"type": "image"}, {"type": "text", "text": piece})][1:]
    return text, [picture(*size, seed) for seed, size in enumerate(sizes)], parts
