"""`Architecture`, which describes a model's decoder. `Family`, in `vision/projector.py`, describes its projector.

They do not map one to one: InternVL fits three architectures, and `qwen2vl` serves three families. The records
themselves are in `qvl/models/families/`, one file for each family.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from qvl.models.layers.attention import load_attention
from qvl.models.layers.block import FeedForwardLayer, Mixer, TransformerBlock
from qvl.models.layers.config import DecoderConfig
from qvl.models.layers.mlp import load_swiglu
from qvl.models.layers.norm import Norm, load_norm
from qvl.models.layers.rope import Axes
from qvl.models.weights import WeightLoader

FAMILY_KEY = "qvl.vision_family"  # qvl's converter stores the family's name under this key in the model's file
EAGLE3 = "eagle3"  # the `general.architecture` of an EAGLE-3 draft head; see `draft_heads.py`


@dataclass(frozen=True)
class Architecture:
    """How one kind of decoder differs from the others, beyond what its file's tensors and keys already say."""

    name: str  # the file's `general.architecture`
    model_types: tuple[str, ...] = ()  # the `model_type` in the config.json of its text-only checkpoints
    mixer: Callable[[WeightLoader, DecoderConfig, str, Norm], Mixer] = load_attention
    feed_forward: Callable[[WeightLoader, DecoderConfig, str, Norm], FeedForwardLayer] = load_swiglu
    second_norm: str = "ffn_norm"  # the tensor name of the norm before the feed-forward layer
    rope_axes: Axes | None = None  # for M-RoPE, how a head's pairs are shared among time, row and column
    rope_adjacent_pairs: bool = False  # the converter permuted Q and K, so that pair i is elements 2i and 2i + 1
    default_rope_base: float | None = None  # for files that do not state `rope.freq_base`
    # What shows that a model reasons between <think> tags: its chat template, or only its answer.
    thinking_shown_by: Literal["template", "answer"] | None = "template"

    def load_block(self, weights: WeightLoader, config: DecoderConfig, name: str) -> TransformerBlock:
        """Load the transformer block whose tensor names start with `name`, such as "blk.0"."""
        return TransformerBlock(
            self.mixer(weights, config, name, load_norm(weights, config, f"{name}.attn_norm")),
            self.feed_forward(weights, config, name, load_norm(weights, config, f"{name}.{self.second_norm}")),
        )
