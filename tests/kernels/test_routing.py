import numpy as np
import pytest

from qvl_kernels import Compute, Matrix, PackedInputs, Program, add_weighted, matmul, route
from tests.support.numbers import dequantize, relative_error
from tools.random_weights import random_blocks

EXPERTS, USED, HEIGHT, WIDTH = 11, 3, 37, 512


def mixed(stack, x, scores, exact=False):
    program, totals = Program(Compute(2, exact)), np.ones((len(x), stack.height), np.float32)
    routes = route(program, scores, USED)
    add_weighted(program, matmul(program, PackedInputs(x, routes.groups), stack), routes.shares, totals, routes.places)
    program.run()
    return totals - 1


@pytest.mark.parametrize("tokens", [1, 2, 9, 50, 333])
@pytest.mark.parametrize(("type_name", "exact"), [("Q4_K", False), ("Q4_K", True), ("Q8_0", False), ("F16", False)])
def test_each_token_meets_its_own_experts(type_name, exact, tokens):
    rng = np.random.default_rng(tokens)
    blocks = random_blocks(type_name, EXPERTS * 2 * HEIGHT, WIDTH, rng).reshape(EXPERTS, 2 * HEIGHT, -1)
    x, scores = (rng.standard_normal((tokens, width), np.float32) for width in (WIDTH, EXPERTS))
    scores += np.linspace(-4, 4, EXPERTS, dtype=np.float32)  # some get every token, and some none
    chosen = np.argsort(-scores)[:, :USED]
    shares = np.exp(np.take_along_axis(scores, chosen, 1))
    products = np.einsum("ehw,tw->teh", dequantize(type_name, blocks)[:, HEIGHT:].astype(float), x)
    want = np.einsum("tc,tch->th", shares / shares.sum(1, keepdims=True), products[np.arange(tokens)[:, None], chosen])

    blocks[np.setdiff1d(np.arange(EXPERTS), chosen)] = 0xFF  # NaN, if they were read
    stack = Matrix(type_name, blocks[:, HEIGHT:])
    assert np.shares_memory(stack.blocks, blocks)
    got = mixed(stack, x, scores, exact)
    assert max(map(relative_error, got, want)) < (2e-6 if exact else 0.02)
    if exact:
        np.testing.assert_array_equal(mixed(stack, x[-1:], scores[-1:], exact), got[-1:])


@pytest.mark.parametrize("bits", [0x7FC00000, 0xFFFFFFFF, 0x7F800000])
@pytest.mark.parametrize("where", [np.s_[4], np.s_[:]], ids=["one", "all"])
def test_a_score_that_is_not_finite_spoils_its_own_token_only(bits, where):
    rng = np.random.default_rng(0)
    stack = Matrix("F32", rng.standard_normal((EXPERTS, HEIGHT, WIDTH), np.float32).view(np.uint8))
    x, scores = (rng.standard_normal((3, width), np.float32) for width in (WIDTH, EXPERTS))
    want = mixed(stack, x, scores)
    scores.view(np.uint32)[1, where] = bits
    got = mixed(stack, x, scores)
    assert np.isnan(got[1]).all()
    np.testing.assert_array_equal(got[::2], want[::2])
