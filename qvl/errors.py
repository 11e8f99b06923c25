import errno
import sys


class QvlError(Exception):
    """A failure that the caller can put right. The message names the cause and the fix."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(_printable(each) if isinstance(each, str) else each for each in arguments))


def _printable(message: str) -> str:
    """Messages quote files. What those hold must not fill a terminal, nor steer it."""
    return printable(message if len(message) < 4000 else f"{message[:1500]} ... {message[-500:]}")


def printable(text: str) -> str:
    """With control characters as escapes."""
    return "".join(ascii(each)[1:-1] if each < " " or "\x7f" <= each <= "\x9f" else each for each in text)


def is_closed_pipe(error: OSError) -> bool:
    """Windows' C library reports one as EINVAL. Its other causes name a file, or come with an error code of Windows."""
    if sys.platform == "win32" and error.errno == errno.EINVAL:
        return error.filename is None and error.winerror is None
    return isinstance(error, BrokenPipeError)
