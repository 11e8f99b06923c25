"""Qwen2-VL. Its projector keeps a picture's shape, uses 2-D RoPE, and merges four patches into one token.

The projectors of the later Qwen families extend this one.
"""

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from PIL import Image

from qvl.files.gguf import GgufFile
from qvl.media.pictures import Picture
from qvl.media.sizes import fit_to_grid
from qvl.media.video import Video
from qvl.models.layers.positions import base_frequencies, rotation_table, squares, windows
from qvl.models.layers.rope import mrope_chunked
from qvl.models.spec import Architecture
from qvl.models.vision.projector import Family, MediaLayout, MediaTokens, Merger, Patches, Projector, View
from qvl.models.vision.qwen_video import FrameSampling, from_the_start, sample
from qvl.models.vision.tower import VisionTransformer
from qvl.models.weights import WeightLoader
from qvl.options.budget import TokenBudget
from qvl_kernels import Activation, Compute, Matrix, Program, Rotation, add_weighted, gather, matmul

MERGE = 2  # a token is a square of this many patches a side
ROPE_BASE = 10000.0  # of the vision tower
MAX_TOKENS = 4096  # for one picture, unless a budget says otherwise
CLIP_MEAN = [0.48145466, 0.4578275, 0.40821073]
CLIP_STD = [0.26862954, 0.26130258, 0.27577711]

Frames: TypeAlias = Image.Image | tuple[Image.Image, Image.Image]  # a still picture, or two frames of a video


class Qwen2Projector(Projector):
    """The vision tower and the merger of Qwen2-VL."""

    patches_per_token = MERGE * MERGE
    default_min_tokens = 4  # for a file that states none

    def __init__(self, family: Family, weights: WeightLoader, compute: Compute) -> None:
        super().__init__(family, weights, compute)
        file = weights.file
        self.tower = tower = VisionTransformer(weights, self._activation(file), self.compute)
        if tower.heads.size % 4:
            raise file.unsupported(f"its head size, {tower.heads.size}, cannot be shared between rows and columns")
        if (merge := file.integer("clip.vision.spatial_merge_size", MERGE)) != MERGE:
            raise file.error(f"it merges squares of {merge} patches a side, and qvl only of {MERGE}; use another model")
        self.cell = MERGE * tower.patch  # a token's side, in pixels
        self.warm_up_sides = self.cell, 8 * self.cell

        def kernel(name: str) -> np.ndarray:
            return weights.floats(name, tower.width, 3, tower.patch, tower.patch).reshape(tower.width, -1)

        # The patch convolution spans two frames, a and b: K0 a + K1 b = (K0 + K1) b + K0 (a - b).
        # In a still picture a equals b, so only videos need the second term, `_motion_embd`.
        bias = weights.optional_floats("v.patch_embd.bias", tower.width)
        self.patch_embd = Matrix.from_floats(kernel("v.patch_embd.weight") + kernel("v.patch_embd.weight.1"), bias)
        self._motion_embd = functools.cache(lambda: Matrix.from_floats(kernel("v.patch_embd.weight")))
        self.post_ln = tower.norm(weights, "v.post_ln")
        self.output_width = weights.shape("mm.2.weight")[0]
        self.merger = Merger.load(weights, "mm.0", "mm.2", self.patches_per_token * tower.width, self.output_width)
        self._load_extras(weights)
        weights.refuse_unused("v.position_embd.")  # early files have a dummy tensor of this name

        area = self.cell**2
        self.min_tokens = file.integer("clip.vision.image_min_pixels", self.default_min_tokens * area) / area
        max_pixels = file.integer("clip.vision.image_max_pixels", MAX_TOKENS * area, minimum=area)
        self.max_tokens = min(MAX_TOKENS, max_pixels / area)

    def _activation(self, file: GgufFile) -> Activation:
        """Return the activation of the tower's feed-forward layers."""
        keys = {"clip.use_silu": Activation.SILU, "clip.use_gelu": Activation.TANH_GELU}
        stated = (activation for key, activation in keys.items() if file.integer(key, 0, minimum=0))
        return next(stated, Activation.QUICK_GELU)

    def _full_attention_period(self, file: GgufFile) -> int:
        """Return n, where every n-th block attends to the whole picture and the others use window attention."""
        return 1

    def _load_extras(self, weights: WeightLoader) -> None:
        """Load what differs among the Qwen families. Here, that is the layout of window attention."""
        file = weights.file
        self.window = file.integer("clip.vision.window_size", 112, minimum=self.cell) // self.cell  # tokens a side
        if "clip.vision.fullatt_block_indexes" in file.metadata:
            self.full_blocks = set(file.array("clip.vision.fullatt_block_indexes").tolist())
        else:
            period = self._full_attention_period(file)
            self.full_blocks = set(range(period - 1, len(self.tower.blocks), period))

    def layout_image(self, picture: Picture, budget: TokenBudget) -> MediaLayout:
        """Resize a picture to a whole number of tokens within the budget, as one view (Qwen's `smart_resize`)."""
        maximum = budget.max_tokens or max(self.max_tokens, budget.min_tokens or 0)
        size = fit_to_grid(picture.size, self.cell, min(budget.min_tokens or self.min_tokens, maximum), maximum)
        shrunk = math.prod(round(side / self.cell) for side in picture.size) > maximum
        view = View(size[1] // self.cell, size[0] // self.cell, lambda: picture.resized(Image.Resampling.BICUBIC, size))
        return MediaLayout(size, shrunk, self.family.image_token, [view])

    def layout_video(self, video: Video, budget: TokenBudget) -> MediaLayout:
        """Sample a video's frames, and make each pair of them a view with its own time position."""
        sampling = sample(video, budget, self.cell, from_the_start)
        views = self._pairs(video, sampling, self._times(video, sampling).astype(int).tolist())
        markup = self.family.media_tokens["video"].token * len(views)
        return MediaLayout(sampling.size, sampling.reduced, markup, views, tuple(sampling.frames))

    def _times(self, video: Video, sampling: FrameSampling) -> np.ndarray:
        """Return the M-RoPE time position of each pair of frames. Qwen2-VL counts the pairs."""
        return np.arange(len(sampling.frames) // 2)

    def _pairs(self, video: Video, sampling: FrameSampling, times: Sequence[int | None]) -> list[View]:
        """Return a view for each pair of frames. All the frames are decoded when the first view needs them."""
        frames = functools.cache(lambda: video.frames(sampling.frames, sampling.size))

        def pair(number: int) -> Frames:
            return frames()[2 * number], frames()[2 * number + 1]

        columns, rows = (side // self.cell for side in sampling.size)
        return [View(rows, columns, functools.partial(pair, number), time) for number, time in enumerate(times)]

    def _grid(self, frames: Frames) -> tuple[int, int]:
        """Return the number of rows and columns of patches."""
        width, height = (frames[0] if isinstance(frames, tuple) else frames).size
        return height // self.tower.patch, width // self.tower.patch

    def _embed_in_order(self, program: Program, frames: Frames, order: np.ndarray) -> np.ndarray:
        """Record the patch embedding of a picture or a pair of frames, with the patches in this `order`."""
        pictures = frames if isinstance(frames, tuple) else [frames]
        *first, last = (self.tower.patches(program, np.asarray(picture), order) for picture in pictures)
        x = matmul(program, last, self.patch_embd, exact=True)
        if first:
            add_weighted(program, last, np.full((len(last), 1), -1, np.float32), to=first[0])
            matmul(program, first[0], self._motion_embd(), add_to=x, exact=True)
        return x

    def embed(self, program: Program, frames: Frames) -> Patches:
        # Patches go through the tower window by window, and within a window token by token.
        rows, columns = self._grid(frames)
        token_order, window_tokens = windows(rows // MERGE, columns // MERGE, self.window)
        patch_order = squares(rows, columns, MERGE)[token_order].ravel()
        windowed = tuple((window_tokens * self.patches_per_token).tolist())
        whole = (rows * columns,)
        block_windows = [whole if block in self.full_blocks else windowed for block in range(len(self.tower.blocks))]

        x = self._embed_in_order(program, frames, patch_order)
        of_tokens = np.arange(len(x)).reshape(-1, self.patches_per_token)[np.argsort(token_order)]
        return Patches(x, of_tokens, self._rotation(*np.divmod(patch_order, columns)), block_windows)

    def merge(self, program: Program, patches: Patches, embeddings: np.ndarray) -> None:
        self.merger(program, gather(program, self.post_ln(program, patches.x), patches.of_tokens), embeddings)

    def _rotation(self, row: np.ndarray, column: np.ndarray) -> Rotation:
        """Return the 2-D RoPE for patches at these rows and columns.

        Half of a head's pairs rotate with the row and half with the column. Each half uses all the frequencies.
        """
        quarter = self.tower.heads.size // 4
        axes = np.repeat([0, 1], quarter)
        frequencies = np.tile(base_frequencies(quarter, ROPE_BASE), 2)
        return Rotation(rotation_table(np.stack([row, column]), axes, frequencies), self.tower.heads.size)


def has_gated_tower(mmproj: GgufFile) -> bool:
    """Tell Qwen2.5-VL's mmproj from Qwen2-VL's. Early Qwen2.5-VL files state Qwen2-VL's projector type."""
    return "v.blk.0.ffn_gate.weight" in mmproj


QWEN2VL_DECODER = Architecture("qwen2vl", rope_axes=mrope_chunked, thinking_shown_by="answer")

QWEN2_VL = Family(
    name="Qwen2-VL",
    architectures=(QWEN2VL_DECODER,),
    model_types={"qwen2_vl": QWEN2VL_DECODER},
    projector=Qwen2Projector,
    projector_types=("qwen2vl_merger", "qwen2.5vl_merger"),
    matches=lambda mmproj: not has_gated_tower(mmproj),
    media_tokens={
        "image": MediaTokens("<|image_pad|>", "<|vision_start|><|image_pad|><|vision_end|>"),
        "video": MediaTokens("<|video_pad|>", "<|vision_start|><|video_pad|><|vision_end|>"),
    },
    box_scale="thousandths",
    name_pattern=r"qwen[ _-]?2[ _-]?vl",
    published_context=32768,
)
