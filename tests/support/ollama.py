"""Look-alikes of Ollama's blobs and of its store. The peers tier holds them to what Ollama itself writes."""

import hashlib
import json
import re

import gguf
import numpy as np

from tests.support.files import keys_of, write_gguf

LAYER = "application/vnd.ollama.image."
QWEN25_TOWER = {
    r"patch_embd\.weight\.1": "patch_embd_1.weight",
    r"patch_embd\.weight": "patch_embd_0.weight",
    r"post_ln": "merger.ln_q",
    r"^mm\.": "v.merger.mlp.",
}
QWEN3_TOWER = {
    r"patch_embd": "patch_embed",
    r"position_embd": "pos_embed",
    r"post_ln": "merger.norm",
    r"^mm\.0": "v.merger.linear_fc1",
    r"^mm\.2": "v.merger.linear_fc2",
    r"\.ln(\d)": r".norm\1",
    r"ffn_up": "mlp.linear_fc1",
    r"ffn_down": "mlp.linear_fc2",
    r"\.fc(\d)": r".linear_fc\1",
}
MTP = {
    "eh_proj": "fc",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "shared_head_norm": "norm",
}


def _renamed(tensors, names):
    for pattern, new in names.items():
        tensors = {re.sub(pattern, new, name): values for name, values in tensors.items()}
    return tensors


def _under(prefix, keys):
    return {key.removeprefix(prefix): value for key, value in keys.items() if key.startswith(prefix)}


def _hybrid(keys, tensors):
    blocks = keys.pop("block_count") - keys.pop("nextn_predict_layers")
    recurrent = keys.pop("attention.recurrent_layers")[:blocks]
    keys |= {"block_count": blocks, "ssm.v_head_reordered": True, "image_token_id": 280}
    keys["attention.head_count_kv"] = [0 if each else keys["attention.head_count_kv"] for each in recurrent]
    keys |= dict.fromkeys(("mrope_sections", "rope.mrope_section"), keys["rope.dimension_sections"])
    names = {rf"blk\.{blocks}\.nextn\.{ours}": f"mtp.{theirs}" for ours, theirs in MTP.items()}
    tensors = _renamed(tensors, names | {rf"blk\.{blocks}\.": "mtp.layers.0.", r"ssm_dt\.bias": "ssm_dt"})
    for name, values in tensors.items():
        if re.fullmatch(r"mtp\.\w*norm\w*\.weight", name):
            tensors[name] = values - 1
        elif "inp_shexp" in name:
            tensors[name] = values.reshape(1, -1)
    return tensors


def _qwen3_tower(vision, tensors):
    taps = np.flatnonzero(vision["is_deepstack_layers"]).tolist()
    for name in [name for name in tensors if "attn_qkv" in name]:
        tensors |= {name.replace("qkv", x): part for x, part in zip("qkv", np.split(tensors.pop(name), 3), strict=True)}
    frames = np.stack([tensors["v.patch_embd.weight"], tensors.pop("v.patch_embd.weight.1")], axis=2)
    tensors["v.patch_embd.weight"] = frames.reshape(-1, *frames.shape[2:])
    names = {rf"deepstack\.{block}\.": f"deepstack_merger.{number}." for number, block in enumerate(taps)}
    keys = {"num_channels": 3, "shortest_edge": vision["image_min_pixels"], "longest_edge": vision["image_max_pixels"]}
    keys |= {"deepstack_visual_indexes": taps, "image_mean": vision["image_mean"], "image_std": vision["image_std"]}
    return keys, _renamed(tensors, QWEN3_TOWER | names)


def write_blob(files, path, changes=None):
    """From the two files that `qvl convert` wrote. `changes` sets metadata, or with None removes it."""
    model, mmproj = (gguf.GGUFReader(each) for each in (files.model, files.mmproj))
    tensors, tower = ({each.name: np.array(each.data) for each in reader.tensors} for reader in (model, mmproj))
    stored = keys_of(model)
    architecture = stored["general.architecture"]
    keys = _under(f"{architecture}.", stored)
    keys["rope.dimension_sections"] = keys["rope.dimension_sections"][:3]
    vision = _under("clip.vision.", keys_of(mmproj))
    own = {key: vision[key] for key in ("block_count", "embedding_length", "attention.head_count", "patch_size")}
    if architecture == "qwen2vl":
        architecture = "qwen25vl"
        keys["rope.mrope_section"] = keys.pop("rope.dimension_sections")
        period = vision["n_wa_pattern"]
        own |= {"fullatt_block_indexes": [*range(period - 1, own["block_count"], period)], "window_size": 112}
        tower = _renamed(tower, QWEN25_TOWER)
    else:
        more, tower = _qwen3_tower(vision, tower)
        own |= more
        if architecture.startswith("qwen35"):
            tensors = _hybrid(keys, tensors)
        else:
            for key in ("rope.dimension_sections", "rope.dimension_count", "n_deepstack_layers"):
                del keys[key]
            keys.pop("expert_feed_forward_length", None)
    keys.pop("full_attention_interval", None)
    keys |= {f"vision.{key}": value for key, value in own.items()}

    vocabulary = {key: value for key, value in stored.items() if key.startswith("tokenizer.")}
    tokens = vocabulary["tokenizer.ggml.tokens"]
    types = vocabulary["tokenizer.ggml.token_type"]
    for number, token in enumerate(np.flatnonzero(np.array(types) == 5)):
        tokens[token] = f"[PAD{number}]"
        types[token] = 4
    vocabulary["tokenizer.ggml.scores"] = [*map(float, range(len(tokens)))]
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()} | vocabulary | (changes or {})
    return write_gguf(path, architecture, metadata, tensors | tower)


class OllamaStore:
    def __init__(self, root):
        self.root = root
        (root / "blobs").mkdir(parents=True)

    def layer(self, kind, content):
        """`content` is a file, text, or a value for JSON."""
        if not isinstance(content, str):
            content = content.read_bytes() if hasattr(content, "read_bytes") else json.dumps(content)
        data = content.encode() if isinstance(content, str) else content
        digest = hashlib.sha256(data).hexdigest()
        (self.root / "blobs" / f"sha256-{digest}").write_bytes(data)
        return {"mediaType": LAYER + kind, "digest": f"sha256:{digest}", "size": len(data)}

    def manifest(self, renderer="", **layers):
        return {
            "schemaVersion": 2,
            "mediaType": "application/vnd.docker.distribution.manifest.v2+json",
            "config": self.layer("", {"model_format": "gguf", "renderer": renderer}),
            "layers": [self.layer(*each) for each in layers.items()],
        }

    def put(self, place, manifest):
        """Returns the path of its first layer."""
        path = self.root / (place if place.startswith("manifests") else f"manifests/registry.ollama.ai/{place}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(manifest))
        return self.root / "blobs" / manifest.get("layers", [{"digest": ""}])[0]["digest"].replace(":", "-")
