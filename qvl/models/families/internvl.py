"""InternVL. Its projector takes a grid of square tiles in about the picture's shape, then a thumbnail as one more.

The tower has a class token, learned position embeddings and layer scale. The decoder is Qwen2's or Qwen3's.
"""

from dataclasses import replace

import numpy as np
from PIL import Image

from qvl.media.pictures import Picture
from qvl.media.sizes import closest_grid
from qvl.models.families.text_only import QWEN2_DECODER, QWEN3_DECODER, QWEN3_MOE_DECODER
from qvl.models.layers.attention import Attention
from qvl.models.layers.block import TransformerBlock
from qvl.models.layers.mlp import Mlp
from qvl.models.layers.norm import Norm
from qvl.models.vision.projector import Family, MediaLayout, MediaTokens, Merger, Patches
from qvl.models.vision.tiles import TiledProjector
from qvl.models.weights import WeightLoader
from qvl.options.budget import TokenBudget
from qvl_kernels import Activation, Compute, Program, copy, gather

BICUBIC = Image.Resampling.BICUBIC
MERGER_EPSILON = 1e-5  # for the merger's LayerNorm
DEFAULT_TILES = 12  # the most tiles for a picture, if the file does not state it
MAX_TILES = 128


class InternVlProjector(TiledProjector):
    """The vision tower of InternVL (InternViT), and the pixel shuffle and merger that follow it."""

    def __init__(self, family: Family, weights: WeightLoader, compute: Compute) -> None:
        file = weights.file
        activation = Activation.SILU if file.integer("clip.use_silu", 0, minimum=0) else Activation.GELU
        super().__init__(family, weights, compute, activation, default_merge=2)
        tower = self.tower
        merged_width = self.patches_per_token * self.tower.width
        self.max_tiles = file.integer("clip.vision.preproc_max_tiles", DEFAULT_TILES, maximum=MAX_TILES)
        self.min_tiles = file.integer("clip.vision.preproc_min_tiles", 1, maximum=self.max_tiles)
        self.max_tokens = self._tokens(self.max_tiles)

        # The tower's input starts from the position embeddings, with a class token in the first row. That token is
        # attended to, and then dropped.
        positions = weights.squeezed("v.position_embd.weight", 1 + self.patches_per_side**2, tower.width)
        self.initial_rows = np.vstack([positions[:1] + weights.squeezed("v.class_embd", tower.width), positions[1:]])
        tower.blocks = [self._with_layer_scale(weights, block) for block in tower.blocks]
        self.post_ln = tower.norm(weights, "v.post_ln") if "v.post_ln.weight" in weights else None
        self.output_width = weights.shape("mm.model.mlp.3.weight")[0]
        self.merger_norm = Norm.load(weights, "mm.model.mlp.0", merged_width, MERGER_EPSILON)
        self.merger = Merger.load(weights, "mm.model.mlp.1", "mm.model.mlp.3", merged_width, self.output_width)
        weights.refuse_unused()

    def _with_layer_scale(self, weights: WeightLoader, block: TransformerBlock) -> TransformerBlock:
        """Return the block with layer scale on both sublayers' outputs, and with QK norms if the file has them.

        The 6B tower has those norms, which span all heads.
        """
        attention, feed_forward = block
        assert isinstance(attention, Attention) and isinstance(feed_forward, Mlp)
        first, second = (weights.floats(f"{attention.name}.ls{number}.weight", self.tower.width) for number in (1, 2))
        names = [f"{attention.name}.attn_{each}_norm" for each in "qk"]
        qk_norms = [self.tower.norm(weights, name) for name in names if f"{names[0]}.weight" in weights]
        return TransformerBlock(
            replace(attention, output=attention.output.scaled(first), qk_norms=qk_norms),
            replace(feed_forward, down=feed_forward.down.scaled(second)),
        )

    def _tokens(self, tiles: int) -> int:
        """Return the tokens for this many tiles, including the thumbnail that is added to two or more."""
        return (tiles + (tiles > 1)) * self.tile_tokens

    def layout_image(self, picture: Picture, budget: TokenBudget) -> MediaLayout:
        """Choose the grid that is closest to the picture's shape, among the tile counts that the budget allows."""
        counts = range(1, MAX_TILES + 1)
        limit = budget.max_tokens or max(self.max_tokens, (budget.min_tokens or 0) + self.tile_tokens)
        maximum = max((tiles for tiles in counts if self._tokens(tiles) <= limit), default=0)
        if not maximum:
            raise self._too_few_tokens()
        minimum = next((tiles for tiles in counts if self._tokens(tiles) >= (budget.min_tokens or 0)), maximum)
        minimum = min(minimum if budget.min_tokens else self.min_tiles, maximum)
        columns, rows = closest_grid(picture.size, self.tile_pixels, minimum, maximum)
        size = columns * self.tile_pixels, rows * self.tile_pixels
        views = self._tiles(size, lambda: picture.resized(BICUBIC, size))
        if len(views) > 1:
            views += self._tiles(
                (self.tile_pixels, self.tile_pixels),
                lambda: picture.resized(BICUBIC, (self.tile_pixels, self.tile_pixels)),
            )
        shrunk = picture.size[0] * picture.size[1] > maximum * self.tile_pixels**2
        return MediaLayout(size, shrunk, f"<img>{self.family.image_token * len(views)}</img>", views)

    def embed(self, program: Program, pixels: np.ndarray) -> Patches:
        copy(program, self.initial_rows, to=(x := program.rows(*self.initial_rows.shape)))
        self._add_patches(program, pixels, add_to=x[1:])
        return Patches(x, 1 + self.token_patches)  # no token takes the class token's row

    def merge(self, program: Program, patches: Patches, embeddings: np.ndarray) -> None:
        x = gather(program, self.post_ln(program, patches.x) if self.post_ln else patches.x, patches.of_tokens)
        self.merger(program, self.merger_norm(program, x), embeddings)


INTERNVL = Family(
    name="InternVL",
    architectures=(QWEN2_DECODER, QWEN3_DECODER, QWEN3_MOE_DECODER),
    model_types={"internvl": None, "internvl_chat": None},
    projector=InternVlProjector,
    projector_types=("internvl",),
    media_tokens={"image": MediaTokens("<IMG_CONTEXT>", "<IMG_CONTEXT>\n")},
    box_scale="thousandths",
)
