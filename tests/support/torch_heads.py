"""EAGLE-3 and Qwen3.5's MTP block in plain torch, with their checkpoints' names: the reference, and what is trained.

Each takes, for row i, the features of token i and the embedding of token i + 1, at token i's position. That is the
pairing in AngelSlim's trainer and in llama.cpp's `common/speculative.cpp`.
"""

import copy

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention, silu


def _linears(**shapes):
    return nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()})


class Eagle3(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        width = config["hidden_size"]
        hidden = config["intermediate_size"]
        q, kv = (config[f"num_{each}_heads"] * config["head_dim"] for each in ("attention", "key_value"))
        self.fc = nn.Linear(3 * config.get("target_hidden_size", width), width, bias=False)
        norms = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        self.midlayer = nn.ModuleDict({name: nn.RMSNorm(width, config["rms_norm_eps"]) for name in norms})
        self.midlayer["self_attn"] = _linears(
            q_proj=(2 * width, q), k_proj=(2 * width, kv), v_proj=(2 * width, kv), o_proj=(q, width)
        )
        self.midlayer["mlp"] = _linears(gate_proj=(width, hidden), up_proj=(width, hidden), down_proj=(hidden, width))
        self.norm = nn.RMSNorm(width, config["rms_norm_eps"])
        self.lm_head = nn.Linear(width, config["draft_vocab_size"], bias=False)
        self.register_buffer("d2t", torch.zeros(config["draft_vocab_size"], dtype=torch.long))

    def _rotated(self, x, positions):
        """`positions` is [3, tokens]."""
        pairs = self.config["head_dim"] // 2
        rope = self.config.get("rope_scaling") or {}
        axes = torch.zeros(pairs, dtype=torch.long)
        sections = rope.get("mrope_section")
        for axis in (1, 2) if sections else ():
            in_runs = slice(sum(sections[:axis]), sum(sections[: axis + 1]))
            axes[slice(axis, 3 * sections[axis], 3) if rope.get("mrope_interleaved") else in_runs] = axis
        angles = positions[axes].T * self.config["rope_theta"] ** (-torch.arange(pairs) / pairs)
        first, second = x.chunk(2, -1)
        return torch.cat(
            [first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1
        )

    def forward(self, embeddings, features, positions):
        """[batch, tokens, width], with `features` after `fc`. Returns the logits, and its own features."""
        layer = self.midlayer
        attention = self.midlayer["self_attn"]
        mlp = self.midlayer["mlp"]
        normed = layer["hidden_norm"](features)
        joined = torch.cat([layer["input_layernorm"](embeddings), normed], -1)
        q, k, v = (
            attention[f"{x}_proj"](joined).unflatten(-1, (-1, self.config["head_dim"])).transpose(1, 2) for x in "qkv"
        )
        mixed = scaled_dot_product_attention(
            self._rotated(q, positions), self._rotated(k, positions), v, is_causal=True, enable_gqa=True
        )
        x = (normed if self.config.get("norm_before_residual") else features) + attention["o_proj"](
            mixed.transpose(1, 2).flatten(2)
        )
        normed = layer["post_attention_layernorm"](x)
        x = x + mlp["down_proj"](silu(mlp["gate_proj"](normed)) * mlp["up_proj"](normed))
        return self.lm_head(self.norm(x)), x


class MultiTokenPrediction(nn.Module):
    """Of copies of a transformers Qwen3.5's own modules, which has no such block itself."""

    def __init__(self, target, tensors):
        super().__init__()
        language = target.model.language_model
        for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
            setattr(self, name, copy.deepcopy(language.norm))
        self.fc = nn.Linear(2 * language.config.hidden_size, language.config.hidden_size, bias=False)
        self.layers = nn.ModuleList([copy.deepcopy(language.layers[-1])])
        self.load_state_dict(
            {name.removeprefix("mtp."): each for name, each in tensors.items() if name.startswith("mtp.")}
        )
        self.rotary_emb = language.rotary_emb
        self.lm_head = target.lm_head

    def forward(self, embeddings, features, positions):
        x = self.fc(torch.cat([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(features)], -1))
        mask = torch.full((x.shape[1],) * 2, -torch.inf).triu(1)[None, None]
        x = self.norm(
            self.layers[0](x, position_embeddings=self.rotary_emb(x, positions[:, None]), attention_mask=mask)
        )
        return self.lm_head(x), x
