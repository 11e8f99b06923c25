"""Checks of the numbers that callers give."""

import math
import numbers
import sys
from typing import Any

from qvl.errors import QvlError


def checked_integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise QvlError(f"{name} is {value!r}; give a whole number, {minimum} or more")
    return int(value)


def checked_number(name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not max(minimum, -sys.float_info.max) <= value <= min(maximum, sys.float_info.max)  # type: ignore[operator]
    ):
        bounds = (
            f" from {minimum:g} to {maximum:g}"
            if maximum < math.inf
            else f", {minimum:g} or more"
            if minimum > -math.inf
            else ""
        )
        raise QvlError(f"{name} is {value!r}; give a finite number{bounds}")
    return float(value)
