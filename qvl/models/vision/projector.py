"""The base class of projectors, the `Family` that names one, and the records that lay media out in a prompt."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from qvl.files.gguf import GgufFile
from qvl.media.pictures import Picture
from qvl.media.sizes import Size
from qvl.media.sound import Sound
from qvl.media.video import Video
from qvl.models.spec import Architecture
from qvl.models.vision.tower import VisionTransformer
from qvl.models.weights import WeightLoader
from qvl.options.budget import TokenBudget
from qvl_kernels import Activation, Compute, Matrix, Program, Rotation, matmul, requantized_form


class Merger(NamedTuple):
    """The two-layer GELU MLP that turns a token's concatenated patches into its image embedding."""

    up: Matrix
    down: Matrix

    @staticmethod
    def load(weights: WeightLoader, up: str, down: str, inputs: int, outputs: int) -> "Merger":
        """Load the two linear layers whose tensors are named `up` and `down`."""
        hidden = weights.shape(f"{down}.weight")[1]
        return Merger(weights.matrix(up, inputs, hidden), weights.matrix(down, hidden, outputs))

    def __call__(self, program: Program, x: np.ndarray, write_to: np.ndarray) -> None:
        matmul(program, matmul(program, x, self.up, Activation.GELU), self.down, write_to=write_to)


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


class Patches(NamedTuple):
    """A view's patches on their way through the tower."""

    x: np.ndarray  # the residual stream, with a row for each patch
    of_tokens: np.ndarray  # each token's rows of `x`, [tokens, patches per token], with the tokens in row-major order
    rotation: Rotation | None = None
    windows: Sequence[tuple[int, ...]] = ()  # see `Tower`; by default every block attends to the whole view


class Encoding(NamedTuple):
    """The program that encodes a view, and the array that its embeddings will fill."""

    program: Program
    embeddings: np.ndarray
    pixels: np.ndarray | None = None  # its input, if that can be filled anew for another view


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

    def embed(self, program: Program, content: Any, /) -> Patches:
        """Record the embedding of one view's patches, which are the tower's input."""
        raise NotImplementedError

    def tap(self, program: Program, block: int, patches: Patches, output: np.ndarray) -> None:
        """Record the deepstack feature that this block gives, if any, into its columns of `output`."""

    def merge(self, program: Program, patches: Patches, embeddings: np.ndarray) -> None:
        """Record the layers after the tower, which fill `embeddings`."""
        raise NotImplementedError

    def run_blocks(self, program: Program, patches: Patches, output: np.ndarray, blocks: Sequence[int]) -> None:
        """Record some of the tower's blocks, with their deepstack features."""
        windows = patches.windows or [(len(patches.x),)] * len(self.tower.blocks)
        tap = functools.partial(self.tap, program, patches=patches, output=output)
        self.tower(program, patches.x, patches.rotation, windows, tap, blocks)

    def encode(self, program: Program, content: Any, /) -> np.ndarray:
        """Record the encoding of one view, and return the array that its embeddings will fill.

        That is [tokens, output width] in row-major order, with any deepstack features in further columns.
        """
        patches = self.embed(program, content)
        output = np.empty((len(patches.of_tokens), (1 + self.deepstack) * self.output_width), np.float32)
        self.run_blocks(program, patches, output, range(len(self.tower.blocks)))
        self.merge(program, patches, output[:, : self.output_width])
        return output

    def program_for(self, content: Any, earlier: Encoding | None = None) -> Encoding:
        """Return the program that encodes a view. It may be that of an `earlier` view, with new inputs."""
        program = Program(self.compute_for(content).for_many_tokens())
        embeddings = self.encode(program, content)
        program.show("projector", embeddings)
        return Encoding(program, embeddings)

    def _typical_contents(self) -> list[Any]:
        """Return blank inputs for `encode` that together use every kernel."""
        return [Image.new("RGB", (side, side)) for side in self.warm_up_sides]

    def compile(self) -> None:
        """Compile the kernels, for views with few tokens and with many."""
        for content in self._typical_contents():
            self.program_for(content).program.compile()


@dataclass(frozen=True, eq=False)
class Family:
    """A family of vision-language models: a projector, and the decoders that it fits."""

    name: str  # It is shown to users and stored under `FAMILY_KEY`. No code branches on it.
    architectures: tuple[Architecture, ...]
    # The decoder for each `model_type` of its checkpoints. None means that the config names the language model.
    model_types: Mapping[str, Architecture | None]
    projector: type[Projector]
    projector_types: tuple[str, ...]  # the values of `clip.projector_type` in its mmproj files
    media_tokens: Mapping[str, MediaTokens]  # for each kind of media that it takes: "image", "video" or "audio"
    # The unit of the coordinates in its answers. None means that it was not trained to answer with boxes.
    box_scale: Literal["pixels", "thousandths"] | None
    matches: Callable[[GgufFile], bool] = lambda mmproj: True  # tells apart families that share a projector type
    # Two hints of the family in a model's file that has no `FAMILY_KEY`: a regular expression for `general.name`,
    # and the context length of the published models.
    name_pattern: str | None = None
    published_context: int | None = None

    @property
    def image_token(self) -> str:
        """The token that a picture's embeddings replace."""
        return self.media_tokens["image"].token

    def fits(self, architecture: str) -> bool:
        """Return whether its projectors work with decoders of this `general.architecture`."""
        return any(each.name == architecture for each in self.architectures)
