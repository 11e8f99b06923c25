"""The base of the projectors whose vision tower takes one fixed size, so that pictures are cut into square tiles."""

import functools
from collections.abc import Callable

import numpy as np
from PIL import Image

from qvl.errors import QvlError
from qvl.media.sizes import Size
from qvl.models.layers.positions import squares
from qvl.models.spec import Family
from qvl.models.vision.projector import Projector, View, VisionTransformer
from qvl.models.weights import WeightLoader
from qvl_kernels import Activation, Compute, Matrix


class TiledProjector(Projector):
    """A projector that encodes each tile separately, and merges squares of patches into tokens (pixel shuffle)."""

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
        self.tower = tower = VisionTransformer(weights, activation, compute)
        self.tile = file.integer("clip.vision.image_size", minimum=tower.patch)  # pixels a side
        self.merge = file.integer("clip.vision.projector.scale_factor", default_merge)  # a token's side, in patches
        self.side = self.tile // tower.patch  # a tile's side, in patches
        if self.side % self.merge:
            raise file.unsupported(
                f"its tiles of {self.side} patches a side cannot be merged in squares of {self.merge}"
            )
        self.patches_per_token = self.merge**2
        self.typical_sides = (self.tile,)
        self.tile_tokens = (self.side // self.merge) ** 2

        kernel = weights.floats("v.patch_embd.weight", tower.width, 3, tower.patch, tower.patch)
        bias = weights.floats("v.patch_embd.bias", tower.width)
        self.patch_embd = Matrix.from_floats(kernel.reshape(tower.width, -1), bias)

    @property
    def squares(self) -> np.ndarray:
        """The indices of each token's patches, [tokens, patches per token]."""
        return squares(self.side, self.side, self.merge)

    def _tiles(self, size: Size, resized: Callable[[], Image.Image]) -> list[View]:
        """Return a view for each tile, in row-major order. `resized` lazily makes the picture of this `size`."""
        resized = functools.cache(resized)
        side = self.side // self.merge
        tile = self.tile

        def cut(left: int, top: int) -> Image.Image:
            return resized().crop((left, top, left + tile, top + tile))

        lefts, tops = (range(0, length, tile) for length in size)
        return [View(side, side, functools.partial(cut, left, top)) for top in tops for left in lefts]

    def _too_few_tokens(self) -> QvlError:
        return QvlError(
            f"a picture takes at least {self.tile_tokens} tokens with this projector; raise --image-max-tokens"
        )
