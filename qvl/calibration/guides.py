"""Turns the Gram matrix of a layer's inputs into the order, the importances and the feedback of its rounding.

If E is the error of the weights and H the inputs' covariance, the error of the outputs is trace(E H E.T). With
H = R.T R and R lower triangular, that is a sum over columns, in which each term involves only the columns before it.
"""

from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np

from qvl.convert.encoding import Guide
from qvl_kernels import Compute, Matrix, Program, matmul
from qvl_kernels.linear.gram import add_gram
from qvl_kernels.quantize_feedback import PANEL, feedback_panel, feedback_size

# The covariance is damped, or the feedback would rely on what only the calibration's own tokens have in common. Each
# variance grows by a share of itself and of the median, and by more where there are few tokens for the width. These are
# far above GPTQ's usual 0.01, since they were chosen on text of another kind than the calibration's.
_DAMPING = 0.02
_DAMPING_OF_MEDIAN = 0.3
_DAMPING_FOR_WIDTH = 3.0
_FACTOR_BLOCK = 2 * PANEL


def _order(variances: np.ndarray) -> np.ndarray:
    """Return the columns with the largest inputs first, as far as that keeps each run of 32 and of 16 together.

    The first columns' errors have the most others to make up for them.
    """
    order = np.arange(len(variances))
    for shape in ((-1, 16, 1), (-1, 2, 16), (1, -1, 32)):
        runs = order.reshape(shape)
        ranks = np.argsort(-variances[runs].sum(axis=2), axis=1, kind="stable")
        order = np.take_along_axis(runs, ranks[..., None], axis=1).ravel()
    return order


def _reordered(products: np.ndarray, order: np.ndarray, factors: np.ndarray, threads: int) -> np.ndarray:
    """Return the lower triangle of `products[order][:, order]`, with each row and column times its factor.

    `products` is a lower triangle too, and its upper one is overwritten.
    """
    result = np.zeros(products.shape, np.float32)

    def mirror(start: int) -> None:
        band = slice(start, start + PANEL)
        products[band, band] = np.tril(products[band, band]) + np.tril(products[band, band], -1).T
        products[band, band.stop :] = products[band.stop :, band].T

    def reorder(start: int) -> None:
        band, end = slice(start, start + PANEL), start + PANEL
        result[band, :end] = products[order[band]].take(order[:end], axis=1) * factors[band, None] * factors[:end]

    with ThreadPoolExecutor(threads) as workers:
        for step in (mirror, reorder):
            [*workers.map(step, range(0, len(order), PANEL))]
    return result


def _factor(matrix: np.ndarray, threads: int) -> None:
    """Overwrite the lower triangle of H with R, where H = R.T R. This is a blocked Cholesky, from the last row up."""
    for start in reversed(range(0, len(matrix), _FACTOR_BLOCK)):
        band = slice(start, start + _FACTOR_BLOCK)
        reverse = np.linalg.cholesky(matrix[band, band].T[::-1, ::-1].astype(float))
        matrix[band, band] = diagonal = reverse.T[::-1, ::-1]
        if start:
            program = Program(Compute(threads, exact=True))
            inverse = np.ascontiguousarray(np.linalg.inv(diagonal).T, np.float32)
            matmul(program, inverse, Matrix.from_floats(matrix[band, :start].T), write_to=matrix[band, :start])
            add_gram(program, matrix[band, :start], matrix[:start, :start], -1.0)
            program.run()


def guide_for(products: np.ndarray, count: float, factors: np.ndarray | None, threads: int) -> Guide:
    """Return the guide for a matrix whose `count` inputs have this Gram matrix, which is overwritten.

    `factors` are what the matrix's columns will be multiplied by, and so its inputs divided by.
    """
    width = len(products)
    factors = np.ones(width) if factors is None else factors
    variances = products.diagonal() / np.square(factors, dtype=float)
    if not variances.any():  # an expert that no token has reached
        return Guide(np.ones(width, np.float32))
    typical = np.median(variances[variances > 0])
    damped = variances * (1 + _DAMPING) + typical * (_DAMPING_OF_MEDIAN + _DAMPING_FOR_WIDTH * width / count)
    order = _order(damped)
    deviations = np.sqrt(damped[order])

    # The correlations are factored, since they suit f32 whatever the sizes of the inputs.
    root = _reordered(products, order, (1 / (deviations * factors[order])).astype(np.float32), threads)
    np.fill_diagonal(root, 1)
    _factor(root, threads)

    pivots = root.diagonal() * deviations
    importances = np.empty(width, np.float32)
    importances[order] = np.square(pivots / pivots.max())
    feedback = np.zeros(feedback_size(width), ml_dtypes.bfloat16)
    for start in range(0, width, PANEL):
        end = start + PANEL
        shares = (
            root[start:end, :end] * deviations[:end].astype(np.float32) / pivots[start:end, None].astype(np.float32)
        )
        earlier, own = feedback_panel(feedback, start)
        earlier[: len(shares)] = shares[:, :start]
        own[: len(shares), : len(shares)] = np.tril(shares[:, start:], -1)
    return Guide(importances, order, feedback.view(np.uint16))
