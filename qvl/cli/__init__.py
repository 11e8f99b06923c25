"""The `qvl` command, with one module for each subcommand.

These modules import the engine only after the flags are parsed, so that `--help` is instant.
"""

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
from qvl.system.bus_error import explaining_bus_errors

SUBCOMMANDS = {
    "ocr": "read scans and PDFs into Markdown, JSON and searchable PDFs",
    "batch": "ask about folders of files, in a run that resumes",
    "serve": "answer the clients of OpenAI, Anthropic and Ollama, and a chat page",
    "models": "list the models on this machine, Ollama's and LM Studio's among them",
    "pull": "download a model",
    "rm": "remove a downloaded or converted model",
    "convert": "turn a safetensors model into GGUF files",
    "quantize": "make a model or an mmproj smaller",
    "imatrix": "measure an importance matrix for quantizing, on text or pictures",
    "inspect": "say what a file is, what fits it, and the memory it needs",
    "perplexity": "measure what a quantization costs, on text or pictures",
    "bench": "time each stage on your own files, against this machine's limits",
    "warmup": "compile a model's kernels ahead of time",
}


@contextmanager
def _exit_cleanly_on_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into `SystemExit`, so that a half-written file, which may be many GB, is removed."""
    signals = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
    in_main_thread = threading.current_thread() is threading.main_thread()
    handled = [each for each in signals if in_main_thread and signal.getsignal(each) == signal.SIG_DFL]
    for signum in handled:
        signal.signal(signum, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        for signum in handled:
            signal.signal(signum, signal.SIG_DFL)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the subcommand that the arguments name, and return the exit status. Expected errors print one line."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    command = arguments.pop(0) if arguments and arguments[0] in SUBCOMMANDS else "run"
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):  # text in any script must survive a pipe, on Windows too
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors=errors)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # no large product goes through BLAS, so it needs no threads
    # Pillow warns at half of the pixel limit that qvl documents.
    warnings.filterwarnings("ignore", "Image size .* exceeds limit")
    log = logging.getLogger("qvl")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("qvl: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with _exit_cleanly_on_signals(), explaining_bus_errors():
            importlib.import_module(f"qvl.cli.{command}").main(arguments)
        sys.stdout.flush()
    except QvlError as error:
        # Log only the text. A handler that kept the exception would keep the model's files mapped (locked, on Windows).
        log.error("error: %s", str(error))
        return 1
    except MemoryError:
        log.error("error: out of memory; shorten the prompt, lower --image-max-tokens, or close other programs")
        return 1
    except KeyboardInterrupt:
        log.error("interrupted")
        return 130  # 128 + SIGINT
    except OSError as error:
        # Discard stdout, or Python would fail again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if is_closed_pipe(error):  # the reader has exited, as `head` does
            return 141  # 128 + SIGPIPE
        log.error("error: cannot use %s: %s", error.filename or "the output", error.strerror)
        return 1
    finally:
        log.removeHandler(handler)
    return 0
