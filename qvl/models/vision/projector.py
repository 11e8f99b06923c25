"""The vision transformer, and what every family's projector has in common."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL import Image

from qvl.media.pictures import Picture
from qvl.media.sizes import Size
from qvl.media.sound import Sound
from qvl.media.video import Video
from qvl.models.layers.mlp import FEED_FORWARD_ROWS
from qvl.models.vision.tower import Tower
from qvl.models.weights import WeightLoader
from qvl_kernels import Activation, Compute, Matrix, Program, matmul

if TYPE_CHECKING:
    from qvl.models.spec import Family


class VisionTransformer(Tower):
    def __init__(self, weights: WeightLoader, activation: Activation, compute: Compute) -> None:
        super().__init__(weights, "vision", activation, compute)
        file = weights.file
        self.patch = file.integer("clip.vision.patch_size")
        self._mean, self._deviation = (
            file.array(f"clip.vision.image_{key}").astype(np.float32) for key in ("mean", "std")
        )
        if not (
            self._mean.shape == self._deviation.shape == (3,)
            and (np.abs(self._mean) < 1e3).all()
            and (np.abs(np.log(np.abs(self._deviation) + 1e-30)) < 10).all()
        ):
            raise file.damaged("its mean and deviation of pixels are not one sensible number for each colour")

    def patches(self, pixels: Image.Image, order: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        """Normalized, float32 [patches, channel * y * x]. `order` picks from the patches numbered row by row."""
        rows, columns = pixels.height // self.patch, pixels.width // self.patch
        grid = np.asarray(pixels)[: rows * self.patch, : columns * self.patch].reshape(
            rows, self.patch, columns, self.patch, 3
        )
        patches = grid.transpose(0, 2, 4, 1, 3).reshape(rows * columns, 3, -1)[order].astype(np.float32)
        patches -= 255 * self._mean[:, None]
        patches /= 255 * self._deviation[:, None]
        return patches.reshape(len(patches), -1)

    def working_bytes(self, patches: int) -> int:
        """The scratch of one picture, generously."""
        return (
            4 * patches * (10 * self.width + 4 * self.patch**2)
            + 8 * FEED_FORWARD_ROWS * self.blocks[0].feed_forward.scratch_width
        )


class Merger(NamedTuple):
    """From a token's patches, side by side, to its embedding."""

    up: Matrix
    down: Matrix

    @staticmethod
    def load(weights: WeightLoader, up: str, down: str, inputs: int, outputs: int) -> "Merger":
        hidden = weights.shape(f"{down}.weight")[1]
        return Merger(weights.matrix(up, inputs, hidden), weights.matrix(down, hidden, outputs))

    def __call__(self, program: Program, x: np.ndarray, add_to: np.ndarray | None = None) -> np.ndarray:
        return matmul(program, matmul(program, x, self.up, Activation.GELU), self.down, add_to=add_to)


class TokenBudget(NamedTuple):
    """A caller's bounds on tokens. None leaves the choice to the projector."""

    min_tokens: int | None = None  # of one picture, or one pair of frames
    max_tokens: int | None = None
    video: int | None = None  # most of a whole video
    fps: float | None = None


class MediaTokens(NamedTuple):
    """How one kind of medium appears in a prompt's text."""

    token: str  # that embeddings stand in for
    marker: str  # what a chat template writes
    whole: bool = False  # whether a reading's markup replaces all of the marker, or only the token

    @property
    def replaced(self) -> str:
        return self.marker if self.whole else self.token


class View(NamedTuple):
    """What a tower encodes by itself into a grid of tokens: a picture, a tile, two frames, or a stretch of sound."""

    rows: int
    columns: int
    content: Callable[[], Any]  # for `Projector.encode`. It decodes and resizes only when called.
    time: int | None = None  # if it lies over its reading's first view, by how many positions it is later


@dataclass(frozen=True)
class MediaLayout:
    """How a medium enters a prompt. It is known before any pixel is touched."""

    size: Size
    shrunk: bool
    markup: str  # with its marking's token for each view
    views: list[View]
    frames: tuple[int, ...] = ()  # of a video

    @property
    def tokens(self) -> int:
        return sum(view.rows * view.columns for view in self.views)


class Projector:
    """An mmproj file: a vision transformer, and the layers that turn its patches into a language model's embeddings."""

    tower: VisionTransformer
    output_width: int
    deepstack = 0  # features as wide, that are added after the language model's first layers, one to each
    patches_per_token: int
    max_tokens: float  # of one picture, unless a budget says otherwise
    typical_sides: tuple[int, ...]  # of square views that between them need every kernel

    def __init__(self, family: "Family", weights: WeightLoader, compute: Compute) -> None:
        self.family = family
        self.compute = compute

    def layout_image(self, picture: Picture, budget: TokenBudget) -> MediaLayout:
        raise NotImplementedError

    def layout_video(self, video: Video, budget: TokenBudget) -> MediaLayout:
        raise NotImplementedError

    def layout_audio(self, sound: Sound) -> MediaLayout:
        raise NotImplementedError

    def coordinate_scale(self, layout: MediaLayout) -> Size:
        """The width and height that the model gives a picture in its boxes and points."""
        return layout.size if self.family.box_scale == "pixels" else (1000, 1000)

    def encode(self, program: Program, content: Any, /) -> np.ndarray:
        """A view's embeddings: [tokens, output width], row by row, and beside them any deepstack features."""
        raise NotImplementedError

    def _typical_contents(self) -> list[Any]:
        return [Image.new("RGB", (side, side)) for side in self.typical_sides]

    def compile(self) -> None:
        """Get ready the kernels of a view with few tokens, and of one with many."""
        for content in self._typical_contents():
            program = Program(self.compute)
            self.encode(program, content)
            program.compile()
