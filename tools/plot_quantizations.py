"""Quantize one model several ways, and plot each file's size against its KL divergence from the original.

    python -m tools.plot_quantizations MODEL.gguf PLOT.png [--mmproj MMPROJ.gguf] [--types Q8_0,Q4_0] -- -f TEXT

What follows `--` goes to `qvl perplexity`. With `--mmproj`, and `--jsonl` there, the projector gets a line of its own:
it is quantized while the model stays whole, as it stays whole while the model is quantized. It needs matplotlib.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from qvl.files.plain import replacing


def qvl(*arguments: object) -> str:
    """Run the `qvl` command and return its output, or exit with its error."""
    done = subprocess.run([sys.executable, "-m", "qvl", *map(str, arguments)], capture_output=True, encoding="utf-8")
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def measure(
    whole: dict[str, Path], part: str, types: list[str], scoring: list[str], folder: Path
) -> Iterator[dict[str, Any]]:
    """Quantize one `part` ("model" or "mmproj") to each type, and yield its size and divergence from the original."""
    for name in types:
        files = whole | {part: folder / f"{part}.gguf"}
        qvl("quantize", whole[part], files[part], name)
        pairs = [each for key in whole for each in (f"--{key}", files[key], f"--base-{key}", whole[key])]
        result = json.loads(qvl("perplexity", *pairs, *scoring, "--json"))
        result |= {"part": part, "type": name, "size": files[part].stat().st_size / 2**20}
        print(
            "| {part} | {type} | {size:.0f} MiB | {kl_divergence:.4f} | {same_top_token:.1%} |".format(**result),
            flush=True,
        )
        yield result


def plot(lines: dict[str, list[dict[str, Any]]], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots(subplot_kw={"yscale": "log", "title": title})
    for part, results in lines.items():
        results = sorted(results, key=lambda result: result["size"])
        columns = ([result[key] for result in results] for key in ("size", "kl_divergence", "kl_divergence_error"))
        axes.errorbar(*columns, marker="o", capsize=3, label=f"only the {part} quantized")
        for result in results:
            axes.annotate(
                result["type"], (result["size"], result["kl_divergence"]), (6, 4), textcoords="offset points", size=8
            )
    axes.set(xlabel="size of the quantized file (MiB)", ylabel="mean KL divergence")
    axes.margins(x=0.1)
    axes.grid(alpha=0.3)
    axes.legend()
    with replacing(path) as temporary:
        figure.savefig(temporary, format=path.suffix[1:] or "png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("plot", type=Path)
    parser.add_argument("--mmproj", type=Path)
    parser.add_argument("--types", type=lambda text: text.split(","), default="Q8_0,Q6_K,Q5_K_M,Q4_K_M,Q4_0")
    split = [*sys.argv, "--"].index("--")
    flags = parser.parse_args(sys.argv[1:split])
    scoring = sys.argv[split + 1 :]
    whole = {"model": flags.model} | ({"mmproj": flags.mmproj} if flags.mmproj else {})
    print("| File | Type | Size | Mean KL | Same top token |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=flags.plot.parent) as folder:
        lines = {part: [*measure(whole, part, flags.types, scoring, Path(folder))] for part in whole}
    plot(lines, flags.model.stem, flags.plot)


if __name__ == "__main__":
    main()
