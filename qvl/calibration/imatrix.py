"""Measures an importance matrix, as llama-imatrix does, and on pictures for the tower too."""

import itertools

from qvl.calibration.moments import observe
from qvl.calibration.networks import DecoderNetwork, Network, State, TowerNetwork
from qvl.calibration.samples import Data
from qvl.convert.imatrix import Imatrix
from qvl.files.gguf import GgufFile
from qvl.system.progress import counting

_SAMPLES_TOGETHER = 8  # pass each layer at a time


def _measured(network: Network, states: list[State], with_output: bool) -> Imatrix:
    """Return the summed squares of the inputs of each of a network's matrices."""
    names = set(network.source.tensor_names) - {"token_embd.weight"} - (set() if with_output else {"output.weight"})
    imatrix = Imatrix()
    for stage in range(network.stages if states else 0):
        for tensors, moments in observe(network, stage, states, names, with_products=False).items():
            imatrix.entries |= dict.fromkeys(tensors, moments.squares)
    return imatrix


def measure(data: Data, with_output: bool) -> Imatrix:
    """Run the data through its engine's model. `with_output` includes the LM head, unless that is the embeddings."""
    files, compute = data.engine.info.files, data.engine.runner.decoder.compute
    decoder = DecoderNetwork(GgufFile(files.model[0]), compute)
    tower = TowerNetwork(GgufFile(files.projector[0]), compute) if data.has_pictures else None
    imatrix = Imatrix(datasets=data.names, chunk_size=max(size.tokens for size in data.sizes))
    count = len(data.sources)
    drawn = counting(data.samples(range(count)), count, "chunk", bar=True, together=_SAMPLES_TOGETHER + 1)
    samples = (sample for _, sample in drawn if sample)
    while group := [*itertools.islice(samples, _SAMPLES_TOGETHER)]:
        imatrix.add(_measured(decoder, [*map(decoder.start, group)], with_output))
        if tower:
            imatrix.add(_measured(tower, [tower.start(view) for each in group for view in each.views], with_output))
        imatrix.chunks += len(group)
    return imatrix
