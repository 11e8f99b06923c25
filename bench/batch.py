"""Compare `qvl batch` with llama.cpp in pages an hour, and with transformers in accuracy.

    python -m bench.batch FOLDER speed [--size 3.5-0.8B] [--pages 16] [--tokens 800] [--rounds 3] [--prune]
    python -m bench.batch FOLDER accuracy [--pages 30]
    python -m bench.batch FOLDER scaling [--rounds 3]

`speed` reads different A4 pages of prose, without speculative decoding. qvl is timed as a whole command, from its
launch. llama.cpp is loaded beforehand, and decodes all the answers in parallel. Each of its settings first reads two
pages, and the best goes on. Run nothing else meanwhile.

`scaling` times what a batch itself costs for a retried row and for a PDF's page, at two sizes each. It uses a tiny
model, and takes away the time of a run with one item.
"""

import argparse
import contextlib
import json
import random
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path
from pydoc_data.topics import topics
from statistics import median

import psutil
from PIL import Image, ImageDraw, ImageFont

from bench.compare import A4
from bench.engines import EngineProcess, Setting, add_setting_flags, chosen_settings
from qvl.system.machine import default_threads
from tools.draw_invoice import draw_invoice, random_items
from tools.random_weights import ensure_files
from tools.shapes import SIZES

PROMPT_TOKENS = 2048  # room for a page and the question
TRIAL_TOKENS = 16
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is the invoice number?"


def run_batch(inputs: Path, *flags: object) -> tuple[list[dict], int]:
    """Run `qvl batch` with greedy sampling. Return its rows, and its peak memory as sampled ten times a second."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.jsonl")
        command = [sys.executable, "-m", "qvl", "batch", inputs, "-o", results, "--temp", 0, "--log-disable", *flags]
        process = psutil.Popen([*map(str, command)])
        peak = 0
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):  # pictures are decoded in a child process
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children(recursive=True))))
            time.sleep(0.1)
        if process.returncode:
            raise SystemExit("qvl batch failed")
        return [*map(json.loads, results.read_text("utf-8").splitlines())], peak


def draw_prose(folder: Path, count: int) -> list[Path]:
    """Draw A4 pages of Python's language reference, in 11-point type with margins of an inch."""
    inch = A4[0] / 8.27
    font = ImageFont.load_default(11 / 72 * inch)
    paragraphs = (" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
    lines = (line for each in paragraphs if len(each) > 200 for line in (*textwrap.wrap(each, 88), ""))
    paths = [folder / f"{number}.png" for number in range(count)]
    for path in paths:
        page = Image.new("RGB", A4, "white")
        for top in range(round(inch), round(A4[1] - inch), round(14 / 72 * inch)):
            ImageDraw.Draw(page).text((inch, top), next(lines), "black", font)
        page.save(path)
    return paths


def speed(folder: Path, flags: argparse.Namespace) -> None:
    """Print the pages an hour and the peak memory of qvl, and of llama.cpp at its best setting."""
    model, *projectors = ensure_files(flags.folder, flags.size)
    mmproj = projectors[flags.mmproj == "q8_0"]
    pages = draw_prose(folder, flags.pages or 16)
    # Random weights repeat themselves, which would give prompt lookup an unfair gain.
    files = ["-m", model, "--mmproj", mmproj, "--draft-max", "0"]
    subprocess.run([sys.executable, "-m", "qvl", "warmup", *files], check=True)

    def theirs(setting: Setting, paths: list[Path], tokens: int) -> float:
        context = len(paths) * (PROMPT_TOKENS + tokens)
        with EngineProcess(model, mmproj, default_threads(), context, setting, len(paths)) as peer:
            reading, decoding = peer("answer", paths, tokens)
            memory = peer("peak_memory") >> 20
        print(f"llama.cpp, {setting}: {reading:.1f} s to read {len(paths)}, {decoding:.1f} s to answer, {memory} MiB")
        return 3600 * len(paths) / (reading + decoding * (flags.tokens - 1) / (tokens - 1))

    def ours(*more: str) -> float:
        began = time.perf_counter()
        rows, memory = run_batch(folder, *files, "-p", "What is the total?", "-n", flags.tokens, "--ignore-eos", *more)
        seconds = time.perf_counter() - began
        assert [row["completion_tokens"] for row in rows] == [flags.tokens] * len(pages)
        prompt = median(row["prompt_tokens"] for row in rows)
        print(" ".join(["qvl", *more]) + f": {seconds:.1f} s, {memory >> 20} MiB, prompts of {prompt:.0f} tokens")
        return 3600 * len(pages) / seconds

    best, *others = settings = chosen_settings(flags)
    if others:
        best = max(settings, key=lambda setting: theirs(setting, pages[:2], TRIAL_TOKENS))
    variants = [(), ("--prune-patches",)][: 1 + flags.prune]
    rounds = [[*(ours(*more) for more in variants), theirs(best, pages, flags.tokens)] for _ in range(flags.rounds)]
    *qvl_rates, peer_rate = map(median, zip(*rounds, strict=True))
    for more, rate in zip(variants, qvl_rates, strict=True):
        print("pages an hour: qvl", *more, f"{rate:.1f}, llama.cpp {peer_rate:.1f}, {rate / peer_rate:.2f}x")


def accuracy(invoices: Path, flags: argparse.Namespace) -> None:
    """Print how many invoice numbers each engine reads correctly. transformers gets PDFs from pypdfium2, at 144 dpi."""
    import pypdfium2
    from huggingface_hub import snapshot_download

    from tests.support.truth import Transformers

    rng = random.Random(0)
    numbers = {}
    for at in range(flags.pages or 30):
        number = rng.randrange(1000, 10000)
        items = random_items(rng)
        draw_invoice(number, items).save(path := invoices / f"{at}.{('png', 'jpg', 'pdf')[at % 3]}", resolution=144)
        numbers[path] = str(number)
    rows, _ = run_batch(invoices, "-hf", SMOLVLM, "-p", QUESTION, "-n", 24)
    ours = {Path(row["source"]): row["text"] for row in rows}

    truth = Transformers(Path(snapshot_download(SMOLVLM, allow_patterns=["*.json", "model.safetensors", "*.txt"])))
    parts = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    theirs = {}
    for path in numbers:
        picture = pypdfium2.PdfDocument(path)[0].render(2).to_pil() if path.suffix == ".pdf" else Image.open(path)
        theirs[path] = truth.tokenizer.decode(
            truth.greedy(parts, [picture], 24, [truth.tokenizer.eos_token_id])
        ).strip()
        print(f"{path.name} is {numbers[path]}: qvl {ours[path]!r}, transformers {theirs[path]!r}")
    for name, answers in (("qvl", ours), ("transformers", theirs)):
        right = sum(re.findall(r"\d+", answers[path])[:1] == [number] for path, number in numbers.items())
        print(f"{name}: {right} of {len(numbers)} are right")
    print(f"{sum(ours[path] == theirs[path] for path in numbers)} answers are the same to the letter")


def scaling(work: Path, flags: argparse.Namespace) -> None:
    """Print the seconds for each row of `--retry-failed`, and for each page of a scanned PDF."""
    from tests.support.checkpoints import converted, picture, write_qwen

    files = converted(write_qwen(work / "tiny", "qwen2_vl"))
    results = work / "results.jsonl"

    def seconds(inputs: Path, *more: str) -> float:
        command = [
            "-m",
            "qvl",
            "batch",
            inputs,
            "-o",
            results,
            *files.flags,
            "-p",
            "?",
            "-n",
            1,
            "--image-max-tokens",
            16,
        ]
        began = time.perf_counter()
        assert subprocess.run([sys.executable, *map(str, command), *more], capture_output=True).returncode in (0, 3)
        return time.perf_counter() - began

    def retried(count: int) -> float:
        results.unlink(missing_ok=True)
        (manifest := work / "rows.csv").write_text("id,file\n" + "".join(f"{row},late.png\n" for row in range(count)))
        (work / "late.png").unlink(missing_ok=True)
        seconds(manifest)
        picture(56, 56).save(work / "late.png")
        return seconds(manifest, "--retry-failed")

    def paged(count: int) -> float:
        results.unlink(missing_ok=True)
        if not (path := work / f"{count}.pdf").exists():
            page = picture(1240, 1754)
            page.save(path, save_all=True, append_images=[page] * (count - 1), resolution=150, quality=50)
        return seconds(path)

    paged(1)  # compiles
    for unit, measure, counts in (("retried row", retried, (1000, 10_000)), ("page", paged, (50, 500))):
        one, *many = map(median, zip(*([*map(measure, (1, *counts))] for _ in range(flags.rounds)), strict=True))
        for count, total in zip(counts, many, strict=True):
            print(f"a {unit} among {count}: {1000 * (total - one) / (count - 1):.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("part", choices=("speed", "accuracy", "scaling"))
    parser.add_argument("--pages", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mmproj", choices=("f16", "q8_0"), default="q8_0")
    parser.add_argument("--size", choices=SIZES, default="3.5-0.8B")
    parser.add_argument("--tokens", type=int, default=800, help="in each answer")
    parser.add_argument("--prune", action="store_true", help="also time qvl with --prune-patches")
    add_setting_flags(parser)
    flags = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as invoices:
        {"speed": speed, "accuracy": accuracy, "scaling": scaling}[flags.part](Path(invoices), flags)


if __name__ == "__main__":
    main()
