"""The tensor shapes and GGUF metadata of published models, for writing files with random weights."""

from typing import NamedTuple

from qvl.models.families.qwen2_vl import CLIP_MEAN, CLIP_STD


def _with_biases(layers: dict[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    pairs = (((f"{name}.weight", shape), (f"{name}.bias", shape[:1])) for name, shape in layers.items())
    return dict(entry for pair in pairs for entry in pair)


class Tower(NamedTuple):
    """The sizes of a vision tower: Qwen2.5-VL's, or Qwen3-VL's if it has a `deepstack`, even an empty one."""

    blocks: int
    width: int
    hidden: int
    deepstack: tuple[int, ...] | None = None
    heads: int = 16

    @property
    def patch(self) -> int:
        return 14 if self.deepstack is None else 16

    def tensors(self, output: int) -> dict[str, tuple[int, ...]]:
        """Return each tensor's shape by name, for image embeddings of width `output`."""
        blocks, width, hidden, deepstack, _ = self
        plain = {f"v.patch_embd.weight{frame}": (width, 3, self.patch, self.patch) for frame in ("", ".1")}
        biased = {"mm.0": (4 * width, 4 * width), "mm.2": (output, 4 * width)}
        norms = {"v.post_ln": (width,)}
        for block in map("v.blk.{}".format, range(blocks)):
            norms |= {f"{block}.ln1": (width,), f"{block}.ln2": (width,)}
            layers = {"attn_out": (width, width), "ffn_up": (hidden, width), "ffn_down": (width, hidden)}
            if deepstack is None:
                layers |= {f"attn_{name}": (width, width) for name in "qkv"} | {"ffn_gate": (hidden, width)}
            else:
                layers["attn_qkv"] = 3 * width, width
            biased |= {f"{block}.{name}": shape for name, shape in layers.items()}
        if deepstack is None:
            return plain | {f"{name}.weight": shape for name, shape in norms.items()} | _with_biases(biased)
        for tap in map("v.deepstack.{}".format, deepstack):
            biased |= {f"{tap}.norm": (4 * width,), f"{tap}.fc1": biased["mm.0"], f"{tap}.fc2": biased["mm.2"]}
        plain |= {"v.patch_embd.bias": (width,), "v.position_embd.weight": (2304, width)}
        return plain | _with_biases(norms | biased)

    def keys(self, output: int) -> dict:
        """Return the mmproj's GGUF metadata, for image embeddings of width `output`."""
        keys = {"embedding_length": self.width, "feed_forward_length": self.hidden, "block_count": self.blocks}
        keys |= {"projection_dim": output, "attention.head_count": self.heads, "attention.layer_norm_epsilon": 1e-6}
        keys |= {"patch_size": self.patch, "image_mean": CLIP_MEAN, "image_std": CLIP_STD}
        if self.deepstack is None:
            flags = {"clip.projector_type": "qwen2.5vl_merger", "clip.use_silu": True}
            keys |= {"image_size": 560, "n_wa_pattern": 8}
        else:
            flags = {"clip.projector_type": "qwen3vl_merger", "clip.use_gelu": True}
            keys |= {"image_size": 768, "spatial_merge_size": 2}
            keys["is_deepstack_layers"] = [block in self.deepstack for block in range(self.blocks)]
        return {"clip.has_vision_encoder": True} | flags | {f"clip.vision.{key}": value for key, value in keys.items()}


class Shapes(NamedTuple):
    """The sizes of a language model and its vision tower."""

    architecture: str
    layers: int
    width: int
    hidden: int  # of each expert, where there are any
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool  # whether the token embeddings are also the output matrix
    tower: Tower
    value_heads: int = 0  # of a DeltaNet
    experts: int = 0

    @property
    def head_size(self) -> int:
        return 256 if self.value_heads else 128

    def _mixer(self, layer: int) -> dict[str, tuple[int, ...]]:
        """Return the shapes of a layer's attention, or of its DeltaNet (three layers in four, in a hybrid model)."""
        width = self.width
        q_width = self.heads * self.head_size
        kv_width = self.kv_heads * self.head_size
        if self.value_heads and layer % 4 < 3:
            heads = self.value_heads
            values = 128 * self.value_heads
            weights = {"attn_qkv": (4096 + values, width), "attn_gate": (values, width), "ssm_out": (width, values)}
            weights |= {"ssm_alpha": (heads, width), "ssm_beta": (heads, width), "ssm_conv1d": (4096 + values, 4)}
            others = {"ssm_a": (heads,), "ssm_dt.bias": (heads,), "ssm_norm.weight": (128,)}
        else:
            weights = {"attn_q": (q_width * (2 if self.value_heads else 1), width), "attn_output": (width, q_width)}
            weights |= dict.fromkeys(("attn_k", "attn_v"), (kv_width, width))
            if self.architecture == "qwen2vl":
                others = {f"attn_{name}.bias": weights[f"attn_{name}"][:1] for name in "qkv"}
            else:
                others = {f"attn_{name}_norm.weight": (self.head_size,) for name in "qk"}
        return {f"{name}.weight": shape for name, shape in weights.items()} | others

    def _feed_forward(self) -> dict[str, tuple[int, ...]]:
        parts = {"gate": (self.hidden, self.width), "up": (self.hidden, self.width), "down": (self.width, self.hidden)}
        if not self.experts:
            return {f"ffn_{name}.weight": shape for name, shape in parts.items()}
        shapes = {"ffn_gate_inp.weight": (self.experts, self.width), "ffn_gate_inp_shexp.weight": (self.width,)}
        shapes |= {f"ffn_{name}_exps.weight": (self.experts, *shape) for name, shape in parts.items()}
        return shapes | {f"ffn_{name}_shexp.weight": shape for name, shape in parts.items()}

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """Return each tensor's shape by name."""
        shapes = {"token_embd.weight": (self.vocabulary, self.width)}
        norms = "attn_norm.weight", "post_attention_norm.weight" if self.value_heads else "ffn_norm.weight"
        for layer in range(self.layers):
            block = dict.fromkeys(norms, (self.width,)) | self._mixer(layer) | self._feed_forward()
            shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
        shapes["output_norm.weight"] = (self.width,)
        return shapes if self.tied else shapes | {"output.weight": shapes["token_embd.weight"]}

    def keys(self) -> dict:
        """Return the GGUF metadata, without the architecture's prefix."""
        keys = {"block_count": self.layers, "context_length": 128000, "embedding_length": self.width}
        keys |= {"feed_forward_length": self.hidden, "attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
        keys |= {"attention.head_count": self.heads, "attention.head_count_kv": self.kv_heads}
        if self.architecture == "qwen2vl":
            return keys | {"rope.dimension_sections": [16, 24, 24, 0]}
        keys |= dict.fromkeys(("attention.key_length", "attention.value_length"), self.head_size)
        if not self.value_heads:
            return keys | {"rope.dimension_sections": [24, 20, 20, 0], "n_deepstack_layers": len(self.tower.deepstack)}
        keys |= {"rope.dimension_sections": [11, 11, 10, 0], "rope.dimension_count": 64, "full_attention_interval": 4}
        keys |= {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16}
        keys |= {"ssm.time_step_rank": self.value_heads, "ssm.inner_size": 128 * self.value_heads}
        if self.experts:
            keys |= {"expert_count": self.experts, "expert_used_count": 8}
            keys |= dict.fromkeys(("expert_feed_forward_length", "expert_shared_feed_forward_length"), self.hidden)
        return keys


_WINDOWED = Tower(32, 1280, 3420)
_SMALL = Tower(12, 768, 3072, (), heads=12)
_MIDDLE = Tower(24, 1024, 4096, ())
_LARGE = Tower(27, 1152, 4304, ())
SIZES = {
    "3B": Shapes("qwen2vl", 36, 2048, 11008, 16, 2, 151936, True, _WINDOWED),
    "7B": Shapes("qwen2vl", 28, 3584, 18944, 28, 4, 152064, False, _WINDOWED),
    "3-VL-4B": Shapes("qwen3vl", 36, 2560, 9728, 32, 8, 151936, True, _MIDDLE._replace(deepstack=(5, 11, 17))),
    "3.5-0.8B": Shapes("qwen35", 24, 1024, 3584, 8, 2, 248320, True, _SMALL, 16),
    "3.5-2B": Shapes("qwen35", 24, 2048, 6144, 8, 2, 248320, True, _MIDDLE, 16),
    "3.5-4B": Shapes("qwen35", 32, 2560, 9216, 16, 4, 248320, True, _MIDDLE, 32),
    "3.5-27B": Shapes("qwen35", 64, 5120, 17408, 24, 4, 248320, False, _LARGE, 48),
    "3.5-35B-A3B": Shapes("qwen35moe", 12, 2048, 512, 16, 2, 248320, False, _LARGE, 32, 256),  # 12 of its 40 layers
}
