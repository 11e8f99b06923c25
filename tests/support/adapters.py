"""LoRA adapters with seeded random weights, as PEFT saves them and as llama.cpp stores them."""

import json

import gguf
import numpy as np
import safetensors.numpy

from tests.support.checkpoints import write_json

GGUF_NAMES = {
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
    "self_attn.o_proj": "attn_output",
    "embed_tokens": "token_embd",
    "lm_head": "output",
}


def write_peft(folder, reference, modules, rank=4, seed=0, **settings):
    """Also returns each module's update without its scale, in the shape of its weight."""
    rng = np.random.default_rng(seed)
    tensors = {}
    updates = {}
    for module in modules:
        shape = reference.tensors.get(f"{module}.weight", reference.tensors["model.embed_tokens.weight"]).shape
        down, up = (0.05 * rng.standard_normal(each, np.float32) for each in ((rank, shape[1]), (shape[0], rank)))
        updates[module] = up.astype(float) @ down
        if module.endswith("embed_tokens"):
            parts = {"lora_embedding_A": up.T.copy(), "lora_embedding_B": down.T.copy()}
        else:
            parts = {"lora_A.weight": down, "lora_B.weight": up}
        tensors |= {f"base_model.model.{module}.{name}": part for name, part in parts.items()}
    write_json(folder, {"adapter_config.json": {"peft_type": "LORA", "r": rank, "lora_alpha": 8, **settings}})
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    return folder, updates


def as_gguf(folder, path, architecture="qwen2vl"):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", json.loads((folder / "adapter_config.json").read_text())["lora_alpha"])
    for key, tensor in safetensors.numpy.load_file(folder / "adapter_model.safetensors").items():
        module, _, part = key.partition(".lora_")
        if part:
            [name] = [new for old, new in GGUF_NAMES.items() if module.endswith(old)]
            block = f"blk.{module.split('layers.')[1].split('.')[0]}." if "layers." in module else ""
            side = part.removesuffix(".weight")[-1].lower()
            writer.add_tensor(f"{block}{name}.weight.lora_{side}", tensor.T.copy() if part == "embedding_A" else tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
