"""LoRA adapters in llama.cpp's GGUF format. They are applied at run time, so the weights stay mapped and quantized.

For a tensor NAME, an adapter has NAME.lora_a, [rank, inputs], and NAME.lora_b, [outputs, rank]. The update is their
product times alpha / rank. For the token embeddings, lora_a is stored transposed, with a row for each token.
"""

from collections.abc import Sequence

import numpy as np

from qvl.files.gguf import GgufFile
from qvl.models.normalize.merged import unmerged
from qvl.models.weights import WeightLoader
from qvl_kernels import Matrix

EMBEDDINGS = "token_embd"


class Adapters:
    """The LoRA adapters of one model, each with its scale."""

    def __init__(self, model: GgufFile, scaled: Sequence[tuple[GgufFile, float]]) -> None:
        for file, _ in scaled:
            if not file.is_adapter or file.text("adapter.type", "") != "lora" or not file.tensor_names:
                raise file.error("this is not a LoRA adapter; give --lora an adapter's GGUF file")
            if file.architecture != model.architecture:
                raise file.error(
                    f"it adapts a {file.architecture}, and {model.path} is a {model.architecture}; use the model that "
                    "it was trained on"
                )
            if any(key.startswith("adapter.alora.") for key in file.metadata):
                raise file.error("it is an activated LoRA, which qvl cannot apply; use a plain one")
            if any("_exps." in name or "_inp_shexp." in name for name in file.tensor_names):
                raise file.error("it adapts experts, which qvl cannot do as it runs; merge it into the model first")
        advice = f"it does not fit {model.path}, so use the model that it was trained on"
        self._scaled = [(WeightLoader(unmerged(file, model), advice), scale) for file, scale in scaled]

    def factors(self, name: str, inputs: int, outputs: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the low-rank factors for a tensor, or None if no adapter changes it.

        They are [ranks, inputs] and [outputs, ranks]: all the adapters' factors, scaled and concatenated by rank.
        """
        downs = []
        ups = []
        for weights, scale in self._scaled:
            down = f"{name}.weight.lora_a"
            up = f"{name}.weight.lora_b"
            if up in weights:
                rank = weights.shape(up)[1]
                file = weights.file
                alpha = file.number("adapter.lora.alpha", zero_allowed=True, default=0.0) or rank
                transposed = name == EMBEDDINGS
                downs.append(weights.floats(down, inputs, rank).T if transposed else weights.floats(down, rank, inputs))
                ups.append(weights.floats(up, outputs, rank) * np.float32(scale * alpha / rank))
        return (np.concatenate(downs), np.concatenate(ups, axis=1)) if ups else None

    def applied(self, name: str, matrix: Matrix) -> Matrix:
        """Return `matrix` with its low-rank update. The token embeddings are left to `Decoder.embed`."""
        factors = None if name == EMBEDDINGS else self.factors(name, matrix.width, matrix.height)
        return matrix.plus_low_rank(*factors) if factors else matrix

    def refuse_unused(self) -> None:
        """Raise an error if an adapter has a tensor that was never applied."""
        for weights, _ in self._scaled:
            weights.refuse_unused()
