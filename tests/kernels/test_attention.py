import numpy as np
import pytest

from qvl_kernels import BLOCK, FAST_CACHE_TYPE, AttentionBatch, Compute, Heads, Program, Windows, aligned_bytes, attend
from tests.support.numbers import relative_error


def plain_attention(q, k, v, heads, causal):
    q, k, v = (each.astype(float).reshape(len(each), -1, heads.size).transpose(1, 0, 2) for each in (q, k, v))
    k, v = (np.repeat(each, heads.count // heads.kv_count, axis=0) for each in (k, v))
    scores = q @ k.transpose(0, 2, 1) / np.sqrt(heads.size)
    if causal:
        scores = np.where(np.tri(*scores.shape[1:], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(q.shape[1], -1)


def random_qkv(tokens, heads, seed=0):
    rng = np.random.default_rng(seed)
    return [
        rng.standard_normal((tokens, count * heads.size), np.float32) for count in (heads.count, *[heads.kv_count] * 2)
    ]


def feed(sequences_qkv, schedule, heads, compute, stepwise=False):
    """Give each sequence its tokens in the portions that `schedule` lists, one row of it for each batch."""
    blocks = [[aligned_bytes(heads.block_bytes) for _ in range(-(-len(q) // BLOCK))] for q, _, _ in sequences_qkv]
    for block in sum(blocks, []):  # noqa: RUF017
        block[:] = 0xFF  # NaN in every type: slots not yet written must not count
    tables = [np.array([block.ctypes.data for block in each]) for each in blocks]
    pasts, results = [0] * len(blocks), [[] for _ in blocks]
    for lengths in schedule:
        portions = [
            [each[past : past + length] for each in qkv]
            for qkv, past, length in zip(sequences_qkv, pasts, lengths, strict=True)
        ]
        program, sequences = Program(compute), AttentionBatch(lengths, heads, causal=True, stepwise=stepwise)
        sequences.place(pasts, tables)
        output = attend(program, *map(np.concatenate, zip(*portions, strict=True)), heads, sequences)
        program.run()
        for result, rows in zip(results, np.split(output, np.cumsum(lengths)[:-1]), strict=True):
            result.append(rows)
        pasts = list(np.add(pasts, lengths))
    return [np.concatenate(result) for result in results]


@pytest.mark.parametrize(
    ("heads", "tolerance"),
    [
        (Heads(7, 1, 128), 2e-6),
        (Heads(4, 4, 72), 2e-6),
        (Heads(8, 1, 128, "f16", "f16"), 1e-3),
        (Heads(9, 3, 64, "f16", "f16"), 1e-3),
        (Heads(9, 3, 64, FAST_CACHE_TYPE, FAST_CACHE_TYPE), 1e-3),
        (Heads(8, 2, 256, FAST_CACHE_TYPE, FAST_CACHE_TYPE), 1e-3),
        (Heads(2, 1, 72, FAST_CACHE_TYPE, "f16"), 1e-3),
        (Heads(4, 2, 128, "q8_0", "q8_0"), 1.2e-2),
        (Heads(2, 1, 80, "q8_0", "f16"), 1.2e-2),
    ],
    ids=str,
)
def test_ragged_causal_batches(heads, tolerance):
    sequences = [random_qkv(tokens, heads, seed) for seed, tokens in enumerate((600, 75))]
    schedule = [(1, 0), (1, 0), (297, 3), (1, 70), (296, 1), (1, 1), (1, 0), (2, 0)]
    for got, qkv in zip(feed(sequences, schedule, heads, Compute(threads=3)), sequences, strict=True):
        want = plain_attention(*qkv, heads, causal=True)
        assert relative_error(got, want) < tolerance
        assert relative_error(got[-3:], want[-3:]) < 2 * tolerance  # decoding, with the keys split among threads


def test_exact_attention_does_not_depend_on_the_batch():
    heads, compute = Heads(7, 1, 128), Compute(threads=2, exact=True)
    qkv = random_qkv(300, heads)
    whole = feed([qkv], [(300,)], heads, compute)
    np.testing.assert_array_equal(feed([qkv], [(1,)] * 300, heads, compute), whole)
    np.testing.assert_array_equal(feed([qkv], [(131,), (169,)], heads, compute), whole)


@pytest.mark.parametrize("threads", [1, 2, 64])
def test_a_decode_step_rounds_each_token_as_it_would_alone(threads):
    heads, compute = Heads(9, 3, 64, FAST_CACHE_TYPE, FAST_CACHE_TYPE), Compute(threads)
    both = [random_qkv(140, heads, seed) for seed in range(2)]
    [alone] = feed(both[:1], [(1,)] * 140, heads, compute, stepwise=True)
    np.testing.assert_array_equal(feed(both, [(23, 5), (5, 23)] * 5, heads, compute, stepwise=True)[0], alone)


@pytest.mark.parametrize("kind", ["biased keys", "biased both", "a sink", "all alike"])
def test_the_default_cache_is_about_as_precise_as_f16(kind):
    """The first layers of Qwen2.5 have keys with a few dimensions in the hundreds."""
    q, k, v = qkv = random_qkv(600, Heads(2, 1, 128))
    k[:, 5::50] += 300 * kind.startswith("biased")
    q[:, 5::128] += 30 * (kind == "biased both")
    if kind == "a sink":  # most of the weight goes to the first token, whose value is small
        q[:, ::128], k[0, 0], v[0] = 10, 12, v[0] / 100
    if kind == "all alike":  # every code and weight is at its largest
        q[:], k[:], v[:] = 3, 3, -2
    want = plain_attention(*qkv, Heads(2, 1, 128), causal=True)
    default, f16 = (
        relative_error(feed([qkv], [(600,)], Heads(2, 1, 128, each, each), Compute(2))[0], want)
        for each in (FAST_CACHE_TYPE, "f16")
    )
    print(f"relative error: {default:.1e}, and in f16 {f16:.1e}")
    assert default < max(2 * f16, 5e-4)


def in_windows(q, k, v, lengths, size, compute):
    """The kernels' attention within windows, and NumPy's."""
    heads = Windows.heads(q.shape[1] // size, size, compute)
    pieces = zip(*(np.split(each, np.cumsum(lengths)[:-1]) for each in (q, k, v)), strict=True)
    want = np.concatenate([plain_attention(*window, heads, causal=False) for window in pieces])
    program, memory = Program(compute), aligned_bytes(Windows.bytes_needed(lengths, heads))
    memory[:] = 0xFF
    got = attend(program, q, k, v, heads, Windows(lengths, heads, memory))
    program.run()
    return got, want


@pytest.mark.parametrize("exact", [True, False], ids=["exact", "fast"])
@pytest.mark.parametrize("size", [72, 80])
def test_windows_see_only_themselves(size, exact):
    lengths = [64, 16, 1, 333, 4]
    q, k, v = random_qkv(sum(lengths), Heads(2, 2, size))
    v *= 1e6  # past f16
    assert relative_error(*in_windows(q, k, v, lengths, size, Compute(2, exact))) < (2e-6 if exact else 5e-3)


COARSE = Compute(2, coarse=True)
TWO_COARSE_PRODUCTS = 2**0.5 * 2e-2  # each has the bound in `test_matmul.py`, and their errors are independent


@pytest.mark.parametrize("size", [64, 72, 80])
def test_int8_windows(size):
    lengths = [64, 16, 1, 333, 4]
    q, k, v = random_qkv(sum(lengths), Heads(2, 2, size))
    error = relative_error(*in_windows(q, k, v * np.float32(1e6), lengths, size, COARSE))
    print(f"relative error: {error:.2%}")
    assert error < TWO_COARSE_PRODUCTS


def test_int8_attention_is_not_blunted_by_what_keys_or_values_have_in_common():
    q, k, v = random_qkv(300, Heads(2, 2, 64))
    k[:, ::7] += 40
    got, want = in_windows(q, k, v + 100, [300], 64, COARSE)
    assert relative_error(got - 100, want - 100) < TWO_COARSE_PRODUCTS


@pytest.mark.parametrize("factor", [30, 1 / 30])
def test_int8_attention_is_not_blunted_by_a_dimension_that_is_large_on_one_side(factor):
    q, k, v = random_qkv(300, Heads(2, 2, 64))
    k[:, 3::50] *= factor
    q[:, 3::50] /= factor
    assert relative_error(*in_windows(q, k, v, [300], 64, COARSE)) < TWO_COARSE_PRODUCTS


def test_int8_attention_keeps_many_small_weights_beside_a_large_one():
    """One key has 1,000 times the weight of each of the 3,000 others, which int8 would round to nothing."""
    q, k, v = (np.zeros((3001, 64), np.float32) for _ in range(3))
    q[:, 0], k[0, 0], v[1:] = 8, np.log(1000), 1
    got, want = in_windows(q, k, v, [3001], 64, COARSE)
    assert want[0, 0] == pytest.approx(0.75) and relative_error(got, want) < TWO_COARSE_PRODUCTS


@pytest.mark.parametrize("slope", [0.02, 0.2, -0.2])
def test_int8_scores_that_keep_rising_or_falling(slope):
    q, k, v = random_qkv(900, Heads(1, 1, 64))
    q[:], k[:] = 0, 0
    q[:, 0], k[:, 0] = 8, slope * np.arange(900)
    assert relative_error(*in_windows(q, k, v, [900], 64, COARSE)) < TWO_COARSE_PRODUCTS


@pytest.mark.parametrize("poisoned", range(3), ids=["query", "key", "value"])
def test_int8_attention_does_not_hide_a_nan(poisoned):
    qkv = random_qkv(200, Heads(1, 1, 64))
    qkv[poisoned][70, 3] = np.nan
    got, want = in_windows(*qkv, [150, 50], 64, COARSE)
    np.testing.assert_array_equal(np.isnan(got).any(axis=1), np.isnan(want).any(axis=1))


def test_huge_scores_pick_one_key():
    heads = Heads(7, 1, 128)
    q, k, v = random_qkv(300, heads)
    [got] = feed([(q * 1e4, k, v)], [(300,)], heads, Compute())
    assert relative_error(got, plain_attention(q * 1e4, k, v, heads, causal=True)) < 1e-3


def test_f16_storage_rounds_as_numpy_does():
    """A sequence of one token returns its own stored value."""
    heads, rng = Heads(8, 1, 128, "f16", "f16"), np.random.default_rng(0)
    values = (rng.standard_normal((40, 128)) * 10.0 ** rng.uniform(-9, 4, (40, 128))).astype(np.float32)
    values[0, :6] = 65519, 65520, -1e9, 2.0**-25, 1 + 2.0**-11, 1 + 3 * 2.0**-11
    zeros = np.zeros((1, 8 * 128), np.float32)
    got = feed([(zeros, zeros[:, :128], row[None]) for row in values], [(1,) * 40], heads, Compute())
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(np.concatenate(got)[:, :128], values.astype(np.float16))


@pytest.mark.parametrize("slope", [0.02, 0.2, -0.2])
def test_scores_that_keep_rising_or_falling(slope):
    """The peak that weights are measured from lags behind the scores, and must catch up before they overflow."""
    heads = Heads(7, 1, 128)
    q, k, v = random_qkv(900, heads)
    q[:, ::128], k[:, 0] = 8, slope * np.arange(900)
    [got] = feed([(q, k, v)], [(500,), (399,), (1,)], heads, Compute(threads=2))
    assert relative_error(got, plain_attention(q, k, v, heads, causal=True)) < 1e-4


def test_a_key_past_f16_is_not_taken_for_a_masked_one():
    heads = Heads(8, 1, 128, "f16", "f16")
    q, k, v = random_qkv(2, heads)
    q[:, ::128], k[1, 0] = -1e-6, 7e4
    assert np.isnan(feed([(q, k, v)], [[2]], heads, Compute())[0][1]).all()
