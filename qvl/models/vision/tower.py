"""The transformer encoder that is the body of every vision tower and audio tower."""

from collections.abc import Callable, Sequence

import numpy as np

from qvl.models.layers.attention import Attention
from qvl.models.layers.block import ForwardContext, TransformerBlock
from qvl.models.layers.mlp import Mlp
from qvl.models.layers.norm import Norm
from qvl.models.weights import WeightLoader
from qvl_kernels import Activation, Compute, Program, Rotation, Windows, aligned_bytes


class Tower:
    """A stack of transformer blocks with bidirectional attention, loaded from an mmproj file."""

    def __init__(self, weights: WeightLoader, modality: str, activation: Activation, compute: Compute) -> None:
        """Load the blocks. `modality` is "vision" or "audio"; the tensor names start with its first letter."""
        file = weights.file
        blocks = f"{modality[0]}.blk"
        self.width = file.integer(f"clip.{modality}.embedding_length")
        count = file.integer(f"clip.{modality}.attention.head_count")
        self.heads = Windows.heads(count, self.width // count, compute)
        if self.heads.fault or self.width % count:
            raise file.unsupported(self.heads.fault or f"its {count} heads cannot share a width of {self.width}")
        self.epsilon = file.number(f"clip.{modality}.attention.layer_norm_epsilon")
        self.blocks = [
            TransformerBlock(
                Attention.load(weights, block, "attn_out", self.norm(weights, f"{block}.ln1"), self.heads),
                Mlp.load(weights, block, self.norm(weights, f"{block}.ln2"), activation, gated=False),
            )
            for block in (f"{blocks}.{number}" for number in range(file.integer(f"clip.{modality}.block_count")))
        ]

    def norm(self, weights: WeightLoader, name: str, epsilon: float | None = None) -> Norm:
        """Load a norm of the tower's width, by default with the tower's epsilon."""
        return Norm.load(weights, name, self.width, epsilon or self.epsilon)

    def __call__(
        self,
        program: Program,
        x: np.ndarray,
        rotation: Rotation | None,
        windows: Sequence[tuple[int, ...]],
        after_block: Callable[[int], None] = lambda number: None,
    ) -> None:
        """Record all the blocks, which update `x` in place. `after_block` is called with each block's index.

        `windows` gives, for each block, the lengths of the consecutive groups of rows that attend to each other.
        """
        memory = aligned_bytes(max(Windows.bytes_needed(lengths, self.heads) for lengths in set(windows)))
        sequences = {lengths: Windows(lengths, self.heads, memory) for lengths in set(windows)}
        program.show("patches", x)
        for number, (block, lengths) in enumerate(zip(self.blocks, windows, strict=True)):
            block.mixer.add_to(program, x, ForwardContext(rotation, sequences[lengths]))
            block.feed_forward.add_to(program, x)
            after_block(number)
