"""Progress reporting, on the `qvl` logger at INFO level.

If that level is enabled and stderr is a terminal, long steps get a progress bar.
"""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

log = logging.getLogger("qvl")

Item = TypeVar("Item")
_SECONDS_BETWEEN_LINES = 60


def with_progress(description: str, fractions: Iterable[float]) -> Iterator[float]:
    """Pass on the completed `fractions` (0 to 1) that some work yields, while showing them as a progress bar."""
    if not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty()):
        yield from fractions
        return
    from tqdm import tqdm

    bar_format = "{desc} {percentage:3.0f}% |{bar:20}| {elapsed}<{remaining}"
    with tqdm(desc=description, total=1.0, bar_format=bar_format, leave=False, delay=0.5) as bar:
        for fraction in fractions:
            bar.update(fraction - bar.n)
            yield fraction


def run_with_progress(description: str, fractions: Iterable[float]) -> None:
    """Run work to its end, showing the completed fractions that it yields as a progress bar."""
    for _ in with_progress(description, fractions):
        pass


def counting(items: Iterable[Item], count: int, unit: str, bar: bool, together: int = 1) -> Iterator[Item]:
    """Yield `count` slow items while reporting the time left: as a bar if allowed, or else in occasional log lines.

    `together` is how many items finish as one batch. The log lines estimate the time only after the first batch.
    """
    if bar and log.isEnabledFor(logging.INFO) and sys.stderr.isatty():
        from tqdm import tqdm
        from tqdm.contrib.logging import logging_redirect_tqdm

        with logging_redirect_tqdm([log]):
            yield from tqdm(items, total=count, unit=unit, leave=False, smoothing=0, mininterval=0, miniters=1)
        return
    began = last_logged = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        is_due = time.monotonic() > last_logged + _SECONDS_BETWEEN_LINES
        if done < count and (is_due or done == together):
            last_logged = time.monotonic()
            left = timedelta(seconds=round((last_logged - began) * (count - done) / done))
            log.info("%s %d of %d is done%s", unit, done, count, f"; about {left} left" * (done >= together))


def readable_size(count: float) -> str:
    """Format a number of bytes in GiB or MiB."""
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
