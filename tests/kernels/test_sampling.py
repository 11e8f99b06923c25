import numpy as np
import pytest

from qvl_kernels import Compute
from qvl_kernels.sampling import Draw, Samplers

NONE = []


def sample(logits, *settings):
    return Samplers(Compute(), len(logits)).sample([Draw(logits, *settings)])[0]


def counts_of(logits, settings, draws, threads=2):
    evenly = [Draw(logits, NONE, *settings, (each + 0.5) / draws) for each in range(draws)]
    return np.bincount(Samplers(Compute(threads), len(logits)).sample(evenly), minlength=len(logits))


def plain_probabilities(logits, top_k, top_p, min_p, temperature):
    order = np.argsort(-logits, kind="stable")[: top_k or None]
    shares = np.exp(logits[order].astype(float))
    shares /= shares.sum()
    kept = order[(np.cumsum(shares) - shares < top_p) & (shares >= min_p * shares[0])]
    weights = np.zeros(len(logits))
    weights[kept] = np.exp(logits[kept] / temperature)
    return weights / weights.sum()


@pytest.mark.parametrize(
    "settings", [(0, 1, 0, 1), (5, 1, 0, 2), (0, 0.7, 0, 0.5), (0, 1, 0.2, 3), (40, 0.95, 0.05, 0.8), (999, 0.9, 0, 1)]
)
def test_each_token_gets_its_share_of_the_random_numbers(settings):
    logits, draws = np.random.default_rng(0).standard_normal(200).astype(np.float32) * 2, 4000
    counts = counts_of(logits, settings, draws)
    want = plain_probabilities(logits, *settings)
    assert np.abs(counts / draws - want).max() <= 1.01 / draws
    assert not counts[want == 0].any()


@pytest.mark.parametrize("settings", [(0, 1, 0, 0), (1, 1, 0, 5), (0, 0, 0, 5), (0, 1, 1, 5), (0, 1, 0, 1e-30)])
def test_every_way_to_ask_for_the_likeliest(settings):
    logits = np.random.default_rng(1).standard_normal(5000).astype(np.float32)
    assert {sample(logits, NONE, *settings, uniform) for uniform in (0, 0.5, 1 - 2**-53)} == {logits.argmax()}


def test_adjustments():
    def greedy(logits, *adjustments):
        return sample(np.float32(logits), adjustments, 0, 1, 0, 0, 0)

    assert greedy([1, 3, 3]) == 1
    assert greedy([2, 3], (1, 2, 0)) == greedy([-3, -2], (1, 2, 0)) == greedy([2, 3], (1, 1, -1.5)) == 0
    assert greedy([2, 3], (0, 1, -np.inf), (1, 1, -np.inf)) == -1
    assert greedy([2, 3], (0, 1e-300, 1e300), (0, 1e-300, 0)) == greedy([-2, 3], (1, 1, -np.inf), (1, 1e-300, 9)) == 0


@pytest.mark.parametrize("settings", [(7, 1, 0, 1), (0, 0.31, 0, 1), (130, 0.5, 0, 2), (299, 0.99, 0, 1)])
def test_ties_and_bans(settings):
    logits = np.random.default_rng(2).choice(np.float32([-np.inf, -1, -0.0, 0, 1]), 300)
    counts, want = counts_of(logits, settings, 3000), plain_probabilities(logits, *settings)
    assert np.abs(counts / 3000 - want).max() <= 1.01 / 3000 and not counts[want == 0].any()


@pytest.mark.parametrize("settings", [(0, 1, 0, 1), (0, 0.9, 0, 1.5), (40, 1, 0, 1), (100_000, 1, 0.001, 1)])
def test_a_large_vocabulary_keeps_its_tail(settings):
    logits = np.random.default_rng(3).standard_normal(248_320).astype(np.float32) * 3
    counts, want = counts_of(logits, settings, 100, threads=64), plain_probabilities(logits, *settings)
    assert np.abs(np.cumsum(counts / 100 - want)).max() <= 0.51 / 100 and not counts[want == 0].any()
