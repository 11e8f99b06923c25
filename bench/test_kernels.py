"""Benchmarks of single kernels at Qwen2.5-VL-3B's shapes: `pytest bench`. Each result's `extra_info` has its rates."""

import numpy as np
import pytest

from qvl.system.machine import default_threads
from qvl_kernels import BLOCK, AttentionBatch, Compute, Heads, Matrix, Program, Windows, aligned_bytes, attend, matmul
from tools.random_weights import random_blocks

RANDOM = np.random.default_rng(0)


def run(benchmark, program, operations, bytes_read):
    program.run()
    benchmark(program.run)
    if benchmark.stats:
        seconds = benchmark.stats["median"]
        benchmark.extra_info.update({"GOP/s": operations / seconds / 1e9, "GB/s": bytes_read / seconds / 1e9})


@pytest.mark.parametrize(
    ("type_name", "height", "width", "tokens"),
    [
        *(
            (name, *shape, tokens)
            for name, shape in (("Q4_K", (11008, 2048)), ("Q6_K", (2048, 11008)))
            for tokens in (1, 4, 8, 512)
        ),
        *((name, 3420, 1280, tokens) for name in ("F16", "Q8_0") for tokens in (1, 1452)),
        ("F16", 1280, 3420, 1452),
    ],
)
def test_matmul(benchmark, type_name, height, width, tokens):
    blocks = np.resize(row := random_blocks(type_name, 64, width, RANDOM), (height, row.shape[1]))
    copies = (400 << 20 if tokens <= 8 else 40 << 20) // blocks.nbytes  # so that weights come from memory, as in use
    weights = aligned_bytes(copies * blocks.nbytes).reshape(copies, *blocks.shape)
    weights[:] = blocks
    program = Program(Compute(default_threads()))
    x = RANDOM.standard_normal((tokens, width), np.float32)
    for copy in weights:
        matmul(program, x, Matrix(type_name, copy))
    run(benchmark, program, 2 * copies * height * width * tokens, weights.nbytes)


@pytest.mark.parametrize("lengths", [[64] * 45, [2904]], ids=["windows", "full"])
def test_vision_attention(benchmark, lengths):
    heads = Windows.heads(16, 80, Compute())
    program = Program(Compute(default_threads()))
    q, k, v = RANDOM.standard_normal((3, sum(lengths), 1280), np.float32)
    attend(program, q, k, v, heads, Windows(lengths, heads, aligned_bytes(Windows.bytes_needed(lengths, heads))))
    run(benchmark, program, 4 * 1280 * sum(length**2 for length in lengths), 3 * q.nbytes)


@pytest.mark.parametrize(("past", "tokens"), [(0, 512), (7999, 1)])
@pytest.mark.parametrize("kind", ["f16", "q8_0"])
def test_text_attention(benchmark, kind, past, tokens):
    heads = Heads(16, 2, 128, kind, kind)
    layers = 36
    program = Program(Compute(default_threads()))
    blocks = [aligned_bytes(layers * heads.block_bytes) for _ in range((past + tokens) // BLOCK)]
    for block in blocks:
        block[:] = 0
    sequences = AttentionBatch([tokens], heads, causal=True)
    sequences.place([past], [np.array([block.ctypes.data for block in blocks])])
    q, k, v = (RANDOM.standard_normal((tokens, width), np.float32) for width in (2048, 256, 256))
    for layer in range(layers):
        attend(program, q, k, v, heads, sequences, layer * heads.block_bytes)
    run(benchmark, program, layers * 4 * 2048 * tokens * (past + tokens / 2), len(blocks) * blocks[0].nbytes)
