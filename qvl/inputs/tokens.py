"""Prompts that are given as token ids."""

import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from qvl.errors import QvlError

Tokens: TypeAlias = Sequence[int] | np.ndarray


def are_tokens(prompt: Any) -> bool:
    """Return whether a prompt is given as token ids, not as text or messages."""
    listed = isinstance(prompt, list | tuple) and len(prompt) > 0 and isinstance(prompt[0], numbers.Number)
    return listed or (isinstance(prompt, np.ndarray) and prompt.ndim > 0)


def checked_tokens(tokens: Any, vocabulary: int) -> list[int]:
    """Return token ids as a list of ints, or raise `QvlError` if they are not all ids below `vocabulary`."""
    tokens = tokens.tolist() if isinstance(tokens, np.ndarray) else tokens
    if not isinstance(tokens, list | tuple | range):
        raise QvlError(f"token ids must come as a list, not as a {type(tokens).__name__}")
    for token in tokens:
        if isinstance(token, bool) or not isinstance(token, numbers.Integral) or not 0 <= int(token) < vocabulary:
            raise QvlError(f"{token!r:.60} is no token id; give whole numbers from 0 to {vocabulary - 1}")
    return [int(token) for token in tokens]
