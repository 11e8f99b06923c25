"""Compare `qvl batch` on drawn invoices with a plain loop over llama.cpp for speed, and transformers for accuracy.

    python -m bench.batch FOLDER speed [--pages 16] [--rounds 3] [--mmproj f16]
    python -m bench.batch FOLDER accuracy [--pages 30]

qvl is timed as a whole command, from its launch. llama.cpp is loaded beforehand, and each of its settings reads one
page; the best then reads one in each round. Run nothing else meanwhile.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from PIL import Image

from bench.compare import PICTURE, SETTINGS
from bench.engines import EngineProcess, Setting
from qvl.system.machine import default_threads
from tools.draw_invoice import draw_invoice, random_items
from tools.random_weights import ensure_files

ANSWER_TOKENS = 100
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is the invoice number?"


def run_batch(inputs: Path, *flags: object) -> list[dict]:
    """Run `qvl batch` with greedy sampling, and return its rows."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.jsonl")
        command = [sys.executable, "-m", "qvl", "batch", inputs, "-o", results, "--temp", 0, "--log-disable", *flags]
        subprocess.run([*map(str, command)], check=True)
        return [*map(json.loads, results.read_text("utf-8").splitlines())]


def speed(invoices: Path, flags: argparse.Namespace) -> None:
    """Print the pages per hour of qvl, and of llama.cpp at its best setting."""
    model, *projectors = ensure_files(flags.folder, "3B")
    mmproj = projectors[flags.mmproj == "q8_0"]
    rng = random.Random(0)
    count = flags.pages or 16
    for number in range(count):
        draw_invoice(1000 + number, random_items(rng)).resize(PICTURE).save(invoices / f"{number}.png")
    # Random weights repeat themselves, which would give prompt lookup an unfair gain.
    files = ["-m", model, "--mmproj", mmproj, "--draft-max", "0"]
    subprocess.run([sys.executable, "-m", "qvl", "warmup", *files], check=True)

    def theirs(setting: Setting) -> float:
        with EngineProcess(model, mmproj, default_threads(), 1024, setting) as peer:
            first_token, _ = peer("first_token", Image.open(invoices / "0.png").convert("RGB"))
            return 3600 / (first_token + (ANSWER_TOKENS - 1) * peer("decode", ANSWER_TOKENS - 2))

    def ours() -> float:
        began = time.perf_counter()
        rows = run_batch(invoices, *files, "-p", "What is the total?", "-n", ANSWER_TOKENS, "--ignore-eos")
        assert [row["completion_tokens"] for row in rows] == [ANSWER_TOKENS] * count
        return 3600 * count / (time.perf_counter() - began)

    tried = {setting: theirs(setting) for setting in SETTINGS}
    print(*(f"llama.cpp, {setting}: {rate:.1f} pages an hour" for setting, rate in tried.items()), sep="\n")
    rounds = []
    for _ in range(flags.rounds):
        rounds.append((ours(), theirs(max(tried, key=tried.__getitem__))))
        print("qvl {:.1f}, llama.cpp {:.1f}".format(*rounds[-1]))
    qvl_rate, peer_rate = map(median, zip(*rounds, strict=True))
    print(f"pages an hour: qvl {qvl_rate:.1f}, llama.cpp {peer_rate:.1f}, {qvl_rate / peer_rate:.2f}x")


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
    ours = {Path(row["source"]): row["text"] for row in run_batch(invoices, "-hf", SMOLVLM, "-p", QUESTION, "-n", 24)}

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("part", choices=("speed", "accuracy"))
    parser.add_argument("--pages", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--mmproj", choices=("f16", "q8_0"), default="f16")
    flags = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as invoices:
        {"speed": speed, "accuracy": accuracy}[flags.part](Path(invoices), flags)


if __name__ == "__main__":
    main()
