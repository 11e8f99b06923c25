"""A calibration's steps: samples, the statistics of each network, probes, the choice of types, and the rounding."""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from qvl.batch.items import digest_of
from qvl.calibration.allocation import Option, allocate
from qvl.calibration.budgets import Budget, is_in_tower, reached
from qvl.calibration.networks import DecoderNetwork, State, TowerNetwork
from qvl.calibration.samples import Data, Sample
from qvl.calibration.sensitivity import Prober, candidates_for
from qvl.calibration.statistics import Statistics
from qvl.calibration.store import Store
from qvl.convert.encoding import encoded
from qvl.convert.mixes import Type, bits_of, bytes_of
from qvl.convert.plan import PlannedTensor
from qvl.convert.quantize import Output
from qvl.errors import QvlError
from qvl.files.stamps import size_and_time
from qvl.models.vision.tiles import TiledProjector
from qvl.system.machine import return_freed_memory
from qvl.system.progress import counting

log = logging.getLogger("qvl")

Item = TypeVar("Item")
VERSION = 1  # raise it when a step's stored results change, so that those of earlier versions are not resumed
PROBED_SAMPLES = 4  # the most that are held out for probes
PROBED_TOKENS = 192  # the most scored tokens of each, and as many of a text before them
PROBED_VIEWS = 3
PROBED_PATCHES = 32  # on a side of each


def held_out(data: Data) -> list[int]:
    """Return the numbers of the sources that probes run on. A picture is costly, so it counts twice."""
    with_pictures = [number for number, size in enumerate(data.sizes) if size.picture_tokens]
    texts = [number for number, size in enumerate(data.sizes) if not size.picture_tokens]
    pictures = with_pictures[: PROBED_SAMPLES // (4 if texts else 2)]
    return [*pictures, *texts[: PROBED_SAMPLES - 2 * len(pictures)]]


def _shortened(sample: Sample) -> Sample:
    """Cut a sample down for probes. Of a text, all but the first few tokens are scored."""
    first = sample.first_scored if (sample.tokens < 0).any() else min(sample.first_scored, 16)
    end = first + PROBED_TOKENS * (2 if (sample.tokens < 0).any() else 1)
    return Sample(sample.embeddings[:end], sample.tokens[:end], sample.positions[:, :end], first, ())


def _in_steps(title: str, steps: Iterable[Item], count: int, unit: str) -> Iterable[Item]:
    if count:
        log.info("%s", title)
    return counting(steps, count, unit, bar=True)


class Calibration:
    """One calibration of a model, and of its tower if the data has pictures."""

    def __init__(self, outputs: Sequence[Output], budgets: Sequence[Budget], data: Data, threads: int) -> None:
        """`outputs` are the model's and then any mmproj's, in the types that they would have without calibration."""
        self.outputs = outputs
        self.budgets = [budget for budget in budgets if budget.types]
        self.data = data
        self.threads = threads
        self.tensors = {each.name: each for output in outputs for each in reached(output, data.has_pictures)}
        self.open_names = {name for budget in self.budgets for name in budget.types}
        quantized = [name for name, tensor in self.tensors.items() if bits_of(tensor.choice.stored) < 16]
        self.has_tower = any(map(is_in_tower, quantized))
        self.has_decoder = not all(map(is_in_tower, quantized))
        if not quantized:
            raise QvlError("calibration has nothing to improve, since it reaches no quantized tensor; leave it out")

    def key(self) -> str:
        """Return a digest of what the stored steps depend on. The types are not among that, so all share them."""
        files = [[*map(size_and_time, (each.status for each in output.source.stamps))] for output in self.outputs]
        tensors = [
            (name, each.data[:4096].tobytes().hex()) for o in self.outputs for name, each in o.source.tensors.items()
        ]
        return digest_of([VERSION, files, tensors, self.data.digest()])

    def run(self, store: Store) -> list[Output]:
        """Do the steps that `store` lacks. Return the outputs, which read their rounded tensors from it."""
        self._store = store
        self._draw_samples()
        self.data.engine.close()
        return_freed_memory()
        decoder = DecoderNetwork(self.outputs[0].source, self.threads)
        probed = [number for number in held_out(self.data) if number in self._numbers] or self._numbers[:1]
        # With only a few samples, none can be spared.
        fitted = [each for each in self._numbers if each not in probed or len(self._numbers) < 3 * len(probed)]
        of_decoder = Statistics(decoder, self.tensors, store)
        of_tower = None
        if self.has_tower:
            tower = TowerNetwork(self.outputs[-1].source, self.threads)
            of_tower = Statistics(tower, self.tensors, store)
            self._collect(of_tower, lambda: [*map(tower.start, self._views())])
            self.tensors |= {
                name: self.tensors[name]._replace(factors=each) for name, each in of_tower.factors().items()
            }
        if self.has_decoder:
            self._collect(of_decoder, lambda: [decoder.start(self._sample(number)) for number in fitted])

        if self.budgets:
            states = [decoder.start(_shortened(self._sample(number))) for number in probed]
            self._choose_types(self._costs(of_decoder, of_tower, states))
        self._round([each for each in (of_tower, of_decoder) if each])
        credit = {"qvl.calibration.datasets": self.data.names, "qvl.calibration.samples": len(self._numbers)}
        return [replace(each, plan=each.plan.updated(self.tensors.values())).with_keys(credit) for each in self.outputs]

    def _draw_samples(self) -> None:
        numbers = range(len(self.data.sources))
        missing = [number for number in numbers if f"sample {number}" not in self._store]
        if len(missing) < len(numbers):
            log.info("going on with the work in %s", self._store.folder.parent)
        samples: Iterable[tuple[int, Sample | None]] = self.data.samples(missing)
        if self.data.has_pictures:
            samples = _in_steps("reading the pictures", samples, len(missing), "sample")
        for number, sample in samples:
            self._store[f"sample {number}"] = sample.arrays() if sample else {}
        self._numbers = [number for number in numbers if self._store[f"sample {number}"]]
        if not self._numbers:
            raise QvlError("the model wrote nothing about any picture; ask another question with --prompt")

    def _sample(self, number: int) -> Sample:
        return Sample.of_arrays(self._store[f"sample {number}"])

    def _views(self) -> list[np.ndarray]:
        if not (views := [view for number in self._numbers for view in self._sample(number).views]):
            raise QvlError("the calibration has no still picture for the tower; add some, or leave out --mmproj")
        return views

    def _collect(self, statistics: Statistics, start: Callable[[], list[State]]) -> None:
        left = statistics.network.stages - len(statistics.stages)
        for _ in _in_steps(
            f"measuring the {statistics.network.name}'s inputs", statistics.collect(start), left, "layer"
        ):
            return_freed_memory()

    def _probed(self, statistics: Statistics, prober: Prober) -> dict[str, np.ndarray]:
        title = f"measuring the {statistics.network.name}'s sensitivity"
        stages = _in_steps(title, prober.costs(self._store), len(statistics.stages), "layer")
        return {name: costs for stage in stages for name, costs in stage.items()}

    def _costs(self, of_decoder: Statistics, of_tower: Statistics | None, states: list[State]) -> dict[str, np.ndarray]:
        """Return each tensor's predicted divergence in each of its candidate types."""
        # Every matrix is probed whatever the user's overrides, so that the stored results serve any later run.
        matrices = {name: each for name, each in self.tensors.items() if len(each.shape) > 1 and "_inp" not in name}
        costs: dict[str, np.ndarray] = {}
        prober = None
        if not all(map(is_in_tower, self.open_names)):
            costs |= self._probed(of_decoder, prober := Prober(of_decoder, matrices, states))
        if of_tower and any(map(is_in_tower, self.open_names)):
            assert isinstance(tower := of_tower.network, TowerNetwork)
            views = sorted(self._views(), key=lambda view: -view[::8, ::8].std())  # a blank tile would show nothing
            views = views[: len(views) // 2 + 1][:: max(1, len(views) // (2 * PROBED_VIEWS))][:PROBED_VIEWS]
            if not isinstance(tower.projector, TiledProjector):
                views = [_middle(view, PROBED_PATCHES * tower.projector.tower.patch) for view in views]
            of_images = self._probed(of_tower, Prober(of_tower, matrices, [*map(tower.start, views)]))
            rate = (
                self._store.kept("images", lambda: {"cost": np.array(prober.cost_of_image_errors())})
                if prober
                else None
            )
            costs |= {name: each * (rate["cost"] if rate else 1) for name, each in of_images.items()}
        return costs

    def _choose_types(self, costs: dict[str, np.ndarray]) -> None:
        for budget in self.budgets:
            options = {}
            for name, types in budget.types.items():
                tensor = self.tensors[name]
                cost_of = dict(zip(candidates_for(tensor), costs[name].tolist(), strict=True))
                options[name] = [Option(bytes_of(kind, tensor.shape), cost_of[kind], kind) for kind in types]
            self.tensors |= {
                name: self.tensors[name].in_type(kind) for name, kind in allocate(options, budget.size).items()
            }

    def _round(self, networks: Sequence[Statistics]) -> None:
        """Round each quantized tensor into the store, and plan to copy it from there."""

        def rounded(tensor: PlannedTensor) -> dict[str, np.ndarray]:
            statistics = networks[0 if is_in_tower(tensor.name) else -1]
            kind = tensor.choice.stored.name
            return {
                "blocks": np.vstack(
                    [encoded(rows, kind, self.threads, guide) for rows, guide in statistics.slices(tensor)]
                )
            }

        def read(key: str) -> np.ndarray:
            return self._store[key]["blocks"]

        tensors = [each for each in self.tensors.values() if bits_of(each.choice.stored) < 16]
        for tensor in _in_steps("rounding", tensors, len(tensors), "tensor"):
            kind: Type = tensor.choice.stored
            if (key := f"{kind.name} {tensor.name}") not in self._store:
                self._store[key] = rounded(tensor)
            self.tensors[tensor.name] = tensor._replace(read=functools.partial(read, key), packed=kind, factors=None)


def _middle(view: np.ndarray, side: int) -> np.ndarray:
    """Return the middle of a picture, with at most `side` pixels each way."""
    top, left = (max(0, (length - side) // 2) for length in view.shape[:2])
    return view[top : top + side, left : left + side]
