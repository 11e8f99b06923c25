"""Error feedback and what it needs, against plain NumPy in float64."""

import numpy as np
import pytest

from qvl.calibration.guides import guide_for
from qvl.convert.encoding import Guide, encoded, guided
from qvl.convert.mixes import TYPES, is_quantized
from qvl.convert.packing import packed
from qvl_kernels import FORMATS, Compute, Program
from qvl_kernels.divergence import divergences
from qvl_kernels.linear.gram import add_gram
from tests.support.numbers import dequantize, log_softmax, relative_error


def correlated(tokens, width, seed=0):
    """Inputs that share a few directions, with channels of very unequal size."""
    fixed, rng = np.random.default_rng(0), np.random.default_rng(seed + 1)
    x = rng.standard_normal((tokens, 24)) @ fixed.standard_normal((24, width)) + rng.standard_normal((tokens, width))
    return (x * np.exp(0.5 * fixed.standard_normal(width))).astype(np.float32)


def damped(x):
    """The covariance that docs/quantizing.md describes."""
    covariance = x.T.astype(float) @ x
    variances = covariance.diagonal()
    return covariance + np.diag(0.02 * variances + np.median(variances) * (0.3 + 3 * x.shape[1] / len(x)))


@pytest.mark.parametrize("shape", [(1, 32), (37, 96), (300, 1056)])
def test_gram(shape):
    x, total = correlated(*shape), np.ones((shape[1], shape[1]), np.float32)
    add_gram(program := Program(Compute(2, exact=True)), x, total, -2.0)
    program.run()
    assert relative_error(np.tril(total), np.tril(1 - 2 * x.T.astype(float) @ x)) < 1e-6


@pytest.mark.parametrize("name", [name for name, kind in TYPES.items() if is_quantized(kind)])
def test_each_column_is_rounded_as_gptq_rounds_it(name):
    """GPTQ, as its paper has it, takes the errors from the inverse of the covariance, one column at a time."""
    format = FORMATS[name]
    width = 512 if format.block_values == 256 else 416
    x, weights = correlated(2000, width), np.random.default_rng(2).standard_normal((37, width), np.float32)
    guide = guide_for(x.T @ x, len(x), None, 2)
    quantized = guided(weights, name, 2, guide)
    got = dequantize(name, packed(quantized, name))

    scales, minimums = quantized.scales, quantized.minimums
    if format.block_values == 256:
        d, dmin = np.repeat(quantized.factors, 256 // format.sub_block_values, axis=1).transpose(2, 0, 1)
        scales, minimums = d * scales, -dmin * minimums
    levels = np.array(format.levels or range(max(-format.zero, -127), format.largest_code - format.zero + 1))
    inverse = np.linalg.cholesky(np.linalg.inv(damped(x)[guide.order][:, guide.order])).T
    targets = weights[:, guide.order].astype(float)
    agreements = []
    for at, column in enumerate(guide.order):
        sub_block = column // format.sub_block_values
        values = scales[:, sub_block, None] * levels + minimums[:, sub_block, None]
        nearest = np.take_along_axis(values, np.abs(values - targets[:, at, None]).argmin(1)[:, None], 1)[:, 0]
        agreements.append(np.isclose(nearest, got[:, column], rtol=1e-4, atol=1e-6))
        targets[:, at:] -= np.outer((targets[:, at] - got[:, column]) / inverse[at, at], inverse[at, at:])
    assert np.mean(agreements) > 0.995  # the feedback is kept in bf16, which decides a few near ties the other way

    unseen = correlated(500, width, seed=1).T
    plain = dequantize(name, encoded(weights, name, 2))
    assert np.linalg.norm((got - weights) @ unseen) < 0.4 * np.linalg.norm((plain - weights) @ unseen)


def test_important_columns_err_less():
    weights = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    importances = np.where(np.arange(256) % 32 == 5, 300, 1).astype(np.float32)
    errors = np.square(dequantize("Q4_K", encoded(weights, "Q4_K", 1, Guide(importances))) - weights).mean(axis=0)
    assert errors[importances > 1].mean() < 0.1 * errors[importances == 1].mean()


def test_divergences_are_kl_for_close_distributions():
    rng = np.random.default_rng(0)
    base = 3 * rng.standard_normal((5, 1003), np.float32) + 40
    other = base + np.float32([[0], [1e-3], [0.01], [0.05], [0.05]]) * rng.standard_normal(base.shape, np.float32) + 7
    got = divergences(program := Program(Compute(2)), base, other)
    program.run()
    p, q = log_softmax(base), log_softmax(other)
    np.testing.assert_allclose(got, (np.exp(p) * (p - q)).sum(axis=1), rtol=0.02, atol=1e-10)
