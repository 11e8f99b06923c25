"""Qwen3-VL. Its projector is Qwen2-VL's with learned position embeddings, and deepstack features from some blocks.

Its decoder has QK norms and interleaved M-RoPE. Qwen3.5 and 3.6 use the same projector without deepstack features.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from qvl.files.gguf import GgufFile
from qvl.media.pictures import Picture
from qvl.media.video import Video
from qvl.models.families.qwen2_vl import MERGE, QWEN2_VL, Frames, Qwen2Projector
from qvl.models.layers.attention import load_attention_with_qk_norms
from qvl.models.layers.experts import Experts
from qvl.models.layers.norm import Norm
from qvl.models.layers.positions import bilinear_corners, squares
from qvl.models.layers.rope import mrope_interleaved
from qvl.models.spec import Architecture
from qvl.models.vision.projector import Family, MediaLayout, Merger, Patches
from qvl.models.vision.pruning import KeptCells, PrunedPicture
from qvl.models.vision.qwen_video import from_end_to_end, sample
from qvl.models.weights import WeightLoader
from qvl.options.budget import TokenBudget
from qvl_kernels import Activation, Program, add_weighted, gather


class Qwen3Projector(Qwen2Projector):
    """The vision tower, the merger and the deepstack mergers of Qwen3-VL."""

    can_prune = True
    default_min_tokens = 64

    def _activation(self, file: GgufFile) -> Activation:
        return Activation.TANH_GELU

    def _load_extras(self, weights: WeightLoader) -> None:
        """Load the position embeddings, and a norm and a merger for each block that gives deepstack features."""
        file = weights.file
        width = self.tower.width
        side = math.isqrt(weights.shape("v.position_embd.weight")[0])
        self.position_embd = weights.floats("v.position_embd.weight", side**2, width)
        merged_width = self.patches_per_token * width
        epsilon = self.tower.epsilon
        key = "clip.vision.is_deepstack_layers"
        flags: Any = file.array(key)[: len(self.tower.blocks)] if key in file.metadata else []
        self.taps = {
            block: (
                Norm.load(weights, f"v.deepstack.{block}.norm", merged_width, epsilon),
                Merger.load(
                    weights, f"v.deepstack.{block}.fc1", f"v.deepstack.{block}.fc2", merged_width, self.output_width
                ),
            )
            for block in np.flatnonzero(flags).tolist()
        }
        self.deepstack = len(self.taps)
        self._kept_cells = KeptCells()

    def pruned(self, picture: Picture, layout: MediaLayout, tolerance: int) -> MediaLayout:
        [view] = layout.views
        kept = self._kept_cells.find((picture.digest, layout.size), view.content, self.cell, tolerance)
        # The picture is decoded again when it is encoded, so that a prompt does not hold the pixels of all its pages.
        return replace(layout, views=[view._replace(content=lambda: PrunedPicture(view.content(), kept), kept=kept)])

    def layout_video(self, video: Video, budget: TokenBudget) -> MediaLayout:
        """Lay out each pair of frames like a picture, after a timestamp in text such as "<1.5 seconds>"."""
        sampling = sample(video, budget, self.cell, from_end_to_end)
        seconds = (np.array(sampling.frames) / video.rate).reshape(-1, 2).mean(axis=1)
        markup = "".join(f"<{time:.1f} seconds>{self.family.media_tokens['video'].marker}" for time in seconds)
        views = self._pairs(video, sampling, [None] * len(seconds))
        return MediaLayout(sampling.size, sampling.reduced, markup, views, tuple(sampling.frames))

    def embed(self, program: Program, content: Frames | PrunedPicture) -> Patches:
        frames, kept = (content.pixels, content.kept) if isinstance(content, PrunedPicture) else (content, slice(None))
        rows, columns = self._grid(frames)
        patch_order = squares(rows, columns, MERGE)[kept].ravel()  # each token's four patches are consecutive
        x = self._embed_in_order(program, frames, patch_order)
        corners, shares = bilinear_corners(math.isqrt(len(self.position_embd)), rows, columns)
        add_weighted(program, self.position_embd, shares[patch_order], to=x, places=corners[patch_order].ravel())
        of_tokens = np.arange(len(x)).reshape(-1, self.patches_per_token)
        return Patches(x, of_tokens, self._rotation(*np.divmod(patch_order, columns)))

    def tap(self, program: Program, block: int, patches: Patches, output: np.ndarray) -> None:
        if block in self.taps:
            norm, merger = self.taps[block]
            feature = np.split(output, 1 + self.deepstack, axis=1)[1 + [*self.taps].index(block)]
            merger(program, norm(program, gather(program, patches.x, patches.of_tokens)), feature)


def has_deepstack(mmproj: GgufFile) -> bool:
    """Tell Qwen3-VL's mmproj from Qwen3.5's, which has the same projector type."""
    return any(name.startswith("v.deepstack.") for name in mmproj.tensor_names)


QWEN3VL_DECODER = Architecture("qwen3vl", mixer=load_attention_with_qk_norms, rope_axes=mrope_interleaved)
QWEN3VL_MOE_DECODER = replace(QWEN3VL_DECODER, name="qwen3vlmoe", feed_forward=Experts.load)

QWEN3_VL = Family(
    name="Qwen3-VL",
    architectures=(QWEN3VL_DECODER, QWEN3VL_MOE_DECODER),
    model_types={"qwen3_vl": QWEN3VL_DECODER, "qwen3_vl_moe": QWEN3VL_MOE_DECODER},
    projector=Qwen3Projector,
    projector_types=("qwen3vl_merger",),
    matches=has_deepstack,
    media_tokens={**QWEN2_VL.media_tokens, "video": QWEN2_VL.media_tokens["video"]._replace(whole=True)},
    box_scale="thousandths",
)
