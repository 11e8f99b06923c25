"""Qwen2-VL and Qwen2.5-VL, slowly and obviously, in float64 on a checkpoint's safetensors. It shares no code with qvl.

The quick tests compare with this; tests/peers/ shows that it agrees with transformers.
"""

import json
import math

import numpy as np
import safetensors.numpy
import tokenizers
from PIL import Image

MEAN = np.array([0.48145466, 0.4578275, 0.40821073])
DEVIATION = np.array([0.26862954, 0.26130258, 0.27577711])


def resized(picture):
    sides = np.array(picture.size)
    rounded = np.round(sides / 28) * 28
    if rounded.prod() < 56 * 56:
        rounded = np.ceil(sides * math.sqrt(56 * 56 / sides.prod()) / 28) * 28
    return picture.resize(tuple(rounded.astype(int)), Image.Resampling.BICUBIC)


def attention(q, k, v, angles, allowed):
    size = 2 * angles.shape[1]
    q, k, v = (each.reshape(len(each), -1, size).transpose(1, 0, 2) for each in (q, k, v))
    q, k = ((each[..., : size // 2] + 1j * each[..., size // 2 :]) * np.exp(1j * angles) for each in (q, k))
    k, v = (np.repeat(each, len(q) // len(each), axis=0) for each in (k, v))
    scores = np.where(allowed, (q @ k.conj().transpose(0, 2, 1)).real / math.sqrt(size), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return np.concatenate(weights / weights.sum(-1, keepdims=True) @ v, axis=1)


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


class Reference:
    def __init__(self, folder):
        self.config = json.loads((folder / "config.json").read_text())
        self.tensors = {
            name: each.astype(float) for name, each in safetensors.numpy.load_file(folder / "model.safetensors").items()
        }
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

    def linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T + self.tensors.get(f"{name}.bias", 0)

    def norm(self, name, x):
        if f"{name}.bias" in self.tensors:
            x = x - x.mean(1, keepdims=True)
        return x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-6) * self.tensors[f"{name}.weight"] + self.tensors.get(
            f"{name}.bias", 0
        )

    def mlp(self, name, x):
        if f"{name}.fc1.weight" in self.tensors:
            hidden = self.linear(f"{name}.fc1", x)
            return self.linear(f"{name}.fc2", hidden * sigmoid(1.702 * hidden))
        gate = self.linear(f"{name}.gate_proj", x)
        return self.linear(f"{name}.down_proj", gate * sigmoid(gate) * self.linear(f"{name}.up_proj", x))

    def see(self, picture):
        """[rows, columns, width]. Patches stay in reading order, and a mask makes the windows."""
        pixels = (np.asarray(resized(picture)) / 255 - MEAN) / DEVIATION
        vision = self.config["vision_config"]
        rows, columns = pixels.shape[0] // 14, pixels.shape[1] // 14
        kernel = self.tensors["visual.patch_embed.proj.weight"].sum(2)
        x = np.einsum("rycxk,ekyx->rce", pixels.reshape(rows, 14, columns, 14, 3), kernel, optimize=True).reshape(
            rows * columns, -1
        )
        row, column = np.indices((rows, columns)).reshape(2, -1, 1)
        frequencies = 10000.0 ** -(np.arange(20) / 20)
        angles = np.hstack([row * frequencies, column * frequencies])
        same_window = (row // 8 == row.T // 8) & (column // 8 == column.T // 8)
        for number in range(vision["depth"]):
            block = f"visual.blocks.{number}"
            q, k, v = np.split(self.linear(f"{block}.attn.qkv", self.norm(f"{block}.norm1", x)), 3, axis=1)
            allowed = same_window | (number in vision.get("fullatt_block_indexes", [number]))
            x = x + self.linear(f"{block}.attn.proj", attention(q, k, v, angles, allowed))
            x = x + self.mlp(f"{block}.mlp", self.norm(f"{block}.norm2", x))
        grid = self.norm("visual.merger.ln_q", x).reshape(rows, columns, -1)
        hidden = self.linear(
            "visual.merger.mlp.0", np.concatenate([grid[y::2, x::2] for y in (0, 1) for x in (0, 1)], axis=2)
        )
        return self.linear("visual.merger.mlp.2", hidden * (1 + np.vectorize(math.erf)(hidden / math.sqrt(2))) / 2)

    def prompt_tokens(self, parts):
        content = "".join(part.get("text", "<|vision_start|><|image_pad|><|vision_end|>") for part in parts)
        turns = f"<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n{content}<|im_end|>\n"
        return list(self.tokenizer.encode(turns + "<|im_start|>assistant\n").ids)

    def logits(self, tokens, pictures):
        head = "lm_head" if "lm_head.weight" in self.tensors else "model.embed_tokens"
        return self.linear(head, self.final_states(tokens, pictures))

    def final_states(self, tokens, pictures):
        rows = []
        positions = []
        waiting = iter(pictures)
        position = 0
        for token in tokens:
            is_picture = token == self.config["image_token_id"] and (picture := next(waiting, None)) is not None
            grid = self.see(picture) if is_picture else self.tensors["model.embed_tokens.weight"][token][None, None]
            for y, x in np.ndindex(grid.shape[:2]):
                rows.append(grid[y, x])
                positions.append([position] * 16 + [position + y] * 24 + [position + x] * 24)
            position += max(grid.shape[:2])
        x = np.array(rows)
        angles = np.array(positions) * self.config["rope_theta"] ** -(np.arange(64) / 64)
        for layer in map("model.layers.{}".format, range(self.config["num_hidden_layers"])):
            normed = self.norm(f"{layer}.input_layernorm", x)
            q, k, v = (self.linear(f"{layer}.self_attn.{name}_proj", normed) for name in "qkv")
            x = x + self.linear(f"{layer}.self_attn.o_proj", attention(q, k, v, angles, np.tri(len(x), dtype=bool)))
            x = x + self.mlp(f"{layer}.mlp", self.norm(f"{layer}.post_attention_layernorm", x))
        return self.norm("model.norm", x)
