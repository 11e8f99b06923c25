"""Validation of the numbers that callers give."""

import math
import numbers
import sys
from typing import Any

from qvl.errors import QvlError


def checked_integer(name: str, value: Any, minimum: int) -> int:
    """Return `value` as an int, or raise `QvlError` about `name` unless it is an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise QvlError(f"{name} is {value!r}; give a whole number, {minimum} or more")
    return int(value)


def checked_number(name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf) -> float:
    """Return `value` as a float, or raise `QvlError` about `name` unless it is a finite number within the bounds."""
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not max(minimum, -sys.float_info.max) <= value <= min(maximum, sys.float_info.max)  # type: ignore[operator]
    ):
        if maximum < math.inf:
            bounds = f" from {minimum:g} to {maximum:g}"
        elif minimum > -math.inf:
            bounds = f", {minimum:g} or more"
        else:
            bounds = ""
        raise QvlError(f"{name} is {value!r}; give a finite number{bounds}")
    return float(value)
