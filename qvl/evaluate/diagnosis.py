"""Finds why a model scores badly: its worst tokens, its activation ranges, and where it diverges from a base model.

A "point" is a named place in the forward pass where activations can be observed, such as a layer's output.
"""

import heapq
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from qvl.engine.engine import Engine
from qvl.evaluate.passages import Passage
from qvl.models.layers.block import TransformerBlock
from qvl_kernels.program import watching

LARGEST_F16 = 65504
WORST_TOKENS = 10
CONTEXT_TOKENS = 8  # shown before each of the worst tokens
SAMPLED_ROWS = 32  # of each passage, at each point where two models are compared
# Points inside a layer. They are not sampled, since their distances are not comparable with those of other points.
_INNER_POINTS = ("keys and values", "hidden", "router")
JUMP_FACTOR = 2.0  # a fault multiplies the previous point's distance by more than this
MIN_DISTANCE = 0.03  # a smaller relative distance never counts as a fault


@dataclass
class _Range:
    """The range of the activations seen at one point."""

    lowest: float = math.inf  # of the finite values
    highest: float = -math.inf
    finite: bool = True

    @property
    def flag(self) -> str | None:
        """What is wrong with the range, if anything: "non-finite", or "past f16" if it would overflow float16."""
        if not self.finite:
            return "non-finite"
        return "past f16" if max(-self.lowest, self.highest) > LARGEST_F16 else None


class _Probe:
    """An observer for `watching`. It records one model's activation range at each point, and samples some rows."""

    def __init__(self) -> None:
        self.ranges: dict[str, _Range] = {}  # by point, in the order of the forward pass
        self.samples: dict[str, np.ndarray] = {}

    def __call__(self, point: str, rows: np.ndarray) -> None:
        if not len(rows):
            return
        seen = self.ranges.setdefault(point, _Range())
        finite = np.isfinite(rows)
        seen.lowest = float(rows.min(where=finite, initial=seen.lowest))
        seen.highest = float(rows.max(where=finite, initial=seen.highest))
        seen.finite &= bool(finite.all())
        if point not in self.samples and not point.endswith(_INNER_POINTS):
            self.samples[point] = rows[np.linspace(0, len(rows) - 1, SAMPLED_ROWS).round().astype(int)]


class Diagnosis:
    """Collects what `qvl perplexity --diagnose` reports, while passages are scored."""

    def __init__(self, engine: Engine, base: Engine | None) -> None:
        self._engine = engine
        self._base = base
        self._probes = {each: _Probe() for each in (engine, base) if each}
        self._distances: dict[str, list[float]] = {}  # by point: [sum over passages, number of passages]
        self._worst: list[tuple[float, int, dict[str, Any]]] = []  # a min-heap of (badness, serial number, entry)
        self._tokens = 0

    def rows(self, passage: Passage, engine: Engine) -> Iterator[np.ndarray]:
        """Yield the passage's logits from `engine`, recording its activations while they are computed."""
        rows = passage.rows(engine)
        while True:
            with watching(self._probes[engine]):
                row = next(rows, None)
            if row is None:
                return
            yield row

    def add_token(self, passage: Passage, index: int, row: np.ndarray, badness: float) -> None:
        """Record a scored token, and keep it if it is among the worst.

        `row` holds the model's log-probabilities. `badness` is the KL divergence, or the loss if there is no base.
        """
        self._tokens += 1
        if len(self._worst) == WORST_TOKENS and badness <= self._worst[0][0]:
            return
        token = passage.tokens[index]
        decode = self._engine.tokenizer.decode
        entry = {
            "place": f"{passage.name}, token {len(passage.before) + index + 1}",
            "before": decode([*passage.before[-CONTEXT_TOKENS:], *passage.tokens[:index]][-CONTEXT_TOKENS:]),
            "token": decode([token]),
            "log_probability": float(row[token]),
            "expected": decode([int(row.argmax())]),
            "badness": badness,
        }
        add = heapq.heappush if len(self._worst) < WORST_TOKENS else heapq.heapreplace
        add(self._worst, (badness, self._tokens, entry))

    def end_passage(self) -> None:
        """Add up the distances between the two models' sampled activations, and clear the samples."""
        ours, *others = (probe.samples for probe in self._probes.values())
        for theirs in others:
            for point in ours.keys() & theirs.keys():
                if ours[point].shape == theirs[point].shape:
                    total = self._distances.setdefault(point, [0.0, 0])
                    total[0] += _distance(ours[point], theirs[point])
                    total[1] += 1
        for probe in self._probes.values():
            probe.samples.clear()

    def _first_divergence(self, distances: dict[str, float]) -> str | None:
        """Return the first point where the model diverges from its base, or None.

        Quantization error builds up gradually, to a level that the bits per weight explain. A fault is a jump above it.
        """
        previous = 0.0
        runners = [engine.runner for engine in self._probes]
        tower_bound = _quantization_bound(
            block for runner in runners if runner.projector for block in runner.projector.tower.blocks
        )
        decoder_bound = _quantization_bound(block for runner in runners for block in runner.decoder.blocks)
        # The decoder inherits the vision tower's error through the image embeddings.
        decoder_bound = max(decoder_bound, JUMP_FACTOR * distances.get("projector", 0))
        for point, distance in distances.items():
            bound = tower_bound if point.startswith(("v.", "projector")) else decoder_bound
            if distance > max(bound, JUMP_FACTOR * previous):
                return point
            previous = distance
        return None

    def summary(self) -> dict[str, Any]:
        """Return the worst tokens, each point's range and distance, and the findings, as a dictionary for JSON."""
        ours, *others = (probe.ranges for probe in self._probes.values())
        distances = {
            point: self._distances[point][0] / self._distances[point][1] for point in ours if point in self._distances
        }

        def finite(number: float | None) -> float | None:
            return number if number is not None and math.isfinite(number) else None

        def first_flagged(ranges: dict[str, _Range]) -> dict[str, str | None]:
            firsts = {seen.flag: point for point, seen in reversed(ranges.items())}
            return {"first_past_f16": firsts.get("past f16"), "first_non_finite": firsts.get("non-finite")}

        points = [
            {
                "point": point,
                "lowest": finite(seen.lowest),
                "highest": finite(seen.highest),
                "flag": seen.flag,
                "distance": finite(distances.get(point)),
            }
            for point, seen in ours.items()
        ]
        result: dict[str, Any] = {
            "worst_tokens": [entry for *_, entry in sorted(self._worst, reverse=True)],
            "points": points,
            **first_flagged(ours),
        }
        for theirs in others:
            result |= {
                "base": first_flagged(theirs),
                "compared": bool(distances),
                "parts_at": self._first_divergence(distances),
            }
        return result


def _distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Return the relative L2 distance, averaged over rows since a few tokens have far larger norms than the rest."""
    with np.errstate(all="ignore"):
        difference, length = (
            np.linalg.norm(each, axis=1) for each in (ours.astype(float) - theirs, theirs.astype(float))
        )
        distance = float(np.mean(difference / (length + 1e-30)))
    return distance if math.isfinite(distance) else math.inf


def _quantization_bound(blocks: Iterable[TransformerBlock]) -> float:
    """Return a generous bound on the distance that quantizing one of these layers can cause."""
    formats = (block.mixer.matrices[0].format for block in blocks)
    return max([MIN_DISTANCE, *(2.0 ** (3 - 8 * each.block_bytes / each.block_values) for each in formats)])
