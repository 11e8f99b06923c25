"""Ranges of pages, as a print dialog takes them."""

import numbers
import re
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

from qvl.errors import QvlError

Pages: TypeAlias = str | int | Sequence[int] | None


def page_ranges(pages: Any) -> list[range]:
    """Pages count from 1. None is all of them."""
    listed = pages if isinstance(pages, list | tuple | range) else ["1-" if pages is None else pages]
    ranges = []
    for part in ",".join(str(each) if isinstance(each, str | numbers.Integral) else "" for each in listed).split(","):
        found = re.fullmatch(r"(\d{1,9})(?:\s*([-\u2013])\s*(\d{0,9}))?", part.strip())
        first, last = (int(found[1]), int(found[3] or (sys.maxsize - 1 if found[2] else found[1]))) if found else (0, 0)
        if not 1 <= first <= last:
            raise QvlError(f"the pages are {pages!r:.60}; count from 1, and write them like 2 or 1-3,7 or 5-")
        ranges.append(range(first, last + 1))
    return ranges


def chosen_pages(pages: Pages, count: int, name: str) -> list[int]:
    """In the document's order. A range may run past its end."""
    chosen = sorted({page for each in page_ranges(pages) for page in range(each.start, min(each.stop, count + 1))})
    if not chosen:
        raise QvlError(f"{name} has {count} page{'s' * (count != 1)}, so none of {pages}; choose other pages")
    return chosen
