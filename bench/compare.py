"""Time qvl and llama.cpp in turn, on the same files and threads, and print ratios of medians.

    python -m bench.compare FOLDER [--size 3B] [--picture a4] [--rounds 5] [--only text,f16,q8_0,long,...]

FOLDER holds the random weights, which are written if they are not there. llama.cpp is `llama-cpp-python`, compiled on
this machine. Each of its settings is tried; one that is clearly behind in every figure drops out of the later rounds,
and each figure is compared with the setting that has the best median. Run nothing else meanwhile.
"""

import argparse
import contextlib
import functools
import importlib.metadata
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import median

import numpy as np

from bench.engines import EngineProcess, Setting, add_setting_flags, chosen_settings
from qvl.convert.mixes import Type
from qvl.evaluate.speed import noise
from qvl.system.machine import default_threads
from qvl_kernels import FORMATS, ISA
from qvl_kernels.roofline import measure_roofline
from tools.random_weights import ensure_files, write_model
from tools.shapes import SIZES, Shapes

PARTS = ("text", "f16", "q8_0", "long", "batch", "page", "crowded", "launch", "types")
LEANEST = Setting(flash=True, repack=False)
PICTURE = (924, 616)
A4 = (1184, 1696)  # 1,961 tokens for Qwen3-VL and Qwen3.5
PAGE = (1792, 1792)
LONG_CONTEXT = 8000
STEPS = 24
CLEARLY_BEHIND = 1.2  # a setting drops out if it takes this many times the best time in every figure

Engines = dict[Setting | None, EngineProcess]  # the key None is qvl


def _prefill_and_decode(run: EngineProcess) -> tuple[float, float]:
    return run("prefill", 512), run("decode", STEPS)


class Comparison:
    """The benchmarks. Each name in `PARTS` is a method that prints its own results."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self.model, self.f16_mmproj, self.q8_0_mmproj = ensure_files(flags.folder, flags.size)
        self.threads = flags.threads
        self.rounds = flags.rounds
        self.shapes = SIZES[flags.size]
        self.type_names = flags.types
        self.picture_size = A4 if flags.picture == "a4" else PICTURE
        self.settings = chosen_settings(flags)
        self.for_prefill = self.for_decoding = self.settings  # narrowed to the better repacking once `text` has run
        self.limits = measure_roofline(self.threads)
        versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("numba", "llama-cpp-python"))
        print(f"{flags.size}, {self.threads} threads, {ISA.name}, {self.rounds} rounds, {versions}")

    @contextlib.contextmanager
    def engines(
        self, mmproj: Path | None, settings: Sequence[Setting] = (), context: int = 1024, model: Path | None = None
    ) -> Iterator[Engines]:
        """Start one process for qvl, and one for each of llama.cpp's `settings`."""
        with contextlib.ExitStack() as stack:
            start = functools.partial(EngineProcess, model or self.model, mmproj, self.threads, context)
            yield {setting: stack.enter_context(start(setting)) for setting in (None, *settings)}

    @contextlib.contextmanager
    def temporary_model(self, shapes: Shapes, only: Type | None = None) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.model.parent) as folder:
            write_model(Path(folder, "model.gguf"), shapes, only=only)
            yield Path(folder, "model.gguf")

    def alternate(
        self, engines: Engines, figures: dict[str, int], measure: Callable[[EngineProcess], Sequence[float]]
    ) -> tuple[np.ndarray, list[Setting]]:
        """Time the engines in turn, print the ratios, and return qvl's medians and llama.cpp's best settings.

        `measure` returns seconds for each figure. `figures` maps each name to its token count, or to 0 to show seconds.
        """
        times = defaultdict(list)
        running = list(engines)
        for _ in range(self.rounds):
            for setting in running:
                times[setting].append(measure(engines[setting]))
            fastest = {setting: np.min(times[setting], axis=0) for setting in running if setting}
            cutoff = CLEARLY_BEHIND * np.min(list(fastest.values()), axis=0)
            running = [setting for setting in running if not setting or (fastest[setting] < cutoff).any()]

        medians = {setting: np.median(each, axis=0) for setting, each in times.items()}
        best = []
        for figure, (name, tokens) in enumerate(figures.items()):
            best.append(min((medians[setting][figure], setting) for setting in running if setting)[1])
            ours = medians[None][figure]
            theirs = medians[best[-1]][figure]
            shown = [f"{tokens / each:.1f} tokens/s" if tokens else f"{each:.2f} s" for each in (ours, theirs)]
            ratios = np.divide(times[best[-1]], times[None])[:, figure]
            print(f"{name}: {theirs / ours:.2f}x (rounds {ratios.min():.2f}-{ratios.max():.2f})", end="; ")
            print(f"qvl {shown[0]}, llama.cpp {shown[1]} with {best[-1]}")
        return medians[None], best

    def profile(self, engine: EngineProcess, seconds: float, stage: str, argument: object) -> None:
        """Print qvl's share of the roofline in one stage, and each kernel's share of the time."""
        self.limits = self.limits.or_better(measure_roofline(self.threads))  # it drifts on a shared machine
        print(f" {stage}:", engine("break_down", stage, argument).report(seconds, self.limits), sep="\n")

    def text(self) -> None:
        """Time a prefill of 512 tokens, and decode after it."""
        with self.engines(None, self.settings) as engines:
            figures = {"prefill, 512 tokens": 512, "decode after 512 tokens": 1}
            (prefill, decode), best = self.alternate(engines, figures, _prefill_and_decode)
            self.for_prefill, self.for_decoding = (
                [each for each in self.settings if each.repack == one.repack] for one in best
            )
            self.profile(engines[None], prefill, "prefill", 512)
            self.profile(engines[None], decode, "decode", STEPS)

    def picture(self, name: str, mmproj: Path) -> None:
        """Time a picture's encoding and the first token, and compare peak memory."""
        size = self.picture_size
        context = 2048 if size == A4 else 1024
        with self.engines(mmproj, sorted({LEANEST, *self.for_prefill}), context) as engines:
            for engine in engines.values():
                engine("first_token", noise((112, 112)))  # pages in the projector
            figures = {f"picture to first token, {name} mmproj": 0, f"encode, {name} mmproj": 0}
            (_, encode), _ = self.alternate(engines, figures, lambda run: run("first_token", noise(size)))
            ours, *theirs = (engine("peak_memory") >> 20 for engine in engines.values())
            files = self.model.stat().st_size + mmproj.stat().st_size >> 20
            print(f"peak memory: qvl {ours} MiB (the files + {ours - files}), llama.cpp's lowest {min(theirs)} MiB")
            self.profile(engines[None], encode, "encode", noise(size))

    def f16(self) -> None:
        self.picture("f16", self.f16_mmproj)

    def q8_0(self) -> None:
        self.picture("Q8_0", self.q8_0_mmproj)

    def long(self) -> None:
        """Time decode at a long context. A narrow model with the same KV cache shape does the prefill, to save time."""
        heads = self.shapes.kv_heads
        with (
            self.engines(None, self.for_decoding, LONG_CONTEXT + 192) as engines,
            self.temporary_model(self.shapes._replace(width=128 * heads, hidden=256, heads=heads)) as narrow,
        ):
            for engine in engines.values():
                engine("prefill_with", narrow, LONG_CONTEXT)
            (decode,), _ = self.alternate(
                engines, {f"decode after {LONG_CONTEXT} tokens": 1}, lambda run: [run("decode", STEPS)]
            )
            self.profile(engines[None], decode, "decode", STEPS)

    def batch(self) -> None:
        """Time qvl's batched decode of 8 sequences, and a pass of 4 tokens, against a single token."""
        with self.engines(None) as engines:
            run = engines[None]
            run("prefill", 512, 8)
            rounds = [[run("batch", 8, *shape) for shape in ((1, 1), (8, 1), (1, 4))] for _ in range(3 * self.rounds)]
            one, eight, four = np.median(rounds, axis=0)
            print(f"8 sequences together, after 512 tokens each: {8 * one / eight:.2f}x one ({8 / eight:.1f} tokens/s)")
            print(f"4 new tokens in one call: {four / one:.2f}x the time of one")

    def page(self) -> None:
        """Encode larger and larger pictures, and print the memory they add and their share of the same roofline."""
        with self.engines(self.f16_mmproj) as engines:
            run = engines[None]
            run("encode", noise((112, 112)))
            base = run("peak_memory")
            for size in (PICTURE, (1260, 1260), PICTURE, PAGE, PICTURE):
                breakdown = run("break_down", "encode", noise(size))
                share = breakdown.share_of_limit(breakdown.seconds, self.limits)
                print(
                    f"encode {size[0] * size[1] // 784} tokens: {breakdown.seconds:.1f} s, {share:.0%} of peak",
                    end="; ",
                )
                print(f"peak memory so far +{run('peak_memory') - base >> 20} MiB")
                if size == PAGE:
                    print(breakdown.report(breakdown.seconds, self.limits))

    def crowded(self) -> None:
        """Time decode with far too many threads requested, and beside a process that keeps a core busy."""
        with (
            self.engines(None) as engines,
            EngineProcess(self.model, None, 12 * self.threads, 1024, None) as oversubscribed,
        ):
            rounds = []
            for _ in range(self.rounds):
                rounds.append([engine("decode", STEPS) for engine in (engines[None], oversubscribed)])
                with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
                    try:
                        rounds[-1].append(engines[None]("decode", STEPS))
                    finally:
                        neighbour.kill()
            alone, too_many, shared = np.median(rounds, axis=0)
            print(f"decode with {12 * self.threads} threads asked for: {alone / too_many:.2f}x")
            print(f"decode beside a busy process: {alone / shared:.2f}x")

    def types(self) -> None:
        """Time prefill and decode for each tensor type, on a model of a few layers and the output matrix."""
        for name in self.type_names:
            with (
                self.temporary_model(self.shapes._replace(layers=3), Type[name]) as model,
                self.engines(None, [Setting(True, repack) for repack in (False, True)], model=model) as engines,
            ):
                self.alternate(engines, {f"{name} prefill": 512, f"{name} decode": 1}, _prefill_and_decode)

    def launch(self) -> None:
        """Time start-up with and without cached kernels, using `qvl warmup`, which starts up and then exits."""
        command = [sys.executable, "-m", "qvl", "warmup", "-m", self.model, "--mmproj", self.f16_mmproj]
        seconds = []
        with tempfile.TemporaryDirectory() as cache:
            for _ in range(1 + self.rounds):
                began = time.perf_counter()
                subprocess.run(command, env=os.environ | {"QVL_CACHE": cache}, check=True, capture_output=True)
                seconds.append(time.perf_counter() - began)
        print(f"launch: {median(seconds[1:]):.2f} s with kernels cached, {seconds[0]:.1f} s when compiling")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", choices=SIZES, default="3B")
    parser.add_argument("--picture", choices=("small", "a4"), default="small", help="924x616, or 1184x1696")
    add_setting_flags(parser)
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", type=lambda text: text.split(","), default=PARTS, help=",".join(PARTS))
    quantized = [name for name, each in FORMATS.items() if each.block_values > 1]
    parser.add_argument("--types", type=lambda text: text.upper().split(","), default=quantized)
    flags = parser.parse_args()
    if unknown := set(flags.only) - set(PARTS):
        parser.error(f"--only takes {','.join(PARTS)}, not {','.join(unknown)}")
    sys.stdout.reconfigure(line_buffering=True)
    comparison = Comparison(flags)
    for part in flags.only:
        getattr(comparison, part)()


if __name__ == "__main__":
    main()
