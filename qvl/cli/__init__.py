"""The `qvl` command. Its modules import the engine only once the flags are read, so that `--help` is instant."""

import importlib
import io
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from qvl.errors import QvlError, is_closed_pipe

SUBCOMMANDS = {
    "batch": "ask about folders of files, in a run that resumes",
    "serve": "answer OpenAI's clients, and a chat page",
    "models": "list the models on this machine, Ollama's and LM Studio's among them",
    "pull": "download a model",
    "rm": "remove a downloaded or converted model",
    "convert": "turn a safetensors model into GGUF files",
    "quantize": "make a model or an mmproj smaller",
    "inspect": "say what a file is, what fits it, and the memory it needs",
    "perplexity": "measure what a quantization costs, on text or pictures",
    "bench": "time each stage on your own files, against this machine's limits",
    "warmup": "compile a model's kernels ahead of time",
}


@contextmanager
def _unwinding_when_killed() -> Iterator[None]:
    """So that a half-written file, which may be many GB, is removed."""
    ending = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
    in_main = threading.current_thread() is threading.main_thread()
    taken = [each for each in ending if in_main and signal.getsignal(each) == signal.SIG_DFL]
    for each in taken:
        signal.signal(each, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for each in taken:
            signal.signal(each, signal.SIG_DFL)


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    command = arguments.pop(0) if arguments and arguments[0] in SUBCOMMANDS else "run"
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):  # text in any script must survive a pipe, on Windows too
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors=errors)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # nothing here calls BLAS, so it need start no threads
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")  # Pillow's, at half of the limit that we state
    log = logging.getLogger("qvl")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("qvl: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with _unwinding_when_killed():
            importlib.import_module(f"qvl.cli.{command}").main(arguments)
        sys.stdout.flush()
    except QvlError as error:
        # Not the error itself: a handler that kept it would keep the model's files mapped, and on Windows locked.
        log.error("error: %s", str(error))
        return 1
    except MemoryError:
        log.error("error: out of memory; shorten the prompt, lower --image-max-tokens, or close other programs")
        return 1
    except KeyboardInterrupt:
        log.error("interrupted")
        return 130
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would fail again, flushing at exit
        if is_closed_pipe(error):  # the reader has had enough
            return 141
        log.error("error: cannot use %s: %s", error.filename or "the output", error.strerror)
        return 1
    finally:
        log.removeHandler(handler)
    return 0
