import ctypes
import math
import mmap
import sys

import gguf
import ml_dtypes
import numpy as np
import pytest

from qvl_kernels import (
    FORMATS,
    Activation,
    Compute,
    Matrix,
    PackedInputs,
    Program,
    gated_matmul,
    look_up,
    matmul,
    matmuls,
)
from tests.support.numbers import dequantize, relative_error
from tools.random_weights import FACTORS, random_blocks

QUANTIZED = [name for name, each in FORMATS.items() if each.block_values > 1]
# The other types add no primitive and no range of codes to these, and take long to compile.
TYPICAL = ("F32", "F16", "BF16", "Q8_0", "Q5_0", "IQ4_NL", "Q4_K", "Q5_K", "Q6_K", "IQ2_XXS")


def in_tiers(names):
    return [pytest.param(name, marks=() if name in TYPICAL else pytest.mark.peers) for name in names]


def product(x, matrix, exact=False, threads=2, coarse=False, **options):
    program = Program(Compute(threads, exact, coarse))
    result = matmul(program, x, matrix, **options)
    program.run()
    return result.copy()


def widths(type_name):
    """Short, ragged, and longer than one panel's chunk."""
    return {1: (37, 3420, 5121), 32: (96, 576, 4384), 64: (192, 576, 4416), 256: (256, 1280, 11008)}[
        FORMATS[type_name].block_values
    ]


@pytest.mark.parametrize("type_name", in_tiers(FORMATS))
def test_dequantization_equals_the_gguf_package(type_name):
    rng = np.random.default_rng(0)
    for width in widths(type_name):
        blocks = random_blocks(type_name, 9, width, rng)
        program, numbers = Program(Compute(2)), np.array([8, 0, 3, 3])
        rows = look_up(program, Matrix(type_name, blocks), numbers)
        program.run()
        np.testing.assert_array_equal(rows, dequantize(type_name, blocks)[numbers])


def test_every_f16_is_read_exactly():
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(256, 256)
    program = Program(Compute())
    rows = look_up(program, Matrix("F16", halves.view(np.uint8)), np.arange(256))
    program.run()
    np.testing.assert_array_equal(rows, halves.astype(np.float32))


@pytest.mark.parametrize("exact", [True, False], ids=["exact", "fast"])
@pytest.mark.parametrize("type_name", in_tiers(FORMATS))
def test_product_matches_numpy(type_name, exact):
    # Rounding a normal variable to int8 errs by 0.6%, and to bf16 by 0.17%. Both sides may round.
    tolerance = 3e-6 if exact else 1.2e-2 if type_name in QUANTIZED else 3e-3
    rng = np.random.default_rng(1)
    for width in widths(type_name):
        blocks, bias = random_blocks(type_name, 107, width, rng), rng.standard_normal(107, np.float32)
        weights = dequantize(type_name, blocks).astype(np.float64)
        for tokens in (*range(1, 10), 17, 24, 25, 67):
            x = rng.standard_normal((tokens, width), np.float32)
            got = product(x, Matrix(type_name, blocks, bias), exact)
            assert relative_error(got, x @ weights.T + bias) < tolerance, (width, tokens)


@pytest.mark.parametrize("type_name", ["TQ2_0", "Q3_K"])
def test_few_levels_are_rounded_without_bias(type_name):
    """Inputs of one sign add up whatever all weights err by in common."""
    rng = np.random.default_rng(1)
    blocks, x = random_blocks(type_name, 128, 2048, rng), np.abs(rng.standard_normal((30, 2048), np.float32))
    if type_name == "TQ2_0":  # random bytes would also hold a fourth code
        blocks = gguf.quantize(np.float32(rng.integers(-1, 2, (128, 2048))), gguf.GGMLQuantizationType.TQ2_0)
    assert relative_error(product(x, Matrix(type_name, blocks)), x @ dequantize(type_name, blocks).T) < 1.2e-2


def test_every_type_that_the_gguf_package_dequantizes_is_read():
    dequantized = {kind.name: kind.value for kind in gguf.quants._type_traits} | {"F32": 0, "F16": 1}
    assert {name: each.type_id for name, each in FORMATS.items()} == dequantized


def test_every_scale_of_nvfp4():
    blocks = np.random.default_rng(0).integers(0, 256, (64, 36), np.uint8)
    blocks[:, :4] = np.arange(256).reshape(64, 4)
    program = Program(Compute())
    rows = look_up(program, Matrix("NVFP4", blocks), np.arange(64))
    program.run()
    np.testing.assert_array_equal(rows, dequantize("NVFP4", blocks))


def test_more_tokens_than_one_piece_holds():
    rng = np.random.default_rng(2)
    weights, x = rng.standard_normal((70, 2100), np.float32), rng.standard_normal((3301, 2100), np.float32)
    assert relative_error(product(x, Matrix.from_floats(weights), exact=True), x.astype(float) @ weights.T) < 3e-6


@pytest.mark.parametrize("tokens", [1, 8, 40])
@pytest.mark.parametrize("type_name", in_tiers(QUANTIZED))
def test_extreme_codes_do_not_saturate(type_name, tokens):
    """Every byte of the block at once at an extreme, against inputs that all round to ±127."""
    rng = np.random.default_rng(3)
    size = FORMATS[type_name].block_bytes
    blocks = random_blocks(type_name, 4, 512, rng).reshape(4, -1, size)
    places = {"Q4_1": [0, 2], "Q5_1": [0, 2], "TQ1_0": [52], "TQ2_0": [64], "NVFP4": [0, 2], **FACTORS, "IQ1_M": [54]}
    factors = [offset + byte for offset in places.get(type_name, [0]) for byte in (0, 1)]
    codes = np.setdiff1d(np.arange(size), factors)
    for row, byte in enumerate((0xFF, 0x80, 0x7F, 0x81)):
        blocks[row][:, codes] = byte
    blocks = blocks.reshape(4, -1)
    x = np.ones((tokens, 512), np.float32) * np.resize(np.float32([1, -1]), tokens)[:, None]
    weights = dequantize(type_name, blocks)
    error = np.abs(product(x, Matrix(type_name, blocks)) - x @ weights.T)
    assert (error <= 512 * np.abs(weights).max(axis=1) / 100).all()


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("type_name", in_tiers(FORMATS))
def test_huge_tiny_zero_and_nan_inputs(type_name, tokens):
    rng = np.random.default_rng(4)
    blocks = random_blocks(type_name, 32, 512, rng)
    matrix, x = Matrix(type_name, blocks), rng.standard_normal((tokens, 512), np.float32)
    for scale in (1e-20, 1e20):  # far outside f16
        want = x.astype(float) * scale @ dequantize(type_name, blocks).T
        assert relative_error(product(x * np.float32(scale), matrix), want) < 1.2e-2
    assert not product(0 * x, matrix).any()
    for poison in (np.nan, np.inf):
        x[0, 300] = poison
        result = product(x, matrix)
        assert not np.isfinite(result[0]).any()
        assert np.isfinite(result[1:]).all()


def test_int8_with_a_few_channels_in_the_thousands():
    """As in Qwen's tower. The yardstick is int8 inputs with one scale for 32, in float64."""
    rng = np.random.default_rng(8)
    blocks, x = random_blocks("Q8_0", 256, 1280, rng), rng.standard_normal((200, 1280), np.float32)
    x[:, rng.choice(1280, 6)] *= rng.uniform(1000, 8000, 6).astype(np.float32)
    weights, groups = dequantize("Q8_0", blocks).astype(float), x.astype(float).reshape(200, -1, 32)
    scales = np.abs(groups).max(-1, keepdims=True) / 127
    yardstick = relative_error((np.rint(groups / scales) * scales).reshape(x.shape) @ weights.T, x @ weights.T)
    error = relative_error(product(x, Matrix("Q8_0", blocks)), x @ weights.T)
    print(f"relative error: {error:.3%}, yardstick {yardstick:.3%}")
    assert error < 1.25 * yardstick


COARSE = 2e-2  # the bound for the products of a quantized tower and of fastest mode, and for no others


@pytest.mark.parametrize("outliers", [0, 6])
@pytest.mark.parametrize("type_name", ["F16", "Q8_0"])
def test_a_coarse_product(type_name, outliers):
    rng = np.random.default_rng(10)
    for width in widths(type_name):
        weights = rng.standard_normal((107, width), np.float32)
        blocks = gguf.quantize(weights, gguf.GGMLQuantizationType[type_name]).view(np.uint8)
        x = rng.standard_normal((67, width), np.float32)
        x[:, rng.choice(width, outliers)] *= rng.uniform(1000, 8000, outliers).astype(np.float32)
        got = product(x, Matrix(type_name, blocks), coarse=True)
        error = relative_error(got, x.astype(float) @ dequantize(type_name, blocks).T)
        print(f"relative error, width {width}: {error:.2%}")
        assert error < COARSE


def test_a_coarse_product_whose_large_channels_have_small_weights():
    """Such channels do not dominate the result, so they cannot hide what they do to the rounding of the others."""
    rng = np.random.default_rng(14)
    weights, x = rng.standard_normal((64, 768)), rng.standard_normal((200, 768), np.float32)
    x[:, [3, 300, 700]] *= 30
    weights[:, [3, 300, 700]] /= 30
    got = product(x, Matrix("F16", (halves := weights.astype(np.float16)).view(np.uint8)), coarse=True)
    assert relative_error(got, x.astype(float) @ halves.T.astype(float)) < COARSE


def test_one_token_with_massive_activations_does_not_spoil_the_others():
    rng = np.random.default_rng(15)
    weights, x = rng.standard_normal((64, 768)).astype(np.float16), rng.standard_normal((61, 768), np.float32)
    x[0, 5::128] = 8000  # with so few rows, every one is in the sample that smoothing takes
    got = product(x, Matrix("F16", weights.view(np.uint8)), coarse=True)
    assert relative_error(got[1:], x[1:].astype(float) @ weights.T.astype(float)) < COARSE


def test_smoothing_spares_the_weights_of_large_channels():
    """Unsmoothed, the rounding of those few weights alone would make an error of about 1%."""
    rng = np.random.default_rng(13)
    weights, x = rng.standard_normal((64, 1000)).astype(np.float16), rng.standard_normal((200, 1000), np.float32)
    x[:, [3, 300, 999]] *= 3000
    got = product(x, Matrix("F16", weights.view(np.uint8)), coarse=True)
    assert relative_error(got, x.astype(float) @ weights.T.astype(float)) < 3e-3


@pytest.mark.parametrize("type_name", ["F16", "Q8_0", "Q4_K", "Q5_K", "Q6_K"])
def test_inputs_along_the_weights_do_not_overflow(type_name):
    """Sums that wrap in 16 bits are largest where the inputs are the weights themselves, or their signs."""
    rng = np.random.default_rng(11)
    blocks = random_blocks(type_name, 48, 512, rng)
    if type_name in ("F16", "Q8_0"):  # equal magnitudes in runs of every length, which have the largest norms
        runs = np.arange(512) % 64 <= np.arange(48)[:, None] * 4 // 3
        signs = np.float32(rng.choice([-1, 1], runs.shape))
        blocks = gguf.quantize(runs * signs, gguf.GGMLQuantizationType[type_name]).view(np.uint8)
    else:  # every code at its lowest, or at its highest
        codes = {"Q4_K": slice(16, 144), "Q5_K": slice(16, 176), "Q6_K": slice(0, 192)}[type_name]
        blocks.reshape(48, 2, -1)[:16, :, codes] = np.resize([0, 255], 16)[:, None, None]
    weights = dequantize(type_name, blocks).astype(np.float32)
    x = np.concatenate([weights, np.sign(weights), -np.abs(weights)])
    error = product(x, Matrix(type_name, blocks), coarse=True) - x.astype(float) @ weights.T
    # Equal values all round the same way, by up to half a code: 2% of a weight's 25, and 1.3% of an input's 40. One
    # overflow in a row would err by 12%.
    assert (np.abs(error) <= 0.033 * np.outer(*(np.linalg.norm(each, axis=1) for each in (x, weights)))).all()


@pytest.mark.parametrize("type_name", ["F16", "Q8_0"])
def test_a_coarse_product_of_huge_tiny_zero_and_nan_inputs(type_name):
    rng = np.random.default_rng(12)
    blocks, x = random_blocks(type_name, 32, 512, rng), rng.standard_normal((40, 512), np.float32)
    blocks[5] = 0
    matrix = Matrix(type_name, blocks)
    for scale in (1e-20, 1e20):
        want = x.astype(float) * scale @ dequantize(type_name, blocks).T
        assert relative_error(product(x * np.float32(scale), matrix, coarse=True), want) < COARSE
    assert not product(0 * x, matrix, coarse=True).any() and not product(x, matrix, coarse=True)[:, 5].any()
    for poison in (np.nan, np.inf):
        x[0, 300] = poison
        result = product(x, matrix, coarse=True)
        assert not np.isfinite(result[0]).any() and np.isfinite(result[1:]).all()


@pytest.mark.parametrize("type_name", ["F16", "Q4_K"])
def test_exact_results_do_not_depend_on_the_batch(type_name):
    rng = np.random.default_rng(5)
    matrix, x = Matrix(type_name, random_blocks(type_name, 90, 2560, rng)), rng.standard_normal((45, 2560), np.float32)
    alone = np.concatenate([product(row[None], matrix, exact=True, threads=1) for row in x])
    np.testing.assert_array_equal(product(x, matrix, exact=True), alone)


ACTIVATIONS = {
    Activation.SILU: lambda x: x * (1 + np.tanh(x / 2)) / 2,
    Activation.QUICK_GELU: lambda x: x * (1 + np.tanh(1.702 * x / 2)) / 2,
    Activation.TANH_GELU: lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    Activation.GELU: lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
}


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda each: each.name)
def test_activations(activation):
    x = np.r_[np.linspace(-12, 12, 995), -1e6, -200, 0, 200, 1e6].astype(np.float32).reshape(10, 100)
    got = product(x, Matrix.from_floats(np.eye(100)), exact=True, activation=activation)
    np.testing.assert_allclose(got, ACTIVATIONS[activation](x.astype(float)), rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("tokens", [3, 31])
def test_joining_touches_only_the_given_rows(tokens):
    rng = np.random.default_rng(6)
    weights, x = rng.integers(-4, 5, (21, 300)), rng.integers(-4, 5, (tokens, 300)).astype(np.float32)
    for option, want in (("add_to", 3 + x @ weights.T), ("write_to", x @ weights.T)):
        frame = np.full((tokens + 8, 100), 3, np.float32)
        product(x, Matrix.from_floats(weights), **{option: frame[:tokens, :21]})
        np.testing.assert_array_equal(frame[:tokens, :21], want)
        assert (frame[tokens:] == 3).all() and (frame[:, 21:] == 3).all()


@pytest.mark.parametrize("tokens", [3, 31])
@pytest.mark.parametrize("types", [("Q4_K", "Q4_K"), ("Q4_K", "F16")], ids="-".join)
def test_fused_products_equal_separate_ones(types, tokens):
    x = np.random.default_rng(7).standard_normal((tokens, 256), np.float32)
    gate, up = (
        Matrix(name, random_blocks(name, 300, 256, np.random.default_rng(seed))) for seed, name in enumerate(types)
    )
    program = Program(Compute(3))
    both = matmuls(program, PackedInputs(x), gate, up)
    gated = gated_matmul(program, PackedInputs(x), gate, up, Activation.SILU)
    program.run()
    np.testing.assert_array_equal(both, [product(x, gate), product(x, up)])
    np.testing.assert_array_equal(gated, product(x, gate, activation=Activation.SILU) * both[1])


@pytest.mark.parametrize("type_name", in_tiers(FORMATS))
def test_a_decode_step_rounds_each_token_as_it_would_alone(type_name):
    width = widths(type_name)[-1]
    x = np.random.default_rng(8).standard_normal((40, width), np.float32)
    matrix = Matrix(type_name, random_blocks(type_name, 40, width, np.random.default_rng(0)))
    together = matmul(program := Program(Compute(2, stepwise=True)), x, matrix)
    program.run()
    np.testing.assert_array_equal(together[[0, 39]], [product(x[row : row + 1], matrix)[0] for row in (0, 39)])


def before_a_guard_page(array):
    """A copy that ends where unreadable memory begins."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[:] = array
    return copy


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("type_name", in_tiers(FORMATS))
def test_nothing_is_read_past_the_end(type_name):
    rng, width = np.random.default_rng(7), widths(type_name)[1]
    blocks = before_a_guard_page(random_blocks(type_name, 19, width, rng))
    matrix = Matrix(type_name, blocks, before_a_guard_page(np.zeros(19, np.float32)))
    for tokens, exact in ((1, False), (29, False), (2, True)):
        x = before_a_guard_page(rng.standard_normal((tokens, width), np.float32))
        assert relative_error(product(x, matrix, exact), x @ dequantize(type_name, blocks).T) < 1.5e-2
    if type_name in ("F16", "Q8_0"):
        x = before_a_guard_page(rng.standard_normal((29, width), np.float32))
        assert relative_error(product(x, matrix, coarse=True), x @ dequantize(type_name, blocks).T) < COARSE


def test_mismatched_shapes_never_reach_a_kernel():
    with pytest.raises(ValueError, match="cannot multiply"):
        product(np.zeros((2, 299), np.float32), Matrix.from_floats(np.zeros((4, 300))))


def test_float_weights_are_multiplied_in_bf16_or_better():
    """Also with a few channels in the thousands, as in Qwen's tower. The yardstick rounds both sides to bf16."""
    rng = np.random.default_rng(9)
    weights, x = rng.standard_t(4, (256, 1280)).astype(np.float16), rng.standard_normal((200, 1280), np.float32)
    for outliers in (0, 6):
        x[:, rng.choice(1280, outliers)] *= rng.uniform(1000, 8000, outliers).astype(np.float32)
        want = x.astype(float) @ weights.T.astype(float)
        left, right = (each.astype(ml_dtypes.bfloat16).astype(float) for each in (x, weights))
        error = relative_error(product(x, Matrix("F16", weights.view(np.uint8))), want)
        print(f"relative error: {error:.4%}, yardstick {relative_error(left @ right.T, want):.4%}")
        assert error < 1.01 * relative_error(left @ right.T, want)


@pytest.mark.parametrize("width", [1, 2, 3, 32, 127, 128, 1000])
def test_equal_rows_do_not_overflow(width):
    """A row times itself is the largest sum that integers may have to hold."""
    rows = np.zeros((200, 1024), np.float32)
    rows[:, :width] = np.linspace(1, 2, 200)[:, None]
    np.testing.assert_allclose(product(rows, Matrix.from_floats(rows)), rows @ rows.T, rtol=1e-2)


@pytest.mark.parametrize(("tokens", "threads"), [(3, 2), (100, 2), (1700, 1)])
def test_a_low_rank_update_and_a_scale_when_tokens_are_shared_among_pieces(tokens, threads):
    rng = np.random.default_rng(0)
    shapes = (tokens, 64), (16, 64), (4, 64), (16, 4), (16,), (16,)
    x, weights, down, up, bias, scale = (rng.standard_normal(shape, np.float32) for shape in shapes)
    program = Program(Compute(threads, exact=True))
    got = matmul(program, x, Matrix.from_floats(weights, bias).plus_low_rank(down, up).scaled(scale))
    program.run()
    assert relative_error(got, (x.astype(float) @ (weights + up @ down).T + bias) * scale) < 1e-6
