"""The pass over the calibration data, which stores a guide for the rounding of each matrix."""

import json
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from qvl.calibration.guides import guide_for
from qvl.calibration.moments import observe
from qvl.calibration.networks import Network, State
from qvl.calibration.store import Store
from qvl.convert.encoding import Guide
from qvl.convert.folding import folds_of
from qvl.convert.mixes import MIXES, choose_types, is_quantized
from qvl.convert.plan import PlannedTensor

_SLICE_VALUES = 1 << 24  # the most that are rounded at a time


class Statistics:
    """What the calibration data has shown of one network's inputs. It lies in the store, and is read as needed."""

    def __init__(self, network: Network, tensors: Mapping[str, PlannedTensor], store: Store) -> None:
        self.network = network
        self._store = store
        # All that any mix quantizes, so that the stored results serve any later run.
        choices = choose_types({name: tensor.shape for name, tensor in tensors.items()}, MIXES["Q8_0"])
        self.matrices = {name for name, choice in zip(tensors, choices, strict=True) if is_quantized(choice.stored)}
        self._progress = f"{network.name} progress"
        # For each finished stage, the names of the tensors that share each of its inputs.
        self.stages: list[list[list[str]]] = []
        if self._progress in store:
            self.stages = json.loads(store[self._progress]["stages"].tobytes())

    def collect(self, start: Callable[[], list[State]]) -> Iterator[None]:
        """Run the stages that are left, yielding after each. `start` gives the states before the first stage."""
        network, store = self.network, self._store
        if len(self.stages) == network.stages:
            return
        states = start()
        if self.stages:
            saved = store[self._progress]
            states = [State(saved[f"x {n}"], saved[f"extra {n}"], state.fixed) for n, state in enumerate(states)]
            del saved
        folds = folds_of(network.source)
        threads = network.compute.threads
        while len(self.stages) < network.stages:
            moments = observe(network, len(self.stages), states, self.matrices, with_products=True)
            self.stages.append([[*each] for each in moments])
            while moments:
                (first, *_), each = moments.popitem()
                factors = folds[first].factors(network.source, each.squares.means()[0]) if first in folds else {}
                store[f"factors {first}"] = factors
                store[f"guides {first}"] = {
                    f"{field} {number}": array
                    for number, (products, count) in enumerate(zip(each.products, each.counts, strict=True))
                    for field, array in guide_for(products, count, factors.get(first), threads)._asdict().items()
                    if array is not None
                }
            progress = {"stages": np.frombuffer(json.dumps(self.stages).encode(), np.uint8)}
            for number, state in enumerate(states if len(self.stages) < network.stages else ()):
                progress |= {f"x {number}": state.x, f"extra {number}": state.extra}
            store[self._progress] = progress
            yield

    def _first_of(self, name: str) -> str | None:
        return next((names[0] for stage in self.stages for names in stage if name in names), None)

    def factors(self) -> dict[str, np.ndarray]:
        """Return what each folded tensor's columns are multiplied by."""
        firsts = (names[0] for stage in self.stages for names in stage)
        return {name: factors for first in firsts for name, factors in self._store[f"factors {first}"].items()}

    def _guides(self, tensor: PlannedTensor) -> list[Guide]:
        """Return one guide for the tensor, or one for each expert. In an embedding table all columns are alike."""
        if not (first := self._first_of(tensor.name)):
            return [Guide(np.ones(tensor.shape[-1], np.float32))]
        arrays = self._store[f"guides {first}"]
        count = sum(key.startswith("importances") for key in arrays)
        return [
            Guide(arrays[f"importances {n}"], arrays.get(f"order {n}"), arrays.get(f"feedback {n}"))
            for n in range(count)
        ]

    def slices(self, tensor: PlannedTensor, every: int = 1) -> Iterator[tuple[np.ndarray, Guide]]:
        """Yield a tensor's rows, or every so many of them, in slices of floats, each with its guide."""
        guides = self._guides(tensor)
        step = max(1, _SLICE_VALUES // tensor.shape[-1])
        for rows, guide in zip(np.split(tensor.rows(), len(guides)), guides, strict=True):
            for start in range(0, len(rows), step * every):
                yield tensor.floats(rows[start : start + step * every : every]), guide
