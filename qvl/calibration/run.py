"""A calibration's steps: samples, the statistics of each network, probes, the choice of types, and the rounding."""

import functools
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from qvl.batch.items import digest_of
from qvl.calibration import held_out
from qvl.calibration.allocation import Option, allocate
from qvl.calibration.budgets import Budget, is_in_tower, reached
from qvl.calibration.networks import DecoderNetwork, State, TowerNetwork
from qvl.calibration.samples import Data, Sample
from qvl.calibration.sensitivity import Prober, candidates_for
from qvl.calibration.statistics import Statistics
from qvl.calibration.store import Store
from qvl.convert.encoding import encoded
from qvl.convert.mixes import bytes_of, is_quantized
from qvl.convert.quantize import Output
from qvl.errors import QvlError
from qvl.files.stamps import size_and_time
from qvl.system.machine import return_freed_memory
from qvl.system.progress import counting
from qvl_kernels import Compute

log = logging.getLogger("qvl")

Item = TypeVar("Item")
VERSION = 2  # raise it when a step's stored results change, so that those of earlier versions are not resumed


def _in_steps(title: str, steps: Iterable[Item], count: int, unit: str) -> Iterable[Item]:
    """Report the progress of some steps. The time left is first guessed after several, since they differ."""
    if count:
        log.info("%s", title)
    return counting(steps, count, unit, bar=True, together=max(8, count // 4))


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
        quantized = [name for name, tensor in self.tensors.items() if is_quantized(tensor.choice.stored)]
        self.has_tower = any(map(is_in_tower, quantized))
        self.has_decoder = not all(map(is_in_tower, quantized))
        if not quantized:
            raise QvlError("calibration has nothing to improve, since it reaches no quantized tensor; leave it out")

    def key(self) -> str:
        """Return a digest of what the stored steps depend on. The types are not among that, so all share them."""
        stamps = self.data.engine.info.files.stamps if self.data.has_pictures else self.outputs[0].source.stamps
        files = [(stamp.path.name, size_and_time(stamp.status)) for stamp in stamps]
        # Pruning gives the same names to other tensors.
        starts = [(name, each.data[:64].tobytes().hex()) for name, each in self.outputs[0].source.tensors.items()]
        return digest_of([VERSION, files, starts, self.data.digest()])

    def run(self, store: Store) -> list[Output]:
        """Do the steps that `store` lacks. Return the outputs, which read their rounded tensors from it."""
        self._store = store
        self._draw_samples()
        self.data.engine.close()
        probed = held_out.chosen(self.data.sizes, self._numbers)
        can_spare = len(self._numbers) >= 3 * len(probed)
        fitted = [each for each in self._numbers if not (can_spare and each in probed)]

        of_tower = self._tower_statistics() if self.has_tower else None
        decoder = DecoderNetwork(self.outputs[0].source, Compute(self.threads))
        of_decoder = Statistics(decoder, self.tensors, store)
        if self.has_decoder:
            self._collect(of_decoder, lambda: [decoder.start(self._sample(number)) for number in fitted])
        if self.budgets:
            states = [decoder.start(held_out.shortened(self._sample(number))) for number in probed]
            self._choose_types(self._costs(of_decoder, of_tower, states))
        self._round(of_decoder, of_tower)
        return [replace(each, plan=each.plan.updated(self.tensors.values())) for each in self.outputs]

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
        title = f"measuring the {statistics.network.name}'s inputs"
        for _ in _in_steps(
            title, statistics.collect(start), statistics.network.stages - len(statistics.stages), "layer"
        ):
            return_freed_memory()

    def _tower_statistics(self) -> Statistics:
        """Collect the tower's statistics, and plan to fold its norms."""
        tower = TowerNetwork(self.outputs[-1].source, Compute(self.threads))
        statistics = Statistics(tower, self.tensors, self._store)
        self._collect(statistics, lambda: [*map(tower.start, self._views())])
        for name, factors in statistics.factors().items():
            self.tensors[name] = self.tensors[name]._replace(factors=factors)
        return statistics

    def _probed(self, prober: Prober) -> dict[str, np.ndarray]:
        title = f"measuring the {prober.network.name}'s sensitivity"
        stages = _in_steps(title, prober.costs(self._store), prober.network.stages, "layer")
        return {name: costs for stage in stages for name, costs in stage.items()}

    def _costs(self, of_decoder: Statistics, of_tower: Statistics | None, states: list[State]) -> dict[str, np.ndarray]:
        """Return each tensor's predicted divergence in each of its candidate types."""
        costs: dict[str, np.ndarray] = {}
        rate = np.array(1.0)  # from the tower's divergence to the model's; it matters only if they share a budget
        probes_tower = any(map(is_in_tower, self.open_names))
        if not all(map(is_in_tower, self.open_names)):
            costs = self._probed(prober := Prober(of_decoder, self.tensors, states))
            if probes_tower:
                rate = self._store.kept("images", lambda: {"rate": np.array(prober.cost_of_image_errors())})["rate"]
        if probes_tower:
            assert of_tower and isinstance(of_tower.network, TowerNetwork)
            states = [*map(of_tower.network.start, held_out.chosen_views(self._views(), of_tower.network.projector))]
            costs |= {name: rate * each for name, each in self._probed(Prober(of_tower, self.tensors, states)).items()}
        return costs

    def _choose_types(self, costs: dict[str, np.ndarray]) -> None:
        for budget in self.budgets:
            options = {}
            for name, types in budget.types.items():
                tensor = self.tensors[name]
                cost_of = dict(zip(candidates_for(tensor), costs[name].tolist(), strict=True))
                options[name] = [Option(bytes_of(kind, tensor.shape), cost_of[kind], kind) for kind in types]
            for name, kind in allocate(options, budget.size).items():
                self.tensors[name] = self.tensors[name].in_type(kind)

    def _round(self, of_decoder: Statistics, of_tower: Statistics | None) -> None:
        """Round each quantized tensor into the store, and plan to copy it from there."""

        def read(key: str) -> np.ndarray:
            return self._store[key]["blocks"]

        tensors = [each for each in self.tensors.values() if is_quantized(each.choice.stored)]
        for tensor in _in_steps("rounding", tensors, len(tensors), "tensor"):
            kind = tensor.choice.stored
            if (key := f"{kind.name} {tensor.name}") not in self._store:
                slices = (of_tower if of_tower and is_in_tower(tensor.name) else of_decoder).slices(tensor)
                blocks = [encoded(rows, kind.name, self.threads, guide) for rows, guide in slices]
                self._store[key] = {"blocks": np.vstack(blocks)}
            self.tensors[tensor.name] = tensor._replace(read=functools.partial(read, key), packed=kind, factors=None)
