"""What the layers of one decoder are built from."""

from dataclasses import dataclass
from functools import cached_property

from qvl.models.layers.norm import Norm
from qvl.models.weights import WeightLoader
from qvl_kernels import Heads


@dataclass(frozen=True)
class DecoderConfig:
    weights: WeightLoader
    key_type: str
    value_type: str

    def integer(self, key: str, default: int | None = None, minimum: int = 1, maximum: int = 2**32) -> int:
        """`key` is without the architecture's name."""
        return self.weights.file.integer(
            f"{self.weights.file.architecture}.{key}", default, minimum=minimum, maximum=maximum
        )

    @cached_property
    def width(self) -> int:
        return self.integer("embedding_length")

    @cached_property
    def draft_layers(self) -> range:
        """Blocks for multi-token prediction. Where a file has them, they come last and count among its blocks."""
        count = self.integer("block_count")
        return range(count - self.integer("nextn_predict_layers", 0, minimum=0, maximum=min(count - 1, 16)), count)

    @property
    def layers(self) -> int:
        if self.draft_layers and "blk.0.attn_norm.weight" not in self.weights:
            raise self.weights.file.error(
                "it holds only a model's block for multi-token prediction; give the model itself, and this with -md"
            )
        return self.draft_layers.start

    @cached_property
    def heads(self) -> Heads:
        count = self.integer("attention.head_count")
        kv_count = self.integer("attention.head_count_kv", count)
        size = self.integer("attention.key_length", self.width // count)
        heads = Heads(count, kv_count, size, self.key_type, self.value_type)
        if heads.fault:
            raise self.weights.file.unsupported(heads.fault)
        return heads

    def norm(self, name: str, width: int | None = None) -> Norm:
        epsilon = self.weights.file.number(f"{self.weights.file.architecture}.attention.layer_norm_rms_epsilon")
        return Norm.load(self.weights, name, width or self.width, epsilon)

    def head_norms(self, block: str) -> list[Norm]:
        return [self.norm(f"{block}.attn_{each}_norm", self.heads.size) for each in "qk"]
