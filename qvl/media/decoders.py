"""Runs media decoders in worker processes, under limits of time and memory.

The decoders of PDF, video, sound and HEIC can crash or hang, and PDFium is not thread-safe.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from PIL import Image

from qvl.errors import QvlError
from qvl.system.background import helper_count
from qvl.system.workers import Stopped, Workers

Value = TypeVar("Value")
MAX_PIXELS = 1 << 28  # in one picture; a phone's 200 megapixels are three quarters of it
MAX_SECONDS = 60  # per call
MAX_BYTES = 6 << 30  # per worker: room for the largest picture, its file, and the copies that pickling makes
WORKERS = Workers(1 + helper_count(), MAX_BYTES, "qvl.media.sources", "decodes files")


def _decode(decode: Callable[..., Value], *arguments: Any) -> Value:
    """Run a decoder in the worker. Pillow's limit on pixels is global, so qvl raises it only in its own processes."""
    Image.MAX_IMAGE_PIXELS = MAX_PIXELS
    return decode(*arguments)


def in_worker(decode: Callable[..., Value], name: str, *arguments: Any, more_seconds: float = 0) -> Value:
    """Return `decode(name, *arguments)`, run in a worker process. A crash or an exceeded limit raises `QvlError`.

    `name` is what messages call the file. `more_seconds` extends the time limit.
    """
    seconds = MAX_SECONDS + more_seconds
    try:
        return WORKERS.call(seconds, _decode, decode, name, *arguments)
    except Stopped as stopped:
        fault = {
            "time": f"took more than {seconds:g} seconds",
            "memory": f"needed more than {MAX_BYTES >> 30} GiB of memory",
            "crash": "crashed",
        }[stopped.cause]
        raise QvlError(f"cannot read {name}: its decoder {fault}; check the file, or save it anew") from None
    except RuntimeError as error:
        raise QvlError(f"cannot read {name}: {error}; check the file") from None
