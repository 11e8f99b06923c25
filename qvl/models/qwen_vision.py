"""Qwen2-VL's and Qwen2.5-VL's projector: the picture at its own shape, rotary positions, four patches to a token."""

import math

import numpy as np
from PIL import Image

from qvl.media.pictures import Picture
from qvl.media.sizes import fit_to_grid
from qvl.models.positions import base_frequencies, rotation_table, squares, windows
from qvl.models.vision import Budget, Projector, Reading, View, VisionTransformer
from qvl.models.weights import Weights
from qvl_kernels import Activation, Compute, Matrix, Program, Rotation, gather, matmul

MERGE = 2  # a token is a square of this many patches a side
ROPE_BASE = 10000.0
LEAST_TOKENS, MOST_TOKENS = 4, 4096


class QwenProjector(Projector):
    families = ("Qwen2-VL", "Qwen2.5-VL")
    decoder_architecture = "qwen2vl"
    placeholder = "<|image_pad|>"
    marker = "<|vision_start|><|image_pad|><|vision_end|>"
    patches_per_token = MERGE * MERGE

    def __init__(self, weights: Weights, compute: Compute) -> None:
        super().__init__(weights, compute)
        file = weights.file
        gated = "v.blk.0.ffn_gate.weight" in weights  # early Qwen2.5-VL files name Qwen2-VL's projector type
        self.family = self.families[gated]
        stated = {"clip.use_silu": Activation.SILU, "clip.use_gelu": Activation.TANH_GELU}
        activation = next(
            (each for key, each in stated.items() if file.integer(key, 0, least=0)), Activation.QUICK_GELU
        )
        self.tower = tower = VisionTransformer(weights, Activation.SILU if gated else activation, compute)
        if tower.heads.size % 4:
            raise file.damaged(f"its head size, {tower.heads.size}, cannot be shared between rows and columns")
        self.cell = MERGE * tower.patch
        self.typical_sides = self.cell, 8 * self.cell

        # The kernel spans two frames of video, and a still picture is both.
        frames = [
            weights.floats(f"v.patch_embd.weight{frame}", tower.width, 3, tower.patch, tower.patch)
            for frame in ("", ".1")
        ]
        self.patch_embd = Matrix.from_floats((frames[0] + frames[1]).reshape(tower.width, -1))
        self.output_width, hidden = weights.shape("mm.2.weight")
        self.mm_0 = weights.matrix("mm.0", self.patches_per_token * tower.width, hidden)
        self.mm_2 = weights.matrix("mm.2", hidden, self.output_width)
        weights.refuse_unused("v.position_embd.")  # a dummy, in early files

        self.window = file.integer("clip.vision.window_size", 112, least=self.cell) // self.cell  # tokens a side
        if "clip.vision.fullatt_block_indexes" in file.metadata:
            self.full_blocks = set(file.array("clip.vision.fullatt_block_indexes").tolist())
        else:
            period = file.integer("clip.vision.n_wa_pattern", 8) if gated else 1
            self.full_blocks = set(range(period - 1, len(tower.blocks), period))
        area = self.cell**2
        self.least_tokens = file.integer("clip.vision.image_min_pixels", LEAST_TOKENS * area) / area
        self.most_tokens = min(
            MOST_TOKENS, file.integer("clip.vision.image_max_pixels", MOST_TOKENS * area, least=area) / area
        )

    def read(self, picture: Picture, budget: Budget) -> Reading:
        most = budget.most or max(self.most_tokens, budget.least or 0)
        size = fit_to_grid(picture.size, self.cell, min(budget.least or self.least_tokens, most), most)
        shrunk = math.prod(round(side / self.cell) for side in picture.size) > most
        view = View(
            size[1] // self.cell, size[0] // self.cell, lambda: picture.pixels().resize(size, Image.Resampling.BICUBIC)
        )
        return Reading(size, shrunk, self.placeholder, [view])

    def encode(self, program: Program, pixels: Image.Image) -> np.ndarray:
        # Patches go through the tower window by window, and within a window token by token.
        rows, columns = pixels.height // self.tower.patch, pixels.width // self.tower.patch
        token_order, window_tokens = windows(rows // MERGE, columns // MERGE, self.window)
        patch_order = squares(rows, columns, MERGE)[token_order].ravel()
        windowed, whole = tuple((window_tokens * self.patches_per_token).tolist()), (rows * columns,)
        reach = [whole if block in self.full_blocks else windowed for block in range(len(self.tower.blocks))]

        x = matmul(program, self.tower.patches(pixels, patch_order), self.patch_embd, exact=True)
        x = self.tower(program, x, self._rotation(*np.divmod(patch_order, columns)), reach)
        x = gather(program, x, np.arange(len(x)).reshape(-1, self.patches_per_token)[np.argsort(token_order)])
        return matmul(program, matmul(program, x, self.mm_0, Activation.GELU), self.mm_2)

    def _rotation(self, row: np.ndarray, column: np.ndarray) -> Rotation:
        """Half of the pairs turn with a patch's row and half with its column, each half through all the frequencies."""
        quarter = self.tower.heads.size // 4
        axes, frequencies = np.repeat([0, 1], quarter), np.tile(base_frequencies(quarter, ROPE_BASE), 2)
        return Rotation(rotation_table(np.stack([row, column]), axes, frequencies), self.tower.heads.size)
