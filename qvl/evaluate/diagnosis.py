"""Why a model scores badly: its worst tokens, what its layers hold, and where it parts from a base model."""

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
CONTEXT_TOKENS = 8
SAMPLED_ROWS = 32  # of each passage, at each point where two models are compared
_INSIDE_A_LAYER = ("keys and values", "hidden", "router")  # their distances are not comparable with the others'
JUMP = 2.0
MIN_DISTANCE = 0.03


@dataclass
class _Range:
    lowest: float = math.inf  # of the finite values
    highest: float = -math.inf
    finite: bool = True

    @property
    def flag(self) -> str | None:
        return (
            "non-finite" if not self.finite else "past f16" if max(-self.lowest, self.highest) > LARGEST_F16 else None
        )


class _Probe:
    """Watches one model."""

    def __init__(self) -> None:
        self.ranges: dict[str, _Range] = {}  # in the order of computing
        self.samples: dict[str, np.ndarray] = {}

    def __call__(self, point: str, rows: np.ndarray) -> None:
        if not len(rows):
            return
        seen = self.ranges.setdefault(point, _Range())
        finite = np.isfinite(rows)
        seen.lowest = float(rows.min(where=finite, initial=seen.lowest))
        seen.highest = float(rows.max(where=finite, initial=seen.highest))
        seen.finite &= bool(finite.all())
        if point not in self.samples and not point.endswith(_INSIDE_A_LAYER):
            self.samples[point] = rows[np.linspace(0, len(rows) - 1, SAMPLED_ROWS).round().astype(int)]


class Diagnosis:
    def __init__(self, engine: Engine, base: Engine | None) -> None:
        self._engine = engine
        self._base = base
        self._probes = {each: _Probe() for each in (engine, base) if each}
        self._distances: dict[str, list[float]] = {}  # their sum and their number
        self._worst: list[tuple[float, int, dict[str, Any]]] = []
        self._tokens = 0

    def rows(self, passage: Passage, engine: Engine) -> Iterator[np.ndarray]:
        """The passage's, watched."""
        rows = passage.rows(engine)
        while True:
            with watching(self._probes[engine]):
                row = next(rows, None)
            if row is None:
                return
            yield row

    def add_token(self, passage: Passage, at: int, row: np.ndarray, badness: float) -> None:
        self._tokens += 1
        if len(self._worst) == WORST_TOKENS and badness <= self._worst[0][0]:
            return
        token = passage.tokens[at]
        spell = self._engine.tokenizer.decode
        entry = {
            "place": f"{passage.name}, token {len(passage.before) + at + 1}",
            "before": spell([*passage.before[-CONTEXT_TOKENS:], *passage.tokens[:at]][-CONTEXT_TOKENS:]),
            "token": spell([token]),
            "log_probability": float(row[token]),
            "expected": spell([int(row.argmax())]),
            "badness": badness,
        }
        add = heapq.heappush if len(self._worst) < WORST_TOKENS else heapq.heapreplace
        add(self._worst, (badness, self._tokens, entry))

    def end_passage(self) -> None:
        ours, *others = (probe.samples for probe in self._probes.values())
        for theirs in others:
            for point in ours.keys() & theirs.keys():
                if ours[point].shape == theirs[point].shape:
                    total = self._distances.setdefault(point, [0.0, 0])
                    total[:] = total[0] + _distance(ours[point], theirs[point]), total[1] + 1
        for probe in self._probes.values():
            probe.samples.clear()

    def _parting(self, distances: dict[str, float]) -> str | None:
        """Rounding builds up gradually, and to a level that the weights' bits explain. A fault is a jump above that."""
        before = 0.0
        runners = [engine.runner for engine in self._probes]
        in_tower = _rounding(block for each in runners if each.projector for block in each.projector.tower.blocks)
        in_decoder = _rounding(block for each in runners for block in each.decoder.blocks)
        in_decoder = max(in_decoder, JUMP * distances.get("projector", 0))  # it inherits the tower's
        for point, distance in distances.items():
            if distance > max(in_tower if point.startswith(("v.", "projector")) else in_decoder, JUMP * before):
                return point
            before = distance
        return None

    def summary(self) -> dict[str, Any]:
        """All of it, for JSON."""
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
            result |= {"base": first_flagged(theirs), "compared": bool(distances), "parts_at": self._parting(distances)}
        return result


def _distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The mean over rows, since a few tokens have far longer ones than the rest."""
    with np.errstate(all="ignore"):
        apart, length = (np.linalg.norm(each, axis=1) for each in (ours.astype(float) - theirs, theirs.astype(float)))
        distance = float(np.mean(apart / (length + 1e-30)))
    return distance if math.isfinite(distance) else math.inf


def _rounding(blocks: Iterable[TransformerBlock]) -> float:
    """A generous bound on the distance that the quantization of one of these layers can cause."""
    formats = (block.mixer.matrices[0].format for block in blocks)
    return max([MIN_DISTANCE, *(2.0 ** (3 - 8 * each.block_bytes / each.block_values) for each in formats)])
