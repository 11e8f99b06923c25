"""Times picture encoding, prefill and decode separately. Inputs are random, and nothing cached is reused."""

import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image

from qvl.engine.engine import Engine
from qvl.engine.runner import EarlierTiles
from qvl.engine.sequence import SequenceState
from qvl.engine.steps import finish, timed
from qvl.inputs.prompt import Prompt
from qvl.outputs.result import Timings
from qvl_kernels.program import Profile, profiling
from qvl_kernels.roofline import Roofline

QUESTION = "What is the total?"


class Breakdown(NamedTuple):
    """The profile of one extra run of a stage, kernel by kernel."""

    seconds: float
    profile: Profile
    bytes_read: int  # by one decode step; 0 for the other stages

    def share_of_limit(self, seconds: float, limits: Roofline) -> float:
        """Return the fraction of the roofline that a run of `seconds` reaches.

        Decode is bound by memory bandwidth, and the other stages by arithmetic throughput.
        """
        at_peak = sum(count / limits.peaks[arithmetic] for arithmetic, count in self.profile.operations.items())
        return (self.bytes_read / limits.read or at_peak) / seconds

    def report(self, seconds: float, limits: Roofline) -> str:
        """Return the share of the roofline, then each kernel's share of the time, leaving out those under 0.2%."""
        limit = "the read rate" if self.bytes_read else "peak"
        lines = [f"  {self.share_of_limit(seconds, limits):.0%} of {limit} ({limits})"]
        parts = self.profile.seconds | {"outside kernels": self.seconds - sum(self.profile.seconds.values())}
        for name in sorted(parts, key=parts.__getitem__, reverse=True):
            if parts[name] >= 0.002 * self.seconds:
                lines.append(f"  {parts[name] / self.seconds:6.1%}  {name}")
        return "\n".join(lines)


def noise(size: tuple[int, int]) -> Image.Image:
    """Return a picture of random pixels, different at every call. `size` is (width, height)."""
    return Image.fromarray(np.random.default_rng().integers(0, 256, (size[1], size[0], 3), np.uint8))


class Stages:
    """Benchmarks of an engine's stages, which return seconds.

    `decode` and `batch` continue the sequences of the last `prefill`, and leave them unchanged.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._runner = engine.runner
        self._decoder = engine.runner.decoder
        self._runner.compile(with_projector=True)
        self._random = np.random.default_rng(0)
        self.sequences: list[SequenceState] = []
        self.threads = self._decoder.compute.threads
        self.has_projector = self._runner.projector is not None

    def _tokens(self, count: int) -> np.ndarray:
        return self._random.integers(0, self._decoder.vocabulary, count)

    def _clear_caches(self) -> None:
        self._runner.memory.free(sys.maxsize)

    def first_token(self, picture: Image.Image) -> tuple[float, float]:
        """Return the time to first token for a picture and a question, and the part of it spent on encoding."""
        self._clear_caches()
        self.sequences = []
        began = time.perf_counter()
        result = self._engine.submit(self._engine.prepare_one(QUESTION, [picture], max_tokens=1)).result()
        return time.perf_counter() - began, result.timings.encode

    def encode(self, picture: Image.Image) -> float:
        """Return the time to encode a picture into image embeddings."""
        spans = self._engine.prepare_scoring(self._engine.conversation("", [picture], raw=True)).prompt.spans
        outputs = [np.empty((span.end - span.start, self._runner.view_width), np.float32) for span in spans]
        tiles = EarlierTiles()
        return sum(finish(timed(self._runner.encode(*pair, tiles))) for pair in zip(spans, outputs, strict=True))

    def prefill(self, tokens: int, sequences: int = 1) -> float:
        """Prefill new sequences with random tokens, and return the mean time for one sequence."""
        self.sequences = [SequenceState(self._decoder.new_cache()) for _ in range(sequences)]
        timings = Timings()
        for sequence in self.sequences:
            finish(self._runner.prefill(sequence, Prompt.of_tokens(self._tokens(tokens)), timings))
        self._clear_caches()
        return timings.prefill / sequences

    def decode(self, steps: int) -> float:
        """Return the mean time of one decode step of one sequence, through the runner."""
        return self.batch(steps, 1, 1)

    def batch(self, steps: int, sequences: int, new_tokens: int) -> float:
        """Return the mean time of a decode step that gives each of some sequences `new_tokens`."""

        def step() -> None:
            self._runner.decode(
                self.sequences[:sequences], self._tokens(sequences * new_tokens).reshape(sequences, -1).tolist()
            )
            for each in self.sequences[:sequences]:
                each.rollback(new_tokens - 1)

        return self._time_steps(steps, step)

    def _time_steps(self, steps: int, step: Callable[[], object]) -> float:
        """Return the mean time of `step`, which runs on forks of the sequences."""
        before = self.sequences
        self.sequences = [each.fork(each.cache.length) for each in self.sequences]
        step()  # a warm-up step, which records the kernel program
        began = time.perf_counter()
        for _ in range(steps):
            step()
        seconds = time.perf_counter() - began
        self.sequences = before
        return seconds / steps

    def break_down(self, stage: str, *arguments: object) -> Breakdown:
        """Run the method named `stage` once under the profiler."""
        with profiling() as profile:
            began = time.perf_counter()
            getattr(self, stage)(*arguments)
            seconds = time.perf_counter() - began
        if stage != "decode":
            return Breakdown(seconds, profile, 0)
        cache = self.sequences[0].cache
        read = self._decoder.bytes_per_token + len(cache.addresses) * cache.block_bytes + cache.state_bytes
        return Breakdown(seconds, profile, read)
