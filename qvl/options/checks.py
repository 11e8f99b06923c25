"""Checks of the numbers that callers give."""

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from qvl.errors import QvlError

Tokens: TypeAlias = Sequence[int] | np.ndarray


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


def are_tokens(prompt: Any) -> bool:
    """As opposed to text or messages."""
    listed = isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], numbers.Number)
    return listed or (isinstance(prompt, np.ndarray) and prompt.ndim > 0)


def checked_tokens(tokens: Any, vocabulary: int) -> list[int]:
    tokens = tokens.tolist() if isinstance(tokens, np.ndarray) else tokens
    if not isinstance(tokens, list | tuple | range):
        raise QvlError(f"token ids must come as a list, not as a {type(tokens).__name__}")
    for token in tokens:
        if isinstance(token, bool) or not isinstance(token, numbers.Integral) or not 0 <= int(token) < vocabulary:
            raise QvlError(f"{token!r:.60} is no token id; give whole numbers from 0 to {vocabulary - 1}")
    return [int(token) for token in tokens]
