"""Score Markdown against a folder of tests in the form of olmOCR-Bench.

    python -m bench.ocr_score FOLDER OUTPUT [OUTPUT ...] [--failures]

FOLDER has `pdfs/` and JSONL files of tests. An OUTPUT has NAME.md for each pdfs/NAME.pdf, as `qvl ocr FOLDER/pdfs`
writes them. docs/ocr.md says how this differs from the benchmark's own scorer. It shares no code with `qvl/ocr`.
"""

import argparse
import html
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bs4 import BeautifulSoup
from fuzzysearch import find_near_matches
from latex2mathml.converter import convert
from markdown_it import MarkdownIt

Test = dict[str, Any]
Grid = dict[tuple[int, int], tuple[int, str]]  # by row and column: the number of the cell that covers it, and its text

_ALIKE = str.maketrans(
    "\u2018\u2019\u201a\u201c\u201d\u201e\u2013\u2014\u2011\u2012\u2212\u00b5", "'''\"\"\"-----\u03bc"
)
_STEPS = {"up": (-1, 0), "down": (1, 0), "left": (0, -1), "right": (0, 1)}
_HEADINGS = {"top_heading": (-1, 0), "left_heading": (0, -1)}
_FORMULA = re.compile(r"\$\$(.+?)\$\$|\\\[(.+?)\\\]|\\\((.+?)\\\)|\$(.+?)\$", re.DOTALL)


def normalized(text: str) -> str:
    """Return text without what the tests ignore: spacing, emphasis, escapes, and the style of quotes and dashes."""
    text = re.sub(r"</?[bi]>|(?<!\\)\*+|(?<![\w\\])_+|(?<!\\)_+(?!\w)", "", re.sub(r"<br ?/?>", " ", text))
    text = html.unescape(re.sub(r"\\([^\w\s])|\\(_)", r"\1\2", text))
    return " ".join(unicodedata.normalize("NFC", text).translate(_ALIKE).split())


def starts(needle: str, text: str, test: Test) -> list[int]:
    """Return where a text occurs, within the test's `max_diffs` edits."""
    return [each.start for each in find_near_matches(normalized(needle), text, max_l_dist=test.get("max_diffs", 0))]


def is_present(test: Test, markdown: str) -> bool:
    needle, text = test["text"], normalized(markdown)
    if not test.get("case_sensitive", True):
        needle, text = needle.lower(), text.lower()
    first, last = test.get("first_n") or 0, test.get("last_n") or 0
    return bool(
        starts(needle, text[:first] + text[len(text) - min(last, len(text)) :] if first or last else text, test)
    )


def is_in_order(test: Test, markdown: str) -> bool:
    before, after = (starts(test[each], normalized(markdown), test) for each in ("before", "after"))
    return bool(before and after) and min(before) < max(after)


def grids(markdown: str) -> Iterator[Grid]:
    for table in BeautifulSoup(MarkdownIt("commonmark").enable("table").render(markdown), "html.parser")("table"):
        grid: Grid = {}
        for row, line in enumerate(table("tr")):
            for cell in line(["td", "th"]):
                column = next(each for each in range(len(grid) + 1) if (row, each) not in grid)
                rows, columns = (range(int(str(cell.get(each, 1)))) for each in ("rowspan", "colspan"))
                content = len(grid), normalized(cell.get_text())
                grid |= {(row + down, column + across): content for down in rows for across in columns}
        yield grid


def has_cell(test: Test, markdown: str) -> bool:
    """A neighbour is the next cell in its direction. A heading is any cell further in that direction."""

    def equals(wanted: str, text: str) -> bool:
        edits = min(test.get("max_diffs", 0), len(wanted) // 2)
        return bool(text and find_near_matches(f"\0{normalized(wanted)}\0", f"\0{text}\0", max_l_dist=edits))

    def beyond(grid: Grid, row: int, column: int, step: tuple[int, int]) -> list[str]:
        places = ((row + n * step[0], column + n * step[1]) for n in range(1, 200))
        return [grid[each][1] for each in places if each in grid and grid[each] != grid[row, column]]

    return any(
        equals(test["cell"], text)
        and all(
            any(equals(test[key], each) for each in beyond(grid, *place, step)[: 1 if key in _STEPS else None])
            for key, step in (_STEPS | _HEADINGS).items()
            if test.get(key)
        )
        for grid in grids(markdown)
        for place, (_, text) in grid.items()
    )


def symbols(latex: str) -> str:
    """Return a formula's symbols, with marks where its scripts, fractions and roots begin and end."""
    try:
        mathml = convert(re.sub(r"\\(left|right|[bB]igg?[lr]?)\b|\\[,;:! ]", " ", latex))
    except Exception:
        return latex
    mathml = re.sub(r"<(/?)m(?:under|sub)(?:over|sup)\b[^>]*>", r"(\1subsup)", mathml)
    mathml = re.sub(r"<(/?)m(sub|sup|frac|sqrt|root|over|under|tr|td)\b[^>]*>", r"(\1\2)", mathml)
    return "".join(unicodedata.normalize("NFKC", html.unescape(re.sub("<[^>]*>", "", mathml))).split())


def has_formula(test: Test, markdown: str) -> bool:
    return any(symbols(test["math"]) in symbols(html.unescape("".join(each))) for each in _FORMULA.findall(markdown))


def is_sane(test: Test, markdown: str) -> bool:
    """A blank page has at most `max_length` letters. Any other has some, and does not end in a loop."""
    letters = sum(map(str.isalnum, markdown))
    if test.get("max_length") is not None:
        return letters <= test["max_length"]
    return bool(letters) and not re.search(r"(.{1,5})\1{30}$", " ".join(markdown.split())[-200:])


CHECKS = {
    "present": is_present,
    "absent": lambda test, markdown: not is_present(test, markdown),
    "order": is_in_order,
    "table": has_cell,
    "math": has_formula,
    "baseline": is_sane,
}


def tests_in(folder: Path) -> list[Test]:
    lines = (line for path in sorted(folder.glob("*.jsonl")) for line in path.read_text("utf-8").splitlines())
    return [json.loads(line) for line in lines if line.strip()]


def passes(test: Test, output: Path) -> bool:
    """Return whether a test passes. A missing file fails, and qvl's notes and links to figures do not count."""
    path = (output / test["pdf"]).with_suffix(".md")
    if not path.exists():
        return False
    first, *later = re.split(r"<!-- page (\d+) -->", path.read_text("utf-8"))
    markdown = dict(zip(later[::2], later[1::2], strict=True)).get(str(test.get("page", 1)), first)
    notes = r"^> \*\*(Page \d+|Warning on page \d+:|Not read:)\*\*.*|<!--.*?-->|(?<=\])\(\S+\.png\)"
    return CHECKS[test["type"]](test, re.sub(notes, "", markdown, flags=re.MULTILINE))


def report(folder: Path, output: Path, failures: bool = False) -> str:
    tests = tests_in(folder)
    failed = [each for each in tests if not passes(each, output)]
    counts, misses = (Counter(each["type"] for each in group) for group in (tests, failed))
    kinds = ", ".join(f"{kind} {count - misses[kind]}/{count}" for kind, count in counts.items())
    return "\n  ".join(
        [f"{len(tests) - len(failed)} of {len(tests)} ({kinds})", *(each["id"] for each in failed * failures)]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("outputs", type=Path, nargs="+")
    parser.add_argument("--failures", action="store_true", help="name the tests that fail")
    flags = parser.parse_args()
    for output in flags.outputs:
        print(f"{output}: {report(flags.folder, output, flags.failures)}")


if __name__ == "__main__":
    main()
