"""The base of the projectors whose vision tower takes one fixed size, so that pictures are cut into square tiles."""

import functools
from collections.abc import Callable

import numpy as np
from PIL import Image

from qvl.errors import QvlError
from qvl.media.sizes import Size
from qvl.models.layers.positions import squares
from qvl.models.vision.projector import Encoding, Family, Projector, View
from qvl.models.vision.tower import VisionTransformer
from qvl.models.weights import WeightLoader
from qvl_kernels import Activation, Compute, Matrix, Program, matmul


class TiledProjector(Projector):
    """A projector that encodes each tile separately, and merges squares of patches into tokens (pixel shuffle).

    `default_merge` is for files that state no scale factor. It is 1 where each patch is a token.
    """

    def __init__(
        self,
        family: Family,
        weights: WeightLoader,
        compute: Compute,
        activation: Activation,
        default_merge: int | None = None,
    ) -> None:
        super().__init__(family, weights, compute)
        file = weights.file
        self.tower = tower = VisionTransformer(weights, activation, self.compute)
        self.tile_pixels = file.integer("clip.vision.image_size", minimum=tower.patch)  # pixels a side
        self.merge_size = file.integer(
            "clip.vision.projector.scale_factor", default_merge
        )  # a token's side, in patches
        self.patches_per_side = self.tile_pixels // tower.patch  # a tile's side, in patches
        if self.patches_per_side % self.merge_size:
            raise file.unsupported(
                f"its tiles of {self.patches_per_side} patches a side cannot be merged in squares of {self.merge_size}"
            )
        self.patches_per_token = self.merge_size**2
        self.warm_up_sides = (self.tile_pixels,)
        self.tile_tokens = (self.patches_per_side // self.merge_size) ** 2

        conv_weight = weights.floats("v.patch_embd.weight", tower.width, 3, tower.patch, tower.patch)
        bias = weights.floats("v.patch_embd.bias", tower.width)
        self.patch_embd = Matrix.from_floats(conv_weight.reshape(tower.width, -1), bias)

    @property
    def token_patches(self) -> np.ndarray:
        """The indices of each token's patches, [tokens, patches per token]."""
        return squares(self.patches_per_side, self.patches_per_side, self.merge_size)

    def _add_patches(self, program: Program, pixels: np.ndarray, add_to: np.ndarray) -> None:
        """Record the patch embedding of a tile, uint8 [y, x, 3], with the patches in row-major order."""
        patches = self.tower.patches(program, np.asarray(pixels), np.arange(self.patches_per_side**2))
        matmul(program, patches, self.patch_embd, add_to=add_to, exact=True)

    def program_for(self, tile: Image.Image, earlier: Encoding | None = None) -> Encoding:
        """All tiles have one size, so a picture's first tile records the program for all."""
        if earlier and earlier.pixels is not None:
            earlier.pixels[:] = tile
            return earlier
        pixels = np.array(tile)
        return super().program_for(pixels)._replace(pixels=pixels)

    def _tiles(self, size: Size, resized: Callable[[], Image.Image]) -> list[View]:
        """Return a view for each tile, in row-major order. `resized` lazily makes the picture of this `size`."""
        resized = functools.cache(resized)
        tokens_per_side = self.patches_per_side // self.merge_size
        tile = self.tile_pixels

        def cut(left: int, top: int) -> Image.Image:
            return resized().crop((left, top, left + tile, top + tile))

        lefts, tops = (range(0, length, tile) for length in size)
        return [
            View(tokens_per_side, tokens_per_side, functools.partial(cut, left, top)) for top in tops for left in lefts
        ]

    def _too_few_tokens(self) -> QvlError:
        return QvlError(
            f"a picture takes at least {self.tile_tokens} tokens with this projector; raise --image-max-tokens"
        )
