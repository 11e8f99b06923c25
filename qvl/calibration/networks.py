"""The decoder and the vision tower as chains of stages, so that all samples pass one block before the next is read."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import Image

from qvl.calibration.samples import Sample
from qvl.engine.runner import LOGIT_ROWS
from qvl.engine.steps import finish
from qvl.files.gguf import GgufFile
from qvl.files.tensor import Tensor
from qvl.loading.checks import checked_cache_type
from qvl.models.cache.kv import KvCache
from qvl.models.decoder import Decoder
from qvl.models.families import architecture_of, load_projector
from qvl.models.layers.block import ForwardContext
from qvl.models.normalize import as_projector, normalized
from qvl.models.passes import CausalTransformer, Feed
from qvl_kernels import Compute, PackedInputs, Program, gather, matmul
from qvl_kernels.divergence import divergences

BATCH_TOKENS = 2048  # the most in one pass of several sequences


class State(NamedTuple):
    """A sample between two stages. No stage changes the state that it is given."""

    x: np.ndarray  # the residual stream
    extra: np.ndarray  # in the decoder, the deepstack features still to be added; in the tower, its output so far
    fixed: Any  # what no stage changes


def relative_distance(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> float:
    """Return the mean over all rows of their squared distance, relative to the squared length of `theirs`."""
    ratios = [
        np.einsum("ij,ij->i", a - b, a - b) / (np.einsum("ij,ij->i", b, b) + 1e-30)
        for a, b in zip(ours, theirs, strict=True)
    ]
    return float(np.concatenate(ratios).mean())


class Network:
    """A model that runs one stage at a time, and whose tensors can be replaced."""

    name: str
    stages: int

    def __init__(self, source: GgufFile, compute: Compute) -> None:
        self.source = source
        self.compute = replace(compute, shows_inputs=True)
        self._load(source)

    def _load(self, file: GgufFile) -> None:
        raise NotImplementedError

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Self:
        """Return the network with these in place of the stored tensors of the same names."""
        other = copy.copy(self)
        other._load(self.source.view(self.source.metadata, {**self.source.tensors, **tensors}))  # noqa: SLF001
        return other

    def advance(self, stage: int, states: Sequence[State]) -> list[State]:
        """Run one stage on some samples."""
        raise NotImplementedError

    def sinks(self, stage: int, states: Sequence[State]) -> list[State]:
        """Return the states of the tokens that all others attend to in this stage, each alone."""
        return []

    def outputs(self, states: Sequence[State]) -> list[np.ndarray]:
        """Return the network's results, given the states after its last stage."""
        raise NotImplementedError

    def divergence(self, states: Sequence[State], base: Sequence[np.ndarray]) -> float:
        """Return how far the results are from the `outputs` of another network."""
        raise NotImplementedError


def batches(states: Sequence[State]) -> Iterator[slice]:
    """Cut a list of states into runs of at most `BATCH_TOKENS` rows, or of one state."""
    first = rows = 0
    for number, state in enumerate(states):
        if rows and rows + len(state.x) > BATCH_TOKENS:
            yield slice(first, number)
            first, rows = number, 0
        rows += len(state.x)
    yield slice(first, len(states))


class _OneBlock(CausalTransformer):
    """One block of a decoder. Its features are the residual stream after it."""

    def __init__(self, decoder: Decoder, layer: int) -> None:
        blocks = decoder.blocks[layer : layer + 1]
        super().__init__(decoder.compute, blocks, decoder.heads, decoder.rope, decoder.architecture.rope_adjacent_pairs)
        self.output = decoder.output

    def _layers(
        self, program: Program, x: np.ndarray, context: Sequence[ForwardContext], logit_rows: np.ndarray, _: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        self.blocks[0].mixer.add_to(program, x, context[0])
        self.blocks[0].feed_forward.add_to(program, x)
        return gather(program, x, logit_rows), x

    def new_cache(self) -> KvCache:
        cache = super().new_cache()
        cache.block_bytes = max(cache.block_bytes, 1)  # a recurrent layer has none, and nothing empty can be mapped
        return cache


class DecoderNetwork(Network):
    """The language model. Its first stage looks the tokens up, and its last is the norm before the LM head."""

    name = "model"

    def _load(self, file: GgufFile) -> None:
        file = normalized(file)
        cache_type = checked_cache_type(None, self.compute.exact)
        self._decoder = Decoder(file, architecture_of(file), self.compute, cache_type, cache_type)
        self.stages = len(self._decoder.blocks) + 2

    def start(self, sample: Sample) -> State:
        x, extra = np.hsplit(sample.embeddings, [self._decoder.width])
        return State(x.copy(), extra.copy(), sample._replace(embeddings=np.empty(0), views=()))

    def advance(self, stage: int, states: Sequence[State]) -> list[State]:
        if stage == 0:
            return [*map(self._looked_up, states)]
        if stage == self.stages - 1:
            return [*map(self._normed, states)]
        block = _OneBlock(self._decoder, stage - 1)
        feeds = [Feed(block.new_cache(), state.x, state.fixed.positions, 0) for state in states]
        rows = finish(block.forward(feeds)).features
        assert rows is not None
        advanced = []
        for x, state in zip(
            np.split(rows, np.cumsum([len(each.x) for each in states[:-1]], dtype=int)), states, strict=True
        ):
            feature, extra = np.hsplit(state.extra, [x.shape[1]])
            advanced.append(State(x + feature if feature.size else x.copy(), extra.copy(), state.fixed))
        return advanced

    def sinks(self, stage: int, states: Sequence[State]) -> list[State]:
        firsts = [
            State(x[:1], extra[:1], fixed._replace(positions=fixed.positions[:, :1])) for x, extra, fixed in states
        ]
        return firsts if 0 < stage < self.stages - 1 else []

    def _looked_up(self, state: State) -> State:
        x = state.x.copy()
        is_text = state.fixed.tokens >= 0
        x[is_text] = self._decoder.embed(state.fixed.tokens[is_text])
        return state._replace(x=x)

    def _normed(self, state: State) -> State:
        """Return the LM head's input for the scored tokens. It is shown, but the costly product is left for later."""
        program = Program(self.compute)
        x = self._decoder.output_norm(program, state.x[state.fixed.first_scored :])
        PackedInputs(x).show(program, self._decoder.output)
        program.run()
        return state._replace(x=x.copy())

    def _logits(self, states: Sequence[State]) -> Iterator[tuple[Program, np.ndarray]]:
        """Yield programs, each with the rows of logits that it will fill."""
        x = np.concatenate([state.x for state in states])
        for start in range(0, len(x), LOGIT_ROWS):
            program = Program(self.compute)
            yield program, matmul(program, x[start : start + LOGIT_ROWS], self._decoder.output)

    def outputs(self, states: Sequence[State]) -> list[np.ndarray]:
        outputs = []
        for program, logits in self._logits(states):
            program.run()
            outputs.append(logits)
        return outputs

    def divergence(self, states: Sequence[State], base: Sequence[np.ndarray]) -> float:
        """Return the mean of the scored tokens' `divergences`, which are close to KL."""
        results = []
        for (program, logits), theirs in zip(self._logits(states), base, strict=True):
            results.append(divergences(program, theirs, logits))
            program.run()
        return float(np.concatenate(results).mean())


class TowerNetwork(Network):
    """The vision tower. Its last stage is the merger."""

    name = "tower"

    def _load(self, file: GgufFile) -> None:
        self.projector = load_projector(as_projector(file), self.compute)
        self.stages = len(self.projector.tower.blocks) + 1

    def start(self, view: np.ndarray) -> State:
        """Return the state of a picture or a tile, uint8 [y, x, 3], before the first block."""
        patches = self.projector.embed(program := Program(self.projector.compute), Image.fromarray(view))
        program.run()
        output = np.zeros((len(patches.of_tokens), (1 + self.projector.deepstack) * self.projector.output_width))
        return State(patches.x.copy(), output.astype(np.float32), patches._replace(x=np.empty(0)))

    def advance(self, stage: int, states: Sequence[State]) -> list[State]:
        program = Program(self.projector.compute)
        advanced = [State(state.x.copy(), state.extra.copy(), state.fixed) for state in states]
        for x, output, patches in advanced:
            if stage < self.stages - 1:
                self.projector.run_blocks(program, patches._replace(x=x), output, [stage])
            else:
                self.projector.merge(program, patches._replace(x=x), output[:, : self.projector.output_width])
        program.run()
        return advanced

    def outputs(self, states: Sequence[State]) -> list[np.ndarray]:
        return [state.extra for state in states]

    def divergence(self, states: Sequence[State], base: Sequence[np.ndarray]) -> float:
        """Return the `relative_distance` of the image embeddings."""
        return relative_distance(self.outputs(states), base)
