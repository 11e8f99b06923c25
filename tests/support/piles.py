"""A folder of mixed files, some broken, and batches over it that are disturbed."""

import contextlib
import functools
import json
import random
import signal
import subprocess
import time

import psutil

from tests.support.checkpoints import picture
from tests.support.command import COMMAND
from tests.support.media import frames_of, pdf_of, tiff_of, video_of


def write_pile(folder, count):
    """Every seventh file is broken."""
    import pillow_heif

    rng = random.Random(0)
    suffixes = ["png", "jpg", "pdf", "tif", "webp", "heic", "png", "pdf", "jpg", "mov"]
    for number in range(count):
        suffix = suffixes[number % 10]
        size = (rng.randrange(40, 150), rng.randrange(40, 150))
        (path := folder / f"box {number % 3}" / f"scan{number}.{suffix}").parent.mkdir(parents=True, exist_ok=True)
        pages = [picture(*size, 3 * number + page) for page in range(rng.randrange(1, 4))]
        if suffix in ("pdf", "tif", "mov"):
            path.write_bytes(
                video_of(frames_of(4, size), 2) if suffix == "mov" else (pdf_of if suffix == "pdf" else tiff_of)(pages)
            )
        else:
            (pillow_heif.from_pillow(pages[0]) if suffix == "heic" else pages[0]).save(path)
        if number % 7 == 3:
            data = path.read_bytes()
            path.write_bytes(rng.choice([b"", data[: len(data) // 5], rng.randbytes(500), pdf_of(pages, encrypt="x")]))
    return folder


def rows_in(path):
    """By id and page. None may be torn or doubled."""
    rows = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    keyed = {(row["id"], row["page"]): row for row in rows}
    assert len(keyed) == len(rows)
    return keyed


def lines_in(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


@contextlib.contextmanager
def running(*arguments):
    """It takes Ctrl-C, even if a shell has started the tests in the background."""
    command = [*COMMAND, "batch", *map(str, arguments)]
    heeding = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, preexec_fn=heeding) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_lines(process, path, count):
    while lines_in(path) < count and process.poll() is None:
        time.sleep(0.005)


def interrupt(arguments, path, rows, times, seed=0):
    """Stop the command at random moments of its work on so many rows. Returns how often it was still running."""
    rng = random.Random(seed)
    hits = 0
    for number, mark in enumerate(sorted(rng.sample(range(1, rows * 2 // 3), times))):
        before = path.read_bytes().rpartition(b"\n")[0] if path.exists() else b""
        with running(*arguments, "-o", path) as process:
            starting = number % 5 == 4
            wait_for_lines(process, path, 0 if starting else max(mark, lines_in(path) + 1))
            time.sleep(rng.uniform(0, 2.5 if starting else 0.1))
            hits += process.poll() is None
            process.send_signal(signal.SIGINT if number % 5 == 1 else signal.SIGKILL)
            process.wait()
        assert path.read_bytes().startswith(before)
    return hits


def memory_of(process):
    """In MiB, with its workers."""
    main = psutil.Process(process.pid)
    return sum(each.memory_info().rss for each in (main, *main.children())) >> 20
