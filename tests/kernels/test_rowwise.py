import numpy as np
import pytest

from qvl_kernels import Compute, Program, Rotation, add, add_weighted, cut_patches, gather, normalize, rotate


@pytest.mark.parametrize("width", [5, 1280, 3420])
@pytest.mark.parametrize("centered", [False, True])
def test_norms(width, centered):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((19, width), np.float32) * 300 + 100
    weight, bias = rng.standard_normal((2, width), np.float32)
    program = Program(Compute(2))
    got = normalize(program, x, weight, bias if centered else None, 1e-6)
    program.run()
    deviation = x.astype(float) - centered * x.astype(float).mean(1, keepdims=True)
    want = deviation / np.sqrt((deviation**2).mean(1, keepdims=True) + 1e-6) * weight + centered * bias
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


def test_norms_of_heads_and_adding():
    x, weight = np.random.default_rng(0).standard_normal((19, 5 * 36), np.float32), np.arange(36, dtype=np.float32)
    program = Program(Compute(2))
    got = normalize(program, x, weight, None, 1e-6)
    add(program, x[:, 1:36], to=got[:, :35])
    program.run()
    heads = x.reshape(19, 5, 36).astype(float)
    want = (heads / np.sqrt((heads**2).mean(2, keepdims=True) + 1e-6) * weight).reshape(19, -1)
    want[:, :35] += x[:, 1:36]
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("side", [4, 14])
def test_patches(side):
    pixels = np.random.default_rng(0).integers(0, 256, (3 * side + 1, 5 * side + 3, 3), np.uint8)
    order, mean, std = np.array([14, 0, 7, 4, 10, 5, 6, 1, 2, 13]), np.array([100, 120, 140]), np.array([50, 60, 70])
    program = Program(Compute(2))
    got = cut_patches(program, pixels, side, order, mean, std)
    program.run()
    for row, (top, left) in zip(got, np.transpose(np.divmod(order, 5)) * side, strict=True):
        want = (pixels[top : top + side, left : left + side] - mean) / std
        np.testing.assert_allclose(row, want.transpose(2, 0, 1).ravel(), rtol=1e-6)
    with pytest.raises(ValueError, match="outside"):
        cut_patches(program, pixels, side, np.array([15]), mean, std)


@pytest.mark.parametrize("place", [-1, 3])
def test_a_weighted_sum_reads_no_row_outside_its_table(place):
    table, shares, totals = (np.ones(shape, np.float32) for shape in [(3, 8), (1, 2), (1, 8)])
    with pytest.raises(ValueError, match="outside"):
        add_weighted(Program(Compute()), table, shares, totals, np.array([0, place]))


def test_a_norm_that_overflows_is_not_silent():
    program = Program(Compute())
    got = normalize(program, np.full((1, 64), 1e30, np.float32), np.ones(64, np.float32), None, 1e-6)
    program.run()
    assert np.isnan(got).all()


@pytest.mark.parametrize(
    ("size", "pairs", "neighbours"), [(128, 64, False), (80, 40, False), (64, 32, True), (72, 18, True)]
)
def test_rotation_is_a_complex_product(size, pairs, neighbours):
    rng = np.random.default_rng(0)
    x, angles = rng.standard_normal((11, 3, size), np.float32), rng.uniform(0, 7, (11, pairs))
    real, imaginary = (
        (np.s_[0 : 2 * pairs : 2], np.s_[1 : 2 * pairs : 2])
        if neighbours
        else (np.s_[:pairs], np.s_[pairs : 2 * pairs])
    )
    want, turned = x.copy(), (x[..., real] + 1j * x[..., imaginary]) * np.exp(1j * angles)[:, None]
    want[..., real], want[..., imaginary] = turned.real, turned.imag
    program, table = Program(Compute(2)), np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
    rotate(program, x.reshape(11, -1), Rotation(table, size, neighbours))
    program.run()
    np.testing.assert_allclose(x, want, atol=1e-6)


def test_gather_joins_rows():
    x, numbers = np.arange(30 * 21, dtype=np.float32).reshape(30, 21), np.random.default_rng(0).integers(0, 30, (17, 4))
    program = Program(Compute(2))
    got = gather(program, x, numbers)
    program.run()
    np.testing.assert_array_equal(got, x[numbers].reshape(17, 84))
