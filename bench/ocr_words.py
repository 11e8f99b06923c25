"""Count the words that `qvl ocr` misses and adds, on any folder of born-digital PDFs and on scans made from them.

    python -m bench.ocr_words FOLDER WORK [--only pdfs,scans,tesseract] [--list] [-- FLAGS OF qvl ocr]

The reference is Poppler's `pdftotext`, which shares no code with qvl's PDFium. A word is a run of letters and digits,
and a number is one with a digit, such as 37853-59-1, with any dash. Each page is compared as a bag of words, with its
headers and footers. Words inside a block that qvl calls a formula are left out on both sides, since LaTeX spells them
differently. What is already in WORK is scored and not read again.
"""

import argparse
import json
import re
import subprocess
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from bs4 import BeautifulSoup
from PIL import Image

GRANITE = "ibm-granite/granite-docling-258M"
DPI = 200
_WORD = re.compile(r"\d+(?:[.,/-]\d+)+|\d+|[^\W\d_]+")
_FORMULA = re.compile(r"\$[^$\n]+\$")


def output_of(*command: object) -> str:
    return subprocess.run([*map(str, command)], capture_output=True, text=True, check=True).stdout


def words_in(text: str) -> list[str]:
    text = _FORMULA.sub(lambda formula: re.sub(r"\\[a-zA-Z]+", " ", formula[0]), text)
    return _WORD.findall(re.sub("[\u2010-\u2015\u2212]", "-", unicodedata.normalize("NFKC", text)).replace("\xad", ""))


def reference(pdf: Path, formulas: dict[int, list[list[float]]]) -> Iterator[str]:
    """Yield each page's text, without the words in `formulas`, which are boxes in fractions by page number."""
    soup = BeautifulSoup(output_of("pdftotext", "-cropbox", "-bbox-layout", pdf, "-"), "html.parser")
    for number, page in enumerate(soup.find_all("page"), 1):
        for word in page.find_all("word"):
            x = (float(word["xmin"]) + float(word["xmax"])) / 2 / float(page["width"])
            y = (float(word["ymin"]) + float(word["ymax"])) / 2 / float(page["height"])
            if any(box[0] <= x <= box[2] and box[1] <= y <= box[3] for box in formulas.get(number, ())):
                word.decompose()
        yield "\n".join(" ".join(word.text for word in line.find_all("word")) for line in page.find_all("line"))


def differences(wanted: str, got: str) -> tuple[Counter[str], Counter[str], Counter[str]]:
    """Return the wanted words, the missing and the extra. A word that a line's end breaks may be whole or in two."""
    theirs, ours = Counter(words_in(wanted)), Counter(words_in(got))
    for text, own, other in ((wanted, theirs, ours), (got, ours, theirs)):
        for before, after in re.findall(r"([^\W\d_]+)[-\u2010\xad]\n+(?=([^\W\d_]+))", text):
            parts, whole = Counter(words_in(f"{before} {after}")), Counter(words_in(before + after))
            if whole - (own - other) and not whole - (other - own):
                own.subtract(parts)
                own.update(whole)
    return +theirs, theirs - ours, ours - theirs


def scan(pdf: Path, path: Path) -> None:
    """Save a PDF's pages as a grey TIFF, drawn by Poppler."""
    output_of("pdftoppm", "-cropbox", "-gray", "-r", DPI, pdf, path.with_suffix(""))
    files = sorted(path.parent.glob("*.pgm"))
    first, *others = map(Image.open, files)
    first.save(path, save_all=True, append_images=others, dpi=(DPI, DPI), compression="tiff_deflate")
    for each in files:
        each.unlink()


def read_by_qvl(path: Path) -> tuple[list[str], dict[int, list[list[float]]]]:
    """Return the text of each page in a JSON file, and the boxes of the formulas."""
    pages = json.loads(path.read_text("utf-8"))["pages"]
    texts = ["\n".join(each["text"] for each in page["blocks"] if each["kind"] != "formula") for page in pages]
    return texts, {
        page["number"]: [
            [at / side for at, side in zip(each["box"], page["size"] * 2, strict=True)]
            for each in page["blocks"]
            if each["kind"] == "formula" and each["box"]
        ]
        for page in pages
    }


def read_by_tesseract(tiff: Path, path: Path) -> list[str]:
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        path.write_text(output_of("tesseract", tiff, "-"), "utf-8")
    return path.read_text("utf-8").split("\f")


def report(engine: str, pdfs: list[Path], work: Path, listed: bool) -> str:
    totals: Counter[str] = Counter()
    for pdf in pdfs:
        texts, formulas = read_by_qvl(work / engine.replace("tesseract", "scans") / f"{pdf.stem}.json")
        if engine == "tesseract":
            texts = read_by_tesseract(work / "tiffs" / f"{pdf.stem}.tif", work / engine / f"{pdf.stem}.txt")
        for number, (wanted, got) in enumerate(zip(reference(pdf, formulas), texts, strict=False), 1):
            words, missing, extra = differences(wanted, got)
            for name, bag in {"words": words, "missing": missing, "extra": extra}.items():
                totals[name] += bag.total()
                totals[f"{name} numbers"] += sum(count for word, count in bag.items() if word[0].isdigit())
            if listed and (missing or extra):
                print(f"{engine}, {pdf.name}, page {number}\n  missing:", *missing.elements())
                print("  extra:", *extra.elements())
    words, numbers = totals["words"], totals["words numbers"]
    return (
        f"{engine}: of {words} words, {totals['missing'] / words:.2%} missing and {totals['extra'] / words:.2%} extra; "
        f"of {numbers} numbers, {totals['missing numbers'] / max(numbers, 1):.2%} missing"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("flags", nargs="*", default=["-hf", GRANITE], help="the model, and other flags of qvl ocr")
    parser.add_argument("--only", default="pdfs,scans,tesseract")
    parser.add_argument("--list", action="store_true", help="print the words that differ")
    flags = parser.parse_intermixed_args()
    pdfs = sorted(flags.folder.glob("*.pdf"))
    (tiffs := flags.work / "tiffs").mkdir(parents=True, exist_ok=True)
    for engine in flags.only.split(","):
        name, inputs = ("pdfs", pdfs) if engine == "pdfs" else ("scans", [tiffs / f"{each.stem}.tif" for each in pdfs])
        for pdf, path in zip(pdfs, inputs, strict=True):
            if not path.exists():
                scan(pdf, path)
        if not all((flags.work / name / f"{each.stem}.json").exists() for each in pdfs):
            command = ["-m", "qvl", "ocr", *inputs, "-o", flags.work / name, "--format", "md,json", *flags.flags]
            if subprocess.run([sys.executable, *command], check=False).returncode not in (0, 3):
                sys.exit("qvl ocr failed")
        print(report(engine, pdfs, flags.work, flags.list))


if __name__ == "__main__":
    main()
