"""Parses page ranges written as in a print dialog, such as "1-3,7" or "5-"."""

import numbers
import re
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

from qvl.errors import QvlError

Pages: TypeAlias = str | int | Sequence[int] | None


def page_ranges(pages: Any) -> list[range]:
    """Parse a page selection into ranges of page numbers, which count from 1. None selects every page."""
    listed = pages if isinstance(pages, list | tuple | range) else ["1-" if pages is None else pages]
    ranges = []
    # An item of any other type becomes an empty part, which is refused below.
    text = ",".join(str(item) if isinstance(item, str | numbers.Real) else "" for item in listed)
    # pandas and spreadsheets may write a whole number as 2.0 or 2E+00.
    text = re.sub(r"\b\d{1,9}(\.\d+)?([eE]\+0*\d)?\b", lambda number: f"{float(number[0]):.15g}", text)
    for part in re.split("[,;]", "1-" if text.strip().lower() == "all" else text):
        match = re.fullmatch(r"(\d{1,9})(?:\s*([-\u2013])\s*(\d{0,9}))?", part.strip())
        first, last = (int(match[1]), int(match[3] or (sys.maxsize - 1 if match[2] else match[1]))) if match else (0, 0)
        if not 1 <= first <= last:
            raise QvlError(f"the pages are {pages!r:.60}; count from 1, and write them like 2 or 1-3,7 or 5-")
        ranges.append(range(first, last + 1))
    return ranges


def chosen_pages(pages: Pages, count: int, name: str) -> list[int]:
    """Return the selected page numbers of a document with `count` pages, in order. A range may run past the end."""
    chosen = sorted({page for span in page_ranges(pages) for page in range(span.start, min(span.stop, count + 1))})
    if not chosen:
        raise QvlError(f"{name} has {count} page{'s' * (count != 1)}, so none of {pages}; choose other pages")
    return chosen
