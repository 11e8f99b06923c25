"""Progress goes to the `qvl` logger at INFO level. When that is on and stderr is a terminal, long steps get a bar."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import TypeVar

log = logging.getLogger("qvl")

Item = TypeVar("Item")
_SECONDS_BETWEEN_LINES = 60


def following(description: str, shares: Iterable[float]) -> Iterator[float]:
    """Pass on the steps of work that yields the share of it that is done."""
    if not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty()):
        yield from shares
        return
    from tqdm import tqdm

    layout = "{desc} {percentage:3.0f}% |{bar:20}| {elapsed}<{remaining}"
    with tqdm(desc=description, total=1.0, bar_format=layout, leave=False, delay=0.5) as bar:
        for share in shares:
            bar.update(share - bar.n)
            yield share


def follow(description: str, shares: Iterable[float]) -> None:
    for _ in following(description, shares):
        pass


def counting(items: Iterable[Item], count: int, unit: str, bar: bool, together: int = 1) -> Iterator[Item]:
    """Items that take long, with the time left: as a bar, or else in a line now and then. If so many end `together`,
    that time is known only after the last of them."""
    if bar and log.isEnabledFor(logging.INFO) and sys.stderr.isatty():
        from tqdm import tqdm
        from tqdm.contrib.logging import logging_redirect_tqdm

        with logging_redirect_tqdm([log]):
            yield from tqdm(items, total=count, unit=unit, leave=False, smoothing=0, mininterval=0, miniters=1)
        return
    began = said = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if (
            (done == together or time.monotonic() > said + _SECONDS_BETWEEN_LINES)
            and not done % together
            and done < count
        ):
            said = time.monotonic()
            left = timedelta(seconds=round((said - began) * (count - done) / done))
            log.info("%s %d of %d is done; about %s left", unit, done, count, left)


def readable_size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
