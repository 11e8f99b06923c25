"""The transformer encoder that is the body of every vision tower and audio tower."""

from collections.abc import Callable, Sequence

import numpy as np

from qvl.models.layers.attention import Attention
from qvl.models.layers.block import ForwardContext, TransformerBlock
from qvl.models.layers.mlp import FEED_FORWARD_ROWS, Mlp
from qvl.models.layers.norm import Norm
from qvl.models.weights import WeightLoader
from qvl_kernels import Activation, Compute, Program, Rotation, Windows, aligned_bytes, cut_patches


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
        blocks: Sequence[int] | None = None,
    ) -> None:
        """Record these `blocks`, or all, which update `x` in place. `after_block` is called with each one's index.

        `windows` gives, for each block, the lengths of the consecutive groups of rows that attend to each other.
        """
        memory = aligned_bytes(max(Windows.bytes_needed(lengths, self.heads) for lengths in set(windows)))
        sequences = {lengths: Windows(lengths, self.heads, memory) for lengths in set(windows)}
        program.show("patches", x)
        for number in range(len(self.blocks)) if blocks is None else blocks:
            self.blocks[number].mixer.add_to(program, x, ForwardContext(rotation, sequences[windows[number]]))
            self.blocks[number].feed_forward.add_to(program, x)
            after_block(number)


class VisionTransformer(Tower):
    """The vision tower: a `Tower` that also cuts pictures into normalized patches."""

    def __init__(self, weights: WeightLoader, activation: Activation, compute: Compute) -> None:
        super().__init__(weights, "vision", activation, compute)
        file = weights.file
        self.patch = file.integer("clip.vision.patch_size")  # pixels a side
        self._mean, self._std = (file.array(f"clip.vision.image_{key}").astype(np.float32) for key in ("mean", "std"))
        if not (
            self._mean.shape == self._std.shape == (3,)
            and (np.abs(self._mean) < 1e3).all()
            and (np.abs(np.log(np.abs(self._std) + 1e-30)) < 10).all()
        ):
            raise file.damaged("its mean and deviation of pixels are not one sensible number for each colour")

    def patches(self, program: Program, pixels: np.ndarray, order: np.ndarray) -> np.ndarray:
        """Record the cutting of uint8 [y, x, 3] into the patches that `order` lists by their row-major indices."""
        return cut_patches(program, pixels, self.patch, order, 255 * self._mean, 255 * self._std)

    def working_bytes(self, patches: int) -> int:
        """Return a generous estimate of the scratch memory for encoding this many patches."""
        return (
            4 * patches * (10 * self.width + 4 * self.patch**2)
            + 8 * FEED_FORWARD_ROWS * self.blocks[0].feed_forward.scratch_width
        )
