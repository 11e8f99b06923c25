"""Measures what rounding each tensor costs in the model's answers.

A probe rounds some tensors, enlarges their errors so that they stand out from those of the arithmetic, and runs the
rest of the network on samples that the guides have not seen. Small errors add, and their divergence grows with their
square, so one probe predicts the cost of every type from that type's own loss.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence

import ml_dtypes
import numpy as np

from qvl.calibration.networks import DecoderNetwork, Network, State, batches, relative_distance
from qvl.calibration.statistics import Statistics
from qvl.calibration.store import Arrays, Store
from qvl.convert.encoding import encoded, guided
from qvl.convert.mixes import Type, fits
from qvl.convert.plan import PlannedTensor
from qvl.files.tensor import Tensor
from qvl_kernels import Compute, Matrix, Program, look_up

# The types to choose from, smallest first. For each of the others, one of these has no more bits and errs less.
CANDIDATES = (Type.Q2_K, Type.Q3_K, Type.IQ4_XS, Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.Q8_0)
NARROW_CANDIDATES = (Type.IQ4_NL, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q8_0)  # for rows that are no multiple of 256
EMBEDDINGS = "token_embd.weight"
_PROBED_TYPE = Type.Q4_0  # it fits every width
_ENLARGED = 2.0
_SAMPLED_ROWS = 64  # of a tensor, for the ratios between the types' losses


def candidates_for(tensor: PlannedTensor) -> Sequence[Type]:
    return CANDIDATES if fits(Type.Q4_K, tensor.shape[-1]) else NARROW_CANDIDATES


def _run(network: Network, states: Sequence[State], stages: range) -> list[State]:
    states = [*states]
    for stage in stages:
        for batch in batches(states):
            states[batch] = network.advance(stage, states[batch])
    return states


class Prober:
    """Probes one network."""

    def __init__(self, statistics: Statistics, tensors: Mapping[str, PlannedTensor], states: list[State]) -> None:
        """Prepare to probe the matrices among `tensors`, starting from these states before the first stage."""
        self._statistics = statistics
        self.network = network = statistics.network
        self._threads = network.compute.threads
        self._tensors = tensors
        self._first_states = states
        self._base = network.outputs(_run(network, states, range(network.stages)))

    def _perturbed(self, tensor: PlannedTensor) -> Tensor:
        """Return the tensor with its rounding errors enlarged, and with its columns in the stored file's scale."""
        result = np.empty((math.prod(tensor.shape[:-1]), tensor.shape[-1]), ml_dtypes.bfloat16)
        done = 0
        for floats, guide in self._statistics.slices(tensor):
            matrix = Matrix(_PROBED_TYPE.name, encoded(floats, _PROBED_TYPE.name, self._threads, guide))
            values = look_up(program := Program(Compute(self._threads)), matrix, np.arange(len(floats)))
            program.run()
            values -= (1 - 1 / _ENLARGED) * floats
            values *= _ENLARGED if tensor.factors is None else _ENLARGED / tensor.factors
            result[done : (done := done + len(floats))] = values
        return Tensor(tensor.shape, "BF16", result.ravel().view(np.uint8))

    def _relative_losses(self, tensor: PlannedTensor) -> np.ndarray:
        """Return each candidate type's loss, relative to that of a probe."""
        losses = np.zeros(1 + len(candidates_for(tensor)))
        for floats, guide in self._statistics.slices(tensor, max(1, math.prod(tensor.shape[:-1]) // _SAMPLED_ROWS)):
            for number, kind in enumerate((_PROBED_TYPE, *candidates_for(tensor))):
                quantized = guided(floats, kind.name, self._threads, guide._replace(feedback=None))
                assert quantized.losses is not None
                losses[number] += quantized.losses.sum(dtype=float)
        return losses[1:] / (_ENLARGED**2 * losses[0] + 1e-30)

    def _probe(self, stage: int, names: Sequence[str], before: list[State], after: list[State]) -> Arrays:
        """Return each of these tensors' predicted divergence in each candidate type.

        They are probed together, and share the result by how far each alone moves the output of their stage.
        """
        network = self.network
        perturbed = {name: self._perturbed(self._tensors[name]) for name in names}
        together = network.with_tensors(perturbed)
        divergence = together.divergence(_run(together, before, range(stage, network.stages)), self._base)
        shares = np.ones(len(names))
        for number, name in enumerate(names if len(names) > 1 else ()):
            moved = _run(network.with_tensors({name: perturbed[name]}), before, range(stage, stage + 1))
            shares[number] = 1e-30 + sum(
                relative_distance([each[part] for each in moved], [each[part] for each in after]) for part in (0, 1)
            )
        costs = divergence * shares / shares.sum()
        return {
            name: cost * self._relative_losses(self._tensors[name]) for name, cost in zip(names, costs, strict=True)
        }

    def costs(self, store: Store) -> Iterator[Arrays]:
        """Yield the predicted divergences of each stage's tensors, in each of their candidate types."""
        before = self._first_states
        for stage, shared in enumerate(self._statistics.stages):
            after = _run(self.network, before, range(stage, stage + 1))
            names = [name for each in shared for name in each if name != EMBEDDINGS]
            if stage == 0 and isinstance(self.network, DecoderNetwork):  # a tied LM head is probed with them
                names = [EMBEDDINGS]
            # One probe for each sublayer chooses better types than one for each block, at a third of the cost of one
            # for each tensor.
            sublayers: dict[tuple[bool, bool], list[str]] = {}
            for name in filter(self._statistics.matrices.__contains__, names):
                sublayers.setdefault(("ffn" in name or "mlp" in name, "deepstack" in name), []).append(name)
            costs: dict[str, np.ndarray] = {}
            for own in sublayers.values():
                costs |= store.kept(f"costs {own[0]}", functools.partial(self._probe, stage, own, before, after))
            yield costs
            before = after

    def cost_of_image_errors(self) -> float:
        """Return the decoder's divergence for each unit of `relative_distance` in the image embeddings.

        Each is moved a little towards another. Those are the directions in which a tower can err.
        """
        moved, originals, changed = [], [], []
        for state in self._first_states:
            rows = np.flatnonzero(state.fixed.tokens < 0)
            both = np.hstack([state.x, state.extra])
            originals.append(both[rows])
            both[rows] += 0.1 * (both[np.random.default_rng(0).permutation(rows)] - both[rows])
            changed.append(both[rows])
            x, extra = np.hsplit(both, [state.x.shape[1]])
            moved.append(State(x, extra, state.fixed))
        divergence = self.network.divergence(_run(self.network, moved, range(self.network.stages)), self._base)
        return divergence / (relative_distance(changed, originals) + 1e-30)
