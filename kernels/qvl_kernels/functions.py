"""Elementwise math on f32 vectors: exponentials, rounding and activations. The float functions propagate NaN."""

import math
from collections.abc import Sequence
from enum import IntEnum

from qvl_kernels.vector import F32, I32, Value, fma, maximum, minimum, select

LOG2_E = math.log2(math.e)
_ROUNDER = 1.5 * 2**23  # adding this to an f32 leaves the nearest integer in the low bits of the sum
# Coefficients of polynomials that approximate 2^x from -0.5 to 0.5, highest power first.
_EXP2 = (1.3264727e-3, 9.6715129e-3, 5.5507336e-2, 0.24022242, 0.69314698, 1.0)
_ROUGH_EXP2 = (0.055008931, 0.24221098, 0.69328293, 1.0)


def round_to_int(values: Value, factor: Value | None = None, offset: int = 0) -> Value:
    """Round each lane, times any `factor` and plus `offset`, to the nearest i32. Magnitudes must be under 2^22."""
    shifted = values + (_ROUNDER + offset) if factor is None else fma(values, factor, _ROUNDER + offset)
    return shifted.view(I32) - 0x4B400000  # the bits of _ROUNDER as an f32


def ratio(numerator: Value | float, denominator: Value) -> Value:
    """Return numerator / denominator, or zero where the denominator is nearly zero."""
    return select(abs(denominator) > 1e-30, numerator / denominator, 0.0)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial by Horner's rule. The coefficients start with that of the highest power."""
    result = x.like(coefficients[0])
    for coefficient in coefficients[1:]:
        result = fma(result, x, coefficient)
    return result


def exp2(x: Value, rough: bool = False, lowest: float = -127.0) -> Value:
    """Return 2^x for x up to 127, with a relative error within 2e-7, or 1e-4 if `rough`.

    An x below `lowest` counts as that. The result is exactly 1 at 0, and exactly 0 at -127.
    """
    x = maximum(x, lowest)
    shifted = x + (_ROUNDER + 127)  # the low bits now hold the biased exponent
    fraction = x - (shifted - (_ROUNDER + 127))
    series = _polynomial(fraction, _ROUGH_EXP2 if rough else _EXP2)
    return series * (shifted.view(I32) << 23).view(F32)


def exp(x: Value) -> Value:
    """Return e^x, saturating at 2^127."""
    return exp2(minimum(x * LOG2_E, 127.0))


def softplus(x: Value) -> Value:
    """Return log(1 + e^x).

    With y = e^-|x|, log(1 + y) is 2 artanh(y / (2 + y)), and eight terms of that series are within 1e-9.
    """
    y = exp(-abs(x))
    z = y / (2.0 + y)
    return fma(_polynomial(z * z, [2 / power for power in range(15, 0, -2)]), z, maximum(x, 0.0))


def _times_sigmoid(x: Value, argument: Value) -> Value:
    """Return x * sigmoid(argument)."""
    return x / (1.0 + exp2(minimum(argument * -LOG2_E, 127.0)))


def _normal_cdf(x: Value) -> Value:
    """Return the standard normal CDF to within 1e-7, by formula 7.1.26 of Abramowitz and Stegun."""
    t = 1.0 / fma(abs(x), 0.3275911 / math.sqrt(2), 1.0)
    series = _polynomial(t, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0))
    tail = 0.5 * series * exp2(x * x * (-0.5 * LOG2_E))
    return select(x < 0.0, tail, 1.0 - tail)


class Activation(IntEnum):
    """An elementwise activation function. It is an integer so that a kernel can take it as a run-time argument."""

    NONE = 0
    SILU = 1
    QUICK_GELU = 2
    TANH_GELU = 3
    GELU = 4
    SIGMOID = 5

    def apply(self, x: Value) -> Value:
        """Return this activation of each lane of `x`."""
        match self:
            case Activation.NONE:
                return x
            case Activation.SILU:
                return _times_sigmoid(x, x)
            case Activation.QUICK_GELU:
                return _times_sigmoid(x, 1.702 * x)
            case Activation.TANH_GELU:  # (1 + tanh u) / 2 is the sigmoid of 2u
                return _times_sigmoid(x, fma(x * x, 0.044715, 1.0) * x * math.sqrt(8 / math.pi))
            case Activation.GELU:
                return x * _normal_cdf(x)
            case Activation.SIGMOID:
                return _times_sigmoid(x.like(1.0), x)
