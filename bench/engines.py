"""Runs qvl and llama.cpp behind the same few methods, each in its own process, so that they can be timed in turn."""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

PROMPT = "<|im_start|>user\n<__media__>What is the total?<|im_end|>\n<|im_start|>assistant\n"


class Setting(NamedTuple):
    """llama.cpp's switches that matter on a CPU."""

    flash: bool
    repack: bool

    def __str__(self) -> str:
        return f"flash attention {'on' if self.flash else 'off'}, repack {'on' if self.repack else 'off'}"


SETTINGS = [Setting(flash, repack) for flash in (True, False) for repack in (False, True)]


def add_setting_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that narrow llama.cpp's settings, to save time once the best is known."""
    for name in Setting._fields:
        parser.add_argument(f"--{name}", choices=("on", "off"), help="try llama.cpp only with this (default: both)")


def chosen_settings(flags: argparse.Namespace) -> list[Setting]:
    """Return the settings of llama.cpp that those flags leave."""
    wanted = {name: getattr(flags, name) == "on" for name in Setting._fields if getattr(flags, name)}
    return [each for each in SETTINGS if each == each._replace(**wanted)]


class LlamaStages:
    """llama.cpp's counterpart of `qvl.evaluate.speed.Stages`."""

    def __init__(
        self, model: Path, mmproj: Path | None, threads: int, context: int, setting: Setting, sequences: int = 1
    ) -> None:
        from tools.llama_peer import LlamaCpp

        self._peer = LlamaCpp(model, mmproj, threads, context, setting.flash, setting.repack, sequences=sequences)
        self._sequences = sequences
        self._random = np.random.default_rng(0)
        self._options = (threads, context, setting)

    def _feed(self, count: int) -> float:
        tokens = self._random.integers(0, self._peer.vocabulary, (self._sequences, count))
        began = time.perf_counter()
        self._peer.feed(tokens)
        return time.perf_counter() - began

    def first_token(self, picture: Image.Image) -> tuple[float, float]:
        began = time.perf_counter()
        self._peer.read(PROMPT, [picture])
        return time.perf_counter() - began, self._peer.encode_seconds

    def answer(self, pages: Sequence[Path], tokens: int) -> tuple[float, float]:
        """Prefill a page for each sequence, then decode greedy answers in parallel. Return the time of each stage."""
        began = time.perf_counter()
        logits = np.stack([self._peer.read(PROMPT, [Image.open(page)], number) for number, page in enumerate(pages)])
        prefilled = time.perf_counter()
        for _ in range(tokens - 1):
            logits = self._peer.feed(logits.argmax(axis=1)[:, None])
        return prefilled - began, time.perf_counter() - prefilled

    def prefill(self, tokens: int) -> float:
        self._peer.roll_back(0)
        return self._feed(tokens)

    def prefill_with(self, other: Path, tokens: int) -> None:
        """Fill the KV cache by prefilling with another, cheaper model whose cache has the same shape."""
        donor = LlamaStages(other, None, *self._options)
        donor.prefill(tokens)
        self._peer.copy_cache_of(donor._peer)

    def decode(self, steps: int) -> float:
        length = self._peer.position
        seconds = [self._feed(1) for _ in range(1 + steps)]
        self._peer.roll_back(length)
        return sum(seconds[1:]) / steps


def _qvl_stages(model: Path, mmproj: Path | None, threads: int) -> Any:
    from qvl.evaluate.speed import Stages
    from qvl.loading.loader import load_engine
    from qvl.options.loading import LoadOptions

    return Stages(load_engine(LoadOptions(model, mmproj, threads=threads)))


_stages: Any = None  # set only in the worker process


def _start(
    model: Path, mmproj: Path | None, threads: int, context: int, setting: Setting | None, sequences: int
) -> None:
    global _stages
    peer = context, setting, sequences
    _stages = LlamaStages(model, mmproj, threads, *peer) if setting else _qvl_stages(model, mmproj, threads)
    _stages.prefill(64 // sequences)  # pages in the weights


def _call(method: str, *arguments: Any) -> Any:
    """Call a method of this process's stages. `peak_memory` (bytes) and qvl's `prefill_with` are handled here."""
    if method == "peak_memory":
        status = Path("/proc/self/status")  # Linux's ru_maxrss would include the parent's peak
        if status.exists():
            return int(status.read_text().partition("VmHWM:")[2].split()[0]) << 10
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if method == "prefill_with" and not isinstance(_stages, LlamaStages):
        donor = _qvl_stages(arguments[0], None, _stages.threads)
        donor.prefill(arguments[1])
        _stages.sequences = donor.sequences
        return None
    return getattr(_stages, method)(*arguments)


class EngineProcess(ProcessPoolExecutor):
    """A process that runs llama.cpp with `setting`, or qvl if that is None. Call it with a stage's name and arguments.

    llama.cpp feeds all of its `sequences` at every step.
    """

    def __init__(
        self, model: Path, mmproj: Path | None, threads: int, context: int, setting: Setting | None, sequences: int = 1
    ) -> None:
        super().__init__(1, multiprocessing.get_context("spawn"))
        self.submit(_start, model, mmproj, threads, context, setting, sequences).result()

    def __call__(self, method: str, *arguments: Any) -> Any:
        time.sleep(0.2)  # the other engine's threads must have stopped spinning
        return self.submit(_call, method, *arguments).result()
