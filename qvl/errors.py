"""The exception that qvl raises, and helpers for reporting errors safely."""

import errno
import re
import sys


class QvlError(Exception):
    """A failure that the caller can fix. The message names the cause and the fix."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(_safe_message(each) if isinstance(each, str) else each for each in arguments))


def _safe_message(message: str) -> str:
    """Shorten and escape a message. It may quote a file, whose contents must not flood or control a terminal."""
    return printable(message if len(message) < 4000 else f"{message[:1500]} ... {message[-500:]}")


class TimedOut(QvlError, TimeoutError):
    """A request was stopped at its `timeout`."""


def printable(text: str) -> str:
    """Return the text with backslash escapes for its control characters, and for surrogates, which UTF-8 lacks."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)


def is_closed_pipe(error: OSError) -> bool:
    """Return whether an error means that the reader of a pipe has closed it.

    Windows' C library reports that as EINVAL. Other EINVAL errors name a file or carry a Windows error code.
    """
    if sys.platform == "win32" and error.errno == errno.EINVAL:
        return error.filename is None and error.winerror is None
    return isinstance(error, BrokenPipeError)
