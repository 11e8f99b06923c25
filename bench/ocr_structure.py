"""Score the headings' levels, the joins and the lists' depths of `qvl ocr` on drawn reports, and on scans of them.

    python -m bench.ocr_structure WORK [--first 0] [--count 20] [--only pdfs,scans] [--list] [-- FLAGS OF qvl ocr]

The reference is where ReportLab drew each piece. A heading is right if it is a heading, with its text and its level. A
paragraph or a table that ReportLab split is joined if one block of the JSON has a part on both pieces. A join is wrong
if its parts lie on different paragraphs or tables. Pages that WORK has are not read again, but their JSON is made anew.
"""

import argparse
import itertools
import json
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rapidfuzz import fuzz

from bench.ocr_words import GRANITE, scan
from qvl.media.boxes import overlap
from tools.draw_long_report import Piece, draw_long_report

SAME_TEXT = 85  # percent


def pieces_under(part: dict, size: Sequence[float], pieces: Sequence[Piece]) -> list[Piece]:
    """Return the pieces with which a block's part shares more than half of the lesser width and height."""
    if not part["box"]:
        return []
    box = [at / side for at, side in zip(part["box"], [*size] * 2, strict=True)]
    return [
        piece
        for piece in pieces
        if piece.page == part["page"]
        and all(
            overlap(box, piece.box, at) > min(each[at + 2] - each[at] for each in (box, piece.box)) / 2 for at in (0, 1)
        )
    ]


def outcomes(document: dict, pieces: Sequence[Piece]) -> Iterator[tuple[str, bool, object]]:
    """Yield each test's name, whether it is true, and what it is about."""
    blocks, size = document["blocks"], document["pages"][0]["size"]
    under = [[pieces_under(part, size, pieces) for part in block["parts"]] for block in blocks]
    for piece in pieces:
        own = [block for block, parts in zip(blocks, under, strict=True) if piece in parts[0]]
        if piece.kind == "heading":
            own = [
                each
                for each in blocks
                if each["kind"] == "heading" and fuzz.ratio(each["text"], piece.text) >= SAME_TEXT
            ]
            best = max(own, key=lambda each: fuzz.ratio(each["text"], piece.text), default={})
            yield "heading levels right", best.get("level") == piece.level, (piece, best.get("markdown"))
        elif piece.kind == "list" and own:
            yield (
                "list depths right",
                any(each["kind"] == "list" and each["level"] == piece.level for each in own),
                piece,
            )
    for upper, lower in itertools.pairwise(pieces):
        if upper.element == lower.element:
            is_joined = any({upper, lower} <= {*itertools.chain(*parts)} for parts in under)
            yield "joins found", is_joined, lower
    for block, parts in zip(blocks, under, strict=True):
        for upper, lower in itertools.pairwise(parts):
            is_right = {each.element for each in upper} & {each.element for each in lower}
            yield "joins made wrongly", not is_right, block["parts"]
        if block["kind"] == "heading":
            yield "headings that are none", all(each.kind != "heading" for each in parts[0]), block["text"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("flags", nargs="*", default=["-hf", GRANITE], help="the model, and other flags of qvl ocr")
    parser.add_argument("--first", type=int, default=0, help="the first report's seed")
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--only", default="pdfs,scans")
    parser.add_argument("--list", action="store_true", help="print what is wrong")
    flags = parser.parse_intermixed_args()
    (folder := flags.work / "reports").mkdir(parents=True, exist_ok=True)
    pdfs = [folder / f"{seed}.pdf" for seed in range(flags.first, flags.first + flags.count)]
    drawn = {each: draw_long_report(each, int(each.stem)) for each in pdfs}
    for name in flags.only.split(","):
        inputs = pdfs if name == "pdfs" else [each.with_suffix(".tif") for each in pdfs]
        for pdf, path in zip(pdfs, inputs, strict=True):
            (flags.work / name / f"{pdf.stem}.json").unlink(missing_ok=True)
            if not path.exists():
                scan(pdf, path)
        command = ["-m", "qvl", "ocr", *inputs, "-o", flags.work / name, "--format", "md,json", *flags.flags]
        if subprocess.run([sys.executable, *command], check=False).returncode not in (0, 3):
            sys.exit("qvl ocr failed")
        true, total = Counter(), Counter()
        for pdf, pieces in drawn.items():
            document = json.loads((flags.work / name / f"{pdf.stem}.json").read_text("utf-8"))
            for test, is_true, subject in outcomes(document, pieces):
                true[test] += is_true
                total[test] += 1
                if flags.list and is_true != test.endswith(("right", "found")):
                    print(f"{name}, {pdf.name}, {test}: {subject}")
        for test in sorted(total):
            print(f"{name}: {test}: {true[test]} of {total[test]}, {true[test] / total[test]:.1%}")


if __name__ == "__main__":
    main()
