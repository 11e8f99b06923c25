"""The time and the disk space that a calibration will take, from counts of its operations and this CPU's GEMM rate."""

import math
import time
from typing import NamedTuple

import numpy as np

from qvl.calibration import held_out
from qvl.calibration.budgets import is_in_tower
from qvl.calibration.run import Calibration
from qvl.calibration.samples import TOWER_PATCHES
from qvl.convert.plan import PlannedTensor
from qvl_kernels import Compute, Matrix, Program, matmul

# What the steps that are no GEMM cost, in the operations that a GEMM does in the same time. Measured on a Zen 3.
_SEARCH = 9000  # for each weight that is rounded
_DECODING = 4  # for each operation of a decode step in a small batch


class _Counts(NamedTuple):
    """One network's sizes."""

    weights: int
    forward: float  # operations for each token
    products: float  # for each token, to add it to the Gram matrices
    factoring: float  # operations to factor those, and to round every matrix with their feedback
    guide_bytes: int
    blocks: int


def _counts(tensors: list[PlannedTensor], used_experts: float) -> _Counts:
    """Count a network's blocks. `used_experts` is the share of the experts that a token takes."""
    matrices = [each for each in tensors if "blk." in each.name and len(each.shape) > 1]
    active = [math.prod(each.shape) * (used_experts if len(each.shape) > 2 else 1) for each in matrices]
    # Of the matrices that share their inputs, one stands for all.
    own = [each for each in matrices if any(part in each.name for part in ("_q.", "_qkv", "_out", "_up", "_down"))]
    grams = [(each.shape[-1], each.shape[0] if "_down_exps" in each.name else 1) for each in own]
    weights = sum(math.prod(each.shape) for each in tensors)
    return _Counts(
        weights,
        2 * sum(active),
        sum(width * (width + 512) * max(1, count * used_experts) for width, count in grams),
        sum(count * width**3 for width, count in grams) + sum(math.prod(e.shape) * e.shape[-1] for e in matrices),
        sum(count * width**2 for width, count in grams),
        len({each.name.rsplit(".", 2)[0] for each in matrices}),
    )


def _operations_per_second(threads: int) -> float:
    program = Program(Compute(threads))
    height = 2048 * threads
    matmul(program, np.ones((512, 2048), np.float32), Matrix("BF16", np.ones((height, 2 * 2048), np.uint8)))
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        program.run()
        seconds.append(time.perf_counter() - began)
    return 2 * 512 * 2048 * height / float(np.median(seconds))


def disk_bytes(calibration: Calibration) -> int:
    """Return a generous estimate of the store's size: the guides, the samples, their states and the rounded tensors."""
    tensors = [*calibration.tensors.values()]
    runner = calibration.data.engine.runner
    rows = sum(size.tokens for size in calibration.data.sizes) * runner.view_width
    rows += 2 * TOWER_PATCHES * runner.projector.tower.width if calibration.has_tower and runner.projector else 0
    return _counts(tensors, 1).guide_bytes + 12 * rows + sum(each.size for each in tensors)


def seconds(calibration: Calibration) -> float:
    """Return about how long the whole calibration takes on this machine."""
    data, runner = calibration.data, calibration.data.engine.runner
    source = calibration.outputs[0].source
    used, experts = (source.integer(f"{source.architecture}.expert_{key}", 0, 0) for key in ("used_count", "count"))
    decoder, tower = (
        _counts(
            [each for name, each in calibration.tensors.items() if is_in_tower(name) == side], used / max(experts, 1)
        )
        for side in (False, True)
    )
    tokens, picture_tokens, to_write = np.sum(data.sizes, axis=0).tolist()
    operations = to_write * (decoder.forward + 2 * runner.decoder.width * runner.decoder.vocabulary) * _DECODING
    patches = 0
    if runner.projector and picture_tokens:
        patches = picture_tokens * runner.projector.patches_per_token
        weights = sum(each.height * each.width for b in runner.projector.tower.blocks for s in b for each in s.matrices)
        operations += patches * 3 * weights  # attention adds about half
    sizes = [data.sizes[number] for number in held_out.chosen(data.sizes, range(len(data.sizes)))]
    probed = sum(size.tokens - size.to_write // 2 if size.picture_tokens else held_out.TOKENS for size in sizes)
    for counts, is_tower, is_run, rows, probed_rows in (
        (decoder, False, calibration.has_decoder, tokens, probed),
        (tower, True, calibration.has_tower, min(patches, TOWER_PATCHES), held_out.VIEWS * held_out.PATCHES**2),
    ):
        rounding = counts.factoring + _SEARCH * counts.weights
        operations += is_run * (rows * (counts.forward + counts.products) + rounding)
        if any(is_in_tower(name) == is_tower for name in calibration.open_names):
            # Two probes in each block run half the network on average, and each of its tensors runs it alone.
            operations += probed_rows * counts.forward * (counts.blocks + 9) + rounding
    return operations / _operations_per_second(calibration.threads)
