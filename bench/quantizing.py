"""Quantize one model with llama.cpp, with its imatrix and with qvl's calibration, and plot size against KL divergence.

    python -m bench.quantizing MODEL.gguf FOLDER --calibration TEXT --test TEXT --types Q4_K_M,Q3_K_M --sizes 700M
    python -m bench.quantizing MODEL.gguf FOLDER --mmproj MMPROJ.gguf --calibration TEXT --pages DIR --test DIR ...

It needs `llama-quantize` and `llama-imatrix` on the PATH, and matplotlib. With `--mmproj`, the projector gets the same
type as the model, and qvl calibrates once on the text and once on `--pages`. FOLDER keeps the results and the plot, so
a second run measures only what is new.
"""

import argparse
import functools
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from qvl.evaluate.passages import Passage
from qvl.evaluate.pictures import Asker, pages_in
from qvl.evaluate.tally import Tally
from qvl.files.plain import replacing
from qvl.loading.loader import load_engine
from qvl.options.loading import LoadOptions
from qvl.outputs.logprobs import log_softmax

PLAIN, IMATRIX, ON_TEXT, ON_PAGES = "llama.cpp", "llama.cpp with an imatrix", "qvl on text", "qvl on pages"
ROW = (
    "| {way} | {name} | {size:.1f} | {kl_divergence:.4f} ± {kl_divergence_error:.4f} | {same_top_token:.1%} "
    "| {seconds:.0f} |"
)


def run(program: str, *arguments: object) -> str:
    """Run a program and return its output, or exit with its error."""
    command = [sys.executable, "-m", "qvl"] if program == "qvl" else [program]
    done = subprocess.run([*command, *map(str, arguments)], capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        sys.exit(done.stderr[-2000:])
    return done.stdout


def quantize(flags: argparse.Namespace, way: str, name: str) -> list[Path]:
    """Write the model, and any projector, in the type or the size `name`."""
    model, mmproj, imatrix = (flags.folder / each for each in ("model.gguf", "mmproj-model.gguf", "imatrix.gguf"))
    if way in (ON_TEXT, ON_PAGES):
        is_size = name in flags.sizes
        tower = ["--mmproj", flags.mmproj, *([] if is_size else ["--mmproj-type", name])] if flags.mmproj else []
        data = "--calibration", flags.pages if way == ON_PAGES else flags.calibration, "--work-dir", flags.folder
        run("qvl", "quantize", flags.model, model, *(["--size"] * is_size), name, *tower, *data)
    else:
        if way == IMATRIX and not imatrix.exists():
            run("llama-imatrix", "-m", flags.model, "-f", flags.calibration, "-o", imatrix, "--no-ppl", "-c", 512)
        run("llama-quantize", *(["--imatrix", imatrix] if way == IMATRIX else []), flags.model, model, name)
        if flags.mmproj:  # llama-quantize has no rules for a projector, so qvl applies the model's
            run("qvl", "quantize", flags.mmproj, mmproj, name)
    return [model, mmproj] if flags.mmproj else [model]


@functools.cache
def base_answers(model: Path, mmproj: Path, pages: Path, count: int) -> list[tuple[Passage, list[np.ndarray]]]:
    """Return the base's answers with their log-probabilities, as `qvl perplexity` has them, but once for all files."""
    engine = load_engine(LoadOptions(model, mmproj))
    answered = Asker(engine, None).passages(dict(enumerate(pages_in(str(pages), count))))
    return [(passage, [*map(log_softmax, passage.rows(engine))]) for _, passage in answered if passage]


def score(flags: argparse.Namespace, files: list[Path]) -> dict[str, Any]:
    if flags.mmproj:
        engine, tally = load_engine(LoadOptions(*files)), Tally()
        for passage, base in base_answers(flags.model, flags.mmproj, flags.test, flags.chunks):
            for token, row, base_row in zip(passage.tokens, passage.rows(engine), base, strict=True):
                tally.add(token, log_softmax(row), base_row)
        engine.close()
        return tally.summary()
    logits = "--kl-divergence-base", flags.folder / "base.kl"
    if not logits[1].exists():
        run("qvl", "perplexity", "-m", flags.model, "-f", flags.test, "--chunks", flags.chunks, *logits)
    return json.loads(run("qvl", "perplexity", "-m", files[0], *logits, "--kl-divergence", "--json"))


def plot(results: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots(subplot_kw={"yscale": "log", "title": title})
    lines: dict[str, list[dict[str, Any]]] = {}
    for each in sorted(results, key=lambda each: each["size"]):
        lines.setdefault(each["way"] + ", with --size" * each["name"][0].isdigit(), []).append(each)
        if each["way"] == PLAIN:
            axes.annotate(each["name"], (each["size"], each["kl_divergence"]), (6, 4), textcoords="offset points")
    for label, own in sorted(lines.items()):
        columns = ([each[key] for each in own] for key in ("size", "kl_divergence", "kl_divergence_error"))
        axes.errorbar(*columns, marker="o", capsize=3, label=label)
    axes.set(xlabel="size (MiB)", ylabel="mean KL divergence")
    axes.margins(0.15)
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "folder", "--mmproj", "--pages"):
        parser.add_argument(name, type=Path)
    for name in ("--calibration", "--test"):
        parser.add_argument(name, type=Path, required=True)
    for name in ("--types", "--sizes"):
        parser.add_argument(name, type=lambda text: text.split(","), default=[])
    parser.add_argument("--chunks", type=int, default=12, help="of the test: chunks or pages")
    flags = parser.parse_args()
    flags.folder.mkdir(exist_ok=True)
    stored = flags.folder / "results.json"
    results = json.loads(stored.read_bytes()) if stored.exists() else []
    ours = [ON_PAGES, ON_TEXT] if flags.pages else [ON_TEXT]
    wanted = [(way, name) for name in flags.types for way in (*ours, IMATRIX, PLAIN)] + [
        (ours[0], n) for n in flags.sizes
    ]
    print("| Way | Type | MiB | Mean KL | Same top token | Seconds |\n|---|---|---|---|---|---|")
    for way, name in wanted:
        if not (found := [each for each in results if (each["way"], each["name"]) == (way, name)]):
            began = time.monotonic()
            files = quantize(flags, way, name)
            facts = {"way": way, "name": name, "seconds": time.monotonic() - began}
            found = [facts | {"size": sum(each.stat().st_size for each in files) / 2**20} | score(flags, files)]
            results += found
            with replacing(stored) as temporary:
                temporary.write_text(json.dumps(results), "utf-8")
        print(ROW.format(**found[0]), flush=True)
    plot(results, flags.model.stem, flags.folder / "plot.png")


if __name__ == "__main__":
    main()
