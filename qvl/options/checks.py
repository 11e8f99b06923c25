"""Checks of the numbers that callers give."""

import math
import numbers
import sys
from typing import Any

from qvl.errors import QvlError


def checked_integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise QvlError(f"{name} is {value!r}; give a whole number, {least} or more")
    return int(value)


def checked_number(name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or not max(least, -sys.float_info.max) <= value <= min(most, sys.float_info.max)  # type: ignore[operator]
    ):
        bounds = (
            f" from {least:g} to {most:g}" if most < math.inf else f", {least:g} or more" if least > -math.inf else ""
        )
        raise QvlError(f"{name} is {value!r}; give a finite number{bounds}")
    return float(value)
