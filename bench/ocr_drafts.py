"""Time Granite-Docling's decoding of a page with and without drafts from its text, and check that the answers agree.

    python -m bench.ocr_drafts PDF [PDF ...] [--rounds 3] [--tesseract]

With `--tesseract`, each page is also read as a scan: with no text, and with Tesseract's as if it were a text layer.
Tesseract's own time is added to that decoding.
"""

import argparse
import io
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import median

import qvl
from bench.ocr import GRANITE, PROMPT
from qvl.media.pictures import Picture
from qvl.media.sources import open_picture


def tesseract_text(page: Picture) -> tuple[str, float]:
    """Return Tesseract's text of a page at 144 dpi, and the seconds that it took."""
    page.pixels().save(file := io.BytesIO(), "PPM")
    began = time.perf_counter()
    command = ["env", "OMP_THREAD_LIMIT=1", "tesseract", "-", "-"]  # its threads make it slower on two cores
    text = subprocess.run(command, input=file.getvalue(), capture_output=True, check=True).stdout.decode()
    return text.replace("-\n", "\x02"), time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pdfs", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tesseract", action="store_true")
    flags = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    model = qvl.load(f"{GRANITE}:q8_0")
    for path in flags.pdfs:
        page = open_picture(path, pages=1)
        ways = {"plain": (page, 0.0), "text layer": (page, 0.0)}
        if flags.tesseract:
            text, seconds = tesseract_text(page)
            ways["no text"] = replace(page, text=str), 0.0
            ways[f"Tesseract ({seconds:.1f} s)"] = replace(page, text=text.__str__), seconds
        times = defaultdict(list)
        results = {}
        for _ in range(flags.rounds):
            for name, (picture, extra) in ways.items():
                drafts = 0 if name == "plain" else None
                results[name] = result = model.generate(PROMPT, picture, temperature=0, draft_tokens=drafts)
                assert result.tokens == results["plain"].tokens
                times[name].append(result.timings.decode + extra)
        plain = median(times.pop("plain"))
        print(f"{path.name}: {len(result.tokens)} tokens, plain {plain:.1f} s")
        for name, seconds in times.items():
            print(
                f"  {name}: {median(seconds):.1f} s, {plain / median(seconds):.2f}x, {results[name].accepted} accepted"
            )


if __name__ == "__main__":
    main()
