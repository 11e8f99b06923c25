"""Warnings and notes for the log. Those that say what the model was not given also join the answer."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import TypeAlias

from qvl.errors import printable

log = logging.getLogger("qvl")

# Returns a medium's warnings. It is a function, because some are known only once a page or a frame has been decoded.
Warnings: TypeAlias = Callable[[], Sequence[str]]


def warn(message: str) -> None:
    """Log that something may be wrong or missing. Control characters are escaped, since it may quote a file."""
    log.warning("warning: %s", printable(message))


def note(message: str, level: int = logging.WARNING) -> None:
    """Log what qvl has chosen or done. At the default level, a program that sets up no logging shows it too."""
    log.log(level, "note: %s", printable(message))


def logged(*messages: str, to: logging.Logger = log) -> list[str]:
    """Log each message as a warning, and return them without control characters, since they may quote a file."""
    safe = [*map(printable, messages)]
    for message in safe:
        to.warning("%s", message)
    return safe


@functools.lru_cache(1024)
def logged_once(message: str) -> str:
    """Return a warning that many requests may have. Only its first occurrence is logged."""
    return logged(message)[0]


def warning_of(*messages: str) -> Warnings:
    """Log warnings that are already known, and return them in the form that a medium keeps."""
    return logged(*messages).copy
