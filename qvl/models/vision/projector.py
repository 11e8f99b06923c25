"""The vision transformer (ViT), the base class of projectors, and the records that lay media out in a prompt."""

from collections.abc import Callable
from dataclasses import dataclass, replace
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
from qvl_kernels import Activation, Compute, Matrix, Program, matmul, requantized_form

if TYPE_CHECKING:
    from qvl.models.spec import Family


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

    def patches(self, program: Program, pixels: Image.Image, order: np.ndarray | slice = np.s_[:]) -> np.ndarray:
        """Return a picture's normalized patches, float32 [patches, channel * y * x], as an input of the program.

        `order` selects and orders them by their row-major indices.
        """
        rows, columns = pixels.height // self.patch, pixels.width // self.patch
        cropped = np.asarray(pixels)[: rows * self.patch, : columns * self.patch]
        grid = cropped.reshape(rows, self.patch, columns, self.patch, 3)
        ordered = grid.transpose(0, 2, 4, 1, 3).reshape(rows * columns, -1)[order]
        patches = program.input(len(ordered), 3 * self.patch**2, once=True)
        np.subtract(ordered, np.repeat(255 * self._mean, self.patch**2), out=patches)
        patches /= np.repeat(255 * self._std, self.patch**2)
        return patches

    def working_bytes(self, patches: int) -> int:
        """Return a generous estimate of the scratch memory for encoding this many patches."""
        return (
            4 * patches * (10 * self.width + 4 * self.patch**2)
            + 8 * FEED_FORWARD_ROWS * self.blocks[0].feed_forward.scratch_width
        )


class Merger(NamedTuple):
    """The two-layer GELU MLP that turns a token's concatenated patches into its image embedding."""

    up: Matrix
    down: Matrix

    @staticmethod
    def load(weights: WeightLoader, up: str, down: str, inputs: int, outputs: int) -> "Merger":
        """Load the two linear layers whose tensors are named `up` and `down`."""
        hidden = weights.shape(f"{down}.weight")[1]
        return Merger(weights.matrix(up, inputs, hidden), weights.matrix(down, hidden, outputs))

    def __call__(self, program: Program, x: np.ndarray, add_to: np.ndarray | None = None) -> np.ndarray:
        return matmul(program, matmul(program, x, self.up, Activation.GELU), self.down, add_to=add_to)


class TokenBudget(NamedTuple):
    """A caller's limits on the tokens of pictures and videos. None leaves the choice to the projector."""

    min_tokens: int | None = None  # this and `max_tokens` are for one picture, or one pair of frames
    max_tokens: int | None = None
    video: int | None = None  # the most tokens for a whole video
    fps: float | None = None  # the frames to sample from each second of video

    def with_limits(self, minimum: int | None, maximum: int | None) -> "TokenBudget":
        """Return a copy with other limits for a picture. A limit that is kept gives way to a new one."""
        minimum = minimum or (self.min_tokens and min(self.min_tokens, maximum or self.min_tokens))
        maximum = maximum or (self.max_tokens and max(self.max_tokens, minimum or 0))
        return self._replace(min_tokens=minimum, max_tokens=maximum)


class MediaTokens(NamedTuple):
    """The special tokens that stand for one kind of media in a prompt's text."""

    token: str  # the placeholder that embeddings replace
    marker: str  # what a chat template writes, which includes the placeholder
    whole: bool = False  # whether a layout's markup replaces all of the marker, or only the token

    @property
    def replaced(self) -> str:
        """The text in a rendered prompt that `MediaLayout.markup` replaces."""
        return self.marker if self.whole else self.token


class View(NamedTuple):
    """What a tower encodes at once into a grid of tokens: a picture, a tile, two frames, or a stretch of sound."""

    rows: int
    columns: int
    content: Callable[[], Any]  # returns the input for `Projector.encode`; decodes and resizes only when called
    # Its M-RoPE time offset from the layout's first view, whose rows and columns it then shares. None means that its
    # positions follow those of the preceding tokens.
    time: int | None = None
    kept: np.ndarray | None = None  # the row-major indices of the tokens that patch pruning left; None is all

    @property
    def tokens(self) -> int:
        """The number of its embeddings."""
        return self.rows * self.columns if self.kept is None else len(self.kept)


@dataclass(frozen=True)
class MediaLayout:
    """How one picture, video or sound enters a prompt. It is computed from the size alone, before any resizing."""

    size: Size  # in pixels, after resizing
    shrunk: bool  # whether a limit made it smaller, or left a video fewer frames
    markup: str  # its text in the prompt, with one placeholder token for each view
    views: list[View]
    frames: tuple[int, ...] = ()  # the indices of a video's sampled frames

    @property
    def tokens(self) -> int:
        """The number of embeddings in all of its views."""
        return sum(view.tokens for view in self.views)


class Projector:
    """The base class for mmproj files: a vision tower, and the layers that turn its output into image embeddings."""

    tower: VisionTransformer
    output_width: int
    # The number of deepstack features, each `output_width` wide. Feature i is added after the decoder's layer i.
    deepstack = 0
    can_prune = False  # whether it has `pruned`
    patches_per_token: int
    max_tokens: float  # for one picture, unless a budget says otherwise
    warm_up_sides: tuple[int, ...]  # the sides, in pixels, of square pictures that together use every kernel

    def __init__(self, family: "Family", weights: WeightLoader, compute: Compute) -> None:
        """Begin to load a projector. If its weights are quantized, it encodes pictures in coarse int8."""
        self.family = family
        self.asked_compute = compute
        self.compute = replace(compute, coarse=not compute.exact and (compute.coarse or weights.is_quantized))

    def compute_for(self, content: Any) -> Compute:
        """Return the settings with which this input of `encode` is encoded."""
        return self.compute

    @property
    def would_gain_from_quantizing(self) -> bool:
        """Whether it computes in floats, although this CPU has faster int8 and the caller did not ask for exactness."""
        return not (self.compute.coarse or self.compute.exact) and requantized_form() is not None

    def layout_image(self, picture: Picture, budget: TokenBudget) -> MediaLayout:
        """Choose a picture's size and views within the budget."""
        raise NotImplementedError

    def pruned(self, picture: Picture, layout: MediaLayout, tolerance: int) -> MediaLayout:
        """Return a picture's layout without the tokens that repeat their neighbours. This decodes the picture."""
        raise NotImplementedError

    def layout_video(self, video: Video, budget: TokenBudget) -> MediaLayout:
        """Choose a video's frames, size and views within the budget."""
        raise NotImplementedError

    def layout_audio(self, sound: Sound) -> MediaLayout:
        """Split a sound into views."""
        raise NotImplementedError

    def coordinate_scale(self, layout: MediaLayout) -> Size:
        """Return a picture's width and height in the units of the model's boxes and points."""
        return layout.size if self.family.box_scale == "pixels" else (1000, 1000)

    def encode(self, program: Program, content: Any, /) -> np.ndarray:
        """Record the encoding of one view, and return the array that its embeddings will fill.

        That is [tokens, output width] in row-major order, with any deepstack features in further columns.
        """
        raise NotImplementedError

    def _typical_contents(self) -> list[Any]:
        """Return blank inputs for `encode` that together use every kernel."""
        return [Image.new("RGB", (side, side)) for side in self.warm_up_sides]

    def compile(self) -> None:
        """Compile the kernels, for views with few tokens and with many."""
        for content in self._typical_contents():
            program = Program(self.compute_for(content))
            self.encode(program, content)
            program.compile()
