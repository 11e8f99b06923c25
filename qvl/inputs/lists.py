"""Arguments of the library that are one input or any iterable of them, such as `Path.glob` or a pandas column."""

import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from qvl.errors import QvlError
from qvl.inputs.messages import MediaInput
from qvl.media.sources import Opened

Media: TypeAlias = Iterable[MediaInput] | MediaInput | None  # the `images` argument of the library's methods


def is_several(given: Any) -> bool:
    """Return whether this is an iterable of inputs. A file, an array of numbers or a named tuple is one input."""
    if isinstance(given, np.ndarray):
        return given.ndim == 1 and given.dtype.kind in "OUT"  # objects or strings
    is_one = isinstance(given, str | bytes | bytearray | memoryview | os.PathLike | Mapping | Opened)
    is_tensor = getattr(given, "ndim", 1) > 1
    return isinstance(given, Iterable) and not (
        is_one or is_tensor or hasattr(type(given), "_fields") or hasattr(given, "read")
    )


def as_list(given: Any) -> list[Any]:
    """Return none, one or several inputs as a list."""
    return [] if given is None else [*given] if is_several(given) else [given]


def checked_list(name: str, given: Any, members: str) -> list[Any]:
    """Return an argument that must be several inputs as a list."""
    if not is_several(given):
        raise QvlError(f"{name} is a {type(given).__name__}; give a list of {members}")
    return [*given]
