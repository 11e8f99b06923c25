"""A decoder's hyperparameters, read from its GGUF metadata."""

from dataclasses import dataclass
from functools import cached_property

from qvl.files.gguf import GgufFile
from qvl_kernels import Heads


@dataclass(frozen=True)
class DecoderConfig:
    """A decoder's hyperparameters. Each is read and checked when it is first needed."""

    file: GgufFile
    key_type: str = "f16"  # of the KV cache
    value_type: str = "f16"

    def integer(self, key: str, default: int | None = None, minimum: int = 1, maximum: int = 2**32) -> int:
        """Return the integer under "ARCHITECTURE.`key`"."""
        return self.file.integer(f"{self.file.architecture}.{key}", default, minimum=minimum, maximum=maximum)

    @cached_property
    def width(self) -> int:
        """The hidden size."""
        return self.integer("embedding_length")

    @cached_property
    def norm_epsilon(self) -> float:
        return self.file.number(f"{self.file.architecture}.attention.layer_norm_rms_epsilon")

    @cached_property
    def draft_layers(self) -> range:
        """The numbers of the blocks for multi-token prediction. They come last, and count in `block_count`."""
        count = self.integer("block_count")
        return range(count - self.integer("nextn_predict_layers", 0, minimum=0, maximum=min(count - 1, 16)), count)

    @property
    def layers(self) -> int:
        """The number of transformer blocks, without those for multi-token prediction."""
        if self.draft_layers and "blk.0.attn_norm.weight" not in self.file:
            raise self.file.error(
                "it holds only a model's block for multi-token prediction; give the model itself, and this with -md"
            )
        return self.draft_layers.start

    @cached_property
    def heads(self) -> Heads:
        """The number and size of the attention heads, and the types of their KV cache."""
        count = self.integer("attention.head_count")
        kv_count = self.integer("attention.head_count_kv", count)
        size = self.integer("attention.key_length", self.width // count)
        heads = Heads(count, kv_count, size, self.key_type, self.value_type)
        if heads.fault:
            raise self.file.unsupported(heads.fault)
        return heads
