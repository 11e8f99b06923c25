"""Time qvl and llama.cpp in turn, on the same files and threads, and print ratios of medians.

    python -m bench.compare FOLDER [--size 3B|7B] [--rounds 5] [--only text,f16,q8_0,long,batch,page,launch]

FOLDER holds the random weights, which are written if they are not there. llama.cpp is `llama-cpp-python`, compiled on
this machine. Each of its settings is tried; one that is clearly behind in every figure drops out of the later rounds,
and each figure is compared with the setting that has the best median. Run nothing else meanwhile.
"""

import argparse
import contextlib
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

from bench.engines import Engine, Setting
from qvl.cli.bench import print_breakdown
from qvl.engine.machine import default_threads
from qvl.evaluate.speed import noise
from qvl_kernels import ISA
from qvl_kernels.limits import measure_limits
from tools.random_weights import SIZES, ensure_files

PARTS = ("text", "f16", "q8_0", "long", "batch", "page", "launch")
SETTINGS = [Setting(flash, repack) for flash in (True, False) for repack in (False, True)]
PICTURE, PAGE, DEPTH, STEPS = (924, 616), (1792, 1792), 8000, 24
CLEARLY_BEHIND = 1.2

Engines = dict[Setting | None, Engine]


class Comparison:
    def __init__(self, flags: argparse.Namespace) -> None:
        self.model, self.f16_mmproj, self.q8_0_mmproj = ensure_files(flags.folder, flags.size)
        self.threads, self.rounds = flags.threads, flags.rounds
        self.repack = {"prefill": (False, True), "decode": (False, True)}  # narrowed to the best once `text` has run
        self.limits = measure_limits(self.threads)
        versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("numba", "llama-cpp-python"))
        print(f"{flags.size}, {self.threads} threads, {ISA.name}, {self.rounds} rounds, {versions}")
        print("limits: {:.1f} GB/s, {:.0f} GOP/s int8, {:.0f} GFLOP/s".format(*(each / 1e9 for each in self.limits)))

    @contextlib.contextmanager
    def engines(self, mmproj: Path | None, settings: Sequence[Setting] = (), context: int = 1024) -> Iterator[Engines]:
        with contextlib.ExitStack() as stack:
            yield {
                each: stack.enter_context(Engine(self.model, mmproj, self.threads, context, each))
                for each in (None, *settings)
            }

    def alternate(
        self,
        engines: Engines,
        names: Sequence[str],
        measure: Callable[[Engine], Sequence[float]],
        per: Sequence[int] = (),
    ) -> tuple[np.ndarray, list[Setting]]:
        """Print a line for each figure, as a rate if `per` gives its tokens. Returns qvl's medians and the best settings."""
        times, running = defaultdict(list), list(engines)
        for _ in range(self.rounds):
            for setting in running:
                times[setting].append(measure(engines[setting]))
            fastest = {setting: np.min(times[setting], axis=0) for setting in running if setting}
            bar = CLEARLY_BEHIND * np.min(list(fastest.values()), axis=0)
            running = [setting for setting in running if not setting or (fastest[setting] < bar).any()]
        medians = {setting: np.median(each, axis=0) for setting, each in times.items()}
        best = [
            min(filter(None, running), key=lambda setting: medians[setting][figure]) for figure in range(len(names))
        ]
        for figure, (name, setting) in enumerate(zip(names, best, strict=True)):
            ours, theirs = medians[None][figure], medians[setting][figure]
            shown = [f"{per[figure] / each:.1f} tokens/s" if per else f"{each:.2f} s" for each in (ours, theirs)]
            ratios = [peer[figure] / own[figure] for own, peer in zip(times[None], times[setting], strict=True)]
            print(
                f"{name}: {theirs / ours:.2f}x (rounds {min(ratios):.2f}-{max(ratios):.2f}); qvl {shown[0]}, llama.cpp {shown[1]} with {setting}",
                flush=True,
            )
        return medians[None], best

    def profile(self, engine: Engine, seconds: float, stage: str, *arguments: object) -> None:
        breakdown = engine("break_down", self.limits, stage, *arguments)
        if stage == "decode":
            print(f"  decode: {engine('decode_bytes') / seconds / self.limits.read:.0%} of the read rate")
        else:
            print(f"  {stage}: {breakdown.seconds_at_peak / seconds:.0%} of peak")
        print_breakdown(breakdown)

    def text(self) -> None:
        with self.engines(None, SETTINGS) as engines:
            names = ["prefill, 512 tokens", "decode after 512 tokens"]
            (prefill, decode), best = self.alternate(
                engines, names, lambda run: (run("prefill", 512), run("decode", STEPS)), (512, 1)
            )
            self.repack = {"prefill": (best[0].repack,), "decode": (best[1].repack,)}
            self.profile(engines[None], prefill, "prefill", 512)
            self.profile(engines[None], decode, "decode", STEPS)

    def picture(self, name: str, mmproj: Path) -> None:
        leanest = Setting(flash=True, repack=False)
        with self.engines(
            mmproj, [each for each in SETTINGS if each == leanest or each.repack in self.repack["prefill"]]
        ) as engines:
            for engine in engines.values():
                engine("first_token", noise((112, 112)))  # maps the projector
            names = [f"picture to first token, {name} mmproj", f"encode, {name} mmproj"]
            (_, encode), _ = self.alternate(engines, names, lambda run: run("first_token", noise(PICTURE)))
            ours, *theirs = (engine("peak_memory") >> 20 for engine in engines.values())
            files = self.model.stat().st_size + mmproj.stat().st_size >> 20
            print(
                f"peak memory, {name} mmproj: qvl {ours} MiB (the files + {ours - files}), llama.cpp's lowest {min(theirs)} MiB"
            )
            self.profile(engines[None], encode, "encode", noise(PICTURE))

    def f16(self) -> None:
        self.picture("f16", self.f16_mmproj)

    def q8_0(self) -> None:
        self.picture("Q8_0", self.q8_0_mmproj)

    def long(self) -> None:
        with self.engines(
            None, [each for each in SETTINGS if each.repack in self.repack["decode"]], DEPTH + 192
        ) as engines:
            for setting, engine in engines.items():
                print(
                    f"  one prefill of {DEPTH} tokens, {setting or 'qvl'}: {DEPTH / engine('prefill', DEPTH):.1f} tokens/s"
                )
            (decode,), _ = self.alternate(
                engines, [f"decode after {DEPTH} tokens"], lambda run: [run("decode", STEPS)], [1]
            )
            self.profile(engines[None], decode, "decode", STEPS)

    def batch(self) -> None:
        with self.engines(None) as engines:
            run = engines[None]
            run("prefill", 512, 8)
            rounds = [[run("batch", 8, *shape) for shape in ((1, 1), (8, 1), (1, 4))] for _ in range(3 * self.rounds)]
            one, eight, four = np.median(rounds, axis=0)
            print(f"8 sequences together, after 512 tokens each: {8 * one / eight:.2f}x one ({8 / eight:.1f} tokens/s)")
            print(f"4 new tokens in one call: {four / one:.2f}x the time of one", flush=True)

    def page(self) -> None:
        """The memory that sizes of picture add, and their shares of peak."""
        with self.engines(self.f16_mmproj) as engines:
            run = engines[None]
            run("encode", noise((112, 112)))
            base = run("peak_memory")
            for size in (PICTURE, (1260, 1260), PAGE, PICTURE):
                breakdown, tokens = run("break_down", self.limits, "encode", noise(size)), size[0] * size[1] // 784
                added = run("peak_memory") - base
                print(
                    f"encode {tokens} tokens: {breakdown.seconds:.1f} s, {breakdown.seconds_at_peak / breakdown.seconds:.0%} of peak; peak memory +{added >> 20} MiB",
                    flush=True,
                )
                if size == PAGE:
                    print_breakdown(breakdown)

    def launch(self) -> None:
        """`qvl warmup` does all that comes before the work, and then exits."""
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
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", type=lambda text: text.split(","), default=PARTS)
    flags = parser.parse_args()
    if unknown := set(flags.only) - set(PARTS):
        parser.error(f"--only takes {','.join(PARTS)}, not {','.join(unknown)}")
    comparison = Comparison(flags)
    for part in flags.only:
        getattr(comparison, part)()


if __name__ == "__main__":
    main()
