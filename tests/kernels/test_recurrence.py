import numpy as np
import pytest

from qvl_kernels import Compute, DeltaHeads, Program, Segments, convolution_bytes, convolve, delta_rule
from tests.support.numbers import relative_error


def slowly(x, alpha, beta, weights, rates, heads):
    padded = np.pad(x.astype(float), ((len(weights) - 1, 0), (0, 0)))
    x = sum(weight * padded[tap : tap + len(x)] for tap, weight in enumerate(weights))
    x = (x / (1 + np.exp(-x))).reshape(len(x), -1, heads.size)
    q, k, v = np.split(x, [heads.key_count, 2 * heads.key_count], axis=1)
    q, k = (
        np.tile(each / np.sqrt((each**2).sum(2, keepdims=True) + 1e-6), (1, heads.value_count // heads.key_count, 1))
        for each in (q, k)
    )
    state, outputs = np.zeros((heads.value_count, heads.size, heads.size)), []
    for t in range(len(x)):
        state *= np.exp(rates * np.logaddexp(0, alpha[t].astype(float)))[:, None, None]
        correction = (v[t] - np.einsum("hkv,hk->hv", state, k[t])) / (1 + np.exp(-beta[t].astype(float)))[:, None]
        state += k[t][:, :, None] * correction[:, None]
        outputs.append(np.einsum("hkv,hk->hv", state, q[t]).ravel() / np.sqrt(heads.size))
    return np.array(outputs)


@pytest.mark.parametrize("heads", [DeltaHeads(2, 6, 128), DeltaHeads(3, 3, 48)], ids=str)
@pytest.mark.parametrize("exact", [False, True])
def test_the_delta_rule_in_chunks_in_steps_and_from_a_checkpoint(heads, exact):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((4, heads.channels), np.float32)
    rates = -np.geomspace(1e-3, 40, heads.value_count, dtype=np.float32)  # from a long memory to none
    widths, offset = (heads.channels, heads.value_count, heads.value_count), 64 + convolution_bytes(weights)
    sequences = [[3 * rng.standard_normal((n, width), np.float32) for width in widths] for n in (71, 2, 13)]

    def new():
        return np.zeros(offset + heads.state_bytes, np.uint8)

    def run(inputs, stops):
        program, segments = Program(Compute(2, exact)), Segments([len(x) for x, _, _ in inputs])
        x, alpha, beta = map(np.concatenate, zip(*inputs, strict=True))
        convolve(program, x, weights, segments, 64)
        output = delta_rule(program, x, alpha, beta, rates, heads, segments, offset)
        segments.place(stops)
        program.run()
        return output.copy()

    stops = [[(count, new()) for count in counts] for counts in ((0, 1, 30, 71), (0, 2), (0, 13))]
    whole = run(sequences, stops)
    want = np.concatenate([slowly(*each, weights, rates, heads) for each in sequences])
    assert max(map(relative_error, whole, want)) < 1e-5
    assert not stops[0][0][1].any()

    state = stops[0][2][1]
    steps = [run([[each[t : t + 1] for each in sequences[0]]], [[(0, state), (1, state)]]) for t in range(30, 71)]
    assert relative_error(np.concatenate(steps), whole[30:71]) <= (0 if exact else 1e-6)


@pytest.mark.parametrize("counts", [(0, 4), (1, 5), (0, 6), (0, 3, 3, 5), (0, 5, 9)], ids=str)
def test_stops_must_cover_the_tokens(counts):
    with pytest.raises(ValueError, match="do not cover"):
        Segments([5]).place([[(count, np.zeros(1)) for count in counts]])
