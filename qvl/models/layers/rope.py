"""The decoder's rotary position embeddings (RoPE), with M-RoPE and with linear, YaRN and Llama 3 scaling."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from qvl.files.gguf import GgufFile
from qvl.models.layers.positions import base_frequencies, rotation_table
from qvl.models.weights import WeightLoader

# The keys under `rope.scaling.` that qvl understands. A file with any other is refused.
_SCALING_KEYS = {
    "type",
    "factor",
    "original_context_length",
    "finetuned",
    "attn_factor",
    "yarn_beta_fast",
    "yarn_beta_slow",
}


# An M-RoPE layout. It maps the number of pairs for time, row and column to each pair's axis: 0, 1 or 2.
Axes: TypeAlias = Callable[[Sequence[int]], np.ndarray]


def mrope_chunked(sections: Sequence[int]) -> np.ndarray:
    """Return each pair's axis in Qwen2-VL's layout: all the time pairs, then the row pairs, then the column pairs."""
    return np.repeat(np.arange(3), sections)


def mrope_interleaved(sections: Sequence[int]) -> np.ndarray:
    """Return each pair's axis in Qwen3-VL's layout: time, row, column, time, and so on.

    Once the row or the column has all the pairs of its section, its remaining places go to time.
    """
    turn, axis = np.divmod(np.arange(sum(sections)), 3)
    return np.where(turn < np.take(sections, axis), axis, 0)


@dataclass(frozen=True)
class Rope:
    """A decoder's RoPE parameters. Without M-RoPE, every pair follows the time axis."""

    axes: np.ndarray  # for each pair, the position that rotates it: time, row or column
    frequencies: np.ndarray
    magnitude: float  # scales the cosines and sines: YaRN's attention factor, or mscale

    @staticmethod
    def load(
        weights: WeightLoader, head_size: int, rope_axes: Axes | None, default_base: float | None = None
    ) -> "Rope":
        """Read and check a file's RoPE parameters. `rope_axes` is the M-RoPE layout, or None for plain RoPE."""
        file = weights.file
        prefix = f"{weights.file.architecture}.rope"
        pairs = file.integer(f"{prefix}.dimension_count", head_size, minimum=2) // 2
        if 2 * pairs > head_size:
            raise file.unsupported(f"it rotates {2 * pairs} dimensions of a head of {head_size}")
        base = file.number(f"{prefix}.freq_base", default_base)
        if base <= 1:
            raise file.damaged(f"{prefix}.freq_base is {base}")
        frequencies = base_frequencies(pairs, base)
        if (divisors := weights.optional_floats("rope_freqs.weight", pairs)) is not None:  # Llama 3's scaling
            if not file.has_weights:
                divisors = np.ones(pairs)
            if not (divisors > 1e-6).all():
                raise file.damaged("its rope_freqs are not all above zero")
            frequencies = frequencies / divisors
        axes = np.zeros(pairs, int)
        if rope_axes:
            sections = file.array(f"{prefix}.dimension_sections")[:8].tolist()
            well_formed = len(sections) >= 3 and all(type(each) is int and each >= 0 for each in sections)
            if not well_formed or not sum(sections[:3]) == sum(sections) == pairs:
                raise file.unsupported(f"its M-RoPE sections {sections} do not share {pairs} pairs among three axes")
            axes = rope_axes(sections[:3])
        return Rope(axes, *_scaled(file, frequencies, base))

    def table(self, positions: np.ndarray) -> np.ndarray:
        """Return the cosines and sines, [tokens, 2 * pairs], for positions of shape [3, tokens]."""
        return rotation_table(positions, self.axes, self.frequencies) * np.float32(self.magnitude)


def _scaled(file: GgufFile, frequencies: np.ndarray, base: float) -> tuple[np.ndarray, float]:
    """Apply the file's linear or YaRN scaling, and return the frequencies and the magnitude."""
    prefix = f"{file.architecture}.rope.scaling."
    for key in file.metadata:
        if key == f"{prefix}yarn_truncate" and file.metadata[key] is True:  # the code below does truncate
            continue
        if key.startswith(prefix) and key.removeprefix(prefix) not in _SCALING_KEYS:
            raise file.error(f"qvl cannot honour its key {key}; use a conversion without that scaling")
    kind = file.text(prefix + "type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise file.error(f"its {prefix}type is {kind!r}, and qvl knows linear and yarn; use a conversion without it")
    legacy_factor = file.number(f"{file.architecture}.rope.scale_linear", 1.0)
    factor = 1.0 if kind == "none" else file.number(prefix + "factor", legacy_factor, zero_allowed=True) or 1.0
    magnitude = file.number(prefix + "attn_factor", 1.0)
    if kind != "yarn":
        return frequencies / factor, magnitude

    # YaRN slows the pairs that turn less than `beta_slow` times in the original context, leaves those that turn more
    # than `beta_fast` times, and blends the ones between.
    context = file.integer(prefix + "original_context_length", file.integer(f"{file.architecture}.context_length"))
    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        """Return the fractional index of the pair that makes this many full turns over the original context."""
        return pairs * math.log(context / (2 * math.pi * times)) / math.log(base)

    first = max(math.floor(pair_that_turns(file.number(prefix + "yarn_beta_fast", 32.0))), 0)
    last = min(math.ceil(pair_that_turns(file.number(prefix + "yarn_beta_slow", 1.0))), 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)
    return frequencies * (1 - slowed + slowed / factor), magnitude * (1 + 0.1 * math.log(max(factor, 1)))
