"""What the projectors have in common whose towers see one size only, and so take a picture in square tiles."""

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
        self.tile = file.integer("clip.vision.image_size", minimum=tower.patch)
        self.merge = file.integer("clip.vision.projector.scale_factor", default_merge)
        self.side = self.tile // tower.patch  # in patches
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
        """Each token's patches."""
        return squares(self.side, self.side, self.merge)

    def _tiles(self, size: Size, resized: Callable[[], Image.Image]) -> list[View]:
        """Row by row."""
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
