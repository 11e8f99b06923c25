"""SmolVLM. Its projector, Idefics3's, takes square tiles and then the whole picture squashed into one more tile.

The tower has learned position embeddings, and the decoder is Llama's.
"""

import functools

import numpy as np
from PIL import Image

from qvl.media.pictures import Picture
from qvl.media.sizes import fit_to_tiles
from qvl.models.families.text_only import LLAMA_DECODER
from qvl.models.vision.projector import Family, MediaLayout, MediaTokens, Patches
from qvl.models.vision.tiles import TiledProjector
from qvl.models.weights import WeightLoader
from qvl.options.budget import TokenBudget
from qvl_kernels import Activation, Compute, Program, ceil_div, copy, gather, matmul

SEPARATOR = "<fake_token_around_image>"  # comes before each tile, and after the last
LANCZOS = Image.Resampling.LANCZOS


class Idefics3Projector(TiledProjector):
    """The vision tower of SmolVLM, and the pixel shuffle and linear layer that follow it."""

    def __init__(self, family: Family, weights: WeightLoader, compute: Compute) -> None:
        super().__init__(family, weights, compute, Activation.TANH_GELU)
        default = 4 * self.tile_pixels  # as in every SmolVLM
        self.longest_side = weights.file.integer("clip.vision.preproc_image_size", default, maximum=4 * default)
        self.max_tokens = (ceil_div(self.longest_side, self.tile_pixels) ** 2 + 1) * self.tile_tokens
        self.position_embd = weights.floats("v.position_embd.weight", self.patches_per_side**2, self.tower.width)
        self.post_ln = self.tower.norm(weights, "v.post_ln")
        self.output_width = weights.shape("mm.model.fc.weight")[0]
        self.fc = weights.matrix("mm.model.fc", self.patches_per_token * self.tower.width, self.output_width)
        weights.refuse_unused()

    def layout_image(self, picture: Picture, budget: TokenBudget) -> MediaLayout:
        """Use as many tiles as the budget allows. `min_tokens` is ignored, as small pictures are always enlarged."""
        for longest_side in range(self.longest_side, 0, -self.tile_pixels):
            layout = self._tiled(picture, longest_side)
            if layout.tokens <= (budget.max_tokens or layout.tokens):
                return layout
        raise self._too_few_tokens()

    def _tiled(self, picture: Picture, longest_side: int) -> MediaLayout:
        """Return the layout for a picture whose longer side is scaled to `longest_side` pixels."""
        scaled, size = fit_to_tiles(picture.size, longest_side, self.tile_pixels)
        resized = functools.cache(lambda: picture.resized(LANCZOS, scaled, size))
        markup = ""
        views = []
        whole = (self.tile_pixels, self.tile_pixels)
        if size != whole:
            columns, rows = (range(1, side // self.tile_pixels + 1) for side in size)
            lines = ("".join(f"{SEPARATOR}<row_{y}_col_{x}>{self.family.image_token}" for x in columns) for y in rows)
            markup = "\n".join(lines) + "\n\n"
            views = self._tiles(size, resized)
        markup += f"{SEPARATOR}<global-img>{self.family.image_token}{SEPARATOR}"
        views += self._tiles(whole, lambda: resized().resize(whole, LANCZOS))
        return MediaLayout(size, max(picture.size) > longest_side, markup, views)

    def embed(self, program: Program, pixels: np.ndarray) -> Patches:
        copy(program, self.position_embd, to=(x := program.rows(*self.position_embd.shape)))
        self._add_patches(program, pixels, add_to=x)
        return Patches(x, self.token_patches)

    def merge(self, program: Program, patches: Patches, embeddings: np.ndarray) -> None:
        matmul(
            program, gather(program, self.post_ln(program, patches.x), patches.of_tokens), self.fc, write_to=embeddings
        )


SMOLVLM = Family(
    name="SmolVLM",
    architectures=(LLAMA_DECODER,),
    model_types={"idefics3": LLAMA_DECODER, "smolvlm": LLAMA_DECODER},
    projector=Idefics3Projector,
    projector_types=("idefics3",),
    media_tokens={"image": MediaTokens("<image>", "<image>")},
    box_scale=None,
)
