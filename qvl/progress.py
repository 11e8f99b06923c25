"""Progress goes to the `qvl` logger at INFO level. When that is on and stderr is a terminal, long steps get a bar."""

import logging
import sys
from collections.abc import Iterable

log = logging.getLogger("qvl")


def follow(description: str, shares: Iterable[float]) -> None:
    """Run through work that yields the share of it that is done."""
    if log.isEnabledFor(logging.INFO) and sys.stderr.isatty():
        from tqdm import tqdm

        layout = "{desc} {percentage:3.0f}% |{bar:20}| {elapsed}<{remaining}"
        with tqdm(desc=description, total=1.0, bar_format=layout, leave=False, delay=0.5) as bar:
            for share in shares:
                bar.update(share - bar.n)
    else:
        for _ in shares:
            pass


def readable_size(count: float) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
